//! Putting files into the archive: written in any order, and given their names in the server's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::internal::{SyncedFile, if_removable, is_vouched_for, vouch_for};
use blockio::{Crc, if_exists, in_parallel, is_object, roomy_vec};
use compress::internal::{WAL_FRAME_BYTES, WalEncoder};
use compress::{Encoder, Envelope, Spec, Tally};
use jiff::Timestamp;
use postgres::internal::SegmentPages;
use postgres::wal::{self, FileName, TablespaceFinder};

use super::archive::MemberCopies;
use super::binding::IncomingWrite;
use super::last_commit::Commit;
use super::origin::WalOrigin;
use super::stored_wal::{self, CONTENT_BYTES_MAX, Facts};
use super::{Archive, Fingerprint, RepositoryError, Source, StoredWal, WAL, origin};
use crate::{Error, Recipient, Result, encryption};

/// Small enough that one segment keeps eight cores busy.
const FRAME_BYTES: usize = WAL_FRAME_BYTES;

/// How to store a file.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    /// Its codec.
    pub spec: Spec,
    /// Whom it is encrypted to, if anybody.
    pub recipients: &'a [Recipient],
    /// How many threads compress it.
    pub threads: usize,
}

/// What [`Archive::push`] did.
pub struct Pushed {
    /// The size of the file.
    pub bytes: u64,
    /// Its size on each member that got it now; absent if they all had it.
    pub stored_bytes: Option<u64>,
}

/// A file that lacks only its name in the archive. Dropping it leaves nothing.
pub struct StagedWal<'a> {
    name: FileName,
    fingerprint: Fingerprint,
    pushed: Pushed,
    source: Option<Source>,
    /// Absent if any repository takes it.
    is_encrypted: Option<bool>,
    targets: Vec<PushTarget<'a>>,
    /// Kept only for a member on another host, where to write is to publish.
    stored: Vec<u8>,
    /// Whether the server has yet to offer it.
    pub is_ahead: bool,
}

/// A member that lacks a whole copy.
struct PushTarget<'a> {
    member: &'a Path,
    path: PathBuf,
    file: Option<SyncedFile>,
    damaged: Vec<StoredWal>,
}

/// Does all the work of a push that no other command can see.
pub fn stage_wal<'a>(
    archive: Archive<'a>,
    path: &Path,
    name: &FileName,
    packing: Packing<'_>,
) -> Result<StagedWal<'a>> {
    let (disk, written) = (&archive.repository.disk, archive.repository.disk.metadata(path)?);
    // After working ahead this is the usual case, and the server waits for it.
    if archive.has(name)?
        && let fingerprint = Fingerprint::of_file(disk, path)?
        && archive.lacking(name, fingerprint).is_ok_and(|lacking| lacking.is_empty())
    {
        return Ok(StagedWal::unchanged(name, fingerprint, written.len()));
    }
    let content = disk.read(path, CONTENT_BYTES_MAX)?;
    let origin = origin::of(archive.repository, path, name, &content)?;
    let finished = Timestamp::new(written.mtime(), written.mtime_nsec() as i32)
        .unwrap_or_else(|_| Timestamp::now());
    stage_content(archive, name, content, origin, finished, packing)
}

/// Archives a file that the server of `source` has sent. `finished` is only an estimate for a history file.
pub fn push_received(
    archive: Archive<'_>,
    name: &FileName,
    content: Vec<u8>,
    source: &Source,
    finished: Timestamp,
    packing: Packing<'_>,
) -> Result<Pushed> {
    let start = SegmentPages::new(&content).filter(|_| name.has_pages()).map(|pages| pages.start());
    let origin =
        WalOrigin { source: Some(source.clone()), start, is_time_estimated: !name.has_pages() };
    let staged = stage_content(archive, name, content, origin, finished, packing)?;
    Ok(publish_wal(archive, vec![staged])?.swap_remove(0))
}

impl StagedWal<'_> {
    fn unchanged(name: &FileName, fingerprint: Fingerprint, bytes: u64) -> Self {
        Self {
            name: name.clone(),
            fingerprint,
            pushed: Pushed { bytes, stored_bytes: None },
            source: None,
            is_encrypted: None,
            targets: Vec::new(),
            stored: Vec::new(),
            is_ahead: false,
        }
    }
}

