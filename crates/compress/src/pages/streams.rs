//! Splitting an input into streams of like bytes, and joining them again.
//!
//! Every byte of the input goes to exactly one stream: padding and free space too.

use postgres::BLOCK_BYTES;
use postgres::page::{Bounds, HEADER_BYTES, LinePointer};

use crate::error::Malformed;
use crate::found_pages::{FoundPages, PackedPage};
use crate::planes::Prediction;
use crate::planes::{HeadReader, HeadWriter, Planes};

#[derive(Default)]
pub struct SplitFrame {
    /// For each page, the number of other bytes before it and of its stale items, and its header.
    pub headers: Vec<u8>,
    /// The four bytes of each line pointer, as [`Forecast`] leaves them.
    pub pointers: [Vec<u8>; LinePointer::BYTES],
    pub planes: Planes,
    /// What items have beyond their heads. Free space follows each page's, since it repeats them.
    pub tails: Vec<u8>,
    /// All else in its order: special space, and what is no page.
    pub rest: Vec<u8>,
}

/// Predicts that each item ends where the one before it begins, which leaves zeros for offsets.
struct Forecast {
    end: usize,
}

impl Forecast {
    fn new(bounds: Bounds) -> Self {
        Self { end: bounds.items().end }
    }

    /// The length goes to the low end, where it has a byte to itself.
    fn conceal(&mut self, pointer: LinePointer) -> [u8; LinePointer::BYTES] {
        let residual = pointer.0 ^ self.offset_for(pointer);
        self.pass(pointer);
        residual.rotate_right(LinePointer::LENGTH_SHIFT).to_le_bytes()
    }

    fn reveal(&mut self, bytes: [u8; LinePointer::BYTES]) -> LinePointer {
        let residual = u32::from_le_bytes(bytes).rotate_left(LinePointer::LENGTH_SHIFT);
        let pointer = LinePointer(residual ^ self.offset_for(LinePointer(residual)));
        self.pass(pointer);
        pointer
    }

    /// Looks only at the length.
    fn offset_for(&self, pointer: LinePointer) -> u32 {
        match pointer.item_bytes() {
            0 => 0,
            bytes => self.end.wrapping_sub(bytes) as u32 & LinePointer::OFFSET_MASK,
        }
    }

    fn pass(&mut self, pointer: LinePointer) {
        if pointer.item_bytes() > 0 {
            self.end = pointer.item().start;
        }
    }
}

impl SplitFrame {
    pub fn split(&mut self, survey: &FoundPages<'_>, prediction: &Prediction) {
        let Self { headers, pointers, planes, tails, rest } = self;
        [&mut *headers, tails, rest].into_iter().chain(&mut *pointers).for_each(Vec::clear);
        planes.reset(survey.item_count(), prediction);
        let (mut heads, head_bytes, mut done) =
            (HeadWriter::new(planes, prediction), prediction.head_bytes(), 0);
        for page in &survey.pages {
            headers.extend(((page.at - done) as u32).to_le_bytes());
            headers.extend((page.stale_count as u16).to_le_bytes());
            headers.extend_from_slice(&page.bytes[..HEADER_BYTES]);
            rest.extend_from_slice(&survey.input[done..page.at]);
            split_pointers(page, pointers);
            page.items().for_each(|item| {
                let (head, tail) = item.split_at(item.len().min(head_bytes));
                heads.push(head);
                if !tail.is_empty() {
                    tails.extend_from_slice(tail);
                }
            });
            tails.extend_from_slice(&page.bytes[page.free()]);
            rest.extend_from_slice(&page.bytes[page.bounds.special()]);
            done = page.at + BLOCK_BYTES;
        }
        heads.finish();
        rest.extend_from_slice(&survey.input[done..]);
    }

