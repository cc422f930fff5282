//! TLS on 127.0.0.1. We accept and refuse the same servers as `psql`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use testkit::{Cluster, Postgres};

use crate::certificates::{AUTHORITY, Certificates, EC};
use crate::session::abandon_a_query;
use crate::{ask_both, assert_outcome, connect, set_rules, value};

const ENCRYPTED: Result<&str, &str> = Ok("t");
const PLAIN: Result<&str, &str> = Ok("f");
const UNTRUSTED: Result<&str, &str> = Err("does not descend from");
const WRONG_NAME: Result<&str, &str> = Err("connect by one of its names");

fn set_up() -> Option<(Cluster, Certificates)> {
    let (postgres, certificates) = (Postgres::newest()?, Certificates::new()?);
    certificates.self_signed("root", "root", EC);
    Some((Cluster::builder(&postgres).tcp().start(), certificates))
}

/// `~` in `settings` is the directory of the certificates. `hostaddr` keeps names from being
/// looked up.
async fn check(
    cluster: &Cluster,
    files: &Certificates,
    settings: &str,
    expected: Result<&str, &str>,
) {
    let settings = settings.replace('~', &files.path(""));
    let dbname = format!("hostaddr=127.0.0.1 host=db.test {settings}");
    let query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_outcome(ask_both(cluster, &dbname, &[], query).await, expected, &dbname);
}

#[tokio::test]
async fn a_self_signed_certificate_works_in_every_mode() {
    let Some(files) = Certificates::new() else {
        return;
    };
    files.self_signed("server", "db.test", "-newkey rsa:2048");
    files.self_signed("other", "db.test", EC);
    for postgres in Postgres::all() {
        let cluster = Cluster::builder(&postgres).tcp().start();
        files.serve("server", &cluster);
        for (settings, expected) in [
            ("sslmode=disable", PLAIN),
            ("sslmode=allow", PLAIN),
            ("", ENCRYPTED),
            ("sslmode=require sslsni=0", ENCRYPTED),
            ("sslmode=require ssl_max_protocol_version=TLSv1.2", ENCRYPTED),
            ("sslmode=verify-ca sslrootcert=~server.crt host=other.test", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=~server.crt host=DB.test", ENCRYPTED),
            ("sslmode=verify-full sslrootcert=~server.crt host=other.test", WRONG_NAME),
            ("sslmode=verify-full sslrootcert=~other.crt", UNTRUSTED),
            ("sslmode=require sslrootcert=~other.crt", UNTRUSTED),
            ("sslmode=prefer sslrootcert=~other.crt", PLAIN),
            ("sslmode=verify-ca", Err("it does not exist")),
            ("sslmode=require sslrootcert=~server.key", Err("not a PEM file")),
            ("sslmode=verify-full sslrootcert=system", UNTRUSTED),
        ] {
            check(&cluster, &files, settings, expected).await;
        }
    }
}

#[tokio::test]
async fn allow_and_prefer_yield_to_the_rules_of_the_server() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    files.serve("root", &cluster);
    set_rules(&cluster, "hostnossl all all 127.0.0.1/32 trust");
    check(&cluster, &files, "sslmode=prefer", PLAIN).await;
    check(&cluster, &files, "sslmode=require", Err("no pg_hba.conf entry")).await;
    set_rules(&cluster, "hostssl all all 127.0.0.1/32 trust");
    check(&cluster, &files, "sslmode=allow", ENCRYPTED).await;

    let mut connection = connect(&cluster, "host=127.0.0.1 sslmode=require").await;
    abandon_a_query(&cluster, &mut connection).await;
    connection.canceller().cancel().await.unwrap();
    assert_eq!(value(&mut connection, "SELECT 'next'").await, "next");
}

#[tokio::test]
async fn only_authorities_can_extend_a_chain() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    files.self_signed("twin", "root", EC);
    files.issue("link", "link", "root", &format!("{AUTHORITY},pathlen:0"));
    files.issue("deep", "deep", "link", AUTHORITY);
    files.issue("leaf", "leaf", "root", "basicConstraints=CA:FALSE");
    files.issue("bare", "bare", "root", "");
    let fence = format!("{AUTHORITY}\nnameConstraints=permitted;DNS:other.test");
    files.issue("fenced", "fenced", "root", &fence);
    let refused = Err("the server's certificate");
    for (issuer, expected) in [
        ("root", ENCRYPTED),
        ("link", ENCRYPTED),
        ("twin", UNTRUSTED),
        ("deep", refused),
        ("leaf", refused),
        ("bare", refused),
        ("fenced", refused),
    ] {
        for extensions in ["", AUTHORITY, "basicConstraints=CA:FALSE", "subjectAltName=DNS:db.test"]
        {
            files.issue("server", "db.test", issuer, extensions);
            files.serve("server", &cluster);
            let settings =
                format!("sslmode=verify-full sslrootcert=~root.crt application_name={issuer}");
            check(&cluster, &files, &settings, expected).await;
        }
    }
}

