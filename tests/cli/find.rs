//! `find`: what it lists, what it leaves out, and that its way back has the data.

use std::fs;

use serde_json::{Value, json};
use testkit::{Cluster, Postgres};

use crate::support::{Runner, Site, flip};

/// Rows that are too wide for a page, so that the table has some in its TOAST table.
const WIDE: &str =
    "(SELECT string_agg(md5(g::text || n::text), '') FROM generate_series(1, 300) n)";

fn table(name: &str, rows: u32) -> String {
    format!(
        "CREATE TABLE {name} (id serial PRIMARY KEY, n int, pad text);
         INSERT INTO {name} (n, pad) SELECT 0, CASE WHEN g <= 3 THEN {WIDE} END FROM generate_series(1, {rows}) g;"
    )
}

fn site_with(tables: &[(&str, u32)]) -> Option<Site> {
    let site = Site::new(&Postgres::newest()?);
    tables.iter().for_each(|(name, rows)| _ = site.source.sql(&table(name, *rows)));
    Some(site)
}

/// A line for each transaction, with each of its changes. A name from the WAL is in brackets.
fn lines(found: &Value) -> Vec<String> {
    let change = |it: &Value| {
        let mut words = vec![it["kind"].as_str().unwrap().to_owned()];
        words.extend(it["rows"].as_u64().map(|rows| rows.to_string()));
        words.extend(it["table"].as_str().map(String::from));
        words.extend(it["table_alias"].as_str().map(|name| format!("({name})")));
        match it["table_number"].as_u64() {
            None => words.push(format!("database {}", it["database"].as_str().unwrap())),
            Some(number) if it["table"].is_null() && it["table_alias"].is_null() => {
                words.push(format!("#{number}"))
            }
            _ => {}
        }
        words.join(" ")
    };
    let line = |it: &Value| Vec::from_iter(it["changes"].as_array().unwrap().iter().map(change));
    found["transactions"].as_array().unwrap().iter().map(|it| line(it).join(", ")).collect()
}

fn restore_before(site: &Site, transaction: &Value) -> Cluster {
    let restored = site.restore(transaction["restore"].as_str().unwrap());
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    restored
}

fn count(server: &Cluster, table: &str) -> String {
    server.sql(&format!("SELECT count(*) FROM {table}"))
}

/// Puts a segment with a list of the running transactions before the time that it returns.
fn later(site: &Site) -> String {
    site.note(&site.source, "before");
    site.source.sql("CHECKPOINT");
    site.note(&site.source, "listed");
    site.source.sql("SELECT pg_sleep(0.05)");
    Site::now(&site.source)
}

