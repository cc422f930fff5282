//! `wal-receive`: no commit that the server has acknowledged is lost.

mod copies;

use std::fs;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use testkit::{Cluster, Postgres};

use crate::support::{
    Lab, Mount, ObjectStore, Receiver, Runner, Site, files_like, flip, wait_until,
};

/// Its server has archiving off.
fn fed_by_receiver(postgres: &Postgres, members: &str) -> Site {
    let site = Site::without_repository(postgres);
    site.source.set("archive_mode", "off");
    site.source.restart();
    site.ok(&format!("init {members}"));
    site
}

fn make_synchronous(server: &Cluster) {
    server.set("synchronous_standby_names", "pbackup_wal_receive");
    server.reload();
    server.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE sync_state = 'sync'");
}

fn recovered(site: &Site, arguments: &str) -> Cluster {
    let server = site.restore(arguments);
    server.wait_for("SELECT NOT pg_is_in_recovery()");
    server
}

/// A socket directory that leads to the site's server for one connection, and then nowhere.
fn answering_once(site: &Site) -> String {
    let (directory, name) = (site.lab.path("once"), format!(".s.PGSQL.{}", site.source.port()));
    let (path, real) = (directory.join(&name), site.source.socket_dir().join(&name));
    fs::create_dir(&directory).unwrap();
    let listener = UnixListener::bind(&path).unwrap();
    for path in [&directory, &path] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    }
    std::thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, UnixStream::connect(real).unwrap());
        drop(listener);
        let relay = |mut from: &UnixStream, mut to: &UnixStream| {
            let _ = std::io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Both);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| relay(&client, &server));
            relay(&server, &client);
        });
    });
    directory.display().to_string()
}

fn logs(site: &Site, member: &str) -> Vec<PathBuf> {
    files_like(site.lab.path(format!("{member}/pg/receiving")), "0000")
}

/// Commits rows of some size until `end` has killed the server. Returns how many were acknowledged.
fn commit_until(server: &Cluster, end: impl FnOnce()) -> usize {
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let commit = "INSERT INTO log (note) SELECT string_agg(md5(g::text), '') FROM generate_series(1, 9000) g";
            let acknowledged = |_: &usize| server.try_sql(commit).is_ok() && !has_ended.load(Ordering::SeqCst);
            (0..).take_while(acknowledged).count()
        });
        server.wait_for("SELECT count(*) > 70 FROM log");
        end();
        has_ended.store(true, Ordering::SeqCst);
        client.join().unwrap()
    })
}

#[test]
fn every_acknowledged_commit_outlives_the_server_in_every_version() {
    for (index, postgres) in Postgres::all().iter().enumerate() {
        let site = fed_by_receiver(postgres, "a/pg b/pg");
        let (writing, reading) = match index % 2 {
            0 => (format!("--encrypt-to {}", site.lab.key("key")), "--identity key"),
            _ => (String::new(), ""),
        };
        let receiver = Receiver::start(&site, &[&site.source], &format!("--synchronous {writing}"));
        Site::commit(&site.source, "the secret word");
        site.source.sql("SELECT pg_switch_wal()");
        make_synchronous(&site.source);
        site.take(&site.source, &writing);
        let acknowledged = commit_until(&site.source, || site.source.crash());
        drop(receiver);
        assert_eq!(site.ok("check").log, "");
        let restored = recovered(&site, &format!("latest {reading}"));
        let found: usize = restored.sql("SELECT count(*) - 1 FROM log").parse().unwrap();
        assert!((acknowledged..=acknowledged + 2).contains(&found), "{found} of {acknowledged}");
    }
}

#[test]
fn what_it_has_reported_survives_a_power_cut_of_the_repository() {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new("xfs", 512)) else { return };
    testkit::give_to_server_user(&mount.path);
    let repo = format!("--repo {}/pg", mount.path.display());
    let site = fed_by_receiver(&postgres, &repo["--repo ".len()..]);
    let receiver = Receiver::start(&site, &[&site.source], &format!("--synchronous {repo}"));
    make_synchronous(&site.source);
    site.take(&site.source, &repo);
    (0..20).for_each(|_| Site::commit(&site.source, "row"));
    drop(receiver);
    mount.cut_power();
    assert_eq!(recovered(&site, &format!("latest {repo}")).sql("SELECT count(*) FROM log"), "20");
}

