//! Nothing is deleted or overwritten without proof that it is kept elsewhere.

use std::fs;
use std::sync::Arc;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Run, Runner, Site, Tree, file_of, flip, noise, once};

/// Follows the advice of a refusal, and restores again.
fn push_and_restore(site: &Site, server: &Cluster, flags: &str) {
    let line = Site::over(server, &format!("latest {flags}"));
    let refusal = site.run(&line).fails("never archived");
    let files = refusal.log.lines().filter_map(|line| line.strip_prefix("  \""));
    for file in files {
        site.ok(&format!("wal-push {}", file.trim_end_matches('"')));
    }
    site.ok(&line);
    server.start();
}

#[test]
fn the_commits_of_a_standby_that_crashed_just_after_its_promotion_are_kept() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.source.sql("CREATE TABLE filler AS SELECT generate_series(1, 100000)");
    site.note(&site.source, "old");
    let heir = site.restore("latest --standby");
    heir.wait_for("SELECT count(*) = 1 FROM log");
    site.source.stop();
    heir.promote();
    Site::commit(&heir, "new");
    Site::wait_for_archiver(&heir);
    heir.crash();
    push_and_restore(&site, &heir, "--replace");
    assert_eq!(Site::notes(&heir), "old new");
}

#[test]
fn the_last_commits_of_a_cluster_that_was_promoted_before_it_archived_are_kept() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.source.set("archive_mode", "off");
    let server = site.source.standby();
    site.source.stop();
    server.promote();
    site.ok("init a/pg b/pg");
    site.archive(&server);
    server.set("archive_mode", "on");
    server.restart();
    site.take(&server, "");
    site.note(&server, "archived");
    Site::commit(&server, "last");
    server.crash();
    push_and_restore(&site, &server, "--replace");
    assert_eq!(Site::notes(&server), "archived last");
}

#[test]
fn a_segment_is_not_archived_just_because_the_archive_has_its_name() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.take(source, "");
    source.set("archive_command", "");
    source.restart();
    Site::commit(source, "shared");
    let name = source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let segment = source.data_dir().join("pg_wal").join(&name);
    // As a standby with archive_mode = always does when its own primary is promoted.
    site.ok(&format!("wal-push {}", segment.display()));
    source.sql("INSERT INTO log (note) VALUES ('only here'); SELECT pg_switch_wal()");
    source.crash();
    site.run(&Site::over(source, "latest --standby")).fails(&name);
    source.start();
    assert_eq!(Site::notes(source), "shared only here");
}

#[test]
fn wal_without_commits_and_that_of_a_copy_may_go() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.note(&site.source, "kept");
    let copy = site.restore("latest");
    Site::commit(&copy, "scratch");
    site.source.sql("BEGIN; INSERT INTO log (note) VALUES ('undone'); ROLLBACK; CHECKPOINT");
    for server in [&copy, &site.source] {
        server.crash();
        site.ok(&Site::over(server, "latest"));
        server.start();
        assert_eq!(Site::notes(server), "kept");
    }
}

#[test]
fn a_damaged_backup_overwrites_nothing() {
    for codec in ["none", "lz4", "zstd"] {
        let lab = Lab::new();
        fs::create_dir(lab.path("source")).unwrap();
        for (seed, name) in ["a", "b", "c"].into_iter().enumerate() {
            fs::write(lab.path("source").join(name), noise(seed as u64, 6_000_000)).unwrap();
        }
        lab.ok(&format!("take source -o backup -j1 -N -Z {codec}"));
        fs::write(lab.path("pbackup-links"), "outside the output").unwrap();
        lab.ok("restore backup -N -o copy");
        lab.ok("restore backup -N -o copy --delta");
        assert!(lab.has("pbackup-links"));
        flip(lab.fullest_volume("backup"), 100_000);
        lab.run("restore backup -o copy --delta -j1").fails("damaged");
        Tree::of(lab.path("copy")).assert_equals(&Tree::of(lab.path("source")), codec);
    }
}

