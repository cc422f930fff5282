//! Where S3's settings and credentials come from, and what is said when they are wrong.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use testkit::{Scratch, run};

use super::{assert_restores, lab_with};
use crate::support::{Fault, Lab, ObjectStore, Proxy, Runner, signed_request};

const KEYS: &str = "aws_access_key_id = dummy\naws_secret_access_key = dummy-secret\n";
const EXPIRED: Fault = Fault::Reply(400, "<Error><Code>ExpiredToken</Code></Error>");

fn write_aws_file(lab: &Lab, name: &str, text: &str) {
    fs::create_dir_all(lab.path(".aws")).unwrap();
    fs::write(lab.path(".aws").join(name), text).unwrap();
}

fn token_of(head: &str) -> &str {
    head.lines().find_map(|line| line.strip_prefix("x-amz-security-token: ")).unwrap_or_default()
}

#[test]
fn a_wrong_setting_is_named_with_its_location() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(Vec::new());
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (name, value, bucket, said) in [
        ("AWS_REGION", "us-east-1", "nothing", "no such bucket"),
        ("AWS_REGION", "eu-west-1", "bucket", "the bucket is in the region \"us-east-1\""),
        ("AWS_REGION", "a b", "bucket", "AWS_REGION"),
        ("AWS_ACCESS_KEY_ID", "other", "bucket", "AWS_ACCESS_KEY_ID"),
        ("AWS_ACCESS_KEY_ID", "a\nb", "bucket", "AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "other", "bucket", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SESSION_TOKEN", "a\u{7f}b", "bucket", "AWS_SESSION_TOKEN"),
        ("AWS_ENDPOINT_URL", "ftp://127.0.0.1", "bucket", "AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL", &format!("http://{closed}"), "bucket", "AWS_ENDPOINT_URL"),
        ("AWS_TIMEOUT", "soon", "bucket", "AWS_TIMEOUT"),
        ("PBACKUP_STORAGE", "s3://bucket,profile=absent", "bucket", "profile \"absent\""),
        ("PBACKUP_STORAGE", "s3://bucket,storage-class=odd", "bucket", "storage-class"),
        ("PBACKUP_STORAGE", "s3://bucket,lock-for=1d", "bucket", "does not have Object Lock"),
    ] {
        lab.environment = ObjectStore::environment(store.port);
        lab.environment.push((name, value.into()));
        lab.run(&format!("take source -o s3://{bucket}/a"))
            .fails(said)
            .says(&format!("s3://{bucket}/a"));
    }
    lab.environment = ObjectStore::environment(store.port);
    lab.environment.iter_mut().for_each(|(_, value)| *value = format!(" {value}\r\n"));
    lab.ok("take source -o s3://bucket/a --storage s3://bucket/typo,lock-for=1d")
        .says("were not used");
}

#[test]
fn each_location_has_its_own_account_and_storage_class() {
    let Some((near, far)) = ObjectStore::start().zip(ObjectStore::start()) else { return };
    let lab = lab_with(ObjectStore::environment(near.port));
    let policy = r#"{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]}"#;
    let keys = far.limited_to(policy).into_iter().skip(3);
    let keys: String =
        keys.map(|(name, value)| format!("{} = {value}\r\n", name.to_lowercase())).collect();
    write_aws_file(&lab, "credentials", &format!("\u{feff}[far]\r\n{keys}"));
    write_aws_file(
        &lab,
        "config",
        &format!("[profile far]\nendpoint_url = http://127.0.0.1:{}\n", far.port),
    );
    let settings = "--storage s3://bucket/far,profile=far --storage s3://bucket/far/pg,storage-class=reduced_redundancy";
    lab.ok("init s3://bucket/pg");
    lab.ok(&format!("init s3://bucket/far/pg {settings}")).says("profile=far");
    lab.ok("take source --repo s3://bucket/pg");
    lab.ok(&format!("copy --repo s3://bucket/pg --to s3://bucket/far/pg {settings}"));
    assert_restores(&lab, &format!("latest --repo s3://bucket/far/pg {settings}"));
    assert!(near.keys("far").is_empty());
    let listing = far.request_at("GET", "/bucket?list-type=2", &[]).unwrap();
    assert!(listing.contains("REDUCED_REDUNDANCY") && !listing.contains("STANDARD"), "{listing}");
}

