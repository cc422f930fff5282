//! Changes that page LSNs do not show, and chains that pg_combinebackup restores wrongly.

use std::process::Command;

use testkit::{Cluster, Postgres, run};

use crate::support::{Lab, Runner, fill, touch};

/// Two sets of incrementals on one full backup: by the best method, and by hashes.
struct Trap {
    lab: Lab,
    source: Cluster,
    steps: usize,
}

/// With checksums the server logs more, and with few buffers it extends tables by less.
fn cluster(postgres: &Postgres) -> Cluster {
    let builder = Cluster::builder(postgres).checksums(false);
    builder.setting("autovacuum", "off").setting("shared_buffers", "128MB").start()
}

impl Trap {
    /// To pbackup, 16 is as 15.
    fn each(prepare: &str, test: impl Fn(&mut Self)) {
        let mut all = Postgres::all();
        all.retain(|postgres| postgres.major() != 16);
        for postgres in all {
            let source = cluster(&postgres);
            fill(&source);
            source.sql(prepare);
            let lab = Lab::new();
            lab.take(&source, "-N -F plain -o auto0");
            lab.take(&source, "-N -o hashes0 --changes hashes");
            test(&mut Self { lab, source, steps: 0 });
        }
    }

    fn step(&mut self, statements: &str) {
        self.source.sql(statements);
        let (from, to) = (self.steps, self.steps + 1);
        self.lab.take(&self.source, &format!("-N -F plain -i auto{from} -o auto{to}"));
        self.lab.take(&self.source, &format!("-N -i hashes{from} -o hashes{to} --changes hashes"));
        self.steps = to;
    }

    /// Compares the values, and `query`, in our restores and in that by pg_combinebackup.
    #[track_caller]
    fn check(&self, query: &str) {
        let (lab, source, postgres) = (&self.lab, &self.source, self.source.postgres());
        let expected = source.sql(query);
        for method in ["auto", "hashes"] {
            let restored = lab.assert_restores(source, &format!("{method}{}", self.steps));
            assert_eq!(restored.sql(query), expected, "{method} on {}", postgres.major());
        }
        if postgres.major() >= 17 && postgres.has_stock_tools() {
            let chain: String = (0..=self.steps).map(|step| format!(" auto{step}")).collect();
            lab.stock(source, &format!("pg_combinebackup -N -o by-stock{chain}"));
            let restored = Cluster::start_on(postgres, lab.path("by-stock"));
            assert_eq!((restored.contents(), restored.sql(query)), (source.contents(), expected));
        }
    }
}

const BY_INDEX: &str =
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(id) FROM t WHERE id > 0";
const MAP_IS_RIGHT: &str = "SELECT count(*) FROM pg_check_visible('t');
    SELECT count(*) FROM pg_visibility('t') WHERE all_visible AND NOT pd_all_visible;
    SELECT pg_relation_size('t', 'vm'), pg_relation_size('t')";

#[test]
fn the_visibility_map_and_the_page_flags_follow_deletes_and_vacuums() {
    Trap::each("CREATE EXTENSION pg_visibility; UPDATE t SET n = 1 WHERE id % 50 = 0", |trap| {
        trap.step("SELECT count(*) FROM t; VACUUM t");
        trap.step("DELETE FROM t WHERE id % 40 = 0");
        trap.check(&format!("{BY_INDEX}; {MAP_IS_RIGHT}"));
    });
}

#[test]
fn a_truncation_clears_the_end_of_the_visibility_map() {
    Trap::each("CREATE EXTENSION pg_visibility", |trap| {
        trap.step("DELETE FROM t WHERE id > 30000; VACUUM t");
        trap.step("INSERT INTO t SELECT g, 1, 'x' FROM generate_series(50000, 60000) g; DELETE FROM t WHERE id > 55000");
        trap.check(&format!("{BY_INDEX}; {MAP_IS_RIGHT}"));
    });
}

const SHRINK: &str = "DELETE FROM t WHERE id > 20000; VACUUM t";
/// COPY extends the table by many pages at once, and logs only those that it fills.
/// The rows are too long for the room that is left in the old pages, so the file is not stored whole.
const REGROW: &str =
    "COPY t FROM PROGRAM 'seq -f %0300g 100000 101900 | sed \"s/.*/&,0,&/\"' (FORMAT csv)";