#[test]
fn a_tablespace_that_another_cluster_uses_is_not_overwritten() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.tablespace(&source, "space");
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT 1");
    lab.take(&source, "-N -o backup");
    source.stop();
    lab.copy(source.data_dir(), "clone");
    source.start();
    source.sql("CREATE TABLE later TABLESPACE space AS SELECT 2; CHECKPOINT");
    let line = "restore backup -o clone --delta --original-tablespaces";
    lab.run(line).fails("belongs to the cluster");
    source.stop();
    lab.run(line).fails("belongs to the cluster");
    source.start();
    assert_eq!(source.sql("TABLE later"), "2");
}

#[test]
fn a_server_that_runs_inside_an_ordinary_directory_keeps_its_files() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.stop();
    fs::create_dir(lab.path("top")).unwrap();
    lab.copy(source.data_dir(), "top/db");
    lab.ok("take top -N -o backup");
    let inside = Cluster::start_on(&postgres, lab.path("top/db"));
    inside.sql("CREATE TABLE t AS SELECT 1; CHECKPOINT");
    std::os::unix::fs::symlink("top", lab.path("alias")).unwrap();
    for output in ["top", "alias"] {
        lab.run(&format!("restore backup -o {output} --delta")).fails("a server is running");
    }
    assert!(inside.data_dir().join(file_of(&inside, "t")).exists());
}

#[test]
fn a_backup_counts_for_retention_only_if_it_is_whole() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.sql("CREATE TABLE t AS SELECT 1");
    lab.ok("init repo");
    let take = || lab.take(&source, "-N --repo repo")["id"].as_str().unwrap().to_owned();
    let good = take();
    let harms: [fn(&std::path::Path); 3] = [
        |volume| fs::remove_file(volume).unwrap(),
        |volume| fs::write(volume, "short").unwrap(),
        |volume| fs::remove_file(volume.with_file_name("catalog.jsonl.zst")).unwrap(),
    ];
    for harm in harms {
        harm(&lab.fullest_volume(&format!("repo/backups/{}", take())));
        let kept = lab.run("expire --repo repo --keep-full 1 --json").json()["kept"].clone();
        assert!(kept.as_array().unwrap().contains(&good.as_str().into()), "{kept}");
    }
    lab.ok("expire --repo repo --unrestorable");
    assert_eq!(lab.json("list --repo repo")["backups"].as_array().unwrap().len(), 1);
    lab.assert_restores(&source, "latest --repo repo");
}

#[test]
fn after_a_lost_disk_the_backups_with_a_second_copy_stay() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let doubled = [site.take(&site.source, "--copies 2"), site.take(&site.source, "--copies 2")];
    site.take(&site.source, "");
    site.note(&site.source, "kept");
    site.lab.remove("b");
    site.ok("expire --without @b/pg --unrestorable");
    assert_eq!(site.ids(), doubled);
    assert_eq!(Site::notes(&site.restore(&format!("{} --without @b/pg", doubled[0]))), "kept");
}

#[test]
fn a_standby_keeps_the_commits_of_a_primary_that_is_being_replaced() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let id = site.take(&site.source, "");
    let standby = site.source.standby();
    standby.set("archive_mode", "off");
    Site::commit(&site.source, "streamed");
    standby.wait_for_replay(&site.source);
    site.source.crash();
    standby.stop();
    site.run(&Site::over(&standby, "latest --replace -n")).fails("never archived");
    standby.set("archive_mode", "always");
    site.ok(&Site::over(&standby, "latest --standby -n"));
    let mut lone = site.command(&Site::over(&standby, &format!("@a/pg/backups/{id} --replace -n")));
    let lone = lone.env_remove("PBACKUP_REPO").output().unwrap();
    Run::of("restore of a lone backup", lone).fails("never archived");
    push_and_restore(&site, &standby, "--replace");
    assert_eq!(Site::notes(&standby), "streamed");
}