#[test]
fn a_region_that_nobody_has_named_is_corrected_by_the_store() {
    let Some(store) = ObjectStore::start() else { return };
    let lab = lab_with(ObjectStore::environment(store.port));
    write_aws_file(&lab, "config", "[default]\nregion = eu-west-1\n");
    lab.ok("take source --exclude large -o s3://bucket/a");
}

#[test]
fn credentials_are_read_again_when_they_expire() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(Vec::new());
    let policy = r#"{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]}"#;
    let [old, new] = [(); 2]
        .map(|()| Vec::from_iter(store.limited_to(policy).into_iter().skip(3).map(|it| it.1)));
    let as_file = |keys: &[String]| {
        format!(
            "[default]\naws_access_key_id={}\naws_secret_access_key={}\naws_session_token={}\n",
            keys[0], keys[1], keys[2]
        )
    };
    let as_json = |keys: &[String], end: &str| {
        serde_json::json!({"Version": 1, "AccessKeyId": keys[0], "SecretAccessKey": keys[1], "SessionToken": keys[2], "Expiration": end}).to_string()
    };
    // The old token ends at the first part, and its file is renewed a few refusals later.
    let expiring = |path: std::path::PathBuf, renewed: String, refusals: Arc<AtomicUsize>| {
        let token = old[2].clone();
        Proxy::http(store.port, move |_, head| {
            let is_over = head.contains("partNumber") || refusals.load(SeqCst) > 0;
            (is_over && token_of(head) == token).then(|| {
                if refusals.fetch_add(1, SeqCst) == 5 {
                    fs::write(&path, &renewed).unwrap();
                }
                EXPIRED
            })
        })
    };
    let endpoint =
        |proxy: Proxy| vec![("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", proxy.port))];
    write_aws_file(&lab, "credentials", &as_file(&old));
    lab.environment =
        endpoint(expiring(lab.path(".aws/credentials"), as_file(&new), Arc::default()));
    lab.ok("take source --writers 1 -o s3://bucket/by-file");
    assert_restores(&lab, "s3://bucket/by-file");

    write_aws_file(
        &lab,
        "config",
        "[profile run]\ncredential_process = /bin/cat issued\n[profile broken]\ncredential_process = /bin/false\n",
    );
    fs::write(lab.path("issued"), as_json(&old, "2100-01-01T00:00:00Z")).unwrap();
    lab.environment = endpoint(expiring(
        lab.path("issued"),
        as_json(&new, "2100-01-01T00:00:00Z"),
        Arc::default(),
    ));
    lab.environment.push(("AWS_PROFILE", "run".into()));
    lab.ok("take source --writers 1 -o s3://bucket/by-program");
    lab.run("info s3://bucket/by-file --storage s3://bucket,profile=broken")
        .fails("credential process failed");

    // With a time of expiry, the store never sees the old one after that.
    let end = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(6);
    fs::write(lab.path("issued"), as_json(&old, &end.to_string())).unwrap();
    let (token, path, renewed) =
        (old[2].clone(), lab.path("issued"), as_json(&new, "2100-01-01T00:00:00Z"));
    let proxy = Proxy::http(store.port, move |index, head| {
        if index == 0 {
            fs::write(&path, &renewed).unwrap();
            std::thread::sleep(std::time::Duration::from_secs(7));
        }
        (index > 0 && token_of(head) == token).then_some(Fault::Status(418))
    });
    lab.environment = endpoint(proxy);
    lab.ok("verify s3://bucket/by-program --storage s3://bucket,profile=run");

    lab.environment = ObjectStore::environment(Proxy::http(0, |_, _| Some(EXPIRED)).port);
    lab.run("info s3://bucket/by-file").fails("cannot read its environment again");
}