fn stage_content<'a>(
    archive: Archive<'a>,
    name: &FileName,
    content: Vec<u8>,
    origin: WalOrigin,
    finished: Timestamp,
    packing: Packing<'_>,
) -> Result<StagedWal<'a>> {
    let (disk, bytes) = (&archive.repository.disk, content.len() as u64);
    // A history file is never encrypted.
    let is_encrypted = Some(!packing.recipients.is_empty())
        .filter(|is_encrypted| *is_encrypted || name.history_of().is_none());
    archive
        .repository
        .require_fit(IncomingWrite { source: origin.source.as_ref(), is_encrypted })?;
    let fingerprint = Fingerprint::of(&content);
    let lacking = archive.lacking(name, fingerprint)?;
    if lacking.is_empty() {
        return Ok(StagedWal::unchanged(name, fingerprint, bytes));
    }
    // Records that we cannot read may be of any kind.
    let creates_tablespace =
        origin.start.map_or(name.has_pages() || origin.is_time_estimated, |start| {
            let mut finder = TablespaceFinder::new(start);
            finder.read(start, &content);
            finder.suspects_any()
        });
    let facts = Facts { fingerprint, finished, creates_tablespace };
    // Release 1 would take a filtered file for the end of the archive, if it could open that member.
    let may_filter = name.has_pages() && archive.repository.is_upgraded();
    let spec = if may_filter { packing.spec } else { packing.spec.unfiltered() };
    let (file_name, stored) = pack(name, content, facts, Packing { spec, ..packing })?;
    let targets = in_parallel(&lacking, lacking.len(), |(member, damaged)| {
        let path = archive.make_folder(member, name)?.join(&file_name);
        let mode = archive.repository.permissions.file();
        let write = || SyncedFile::with_content(disk, &path, mode, &stored);
        let file = (!is_object(member)).then(write).transpose()?;
        Result::Ok(PushTarget { member, path, file, damaged: damaged.clone() })
    })?;
    let pushed = Pushed { bytes, stored_bytes: Some(stored.len() as u64) };
    let stored = if targets.iter().any(|it| it.file.is_none()) { stored } else { Vec::new() };
    let source = origin.source;
    Ok(StagedWal {
        pushed,
        source,
        is_encrypted,
        targets,
        stored,
        ..StagedWal::unchanged(name, fingerprint, bytes)
    })
}

/// Publishes each file only after the one before it, so that a kill leaves no hole. Fails if
/// the first fails. After another's failure it returns those before it, which are durable.
pub fn publish_wal<'a>(archive: Archive<'a>, mut files: Vec<StagedWal<'a>>) -> Result<Vec<Pushed>> {
    let first = files.iter().find(|file| file.pushed.stored_bytes.is_some());
    let (source, is_encrypted) =
        first.map_or((None, None), |it| (it.source.clone(), it.is_encrypted));
    let fits = |file: &&StagedWal<'_>| file.targets.is_empty() || file.source == source;
    files.truncate(files.iter().take_while(fits).count());
    let write = IncomingWrite { source: source.as_ref(), is_encrypted };
    archive.repository.adopt(write, |is_first| {
        let mut placed = Vec::new();
        let result = archive.place_all(&mut files, &mut placed);
        // The marks are taken back then, and another source may come.
        if result.is_err() && is_first {
            placed.iter().rev().for_each(|path| _ = archive.repository.disk.remove_file(path));
        }
        result
    })?;
    for PushTarget { path, damaged, .. } in files.iter().flat_map(|file| &file.targets) {
        for copy in damaged.iter().filter(|copy| copy.path != *path) {
            if_exists(if_removable(archive.repository.disk.remove_file(&copy.path)))?;
        }
    }
    Ok(files.into_iter().map(|file| file.pushed).collect())
}

