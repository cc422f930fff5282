//! PostgreSQL itself judges the format modules.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pbackup_postgres::checksum::Hasher;
use pbackup_postgres::control::{self, ControlFile};
use pbackup_postgres::exclusion::{Directory, Treatment};
use pbackup_postgres::incremental::{self, Header};
use pbackup_postgres::internal::{Version, has_minimal_wal};
use pbackup_postgres::label::{self, Label};
use pbackup_postgres::manifest::{Manifest, Writer};
use pbackup_postgres::postmaster::{self, PidFile};
use pbackup_postgres::relation::{Fork, RelationFile, RelationFork};
use pbackup_postgres::summary::{self, Changes};
use pbackup_postgres::wal::{self, Segment};
use pbackup_postgres::{BLOCK_BYTES, BlockNumber, Lsn, Major, Oid, page};
use testkit::{Cluster, Postgres, Scratch, give_to_server_user, run};

const TABLE: &str = "CREATE TABLE t AS SELECT generate_series(1, 20000) AS n; VACUUM FREEZE t";

fn read(directory: &Path, path: impl AsRef<Path>) -> Vec<u8> {
    fs::read(directory.join(path)).unwrap()
}

fn control_file(directory: &Path) -> ControlFile {
    ControlFile::parse(&read(directory, control::PATH)).unwrap()
}

fn manifest(backup: &Path) -> Manifest {
    Manifest::parse(&read(backup, "backup_manifest")[..]).unwrap()
}

fn backup_label(backup: &Path) -> Label {
    Label::parse(&read(backup, label::PATH)).unwrap()
}

fn base_backup(cluster: &Cluster, options: &[&str]) -> Scratch {
    let backup = Scratch::new();
    let mut command = cluster.client("pg_basebackup");
    run(command.args(["--no-sync", "--checkpoint=fast", "-D"]).arg(backup.path()).args(options));
    backup
}

fn table_path(cluster: &Cluster) -> PathBuf {
    cluster.sql("SELECT pg_relation_filepath('t')").into()
}

#[test]
fn a_real_manifest_is_rendered_again_byte_for_byte() {
    let algorithms = ["SHA224", "CRC32C", "NONE", "SHA384"].into_iter().cycle();
    for (postgres, algorithm) in Postgres::with_stock_tools_since(15).iter().rev().zip(algorithms) {
        let cluster = Cluster::new(postgres);
        for name in [&b"bad\xff"[..], "\"\\\n\t\u{8}\u{c}\u{1f}\u{7f}é😀".as_bytes()] {
            fs::write(cluster.data_dir().join(OsStr::from_bytes(name)), name).unwrap();
            give_to_server_user(cluster.data_dir().join(OsStr::from_bytes(name)));
        }
        let backup = base_backup(&cluster, &["--manifest-checksums", algorithm]);
        let (text, manifest) = (read(backup.path(), "backup_manifest"), manifest(backup.path()));

        // Parsing sorts the files, so the server's order has to come from the text.
        let json: serde_json::Value = serde_json::from_slice(&text).unwrap();
        let mut writer = Writer::new(Vec::new(), manifest.system_identifier).unwrap();
        for entry in json["Files"].as_array().unwrap() {
            let path = match entry["Path"].as_str() {
                Some(path) => path.into(),
                None => hex::decode(entry["Encoded-Path"].as_str().unwrap()).unwrap(),
            };
            let file = manifest.find(OsStr::from_bytes(&path).as_ref()).unwrap();
            let mut hasher = Hasher::new(algorithm.parse().unwrap());
            hasher.update(&read(backup.path(), &file.path));
            assert_eq!(hasher.finish(), file.checksum, "{:?}", file.path);
            writer.file(file).unwrap();
        }
        let rendered = writer.finish(&manifest.wal_ranges).unwrap();
        assert!(rendered == (text, manifest.checksum), "PostgreSQL {}", postgres.major());
    }
}

