//! Calls on one SFTP connection.
//!
//! Requests on one file are carried out in order, so all that do not depend on an answer are sent
//! without waiting for it.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::future::{OptionFuture, join_all};
use nix::errno::Errno;
use russh_sftp::client::error::Error;
use russh_sftp::client::{Config, RawSftpSession};
use russh_sftp::extensions::{self, HardlinkExtension};
use russh_sftp::protocol::{File, FileAttributes, OpenFlags, Packet, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;

use crate::Mode;
use crate::metadata::Space;
use crate::remote::backend::{Attempted, ObjectBytes, Setback};

const POSIX_RENAME: &str = "posix-rename@openssh.com";
/// Every server takes this much in one request.
const PIECE_BYTES_MIN: u64 = 32 << 10;
/// OpenSSH takes a little more.
const PIECE_BYTES_MAX: u64 = 252 << 10;
/// Twice SSH's window. No small call waits behind more than this.
const UNDER_WAY_BYTES: usize = 4 << 20;
/// Of a file whose size is not known yet. A longer range is only a limit, and the file is likely small.
const FIRST_READ_BYTES_MAX: u64 = 8 << 20;
/// A server lists about a hundred names in one answer.
const LISTINGS_AT_ONCE: usize = 4;

pub struct SftpConnection {
    session: RawSftpSession,
    extensions: Vec<String>,
    read_bytes: u64,
    write_bytes: usize,
    under_way: Semaphore,
    answers: AtomicU64,
}

fn with_mode(mode: Mode) -> FileAttributes {
    FileAttributes { permissions: Some(mode.0), ..FileAttributes::empty() }
}

fn as_text(handle: String) -> Attempted<String> {
    match handle.contains(char::REPLACEMENT_CHARACTER) {
        true => Err(Setback::other(
            "pbackup cannot use this server's file handles\nhint: Use OpenSSH's server.",
        )),
        false => Ok(handle),
    }
}

fn is_end(error: &Error) -> bool {
    matches!(error, Error::Status(status) if status.status_code == StatusCode::Eof)
}

fn setback(error: Error) -> Setback {
    let Error::Status(status) = error else {
        return Setback::Passing("the connection was lost".into());
    };
    match status.status_code {
        StatusCode::NoSuchFile => Errno::ENOENT.into(),
        StatusCode::PermissionDenied => Setback::refused(
            ErrorKind::PermissionDenied,
            "the server refuses\nhint: Give the user in the address access to it.",
        ),
        StatusCode::NoConnection | StatusCode::ConnectionLost => {
            Setback::Passing("the connection was lost".into())
        }
        StatusCode::OpUnsupported => {
            Setback::refused(ErrorKind::Unsupported, "the server lacks that call")
        }
        StatusCode::BadMessage => {
            Setback::refused(ErrorKind::InvalidInput, "the server takes the request for invalid")
        }
        code => Setback::other(format!(
            "the server answers {:?}\nhint: Its disk may be full, read-only or failing. See its log.",
            if status.error_message.is_empty() { code.to_string() } else { status.error_message }
        )),
    }
}

impl SftpConnection {
    pub async fn begin(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self, Error> {
        // The retries see to silence.
        let config = Config { request_timeout_secs: u32::MAX.into(), ..Config::default() };
        let session = RawSftpSession::new_with_config(stream, config);
        let extensions = Vec::from_iter(session.init().await?.extensions.into_keys());
        let limits = match extensions.iter().any(|name| name == extensions::LIMITS) {
            true => session.limits().await.map_or((0, 0), |it| (it.max_read_len, it.max_write_len)),
            false => (0, 0),
        };
        let [read_bytes, write_bytes] =
            [limits.0, limits.1].map(|it| it.clamp(PIECE_BYTES_MIN, PIECE_BYTES_MAX));
        let (under_way, answers) = (Semaphore::new(UNDER_WAY_BYTES), AtomicU64::new(0));
        Ok(Self {
            session,
            extensions,
            read_bytes,
            write_bytes: write_bytes as usize,
            under_way,
            answers,
        })
    }

    /// How many requests have been answered.
    pub fn answers(&self) -> u64 {
        self.answers.load(Ordering::Relaxed)
    }

    fn has(&self, extension: &str) -> bool {
        self.extensions.iter().any(|name| name == extension)
    }

    async fn ask<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Attempted<T> {
        self.ask_up_to_end(request)
            .await?
            .ok_or_else(|| Setback::other("the server answers \"End of file\""))
    }

    async fn ask_up_to_end<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Attempted<Option<T>> {
        let answer = request.await;
        self.answers.fetch_add(1, Ordering::Relaxed);
        answer
            .map(Some)
            .or_else(|error| if is_end(&error) { Ok(None) } else { Err(setback(error)) })
    }

    async fn open(
        &self,
        path: &str,
        flags: OpenFlags,
        attributes: FileAttributes,
    ) -> Attempted<String> {
        as_text(self.ask(self.session.open(path, flags, attributes)).await?.handle)
    }

    /// Sends the request and does not wait: nothing was written, so the answer says nothing.
    fn close_unwritten(&self, handle: &str) {
        let _ = futures_util::FutureExt::now_or_never(self.session.close(handle));
    }

    pub async fn stat(&self, path: &str) -> Attempted<FileAttributes> {
        Ok(self.ask(self.session.stat(path)).await?.attrs)
    }

    pub async fn list(&self, path: &str) -> Attempted<Vec<File>> {
        let (handle, mut files) =
            (as_text(self.ask(self.session.opendir(path)).await?.handle)?, Vec::new());
        let mut has_ended = Ok(false);
        while matches!(has_ended, Ok(false)) {
            let more =
                (0..LISTINGS_AT_ONCE).map(|_| self.ask_up_to_end(self.session.readdir(&handle)));
            has_ended = join_all(more).await.into_iter().try_fold(false, |has_ended, names| {
                Ok(names?.map(|names| files.extend(names.files)).is_none() || has_ended)
            });
        }
        self.close_unwritten(&handle);
        has_ended.map(|_| files)
    }

    pub async fn read(&self, path: &str, range: Range<u64>) -> Attempted<ObjectBytes> {
        let handle = self.open(path, OpenFlags::READ, FileAttributes::empty()).await?;
        let read = async {
            let is_limit = range.end - range.start > FIRST_READ_BYTES_MAX;
            let first =
                if is_limit { range.start..range.start + self.read_bytes } else { range.clone() };
            let (found, bytes) = tokio::join!(
                self.ask(self.session.fstat(&handle)),
                self.read_range(&handle, first)
            );
            let unknown = || Setback::other("the server does not tell the size of a file");
            let (object_bytes, mut bytes) = (found?.attrs.size.ok_or_else(unknown)?, bytes?);
            // A server may answer with less than was asked for.
            while let rest = (range.start + bytes.len() as u64..range.end.min(object_bytes))
                && !rest.is_empty()
            {
                let more = self.read_range(&handle, rest).await?;
                if more.is_empty() {
                    return Err(Setback::Passing("it has shrunk while it was read".into()));
                }
                bytes.extend(more);
            }
            Ok(ObjectBytes { bytes: bytes.into(), object_bytes, tag: None })
        };
        let excerpt = read.await;
        self.close_unwritten(&handle);
        excerpt
    }

    /// Up to the end of the file, or of the first short answer.
    async fn read_range(&self, handle: &str, range: Range<u64>) -> Attempted<Vec<u8>> {
        let wanted = |start: u64| (range.end - start).min(self.read_bytes) as usize;
        let starts = || range.clone().step_by(self.read_bytes as usize);
        let pieces =
            join_all(starts().map(|start| self.read_piece(handle, start, wanted(start)))).await;
        let mut all = Vec::with_capacity(pieces.iter().flatten().map(Vec::len).sum());
        for (start, piece) in starts().zip(pieces) {
            all.extend(piece?);
            if all.len() as u64 != start - range.start + wanted(start) as u64 {
                break;
            }
        }
        Ok(all)
    }

    async fn read_piece(&self, handle: &str, start: u64, bytes: usize) -> Attempted<Vec<u8>> {
        let _room = self.under_way.acquire_many(bytes as u32).await;
        let answer = self.ask_up_to_end(self.session.read(handle, start, bytes as u32)).await?;
        let mut piece = answer.map(|it| it.data).unwrap_or_default();
        piece.truncate(bytes);
        Ok(piece)
    }

    /// After `Ok`, all of `bytes` is in the file, and durable if it `syncs`.
    pub async fn write(
        &self,
        path: &str,
        flags: OpenFlags,
        mode: Mode,
        offset: u64,
        bytes: &Bytes,
        syncs: bool,
    ) -> Attempted<()> {
        if syncs && !self.has(extensions::FSYNC) {
            return Err(Setback::refused(
                ErrorKind::InvalidInput,
                "the server cannot sync files\nhint: If it keeps all that it has acknowledged, give fsync=off in --storage.",
            ));
        }
        let attributes = if flags.contains(OpenFlags::CREATE) {
            with_mode(mode)
        } else {
            FileAttributes::empty()
        };
        let handle = self.open(path, flags, attributes).await?;
        let pieces = bytes.chunks(self.write_bytes).zip((offset..).step_by(self.write_bytes));
        let write = async |piece: &[u8], offset| {
            self.ask(self.session.write(&handle, offset, piece.to_vec())).await
        };
        let (small, large): (Vec<_>, Vec<_>) =
            pieces.partition(|_| bytes.len() <= self.write_bytes);
        let mut written = join_all(large.into_iter().map(async |(piece, offset)| {
            let _room = self.under_way.acquire_many(piece.len() as u32).await;
            write(piece, offset).await
        }))
        .await;
        // Each of these is sent when it is first polled, so they leave in this order.
        let only = async {
            OptionFuture::from(small.first().map(|(piece, offset)| write(piece, *offset))).await
        };
        let sync = async {
            if syncs { self.ask(self.session.fsync(&handle)).await.map(drop) } else { Ok(()) }
        };
        let (only, synced, closed) =
            tokio::join!(biased; only, sync, self.ask(self.session.close(&handle)));
        written.extend(only);
        written
            .into_iter()
            .try_for_each(|result| result.map(drop))
            .and(synced)
            .and(closed.map(drop))
    }

    /// Replaces what has the name, if the server can.
    pub async fn rename(&self, from: &str, to: &str) -> Attempted<()> {
        if !self.has(POSIX_RENAME) {
            return self.ask(self.session.rename(from, to)).await.map(drop);
        }
        let paths = HardlinkExtension { oldpath: from.into(), newpath: to.into() }.try_into();
        let paths = paths.map_err(|_| Setback::other("the name is too long"))?;
        self.ask(async {
            match self.session.extended(POSIX_RENAME, paths).await? {
                Packet::Status(status) if status.status_code == StatusCode::Ok => Ok(()),
                Packet::Status(status) => Err(status.into()),
                _ => Err(Error::UnexpectedPacket),
            }
        })
        .await
    }

    pub async fn remove(&self, path: &str) -> Attempted<()> {
        self.ask(self.session.remove(path)).await.map(drop)
    }

    /// Says whether it was missing. The protocol has no word for "it exists".
    pub async fn make_directory(&self, path: &str, mode: Mode) -> Attempted<bool> {
        let (made, found) = tokio::join!(biased; self.ask(self.session.mkdir(path, with_mode(mode))), self.stat(path));
        match made {
            Err(Setback::Final(_)) if found.is_ok() => Ok(false),
            Err(Setback::Final(_)) if matches!(found, Err(Setback::Passing(_))) => {
                found.map(|_| false)
            }
            made => made.map(|_| true),
        }
    }

    pub async fn remove_directory(&self, path: &str) -> Attempted<()> {
        self.ask(self.session.rmdir(path)).await.map(drop)
    }

    /// OpenSSH opens a directory as it would a file.
    pub async fn sync_directory(&self, path: &str) -> Attempted<()> {
        let handle = self.open(path, OpenFlags::READ, FileAttributes::empty()).await?;
        let synced = self.ask(self.session.fsync(&handle)).await;
        self.close_unwritten(&handle);
        match synced {
            // That is its word for EINVAL, from a filesystem that commits names by itself.
            Err(setback) if setback.is(ErrorKind::InvalidInput) => Ok(()),
            synced => synced.map(drop),
        }
    }

    pub async fn set_mode(&self, path: &str, mode: Mode) -> Attempted<()> {
        match self.ask(self.session.setstat(path, with_mode(mode))).await {
            Err(setback) if setback.is(ErrorKind::Unsupported) => Ok(()),
            set => set.map(drop),
        }
    }

    pub async fn space(&self, path: &str) -> Attempted<Option<Space>> {
        if !self.has(extensions::STATVFS) {
            return Ok(None);
        }
        let found = self.ask(self.session.statvfs(path)).await?;
        Ok(Space::of_blocks(found.fragment_size, found.blocks, found.blocks_avail))
    }
}
