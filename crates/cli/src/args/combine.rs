//! The arguments of `combine`.

use std::path::PathBuf;

use clap::Args;
use engine::CopyMethod;

use super::{JobsArgs, RepoArgs, SearchArgs, WritingArgs};

#[derive(Args, Clone)]
#[command(before_help = "\
Examples:
  # A directory to start on, sharing blocks with the backups
  pbackup combine --copy-file-range /mnt/a/mon /mnt/a/tue -o /mnt/a/full
  # A new full backup in the repository, without reading the server
  pbackup combine latest --cluster main --into-repo
  # A compressed full backup, spread over two disks
  pbackup combine /mnt/a/tue -F striped -o /mnt/a/full -o /mnt/b/full")]
pub struct CombineArgs {
    /// The chain, oldest first; or only its newest backup
    #[arg(required = true, value_name = "BACKUP")]
    pub backups: Vec<PathBuf>,
    #[command(flatten)]
    pub writing: WritingArgs,
    #[command(flatten)]
    pub repo: RepoArgs,
    /// Store the result in the repository, as a full backup that later ones build on
    #[arg(long)]
    pub into_repo: bool,
    /// Make an independent copy (the default)
    #[arg(long, overrides_with_all = ["copy_file_range", "clone", "link"])]
    #[arg(help_heading = "Copy method")]
    copy: bool,
    /// Share blocks with the inputs where the filesystem can, and copy the rest
    #[arg(long, overrides_with_all = ["clone", "link"])]
    #[arg(help_heading = "Copy method")]
    copy_file_range: bool,
    /// The same, but fail if the filesystem cannot share blocks
    #[arg(long, overrides_with = "link", help_heading = "Copy method")]
    clone: bool,
    /// Hard-link unchanged files; starting the output then damages the inputs
    #[arg(short = 'k', long, help_heading = "Copy method")]
    link: bool,
    /// Do not read what is shared or linked; derive its checksum from the stored one
    #[arg(long, help_heading = "Copy method")]
    pub trust_inputs: bool,
    /// Where a compressed tar by pg_basebackup is unpacked [default: TMPDIR]
    #[arg(long, value_name = "DIR", help_heading = "Finding backups")]
    pub temp_dir: Option<PathBuf>,
    /// Check the chain and plan every file, but write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Say where each file comes from
    #[arg(short, long)]
    pub debug: bool,
    /// Write no backup_manifest; the output can then only be started
    #[arg(long, help_heading = "Format")]
    pub no_manifest: bool,
    #[command(flatten)]
    pub jobs: JobsArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

impl CombineArgs {
    /// The last one given.
    pub fn method(&self) -> CopyMethod {
        match self {
            Self { copy_file_range: true, .. } => CopyMethod::CopyFileRange,
            Self { clone: true, .. } => CopyMethod::Clone,
            Self { link: true, .. } => CopyMethod::Link,
            _ => CopyMethod::Copy,
        }
    }
}
