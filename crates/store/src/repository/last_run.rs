//! When a repository was last verified and drilled: `pbackup-last-<command>` on each member.
//!
//! Only monitoring reads these, so a failure to write or read one is no error.

use blockio::{Durability, StagedFile};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Repository;

const FILE_BYTES_MAX: usize = 64 << 10;

/// The end of a `verify` or a `drill`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LastRun {
    /// By the clock of the host that ran it.
    pub finished: Timestamp,
    /// How long it took.
    pub seconds: f64,
    /// Whether it found all in order.
    pub has_passed: bool,
}

impl LastRun {
    /// Replaces that of the same `command`.
    pub fn write(&self, command: &str, repository: &Repository) {
        let text = serde_json::to_vec(self).expect("it has only text and numbers");
        let (disk, mode) = (repository.disk.for_notes(), repository.permissions.file());
        for member in repository.present() {
            let staged = StagedFile::with_content(&disk, &member.join(name(command)), mode, &text);
            let _ = staged.and_then(|staged| staged.publish(Durability::None));
        }
    }

    /// The newest that any member has.
    pub fn read(command: &str, repository: &Repository) -> Option<Self> {
        let found = repository.present().filter_map(|member| {
            let text = repository.disk.read(&member.join(name(command)), FILE_BYTES_MAX).ok()?;
            serde_json::from_slice::<Self>(&text).ok()
        });
        found.max_by_key(|run| run.finished)
    }
}

fn name(command: &str) -> String {
    format!("pbackup-last-{command}")
}
