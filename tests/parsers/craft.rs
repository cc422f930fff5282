//! Backups that say whatever a test wants, with every checksum right.

use std::fs;
use std::path::Path;

use blockio::Crc;
use compress::{Codec, Encoder, Envelope, Spec};
use postgres::manifest::Digest;
use serde_json::{Value, json};

/// What the one frame of a striped backup holds.
pub const CONTENT: &[u8] = b"content";
pub const LABEL: &str = "START WAL LOCATION: 0/1000028 (file 000000010000000000000001)\n\
    BACKUP METHOD: streamed\nBACKUP FROM: primary\nLABEL: text\nSTART TIMELINE: 1\n";

pub fn compressed(codec: Codec, bytes: &[u8]) -> Vec<u8> {
    let (mut frame, mut envelope) = (vec![0; Encoder::bound(bytes.len())], Envelope::new(codec));
    let encoded = Encoder::new(Spec::new(codec)).unwrap().encode(bytes, &mut frame).unwrap();
    envelope.add(&encoded.tally);
    [envelope.header(), &frame[..encoded.bytes], &envelope.trailer()].concat()
}

pub fn with_crc(body: &[u8]) -> Vec<u8> {
    [body, &Crc::of(body).0.to_le_bytes()].concat()
}

/// The `pg_control` of PostgreSQL 18, up to its CRC.
pub fn control_body() -> Vec<u8> {
    let mut body = vec![0; 292];
    let sizes = [(216, 8192), (220, 131_072), (228, 1 << 24)];
    for (at, value) in [(8, 1800), (12, 202_506_291), (16, 6), (48, 1)].into_iter().chain(sizes) {
        body[at..at + 4].copy_from_slice(&u32::to_le_bytes(value));
    }
    body
}

/// A manifest without its last line.
pub fn manifest_body(files: &Value) -> String {
    let range = json!({"Timeline": 1, "Start-LSN": "0/1000028", "End-LSN": "0/1000120"});
    format!(
        "{{\"PostgreSQL-Backup-Manifest-Version\": 1,\n\"Files\": {files},\n\"WAL-Ranges\": [{range}],\n"
    )
}

pub fn sealed_manifest(body: &[u8]) -> Vec<u8> {
    [body, format!("\"Manifest-Checksum\": \"{}\"}}\n", Digest::of(body)).as_bytes()].concat()
}

/// A JSON object without its closing brace and checksum.
pub fn record_body(record: &Value) -> Vec<u8> {
    format!("{},\n", record.to_string().strip_suffix('}').unwrap()).into_bytes()
}

pub fn sealed_record(body: &[u8]) -> Vec<u8> {
    [body, format!("  \"checksum\": \"{}\"}}\n", Digest::of(body)).as_bytes()].concat()
}

/// The record of an ordinary directory, striped and uncompressed.
pub fn record() -> Value {
    let digest = Digest::of(b"");
    json!({
        "format_version": 1, "id": "crafted", "state_id": digest, "format": "striped",
        "codec": "none", "compression": "none", "copies": 1, "files": 1, "bytes": 7,
        "origin": {
            "kind": "directory", "path": "source", "label": "", "permissions": "owner",
            "started": "2026-01-02T03:04:05Z", "finished": null, "cluster": null, "alarms": [],
        },
        "destinations": [{"path": "gone", "bytes": 7, "bytes_per_second": 0, "filled_up": false}],
        "manifest_checksum": digest, "manifest_sha256": digest, "catalog_sha256": digest,
    })
}

pub fn cluster_record() -> Value {
    let mut record = record();
    record["origin"]["kind"] = json!("primary");
    record["origin"]["cluster"] = json!({
        "system_identifier": "0", "major": 18, "timeline": 1, "start_lsn": "0/1000028",
        "end_lsn": "0/1000120", "wal_included": true, "damaged_pages": 0,
        "wal_ranges": [{"timeline": 1, "start": "0/1000028", "end": "0/1000120"}],
        "control_sha256": Digest::of(&with_crc(&control_body())),
    });
    record
}

