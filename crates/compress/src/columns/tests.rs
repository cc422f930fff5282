//! The filter on made-up rows, whole and spoiled.

use fastrand::Rng;
use postgres::internal::TupleKind;
use proptest::prelude::*;

use super::sample::RowSample;
use super::*;
use crate::made_up::{encode, jumble, page};

/// Alignment, and the value in a row.
type MadeUpType = (usize, fn(u64, &mut Rng) -> Vec<u8>);

fn text(content: &[u8]) -> Vec<u8> {
    match content.len() {
        short @ ..127 => [&[(short as u8 + 1) << 1 | 1], content].concat(),
        long => [&((long as u32 + 4) << 2).to_le_bytes(), content].concat(),
    }
}

const VARYING: usize = 0;
const TYPES: [MadeUpType; 9] = [
    (4, |id, _| (id as u32).to_le_bytes().into()),
    (2, |_, rng| rng.i16(-40..300).to_le_bytes().into()),
    (1, |_, rng| vec![rng.bool().into()]),
    (8, |id, rng| ((800_000_000 + id * 7 + rng.u64(..5)) * 1_000_000).to_le_bytes().into()),
    (8, |_, rng| (f64::from(rng.i32(-9000..90_000)) / 100.0).to_le_bytes().into()),
    (1, |_, rng| rng.u128(..).to_le_bytes().into()),
    (VARYING, |_, rng| text(["flat", "terraced house", "other"][rng.usize(..3)].as_bytes())),
    (VARYING, |id, rng| text(format!("order {id:08} ").repeat(rng.usize(1..12)).as_bytes())),
    (VARYING, |_, rng| {
        text([0x8100, rng.u16(1..900), rng.u16(1..99) * 100].map(u16::to_le_bytes).as_flattened())
    }),
];

/// Each column has its type, and is null in so many of 100 rows.
fn tuple(columns: &[(usize, u8)], id: u64, rng: &mut Rng) -> Vec<u8> {
    let has = Vec::from_iter(columns.iter().map(|(_, nulls)| rng.u8(..100) >= *nulls));
    let mut row = vec![0; 23];
    (row[0], row[18], row[20]) = (7, columns.len() as u8, has.contains(&false).into());
    if has.contains(&false) {
        row.extend(
            has.chunks(8).map(|it| it.iter().rev().fold(0, |byte, bit| byte << 1 | u8::from(*bit))),
        );
    }
    row.resize(row.len().next_multiple_of(8), 0);
    row[22] = row.len() as u8;
    for ((kind, _), _) in columns.iter().zip(has).filter(|(_, has)| *has) {
        let (alignment, value) = (TYPES[*kind].0, TYPES[*kind].1(id, rng));
        let own = if value[0] & 1 == 1 { 1 } else { 4 };
        row.resize(
            row.len().next_multiple_of(if alignment == VARYING { own } else { alignment }),
            0,
        );
        row.extend(value);
    }
    row
}

fn heap(columns: &[(usize, u8)], pages: usize, rng: &mut Rng) -> Vec<u8> {
    let mut rows = (1..).map(|id| tuple(columns, id, rng));
    (0..pages).flat_map(|_| page(&mut rows, 0, None)).collect()
}

/// Text keys in order, some with a list of rows, and placed as random inserts leave them.
fn index(pages: usize, rng: &mut Rng) -> Vec<u8> {
    let mut shuffler = rng.fork();
    let mut rows = (1u64..).map(|id| {
        let (mut row, count) =
            ([vec![0; 8], text(format!("key {id:06}").as_bytes())].concat(), rng.u16(1..6));
        row.resize(row.len().next_multiple_of(8), 0);
        let mut header = [0, rng.u16(..5000), rng.u16(1..90), 0x4000];
        if count > 1 {
            header = [0, row.len() as u16, 0x2000 | count, 0x6000];
            row.extend(
                (0..count)
                    .flat_map(|it| [0, 9 * it / 2, rng.u16(1..90)])
                    .flat_map(u16::to_le_bytes),
            );
            row.resize(row.len().next_multiple_of(8), 0);
        }
        header[3] |= row.len() as u16;
        row[..8].copy_from_slice(header.map(u16::to_le_bytes).as_flattened());
        row
    });
    (0..pages).flat_map(|at| page(&mut rows, 16, (at % 3 == 0).then_some(&mut shuffler))).collect()
}

fn any_columns(rng: &mut Rng) -> Vec<(usize, u8)> {
    (0..rng.usize(1..20))
        .map(|_| (rng.usize(..TYPES.len()), [0, 0, 0, 5, 50, 100][rng.usize(..6)]))
        .collect()
}

