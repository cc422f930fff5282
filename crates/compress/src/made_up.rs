//! Made-up pages, for the tests of the filters.

use fastrand::Rng;
use postgres::BLOCK_BYTES;

use crate::Spec;

/// Items in the order given, with pointers in the order of `shuffle` if there is one.
pub fn page(
    items: impl Iterator<Item = Vec<u8>>,
    special: usize,
    shuffle: Option<&mut Rng>,
) -> Vec<u8> {
    let (mut page, mut pointers) = (vec![0; BLOCK_BYTES], Vec::new());
    let mut upper = BLOCK_BYTES - special;
    for item in items {
        let room = item.len().next_multiple_of(8);
        if upper < room + 28 + 4 * pointers.len() {
            break;
        }
        upper -= room;
        page[upper..][..item.len()].copy_from_slice(&item);
        pointers.push(upper as u32 | 1 << 15 | (item.len() as u32) << 17);
    }
    shuffle.into_iter().for_each(|rng| rng.shuffle(&mut pointers));
    let header = [24 + 4 * pointers.len(), upper, BLOCK_BYTES - special, BLOCK_BYTES + 4];
    let start = header.into_iter().flat_map(|field| (field as u16).to_le_bytes());
    let start = start.chain([0; 4]).chain(pointers.into_iter().flat_map(u32::to_le_bytes));
    page[12..].iter_mut().zip(start).for_each(|(place, byte)| *place = byte);
    page
}

/// Pages of any shape, with bytes of any kind between them, and some of it overwritten.
pub fn jumble(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(1..12) {
        let shortest = rng.usize(..40);
        let longest = shortest + [0, 0, 9, 700][rng.usize(..4)];
        let items: Vec<Vec<u8>> = (0..rng.usize(..500))
            .map(|_| (0..rng.usize(shortest..=longest)).map(|_| rng.u8(..)).collect())
            .collect();
        let (special, shuffles) = (8 * rng.usize(..3), rng.bool());
        let mut page = page(items.into_iter(), special, shuffles.then_some(rng));
        match rng.u8(..8) {
            0 => rng.fill(&mut page[4096..]),
            1 => page.copy_within(24..28, 28),
            2 => page[rng.usize(12..60)] ^= 1 << rng.u8(..8),
            3 => page[rng.usize(2100..4000)..4000].fill(9),
            4 => bytes.extend((0..512 * rng.usize(..3)).map(|_| rng.u8(..))),
            _ => {}
        }
        bytes.extend(page);
    }
    bytes.truncate(bytes.len() - rng.usize(..2) * rng.usize(..BLOCK_BYTES));
    bytes
}

pub fn encode(spec: &str, input: &[u8]) -> Vec<u8> {
    let spec: Spec = spec.parse().unwrap();
    let mut frame = vec![0; crate::Encoder::bound(input.len())];
    let bytes = crate::Encoder::new(spec).unwrap().encode(input, &mut frame).unwrap().bytes;
    frame.truncate(bytes);
    let mut decoded = vec![0xEE; input.len()];
    crate::Decoder::default().decode(spec.encoding(), &frame, &mut decoded).unwrap();
    assert!(decoded == input, "{spec}");
    frame
}
