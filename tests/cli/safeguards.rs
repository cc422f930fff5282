//! Each check by itself: backups in which only one of them can see what is wrong.

use std::fs;
use std::io::Read;

use blockio::Crc;
use compress::Codec;
use postgres::checksum::{Algorithm, Hasher};
use postgres::incremental::Header;
use postgres::manifest::Digest;
use postgres::{BLOCK_BYTES, BlockNumber};
use serde_json::{Value, json};

use crate::support::{Lab, Runner, Scenario, Tree, craft, flip, noise};

const TABLE: &str = "base/1/1000";
const CHANGES: &str = "base/1/INCREMENTAL.1000";
const METHODS: [&str; 3] = ["--copy", "--copy-file-range --trust-inputs", "--link"];

fn listed(path: &str, content: &[u8], algorithm: Algorithm) -> Value {
    let mut hasher = Hasher::new(algorithm);
    hasher.update(content);
    let checksum = hasher.finish().unwrap().to_string();
    json!({"Path": path, "Size": content.len(), "Checksum-Algorithm": algorithm.to_string(), "Checksum": checksum})
}

/// A plain backup as pg_basebackup would write it, with one more file than it must have.
fn write_stock(lab: &Lab, name: &str, path: &str, content: &[u8], algorithm: Algorithm) {
    // Each prefix puts it one place further along the chain.
    write_stock_at(path.matches("INCREMENTAL.").count(), lab, name, (path, content), algorithm);
}

fn write_stock_at(place: usize, lab: &Lab, name: &str, file: (&str, &[u8]), algorithm: Algorithm) {
    let ((path, content), mut files) = (file, Vec::from(craft::key_files()));
    let start = |place: usize| format!("0/{:X}", 0x100_0028 + 8 * place);
    let mut label = craft::LABEL.replacen(&start(0), &start(place), 1);
    if let Some(parent) = place.checked_sub(1) {
        label += &format!("INCREMENTAL FROM LSN: {}\nINCREMENTAL FROM TLI: 1\n", start(parent));
    }
    files[1].1 = label.into();
    files.push((path, content.into()));
    lab.remove(name);
    for (path, content) in &files {
        let path = lab.path(name).join(path);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&path, content))
            .unwrap();
    }
    let files = files.iter().map(|(path, content)| listed(path, content, algorithm));
    let body = craft::manifest_body(&files.collect()).replace(&start(0), &start(place));
    fs::write(lab.path(name).join("backup_manifest"), craft::sealed_manifest(body.as_bytes()))
        .unwrap();
}

fn changes(truncation_blocks: u32, block: Option<(u32, &[u8])>) -> Vec<u8> {
    let blocks = block.iter().map(|(number, _)| BlockNumber(*number)).collect();
    [&Header { truncation_blocks, blocks }.encode()[..], block.map_or(&[][..], |(_, bytes)| bytes)]
        .concat()
}

#[test]
fn half_a_block_becomes_zeros_and_a_cut_off_one_stays_gone_by_every_method() {
    let (lab, old) = (Lab::new(), noise(1, 7 * BLOCK_BYTES / 2));
    let grown = [&old[..3 * BLOCK_BYTES], &[0; BLOCK_BYTES]].concat();
    write_stock(&lab, "full", TABLE, &old, Algorithm::Crc32c);
    for (blocks, expected) in [(4, &grown[..]), (2, &old[..2 * BLOCK_BYTES])] {
        write_stock(&lab, "next", CHANGES, &changes(blocks, None), Algorithm::Crc32c);
        for method in METHODS {
            lab.ok(&format!("combine full next -N -o out {method}"));
            assert!(
                fs::read(lab.path("out").join(TABLE)).unwrap() == expected,
                "{blocks} {method}"
            );
            lab.ok("verify out");
            lab.remove("out");
        }
    }
}

