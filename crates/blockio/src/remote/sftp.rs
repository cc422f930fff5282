//! A directory on an SFTP server.
//!
//! A file is written under a temporary name, and renamed once it is synced. Each part is synced by
//! itself: after a lost connection, nothing else shows that the server has not lost its cache too.

mod connection;
mod pool;

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use nix::errno::Errno;
use parking_lot::Mutex;
use russh_sftp::protocol::{FileAttributes, OpenFlags};

use self::connection::SftpConnection;
use self::pool::ConnectionPool;
use super::backend::{
    Attempted, Backend, BackendTraits, Draft, DraftPart, FolderEntry, ListingPage, MEBIBYTE,
    ObjectBytes, ObjectRole, Setback, VersionedKey, inside, split, unless_missing,
};
use super::settings::LocationSettings;
use crate::address::RemoteAddress;
use crate::metadata::Space;
use crate::{Metadata, Mode};

pub struct SftpHost {
    pool: ConnectionPool,
    syncs: bool,
    /// The stamps of the drafts, and the keys of the directories, whose making was asked for and not
    /// seen through.
    unanswered: Mutex<HashSet<String>>,
}

/// `/~/` leads to the user's home.
fn path(key: &str) -> String {
    match key.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!(".{rest}"),
        _ => format!("/{key}"),
    }
}

fn temporary_path(draft: &Draft) -> String {
    path(&inside(split(&draft.key).0, &format!(".upload-{}.partial", draft.stamp)))
}

fn metadata(found: &FileAttributes) -> Attempted<Metadata> {
    let lacking = || Setback::other("the server does not tell the type of a file");
    let mode = found.permissions.ok_or_else(lacking)?;
    let found =
        Metadata::of_remote_file(mode, found.size.unwrap_or(0), found.mtime.unwrap_or(0).into());
    Ok(found)
}

impl SftpHost {
    pub fn new(address: &RemoteAddress, settings: &LocationSettings) -> io::Result<Self> {
        let pool = ConnectionPool::new(address, settings.ssh_config.clone())?;
        Ok(Self { pool, syncs: settings.fsync.unwrap_or(true), unanswered: Mutex::default() })
    }

    /// The protocol has no word for a full disk.
    async fn explain<T>(
        &self,
        connection: &SftpConnection,
        key: &str,
        result: Attempted<T>,
    ) -> Attempted<T> {
        match result {
            Err(setback) if setback.is(ErrorKind::Other) => match connection
                .space(&path(split(key).0))
                .await
            {
                Ok(Some(space)) if space.free_bytes < MEBIBYTE as u64 => Err(Errno::ENOSPC.into()),
                _ => Err(setback),
            },
            result => result,
        }
    }

    /// Each new name is made durable at once, since the caller does not know how many there are.
    async fn make_with_parents(
        &self,
        connection: &SftpConnection,
        key: &str,
        mode: Mode,
    ) -> Attempted<bool> {
        let (mut missing, mut is_descending, mut is_new) = (vec![key], false, false);
        while let Some(&key) = missing.last() {
            let may_have_made = !self.unanswered.lock().insert(key.into());
            match connection.make_directory(&path(key), mode).await {
                Err(setback)
                    if setback.is(ErrorKind::NotFound) && !key.is_empty() && !is_descending =>
                {
                    self.unanswered.lock().remove(key);
                    missing.push(split(key).0);
                    continue;
                }
                made => is_new = self.explain(connection, key, made).await? || may_have_made,
            }
            if is_new && self.syncs {
                connection.sync_directory(&path(split(key).0)).await?;
            }
            self.unanswered.lock().remove(key);
            missing.pop();
            is_descending = true;
        }
        Ok(is_new)
    }
}

#[async_trait]
impl Backend for SftpHost {
    fn traits(&self) -> BackendTraits {
        BackendTraits {
            parts_max: u32::MAX.into(),
            part_bytes_min: MEBIBYTE,
            part_bytes_usual: 4 * MEBIBYTE,
            part_bytes_max: 16 * MEBIBYTE,
            removals_max: 1,
            // The server answers nothing while it syncs. ssh notices a dead link by itself.
            silence_max: Some(Duration::from_secs(60)),
            advice: "\nhint: If the server is up, check its name and its port, and try `sftp` as this user.",
        }
    }

    async fn stat(&self, key: &str) -> Attempted<Metadata> {
        self.pool.run(0, async |connection| metadata(&connection.stat(&path(key)).await?)).await
    }

