//! Going through a tar archive that has no index.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use blockio::{ALIGNMENT, Crc, File, Mode};
use compress::Codec;
use postgres::checksum::{Algorithm, Hasher};
use postgres::incremental::{self, Header};
use postgres::manifest::Manifest;
use postgres::{control, label, tablespace, wal};
use tar::EntryType;

use crate::backup::{Access, Item, ItemPlace, Opener, Streamed};
use crate::layout::TarArchive;
use crate::tar_header::TAR_BLOCK_BYTES;
use crate::{Attributes, Entry, Error, Kind, Result};

const CHUNK_BYTES: usize = 1 << 20;
/// Tools pad an archive to their blocking factor; more than this after its end is not padding.
const TRAILING_BYTES_MAX: u64 = 64 << 20;
/// A manifest lists neither directories nor WAL. Beside one such entry for each file that it does
/// list, this allows for 8 TB of WAL in segments of the usual size.
const UNLISTED_ENTRIES_MAX: usize = 1_000_000;
/// The largest WAL segment. A compressed entry is unpacked beyond this only if the manifest agrees.
const UNLISTED_BYTES_MAX: u64 = 1 << 30;

pub struct Scanner<'a> {
    opener: &'a Opener,
    manifest: &'a Manifest,
    items: Vec<Item>,
    /// Each path so far, with the directories that it implies, and whether it is a file.
    seen: HashMap<PathBuf, bool>,
    unlisted_left: usize,
    tablespace_map: Vec<u8>,
    /// The scratch file, and how much of it is used.
    scratch: Option<(Arc<File>, u64)>,
    chunk: Vec<u8>,
}

enum ArchiveInput<'a> {
    Direct { file: &'a Arc<File>, offset: u64, size: u64 },
    Decoded { stream: Box<dyn Read + 'a>, file: &'a Arc<File>, codec: Codec, offset: u64 },
}

impl ArchiveInput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Decoded { stream, offset, .. } => {
                *offset += buffer.len() as u64;
                stream.read_exact(buffer).map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => io::Error::other("it is cut short"),
                    _ => error,
                })
            }
            Self::Direct { file, offset, .. } => {
                file.read_exact(buffer, *offset)?;
                *offset += buffer.len() as u64;
                Ok(())
            }
        }
    }
}

impl<'a> Scanner<'a> {
    pub fn new(opener: &'a Opener, manifest: &'a Manifest) -> Self {
        Self {
            opener,
            manifest,
            items: Vec::new(),
            seen: HashMap::new(),
            unlisted_left: UNLISTED_ENTRIES_MAX + manifest.files.len(),
            tablespace_map: Vec::new(),
            scratch: None,
            chunk: vec![0; CHUNK_BYTES],
        }
    }

    /// The items in no order, and the text of `tablespace_map`.
    pub fn finish(self) -> (Vec<Item>, Vec<u8>) {
        (self.items, self.tablespace_map)
    }

    pub fn scan(&mut self, path: &Path, archive: TarArchive, codec: Codec) -> Result<()> {
        let broken = |error| Error::in_stream(path, error);
        let file = Arc::new(self.opener.disk.open(path)?);
        let mut input = if codec == Codec::None {
            ArchiveInput::Direct { file: &file, offset: 0, size: file.metadata()?.len() }
        } else {
            self.prepare_scratch(path)?;
            let stored = BufReader::with_capacity(CHUNK_BYTES, file.cursor());
            let stream = compress::stream::decode(codec, stored).map_err(broken)?;
            ArchiveInput::Decoded { stream, file: &file, codec, offset: 0 }
        };
        let mut block = [0; TAR_BLOCK_BYTES];
        loop {
            self.opener.stop.check()?;
            input.read(&mut block).map_err(broken)?;
            if block == [0; TAR_BLOCK_BYTES] {
                break;
            }
            let entry = parse_header(&block, archive).map_err(broken)?;
            self.admit(entry.as_ref(), codec).map_err(|detail| Error::damaged(path, detail))?;
            let Some(entry) = entry else { continue };
            let place = if entry.file().is_some() {
                self.take_content(&entry, &mut input, path)?
            } else {
                ItemPlace::Tree
            };
            self.items.push(Item::new(entry, place));
        }
        // The codec's own checksum comes last.
        if let ArchiveInput::Decoded { stream, .. } = input
            && io::copy(&mut stream.take(TRAILING_BYTES_MAX), &mut io::sink()).map_err(broken)?
                == TRAILING_BYTES_MAX
        {
            return Err(Error::damaged(path, "it goes on after its end"));
        }
        Ok(())
    }

