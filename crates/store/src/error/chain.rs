//! Why backups do not form a chain.

use std::path::PathBuf;

use postgres::label::Start;

/// Why backups do not form a chain.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ChainError {
    #[error("{0:?} is in the list twice\nhint: Give each backup once, oldest first.")]
    Duplicate(PathBuf),
    #[error(
        "{child:?} comes before {parent:?}, which it builds on\n\
        hint: List the backups oldest first."
    )]
    WrongOrder { child: PathBuf, parent: PathBuf },
    #[error(
        "{0:?} is incremental, but the first backup must be full\n\
        hint: List the whole chain oldest first, or only its newest backup."
    )]
    FirstIsIncremental(PathBuf),
    #[error(
        "{0:?} is a full backup, but only the first backup may be full\n\
        hint: List one chain, oldest first."
    )]
    LaterIsFull(PathBuf),
    #[error("{child:?} is a backup of {child_source}, but {parent:?} is one of {parent_source}")]
    OtherSource { child: PathBuf, child_source: String, parent: PathBuf, parent_source: String },
    #[error(
        "{child:?} builds on a backup that starts at {wanted}, but {parent:?} before it starts \
        at {found}\n\
        hint: List every backup of the chain, oldest first."
    )]
    Gap { child: PathBuf, wanted: Start, parent: PathBuf, found: Start },
    #[error(
        "{child:?} does not build on {parent:?}\n\
        detail: That backup holds another state or history of the source. The parent was \
        {recorded:?}."
    )]
    OtherHistory { child: PathBuf, parent: PathBuf, recorded: PathBuf },
    #[error(
        "data checksums were turned on between {parent:?} and {child:?}\n\
        detail: That rewrote pages without WAL.\n\
        hint: Take a full backup, or an incremental one with --changes hashes."
    )]
    ChecksumsTurnedOn { child: PathBuf, parent: PathBuf },
    #[error(
        "{child:?} is incremental, and its parent ({wanted}) was not found{also}\n\
        hint: Say where the parent is with --search, or list the whole chain."
    )]
    ParentNotFound { child: PathBuf, wanted: String, also: String },
    #[error(
        "{child:?} has two possible parents\n\
        detail: It names its parent only by LSN, and {one:?} and {other:?} both start there.\n\
        hint: List the whole chain, oldest first."
    )]
    AmbiguousParent { child: PathBuf, one: PathBuf, other: PathBuf },
    #[error("{child:?} holds only changes to {file:?}, and its parent {parent:?} lacks that file")]
    MissingFile { file: PathBuf, child: PathBuf, parent: PathBuf },
    #[error("the chain has more than {0} backups\nhint: Combine its older part first.")]
    TooLong(usize),
}