#[test]
fn a_private_authority_or_a_self_signed_certificate_needs_only_the_bundle() {
    for is_self_signed in [false, true] {
        let (scratch, mut lab) = (Scratch::new(), lab_with(Vec::new()));
        let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext subjectAltName=IP:127.0.0.1";
        let own = match is_self_signed {
            true => "cp ca.key certs/private.key; cp ca.pem certs/public.crt".into(),
            false => format!(
                "{request} -subj /CN=s -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -keyout certs/private.key -out certs/public.crt"
            ),
        };
        let script = format!(
            "mkdir certs; {request} -subj /CN=ca -keyout ca.key -out ca.pem; {own}; cp ca.pem $0"
        );
        run(Command::new("sh")
            .args(["-ec", &script])
            .arg(lab.path("ca.pem"))
            .current_dir(&scratch));
        let Some(store) = ObjectStore::with_certificates(scratch, "https") else { return };
        write_aws_file(&lab, "credentials", &format!("[default]\n{KEYS}"));
        // Without a scheme, and on a host that has no authorities of its own.
        lab.environment = vec![("AWS_ENDPOINT_URL", format!("127.0.0.1:{}", store.port))];
        lab.environment
            .extend([("SSL_CERT_FILE", "/dev/null".into()), ("SSL_CERT_DIR", "/nowhere".into())]);
        lab.run("take source -o s3://bucket/a").fails("is not trusted").says("AWS_CA_BUNDLE");
        lab.environment.push(("AWS_CA_BUNDLE", "source/large".into()));
        lab.run("take source -o s3://bucket/a").fails("could not use the CA bundle");
        lab.environment.push(("AWS_CA_BUNDLE", "ca.pem".into()));
        lab.ok("take source -o s3://bucket/a");
        assert_restores(&lab, "s3://bucket/a");
        lab.run(&format!(
            "info s3://bucket/a --storage s3://bucket,endpoint=localhost:{}",
            store.port
        ))
        .fails("not valid for name");
    }
}

#[test]
fn keys_that_reach_only_their_prefix_do_everything_there() {
    let Some(store) = ObjectStore::start() else { return };
    let policy = r#"{"Version": "2012-10-17", "Statement": [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": ["arn:aws:s3:::bucket"], "Condition": {"StringLike": {"s3:prefix": ["a/pg/*"]}}},
        {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"], "Resource": ["arn:aws:s3:::bucket/a/pg/*"]}]}"#;
    // As on Amazon's, what is missing is refused, since these keys may not list all of the bucket.
    let port = store.port;
    let proxy = Proxy::http(port, move |_, head| {
        let path = head.strip_prefix("GET /bucket/")?.split(' ').next()?;
        signed_request("GET", &format!("http://127.0.0.1:{port}/bucket/{path}"), &["-r", "0-0"])
            .is_none()
            .then_some(Fault::Reply(403, "<Error><Code>AccessDenied</Code></Error>"))
    });
    let mut lab = lab_with(store.limited_to(policy));
    lab.environment.push(("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", proxy.port)));
    lab.ok("init s3://bucket/a/pg");
    for line in [
        "take source",
        "take source",
        "take source -i latest",
        "expire --keep-full 1",
        "check",
        "verify",
    ] {
        lab.ok(&format!("{line} --repo s3://bucket/a/pg"));
    }
    assert_restores(&lab, "latest --repo s3://bucket/a/pg");
    lab.run("take source -o s3://bucket/b").fails("the store refuses (AccessDenied)");
}

#[test]
fn a_profile_works_in_each_spelling_that_aws_takes() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = lab_with(Vec::new());
    lab.environment = vec![
        ("AWS_CONFIG_FILE", lab.path("config").display().to_string()),
        ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", store.port)),
        ("AWS_PROFILE", "my own".into()),
    ];
    let spellings = [
        "[profile \"my own\"]\naws_access_key_id=dummy\naws_secret_access_key = dummy-secret",
        "[profile 'my own']\n  aws_access_key_id = dummy\n  s3 =\n    x = 1\n  aws_secret_access_key = dummy-secret\n",
        "\u{feff}[profile my own]\r\n# a: b\r\naws_access_key_id: dummy\r\naws_secret_access_key : dummy-secret\r\n",
    ];
    for (number, text) in spellings.iter().enumerate() {
        fs::write(lab.path("config"), text).unwrap();
        lab.ok(&format!("init s3://bucket/{number}"));
    }
    fs::write(lab.path("config"), "[profile my own]\nwhat").unwrap();
    lab.run("init s3://bucket/odd").fails("/config\"");
}