    /// Holds the archives to what the manifest makes plausible, since a few compressed bytes can
    /// stand for any number of entries. `entry` is absent for an entry that is passed over.
    fn admit(&mut self, entry: Option<&Entry>, codec: Codec) -> std::result::Result<(), String> {
        let mut unlisted = 1;
        if let Some(entry) = entry {
            let (path, is_file) = (&entry.path, entry.file().is_some());
            let listed = self.manifest.find(path).filter(|_| is_file);
            let size_max = listed.map_or(0, |listed| listed.size).max(UNLISTED_BYTES_MAX);
            if codec != Codec::None && entry.size() > size_max {
                return Err(format!(
                    "{path:?} has {} bytes, far more than the manifest says",
                    entry.size()
                ));
            }
            if self.seen.insert(path.clone(), is_file) == Some(true) {
                return Err(format!("it holds {path:?} twice"));
            }
            let parents = path.ancestors().skip(1);
            let implied: Vec<_> =
                parents.take_while(|path| !self.seen.contains_key(*path)).collect();
            unlisted = implied.len() + usize::from(listed.is_none());
            self.seen.extend(implied.into_iter().map(|path| (path.to_owned(), false)));
        }
        self.unlisted_left = self.unlisted_left.checked_sub(unlisted).ok_or_else(|| {
            format!(
                "it has more than {UNLISTED_ENTRIES_MAX} entries that the manifest does not list"
            )
        })?;
        Ok(())
    }

    fn prepare_scratch(&mut self, archive: &Path) -> Result<()> {
        let (Access::Read { temp_dir }, None) = (&self.opener.access, &self.scratch) else {
            return Ok(());
        };
        let disk = &self.opener.disk;
        let sizes =
            self.manifest.files.iter().map(|file| file.size.saturating_add(ALIGNMENT as u64));
        let (needed, free) = (sizes.fold(0, u64::saturating_add), disk.free_bytes(temp_dir)?);
        if free < needed {
            return Err(Error::NoScratchSpace {
                archive: archive.to_owned(),
                directory: temp_dir.clone(),
                needed,
                free,
            });
        }
        let name = format!("pbackup-{:016x}.scratch", fastrand::u64(..));
        let file = disk.create(&temp_dir.join(name), Mode(0o600))?;
        disk.remove_file(file.path())?;
        self.scratch = Some((Arc::new(file), 0));
        Ok(())
    }

    /// Moves `input` past the content of `entry`, and says where that can be found again.
    fn take_content(
        &mut self,
        entry: &Entry,
        input: &mut ArchiveInput<'_>,
        archive: &Path,
    ) -> Result<ItemPlace> {
        let (size, is_map) = (entry.size(), entry.path == Path::new(tablespace::MAP_PATH));
        let padded = size.checked_next_multiple_of(TAR_BLOCK_BYTES as u64).unwrap_or(u64::MAX);
        if let ArchiveInput::Direct { file, offset, size: archive_size } = input {
            if padded > archive_size.saturating_sub(*offset) {
                let detail = format!("it is cut short in {:?}", entry.path);
                return Err(Error::damaged(archive, detail));
            }
            if is_map {
                self.tablespace_map = vec![0; size.min(CHUNK_BYTES as u64) as usize];
                file.read_exact(&mut self.tablespace_map, *offset)?;
            }
            let place = ItemPlace::Range { file: Arc::clone(file), offset: *offset };
            *offset += padded;
            return Ok(place);
        }

        let ArchiveInput::Decoded { file, codec, offset, .. } = *input else {
            unreachable!("see above")
        };
        let listed = self.manifest.find(&entry.path).and_then(|listed| listed.checksum.as_ref());
        let mut hasher =
            Hasher::new(listed.map_or(Algorithm::None, |checksum| checksum.algorithm()));
        let (mut head, mut crc) = (Vec::new(), Crc::default());
        for at in (0..padded).step_by(CHUNK_BYTES) {
            self.opener.stop.check()?;
            let chunk = &mut self.chunk[..(padded - at).min(CHUNK_BYTES as u64) as usize];
            input.read(chunk).map_err(|error| Error::in_stream(archive, error))?;
            let chunk = &chunk[..(size - at).min(CHUNK_BYTES as u64) as usize];
            if at == 0 {
                head = chunk[..head_bytes(entry, chunk).min(chunk.len())].to_vec();
            }
            match &self.scratch {
                Some((file, used)) => file.write_all(chunk, used + at)?,
                None => {
                    hasher.update(chunk);
                    crc = crc.followed_by(Crc::of(chunk), chunk.len() as u64);
                }
            }
        }
        if is_map {
            self.tablespace_map = head.clone();
        }
        let Some((file, used)) = &mut self.scratch else {
            return Ok(ItemPlace::Streamed(Box::new(Streamed {
                head,
                crc,
                checksum: hasher.finish(),
                archive: (Arc::clone(file), codec),
                offset,
            })));
        };
        let offset = std::mem::replace(used, (*used + size).next_multiple_of(ALIGNMENT as u64));
        Ok(ItemPlace::Range { file: Arc::clone(file), offset })
    }
}

