//! pbackup as a library: fast, parallel physical backups for PostgreSQL.
//!
//! Each operation is a function. It takes plain options and a [`Context`], reports [`Event`]s on
//! the way, and returns a typed result or an [`Error`]. The `pbackup` program is a thin layer
//! over these functions, so its manual describes them too, and hints name its flags.
//!
//! An operation blocks until it is done. From async code, call it in `spawn_blocking`.
//!
//! # Take a backup, list it and restore it
//!
//! The source is usually a data directory. Any other directory will do, as here.
//!
//! ```
//! use pbackup_engine::{
//!     Context, Event, InitOptions, RepositoryOptions, RestoreOptions, TakeOptions,
//! };
//!
//! # let scratch = tempfile::tempdir()?;
//! # let [source, member, restored] = ["data", "repo", "new"].map(|it| scratch.path().join(it));
//! # std::fs::create_dir(&source)?;
//! # std::fs::write(source.join("table"), "rows")?;
//! let context = Context::new(|event| match event {
//!     Event::Progress(progress) => println!("{} of {}", progress.done_bytes, progress.total_bytes),
//!     Event::Warning(warning) if warning.needs_a_person => eprintln!("{}", warning.message),
//!     _ => {}
//! });
//! pbackup_engine::init(&InitOptions::new([&member]), &context)?;
//! let repository = RepositoryOptions::new([&member]);
//!
//! let mut take = TakeOptions::default();
//! take.directory = Some(source);
//! take.repository = repository.clone();
//! let taken = pbackup_engine::take(&take, &context)?;
//!
//! let listing = pbackup_engine::list(&repository, &context)?;
//! assert_eq!(listing.backups[0].record.id, taken.record.id);
//!
//! let mut restore = RestoreOptions::new("latest", &restored);
//! restore.repository = repository;
//! pbackup_engine::restore(&restore, &context)?;
//! assert_eq!(std::fs::read_to_string(restored.join("table"))?, "rows");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # What the caller has to see to
//!
//! - A warning that [needs a person](Warning::needs_a_person) does not fail the operation. It comes
//!   only as an event, and is what the program's exit status 3 stands for.
//! - [`check`] and [`verify`] return `Ok` with what they have found. Look at their `problems`.
//! - A restored server fetches its WAL by running [`Context::program`].
//! - A thread that hangs on a disk cannot be ended. The operation then reports [`Event::Stalled`]
//!   or a notice, but may never return, even when it is cancelled. Only the end of the process helps.
//! - The process stays as it is. A umask stricter than 027 takes away a cluster's group access, the
//!   limit on open files is not raised, and `SIGXFSZ` is not ignored.
//! - Each operation plans with half of the memory that was free when the first one began.
//! - Credentials for S3 and Azure come from the environment, unless [`Context::storage`] names others.
//! - Events and decisions also go to the `tracing` crate, without secrets.

#[macro_use]
mod message;
#[macro_use]
mod error;

mod admission;
mod bottleneck;
mod bounds;
mod configuration;
mod context;
mod damage;
mod deletion;
mod directory;

mod event;
mod health;
mod history;
mod last_run;
mod margins;
mod mounting;
mod object_lock;
mod operations;
mod options;
mod output;
mod owner;
mod patience;
mod pins;
mod pipeline;
mod preparation;
mod private_copy;
mod private_server;
mod rebuild;
mod receiving;
mod refusal;
mod repository;
mod restoration;
mod resuming;
mod scratch;
mod session;
mod shell;
mod source;
mod spool;
mod survey;
mod task;
mod timeline_owner;
mod units;
mod wal_mending;
mod warning;
mod watchdog;

pub use blockio::Durability;
pub use compress::{Codec, Spec};
pub use jiff::Timestamp;
pub use postgres::checksum::Algorithm;
pub use postgres::manifest::{Digest, WalRange};
pub use postgres::tablespace::Mapping;
pub use postgres::wal::{FileName, SegmentSize};
pub use postgres::{Lsn, Major, Oid, SystemIdentifier, Timeline};
pub use store::repository::{Member, Presence, Source};
pub use store::{
    BackupId, ChangeMethod, ClusterFacts, Destination, Format, Origin, Parent, Permissions, Place,
    Recipient, Record, SourceKind,
};

pub use self::bottleneck::{Bottleneck, BottleneckKind};
pub use self::context::Context;
pub use blockio::internal::{LocationSettings, LockMode};

pub use self::deletion::Expired;
pub use self::error::{Error, ErrorKind, Result};
pub use self::event::{Event, Progress};
pub use self::history::{BranchName, CalendarRules, RestoreWindow, Target, TargetTimeline};
pub use self::message::Message;
pub use self::operations::check::{BackupMargin, CheckOptions, Checked, check};
pub use self::operations::combine::{CombineOptions, combine};
pub use self::operations::expire::expire;
pub use self::operations::init::{InitOptions, init};
pub use self::operations::list::{BackupStatus, BranchState, BranchStatus, Listing, list};
pub use self::operations::restore::restore;
pub use self::operations::take::{Taken, take};
pub use self::operations::verify::{Verified, VerifiedBackup, VerifyOptions, verify};
pub use self::options::{
    ChangeDetection, Checkpoint, ConnectOptions, CopyMethod, Exclusion, ExpireOptions,
    RepositoryOptions, RestoreOptions, Role, Setting, TakeOptions, TargetAction, WalMethod,
    WriteOptions,
};
pub use self::preparation::{LeftOut, TurnedOff};
pub use self::rebuild::{Copied, Rebuilt};
pub use self::repository::RepositoryStatus;
pub use self::restoration::{ArchiveUse, Restored, RestoredCluster};
use self::task::Task;
pub use self::warning::{Warning, WarningCode};

/// For the `pbackup` program. It is not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use blockio::internal::{Detached, RemoteAddress, Scheme, hang_up, limits, threads};
    pub use blockio::{Disk, is_object};

    pub use crate::context::{Host, NamedCluster};
    pub use crate::operations::check::figures::{BackupFigures, RepositoryFigures};
    pub use crate::operations::{
        copy, drill, find, hold, info, mount, open, prefetch, probe, repair, setup, wal_get,
        wal_push, wal_receive,
    };
    pub use crate::options::{PasswordPrompt, check_label, check_output, check_restore_point};
    pub use crate::repository::is_path;
    pub use crate::shell::quoted;
    pub use store::internal::LastRun;

    /// Numbers, for people.
    pub mod units {
        pub use crate::units::*;
    }
}
