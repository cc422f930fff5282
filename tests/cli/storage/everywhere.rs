//! What holds on each kind of remote storage.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use testkit::{Cluster, Postgres};

use super::{assert_restores, for_server, lab_with};
use crate::support::{
    Kind, Lab, Mounted, Proxy, Runner, Site, Store, Tree, fill, has_fuse, noise, touch,
};

macro_rules! on_each {
    ($($test:ident),+) => {$(
        mod $test {
            #[test]
            fn on_s3() {
                super::Store::start(super::Kind::S3).iter().for_each(super::$test);
            }

            #[test]
            fn on_azure() {
                super::Store::start(super::Kind::Azure).iter().for_each(super::$test);
            }

            #[test]
            fn on_sftp() {
                super::Store::start(super::Kind::Sftp).iter().for_each(super::$test);
            }
        }
    )+};
}

on_each!(
    every_command_works_alone_and_beside_a_disk,
    an_outage_and_cut_connections_are_outlasted,
    a_server_archives_and_is_recovered,
    of_takes_that_start_together_one_wins
);

fn every_command_works_alone_and_beside_a_disk(store: &Store) {
    let (proxy, root) = (Proxy::switched(store.port(), |_| true), store.root());
    let lab = lab_with(store.environment(proxy.port));
    for number in 0..300 {
        fs::write(lab.path(format!("source/small-{number}")), noise(number, 50_000)).unwrap();
    }
    let key = lab.key("key");
    for (name, flags) in [("full", String::new()), ("sealed", format!("--encrypt-to {key}"))] {
        let stored = lab.json(&format!("take source {flags} -o {root}/new/{name}"))["stored_bytes"]
            .as_f64()
            .unwrap();
        let before = proxy.answered_bytes();
        assert_restores(&lab, &format!("{root}/new/{name} -j 16 --identity key"));
        let fetched = (proxy.answered_bytes() - before) as f64;
        assert!((0.9..1.05).contains(&(fetched / stored)), "{name}: {fetched} of {stored}");
    }
    lab.run(&format!("take source -o {root}/new/full")).fails("not empty");
    lab.run(&format!("take source -i {root}/new/full -o {root}/new/full/inner"))
        .exits(1)
        .says("inside");
    fs::write(lab.path("source/new"), "new").unwrap();
    lab.ok(&format!("take source -i {root}/new/full -o {root}/new/next -o disk"));
    assert_restores(&lab, &format!("{root}/new/next"));
    ["verify", "info"].iter().for_each(|command| _ = lab.ok(&format!("{command} disk")));
    lab.ok(&format!("combine disk -F striped -o {root}/joined"));
    if has_fuse() {
        let mounted = Mounted::new(&lab, &format!("{root}/joined mounted"));
        assert!(
            fs::read(lab.path("mounted/large")).unwrap()
                == fs::read(lab.path("source/large")).unwrap()
        );
        drop(mounted);
    }

    lab.ok(&format!("take source --parity 1 --resume --volume-size 4M -o a -o {root}/b -o c"));
    lab.remove("a");
    lab.ok(&format!("repair c --onto {root}/a"));
    lab.remove("c");
    lab.run(&format!("combine {root}/a -N -o healed")).exits(3);
    Tree::of(lab.path("healed")).assert_equals(&Tree::of(lab.path("source")), "healed");
    lab.ok(&format!("probe {root} --time 200ms"));
}

fn of_takes_that_start_together_one_wins(store: &Store) {
    let (lab, repo) = (lab_with(store.environment(store.port())), format!("{}/pg", store.root()));
    lab.ok(&format!("init {repo}"));
    for _ in 0..3 {
        let take = || lab.command(&format!("take source -q --exclude large --repo {repo}")).spawn();
        let ends = [take(), take(), take()].map(|it| it.unwrap().wait().unwrap().code());
        assert!(ends.contains(&Some(0)), "{ends:?}");
    }
    lab.ok(&format!("verify --repo {repo}"));
}

