//! The tar streams of `BASE_BACKUP`, taken apart as they arrive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use blockio::{Crc, Mode};
use bytes::{Buf, Bytes};
use compress::Codec;
use postgres::checksum::Checksum;
use postgres::connection::ReplicationEvent;
use postgres::incremental::{self, Header};
use postgres::manifest::Manifest;
use postgres::tablespace::{self, Tablespace};
use postgres::{BLOCK_BYTES, Oid, control};
use store::{Attributes, Entry, FileInfo, Kind};

use super::Remote;
use crate::pipeline::{Feeder, Job, Pipeline};
use crate::session::Session;
use crate::{Error, Result, WarningCode};

const CONTROL_BYTES_MAX: u64 = 1 << 20;

/// What follows the part that is being read.
enum Boundary {
    /// With its name.
    Archive(String),
    Manifest,
    End,
}

/// Reads as one archive, or as the manifest, up to the next [`Boundary`].
pub struct Stream<'s> {
    session: &'s Session<'s>,
    data: Bytes,
    boundary: Option<Boundary>,
    /// The decoders above would blur it.
    failure: Option<Error>,
}

impl<'s> Stream<'s> {
    pub fn new(session: &'s Session<'s>) -> Self {
        Self { session, data: Bytes::new(), boundary: None, failure: None }
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    fn receive(&mut self) -> Result<()> {
        match self.session.event()? {
            ReplicationEvent::CopyStart => {}
            ReplicationEvent::CopyDone => self.boundary = Some(Boundary::End),
            ReplicationEvent::Data(message) => match message.first() {
                Some(b'd') => self.data = message.slice(1..),
                Some(b'n') => {
                    let name = message[1..].split(|byte| *byte == 0).next().unwrap_or_default();
                    self.boundary =
                        Some(Boundary::Archive(String::from_utf8_lossy(name).into_owned()));
                }
                Some(b'm') => self.boundary = Some(Boundary::Manifest),
                Some(b'p') => {}
                other => fail!(Server, "the server sent a message of the unknown kind {other:?}"),
            },
            other => fail!(Server, "the server sent {other:?} in the middle of the backup"),
        }
        Ok(())
    }

    /// Skips the rest of this part.
    fn advance(&mut self) -> Result<Boundary> {
        io::copy(self, &mut io::sink())?;
        Ok(self.boundary.take().expect("reading ends only there"))
    }

    pub fn finish(mut self) -> Result<()> {
        match self.advance().map_err(|error| self.take_failure().unwrap_or(error))? {
            Boundary::End => Ok(()),
            _ => fail!(Server, "the server sent more after the manifest"),
        }
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.data.is_empty() && self.boundary.is_none() {
            if self.failure.is_some()
                || self.receive().map_err(|error| self.failure = Some(error)).is_err()
            {
                return Err(io::Error::other("the stream broke off"));
            }
        }
        Ok(&self.data)
    }

    fn consume(&mut self, bytes: usize) {
        self.data.advance(bytes);
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(buffer)?;
        self.consume(read);
        Ok(read)
    }
}

/// Turns tar entries into jobs. A server is not trusted to keep inside the tree.
pub struct Unpacker<'f, 'p, 'a> {
    remote: &'a Remote<'a>,
    pub feeder: Feeder<'f, 'p, 'a>,
    /// Every path that was fed, and whether others may lie below it.
    seen: HashMap<PathBuf, bool>,
    /// Held back, since it has to be last.
    control: Option<(Entry, Vec<u8>)>,
    /// The files that were mended, with the bits in which that changed their CRC.
    mended: HashMap<PathBuf, Crc>,
}

