//! Backups by earlier versions, which every later one must restore.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Postgres, run, skip};

use crate::support::{Lab, Tree, unpack_stored};

/// Every listed file has its checksum, and there are no others.
fn assert_files(lab: &Lab, name: &str, list: &str) {
    run(Command::new("sha256sum")
        .args(["--check", "--quiet"])
        .arg(lab.path(list))
        .current_dir(lab.path(name)));
    let listed = fs::read_to_string(lab.path(list)).unwrap();
    for file in Tree::of(lab.path(name)).without(&["backup_manifest", "pg_wal/pbackup"]).files() {
        assert!(listed.contains(&format!("  ./{}\n", file.display())), "{file:?} in {name}");
    }
}

#[test]
fn the_chains_of_format_1_are_intact_and_restore() {
    let lab = Lab::new();
    unpack_stored(&lab);
    let read = |name| fs::read_to_string(lab.path(name)).unwrap();
    let server = Postgres::since(17).into_iter().find(|postgres| postgres.major() == 17);
    for (format, old) in [
        ("striped", read("tablespace")),
        ("tar", read("tablespace")),
        ("plain", "@plain2-space".into()),
    ] {
        assert_eq!(lab.json(&format!("verify {format}2"))["backups"].as_array().unwrap().len(), 3);
        lab.ok(&format!("combine {format}2 -N -o restored -T {old}=@space"));
        assert_files(&lab, "restored", "cluster.sha256");
        if let Some(postgres) = &server {
            let values = "SELECT sum(id), (SELECT sum(id) FROM s) FROM t";
            assert_eq!(
                Cluster::start_on(postgres, lab.path("restored")).sql(values),
                read("values").trim()
            );
        } else {
            skip("starting the stored cluster needs PostgreSQL 17");
        }
        lab.remove("restored space");
    }

    lab.ok("verify files1");
    lab.ok("combine files1 -o restored");
    assert_files(&lab, "restored", "files.sha256");
    assert!(lab.path("restored/link").is_symlink() && lab.path("restored/empty").is_dir());
    // Their stored hashes still mean the same.
    assert_eq!(lab.json("take restored -i files1 -o files2")["bytes"], 12);
}
