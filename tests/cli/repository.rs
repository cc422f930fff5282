//! A repository's members, its source, and the two commands that a server runs.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::Call;
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, Tree, flip, once, sample_tree};

#[test]
fn an_absent_member_is_never_taken_for_an_empty_one() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, lab) = (&site.source, &site.lab);
    let spread = site.take(source, "");
    let mirrored = site.take(source, "--copies 2");
    let early = site.note(source, "early");
    // An unmounted disk leaves its empty mount point.
    fs::rename(lab.path("b/pg"), lab.path("b/away")).unwrap();
    fs::create_dir(lab.path("b/pg")).unwrap();

    site.note(source, "late");
    site.run("list").exits(3).says("(absent)").says("lacks 1 of its 2 destinations");
    site.run("check").exits(1).says("is absent");
    site.run("verify").exits(1).says("is absent");
    site.run("expire --keep-full 1").fails("nothing was deleted");
    site.run("restore latest -o x").fails("--without");
    site.run("init c/pg --add-to a/pg").fails("is absent");
    site.ok(&format!("wal-get {early} segment"));
    site.run("wal-get 00000009.history x").exits(126).says("is absent");
    site.run("wal-get 00000009.history x --without b/pg").exits(1);
    site.run("list --repo b/pg").fails("is no repository");
    site.run(&format!("drill latest --bindir {}", postgres.bindir().display()))
        .exits(3)
        .says("passed");
    assert_eq!(Site::notes(&site.restore("latest --without b/pg")), "early late");
    let taken = site.run(&Lab::take_line(source, "-i latest --copies 2 --json")).exits(3).json();
    assert_eq!(taken["destinations"].as_array().unwrap().len(), 1);
    assert_eq!(fs::read_dir(lab.path("b/pg")).unwrap().count(), 0);

    // Moved, it is found when named. Lost, it is replaced.
    Site::wait_for_archiver(source);
    site.ok("check --repo b/away --repo a/pg --mend");
    site.ok("init c/pg --add-to a/pg --without b/pg");
    site.note(source, "replaced");
    site.ok(&format!("expire {spread}"));
    site.ok("check --repo c/pg");
    assert_eq!(site.ids()[0], mirrored);
    assert_eq!(Site::notes(&site.restore("latest --repo c/pg")), "early late replaced");
}

#[test]
fn a_repository_is_for_one_source_and_one_take_at_a_time() {
    let lab = Lab::new();
    ["source", "other"].iter().for_each(|name| sample_tree(&lab.path(name)));
    lab.run("take source --repo a").fails("pbackup init");
    lab.ok("init a b");
    lab.run("init a").fails("already");
    lab.run("init source").fails("not empty");
    lab.run("take source --repo a -o c").exits(2);
    lab.run("take source --repo a -F tar").exits(2);
    lab.ok("take source --repo a -i latest").says("taking a full backup");
    lab.run("take other --repo b").fails("the repository is for the directory");
    let kind = |flags| lab.json(&format!("take source --repo b {flags}"))["incremental"].clone();
    assert_eq!(
        [
            kind("-i latest --full-every 1d"),
            kind("-i latest-full"),
            kind("-i latest --full-every 1ms")
        ],
        [true, true, false]
    );
    lab.ok("list --repo a").says("├ ").says("└ ");

    let second = std::sync::Mutex::new(lab.command("take source --repo b"));
    let refuse = move || {
        assert!(
            String::from_utf8_lossy(&second.lock().unwrap().output().unwrap().stderr)
                .contains("another `pbackup take`")
        )
    };
    lab.run_with(
        "take @source --repo @a",
        once(|call| call.path.ends_with("pbackup.begin"), refuse),
    )
    .exits(0);
    lab.ok("restore latest --repo a -o restored");
    Tree::exactly(lab.path("restored"))
        .assert_equals(&Tree::exactly(lab.path("source")), "the restore");
    lab.run("restore latest --repo a -o a/inside").fails("inside");
    lab.run("verify a").exits(2).says("is a repository");
    lab.ok("check --repo a --max-age 1h");
    lab.run("check --repo a --max-age 1ms").exits(1).says("the newest backup is");

    // A copy of one member does not reach into the original's other one.
    lab.copy("a", "copy");
    lab.run("expire --repo copy --keep-full 1").fails("this is a copy");
    let newest =
        lab.json("info latest --repo a")["destinations"][0]["path"].as_str().unwrap().to_owned();
    fs::remove_file(format!("{newest}/volume-0001.tar.zst")).unwrap();
    fs::remove_file(format!("{}/volume-0002.tar.zst", newest.replace("/a/", "/b/"))).unwrap();
    lab.ok("take source --repo a -i latest").says("is no usable parent");
}

