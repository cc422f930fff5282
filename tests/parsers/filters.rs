//! The decoders of the `columns` filter and of the filter for WAL.
//!
//! Their seeds are frames of real pages and real WAL, with each section stored as it is, so that a
//! mutation reaches the filter and does not stop at the codec.

use std::io::Read;

use compress::internal::{WalEncoder, WalStream};
use compress::{Codec, Decoder, Encoder, Spec};
use postgres::BLOCK_BYTES;

use crate::{Target, accepted};

const SEED_BYTES: usize = 8 * BLOCK_BYTES;

/// The input is read as a frame of eight pages. Whatever that gives is compressed, and must come back.
pub const COLUMNS: Target = Target {
    name: "columns",
    seeds: || {
        samples(include_bytes!("pages.zst"))
            .chunks(SEED_BYTES)
            .map(|it| unpacked(&encode(it), 1))
            .collect()
    },
    check: columns,
};

/// The same for a frame of WAL.
pub const WAL: Target = Target {
    name: "wal",
    seeds: || {
        let seed = |pages: &[u8]| {
            let frame = &encode_wal(pages)[8..];
            unpacked(frame, 9 + number(frame, 5))
        };
        samples(include_bytes!("wal.zst")).chunks(SEED_BYTES).map(seed).collect()
    },
    check: wal,
};

fn spec() -> Spec {
    "lz4:columns".parse().unwrap()
}

fn samples(packed: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    compress::stream::decode(Codec::Zstd, packed).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

fn number(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize
}

/// The sections start at `at`.
fn unpacked(frame: &[u8], mut at: usize) -> Vec<u8> {
    let mut seed = frame[..at].to_vec();
    while at < frame.len() {
        let (bytes, stored) = (number(frame, at), &frame[at + 8..][..number(frame, at + 4)]);
        let mut section = stored.to_vec();
        if stored.len() != bytes {
            section.resize(bytes, 0);
            Decoder::default().decode(Codec::Lz4.into(), stored, &mut section).unwrap();
        }
        seed.extend([&frame[at..at + 4], &frame[at..at + 4], &section].concat());
        at += 8 + stored.len();
    }
    seed
}

fn encode(input: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; Encoder::bound(input.len())];
    let bytes = Encoder::new(spec()).unwrap().encode(input, &mut frame).unwrap().bytes;
    frame.truncate(bytes);
    frame
}

fn columns(frame: &[u8]) -> bool {
    let decode = |frame: &[u8]| {
        let mut pages = vec![0xEE; SEED_BYTES];
        accepted(Decoder::default().decode(spec().encoding(), frame, &mut pages)).map(|()| pages)
    };
    decode(frame).inspect(|pages| assert!(decode(&encode(pages)).as_ref() == Some(pages))).is_some()
}

fn encode_wal(input: &[u8]) -> Vec<u8> {
    WalEncoder::new(spec()).unwrap().encode(input).unwrap()
}

fn wal(frame: &[u8]) -> bool {
    let decode = |file: &[u8]| {
        let mut pages = Vec::new();
        accepted(WalStream::new(Codec::Lz4, file).read_to_end(&mut pages)).map(|_| pages)
    };
    let lengths = [SEED_BYTES, frame.len()].map(|it| (it as u32).to_le_bytes());
    let pages = decode(&[lengths.as_flattened(), frame].concat());
    pages.inspect(|pages| assert!(decode(&encode_wal(pages)).as_ref() == Some(pages))).is_some()
}