#[test]
fn every_major_shows_each_loss_and_no_upkeep() {
    for postgres in Postgres::all() {
        // Not every build has every codec.
        let compression = match postgres.major() {
            15 => "zstd",
            17 => "lz4",
            18 => "off",
            _ => "pglz",
        };
        let site = Site::new(&postgres);
        let server = &site.source;
        server.set("wal_compression", compression);
        server.set("max_prepared_transactions", 2);
        server.restart();
        site.lab.tablespace(server, "space");
        server.sql("CREATE DATABASE shop; CREATE DATABASE moved; CREATE SCHEMA old");
        server.sql_in("shop", &table("items", 5));
        for name in ["orders", "kept", "emptied", "twice", "old.a", "old.b"] {
            server.sql(&table(name, 100));
        }
        server.sql(
            "CREATE MATERIALIZED VIEW summary AS SELECT id, n FROM kept; CREATE UNIQUE INDEX ON summary (id);
             CREATE INDEX spare ON kept (n); CREATE VIEW seen AS SELECT 1",
        );
        site.take(server, "");
        server.sql(&format!(
            "VACUUM FULL kept; CLUSTER kept USING kept_pkey; REINDEX TABLE kept;
             REINDEX TABLE CONCURRENTLY kept; ALTER TABLE orders ALTER n TYPE bigint; CHECKPOINT;
             ALTER TABLE orders SET UNLOGGED; ALTER TABLE orders SET LOGGED;
             REFRESH MATERIALIZED VIEW summary; DROP INDEX spare; DROP VIEW seen;
             CHECKPOINT; CREATE INDEX brief ON kept (n); DROP INDEX brief;
             ALTER SEQUENCE kept_id_seq RESTART 1000; ANALYZE; ANALYZE; VACUUM FULL;
             REINDEX TABLE pg_class; REINDEX TABLE pg_class; VACUUM FULL pg_proc;
             CREATE TEMP TABLE scratch AS SELECT * FROM kept; DELETE FROM scratch; TRUNCATE scratch;
             DROP TABLE scratch; CREATE FUNCTION f() RETURNS int RETURN 1; DROP FUNCTION f;
             BEGIN; {} DELETE FROM staging; TRUNCATE staging; DROP TABLE staging; COMMIT;
             BEGIN; DELETE FROM kept; TRUNCATE emptied; DROP TABLE orders; ROLLBACK;
             BEGIN; DELETE FROM kept; PREPARE TRANSACTION 'no'; ROLLBACK PREPARED 'no';",
            table("staging", 5)
        ));
        server.sql(
            "BEGIN; DELETE FROM kept WHERE id <= 10;
               SAVEPOINT a; DELETE FROM kept WHERE id <= 15; RELEASE a;
               SAVEPOINT b; DELETE FROM kept; SAVEPOINT c; DROP TABLE orders; RELEASE c; ROLLBACK TO b;
             COMMIT;
             UPDATE kept SET n = 1 WHERE id > 60; REFRESH MATERIALIZED VIEW CONCURRENTLY summary;
             TRUNCATE emptied, twice RESTART IDENTITY;
             INSERT INTO twice (n) SELECT generate_series(1, 7); DELETE FROM twice;
             BEGIN; SAVEPOINT a; UPDATE kept SET n = 2 WHERE id = 50; DROP TABLE twice; PREPARE TRANSACTION 'yes';
             COMMIT PREPARED 'yes'; DROP TABLE orders; DROP SCHEMA old CASCADE; DROP DATABASE shop;
             ALTER TABLE kept SET TABLESPACE space; ALTER DATABASE moved SET TABLESPACE space;
             DELETE FROM kept WHERE id = 99; CHECKPOINT;",
        );
        server
            .sql(&format!("{} CHECKPOINT; DELETE FROM young; DROP TABLE young", table("young", 9)));
        site.switch(server);

        let found = site.json("find");
        let expected = [
            "delete 15 kept",
            "update 40 kept",
            "truncate emptied, truncate twice",
            "delete 7 twice",
            "drop twice, update 1 kept",
            "drop orders",
            "drop a, drop b",
            "drop database shop",
            "delete 1 kept",
            "delete 9 (young)",
            "drop (young)",
        ];
        assert_eq!(lines(&found), expected, "PostgreSQL {}", postgres.major());
        let listed = &found["transactions"];
        assert_eq!((&listed[0]["kind"], &listed[0]["rows"]), (&json!("delete"), &json!(15)));
        assert_eq!((&listed[4]["prepared"], &listed[5]["prepared"]), (&json!(true), &json!(false)));
        let arguments = listed[7]["restore"].as_str().unwrap();
        let restored = site.restore(&format!("{arguments} --tablespace-dir @spaces"));
        restored.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(restored.sql_in("shop", "SELECT count(*) FROM items"), "5");
        assert_eq!(restored.sql("SELECT to_regclass('old.a') IS NULL"), "t");
    }
}

