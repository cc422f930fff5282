//! S3 as a destination and as a repository.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, Postgres};

use crate::storage::{assert_restores, lab_with};
use crate::support::{Fault, Lab, ObjectStore, Proxy, Runner, Site, Tree, fill, touch};

/// With a source that compresses to three parts. A test that counts on parts gives `--writers 1`:
/// more writers would share them out among volumes by chance.
fn lab_on(port: u16) -> Lab {
    lab_with(ObjectStore::environment(port))
}

#[test]
fn backups_lie_in_a_bucket_alone_or_beside_a_disk() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_on(store.port);
    lab.ok("take source -o s3://bucket/full");
    lab.ok("verify s3://bucket/full");
    lab.run("take source -o s3://bucket/full").fails("not empty");
    fs::write(lab.path("source/new"), "new").unwrap();
    lab.run("take source -i s3://bucket/full -o s3://bucket/next/ -o disk --copies 2")
        .exits(3)
        .says("[fewer-copies]");
    assert_restores(&lab, "s3://bucket/full disk");
    lab.remove("disk");
    lab.run("verify s3://bucket/next").exits(1).says("can still be restored");
    lab.run("take source -o s3://bucket/plain -F plain").exits(2).says("only the striped");
    lab.run("info s3://bucket/nothing").fails("s3://bucket/nothing");

    lab.environment.push(("PBACKUP_S3_PARTS_MAX", "2".into()));
    lab.ok("take source -j 1 --writers 1 -o s3://bucket/small");
    assert_eq!(store.keys("small").iter().filter(|key| key.contains("volume-")).count(), 2);
    assert_restores(&lab, "s3://bucket/small");
    let volume = store.keys("small").into_iter().find(|key| key.contains("volume-")).unwrap();
    store.request("DELETE", &format!("/{volume}")).unwrap();
    lab.run("verify s3://bucket/small").exits(1).says(volume.rsplit('/').next().unwrap());

    lab.environment.push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    lab.run("info s3://bucket/full").fails("the store refuses");
    assert_eq!(store.open_uploads(), 0);
}

#[test]
fn without_credentials_nothing_is_contacted() {
    let proxy = Proxy::http(0, |_, _| Some(Fault::Status(400)));
    let mut lab = lab_on(proxy.port);
    lab.environment.retain(|(name, _)| *name == "AWS_ENDPOINT_URL");
    lab.environment.push(("AWS_METADATA_ENDPOINT", format!("http://127.0.0.1:{}", proxy.port)));
    for line in [
        "take source -o s3://bucket/a",
        "init s3://bucket/a",
        "list --repo s3://bucket/a",
        "verify s3://bucket/a",
    ] {
        lab.run(line).fails("there are no credentials");
    }
    assert_eq!(proxy.connections(), 0);
    lab.environment.push(("PBACKUP_S3_INSTANCE_CREDENTIALS", "1".into()));
    lab.run("verify s3://bucket/a").exits(1);
    assert!(proxy.connections() > 0);
}

#[test]
fn passing_faults_are_retried_and_a_lasting_one_aborts_the_uploads() {
    let Some(store) = ObjectStore::start() else { return };
    let faults = [Fault::Status(500), Fault::Cut(0.0), Fault::Status(503), Fault::Cut(0.9)];
    let stalls = AtomicUsize::new(0);
    let flaky = Proxy::http(store.port, move |index, line| match line {
        _ if line.contains("partNumber=2") && stalls.fetch_add(1, Ordering::SeqCst) == 0 => {
            Some(Fault::Stall)
        }
        // Its id would be lost with the answer, which only the bucket's lifecycle rule can mend.
        _ if line.contains("?uploads") => None,
        _ => (index % 3 == 0).then(|| faults[index / 3 % faults.len()]),
    });
    let mut lab = lab_on(flaky.port);
    lab.environment.push(("AWS_TIMEOUT", "10s".into()));
    lab.ok("take source --writers 1 -o s3://bucket/flaky");
    assert_restores(&lab, "s3://bucket/flaky");

    let tries = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&tries);
    let broken = Proxy::http(store.port, move |_, line| {
        line.contains("partNumber=2")
            .then(|| counted.fetch_add(1, Ordering::SeqCst))
            .map(|_| Fault::Status(503))
    });
    lab.environment = ObjectStore::environment(broken.port);
    lab.run("take source --writers 1 -o s3://bucket/broken --storage s3://bucket,patience=2s")
        .fails("503");
    assert!((2..100).contains(&tries.load(Ordering::SeqCst)));
    assert_eq!((store.open_uploads(), store.keys("broken")), (0, vec![]));
}

