//! Word to the next `wal-push` or `wal-get` that a member hangs, in `$TMPDIR/pbackup-hung-<user>`.
//!
//! Without it, each segment would wait out the time-out, and could leave one more process that
//! cannot be killed. Such a process keeps its note locked, so the lock ends with the hang.
//! The notes only save time, so every failure here is ignored.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blockio::Disk;
use blockio::internal::{Watched, private_folder};
use store::repository::Fingerprint;

/// This often a member that hangs gets its whole time-out again.
const VALID_FOR: Duration = Duration::from_secs(600);

pub struct Notes {
    /// The members that get little time because of a note.
    suspects: Vec<Arc<Watched>>,
}

/// Another user must not be able to keep WAL from a member.
fn folder(may_make: bool) -> Option<PathBuf> {
    private_folder("hung", may_make)
}

fn name_of(member: &Path) -> String {
    Fingerprint::of(member.as_os_str().as_encoded_bytes()).to_string()
}

impl Notes {
    /// Gives up the members that a process still waits for, and suspects the other noted ones.
    pub fn recall(disk: &Disk) -> Self {
        let mut notes = Self { suspects: Vec::new() };
        for entry in
            folder(false).and_then(|it| fs::read_dir(it).ok()).into_iter().flatten().flatten()
        {
            let _ = notes.heed(&entry.path(), disk);
        }
        notes
    }

    fn heed(&mut self, path: &Path, disk: &Disk) -> std::io::Result<()> {
        let (mut note, mut text) = (File::open(path)?, Vec::new());
        note.read_to_end(&mut text)?;
        let member = PathBuf::from(OsString::from_vec(text));
        if !path.ends_with(name_of(&member)) {
            return Ok(());
        }
        if let Err(TryLockError::WouldBlock) = note.try_lock_shared() {
            Watched::at(disk, &member).give_up("it has not answered an earlier command yet".into());
        } else if note.metadata()?.modified()?.elapsed().is_ok_and(|age| age < VALID_FOR) {
            self.suspects.push_mut(Watched::at(disk, &member)).suspect();
        } else {
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Notes that `member` hangs.
    pub fn add(&self, member: &Watched) {
        let open = |folder: PathBuf| {
            File::options().append(true).create(true).open(folder.join(name_of(member.path())))
        };
        if let Some(Ok(mut note)) = folder(true).map(open) {
            if note.metadata().is_ok_and(|found| found.len() == 0) {
                let _ = note.write_all(member.path().as_os_str().as_encoded_bytes());
            }
            let _ = note.try_lock();
            // Until the last thread has ended.
            std::mem::forget(note);
        }
    }

    /// Removes the notes of members that have answered. After a failure it also removes those that
    /// have cut a member's time short, and says whether there were any.
    pub fn review(self, has_succeeded: bool) -> bool {
        let mut was_hasty = false;
        for member in self.suspects.iter().filter(|it| it.is_member()) {
            let hangs = member.verdict().is_some();
            if !(hangs && has_succeeded) {
                let note = folder(false).map(|folder| folder.join(name_of(member.path())));
                was_hasty |= note.is_some_and(|note| fs::remove_file(note).is_ok()) && hangs;
            }
        }
        was_hasty
    }
}