    /// The streams may hold anything. They must fill `output` exactly.
    pub fn join(&self, prediction: &Prediction, mut output: &mut [u8]) -> Result<(), Malformed> {
        let mut joiner = Joiner {
            pointers: self.pointers.each_ref().map(Vec::as_slice),
            heads: HeadReader::new(&self.planes, prediction),
            head_bytes: prediction.head_bytes(),
            tails: &self.tails,
            rest: &self.rest,
        };
        let mut headers = &self.headers[..];
        while let Some((gap, after)) = headers.split_first_chunk() {
            let (stale_count, after) = after.split_first_chunk().ok_or(Malformed)?;
            let (header, after) = after.split_first_chunk().ok_or(Malformed)?;
            let gap = output.split_off_mut(..u32::from_le_bytes(*gap) as usize).ok_or(Malformed)?;
            fill(gap, &mut joiner.rest)?;
            let page = output.split_off_mut(..BLOCK_BYTES).ok_or(Malformed)?;
            joiner.page(header, u16::from_le_bytes(*stale_count).into(), page)?;
            headers = after;
        }
        fill(output, &mut joiner.rest)?;
        let mut leftovers = [headers, joiner.tails, joiner.rest].into_iter().chain(joiner.pointers);
        (leftovers.all(<[u8]>::is_empty) && joiner.heads.is_exhausted())
            .then_some(())
            .ok_or(Malformed)
    }
}

fn split_pointers(page: &PackedPage<'_>, streams: &mut [Vec<u8>; LinePointer::BYTES]) {
    let count = page.bounds.pointers().len() / LinePointer::BYTES;
    let [a, b, c, d] = streams.each_mut().map(|stream| {
        let start = stream.len();
        stream.resize(start + count, 0);
        &mut stream[start..]
    });
    let mut forecast = Forecast::new(page.bounds);
    for ((((pointer, a), b), c), d) in page.pointers().zip(a).zip(b).zip(c).zip(d) {
        [*a, *b, *c, *d] = forecast.conceal(pointer);
    }
}

/// What is left of each stream.
struct Joiner<'a> {
    pointers: [&'a [u8]; LinePointer::BYTES],
    heads: HeadReader<'a>,
    head_bytes: usize,
    tails: &'a [u8],
    rest: &'a [u8],
}

impl Joiner<'_> {
    fn page(
        &mut self,
        header: &[u8; HEADER_BYTES],
        stale_count: usize,
        page: &mut [u8],
    ) -> Result<(), Malformed> {
        let bounds = Bounds::parse(header).ok_or(Malformed)?;
        page[..HEADER_BYTES].copy_from_slice(header);
        let count = bounds.pointers().len() / LinePointer::BYTES;
        let [Some(a), Some(b), Some(c), Some(d)] =
            self.pointers.each_mut().map(|stream| stream.split_off(..count))
        else {
            return Err(Malformed);
        };
        let (mut forecast, mut first_length) = (Forecast::new(bounds), None);
        for (index, (((a, b), c), d)) in a.iter().zip(b).zip(c).zip(d).enumerate() {
            let pointer = forecast.reveal([*a, *b, *c, *d]);
            page[HEADER_BYTES + index * LinePointer::BYTES..][..LinePointer::BYTES]
                .copy_from_slice(&pointer.0.to_le_bytes());
            if pointer.item_bytes() > 0 {
                first_length.get_or_insert(pointer.item_bytes());
                self.item(page.get_mut(pointer.item()).ok_or(Malformed)?)?;
            }
        }
        let (mut free, length) = (&mut page[bounds.free()], first_length.ok_or(Malformed)?);
        for _ in 0..stale_count {
            let start = free.len().checked_sub(length).ok_or(Malformed)?;
            self.item(free.split_off_mut(start..).ok_or(Malformed)?)?;
        }
        fill(free, &mut self.tails)?;
        fill(&mut page[bounds.special()], &mut self.rest)
    }

    #[inline(always)]
    fn item(&mut self, item: &mut [u8]) -> Result<(), Malformed> {
        if self.heads.is_exhausted() {
            return Err(Malformed);
        }
        let (head, tail) = item.split_at_mut(item.len().min(self.head_bytes));
        self.heads.pop(head);
        if tail.is_empty() { Ok(()) } else { fill(tail, &mut self.tails) }
    }
}

#[inline(always)]
fn fill(target: &mut [u8], stream: &mut &[u8]) -> Result<(), Malformed> {
    target.copy_from_slice(stream.split_off(..target.len()).ok_or(Malformed)?);
    Ok(())
}
