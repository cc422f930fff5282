//! An append-only file of frames, with the list of them for the catalog.

use blockio::copy::Attempt;
use blockio::{ALIGNMENT, Appender, Crc, File, SyncQueue};
use compress::{Codec, Envelope};

use super::cutter::{CutStretch, Cutter};
use super::frame::FinishedFrame;
use crate::catalog::{Frame, SKIPPABLE_MAGIC, SizeAndCrc, Volume};
use crate::encryption::FileEncryptor;
use crate::{Recipient, Result};

/// What ends an archive and its stream.
const CLOSING_BYTES: usize = 2048;
const SKIPPABLE_HEADER_BYTES: usize = 8;
/// What may come before a frame that is shared.
pub const PADDING_BYTES_MAX: usize = ALIGNMENT + SKIPPABLE_HEADER_BYTES;

pub struct VolumeWriter {
    outlet: Outlet,
    envelope: Envelope,
    encryptor: Option<FileEncryptor>,
    volume: Volume,
    /// Whether its codec has frames that decoders pass over.
    can_skip: bool,
}

/// Takes the bytes of a volume as they are stored.
struct Outlet {
    /// Absent once the file is finished.
    appender: Option<Appender>,
    /// What is part of the volume, and not written yet: its end, or what the encryptor has made of
    /// a frame that could not be written. It cannot take that back.
    owed: Vec<u8>,
    cutter: Option<Cutter>,
}

impl Outlet {
    fn appender(&mut self) -> &mut Appender {
        self.appender.as_mut().expect("nothing follows the end of a volume")
    }

    fn append(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        let owed = std::mem::take(&mut self.owed);
        self.appender().append(&owed).inspect_err(|_| self.owed = owed)?;
        self.appender().append(bytes)?;
        self.cutter.iter_mut().for_each(|cutter| cutter.push(bytes));
        Ok(())
    }

    fn owe(&mut self, bytes: &[u8]) {
        self.owed.extend(bytes);
        self.cutter.iter_mut().for_each(|cutter| cutter.push(bytes));
    }
}

impl VolumeWriter {
    /// `volume` is empty. The `cutter` gets every byte of the file.
    pub fn new(
        file: File,
        volume: Volume,
        codec: Codec,
        recipients: &[Recipient],
        cutter: Option<Cutter>,
    ) -> blockio::Result<Self> {
        let (encryptor, envelope) = (FileEncryptor::new(recipients), Envelope::new(codec));
        let volume =
            Volume { encrypted: encryptor.as_ref().map(|_| SizeAndCrc::default()), ..volume };
        let outlet = Outlet { appender: Some(Appender::new(file)?), owed: Vec::new(), cutter };
        let can_skip = matches!(codec, Codec::Zstd | Codec::Lz4);
        let mut writer = Self { outlet, envelope, encryptor, volume, can_skip };
        writer.write(&[])?;
        writer.append_opaque(writer.envelope.header())?;
        Ok(writer)
    }

    fn room_for(&self, bytes: usize) -> usize {
        CLOSING_BYTES + if self.encryptor.is_some() { FileEncryptor::bound(bytes) } else { bytes }
    }

    /// Makes sure that the volume can be closed after `bytes` more, however full its disk then is.
    pub fn make_room(&mut self, bytes: usize) -> blockio::Result<()> {
        let room = self.room_for(bytes);
        self.outlet.appender().try_make_room(room).map(drop)
    }

