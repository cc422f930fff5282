//! Our own formats and tar, read from a directory as the commands read them.

use std::fs;
use std::path::{Component, Path};

use blockio::{Disk, Stop};
use compress::Codec;
use pbackup_store::{Access, Area, Backup, Kind, Opener};
use serde_json::json;

use crate::craft::{self, entry, member};
use crate::{Target, accepted, scratch};

/// The input is the text of the catalog of an ordinary directory.
pub const CATALOG: Target = Target {
    name: "catalog",
    seeds: || {
        let lines = [
            craft::volume("v"),
            entry("data", json!("a"), json!("directory")),
            entry("data", json!("a/b"), json!("file")),
            entry("data", json!({"hex": "62ff"}), json!({"symlink": "../a"})),
            entry("meta", json!("c"), json!({"file": {"size": 0, "restored_size": 9}})),
        ];
        vec![lines.concat().into()]
    },
    check: catalog,
};

fn catalog(text: &[u8]) -> bool {
    let directory = scratch();
    craft::write_striped(directory.path(), craft::record(), &craft::compressed(Codec::Zstd, text));
    accepted(opener(Access::Plan).open(directory.path())).inspect(check_tree).is_some()
}

/// The input is a `pbackup.json` or a `pbackup.begin` without its last line, and is tried as both.
pub const RECORD: Target = Target {
    name: "record",
    seeds: || {
        let mut child = craft::cluster_record();
        child["origin"]["parent"] =
            json!({"state_id": child["state_id"], "path": {"hex": "ff"}, "changes": "hashes"});
        child["origin"]["alarms"] = json!(["alarm"]);
        [craft::record(), child].iter().map(craft::record_body).collect()
    },
    check: record,
};

fn record(body: &[u8]) -> bool {
    // One level down, so that the search for other destinations stays in the scratch directory.
    let directory = scratch();
    let backup = directory.path().join("backup");
    fs::create_dir(&backup).unwrap();
    fs::write(backup.join("volume-0001.tar"), "").unwrap();
    let read = |body: &[u8]| {
        for name in ["pbackup.json", "pbackup.begin"] {
            fs::write(backup.join(name), craft::sealed_record(body)).unwrap();
        }
        accepted(opener(Access::Plan).overview(&backup))?.record
    };
    let Some(record) = read(body) else { return false };
    assert!((1..=record.destinations.len()).contains(&record.copies));
    assert_eq!(read(&craft::record_body(&json!(record))), Some(record));
    true
}

/// The input is a `base.tar`, and one more byte that chooses the codec and the kind of access.
pub const TAR: Target = Target {
    name: "tar",
    seeds: || {
        let members = [
            member("./base/", b'5', b""),
            member("base/1/INCREMENTAL.2", b'0', b"\x0d\x1f\xae\xd3\0\0\0\0\x05\0\0\0"),
            member("pg_tblspc/8", b'2', b"/space"),
            member("tablespace_map", b'0', b"9 /other\n"),
            member("pg_wal/000000010000000000000001", b'0', b"wal"),
        ];
        (0..8).map(|choice| [craft::archive(&members.concat()), vec![choice]].concat()).collect()
    },
    check: tar,
};

fn tar(input: &[u8]) -> bool {
    let Some((choice, archive)) = input.split_last() else { return false };
    let (directory, mut archive) = (scratch(), archive.to_vec());
    let (path, codec) = (directory.path(), Codec::ALL[usize::from(choice % 4)]);
    craft::repair_headers(&mut archive);
    craft::write_manifest(path, &[]);
    let name = format!("base.tar{}", codec.suffix());
    fs::write(path.join(name), craft::compressed(codec, &archive)).unwrap();
    let access =
        if choice & 4 == 0 { Access::Check } else { Access::Read { temp_dir: path.into() } };
    accepted(opener(access).open(path)).inspect(check_tree).is_some()
}

fn opener(access: Access) -> Opener {
    Opener::new(&Disk::default(), &Stop::default(), &[], access)
}

pub fn is_inside(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_)))
}

/// Writing the tree would stay inside the output, and each file is read whole or refused.
fn check_tree(backup: &Backup) {
    assert!(backup.items().is_sorted_by(|a, b| a.entry.key() < b.entry.key()));
    for item in backup.items() {
        let entry = &item.entry;
        assert!(is_inside(&entry.path), "{entry:?}");
        assert!(backup.cluster().is_none() || !matches!(entry.kind, Kind::Symlink(_)), "{entry:?}");
        for above in entry.path.ancestors().skip(1).filter(|_| entry.area == Area::Data) {
            let kind = backup.find(Area::Data, above).map(|item| &item.entry.kind);
            assert!(!matches!(kind, Some(Kind::Symlink(_) | Kind::File(_))), "{entry:?}");
        }
        if let Some(bytes) = accepted(backup.read_small(item, 1 << 20)) {
            assert_eq!(bytes.len() as u64, entry.size());
        }
    }
}
