use std::path::Path;

use serde_json::json;

use super::sealed::{last_line, unseal};
use super::*;

fn begin() -> Begin {
    let destinations = vec![Place("/mnt/a".into())];
    Begin { format_version: FORMAT_VERSION, id: BackupId::generate(), destination: 0, destinations }
}

#[test]
fn every_flipped_bit_and_every_cut_is_noticed() {
    let (begin, path) = (begin(), Path::new("begin"));
    let sealed = seal(&begin);
    assert_eq!(unseal::<Begin>(&sealed, path).unwrap(), begin);
    for at in 0..sealed.len() {
        assert!(unseal::<Begin>(&sealed[..at], path).is_err());
        for bit in 0..8 {
            let mut damaged = sealed.clone();
            damaged[at] ^= 1 << bit;
            assert!(unseal::<Begin>(&damaged, path).is_err());
        }
    }
}

#[test]
fn a_newer_version_codec_or_filter_is_refused_by_name() {
    for (value, name) in [
        (json!({"format_version": 2}), "format version 2"),
        (json!({"format_version": 1, "codec": "brotli"}), "codec \"brotli\""),
        (json!({"format_version": 1, "codec": "zstd", "filter": "rows"}), "filter \"rows\""),
    ] {
        let message = unseal::<Record>(&seal(&value), Path::new("record")).unwrap_err().to_string();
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
        unseal::<Begin>(text.as_bytes(), Path::new("begin"))
    };
    assert_eq!(read("unknown").unwrap().destination, 0);
    assert!(read("destinations").unwrap_err().to_string().contains("expected a path"));
}

#[test]
fn a_beginning_is_one_of_a_limited_number_of_destinations() {
    let read = |destination, count| {
        let begin = Begin { destination, destinations: vec![Place("a".into()); count], ..begin() };
        unseal::<Begin>(&seal(&begin), Path::new("begin")).map_err(|error| error.to_string())
    };
    assert_eq!(read(999, 1000).unwrap().destinations.len(), 1000);
    assert!(read(0, 1001).unwrap_err().contains("more than 1000 items"));
    assert!(read(1, 1).unwrap_err().contains("none of its destinations"));
}