#[tokio::test]
async fn a_trusted_certificate_that_is_no_authority_vouches_only_for_itself() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    for extension in ["basicConstraints=CA:FALSE", "subjectAltName=DNS:other.test"] {
        let key = format!("{EC} -addext {extension} -config /dev/null");
        files.self_signed("pinned", "other.test", &key);
        files.issue("server", "db.test", "pinned", "subjectAltName=DNS:db.test");
        for (name, expected) in [("pinned", ENCRYPTED), ("server", UNTRUSTED)] {
            files.serve(name, &cluster);
            check(&cluster, &files, "sslmode=verify-ca sslrootcert=~pinned.crt", expected).await;
        }
    }
}

#[tokio::test]
async fn alternative_names_displace_the_common_name() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    for (names, host, expected) in [
        ("DNS:*.db.test", "a.db.test", ENCRYPTED),
        ("DNS:*.db.test", "a.b.db.test", WRONG_NAME),
        ("DNS:*.db.test", "db.test", WRONG_NAME),
        ("IP:127.0.0.1", "db.test", ENCRYPTED),
        ("IP:127.0.0.1", "127.0.0.1", ENCRYPTED),
        ("IP:::1", "0:0::1", ENCRYPTED),
        ("IP:127.0.0.2", "127.0.0.1", WRONG_NAME),
    ] {
        files.issue("server", "db.test", "root", &format!("subjectAltName={names}"));
        files.serve("server", &cluster);
        let settings = format!("sslmode=verify-full sslrootcert=~root.crt host={host}");
        check(&cluster, &files, &settings, expected).await;
    }
}

#[tokio::test]
async fn revoked_and_expired_certificates_are_refused() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    let verify = "sslmode=verify-ca sslrootcert=~root.crt";
    let with_list = &format!("{verify} sslcrl=~list");
    files.self_signed("twin", "root", EC);
    for extensions in ["", "subjectAltName=DNS:db.test"] {
        files.issue("server", &format!("db{}", extensions.len()), "root", extensions);
        files.serve("server", &cluster);
        files.as_authority("twin", "-gencrl -out list");
        check(&cluster, &files, with_list, Err("no current revocation list")).await;
        files.as_authority("root", "-gencrl -out list");
        check(&cluster, &files, with_list, ENCRYPTED).await;
        files.as_authority("root", "-revoke server.crt");
        files.as_authority("root", "-gencrl -out list");
        check(&cluster, &files, with_list, Err("has been revoked")).await;
    }
    let dates = "-startdate 20200101000000Z -enddate 20210101000000Z";
    files.as_authority("root", &format!("-in csr {dates} -out server.crt"));
    files.serve("server", &cluster);
    check(&cluster, &files, verify, Err("is only valid from")).await;
    check(&cluster, &files, "sslmode=require", ENCRYPTED).await;
}

#[tokio::test]
async fn a_client_certificate_needs_its_own_private_key() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    files.issue("client", "postgres", "root", "");
    files.openssl("pkey -in client.key -outform DER -out client.der");
    cluster.set("ssl_ca_file", files.path("root.crt"));
    files.serve("root", &cluster);
    set_rules(&cluster, "hostssl all all 127.0.0.1/32 cert");
    let complete = "sslcert=~client.crt sslkey=~client.key";
    for (settings, expected) in [
        (complete, ENCRYPTED),
        ("sslcert=~client.crt sslkey=~client.der", ENCRYPTED),
        ("sslcert=~client.crt sslkey=~root.key", Err("does not belong")),
        ("sslcert=~client.crt", Err("as sslkey: no such file")),
        ("", Err("requires a valid client certificate")),
    ] {
        check(&cluster, &files, settings, expected).await;
    }
    fs::set_permissions(files.path("client.key"), fs::Permissions::from_mode(0o644)).unwrap();
    check(&cluster, &files, complete, Err("chmod 600")).await;
}

#[tokio::test]
async fn scram_binds_to_certificates_of_each_signature() {
    let Some((cluster, files)) = set_up() else {
        return;
    };
    cluster.sql("ALTER USER postgres PASSWORD 'p'");
    set_rules(&cluster, "host all all 127.0.0.1/32 scram-sha-256");
    for key in [
        EC,
        &format!("{EC} -sha384"),
        "-newkey rsa:2048 -sha512",
        "-newkey rsa:2048 -sha384 -sigopt rsa_padding_mode:pss",
    ] {
        files.self_signed("server", "db.test", key);
        files.serve("server", &cluster);
        for binding in ["require", "prefer", "disable"] {
            let settings = format!("password=p channel_binding={binding}");
            check(&cluster, &files, &settings, ENCRYPTED).await;
        }
    }
    let plain = "password=p channel_binding=require sslmode=disable";
    check(&cluster, &files, plain, Err("it needs TLS")).await;
}
