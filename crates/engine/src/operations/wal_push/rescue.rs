//! `pbackup wal-push DIR`: archiving what a dead server has left in its `pg_wal`.
//!
//! Its last segment is stored as a `.partial` file. So that never hides a longer one, from
//! `wal-receive` or from another server, and never stands in the way of the whole segment.

mod origin;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::internal::{first_timeline, timeline_of};
use postgres::wal::{self, FileName, Segment, SegmentSize};

use self::origin::LastSegment;
pub use self::origin::Witness;
use crate::bounds::SEGMENT_BYTES_MAX;
use crate::options::RepositoryOptions;
use crate::{Result, Task, directory, repository};

/// At the start of a segment's name.
const TIMELINE_DIGITS: usize = 8;

pub struct LeftFile {
    pub path: PathBuf,
    /// Of its timeline. Only its content tells whether it is finished: `restore` marks any as done.
    pub is_last: bool,
}

/// The files to archive, oldest first. `given` is the data directory, or its `pg_wal`.
pub fn left_in(
    given: &Path,
    witness: Witness,
    flags: &RepositoryOptions,
    task: &Task,
) -> Result<Vec<LeftFile>> {
    let (disk, inside) = (&task.disk, given.join("pg_wal"));
    let folder = if disk.metadata(&inside).is_ok() { inside } else { std::path::absolute(given)? };
    if directory::has_writer(&folder, disk) {
        fail!(
            Refused,
            "a server is running on {given:?}\nhint: To have it archive its WAL, run `pbackup check` with -d."
        );
    }
    let repository = repository::open(flags, task)?;
    let archived = repository.archive().list()?;
    let wal = LeftWal::read(folder, task)?;
    let Some(last) = wal.segments().next_back() else {
        fail!(
            Usage,
            "{given:?} has no WAL\nhint: Give the server's data directory, or its pg_wal."
        );
    };
    let plan = origin::require_production(&wal, last, witness, &repository, &archived, task)?;
    // A standby marks what it has streamed as done, whether or not its primary archived that.
    let newest = archived.keys().rfind(|name| name.is_segment());
    let is_owed =
        |name: &&FileName| !wal.is_done(name) || wal.is_ready(name) || Some(*name) > newest;
    let left = |name: &FileName| {
        let next = wal.used.range(name..).skip(1).find(|it| it.is_segment());
        // On whichever timeline the WAL has gone on in a later segment, this one is whole.
        let is_last = name.is_segment()
            && next.is_none_or(|next| {
                next.as_str()[TIMELINE_DIGITS..] <= name.as_str()[TIMELINE_DIGITS..]
            });
        LeftFile { path: wal.folder.join(name.as_str()), is_last: is_last && !wal.is_ready(name) }
    };
    let is_wanted = |name: &&FileName| *name != last || plan == LastSegment::Archive;
    Ok(wal.used.iter().filter(is_owed).filter(is_wanted).map(left).collect())
}

/// The `pg_wal` of a stopped server.
struct LeftWal {
    folder: PathBuf,
    /// The segments that hold WAL, and any other file that waits for the archiver.
    used: BTreeSet<FileName>,
    /// The names in its `archive_status`.
    statuses: BTreeSet<OsString>,
}

impl LeftWal {
    fn read(folder: PathBuf, task: &Task) -> Result<Self> {
        let statuses = if_exists(task.disk.list(&folder.join("archive_status")))?;
        let names = task.disk.list(&folder)?;
        let names = names.iter().filter_map(|it| it.to_str()?.parse::<FileName>().ok());
        let statuses = statuses.into_iter().flatten().collect();
        let mut wal = Self { folder, used: BTreeSet::new(), statuses };
        for name in BTreeSet::from_iter(names) {
            let before = wal.segments().next_back();
            let is_first = before.is_none_or(|it| timeline_of(it) != timeline_of(&name));
            if wal.is_ready(&name)
                || name.is_segment() && !is_unused(&name, &wal.folder, is_first, task)?
            {
                wal.used.insert(name);
            }
        }
        Ok(wal)
    }

    fn segments(&self) -> impl DoubleEndedIterator<Item = &FileName> + Clone {
        self.used.iter().filter(|name| name.is_segment())
    }

    fn is_ready(&self, name: &FileName) -> bool {
        self.statuses.contains(OsStr::new(&format!("{name}.ready")))
    }

    fn is_done(&self, name: &FileName) -> bool {
        self.statuses.contains(OsStr::new(&format!("{name}.done")))
    }
}

/// Whether it was made ahead of time, or is an old segment that waits to be used again. After a
/// recovery, that may have its old number. Only the first of a timeline starts as another's.
fn is_unused(name: &FileName, folder: &Path, is_first: bool, task: &Task) -> Result<bool> {
    let (path, mut header) = (&folder.join(name.as_str()), [0; wal::HEADER_BYTES]);
    task.disk.open(path)?.read_up_to(&mut header, 0)?;
    let Ok((system, size)) = wal::identify(&header) else {
        // Anything else is damage, which archiving it will report.
        let content = task.disk.read(path, SEGMENT_BYTES_MAX)?;
        return Ok(
            SegmentSize::new(content.len() as u32).is_ok() && content.iter().all(|byte| *byte == 0)
        );
    };
    let is_renamed = |it: Segment| wal::check_header(&header, it.number, size, system).is_err();
    Ok(name.segment(size).is_some_and(is_renamed)
        || !is_first && first_timeline(&header) != timeline_of(name))
}
