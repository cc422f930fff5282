//! Segments that are fetched before the server asks for them.
//!
//! They wait in `pg_wal/pbackup-spool` as `<name>-<fingerprint>`, so that handing one over is a
//! rename. The spool is never synced and never trusted: each file is checked once more, and
//! without it the archive is asked.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use blockio::internal::limits;
use blockio::{Disk, Mode, in_parallel};
use jiff::Timestamp;
use postgres::internal::timeline_of;
use postgres::wal::{FileName, Segment, SegmentSize};
use store::Permissions;
use store::internal::RecoveringServer;
use store::repository::{Fingerprint, Repository};

use crate::configuration::streams_when_caught_up;
use crate::{Error, Result, Task};

const DIRECTORY: &str = "pbackup-spool";
/// Marks a segment that the filler has promised.
const COMING: &str = "coming";
/// After this long, fetching it a second time is the better bet.
const PATIENCE: Duration = Duration::from_secs(5);
const SPOOL_BYTES_MAX: u64 = 2 << 30;
/// Starts the name of an empty directory, which says what the repository was last told, and when.
const NOTED: &str = "noted.";
/// So that telling the repository costs a fetch next to nothing.
const NOTED_FOR: Duration = Duration::from_secs(60);

pub struct Spool<'a> {
    disk: &'a Disk,
    path: PathBuf,
}

/// A file of the spool.
struct Spooled {
    name: FileName,
    /// Its fingerprint, or [`COMING`].
    state: String,
    path: PathBuf,
}

pub fn permissions(directory: &Path, disk: &Disk) -> Permissions {
    Permissions::of_cluster(Mode(disk.metadata(directory).map_or(0, |found| found.mode())))
}

/// The segments from `first` on that the spool may hold.
fn window(first: Segment, count: usize, size: SegmentSize) -> Vec<FileName> {
    let count = count.min((SPOOL_BYTES_MAX / size.bytes()) as usize);
    let segments = std::iter::successors(Some(first), |segment| Some(segment.next()));
    segments.take(count).map(|segment| FileName::of_segment(segment, size)).collect()
}

impl<'a> Spool<'a> {
    pub fn of(wal_directory: &Path, disk: &'a Disk) -> Self {
        Self { disk, path: wal_directory.join(DIRECTORY) }
    }

    fn files(&self) -> Vec<Spooled> {
        let names = self.disk.list(&self.path).unwrap_or_default();
        let parse = |file: &std::ffi::OsString| {
            let (name, state) = file.to_str()?.split_once('-')?;
            Some(Spooled {
                name: name.parse().ok()?,
                state: state.into(),
                path: self.path.join(file),
            })
        };
        names.iter().filter_map(parse).collect()
    }

    /// Where `name` is ready, for a reader that checks what it reads.
    pub fn find(&self, name: &FileName) -> Option<PathBuf> {
        let found =
            self.files().into_iter().find(|file| file.name == *name && file.state != COMING);
        found.map(|file| file.path)
    }

    fn is_being_filled(&self) -> bool {
        matches!(self.disk.try_lock_directory(&self.path), Ok(None))
    }