impl<'f, 'p, 'a> Unpacker<'f, 'p, 'a> {
    /// The tablespaces and the WAL come before the directories that they lie in, so those are fed first.
    pub fn start(
        remote: &'a Remote<'a>,
        tablespaces: &[Tablespace],
        bytes: u64,
        pipeline: &'f Pipeline<'p, 'a>,
    ) -> Result<Self> {
        let directories = ["pg_tblspc", "pg_wal", "pg_wal/archive_status"]
            .map(|path| remote.entry(path, Kind::Directory));
        let links = tablespaces.iter().map(|space| {
            remote.entry(tablespace::link_path(space.oid), Kind::Tablespace(space.location.clone()))
        });
        let entries: Vec<_> = directories.into_iter().chain(links).collect();
        pipeline.plan(entries.iter(), bytes)?;
        let mut unpacker = Self {
            remote,
            feeder: pipeline.feeder(),
            seen: HashMap::from([(PathBuf::new(), true)]),
            control: None,
            mended: HashMap::new(),
        };
        entries.into_iter().try_for_each(|entry| unpacker.directory(entry))?;
        Ok(unpacker)
    }

    /// Returns at the start of the manifest.
    pub fn unpack_all(&mut self, stream: &mut Stream<'_>, codec: Codec) -> Result<()> {
        loop {
            let name = match stream.advance()? {
                Boundary::Archive(name) => name,
                Boundary::Manifest => return Ok(()),
                Boundary::End => fail!(Server, "the server sent no manifest"),
            };
            let top = match name.split('.').next().unwrap_or_default() {
                "base" => PathBuf::new(),
                oid => tablespace::link_path(Oid(oid.parse().map_err(|why| {
                    error!(Server, "the server sent the archive {name:?}: {why}")
                })?)),
            };
            // A tablespace inside the data directory.
            self.directory(self.remote.entry(&top, Kind::Directory))?;
            let mut archive = tar::Archive::new(compress::stream::decode(codec, &mut *stream)?);
            for sent in archive.entries()?.raw(true) {
                let mut sent = sent?;
                let header = sent.header().clone();
                self.unpack_entry(&top, &header, &mut sent)?;
            }
        }
    }

    fn unpack_entry(
        &mut self,
        top: &Path,
        header: &tar::Header,
        content: &mut dyn Read,
    ) -> Result<()> {
        let (name, mut path) = (header.path_bytes(), top.to_owned());
        for part in Path::new(OsStr::from_bytes(&name))
            .components()
            .filter(|part| *part != Component::CurDir)
        {
            let Component::Normal(part) = part else {
                fail!(
                    Server,
                    "the server sent {:?}, which leads outside the backup",
                    OsStr::from_bytes(&name)
                )
            };
            path.push(part);
        }
        let (mode, modified) = (Mode(header.mode()? & 0o7777), header.mtime()? as i64);
        let attributes = Attributes {
            mode,
            user: header.uid()? as u32,
            group: header.gid()? as u32,
            modified,
            nanoseconds: 0,
        };
        match header.entry_type() {
            tar::EntryType::Directory => {
                self.directory(Entry::new(path, Kind::Directory, attributes))
            }
            tar::EntryType::Symlink if self.seen.get(&path) == Some(&true) => Ok(()),
            tar::EntryType::Regular => {
                self.file(Entry::new(path, Kind::file(header.entry_size()?), attributes), content)
            }
            _ => fail!(
                Server,
                "{path:?} is a link that the server did not name at the start\nhint: If it is a new tablespace, take the backup again."
            ),
        }
    }

    /// Says whether `path` is new.
    fn place(&mut self, path: &Path, is_directory: bool) -> Result<bool> {
        match (self.seen.get(path), path.parent().and_then(|parent| self.seen.get(parent))) {
            (Some(true), _) if is_directory => Ok(false),
            (None, Some(true)) => Ok(self.seen.insert(path.to_owned(), is_directory).is_none()),
            _ => fail!(Server, "the server sent {path:?} twice, or before its directory"),
        }
    }

    fn directory(&mut self, entry: Entry) -> Result<()> {
        if self.place(&entry.path, true)? { self.feeder.feed(Job::bare(entry)) } else { Ok(()) }
    }

