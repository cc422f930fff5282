//! Backups that were made to do harm, with every checksum right.

use std::fs;
use std::os::unix::fs::symlink;

use compress::Codec;
use serde_json::{Value, json};

use crate::support::craft::{self, CONTENT, member};
use crate::support::{Lab, Run, Runner, Tree};

/// A lab with a directory `victim` beside the output, which nothing may touch.
fn lab() -> (Lab, String) {
    let lab = Lab::new();
    fs::create_dir(lab.path("victim")).unwrap();
    fs::write(lab.path("victim/kept"), "kept").unwrap();
    let victim = lab.path("victim").display().to_string();
    (lab, victim)
}

/// Combines `backup` into `out`. Nothing else in the lab may change, and a failure leaves no `out`.
#[track_caller]
fn combine(lab: &Lab) -> Run {
    lab.remove("out");
    let around = || {
        let mut tree = Tree::exactly(lab.path("")).without(&["out"]);
        tree.0.retain(|path, _| path != "");
        tree
    };
    let before = around();
    let run = lab.run("combine backup -N -o out");
    around().assert_equals(&before, "around the output");
    assert_eq!(lab.has("out"), run.status == 0, "{run:?}");
    run
}

fn data(path: &str, kind: impl Into<Value>) -> String {
    craft::entry("data", json!(path), kind.into())
}

fn write_striped(lab: &Lab, record: Value, lines: &[String]) {
    let catalog = craft::compressed(Codec::Zstd, (craft::volume("v") + &lines.concat()).as_bytes());
    craft::write_striped(&lab.path("backup"), record, &catalog);
}

fn write_tar(lab: &Lab, codec: Codec, members: &[u8], listed: &[Value]) {
    lab.remove("backup");
    craft::write_manifest(&lab.path("backup"), listed);
    let archive = craft::compressed(codec, &craft::archive(members));
    fs::write(lab.path(format!("backup/base.tar{}", codec.suffix())), archive).unwrap();
}

fn write_plain(lab: &Lab, listed: &[Value]) {
    lab.remove("backup");
    craft::write_manifest(&lab.path("backup"), listed);
    fs::create_dir(lab.path("backup/global")).unwrap();
    for (name, content) in craft::key_files() {
        fs::write(lab.path("backup").join(name), content).unwrap();
    }
}

#[test]
fn no_path_in_a_catalog_leads_outside() {
    let (lab, victim) = lab();
    write_striped(&lab, craft::record(), &[data("fine", "file")]);
    combine(&lab).exits(0);
    assert_eq!(fs::read(lab.path("out/fine")).unwrap(), CONTENT);

    let absolute = format!("{victim}/new");
    let paths =
        ["../victim/new", "a/../../victim/new", "..", ".", "a//b", &absolute].map(Value::from);
    for path in paths.into_iter().chain([json!({"hex": "2e2e2fff"})]) {
        for (area, kind) in [
            ("data", json!("file")),
            ("data", json!("directory")),
            ("data", json!({"symlink": "x"})),
            ("meta", json!("file")),
        ] {
            write_striped(&lab, craft::record(), &[craft::entry(area, path.clone(), kind)]);
            combine(&lab).fails("leads outside the backup");
        }
    }
}

#[test]
fn nothing_is_written_through_a_link_in_a_catalog() {
    let (lab, victim) = lab();
    let link = |path| data(path, json!({"symlink": victim}));
    write_striped(&lab, craft::record(), &[link("a")]);
    combine(&lab).exits(0);
    assert_eq!(lab.path("out/a").read_link().unwrap(), lab.path("victim"));

    let saved = craft::entry("meta", json!("saved-config/new"), json!("file"));
    for (lines, complaint) in [
        (vec![link("a"), data("a/new", "file")], "no directory"),
        (vec![link("a"), data("a/new", "directory")], "no directory"),
        (vec![link("a"), link("a/new")], "no directory"),
        (vec![link("a"), data("a", "directory")], "twice"),
        (vec![link("a"), data("a/", "directory")], "twice"),
        (vec![link(""), data("new", "file")], "leads outside"),
        // Saved configuration is written below `pg_wal`.
        (vec![link("pg_wal"), saved], "pg_wal"),
        (vec![data("a", json!({"tablespace": victim}))], "a link where none may be"),
    ] {
        write_striped(&lab, craft::record(), &lines);
        combine(&lab).fails(complaint);
    }
}

#[test]
fn a_cluster_holds_no_links_but_those_of_its_tablespaces() {
    let (lab, victim) = lab();
    for (path, kind) in
        [("pg_wal", "symlink"), ("pg_wal", "tablespace"), ("pg_tblspc/x", "tablespace")]
    {
        let lines = [data("pg_tblspc", "directory"), data(path, json!({kind: victim}))];
        write_striped(&lab, craft::cluster_record(), &lines);
        combine(&lab).fails("a link where none may be");
    }
    let mut two_faced = craft::cluster_record();
    two_faced["origin"]["kind"] = json!("directory");
    write_striped(&lab, two_faced, &[]);
    combine(&lab).fails("both a cluster and an ordinary directory");
}

