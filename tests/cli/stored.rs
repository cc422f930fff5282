//! Backups by earlier versions, which every later one must restore.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Postgres, run, skip};

use crate::support::{
    Lab, Mounted, Runner, Site, Tree, files_like, has_fuse, unpack, unpack_stored,
};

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

/// A site with the files of `archive`, if there is a server of its cluster's version.
fn stored_site(archive: &[u8]) -> Option<Site> {
    let Some(postgres) = Postgres::since(17).into_iter().find(|postgres| postgres.major() == 17)
    else {
        skip("the stored cluster needs PostgreSQL 17");
        return None;
    };
    let site = Site::without_repository(&postgres);
    unpack(&site.lab, archive);
    testkit::give_to_server_user(site.lab.path(""));
    Some(site)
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

#[test]
fn a_repository_of_format_1_with_pages_and_encryption_recovers_and_takes_more() {
    let Some(mut site) = stored_site(include_bytes!("../stored/format-1-repository.tar.zst"))
    else {
        return;
    };
    let repo = "--repo a/pg --repo b/pg";
    let keyless = site.json(&format!("verify {repo}"));
    assert!(
        keyless["backups"].as_array().unwrap().len() == 4 && keyless["restorable"].is_null(),
        "{keyless}"
    );
    site.run(&format!("restore latest {repo} -o locked")).fails("--identity");
    site.lab.environment.push(("PBACKUP_IDENTITY", "key.txt".into()));
    assert_eq!(site.json(&format!("verify {repo}"))["restorable"], true);

    let recover = |backup: &str| {
        let server = site.restore(&format!("{backup} {repo}"));
        server.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(server.sql("SELECT sum(id) FROM t WHERE md5(id::text) = pad"), "200010000");
        (Site::notes(&server), server)
    };
    assert_eq!(recover("latest-full --target-name point").0, "0 1 2 3");
    let (notes, server) = recover("latest");
    assert_eq!(notes, "0 1 2 3 4");

    let take = Lab::take_line(&server, &format!("{repo} -N -i latest"));
    site.run(&take).fails("give --encrypt-to");
    let key = run(Command::new("age-keygen").arg("-y").arg(site.lab.path("key.txt")));
    let taken = site.json(&format!("{take} --accept-warnings not-archiving --encrypt-to {key}"));
    assert_eq!(taken["incremental"], true);
    assert_eq!(Site::notes(&site.restore(&format!("latest {repo} --target-immediate"))), notes);
}

#[test]
fn a_repository_of_format_2_with_columns_and_filtered_wal_recovers() {
    let Some(mut site) = stored_site(include_bytes!("../stored/format-2-repository.tar.zst"))
    else {
        return;
    };
    site.lab.environment.push(("PBACKUP_IDENTITY", "key.txt".into()));
    assert_eq!(site.json("verify --repo a/pg --repo b/pg")["restorable"], true);
    let kinds = fs::read_to_string(site.lab.path("kinds")).unwrap();
    for backup in ["latest-full", "latest"] {
        let server = site.restore(&format!("{backup} --repo a/pg --repo b/pg"));
        server.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(Site::notes(&server), "0 1 2 3 4");
        let values = "SELECT md5(string_agg(kinds::text, '' ORDER BY kinds)) FROM kinds";
        assert_eq!(server.sql(values), kinds.trim());
    }
}

#[test]
fn a_hold_a_hole_a_combined_backup_and_received_wal_are_read_through_the_stored_configuration() {
    let Some(site) = stored_site(include_bytes!("../stored/format-2-fleet.tar.zst")) else {
        return;
    };
    let cluster = "--config pbackup.toml --cluster main";
    site.ok(&format!("check {cluster} --prometheus")).says("pbackup_verify_ok{cluster=\"main\"} 1");
    site.ok(&format!("verify {cluster}"));
    let kept = site.json(&format!("expire {cluster}"))["kept"].clone();
    for (backup, notes) in
        [(kept[0].as_str().unwrap(), "held"), ("latest", "held expired received")]
    {
        let server = site.restore(&format!("{backup} {cluster}"));
        server.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(Site::notes(&server), notes);
    }
}

/// A take is only resumed where it began, and that was in the folder of the script.
fn readdress_interrupted_take(lab: &Lab) {
    let script = r#"
        begin=$(grep -l '"resume"' a/pg/backups/*/pbackup.begin)
        lines=$(head -n -1 "$begin" | sed "s|/tmp/stored[^/]*/stored|$PWD|")
        printf '%s\n  "checksum": "%.64s"}\n' "$lines" "$(sha256sum <<<"$lines")" >"$begin"
    "#;
    run(Command::new("bash").args(["-ec", script]).current_dir(lab.path("")));
}

#[test]
fn a_failover_a_given_up_timeline_and_a_drill_are_remembered_and_a_killed_take_goes_on() {
    let Some(mut site) = stored_site(include_bytes!("../stored/format-2-troubles.tar.zst")) else {
        return;
    };
    site.lab.environment.push(("PBACKUP_REPO", "a/pg".into()));
    site.shell("touch -d '1 hour ago' a/pg/.pbackup-lease.*");
    site.ok("check --prometheus").says("pbackup_drill_ok{cluster=\"a/pg\"} 1");
    let recover = |arguments: &str| {
        let server = site.restore(arguments);
        server.wait_for("SELECT NOT pg_is_in_recovery()");
        server
    };
    assert_eq!(Site::notes(&recover("latest --target-timeline 1")), "before streamed");
    let server = recover("latest");
    assert_eq!(Site::notes(&server), "before streamed after last");

    readdress_interrupted_take(&site.lab);
    let take = "-N --resume --accept-warnings not-archiving";
    let taken = site.json(&Lab::take_line(&server, take));
    assert!(taken["resumed_bytes"].as_u64() > Some(0), "{taken}");
    let resumed = recover(&format!("{} --target-immediate", taken["id"].as_str().unwrap()));
    assert_eq!(Site::notes(&resumed), Site::notes(&server));

    assert!(files_like(site.lab.path("a/pg"), ".pbackup-lease.take").is_empty());
    for (heard, notes) in [("now", 1), ("25 hours ago", 0)] {
        site.shell(&format!("touch -d '{heard}' a/pg/pbackup-recovery.*"));
        site.ok("expire --keep-full 1");
        assert_eq!(files_like(site.lab.path("a/pg"), "pbackup-recovery.").len(), notes);
    }
}

#[test]
fn a_directory_that_was_left_half_filled_is_still_pinned_and_goes_on() {
    let lab = Lab::new();
    unpack(&lab, include_bytes!("../stored/filling-1.tar.zst"));
    lab.run("list --repo repo").says("stays, with its parents and its WAL");
    if !has_fuse() {
        return;
    }
    let mounted = Mounted::new(&lab, "latest --repo repo shown --into real");
    mounted.wait_until_full();
    mounted.unmount();
    let mut expected: String = (1..=60_000).map(|number| format!("{number}\n")).collect();
    expected.replace_range(100_000..100_007, "written");
    assert!(fs::read_to_string(lab.path("real/numbers")).unwrap() == expected);
    assert_eq!(lab.ok("list --repo repo").log, "");
}

#[test]
fn a_resumed_backup_and_its_child_are_rebuilt_from_their_parity() {
    let lab = Lab::new();
    unpack(&lab, include_bytes!("../stored/format-2-parity.tar.zst"));
    let repo = "--repo a --repo b --repo c --identity key.txt";
    assert!(lab.json(&format!("list {repo}"))["backups"][0]["resumed_bytes"].as_u64() > Some(0));
    lab.ok(&format!("verify {repo}"));
    for member in ["a", "b", "c"] {
        fs::remove_dir_all(lab.path(member).join("backups")).unwrap();
        fs::create_dir(lab.path(member).join("backups")).unwrap();
        lab.run(&format!("restore latest {repo} -o restored")).exits(3);
        assert_files(&lab, "restored", "files.sha256");
        lab.remove("restored");
        lab.ok(&format!("repair {repo}"));
    }
}
