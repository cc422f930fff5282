use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::checksum::{Algorithm, Hasher};
use crate::testing::{assert_refused, byte, damaged, range};

/// PostgreSQL's text, without its last line.
const BODY: &str = r#"{ "PostgreSQL-Backup-Manifest-Version": 2,
"System-Identifier": 7723065147605574527,
"Files": [
{ "Path": "PG_VERSION", "Size": 3, "Last-Modified": "2026-12-25 02:37:13 GMT", "Checksum-Algorithm": "CRC32C", "Checksum": "994e7be2" },
{ "Encoded-Path": "626164ff", "Size": 0, "Last-Modified": "2026-12-25 02:37:13 GMT" }
],
"WAL-Ranges": [
{ "Timeline": 1, "Start-LSN": "0/A00028", "End-LSN": "0/A00120" }
],
"#;

fn checksummed(body: impl AsRef<[u8]>) -> Vec<u8> {
    let last_line = format!("\"Manifest-Checksum\": \"{}\"}}\n", Digest::of(body.as_ref()));
    [body.as_ref(), last_line.as_bytes()].concat()
}

fn parse_edited(old: &str, new: &str) -> Result<Manifest> {
    assert!(BODY.contains(old), "{old}");
    Manifest::parse(&checksummed(BODY.replacen(old, new, 1))[..])
}

fn render(
    identifier: Option<SystemIdentifier>,
    files: &[ManifestFile],
    ranges: &[WalRange],
) -> (Vec<u8>, Digest) {
    let mut writer = Writer::new(Vec::new(), identifier).unwrap();
    files.iter().for_each(|file| writer.file(file).unwrap());
    writer.finish(ranges).unwrap()
}

fn file(path: impl AsRef<[u8]>) -> ManifestFile {
    ManifestFile {
        path: OsStr::from_bytes(path.as_ref()).into(),
        size: 0,
        modified: None,
        checksum: None,
    }
}

#[test]
fn the_servers_text_is_read_and_written_exactly() {
    let modified = Some(1_798_166_233);
    let checksum = Some(Checksum::Crc32c(0xE27B_4E99));
    let expected = Manifest {
        system_identifier: Some(SystemIdentifier(7_723_065_147_605_574_527)),
        files: vec![
            ManifestFile { size: 3, modified, checksum, ..file("PG_VERSION") },
            ManifestFile { modified, ..file(b"bad\xff") },
        ],
        wal_ranges: vec![range(1, 0xA0_0028, 0xA0_0120)],
        checksum: Digest::of(BODY.as_bytes()),
    };
    assert_eq!(Manifest::parse(&checksummed(BODY)[..]).unwrap(), expected);
    let rendered = render(expected.system_identifier, &expected.files, &expected.wal_ranges);
    assert_eq!(rendered, (checksummed(BODY), expected.checksum));
    assert_eq!(expected.find(Path::new("PG_VERSION")), Some(&expected.files[0]));
    assert_eq!(expected.find(Path::new("bad")), None);
}

#[test]
fn other_spellings_mean_the_same() {
    let plain = Manifest::parse(&checksummed(BODY)[..]).unwrap();
    for (old, new) in [
        ("CRC32C", "crc32c"),
        ("994e7be2", "994E7BE2"),
        ("7723065147605574527", "\"7723065147605574527\""),
        ("0/A00028", "00000000/00A00028"),
        ("PG_VERSION", r"PG\u005fVERSION"),
        ("\"Size\": 0", "\"Size\"\r\n\t:0, \"Checksum-Algorithm\": \"NONE\""),
    ] {
        let edited = parse_edited(old, new).unwrap();
        assert_eq!(Manifest { checksum: plain.checksum, ..edited }, plain, "{new}");
    }
    assert_eq!(parse_edited("2026-12-25", "Christmas").unwrap().files[0].modified, None);
}

