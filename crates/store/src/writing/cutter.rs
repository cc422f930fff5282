//! Cutting a volume into stretches as it is written, so that parity never has to read it back.

use blockio::{Buffer, BufferPool};

use crate::layout::VolumeNumber;
use crate::parity::{STRETCH_BYTES, Stretch};

/// A stretch with its bytes.
pub struct CutStretch {
    pub stretch: Stretch,
    pub bytes: Buffer,
}

pub struct Cutter {
    volume: VolumeNumber,
    pool: BufferPool,
    /// Of `current`.
    offset: u64,
    current: Option<Buffer>,
    done: Vec<CutStretch>,
}

impl Cutter {
    pub fn new(volume: VolumeNumber, pool: &BufferPool) -> Self {
        Self { volume, pool: pool.clone(), offset: 0, current: None, done: Vec::new() }
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let current = self.current.get_or_insert_with(|| self.pool.take());
            let (now, later) = bytes.split_at(bytes.len().min(STRETCH_BYTES - current.len()));
            current.extend_from_slice(now);
            bytes = later;
            if current.len() == STRETCH_BYTES {
                self.end();
            }
        }
    }

    /// Ends the current stretch, which only the last of a volume may do early.
    pub fn end(&mut self) {
        let Some(bytes) = self.current.take() else { return };
        let stretch = Stretch::of(self.volume, self.offset, &bytes);
        self.offset = stretch.range().end;
        self.done.push(CutStretch { stretch, bytes });
    }

    pub fn take(&mut self) -> Vec<CutStretch> {
        std::mem::take(&mut self.done)
    }
}
