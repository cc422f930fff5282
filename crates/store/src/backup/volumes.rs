//! Reading pieces out of the frames of volumes, from whichever copy is whole.

use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::{Buffer, Crc, File, if_exists, in_parallel};
use compress::{Codec, Decoder, Encoding};

use super::cache::DecodedFrame;
use super::{Access, DefectText, Defects, Opener, Overview};
use crate::catalog::{Frame, SizeAndCrc, Volume};
use crate::encryption::Layout;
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

struct FoundVolume {
    path: PathBuf,
    /// Its length on disk, or why it has none.
    size: std::result::Result<u64, String>,
    /// It could not be measured, and is taken to be whole until a read shows more.
    has_trouble: bool,
    /// Present if it is encrypted, with its header once that has been read.
    encrypted: Option<(Layout, OnceLock<Vec<u8>>)>,
    whole: SizeAndCrc,
}

impl FoundVolume {
    /// The part of the file that holds `copy`.
    fn range_of(&self, copy: &FrameCopy) -> Range<u64> {
        let range = copy.offset..copy.offset + u64::from(copy.frame.bytes);
        self.encrypted.as_ref().map_or(range.clone(), |(layout, _)| layout.stored(range))
    }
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

/// The volumes of one backup. Each read opens its volume anew, so a long chain needs few descriptors.
pub struct Volumes {
    opener: Opener,
    cache_id: u64,
    encoding: Encoding,
    volumes: Vec<FoundVolume>,
    /// Sorted by frame number, and then those with trouble last.
    copies: Vec<FrameCopy>,
}

impl Volumes {
    /// `place` says where a volume should be, unless its destination is missing.
    pub fn new(
        opener: &Opener,
        encoding: Encoding,
        listed: &[Volume],
        overview: &Overview,
        place: impl Fn(&Volume) -> Option<PathBuf>,
    ) -> Result<Self> {
        let (mut volumes, mut copies) = (Vec::new(), Vec::new());
        for volume in listed {
            let (path, mut has_trouble) = (place(volume), false);
            let size = match &path {
                None => {
                    let mut destinations = overview.record.iter().flat_map(|it| &it.destinations);
                    let recorded =
                        destinations.nth(volume.destination).map_or(Path::new(""), |it| &it.path);
                    Err(format!("it needs the destination {recorded:?}, which is not available"))
                }
                Some(path) => match if_exists(opener.disk.metadata(path)) {
                    Ok(Some(found)) => Ok(found.len()),
                    Ok(None) => {
                        let missing = || DefectText::NoVolume(path, volume.bytes());
                        overview.defects.add_damage(missing());
                        Err(missing().to_string())
                    }
                    Err(trouble) => {
                        overview.defects.add(&trouble.into());
                        has_trouble = true;
                        Ok(volume.bytes())
                    }
                },
            };
            let path = path.unwrap_or_default();
            if let Some(size) = size.as_ref().ok().filter(|size| **size != volume.bytes()) {
                overview
                    .defects
                    .add(&Error::damaged(&path, DefectText::Size(*size, volume.bytes())));
            }
            let mut offset = 0;
            for frame in &volume.frames {
                copies.push(FrameCopy {
                    frame: *frame,
                    volume: volumes.len() as u32,
                    offset,
                    is_checked: false.into(),
                    is_suspect: false.into(),
                });
                offset += u64::from(frame.bytes);
            }
            let encrypted = volume.encrypted.map(|whole| {
                let layout = Layout::new(whole.bytes, offset);
                layout
                    .map(|layout| (layout, OnceLock::new()))
                    .ok_or_else(|| Error::damaged(&path, "its size does not fit its frames"))
            });
            volumes.push(FoundVolume {
                whole: volume.whole(),
                encrypted: encrypted.transpose()?,
                path,
                size,
                has_trouble,
            });
        }
        copies.sort_by_key(|copy| (copy.frame.number, volumes[copy.volume as usize].has_trouble));
        Ok(Self {
            opener: opener.clone(),
            cache_id: opener.cache.join(),
            encoding,
            volumes,
            copies,
        })
    }

    fn copies_of(&self, number: FrameNumber) -> &[FrameCopy] {
        let rest =
            &self.copies[self.copies.partition_point(|copy| copy.frame.number < Some(number))..];
        &rest[..rest.partition_point(|copy| copy.frame.number == Some(number))]
    }

