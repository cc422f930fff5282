//! How many requests the commands make that run often, or on many files.

use std::fs;
use std::process::Stdio;
use std::sync::{Arc, Mutex, mpsc};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::Postgres;

use crate::support::{Fault, ObjectStore, Proxy, Runner, Site};

#[test]
fn wal_push_makes_four_requests_a_segment_and_downloads_none() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let heads = Arc::new(Mutex::new(Vec::<String>::new()));
    let seen = Arc::clone(&heads);
    let proxy = Proxy::http(store.port, move |_, head| {
        seen.lock().unwrap().push(head.lines().next().unwrap().into());
        None
    });
    let mut site = Site::without_repository(&postgres);
    site.lab.environment = ObjectStore::environment(proxy.port);
    site.lab.environment.push(("PBACKUP_REPO", "s3://bucket/pg".into()));
    site.ok("init s3://bucket/pg");
    let promoted = site.source.standby();
    promoted.promote();
    // The test plays the archiver.
    for server in [&site.source, &promoted] {
        let names = [(); 7].map(|()| {
            Site::commit(server, "row");
            server.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)")
        });
        let push = |names: &[String], flags: &str| {
            for name in names {
                site.ok(&format!("wal-push {flags} {}/pg_wal/{name}", server.data_dir().display()));
            }
            std::mem::take(&mut *heads.lock().unwrap())
        };
        push(&names[..2], "--ahead 0");
        let alone = push(&names[2..3], "--ahead 0");
        assert!(alone.len() <= 4, "{alone:#?}");
        for name in &names[3..] {
            fs::write(server.data_dir().join(format!("pg_wal/archive_status/{name}.ready")), "")
                .unwrap();
        }
        let ahead = push(&names[3..], "");
        assert!(
            ahead.len() <= 16 && ahead.iter().all(|it| !it.starts_with("GET /bucket/")),
            "{ahead:#?}"
        );

        // What this host has not just written is read, and mended.
        let key = store.keys("pg%2Fwal").into_iter().find(|key| key.contains(&names[6])).unwrap();
        let length = store.length(&key);
        fs::write(site.lab.path("garbage"), vec![1; length]).unwrap();
        store.upload(&key, &site.lab.path("garbage"));
        push(&names[6..], "");
        site.ok(&format!("wal-get {} fetched", names[6]));
    }
    // What an earlier push has seen of the marks counts only while they are the same.
    store.request("PUT", "/pg/pbackup-encrypted").unwrap();
    Site::commit(&promoted, "row");
    let name = promoted.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)");
    let line = format!("wal-push {}/pg_wal/{name}", promoted.data_dir().display());
    site.run(&line).exits(1).says("encrypted");
    store.request("PUT", "/pg/pbackup-repository.json").unwrap();
    site.run(&line).exits(1).says("pbackup-repository.json");
}

#[test]
fn expire_removes_wal_in_batches_and_stops_between_them() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let mut site = Site::without_repository(&postgres);
    site.lab.environment = ObjectStore::environment(store.port);
    let program = super::for_server(&site, &site.lab.environment);
    site.ok("init s3://bucket/pg");
    site.source.stop();
    testkit::run(
        site.source
            .client("pg_resetwal")
            .args(["-l", "000000010000000400000000"])
            .arg(site.source.data_dir()),
    );
    site.source.start();
    site.source.set("archive_command", format!("{program} wal-push --repo s3://bucket/pg %p"));
    site.source.reload();
    site.take(&site.source, "--repo s3://bucket/pg");
    let name = site.note(&site.source, "row");
    let model = store.keys("pg%2Fwal").into_iter().find(|key| key.contains(&name)).unwrap();
    let rest = model.split_once(&name).unwrap().1;
    for group in ["0000000100000001", "0000000100000002", "0000000100000003"] {
        store.request("PUT", &format!("/pg/wal/{group}/{group}000000[00-99]{rest}")).unwrap();
    }
    let old =
        || store.keys("pg%2Fwal").iter().filter(|key| !key.contains("0000000100000004")).count();

    let (asked, has_asked) = mpsc::channel();
    let (signalled, is_signalled) = mpsc::channel::<()>();
    let is_signalled = Mutex::new(is_signalled);
    let proxy = Proxy::http(store.port, move |_, head| {
        if head.contains("?delete") && asked.send(()).is_ok() {
            let _ = is_signalled.lock().unwrap().recv();
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        None
    });
    site.lab.environment = ObjectStore::environment(proxy.port);
    let line = "expire --repo s3://bucket/pg --keep-full 1";
    let mut expire = site.command(line).stderr(Stdio::null()).spawn().unwrap();
    has_asked.recv_timeout(testkit::PATIENCE).unwrap();
    kill(Pid::from_raw(expire.id() as i32), Signal::SIGTERM).unwrap();
    drop((signalled, has_asked));
    assert!(!expire.wait().unwrap().success());
    assert_eq!(old(), 200);
    assert!(proxy.connections() < 100, "{}", proxy.connections());

    // Google's storage, for one, has not always had the call.
    let lacking = Fault::Reply(501, "<Error><Code>NotImplemented</Code></Error>");
    let proxy = Proxy::http(store.port, move |_, head| head.contains("?delete").then_some(lacking));
    site.lab.environment = ObjectStore::environment(proxy.port);
    assert!(site.json(line)["wal_files"].as_u64() >= Some(200));
    assert_eq!(old(), 0);
}
