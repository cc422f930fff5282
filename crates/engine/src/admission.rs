//! What enters the archive must fit it.
//!
//! The archive refuses a name that it has with other content. That leaves a server with the same
//! timeline number and another past, whose segments may have names that the archive lacks.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use blockio::{if_exists, in_parallel, is_object};
use compress::{Codec, Spec};
use postgres::control::{self, ControlFile};
use postgres::internal::{SegmentPages, timeline_of};
use postgres::wal::{self, FileName, Reader, Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, Timeline};
use store::internal::{GivenUp, WalHole, copies, publish_wal, server_beside, stage_wal};
use store::repository::{Fingerprint, Packing, Pushed, Repository, RepositoryError};

use crate::bounds::SEGMENT_BYTES_MAX;
use crate::history::{HistoryFile, WalFile};
use crate::refusal::Refusal;
use crate::survey::{Survey, read_history};
use crate::{Error, Result, Task, deletion};

const FILE_BYTES_MAX: usize = 1 << 20;
/// The most files that are written before the first is published.
const WAITING_MAX: usize = 32;

/// The way from one server's `pg_wal` into the archive.
#[derive(Clone, Copy)]
pub struct Admission<'a> {
    pub repository: &'a Repository,
    /// The folder that the files lie in.
    pub wal: &'a Path,
    pub packing: Packing<'a>,
    /// Whether the segment is the last of a server that has died, and so may be unfinished.
    pub is_last: bool,
    pub task: &'a Task,
}

