//! Backups that keys cannot delete, with the policies of the manual.

use std::fs;
use std::sync::mpsc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use testkit::Postgres;

use super::{assert_restores, for_server, lab_with, policy};
use crate::support::{Fault, ObjectStore, Proxy, Runner, Site, fill, touch, wait_until};

const REPO: &str = "--repo s3://locked/pg";

/// The keys of the versions that are neither leases nor hidden.
fn stored_keys(store: &ObjectStore) -> Vec<String> {
    let keys = store.versions("Version").into_iter().map(|(key, _)| key);
    keys.filter(|key| !key.contains("-lease.")).collect()
}

#[test]
fn keys_that_cannot_delete_archive_and_take_and_expire_leaves_what_is_locked() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let mut site = Site::without_repository(&postgres);
    let [writer, reader, cleaner] =
        ["Back up", "Restore", "Expire"].map(|job| store.limited_to(&policy(job)));
    let archive = |site: &Site, lock: &str| {
        site.source.set(
            "archive_command",
            format!("{} wal-push {REPO} {lock} %p", for_server(site, &writer)),
        );
        site.source.reload();
    };
    site.lab.environment = writer.clone();
    site.ok("init s3://locked/pg");
    fill(&site.source);
    let brief = "--storage s3://locked,lock-for=3s";
    archive(&site, brief);
    let free = site.take(&site.source, &format!("{REPO} {brief}"));
    site.note(&site.source, "free");
    let ends = Timestamp::now() + SignedDuration::from_secs(5);
    let long = "--storage s3://locked,lock-for=30d";
    archive(&site, long);
    let held = site.note(&site.source, "locked");
    let ids = [(); 2].map(|()| {
        touch(&site.source);
        site.take(&site.source, &format!("{REPO} {long}"))
    });
    site.note(&site.source, "last");
    wait_until(|| Timestamp::now() > ends);
    site.run(&format!("expire {REPO} --keep-full 1")).fails("the store refuses");

    site.lab.environment = cleaner;
    let (before, dry) =
        (stored_keys(&store), site.json(&format!("expire {REPO} --keep-full 1 -n")));
    assert_eq!(stored_keys(&store), before);
    let run = site
        .ok(&format!("expire {REPO} --keep-full 1 --json"))
        .says("stays, because it is locked until")
        .says("Object Lock keeps");
    for expired in [dry, run.json()] {
        assert_eq!(
            (&expired["removed"], &expired["locked"], &expired["kept"]),
            (&json!([free]), &json!([ids[0]]), &json!(ids))
        );
        assert!(
            expired["wal_files"].as_u64() > Some(0)
                && expired["locked_wal_files"].as_u64() > Some(0)
        );
    }
    let left = stored_keys(&store);
    assert!(
        left.iter().all(|key| !key.contains(&free)) && left.iter().any(|key| key.contains(&held))
    );
    assert!(store.versions("DeleteMarker").iter().all(|(key, _)| key.contains("-lease.")));
    assert_eq!(site.json(&format!("expire {REPO} {}", ids[0]))["locked"], json!([ids[0]]));

    site.lab.environment = reader.clone();
    site.ok(&format!("check {REPO}"));
    let mut restore = site.command(&format!("restore {} {REPO} -N -o restored --set", ids[0]));
    testkit::run(
        restore.arg(format!("restore_command={} wal-get {REPO} %f %p", for_server(&site, &reader))),
    );
    assert_eq!(site.start("restored").contents(), site.source.contents());

    archive(&site, "");
    site.note(&site.source, "forgotten");
    site.run(&format!("check {REPO}")).exits(3).says("the newest WAL file").says("[lock-missing]");

    // A recovery that has ended holds no WAL, although its keys cannot delete its note.
    site.lab.environment = writer;
    site.ok(&format!("open {} {REPO} --bindir {} -- true", ids[0], postgres.bindir().display()));
    let notes =
        || Vec::from_iter(stored_keys(&store).into_iter().filter(|it| it.contains("-recovery.")));
    let content = |key: &String| store.request_at("GET", &format!("/locked/{key}"), &[]).unwrap();
    let contents = Vec::from_iter(notes().iter().map(content));
    assert!(!contents.is_empty() && contents.iter().all(|it| it == "\n"), "{contents:?}");
}

