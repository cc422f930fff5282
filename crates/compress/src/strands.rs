//! What a filter hands to the codec: strands of like bytes, and a script that describes them.
//!
//! The script has numbers of 64 bits. For each strand it has the length, and the bytes too if they
//! are few. The stored form is a row of sections: the script, and then the other strands. A section
//! is its length and its stored length, of 32 bits each, and the codec's frame, or the bytes
//! themselves if the two lengths are equal. All numbers are little-endian.

use crate::codec::{Compressor, Decompressor, bound};
use crate::error::Malformed;
use crate::{Codec, Error};

/// A shorter strand would gain less than a section costs.
const OWN_SECTION_BYTES_MIN: usize = 64;
const SECTION_HEADER_BYTES: usize = 8;

/// What the codec can expect of a strand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    /// Strings that repeat.
    Text,
    /// One byte each of many numbers.
    Plane,
}

#[derive(Default)]
pub struct Strands {
    script: Vec<u8>,
    bytes: Vec<u8>,
    /// The length of each strand in `bytes`.
    sections: Vec<(usize, Grain)>,
}

impl Strands {
    pub fn clear(&mut self) {
        self.script.clear();
        self.bytes.clear();
        self.sections.clear();
    }

    pub fn number(&mut self, value: u64) {
        self.script.extend(value.to_le_bytes());
    }

    pub fn count(&mut self, value: usize) {
        self.number(value as u64);
    }

    pub fn text(&mut self, bytes: &[u8]) {
        self.place(bytes.len(), Grain::Text).extend_from_slice(bytes);
    }

    #[inline(always)]
    pub fn plane(&mut self, bytes: impl ExactSizeIterator<Item = u8>) {
        self.place(bytes.len(), Grain::Plane).extend(bytes);
    }

    fn place(&mut self, bytes: usize, grain: Grain) -> &mut Vec<u8> {
        self.count(bytes);
        if bytes < OWN_SECTION_BYTES_MIN {
            return &mut self.script;
        }
        self.sections.push((bytes, grain));
        &mut self.bytes
    }

    /// Before the codec.
    pub fn total_bytes(&self) -> usize {
        self.script.len() + self.bytes.len()
    }

    /// Writes at the start of `output`, and returns the length; nothing if that may not fit.
    pub fn store(
        &self,
        compressor: &mut Compressor,
        output: &mut [u8],
    ) -> Result<Option<usize>, Error> {
        let (mut rest, mut end) = (&self.bytes[..], 0);
        let strands = self
            .sections
            .iter()
            .map(|(bytes, grain)| (rest.split_off(..*bytes).expect("the sections add up"), *grain));
        for (strand, grain) in [(&self.script[..], Grain::Text)].into_iter().chain(strands) {
            let Some(section) =
                output.get_mut(end..end + SECTION_HEADER_BYTES + bound(strand.len()))
            else {
                return Ok(None);
            };
            let (header, body) = section.split_at_mut(SECTION_HEADER_BYTES);
            let stored = match grain {
                Grain::Text => compressor.compress(strand, body)?,
                Grain::Plane => compressor.compress_plane(strand, body)?,
            };
            if stored >= strand.len() {
                body[..strand.len()].copy_from_slice(strand);
            }
            let lengths = [strand.len(), stored.min(strand.len())];
            header.copy_from_slice(lengths.map(|it| (it as u32).to_le_bytes()).as_flattened());
            end += SECTION_HEADER_BYTES + lengths[1];
        }
        Ok(Some(end))
    }

    /// What [`Strands::store`] would write.
    pub fn stored_bytes(
        &self,
        compressor: &mut Compressor,
        room: &mut Vec<u8>,
    ) -> Result<usize, Error> {
        room.resize(
            bound(self.total_bytes()) + SECTION_HEADER_BYTES * (self.sections.len() + 1),
            0,
        );
        Ok(self.store(compressor, room)?.expect("a section is no longer than its strand"))
    }

    /// Undoes [`Strands::store`], for a reader. It allocates no more than `bytes_max`.
    pub fn load(
        &mut self,
        mut stored: &[u8],
        bytes_max: usize,
        decompressor: &mut Decompressor,
        codec: Codec,
    ) -> Result<(), Malformed> {
        self.clear();
        while let Some((header, rest)) = stored.split_first_chunk::<SECTION_HEADER_BYTES>() {
            let header = u64::from_le_bytes(*header);
            let (bytes, stored_bytes) = (header as u32 as usize, (header >> 32) as usize);
            let frame;
            (frame, stored) = rest.split_at_checked(stored_bytes).ok_or(Malformed)?;
            if self.total_bytes() + bytes > bytes_max {
                return Err(Malformed);
            }
            let target = if self.script.is_empty() { &mut self.script } else { &mut self.bytes };
            if stored_bytes == bytes {
                target.extend_from_slice(frame);
                continue;
            }
            let start = target.len();
            target.resize(start + bytes, 0);
            decompressor.decompress(codec, frame, &mut target[start..]).map_err(|_| Malformed)?;
        }
        stored.is_empty().then_some(()).ok_or(Malformed)
    }

    pub fn reader(&self) -> StrandReader<'_> {
        StrandReader { script: &self.script, bytes: &self.bytes }
    }
}

/// Gives back, in order, what was put into [`Strands`].
pub struct StrandReader<'a> {
    script: &'a [u8],
    bytes: &'a [u8],
}

impl<'a> StrandReader<'a> {
    pub fn number(&mut self) -> Result<u64, Malformed> {
        let (bytes, rest) = self.script.split_first_chunk().ok_or(Malformed)?;
        self.script = rest;
        Ok(u64::from_le_bytes(*bytes))
    }

    pub fn count(&mut self, max: usize) -> Result<usize, Malformed> {
        usize::try_from(self.number()?).ok().filter(|count| *count <= max).ok_or(Malformed)
    }

    pub fn strand(&mut self) -> Result<&'a [u8], Malformed> {
        let bytes = self.count(usize::MAX)?;
        let place = if bytes < OWN_SECTION_BYTES_MIN { &mut self.script } else { &mut self.bytes };
        place.split_off(..bytes).ok_or(Malformed)
    }

    pub fn finish(self) -> Result<(), Malformed> {
        (self.script.is_empty() && self.bytes.is_empty()).then_some(()).ok_or(Malformed)
    }
}
