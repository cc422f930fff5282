//! Queries, and the ways that a session ends.

use pbackup_postgres::connection::{Connection, quote_identifier, quote_literal};
use testkit::{Cluster, Postgres};

use crate::{connect, resolve, value};

/// Starts a query that would take an hour, and drops its future once the server is running it.
pub async fn abandon_a_query(cluster: &Cluster, connection: &mut Connection) {
    let mut observer = connect(cluster, "").await;
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    tokio::select! {
        outcome = connection.query("SELECT pg_sleep(3600)") => panic!("{outcome:?}"),
        () = async { while value(&mut observer, sleepers).await == "0" {} } => {}
    }
}

#[tokio::test]
async fn queries_yield_rows_errors_and_warnings() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::new(&postgres);
    let mut connection = connect(&cluster, "").await;
    assert_eq!(value(&mut connection, "SHOW application_name").await, "pbackup");

    let query = "SELECT 0; SELECT n, NULL, repeat('é', 500000) FROM generate_series(1, 2) n";
    let rows = connection.query(query).await.unwrap();
    assert_eq!((rows.len(), rows[1].parse::<u8>(0).unwrap()), (2, 2));
    assert_eq!((rows[0].bytes(1), rows[0].bytes(3)), (None, None));
    assert_eq!(rows[0].text(2).unwrap(), "é".repeat(500_000));
    assert!(rows[0].text(1).unwrap_err().to_string().ends_with("is NULL"));
    assert!(rows[0].parse::<bool>(0).is_err());
    for rowless in ["", "SELECT 1; SET work_mem = 4096"] {
        assert!(connection.query(rowless).await.unwrap().is_empty());
    }

    let raise = "DO $$BEGIN RAISE E'a\\nb' USING DETAIL = 'No.', HINT = 'Try again.'; END$$";
    let error = connection.query(raise).await.unwrap_err();
    assert_eq!(error.sqlstate(), Some("P0001"));
    assert_eq!(error.to_string(), "a b\ndetail: No.\nhint: Try again.");
    assert!(connection.query("SELECT '\0'").await.is_err());

    let text = r#"it's "a" \ b"#;
    let (literal, name) = (quote_literal(text), quote_identifier(text));
    let query = format!("SELECT {name} FROM (SELECT {literal} AS {name}) t");
    assert_eq!(value(&mut connection, &query).await, text);

    let noise =
        "DO $$BEGIN FOR n IN 1..150 LOOP RAISE NOTICE 'x'; RAISE WARNING '%', n; END LOOP; END$$";
    connection.query(noise).await.unwrap();
    let notices = connection.take_notices();
    assert_eq!(notices[99..], ["100", "50 more warnings are in the server's log"]);
    assert!(connection.take_notices().is_empty());
}

#[tokio::test]
async fn a_cancelled_query_leaves_the_session_usable() {
    for postgres in Postgres::all() {
        let cluster = Cluster::new(&postgres);
        let mut connection = connect(&cluster, "").await;
        abandon_a_query(&cluster, &mut connection).await;
        let canceller = connection.canceller();
        // Spawning proves that the futures can move between threads.
        let task = tokio::spawn(async move {
            canceller.cancel().await.unwrap();
            value(&mut connection, "SELECT 'next'").await
        });
        assert_eq!(task.await.unwrap(), "next");
        assert!(cluster.log().contains("canceling statement due to user request"));
    }
}

#[tokio::test]
async fn closing_drops_temporary_slots_even_during_a_query() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::new(&postgres);
    let mut observer = connect(&cluster, "").await;
    let slots = "SELECT count(*) FROM pg_replication_slots";
    for is_busy in [false, true] {
        let settings = resolve(&cluster, "", &[]).unwrap();
        let connecting = tokio::spawn(async move { Connection::connect(&settings).await });
        let mut connection = connecting.await.unwrap().unwrap();
        let create = "SELECT pg_create_physical_replication_slot('s', true, true)";
        connection.query(create).await.unwrap();
        assert_eq!(value(&mut observer, slots).await, "1");
        if is_busy {
            abandon_a_query(&cluster, &mut connection).await;
        }
        connection.close().await;
        assert_eq!(value(&mut observer, slots).await, "0");
    }
}

#[tokio::test]
async fn a_server_that_goes_away_is_an_error_with_its_reason() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::new(&postgres);
    let mut idle = connect(&cluster, "").await;
    let pid = value(&mut idle, "SELECT pg_backend_pid()").await;
    cluster.sql(&format!("SELECT pg_terminate_backend({pid}, 300000)"));
    assert_eq!(idle.query("SELECT 1").await.unwrap_err().sqlstate(), Some("57P01"));
    let again = idle.query("SELECT 1").await.unwrap_err();
    assert!(again.to_string().contains("lost earlier"), "{again}");

    let mut busy = connect(&cluster, "").await;
    abandon_a_query(&cluster, &mut busy).await;
    cluster.crash();
    let lost = busy.query("SELECT 1").await.unwrap_err();
    assert!(lost.to_string().starts_with("lost the connection"), "{lost}");
    busy.close().await;

    let settings = resolve(&cluster, "", &[]).unwrap();
    assert_eq!(
        Connection::connect(&settings).await.unwrap_err().to_string(),
        format!(
            "could not connect to {settings}: no such file or directory\
             \nhint: Check that the server is running and listens there."
        )
    );
}
