//! What a user should know of a command that did its work.

use strum::{Display, VariantArray};

use crate::Message;

/// Something that a user should know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// Its kind.
    pub code: WarningCode,
    /// What happened, and what to do.
    pub message: Message,
    /// Whether a person has to act.
    pub needs_a_person: bool,
}

impl Warning {
    /// One that needs a person.
    #[doc(hidden)]
    pub fn new(code: WarningCode, message: Message) -> Self {
        Self { code, message, needs_a_person: true }
    }

    /// One that does not.
    #[doc(hidden)]
    pub fn harmless(code: WarningCode, message: Message) -> Self {
        Self { code, message, needs_a_person: false }
    }
}

/// A kind of warning. Scripts have these names in them, so none may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum WarningCode {
    /// Recovery follows a timeline that was abandoned later.
    AbandonedTimeline,
    /// The cluster went on after the end of the archive.
    ArchiveBehind,
    /// A standby has to get some WAL from its primary.
    ArchiveGap,
    /// A backup has lost a part, or has a damaged one.
    BackupDefect,
    /// `latest` is not the newest backup, which cannot be restored.
    BackupPassedOver,
    /// The server shuts down at its target, where it was to pause.
    CannotPause,
    /// Files of a backup can be read only after the store has brought them back.
    ColdStorage,
    /// A part of the server's configuration is not in the backup.
    ConfigurationMissing,
    /// A connection setting is unsafe, or has no effect.
    Connection,
    /// Pages of the source have a wrong checksum.
    DamagedPages,
    /// A replacement lacks databases of its source.
    DatabasesLeftOut,
    /// A destination has failed, and parity makes up for it.
    DestinationDropped,
    /// pg_combinebackup would write something else.
    DiffersFromStock,
    /// Recovery ends before a `DROP DATABASE` that was under way at the target.
    EndsBeforeDrop,
    /// `wal-get` could not fetch ahead.
    FetchAhead,
    /// The backup has fewer copies, or less parity, than was asked for.
    FewerCopies,
    /// A file of the source is not in the backup.
    FileLeftOut,
    /// The archive has another history under this timeline's number.
    ForeignTimeline,
    /// Somebody has deleted or overwritten locked objects, so a restore may lack the latest data.
    HiddenObjects,
    /// A symbolic link of the source is not made again.
    LinkNotMade,
    /// The output shares files with its inputs.
    LinkedOutput,
    /// A new backup, or what it needs, may not be locked for as long as was asked.
    LockMissing,
    /// A member of the repository is absent.
    MemberAbsent,
    /// A destination has no room.
    MemberFull,
    /// The repository has no backup yet.
    NoBackup,
    /// A backup or the repository has no WAL.
    NoWal,
    /// The server does not archive its WAL.
    NotArchiving,
    /// The log could not be written.
    NotLogged,
    /// A mount could not make or remove the pin that keeps its backup from `expire`.
    NotPinned,
    /// The result, or some warnings, could not be printed.
    NotPrinted,
    /// Some bytes could not be checked.
    NotVerified,
    /// The backup builds on one that is encrypted to another key.
    OldKeyNeeded,
    /// The pin of a mount is a week old, or cannot be read.
    OldPin,
    /// The backup builds on one that cannot be restored.
    ParentDamaged,
    /// The archive keeps the `.partial` segment that it had.
    PartialKept,
    /// A setting names a path that this host lacks.
    PathMissing,
    /// Root owns the result.
    RootOwner,
    /// The server sent a warning.
    ServerWarning,
    /// A command that `setup` has run has given a warning.
    SetupUnfinished,
    /// More than one timeline is in use.
    SeveralLiveTimelines,
    /// Two destinations of a backup with copies or parity lie on one device.
    SharedDevice,
    /// A file changed while it was read.
    SourceChanged,
    /// Recovery creates a tablespace in the source's place for it.
    TablespaceCreated,
    /// The place of a tablespace has files that are no part of the restore.
    TablespaceInUse,
    /// There was a warning when the backup was taken.
    TakenWithWarning,
    /// The archive does not reach the target yet.
    TargetNotArchived,
    /// Standbys have to name the live timeline.
    TimelinePinned,
    /// Something could not be read, and may be whole.
    Trouble,
    /// Something is not encrypted, although the rest is.
    Unencrypted,
    /// Recovery empties the unlogged tables of a stopped cluster.
    UnloggedEmptied,
    /// `-T` names no tablespace.
    UnusedMapping,
    /// One member's copy of an archived file cannot be used.
    WalCopyDamaged,
}

impl WarningCode {
    /// By name.
    pub const ALL: &[Self] = Self::VARIANTS;
}