#[test]
fn it_lives_beside_wal_push_and_outlasts_restarts_and_a_failover() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    let mut receiver = Receiver::start(&site, &[primary, &standby], "");
    site.take(primary, "");
    site.note(primary, "one");
    primary.restart();
    site.note(primary, "two");
    Site::commit(primary, "three");
    receiver.wait_for(primary);
    assert_eq!(Site::notes(&recovered(&site, "latest")), "one two three");
    standby.wait_for_replay(primary);
    primary.crash();
    standby.promote();
    Site::commit(&standby, "four");
    let time = Site::now(&standby);
    Site::commit(&standby, "five");
    receiver.wait_for(&standby);
    assert_eq!(Site::notes(&recovered(&site, "latest")), "one two three four five");
    assert_eq!(
        Site::notes(&recovered(&site, &format!("latest --target-time {time}"))),
        "one two three four"
    );
    site.take(&standby, "-i latest");
    site.note(&standby, "six");
    receiver.stop().exits(0).says("trying again");
    ["check", "verify", "expire --keep-full 1", "check"].iter().for_each(|line| _ = site.ok(line));
}

#[test]
fn alone_it_follows_a_promotion_of_its_standby_and_brings_the_history() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let (primary, standby) = (&site.source, site.source.standby());
    let mut receiver = Receiver::start(&site, &[primary, &standby], "");
    site.take(primary, "");
    Site::commit(primary, "one");
    receiver.wait_for(primary);
    receiver.stop().exits(0);
    standby.wait_for_replay(primary);
    let mut command = site.command(&Receiver::line(&[&standby], "-q"));
    let mut follower = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    standby.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE flush_lsn IS NOT NULL");
    primary.crash();
    standby.promote();
    Site::commit(&standby, "two");
    standby.wait_for(
        "SELECT bool_or(flush_lsn >= pg_current_wal_flush_lsn()) FROM pg_stat_replication",
    );
    let (first, second) =
        (site.take(&standby, "-i latest"), site.json(&Lab::take_line(&standby, "-i latest")));
    assert!(second["incremental"] == true && !first.is_empty());
    assert_eq!(
        site.ok(&format!(
            "check -h {} -p {} -U postgres --max-wal-age 1h",
            standby.socket_dir().display(),
            standby.port()
        ))
        .log,
        ""
    );
    Site::commit(&standby, "three");
    standby.wait_for(
        "SELECT bool_or(flush_lsn >= pg_current_wal_flush_lsn()) FROM pg_stat_replication",
    );
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert_eq!(Site::notes(&recovered(&site, "latest-full")), "one two three");
    site.ok("expire --keep-full 1");
}

#[test]
fn a_damaged_log_is_read_from_another_member_or_refused_and_an_encrypted_one_shows_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut site = fed_by_receiver(&postgres, "a/pg b/pg");
    let key = format!("--encrypt-to {}", site.lab.key("key"));
    let receiver = Receiver::start(&site, &[&site.source], &format!("--synchronous {key}"));
    make_synchronous(&site.source);
    site.take(&site.source, &key);
    (0..9).for_each(|_| Site::commit(&site.source, "sesame"));
    receiver.stop().exits(0);
    let [a, b] = ["a", "b"].map(|member| logs(&site, member).pop().unwrap());
    assert!(!fs::read(&a).unwrap().windows(6).any(|it| it == b"sesame"));
    site.run(&Receiver::line(&[&site.source], "")).fails("--encrypt-to");
    site.lab.environment.push(("PBACKUP_IDENTITY", "key".into()));

    flip(&a, 500);
    assert_eq!(recovered(&site, "latest").sql("SELECT count(*) FROM log"), "9");
    flip(&b, 600);
    site.run("restore latest -o lacking").fails("it had more");
    site.lab.environment.clear();
    site.run("check").exits(1).says("it had more");
}

