//! The checks on mutations of their seeds and on noise, the same in every run.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::*;

/// Bytes that mean something in at least one format.
const MEANINGFUL: &[u8] = b"\0\x01\x1b\xff\n\r \"'\\#=/.-,:%@{}[]0179";

fn byte(rng: &mut Rng) -> u8 {
    if rng.bool() { rng.u8(..) } else { MEANINGFUL[rng.usize(..MEANINGFUL.len())] }
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    // Most of a tar archive is padding, so look a few times for a byte that is not.
    let mut places = std::iter::repeat_with(|| rng.usize(..=bytes.len())).take(8).peekable();
    let first = *places.peek().unwrap();
    let at = places.find(|at| bytes.get(*at) != Some(&0)).unwrap_or(first);
    let end = bytes.len().min(at + rng.usize(1..24));
    match rng.u8(..12) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        3 => bytes[at..end].fill(byte(rng)),
        5.. if at < end => bytes[at] = byte(rng),
        _ => bytes.insert(at, byte(rng)),
    }
}

fn run(target: &Target, rounds: u64) {
    let (name, seeds) = (target.name, (target.seeds)());
    assert!(seeds.iter().all(|seed| (target.check)(seed)), "{name} refuses one of its seeds");
    let mut accepted = 0;
    for round in 0..rounds {
        let mut rng = Rng::with_seed(round);
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        if round % 10 == 0 {
            input = (0..rng.usize(..600)).map(|_| byte(&mut rng)).collect();
        }
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, &mut rng));
        let outcome = catch_unwind(|| (target.check)(&input));
        accepted += u64::from(
            outcome.unwrap_or_else(|_| panic!("{name}, round {round}: {}", input.escape_ascii())),
        );
    }
    // Otherwise the mutations would not be getting past the first check, or not be changing anything.
    assert!(0 < accepted && accepted < rounds, "{name} accepts {accepted} of {rounds}");
}

#[test]
fn no_input_upsets_the_readers_of_postgresql_formats() {
    [MANIFEST, INCREMENTAL, SUMMARY, LABEL, CONTROL].iter().for_each(|target| run(target, 5000));
}

#[test]
fn no_catalog_record_or_archive_upsets_opening_a_backup() {
    [CATALOG, RECORD, TAR].iter().for_each(|target| run(target, 1500));
}

#[test]
fn an_archive_with_a_directory_in_place_of_a_needed_segment_is_refused() {
    let opens = |name| {
        let archive = craft::archive(&craft::member(name, b'0', b"wal"));
        let other = craft::member("pg_wal/000000010000000000000002", b'0', b"wal");
        (TAR.check)(&[other, archive, vec![0]].concat())
    };
    assert!(opens("pg_wal/000000010000000000000001"));
    assert!(!opens("pg_wal/000000010000000000000001/inside"));
}

#[test]
fn nothing_typed_upsets_the_settings_or_the_compression_spec() {
    [SETTINGS, SPEC].iter().for_each(|target| run(target, 3000));
}

#[test]
fn the_pages_filter_gives_any_input_back_and_takes_any_frame() {
    run(&PAGES, 3000);
}

#[test]
fn no_frame_upsets_the_filters_for_columns_and_wal() {
    [COLUMNS, WAL].iter().for_each(|target| run(target, 3000));
}