fn assert_agrees_with_pg_controldata(cluster: &Cluster) {
    let control = control_file(cluster.data_dir());
    let report = run(cluster.postgres().command("pg_controldata").arg(cluster.data_dir()));
    let lines = report.lines().filter_map(|line| line.split_once(':'));
    let report: BTreeMap<_, _> = lines.map(|(key, value)| (key, value.trim())).collect();
    for (key, value) in [
        ("Database system identifier", control.system_identifier.to_string()),
        ("Catalog version number", control.catalog_version.to_string()),
        ("Database cluster state", control.state.to_string()),
        ("Latest checkpoint location", control.checkpoint.to_string()),
        ("Latest checkpoint's REDO location", control.redo.to_string()),
        ("Latest checkpoint's TimeLineID", control.timeline.to_string()),
        ("Minimum recovery ending location", control.min_recovery_point.to_string()),
        ("Min recovery ending loc's timeline", control.min_recovery_timeline.to_string()),
        ("Database block size", control.block_bytes.to_string()),
        ("Blocks per segment of large relation", control.segment_blocks.to_string()),
        ("Bytes per WAL segment", control.wal_segment_size.to_string()),
        ("Data page checksum version", u8::from(control.data_checksums).to_string()),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    assert!(control.matches(Major::parse(&read(cluster.data_dir(), "PG_VERSION")).unwrap()));
}

#[test]
fn control_files_agree_with_pg_controldata() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let primary = Cluster::builder(&postgres).checksums(postgres.major() % 2 == 0).start();
        let standby = primary.standby();
        standby.stop();
        assert_agrees_with_pg_controldata(&standby);
        assert_agrees_with_pg_controldata(&primary);
        primary.stop();
        assert_agrees_with_pg_controldata(&primary);
    }
}

#[test]
fn control_files_agree_with_the_server() {
    for postgres in Postgres::all() {
        let builder = Cluster::builder(&postgres).checksums(postgres.major() % 2 == 1);
        let primary = builder.setting("max_prepared_transactions", 3).start();
        let standby = primary.standby();
        let control = control_file(standby.data_dir());
        let ours = [
            control.min_recovery_timeline.to_string(),
            control.block_bytes.to_string(),
            control.segment_blocks.to_string(),
            control.wal_segment_size.to_string(),
            u8::from(control.data_checksums).to_string(),
        ];
        let theirs = standby.sql(
            "SELECT min_recovery_end_timeline, database_block_size, blocks_per_segment, bytes_per_wal_segment,
                    data_page_checksum_version FROM pg_control_init(), pg_control_recovery()",
        );
        assert_eq!(ours.join("|"), theirs);
        assert!(control.min_recovery_point > control.redo);
        for ((name, value), default) in
            control.limits.into_iter().zip(Version::nearest(Major(postgres.major())).default_limits)
        {
            let query = format!("SELECT setting, boot_val FROM pg_settings WHERE name = '{name}'");
            assert_eq!(primary.sql(&query), format!("{value}|{default}"));
        }
        let is_minimal = || has_minimal_wal(&read(primary.data_dir(), control::PATH));
        assert!(!is_minimal());
        primary.sql("ALTER SYSTEM SET wal_level = minimal; ALTER SYSTEM SET max_wal_senders = 0");
        if postgres.major() >= 17 {
            primary.set("summarize_wal", "off");
        }
        primary.restart();
        assert!(is_minimal());
    }
}

#[test]
fn a_running_server_is_found_through_its_files() {
    for postgres in Postgres::all() {
        let cluster = Cluster::new(&postgres);
        let lock = PidFile::parse(&read(cluster.data_dir(), postmaster::PID_PATH)).unwrap();
        assert_eq!(lock.port, Some(cluster.port()));
        assert_eq!(lock.socket_directory.unwrap(), cluster.socket_dir());
        let config_file = postmaster::config_file(&read(cluster.data_dir(), "postmaster.opts"));
        assert_eq!(config_file, Some(cluster.sql("SHOW config_file").into()));
    }
}