#[test]
fn each_mistake_is_named() {
    for (old, new, words) in [
        (": 2,", ": 3,", "version \"3\" is not 1 or 2"),
        ("{ \"Post", "{ \"Files\": [], \"Post", "the first key is \"Files\""),
        ("\"System-Identifier\": 7723065147605574527,", "", "\"System-Identifier\" is missing"),
        ("\"Files\"", "\"Extra\"", "unexpected key \"Extra\" (at byte"),
        ("\"Size\"", "\"Mode\"", "unexpected key \"Mode\""),
        ("\"Timeline\"", "\"Size\"", "unexpected key \"Size\""),
        ("\"Timeline\": 1,", "", "\"Timeline\" is missing"),
        ("\"Size\": 3,", "", "\"Size\" is missing"),
        ("\"Size\": 3,", "\"Size\": 3, \"Size\": 4,", "\"Size\" appears twice"),
        ("\"Size\": 3", "\"Size\": -3", "expected a string or a number"),
        ("\"Size\": 3", "\"Size\": 18446744073709551616", "not a valid \"Size\""),
        ("\"Path\": \"PG_VERSION\",", "", "exactly one of"),
        ("\"Size\": 0", "\"Size\": 0, \"Path\": \"x\"", "exactly one of"),
        ("\"Checksum-Algorithm\": \"CRC32C\",", "", "\"Checksum-Algorithm\" is missing"),
        (", \"Checksum\": \"994e7be2\"", "", "\"Checksum\" is missing"),
        ("CRC32C", "SHA256", "not the 64 hex digits of SHA256"),
        ("626164ff", "50475f56455253494f4e", "\"PG_VERSION\" is listed twice"),
        ("626164ff", "6100", "NUL"),
        ("PG_VERSION", "/etc/passwd", "is absolute"),
        ("PG_VERSION", "base/../../x", "has a part that is"),
        ("PG_VERSION", "base//1", "has a part that is"),
        ("PG_VERSION", "", "has a part that is"),
        ("PG_VERSION", "a\nb", "not a valid JSON string"),
        ("PG_VERSION", &"x".repeat(4097), "4097 bytes, above the limit of 4096"),
    ] {
        assert_refused(parse_edited(old, new), words);
    }
}

#[test]
fn no_cut_addition_or_flipped_bit_goes_unnoticed() {
    let text = checksummed(BODY);
    for at in 0..text.len() {
        assert!(Manifest::parse(&text[..at]).is_err(), "cut at {at}");
        let mut flipped = text.clone();
        flipped[at] ^= 1;
        assert!(Manifest::parse(&flipped[..]).is_err(), "flipped at {at}");
    }
    assert_refused(Manifest::parse(text.chain(&b"{}\n"[..])), "is followed by");
}

#[test]
fn nothing_can_hide_from_the_checksum_on_the_last_line() {
    let covered = "{ \"PostgreSQL-Backup-Manifest-Version\": 1,\n";
    let digest = Digest::of(covered.as_bytes());
    let text = format!("{covered}\"Files\": [], \"Manifest-Checksum\": \"{digest}\"}}\n");
    assert_refused(Manifest::parse(text.as_bytes()), "the last line does not start with");
}

#[test]
fn endless_input_is_refused() {
    assert_refused(Manifest::parse(io::repeat(b' ')), "white space");
    assert_refused(Manifest::parse(b"{\"".chain(io::repeat(b'a'))), "a string is over");
    assert_refused(Manifest::parse(checksummed(BODY).chain(io::repeat(b'\n'))), "is followed by");
}

#[test]
fn its_size_and_its_lists_are_limited() {
    let text = checksummed(BODY);
    let (parse, bytes) = (|limits| parser::parse(&mut &text[..], limits), text.len() as u64);
    parse(Limits { files: 2, bytes }).unwrap();
    assert_refused(parse(Limits { files: 1, bytes }), "\"Files\" has over 1 entries");
    assert_refused(parse(Limits { files: 2, bytes: bytes - 1 }), "bytes long");

    let with_ranges =
        |count| Manifest::parse(&render(None, &[], &vec![range(1, 2, 3); count]).0[..]);
    assert_eq!(with_ranges(1000).unwrap().wal_ranges.len(), 1000);
    assert_refused(with_ranges(1001), "\"WAL-Ranges\" has over 1000 entries");
}

#[test]
fn deep_paths_imply_a_limited_number_of_directories() {
    let deep = "d/".repeat(2000);
    let parse = |path: &dyn Fn(u32) -> String| {
        Manifest::parse(&render(None, &Vec::from_iter((0..60).map(path).map(file)), &[]).0[..])
    };
    assert_eq!(parse(&|number| format!("{deep}{number}")).unwrap().files.len(), 60);
    assert_refused(parse(&|number| format!("{number}/{deep}f")), "more directories than");
}

