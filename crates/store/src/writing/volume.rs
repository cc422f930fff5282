//! An append-only file of frames, with the list of them for the catalog.

use blockio::{Appender, Crc, File, SyncQueue};
use compress::{Codec, Envelope};

use super::frame::FinishedFrame;
use crate::catalog::{Frame, SizeAndCrc, Volume};
use crate::encryption::FileEncryptor;
use crate::{Recipient, Result};

/// What ends an archive and its stream.
const CLOSING_BYTES: usize = 2048;

pub struct VolumeWriter {
    appender: Appender,
    envelope: Envelope,
    encryptor: Option<FileEncryptor>,
    /// What the encryptor has made of a frame that could not be written. It cannot take that back.
    owed: Vec<u8>,
    volume: Volume,
}

impl VolumeWriter {
    pub fn new(
        file: File,
        name: String,
        destination: usize,
        codec: Codec,
        recipients: &[Recipient],
    ) -> blockio::Result<Self> {
        let (encryptor, envelope) = (FileEncryptor::new(recipients), Envelope::new(codec));
        let encrypted = encryptor.as_ref().map(|_| SizeAndCrc::default());
        let volume = Volume { name, destination, encrypted, frames: Vec::new() };
        let mut writer =
            Self { appender: Appender::new(file)?, envelope, encryptor, owed: Vec::new(), volume };
        writer.write(&[])?;
        writer.append_opaque(writer.envelope.header())?;
        Ok(writer)
    }

    fn room_for(&self, bytes: usize) -> usize {
        CLOSING_BYTES + if self.encryptor.is_some() { FileEncryptor::bound(bytes) } else { bytes }
    }

    /// Makes sure that the volume can be closed after `bytes` more, however full its disk then is.
    pub fn make_room(&self, bytes: usize) -> blockio::Result<()> {
        self.appender.try_make_room(self.room_for(bytes)).map(drop)
    }

    /// An object has a limit on its size.
    pub fn can_take(&self, bytes: usize) -> bool {
        self.appender.can_take(self.room_for(bytes))
    }

    /// After an error the volume still ends at a whole frame, and can be closed. If it is
    /// encrypted, that is this frame, for which there must then be room.
    pub fn append(&mut self, finished: &FinishedFrame) -> blockio::Result<()> {
        let result = self.write(&finished.bytes);
        if result.is_ok() || self.encryptor.is_some() {
            self.envelope.add(&finished.tally);
            let number = finished.frame.number.filter(|_| result.is_ok());
            self.volume.frames.push(Frame { number, ..finished.frame });
        }
        result
    }

    /// Appends bytes that do not decode by themselves. The catalog still gets their checksum.
    pub fn append_opaque(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        for part in bytes.chunks(crate::PIECE_BYTES) {
            self.write(part)?;
            let (bytes, crc) = (part.len() as u32, Crc::of(part));
            self.volume.frames.push(Frame { number: None, bytes, decoded_bytes: 0, crc });
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        let Self { appender, encryptor: Some(encryptor), owed, volume, .. } = self else {
            return self.appender.append(bytes);
        };
        encryptor.push(bytes, |ready| {
            volume.count_encrypted(ready);
            let result =
                appender.append(owed).map(|()| owed.clear()).and_then(|()| appender.append(ready));
            result.inspect_err(|_| owed.extend(ready))
        })
    }

    pub fn close(mut self, sync: &SyncQueue) -> Result<Volume> {
        self.append_opaque(&self.envelope.trailer())?;
        if let Some(last) = self.encryptor.take().map(FileEncryptor::finish) {
            self.volume.count_encrypted(&last);
            self.appender.append(&[self.owed, last].concat())?;
        }
        sync.file(self.appender.finish()?)?;
        Ok(self.volume)
    }
}
