//! Reading pieces out of the frames of volumes: from whichever copy is whole, or from parity.

mod auditing;
mod buffers;
mod found;
mod healing;
mod lone;
mod rebuilding;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::{Buffer, Crc, File, if_exists};
use compress::{Codec, Decoder, Encoding};

use self::found::FoundVolume;
use self::healing::{Healer, ParityMap};
pub use self::lone::{FramePlace, LoneFrame};
use super::cache::DecodedFrame;
use super::{Access, Defects, Opener, Overview};
use crate::catalog::{Frame, Volume};
use crate::encryption::ReadAt;
use crate::parity::ParityGroup;
use crate::{Error, FrameNumber, Result, StoredPiece};

/// A frame with no more than this beside a piece holds no other content worth keeping.
const OVERHEAD_BYTES_MAX: u32 = 16 << 10;

thread_local! {
    static SCRATCH: RefCell<FrameScratch> = RefCell::default();
}

#[derive(Default)]
struct FrameScratch {
    decoder: Decoder,
    stored: Buffer,
    decoded: Buffer,
}

/// One copy of a frame.
struct FrameCopy {
    frame: Frame,
    volume: u32,
    offset: u64,
    is_checked: AtomicBool,
    /// A read of it failed, so it must not be shared.
    is_suspect: AtomicBool,
}

impl FrameCopy {
    fn new(frame: Frame, volume: usize, offset: u64) -> Self {
        let (is_checked, is_suspect) = Default::default();
        Self { frame, volume: volume as u32, offset, is_checked, is_suspect }
    }
}

/// The volumes of one backup. Each read opens its volume anew, so a long chain needs few descriptors.
pub struct Volumes {
    opener: Opener,
    cache_id: u64,
    encoding: Encoding,
    volumes: Vec<FoundVolume>,
    by_name: HashMap<String, usize>,
    /// Sorted by frame number, and then those with trouble last.
    copies: Vec<FrameCopy>,
    has_copies: bool,
    parity: Option<ParityMap>,
    /// Whether any frame has to come from parity, as far as is known.
    needs_healing: AtomicBool,
    defects: Defects,
}

impl Volumes {
    /// `place` says where a volume should be, unless its destination is missing.
    pub fn new(
        opener: &Opener,
        encoding: Encoding,
        listed: &[Volume],
        groups: Vec<ParityGroup>,
        overview: &Overview,
        place: impl Fn(&Volume) -> Option<PathBuf>,
    ) -> Result<Self> {
        let (mut volumes, mut copies) = (Vec::new(), Vec::new());
        for volume in listed {
            let mut offset = 0;
            for frame in &volume.frames {
                copies.push(FrameCopy::new(*frame, volumes.len(), offset));
                offset += u64::from(frame.bytes);
            }
            volumes.push(FoundVolume::measure(volume, place(volume), overview, &opener.disk)?);
        }
        copies.sort_by_key(|copy| (copy.frame.number, volumes[copy.volume as usize].has_trouble));
        let record = overview.record.as_ref();
        let unfit = || Error::damaged(&overview.path, "its parity groups do not fit its volumes");
        let count = record.map(|record| record.parity()).filter(|count| *count > 0);
        let parity = count.map(|it| ParityMap::new(groups, it, listed, opener).ok_or_else(unfit));
        let is_whole = |it: &FoundVolume| !it.has_trouble && it.has(&(0..it.whole.bytes));
        Ok(Self {
            opener: opener.clone(),
            cache_id: opener.cache.join(volumes.iter().any(|it| blockio::is_object(&it.path))),
            encoding,
            by_name: listed.iter().map(|volume| volume.name.clone()).zip(0..).collect(),
            has_copies: record.is_some_and(|record| record.copies > 1),
            needs_healing: (parity.is_some() && !volumes.iter().all(is_whole)).into(),
            parity: parity.transpose()?,
            defects: overview.defects.clone(),
            volumes,
            copies,
        })
    }