#[test]
fn real_pages_are_valid_only_in_their_place() {
    for postgres in Postgres::all() {
        let cluster = Cluster::new(&postgres);
        cluster.sql(TABLE);
        let path = table_path(&cluster);
        cluster.stop();
        let mut table = read(cluster.data_dir(), path);
        assert_eq!(page::invalid_pages(&table, BlockNumber(0)), [0; 0]);
        // Bulk loading can leave zero pages at the end, which are valid anywhere.
        let used = table.chunks(BLOCK_BYTES).filter(|page| *page != [0; BLOCK_BYTES]).count();
        assert_eq!(page::invalid_pages(&table, BlockNumber(1)), Vec::from_iter(0..used));
        let lsn = page::lsn(table.first_chunk().unwrap());
        assert!(lsn.0 > 0 && lsn <= control_file(cluster.data_dir()).checkpoint, "{lsn}");

        let page = &mut table.as_chunks_mut().0[5];
        assert!(page::is_valid(page, BlockNumber(5)));
        page[8] ^= 1;
        assert_eq!(page::invalid_pages(&table, BlockNumber(0)), [5]);
    }
}

#[test]
fn pg_waldump_finds_the_shutdown_record_ending_where_we_say() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let cluster = Cluster::new(&postgres);
        cluster.stop();
        let control = control_file(cluster.data_dir());
        let (start, size) = (control.checkpoint, control.wal_segment_size);
        let segment = Segment { timeline: control.timeline, number: size.segment_of(start) };
        let directory = cluster.data_dir().join("pg_wal");
        let bytes = read(&directory, segment.file_name(size));
        wal::check_header(&bytes, segment.number, size, control.system_identifier).unwrap();

        let length = bytes[(start.0 % size.bytes()) as usize..].first_chunk().unwrap();
        let end = wal::record_end(start, u32::from_le_bytes(*length), size).unwrap();
        let finds_record = |end: Lsn| {
            let mut command = postgres.command("pg_waldump");
            command.arg("-p").arg(&directory).args([format!("-s{start}"), format!("-e{end}")]);
            String::from_utf8_lossy(&command.output().unwrap().stdout)
                .contains("CHECKPOINT_SHUTDOWN")
        };
        assert!(finds_record(end) && !finds_record(Lsn(end.0 - 8)));
    }
}

fn files_to_copy(root: &Path, directory: &Path, files: &mut BTreeSet<PathBuf>) {
    let entries = fs::read_dir(root.join(directory)).unwrap();
    let names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    let rules = Directory::new(directory, names.iter().map(AsRef::as_ref), false);
    for name in names.iter().filter(|name| rules.treatment(name) == Treatment::Copy) {
        let path = directory.join(name);
        if root.join(&path).is_dir() {
            files_to_copy(root, &path, files);
        } else {
            files.insert(path);
        }
    }
}

#[test]
fn we_leave_out_what_the_server_leaves_out() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let cluster = Cluster::builder(&postgres).setting("autovacuum", "off").start();
        cluster.sql("CREATE UNLOGGED TABLE u AS SELECT 1 AS n; VACUUM u");
        for path in
            ["base/5/t3_9", "base/5/t3_9_vm.1", "base/pgsql_tmp1", "global/backup_label", "t3_9"]
        {
            fs::write(cluster.data_dir().join(path), "").unwrap();
            give_to_server_user(cluster.data_dir().join(path));
        }
        let listed = manifest(base_backup(&cluster, &[]).path()).files;
        let listed: BTreeSet<_> = listed.into_iter().map(|file| file.path).collect();
        let mut ours = BTreeSet::from([label::PATH.into()]);
        files_to_copy(cluster.data_dir(), Path::new(""), &mut ours);
        assert_eq!(ours.symmetric_difference(&listed).next(), None);
    }
}

