//! `pbackup setup`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use testkit::{Cluster, Postgres, run};

use crate::support::{ObjectStore, Runner, Site, Tree, fill, program, touch, wait_until};

fn line(server: &Cluster, flags: &str) -> String {
    format!(
        "setup {} --repo a/pg --repo b/pg -U postgres --config pbackup.toml --unit-dir units {flags}",
        server.data_dir().display()
    )
}

const CLUSTER: &str = "--config pbackup.toml --cluster main";

#[test]
fn one_command_sets_a_server_up_and_a_second_run_changes_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (source, ourselves) = (&site.source, site.as_ourselves());
    fill(source);
    let own = "# Ours.\n[defaults]\nmax_age = '2d'  # at most\n";
    fs::write(site.lab.path("pbackup.toml"), own).unwrap();
    let started = source.sql("SELECT pg_postmaster_start_time()");
    let before = Tree::of(site.lab.path(""));
    ourselves
        .ok(&line(source, "--parity 1 -n"))
        .says("make a repository")
        .says("set archive_command")
        .says("take a backup");
    Tree::of(site.lab.path("")).assert_equals(&before, "a dry run");

    let first = ourselves.ok(&line(source, "--parity 1")).says("is set up");
    assert!(
        first.log.matches("warning").count() == 1 && first.log.contains("[shared-device]"),
        "{first:?}"
    );
    assert_eq!(source.sql("SELECT pg_postmaster_start_time()"), started);
    assert!(source.sql("SHOW archive_command").ends_with("pbackup.toml --cluster main %p"));
    assert_eq!(
        site.lab.path("a/pg/wal").metadata().unwrap().uid(),
        source.data_dir().metadata().unwrap().uid()
    );
    let text = fs::read_to_string(site.lab.path("pbackup.toml")).unwrap();
    assert!(text.starts_with(own) && !text.contains("max-age"), "{text}");
    for again in [line(source, "--parity 1"), format!("setup {CLUSTER} --unit-dir units")] {
        assert_eq!(ourselves.json(&again)["actions"], json!([]));
    }
    if let Some(analyze) = program("systemd-analyze") {
        let units = fs::read_dir(site.lab.path("units")).unwrap().map(|it| it.unwrap().path());
        run(Command::new(analyze).args(["verify", "--man=no"]).args(units));
    }

    touch(source);
    let unit = fs::read_to_string(site.lab.path("units/pbackup-backup@main.service")).unwrap();
    site.shell(
        &Vec::from_iter(unit.lines().filter_map(|it| it.strip_prefix("ExecStart=")))
            .join("\n")
            .replace("%i", "main"),
    );
    let backups = site.json(&format!("list {CLUSTER}"))["backups"].clone();
    assert!(
        backups[0]["compression"].as_str().unwrap().contains("columns")
            && backups[1]["incremental"] == true
    );
    site.note(source, "last");
    let restored = site.restore(&format!("latest {CLUSTER}"));
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.contents(), source.contents());

    ourselves.ok(&line(source, "--repo c/pg")).says("add ");
    assert_eq!(site.json(&format!("list {CLUSTER}"))["members"].as_array().unwrap().len(), 3);
    ["a", "b", "c"]
        .iter()
        .for_each(|it| fs::rename(site.lab.path(it), site.lab.path(format!("{it}-away"))).unwrap());
    ourselves.run(&line(source, "")).fails("Mount it");
}

#[test]
fn it_asks_for_a_restart_and_the_wal_before_that_is_no_gap() {
    for postgres in Postgres::all().first().into_iter().chain(&Postgres::newest()) {
        let site = Site::without_repository(postgres);
        let source = &site.source;
        source.set("archive_mode", "off");
        source.restart();
        for _ in 0..2 {
            site.run(&line(source, "")).exits(3).says("restart the server").says("[not-archiving]");
            assert_eq!((source.sql("SHOW archive_mode"), site.ids().len()), ("off".into(), 1));
            Site::commit(source, "early");
            source.sql("SELECT pg_switch_wal()");
        }
        source.restart();
        site.ok(&line(source, ""));
        assert_eq!(site.ok(&format!("check {CLUSTER}")).log, "");
        site.note(source, "late");
        let restored = site.restore(&format!("latest {CLUSTER}"));
        restored.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(Site::notes(&restored), "early early late");
    }
}

#[test]
fn another_tools_command_stays_unless_asked_and_patronis_settings_are_only_printed() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (source, theirs) = (&site.source, "true wal-g wal-push %p");
    source.set("archive_command", theirs);
    source.reload();
    site.run(&line(source, "")).exits(3).says("--replace-archive-command");
    let mark = source.data_dir().join("patroni.dynamic.json");
    fs::write(&mark, "{}").unwrap();
    site.run(&line(source, "--replace-archive-command"))
        .exits(3)
        .says("patronictl edit-config --force -p 'archive_command=");
    assert_eq!(source.sql("SHOW archive_command"), theirs);
    fs::remove_file(mark).unwrap();
    site.note(source, "elsewhere");
    site.note(source, "elsewhere");
    // Its first segment arrives only after the backup, as on a busy machine.
    let archiver = source.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'archiver'");
    let archiver = Pid::from_raw(archiver.parse().unwrap());
    kill(archiver, Signal::SIGSTOP).unwrap();
    let flags = format!("--replace-archive-command -h {}", source.socket_dir().display());
    std::thread::scope(|scope| {
        let setup = scope.spawn(|| site.ok(&line(source, &flags)));
        wait_until(|| setup.is_finished() || site.ids().len() == 2);
        std::thread::sleep(Duration::from_secs(1));
        kill(archiver, Signal::SIGCONT).unwrap();
    });
    site.ok(&format!("check {CLUSTER}"));
}