    /// The copies of a frame that are on disk, the best first.
    fn present_copies(&self, number: FrameNumber) -> impl Iterator<Item = &FrameCopy> {
        self.copies_of(number).iter().filter(|copy| self.absence(copy).is_none())
    }

    fn volume_of(&self, copy: &FrameCopy) -> &FoundVolume {
        &self.volumes[copy.volume as usize]
    }

    /// Whether the piece lies inside a frame whose copies agree.
    pub fn covers(&self, piece: &StoredPiece) -> bool {
        let copies = self.copies_of(piece.frame);
        copies.first().is_some_and(|first| {
            u64::from(piece.at) + u64::from(piece.bytes) <= first.frame.decoded_bytes.into()
                && copies.iter().all(|copy| copy.frame == first.frame)
        })
    }

    /// Why no copy of a frame is on disk, if none is.
    pub fn loss(&self, number: FrameNumber) -> Option<String> {
        let reasons: Option<Vec<_>> =
            self.copies_of(number).iter().map(|copy| self.absence(copy)).collect();
        reasons.map(|reasons| reasons.join(", and "))
    }

    /// Fails if the best copy of a frame had trouble, and still has.
    pub fn require_reachable(&self, number: FrameNumber) -> Result<()> {
        let volume = self.present_copies(number).next().map(|copy| self.volume_of(copy));
        let measure = |volume: &FoundVolume| if_exists(self.opener.disk.metadata(&volume.path));
        Ok(volume.filter(|volume| volume.has_trouble).map(measure).transpose().map(drop)?)
    }

    fn absence(&self, copy: &FrameCopy) -> Option<String> {
        let volume = self.volume_of(copy);
        match &volume.size {
            Ok(size) if volume.range_of(copy).end <= *size => None,
            Ok(_) => Some(format!("{:?} is cut short", volume.path)),
            Err(reason) => Some(reason.clone()),
        }
    }

