//! The archived WAL. Every member has a whole copy, and the archive is the union of them.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use blockio::internal::{is_prefix, remove_files, sizes};
use blockio::{StagedFile, Stop, if_exists, in_parallel};
use jiff::Timestamp;
use postgres::Timeline;
use postgres::wal::{FileName, Segment, SegmentNumber, SegmentSize};

use super::last_commit::Commit;
use super::unusable::{UnusableWal, WhyUnusable};
use super::{Copier, Fingerprint, LOOKUPS_AT_ONCE, Repository, StoredWal, WAL, stored_wal};
use crate::{Error, Result};

/// A file under a temporary name for this long was left by a crash.
const STALE_SECONDS: i64 = 24 * 3600;

/// The WAL of a repository.
#[derive(Clone, Copy)]
pub struct Archive<'a> {
    pub(super) repository: &'a Repository,
    /// Copies that a push takes no notice of.
    pub(super) ignored: &'a [StoredWal],
}

/// What a member has under one name.
pub(super) struct MemberCopies {
    pub known: Vec<StoredWal>,
    pub unknown: Vec<UnusableWal>,
}

impl<'a> Archive<'a> {
    /// The members that are present and have none of `copies`.
    pub fn members_without(&self, copies: &[StoredWal]) -> Vec<&'a Path> {
        let lacks = |member: &&Path| copies.iter().all(|copy| !copy.path.starts_with(member));
        self.repository.present().filter(lacks).collect()
    }

    /// Gives each member the files that only others have. Returns their number.
    pub fn spread(&self, stop: &Stop) -> Result<u64> {
        let (from, mut count) = (self.repository, 0);
        let copier = Copier { from, to: from, stop, jobs: 1, advance: &drop };
        // One file that cannot be copied is no reason to leave out all that follow it.
        let mut failure = None;
        for copies in current_wal(*self)?.values() {
            match copier.wal(copies, copies) {
                Ok(copied) => count += u64::from(copied.is_some()),
                Err(error @ (Error::Damaged { .. } | Error::Repository(_))) => {
                    failure = failure.or(Some(error))
                }
                Err(error) => return Err(error),
            }
        }
        failure.map_or(Ok(count), Err)
    }

    pub(super) fn copies_on(&self, member: &Path, name: &FileName) -> Result<MemberCopies> {
        let (wal, prefix) = (member.join(WAL), name.as_str());
        let folder = stored_wal::folder(&wal, name);
        let names = self.repository.names(&folder)?;
        if names.is_empty() && !is_prefix(&wal) {
            // Without this, the member has gone since its marker was read.
            self.repository.disk.metadata(&wal)?;
        }
        let named =
            names.iter().filter(|found| found.as_encoded_bytes().starts_with(prefix.as_bytes()));
        let paths = named.map(|found| folder.join(found));
        let known = paths.clone().filter_map(StoredWal::parse).filter(|it| it.name == *name);
        let unknown = paths.filter_map(UnusableWal::unknown).filter(|it| it.name == *name);
        Ok(MemberCopies { known: known.collect(), unknown: unknown.collect() })
    }

    /// Whether a member that is present lists `name`, in a form that we know.
    pub fn has(&self, name: &FileName) -> Result<bool> {
        let mut members = self.repository.present();
        members.try_fold(false, |has, member| {
            Ok(has || !self.copies_on(member, name)?.known.is_empty())
        })
    }

    /// The content of `name` from the first whole copy; `warn` hears of the others. Gives nothing
    /// only if it is certain that no member has it.
    pub fn get(
        &self,
        name: &FileName,
        warn: impl Fn(String),
    ) -> Result<Option<(Fingerprint, Vec<u8>)>> {
        let (mut copies, mut unknown, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for member in self.repository.present() {
            match self.copies_on(member, name) {
                Ok(found) => {
                    copies.extend(found.known);
                    unknown.extend(found.unknown);
                }
                Err(error) => failures.push(error),
            }
        }
        let all = copies.clone();
        self.keep_longest(name, &mut copies);
        StoredWal::require_alike(&copies)?;
        let size = self.repository.wal_segment_size().unwrap_or(None).filter(|_| name.has_pages());
        let usual_bytes = size.map_or(0, |size| size.bytes() as usize);
        for copy in copies {
            match copy.read(&self.repository.disk, &self.repository.keys, usual_bytes) {
                Ok(content) => {
                    self.require_within(&all, &copy, &content)?;
                    failures.iter().for_each(|failure| warn(failure.to_string()));
                    return Ok(Some((copy.facts.fingerprint, content)));
                }
                Err(error) => failures.push(error),
            }
        }
        failures.extend(unknown.into_iter().map(Error::from));
        // While a copy is out of reach, the file is not known to be damaged.
        failures.sort_by_key(|failure| matches!(failure, Error::Io(_)));
        failures.pop().map_or_else(|| self.repository.require_all().map(|()| None), Err)
    }

    /// A `.partial` segment stays beside the longer one that has replaced it, if that push was cut
    /// off or could not delete.
    fn keep_longest(&self, name: &FileName, copies: &mut Vec<StoredWal>) {
        if !name.has_pages() || name.is_segment() || StoredWal::require_alike(&*copies).is_ok() {
            return;
        }
        let end = |copy: &StoredWal| {
            let last = Commit::last_archived(self.repository, copy).ok()?;
            Some((last.map(|commit| commit.lsn), copy.facts.fingerprint))
        };
        let ends: Option<Vec<_>> = copies.iter().map(end).collect();
        if let Some((_, longest)) = ends.into_iter().flatten().max_by_key(|(lsn, _)| *lsn) {
            copies.retain(|copy| copy.facts.fingerprint == longest);
        }
    }

    /// Fails unless `chosen`, which has this `content`, has the last commit of `all` the copies.
    fn require_within(&self, all: &[StoredWal], chosen: &StoredWal, content: &[u8]) -> Result<()> {
        for other in all.iter().filter(|it| it.facts.fingerprint != chosen.facts.fingerprint) {
            let last = Commit::last_archived(self.repository, other)?;
            if last.is_some_and(|last| Commit::all_in(content).all(|commit| commit != last)) {
                return StoredWal::require_alike([chosen, other]);
            }
        }
        Ok(())
    }

    /// Every file, with its copies.
    pub fn list(&self) -> Result<BTreeMap<FileName, Vec<StoredWal>>> {
        let mut files: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let members = self.repository.present().count();
        let listed = in_parallel(&self.folders()?, LOOKUPS_AT_ONCE, |folder| self.files_in(folder));
        for stored in listed?.into_iter().flatten() {
            let copies = files.entry(stored.name.clone());
            copies.or_insert_with(|| Vec::with_capacity(members)).push(stored);
        }
        Ok(files)
    }

    fn files_in(&self, folder: &Path) -> Result<Vec<StoredWal>> {
        let names = self.repository.names(folder)?;
        Ok(names.into_iter().filter_map(|name| StoredWal::parse(folder.join(name))).collect())
    }

    fn find_in_each_folder(
        &self,
        find: impl Fn(&PathBuf) -> Result<Vec<UnusableWal>> + Sync,
    ) -> Result<Vec<UnusableWal>> {
        let mut files = in_parallel(&self.folders()?, LOOKUPS_AT_ONCE, find)?.concat();
        files.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(files)
    }

    /// Each member's `wal`, and the groups in it.
    fn folders(&self) -> Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for wal in self.repository.present().map(|member| member.join(WAL)) {
            let names = self.repository.disk.list(&wal)?;
            let groups = names.iter().filter(|name| is_group(name.as_encoded_bytes()));
            folders.extend(groups.map(|name| wal.join(name)));
            folders.push(wal);
        }
        Ok(folders)
    }

    fn remove_stale(&self, folder: &Path) -> Result<()> {
        let disk = &self.repository.disk;
        for name in disk.list(folder)?.iter().filter(|name| StagedFile::is_staging_name(name)) {
            // The server's own unfinished segments end as our temporary files do.
            if UnusableWal::unknown(folder.join(name)).is_some() {
                continue;
            }
            let found = if_exists(disk.metadata(&folder.join(name)))?;
            if found
                .is_some_and(|found| found.mtime() < Timestamp::now().as_second() - STALE_SECONDS)
            {
                disk.remove_file(&folder.join(name))?;
            }
        }
        Ok(())
    }
}

