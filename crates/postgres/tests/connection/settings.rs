//! What people type means to us what it means to `psql`.

use testkit::{Cluster, Postgres, Scratch, run};

use crate::{ask_both, assert_outcome, connect, set_rules, value, write_private};

const NAME: &str = "SHOW application_name";

#[tokio::test]
async fn connection_strings_and_uris_read_as_in_psql() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::builder(&postgres).tcp().start();
    let port = cluster.port();
    let socket = cluster.socket_dir().to_str().unwrap().replace('/', "%2F");
    for (dbname, expected) in [
        (" application_name = a\tuser=postgres\r\n", Ok("a")),
        (r"application_name='a \'b\' \\'user=postgres", Ok(r"a 'b' \")),
        (r"application_name=a\ b'c", Ok("a b'c")),
        ("application_name=a application_name=b", Ok("b")),
        ("replication=Off connect_timeout=' +9\x0b'", Ok("env")),
        ("application_name=a b", Err("setting 2 has no")),
        ("APPLICATION_NAME=a", Err("unknown connection setting")),
        ("sslmode=Disable", Err("expected one of")),
        ("host=127.0.0.1 sslmode=require", Err("does not offer TLS")),
        ("sslmode=verify-full", Ok("env")),
        ("host=127.0.0.1 keepalives_idle=9 keepalives_count=3 tcp_user_timeout=90000", Ok("env")),
        ("absent", Err("database \"absent\" does not exist")),
        ("postgresql://", Ok("env")),
        (&format!("postgres://postgres@127.0.0.1:{port}/postgres"), Ok("env")),
        (&format!("postgresql://{socket}?application_name=a+%26b"), Ok("a+&b")),
        ("postgresql:///?application_name=a=b", Err("needs one")),
        ("postgresql:///?application_name=%zz", Err("hexadecimal")),
        ("postgresql://127.0.0.1?ssl=true", Err("does not offer TLS")),
    ] {
        let outcome = ask_both(&cluster, dbname, &[("PGAPPNAME", "env")], NAME).await;
        assert_outcome(outcome, expected, dbname);
    }
    let outcome = ask_both(&cluster, "options='-c work_mem=7MB'", &[], "SHOW work_mem").await;
    assert_eq!(outcome.unwrap(), "7MB");
}

#[tokio::test]
async fn service_files_read_as_in_psql() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let (cluster, home) = (Cluster::new(&postgres), Scratch::new());
    let directory = home.path().to_str().unwrap();
    let variables = [("HOME", directory), ("PGSYSCONFDIR", directory), ("PGAPPNAME", "env")];
    write_private(&home.join("pg_service.conf"), "[s]\napplication_name=system");
    let cases: &[(&[u8], _)] = &[
        (b"# caf\xe9\r\n\r\n  [s] x\r\n\tapplication_name=a b \r\n", Ok("a b")),
        (b"\x0b[s]\n\x0capplication_name=a\x0b", Ok("a")),
        (b"\xef\xbb\xbf[s]\napplication_name=a", Ok("system")),
        (b"[s]\napplication_name= 'a' # b", Ok(" 'a' # b")),
        (b"[s]\napplication_name=a\napplication_name=b", Ok("a")),
        (b"[r]\nnonsense\n[s]\n[s]\napplication_name=b", Ok("env")),
        (b"[S]\napplication_name=a\n[ s ]\n[st]", Ok("system")),
        (b"[s]\napplication_name = a", Err("line 2 of service file")),
        (b"[s]\nApplication_Name=a", Err("unknown keyword")),
        (b"[s]\n; comment", Err("is not keyword=value")),
        (b"[s]\nservice=t", Err("cannot be nested")),
    ];
    for (contents, expected) in cases {
        write_private(&home.join(".pg_service.conf"), contents);
        let outcome = ask_both(&cluster, "service=s", &variables, NAME).await;
        assert_outcome(outcome, *expected, &String::from_utf8_lossy(contents));
    }
    let absent = [("PGSERVICEFILE", "/nonexistent"), ("PGSERVICE", "s"), variables[1]];
    let outcome = ask_both(&cluster, "postgres", &absent, NAME).await;
    assert_outcome(outcome, Err("could not read service file"), "no file");
}

#[tokio::test]
async fn password_files_read_as_in_psql() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let (cluster, home) = (Cluster::new(&postgres), Scratch::new());
    cluster.sql(r"CREATE USER u PASSWORD 'a:b\'");
    set_rules(&cluster, "local all u scram-sha-256");
    let exact = format!(r"{}:{}:postgres:u:a\:b\\", cluster.socket_dir().display(), cluster.port());
    let (missing, wrong) = (Err("wants a password"), Err("authentication failed"));
    for (contents, expected) in [
        (exact.as_str(), Ok("u")),
        ("#*:*:*:*:x\r\n\r\nshort:line\r\n*:*:*:u:a\\:b\\\\\r\n", Ok("u")),
        (r"*:*:*:\u:a\:b\", Ok("u")),
        (r"*:*:*:*:a\:b\\:comment", Ok("u")),
        (r"*:*:*:*:a\:b\\ ", wrong),
        ("*:*:*:*:first\n*:*:*:u:a\\:b\\\\", wrong),
        ("*:*:*:*:\n*:*:*:u:a\\:b\\\\", missing),
        (r" *:*:*:*:a\:b\\", missing),
        (r"*:*:*:U:a\:b\\", missing),
        (r"\*:*:*:*:a\:b\\", missing),
        (r"*:*:post*:*:a\:b\\", missing),
        (r"localhost:*:*:*:a\:b\\", missing),
    ] {
        write_private(&home.join(".pgpass"), contents);
        let variables = [("HOME", home.path().to_str().unwrap())];
        let outcome = ask_both(&cluster, "user=u", &variables, "SELECT user").await;
        assert_outcome(outcome, expected, contents);
    }
}

#[tokio::test]
async fn a_list_of_hosts_is_searched_for_the_right_kind_of_server() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let (primary, empty) = (Cluster::new(&postgres), Scratch::new());
    let standby = primary.standby();
    let [first, second] = [&primary, &standby].map(|cluster| cluster.socket_dir().display());
    let (nothing, ports) = (empty.path().display(), [primary.port(), standby.port()]);
    let both = &format!("host={nothing},{first},{second} port=1,{},{}", ports[0], ports[1]);
    for (hosts, target, expected) in [
        (both.as_str(), "any", Ok("f")),
        (both, "read-write", Ok("f")),
        (both, "primary", Ok("f")),
        (both, "read-only", Ok("t")),
        (both, "standby", Ok("t")),
        (both, "prefer-standby", Ok("t")),
        ("", "prefer-standby", Ok("f")),
        ("", "standby", Err("the server is a primary")),
    ] {
        let dbname = format!("{hosts} target_session_attrs={target}");
        let outcome = ask_both(&primary, &dbname, &[], "SELECT pg_is_in_recovery()").await;
        assert_outcome(outcome, expected, &dbname);
    }
}

#[tokio::test]
async fn an_abstract_socket_is_reached_by_its_name() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::new(&postgres);
    let directory = cluster.socket_dir().display();
    let options = format!("-h '' -p {} -k {directory},@{directory}", cluster.port());
    let mut restart = postgres.command("pg_ctl");
    restart.args(["restart", "-l", "/dev/null", "-o", &options, "-D"]);
    run(restart.arg(cluster.data_dir()));
    let mut connection = connect(&cluster, &format!("host=@{directory}")).await;
    assert_eq!(value(&mut connection, "SELECT 1").await, "1");
}
