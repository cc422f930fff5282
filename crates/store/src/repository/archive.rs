//! The archived WAL. Every member has a whole copy, and the archive is the union of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::{Durability, StagedFile, Stop, if_exists, in_parallel, is_object};
use jiff::Timestamp;
use postgres::wal::{self, FileName, Segment, SegmentNumber, SegmentSize, TablespaceFinder};
use postgres::{Lsn, Timeline};

use super::last_commit::Commit;
use super::stored_wal::{self, CONTENT_BYTES_MAX, Facts, Packing};
use super::{
    Copier, Fingerprint, LOOKUPS_AT_ONCE, Repository, RepositoryError, Source, StoredWal, WAL,
};
use crate::Result;

/// A file under a temporary name for this long was left by a crash.
const STALE_SECONDS: i64 = 24 * 3600;

/// The WAL of a repository.
#[derive(Clone, Copy)]
pub struct Archive<'a> {
    repository: &'a Repository,
    /// Copies that a push takes no notice of.
    ignored: &'a [StoredWal],
}

/// What [`Archive::push`] did.
pub struct Pushed {
    /// The size of the file.
    pub bytes: u64,
    /// Its size on each member that got it now; absent if they all had it.
    pub stored_bytes: Option<u64>,
}

impl<'a> Archive<'a> {
    pub(super) fn new(repository: &'a Repository) -> Self {
        Self { repository, ignored: &[] }
    }

    pub(crate) fn ignoring(self, ignored: &'a [StoredWal]) -> Self {
        Self { ignored, ..self }
    }

    /// After `Ok`, the file at `path` is durable on every member that is present.
    pub fn push(&self, path: &Path, name: &FileName, packing: Packing<'_>) -> Result<Pushed> {
        let (disk, bytes) = (&self.repository.disk, self.repository.disk.metadata(path)?.len());
        // After working ahead this is the usual case, and the server waits for it.
        if self.has(name)?
            && self
                .lacking(name, Fingerprint::of_file(disk, path)?)
                .is_ok_and(|lacking| lacking.is_empty())
        {
            return Ok(Pushed { bytes, stored_bytes: None });
        }
        let content = disk.read(path, CONTENT_BYTES_MAX)?;
        let start = name.has_pages().then(|| self.admit(path, name, &content)).transpose()?;
        let fingerprint = Fingerprint::of(&content);
        let lacking = self.lacking(name, fingerprint)?;
        let creates_tablespace = start.is_some_and(|start| {
            let mut finder = TablespaceFinder::new(start);
            finder.read(start, &content);
            finder.suspects_any()
        });
        let written = disk.metadata(path)?;
        let finished = Timestamp::new(written.mtime(), written.mtime_nsec() as i32)
            .unwrap_or_else(|_| Timestamp::now());
        let facts = Facts { fingerprint, finished, creates_tablespace };
        // A history file is never encrypted.
        if name.history_of().is_none() || !packing.recipients.is_empty() {
            self.repository.admit_encryption(!packing.recipients.is_empty())?;
        }
        let (file_name, stored) = stored_wal::pack(name, &content, facts, packing)?;
        drop(content);
        in_parallel(&lacking, lacking.len(), |(member, damaged)| {
            let path = self.publish(member, name, &file_name, &stored)?;
            // A rival may have published other content meanwhile. Then neither succeeds.
            self.require_alike(member, name, fingerprint)
                .inspect_err(|_| drop(disk.remove_file(&path)))?;
            let mut replaced = damaged.iter().filter(|copy| copy.path != path);
            Result::Ok(replaced.try_for_each(|copy| disk.remove_file(&copy.path))?)
        })?;
        Ok(Pushed { bytes, stored_bytes: Some(stored.len() as u64) })
    }

    /// The members without a whole and durable copy, each with its damaged ones.
    fn lacking(
        &self,
        name: &FileName,
        fingerprint: Fingerprint,
    ) -> Result<Vec<(&'a Path, Vec<StoredWal>)>> {
        let mut lacking = Vec::new();
        for member in self.repository.present() {
            let copies = self.require_alike(member, name, fingerprint)?;
            match copies.iter().find(|copy| copy.read_stored(&self.repository.disk).is_ok()) {
                // Whoever renamed it may have died before syncing its folder.
                Some(_) => self.sync_folder(member, name)?,
                None => lacking.push((member, copies)),
            }
        }
        Ok(lacking)
    }