impl Admission<'_> {
    /// Fails unless the server that wrote `name` is on the archive's branch of that timeline.
    /// Archives the history files that it never did. That settles the later segments too.
    pub fn admit(&self, name: &FileName) -> Result<()> {
        let timeline = timeline_of(name);
        if timeline != Timeline(1) && !self.follows_own(name)? {
            self.admit_timeline(timeline, name)?;
        }
        if name.has_pages() { self.require_same_past(name) } else { Ok(()) }
    }

    /// Archives the first of `names`, which was admitted, and as many of the rest as it can, in
    /// order. Gives nothing if the archive keeps another `.partial` in place of the first.
    pub fn push(&self, names: &[FileName], at_once: usize) -> Result<Vec<Pushed>> {
        // What waits for its turn lies on the members, but for one on another host in memory.
        let waiting_max = if self.repository.present().any(is_object) {
            at_once
        } else {
            at_once.max(WAITING_MAX)
        };
        let mut batches = names.chunks(waiting_max);
        let first = self.push_batch(batches.next().unwrap_or_default(), &names[0], at_once);
        let mut pushed = match first.as_ref().err().and_then(Error::cause) {
            // The later ones may have taken the last room.
            Some(store::Error::Io(cause)) if cause.is_out_of_space() && names.len() > 1 => {
                return self.push(&names[..1], 1);
            }
            Some(store::Error::Repository(RepositoryError::Conflict { .. })) => {
                return self.replace_partial(&names[0])?.map_or(first, Ok);
            }
            _ => first?,
        };
        for (done, batch) in (1..).zip(batches) {
            if pushed.len() < done * waiting_max {
                break;
            }
            // Its own turn will come, and say what is wrong.
            pushed.extend(self.push_batch(batch, &names[0], at_once).unwrap_or_default());
        }
        Ok(pushed)
    }

    /// Fails only for the first.
    fn push_batch(
        &self,
        names: &[FileName],
        offered: &FileName,
        at_once: usize,
    ) -> Result<Vec<Pushed>> {
        let archive = self.repository.archive();
        let stage = |name: &FileName| {
            let stored_as = self.partial_name(name)?.unwrap_or(name.clone());
            let mut staged =
                stage_wal(archive, &self.wal.join(name.as_str()), &stored_as, self.packing)?;
            staged.is_ahead = name != offered;
            Ok(staged)
        };
        let staged = in_parallel(names, at_once, |name| match stage(name) {
            Err(error) if *name == names[0] => Err::<_, Error>(error),
            staged => Ok(staged.ok()),
        })?;
        Ok(publish_wal(archive, staged.into_iter().map_while(|it| it).collect())?)
    }

    /// Each standby that is promoted in a segment archives as much as it has of it.
    /// Gives nothing for any other file.
    fn replace_partial(&self, name: &FileName) -> Result<Option<Vec<Pushed>>> {
        let path = self.wal.join(name.as_str());
        let name = &self.partial_name(name)?.unwrap_or(name.clone());
        if name.is_segment() || !name.has_pages() {
            return Ok(None);
        }
        deletion::replace_shorter(self.repository, name, &path, self.packing, self.task)
            .map(|pushed| Some(Vec::from_iter(pushed)))
    }

    /// For an unfinished segment, such as one with a fork in it. A standby that was down during a failover
    /// goes on with the next timeline's copy, and later offers its own as if that were whole.
    fn partial_name(&self, name: &FileName) -> Result<Option<FileName>> {
        if self.is_last {
            let content = self.task.disk.read(&self.wal.join(name.as_str()), SEGMENT_BYTES_MAX)?;
            let Ok((_, size)) = wal::identify(&content) else { return Ok(None) };
            let end = SegmentPages::new(&content).map(|mut pages| end_of_records(&mut pages, size));
            let ends = name.segment(size).zip(end);
            let short = ends.filter(|(segment, end)| *end < size.start_of(segment.next().number));
            return Ok(short.map(|(segment, _)| WalFile { segment, is_partial: true }.name(size)));
        }
        let (disk, timeline) = (&self.task.disk, timeline_of(name));
        let control = self.control().filter(|it| name.is_segment() && it.timeline > timeline);
        let Some(ControlFile { timeline: own, wal_segment_size: size, .. }) = control else {
            return Ok(None);
        };
        let text = disk.read(&self.wal.join(FileName::of_history(own).as_str()), FILE_BYTES_MAX);
        let history = text.ok().and_then(|text| HistoryFile::parse(own, &text, None).ok());
        let fork = history.and_then(|it| it.ends().find(|(ancestor, _)| *ancestor == timeline));
        let found = name.segment(size).zip(fork.map(|(_, fork)| fork));
        let Some((segment, fork)) = found.filter(|(it, fork)| it.number == size.segment_of(*fork))
        else {
            return Ok(None);
        };
        let content = disk.read(&self.wal.join(name.as_str()), size.bytes() as usize)?;
        let Some(mut pages) = SegmentPages::new(&content) else { return Ok(None) };
        let end = end_of_records(&mut pages, size);
        let is_finished = end >= size.start_of(segment.next().number) || pages.has_last_page();
        let is_whole = is_finished && end >= fork;
        Ok((!is_whole).then(|| WalFile { segment, is_partial: true }.name(size)))
    }

    fn control_bytes(&self) -> Option<Vec<u8>> {
        let root = self.wal.parent().unwrap_or("..".as_ref());
        self.task.disk.read(&root.join(control::PATH), FILE_BYTES_MAX).ok()
    }

    fn control(&self) -> Option<ControlFile> {
        ControlFile::parse(&self.control_bytes()?).ok()
    }

    fn is_of_unknown_major(&self) -> bool {
        self.control_bytes().is_some_and(|bytes| ControlFile::parse(&bytes).is_err())
    }

    /// Whether the archive has this server's own segment before `name`, and so has admitted its
    /// timeline. That saves a store a request for each segment.
    fn follows_own(&self, name: &FileName) -> Result<bool> {
        let size = self
            .repository
            .wal_segment_size()?
            .filter(|_| self.repository.present().any(is_object));
        let earlier = size.and_then(|size| {
            let segment = name.segment(size).filter(|_| name.is_segment())?;
            Some(FileName::of_segment(
                Segment { number: SegmentNumber(segment.number.0.checked_sub(1)?), ..segment },
                size,
            ))
        });
        let Some(earlier) = earlier else { return Ok(false) };
        let archived =
            copies(self.repository.archive(), &earlier)?.first().map(|copy| copy.facts.fingerprint);
        Ok(archived.is_some_and(|it| {
            Fingerprint::of_file(&self.task.disk, &self.wal.join(earlier.as_str()))
                .is_ok_and(|ours| ours == it)
        }))
    }

    fn admit_timeline(&self, timeline: Timeline, asked: &FileName) -> Result<()> {
        let (name, archive) = (FileName::of_history(timeline), self.repository.archive());
        let path = self.wal.join(name.as_str());
        let Some(text) = if_exists(self.task.disk.read(&path, FILE_BYTES_MAX))? else {
            return Ok(());
        };
        let fingerprint = Fingerprint::of(&text);
        if copies(archive, &name)?.iter().any(|copy| copy.facts.fingerprint == fingerprint) {
            return Ok(());
        }
        let not_wal = |detail: String| RepositoryError::NotWal { path: path.clone(), detail };
        let history = match HistoryFile::parse(timeline, &text, None) {
            Ok(history) if history.ends().count() > 1 => history,
            // A crash can leave one empty. That is no reason to refuse the segments.
            Ok(_) if *asked != name => return Ok(()),
            Ok(_) => return Err(not_wal("it is empty, or names no earlier timeline".into()).into()),
            Err(_) if self.is_of_unknown_major() => return Ok(()),
            Err(error) => return Err(not_wal(error.to_string()).into()),
        };
        self.require_same_cluster(&path)?;
        for (theirs, copies) in store::internal::histories(archive)? {
            // One that cannot be read must not stop the archiver.
            if read_history(theirs, &copies, self.task).is_ok_and(|it| it.clashes_with(&history)) {
                return Err(Refusal::OtherHistory { ours: timeline, theirs }.into());
            }
        }
        if asked.has_pages() {
            self.require_same_past(asked)?;
        }
        let way: BTreeSet<_> = history.ends().map(|(it, _)| FileName::of_history(it)).collect();
        for name in way.iter().filter(|name| *name != asked) {
            let path = self.wal.join(name.as_str());
            let found = if_exists(self.task.disk.metadata(&path))?;
            if found.is_some_and(|found| found.len() > 0) && !archive.has(name)? {
                archive.push(&path, name, self.packing)?;
            }
        }
        Ok(())
    }

    /// A history file does not name its cluster, as a segment does.
    fn require_same_cluster(&self, path: &Path) -> Result<()> {
        match self.repository.source()?.zip(server_beside(self.repository, path)?) {
            Some((held, offered)) if held != offered => {
                Err(RepositoryError::OtherSource { held, offered }.into())
            }
            _ => Ok(()),
        }
    }

    /// A server that has had archiving off has earlier segments without a status file.
    fn require_same_past(&self, name: &FileName) -> Result<()> {
        let (disk, statuses) = (&self.task.disk, self.wal.join("archive_status"));
        let exists = |path: &Path| disk.metadata(path).is_ok();
        let size = self.repository.wal_segment_size()?.filter(|_| exists(&statuses));
        let Some((size, segment)) = size.and_then(|size| Some((size, name.segment(size)?))) else {
            return Ok(());
        };
        for number in (0..segment.number.0).rev().map(SegmentNumber) {
            let earlier = FileName::of_segment(Segment { number, ..segment }, size);
            let has_status = |status| exists(&statuses.join(format!("{earlier}.{status}")));
            let path = self.wal.join(earlier.as_str());
            if has_status("done") || has_status("ready") || !exists(&path) {
                break;
            }
            if let Some(archived) = copies(self.repository.archive(), &earlier)?.first() {
                // A checkpoint may be recycling it.
                let ours = Fingerprint::of_file(disk, &path).ok().filter(|_| exists(&path));
                let differs = ours.is_some_and(|ours| ours != archived.facts.fingerprint);
                return if differs { Err(Refusal::OtherServer(earlier).into()) } else { Ok(()) };
            }
        }
        Ok(())
    }
}