#[test]
fn wal_push_takes_the_same_file_twice_and_nothing_else_under_its_name() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("archive_mode", "on").start());
    let switch = |server: &Cluster| {
        server.sql("SELECT pg_current_xact_id() \\g /dev/null\nSELECT pg_walfile_name(pg_switch_wal() - 1)")
    };
    let names = [(); 5].map(|()| switch(&source));
    source.stop();
    lab.copy(source.data_dir().join("pg_wal"), "wal");
    lab.ok("init a b");
    let push = |index: usize, flags: &str| {
        lab.run(&format!("wal-push --repo a wal/{} --json {flags}", names[index]))
    };
    assert_eq!(push(0, "--ahead 2 -Z gzip").exits(0).json()["ahead"], 2);
    assert!(push(2, "").exits(0).json()["stored_bytes"].is_null());
    push(3, "--ahead 0 -Z lz4").exits(0);
    push(4, "--ahead 0 -Z none").exits(0);
    for name in &names {
        lab.ok(&format!("wal-get --repo b {name} got"));
        assert!(
            fs::read(lab.path("got")).unwrap() == fs::read(lab.path("wal").join(name)).unwrap()
        );
    }

    let folder = lab.path("b/wal").join(&names[4][..16]);
    let stored = Tree::of(&folder).files().last().map(|name| folder.join(name)).unwrap();
    flip(&stored, 9000);
    assert!(
        push(4, "--ahead 0").exits(0).json()["stored_bytes"].is_u64(),
        "the damaged copy is replaced"
    );
    lab.ok("verify --repo a");
    flip(lab.path("wal").join(&names[0]), 500_000);
    push(0, "").fails("with other content");
    fs::copy(lab.path("wal").join(&names[1]), lab.path("wal/0000000100000000000000FF")).unwrap();
    lab.run("wal-push --repo a wal/0000000100000000000000FF").fails("not what its name says");
    let stranger = Cluster::builder(&postgres)
        .initdb_arg("--locale=C")
        .initdb_arg("--no-instructions")
        .start();
    let name = switch(&stranger);
    lab.run(&format!("wal-push --repo a {}/pg_wal/{name}", stranger.data_dir().display()))
        .fails("the repository is for the cluster");
    lab.run(&Lab::take_line(&stranger, "--repo a")).fails("the repository is for the cluster");

    // Whatever fails, a push that says it is done is, and a get never says that the file is not there.
    let (name, mut successes) = (&names[1], 0);
    for failing in 0.. {
        lab.remove("c d");
        lab.run_here("init @c @d").exits(0);
        let fail = || {
            let calls = AtomicUsize::new(0);
            move |_: Call<'_>| match calls.fetch_add(1, Ordering::SeqCst) == failing {
                true => Err(std::io::Error::from_raw_os_error(5)),
                false => Ok(()),
            }
        };
        let (line, get) = (
            format!("wal-push --repo @c @wal/{name} --ahead 0"),
            format!("wal-get --repo @c {name} @got"),
        );
        successes = if lab.run_with(&line, fail()).status == 0 { successes + 1 } else { 0 };
        if successes == 0 {
            lab.run_here(&line).exits(0);
        }
        assert!([0, 126].contains(&lab.run_with(&get, fail()).status), "call {failing}");
        lab.run_here(&get).exits(0);
        if successes == 30 {
            break;
        }
    }
}

#[test]
fn wal_get_says_1_only_for_a_file_that_is_not_in_the_archive() {
    let lab = Lab::new();
    lab.ok("init a");
    lab.run("wal-get --repo a 00000002.history x").exits(1).says("not in the archive");
    for line in [
        "wal-get",
        "wal-get --repo a %f x",
        "wal-get 00000002.history x",
        "wal-get --repo b 00000002.history x",
        "wal-gte a pg_wal/RECOVERYXLOG",
    ] {
        lab.run(line).exits(126);
    }
    lab.remove("a/wal");
    lab.run("wal-get --repo a 00000002.history x").exits(126);
}

#[test]
fn wal_get_keeps_a_bounded_spool_that_it_does_not_trust() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let names = [(); 9].map(|()| site.note(&site.source, "x"));
    site.ok("init pg_wal");
    fs::write(site.lab.path("pg_wal/RECOVERYXLOG.partial"), "left by a kill").unwrap();
    let get = |index: usize| {
        site.json(&format!("wal-get {} pg_wal/RECOVERYXLOG --ahead 4", names[index]))["was_ready"]
            == true
    };
    let spool = site.lab.path("pg_wal/pbackup-spool");
    let ready = || {
        Tree::of(&spool)
            .files()
            .filter(|name| !name.to_str().unwrap().ends_with("coming"))
            .map(|name| spool.join(name))
            .collect::<Vec<_>>()
    };
    assert!(!get(0));
    assert!(!site.lab.has("pg_wal/RECOVERYXLOG.partial"));
    while fs::read_dir(&spool)
        .unwrap()
        .filter(|file| file.as_ref().unwrap().file_name().len() > 40)
        .count()
        < 4
    {
        std::thread::yield_now();
    }
    assert_eq!(ready().len(), 4);
    flip(&ready()[1], 100);
    assert!(get(1) && !get(2));
    site.ok(&format!("wal-get {} expected", names[2]));
    assert!(
        fs::read(site.lab.path("expected")).unwrap()
            == fs::read(site.lab.path("pg_wal/RECOVERYXLOG")).unwrap()
    );
    site.run("wal-get 00000002.history pg_wal/RECOVERYHISTORY").exits(1);
    assert!(!spool.exists());
}

#[test]
fn check_tries_the_servers_archiving() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let check = format!(
        "check -h {} -p {} -U postgres",
        site.source.socket_dir().display(),
        site.source.port()
    );
    site.ok(&check).says("has just archived").says("no backup yet");
    site.run("check").exits(1).says("no backup");
    site.source.set("archive_command", "true");
    site.source.reload();
    site.source.restart();
    site.run(&format!("{check} --archive-wait 200ms")).exits(1).says("has not reached the archive");
}