/// Before 16, COPY extends a table one page at a time.
#[track_caller]
fn assert_has_unlogged_pages(source: &Cluster) {
    let spare =
        source.sql("SELECT pg_relation_size('t') / 8192 - 1 - (max(ctid)::text::point)[0] FROM t");
    assert!(spare != "0" || source.postgres().major() < 16, "the trap is not set");
}

#[test]
fn deleted_rows_stay_gone_when_a_table_shrinks_and_grows_again() {
    Trap::each("SELECT", |trap| {
        trap.step(&format!("{SHRINK}; {REGROW}"));
        assert_has_unlogged_pages(&trap.source);
        let whole = format!("auto{}/{}", trap.steps, crate::support::file_of(&trap.source, "t"));
        assert!(!trap.lab.has(whole), "the trap is not set");
        trap.check("SELECT count(*) FROM t");
    });
}

#[test]
fn deleted_rows_stay_gone_when_the_table_grows_one_backup_later() {
    Trap::each("SELECT", |trap| {
        trap.step(SHRINK);
        trap.step(REGROW);
        assert_has_unlogged_pages(&trap.source);
        let whole = format!("auto{}/{}", trap.steps, crate::support::file_of(&trap.source, "t"));
        assert!(!trap.lab.has(whole), "the trap is not set");
        trap.check("SELECT count(*) FROM t");
    });
}

#[test]
fn a_server_made_chain_with_that_defect_is_combined_rightly_with_a_warning() {
    for postgres in Postgres::with_stock_tools_since(17) {
        let (lab, source) = (Lab::new(), cluster(&postgres));
        fill(&source);
        lab.stock(&source, "pg_basebackup -c fast -N -D 0");
        for (step, statements) in [SHRINK, REGROW].into_iter().enumerate() {
            source.sql(statements);
            lab.stock(
                &source,
                &format!("pg_basebackup -c fast -N -i {step}/backup_manifest -D {}", step + 1),
            );
        }
        assert_has_unlogged_pages(&source);
        lab.assert_restores(&source, "0 1 2");
        lab.ok("combine 0 1 2 -N -o ours")
            .says("pg_combinebackup would bring its deleted blocks back");
        lab.stock(&source, "pg_combinebackup -N -o by-stock 0 1 2");
        assert_ne!(
            Cluster::start_on(&postgres, lab.path("by-stock")).contents(),
            source.contents()
        );
    }
}

#[test]
fn a_database_that_is_replaced_by_copying_files_is_stored_anew() {
    let prepare =
        "CREATE DATABASE one;\n\\c one\nCREATE TABLE x AS SELECT generate_series(1, 9000) n;
        \\c postgres\nCREATE DATABASE copy TEMPLATE one OID 50000 STRATEGY file_copy;
        \\c one\nUPDATE x SET n = -n; VACUUM x";
    Trap::each(prepare, |trap| {
        trap.step(
            "DROP DATABASE copy; CREATE DATABASE copy TEMPLATE one OID 50000 STRATEGY file_copy",
        );
        trap.lab.tablespace(&trap.source, "space");
        trap.source.sql("ALTER DATABASE one SET TABLESPACE space");
        trap.source.sql_in("one", "DELETE FROM x WHERE n % 2 = 0");
        trap.step("ALTER DATABASE one SET TABLESPACE pg_default; DROP TABLESPACE space; CREATE DATABASE logged TEMPLATE one");
        trap.check("SELECT count(*) FROM pg_database");
    });
}

