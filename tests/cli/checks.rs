//! `check` and `verify` fail on what is broken, and only on that.

use std::fs;
use std::path::Path;
use std::process::Command;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Run, Runner, Site, file_of, fill, flip};

fn cut(path: impl AsRef<Path>, bytes: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
}

/// Finishes a segment without waiting for the archiver.
fn write_segment(server: &Cluster) {
    Site::commit(server, "unarchived");
    server.sql("SELECT pg_switch_wal()");
}

fn archive_with(server: &Cluster, command: &str) {
    server.set("archive_command", command);
    server.reload();
}

#[track_caller]
fn assert_healthy(site: &Site, line: &str) {
    for offset in ["+0", "+1h"] {
        assert_eq!(site.with_clock(offset, line).exits(0).log, "", "{line} at {offset}");
    }
}

#[test]
fn a_dead_archiver_shows_in_the_backup_of_a_standby_and_in_a_copy() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    let standby = site.source.standby();
    site.note(&site.source, "archived");
    standby.wait_for_replay(&site.source);
    site.take(&standby, "-N");
    site.ok("init far");
    site.ok("copy --to far");
    assert_healthy(&site, "check --max-age 26h");
    assert_healthy(&site, "check --max-age 26h --repo far");

    // Without a checkpoint, only what the standby has received tells.
    archive_with(&site.source, "true");
    (0..3).for_each(|_| write_segment(&site.source));
    standby.wait_for_replay(&site.source);
    site.take(&standby, "-N");
    site.ok("copy --to far");

    for line in ["check", "check --repo far"] {
        site.ok(line);
        site.with_clock("+1h", line).fails("archiving has stopped");
    }
}

#[test]
fn a_failing_archiver_needs_no_time_to_show() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.note(&site.source, "archived");
    archive_with(&site.source, "false");
    write_segment(&site.source);
    site.source.wait_for("SELECT failed_count > 0 FROM pg_stat_archiver");
    site.take(&site.source, "-N");
    site.run("check").fails("archiving has stopped");

    site.archive(&site.source);
    site.note(&site.source, "mended");
    assert_healthy(&site, "check");
}

#[test]
fn an_empty_archive_fails_only_if_the_server_was_to_fill_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.ok("init a/pg");
    let push = |repo| format!("true wal-push --repo {} %p", site.lab.path(repo).display());
    let variable =
        |repo| format!("PBACKUP_REPO={} true wal-push %p", site.lab.path(repo).display());
    let unknown = "true wal-push --repo $R %p".into();
    for command in ["true".into(), push("elsewhere"), variable("elsewhere"), unknown] {
        archive_with(&site.source, &command);
        site.take(&site.source, "-N");
        site.with_clock("+1h", "check").exits(0).says("[no-wal]");
    }
    archive_with(&site.source, &push("a/pg"));
    site.take(&site.source, "-N");
    assert_eq!(site.ok("check").log, "");
    site.with_clock("+1h", "check").fails("no WAL has arrived");
}

#[test]
fn a_standby_shows_an_empty_archive_to_be_wrong_only_once_a_segment_was_finished() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.ok("init a/pg");
    let member = site.lab.path("a/pg");
    archive_with(&site.source, &format!("true wal-push --repo {} %p", member.display()));
    let standby = site.source.standby();
    site.take(&standby, "-N");
    site.with_clock("+1h", "check").exits(0).says("[no-wal]");

    (0..2).for_each(|_| write_segment(&site.source));
    standby.wait_for_replay(&site.source);
    site.take(&standby, "-N");
    site.with_clock("+1h", "check").fails("no WAL has arrived");
}

