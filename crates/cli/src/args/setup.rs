//! The arguments of `setup`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::{ConnectArgs, EncryptionArgs, values};

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # As root. Add -n first, to see what it would change
  pbackup setup $PGDATA --repo /mnt/a/pg --repo /mnt/b/pg --parity 1 --cluster main
  # Again, as after the restart that it asked for
  pbackup setup --cluster main")]
pub struct SetupArgs {
    /// The data directory of a running server
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// A member of the repository, or a new or empty directory that becomes one (repeats)
    #[arg(long, value_name = "REPO", required = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub repo: Vec<PathBuf>,
    /// Put each piece of a backup on N members
    #[arg(long, value_name = "N", value_parser = values::count::<1024>)]
    pub copies: Option<usize>,
    /// Add parity, so that any M members may be lost
    #[arg(long, value_name = "M", conflicts_with = "copies", value_parser = values::count_or_zero::<1024>)]
    pub parity: Option<usize>,
    /// Replace an archive_command that is there, even another tool's
    #[arg(long)]
    pub replace_archive_command: bool,
    /// Write systemd's units into this directory, and do not enable them [default: /etc/systemd/system, and enable them]
    #[arg(long, value_name = "DIR")]
    pub unit_dir: Option<PathBuf>,
    /// Say what would be changed, and change nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub connect: ConnectArgs,
}