#[test]
fn summaries_agree_with_the_servers_reading() {
    for postgres in Postgres::since(17) {
        let cluster = Cluster::new(&postgres);
        // One row a page, and enough pages for the server to switch to a bitmap.
        cluster.sql(
            "CREATE TABLE t (n int, pad char(500)) WITH (fillfactor = 10);
             INSERT INTO t SELECT n, '' FROM generate_series(1, 4500) n; CHECKPOINT;
             DELETE FROM t WHERE n > 4000; VACUUM t;
             CREATE DATABASE copied STRATEGY file_copy; CHECKPOINT",
        );
        cluster.wait_for(
            "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()",
        );
        let mut changes = Changes::default();
        let mut expected = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for entry in fs::read_dir(cluster.data_dir().join("pg_wal/summaries")).unwrap() {
            let entry = entry.unwrap();
            let Some(summary::Name { timeline, start, end }) =
                summary::Name::parse(&entry.file_name())
            else {
                continue;
            };
            changes.add(&fs::read(entry.path()).unwrap()).unwrap();
            let rows = cluster.sql(&format!(
                "SELECT reltablespace, reldatabase, relfilenode, relforknumber, relblocknumber,
                 is_limit_block::int FROM pg_wal_summary_contents({timeline}, '{start}', '{end}')"
            ));
            for row in rows.lines() {
                let row: Vec<u32> = row.split('|').map(|field| field.parse().unwrap()).collect();
                let [tablespace, database, number] = [row[0], row[1], row[2]].map(Oid);
                let fork = [Fork::Main, Fork::FreeSpaceMap, Fork::VisibilityMap, Fork::Init]
                    [row[3] as usize];
                let (blocks, limits) = expected
                    .entry(RelationFork { tablespace, database, number, fork })
                    .or_default();
                if row[5] == 1 { limits } else { blocks }.insert(BlockNumber(row[4]));
            }
        }
        let table = RelationFile::parse(&table_path(&cluster)).unwrap().relation;
        assert!(expected[&table].0.len() >= 4500);
        for (relation, (blocks, limits)) in expected {
            assert_eq!(changes.blocks(relation, 0..u64::MAX), Vec::from_iter(blocks));
            assert_eq!(changes.limit_block(relation), limits.first().copied());
        }
        let copied = cluster.sql("SELECT oid FROM pg_database WHERE datname = 'copied'");
        assert!(changes.database_was_replaced(table.tablespace, Oid(copied.parse().unwrap())));
        // template1 is the one database that initdb does not make by copying.
        assert!(!changes.database_was_replaced(table.tablespace, Oid(1)));
    }
}

#[test]
fn real_incremental_files_and_labels_are_rendered_again() {
    for postgres in Postgres::with_stock_tools_since(17) {
        let cluster = Cluster::new(&postgres);
        cluster.sql(TABLE);
        let full = base_backup(&cluster, &[]);
        cluster.sql("DELETE FROM t WHERE ctid IN ('(3,1)', '(7,1)')");
        let backup = base_backup(&cluster, &["-i", full.join("backup_manifest").to_str().unwrap()]);

        let mut headers = BTreeMap::new();
        for file in manifest(backup.path()).files {
            let Some(original) = incremental::original_path(&file.path) else {
                continue;
            };
            let bytes = read(backup.path(), &file.path);
            let header = Header::parse(&bytes, file.size, 131_072).unwrap();
            assert!(bytes.starts_with(&header.encode()), "{original:?}");
            headers.insert(original, header);
        }
        let path = table_path(&cluster);
        assert_eq!(headers[&path].blocks, [3, 7].map(BlockNumber));
        assert_eq!(
            headers[&path].length_blocks() as usize * BLOCK_BYTES,
            read(full.path(), &path).len()
        );

        let (label, parent) = (backup_label(backup.path()), backup_label(full.path()).start());
        assert_eq!(
            label.clone().into_full().into_incremental(parent, Major(postgres.major())),
            label
        );
    }
}

#[test]
fn servers_refuse_incremental_labels_until_the_parent_is_removed() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let cluster = Cluster::new(&postgres);
        let backup = base_backup(&cluster, &[]);
        let (full, size) =
            (backup_label(backup.path()), control_file(backup.path()).wal_segment_size);
        let start = full.start();
        let start_with = |label: &Label| {
            fs::write(backup.join(label::PATH), label.as_bytes()).unwrap();
            Cluster::try_start_on(&postgres, backup.path()).map(drop)
        };

        let major = Major(postgres.major());
        let incremental = full.into_incremental(start, major);
        let unreadable = "invalid data in file \"backup_label\"";
        let reason =
            if major.has_summaries() { "this is an incremental backup" } else { unreadable };
        let log = start_with(&incremental).unwrap_err();
        assert!(log.contains(reason), "{log}");
        let log = start_with(&Label::of_stopped_cluster(start, start, size, "cold")).unwrap_err();
        assert!(log.contains(unreadable), "{log}");
        start_with(&incremental.into_full()).unwrap();
    }
}
