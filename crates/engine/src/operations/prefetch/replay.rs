//! Which segment a server is replaying, as its startup process shows in `/proc`.
//!
//! SQL would tell it more exactly, but not in crash recovery, nor before a backup is consistent.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use blockio::Disk;
use postgres::postmaster::{self, PidFile};
use postgres::wal::{Segment, SegmentSize};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplayPosition {
    NoServer,
    /// It is starting, or between two segments.
    Unknown,
    At(Segment),
    /// The server runs, and is not recovering.
    Ended,
}

pub struct Replay<'a> {
    root: &'a Path,
    size: SegmentSize,
    disk: &'a Disk,
    /// The startup process's folder in `/proc`.
    startup: Option<PathBuf>,
}

impl<'a> Replay<'a> {
    pub fn new(root: &'a Path, size: SegmentSize, disk: &'a Disk) -> Self {
        Self { root, size, disk, startup: None }
    }

    pub fn progress(&mut self) -> ReplayPosition {
        if let Some(process) = &self.startup
            && let Some(title) = startup_title(process)
        {
            let named = title.split(' ').find_map(|word| Segment::parse(word.as_ref(), self.size));
            return named
                .or_else(|| self.open_segment(process))
                .map_or(ReplayPosition::Unknown, ReplayPosition::At);
        }
        let text =
            self.disk.read(&self.root.join(postmaster::PID_PATH), 1 << 20).unwrap_or_default();
        let is_alive = |file: &PidFile| Path::new(&format!("/proc/{}", file.pid)).exists();
        let Some(PidFile { pid, is_ready, .. }) = PidFile::parse(&text).ok().filter(is_alive)
        else {
            return ReplayPosition::NoServer;
        };
        self.startup = children(pid).find(|process| startup_title(process).is_some());
        if self.startup.is_none() && is_ready {
            ReplayPosition::Ended
        } else {
            ReplayPosition::Unknown
        }
    }

    /// For a server with `update_process_title = off`.
    fn open_segment(&self, process: &Path) -> Option<Segment> {
        let targets = fs::read_dir(process.join("fd"))
            .ok()?
            .flatten()
            .filter_map(|link| fs::read_link(link.path()).ok());
        targets.filter_map(|target| Segment::parse(target.file_name()?, self.size)).max()
    }
}

/// The title is `postgres: [cluster_name: ]startup [activity]`.
fn startup_title(process: &Path) -> Option<String> {
    let title =
        String::from_utf8_lossy(&fs::read(process.join("cmdline")).ok()?).replace('\0', " ");
    let rest = title.split(": ").skip(1).take(2).find_map(|part| part.strip_prefix("startup "))?;
    // A role may be called startup too, but a backend's title goes on with its database.
    ["", "recovering", "waiting"].contains(&rest.split(' ').next()?).then(|| rest.into())
}

fn children(parent: i32) -> impl Iterator<Item = PathBuf> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let is_numbered =
        |entry: &fs::DirEntry| entry.file_name().as_bytes().iter().all(u8::is_ascii_digit);
    processes.filter(is_numbered).map(|entry| entry.path()).filter(move |process| {
        // After the name in brackets come the state and the parent.
        let stat = fs::read_to_string(process.join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(1)?.parse().ok())
            == Some(parent)
    })
}
