//! What one brief command leaves for the next, in `$TMPDIR/pbackup-seen-<user>`.
//!
//! Each file is for one address and holds for one tag, which the caller has just seen in a listing.
//! So none can be out of date. They only save requests, and every failure here is ignored.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::RemotePlace;
use crate::remote::backend::ObjectBytes;
use crate::{Crc, scratch};

/// A repository's marker and binding are smaller.
const KEPT_BYTES_MAX: u64 = 64 << 10;

/// One listing of a member stands for reading each of its marks, if an earlier command has.
pub fn read(place: &RemotePlace, bytes_max: u64) -> io::Result<ObjectBytes> {
    let (path, tag) = (place.address.path(), place.listed()?.ok_or(Errno::ENOENT)?.tag);
    if let Some(content) = tag.as_ref().and_then(|tag| recall(&path, tag)) {
        return Ok(ObjectBytes { object_bytes: content.len() as u64, bytes: content.into(), tag });
    }
    let read = place.fetch(bytes_max)?;
    // It may have been replaced since the listing.
    if let Some(tag) =
        read.tag.as_ref().filter(|_| read.object_bytes <= KEPT_BYTES_MAX.min(bytes_max))
    {
        keep(&path, tag, &read.bytes);
    }
    Ok(read)
}

impl RemotePlace {
    /// Leaves word for a later command that we have just written it, and so know it to be whole.
    pub fn vouch(&self) -> io::Result<()> {
        if let Some(tag) = self.listed()?.and_then(|entry| entry.tag) {
            keep(&self.address.path(), &tag, &[]);
        }
        Ok(())
    }

    /// Whether it is still what was vouched for. That is said only once.
    pub fn redeem(&self) -> io::Result<bool> {
        let (path, tag) = (self.address.path(), self.listed()?.and_then(|entry| entry.tag));
        let is_same = tag.is_some_and(|tag| recall(&path, &tag).is_some());
        forget(&path);
        Ok(is_same)
    }
}

fn file_for(address: &Path) -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    address.hash(&mut hasher);
    Some(scratch::private_folder("seen", true)?.join(format!("{:016x}", hasher.finish())))
}

/// A file that was torn by a crash, or by two writers, does not match its heading.
fn heading(address: &Path, tag: &str, content: &[u8]) -> String {
    format!("{address:?} {tag:?} {}\n", Crc::of(content))
}

fn keep(address: &Path, tag: &str, content: &[u8]) {
    if let Some(Ok(mut file)) = file_for(address).map(fs::File::create) {
        let _ = file.write_all(&[heading(address, tag, content).as_bytes(), content].concat());
    }
}

fn recall(address: &Path, tag: &str) -> Option<Vec<u8>> {
    let mut found = fs::read(file_for(address)?).ok()?;
    let content = found.split_off(found.iter().position(|byte| *byte == b'\n')? + 1);
    (found == heading(address, tag, &content).as_bytes()).then_some(content)
}

fn forget(address: &Path) {
    let _ = file_for(address).map(fs::remove_file);
}