#[test]
fn listings_go_past_the_first_page_and_a_lease_keeps_expire_out() {
    let Some(store) = ObjectStore::start() else { return };
    let lab = lab_on(store.port);
    lab.ok("init s3://bucket/repo");
    store.request("PUT", "/repo/backups/[0001-1100]").unwrap();
    let take = "take source --repo s3://bucket/repo --exclude large";
    let ids = [(); 2].map(|()| lab.json(take)["id"].as_str().unwrap().to_owned());
    assert_eq!(lab.json("list --repo s3://bucket/repo")["backups"].as_array().unwrap().len(), 2);

    let mut slow = lab.command("take source --repo s3://bucket/repo -r 100k -q").spawn().unwrap();
    let keys = || store.keys("repo%2Fbackups%2F2");
    while keys().iter().filter(|key| key.ends_with("pbackup.begin")).count() < 3 {
        assert!(slow.try_wait().unwrap().is_none());
    }
    let expire = "expire --repo s3://bucket/repo --keep-full 1";
    lab.run(&format!("{expire} --wait 0")).fails("another");
    lab.run(take).fails("another");
    slow.kill().and_then(|()| slow.wait()).unwrap();
    assert_eq!(lab.json(expire)["removed"][0], ids[0].as_str());
    assert!(keys().iter().all(|key| key.contains(&ids[1])), "{:?}", keys());
}

#[test]
fn expire_removes_the_lease_of_a_take_that_was_killed_before_its_first_file() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_on(store.port);
    lab.ok("init s3://bucket/repo");
    let (stalled, has_stalled) = std::sync::mpsc::channel();
    let proxy = Proxy::http(store.port, move |_, line| {
        (line.starts_with("PUT") && line.contains("pbackup.begin"))
            .then(|| stalled.send(()))
            .map(|_| Fault::Stall)
    });
    lab.environment = ObjectStore::environment(proxy.port);
    let mut take = lab.command("take source --repo s3://bucket/repo -q").spawn().unwrap();
    has_stalled.recv_timeout(testkit::PATIENCE).unwrap();
    take.kill().and_then(|()| take.wait()).unwrap();
    let left = store.keys("repo%2Fbackups%2F2");
    assert!(left.len() == 1 && left[0].contains("lease"), "{left:?}");

    lab.environment = ObjectStore::environment(store.port);
    let expired = lab.json("expire --repo s3://bucket/repo --keep-full 1");
    assert_eq!(expired["debris"][0], left[0].split('/').nth(2).unwrap());
    assert_eq!(store.keys("repo%2Fbackups%2F2"), Vec::<String>::new());
}

#[test]
fn a_server_archives_to_a_bucket_and_is_recovered_from_it_or_from_a_copy() {
    let Some((postgres, store)) = Postgres::newest().zip(ObjectStore::start()) else { return };
    let mut site = Site::without_repository(&postgres);
    site.lab.environment = ObjectStore::environment(store.port);
    let variables: String =
        site.lab.environment.iter().map(|(name, value)| format!("{name}={value} ")).collect();
    site.lab.environment.push(("PBACKUP_REPO", "s3://bucket/pg".into()));
    let (source, public) = (&site.source, site.lab.key("key"));
    let program = format!("{variables}{} ", site.program().display());
    site.ok("init s3://bucket/pg");
    source.set(
        "archive_command",
        format!("{program}wal-push --repo s3://bucket/pg --encrypt-to {public} %p"),
    );
    source.reload();
    fill(source);
    for flags in ["", "", "-i latest"] {
        site.take(source, &format!("{flags} --encrypt-to {public}"));
        touch(source);
    }
    site.note(source, "last");
    assert_eq!(site.json("expire --keep-full 1")["kept"].as_array().unwrap().len(), 2);
    site.ok("check");
    site.ok("verify --identity key");

    let fetch = format!(
        "{program}wal-get --repo s3://bucket/pg --identity {} %f %p",
        site.lab.path("key").display()
    );
    let mut restore = site.command("restore latest -N -o direct --identity key --set");
    testkit::run(restore.arg(format!("restore_command={fetch}")));
    assert_eq!(Cluster::start_on(&postgres, site.lab.path("direct")).contents(), source.contents());

    site.ok("init home");
    site.ok("init s3://bucket/second");
    site.ok("copy --to s3://bucket/second");
    site.ok("copy --repo s3://bucket/second --to home");
    assert_eq!(site.restore("latest --repo @home --identity key").contents(), source.contents());
}

#[test]
fn a_silent_store_counts_as_an_absent_member_and_never_holds_up_a_signal() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_on(store.port);
    lab.ok("init disk s3://bucket/repo");
    lab.ok("take source --repo disk --copies 2 --exclude large");
    lab.environment = ObjectStore::environment(Proxy::http(0, |_, _| Some(Fault::Stall)).port);
    lab.run("combine latest --repo disk -N -o restored").exits(3).says("does not answer");
    Tree::of(lab.path("restored"))
        .assert_equals(&Tree::of(lab.path("source")).without(&["large"]), "the restore");

    let (stalled, has_stalled) = std::sync::mpsc::channel();
    let proxy = Proxy::http(store.port, move |_, line| {
        line.contains("partNumber").then(|| stalled.send(())).map(|_| Fault::Stall)
    });
    lab.environment = ObjectStore::environment(proxy.port);
    let mut take = lab
        .command("take source -q --writers 1 -o s3://bucket/cut")
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    has_stalled.recv_timeout(testkit::PATIENCE).unwrap();
    kill(Pid::from_raw(take.id() as i32), Signal::SIGINT).unwrap();
    assert!(!take.wait().unwrap().success());
    assert_eq!((store.open_uploads(), store.keys("cut")), (0, vec![]));
}
