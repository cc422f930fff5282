//! The WAL decoder against pg_waldump.

use std::fs;
use std::path::PathBuf;

use pbackup_postgres::Lsn;
use pbackup_postgres::control::{self, ControlFile};
use pbackup_postgres::wal::{Page, Pages, Reader, Segment, SegmentSize};
use testkit::{Cluster, Postgres, run};

struct Directory(PathBuf, Option<(Segment, Vec<u8>)>);

fn size() -> SegmentSize {
    SegmentSize::new(1 << 20).unwrap()
}

impl Pages for Directory {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        let segment =
            Segment { timeline: pbackup_postgres::Timeline(1), number: size().segment_of(lsn) };
        if self.1.as_ref().is_none_or(|(held, _)| *held != segment) {
            self.1 = Some((segment, fs::read(self.0.join(segment.file_name(size()))).ok()?));
        }
        self.1.as_ref()?.1[(lsn.0 % size().bytes()) as usize..].first_chunk()
    }
}

/// A line for each record, and one for each of its blocks.
fn ours(cluster: &Cluster, start: Lsn) -> Vec<String> {
    let (mut pages, mut lines) = (Directory(cluster.data_dir().join("pg_wal"), None), Vec::new());
    let mut reader = Reader::new(start, size());
    while let Some(record) = reader.next(&mut pages) {
        lines.push(record.lsn.to_string());
        let described = record.blocks(|reference| {
            let (relation, block) = (reference.relation, reference.block);
            let fork = ["", " fork fsm", " fork vm", " fork init"][relation.fork as usize];
            let image = if reference.has_image { " FPW" } else { "" };
            let (space, database, number) =
                (relation.tablespace, relation.database, relation.number);
            lines.push(format!("rel {space}/{database}/{number}{fork} blk {block}{image}"));
            assert!(!reference.is_read() || !reference.has_image);
        });
        described.unwrap();
    }
    lines
}

#[test]
fn every_record_and_block_is_as_pg_waldump_lists_it() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let builder = Cluster::builder(&postgres).setting("wal_keep_size", "1GB");
        let cluster = builder.setting("wal_level", "logical").start();
        let start = size().start_of(
            size().segment_of(cluster.sql("SELECT pg_current_wal_lsn()").parse().unwrap()),
        );
        cluster.sql(
            "CREATE TABLE t AS SELECT g id, md5(g::text) pad FROM generate_series(1, 9000) g;
             CREATE INDEX ON t (pad); CREATE UNLOGGED TABLE u (id int PRIMARY KEY); VACUUM t; CHECKPOINT;
             UPDATE t SET pad = md5(pad) WHERE id % 7 = 0; SELECT pg_switch_wal(); CHECKPOINT;
             SET wal_compression = pglz; DELETE FROM t WHERE id % 11 = 0; VACUUM t;
             SELECT pg_logical_emit_message(false, 'long', repeat('x', 2500000));
             SELECT pg_replication_origin_create('o'); SELECT pg_replication_origin_session_setup('o');
             BEGIN; SAVEPOINT s; INSERT INTO t VALUES (0, 'a'); COMMIT;
             SET wal_consistency_checking = 'heap'; UPDATE t SET id = -id WHERE id < 50",
        );
        cluster.stop();
        let mut dump = postgres.command("pg_waldump");
        let end = ours(&cluster, start).pop().unwrap().parse::<Lsn>().unwrap();
        dump.arg("-p").arg(cluster.data_dir().join("pg_wal")).args(["-s", &start.to_string()]);
        let listed = run(dump.args(["-e", &Lsn(end.0 + 8192).to_string(), "-n"]).arg(
            ours(&cluster, start)
                .iter()
                .filter(|line| !line.starts_with("rel"))
                .count()
                .to_string(),
        ));
        assert!(listed.trim_end().lines().last().unwrap().contains("CHECKPOINT_SHUTDOWN"));
        let mut theirs = Vec::new();
        for line in listed.lines().filter(|line| line.starts_with("rmgr")) {
            let lsn = line.split("lsn: ").nth(1).unwrap().split(',').next().unwrap();
            theirs.push(lsn.parse::<Lsn>().unwrap().to_string());
            let blocks =
                line.split(", blkref #").skip(1).map(|block| block.split_once(": ").unwrap().1);
            theirs.extend(blocks.map(|block| block.replace(" FPW for WAL verification", "")));
        }
        assert!(
            theirs.len() > 20_000 && ours(&cluster, start) == theirs,
            "PostgreSQL {}",
            postgres.major()
        );
    }
}

#[test]
fn a_record_that_a_crash_cut_short_is_passed_over() {
    for postgres in Postgres::all() {
        let builder = Cluster::builder(&postgres).setting("wal_keep_size", "1GB");
        let cluster = builder.setting("autovacuum", "off").start();
        let start: Lsn = cluster.sql("SELECT pg_current_wal_insert_lsn()").parse().unwrap();
        let last = cluster
            .sql("SELECT pg_walfile_name(pg_logical_emit_message(true, '', repeat('x', 1500000)))");
        cluster.crash();
        fs::remove_file(cluster.data_dir().join("pg_wal").join(last)).unwrap();
        cluster.start();
        cluster.stop();
        let control = fs::read(cluster.data_dir().join(control::PATH)).unwrap();
        let shutdown = ControlFile::parse(&control).unwrap().checkpoint;
        assert_eq!(ours(&cluster, start).pop(), Some(shutdown.to_string()), "{}", postgres.major());
    }
}
