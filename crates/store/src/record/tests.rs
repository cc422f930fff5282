use serde_json::json;

use super::checksummed::{last_line, parse_checksummed};
use super::*;

fn begin() -> Begin {
    let destinations = vec![Place("/mnt/a".into())];
    Begin { destinations, ..Begin::new(&BackupId::generate(), &[], 0) }
}

#[test]
fn every_flipped_bit_and_every_cut_is_noticed() {
    let (begin, path) = (begin(), Path::new("begin"));
    let json = with_checksum(&begin);
    assert_eq!(parse_checksummed::<Begin>(&json, path).unwrap(), begin);
    for at in 0..json.len() {
        assert!(parse_checksummed::<Begin>(&json[..at], path).is_err());
        for bit in 0..8 {
            let mut damaged = json.clone();
            damaged[at] ^= 1 << bit;
            assert!(parse_checksummed::<Begin>(&damaged, path).is_err());
        }
    }
}

#[test]
fn a_newer_version_codec_or_filter_is_refused_by_name() {
    for (value, name) in [
        (json!({"format_version": 3}), "format version 3"),
        (json!({"format_version": 1, "codec": "brotli"}), "codec \"brotli\""),
        (json!({"format_version": 1, "codec": "zstd", "filter": "rows"}), "filter \"rows\""),
    ] {
        let message = parse_checksummed::<Record>(&with_checksum(&value), Path::new("record"))
            .unwrap_err()
            .to_string();
        assert!(message.contains("newer pbackup") && message.contains(name), "{message}");
    }
}

#[test]
fn no_depth_of_nesting_exhausts_the_stack() {
    let nested = "[".repeat(1 << 20) + &"]".repeat(1 << 20);
    let read = |key: &str| {
        let rest = r#""format_version": 1, "id": "a", "destination": 0, "destinations": ["b"]"#;
        let body = format!("{{\"{key}\": {nested}, {rest},\n");
        let text = body.clone() + &last_line(body.as_bytes());
        parse_checksummed::<Begin>(text.as_bytes(), Path::new("begin"))
    };
    assert_eq!(read("unknown").unwrap().destination, 0);
    assert!(read("destinations").unwrap_err().to_string().contains("expected a path"));
}

#[test]
fn a_beginning_is_one_of_a_limited_number_of_destinations() {
    let read = |destination, count| {
        let begin = Begin { destination, destinations: vec![Place("a".into()); count], ..begin() };
        parse_checksummed::<Begin>(&with_checksum(&begin), Path::new("begin"))
            .map_err(|error| error.to_string())
    };
    assert_eq!(read(999, 1000).unwrap().destinations.len(), 1000);
    assert!(read(0, 1001).unwrap_err().contains("more than 1000 items"));
    assert!(read(1, 1).unwrap_err().contains("none of its destinations"));
}