#[test]
fn pages_without_a_useful_lsn_are_not_missed() {
    let prepare = "CREATE TABLE p AS SELECT point(g, g % 77) p, g FROM generate_series(1, 20000) g;
        CREATE INDEX sorted ON p USING gist (p); CREATE INDEX hashed ON p USING hash (g);
        CREATE UNLOGGED TABLE u AS SELECT * FROM p; CREATE TABLE l AS SELECT * FROM p";
    Trap::each(prepare, |trap| {
        trap.step("UPDATE p SET g = -g, p = point(-g, 0) WHERE g % 3 = 0; REINDEX TABLE p");
        trap.step("ALTER TABLE u SET LOGGED; ALTER TABLE l SET UNLOGGED; INSERT INTO p SELECT p, g + 50000 FROM p");
        trap.check(
            "SET enable_seqscan = off; SELECT count(*) FROM p WHERE p <@ box '(-9000,0),(9000,50)';
             SELECT count(*) FROM generate_series(-900, 900) n WHERE (SELECT true FROM p WHERE g = n)",
        );
    });
}

#[test]
fn a_load_that_wrote_no_wal_is_found() {
    Trap::each("CREATE TABLE loaded AS SELECT 1 n", |trap| {
        let set = |source: &Cluster, level: &str, senders: u32| {
            source.set("wal_level", level);
            source.set("max_wal_senders", senders);
            if source.postgres().major() >= 17 {
                source.set("summarize_wal", senders > 0);
            }
            source.restart();
        };
        set(&trap.source, "minimal", 0);
        trap.source.sql("SET wal_skip_threshold = 0; BEGIN; TRUNCATE loaded; INSERT INTO loaded SELECT id FROM t; COMMIT");
        set(&trap.source, "replica", 4);
        trap.step("SELECT");
        assert_eq!(trap.lab.json("info auto1")["parent"]["method"], "hashes");
        trap.check("SELECT count(*) FROM loaded");
    });
}

#[test]
fn turning_checksums_on_needs_hashes() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).checksums(false).start());
    fill(&source);
    lab.take(&source, "-o full");
    source.stop();
    run(postgres.command("pg_checksums").args(["--enable", "--no-sync"]).arg(source.data_dir()));
    source.start();
    touch(&source);
    assert_eq!(lab.take(&source, "-i full -o ours")["changes"]["method"], "hashes");
    let restored = lab.assert_restores(&source, "full ours");
    restored.stop();
    run(Command::new(postgres.bindir().join("pg_checksums"))
        .arg("--check")
        .arg(restored.data_dir()));
    if postgres.major() >= 17 {
        lab.stock(&source, "pg_basebackup -c fast -N -i full/backup_manifest -D by-server");
        lab.run("combine full by-server -o refused").fails("data checksums were turned on");
    }
}

#[test]
fn a_table_of_several_segments_may_lose_its_last_ones() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (
        Lab::new(),
        Cluster::builder(&postgres).checksums(false).setting("autovacuum", "off").start(),
    );
    // Zero pages are valid, so the table passes 1 GiB without the server writing that much.
    source.sql("CREATE TABLE big AS SELECT generate_series(1, 5000) n; CHECKPOINT");
    let first = source.data_dir().join(crate::support::file_of(&source, "big"));
    source.stop();
    let resize = |path: std::path::PathBuf, bytes| {
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap()
            .set_len(bytes)
            .unwrap()
    };
    resize(first.clone(), 1 << 30);
    resize(first.with_extension("1"), 8192 * 20);
    testkit::give_to_server_user(source.data_dir());
    source.start();
    source.sql("INSERT INTO big SELECT generate_series(1, 20000)");
    assert_eq!(source.sql("SELECT max(ctid) > '(131072,0)' FROM big"), "t");
    lab.take(&source, "-N -Z lz4 -o 0");
    source.sql(
        "DELETE FROM big WHERE ctid > '(131130,0)'; UPDATE big SET n = 0 WHERE n = 1; VACUUM big",
    );
    assert!(lab.take(&source, "-N -i 0 -o 1")["bytes"].as_u64().unwrap() < 100 << 20);
    let size = "SELECT pg_relation_size('big')";
    assert_eq!(lab.assert_restores(&source, "0 1").sql(size), source.sql(size));
    source.sql("DELETE FROM big WHERE ctid > '(100,0)'; VACUUM big");
    lab.take(&source, "-N -i 1 -o 2");
    assert_eq!(lab.assert_restores(&source, "0 1 2").sql(size), source.sql(size));
}
