//! `take` exits with 0 only for a backup that is what it says, and otherwise changes nothing.

use std::io;

use blockio::{Call, Operation};
use serde_json::json;
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, Tree, Way, sample_tree};

fn lab_with_repository() -> Lab {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("init a b");
    lab
}

#[test]
fn copies_are_claimed_only_if_the_ancestors_have_them() {
    let lab = lab_with_repository();
    let thin = lab.json("take source --repo a")["id"].as_str().unwrap().to_owned();
    let child =
        lab.run(&format!("take source --repo a --copies 2 -i {thin} --json")).exits(3).json();
    assert!(child["warning_codes"].as_array().unwrap().contains(&json!("fewer-copies")));
    // Its parent has two now, but that one's parent has not.
    lab.ok("take source --repo a --copies 2 -i latest").says("Full backup").says("fewer copies");
    lab.ok("take source --repo a --copies 2 -i latest").says("Incremental backup");
    lab.remove("a");
    lab.ok("restore latest --repo b --without @a -o copy");
    Tree::of(lab.path("copy")).assert_equals(&Tree::of(lab.path("source")), "the restore");
}

#[test]
fn a_new_key_alone_restores_what_is_taken_with_it() {
    let lab = lab_with_repository();
    let (old, new) = (lab.key("old"), lab.key("new"));
    let first = lab.json(&format!("take source --repo a --encrypt-to {old}"));
    let take = |parent: &str| {
        lab.run(&format!(
            "take source --repo a --encrypt-to {new} --identity old --identity new -i {parent}"
        ))
    };
    take(first["id"].as_str().unwrap()).exits(3).says("[old-key-needed]");
    take("latest").exits(0).says("Full backup");
    take("latest").exits(0).says("Incremental backup");
    lab.ok("restore latest --repo a --identity new -o copy");
    Tree::of(lab.path("copy")).assert_equals(&Tree::of(lab.path("source")), "the restore");
}

#[test]
fn a_failed_take_neither_binds_nor_marks_the_repository() {
    let lab = lab_with_repository();
    let (before, take) = (
        Tree::of(lab.path("a")),
        format!("take @source --repo @a --encrypt-to {}", lab.key("key")),
    );
    lab.run(&format!("{take} -i nosuchid")).exits(1);
    for doomed in ["volume-", "pbackup.json"] {
        let hook = move |call: Call<'_>| match call.path.to_string_lossy().contains(doomed)
            && call.operation == Operation::Write
        {
            true => Err(io::Error::from_raw_os_error(nix::libc::EIO)),
            false => Ok(()),
        };
        lab.run_with(&take, hook).exits(1);
        Tree::of(lab.path("a")).assert_equals(&before, doomed);
    }
    sample_tree(&lab.path("other"));
    lab.ok("take other --repo a");
}

#[test]
fn an_encrypted_backup_does_not_stop_an_archiver_without_a_key() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.ok("init a/pg b/pg");
    // The first WAL comes during the backup, from a command that does not say what it runs.
    let (script, program) = (site.lab.path("archive"), site.program());
    std::fs::write(
        &script,
        format!("{} wal-push --repo {} $1", program.display(), site.lab.path("a/pg").display()),
    )
    .unwrap();
    site.source.set("archive_command", format!("sh {} %p", script.display()));
    site.source.reload();
    Site::commit(&site.source, "before");
    let flags = format!("-N --encrypt-to {}", site.lab.key("key"));
    site.ok(&Lab::take_line(&site.source, &flags)).says("[unencrypted]");
    assert!(!site.lab.has("a/pg/pbackup-encrypted"));
    site.note(&site.source, "after");
    assert_eq!(Site::notes(&site.restore("latest --identity @key")), "before after");
}

#[test]
fn an_encrypted_backup_leaves_the_repository_open_until_it_knows_where_the_wal_goes() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let flags = format!("-N --encrypt-to {}", site.lab.key("key"));
    let closes = |server: &Cluster, repository: &str| {
        site.ok(&format!("init {repository}"));
        site.ok(&Lab::take_line(server, &format!("{flags} --repo @{repository}")));
        let forgetful = Lab::take_line(server, &format!("-N --repo @{repository}"));
        site.run(&forgetful).fails("give --encrypt-to");
        site.lab.has(format!("{repository}/pbackup-encrypted"))
    };
    site.source.set(
        "archive_command",
        format!("until test -e {}; do sleep 0.1; done", site.lab.path("go").display()),
    );
    site.source.reload();
    let standby = site.source.standby();
    assert!(!closes(&site.source, "slow"));
    assert!(!closes(&standby, "standby"));
    std::fs::write(site.lab.path("go"), "").unwrap();
    site.note(&site.source, "elsewhere");
    assert!(closes(&site.source, "elsewhere"));
    site.ok(&Lab::take_line(&site.source, &format!("{flags} --repo @slow")));
    std::fs::remove_file(site.lab.path("slow/pbackup-encrypted")).unwrap();
    site.ok(&Lab::take_line(&site.source, "-N --repo @slow"));
}

#[test]
fn a_backup_without_wal_needs_that_in_its_repository() {
    let Some(postgres) = Postgres::newest() else { return };
    let (site, silent) = (Site::new(&postgres), Cluster::new(&postgres));
    site.ok("init elsewhere");
    site.ok("init unfed");
    for way in Way::BOTH {
        site.run(&way.line(&silent, "-N -X none --repo @unfed")).exits(3).says("[no-wal]");
        site.run(&way.line(&site.source, "-N -X none --repo @elsewhere")).exits(3).says("[no-wal]");
        site.ok(&way.line(&silent, &format!("-N -X none -o {way:?}"))).says("[no-wal]");
        Site::commit(&site.source, "x");
        assert_eq!(site.ok(&way.line(&site.source, "-N -X none")).log, "");
        assert_eq!(site.restore("latest").contents(), site.source.contents());
    }
    let standby = site.source.standby();
    for way in Way::BOTH {
        Site::commit(&site.source, "not archived");
        site.source.sql("CHECKPOINT");
        standby.wait_for_replay(&site.source);
        let id = site.json(&way.line(&standby, "-N -X none"))["id"].as_str().unwrap().to_owned();
        assert_eq!(site.restore(&id).contents(), site.source.contents());
    }
}