    fn healer(&self) -> Option<Healer<'_>> {
        let Self { volumes, opener, defects, .. } = self;
        self.parity.as_ref().map(|map| Healer { map, volumes, opener, defects })
    }

    fn copies_of(&self, number: FrameNumber) -> &[FrameCopy] {
        self.copies_numbered(Some(number))
    }

    fn copies_numbered(&self, number: Option<FrameNumber>) -> &[FrameCopy] {
        let rest = &self.copies[self.copies.partition_point(|copy| copy.frame.number < number)..];
        &rest[..rest.partition_point(|copy| copy.frame.number == number)]
    }

    /// The copies of a frame that are on disk or can be healed, the best first.
    fn present_copies(&self, number: FrameNumber) -> impl Iterator<Item = &FrameCopy> {
        self.copies_of(number).iter().filter(|copy| self.absence(copy).is_none())
    }

    fn volume_of(&self, copy: &FrameCopy) -> &FoundVolume {
        &self.volumes[copy.volume as usize]
    }

    /// The part of its file that holds `copy`.
    fn range_of(&self, copy: &FrameCopy) -> Range<u64> {
        self.volume_of(copy).stored(copy.offset..copy.offset + u64::from(copy.frame.bytes))
    }

    fn is_on_disk(&self, copy: &FrameCopy) -> bool {
        self.volume_of(copy).has(&self.range_of(copy))
    }

    /// The healer, if the file of `copy` is not even worth a try.
    fn healer_instead_of(&self, copy: &FrameCopy) -> Option<Healer<'_>> {
        let has_failed = self.volume_of(copy).has_failed.load(Ordering::Relaxed);
        self.healer().filter(|_| has_failed || !self.is_on_disk(copy))
    }

    /// Whether the piece lies inside a frame whose copies agree.
    pub fn covers(&self, piece: &StoredPiece) -> bool {
        let copies = self.copies_of(piece.frame);
        copies.first().is_some_and(|first| {
            u64::from(piece.at) + u64::from(piece.bytes) <= first.frame.decoded_bytes.into()
                && copies.iter().all(|copy| copy.frame == first.frame)
        })
    }

    /// Why no copy of a frame is on disk or can be healed, if none is.
    pub fn loss(&self, number: FrameNumber) -> Option<String> {
        let reasons: Option<Vec<_>> =
            self.copies_of(number).iter().map(|copy| self.absence(copy)).collect();
        reasons.map(|reasons| reasons.join(", and "))
    }

    /// Fails if the best copy of a frame had trouble, and still has. Parity may do without it.
    pub fn require_reachable(&self, number: FrameNumber) -> Result<()> {
        let volume = self.present_copies(number).next().map(|copy| self.volume_of(copy));
        let troubled = volume.filter(|volume| volume.has_trouble && self.parity.is_none());
        Ok(troubled
            .map(|it| if_exists(self.opener.disk.metadata(&it.path)))
            .transpose()
            .map(drop)?)
    }

    fn absence(&self, copy: &FrameCopy) -> Option<String> {
        let lack = || self.volume_of(copy).lack();
        match self.healer() {
            _ if self.is_on_disk(copy) => None,
            Some(healer) if healer.can_heal(copy.volume as usize, self.range_of(copy)) => None,
            Some(_) => Some(format!("{}, and more is lost than parity makes up for", lack())),
            None => Some(lack()),
        }
    }

    /// Fills `out` from `offset` in the piece, after checking the whole piece.
    pub fn read(&self, piece: &StoredPiece, offset: usize, out: &mut [u8]) -> Result<()> {
        let decoded_bytes = self.copies_of(piece.frame)[0].frame.decoded_bytes;
        if out.len() == piece.bytes as usize && decoded_bytes - piece.bytes <= OVERHEAD_BYTES_MAX {
            let copies = self.present_copies(piece.frame);
            return self.try_each(copies, |copy| self.read_whole(copy, piece, out));
        }
        let slot = self.opener.cache.slot((self.cache_id, piece.frame), decoded_bytes as usize);
        let mut slot = slot.lock();
        let decoded = match &mut *slot {
            Some(decoded) => decoded,
            empty => {
                let mut bytes = self.opener.cache.buffer(decoded_bytes as usize);
                self.try_each(self.present_copies(piece.frame), |copy| {
                    SCRATCH.with_borrow_mut(|scratch| {
                        self.decode(copy, &mut scratch.decoder, &mut scratch.stored, &mut bytes)
                    })
                })?;
                empty.insert(DecodedFrame { bytes, checked_piece: None })
            }
        };
        let payload = &decoded.bytes[span(piece)];
        if decoded.checked_piece != Some(piece.at) {
            self.check(&self.copies_of(piece.frame)[0], payload, piece.crc)?;
            decoded.checked_piece = Some(piece.at);
        }
        out.copy_from_slice(&payload[offset..offset + out.len()]);
        Ok(())
    }

    /// Asks the kernel, or the store, for a frame that will soon be read.
    pub fn read_ahead(&self, number: FrameNumber) {
        let is_decoded = self.opener.cache.has((self.cache_id, number));
        let Some(copy) = self.present_copies(number).next().filter(|_| !is_decoded) else { return };
        if let Some(healer) = self.healer_instead_of(copy) {
            healer.read_ahead(copy.volume as usize, self.range_of(copy));
        } else if let Ok(file) = self.opener.disk.open(&self.volume_of(copy).path) {
            file.read_ahead(self.range_of(copy));
        }
    }

    /// Whether pieces lie in the files as they are. That ends for good once parity is needed.
    pub fn are_verbatim(&self) -> bool {
        self.encoding.codec == Codec::None
            && self.volumes.first().is_none_or(|volume| volume.encrypted.is_none())
            && !self.needs_healing.load(Ordering::Acquire)
    }

    /// The volume and offset of an uncompressed piece, in the copy that reading it uses.
    pub fn locate(&self, piece: &StoredPiece) -> Result<Option<(File, u64)>> {
        let is_usable = |copy: &&FrameCopy| !copy.is_suspect.load(Ordering::Relaxed);
        let Some(copy) = self.present_copies(piece.frame).find(is_usable) else { return Ok(None) };
        let file = self.opener.disk.open(&self.volume_of(copy).path)?;
        Ok(Some((file, copy.offset + u64::from(piece.at))))
    }

    fn try_each<'a>(
        &self,
        copies: impl Iterator<Item = &'a FrameCopy>,
        mut read: impl FnMut(&FrameCopy) -> Result<()>,
    ) -> Result<()> {
        let mut failure: Option<Error> = None;
        for copy in copies {
            failure.iter().for_each(|error| self.defects.add(error));
            match read(copy) {
                Ok(()) => return Ok(()),
                Err(error) => {
                    copy.is_suspect.store(true, Ordering::Relaxed);
                    // The copy that had trouble may be whole, so nothing is known to be lost.
                    match failure.as_ref().is_some_and(Error::is_trouble) {
                        true => self.defects.add(&error),
                        false => failure = Some(error),
                    }
                }
            }
        }
        Err(failure.expect("a file is opened only if each frame has a copy"))
    }

    /// Lets `attempt` read the file of `copy`, and if that fails, the same as parity has it.
    fn or_healed(
        &self,
        copy: &FrameCopy,
        mut attempt: impl FnMut(ReadAt<'_>, bool) -> Result<()>,
    ) -> Result<()> {
        let mut directly = || {
            let file = self.opener.disk.open(&self.volume_of(copy).path)?;
            attempt(&|out, offset| Ok(file.read_exact(out, offset)?), false)
        };
        let Some(healer) = self.healer() else { return directly() };
        // The healer finds out again what is wrong, and says so.
        if self.healer_instead_of(copy).is_none() && directly().is_ok() {
            return Ok(());
        }
        self.needs_healing.store(true, Ordering::Release);
        attempt(&|out, offset| healer.read(copy.volume as usize, out, offset), true)
    }

    fn read_whole(&self, copy: &FrameCopy, piece: &StoredPiece, out: &mut [u8]) -> Result<()> {
        let is_verbatim = self.are_verbatim();
        if !is_verbatim || self.opener.access == Access::Check {
            let decoded = SCRATCH.with_borrow_mut(|FrameScratch { decoder, stored, decoded }| {
                let decoded = decoded.reset_to(copy.frame.decoded_bytes as usize);
                self.decode(copy, decoder, stored, decoded)
                    .map(|()| out.copy_from_slice(&decoded[span(piece)]))
            });
            match decoded {
                // The damage may be in a tar header, which a restore never reads.
                Err(error) if is_verbatim && !error.is_trouble() => self.defects.add(&error),
                decoded => return decoded.and_then(|()| self.check(copy, out, piece.crc)),
            }
        }
        self.or_healed(copy, |read_at, _| {
            read_at(out, copy.offset + u64::from(piece.at))?;
            self.check(copy, out, piece.crc)
        })
    }

    fn decode(
        &self,
        copy: &FrameCopy,
        decoder: &mut Decoder,
        stored: &mut Buffer,
        out: &mut [u8],
    ) -> Result<()> {
        if self.encoding.codec == Codec::None && out.len() == copy.frame.bytes as usize {
            return self.read_stored(copy, out);
        }
        self.read_stored(copy, stored.reset_to(copy.frame.bytes as usize))?;
        self.decode_stored(copy, decoder, stored, out)
    }

    fn decode_stored(
        &self,
        copy: &FrameCopy,
        decoder: &mut Decoder,
        stored: &[u8],
        out: &mut [u8],
    ) -> Result<()> {
        decoder.decode(self.encoding, stored, out).map_err(|error| {
            Error::of_memory(&error).unwrap_or_else(|| self.damaged(copy, &error.to_string()))
        })
    }

    fn read_stored(&self, copy: &FrameCopy, out: &mut [u8]) -> Result<()> {
        let volume = self.volume_of(copy);
        self.or_healed(copy, |read_at, is_healed| {
            match &volume.encrypted {
                None => read_at(out, copy.offset)?,
                Some((layout, headers)) => {
                    let header = &headers[usize::from(is_healed)];
                    if header.get().is_none() {
                        let mut bytes = vec![0; layout.header_bytes as usize];
                        read_at(&mut bytes, 0)?;
                        header.get_or_init(|| bytes);
                    }
                    // The record has shown that the key is right.
                    let (keys, file) = (&self.opener.keys, (&*volume.path, read_at));
                    match keys.read(file, *layout, header.wait(), copy.offset, out) {
                        Err(Error::WrongKey(path)) => {
                            Err(Error::damaged(&path, "its age header was changed"))
                        }
                        result => result,
                    }?;
                }
            }
            self.check(copy, out, copy.frame.crc)
        })?;
        copy.is_checked.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn check(&self, copy: &FrameCopy, bytes: &[u8], expected: Crc) -> Result<()> {
        let found = Crc::of(bytes);
        if found != expected {
            let detail = format!("its checksum is {found} instead of {expected}");
            return Err(self.damaged(copy, &detail));
        }
        Ok(())
    }

    fn damaged(&self, copy: &FrameCopy, detail: &str) -> Error {
        let detail = format!("the frame at offset {}: {detail}", copy.offset);
        Error::damaged(&self.volume_of(copy).path, detail)
    }
}

fn span(piece: &StoredPiece) -> Range<usize> {
    piece.at as usize..piece.at as usize + piece.bytes as usize
}