#[test]
fn what_a_new_backup_needs_is_locked_as_long_as_it_is() {
    let Some(store) = ObjectStore::start() else { return };
    let lab = lab_with(store.limited_to(&policy("Back up")));
    ["init s3://locked/pg", "init home more", "take source --repo home --parity 1"]
        .iter()
        .for_each(|line| _ = lab.ok(line));
    let all_last = |days: i64| {
        let end = Timestamp::now() + SignedDuration::from_hours(24 * days - 1);
        let keys = stored_keys(&store).into_iter().filter(|key| !key.ends_with(".lock"));
        keys.for_each(|key| assert!(store.locked_until(&key) > Some(end), "{key}"));
    };
    lab.ok("copy --repo home --to s3://locked/pg --storage s3://locked,lock-for=1d,lock-mode=governance");
    all_last(1);
    lab.ok("take source --repo home -i latest");
    lab.ok("copy --repo home --to s3://locked/pg --storage s3://locked,lock-for=5d");
    all_last(5);
    lab.ok(&format!("take source {REPO} -i latest --storage s3://locked,lock-for=9d"));
    all_last(9);
    lab.ok(&format!("take source {REPO} -i latest --storage s3://locked,lock-for=2d"));
    for flags in ["", "--storage s3://mistyped,lock-for=2d"] {
        lab.run(&format!("take source {REPO} --exclude large {flags}"))
            .exits(3)
            .says("is not locked");
    }

    let beside =
        |name: &str| format!("take source --exclude large -o {name} -o s3://locked/{name}");
    let mut free = lab_with(ObjectStore::environment(store.port));
    free.environment.push(("PBACKUP_STORAGE", "s3://locked,lock-for=1d".into()));
    free.run(&beside("share")).exits(3).says("only a share");
    free.ok(&format!("{} --copies 2", beside("whole")));

    let proxy = Proxy::http(store.port, |_, head| {
        head.contains("?retention")
            .then_some(Fault::Reply(403, "<Error><Code>AccessDenied</Code></Error>"))
    });
    let through = format!("endpoint=http://127.0.0.1:{}", proxy.port);
    lab.run(&format!("take source {REPO} -i latest --storage s3://locked,lock-for=20d,{through}"))
        .exits(3)
        .says("[lock-missing]");
}

#[test]
fn check_finds_what_was_hidden_and_the_manual_gets_it_back() {
    let Some(store) = ObjectStore::start() else { return };
    store.lock_by_default();
    let lab = lab_with(ObjectStore::environment(store.port));
    for line in ["init s3://locked/pg", "init --upgrade s3://locked/pg"] {
        lab.ok(line);
    }
    for line in
        ["take source --resume --volume-size 8M", "take source", "expire --keep-full 1", "check"]
    {
        lab.ok(&format!("{line} {REPO}"));
    }
    let find = |part: &str| {
        store.versions("Version").into_iter().rfind(|(key, _)| key.contains(part)).unwrap()
    };
    for (key, _) in ["/pbackup.json", "/volume-0001", "/pbackup-repository.json"].map(find) {
        store.request_at("DELETE", &format!("/locked/{key}"), &[]).unwrap();
        lab.run(&format!("check {REPO}")).exits(1).says("behind a delete marker").says(&key);
        let (_, marker) =
            store.versions("DeleteMarker").into_iter().find(|it| it.0 == key).unwrap();
        store.request_at("DELETE", &format!("/locked/{key}?versionId={marker}"), &[]).unwrap();
        lab.ok(&format!("check {REPO}"));
    }
    let (record, record_version) = find("/pbackup.json");
    lab.ok(&format!("restore latest {REPO} -o whole"));
    let (key, version) = find("/volume-0001");
    store.put(&format!("/locked/{record}"), "ransom");
    lab.run(&format!("restore latest {REPO} -o older")).exits(3).says("[hidden-objects]");
    let copy_back = |key: &str, version: &str| {
        let source = format!("x-amz-copy-source: locked/{key}?versionId={version}");
        store.request_at("PUT", &format!("/locked/{key}"), &["-H", &source]).unwrap();
    };
    lab.run(&format!("verify latest {REPO}")).says("[hidden-objects]");
    lab.run(&format!("expire {REPO} --keep-full 1")).fails("nothing was deleted: somebody");
    copy_back(&record, &record_version);
    let (binding, binding_version) = find("/pbackup-source.json");
    store.put(&format!("/locked/{binding}"), "ransom");
    lab.run(&format!("check {REPO}")).exits(1).says("behind a newer version").says(&binding);
    copy_back(&binding, &binding_version);
    store.put(&format!("/locked/{key}"), "ransom");
    lab.run(&format!("check {REPO}")).exits(1).says("behind a newer version").says(&version);
    copy_back(&key, &version);
    lab.ok(&format!("check {REPO}"));
    assert_restores(&lab, &format!("latest {REPO}"));
}