#[test]
fn the_way_back_starts_at_the_newest_backup_before_the_commit() {
    let Some(site) = site_with(&[("orders", 50), ("early", 2)]) else { return };
    let server = &site.source;
    server.sql("DROP TABLE early");
    site.take(server, "");
    let second = site.take(server, "");
    Site::commit(server, "last");
    let xid = server.sql("BEGIN; DROP TABLE orders; SELECT pg_current_xact_id(); COMMIT");
    site.ok("find --table orders").says("Found no drop").says("pg_switch_wal()");
    Site::commit(server, "too late");
    site.take(server, "");

    let arguments = format!("{second} --target-xid {xid} --target-exclusive");
    let text = format!("xid {xid}: dropped postgres.public.orders\n  restore   {arguments}\n");
    site.ok("find --since 2h -q").says(&text).says("No backup leads");
    let found = site.json("find");
    assert_eq!(lines(&found), ["drop (early)", "drop orders"]);
    assert_eq!(found["transactions"][0]["restore"], Value::Null);
    let restored = restore_before(&site, &found["transactions"][1]);
    assert_eq!((count(&restored, "orders"), Site::notes(&restored)), ("50".into(), "last".into()));
    site.run("find --since 1h --until 2h").exits(2).says("later than --until");
}

#[test]
fn a_period_reads_back_only_for_an_open_transaction_or_a_name() {
    let Some(site) = site_with(&[("a", 100), ("b", 100), ("c", 100)]) else { return };
    let server = &site.source;
    server.set("max_prepared_transactions", 2);
    server.restart();
    site.take(server, "");
    let old = site.note(server, "old");
    server.sql("TRUNCATE c; INSERT INTO c (n) VALUES (1), (2)");
    later(&site);
    server.sql("BEGIN; DELETE FROM a WHERE id <= 70; PREPARE TRANSACTION 'slow'");
    later(&site);
    let since = later(&site);
    server.sql("COMMIT PREPARED 'slow'; UPDATE b SET n = 1");
    let until = later(&site);
    server.sql("DELETE FROM c");
    site.switch(server);

    assert_eq!(lines(&site.json(&format!("find --since {until}"))), ["delete 2 c"]);
    assert_eq!(lines(&site.json(&format!("find --until {since}"))), ["truncate c"]);
    site.stored(&old).iter().for_each(|copy| flip(copy, 30));
    let found = site.json(&format!("find --since {since} --until {until}"));
    assert_eq!(lines(&found), ["delete 70 a", "update 100 b"]);
    assert_eq!(found["transactions"][0]["complete"], true);
}

#[test]
fn a_truncation_is_found_although_its_page_image_lies_before_the_period() {
    let Some(site) = site_with(&[("a", 1), ("b", 1), ("c", 1), ("d", 1)]) else { return };
    let server = &site.source;
    if server.postgres().major() < 16 {
        return;
    }
    site.take(server, "");
    let without_checkpoint = |statements: &str| {
        site.note(server, "before");
        server.sql("SELECT pg_log_standby_snapshot()");
        site.note(server, "listed");
        let since = server.sql("SELECT pg_sleep(0.05)") + &Site::now(server);
        server.sql(&format!("BEGIN; {statements}; COMMIT"));
        site.switch(server);
        lines(&site.json(&format!("find --since {since}")))
    };
    server.sql("ANALYZE; ALTER TABLE a OWNER TO pg_monitor; TRUNCATE b");
    let load = "CREATE TEMP TABLE t (n int) ON COMMIT DROP; CLUSTER d USING d_pkey; TRUNCATE a";
    assert_eq!(without_checkpoint(load), ["truncate a"]);
    assert_eq!(without_checkpoint("TRUNCATE b; DROP TABLE c"), ["drop c, truncate b"]);
}

#[test]
fn a_mistake_just_before_a_failover_is_found_in_the_heirs_wal() {
    let Some(site) = site_with(&[("orders", 8)]) else { return };
    site.take(&site.source, "");
    let heir = site.source.standby();
    site.archive(&heir);
    site.note(&site.source, "archived");
    site.source.sql("TRUNCATE orders");
    heir.wait_for_replay(&site.source);
    site.source.crash();
    heir.promote();
    site.note(&heir, "promoted");

    let found = site.json("find");
    assert_eq!(lines(&found), ["truncate orders"]);
    assert_eq!(count(&restore_before(&site, &found["transactions"][0]), "orders"), "8");
}