    /// Puts a file of another archive, as it is, on `members`.
    pub(super) fn put(&self, original: &StoredWal, stored: &[u8], members: &[&Path]) -> Result<()> {
        let file_name = original.path.file_name().unwrap_or_default().to_string_lossy();
        members.iter().try_for_each(|member| {
            self.publish(member, &original.name, &file_name, stored).map(drop)
        })
    }

    /// The members that are present and have none of `copies`.
    pub fn members_without(&self, copies: &[StoredWal]) -> Vec<&'a Path> {
        let lacks = |member: &&Path| copies.iter().all(|copy| !copy.path.starts_with(member));
        self.repository.present().filter(lacks).collect()
    }

    /// Gives each member the files that only others have. Returns their number.
    pub fn spread(&self, stop: &Stop) -> Result<u64> {
        let (from, mut count) = (self.repository, 0);
        let copier = Copier { from, to: from, stop, jobs: 1, advance: &drop };
        for copies in self.current()?.values() {
            count += u64::from(copier.wal(copies, copies)?.is_some());
        }
        Ok(count)
    }

    /// Fails unless `content` is that segment of the repository's cluster. Returns where it starts.
    fn admit(&self, path: &Path, name: &FileName, content: &[u8]) -> Result<Lsn> {
        let not_wal = |detail: String| RepositoryError::NotWal { path: path.to_owned(), detail };
        let (system_identifier, size) =
            wal::identify(content).map_err(|error| not_wal(error.to_string()))?;
        let segment = name.segment(size).filter(|_| content.len() as u64 == size.bytes());
        let segment = segment.ok_or_else(|| {
            not_wal(format!("it has {} bytes, in a WAL with segments of {size}", content.len()))
        })?;
        wal::check_header(content, segment.number, size, system_identifier)
            .map_err(|error| not_wal(error.to_string()))?;
        self.repository.bind(&Source::Cluster { system_identifier, wal_segment_size: size })?;
        Ok(size.start_of(segment.number))
    }

    fn publish(
        &self,
        member: &Path,
        name: &FileName,
        file_name: &str,
        stored: &[u8],
    ) -> Result<PathBuf> {
        let Repository { disk, permissions, .. } = self.repository;
        let folder = stored_wal::folder(&member.join(WAL), name);
        disk.ensure_directory(&folder, permissions.directory())?;
        let staged =
            StagedFile::with_content(disk, &folder.join(file_name), permissions.file(), stored)?;
        staged.publish(Durability::Fsync)?;
        disk.sync_directory(&member.join(WAL))?;
        Ok(folder.join(file_name))
    }

    fn sync_folder(&self, member: &Path, name: &FileName) -> Result<()> {
        let (disk, wal) = (&self.repository.disk, member.join(WAL));
        disk.sync_directory(&stored_wal::folder(&wal, name))?;
        Ok(disk.sync_directory(&wal)?)
    }

    /// The copies of `name` on `member`, unless one has other content.
    fn require_alike(
        &self,
        member: &Path,
        name: &FileName,
        fingerprint: Fingerprint,
    ) -> Result<Vec<StoredWal>> {
        let mut copies = self.copies_on(member, name)?;
        copies.retain(|copy| self.ignored.iter().all(|other| other.path != copy.path));
        match copies.iter().find(|copy| copy.facts.fingerprint != fingerprint) {
            Some(other) => {
                Err(RepositoryError::Conflict { name: name.clone(), stored: other.path.clone() }
                    .into())
            }
            None => Ok(copies),
        }
    }

    /// Every copy of `name`.
    pub(crate) fn copies(&self, name: &FileName) -> Result<Vec<StoredWal>> {
        let copies = self.repository.present().map(|member| self.copies_on(member, name));
        Ok(copies.collect::<Result<Vec<_>>>()?.concat())
    }

    fn copies_on(&self, member: &Path, name: &FileName) -> Result<Vec<StoredWal>> {
        let (wal, prefix) = (member.join(WAL), format!("{name}-"));
        let folder = stored_wal::folder(&wal, name);
        let names = self.repository.names(&folder)?;
        if names.is_empty() && !is_object(&wal) {
            // Without this, the member has gone since its marker was read.
            self.repository.disk.metadata(&wal)?;
        }
        let named =
            names.iter().filter(|found| found.as_encoded_bytes().starts_with(prefix.as_bytes()));
        Ok(named.filter_map(|found| StoredWal::parse(folder.join(found))).collect())
    }

    /// Whether a member that is present lists `name`.
    pub fn has(&self, name: &FileName) -> Result<bool> {
        let mut members = self.repository.present();
        members.try_fold(false, |has, member| Ok(has || !self.copies_on(member, name)?.is_empty()))
    }

    /// The content of `name` from the first whole copy; `warn` hears of the others. Gives nothing
    /// only if it is certain that no member has it.
    pub fn get(
        &self,
        name: &FileName,
        warn: impl Fn(String),
    ) -> Result<Option<(Fingerprint, Vec<u8>)>> {
        let (mut copies, mut failures) = (Vec::new(), Vec::new());
        for member in self.repository.present() {
            match self.copies_on(member, name) {
                Ok(found) => copies.extend(found),
                Err(error) => failures.push(error),
            }
        }
        if let Some(other) =
            copies.iter().find(|copy| copy.facts.fingerprint != copies[0].facts.fingerprint)
        {
            return Err(RepositoryError::Conflict {
                name: name.clone(),
                stored: other.path.clone(),
            }
            .into());
        }
        let size = self.repository.wal_segment_size().unwrap_or(None).filter(|_| name.has_pages());
        for copy in copies {
            match copy.read(
                &self.repository.disk,
                &self.repository.keys,
                size.map_or(0, |size| size.bytes() as usize),
            ) {
                Ok(content) => {
                    failures.iter().for_each(|failure| warn(failure.to_string()));
                    return Ok(Some((copy.facts.fingerprint, content)));
                }
                Err(error) => failures.push(error),
            }
        }
        failures.pop().map_or_else(|| self.repository.require_all().map(|()| None), Err)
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

    /// A push that was cut off leaves a `.partial` segment beside the longer one that replaces it.
    pub(crate) fn current(&self) -> Result<BTreeMap<FileName, Vec<StoredWal>>> {
        let mut files = self.list()?;
        for (name, copies) in &mut files {
            let differs = |copy: &StoredWal| copy.facts.fingerprint != copies[0].facts.fingerprint;
            if !name.has_pages() || name.is_segment() || !copies.iter().any(differs) {
                continue;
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
        Ok(files)
    }

    /// The history files, each with its copies.
    pub(crate) fn histories(&self) -> Result<BTreeMap<Timeline, Vec<StoredWal>>> {
        let mut histories: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in self.repository.present() {
            for stored in self.files_in(&member.join(WAL))? {
                if let Some(timeline) = stored.name.history_of() {
                    histories.entry(timeline).or_default().push(stored);
                }
            }
        }
        Ok(histories)
    }

    fn files_in(&self, folder: &Path) -> Result<Vec<StoredWal>> {
        let names = self.repository.names(folder)?;
        Ok(names.into_iter().filter_map(|name| StoredWal::parse(folder.join(name))).collect())
    }

    /// Each member's `wal`, and the groups in it.
    fn folders(&self) -> Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for wal in self.repository.present().map(|member| member.join(WAL)) {
            let names = self.repository.disk.list(&wal)?;
            let is_group = |name: &[u8]| name.len() == 16 && name.iter().all(u8::is_ascii_hexdigit);
            folders.extend(
                names
                    .iter()
                    .filter(|name| is_group(name.as_encoded_bytes()))
                    .map(|name| wal.join(name)),
            );
            folders.push(wal);
        }
        Ok(folders)
    }

    /// Removes every copy of `files`. Returns the number of their bytes. A dry run only counts.
    pub(crate) fn remove(&self, files: &[&StoredWal], is_dry: bool) -> Result<u64> {
        let (disk, mut bytes) = (&self.repository.disk, 0);
        for copy in files {
            bytes += disk.metadata(&copy.path)?.len();
            if !is_dry {
                disk.remove_file(&copy.path)?;
            }
        }
        Ok(bytes)
    }

    /// Removes what crashes left, and the empty folders that lie wholly before `first`.
    pub(crate) fn tidy(&self, first: SegmentNumber, size: SegmentSize) -> Result<()> {
        let disk = &self.repository.disk;
        for folder in &self.folders()? {
            self.remove_stale(folder)?;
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

    fn remove_stale(&self, folder: &Path) -> Result<()> {
        let disk = &self.repository.disk;
        for name in disk.list(folder)?.iter().filter(|name| StagedFile::is_staging_name(name)) {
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
