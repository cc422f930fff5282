//! What pbackup decides and does: plain options go in, and typed results come out.
//!
//! It knows no command line, terminal, JSON key or exit status. Facts are gathered first, and
//! decisions are pure functions of them.
//!
//! - `survey` gathers what a repository holds, and `history` answers every question about time.
//! - `admission` lets into the archive only what fits it.
//! - `restore` makes the tree of a backup into a copy, a replacement or a standby.
//! - `deletion` removes and overwrites, each time with a proof.
//! - `directory` and `configuration` tell what a directory holds, and how a server is set up.
//! - `owner` says whose the files are that root makes.

mod admission;
mod configuration;
mod context;
mod deletion;
mod directory;
mod error;
mod history;
mod owner;
mod restore;
mod survey;
mod warning;
mod words;

use self::context::Context;
use self::error::{Error, Result};
use self::warning::{Warning, WarningCode};

/// For pbackup's other crates. It is not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::admission::{Admission, pass_on_given_up, supply_histories, unfit_timelines};
    pub use crate::configuration::streams_when_caught_up;
    pub use crate::context::Context;
    pub use crate::deletion::{Clearance, Expired, ExpiryOptions, expire, is_copy_of};
    pub use crate::directory::link;
    pub use crate::error::Error;
    pub use crate::history::{
        BackupIndex, Branch, BranchIndex, BranchName, HistoryFile, Place, Planner, Problem,
        RecoveryEnd, RecoveryRequest, RetentionRules, State, Target, TargetTimeline, Window,
    };
    pub use crate::owner::Ownership;
    pub use crate::restore::{
        Course, Edits, Options, Prepared, PushCommand, Role, TablespacePlaces, TargetAction,
        TurnedOff, occupied_folder, prepare,
    };
    pub use crate::survey::Survey;
    pub use crate::warning::{Warning, WarningCode};
}