#[test]
fn the_backup_of_a_standby_that_does_not_follow_is_as_old_as_its_data() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, primary) = (Lab::new(), Cluster::new(&postgres));
    primary.sql(
        "CREATE ROLE backup LOGIN REPLICATION;
         GRANT EXECUTE ON FUNCTION pg_backup_start(text, boolean), pg_backup_stop(boolean) TO backup",
    );
    let standby = primary.standby();
    standby.set("restore_command", "false");
    standby.reload();
    lab.ok("init repo");
    // Whether the age of a new backup counts from before its start: perhaps, and for certain.
    let lag_for = |role: &str| {
        let taken = lab.take(&standby, &format!("-N --repo repo {role}"));
        let started: jiff::Timestamp = taken["started"].as_str().unwrap().parse().unwrap();
        let before = jiff::Timestamp::now();
        let age = lab.json("check --repo repo")["age_seconds"].as_f64().unwrap();
        let since = [before, jiff::Timestamp::now()].map(|now| now.duration_since(started));
        (age > since[0].as_secs_f64(), age > since[1].as_secs_f64())
    };
    let lag = || lag_for("");
    primary.sql("CREATE TABLE t ()");
    standby.wait_for_replay(&primary);
    standby.wait_for("SELECT count(*) = 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'");
    assert!(!lag().1 && !lag_for("-U backup").1, "an idle standby is current");

    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    let lsn = primary.sql("DROP TABLE t; SELECT pg_current_wal_flush_lsn()");
    standby.wait_for(&format!("SELECT pg_last_wal_receive_lsn() >= '{lsn}'"));
    assert!(lag().0, "a paused one is stale");

    standby.sql("SELECT pg_wal_replay_resume()");
    standby.wait_for_replay(&primary);
    primary.stop();
    standby.wait_for("SELECT count(*) = 0 FROM pg_stat_wal_receiver");
    assert!(lag().0, "and so is one without its primary");
    assert!(lag_for("-U backup").0, "also for a role that does not see primary_conninfo");
}

#[test]
fn an_empty_unknown_or_truncated_file_is_found_and_never_copied() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    let names = ["empty", "unknown", "last"].map(|note| site.note(&site.source, note));
    site.ok("init far");
    site.ok("init other");
    site.ok("copy --to other");
    let [empty, unknown] = [0, 1].map(|at| site.stored(&names[at]));
    let in_other = |path: &Path| {
        site.lab.path("other").join(path.strip_prefix(site.lab.path("a/pg")).unwrap())
    };

    cut(in_other(&empty[0]), 0);
    site.run("check --repo other").fails("it is empty");
    site.ok("copy --to other").says("1 WAL file");
    fs::copy(in_other(&unknown[0]), in_other(&unknown[0]).with_extension("future")).unwrap();
    site.run("check --repo other").fails("does not know");
    site.run("copy --to other").fails("does not know");
    assert!(!site.run("verify --repo other").fails("does not know").log.contains("trouble"));
    fs::remove_file(in_other(&unknown[0]).with_extension("future")).unwrap();
    site.ok("verify --repo other");

    empty.iter().for_each(|path| cut(path, 0));
    unknown.iter().for_each(|path| fs::rename(path, path.with_extension("future")).unwrap());
    for line in ["check", "verify", "copy --to far"] {
        site.run(line).fails("it is empty").says("does not know");
    }
    assert_eq!(site.run("check --mend").exits(1).log.matches("it is empty").count(), empty.len());
    for (name, status) in names.iter().zip([1, 1, 0]) {
        site.run(&format!("wal-get --repo far {name} got")).exits(status);
    }
}

#[test]
fn a_truncated_partial_segment_is_found() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    Site::wait_for_archiver(&site.source);
    Site::commit(&site.source, "last");
    let name = site.source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())") + ".partial";
    site.lab.copy(site.source.data_dir().join("pg_wal").join(&name[..24]), &name);
    site.ok(&format!("wal-push {name}"));
    site.ok("check");

    site.stored(&name).iter().for_each(|path| cut(path, 100));

    site.run("check").fails(&name).says("is damaged");
}

#[test]
fn mending_goes_on_after_what_it_cannot_mend() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    let names = ["lost", "lacking", "flipped", "empty"].map(|note| site.note(&site.source, note));
    let [lost, lacking, flipped, empty] = names.each_ref().map(|name| site.stored(name));
    flip(&lost[0], 20);
    [&lost[1], &lacking[1]].iter().for_each(|path| fs::remove_file(path).unwrap());
    flip(&flipped[0], 20);
    cut(&empty[1], 0);

    let report = site.run("check --mend --json").exits(1).says(&names[0]).json();

    assert_eq!(report["wal_files"], 3, "{report}");
    assert!(!lost[1].exists());
    for copies in [lacking, flipped, empty] {
        assert_eq!(fs::read(&copies[0]).unwrap(), fs::read(&copies[1]).unwrap());
    }
}