/// Whether a folder in `wal` is one for segments.
pub(super) fn is_group(name: &[u8]) -> bool {
    name.len() == 16 && name.iter().all(u8::is_ascii_hexdigit)
}

/// Every copy of an archived file.
pub fn copies(archive: Archive<'_>, name: &FileName) -> Result<Vec<StoredWal>> {
    let copies =
        archive.repository.present().map(|member| Ok(archive.copies_on(member, name)?.known));
    Ok(copies.collect::<Result<Vec<_>>>()?.concat())
}

/// The history files, each with its copies.
pub fn histories(archive: Archive<'_>) -> Result<BTreeMap<Timeline, Vec<StoredWal>>> {
    let mut histories: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in archive.repository.present() {
        for stored in archive.files_in(&member.join(WAL))? {
            if let Some(timeline) = stored.name.history_of() {
                histories.entry(timeline).or_default().push(stored);
            }
        }
    }
    Ok(histories)
}

/// The archive's files that are empty, or have a form that we do not know.
pub fn unusable_wal(archive: Archive<'_>) -> Result<Vec<UnusableWal>> {
    let mut files = archive.find_in_each_folder(|folder| {
        let parse = |name: &OsString| StoredWal::parse(folder.join(name));
        let sizes = sizes(&archive.repository.disk, folder, |name| parse(name).is_some());
        let empty = if_exists(sizes)?.into_iter().flatten().filter(|(_, bytes)| *bytes == 0);
        let unusable =
            |it: StoredWal| UnusableWal { name: it.name, path: it.path, form: WhyUnusable::Empty };
        Ok(empty.filter_map(|(name, _)| parse(&name)).map(unusable).collect())
    })?;
    files.extend(unknown_wal(archive)?);
    Ok(files)
}