#[test]
fn a_take_or_a_copy_that_was_killed_is_no_obstacle_although_nothing_can_be_deleted() {
    let Some(store) = ObjectStore::start() else { return };
    store.lock_by_default();
    let mut lab = lab_with(store.limited_to(&policy("Back up")));
    ["init s3://locked/pg", "init home", "take source --repo home"]
        .iter()
        .for_each(|line| _ = lab.ok(line));
    for line in [
        "copy --repo home --to s3://locked/pg",
        "take source --repo s3://locked/pg --resume --volume-size 4M",
    ] {
        let (stalled, has_stalled) = mpsc::channel();
        let proxy = Proxy::http(store.port, move |_, head| {
            (head.starts_with("PUT") && head.contains("/pbackup.json"))
                .then(|| stalled.send(()))
                .map(|_| Fault::Stall)
        });
        let through = format!("--storage s3://locked,endpoint=http://127.0.0.1:{}", proxy.port);
        let mut killed = lab.command(&format!("{line} -q {through}")).spawn().unwrap();
        has_stalled.recv_timeout(testkit::PATIENCE).unwrap();
        killed.kill().and_then(|()| killed.wait()).unwrap();
        fs::write(lab.path("source/more"), line).unwrap();
        lab.ok(line);
    }
    assert_restores(&lab, &format!("latest {REPO}"));

    // With keys that may delete, a take that fails hides nothing that is locked.
    let proxy = Proxy::http(store.port, |_, head| {
        (head.starts_with("PUT") && head.contains("/pbackup.json")).then_some(Fault::Status(418))
    });
    lab.environment = ObjectStore::environment(proxy.port);
    lab.run(&format!("take source {REPO}")).fails("418");
    lab.environment = ObjectStore::environment(store.port);
    assert_eq!(
        lab.json(&format!("expire {REPO} --keep-full 2"))["locked"].as_array().unwrap().len(),
        1
    );
    ["check", "verify"].iter().for_each(|line| _ = lab.ok(&format!("{line} {REPO}")));
}

#[test]
fn a_store_that_shows_no_lock_is_not_asked_to_extend_one() {
    let Some(store) = ObjectStore::start() else { return };
    // Such a store would take the request for the object's new content.
    let proxy = Proxy::http(store.port, |_, head| match head {
        _ if head.contains("?retention") => Some(Fault::Status(418)),
        _ => Some(Fault::Changed("bject-Lock", "bject-Nock")).filter(|_| head.starts_with("HEAD")),
    });
    let lab = lab_with(ObjectStore::environment(proxy.port));
    lab.run("take source -o s3://locked/a --storage s3://locked,lock-for=1d")
        .exits(3)
        .says("shows no lock")
        .says("[lock-missing]");
}

#[test]
fn check_names_cold_storage_and_expire_sweeps_the_ended_leases_of_other_keys() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(store.limited_to(&policy("Back up")));
    lab.ok("init s3://locked/pg");
    lab.ok(&format!("take source --exclude large {REPO}"));
    let leases = || {
        store
            .request_at("GET", "/locked?list-type=2", &[])
            .unwrap()
            .matches("pg/.pbackup-lease.")
            .count()
    };
    assert!(leases() > 2);
    lab.environment = store.limited_to(&policy("Expire"));
    lab.ok(&format!("expire {REPO} --keep-full 1"));
    assert_eq!(leases(), 0);
    lab.run(&format!("list {REPO} --storage s3://locked/pg/wal,region=us-east-1"))
        .exits(2)
        .says("inside the member");

    let cold = Fault::Changed(
        "<StorageClass>STANDARD</StorageClass>",
        "<StorageClass>GLACIER</StorageClass> ",
    );
    let proxy = Proxy::http(store.port, move |_, head| head.contains("list-type").then_some(cold));
    lab.environment = ObjectStore::environment(proxy.port);
    lab.run(&format!("check {REPO}")).exits(3).says("[cold-storage]");
}

#[test]
fn a_gateway_that_denies_an_object_does_not_hide_its_lock() {
    let Some(store) = ObjectStore::start() else { return };
    store.lock_by_default();
    let mut lab = lab_with(ObjectStore::environment(store.port));
    lab.ok("init disk s3://locked/pg");
    (0..2).for_each(|_| _ = lab.ok("take source --exclude large --repo disk --copies 2"));
    let proxy =
        Proxy::http(store.port, |_, head| head.starts_with("HEAD").then_some(Fault::Status(404)));
    lab.environment = ObjectStore::environment(proxy.port);
    lab.run("expire --repo disk --keep-full 1 --storage s3://locked,patience=100ms")
        .fails("denied an object");
    assert_eq!(fs::read_dir(lab.path("disk/backups")).unwrap().count(), 2);
}