fn an_outage_and_cut_connections_are_outlasted(store: &Store) {
    let (moved, away) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(None::<Instant>)));
    let (own_moved, own_away, dice) =
        (Arc::clone(&moved), Arc::clone(&away), Mutex::new(fastrand::Rng::with_seed(1)));
    let proxy = Proxy::switched(store.port(), move |bytes| {
        let (before, mut away) =
            (own_moved.fetch_add(bytes, Ordering::SeqCst), own_away.lock().unwrap());
        // One cut in every 60 MB or so, beside the outage.
        let is_cut = before > 1 << 20 && dice.lock().unwrap().usize(..60 << 20) < bytes;
        !is_cut
            && (before < 8 << 20
                || away.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(8))
    });
    let (lab, repo) = (lab_with(store.environment(proxy.port)), format!("{}/pg", store.root()));
    lab.ok(&format!("init {repo}"));
    for line in ["take source", "combine latest -N -o restored"] {
        moved.store(0, Ordering::SeqCst);
        *away.lock().unwrap() = None;
        lab.ok(&format!("{line} --repo {repo}")).says("waiting for");
    }
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "restored");
}

fn a_server_archives_and_is_recovered(store: &Store) {
    let Some(postgres) = Postgres::newest() else { return };
    let away = Arc::new(OnceLock::<Instant>::new());
    let since = Arc::clone(&away);
    let proxy = Proxy::switched(store.port(), move |_| {
        since.get().is_none_or(|it| it.elapsed() > Duration::from_secs(8))
    });
    let (mut site, repo) = (Site::without_repository(&postgres), format!("{}/pg", store.root()));
    site.lab.environment = store.environment(proxy.port);
    let program = for_server(&site, &site.lab.environment);
    site.lab.environment.push(("PBACKUP_REPO", repo.clone()));
    site.ok(&format!("init {repo}"));
    let source = &site.source;
    source.set("archive_command", format!("{program} wal-push --repo {repo} %p"));
    source.reload();
    fill(source);
    for flags in ["", "", "-i latest"] {
        site.take(source, flags);
        touch(source);
    }
    site.note(source, "last");
    let expired = site.json("expire --keep-full 1");
    assert!(
        expired["kept"].as_array().unwrap().len() == 2 && expired["wal_files"].as_u64() > Some(0)
    );
    assert_eq!(site.json("list")["unfinished"], serde_json::json!([]));
    ["check", "verify", "find", "repair", "init home", "copy --to home"]
        .iter()
        .for_each(|line| _ = site.ok(line));
    site.ok(&format!("init {repo}-second"));
    site.ok(&format!("copy --repo home --to {repo}-second"));
    site.ok(&format!("drill latest --repo {repo}-second --bindir {}", postgres.bindir().display()));

    // The server starts while the store is away, with the command that `restore` has written.
    site.ok("restore latest -N -o restored");
    let path = site.lab.path("restored/postgresql.auto.conf");
    let settings = fs::read_to_string(&path).unwrap();
    let keys =
        site.lab.environment.iter().filter(|(name, _)| name.starts_with('A')).cloned().collect();
    let start = format!("restore_command = '{}", site.program().display());
    assert!(
        settings.contains(&start)
            && !settings.contains("dummy")
            && !settings.contains("AccountKey")
    );
    fs::write(
        &path,
        settings.replace(&start, &format!("restore_command = '{}", for_server(&site, &keys))),
    )
    .unwrap();
    away.set(Instant::now()).unwrap();
    assert_eq!(
        Cluster::start_on(&postgres, site.lab.path("restored")).contents(),
        source.contents()
    );
}

#[test]
fn a_wrong_address_is_named_before_anything_is_contacted() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    for line in ["take source -o", "list --repo", "verify", "init", "take source -o out -i"] {
        lab.run(&format!("{line} gs://bucket/pg")).exits(2).says("no storage of the kind \"gs\"");
        lab.run(&format!("{line} s3://bucket/../pg")).exits(2).says("s3://BUCKET/PREFIX");
        let mut command = lab.command(&format!("--log-file log {line}"));
        let refused = crate::support::Run::of(
            line,
            command.arg("sftp://user:sesame@host/pg").output().unwrap(),
        );
        assert!(!refused.exits(2).says("must not hold a password").log.contains("sesame"));
    }
    lab.run("list --repo x --log-file log --storage s3://bucket/pg,secret=sesame")
        .exits(2)
        .says("lock-for");
    assert!(!fs::read_to_string(lab.path("log")).unwrap().contains("sesame"));
    lab.run("wal-get --repo gs://bucket 000000010000000000000001 x").exits(126);
}