/// Archives a file beside the `others` of its name, which the caller then removes.
pub fn push_beside<'a>(
    archive: Archive<'a>,
    others: &'a [StoredWal],
    path: &Path,
    name: &FileName,
    packing: Packing<'_>,
) -> Result<Pushed> {
    Archive { ignored: others, ..archive }.push(path, name, packing)
}

impl<'a> Archive<'a> {
    /// After `Ok`, the file at `path` is durable on every member that is present.
    pub fn push(&self, path: &Path, name: &FileName, packing: Packing<'_>) -> Result<Pushed> {
        Ok(publish_wal(*self, vec![stage_wal(*self, path, name, packing)?])?.swap_remove(0))
    }

    /// Leaves in `files` those that are durable.
    fn place_all(&self, files: &mut Vec<StagedWal<'a>>, placed: &mut Vec<PathBuf>) -> Result<()> {
        for index in 0..files.len() {
            match self.place(&mut files[index], placed) {
                Ok(()) if files[index].is_ahead => files[index]
                    .targets
                    .iter()
                    .for_each(|it| vouch_for(&self.repository.disk, &it.path)),
                Ok(()) => {}
                Err(error) if index == 0 => return Err(error),
                Err(_) => {
                    files.truncate(index);
                    break;
                }
            }
        }
        let targets = files.iter().flat_map(|file| &file.targets);
        let folders: BTreeSet<_> = targets.map(|it| (it.member, it.path.parent())).collect();
        let folders = Vec::from_iter(folders);
        in_parallel(&folders, folders.len(), |(member, folder)| {
            self.sync_folder(member, folder.unwrap_or(member))
        })?;
        Ok(())
    }

    fn place(&self, staged: &mut StagedWal<'a>, placed: &mut Vec<PathBuf>) -> Result<()> {
        let StagedWal { name, fingerprint, targets, stored, .. } = staged;
        for PushTarget { member, path, file, .. } in targets {
            match file.take() {
                Some(file) => file.rename()?,
                None => self.repository.publish(path, stored)?,
            }
            placed.push(path.clone());
            // A rival may have published other content meanwhile. Then neither succeeds.
            self.require_alike(member, name, *fingerprint).inspect_err(|error| {
                if matches!(error, Error::Repository(RepositoryError::Conflict { .. })) {
                    let _ = self.repository.disk.remove_file(path);
                }
            })?;
        }
        Ok(())
    }

    /// The members without a whole and durable copy, each with its damaged ones.
    fn lacking(
        &self,
        name: &FileName,
        fingerprint: Fingerprint,
    ) -> Result<Vec<(&'a Path, Vec<StoredWal>)>> {
        let (mut lacking, mut doubt, mut is_known) = (Vec::new(), None, false);
        for member in self.repository.present() {
            let MemberCopies { known, unknown } = self.require_alike(member, name, fingerprint)?;
            is_known |= !known.is_empty();
            doubt = doubt.or(unknown.into_iter().find(|unusable| unusable.fingerprint().is_none()));
            match self.has_whole(&known)? {
                // Whoever renamed it may have died before syncing its folder.
                true => self.sync_folder(member, &stored_wal::folder(&member.join(WAL), name))?,
                false => lacking.push((member, known)),
            }
        }
        // It may have other content, and would then be hidden by ours.
        doubt.filter(|_| !is_known).map_or(Ok(lacking), |unusable| Err(unusable.into()))
    }

    /// Only bytes that were read and are wrong are damage. Any other failure proves nothing.
    fn has_whole(&self, copies: &[StoredWal]) -> Result<bool> {
        let mut trouble = None;
        for copy in copies {
            if is_vouched_for(&self.repository.disk, &copy.path) {
                return Ok(true);
            }
            match copy.read_stored(&self.repository.disk) {
                Ok(_) => return Ok(true),
                Err(Error::Damaged { .. }) => {}
                Err(Error::Io(cause)) if cause.is_not_found() => {}
                Err(error) => trouble = Some(error),
            }
        }
        trouble.map_or(Ok(false), Err)
    }

