//! An append-only file of frames, with the list of them for the catalog.

use blockio::{Appender, Crc, File, SyncQueue};
use compress::{Codec, Envelope};

use super::frame::Sealed;
use crate::Result;
use crate::catalog::{Frame, Volume};

pub struct VolumeWriter {
    appender: Appender,
    envelope: Envelope,
    volume: Volume,
}

impl VolumeWriter {
    pub fn new(
        file: File,
        name: String,
        destination: usize,
        codec: Codec,
    ) -> blockio::Result<Self> {
        let volume = Volume { name, destination, frames: Vec::new() };
        let mut writer =
            Self { appender: Appender::new(file)?, envelope: Envelope::new(codec), volume };
        writer.append_opaque(writer.envelope.header())?;
        Ok(writer)
    }

    /// After an error the volume still ends at a whole frame, and can be finished.
    /// Makes sure that the volume can be closed after `bytes` more, however full its disk then is.
    pub fn make_room(&self, bytes: usize) -> blockio::Result<()> {
        const CLOSING_BYTES: usize = 2048;
        self.appender.try_make_room(bytes + CLOSING_BYTES).map(drop)
    }

    pub fn append(&mut self, sealed: &Sealed) -> blockio::Result<()> {
        self.appender.append(&sealed.bytes)?;
        self.envelope.add(&sealed.tally);
        self.volume.frames.push(sealed.frame);
        Ok(())
    }

    /// Appends bytes that do not decode by themselves. The catalog still gets their checksum.
    pub fn append_opaque(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        for part in bytes.chunks(crate::PIECE_BYTES) {
            self.appender.append(part)?;
            let frame = Frame {
                number: None,
                bytes: part.len() as u32,
                decoded_bytes: 0,
                crc: Crc::of(part),
            };
            self.volume.frames.push(frame);
        }
        Ok(())
    }

    pub fn finish(mut self, sync: &SyncQueue) -> Result<Volume> {
        self.append_opaque(&self.envelope.trailer())?;
        sync.file(self.appender.finish()?)?;
        Ok(self.volume)
    }
}