/// How much of a file that streams past is needed to identify the backup and plan its chain.
fn head_bytes(entry: &Entry, start: &[u8]) -> usize {
    let is_key_file = ["PG_VERSION", control::PATH, label::PATH, tablespace::MAP_PATH]
        .iter()
        .any(|key| entry.path == Path::new(key));
    if is_key_file {
        start.len()
    } else if incremental::original_path(&entry.path).is_some() {
        Header::length(start, entry.size(), u32::MAX).unwrap_or(Header::PREFIX_BYTES)
    } else if entry.is_in_wal() {
        wal::HEADER_BYTES
    } else {
        0
    }
}

/// The entry that a header stands for; none for a link that is not a tablespace's.
fn parse_header(block: &[u8; TAR_BLOCK_BYTES], archive: TarArchive) -> io::Result<Option<Entry>> {
    const CHECKSUM_FIELD: std::ops::Range<usize> = 148..156;
    let header = tar::Header::from_byte_slice(block);
    let as_summed = block
        .iter()
        .enumerate()
        .map(|(at, byte)| if CHECKSUM_FIELD.contains(&at) { b' ' } else { *byte });
    if header.cksum().ok() != Some(as_summed.map(u32::from).sum()) {
        return Err(io::Error::other("an entry's header fails its checksum"));
    }
    let mut path = match archive {
        TarArchive::Base => PathBuf::new(),
        TarArchive::Wal => "pg_wal".into(),
        TarArchive::Tablespace(oid) => tablespace::link_path(oid),
    };
    let name = header.path_bytes();
    for component in Path::new(OsStr::from_bytes(&name)).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            _ => {
                return Err(io::Error::other(format!(
                    "the entry {:?} leads outside the backup",
                    OsStr::from_bytes(&name)
                )));
            }
        }
    }
    // The tar crate's own messages would repeat the name unescaped.
    let unreadable =
        |_| io::Error::other(format!("the header of {path:?} holds a malformed number"));
    let kind = match (header.entry_type(), header.link_name_bytes()) {
        (EntryType::Regular, _) => Kind::file(header.entry_size().map_err(unreadable)?),
        (EntryType::Directory, _) => Kind::Directory,
        (EntryType::Symlink, Some(target))
            if tablespace::split_path(&path).is_some_and(|(_, rest)| rest == Path::new("")) =>
        {
            Kind::Tablespace(tablespace::normalize(OsStr::from_bytes(&target).as_ref()))
        }
        (EntryType::Symlink, _) => return Ok(None),
        (other, _) => {
            return Err(io::Error::other(format!(
                "{path:?} is a tar entry of the type {other:?}, which PostgreSQL does not write"
            )));
        }
    };
    let attributes = Attributes {
        mode: Mode(header.mode().map_err(unreadable)? & 0o7777),
        user: header.uid().unwrap_or(0) as u32,
        group: header.gid().unwrap_or(0) as u32,
        modified: header.mtime().unwrap_or(0) as i64,
        nanoseconds: 0,
    };
    Ok(Some(Entry::new(path, kind, attributes)))
}
