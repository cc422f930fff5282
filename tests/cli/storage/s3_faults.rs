//! What real stores do, through a proxy in front of a friendly one.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::{assert_restores, lab_with};
use crate::support::{Fault, ObjectStore, Proxy, Runner, noise};

const TIMED_OUT: Fault = Fault::Reply(400, "<Error><Code>RequestTimeout</Code></Error>");
const FAILED_LATE: Fault =
    Fault::Reply(200, "<?xml version=\"1.0\"?>\n <Error><Code>InternalError</Code></Error>");

#[test]
fn every_kind_of_request_is_tried_again() {
    let Some(store) = ObjectStore::start() else { return };
    let faults = [
        TIMED_OUT,
        Fault::Reset,
        Fault::Cut(0.0),
        FAILED_LATE,
        Fault::Status(429),
        Fault::Cut(0.9),
    ];
    let proxy = Proxy::http(store.port, move |index, head| {
        let fault = (index % 4 == 1).then(|| faults[index / 4 % faults.len()])?;
        // An object may hold anything, and only its checksum can tell.
        let is_content = head.starts_with("GET /bucket/");
        (fault != FAILED_LATE || !is_content).then_some(fault)
    });
    let lab = lab_with(ObjectStore::environment(proxy.port));
    lab.ok("init s3://bucket/pg");
    let ids = [(); 2].map(|()| lab.json("take source --repo s3://bucket/pg")["id"].clone());
    assert_eq!(lab.json("expire --repo s3://bucket/pg --keep-full 1")["removed"][0], ids[0]);
    assert!(store.keys("pg%2Fbackups").iter().all(|key| key.contains(ids[1].as_str().unwrap())));
    assert_restores(&lab, "latest --repo s3://bucket/pg");
}

#[test]
fn a_refused_upload_fails_although_an_object_of_that_size_has_its_name() {
    let Some(store) = ObjectStore::start() else { return };
    let (fault, completions) =
        (Arc::new(std::sync::Mutex::new(None)), Arc::new(AtomicUsize::new(0)));
    let (chosen, counted) = (Arc::clone(&fault), Arc::clone(&completions));
    let proxy = Proxy::http(store.port, move |_, head| {
        let is_first = head.starts_with("POST")
            && head.contains("uploadId")
            && counted.fetch_add(1, SeqCst) == 0;
        chosen.lock().unwrap().filter(|_| is_first)
    });
    let lab = lab_with(ObjectStore::environment(proxy.port));
    lab.ok("take source --parity 1 --writers 1 -o a -o s3://bucket/b");
    let keys = store
        .keys("b%2F")
        .into_iter()
        .filter(|key| key.contains("volume-") || key.contains("parity-"));
    for key in keys {
        let length = store.length(&key);
        fs::write(lab.path("garbage"), noise(3, length)).unwrap();
        store.upload(&key, &lab.path("garbage"));
    }
    let repair = |with| {
        (*fault.lock().unwrap(), _) = (Some(with), completions.swap(0, SeqCst));
        lab.run("repair a")
    };
    repair(Fault::Reply(400, "<Error><Code>InvalidPart</Code></Error>"))
        .exits(1)
        .says("InvalidPart");
    repair(Fault::Reply(404, "<Error><Code>NoSuchUpload</Code></Error>"))
        .exits(1)
        .says("dropped the upload");
    repair(Fault::Reply(200, "<Error><Code>InvalidPartOrder</Code></Error>"))
        .exits(1)
        .says("InvalidPartOrder");
    // Here the store has completed it, and only its answer is lost.
    repair(Fault::Cut(0.0)).exits(0);
    lab.ok("verify a");
    assert_eq!(store.open_uploads(), 0);
}

