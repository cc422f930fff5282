//! The command line.

mod combine;
mod recovery;
mod refusal;
mod repository;
mod take;
mod values;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use blockio::Durability;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use compress::Spec;
use postgres::checksum::Algorithm;
use postgres::tablespace::Mapping;
use store::{Format, Recipient};

pub use self::combine::{Combine, CopyMethod};
pub use self::recovery::{
    ArchiveMode, Drill, Prefetch, Recovery, Restore, Target, TargetAction, TargetTimeline,
};
pub use self::refusal::{Refusal, Usage};
pub use self::repository::{Check, Copy, Expire, Init, List, Repo, WalGet, WalPush};
pub use self::take::{Changes, Checkpoint, Connect, Take, WalMethod};

const EXAMPLES: &str = "\
Examples:
  pbackup take $PGDATA -o /mnt/a/mon -o /mnt/b/mon
  pbackup verify /mnt/a/mon
  pbackup combine /mnt/a/mon -o restored

Exit status: 0 done; 1 failed; 2 wrong usage; 3 done, with a warning that needs a person.";

/// Fast, parallel physical backups for PostgreSQL.
#[derive(Parser)]
#[command(name = "pbackup", version, propagate_version = true, after_help = EXAMPLES)]
#[command(disable_help_flag = true, args_override_self = true, max_term_width = 100)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub reporting: Reporting,
    /// A file of age secret keys, to read what is encrypted (repeats)
    #[arg(long, global = true, value_name = "FILE", env = "PBACKUP_IDENTITY", display_order = 800)]
    pub identity: Vec<PathBuf>,
    /// Show this help
    // As in PostgreSQL's tools, -h is the host.
    #[arg(short = '?', long, global = true, action = ArgAction::Help, display_order = 1000)]
    help: (),
}

#[derive(Subcommand)]
pub enum Command {
    /// Back up a running server, a stopped cluster or an ordinary directory
    Take(Box<Take>),
    /// Read every byte of backups and their ancestors, and check it
    Verify(Verify),
    /// Rebuild a directory that PostgreSQL starts on from a backup or a chain of them
    Combine(Combine),
    /// Show what a backup is, where its bytes lie and how each mount performed
    Info(Info),
    /// Make a repository for the backups and the WAL of one cluster
    Init(Init),
    /// Show a repository's backups, and the times that can be restored
    List(List),
    /// Check, from metadata alone, that a repository is whole and current
    Check(Check),
    /// Remove old backups, and the WAL that only they need
    Expire(Expire),
    /// Bring another repository up to date with backups and WAL
    Copy(Copy),
    /// Make a directory to start a server on, recovered to a chosen point
    Restore(Box<Restore>),
    /// Restore into scratch space, start the copy, check its data, and clean up
    Drill(Drill),
    /// Archive one WAL file; for archive_command
    WalPush(WalPush),
    /// Fetch one WAL file from the archive; for restore_command
    WalGet(WalGet),
    /// Beside a recovering server, read ahead the blocks that its replay will need
    Prefetch(Prefetch),
    /// Measure how fast mounts write, alone and together
    Probe(Probe),
}

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Reporting")]
pub struct Reporting {
    /// Print the result as one JSON object, on failure too
    #[arg(long, global = true, display_order = 900)]
    pub json: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true, display_order = 901)]
    pub quiet: bool,
    /// Say what is being done
    #[arg(short, long, global = true, display_order = 902)]
    pub verbose: bool,
    /// Report progress even without a terminal, a line at a time
    #[arg(short = 'P', long, global = true, display_order = 903)]
    pub progress: bool,
}

#[derive(Args)]
pub struct Verify {
    /// Any one destination of each backup, or its id in the repository [default: all, and the WAL]
    #[arg(required_unless_present = "repo", value_name = "BACKUP")]
    pub backups: Vec<PathBuf>,
    #[command(flatten)]
    pub repo: Repo,
    #[command(flatten)]
    pub jobs: Jobs,
    #[command(flatten)]
    pub search: Search,
}

#[derive(Args)]
pub struct Info {
    /// Any one destination of the backup, or its id in the repository
    pub backup: PathBuf,
    #[command(flatten)]
    pub repo: Repo,
    #[command(flatten)]
    pub search: Search,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  pbackup probe /mnt/a /mnt/b\n  pbackup probe /mnt/nfs --time 10s --space 4G"
)]
pub struct Probe {
    /// A directory on each mount
    #[arg(required = true, value_name = "DIR")]
    pub directories: Vec<PathBuf>,
    /// How long each measurement writes; there are five for each mount, and two for all
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    pub time: Duration,
    /// The most that a mount holds at once; never more than half of its free space
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = values::size)]
    pub space: u64,
}