#[test]
fn wal_that_the_server_has_dropped_is_a_gap_and_the_stream_goes_on() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let receiver = Receiver::start(&site, &[&site.source], "");
    site.take(&site.source, "");
    receiver.stop().exits(0);
    site.source.set("max_slot_wal_keep_size", "0");
    site.source.set("wal_keep_size", "0");
    site.source.reload();
    for _ in 0..4 {
        Site::commit(&site.source, "row");
        site.source.sql("SELECT pg_switch_wal(); CHECKPOINT");
    }
    site.source.set("max_slot_wal_keep_size", "-1");
    site.source.reload();
    let receiver = Receiver::start(&site, &[&site.source], "");
    site.take(&site.source, "");
    receiver.stop().exits(3).says("[archive-gap]");
    site.run("check").exits(1).says("gap");
}

#[test]
fn it_goes_on_without_a_member_and_works_on_a_bucket_alone() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let mut site = fed_by_receiver(&postgres, "a/pg b/pg");
    site.lab.environment = ObjectStore::environment(store.port);
    let mut receiver = Receiver::start(&site, &[&site.source], "--synchronous");
    fs::rename(site.lab.path("b"), site.lab.path("away")).unwrap();
    site.source.sql("INSERT INTO log (note) VALUES ('one'); SELECT pg_switch_wal()");
    Site::commit(&site.source, "two");
    receiver.wait_for(&site.source);
    receiver.stop().exits(0).says("[member-absent]");
    site.source.sql(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active",
    );

    let repo = "--repo s3://bucket/pg";
    site.ok("init s3://bucket/pg");
    let receiver = Receiver::start(&site, &[&site.source], &format!("--synchronous {repo}"));
    make_synchronous(&site.source);
    site.take(&site.source, repo);
    ["three", "four"].iter().for_each(|note| Site::commit(&site.source, note));
    drop(receiver);
    wait_until(|| store.keys("pg%2Freceiving").len() > 1);
    let bindir = postgres.bindir().display();
    fs::write(site.lab.path("check.sql"), "SELECT string_agg(note, ' ' ORDER BY n) FROM log")
        .unwrap();
    site.ok(&format!("drill latest {repo} --target-end --sql check.sql --bindir {bindir}"))
        .says("one two three four");
}

#[test]
fn a_member_that_is_added_or_comes_back_gets_the_log_of_the_next_segment() {
    let Some(postgres) = Postgres::newest() else { return };
    for is_new in [true, false] {
        let site = fed_by_receiver(&postgres, if is_new { "a/pg" } else { "a/pg b/pg" });
        let [place, away] = ["b", "away"].map(|name| site.lab.path(name));
        if !is_new {
            fs::rename(&place, &away).unwrap();
        }
        let receiver = Receiver::start(&site, &[&site.source], "--synchronous");
        make_synchronous(&site.source);
        if is_new {
            site.ok("init b/pg --add-to a/pg");
        } else {
            fs::rename(&away, &place).unwrap();
        }
        site.take(&site.source, "--copies 2");
        Site::commit(&site.source, "confirmed");
        site.source.crash();
        drop(receiver);
        site.lab.remove("a");
        let restored = recovered(&site, "latest --repo b/pg --without @a/pg --accept-warnings all");
        assert_eq!(Site::notes(&restored), "confirmed");
    }
}

#[test]
fn the_log_of_a_receiver_that_has_stopped_outlives_its_disk() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let mut receiver = Receiver::start(&site, &[&site.source], "--synchronous");
    site.take(&site.source, "--parity 1");
    Site::commit(&site.source, "logged");
    receiver.wait_for(&site.source);
    receiver.stop().exits(0);
    for (lost, other) in [("a", "b"), ("b", "a")] {
        site.lab.remove(lost);
        site.ok(&format!("init {lost}/pg --add-to {other}/pg --without @{lost}/pg"));
        site.ok("repair");
    }
    assert_eq!(Site::notes(&recovered(&site, "latest")), "logged");
}

#[test]
fn mending_brings_a_members_shorter_log_up_to_date_once() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg");
    let mut receiver = Receiver::start(&site, &[&site.source], "--synchronous");
    let id = site.take(&site.source, "");
    Site::commit(&site.source, "one");
    receiver.wait_for(&site.source);
    site.ok("init b/pg --add-to a/pg");
    Site::commit(&site.source, "two");
    receiver.wait_for(&site.source);
    receiver.stop().exits(0);
    site.ok("check --mend");
    let mended = logs(&site, "b");
    site.ok("check --mend");
    assert_eq!(logs(&site, "b"), mended);
    site.lab.remove("a/pg/receiving");
    assert_eq!(Site::notes(&recovered(&site, &id)), "one two");
}