#[test]
fn a_read_error_keeps_its_message() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the disk is gone"))
        }
    }
    assert_refused(Manifest::parse(BODY.as_bytes().chain(Failing)), "the disk is gone");
}

#[test]
fn the_longest_paths_cross_many_windows() {
    let path = |index| format!("{index:03}{}", "\u{1}".repeat(PATH_BYTES_MAX - 3));
    let files: Vec<_> = (0..50).map(path).map(file).collect();
    assert_eq!(Manifest::parse(&render(None, &files, &[]).0[..]).unwrap().files, files);
}

#[test]
fn the_checksum_holds_wherever_a_read_ends() {
    let line = |index| format!("{{ \"Path\": \"{index}\",{:20000}\"Size\": 0 }},\n", "");
    let start = format!("\"Files\": [\n{}", (0..12).map(line).collect::<String>());
    let short = checksummed(BODY.replace("\"Files\": [\n", &start)).len();
    for length in (256 << 10) - 2..(256 << 10) + 100 {
        let padded = start.clone() + &" ".repeat(length - short);
        assert_eq!(parse_edited("\"Files\": [\n", &padded).unwrap().files.len(), 14);
    }
}

#[test]
fn the_writer_refuses_a_path_that_could_not_be_read_back() {
    let error = Writer::new(Vec::new(), None).unwrap().file(&file("../x")).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
}

fn any_files() -> impl Strategy<Value = Vec<ManifestFile>> {
    // The short names share prefixes, and hold bytes on both sides of '/'.
    let name = prop_oneof!["[a.!é-]{1,2}".prop_map(String::into_bytes), vec(byte(), 1..9)];
    let path = vec(name, 1..4).prop_map(|names| names.join(&b'/'));
    let algorithm =
        proptest::sample::select(&[Algorithm::None, Algorithm::Crc32c, Algorithm::Sha512]);
    let details = (any::<u64>(), option::of(-60_000_000_000..250_000_000_000_i64), algorithm);
    btree_map(path, details, 0..50).prop_map(|mut files| {
        files.retain(|path, _| check_path(path).is_ok());
        let build = |(path, (size, modified, algorithm)): (Vec<u8>, _)| {
            let mut hasher = Hasher::new(algorithm);
            hasher.update(&path);
            ManifestFile { size, modified, checksum: hasher.finish(), ..file(path) }
        };
        files.into_iter().map(build).collect()
    })
}

proptest! {
    #[test]
    fn what_is_written_is_read_back_sorted(
        identifier: Option<u64>,
        mut files in any_files(),
        ranges in vec((1_u32.., any::<u64>(), any::<u64>()), 0..3),
    ) {
        let system_identifier = identifier.map(SystemIdentifier);
        let wal_ranges: Vec<_> = ranges.into_iter().map(|(id, start, end)| range(id, start, end)).collect();
        let (text, checksum) = render(system_identifier, &files, &wal_ranges);
        files.sort_by(|left, right| left.path.cmp(&right.path));
        let expected = Manifest { system_identifier, files, wal_ranges, checksum };
        prop_assert_eq!(Manifest::parse(&text[..]), Ok(expected));
    }

    #[test]
    fn any_time_is_kept_or_left_out(seconds: i64, shift in 0..64) {
        let modified = Some(seconds >> shift);
        let (text, _) = render(None, &[ManifestFile { modified, ..file("x") }], &[]);
        let read = Manifest::parse(&text[..]).unwrap().files[0].modified;
        prop_assert!(read.is_none() || read == modified);
    }

    #[test]
    fn whatever_is_accepted_is_json_that_round_trips(body in damaged(BODY)) {
        let text = checksummed(body);
        if let Ok(manifest) = Manifest::parse(&text[..]) {
            // A number with leading zeros is the one thing we take that JSON does not.
            let json = serde_json::from_slice::<serde_json::Value>(&text);
            prop_assert!(json.err().is_none_or(|error| error.to_string().contains("invalid number")));
            let (text, checksum) = render(manifest.system_identifier, &manifest.files, &manifest.wal_ranges);
            prop_assert_eq!(Manifest::parse(&text[..]), Ok(Manifest { checksum, ..manifest }));
        }
    }
}