/// Only those of a form that we do not know, for which a listing is enough.
pub fn unknown_wal(archive: Archive<'_>) -> Result<Vec<UnusableWal>> {
    archive.find_in_each_folder(|folder| {
        let names = archive.repository.names(folder)?;
        Ok(names.into_iter().filter_map(|name| UnusableWal::unknown(folder.join(name))).collect())
    })
}

/// Removes copies of archived files. Returns the number of their bytes. A dry run only counts.
pub fn remove_wal(
    archive: Archive<'_>,
    files: &[&StoredWal],
    is_dry: bool,
    stop: &Stop,
) -> Result<u64> {
    let (disk, mut bytes) = (&archive.repository.disk, 0);
    for (folder, paths) in by_folder(files) {
        let names: HashSet<_> = paths.iter().filter_map(|path| path.file_name()).collect();
        bytes +=
            sizes(disk, folder, |name| names.contains(&**name))?.iter().map(|it| it.1).sum::<u64>();
        if !is_dry {
            remove_files(disk, folder, &paths, stop)?;
        }
    }
    Ok(bytes)
}

/// The paths of `files`, by the folders that they lie in.
pub(super) fn by_folder<'a>(files: &[&'a StoredWal]) -> BTreeMap<&'a Path, Vec<&'a Path>> {
    let mut folders: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for StoredWal { path, .. } in files {
        folders.entry(path.parent().unwrap_or(path)).or_default().push(&**path);
    }
    folders
}

/// Removes what crashes left in the archive, and its empty folders before `first`.
pub fn tidy_wal(archive: Archive<'_>, first: SegmentNumber, size: SegmentSize) -> Result<()> {
    let disk = &archive.repository.disk;
    for folder in &archive.folders()? {
        archive.remove_stale(folder)?;
        // No push can be on its way into a group that lies wholly before a kept backup.
        let group = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let last = format!("{group}{:08X}", (1u64 << 32) / size.bytes() - 1);
        let last = Segment::parse(last.as_ref(), size);
        if last.is_some_and(|last| last.number < first) && disk.list(folder)?.is_empty() {
            disk.remove_directory(folder)?;
        }
    }
    Ok(())
}

/// Every archived file with its copies, but for those that a longer one has replaced.
pub fn current_wal(archive: Archive<'_>) -> Result<BTreeMap<FileName, Vec<StoredWal>>> {
    let mut files = archive.list()?;
    files.iter_mut().for_each(|(name, copies)| archive.keep_longest(name, copies));
    Ok(files)
}