    fn file(&mut self, mut entry: Entry, content: &mut dyn Read) -> Result<()> {
        self.place(&entry.path, false)?;
        let (size, mut head) = (entry.size(), Vec::new());
        let mut read_up_to = |bytes: u64, head: &mut Vec<u8>| {
            content.take(bytes.saturating_sub(head.len() as u64)).read_to_end(head)
        };
        if entry.path == Path::new(control::PATH) {
            read_up_to(CONTROL_BYTES_MAX, &mut head)?;
            self.control = Some((entry, head));
            return Ok(());
        }
        if incremental::original_path(&entry.path).is_some() {
            read_up_to(Header::PREFIX_BYTES as u64, &mut head)?;
            let segment_blocks = self.remote.segment_blocks;
            read_up_to(Header::length(&head, size, segment_blocks)? as u64, &mut head)?;
            self.mended.extend(
                cap_length(&mut head, size, segment_blocks).map(|bits| (entry.path.clone(), bits)),
            );
            let blocks = Header::parse(&head, size, segment_blocks)?.length_blocks();
            entry.kind = Kind::File(FileInfo {
                size,
                sparse: false,
                restored_size: Some(u64::from(blocks) * BLOCK_BYTES as u64),
            });
        }
        self.feeder.feed_from(
            entry,
            &mut Read::chain(&head[..], content),
            self.remote.limit.as_ref(),
        )
    }

    /// Makes the server's manifest describe the files as they were fed.
    pub fn amend(&self, sent: &mut Manifest) {
        for file in &mut sent.files {
            if let (Some(bits), Some(Checksum::Crc32c(crc))) =
                (self.mended.get(&file.path), &mut file.checksum)
            {
                *crc ^= bits.0;
            }
        }
    }

    pub fn lacks_folder(&self, space: &Tablespace) -> bool {
        let link = tablespace::link_path(space.oid);
        !self.seen.iter().any(|(path, is_directory)| *is_directory && path.parent() == Some(&link))
    }

    /// The cluster's folder in each tablespace.
    pub fn version_directory(&self) -> Result<String> {
        let (_, bytes) = self
            .control
            .as_ref()
            .ok_or_else(|| error!(Server, "the server sent no control file"))?;
        Ok(tablespace::version_directory(
            self.remote.major,
            super::read_control(bytes)?.catalog_version,
        ))
    }

    /// Feeds the control file, and returns it.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        let (entry, bytes) =
            self.control.ok_or_else(|| error!(Server, "the server sent no control file"))?;
        if !self.seen.contains_key(Path::new("postgresql.conf")) {
            self.remote.task.warn(WarningCode::ConfigurationMissing, message!("the server's configuration lies outside its data directory, and so is not in the backup"));
        }
        self.feeder.feed(Job::bytes(entry, bytes.clone()))?;
        self.feeder.settle()?;
        Ok(bytes)
    }
}

/// Early releases of 17 and 18 can give an incremental file a length beyond its segment, which no
/// restore accepts. If `head` has that, returns the bits in which mending it changes the file's CRC.
fn cap_length(head: &mut [u8], file_bytes: u64, segment_blocks: u32) -> Option<Crc> {
    let prefix = head.first_chunk_mut::<{ Header::PREFIX_BYTES }>()?;
    let before = Crc::of(prefix);
    let length = prefix.last_chunk_mut().filter(|it| u32::from_le_bytes(**it) > segment_blocks)?;
    *length = segment_blocks.to_le_bytes();
    let bits = Crc(before.0 ^ Crc::of(prefix).0);
    Some(bits.followed_by(Crc(0), file_bytes - prefix.len() as u64))
}

#[cfg(test)]
mod tests {
    use postgres::BlockNumber;

    use super::*;

    #[test]
    fn a_length_beyond_the_segment_is_capped_and_the_checksum_follows() {
        let header = Header { truncation_blocks: 200_000, blocks: vec![BlockNumber(7)] };
        let mut file = [header.encode(), vec![9; BLOCK_BYTES]].concat();
        let (before, size) = (Crc::of(&file), header.file_bytes());
        let bits = cap_length(&mut file, size, 131_072).unwrap();
        assert_eq!(Header::parse(&file, size, 131_072).unwrap().length_blocks(), 131_072);
        assert_eq!(Crc::of(&file).0, before.0 ^ bits.0);
        assert_eq!(cap_length(&mut file, size, 131_072), None);
    }
}