/// Relations in a row, with old rows in their free space and some bytes overwritten.
fn spoiled(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(1..4) {
        bytes.resize(bytes.len().next_multiple_of(512) + 512, b'h');
        let mut file = match rng.u8(..5) {
            0 => index(12, rng),
            1 => jumble(rng),
            _ => heap(&any_columns(rng), 12, rng),
        };
        for page in file.as_chunks_mut::<BLOCK_BYTES>().0 {
            let (lower, upper) = (
                usize::from(page[12]) | usize::from(page[13]) << 8,
                usize::from(page[14]) | usize::from(page[15]) << 8,
            );
            match rng.u8(..6) {
                0 => (0..40).for_each(|_| page[rng.usize(1024..BLOCK_BYTES)] = rng.u8(..)),
                1 => page[rng.usize(..64)] ^= 1 << rng.u8(..8),
                // The last item goes, and stays as garbage.
                2 if (36..upper).contains(&lower) && upper < 4096 => {
                    page.copy_within(
                        upper + 64..upper + 64 + (upper - lower) / 8 * 8,
                        lower.next_multiple_of(8).min(upper - (upper - lower) / 8 * 8),
                    );
                }
                _ => {}
            }
        }
        bytes.extend(file);
    }
    bytes
}

#[test]
fn rows_with_a_text_and_nulls_in_front_shrink_where_planes_do_not_help() {
    let columns = [(7, 0), (1, 30), (6, 0), (0, 0), (4, 5), (8, 0), (3, 0)];
    let input = [vec![b'h'; 512], heap(&columns, 200, &mut Rng::with_seed(1))].concat();
    let [columns, pages] = ["zstd:1,columns", "zstd:1,pages"].map(|it| encode(it, &input).len());
    assert!(columns * 10 < pages * 6, "{columns} of {pages}");
    assert!(encode("lz4:columns", &input).len() * 2 < encode("lz4", &input).len());
}

#[test]
fn an_index_with_posting_lists_shrinks_to_half() {
    let input = index(100, &mut Rng::with_seed(2));
    let [columns, plain] = ["zstd:1,columns", "zstd:1"].map(|it| encode(it, &input).len());
    assert!(columns * 2 < plain, "{columns} of {plain}");
}

#[test]
fn nearly_every_layout_is_found_from_its_rows() {
    let is_missed = |seed: &u64| {
        let mut rng = Rng::with_seed(*seed);
        let input = heap(&any_columns(&mut rng), 24, &mut rng);
        let pages = FoundPages::of(&input).pages;
        let mut sample = RowSample::of(TupleKind::Heap, &pages[..12]);
        sample.widen(&pages[..12]);
        // Judged by rows that it has not seen.
        RowSample::of(TupleKind::Heap, &pages[12..]).misfits(&inference::infer(&sample, true).0)
            > 0.02
    };
    let missed = Vec::from_iter((0..100).filter(is_missed));
    assert!(missed.len() <= 3, "{missed:?}");
}

#[test]
fn the_search_ends_on_a_thousand_columns_of_zeros() {
    let mut row = vec![0; 24 + 4000];
    row[18..23].copy_from_slice(&[0xE8, 3, 0, 0, 24]);
    let input = page(std::iter::repeat(row), 0, None).repeat(16);
    assert!(encode("zstd:1,columns", &input).len() <= encode("zstd:1", &input).len());
}

#[test]
fn what_it_cannot_improve_is_the_frame_of_the_codec() {
    let mut rng = Rng::with_seed(3);
    let few = Vec::from_iter((0..40).map(|id| tuple(&[(5, 0); 8], id, &mut rng)));
    let repeats = Vec::from_iter((0..60).flat_map(|_| page(few.iter().cloned(), 0, None)));
    for input in [repeats, vec![0; 1 << 20], b"no page".repeat(9000), Vec::new()] {
        assert!(encode("zstd:1,columns", &input).len() <= encode("zstd:1", &input).len());
    }
}

#[test]
fn one_encoder_follows_relations_that_take_turns() {
    let mut rng = Rng::with_seed(4);
    let inputs = [
        heap(&[(0, 0), (6, 0)], 64, &mut rng),
        index(64, &mut rng),
        heap(&[(3, 0), (8, 20)], 64, &mut rng),
    ];
    let mut encoder = crate::Encoder::new("zstd:1,columns".parse().unwrap()).unwrap();
    for input in inputs.iter().cycle().take(9) {
        let mut frame = vec![0; crate::Encoder::bound(input.len())];
        let bytes = encoder.encode(input, &mut frame).unwrap().bytes;
        assert!(frame[..bytes] == encode("zstd:1,columns", input));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    /// The encoder's own check would hide a fault, but panics in a debug build.
    #[test]
    fn any_pages_come_back(seed: u64) {
        encode("zstd:1,columns", &spoiled(&mut Rng::with_seed(seed)));
    }
}
