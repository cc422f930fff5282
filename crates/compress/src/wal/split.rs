//! Taking records apart.
//!
//! The script has the page headers; for each *run* of sound records, the bytes before it, its number
//! of records and its first back link; the other bytes; each record's kind; the images; and the kinds.

use super::checksum::checksum;
use super::images::{self, Image};
use super::item::{Anatomy, PREFACE_BYTES, Preface, RECORD_HEADER_BYTES};
use super::kinds::{KINDS_MAX, KindItems};
use super::paging::{self, BODY_BYTES, PageHeaders};
use super::tuples;
use crate::planes::Planes;
use crate::strands::Strands;
use crate::values::word_at;

const SLOTS: usize = 4 * KINDS_MAX;
/// Main data of more bytes is a list, whose length says nothing of its kind.
const MAIN_BYTES_MAX: usize = 40;

#[derive(Default)]
pub struct RecordSplitter {
    headers: PageHeaders,
    stream: Vec<u8>,
    sorter: RecordSorter,
    planes: Planes,
    others: Vec<u8>,
    pages: Vec<u8>,
}

#[derive(Default)]
struct RecordSorter {
    anatomy: Anatomy,
    /// A hash table from what tells kinds apart to their numbers.
    slots: Vec<Option<([u64; 2], u8)>>,
    kinds: Vec<KindItems>,
    kind_count: usize,
    sequence: Vec<u8>,
    images: Vec<(Image, usize)>,
    last_xid: u32,
}

impl RecordSplitter {
    /// Fills `strands`, and returns the images. Gives nothing if there is no record.
    pub fn split(&mut self, input: &[u8], strands: &mut Strands) -> Option<&[u8]> {
        let Self { headers, stream, sorter, planes, others, pages } = self;
        paging::has_pages(input).then_some(())?;
        strands.clear();
        others.clear();
        sorter.clear();
        headers.split(input, stream, strands);
        let (mut done, mut at) = (0, headers.first_record(0)?);
        while at < stream.len() {
            let (start, link, before) = (at, word_at(stream, at + 8), sorter.sequence.len());
            let mut expected = link;
            while word_at(stream, at + 8) == expected
                && let Some(bytes) = sorter.sort(stream, at)
            {
                (expected, at) = (headers.lsn(at), at + bytes);
            }
            if at > start {
                others.extend_from_slice(&stream[done..start]);
                strands.count(sorter.sequence.len() - before);
                strands.count(start - done);
                strands.number(link);
                done = at;
            } else {
                at = headers.first_record(at / BODY_BYTES + 1).unwrap_or(stream.len());
            }
        }
        (!sorter.sequence.is_empty()).then_some(())?;
        others.extend_from_slice(&stream[done..]);
        strands.count(0);
        strands.text(others);
        strands.text(&sorter.sequence);
        images::gather(&mut sorter.images, stream, pages, strands);
        others.clear();
        strands.count(sorter.kind_count);
        sorter.kinds[..sorter.kind_count]
            .iter()
            .for_each(|kind| kind.encode(planes, others, strands));
        strands.text(others);
        Some(pages)
    }
}

impl RecordSorter {
    fn clear(&mut self) {
        self.slots.clear();
        self.slots.resize(SLOTS, None);
        self.sequence.clear();
        self.images.clear();
        (self.kind_count, self.last_xid) = (0, 0);
    }

    /// Takes the record at `at` if it is sound, and returns its length with the padding.
    #[inline(always)]
    fn sort(&mut self, stream: &[u8], at: usize) -> Option<usize> {
        let (first, last) = (word_at(stream, at), word_at(stream, at + 16));
        let (bytes, xid) = (first as u32 as usize, (first >> 32) as u32);
        let (record, padding) = stream.get(at..at + bytes.next_multiple_of(8))?.split_at(bytes);
        self.anatomy.read(record.get(RECORD_HEADER_BYTES..)?, |rest, data| rest > data)?;
        let Anatomy { headers_bytes, block_bytes, main_bytes, relation, .. } = self.anatomy;
        let is_sound = self.anatomy.record_bytes() == bytes
            && headers_bytes <= Preface::HEADERS_BYTES_MAX
            && word_at(stream, at + bytes) & !(u64::MAX << (8 * padding.len())) == 0
            && last >> 16 == u64::from(checksum(record)) << 16;
        is_sound.then_some(())?;

        let (headers, main) = (at + RECORD_HEADER_BYTES, at + bytes - main_bytes);
        let echoes_xid = xid != 0 && main_bytes >= 4 && word_at(stream, main) as u32 == xid;
        let xid_step =
            (xid != 0).then(|| xid.wrapping_sub(std::mem::replace(&mut self.last_xid, xid)) as i32);
        let has_tuples = tuples::is_multi_insert(last as u16)
            && self
                .anatomy
                .set_tuples_apart(|bytes| tuples::make_a_page(&stream[main - bytes..main]));
        let preface =
            Preface { xid_step, operation: last as u16, headers_bytes, echoes_xid, has_tuples }
                .to_word();
        let key =
            [preface >> 32 | u64::from(relation) << 32, main_bytes.min(MAIN_BYTES_MAX) as u64];
        let number = self.kind_of(key, headers_bytes);
        let kind = &mut self.kinds[usize::from(number)];
        self.sequence.push(number);
        kind.items.push_word(preface, PREFACE_BYTES);
        kind.items.push_from(stream, headers, headers_bytes);
        let echo_bytes = if echoes_xid { 4 } else { 0 };
        kind.items.push_word(0, echo_bytes);
        kind.items.push_from(stream, main + echo_bytes, main_bytes - echo_bytes);
        let (mut from, mut item_bytes) =
            (main - block_bytes, PREFACE_BYTES + headers_bytes + main_bytes);
        for (image, bytes) in &self.anatomy.blocks {
            if let Some(image) = image {
                self.images.push((*image, from));
                from += image.bytes;
            }
            kind.items.push_from(stream, from, *bytes);
            (from, item_bytes) = (from + bytes, item_bytes + bytes);
        }
        kind.lengths.push(item_bytes as u32);
        Some(bytes + padding.len())
    }

    /// The last kind takes all that find no number.
    #[inline(always)]
    fn kind_of(&mut self, key: [u64; 2], headers_bytes: usize) -> u8 {
        let mut slot = ((key[0] ^ key[1] << 24).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize;
        while let Some((known, number)) = self.slots[slot % SLOTS] {
            if known == key {
                return number;
            }
            slot += 1;
        }
        let number = self.kind_count.min(KINDS_MAX - 1);
        if number == self.kind_count {
            self.kind_count += 1;
            self.kinds.resize_with(self.kinds.len().max(self.kind_count), KindItems::default);
            let is_last = number == KINDS_MAX - 1;
            self.kinds[number] = KindItems {
                headers_bytes: (!is_last).then_some(headers_bytes),
                ..KindItems::default()
            };
            self.slots[slot % SLOTS] = Some((key, number as u8));
        }
        number as u8
    }
}