    /// Fills `out` from `offset` in the piece, after checking the whole piece.
    pub fn read(
        &self,
        piece: &StoredPiece,
        offset: usize,
        out: &mut [u8],
        defects: &Defects,
    ) -> Result<()> {
        let decoded_bytes = self.copies_of(piece.frame)[0].frame.decoded_bytes;
        if out.len() == piece.bytes as usize && decoded_bytes - piece.bytes <= OVERHEAD_BYTES_MAX {
            return self.try_each_copy(piece.frame, defects, |copy| {
                self.read_whole(copy, piece, out, defects)
            });
        }
        let slot = self.opener.cache.slot((self.cache_id, piece.frame), decoded_bytes as usize);
        let mut slot = slot.lock();
        let decoded = match &mut *slot {
            Some(decoded) => decoded,
            empty => {
                let mut bytes = self.opener.cache.buffer(decoded_bytes as usize);
                self.try_each_copy(piece.frame, defects, |copy| {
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

    /// Asks the kernel for the frame of a piece that will soon be read.
    pub fn read_ahead(&self, piece: &StoredPiece) {
        if let Some(copy) = self.present_copies(piece.frame).next()
            && let Ok(file) = self.opener.disk.open(&self.volume_of(copy).path)
        {
            file.read_ahead(self.volume_of(copy).range_of(copy));
        }
    }

    /// Whether pieces lie in the files as they are.
    pub fn are_verbatim(&self) -> bool {
        self.encoding.codec == Codec::None
            && self.volumes.first().is_none_or(|volume| volume.encrypted.is_none())
    }

    /// The volume and offset of an uncompressed piece, in the copy that reading it uses.
    pub fn locate(&self, piece: &StoredPiece) -> Result<Option<(File, u64)>> {
        let is_usable = |copy: &&FrameCopy| !copy.is_suspect.load(Ordering::Relaxed);
        let Some(copy) = self.present_copies(piece.frame).find(is_usable) else { return Ok(None) };
        let file = self.opener.disk.open(&self.volume_of(copy).path)?;
        Ok(Some((file, copy.offset + u64::from(piece.at))))
    }

    pub fn audit(&self, defects: &Defects, jobs: usize) -> Result<()> {
        let is_due = |copy: &&FrameCopy| {
            !copy.is_checked.load(Ordering::Relaxed)
                && self.absence(copy).is_none()
                && !self.volume_of(copy).has_trouble
        };
        let due: Vec<_> = self.copies.iter().filter(is_due).collect();
        let checked = in_parallel(&due, jobs, |copy| {
            self.opener.stop.check()?;
            let result = SCRATCH.with_borrow_mut(|scratch| {
                self.read_stored(copy, scratch.stored.reset_to(copy.frame.bytes as usize))
            });
            result.unwrap_or_else(|error| defects.add(&error));
            Ok(())
        });
        checked.map(drop)
    }

    /// Checks each volume as one run of bytes, which needs no key.
    pub fn audit_whole(&self, defects: &Defects, jobs: usize) -> Result<()> {
        let (disk, stop) = (&self.opener.disk, &self.opener.stop);
        let present: Vec<_> = self.volumes.iter().filter(|volume| volume.size.is_ok()).collect();
        let checked = in_parallel(&present, jobs, |volume| {
            let file = disk.open(&volume.path).map_err(Error::from);
            let result = file.and_then(|file| volume.whole.read(&file, stop, |_| Ok(())));
            stop.check()?;
            result.unwrap_or_else(|error| defects.add(&error));
            Ok(())
        });
        checked.map(drop)
    }

    fn try_each_copy(
        &self,
        number: FrameNumber,
        defects: &Defects,
        mut read: impl FnMut(&FrameCopy) -> Result<()>,
    ) -> Result<()> {
        let mut failure: Option<Error> = None;
        for copy in self.present_copies(number) {
            failure.iter().for_each(|error| defects.add(error));
            match read(copy) {
                Ok(()) => return Ok(()),
                Err(error) => {
                    copy.is_suspect.store(true, Ordering::Relaxed);
                    // The copy that had trouble may be whole, so nothing is known to be lost.
                    match failure.as_ref().is_some_and(Error::is_trouble) {
                        true => defects.add(&error),
                        false => failure = Some(error),
                    }
                }
            }
        }
        Err(failure.expect("a file is opened only if each frame has a copy"))
    }

    fn read_whole(
        &self,
        copy: &FrameCopy,
        piece: &StoredPiece,
        out: &mut [u8],
        defects: &Defects,
    ) -> Result<()> {
        if !self.are_verbatim() || self.opener.access == Access::Check {
            let decoded = SCRATCH.with_borrow_mut(|FrameScratch { decoder, stored, decoded }| {
                let decoded = decoded.reset_to(copy.frame.decoded_bytes as usize);
                self.decode(copy, decoder, stored, decoded)
                    .map(|()| out.copy_from_slice(&decoded[span(piece)]))
            });
            match decoded {
                // The damage may be in a tar header, which a restore never reads.
                Err(error) if self.are_verbatim() && !error.is_trouble() => defects.add(&error),
                decoded => return decoded.and_then(|()| self.check(copy, out, piece.crc)),
            }
        }
        let file = self.opener.disk.open(&self.volume_of(copy).path)?;
        file.read_exact(out, copy.offset + u64::from(piece.at))?;
        self.check(copy, out, piece.crc)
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
        decoder.decode(self.encoding, stored, out).map_err(|error| {
            Error::of_memory(&error).unwrap_or_else(|| self.damaged(copy, &error.to_string()))
        })
    }

    fn read_stored(&self, copy: &FrameCopy, out: &mut [u8]) -> Result<()> {
        let volume = self.volume_of(copy);
        let file = self.opener.disk.open(&volume.path)?;
        match &volume.encrypted {
            None => file.read_exact(out, copy.offset)?,
            Some((layout, header)) => {
                if header.get().is_none() {
                    let mut bytes = vec![0; layout.header_bytes as usize];
                    file.read_exact(&mut bytes, 0)?;
                    header.get_or_init(|| bytes);
                }
                // The record has shown that the key is right.
                match self.opener.keys.read(&file, *layout, header.wait(), copy.offset, out) {
                    Err(Error::WrongKey(path)) => {
                        Err(Error::damaged(&path, "its age header was changed"))
                    }
                    result => result,
                }?;
            }
        }
        self.check(copy, out, copy.frame.crc)?;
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
