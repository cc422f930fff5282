//! Giving an adopted frame the very blocks that it has in an older backup on the same member.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use blockio::{Buffer, Disk};

use crate::backup::FramePlace;
use crate::writing::frame::FinishedFrame;
use crate::writing::volume::VolumeWriter;

/// For less, the padding and the extent cost too much.
const FRAME_BYTES_MIN: usize = 32 << 10;

pub struct FrameSharing {
    disk: Disk,
    /// For each destination, the folder that it lies in, and whether sharing has failed there.
    folders: Vec<(PathBuf, AtomicBool)>,
    shared_bytes: AtomicU64,
}

impl FrameSharing {
    pub fn new(disk: &Disk, destinations: &[PathBuf]) -> Self {
        let folder = |path: &PathBuf| (path.parent().unwrap_or(path).to_owned(), false.into());
        let folders = destinations.iter().map(folder).collect();
        Self { disk: disk.clone(), folders, shared_bytes: 0.into() }
    }

    pub fn shared_bytes(&self) -> u64 {
        self.shared_bytes.load(Ordering::Relaxed)
    }

    fn twin_on<'a>(&self, destination: usize, twins: &'a [FramePlace]) -> Option<&'a FramePlace> {
        let (folder, has_failed) = &self.folders[destination];
        twins.iter().find(|it| it.path.starts_with(folder) && !has_failed.load(Ordering::Relaxed))
    }

    /// The destinations on which `frame` may take no room.
    pub fn homes(&self, frame: &FinishedFrame, twins: &[FramePlace]) -> Vec<usize> {
        let all = (0..self.folders.len()).filter(|_| frame.bytes.len() >= FRAME_BYTES_MIN);
        all.filter(|at| self.twin_on(*at, twins).is_some()).collect()
    }

    /// Gives false if the frame still has to be written.
    pub fn try_append(
        &self,
        frame: &FinishedFrame,
        twins: &[FramePlace],
        writer: &mut VolumeWriter,
    ) -> blockio::Result<bool> {
        let destination = writer.volume().destination;
        let Some(FramePlace { path, offset }) = self.twin_on(destination, twins) else {
            return Ok(false);
        };
        // The checked bytes may have come from another copy, or from parity.
        let mut found = Buffer::default();
        let source = self.disk.open(path).ok().filter(|source| {
            source.read_exact(found.reset_to(frame.bytes.len()), *offset).is_ok()
                && found[..] == frame.bytes[..]
        });
        let Some(source) = source else { return Ok(false) };
        let is_shared = writer.try_append_shared(frame, &source, *offset)?;
        match is_shared {
            true => _ = self.shared_bytes.fetch_add(found.len() as u64, Ordering::Relaxed),
            false => self.folders[destination].1.store(true, Ordering::Relaxed),
        }
        Ok(is_shared)
    }
}
