//! Putting records together again, from strands that may hold anything.

use super::EXPANSION_MAX;
use super::checksum::checksum;
use super::images::ImageSupply;
use super::item::{Anatomy, PREFACE_BYTES, Preface, RECORD_HEADER_BYTES};
use super::kinds::{KINDS_MAX, KindSupply, StoredKind};
use super::paging::PageHeaders;
use crate::error::Malformed;
use crate::planes::{HEAD_BYTES_MAX, Planes};
use crate::strands::StrandReader;
use crate::values::{CHUNK_BYTES, copy, word_at};

#[derive(Default)]
pub struct RecordJoiner {
    headers: PageHeaders,
    stream: Vec<u8>,
    planes: Vec<Planes>,
}

/// The item that is being turned into a record.
struct OpenItem {
    /// Its head, and then its tail, with room for a chunk after that.
    bytes: Vec<u8>,
    anatomy: Anatomy,
    last_xid: u32,
}

impl RecordJoiner {
    pub fn join<'a>(
        &mut self,
        mut reader: StrandReader<'a>,
        images: &'a [u8],
        output: &mut [u8],
    ) -> Result<(), Malformed> {
        let Self { headers, stream, planes } = self;
        let total = headers.read(&mut reader, output)?;
        let mut runs = Vec::new();
        while let count @ 1.. = reader.count(total)? {
            runs.push((count, reader.count(total)?, reader.number()?));
        }
        let (mut others, mut sequence) = (reader.strand()?, reader.strand()?);
        let mut images = ImageSupply::read(&mut reader, images)?;
        planes.clear();
        planes.resize_with(reader.count(KINDS_MAX)?, Planes::default);
        let mut allowance = total * EXPANSION_MAX;
        let kinds =
            planes.iter_mut().map(|planes| StoredKind::read(&mut reader, &mut allowance, planes));
        let (kinds, mut tails) = (kinds.collect::<Result<Vec<_>, _>>()?, reader.strand()?);
        let supplies = kinds.iter().zip(&*planes).map(|(kind, planes)| {
            Ok(kind.supply(planes, tails.split_off(..kind.tail_bytes).ok_or(Malformed)?))
        });
        let mut supplies = supplies.collect::<Result<Vec<_>, _>>()?;

        stream.resize(total + CHUNK_BYTES, 0);
        let mut item = OpenItem {
            bytes: vec![0; HEAD_BYTES_MAX + CHUNK_BYTES],
            anatomy: Anatomy::default(),
            last_xid: 0,
        };
        let mut at = 0;
        for (count, gap, mut link) in runs {
            copy(others.split_off(..gap).ok_or(Malformed)?, 0, stream, at, gap)?;
            at += gap;
            for kind in sequence.split_off(..count).ok_or(Malformed)? {
                let preface = item.take(supplies.get_mut(usize::from(*kind)).ok_or(Malformed)?)?;
                let bytes =
                    item.write(preface, link, &mut images, stream.get_mut(at..).ok_or(Malformed)?)?;
                (link, at) = (headers.lsn(at), at + bytes);
            }
        }
        let is_whole = at + others.len() == total && sequence.is_empty();
        copy(others, 0, stream, at, others.len()).ok().filter(|()| is_whole).ok_or(Malformed)?;
        headers.join(&stream[..total], output);
        reader.finish()
    }
}

impl OpenItem {
    #[inline(always)]
    fn take(&mut self, supply: &mut KindSupply<'_>) -> Result<Preface, Malformed> {
        let KindSupply { heads, head_bytes, tails } = supply;
        let start = match *head_bytes {
            0 => *tails,
            _ if heads.is_exhausted() => return Err(Malformed),
            _ => {
                heads.pop(&mut self.bytes[..*head_bytes]);
                &self.bytes[..*head_bytes]
            }
        };
        let preface = Preface::of_word(word_at(start, 0));
        let headers =
            start.get(PREFACE_BYTES..PREFACE_BYTES + preface.headers_bytes).ok_or(Malformed)?;
        self.anatomy.read(headers, |rest, _| rest > 0).ok_or(Malformed)?;
        if preface.has_tuples {
            self.anatomy.set_tuples_apart(|_| true);
        }
        let data_bytes = self.anatomy.blocks.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let bytes =
            PREFACE_BYTES + self.anatomy.headers_bytes + self.anatomy.main_bytes + data_bytes;
        if bytes > *head_bytes {
            let tail = tails.split_off(..bytes - *head_bytes).ok_or(Malformed)?;
            if self.bytes.len() < bytes + CHUNK_BYTES {
                self.bytes.resize(bytes + CHUNK_BYTES, 0);
            }
            self.bytes[*head_bytes..bytes].copy_from_slice(tail);
        }
        Ok(preface)
    }

    /// Writes the record at the start of `stream`, and returns its length with the padding.
    #[inline(always)]
    fn write(
        &mut self,
        preface: Preface,
        link: u64,
        images: &mut ImageSupply<'_>,
        stream: &mut [u8],
    ) -> Result<usize, Malformed> {
        let (item, bytes) = (&self.bytes[..], self.anatomy.record_bytes());
        let Anatomy { headers_bytes, main_bytes, .. } = self.anatomy;
        if bytes + 8 > stream.len() {
            return Err(Malformed);
        }
        let xid = preface.xid_step.map_or(0, |step| {
            self.last_xid = self.last_xid.wrapping_add(step as u32);
            self.last_xid
        });
        let header = [bytes as u64 | u64::from(xid) << 32, link, preface.operation.into()];
        stream[..RECORD_HEADER_BYTES].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
        copy(item, PREFACE_BYTES, stream, RECORD_HEADER_BYTES, headers_bytes)?;
        let main = PREFACE_BYTES + headers_bytes;
        let (mut from, mut to) = (main + main_bytes, RECORD_HEADER_BYTES + headers_bytes);
        for (image, bytes) in &self.anatomy.blocks {
            if let Some(image) = image {
                images.take(*image, &mut stream[to..to + image.bytes])?;
                to += image.bytes;
            }
            copy(item, from, stream, to, *bytes)?;
            (from, to) = (from + bytes, to + bytes);
        }
        copy(item, main, stream, to, main_bytes)?;
        if preface.echoes_xid {
            stream[to..to + 4].copy_from_slice(&xid.to_le_bytes());
        }
        stream[bytes..bytes + 8].fill(0);
        let checksum = checksum(&stream[..bytes]);
        stream[RECORD_HEADER_BYTES - 4..RECORD_HEADER_BYTES]
            .copy_from_slice(&checksum.to_le_bytes());
        Ok(bytes.next_multiple_of(8))
    }
}