#[test]
fn gaps_and_damage_are_told_and_the_rest_is_searched() {
    let Some(site) = site_with(&[("a", 1), ("b", 1), ("c", 1), ("d", 4)]) else { return };
    let server = &site.source;
    site.take(server, "");
    let segments = ["a", "b", "c"].map(|name| {
        server.sql(&format!("DROP TABLE {name}"));
        site.switch(server)
    });
    let since = later(&site);
    site.take(server, "");
    server.sql("DELETE FROM d");
    site.switch(server);

    let copies = site.stored(&segments[1]);
    copies.iter().for_each(|copy| flip(copy, 30));
    for code in ["wal-copy-damaged", "archive-gap"] {
        let found = site.run("find --json").exits(3).says(&segments[1]).json();
        assert_eq!(found["warning_codes"], json!([code]));
        assert_eq!(lines(&found), ["drop a", "drop c", "delete 4 d"]);
        let ways = [0, 1, 2].map(|at| found["transactions"][at]["restore"].is_string());
        assert_eq!(ways, [true, false, true]);
        assert_eq!(lines(&site.json(&format!("find --since {since}"))), ["delete 4 d"]);
        copies.iter().for_each(|copy| _ = fs::remove_file(copy));
    }
}

#[test]
fn a_mistake_on_an_abandoned_timeline_is_listed_once_and_can_be_reached() {
    let Some(site) = site_with(&[("a", 10), ("b", 20), ("c", 30)]) else { return };
    let server = &site.source;
    site.take(server, "");
    server.sql("DELETE FROM a WHERE id = 1; DROP TABLE b");
    Site::commit(server, "abandoned");
    server.sql("DROP TABLE c");
    site.switch(server);
    server.stop();
    let arguments = site.json("find --table b")["transactions"][0]["restore"].clone();
    let heir = site.restore(&format!("{} --replace", arguments.as_str().unwrap()));
    heir.wait_for("SELECT NOT pg_is_in_recovery()");
    heir.sql("DELETE FROM b");
    site.switch(&heir);
    Site::wait_for_archiver(&heir);

    let found = site.json("find");
    assert_eq!(lines(&found), ["delete 1 a", "drop b", "drop c", "delete 20 b"]);
    let listed = found["transactions"].as_array().unwrap();
    let places = listed.iter().map(|it| {
        let is_named = it["restore"].as_str().unwrap().ends_with("--target-timeline 1");
        (it["timeline"].as_u64().unwrap(), it["abandoned"] == true, is_named)
    });
    let expected = [(1, false, false), (1, true, true), (1, true, true), (2, false, false)];
    assert_eq!(Vec::from_iter(places), expected);
    let old = restore_before(&site, &listed[2]);
    assert_eq!((count(&old, "c"), Site::notes(&old)), ("30".into(), "abandoned".into()));
    let new = restore_before(&site, &listed[3]);
    assert_eq!((count(&new, "b"), Site::notes(&new)), ("20".into(), "".into()));
}