#[test]
fn a_changed_byte_of_either_layer_is_found_by_a_crc_and_by_a_sha() {
    let (lab, block) = (Lab::new(), noise(2, BLOCK_BYTES));
    for algorithm in [Algorithm::Crc32c, "SHA256".parse().unwrap()] {
        write_stock(&lab, "full", TABLE, &noise(1, 4 * BLOCK_BYTES), algorithm);
        write_stock(&lab, "next", CHANGES, &changes(4, Some((2, &block))), algorithm);
        for (backup, file, methods) in [("full", TABLE, &METHODS[..1]), ("next", CHANGES, &METHODS)]
        {
            flip(lab.path(backup).join(file), 9000);
            for method in methods {
                lab.run(&format!("combine full next -N -o out {method}")).fails(file);
            }
            flip(lab.path(backup).join(file), 9000);
        }
        lab.ok("combine full next -N -o out");
        lab.remove("out");
    }
}

#[test]
fn the_changes_of_one_file_are_not_the_parent_of_another() {
    let lab = Lab::new();
    write_stock(&lab, "full", TABLE, &noise(1, BLOCK_BYTES), Algorithm::Crc32c);
    write_stock(&lab, "next", CHANGES, &changes(1, None), Algorithm::Crc32c);
    let twice = "base/1/INCREMENTAL.INCREMENTAL.1000";
    write_stock(&lab, "last", twice, &changes(1, None), Algorithm::Crc32c);
    lab.run("combine full next last -N -o out").fails(CHANGES);
    lab.run("verify -n next").exits(0);
    lab.run("verify -n last").exits(1).says(CHANGES);
}

#[test]
fn a_file_that_a_middle_backup_lacks_is_not_taken_for_unchanged() {
    let (lab, table, crc) = (Lab::new(), noise(1, BLOCK_BYTES), Algorithm::Crc32c);
    write_stock(&lab, "full", TABLE, &table, crc);
    write_stock_at(2, &lab, "last", (CHANGES, &changes(1, None)), crc);
    write_stock_at(1, &lab, "next", (CHANGES, &changes(1, None)), crc);
    lab.ok("combine full next last -N -o whole");
    write_stock_at(1, &lab, "next", ("base/1/2000", &table), crc);
    lab.run("combine full next last -N -o out").fails("lacks that file");
}

#[test]
fn an_archive_that_unpacks_well_is_still_held_to_its_manifest() {
    let lab = Lab::new();
    craft::write_manifest(&lab.path("backup"), &[listed("file", b"right", Algorithm::Crc32c)]);
    for (content, status) in [(b"wrong", 1), (b"right", 0)] {
        let archive = craft::archive(&craft::member("file", b'0', content));
        fs::write(lab.path("backup/base.tar.gz"), craft::compressed(Codec::Gzip, &archive))
            .unwrap();
        assert_eq!(
            lab.run("verify backup --json").json()["problems"].as_array().unwrap().len(),
            status
        );
    }
}

fn edit_record(lab: &Lab, backup: &str, edit: impl FnOnce(&mut Value)) {
    let path = lab.path(backup).join("pbackup.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record.as_object_mut().unwrap().remove("checksum");
    edit(&mut record);
    fs::write(path, craft::sealed_record(&craft::record_body(&record))).unwrap();
}

/// Replaces text in the catalog, and returns its new digest.
fn edit_catalog(lab: &Lab, backup: &str, old: &str, new: &str, count: usize) -> Value {
    let (path, mut text) = (lab.path(backup).join("catalog.jsonl.zst"), String::new());
    compress::stream::decode(Codec::Zstd, &fs::read(&path).unwrap()[..])
        .unwrap()
        .read_to_string(&mut text)
        .unwrap();
    assert!(text.contains(old), "{old} is not in {text}");
    let stored = craft::compressed(Codec::Zstd, text.replacen(old, new, count).as_bytes());
    fs::write(path, &stored).unwrap();
    json!(Digest::of(&stored))
}

/// As a fault of a codec, of the filter or of memory would leave it: every frame is as it was written.
#[test]
fn a_piece_is_held_to_the_checksum_of_the_source_however_it_is_stored() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    let files =
        [("large", noise(1, 2 << 20)), ("small", noise(2, 50_000)), ("smaller", noise(3, 40_000))];
    files
        .iter()
        .for_each(|(name, content)| fs::write(lab.path("source").join(name), content).unwrap());
    for (codec, (name, content)) in ["none", "zstd"]
        .into_iter()
        .flat_map(|codec| files[..2].iter().map(move |file| (codec, file)))
    {
        // The entry's checksum alone, and then with its piece's.
        for count in [1, 2] {
            lab.remove("backup");
            lab.ok(&format!("take source -N -Z {codec} -o backup"));
            let [right, wrong] =
                [Crc::of(content), Crc(1)].map(|crc| format!("\"crc\":{}", json!(crc)));
            let digest = edit_catalog(&lab, "backup", &right, &wrong, count);
            edit_record(&lab, "backup", |record| record["catalog_sha256"] = digest);
            lab.run("combine backup -N -o out").fails(name);
        }
    }
}

