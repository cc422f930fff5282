//! The arguments of the commands that describe pbackup itself.

use std::path::PathBuf;

use clap::Args;
use clap_complete::Shell;

#[derive(Args)]
#[command(before_help = "\
Examples:
  # For bash, as root
  pbackup completions bash >/etc/bash_completion.d/pbackup
  # For zsh, as root
  pbackup completions zsh >/usr/local/share/zsh/site-functions/_pbackup
  # For fish
  pbackup completions fish >~/.config/fish/completions/pbackup.fish")]
pub struct CompletionsArgs {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    pub shell: Shell,
}

#[derive(Args)]
#[command(before_help = "\
Examples:
  # Read one page
  pbackup man take | man -l -
  # Install all pages, as root
  pbackup man -o /usr/local/share/man/man1")]
pub struct ManArgs {
    /// The command whose page to print [default: pbackup's own]
    pub command: Option<String>,
    /// Write every page into this directory, in place of those that are there
    #[arg(short, long, value_name = "DIR", conflicts_with = "command")]
    pub output: Option<PathBuf>,
}