    async fn list(&self, key: &str, _: Option<String>) -> Attempted<ListingPage<FolderEntry>> {
        let files = self.pool.run(0, async |connection| connection.list(&path(key)).await).await?;
        let files = files
            .into_iter()
            .filter(|it| !["", ".", ".."].contains(&&*it.filename) && !it.filename.contains('/'));
        let entries = files.map(|it| Ok(FolderEntry::of(it.filename, metadata(&it.attrs)?)));
        Ok(ListingPage { entries: entries.collect::<Attempted<_>>()?, next: None })
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Attempted<ObjectBytes> {
        // A small file is asked for from its start up to a limit.
        let bytes = if range.start == 0 { 0 } else { range.end - range.start };
        self.pool.run(bytes, async |connection| connection.read(&path(key), range).await).await
    }

    async fn put(&self, draft: &Draft, bytes: Bytes) -> Attempted<()> {
        let (flags, target) = (OpenFlags::WRITE | OpenFlags::CREATE, path(&draft.key));
        self.pool
            .run(bytes.len() as u64, async |connection| {
                if draft.role == ObjectRole::Lease {
                    let written =
                        connection.write(&target, flags, draft.mode, 0, &bytes, false).await;
                    return self.explain(connection, &draft.key, written).await;
                }
                let temporary = temporary_path(draft);
                let written =
                    connection.write(&temporary, flags, draft.mode, 0, &bytes, self.syncs).await;
                let published = match self.explain(connection, &draft.key, written).await {
                    Ok(()) => connection.rename(&temporary, &target).await,
                    failure => failure,
                };
                if matches!(published, Err(Setback::Final(_))) {
                    let _ = connection.remove(&temporary).await;
                }
                published
            })
            .await
    }

    async fn begin(&self, draft: &Draft) -> Attempted<String> {
        let (flags, temporary) = (OpenFlags::WRITE | OpenFlags::CREATE, temporary_path(draft));
        self.pool
            .run(0, async |connection| {
                let made =
                    connection.write(&temporary, flags, draft.mode, 0, &Bytes::new(), false).await;
                self.explain(connection, &draft.key, made).await
            })
            .await?;
        Ok(temporary)
    }

    /// It makes no file: one that has gone has taken the other parts with it.
    async fn put_part(&self, draft: &Draft, id: &str, part: &DraftPart) -> Attempted<String> {
        let DraftPart { offset, bytes, .. } = part;
        self.pool
            .run(bytes.len() as u64, async |connection| {
                let written = connection
                    .write(id, OpenFlags::WRITE, draft.mode, *offset, bytes, self.syncs)
                    .await;
                self.explain(connection, &draft.key, written).await.map(|()| String::new())
            })
            .await
    }

    async fn complete(&self, draft: &Draft, id: &str, _: &[String], bytes: u64) -> Attempted<()> {
        let target = path(&draft.key);
        self.pool
            .run(0, async |connection| {
                let may_have_renamed = !self.unanswered.lock().insert(draft.stamp.clone());
                match connection.rename(id, &target).await {
                    Err(setback) if setback.is(ErrorKind::NotFound) && may_have_renamed => {
                        let is_whole = connection.stat(&target).await?.size == Some(bytes);
                        is_whole.then_some(()).ok_or(setback)
                    }
                    renamed => renamed,
                }
                .inspect(|()| _ = self.unanswered.lock().remove(&draft.stamp))
            })
            .await
    }

    async fn abort(&self, _: &Draft, id: &str) -> Attempted<()> {
        self.pool.run(0, async |connection| connection.remove(id).await).await
    }

    async fn remove(&self, targets: &[VersionedKey]) -> Attempted<()> {
        for target in targets {
            unless_missing(self.pool.run(0, async |it| it.remove(&path(&target.key)).await).await)?;
        }
        Ok(())
    }

    async fn make_directory(&self, key: &str, mode: Mode) -> Attempted<bool> {
        self.pool
            .run(0, async |connection| self.make_with_parents(connection, key, mode).await)
            .await
    }

    async fn remove_directory(&self, key: &str) -> Attempted<()> {
        unless_missing(self.pool.run(0, async |it| it.remove_directory(&path(key)).await).await)
    }

    async fn sync_directory(&self, key: &str) -> Attempted<()> {
        match self.syncs {
            true => self.pool.run(0, async |it| it.sync_directory(&path(key)).await).await,
            false => Ok(()),
        }
    }

    async fn set_mode(&self, key: &str, mode: Mode) -> Attempted<()> {
        self.pool.run(0, async |connection| connection.set_mode(&path(key), mode).await).await
    }

    async fn space(&self, key: &str) -> Attempted<Option<Space>> {
        self.pool.run(0, async |connection| connection.space(&path(key)).await).await
    }
}
