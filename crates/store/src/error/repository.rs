//! What a repository refuses.

use std::path::PathBuf;

use postgres::wal::FileName;

use super::split_message;
use crate::id::{BackupId, Source};

/// Why a repository cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RepositoryError {
    #[error("{path:?} is no repository: {why}{}", hint_for_stray(path, why))]
    NotFound { path: PathBuf, why: String },
    #[error(
        "{0:?} and {1:?} belong to different repositories\n\
        hint: Give the members of one repository."
    )]
    Different(PathBuf, PathBuf),
    #[error("{0:?} and {1:?} are copies of the same member\nhint: Give only one of them.")]
    Twice(PathBuf, PathBuf),
    #[error(
        "{0:?} is a member of a repository already\n\
        hint: To add a new member, run `pbackup init DIR --add-to REPO`."
    )]
    AlreadyMember(PathBuf),
    #[error(
        "--without names {0:?}, which is not a member of the repository\n\
        hint: Run `pbackup list` to see the members."
    )]
    NoMember(PathBuf),
    #[error("the member {member:?} is absent ({}){}\n\
        hint: Mount it, name its new place with another --repo, or accept its loss with \
        --without.", split_message(.why).0, split_message(.why).1)]
    Absent { member: PathBuf, why: String },
    #[error(
        "another pbackup is using the repository {0:?}, so nothing was deleted\n\
        hint: Try again when it has ended."
    )]
    InUse(PathBuf),
    #[error(
        "another `pbackup take` or `copy` is writing to the repository {0:?}\n\
        hint: Wait until it has ended."
    )]
    SecondTake(PathBuf),
    #[error(
        "the repository is for {held}, and this is {offered}\n\
        hint: Use a new repository. A cluster needs one after pg_upgrade too."
    )]
    OtherSource { held: Source, offered: Source },

    #[error(
        "the repository is encrypted, and this write would not be\n\
        hint: To encrypt it, give --encrypt-to."
    )]
    Unencrypted,

    #[error("{path:?} is not what its name says: {detail}")]
    NotWal { path: PathBuf, detail: String },
    #[error(
        "the archive has {name} already, with other content, in {stored:?}\n\
        hint: Check whether another server with the same identity and timeline archives here."
    )]
    Conflict { name: FileName, stored: PathBuf },

    #[error(
        "the repository has no backup that can be restored\n\
        hint: Run `pbackup list` to see what it has."
    )]
    NoBackup,
    #[error(
        "the repository has no complete backup {0:?}\n\
        hint: Run `pbackup list` to see the ids. To name a directory, use a slash: ./{name}",
        name = .0.escape_debug()
    )]
    UnknownBackup(String),
    #[error("{text:?} is the start of both {one} and {other}\nhint: Give more of the id.")]
    AmbiguousBackup { text: String, one: BackupId, other: BackupId },
    #[error("{id} cannot be expired: {why}")]
    Needed { id: BackupId, why: String },
    #[error(
        "nothing was deleted, because it is unknown what {id} needs: {why}\n\
        hint: Fix that problem, or give this id to `pbackup expire`."
    )]
    Unreadable { id: BackupId, why: String },
}

impl RepositoryError {
    /// Starts the reason of `NotFound` for a place that has answered, and has no marker.
    pub(crate) const LACKS: &str = "it has no ";
}

/// A remote store that has refused us, or is silent, may well hold a repository.
fn hint_for_stray(path: &std::path::Path, why: &str) -> &'static str {
    match blockio::is_object(path) && !why.starts_with(RepositoryError::LACKS) {
        true => "",
        false => {
            "\nhint: Mount its disk, name another member with --repo, or make a repository with `pbackup init`."
        }
    }
}