#[test]
fn the_record_the_catalog_and_the_frames_each_have_their_own_checksum() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), noise(1, 100_000)).unwrap();
    lab.ok("take source -N -Z none -l nightly -o full");
    ["record", "catalog", "frame"].iter().for_each(|name| lab.copy("full", name));
    let record = fs::read_to_string(lab.path("full/pbackup.json")).unwrap();
    fs::write(lab.path("record/pbackup.json"), record.replace("nightly", "knightly")).unwrap();
    lab.run("verify record").fails("its checksum does not match");
    edit_catalog(&lab, "catalog", "\"file\",", "\"other\",", 1);
    lab.run("combine catalog -N -o out").fails("does not match its checksum");
    flip(lab.fullest_volume("frame"), 3);
    lab.run("verify frame").exits(1).says("the frame at offset");

    flip(lab.path("source/file"), 5);
    lab.ok("take source -N -i full -o next");
    let digest =
        edit_catalog(&lab, "next", "\"restored_size\":100000", "\"restored_size\":200000", 1);
    edit_record(&lab, "next", |record| record["catalog_sha256"] = digest);
    lab.run("combine full next -N -o out").fails("does not describe a file of 200000 bytes");
    lab.run("verify next").exits(1).says("does not describe a file of 200000 bytes");
}

#[test]
fn the_control_file_of_another_backup_is_refused() {
    let lab = Scenario::new().lab;
    let other = json!(Digest::of(b"another"));
    edit_record(&lab, "in/plain0/pg_wal/pbackup", |record| {
        record["origin"]["cluster"]["control_sha256"] = other
    });
    lab.run("verify in/plain0").exits(1).says("is that of another backup");
}

/// Otherwise damage that looks like the change would keep that block out of the backup.
#[test]
fn blocks_are_not_compared_with_a_damaged_parent() {
    let lab = Scenario::new().lab;
    lab.ok("combine in/striped0 -N -o parent -T @in/space=@space");
    let tree = Tree::of(lab.path("parent"));
    let table = tree
        .files()
        .find(|file| lab.path("parent").join(file).metadata().unwrap().len() > 4 << 20)
        .unwrap();
    fs::copy(lab.path("in/source").join(table), lab.path("parent").join(table)).unwrap();
    lab.run("take in/source -N -i parent -o next").fails("is damaged");
}

#[test]
fn archived_wal_is_held_to_both_checksums_in_its_name() {
    let lab = Scenario::new().lab;
    let wal = Tree::of(lab.path("in/source/pg_wal"));
    let name = wal.files().next().unwrap().to_str().unwrap();
    ["init repo", "init far"].iter().for_each(|line| drop(lab.ok(line)));
    lab.ok(&format!("wal-push --repo repo -Z none in/source/pg_wal/{name}"));
    let stored = lab.path("repo/wal").join(Tree::of(lab.path("repo/wal")).files().next().unwrap());
    let crc = || Crc::of(&fs::read(&stored).unwrap()).to_string();
    let right = crc();
    flip(&stored, 9000);
    lab.run("copy --repo repo --to far").exits(1).says("the checksum in its name");
    fs::rename(&stored, stored.to_str().unwrap().replace(&right, &crc())).unwrap();
    lab.run(&format!("wal-get --repo repo {name} out"))
        .exits(126)
        .says("the fingerprint in its name");
}

#[test]
fn a_manifest_that_cannot_be_read_is_not_called_damaged() {
    let lab = Lab::new();
    write_stock(&lab, "full", TABLE, &[], Algorithm::Crc32c);
    let failing = |call: blockio::Call<'_>| match call.operation {
        blockio::Operation::Read => Err(nix::errno::Errno::EIO.into()),
        _ => Ok(()),
    };
    let run = lab.run_with("info @full", failing).fails("backup_manifest\": Input/output error");
    assert!(!run.log.contains("damaged"), "{run:?}");
}
