//! The options that more than one part of the engine reads.

mod restore;
mod take;

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use blockio::Durability;
use compress::Spec;
use compress::internal::FilterName;
use postgres::checksum::Algorithm;
use postgres::tablespace::Mapping;
use store::{Format, Recipient};

use blockio::internal::RemoteAddress;

pub use self::restore::{
    OutputLifetime, RestoreOptions, Role, Setting, TargetAction, check_restore_point,
};
pub use self::take::{ChangeDetection, Checkpoint, Exclusion, TakeOptions, WalMethod, check_label};
use crate::Result;
use crate::history::{BranchName, CalendarRules};

/// Where a repository is. The default names none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepositoryOptions {
    /// Any one member, and each one that has moved: a directory, or an address such as `s3://BUCKET/PREFIX`.
    pub members: Vec<PathBuf>,
    /// Absent members whose loss is accepted.
    pub without: Vec<PathBuf>,
}

impl RepositoryOptions {
    /// The repository that has these members.
    pub fn new(members: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { members: members.into_iter().map(Into::into).collect(), without: Vec::new() }
    }
}

/// How to reach a server. What is absent comes from libpq's environment variables and files.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// A database, a connection string or a URI. The last two may hold a password.
    pub dbname: Option<String>,
    /// Hosts or socket directories, separated by commas.
    pub host: Option<String>,
    /// One port, or one for each host.
    pub port: Option<String>,
    /// The role.
    pub user: Option<String>,
    #[doc(hidden)]
    pub prompt: PasswordPrompt,
}

/// When a [`Host`](crate::context::Host) is asked for the password.
#[doc(hidden)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum PasswordPrompt {
    #[default]
    IfNeeded,
    Never,
    Always,
}

impl ConnectOptions {
    pub(crate) fn names_server(&self) -> bool {
        [&self.dbname, &self.host, &self.port, &self.user].iter().any(|it| it.is_some())
    }

    pub(crate) fn options(&self) -> postgres::connection::Options {
        let Self { dbname, host, port, user, .. } = self.clone();
        postgres::connection::Options { dbname, host, port, user }
    }
}

/// How a backup is written.
#[derive(Clone)]
#[non_exhaustive]
pub struct WriteOptions {
    /// New or empty directories. Only the striped format takes more than one, or one on another host.
    pub outputs: Vec<PathBuf>,
    /// By default striped for `take`, and plain for `combine`.
    pub format: Option<Format>,
    /// As in `"zstd:1".parse()`. By default `zstd:3` for the striped format, and otherwise none.
    pub compression: Option<Spec>,
    /// Where the plain format puts each tablespace.
    pub mappings: Vec<Mapping>,
    /// On how many destinations each piece lies; by default 1.
    pub copies: usize,
    /// How many destinations may be lost, with parity to make up for them; by default none.
    pub parity: usize,
    /// The most bytes in a volume, unless one frame is larger; by default 4 GiB.
    pub volume_bytes: Option<NonZeroU64>,
    /// The age public keys to encrypt to. Any one of them can decrypt.
    pub recipients: Vec<Recipient>,
    /// For each device; by default found by trial.
    pub writers: Option<usize>,
    /// By default CRC32C.
    pub manifest_checksums: Algorithm,
    /// By default `fsync`.
    pub durability: Durability,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            outputs: Vec::new(),
            format: None,
            compression: None,
            mappings: Vec::new(),
            copies: 1,
            parity: 0,
            volume_bytes: None,
            recipients: Vec::new(),
            writers: None,
            manifest_checksums: Algorithm::Crc32c,
            durability: Durability::Fsync,
        }
    }
}

/// What [`expire`](crate::expire) removes. A backup stays if any rule keeps it, or if one that
/// stays needs it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExpireOptions {
    /// The repository.
    pub repository: RepositoryOptions,
    /// Keeps this many good full backups, and all that came after the oldest of them.
    pub keep_full: Option<NonZeroUsize>,
    /// Keeps what restoring to any moment in this time needs.
    pub keep_within: Option<Duration>,
    /// Keeps the newest backup of some days, weeks, months and years, without the WAL between them.
    pub keep_periods: CalendarRules,
    /// The ids of backups to remove.
    pub backups: Vec<String>,
    /// The branches to give up.
    pub timelines: Vec<BranchName>,
    /// Removes every backup that has lost a part, or the WAL that it needs.
    pub unrestorable: bool,
    /// Also removes WAL that a recovering server may still fetch.
    pub ignore_recoveries: bool,
    /// The ids of the pins of mounts that were abandoned.
    pub unpinned: Vec<String>,
    /// How long to wait for other operations to leave the repository; by default not at all.
    pub wait: Duration,
    /// Only says what would go.
    pub dry_run: bool,
}

/// How the bytes of a backup get into a plain output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum CopyMethod {
    /// An independent copy.
    #[default]
    Copy,
    /// Blocks are shared with the backup where the filesystem can, and the rest is copied.
    CopyFileRange,
    /// The same, but it fails if the filesystem cannot share blocks.
    Clone,
    /// Unchanged files become hard links, so starting the output damages the backup.
    Link,
}

/// Refuses an address that is wrong, or of a kind that we do not have.
pub(crate) fn check_scheme(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    match text.split_once("://") {
        _ if blockio::is_object(path) => RemoteAddress::parse(path).map(drop).map_err(|why| {
            error!(Usage, "{:?}: {why}", text.split('?').next().unwrap_or_default())
        }),
        Some((scheme, _)) if !scheme.contains('/') => fail!(
            Usage,
            "pbackup has no storage of the kind {scheme:?}\nhint: Give a directory, s3://BUCKET/PREFIX, az://CONTAINER/PREFIX or sftp://USER@HOST/PATH."
        ),
        _ => Ok(()),
    }
}

/// Refuses a place to write that would silently become a local directory of that name.
#[doc(hidden)]
pub fn check_output(path: &Path) -> Result<()> {
    match &*path.to_string_lossy() {
        "" => fail!(Usage, "give a directory"),
        "-" => fail!(Usage, "pbackup does not write to standard output, so give a directory"),
        text if text.contains("://") => check_scheme(path),
        text if text.split('/').next().is_some_and(|first| first.ends_with(':')) => {
            fail!(
                Usage,
                "pbackup does not write to another host by that name\nhint: Mount its disk, give sftp://USER@HOST/PATH, or start a local name with ./"
            )
        }
        _ => Ok(()),
    }
}

pub fn check_wal_codec(spec: Spec) -> Result<()> {
    if spec.filter_name() == Some(FilterName::Pages) || spec.is_on_server() {
        fail!(Usage, "for WAL, -Z takes only a codec, a level and columns");
    }
    Ok(())
}

pub fn check_recipients(recipients: &[Recipient]) -> Result<()> {
    if !Recipient::go_together(recipients) {
        fail!(Usage, "--encrypt-to cannot mix post-quantum keys with others");
    }
    Ok(())
}
