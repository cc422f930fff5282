//! The ways in which a seed can fail.

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// What ends a seed.
#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub detail: String,
}

/// The promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Fault {
    #[error("a restore has the wrong rows")]
    WrongRows,
    #[error("a server does not start or keep running")]
    ServerFails,
    #[error("a window that list shows cannot be restored")]
    FalseWindow,
    #[error("check passes, but restore objects")]
    FalseCheck,
    #[error("a history without mistakes got a warning or a refusal")]
    FalseAlarm,
    #[error("a restore was refused after its dry run had passed")]
    FalseDryRun,
    #[error("a copy of the repository cannot do what its source can")]
    FalseCopy,
    #[error("expire deleted what production needs")]
    ExpireLosesProduction,
    #[error("--delta deleted commits that were not archived")]
    DeltaLosesCommits,
    #[error("a replacement writes to a timeline that the archive has already")]
    TimelineReused,
    #[error("a server cannot archive its WAL")]
    ArchivingFails,
    #[error("a mistake cannot be mended")]
    NotMended,
    #[error("pbackup crashed, or did not understand its arguments")]
    NoAnswer,
    #[error("the simulation has a bug")]
    Simulation,
}

impl Failure {
    pub fn new(fault: Fault, detail: impl Into<String>) -> Self {
        Self { fault, detail: detail.into() }
    }
}

/// Fails with `fault` unless `is_right`.
pub fn require(is_right: bool, fault: Fault, detail: impl Into<String>) -> Result {
    if is_right { Ok(()) } else { Err(Failure::new(fault, detail)) }
}