#[test]
fn a_listing_that_is_none_is_an_error_and_nothing_is_deleted() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(ObjectStore::environment(store.port));
    lab.ok("init s3://bucket/pg");
    lab.ok("take source --exclude large --repo s3://bucket/pg");
    let before = store.keys("pg%2F");
    for body in [
        "<Error><Code>InternalError</Code></Error>",
        "<Error><Code>AccessDenied</Code></Error>",
        "<html><body>Sign in to the network</body></html>",
        "",
        "<ListBucketResult><IsTruncated>false</IsTruncated>",
        "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken></ListBucketResult>",
    ] {
        let proxy = Proxy::http(store.port, move |_, head| {
            head.contains("prefix=pg%2Fbackups%2F").then_some(Fault::Reply(200, body))
        });
        lab.environment = ObjectStore::environment(proxy.port);
        lab.environment.push(("PBACKUP_STORAGE", "s3://bucket,patience=100ms".into()));
        for line in ["list", "expire --keep-full 1"] {
            lab.run(&format!("{line} --repo s3://bucket/pg")).fails("could not list");
        }
    }
    assert_eq!(store.keys("pg%2F"), before);
}

#[test]
fn what_a_gateway_says_in_the_place_of_the_store_is_not_believed() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(ObjectStore::environment(store.port));
    lab.ok("init s3://bucket/pg");
    (0..2).for_each(|_| _ = lab.ok("take source --exclude large --repo s3://bucket/pg"));
    let before = store.keys("pg%2Fbackups");
    for fault in
        [Fault::Reply(404, "404 page not found"), Fault::Reply(200, "<html>Back soon</html>")]
    {
        let proxy =
            Proxy::http(store.port, move |_, head| head.contains("/pbackup.json").then_some(fault));
        lab.environment = ObjectStore::environment(proxy.port);
        lab.run("expire --repo s3://bucket/pg --keep-full 2 --storage s3://bucket,patience=100ms")
            .fails("nothing was deleted");
        assert_eq!(store.keys("pg%2Fbackups"), before);
    }
}

#[test]
fn a_transfer_may_be_slow_for_as_long_as_it_moves() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(ObjectStore::environment(store.port));
    lab.ok("take source -o s3://bucket/slow");
    // All connections together get 4 MB a second, so each range takes several time-outs.
    let link = std::sync::Mutex::new(());
    let proxy = Proxy::switched(store.port, move |bytes| {
        let _alone = link.lock().unwrap();
        std::thread::sleep(Duration::from_nanos(bytes as u64 * 250));
        true
    });
    lab.environment = ObjectStore::environment(proxy.port);
    lab.environment.push(("AWS_TIMEOUT", "2s".into()));
    assert_restores(&lab, "s3://bucket/slow");
}

#[test]
fn no_error_and_no_log_has_a_secret_that_the_store_quotes() {
    let echo = "<Error><Code>Odd</Code><Message>no sesame-token, no sesame-key</Message><Token-0>sesame-token</Token-0></Error>";
    for status in [400, 403, 500] {
        let proxy = Proxy::http(0, move |_, _| Some(Fault::Reply(status, echo)));
        let mut lab = lab_with(ObjectStore::environment(proxy.port));
        lab.environment.extend([
            ("AWS_SESSION_TOKEN", "sesame-token".into()),
            ("AWS_SECRET_ACCESS_KEY", "sesame-key".into()),
        ]);
        let run = lab.run("take source -o s3://bucket/a --storage s3://bucket,patience=100ms --log-file log --log-level debug").fails("Odd");
        assert!(!(run.log + &fs::read_to_string(lab.path("log")).unwrap()).contains("sesame"));
    }
}

#[test]
fn a_restore_without_a_store_that_has_gone_does_not_wait_for_it() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(ObjectStore::environment(store.port));
    lab.ok("init a b s3://bucket/pg");
    lab.ok("take source --repo a --parity 1");
    let proxy = Proxy::http(store.port, |_, _| Some(Fault::Stall));
    lab.environment = ObjectStore::environment(proxy.port);
    let run = lab.run("restore latest --repo a --without s3://bucket/pg -o restored").exits(3);
    assert!(!run.log.contains("keeps trying"), "{run:?}");
    crate::support::Tree::of(lab.path("restored"))
        .assert_equals(&crate::support::Tree::of(lab.path("source")), "restored");
}
