//! What a repository refuses.

use std::path::PathBuf;

use postgres::wal::FileName;

use crate::id::{BackupId, Source};

/// Why a repository cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RepositoryError {
    #[error(
        "{path:?} is no repository: {why}; mount its disk, name another member with --repo, or make one with `pbackup init`"
    )]
    NotFound { path: PathBuf, why: String },
    #[error("{0:?} and {1:?} belong to different repositories; give the members of one")]
    Different(PathBuf, PathBuf),
    #[error("{0:?} and {1:?} are copies of the same member; give one of them")]
    Twice(PathBuf, PathBuf),
    #[error(
        "{0:?} is a member of a repository already; `pbackup init DIR --add-to REPO` adds a new one"
    )]
    AlreadyMember(PathBuf),
    #[error(
        "--without names {0:?}, which is no member of the repository; `pbackup list` shows them"
    )]
    NoMember(PathBuf),
    #[error(
        "the member {member:?} is absent ({why}); mount it, name its new place with another --repo, or accept its loss with --without"
    )]
    Absent { member: PathBuf, why: String },
    #[error(
        "another pbackup is using the repository {0:?}, so nothing was deleted; try again when it has ended"
    )]
    InUse(PathBuf),
    #[error(
        "another `pbackup take` or `copy` is writing to the repository {0:?}; wait until it has ended"
    )]
    SecondTake(PathBuf),
    #[error(
        "the repository is for {held}, and this is {offered}; give it a new repository, as after pg_upgrade"
    )]
    OtherSource { held: Source, offered: Source },

    #[error("the repository is encrypted, and this would not be; give --encrypt-to")]
    Unencrypted,

    #[error("{path:?} is not what its name says: {detail}")]
    NotWal { path: PathBuf, detail: String },
    #[error(
        "the archive has {name} already, with other content, in {stored:?}; is another server with this identity and timeline archiving here?"
    )]
    Conflict { name: FileName, stored: PathBuf },

    #[error("the repository has no backup that can be restored; `pbackup list` shows what it has")]
    NoBackup,
    #[error(
        "the repository has no complete backup {0:?}; `pbackup list` shows their ids, and a directory is named with a slash, as ./{0}"
    )]
    UnknownBackup(String),
    #[error("{text:?} is the start of both {one} and {other}; give more of it")]
    AmbiguousBackup { text: String, one: BackupId, other: BackupId },
    #[error("{id} cannot be expired: {why}")]
    Needed { id: BackupId, why: String },
    #[error(
        "nothing was deleted, because it is unknown what {id} needs: {why}; mend that, or name it to `pbackup expire`"
    )]
    Unreadable { id: BackupId, why: String },
}