#[test]
fn a_volume_lies_in_its_destination() {
    let (lab, victim) = lab();
    fs::write(lab.path("victim/v"), CONTENT).unwrap();
    for name in ["../victim/v", &format!("{victim}/v"), "./v", "..", ""] {
        let text = craft::volume(name) + &data("stolen", "file");
        let catalog = craft::compressed(Codec::Zstd, text.as_bytes());
        craft::write_striped(&lab.path("backup"), craft::record(), &catalog);
        combine(&lab).fails("no name for a volume");
    }
}

#[test]
fn no_path_in_a_manifest_leads_outside() {
    let (lab, victim) = lab();
    write_plain(&lab, &[]);
    combine(&lab).exits(0);
    for (key, path, complaint) in [
        ("Path", "../victim/kept", "has a part that is"),
        ("Path", "global/../../victim/kept", "has a part that is"),
        ("Path", &format!("{victim}/kept"), "is absolute"),
        ("Encoded-Path", "2e2e2f78", "has a part that is"),
    ] {
        let listed = [json!({key: path, "Size": 4})];
        write_plain(&lab, &listed);
        combine(&lab).fails(complaint);
        write_tar(&lab, Codec::None, &[], &listed);
        combine(&lab).fails(complaint);
    }
}

#[test]
fn a_link_in_a_plain_backup_is_not_followed() {
    let (lab, victim) = lab();
    for (target, listed) in [(victim.clone(), "link/kept"), (format!("{victim}/kept"), "link")] {
        write_plain(&lab, &[json!({"Path": listed, "Size": 4})]);
        symlink(target, lab.path("backup/link")).unwrap();
        combine(&lab).fails("it is missing");
    }
}

#[test]
fn no_member_of_an_archive_leads_outside() {
    let (lab, victim) = lab();
    let file = |name| member(name, b'0', CONTENT);
    let link = |name| member(name, b'2', victim.as_bytes());
    let absolute = format!("{victim}/new");
    for codec in [Codec::None, Codec::Zstd] {
        for (members, complaint) in [
            (file("../victim/new"), "leads outside"),
            (file("a/../../victim/new"), "leads outside"),
            (file(&absolute), "leads outside"),
            (member("../victim/new", b'5', b""), "leads outside"),
            (member("hard", b'1', b"../victim/kept"), "which PostgreSQL does not write"),
            ([file("a"), file("a/new")].concat(), "twice"),
            ([link("pg_tblspc/7"), file("pg_tblspc/7/new")].concat(), "add -T"),
            (member("tablespace_map", b'0', format!("7 {victim}\n").as_bytes()), "add -T"),
        ] {
            write_tar(&lab, codec, &members, &[]);
            combine(&lab).fails(complaint);
        }
        // Any other link is passed over, so what lies below it goes into a directory.
        write_tar(&lab, codec, &[link("a"), file("a/new")].concat(), &[]);
        combine(&lab).exits(0);
        assert!(!lab.path("out/a").is_symlink() && lab.has("out/a/new"));
    }
}

#[test]
fn a_few_compressed_bytes_cannot_stand_for_endless_work() {
    let (lab, _) = lab();
    let zstd = |bytes: &[u8]| craft::compressed(Codec::Zstd, bytes);
    // Each would decode to 10 GB or more.
    let lines = craft::volume("v").replace('\n', &(" ".repeat(500) + "\n")).repeat(4000);
    craft::write_striped(
        &lab.path("backup"),
        craft::record(),
        &zstd(lines.as_bytes()).repeat(2500),
    );
    combine(&lab).fails("times its size");

    for (kind, complaint) in [(b'0', "twice"), (b'2', "that the manifest does not list")] {
        write_tar(&lab, Codec::Zstd, &[], &[]);
        let members = zstd(&member("again", kind, b"").repeat(8000)).repeat(2500);
        fs::write(lab.path("backup/base.tar.zst"), members).unwrap();
        combine(&lab).fails(complaint);
    }
}

#[test]
fn a_record_beyond_its_limits_is_refused() {
    let (lab, _) = lab();
    let valid = craft::cluster_record();
    let times = |list: &str, count| json!(vec![&valid.pointer(list).unwrap()[0]; count]);
    let (destinations, ranges) = ("/destinations", "/origin/cluster/wal_ranges");
    for (field, value, complaint) in [
        (destinations, times(destinations, 1001), "more than 1000 items"),
        (ranges, times(ranges, 1001), "more than 1000 items"),
        ("/origin/alarms", json!(vec![""; 10_001]), "more than 10000 items"),
        ("/origin/label", json!("x".repeat(16 << 20)), "the limit for such a file is 16777216"),
        ("/origin/path", json!("x".repeat(4097)), "more than 4096 bytes"),
        ("/copies", json!(0), "copies does not fit"),
        ("/copies", json!(2), "copies does not fit"),
        ("/format", json!("\u{1b}[2J"), r"\u{1b}[2J"),
    ] {
        let mut record = valid.clone();
        *record.pointer_mut(field).unwrap() = value;
        write_striped(&lab, record, &[]);
        combine(&lab).fails(complaint);
    }
}