    /// Moves `name` to `target`, and says whether that worked.
    pub fn deliver(&self, name: &FileName, target: &Path) -> bool {
        let began = Instant::now();
        loop {
            let Some(file) = self.files().into_iter().find(|file| file.name == *name) else {
                return false;
            };
            if file.state != COMING {
                let is_whole = Fingerprint::of_file(self.disk, &file.path)
                    .is_ok_and(|found| found.to_string() == file.state);
                return is_whole && self.disk.rename(&file.path, target).is_ok();
            }
            if began.elapsed() > PATIENCE || !self.is_being_filled() {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Drops what the server has passed, and starts a filler if half of the spool is empty.
    pub fn keep_filled(
        &self,
        name: &FileName,
        ahead: usize,
        size: SegmentSize,
        repository: &Repository,
        task: &Task,
    ) -> Result<()> {
        let Some(next) = name.segment(size).map(Segment::next) else { return Ok(()) };
        let (wanted, mut files) = (window(next, ahead, size), self.files());
        for passed in files.extract_if(.., |file| !wanted.contains(&file.name)) {
            let _ = self.disk.remove_file(&passed.path);
        }
        let first_lacking = wanted.iter().find(|name| files.iter().all(|file| file.name != **name));
        let Some(first_lacking) = first_lacking.filter(|_| files.len() <= wanted.len() / 2) else {
            return Ok(());
        };
        if self.is_being_filled() || !repository.archive().has(first_lacking)? {
            return Ok(());
        }
        self.make()?;
        let mut filler = Command::new(&task.context.program);
        filler.args([
            "wal-get",
            "--fill-spool",
            "--ahead",
            &ahead.to_string(),
            "-j",
            &task.jobs().to_string(),
        ]);
        for member in repository.present() {
            filler.arg("--repo").arg(member);
        }
        for settings in task.settings_of(repository) {
            filler.arg("--storage").arg(settings.to_string());
        }
        for file in task.keys.files() {
            filler.arg("--identity").arg(file);
        }
        filler.arg(wanted[0].as_str()).arg(std::path::absolute(&self.path)?);
        // It stays in the server's process group, so that a shutdown ends it too.
        filler.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(())
    }

    /// Has `expire` spare `name` and what follows. Recovery goes on if that fails, as it does from a
    /// read-only mount.
    fn note_recovery(&self, name: &FileName, repository: &Repository) {
        let stamp = |name: &FileName| self.path.join(format!("{NOTED}{name}"));
        if let Some(noted) = self.noted() {
            let written = self.disk.metadata(&stamp(&noted)).map_or(0, |found| found.mtime());
            let is_fresh = Timestamp::now().as_second().abs_diff(written) < NOTED_FOR.as_secs();
            // A server goes back to its redo point when it starts.
            if is_fresh && timeline_of(&noted) == timeline_of(name) && noted <= *name {
                return;
            }
            let _ = self.disk.remove_directory(&stamp(&noted));
        }
        let _ = self.server().and_then(|server| server.announce(repository, name));
        let _ = self.make().and_then(|mode| self.disk.make_directory(&stamp(name), mode));
    }

    fn noted(&self) -> Option<FileName> {
        let names = self.disk.list(&self.path).ok()?;
        names.iter().find_map(|name| name.to_str()?.strip_prefix(NOTED)?.parse().ok())
    }

    fn data_directory(&self) -> &Path {
        self.path.ancestors().nth(2).unwrap_or(Path::new(""))
    }

    fn server(&self) -> store::Result<RecoveringServer> {
        Ok(RecoveringServer::at(&store::internal::resolve(self.disk, self.data_directory())?))
    }

    /// Returns the mode of its directory.
    fn make(&self) -> blockio::Result<Mode> {
        let mode = permissions(self.path.parent().unwrap_or(&self.path), self.disk).directory();
        self.disk.ensure_directory(&self.path, mode).map(|_| mode)
    }

    fn has_signal(&self, name: &str) -> bool {
        self.disk.metadata(&self.data_directory().join(name)).is_ok()
    }

    /// After the archive has not had `missed`. A server reads ahead, so it may yet pause or wait
    /// out a delay, and come back for more.
    pub fn note_miss(&self, missed: &FileName, repository: &Repository) {
        let may_come_back = if self.has_signal("standby.signal") {
            !streams_when_caught_up(self.disk, self.data_directory())
        } else {
            // It ends by asking for a history file.
            missed.is_segment() && self.has_signal("recovery.signal")
        };
        if !may_come_back {
            return self.end_recovery(repository);
        }
        self.files().iter().for_each(|file| _ = self.disk.remove_file(&file.path));
        if let Some(noted) = self.noted().filter(|_| missed.is_segment()) {
            // It has all before `missed`, but it also asks on timelines that it has not reached.
            let is_next = timeline_of(missed) == timeline_of(&noted) && noted < *missed;
            self.note_recovery(if is_next { missed } else { &noted }, repository);
        }
    }

    /// After `name` was handed over. A promoted server fetches one last history file.
    pub fn note_delivery(&self, name: &FileName, repository: &Repository) {
        if name.is_segment() {
            self.note_recovery(name, repository);
        } else if !self.has_signal("standby.signal") && !self.has_signal("recovery.signal") {
            self.end_recovery(repository);
        }
    }

    /// A server that has fetched nothing since the last time costs the repository nothing.
    fn end_recovery(&self, repository: &Repository) {
        if self.noted().is_some() {
            let _ = self.server().and_then(|server| server.withdraw(repository));
        }
        // A filler may add a file between the listing and the end.
        for _ in 0..3 {
            if self.disk.remove_tree(&self.path).is_ok() || self.disk.metadata(&self.path).is_err()
            {
                return;
            }
        }
    }
}

/// Fetches into the spool at `path` what it lacks from `first` on.
pub fn fill(
    path: &Path,
    first: &FileName,
    ahead: usize,
    repository: &Repository,
    task: &Task,
) -> Result<()> {
    let disk = &task.disk;
    let spool = Spool { disk, path: path.into() };
    let (Some(_lock), Some(size)) =
        (disk.try_lock_directory(&spool.path)?, repository.wal_segment_size()?)
    else {
        return Ok(());
    };
    // Each is in memory as it is stored, decrypted and decoded. The server's own fetch needs as much.
    let each_bytes = 3 * size.bytes();
    limits::require_memory(2 * each_bytes, "fetching ahead")?;
    let (mut files, mut promised) = (spool.files(), Vec::new());
    for abandoned in files.extract_if(.., |file| file.state == COMING) {
        disk.remove_file(&abandoned.path)?;
    }
    let wanted = first.segment(size).map_or(Vec::new(), |first| window(first, ahead, size));
    for name in wanted.into_iter().filter(|name| files.iter().all(|file| file.name != *name)) {
        if !repository.archive().has(&name)? {
            break;
        }
        let path = spool.path.join(format!("{name}-{COMING}"));
        disk.create(&path, permissions(&spool.path, disk).file())?;
        promised.push((name, path));
    }
    let at_once = limits::fit(task.jobs().min(promised.len()), each_bytes);
    let fetched = in_parallel(&promised, at_once, |(name, path)| {
        if let Some((fingerprint, content)) = repository.archive().get(name, drop)? {
            let file = disk.open_to_change(path)?;
            file.write_all(&content, 0)?;
            file.close()?;
            disk.rename(path, &spool.path.join(format!("{name}-{fingerprint}")))?;
        }
        Ok::<_, Error>(())
    });
    fetched.map(drop)
}