#[test]
fn after_a_failover_it_fetches_what_the_old_primary_had_not_archived() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    site.take(primary, "");
    site.note(primary, "archived");
    standby.sql("SELECT pg_create_physical_replication_slot('ours', true)");
    primary.set("archive_command", "false");
    primary.reload();
    primary.wait_for("SELECT current_setting('archive_command') = 'false'");
    for _ in 0..3 {
        primary.sql("INSERT INTO log (note) VALUES ('left'); SELECT pg_switch_wal()");
    }
    Site::commit(primary, "last");
    standby.wait_for_replay(primary);
    primary.crash();
    standby.promote();
    site.note(&standby, "new");
    Receiver::start(&site, &[&standby], "--slot ours").stop().exits(0);
    site.ok("check");
    assert_eq!(Site::notes(&recovered(&site, "latest")), "archived left left left last new");
}

#[test]
fn beside_wal_push_each_segment_is_stored_once() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let mut receiver = Receiver::start(&site, &[&site.source], "--synchronous");
    for _ in 0..6 {
        Site::commit(&site.source, "row");
        receiver.wait_for(&site.source);
        let segment = site.note(&site.source, "row");
        receiver.wait_for(&site.source);
        assert_eq!(site.stored(&segment).len(), 2, "one on each member");
    }
}

#[test]
fn it_makes_again_a_slot_that_was_idle_for_too_long_and_warns_of_a_star() {
    let Some(postgres) = Postgres::since(18).pop() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let source = &site.source;
    Receiver::start(&site, &[source], "").stop().exits(0);
    source.set("idle_replication_slot_timeout", "1s");
    source.reload();
    wait_until(|| {
        source
            .sql("CHECKPOINT; SELECT invalidation_reason FROM pg_replication_slots")
            .contains("idle")
    });
    source.set("synchronous_standby_names", "*");
    source.reload();
    source.wait_for("SELECT current_setting('synchronous_standby_names') = '*'");
    let receiver = Receiver::start(&site, &[source], "");
    Site::commit(source, "confirmed");
    receiver.stop().exits(0).says("in place of a standby");
}

#[test]
fn a_standby_that_is_behind_the_repository_can_shut_down() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let (primary, standby) = (&site.source, site.source.standby());
    Site::commit(primary, "both");
    standby.wait_for_replay(primary);
    standby.sql("ALTER SYSTEM SET primary_conninfo = ''");
    standby.reload();
    standby.wait_for("SELECT count(*) = 0 FROM pg_stat_wal_receiver");
    Site::commit(primary, "ahead");
    Receiver::start(&site, &[primary], "").stop().exits(0);
    let mut command = site.command(&Receiver::line(&[&standby], "--no-loop"));
    let follower = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    standby.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    standby.stop();
    assert!(
        String::from_utf8_lossy(&follower.wait_with_output().unwrap().stderr).contains("is behind")
    );
}

#[test]
fn commits_go_on_beside_a_member_that_hangs() {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new("xfs", 512)) else { return };
    testkit::give_to_server_user(&mount.path);
    let mut site = fed_by_receiver(&postgres, &format!("a/pg {}/pg", mount.path.display()));
    site.lab.environment.extend([
        ("PBACKUP_MEMBER_TIMEOUT", "4s".into()),
        ("TMPDIR", site.lab.path("").display().to_string()),
    ]);
    let receiver = Receiver::start(&site, &[&site.source], "--synchronous");
    make_synchronous(&site.source);
    site.take(&site.source, "");
    let frozen = mount.freeze();
    Site::commit(&site.source, "one");
    site.source.sql("SELECT pg_switch_wal()");
    Site::commit(&site.source, "two");
    drop(frozen);
    receiver.stop().exits(0).says("[member-absent]");
    assert_eq!(Site::notes(&recovered(&site, "latest")), "one two");
}
