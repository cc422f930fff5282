//! WAL without its page headers is a stream of records. The longer header of a segment's first page
//! leaves its end in the stream.

use postgres::wal::PAGE_BYTES;

use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};
use crate::values::{Coding, ValueBuffer, ValueCoder, ValueKind, word_at};

const PAGE: usize = PAGE_BYTES as usize;
const HEADER_WORDS: usize = 3;
const HEADER_BYTES: usize = 8 * HEADER_WORDS;
/// What a page adds to the stream.
pub const BODY_BYTES: usize = PAGE - HEADER_BYTES;
const LONG_HEADER_FLAG: u64 = 2 << 16;

/// For each page: its magic, flags and timeline; its address; and what is left of the record before.
pub struct PageHeaders {
    words: [ValueBuffer; HEADER_WORDS],
    coder: ValueCoder,
}

impl Default for PageHeaders {
    fn default() -> Self {
        let words = std::array::from_fn(|_| ValueBuffer::new(ValueKind::Number(8)));
        Self { words, coder: ValueCoder::default() }
    }
}

/// Whether there is a page that was ever written.
pub fn has_pages(input: &[u8]) -> bool {
    input.chunks_exact(PAGE).any(|page| word_at(page, 0) != 0)
}

impl PageHeaders {
    /// Fills `stream`. What is less than a page goes into `strands` as it is.
    pub fn split(&mut self, input: &[u8], stream: &mut Vec<u8>, strands: &mut Strands) {
        let (pages, rest) = input.as_chunks::<PAGE>();
        stream.clear();
        stream.reserve(input.len());
        pages.iter().for_each(|page| stream.extend_from_slice(&page[HEADER_BYTES..]));
        for (index, buffer) in self.words.iter_mut().enumerate() {
            buffer.clear();
            pages.iter().for_each(|page| buffer.push_word(word_at(page, 8 * index), 8));
            self.coder.encode(buffer, Coding::Direct, strands);
        }
        strands.text(rest);
    }

    /// Puts all but the stream into `output`, and returns how long that has to be.
    pub fn read(
        &mut self,
        reader: &mut StrandReader<'_>,
        output: &mut [u8],
    ) -> Result<usize, Malformed> {
        let (pages, rest) = output.as_chunks_mut::<PAGE>();
        for buffer in &mut self.words {
            self.coder.decode(reader, &mut (8 * pages.len()), buffer)?;
        }
        rest.copy_from_slice(
            Some(reader.strand()?).filter(|it| it.len() == rest.len()).ok_or(Malformed)?,
        );
        Ok(pages.len() * BODY_BYTES)
    }

    /// `stream` has that length.
    pub fn join(&self, stream: &[u8], output: &mut [u8]) {
        let pages = output.as_chunks_mut::<PAGE>().0.iter_mut();
        for (index, (page, body)) in pages.zip(stream.chunks_exact(BODY_BYTES)).enumerate() {
            let header: [_; HEADER_WORDS] =
                std::array::from_fn(|it| self.word(it, index).to_le_bytes());
            page[..HEADER_BYTES].copy_from_slice(header.as_flattened());
            page[HEADER_BYTES..].copy_from_slice(body);
        }
    }

    #[inline(always)]
    fn word(&self, word: usize, page: usize) -> u64 {
        word_at(self.words[word].bytes(), 8 * page)
    }

    /// Where in the stream the first record that begins on `page`, or later, should. Each header is
    /// believed only for its own page, so that a damaged one hides no more.
    pub fn first_record(&self, page: usize) -> Option<usize> {
        (page..self.words[0].bytes().len() / 8).find_map(|page| {
            let header_rest = if self.word(0, page) & LONG_HEADER_FLAG != 0 { 16 } else { 0 };
            let offset = header_rest + (self.word(2, page) as u32 as usize).next_multiple_of(8);
            (offset < BODY_BYTES).then_some(page * BODY_BYTES + offset)
        })
    }

    /// The LSN of a place in the stream.
    #[inline(always)]
    pub fn lsn(&self, at: usize) -> u64 {
        self.word(1, at / BODY_BYTES).wrapping_add((HEADER_BYTES + at % BODY_BYTES) as u64)
    }
}
