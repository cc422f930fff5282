//! Backups that were damaged after they were taken.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Scenario, Tree, flip};

/// Damages `path` in each way in turn, calls `judge`, and repairs it. `other` is swapped in.
fn each_damage(path: &Path, others: &[PathBuf], judge: impl Fn(&str)) {
    let original = fs::read(path).unwrap();
    let (size, permissions) = (original.len() as u64, path.metadata().unwrap().permissions());
    let attempt = |what: String, damage: &dyn Fn()| {
        damage();
        judge(&format!("{path:?} {what}"));
        fs::write(path, &original).unwrap();
        fs::set_permissions(path, permissions.clone()).unwrap();
    };
    let resize = |bytes| File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
    for offset in
        [0, 130.min(size / 3), size / 2, size.saturating_sub(1)].into_iter().filter(|_| size > 0)
    {
        attempt(format!("flipped at {offset}"), &|| flip(path, offset));
    }
    for bytes in
        [0, size / 2, size.saturating_sub(1), size + 1].into_iter().filter(|bytes| *bytes != size)
    {
        attempt(format!("cut to {bytes}"), &|| resize(bytes));
    }
    attempt("deleted".into(), &|| fs::remove_file(path).unwrap());
    for other in others.iter().filter(|other| fs::read(other).is_ok_and(|bytes| bytes != original))
    {
        attempt(format!("swapped for {other:?}"), &|| {
            fs::write(path, fs::read(other).unwrap()).unwrap()
        });
    }
}

#[test]
fn verify_notices_any_damage_to_any_file_and_combine_never_blesses_it() {
    let scenario = Scenario::new();
    let lab = &scenario.lab;
    lab.run("take in/source -N -Z none --copies 2 -i in/striped0 -o in/copies1 -o in/copies1-more")
        .exits(3)
        .says("[fewer-copies]");
    lab.ok("take in/source -N -F tar -i in/tar0 -o in/bare1");
    lab.ok("take in/source -N -F tar -Z zstd:long -i in/tar0 -o in/long1");
    lab.ok("take in/source -N -F tar -Z gzip:1 -i in/tar0 -o in/gzip1");
    let chains: [(&str, &[&str]); 7] = [
        ("striped1", &["striped0", "striped0-more", "striped1", "striped1-more"]),
        ("plain1", &["plain0", "plain0-space", "plain1", "plain1-space"]),
        ("tar1", &["tar0", "tar1"]),
        ("copies1", &["copies1", "copies1-more"]),
        ("bare1", &["bare1"]),
        ("long1", &["long1"]),
        ("gzip1", &["gzip1"]),
    ];
    let directories: Vec<_> =
        chains.iter().flat_map(|chain| chain.1).map(|name| lab.path("in").join(name)).collect();
    for (newest, names) in chains {
        let newest = format!("in/{newest}");
        for directory in names.iter().map(|name| lab.path("in").join(name)) {
            let tree = Tree::of(&directory);
            let files: Vec<_> = tree.files().collect();
            for (index, file) in files.iter().enumerate() {
                // Its namesakes in other backups, and its neighbour in this one.
                let namesakes =
                    directories.iter().map(|other| other.join(file)).filter(|path| path.exists());
                let others: Vec<_> = namesakes
                    .take(4)
                    .chain([directory.join(files[(index + 1) % files.len()])])
                    .collect();
                each_damage(&directory.join(file), &others, |what| {
                    let run = lab.run_here(&format!("verify @{newest}"));
                    assert_eq!(run.status, 1, "{what}: {run:?}");
                    let restores = scenario.restores(&newest, what);
                    assert_eq!(
                        run.log.contains("can still be restored"),
                        restores,
                        "{what}: {run:?}"
                    );
                    assert!(restores || !newest.contains("copies"), "{what}: {run:?}");
                });
            }
        }
        lab.ok(&format!("verify {newest}"));
    }
}

#[test]
fn verify_notices_what_is_added_to_a_plain_backup_or_missing_from_its_tree() {
    let scenario = Scenario::new();
    let lab = &scenario.lab;
    fs::write(lab.path("in/plain0/global/stray"), "x").unwrap();
    lab.run("verify in/plain1").exits(1).says("\"global/stray\"");
    fs::remove_file(lab.path("in/plain0/global/stray")).unwrap();
    fs::remove_dir(lab.path("in/plain1/pg_wal/archive_status")).unwrap();
    lab.run("verify in/plain1").exits(1).says("\"pg_wal/archive_status\" is missing");
}

#[test]
fn verify_notices_damage_to_the_backups_of_pg_basebackup() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.stock(&source, "pg_basebackup -c fast -N -D plain");
    lab.stock(&source, "pg_basebackup -c fast -N -D tar -Ft -Z 1");
    for file in [
        "plain/backup_manifest",
        "plain/backup_label",
        "plain/global/pg_control",
        "plain/base/1/1259",
        "tar/backup_manifest",
    ] {
        let line = format!("verify @{}", file.split('/').next().unwrap());
        each_damage(&lab.path(file), &[], |what| {
            assert_ne!(lab.run_here(&line).status, 0, "{what}")
        });
    }
    for archive in ["tar/base.tar.gz", "tar/pg_wal.tar.gz"] {
        let bytes = fs::read(lab.path(archive)).unwrap();
        // Within a run of zeros, a flipped distance can decode to the same bytes.
        let mut test = Command::new("gzip");
        test.arg("-t").arg(lab.path(archive));
        for offset in bytes.len() as u64 / 2.. {
            flip(lab.path(archive), offset);
            if !test.output().unwrap().status.success() {
                break;
            }
        }
        lab.run("verify tar").exits(1);
        fs::write(lab.path(archive), &bytes[..bytes.len() - 5]).unwrap();
        lab.run("verify tar").exits(1);
        fs::remove_file(lab.path(archive)).unwrap();
        assert_ne!(lab.run("verify tar").status, 0);
        fs::write(lab.path(archive), bytes).unwrap();
    }
    lab.ok("verify plain tar");
}

#[test]
fn names_and_labels_stay_text() {
    let lab = Lab::new();
    let name = "a\u{1b}[2J\u{9b}\u{202e}\nb";
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source").join(name), "content").unwrap();
    lab.command("take source -o out -l")
        .arg("x\ny")
        .output()
        .map(|output| assert_eq!(output.status.code(), Some(2)))
        .unwrap();
    assert!(lab.command("take source -l \u{9b}1m -q -o").arg(name).status().unwrap().success());
    flip(lab.fullest_volume(name), 30);
    for line in ["info", "verify", "verify --json", "info --json", "combine -o restored"] {
        let run = crate::support::Run::of(line, lab.command(line).arg(name).output().unwrap());
        let said = format!("{}{}", run.out, run.log);
        assert!(
            said.contains("[2J")
                && !said.contains(['\u{1b}', '\u{9b}', '\u{202e}'])
                && !said.contains("\nb"),
            "{said:?}"
        );
        if line == "verify --json" {
            assert_eq!(run.json()["backups"][0]["affected_files"][0], name);
        }
    }
}
