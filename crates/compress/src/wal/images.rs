//! Full-page images as pages again, with those of each relation together, as `columns` likes them.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use postgres::BLOCK_BYTES;
use postgres::internal::ImageHeader;

use super::tuples;
use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};

/// Between two relations, as a tar header is between two files.
const GAP_BYTES: usize = 512;
/// A page of fewer bytes would be mostly zeros.
const WORTHY_BYTES: RangeInclusive<usize> = 3 * BLOCK_BYTES / 8..=BLOCK_BYTES;

/// One that is worth being a page.
#[derive(Clone, Copy)]
pub struct Image {
    relation: u32,
    pub bytes: usize,
    /// Absent for the [`tuples`] of a record.
    hole: Option<usize>,
}

impl Image {
    #[inline(always)]
    pub fn of(header: ImageHeader, relation: u32) -> Option<Self> {
        let ImageHeader { bytes, hole, is_compressed, .. } = header;
        let is_worthy = !is_compressed && WORTHY_BYTES.contains(&bytes) && hole <= bytes;
        is_worthy.then_some(Self { relation, bytes, hole: Some(hole) })
    }

    pub fn of_tuples(bytes: usize, relation: u32) -> Option<Self> {
        WORTHY_BYTES.contains(&bytes).then_some(Self { relation, bytes, hole: None })
    }
}

/// Fills `pages` with the images that start at these places of `stream`.
pub fn gather(
    images: &mut [(Image, usize)],
    stream: &[u8],
    pages: &mut Vec<u8>,
    strands: &mut Strands,
) {
    images.sort_by_key(|(image, _)| image.relation);
    pages.clear();
    let relations = images.chunk_by(|a, b| a.0.relation == b.0.relation);
    strands.count(relations.clone().count());
    pages.reserve(images.len() * BLOCK_BYTES + relations.clone().count() * GAP_BYTES);
    let mut paddings = Vec::new();
    for images in relations {
        strands.number(u64::from(images[0].0.relation) | (images.len() as u64) << 32);
        for (index, (image, at)) in images.iter().enumerate() {
            let (bytes, start) = (&stream[*at..at + image.bytes], pages.len());
            let (before, after) =
                image.hole.map_or(Default::default(), |hole| bytes.split_at(hole));
            pages.extend_from_slice(before);
            pages.resize(start + BLOCK_BYTES - after.len(), 0);
            pages.extend_from_slice(after);
            if image.hole.is_none() {
                tuples::to_page(bytes, index as u16, &mut pages[start..], &mut paddings);
            }
        }
        pages.resize(pages.len() + GAP_BYTES, 0);
        strands.text(&paddings);
        paddings.clear();
    }
}

/// The pages that each relation has left, and the paddings of its tuples.
pub struct ImageSupply<'a>(HashMap<u32, (&'a [u8], &'a [u8])>);

impl<'a> ImageSupply<'a> {
    pub fn read(reader: &mut StrandReader<'a>, mut pages: &'a [u8]) -> Result<Self, Malformed> {
        let relations = (0..reader.count(pages.len() / BLOCK_BYTES)?).map(|_| {
            let number = reader.number()?;
            let bytes = (number >> 32) as usize * BLOCK_BYTES + GAP_BYTES;
            Ok((number as u32, (pages.split_off(..bytes).ok_or(Malformed)?, reader.strand()?)))
        });
        relations.collect::<Result<_, _>>().map(Self)
    }

    /// `target` has the image's length.
    pub fn take(&mut self, image: Image, target: &mut [u8]) -> Result<(), Malformed> {
        let (pages, paddings) = self.0.get_mut(&image.relation).ok_or(Malformed)?;
        let page = pages.split_off(..BLOCK_BYTES).ok_or(Malformed)?;
        let Some(hole) = image.hole else {
            return tuples::from_page(page, paddings, target).ok_or(Malformed);
        };
        let (before, after) = target.split_at_mut(hole);
        before.copy_from_slice(&page[..hole]);
        after.copy_from_slice(&page[BLOCK_BYTES - after.len()..]);
        Ok(())
    }
}
