//! `drill`.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, Tree, file_of, fill};

#[test]
fn a_drill_reads_the_data_and_leaves_the_archive_and_the_source_as_they_were() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        let source = &site.source;
        source.set("max_prepared_transactions", 3);
        source.set("max_worker_processes", 20);
        source.set("shared_preload_libraries", "pg_stat_statements");
        source.restart();
        site.lab.tablespace(source, "space");
        source.sql(
            "CREATE TABLE a TABLESPACE space AS SELECT generate_series(1, 123456) id; CREATE INDEX ON a (id);
             CREATE DATABASE \"it's\"; ALTER DATABASE \"it's\" SET default_transaction_read_only = on;
             BEGIN; LOCK a; PREPARE TRANSACTION 'held'",
        );
        site.take(source, "-X none");
        source.stop();
        let trees = || [site.lab.path(""), source.data_dir().into()].map(Tree::exactly);
        let before = trees();
        let mut drill = site.command(&format!(
            "drill latest --temp-dir /tmp --json --bindir {}",
            postgres.bindir().display()
        ));
        let report: serde_json::Value = serde_json::from_str(&testkit::run(
            drill.env("PGHOSTADDR", "127.0.0.1").env("PGPORT", "1"),
        ))
        .unwrap();
        assert!(
            report["rows"].as_u64().unwrap() > 123_456 && report["recovery_seconds"].is_f64(),
            "{report}"
        );
        assert_eq!(report["databases"], 3);
        trees()
            .iter()
            .zip(&before)
            .for_each(|(after, before)| after.assert_equals(before, "after the drill"));
    }
}

#[test]
fn a_drill_finds_damage_that_no_checksum_of_the_backup_can() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).checksums(false).start());
    fill(&source);
    let file = source.data_dir().join(file_of(&source, "t"));
    // Nobody tells the drill whom to connect as.
    source.sql("CREATE ROLE other SUPERUSER LOGIN; SET SESSION AUTHORIZATION other; ALTER ROLE postgres RENAME TO boss");
    source.stop();
    let take = |name| lab.ok(&format!("take {} -N -o {name}", source.data_dir().display()));
    take("sound");
    let mut bytes = fs::read(&file).unwrap();
    bytes[8192 + 12..8192 + 20].fill(0xFF);
    fs::write(&file, bytes).unwrap();
    take("damaged");

    fs::create_dir(lab.path("scratch")).unwrap();
    let drill = |name| {
        lab.run(&format!(
            "drill {name} --temp-dir scratch --bindir {}",
            postgres.bindir().display()
        ))
    };
    drill("sound").exits(0).says("passed");
    lab.ok("verify damaged");
    drill("damaged").exits(1).says("problem: public.t in").says("invalid page");
    lab.run("drill sound --temp-dir scratch --bindir scratch").fails("--bindir");
    assert_eq!(fs::read_dir(lab.path("scratch")).unwrap().count(), 0);
}
