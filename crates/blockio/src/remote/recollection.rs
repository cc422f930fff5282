//! What one brief command leaves for the next, in `$TMPDIR/pbackup-seen-<user>`.
//!
//! Each file is for one address and holds for one tag, which the caller has just seen in a listing.
//! So none can be out of date. They only save requests, and every failure here is ignored.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::{Crc, scratch};

fn file_for(address: &Path) -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    address.hash(&mut hasher);
    Some(scratch::private_folder("seen", true)?.join(format!("{:016x}", hasher.finish())))
}

/// A file that was torn by a crash, or by two writers, does not match its heading.
fn heading(address: &Path, tag: &str, content: &[u8]) -> String {
    format!("{address:?} {tag:?} {}\n", Crc::of(content))
}

pub fn keep(address: &Path, tag: &str, content: &[u8]) {
    if let Some(Ok(mut file)) = file_for(address).map(fs::File::create) {
        let _ = file.write_all(&[heading(address, tag, content).as_bytes(), content].concat());
    }
}

pub fn recall(address: &Path, tag: &str) -> Option<Vec<u8>> {
    let mut found = fs::read(file_for(address)?).ok()?;
    let content = found.split_off(found.iter().position(|byte| *byte == b'\n')? + 1);
    (found == heading(address, tag, &content).as_bytes()).then_some(content)
}

pub fn forget(address: &Path) {
    let _ = file_for(address).map(fs::remove_file);
}