#[test]
fn a_table_is_chosen_by_any_spelling_and_with_its_partitions() {
    let Some(site) = site_with(&[("t", 1)]) else { return };
    let server = &site.source;
    server.sql("CREATE DATABASE shop");
    server.sql_in("shop", &table("t", 2));
    server.sql(&format!(
        "CREATE SCHEMA s; {} {} CREATE TABLE p (id int) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)",
        table("s.t", 3),
        table("\"Odd.\"\"ü\\\"", 4),
    ));
    site.take(server, "");
    server.sql("CREATE TABLE mid PARTITION OF p FOR VALUES FROM (10) TO (20)");
    site.take(server, "--incremental latest");
    server.sql(
        "CREATE TABLE high PARTITION OF p FOR VALUES FROM (20) TO (30);
         INSERT INTO p SELECT generate_series(0, 29); ALTER TABLE s.t RENAME TO u",
    );
    let since = later(&site);
    server.sql(
        "DELETE FROM t; DELETE FROM s.u; DELETE FROM \"Odd.\"\"ü\\\";
         UPDATE p SET id = 15 WHERE id < 2; DELETE FROM p WHERE id > 26; TRUNCATE p; DROP TABLE p",
    );
    server.sql_in("shop", "DELETE FROM t");
    server.sql("DROP DATABASE shop");
    site.switch(server);

    let find = |flags: &str| lines(&site.json(&format!("find --since {since} {flags}")));
    assert_eq!(find("--table public.t --database postgres"), ["delete 1 t"]);
    assert_eq!(find("--table S.U"), ["delete 3 t (u)"]);
    assert_eq!(find("--table shop.public.t"), ["delete 2 t", "drop database shop"]);
    assert_eq!(find("--database shop"), ["delete 2 t", "drop database shop"]);
    assert_eq!(find("--table t").len(), 4);
    for spelling in ["Odd.\"ü\\", "public.Odd.\"ü\\", "public.\"Odd.\"\"ü\\\""] {
        assert_eq!(find(&format!("--table {spelling}")), ["delete 4 Odd.\"ü\\"]);
    }
    let expected = [
        "update 2 low",
        "delete 3 (high)",
        "truncate low, truncate mid, truncate (high)",
        "drop p, drop low, drop mid, drop (high)",
    ];
    assert_eq!(find("--table p"), expected);
    site.ok("find --table typo").says("no table \"typo\" is known").says("Found no drop");
}

#[test]
fn without_names_or_page_images_the_numbers_still_tell() {
    let Some(postgres) = Postgres::newest() else { return };
    for has_names in [false, true] {
        let site = Site::without_repository(&postgres);
        let server = &site.source;
        server.set("full_page_writes", if has_names { "off" } else { "on" });
        server.sql(&(table("a", 5) + &table("b", 5) + &table("c", 5)));
        server.sql("CREATE INDEX spare ON a (n)");
        let oid = server.sql("SELECT 'a'::regclass::oid");
        site.ok("init a/pg b/pg");
        site.archive(server);
        let old = site.note(server, "defined");
        site.stored(&old).iter().for_each(|copy| fs::remove_file(copy).unwrap());
        if has_names {
            site.take(server, "");
        }
        server.sql(
            "CHECKPOINT; DELETE FROM a WHERE id = 5; REINDEX TABLE a; DROP INDEX spare; VACUUM FULL a;
             TRUNCATE b; DROP TABLE c",
        );
        site.switch(server);
        let expected = match has_names {
            true => ["delete 1 a", "truncate b", "drop c"].map(String::from),
            false => [&format!("delete 1 #{oid}"), "truncate (b)", "drop (c)"].map(String::from),
        };
        assert_eq!(lines(&site.json("find")), expected);
        if !has_names {
            site.ok("find --table a").says("left out 1 transaction");
            assert_eq!(lines(&site.json(&format!("find --table {oid}"))), expected[..1]);
        }
    }
}

#[test]
fn encrypted_and_filtered_wal_is_searched_with_its_key() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (server, key) = (&site.source, site.lab.key("key"));
    site.ok("init a/pg");
    site.ok("init --upgrade a/pg");
    site.ok("find").says("no WAL to search");
    let (program, repository) = (site.program(), site.lab.path("a/pg"));
    let push = format!("{} wal-push --repo {}", program.display(), repository.display());
    server.set("archive_command", format!("{push} -Z zstd:level=1,columns --encrypt-to {key} %p"));
    server.reload();
    server.sql(&table("orders", 5));
    site.take(server, &format!("--encrypt-to {key}"));
    server.sql("TRUNCATE orders");
    site.switch(server);

    site.run("find").fails("--identity");
    assert_eq!(lines(&site.json("find --identity key")), ["truncate orders"]);
}
