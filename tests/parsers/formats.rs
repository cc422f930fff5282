//! PostgreSQL's formats.

use postgres::control::ControlFile;
use postgres::incremental::Header;
use postgres::label::Label;
use postgres::manifest::{Manifest, Writer};
use postgres::relation::{Fork, RelationFork};
use postgres::summary::Changes;
use postgres::{BLOCK_BYTES, BlockNumber, Major, Oid};
use serde_json::json;

use crate::backups::is_inside;
use crate::{Target, accepted, craft};

/// The input is a manifest without its last line.
pub const MANIFEST: Target = Target {
    name: "manifest",
    seeds: || {
        let body = craft::manifest_body(&json!([
            {"Path": "base/1/\n2", "Size": 3, "Checksum-Algorithm": "CRC32C", "Checksum": "994e7be2"},
            {"Path": "a", "Size": 0, "Checksum-Algorithm": "SHA224", "Checksum": "0a".repeat(28)},
            {"Encoded-Path": "61ff", "Size": 0, "Last-Modified": "2026-01-02 03:04:05 GMT"},
        ]));
        vec![body.replacen(": 1,", ": 2, \"System-Identifier\": 7,", 1).into(), body.into()]
    },
    check: manifest,
};

fn manifest(body: &[u8]) -> bool {
    let Some(manifest) = accepted(Manifest::parse(&craft::sealed_manifest(body)[..])) else {
        return false;
    };
    let mut writer = Writer::new(Vec::new(), manifest.system_identifier).unwrap();
    for file in &manifest.files {
        assert!(is_inside(&file.path) && manifest.find(&file.path) == Some(file), "{file:?}");
        writer.file(file).unwrap();
    }
    let (text, checksum) = writer.finish(&manifest.wal_ranges).unwrap();
    assert_eq!(Manifest::parse(&text[..]), Ok(Manifest { checksum, ..manifest }));
    true
}

/// The input is the blocks of a segment as a `u32`, and a header without its padding.
pub const INCREMENTAL: Target = Target {
    name: "incremental_header",
    seeds: || {
        let seed = |blocks: &[u32]| {
            let blocks = blocks.iter().copied().map(BlockNumber).collect::<Vec<_>>();
            let used = Header::PREFIX_BYTES + 4 * blocks.len();
            [&[0, 0, 2, 0], &Header { truncation_blocks: 9, blocks }.encode()[..used]].concat()
        };
        vec![seed(&[]), seed(&[8, 1, 700])]
    },
    check: incremental,
};

fn incremental(input: &[u8]) -> bool {
    let Some((segment_blocks, bytes)) = input.split_first_chunk() else { return false };
    let (segment_blocks, mut bytes) = (u32::from_le_bytes(*segment_blocks), bytes.to_vec());
    // The size of the file acts as a checksum of the count.
    let count = bytes.get(4..8).map_or(0, |count| u32::from_le_bytes(count.try_into().unwrap()));
    let (count, block) = (u64::from(count), BLOCK_BYTES as u64);
    let mut size = Header::PREFIX_BYTES as u64;
    if count > 0 {
        size = (size + 4 * count).next_multiple_of(block) + count * block;
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    }
    let Some(header) = accepted(Header::parse(&bytes, size, segment_blocks)) else { return false };
    assert!(header.file_bytes() == size && header.length_blocks() <= segment_blocks);
    assert_eq!(Header::parse(&header.encode(), size, segment_blocks), Ok(header));
    true
}

/// The input is a WAL summary without its CRC.
pub const SUMMARY: Target = Target {
    name: "summary",
    seeds: || {
        let seed = |chunks: &[u8]| {
            let header = [0x652B_137B, 1663, 5, 7, 0, 3, 2].map(u32::to_le_bytes);
            [header.as_flattened(), chunks, &[0; 24]].concat()
        };
        let bitmap = [&[0, 0, 0, 16][..], &[0; 8191], &[0x81]].concat();
        vec![seed(&[2, 0, 1, 0, 1, 0, 9, 2, 255, 255]), seed(&bitmap)]
    },
    check: summary,
};

fn summary(body: &[u8]) -> bool {
    let (file, mut changes) = (craft::with_crc(body), Changes::default());
    if accepted(changes.add(&file)).is_none() {
        assert_eq!(changes, Changes::default());
        return false;
    }
    let relation =
        RelationFork { tablespace: Oid(1663), database: Oid(5), number: Oid(7), fork: Fork::Main };
    assert!(changes.blocks(relation, 0..u64::MAX).is_sorted_by(|a, b| a < b));
    let once = changes.clone();
    changes.add(&file).unwrap();
    assert_eq!(changes, once);
    true
}

/// The input is a `backup_label`.
pub const LABEL: Target = Target {
    name: "label",
    seeds: || {
        let parent = "INCREMENTAL FROM LSN: 0/A00028\nINCREMENTAL FROM TLI: 1\n";
        vec![craft::LABEL.into(), [craft::LABEL, parent].concat().into()]
    },
    check: label,
};

fn label(text: &[u8]) -> bool {
    let Some(label) = accepted(Label::parse(text)) else { return false };
    assert_eq!(label.as_bytes(), text);
    let children =
        [16, 17].map(|major| label.clone().into_incremental(label.start(), Major(major)));
    // The two lines that name a parent may take a label over the limit.
    let children = children.into_iter().filter(|_| text.len() < 10_000);
    for changed in children.chain([label.clone().into_full()]) {
        assert_eq!(changed.text(), label.text());
        assert_eq!(Label::parse(changed.as_bytes()), Ok(changed));
    }
    true
}

/// The input is a control file up to its CRC.
pub const CONTROL: Target = Target {
    name: "control",
    seeds: || {
        let mut older = craft::control_body()[..288].to_vec();
        older[8..12].copy_from_slice(&1700_u32.to_le_bytes());
        vec![craft::control_body(), older]
    },
    check: control,
};

fn control(body: &[u8]) -> bool {
    let file = [craft::with_crc(body), vec![0; 4]].concat();
    let Some(control) = accepted(ControlFile::parse(&file)) else { return false };
    assert!(control.segment_blocks > 0 && control.block_bytes.is_power_of_two());
    let size = control.wal_segment_size;
    assert!(size.bytes().is_power_of_two() && (1 << 20..=1 << 30).contains(&size.bytes()));
    assert!((15..=19).filter(|major| control.matches(Major(*major))).count() <= 1);
    true
}