    /// The copies of `name` on `member`, unless one has other content.
    fn require_alike(
        &self,
        member: &Path,
        name: &FileName,
        fingerprint: Fingerprint,
    ) -> Result<MemberCopies> {
        let mut copies = self.copies_on(member, name)?;
        copies.known.retain(|copy| self.ignored.iter().all(|other| other.path != copy.path));
        let known = copies.known.iter().map(|copy| (copy.facts.fingerprint, &copy.path));
        let unknown = copies
            .unknown
            .iter()
            .filter_map(|unusable| Some((unusable.fingerprint()?, &unusable.path)));
        if let Some((_, path)) = known.chain(unknown).find(|(other, _)| *other != fingerprint) {
            let (name, stored) = (name.clone(), path.clone());
            return Err(RepositoryError::Conflict { name, stored }.into());
        }
        Ok(copies)
    }

    /// Puts a file of another archive, as it is, on `members`.
    pub(super) fn put(&self, original: &StoredWal, stored: &[u8], members: &[&Path]) -> Result<()> {
        if original.is_filtered && !self.repository.is_upgraded() {
            let why = "filtered WAL needs format version 2 on every member\nhint: Run `pbackup init --upgrade`.";
            return Err(Error::Compress(why.into()));
        }
        members.iter().try_for_each(|member| {
            let folder = self.make_folder(member, &original.name)?;
            self.repository
                .publish(&folder.join(original.path.file_name().unwrap_or_default()), stored)?;
            Ok(self.repository.disk.sync_directory(&member.join(WAL))?)
        })
    }

    fn make_folder(&self, member: &Path, name: &FileName) -> Result<PathBuf> {
        let folder = stored_wal::folder(&member.join(WAL), name);
        self.repository.disk.ensure_directory(&folder, self.repository.permissions.directory())?;
        Ok(folder)
    }

    fn sync_folder(&self, member: &Path, folder: &Path) -> Result<()> {
        self.repository.disk.sync_directory(folder)?;
        Ok(self.repository.disk.sync_directory(&member.join(WAL))?)
    }
}

/// What to store of a file, and under which name.
fn pack(
    name: &FileName,
    content: Vec<u8>,
    facts: Facts,
    packing: Packing<'_>,
) -> Result<(String, Vec<u8>)> {
    let Packing { spec, recipients, threads } = packing;
    // Listing and expiring need the timelines, and must work without a key.
    let recipients = if name.history_of().is_some() { &[] } else { recipients };
    // An empty file still needs a frame.
    let pieces: Vec<_> =
        content.chunks(FRAME_BYTES).chain(content.is_empty().then_some(&content[..])).collect();
    let shares: Vec<_> = pieces.chunks(pieces.len().div_ceil(threads)).collect();
    let frames = in_parallel(&shares, threads, |share| match spec.filter_name() {
        Some(_) => {
            let mut encoder = WalEncoder::new(spec)?;
            share.iter().map(|piece| Ok((encoder.encode(piece)?, Tally::default()))).collect()
        }
        None => {
            let (mut encoder, mut room) =
                (Encoder::new(spec)?, vec![0; Encoder::bound(FRAME_BYTES)]);
            let encode = |piece: &&[u8]| {
                encoder.encode(piece, &mut room).map(|it| (room[..it.bytes].to_vec(), it.tally))
            };
            share.iter().map(encode).collect::<std::result::Result<Vec<_>, _>>()
        }
    });
    // Of a major that we cannot read, we do not claim that it has no commit.
    let is_noted = !recipients.is_empty() && name.has_pages() && wal::identify(&content).is_ok();
    let note = is_noted.then(|| Commit::note(Commit::last_in(&content)));
    let bytes_max = Encoder::bound(content.len());
    drop(content);
    let (mut envelope, mut stored) = (Envelope::new(spec.codec()), roomy_vec(bytes_max));
    stored.extend(envelope.header());
    for (frame, tally) in frames.map_err(Error::compress)?.into_iter().flatten() {
        stored.extend(frame);
        envelope.add(&tally);
    }
    stored.extend(envelope.trailer());
    let stored = encryption::encrypt(stored, recipients, note);
    let (crc, is_encrypted) = (Crc::of(&stored), !recipients.is_empty());
    Ok((stored_wal::file_name(name, facts, crc, spec, is_encrypted), stored))
}