/// Archives the history files that only backups have, of servers that are proved to archive here.
pub fn supply_histories(survey: &Survey<'_>) -> Result<Vec<FileName>> {
    let (planner, mut supplied) = (survey.planner(), Vec::new());
    let packing = Packing { spec: Spec::new(Codec::Zstd), recipients: &[], threads: 1 };
    for history in planner.unarchived_histories() {
        let name = FileName::of_history(history.timeline());
        let written = tempfile::NamedTempFile::new().and_then(|mut file| {
            file.write_all(history.text.as_bytes())?;
            let born = history.written.and_then(|time| SystemTime::try_from(time).ok());
            born.map(|time| file.as_file().set_modified(time)).transpose()?;
            Ok(file)
        });
        let file = written.map_err(Refusal::Scratch)?;
        survey.repository.archive().push(file.path(), &name, packing)?;
        supplied.push(name);
    }
    Ok(supplied)
}

/// Gives `to` the holes of `from`, but only before its own backups and WAL, and after that WAL: what it
/// lacks in between, it has lost. So this comes before any WAL is copied.
pub fn pass_on_holes(from: &Survey<'_>, to: &Survey<'_>) -> Result<()> {
    let (size, unfit) = (from.facts.segment_size, from.facts.timelines_unfit_for(&to.facts));
    let begins = from.facts.backups.iter().filter_map(|it| Some(it.position.as_ref()?.start)).min();
    for mark in &from.facts.given_up {
        let GivenUp::Wal(hole) = *mark else { continue };
        let own = || to.facts.segments_of(hole.timeline).map(|(segment, _)| *segment);
        let next = own().next_back().map(Segment::next);
        let positions = to.facts.backups.iter().flat_map(|it| &it.position);
        let older = positions.filter(|at| at.timeline <= hole.timeline);
        let before = own().next().map_or(hole.end, |first| {
            size.start_of(older.map(|at| size.segment_of(at.start)).fold(first.number, Ord::min))
        });
        let after = next.map_or(hole.end, |next| size.start_of(next.number));
        let parts = [
            WalHole { end: hole.end.min(before), ..hole },
            WalHole { start: hole.start.max(after), ..hole },
        ];
        let matters = |part: &WalHole| {
            part.start < part.end
                && begins.is_some_and(|it| it < part.end)
                && !unfit.contains(&part.timeline)
        };
        for part in parts
            .into_iter()
            .filter(matters)
            .map(GivenUp::Wal)
            .filter(|it| !to.facts.given_up.contains(it))
        {
            part.write(to.repository)?;
            if let Some(next) = next
                .filter(|it| part.has_expired(*it, size) && !from.facts.segments.contains_key(it))
            {
                to.task.notice(message!("the WAL from {} on had expired before it was copied, so the target has a hole there\nhint: To keep all WAL in the target, run `copy` before `expire`.", next.file_name(size)));
            }
        }
    }
    Ok(())
}

/// Gives up in the repository `to` the branches that were given up in `from`, as far as they are the same.
pub fn pass_on_given_up(from: &Survey<'_>, to: &Survey<'_>) -> Result<()> {
    let is_same = |mark: &&GivenUp| match mark {
        GivenUp::Backup(_) => true,
        GivenUp::Wal(_) => false,
        GivenUp::Timeline(timeline, _) => to.facts.histories.get(timeline).is_none_or(|theirs| {
            from.facts.histories.get(timeline).and_then(|ours| ours.is_born_with(theirs))
                == Some(true)
        }),
    };
    Ok(from.facts.given_up.iter().filter(is_same).try_for_each(|mark| mark.write(to.repository))?)
}

/// Where the valid WAL in a segment ends.
fn end_of_records(pages: &mut SegmentPages<'_>, size: SegmentSize) -> Lsn {
    let mut reader = Reader::new(pages.start(), size);
    while reader.next(pages).is_some() {}
    reader.position()
}
