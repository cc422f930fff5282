use std::collections::BTreeSet;

use proptest::collection::{btree_set, vec};
use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::relation::{Fork, RelationFork};
use crate::testing::{assert_refused, damaged, range};
use crate::{BlockNumber, Oid};

fn relation(number: u32) -> RelationFork {
    RelationFork { tablespace: Oid(1663), database: Oid(5), number: Oid(number), fork: Fork::Main }
}

/// A summary of one relation, without its CRC.
fn body(number: u32, limit: Option<u32>, blocks: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let mut chunks: Vec<Vec<u16>> = Vec::new();
    for block in blocks {
        let index = block as usize >> 16;
        chunks.resize(chunks.len().max(index + 1), Vec::new());
        chunks[index].push(block as u16);
    }
    for chunk in chunks.iter_mut().filter(|chunk| chunk.len() >= 4096) {
        for offset in std::mem::replace(chunk, vec![0; 4096]) {
            chunk[usize::from(offset / 16)] |= 1 << (offset % 16);
        }
    }
    let header = [0x652B_137B, 1663, 5, number, 0, limit.unwrap_or(u32::MAX), chunks.len() as u32];
    let words = chunks.iter().map(|chunk| chunk.len() as u16).chain(chunks.concat());
    let header = header.into_iter().flat_map(u32::to_le_bytes);
    header.chain(words.flat_map(u16::to_le_bytes)).chain([0; 24]).collect()
}

fn checksummed(mut body: Vec<u8>) -> Vec<u8> {
    body.extend(crc32c::crc32c(&body).to_le_bytes());
    body
}

fn changes(bodies: impl IntoIterator<Item = Vec<u8>>) -> Changes {
    let mut changes = Changes::default();
    for body in bodies {
        let expected = crc32c::crc32c(&body);
        assert_eq!(changes.add(&checksummed(body)), Ok(expected));
    }
    changes
}

fn name(timeline: u32, start: u64, end: u64) -> Name {
    Name { timeline: Timeline(timeline), start: Lsn(start), end: Lsn(end) }
}

#[test]
fn a_name_is_a_timeline_and_two_lsns() {
    let text = "000000020000000100A000280000000100C00028.summary";
    assert_eq!(Name::parse(text.as_ref()), Some(name(2, 0x1_00A0_0028, 0x1_00C0_0028)));
    assert_eq!(Name::parse("temp.summary".as_ref()), None);
}

#[test]
fn selection_takes_what_overlaps_or_names_the_first_gap() {
    let all = [name(1, 0, 10), name(1, 10, 30), name(1, 12, 15), name(1, 40, 50), name(2, 25, 60)];
    let select = |needed: &[WalRange]| select(&[all[4], all[3], all[2], all[1], all[0]], needed);
    assert_eq!(select(&[range(2, 25, 60), range(1, 10, 25)]), Ok(vec![all[1], all[2], all[4]]));
    assert_eq!(select(&[range(1, 35, 35)]), Ok(vec![]));
    assert_eq!(select(&[range(1, 5, 60)]), Err(range(1, 30, 40)));
    assert_eq!(select(&[range(1, 45, 60)]), Err(range(1, 50, 60)));
    assert_eq!(select(&[range(2, 20, 30)]), Err(range(2, 20, 25)));
    assert_eq!(select(&[range(3, 5, 6)]), Err(range(3, 5, 6)));
}

#[test]
fn bitmaps_and_lists_are_read_up_to_the_last_block() {
    let blocks: Vec<_> = (65_000..90_000).step_by(3).chain([u32::MAX]).collect();
    let changes = changes([body(7, None, blocks.clone())]);
    assert!(changes.blocks(relation(7), 0..u64::MAX).iter().map(|block| block.0).eq(blocks));
    assert_eq!(changes.blocks(relation(7), 1 << 32..1 << 33), []);
    assert_eq!(changes.blocks(relation(6), 0..u64::MAX), []);
}

#[test]
fn relation_zero_stands_for_the_whole_database() {
    assert!(!changes([body(7, Some(0), [])]).database_was_replaced(Oid(1663), Oid(5)));
    let changes = changes([body(0, Some(0), [])]);
    assert!(changes.database_was_replaced(Oid(1663), Oid(5)));
    assert!(!changes.database_was_replaced(Oid(1663), Oid(6)));
}

#[test]
fn each_mistake_is_named() {
    let good = body(7, None, [1]);
    let add = |file: &[u8]| Changes::default().add(file);
    for (offset, byte, words) in [
        (0, 0, "magic"),
        (16, 4, "fork 4"),
        (27, 1, "16777217 chunks"),
        (29, 16, "chunk of 8194 bytes"),
        (28, 2, "22 bytes left where it needs 24"),
    ] {
        let mut body = good.clone();
        body[offset] = byte;
        assert_refused(add(&checksummed(body)), words);
    }
    assert_refused(add(&good[..31]), "needs at least 32");
    assert_refused(add(&[&good[..], &[0; 4]].concat()), "CRC");
    assert_refused(add(&checksummed([&good[..], &[0]].concat())), "1 bytes after its end");
}

proptest! {
    #[test]
    fn names_round_trip(timeline: u32, start: u64, end: u64) {
        let name = name(timeline, start, end);
        prop_assert_eq!(Name::parse(name.to_string().as_ref()), Some(name));
    }

    #[test]
    fn a_summary_has_only_one_name(text in damaged(name(1, 2, 3).to_string())) {
        if let Some(name) = Name::parse(OsStr::from_bytes(&text)) {
            prop_assert_eq!(name.to_string().into_bytes(), text);
        }
    }

    #[test]
    fn merging_unites_blocks_and_keeps_the_lowest_limit(
        files in vec((option::of(0..70_000_u32), btree_set(64_000..67_000_u32, 0..200)), 0..4),
        start in 63_000..68_000_u64,
        end in 63_000..68_000_u64,
    ) {
        let merged = changes(files.iter().map(|(limit, blocks)| body(7, *limit, blocks.clone())));
        let all: BTreeSet<_> = files.iter().flat_map(|file| file.1.clone()).collect();
        let within = all.into_iter().filter(|&block| (start..end).contains(&block.into()));
        prop_assert_eq!(merged.blocks(relation(7), start..end), Vec::from_iter(within.map(BlockNumber)));
        let lowest = files.iter().filter_map(|file| file.0).min();
        prop_assert_eq!(merged.limit_block(relation(7)), lowest.map(BlockNumber));
    }

    #[test]
    fn a_refused_file_changes_nothing(body in damaged(body(7, Some(3), [1, 2, 200_000]))) {
        let mut changes = Changes::default();
        if changes.add(&checksummed(body)).is_err() {
            prop_assert_eq!(changes, Changes::default());
        }
    }
}
