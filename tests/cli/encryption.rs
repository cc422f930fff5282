//! Backups and WAL that are encrypted with age.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, Tree, fill, flip, sample_tree, touch};

const SECRET: &str = "a-secret-that-only-rows-hold";

fn holds(lab: &Lab, name: &str, text: &str) -> bool {
    Command::new("grep").args(["-rqaF", text]).arg(lab.path(name)).status().unwrap().success()
}

#[test]
fn a_repository_holds_no_plaintext_and_recovers_with_the_key() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (source, lab) = (&site.source, &site.lab);
    let (encrypt, _) = (format!("--encrypt-to {} -Z none", lab.key("key")), lab.key("other"));
    site.ok("init a/pg b/pg");
    source.set(
        "archive_command",
        format!(
            "{} wal-push --repo {} {encrypt} %p",
            site.program().display(),
            lab.path("a/pg").display()
        ),
    );
    source.reload();
    source.sql(&format!("ALTER SYSTEM SET application_name = '{SECRET}'"));
    fill(source);
    for flags in ["", "-i latest", "-i latest --changes hashes"] {
        site.note(source, SECRET);
        site.take(source, &format!("{flags} {encrypt}"));
        touch(source);
    }
    let segment = site.note(source, SECRET);
    assert!(!holds(lab, "a", SECRET) && !holds(lab, "b", SECRET));
    site.run(&Lab::take_line(source, "")).fails("--encrypt-to");
    ["list", "check", "info latest", "verify", "verify --identity key"]
        .into_iter()
        .for_each(|line| drop(site.ok(line)));

    site.run("restore latest -o x").fails("--identity");
    site.run("restore latest -o x --identity other").fails("key");
    site.run(&format!("wal-get {segment} x")).exits(126).says("--identity");
    site.run(&format!("wal-get {segment} x --identity other")).exits(126);
    assert!(!lab.has("x"));
    site.ok("restore latest -N -o restored --identity other --identity key");
    assert!(holds(lab, "restored/base", SECRET));
    assert_eq!(site.start("restored").contents(), source.contents());

    let stored = &site.stored(&segment)[0];
    testkit::run(
        Command::new("age")
            .args(["-d", "-i", "key", "-o", "segment"])
            .arg(stored)
            .current_dir(lab.path("")),
    );
    site.ok(&format!("wal-get {segment} got --identity key"));
    assert!(fs::read(lab.path("segment")).unwrap() == fs::read(lab.path("got")).unwrap());
}

#[test]
fn any_changed_byte_is_found_with_the_key_or_without() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    let keys = ["key", "spare"].map(|name| lab.key(name));
    lab.ok(&format!("take source -j 1 -o out --encrypt-to {} --encrypt-to {}", keys[0], keys[1]));
    lab.ok("combine out -o restored --identity spare");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "the restore");
    lab.ok("verify out").says("not decrypted");

    let volume = lab.fullest_volume("out");
    let (whole, name) = (fs::read(&volume).unwrap(), volume.file_name().unwrap().to_str().unwrap());
    for offset in [3, 50, 400, whole.len() / 2, whole.len() - 1] {
        flip(&volume, offset as u64);
        lab.run("verify out").exits(1).says(name);
        lab.run("verify out --identity key").exits(1).says(name);
        let combined = lab.run("combine out -o x --identity key");
        // The last chunk may hold only what a restore does not read: block hashes and tar's end.
        if combined.status == 0 {
            assert_eq!(offset, whole.len() - 1);
            Tree::of(lab.path("x")).assert_equals(&Tree::of(lab.path("source")), "the restore");
            lab.remove("x");
        } else {
            combined.exits(1).says(name);
            assert!(!lab.has("x"));
        }
        fs::write(&volume, &whole).unwrap();
    }
    let secret = fs::read_to_string(lab.path("key")).unwrap().lines().last().unwrap().to_owned();
    assert!(
        !lab.run(&format!("take source -o x --encrypt-to {secret}")).exits(2).log.contains(&secret)
    );
    lab.run(&format!("take source -o x -F plain --encrypt-to {}", keys[0]))
        .exits(2)
        .says("only the striped");
    assert!(!lab.run(&format!("verify out --identity {secret}")).exits(1).log.contains(&secret));
    lab.run("take source -i out -o x").fails("give --encrypt-to");
    lab.run("combine out -F striped -o s3://bucket/x --identity key").fails("give --encrypt-to");
    lab.ok("combine out -F striped -o clear --identity key").says("the output is not");
    lab.run("combine out -o x --identity out/pbackup.json").fails("pbackup.json");
}

#[test]
fn the_recipe_in_the_docs_restores_with_stock_age() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, &format!("-N -o mnt/a/mon -o mnt/b/mon --encrypt-to {}", lab.key("key.txt")));
    let block = |page: &str| {
        page.split("```bash\n").nth(1).unwrap().split("```").next().unwrap().to_owned()
    };
    let [recipe, decrypting] = [
        include_str!("../../docs/reference/format.md"),
        include_str!("../../docs/reference/encryption.md"),
    ]
    .map(block);
    let script = recipe
        .replace("zstd -dc \"$volume\" | tar -x -C unpacked", &decrypting)
        .replace("/mnt/", &format!("{}/", lab.path("mnt").display()));
    let path = format!("{}:{}", postgres.bindir().display(), std::env::var("PATH").unwrap());
    testkit::run(
        Command::new("bash")
            .args(["-euo", "pipefail", "-c", &script])
            .env("PATH", path)
            .current_dir(lab.path("")),
    );
    testkit::give_to_server_user(lab.path("unpacked"));
    assert_eq!(
        Cluster::start_on(&postgres, lab.path("unpacked/data")).contents(),
        source.contents()
    );
}