#[test]
fn a_server_that_starts_while_the_backup_is_checked_keeps_its_files() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
    source.sql("CREATE TABLE t AS SELECT 1 AS i");
    lab.take(&source, "-N -Z none -o backup");
    source.stop();
    // The threads of the check read it, after the one that plans has.
    let (server, planner) = (Arc::clone(&source), std::thread::current().id());
    let is_checking = move |call: &blockio::Call<'_>| {
        call.operation == blockio::Operation::Read && std::thread::current().id() != planner
    };
    let work = move || {
        server.start();
        server.sql("INSERT INTO t VALUES (2)");
        server.stop();
    };
    lab.run_with(&Site::over(&source, "@backup -j2"), once(is_checking, work))
        .fails("a server was started");
    source.start();
    assert_eq!(source.sql("SELECT sum(i) FROM t"), "3");
}

#[test]
fn wal_without_a_backup_and_a_backup_whose_wal_may_still_come_are_kept() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let first = site.note(&site.source, "old");
    let heir = site.source.standby();
    site.source.stop();
    heir.promote();
    site.note(&heir, "new");
    site.ok("expire --keep-within 1ms");
    assert_eq!(site.stored(&first).len(), 2);

    site.ok("init other");
    site.take(&heir, "--repo @other -X none --accept-warnings no-wal");
    assert_eq!(
        site.json("expire --repo @other --unrestorable")["kept"].as_array().unwrap().len(),
        1
    );
}

#[test]
fn a_partial_segment_stays_until_a_longer_one_is_in_its_place() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let mut name = String::new();
    for note in ["short", "long"] {
        Site::commit(&site.source, note);
        name = site.source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        fs::create_dir(site.lab.path(note)).unwrap();
        site.lab.copy(
            site.source.data_dir().join("pg_wal").join(&name),
            &format!("{note}/{name}.partial"),
        );
    }
    let push = |which: &str| format!("wal-push --repo @a/pg @{which}/{name}.partial");
    site.ok(&push("short"));
    for (step, kept) in [(Operation::Write, "short"), (Operation::Remove, "short long")] {
        let fail = move |call: Call<'_>| match call.operation == step {
            true => Err(std::io::Error::from_raw_os_error(5)),
            false => Ok(()),
        };
        site.lab.run_with(&push("long"), fail).exits(1);
        assert_eq!(Site::notes(&site.restore("latest")), kept);
    }
    site.ok("check --mend");
    site.ok("init far");
    site.ok("copy --to far");
    assert_eq!(Site::notes(&site.restore("latest --repo @far")), "short long");
    site.ok(&push("long"));
    site.ok(&push("short")).says("[partial-kept]");
    assert_eq!(Site::notes(&site.restore("latest")), "short long");
}

#[test]
fn what_was_given_up_never_takes_the_last_backup_of_a_copy_along() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let trial = site.source.standby();
    trial.promote();
    site.take(&trial, "");
    site.note(&site.source, "production");
    site.ok("init far");
    site.ok("copy --to far");
    site.run("expire --timeline 2").exits(3);
    site.note(&trial, "it lives after all");
    site.ok("copy --to far");
    site.ok("expire --repo @far --keep-full 1");
    assert_eq!(Site::notes(&site.restore("latest --repo @far --target-timeline 1")), "production");
}

#[test]
fn a_standby_keeps_what_it_streamed_from_a_primary_that_never_archived() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.ok("init a/pg b/pg");
    let standby = site.source.standby();
    site.run(&Lab::take_line(&site.source, "--accept-warnings all")).exits(0);
    Site::commit(&site.source, "streamed");
    site.source.sql("SELECT pg_switch_wal(); CHECKPOINT");
    standby.wait_for_replay(&site.source);
    site.source.crash();
    standby.crash();
    fs::remove_file(standby.data_dir().join("postmaster.pid")).ok();
    push_and_restore(&site, &standby, "--replace");
    assert_eq!(Site::notes(&standby), "streamed");
}
