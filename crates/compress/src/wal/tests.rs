//! The filter on made-up WAL, whole and spoiled.

use fastrand::Rng;
use postgres::BLOCK_BYTES;
use proptest::prelude::*;

use super::checksum::checksum;
use super::paging::BODY_BYTES;
use super::*;
use crate::made_up::{encode, page};

const START: u64 = 3 << 24;

fn block_header(relation: u32, block: u32, data_bytes: usize, image: &[u8]) -> Vec<u8> {
    let start =
        [0, if image.is_empty() { 0x20 } else { 0x10 }, data_bytes as u8, (data_bytes >> 8) as u8];
    [&start, image, [1663, 5, relation, block].map(u32::to_le_bytes).as_flattened()].concat()
}

/// Its `xl_info` and `xl_rmid`, and all after its header.
fn any_body(xid: u32, rng: &mut Rng) -> ([u8; 2], Vec<u8>) {
    let tuple = |rng: &mut Rng| {
        [&[2, 0, 0, 8, 24, 0][..], &xid.to_le_bytes(), &b"\x17unassigned"[..rng.usize(1..12)]]
            .concat()
    };
    match rng.u16(..400) {
        0 => {
            let rows = std::iter::repeat_with(|| [vec![0; 18], tuple(rng)].concat()).take(130);
            let page = page(rows, 0, None);
            let [lower, upper] =
                [12, 14].map(|at| usize::from(u16::from_le_bytes([page[at], page[at + 1]])));
            let image = [&page[..lower], &page[upper..]].concat();
            let header =
                [image.len() as u8, (image.len() >> 8) as u8, lower as u8, (lower >> 8) as u8, 3];
            ([0xB0, 0], [block_header(rng.u32(1..3), 9, 0, &header), image].concat())
        }
        1 => {
            let mut data = Vec::new();
            for _ in 0..rng.usize(100..170) {
                data.extend((data.len() % 2 == 1).then(|| rng.u8(..)));
                let tuple = [tuple(rng), vec![7; 8]].concat();
                data.extend((tuple.len() as u16 - 5).to_le_bytes().into_iter().chain(tuple));
            }
            (
                [0xD0, 9],
                [block_header(3, 9, data.len(), &[]), vec![255, 4], data, vec![1; 4]].concat(),
            )
        }
        2 => (
            [rng.u8(..), rng.u8(..)],
            [vec![253, 1, 0, 254, 44, 1, 0, 0], vec![rng.u8(..); 300]].concat(),
        ),
        3..200 => (
            [0, 1],
            [&[255, 8][..], &(u64::from(xid) * 900 + rng.u64(..300)).to_le_bytes()].concat(),
        ),
        _ => {
            let data = tuple(rng);
            (
                [0x40, 10],
                [
                    block_header(4, rng.u32(..50), data.len(), &[]),
                    vec![255, 4],
                    data,
                    xid.to_le_bytes().into(),
                ]
                .concat(),
            )
        }
    }
}

/// It starts with the end of a record.
fn wal(pages: usize, rng: &mut Rng) -> Vec<u8> {
    let (mut stream, mut link, mut xid) = (vec![9; 40], 77, rng.u32(..));
    // Where each record starts and ends.
    let mut records = vec![(0, 40)];
    while stream.len() < pages * BODY_BYTES {
        xid = xid.wrapping_add(rng.u32(..2));
        let ((operation, body), at) = (any_body(xid, rng), stream.len());
        let mut record = [(24 + body.len() as u32).to_le_bytes(), xid.to_le_bytes()].concat();
        record
            .extend(u64::to_le_bytes(link).into_iter().chain(operation).chain([0; 6]).chain(body));
        let checksum = checksum(&record);
        record[20..24].copy_from_slice(&checksum.to_le_bytes());
        records.push((at, at + record.len()));
        stream.extend(record);
        stream.resize(stream.len().next_multiple_of(8), 0);
        link = START + (at / BODY_BYTES * BLOCK_BYTES + 24 + at % BODY_BYTES) as u64;
    }
    let page = |(index, body): (usize, &[u8])| {
        let at = index * BODY_BYTES;
        let left = records
            .iter()
            .find(|(start, end)| (index == 0 || *start < at) && at < *end)
            .map_or(0, |it| it.1 - at);
        let header = [1 << 32 | 0xD116, START + (index * BLOCK_BYTES) as u64, left as u64];
        [header.map(u64::to_le_bytes).as_flattened(), body].concat()
    };
    stream.chunks(BODY_BYTES).take(pages).enumerate().flat_map(page).collect()
}

fn filter(spec: &str, input: &[u8]) -> Vec<u8> {
    let (spec, mut decoded) = (spec.parse::<Spec>().unwrap(), Vec::new());
    let mut encoder = WalEncoder::new(spec).unwrap();
    let file =
        Vec::from_iter(input.chunks(WAL_FRAME_BYTES).flat_map(|it| encoder.encode(it).unwrap()));
    WalStream::new(spec.codec(), &file[..]).read_to_end(&mut decoded).unwrap();
    assert!(decoded == input);
    file
}

#[test]
fn records_shrink_to_half_and_so_do_those_after_damage_or_of_an_earlier_use() {
    let mut rng = Rng::with_seed(1);
    let (whole, mut damaged, mut recycled) =
        (wal(300, &mut rng), wal(100, &mut rng), wal(100, &mut rng));
    damaged[9000..20_000].fill(1);
    recycled[..5000].copy_from_slice(&whole[..5000]);
    recycled[5000..BLOCK_BYTES].fill(0);
    for input in [whole, damaged, recycled] {
        let (filtered, usual) = (filter("zstd:1", &input).len(), encode("zstd:3", &input).len());
        assert!(filtered * 2 < usual, "{filtered} of {usual}");
    }
}

#[test]
fn what_is_no_wal_costs_only_its_lengths() {
    for input in [vec![0; 1 << 20], b"no page".repeat(9000), vec![1]] {
        assert_eq!(filter("zstd:1", &input).len(), 8 + encode("zstd:1", &input).len());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    /// The encoder's own check would hide a fault, but panics in a debug build.
    #[test]
    fn any_bytes_come_back(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let mut input = wal(rng.usize(1..40), &mut rng);
        for _ in 0..rng.usize(..6) {
            let (at, length) = (rng.usize(..input.len()), input.len());
            match rng.u8(..5) {
                0 => input[at / BLOCK_BYTES * BLOCK_BYTES + rng.usize(..24)] = rng.u8(..),
                1 => input[at..length.min(at + rng.usize(..20_000))].fill(0),
                2 => input.copy_within(..BLOCK_BYTES, at / BLOCK_BYTES * BLOCK_BYTES),
                _ => input[at] ^= 1 << rng.u8(..8),
            }
        }
        input.truncate(input.len() - rng.usize(..2) * rng.usize(..BLOCK_BYTES));
        filter(["zstd:1", "lz4"][rng.usize(..2)], &input);
    }
}
