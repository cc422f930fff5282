//! One suite for every codec.

use std::io::Read;

use pbackup_compress::{Codec, Decoder, Encoder, Envelope, Spec, stream};
use proptest::prelude::*;

fn encode(encoder: &mut Encoder, envelope: &mut Envelope, input: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; Encoder::bound(input.len())];
    let encoded = encoder.encode(input, &mut frame).unwrap();
    envelope.add(&encoded.tally);
    frame.truncate(encoded.bytes);
    frame
}

fn samples() -> Vec<Vec<u8>> {
    let mut noise = vec![0; (4 << 20) + 1536];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let text = (0..200_000).flat_map(|row| format!("row {row}\n").into_bytes()).collect();
    vec![noise, b"x".to_vec(), vec![0; 5 << 20], text]
}

fn decode_stream(codec: Codec, bytes: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::new();
    stream::decode(codec, bytes).unwrap().read_to_end(&mut decoded).unwrap();
    decoded
}

#[test]
fn frames_decode_alone_and_as_one_stream() {
    let specs = ["none", "zstd", "zstd:-3", "lz4", "gzip:1", "gzip"];
    for spec in specs.map(|spec| spec.parse::<Spec>().unwrap()) {
        let (mut encoder, mut envelope) =
            (Encoder::new(spec).unwrap(), Envelope::new(spec.codec()));
        let mut joined = envelope.header().to_vec();
        for sample in samples() {
            let frame = encode(&mut encoder, &mut envelope, &sample);
            let mut decoded = vec![1; sample.len()];
            Decoder::default().decode(spec.encoding(), &frame, &mut decoded).unwrap();
            assert!(decoded == sample, "{spec}");
            joined.extend(frame);
        }
        joined.extend(envelope.trailer());
        assert!(decode_stream(spec.codec(), &joined) == samples().concat(), "{spec}");
    }
}

#[test]
fn a_frame_of_another_length_or_cut_short_is_an_error() {
    let input: Vec<u8> = (0..50_000u32).flat_map(|n| (n / 3).to_le_bytes()).collect();
    for codec in Codec::ALL {
        let frame =
            encode(&mut Encoder::new(Spec::new(codec)).unwrap(), &mut Envelope::new(codec), &input);
        let decode = |frame: &[u8], length| {
            Decoder::default().decode(codec.into(), frame, &mut vec![0; length])
        };
        assert!(decode(&frame, input.len() + 1).is_err(), "{codec}");
        assert!(decode(&frame, input.len() - 1).is_err(), "{codec}");
        assert!(decode(&frame[..frame.len() / 2], input.len()).is_err(), "{codec}");
    }
}

#[test]
fn noise_that_repeats_is_still_compressed() {
    let input = samples()[0][..20_000].repeat(100);
    for codec in [Codec::Zstd, Codec::Gzip] {
        let mut encoder = Encoder::new(Spec::new(codec)).unwrap();
        assert!(encode(&mut encoder, &mut Envelope::new(codec), &input).len() < input.len() / 20);
    }
}

#[test]
fn libzstd_workers_make_one_frame() {
    let mut frame = stream::SingleFrame::new("zstd:workers=2,long".parse().unwrap(), 1).unwrap();
    let mut bytes: Vec<u8> =
        samples().iter().flat_map(|sample| frame.push(sample).unwrap()).collect();
    bytes.extend(frame.finish().unwrap());
    assert_eq!(zstd::zstd_safe::find_frame_compressed_size(&bytes), Ok(bytes.len()));
    assert!(decode_stream(Codec::Zstd, &bytes) == samples().concat());
}

#[test]
fn a_zstd_stream_may_ask_for_a_window_of_128_mib_and_no_more() {
    let read = |window_log: u8| {
        // Magic, no flags, the window, and a last block of one raw byte.
        let frame = [0x28, 0xB5, 0x2F, 0xFD, 0, (window_log - 10) << 3, 9, 0, 0, b'x'];
        std::io::read_to_string(stream::decode(Codec::Zstd, &frame[..]).unwrap())
    };
    assert_eq!(read(27).unwrap(), "x");
    assert!(read(28).unwrap_err().to_string().contains("too much memory"));
}

proptest! {
    #[test]
    fn a_damaged_frame_never_panics_or_spoils_the_decoder(input in "[ab ]{1,3000}", at: usize, byte: u8) {
        for codec in Codec::ALL {
            let frame = encode(&mut Encoder::new(Spec::new(codec)).unwrap(), &mut Envelope::new(codec), input.as_bytes());
            let mut damaged = frame.clone();
            damaged[at % frame.len()] = byte;
            let (mut decoder, mut output) = (Decoder::default(), vec![0; input.len()]);
            let _ = decoder.decode(codec.into(), &damaged, &mut output);
            decoder.decode(codec.into(), &frame, &mut output).unwrap();
            prop_assert_eq!(&output, input.as_bytes());
        }
    }
}
