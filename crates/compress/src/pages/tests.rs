//! The filter on made-up pages, whole and spoiled.

use fastrand::Rng;
use postgres::BLOCK_BYTES;
use proptest::prelude::*;

use super::*;
use crate::Spec;
use crate::made_up::{encode, jumble, page};

/// A counter, a clock, a small random number and a word.
fn table(pages: usize, rng: &mut Rng) -> Vec<u8> {
    let mut rows = (1u64..).map(|id| {
        let numbers = [7, id, id * 1_000_003, rng.u64(..50)].map(u64::to_le_bytes);
        [numbers.as_flattened(), &b"detached house"[..rng.usize(4..14)]].concat()
    });
    (0..pages).flat_map(|_| page(&mut rows, 0, None)).collect()
}

#[test]
fn a_table_behind_a_tar_header_shrinks_to_under_half_of_what_the_codec_leaves() {
    let input = [vec![b'h'; 512], table(100, &mut Rng::with_seed(1))].concat();
    for (plain, filtered) in [("zstd:1", "zstd:1,pages"), ("lz4", "lz4:pages")] {
        let (plain, filtered) = (encode(plain, &input), encode(filtered, &input));
        assert!(filtered.len() * 2 < plain.len(), "{} of {}", filtered.len(), plain.len());
    }
}

#[test]
fn what_it_cannot_improve_costs_one_byte() {
    let mut rng = Rng::with_seed(2);
    let words: Vec<Vec<u8>> =
        (0..50).map(|_| (0..rng.usize(90..150)).map(|_| rng.u8(..)).collect()).collect();
    let mut rows = std::iter::repeat_with(|| words[rng.usize(..50)].clone());
    let repeats: Vec<_> = (0..60).flat_map(|_| page(&mut rows, 0, None)).collect();
    for input in [repeats, vec![0; 1 << 20], b"no page".repeat(9000), Vec::new()] {
        assert!(encode("zstd:1,pages", &input).len() <= 1 + encode("zstd:1", &input).len());
    }
}

#[test]
fn the_length_of_the_heads_follows_the_data() {
    let mut compressor = Compressor::new(Codec::Zstd, 1).unwrap();
    let (mut tuner, mut rng) = (Tuner::default(), Rng::with_seed(3));
    let words: Vec<Vec<u8>> = (0..50).map(|_| (0..96).map(|_| rng.u8(..)).collect()).collect();
    for counters in [2, 7, 4] {
        let mut rows = (0u64..).map(|id| {
            let numbers = (1..=counters).flat_map(|step| (id * step * 99_991).to_le_bytes());
            numbers.chain(words[rng.usize(..50)].clone()).collect()
        });
        let input: Vec<_> = (0..200).flat_map(|_| page(&mut rows, 0, None)).collect();
        let choice =
            tuner.choose(&FoundPages::of(&input), &mut Regrouper::default(), &mut compressor);
        assert_eq!(choice.unwrap().unwrap().prediction.head_bytes() as u64, 8 * counters);
    }
}

#[test]
fn streams_that_hold_too_much_or_too_little_do_not_join() {
    let (input, prediction) =
        (table(2, &mut Rng::with_seed(5)), Prediction::parse(&[1; 16]).unwrap());
    let spoilers: [fn(&mut SplitFrame, &Prediction); 4] = [
        |streams, _| streams.tails.push(0),
        |streams, _| streams.rest.push(0),
        |streams, prediction| streams.planes.reset(streams.planes.item_count() + 1, prediction),
        |streams, _| streams.planes = Default::default(),
    ];
    for spoil in spoilers {
        let mut streams = SplitFrame::default();
        streams.split(&FoundPages::of(&input), &prediction);
        spoil(&mut streams, &prediction);
        assert_eq!(streams.join(&prediction, &mut vec![0; input.len()]), Err(Malformed));
    }
}

#[test]
fn stale_items_are_looked_for_only_where_all_items_have_one_length() {
    for (lengths, stale) in [([16, 16], 1), ([16, 24], 0)] {
        let mut bytes = page(lengths.into_iter().map(|length| vec![1; length]), 0, None);
        bytes[BLOCK_BYTES - 16 - lengths[1] - 16..][..16].fill(2);
        assert_eq!(FoundPages::of(&bytes).pages[0].stale_count, stale);
    }
}

#[test]
fn where_the_sample_leaves_a_doubt_the_frame_decides() {
    let mut rng = Rng::with_seed(6);
    // The rows in the middle gain a little by the filter. The others repeat, and lose by being cut.
    let mut row = |id: u64| -> Vec<u8> {
        id.to_le_bytes().into_iter().chain((0..56).map(|_| rng.u8(..))).collect()
    };
    let (unique, common): (Vec<_>, Vec<_>) = (
        (0..9000).map(&mut row).collect(),
        (0..200).map(|id| row(id * 0x0123_4567_89ab)).collect(),
    );
    let mut repeated = std::iter::repeat_with(|| common[rng.usize(..200)].clone());
    let outer: Vec<_> = (0..200).flat_map(|_| page(&mut repeated, 0, None)).collect();
    let mut unique = unique.into_iter();
    let middle: Vec<_> = (0..64).flat_map(|_| page(&mut unique, 0, None)).collect();
    let input = [&outer[..], &middle, &outer].concat();
    assert!(encode("zstd:1,pages", &input).len() <= 1 + encode("zstd:1", &input).len());
}

proptest! {
    /// Without the encoder's own check, and with predictions that the tuner would not choose.
    #[test]
    fn any_prediction_gives_any_bytes_back(seed: u64, words in 0..20usize) {
        let mut rng = Rng::with_seed(seed);
        let prediction = Prediction::parse(&(0..words * 8).map(|_| rng.u8(..3)).collect::<Vec<_>>()).unwrap();
        let mut streams = SplitFrame::default();
        for input in [jumble(&mut rng), jumble(&mut rng)] {
            streams.split(&FoundPages::of(&input), &prediction);
            let mut output = vec![0xEE; input.len()];
            prop_assert_eq!(streams.join(&prediction, &mut output), Ok(()));
            prop_assert!(output == input);
        }
    }

    #[test]
    fn any_mix_of_pages_and_other_bytes_decodes(seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let input = [table(rng.usize(..20), &mut rng), jumble(&mut rng)].concat();
        encode(["zstd:1,pages", "lz4:pages"][rng.usize(..2)], &input);
    }

    #[test]
    fn a_damaged_frame_never_panics_or_spoils_the_decoder(at: usize, byte: u8) {
        let input = table(3, &mut Rng::with_seed(4));
        let (frame, encoding) = (encode("lz4:pages", &input), "lz4:pages".parse::<Spec>().unwrap().encoding());
        prop_assert_eq!(frame[0], REGROUPED);
        let (mut decoder, mut output) = (crate::Decoder::default(), vec![0; input.len()]);
        let mut damaged = frame.clone();
        damaged[at % frame.len()] = byte;
        let _ = decoder.decode(encoding, &damaged, &mut output);
        prop_assert!(decoder.decode(encoding, &frame[..at % frame.len()], &mut output).is_err());
        decoder.decode(encoding, &frame, &mut output).unwrap();
        prop_assert!(output == input);
    }
}
