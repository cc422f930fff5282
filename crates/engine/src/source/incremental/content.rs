//! An incremental file, made up as it is read.

use std::ops::Range;
use std::sync::Arc;

use blockio::Crc;
use postgres::BlockNumber;
use postgres::incremental::Header;

use super::BLOCK;
use crate::Result;
use crate::pipeline::Content;
use crate::source::SourceReader;
use crate::source::reader::{Listed, SourceFile};

pub struct ChangedBlocks<'a> {
    header: Arc<Header>,
    encoded: Vec<u8>,
    /// Absent if no block changed.
    file: Option<SourceFile<'a>>,
}

impl<'a> ChangedBlocks<'a> {
    /// Gives nothing if the file has vanished.
    pub fn open(
        reader: &'a SourceReader<'a>,
        listed: &'a Listed,
        header: Arc<Header>,
    ) -> Result<Option<Self>> {
        let file = if header.blocks.is_empty() {
            reader.confirm(listed)?;
            None
        } else {
            let Some(file) = reader.open(listed)? else { return Ok(None) };
            Some(file)
        };
        Ok(Some(Self { encoded: header.encode(), header, file }))
    }

    /// The ranges of the source that `range` holds after the header. Pieces end at blocks.
    fn runs(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let index =
            |offset: u64| (offset.saturating_sub(self.encoded.len() as u64) / BLOCK) as usize;
        runs_of(&self.header.blocks[index(range.start)..index(range.end)])
    }
}

/// The ranges of a file that `blocks` cover.
pub fn runs_of(blocks: &[BlockNumber]) -> impl Iterator<Item = Range<u64>> {
    let runs = blocks.chunk_by(|a, b| a.0 + 1 == b.0);
    runs.map(|run| u64::from(run[0].0) * BLOCK..(u64::from(run[0].0) + run.len() as u64) * BLOCK)
}

impl Content for ChangedBlocks<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let runs = self.runs(offset..offset + out.len() as u64);
        let header = self.encoded.get(offset as usize..).unwrap_or_default();
        let (head, mut rest) = out.split_at_mut(header.len().min(out.len()));
        head.copy_from_slice(&header[..head.len()]);
        for run in runs {
            let part =
                rest.split_off_mut(..(run.end - run.start) as usize).expect("the runs fill it");
            self.file.as_ref().expect("it has blocks").read(run.start, part)?;
        }
        Ok(())
    }

    fn read_ahead(&self, range: Range<u64>) {
        if let Some(file) = &self.file {
            self.runs(range).for_each(|run| file.read_ahead(run));
        }
    }

    fn await_arrival(&self, range: Range<u64>) {
        if let Some((file, last)) = self.file.as_ref().zip(self.runs(range).last()) {
            file.await_arrival(last);
        }
    }

    fn finish(&self) -> Result<Option<Crc>> {
        self.file.as_ref().map_or(Ok(None), Content::finish)
    }
}