#[test]
fn damaged_pages_in_the_newest_backup_fail_the_check() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    let file = source.data_dir().join(file_of(&source, "t"));
    source.stop();
    lab.ok("init repo");
    let take = format!("take {} -N --repo repo", source.data_dir().display());
    flip(&file, 5000);
    lab.run(&take).exits(3);
    lab.run("check --repo repo").fails("has damaged pages");
    lab.run("verify --repo repo").exits(3);

    flip(&file, 5000);
    lab.ok(&take);
    lab.ok("check --repo repo");
}

#[test]
fn an_archive_command_from_before_a_new_key_or_member_gets_a_warning() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let [old, new] = ["old", "new"].map(|name| site.lab.key(name));
    let take_with = |flags: String| {
        let (program, member) = (site.program(), site.lab.path("a/pg"));
        let push =
            format!("{} wal-push --repo '{}' {flags} %p", program.display(), member.display());
        archive_with(&site.source, &push);
        site.note(&site.source, "before");
        let id = site.take(&site.source, &format!("-N --copies 2 -l nightly {flags}"));
        site.note(&site.source, "after");
        id
    };
    let restore = |id: &str, flags: &str| {
        site.run(&format!("restore {id} -n -o out --identity old --identity new {flags}"))
    };
    let plain = take_with(String::new());
    restore(&plain, "--replace").exits(0);
    let first = take_with(format!("--encrypt-to {old}"));
    restore(&first, "--replace").exits(0);
    restore(&plain, "--replace").exits(3).says("lacks --encrypt-to").says("[not-archiving]");
    site.take(&site.source, &format!("-N --copies 2 --encrypt-to {old} --encrypt-to {new}"));
    restore(&first, "--replace").exits(0);
    let second = take_with(format!("--encrypt-to {new}"));
    restore(&first, "--replace").exits(3).says(&old).says("[old-key-needed]");
    restore(&first, "").exits(0);
    restore(&second, "--replace").exits(0);
    site.run(&format!("restore {first} -n -o out --identity old --replace --target-immediate"))
        .exits(3)
        .says("[old-key-needed]");

    let listed = site.ok("list").says(&old).says(&new).out;
    let row = listed.lines().find(|line| line.starts_with(&second)).unwrap();
    let row: Vec<_> = row.split_whitespace().rev().take(5).collect();
    assert_eq!(row, ["\"nightly\"", &format!("{}…", &new[..12]), "loss", "1", "2"], "{listed}");

    site.source.stop();
    // The mount point of a lost disk is still there.
    fs::rename(site.lab.path("a/pg"), site.lab.path("lost")).unwrap();
    fs::create_dir(site.lab.path("a/pg")).unwrap();
    site.ok("init c --add-to b/pg --without a/pg");
    restore(&second, "--replace --repo b/pg").exits(3).says("a/pg").says("[not-archiving]");
    let [lost, left] = ["a/pg", "b/pg"].map(|member| site.lab.path(member));
    let push = format!(
        "p wal-push --repo {} --repo {} --encrypt-to {new} %p",
        left.display(),
        lost.display()
    );
    let line = format!("restore {second} -n -o out --identity new --replace --repo b/pg --set");
    let output = site.command(&line).arg(format!("archive_command={push}")).output().unwrap();
    Run::of(&line, output).exits(0);
}

#[test]
fn verify_and_check_need_less_memory_than_a_segment_has() {
    let Some(postgres) = Postgres::newest() else { return };
    let lab = Lab::new();
    let source = Cluster::builder(&postgres).initdb_arg("--wal-segsize=128").start();
    let name = source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    source.stop();
    lab.ok("init repo");
    lab.ok(&format!("take {} -N -Z lz4 --repo repo", source.data_dir().display()));
    lab.ok(&format!("wal-push -Z lz4 --repo repo {}/pg_wal/{name}", source.data_dir().display()));
    let limited = |command: &str| {
        let line = format!("{command} --repo @repo");
        let mut limited = Command::new("prlimit");
        limited.arg(format!("--data={}", 110 << 20)).arg(env!("CARGO_BIN_EXE_pbackup"));
        Run::of(&line, limited.args(lab.words(&line)).output().unwrap())
    };
    limited("verify -j8").exits(0);
    limited("check --mend").exits(0);
    let get = format!("wal-get {name} @got");
    limited(&get).exits(126).says("a WAL segment needs 144 MiB");
    lab.ok(&format!("{get} --repo repo"));
    let original = source.data_dir().join("pg_wal").join(&name);
    assert!(fs::read(lab.path("got")).unwrap() == fs::read(original).unwrap());
}