/// The catalog's lines for the volume that holds [`CONTENT`].
pub fn volume(name: &str) -> String {
    let (bytes, crc) = (CONTENT.len(), Crc::of(CONTENT));
    let frame = json!({"frame": {"number": 0, "bytes": bytes, "decoded_bytes": bytes, "crc": crc}});
    format!("{}\n{frame}\n", json!({"volume": {"name": name, "destination": 0}}))
}

/// The catalog's lines for an entry. The kind `"file"` makes a file of [`CONTENT`].
pub fn entry(area: &str, path: Value, kind: Value) -> String {
    let attributes = json!({"mode": 0o700, "user": 0, "group": 0, "modified": 1, "nanoseconds": 2});
    let mut entry = json!({"area": area, "path": path, "kind": kind, "attributes": attributes});
    let mut piece = String::new();
    if kind == "file" {
        let (bytes, crc) = (CONTENT.len(), Crc::of(CONTENT));
        (entry["kind"], entry["crc"]) = (json!({"file": {"size": bytes}}), json!(crc));
        piece =
            format!("{}\n", json!({"piece": {"frame": 0, "at": 0, "bytes": bytes, "crc": crc}}));
    }
    format!("{}\n{piece}", json!({"entry": entry}))
}

/// `catalog` is already compressed. The volume is called `v`.
pub fn write_striped(directory: &Path, mut record: Value, catalog: &[u8]) {
    record["catalog_sha256"] = json!(Digest::of(catalog));
    let begin =
        json!({"format_version": 1, "id": "crafted", "destination": 0, "destinations": ["gone"]});
    let [record, begin] = [record, begin].map(|value| sealed_record(&record_body(&value)));
    fs::create_dir_all(directory).unwrap();
    for (name, bytes) in [
        ("pbackup.begin", &begin[..]),
        ("pbackup.json", &record),
        ("catalog.jsonl.zst", catalog),
        ("v", CONTENT),
    ] {
        fs::write(directory.join(name), bytes).unwrap();
    }
}

/// A ustar member of type `b'0'` (a file), `b'1'` or `b'2'` (a link to `content`) or `b'5'`.
pub fn member(name: &str, kind: u8, content: &[u8]) -> Vec<u8> {
    let (data, target) = if kind == b'0' { (content, &[][..]) } else { (&[][..], content) };
    let (mut bytes, size) = (vec![0; 512], format!("{:011o}", data.len()));
    for (at, field) in [
        (0, name.as_bytes()),
        (100, b"0000700"),
        (124, size.as_bytes()),
        (156, &[kind]),
        (157, target),
        (257, b"ustar\x0000"),
    ] {
        bytes[at..at + field.len()].copy_from_slice(field);
    }
    repair_headers(&mut bytes);
    bytes.extend(data);
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

/// Gives each block that looks like a tar header its checksum.
pub fn repair_headers(archive: &mut [u8]) {
    let blocks = archive.as_chunks_mut::<512>().0.iter_mut();
    for block in blocks.filter(|block| block[257..].starts_with(b"ustar")) {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..156].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
}

/// The files without which no backup of a cluster opens.
pub fn key_files() -> [(&'static str, Vec<u8>); 3] {
    [
        ("PG_VERSION", b"18\n".into()),
        ("backup_label", LABEL.into()),
        ("global/pg_control", with_crc(&control_body())),
    ]
}

/// A `base.tar` of the key files and `members`.
pub fn archive(members: &[u8]) -> Vec<u8> {
    let keys = key_files().map(|(name, content)| member(name, b'0', &content));
    [&keys.concat(), members, &[0; 1024]].concat()
}

/// Writes a manifest that lists the key files and `more`.
pub fn write_manifest(directory: &Path, more: &[Value]) {
    let keys = key_files().map(|(name, content)| json!({"Path": name, "Size": content.len()}));
    let body = manifest_body(&json!([&keys, more].concat()));
    fs::create_dir_all(directory).unwrap();
    fs::write(directory.join("backup_manifest"), sealed_manifest(body.as_bytes())).unwrap();
}