#[derive(Args, Clone)]
pub struct Jobs {
    /// Threads that read, check and compress [default: all cores]
    #[arg(short, long, value_name = "N", value_parser = values::count::<1024>)]
    jobs: Option<usize>,
}

#[derive(Args, Clone)]
pub struct Search {
    /// Also look here for destinations and parents that have moved (repeats)
    #[arg(long = "search", value_name = "DIR")]
    pub directories: Vec<PathBuf>,
}

/// How `take` and `combine` write.
#[derive(Args, Clone)]
pub struct Writing {
    /// The directory to write, new or empty; a striped backup takes one on each mount, or
    /// s3://BUCKET/PREFIX
    #[arg(short = 'o', long = "output", value_name = "DIR")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::output))]
    pub outputs: Vec<PathBuf>,
    /// striped, plain (p) or tar (t) [default: striped for take, plain for combine]
    #[arg(short = 'F', long, value_parser = values::format)]
    pub format: Option<Format>,
    /// none, zstd, lz4 or gzip, with :LEVEL or :level=N,pages,workers=N,long; zstd:level=1,pages
    /// is faster and smaller, but only pbackup reads it [default: zstd:3 for striped, otherwise none]
    #[arg(short = 'Z', long, value_name = "SPEC", overrides_with = "gzip")]
    pub compress: Option<Spec>,
    /// The same as -Z gzip
    #[arg(short = 'z', long)]
    pub gzip: bool,
    /// Put the tablespace that is at OLD into NEW (repeats)
    #[arg(short = 'T', long = "tablespace-mapping", value_name = "OLD=NEW")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Mapping::parse(&text)))]
    pub mappings: Vec<Mapping>,
    /// Put each piece of a striped backup on N destinations
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count::<1024>)]
    pub copies: usize,
    #[command(flatten)]
    pub encryption: Encryption,
    /// Writers for each device [default: found by trial while writing]
    #[arg(long, value_name = "N", value_parser = values::count::<64>)]
    pub writers: Option<usize>,
    /// NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512
    #[arg(long, value_name = "ALGORITHM", default_value = "CRC32C")]
    pub manifest_checksums: Algorithm,
    #[command(flatten)]
    pub syncing: Syncing,
}

#[derive(Args, Clone, Default)]
pub struct Encryption {
    /// Encrypt to this age public key; any one of them can decrypt (repeats)
    #[arg(long = "encrypt-to", value_name = "AGE_PUBLIC_KEY", value_parser = values::Recipients)]
    pub recipients: Vec<Recipient>,
}

impl Encryption {
    pub fn validate(&self) -> Result<(), Usage> {
        let mixed = || Usage("--encrypt-to cannot mix post-quantum keys with others".into());
        Recipient::go_together(&self.recipients).then_some(()).ok_or_else(mixed)
    }
}

#[derive(Args, Clone, Copy)]
pub struct Syncing {
    /// Do not wait until the output is safe on disk
    #[arg(short = 'N', long)]
    no_sync: bool,
    /// How to make the output safe on disk
    #[arg(long, value_name = "METHOD", default_value = "fsync", ignore_case = true)]
    sync_method: SyncMethod,
}

#[derive(Clone, Copy, ValueEnum)]
enum SyncMethod {
    Fsync,
    Syncfs,
}

impl Arguments {
    pub fn read(words: &[OsString]) -> Result<Self, Refusal> {
        match Self::try_parse_from(words).map_err(Refusal) {
            // Where there is no host to name, -h means what it does elsewhere.
            Err(refusal) if refusal.unknown_flag().as_deref() == Some("-h") => {
                let words = words
                    .iter()
                    .map(|word| if word == "-h" { "--help".into() } else { word.clone() });
                Self::try_parse_from(words).map_err(Refusal)
            }
            result => result,
        }
    }
}

impl Command {
    /// Whether it runs beside the database, whose page cache it must then leave alone.
    pub fn spares_cache(&self) -> bool {
        matches!(self, Self::Take(_) | Self::WalPush(_) | Self::Copy(_))
    }

    /// Whether a server runs it, which wants to see it die of the signals that it sends.
    pub fn is_run_by_server(&self) -> bool {
        matches!(self, Self::WalPush(_) | Self::WalGet(_))
    }
}

impl Jobs {
    pub fn count(&self) -> usize {
        self.jobs.unwrap_or_else(cores)
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

impl Syncing {
    pub const NONE: Self = Self { no_sync: true, sync_method: SyncMethod::Fsync };

    pub fn durability(&self) -> Durability {
        match self.sync_method {
            _ if self.no_sync => Durability::None,
            SyncMethod::Fsync => Durability::Fsync,
            SyncMethod::Syncfs => Durability::Syncfs,
        }
    }
}