#[test]
fn a_copy_is_refused_and_a_replacement_without_the_configuration_is_told_and_mended() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    site.ok(&line(&site.source, ""));
    site.note(&site.source, "row");
    fs::rename(site.lab.path("pbackup.toml"), site.lab.path("lost.toml")).unwrap();
    let copy = site.restore("latest");
    copy.wait_for("SELECT NOT pg_is_in_recovery()");
    site.run(&line(&copy, "--config other.toml")).fails("restored copy");
    drop(copy);

    site.source.crash();
    fs::write(site.lab.path("pbackup.toml"), "[cluster.shop]\nsource = '/16/main'").unwrap();
    site.run("restore latest -N -o new --replace")
        .exits(3)
        .says("pbackup.toml")
        .says("[not-archiving]");
    let new = site.start("new");
    new.wait_for("SELECT NOT pg_is_in_recovery()");
    site.ok(&line(&new, "--config other.toml"));
    assert!(new.sql("SHOW archive_command").contains("other.toml"));

    new.sql("ALTER SYSTEM SET wal_level = minimal");
    site.run(&line(&new, "--config other.toml")).fails("minimal");
}

#[test]
fn a_second_run_keeps_another_step_of_the_command_and_a_key_that_is_kept_elsewhere() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (source, file) = (&site.source, site.lab.path("pbackup.toml"));
    site.ok(&line(source, ""));
    let both = format!("true %f && {}", source.sql("SHOW archive_command"));
    fs::write(&file, fs::read_to_string(&file).unwrap() + "typo = 'unclosed\n").unwrap();
    site.run(&line(source, "--config other.toml")).exits(3).says("--replace-archive-command");
    source.sql(&format!("ALTER SYSTEM SET archive_command = $${both}$$"));
    source.reload();
    fs::remove_file(&file).unwrap();
    site.run(&line(source, "--config other.toml")).exits(3).says("--replace-archive-command");
    std::os::unix::fs::symlink(".", site.lab.path("link")).unwrap();
    site.ok(&line(source, "--config link/pbackup.toml"));
    assert_eq!(source.sql("SHOW archive_command"), both);

    run(Command::new("age-keygen").arg("-o").arg(site.lab.path("new.key")));
    let owner = fs::metadata(source.data_dir()).unwrap().uid();
    std::os::unix::fs::chown(site.lab.path("new.key"), Some(owner), None).unwrap();
    let text = fs::read_to_string(&file).unwrap() + "identity = ['offline.key', 'new.key']\n";
    fs::write(&file, &text).unwrap();
    site.ok(&line(source, ""));
    assert_eq!(fs::read_to_string(&file).unwrap(), text);
}

#[test]
fn credentials_that_only_the_shell_has_do_not_become_an_archive_command() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let mut site = Site::without_repository(&postgres);
    site.lab.environment = ObjectStore::environment(store.port);
    let before = site.source.sql("SHOW archive_command");
    let line = line(&site.source, "--replace-archive-command").replace(
        "--repo a/pg --repo b/pg",
        &format!(
            "--repo s3://bucket/pg --storage s3://bucket,endpoint=http://127.0.0.1:{}",
            store.port
        ),
    );
    site.run(&line).exits(1).says("its own environment");
    assert_eq!(site.source.sql("SHOW archive_command"), before);
}

#[test]
fn a_mistake_is_refused_before_anything_is_changed() {
    let Some(postgres) = Postgres::newest() else { return };
    let (site, other) = (Site::without_repository(&postgres), Cluster::new(&postgres));
    let source = &site.source;
    let inside = format!("--repo {}/backups", source.data_dir().display());
    let elsewhere = format!("-h {} -p {}", other.socket_dir().display(), other.port());
    source.sql("CREATE ROLE plain LOGIN");
    for (flags, status, why) in [
        (&*inside, 1, "inside the source"),
        (&elsewhere, 1, "the server that has answered"),
        ("-U plain", 1, "superuser"),
        ("--cluster a/b", 2, "no name"),
        ("--parity 2", 2, "more members"),
        ("-d password=sesame", 2, ".pgpass"),
        ("--config /proc/pbackup.toml", 1, "cannot write"),
    ] {
        site.run(&line(source, flags)).exits(status).says(why);
        assert!(!site.lab.has("a") && !site.lab.has("pbackup.toml"), "{flags}");
    }
    site.ok(&line(source, ""));
    site.run(&line(&other, "")).fails("the repository is for");
    let second = line(&other, "").replace("/pg", "/second");
    site.run(&second).fails("another source");
    site.run(&format!("{second} --cluster second")).exits(3);
    assert_eq!(
        site.json("check --all --config pbackup.toml")["clusters"].as_array().unwrap().len(),
        2
    );
}
