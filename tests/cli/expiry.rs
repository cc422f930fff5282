//! `expire`: what it keeps, whom it waits for, and what is left when it is cut off.

use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Call, Operation};
use testkit::Postgres;

use crate::support::{Lab, Run, Runner, Site, Tree, file_of, fill, flip, once};

#[test]
fn it_keeps_whole_chains_their_wal_and_a_sound_backup_behind_a_damaged_one() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    fill(source);
    let mut segments = Vec::new();
    let ids = ["", "-i latest", "", "-i latest", ""].map(|flags| {
        let id = site.take(source, flags);
        segments.push(site.note(source, "x"));
        id
    });
    site.run("expire").exits(2);
    site.run(&format!("expire {}", ids[0])).fails("builds on it");
    assert_eq!(
        site.json("expire --keep-full 1 --keep-within 1h")["kept"].as_array().unwrap().len(),
        5
    );
    let (fresh, stale) =
        (site.lab.path("a/pg/wal/fresh.partial"), site.lab.path("a/pg/wal/stale.partial"));
    fs::write(&fresh, "").unwrap();
    fs::File::create(&stale).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let before = Tree::of(site.lab.path("a"));
    assert_eq!(site.json("expire --keep-full 1 -n")["kept"].as_array().unwrap().len(), 1);
    Tree::of(site.lab.path("a")).assert_equals(&before, "after a dry run");
    assert!(site.json("expire --keep-full 2")["wal_files"].as_u64().unwrap() > 0);
    assert_eq!(site.ids(), ids[2..]);
    assert_eq!([1, 2].map(|index| site.stored(&segments[index]).len()), [0, 2]);
    let start = &site.json(&format!("info {}", ids[2]))["cluster"]["start_lsn"];
    let first = source.sql(&format!("SELECT pg_walfile_name('{}')", start.as_str().unwrap()));
    assert_eq!((site.stored(&first).len(), fresh.exists(), stale.exists()), (2, true, false));
    assert_eq!(site.restore(&ids[2]).contents(), source.contents());

    flip(source.data_dir().join(file_of(source, "t")), 20_000);
    site.run(&Lab::take_line(source, "")).exits(3);
    site.ok("expire --keep-full 1");
    assert_eq!((site.ids().len(), &site.ids()[0]), (2, &ids[4]));
    site.run("verify").exits(3);
}

#[test]
fn a_backup_whose_wal_is_lost_does_not_count() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let whole = site.take(&site.source, "-N");
    let start = &site.json(&Lab::take_line(&site.source, "-N -X none"))["cluster"]["start_lsn"];
    let first = site.source.sql(&format!("SELECT pg_walfile_name('{}')", start.as_str().unwrap()));
    site.stored(&first).iter().for_each(|copy| fs::remove_file(copy).unwrap());
    site.ok("expire --keep-full 1");
    assert_eq!((site.ids().len(), &site.ids()[0]), (2, &whole));
}

#[test]
fn keep_within_keeps_the_backup_that_a_new_timeline_came_from() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let first = site.take(&site.source, "-N");
    site.note(&site.source, "abandoned");
    let abandoned = site.take(&site.source, "-N");
    site.source.stop();
    // Both backups are older than this moment.
    let since = std::time::Instant::now();
    let server = site.restore(&format!("{first} --target-immediate --archive-mode preserve"));
    server.wait_for("SELECT NOT pg_is_in_recovery()");
    site.note(&server, "new");
    let newest = site.take(&server, "-N");
    site.ok(&format!("expire --keep-within {}ms", since.elapsed().as_millis() + 1));
    assert_eq!(site.ids(), [first, abandoned, newest]);
}

/// Two chains of an ordinary directory, whose file says which backup it is in.
fn two_chains() -> Lab {
    let lab = Lab::in_memory();
    fs::create_dir(lab.path("source")).unwrap();
    lab.ok("init repo/a repo/b");
    for (index, flags) in ["", "-i latest", "-i latest", "", "-i latest"].iter().enumerate() {
        fs::write(lab.path("source/file"), [vec![index as u8], vec![7; 99_999]].concat()).unwrap();
        lab.ok(&format!("take source --repo repo/a {flags}"));
    }
    lab
}

#[test]
fn it_deletes_nothing_while_a_take_or_a_restore_runs_and_each_waits_for_the_other() {
    let lab = two_chains();
    for line in [
        "take @source --repo @repo/a -i latest",
        "restore latest --repo @repo/a -o @out",
        "verify --repo @repo/a",
    ] {
        let expire = Mutex::new(lab.command("expire --repo repo/b --keep-full 1 --wait 50ms"));
        let refuse = move || {
            drop(
                Run::of("expire", expire.lock().unwrap().output().unwrap())
                    .fails("nothing was deleted"),
            )
        };
        lab.run_with(line, once(|call| call.path.ends_with("catalog.jsonl.zst"), refuse)).exits(0);
    }
    for (running, operation, waiting) in [
        (
            "expire --repo @repo/a --keep-full 1",
            Operation::Remove,
            "take source --repo repo/b -i latest",
        ),
        (
            "restore latest --repo @repo/a -o @again",
            Operation::Write,
            "expire --repo repo/b --keep-full 1",
        ),
    ] {
        let (mut command, (sender, child)) = (lab.command(waiting), std::sync::mpsc::channel());
        command.stderr(std::process::Stdio::piped()).stdout(std::process::Stdio::null());
        let command = Mutex::new(command);
        let start = move || {
            let mut child = command.lock().unwrap().spawn().unwrap();
            let mut said = [0; 24];
            std::io::Read::read_exact(child.stderr.as_mut().unwrap(), &mut said).unwrap();
            assert_eq!(&said, b"pbackup: notice: waiting");
            sender.send(child).unwrap();
        };
        lab.run_with(running, once(move |call| call.operation == operation, start)).exits(0);
        assert!(child.recv().unwrap().wait().unwrap().success(), "{waiting}");
    }
    lab.ok("verify --repo repo/a");
}