    /// Whether it stays within `bytes_max`, and an object's limit. It always takes its first frame.
    pub fn can_take(&mut self, bytes: usize, bytes_max: u64) -> bool {
        let (room, appender) = (self.room_for(bytes), self.outlet.appender());
        appender.can_take(room) && appender.position() + room as u64 <= bytes_max
            || self.volume.frames.iter().all(|frame| frame.number.is_none())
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

    /// Like `append`, for a frame that `source` has at `offset`. Gives false, and has at most added
    /// padding, if the two files cannot share its blocks.
    pub fn try_append_shared(
        &mut self,
        finished: &FinishedFrame,
        source: &File,
        offset: u64,
    ) -> blockio::Result<bool> {
        if self.encryptor.is_some() {
            return Ok(false);
        }
        let mut gap = offset.wrapping_sub(self.outlet.appender().position()) as usize % ALIGNMENT;
        if gap > 0 {
            if !self.can_skip {
                return Ok(false);
            }
            gap += if gap < SKIPPABLE_HEADER_BYTES { ALIGNMENT } else { 0 };
            let header = [SKIPPABLE_MAGIC, (gap - SKIPPABLE_HEADER_BYTES) as u32];
            let mut padding = header.map(u32::to_le_bytes).concat();
            padding.resize(gap, 0);
            self.append_opaque(&padding)?;
        }
        if self.outlet.appender().try_append_shared(&finished.bytes, source, offset)?
            != Attempt::Done
        {
            return Ok(false);
        }
        self.outlet.cutter.iter_mut().for_each(|cutter| cutter.push(&finished.bytes));
        self.volume.frames.push(finished.frame);
        Ok(true)
    }

    /// Appends bytes that do not decode by themselves. The catalog still gets their checksum.
    pub fn append_opaque(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        for part in bytes.chunks(crate::PIECE_BYTES) {
            self.write(part)?;
            self.volume.frames.push(opaque(part));
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> blockio::Result<()> {
        let Self { outlet, encryptor: Some(encryptor), volume, .. } = self else {
            return self.outlet.append(bytes);
        };
        encryptor.push(bytes, |ready| {
            volume.count_encrypted(ready);
            outlet.append(ready).inspect_err(|_| outlet.owe(ready))
        })
    }

    /// The stretches that have been completed since the last call.
    pub fn take_cuts(&mut self) -> Vec<CutStretch> {
        self.outlet.cutter.as_mut().map(Cutter::take).unwrap_or_default()
    }

    /// Ends its content, without I/O. So parity covers all of it, even if its disk has failed.
    pub fn seal(&mut self, last: Option<&FinishedFrame>) {
        let (frames, mut end) = ending(&mut self.envelope, last);
        self.volume.frames.extend(frames);
        if let Some(mut encryptor) = self.encryptor.take() {
            end = [encryptor.push(&end, <[u8]>::to_vec), encryptor.finish()].concat();
            self.volume.count_encrypted(&end);
        }
        self.outlet.owe(&end);
        self.outlet.cutter.iter_mut().for_each(Cutter::end);
    }

    /// Writes the rest of a sealed volume, and returns the file, which is not yet synced. After a
    /// failure it can be tried again.
    pub fn finish(&mut self) -> blockio::Result<File> {
        self.outlet.append(&[])?;
        let appender = self.outlet.appender.take().expect("it has just been used");
        appender.try_finish().map_err(|failure| {
            self.outlet.appender = Some(failure.0);
            failure.1
        })
    }

    /// As it is so far.
    pub fn volume(&self) -> &Volume {
        &self.volume
    }

    pub fn into_volume(self) -> Volume {
        self.volume
    }

    pub fn close(mut self, sync: &SyncQueue) -> Result<Volume> {
        self.seal(None);
        sync.file(self.finish()?)?;
        Ok(self.volume)
    }
}

/// Ends the stream of `envelope`, after the `last` frame if there is one. Returns the frames and
/// the bytes that this adds.
pub fn ending(envelope: &mut Envelope, last: Option<&FinishedFrame>) -> (Vec<Frame>, Vec<u8>) {
    last.iter().for_each(|last| envelope.add(&last.tally));
    let trailer = envelope.trailer();
    let frames = last
        .map(|last| last.frame)
        .into_iter()
        .chain((!trailer.is_empty()).then(|| opaque(&trailer)));
    (frames.collect(), [last.map_or(&[][..], |last| &last.bytes), &trailer].concat())
}

fn opaque(bytes: &[u8]) -> Frame {
    Frame { number: None, bytes: bytes.len() as u32, decoded_bytes: 0, crc: Crc::of(bytes) }
}
