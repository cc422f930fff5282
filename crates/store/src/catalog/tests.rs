use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use blockio::Mode;
use proptest::prelude::*;

use super::*;
use crate::parity::Stretch;
use crate::{Attributes, Kind};

fn sample() -> BackupCatalog {
    let attributes =
        Attributes { mode: Mode(0o600), user: 1, group: 2, modified: -3, nanoseconds: 4 };
    let entry = |path: &[u8], kind, pieces| {
        let entry = Entry::new(OsStr::from_bytes(path), kind, attributes);
        Cataloged { entry, crc: Some(Crc(5)), hashes: None, pieces }
    };
    let frame = Frame { number: Some(FrameNumber(0)), bytes: 10, decoded_bytes: 20, crc: Crc(6) };
    let piece = StoredPiece { frame: FrameNumber(0), at: 1, bytes: 7, crc: Crc(5) };
    BackupCatalog {
        volumes: vec![Volume { frames: vec![frame], ..Volume::new("volume-0001.tar".into(), 0) }],
        groups: vec![ParityGroup {
            data: vec![Stretch::of(VolumeNumber(1), 0, &[1; 10])],
            parity: vec![Stretch::of(VolumeNumber(2), 0, &[1; 4096])],
        }],
        entries: vec![
            entry(b"a", Kind::Directory, vec![]),
            entry(b"a/line\nbreak", Kind::Symlink(OsStr::from_bytes(b"\xfe").into()), vec![]),
            entry(b"b\xff", Kind::file(7), vec![piece]),
        ],
    }
}

fn encoded(catalog: &BackupCatalog) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut bytes, &catalog.volumes, &catalog.groups, catalog.entries.iter()).unwrap();
    bytes
}

fn read_text(text: &[u8]) -> io::Result<BackupCatalog> {
    read(&zstd::encode_all(text, 1).unwrap()[..])
}

#[test]
fn reads_what_it_wrote() {
    assert_eq!(read(&encoded(&sample())[..]).unwrap(), sample());
}

const VOLUME: &str = "{\"volume\":{\"name\":\"v\",\"destination\":0}}\n";
const FRAME: &str = "{\"frame\":{\"number\":0,\"bytes\":1,\"decoded_bytes\":9,\"crc\":0}}\n";
const PIECE: &str = "{\"piece\":{\"frame\":0,\"at\":0,\"bytes\":9,\"crc\":0}}\n";

fn entry_line(path: &str) -> String {
    let mut entry = sample().entries.remove(0);
    entry.entry.path = path.into();
    serde_json::to_string(&CatalogLine::Entry(Cow::Owned(entry))).unwrap() + "\n"
}

#[test]
fn refuses_what_is_beyond_its_limits() {
    let [a, b] = ["a", "b"].map(entry_line);
    let too_large = |line: &str| line.replace(":9,", &format!(":{},", FRAME_BYTES_MAX + 1));
    read_text([VOLUME, &FRAME.repeat(1000), &a, PIECE, &b].concat().as_bytes()).unwrap();
    read_text(entry_line(&"x".repeat(4096)).as_bytes()).unwrap();
    for (text, complaint) in [
        ([VOLUME, &too_large(FRAME)].concat(), "a frame is larger than the limit"),
        (a.clone() + &too_large(PIECE), "larger than 16777216 bytes"),
        (VOLUME.replace("\"v\"", "\"../v\""), "no name for a volume"),
        (VOLUME.replace("\"v\"", &format!("\"{:0256}\"", 0)), "no name for a volume"),
        (" ".repeat(1 << 20), "longer than"),
        (format!("{{\"entry\":{{\"x\":{}\n", "[".repeat(128)), "recursion limit"),
        (entry_line(&"x".repeat(4097)), "more than 4096 bytes"),
        (a.clone() + &entry_line("a/b/c"), "the directory of \"a/b/c\" is not listed"),
        (entry_line("../a"), "leads outside"),
        (a.repeat(2), "twice or out of order"),
        (b + &a, "twice or out of order"),
        ([VOLUME, &FRAME.repeat(1001)].concat(), "more than 1000 copies"),
        ([VOLUME, FRAME, &a, PIECE, PIECE].concat(), "add up to more than it holds"),
        ([&a, PIECE].concat(), "a frame that is not listed"),
    ] {
        let message = read_text(text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(complaint), "{complaint}: {message}");
    }
}