#[test]
fn cut_off_at_any_step_it_leaves_only_backups_that_restore_and_the_next_run_ends_the_job() {
    let lab = two_chains();
    lab.copy("repo", "saved");
    let expire = "expire --repo @repo/a --keep-full 1";
    lab.run_here(expire).exits(0);
    let expected = Tree::of(lab.path("repo"));
    for last in 0.. {
        lab.remove("repo");
        lab.copy("saved", "repo");
        // From then on nothing reaches the disk, as after a kill.
        let removals = AtomicUsize::new(0);
        let cut = move |call: Call<'_>| match removals
            .fetch_add(usize::from(call.operation == Operation::Remove), Ordering::SeqCst)
            > last
        {
            true => Err(std::io::Error::from_raw_os_error(5)),
            false => Ok(()),
        };
        let status = lab.run_with(expire, cut).status;
        let listed = lab.run_here("list --repo @repo/a --json").exits(0).json();
        for backup in listed["backups"].as_array().unwrap() {
            lab.run_here(&format!(
                "restore {} --repo @repo/a -N -o @out",
                backup["id"].as_str().unwrap()
            ))
            .exits(0);
            assert_eq!(fs::read(lab.path("out/file")).unwrap()[1..], [7; 99_999], "step {last}");
            lab.remove("out");
        }
        lab.run_here(expire).exits(0);
        Tree::of(lab.path("repo")).assert_equals(&expected, &format!("step {last}"));
        if status == 0 {
            assert!(last > 20);
            break;
        }
    }
}

#[test]
fn it_spares_the_wal_of_a_server_that_is_restored_until_its_recovery_ends() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, expire) = (&site.source, "expire --keep-full 1");
    site.take(source, "-N");
    let segments = ["one", "two"].map(|note| site.note(source, note));
    let target = Site::now(source);
    site.note(source, "three");
    site.ok(&format!("restore latest -N -o later --target-time {target}"));
    site.take(source, "-N");
    site.note(source, "four");
    site.ok(expire).says("stays for the recovery of").says("later");
    assert_eq!(site.ids().len(), 1);

    let server = site.start("later");
    assert_eq!(Site::notes(&server), "one two");
    assert_eq!(site.ok(expire).log, "");
    assert!(segments.iter().all(|name| site.stored(name).is_empty()));
}

#[test]
fn a_server_holds_wal_from_where_it_fetches_and_not_once_it_has_caught_up_or_is_abandoned() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let segments = [(); 4].map(|()| site.note(&site.source, "x"));
    site.take(&site.source, "-N");
    Site::wait_for_archiver(&site.source);
    let get = |server: &str, name: &str| {
        site.shell(&format!("mkdir -p {server}/pg_wal"));
        site.run(&format!("wal-get {name} {server}/pg_wal/RECOVERYXLOG --ahead 0"))
    };
    let kept_after = |flags: &str| {
        site.ok(&format!("expire --keep-full 1 {flags}"));
        segments.iter().filter(|name| !site.stored(name).is_empty()).count()
    };
    for (server, name) in ["standby", "abandoned", "slow"].iter().zip(&segments[1..]) {
        get(server, name).exits(0);
    }
    assert_eq!(kept_after(""), 3);

    // One that has read ahead to the end may still pause, and go on later.
    site.shell("touch abandoned/recovery.signal standby/standby.signal");
    site.shell("echo 'primary_conninfo = host' > standby/postgresql.auto.conf");
    get("abandoned", "0000000100000000000000FF").exits(1);
    get("standby", "0000000100000000000000FF").exits(1);
    let before = Tree::exactly(site.lab.path("a"));
    get("standby", "0000000100000000000000FF").exits(1);
    Tree::exactly(site.lab.path("a")).assert_equals(&before, "after a miss");
    assert_eq!(kept_after(""), 2);

    site.shell(&format!("touch -d '25 hours ago' a/pg/pbackup-recovery.*.{}", segments[2]));
    assert_eq!((kept_after(""), kept_after("--ignore-recoveries")), (1, 0));
}

#[test]
fn a_standby_that_comes_back_to_the_archive_holds_its_wal_until_it_is_promoted() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, expire) = (&site.source, "expire --keep-full 1");
    site.take(source, "-N");
    site.note(source, "one");
    let standby = site.restore("latest --standby");
    standby.wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'RecoveryRetrieveRetryInterval'");
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    let segments = ["two", "three"].map(|note| site.note(source, note));
    site.take(source, "-N");
    site.ok(expire).says("stays for the recovery of");
    standby.sql("SELECT pg_wal_replay_resume()");
    standby.wait_for("SELECT count(*) = 3 FROM log");
    assert_eq!(standby.sql("SELECT pg_promote()"), "t");
    assert_eq!(Site::notes(&standby), "one two three");
    assert_eq!(site.ok(expire).log, "");
    assert!(site.stored(&segments[0]).is_empty());
}
