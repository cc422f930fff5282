//! The `pages` filter, in both directions.

use compress::{Decoder, Encoder, Spec};
use postgres::BLOCK_BYTES;

use crate::{Target, accepted};

/// The input is compressed and must come back. It is also read as the frame of one page.
pub const PAGES: Target = Target {
    name: "pages",
    seeds: || {
        let pages = [page(16, 300), page(40, 150), page(48, 90)];
        pages.iter().map(|page| encode(page)).chain(pages.clone()).collect()
    },
    check: pages,
};

fn spec() -> Spec {
    "lz4:pages".parse().unwrap()
}

/// Of items that start with a counter, with more of them left in its free space.
fn page(item_bytes: usize, count: usize) -> Vec<u8> {
    let mut page = vec![0; BLOCK_BYTES];
    let offset = |index: usize| BLOCK_BYTES - (index + 1) * item_bytes;
    let header = [24 + 4 * count, offset(count - 1), BLOCK_BYTES, BLOCK_BYTES + 4];
    page[12..20].copy_from_slice(header.map(|field| (field as u16).to_le_bytes()).as_flattened());
    for index in 0..count + 5 {
        page[offset(index)..][..8].copy_from_slice(&(index as u64 * 1_000_003).to_le_bytes());
    }
    for index in 0..count {
        let pointer = (offset(index) | 1 << 15 | item_bytes << 17) as u32;
        page[24 + 4 * index..][..4].copy_from_slice(&pointer.to_le_bytes());
    }
    page
}

fn encode(input: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; Encoder::bound(input.len())];
    let bytes = Encoder::new(spec()).unwrap().encode(input, &mut frame).unwrap().bytes;
    frame.truncate(bytes);
    frame
}

fn pages(input: &[u8]) -> bool {
    let (mut decoder, encoding) = (Decoder::default(), spec().encoding());
    let is_frame = accepted(decoder.decode(encoding, input, &mut [0; BLOCK_BYTES])).is_some();
    let (frame, mut decoded) = (encode(input), vec![0xEE; input.len()]);
    decoder.decode(encoding, &frame, &mut decoded).unwrap();
    assert!(decoded == input);
    // The first byte says whether it was regrouped.
    is_frame || frame[0] != 0
}
