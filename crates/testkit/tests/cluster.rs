//! The kit against every installed server, since all other tests take its word.

use std::fs;

use pbackup_testkit::{Cluster, Postgres, Scratch, run};

#[test]
fn a_stock_backup_restores_to_the_same_contents() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let source = Cluster::new(&postgres);
        assert_eq!(source.sql("SHOW data_checksums"), "on");
        source.sql("CREATE DATABASE other; CREATE UNLOGGED TABLE u AS SELECT 1 AS n");
        source.sql_in("other", "CREATE TABLE t AS SELECT 1 AS r; VACUUM t");
        let scratch = Scratch::new();
        let copy = scratch.join("copy");
        let mut backup = source.client("pg_basebackup");
        run(backup.args(["-Ncfast", "-D"]).arg(&copy));

        let restored = Cluster::start_on(&postgres, &copy);
        assert_eq!(restored.contents(), source.contents());
        restored.sql_in("other", "UPDATE t SET r = 2");
        assert_ne!(restored.contents(), source.contents());
    }
}

#[test]
fn a_standby_follows_a_load_and_can_be_promoted() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let tablespace = Scratch::new();
    let primary = Cluster::builder(&postgres).checksums(false).start();
    assert_eq!(primary.sql("SHOW data_checksums"), "off");
    let location = tablespace.path().display();
    primary.sql(&format!("CREATE TABLESPACE s LOCATION '{location}'"));
    primary.pgbench_init(1);
    let standby = primary.standby();
    primary.pgbench_load().stop();
    standby.wait_for_replay(&primary);
    assert_eq!(standby.contents(), primary.contents());
    assert!(standby.try_sql("CREATE TABLE t ()").is_err());
    standby.promote();
    standby.sql("CREATE TABLE t ()");
}

#[test]
fn a_server_reloads_recovers_and_explains_a_failed_start() {
    let Some(postgres) = Postgres::newest() else {
        return;
    };
    let cluster = Cluster::new(&postgres);
    cluster.set("work_mem", "7MB");
    cluster.reload();
    assert_eq!(cluster.sql("SHOW work_mem"), "7MB");

    // The failed second server must leave the first one alone.
    let log = Cluster::try_start_on(&postgres, cluster.data_dir()).unwrap_err();
    assert!(log.contains("already exists"), "{log}");
    cluster.crash();
    cluster.start();
    assert!(cluster.log().contains("automatic recovery in progress"));

    cluster.stop();
    fs::remove_file(cluster.data_dir().join("global/pg_control")).unwrap();
    let log = Cluster::try_start_on(&postgres, cluster.data_dir()).unwrap_err();
    assert!(log.contains("pg_control"), "{log}");
}