#[test]
fn each_kind_of_line_has_its_own_count() {
    let (bytes, exact) =
        (encoded(&sample()), Counts { volumes: 1, frames: 1, groups: 1, entries: 3, pieces: 1 });
    assert_eq!(read_within(&bytes[..], exact).unwrap(), sample());
    for (limits, complaint) in [
        (Counts { volumes: 0, ..exact }, "it has more than 0 volumes"),
        (Counts { frames: 0, ..exact }, "it has more than 0 frames"),
        (Counts { entries: 2, ..exact }, "it has more than 2 entries"),
        (Counts { pieces: 0, ..exact }, "it has more than 0 pieces"),
    ] {
        assert_eq!(read_within(&bytes[..], limits).unwrap_err().to_string(), complaint);
    }
}

#[test]
fn a_catalog_that_expands_too_far_is_refused_near_its_start() {
    let compress = |text: String| zstd::encode_all(text.as_bytes(), 1).unwrap();
    let padded_line = FRAME.replace('\n', &(" ".repeat(4000) + "\n"));
    let bomb = [compress(VOLUME.into()), compress(padded_line.repeat(4000)).repeat(1000)].concat();
    let mut rest = &bomb[..];
    let message = read(&mut rest).unwrap_err().to_string();
    assert!(message.contains("more than 200 times its size"), "{message}");
    assert!(bomb.len() - rest.len() <= 128 << 10 && !rest.is_empty());
}

#[test]
fn its_own_catalog_is_read_however_well_it_compresses() {
    let like = sample().entries.remove(0);
    let entry = |number| {
        let path = format!("{:x>4000}", format!("{number:05}")).into();
        Cataloged { entry: Entry { path, ..like.entry.clone() }, ..like.clone() }
    };
    let catalog =
        BackupCatalog { entries: (0..6000).map(entry).collect(), ..BackupCatalog::default() };
    let bytes = encoded(&catalog);
    assert!(read(&bytes[..]).unwrap() == catalog);
    let unpadded = read_text(&zstd::decode_all(&bytes[..]).unwrap());
    assert!(unpadded.is_err_and(|error| error.to_string().contains("times its size")));
}

proptest! {
    #[test]
    fn whatever_it_accepts_it_can_write_again(edits: Vec<(usize, u8)>, count in 1..4usize) {
        let mut text = zstd::decode_all(&encoded(&sample())[..]).unwrap();
        let length = text.len();
        edits.iter().take(count).for_each(|(at, byte)| text[at % length] = *byte);
        if let Ok(catalog) = read_text(&text) {
            prop_assert_eq!(read(&encoded(&catalog)[..]).unwrap(), catalog);
        }
    }
}

/// Of files of 1 GiB, with checksums and frame lengths that do not repeat.
fn generate(gibibytes: u32) -> BackupCatalog {
    let (mut catalog, mut random) = (sample(), fastrand::Rng::with_seed(1));
    let (like, bytes) = (catalog.entries[2].entry.clone(), crate::PIECE_BYTES as u32);
    catalog.entries.clear();
    catalog.volumes[0].frames.clear();
    for file in 0..gibibytes {
        let numbers = (file * 256..(file + 1) * 256).map(FrameNumber);
        catalog.volumes[0].frames.extend(numbers.clone().map(|number| Frame {
            number: Some(number),
            bytes: random.u32(bytes / 4..bytes / 2),
            decoded_bytes: bytes + 512,
            crc: Crc(random.u32(..)),
        }));
        let pieces =
            numbers.map(|frame| StoredPiece { frame, at: 512, bytes, crc: Crc(random.u32(..)) });
        let entry =
            Entry { path: format!("{file:09}").into(), kind: Kind::file(1 << 30), ..like.clone() };
        catalog.entries.push(Cataloged {
            entry,
            pieces: pieces.collect(),
            crc: Some(Crc(file)),
            hashes: None,
        });
    }
    catalog
}

#[test]
#[ignore = "a measurement, which benches/compare runs"]
fn a_catalog_for_10_tib_reads_back() {
    for tebibytes in [1, 10] {
        let (catalog, began) = (generate(tebibytes << 10), std::time::Instant::now());
        let (stored, written) = (encoded(&catalog), began.elapsed());
        drop(catalog);
        let (catalog, read) = (read(&stored[..]).unwrap(), began.elapsed() - written);
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim();
        println!(
            "catalog for {tebibytes} TiB: {} MiB, written in {written:.2?}, read in {read:.2?}, peak {peak}",
            stored.len() >> 20
        );
        assert!(catalog == generate(tebibytes << 10));
    }
}
