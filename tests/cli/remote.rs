//! Backups over the replication protocol.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Proxy, Runner, Site, Way, file_of, fill, flip, noise, touch};

fn line(cluster: &Cluster, flags: &str) -> String {
    format!(
        "take -h {} -p {} -U postgres -w -N {flags}",
        cluster.socket_dir().display(),
        cluster.port()
    )
}

fn assert_left_nothing(cluster: &Cluster) {
    cluster.wait_for(
        "SELECT NOT EXISTS (TABLE pg_replication_slots) AND NOT EXISTS (TABLE pg_stat_replication)",
    );
}

#[test]
fn full_and_incremental_backups_restore_with_their_tablespaces() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        lab.tablespace(&source, "space");
        source.sql("CREATE TABLE a TABLESPACE space AS TABLE t; CREATE UNLOGGED TABLE u (n int)");
        lab.ok(&line(&source, "-o a -o b"));
        lab.ok("verify a");
        lab.assert_restores(&source, "a -T @space=@space-1");
        touch(&source);
        source.sql("DELETE FROM a WHERE id > 9000; VACUUM a");
        let incremental = lab.run(&line(&source, "-i a -o next --json"));
        if postgres.major() < 17 {
            incremental.fails("from its data directory");
            assert!(!lab.has("next"));
        } else {
            let stored = |name: &str| lab.json(&format!("info {name}"))["bytes"].as_u64().unwrap();
            incremental.exits(0);
            assert!(stored("next") < stored("a") - (20 << 20));
            lab.assert_restores(&source, "a next -T @space=@space-2");
            // The two kinds of source go on with each other's chains.
            touch(&source);
            lab.take(&source, "-N -i next -o local");
            touch(&source);
            lab.ok(&line(&source, "-i local -o last -F tar -Z server-gzip:1"));
            lab.assert_restores(&source, "a next local last -T @space=@space-3");
        }
        assert_left_nothing(&source);
    }
}

#[test]
fn every_format_and_each_compression_by_the_server_restores() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.tablespace(&source, "space");
    source.sql("CREATE TABLE a TABLESPACE space AS SELECT * FROM t LIMIT 999");
    let kinds = [
        "-F plain -T @space=@plain-space",
        "-F tar -Z server-gzip:1 --manifest-checksums SHA256",
        "-Z server-zstd:workers=2",
        "-Z server-lz4",
        "-Z zstd:level=1,pages -X fetch",
    ];
    for (index, flags) in kinds.into_iter().enumerate() {
        lab.ok(&line(&source, &format!("-o {index} {flags}")));
        lab.ok(&format!("verify {index}"));
        let space = if index == 0 { "plain-space" } else { "space" };
        lab.assert_restores(&source, &format!("{index} -T @{space}=@space-{index}"));
    }
    lab.verify_with_stock(&postgres, "0");
    let inside = source.data_dir().join("new/backup");
    lab.run(&line(&source, &format!("-o {}", inside.display()))).fails("lies inside");
    assert!(!inside.parent().unwrap().exists());
}

#[test]
fn a_primary_under_load_and_its_standby_give_consistent_backups() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.pgbench_init(1);
    let standby = source.standby();
    let load = source.pgbench_load();
    lab.ok(&line(&source, "-o primary -r 30M"));
    lab.ok(&line(&standby, "-o standby -r 30M"));
    load.stop();
    for name in ["primary", "standby"] {
        let balanced = "SELECT sum(abalance) = (SELECT coalesce(sum(delta), 0) FROM pgbench_history) FROM pgbench_accounts";
        lab.ok(&format!("restore {name} -N -o {name}-copy"));
        assert_eq!(
            Cluster::start_on(&postgres, lab.path(format!("{name}-copy"))).sql(balanced),
            "t"
        );
    }
}

#[test]
fn the_stream_of_wal_never_stands_in_for_a_synchronous_standby() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.set("synchronous_standby_names", "*");
    source.restart();
    let mut take = lab.command(&line(&source, "-o out -r 1M -q")).spawn().unwrap();
    source.wait_for(
        "SELECT count(*) = 2 FROM pg_stat_replication WHERE state IN ('backup', 'streaming')",
    );
    for _ in 0..3 {
        source.sql("SELECT pg_logical_emit_message(false, 'a', 'b'); SELECT pg_switch_wal()");
    }
    source.wait_for("SELECT max(sent_lsn) >= pg_current_wal_flush_lsn() FROM pg_stat_replication");
    assert_eq!(source.sql("SELECT count(*), count(flush_lsn) FROM pg_stat_replication"), "2|0");
    take.kill().and_then(|()| take.wait()).unwrap();
    assert_left_nothing(&source);
}

#[test]
fn a_repository_takes_remote_backups_and_recovers_from_them() {
    for postgres in [Postgres::all().into_iter().next(), Postgres::newest()].into_iter().flatten() {
        let site = Site::new(&postgres);
        for note in ["one", "two"] {
            site.ok(&line(&site.source, "-i latest"));
            site.note(&site.source, note);
        }
        assert_eq!(Site::notes(&site.restore("latest")), "one two");
    }
}

#[test]
fn a_damaged_page_is_named_and_the_backup_is_kept() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    let file = file_of(&source, "t");
    flip(source.data_dir().join(&file), 3 * 8192 + 5000);
    lab.run(&line(&source, "-o out")).exits(3).says(&file).says("block 3");
    lab.run("verify out").says("wrong checksum");
}

#[test]
fn a_cut_on_either_connection_fails_the_backup_and_leaves_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).tcp().start());
    let cuts = [(0, 10), (0, 1200), (0, 100_000), (0, 15 << 20), (1, 10), (1, 900), (1, 300_000)];
    for (victim, bytes) in cuts {
        for flags in ["", "-F plain", "-Z server-zstd"]
            .into_iter()
            .filter(|flags| bytes < 1 << 20 || !flags.contains("server"))
        {
            let proxy = Proxy::cutting(source.port(), victim, bytes);
            let port = proxy.port;
            let take = format!(
                "take -d postgresql://127.0.0.1:{port}?user=postgres&sslmode=disable -w -N -o out {flags}"
            );
            lab.run(&take).fails("connection");
            assert!(proxy.connections() > victim);
            assert!(!lab.has("out"), "{victim} at {bytes} {flags}");
            assert_left_nothing(&source);
        }
    }
}

#[test]
fn scram_and_certificates_protect_both_connections() {
    let Some(postgres) = Postgres::newest() else { return };
    let (mut lab, source) = (Lab::new(), Cluster::builder(&postgres).tcp().start());
    let openssl = |arguments: String| {
        testkit::run(Command::new("openssl").args(arguments.split(' ')).current_dir(lab.path("")))
    };
    let new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1";
    for name in ["root", "stranger"] {
        openssl(format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.crt"));
    }
    for name in ["server", "holder"] {
        let leaf = "-CA root.crt -CAkey root.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        openssl(format!("{new} {leaf} -subj /CN={name} -keyout {name}.key -out {name}.crt"));
    }
    testkit::give_to_server_user(lab.path("server.key"));
    testkit::give_to_server_user(lab.path("root.crt"));
    for (name, file) in [("cert", "server.crt"), ("key", "server.key"), ("ca", "root.crt")] {
        source.set(&format!("ssl_{name}_file"), lab.path(file).display());
    }
    source.set("ssl", "on");
    source.sql("CREATE ROLE replicator LOGIN REPLICATION PASSWORD 'secret'; CREATE ROLE holder LOGIN REPLICATION");
    let rules = "local all all trust\nhostssl replication replicator 127.0.0.1/32 scram-sha-256\nhostssl replication holder 127.0.0.1/32 cert\n";
    fs::write(source.data_dir().join("pg_hba.conf"), rules).unwrap();
    source.restart();

    let take = |user: &str, rest: &str| {
        format!(
            "take -w -N -d postgresql://127.0.0.1:{}?user={user}&sslmode=verify-full&sslrootcert={rest}",
            source.port()
        )
    };
    lab.run(&take("holder", "root.crt -o out")).fails("certificate");
    lab.ok(&take("holder", "root.crt&sslcert=holder.crt&sslkey=holder.key -o by-certificate"));
    lab.run(&take("replicator&password=wrong", "root.crt -o out"))
        .fails("password authentication failed");
    lab.environment.push(("PGPASSWORD", "secret".into()));
    lab.run(&take("replicator", "stranger.crt -o out")).fails("certificate");
    let said = lab.ok(&take("replicator", "root.crt -o by-password --json"));
    assert!(!said.out.contains("secret") && !lab.has("out"));
    lab.assert_restores(&source, "by-password");
    lab.ok("verify by-certificate");
}

#[test]
fn a_file_that_changes_on_the_way_fails_the_backup_whatever_the_clients_encoding() {
    let Some(postgres) = Postgres::newest() else { return };
    let (mut lab, source) = (Lab::new(), Cluster::builder(&postgres).tcp().start());
    std::fs::write(source.data_dir().join("0-notes"), "as it left ".repeat(99)).unwrap();
    let take = |port| {
        format!("take -d postgresql://127.0.0.1:{port}?user=postgres&sslmode=disable -w -N -o out")
    };
    let proxy = Proxy::changing(source.port(), b"as it left", b"as it came");
    lab.run(&take(proxy.port)).fails("\"0-notes\" did not arrive as");

    lab.environment.push(("PGCLIENTENCODING", "LATIN1".into()));
    lab.ok(&format!("{} -F plain -l größer", take(source.port())));
    assert!(
        std::fs::read_to_string(lab.path("out/backup_label")).unwrap().contains("LABEL: größer\n")
    );
}

#[test]
fn small_files_are_read_once_in_whatever_order_the_server_sent_them() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    // The order of their making, and most orders of a directory, are far from that of their names.
    for number in 0..3000 {
        let path = source.data_dir().join(format!("file-{:04}", number * 1237 % 3000));
        fs::write(&path, noise(number, 16 << 10)).unwrap();
    }
    lab.ok(&Way::Remote.line(&source, "-N -Z lz4 -o out"));
    let files = fs::read_dir(lab.path("out")).unwrap();
    let stored: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    for line in [
        "verify @out",
        "restore @out -N -o @copy",
        "combine @out -N -F tar -o @tar",
        "combine @out -N -F striped -o @striped",
    ] {
        let read = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&read);
        let count = move |call: Call<'_>| {
            if call.operation == Operation::Read {
                counter.fetch_add(call.bytes, Ordering::Relaxed);
            }
            Ok(())
        };
        lab.run_with(line, count).exits(0);
        let read = read.load(Ordering::Relaxed);
        assert!(read < 3 * stored, "{line} read {read} of {stored} bytes");
    }
}

#[test]
fn the_wal_that_a_lagging_standby_has_not_replayed_is_no_part_of_its_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    Site::commit(primary, "replayed");
    standby.wait_for_replay(primary);
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    ["only", "received"].iter().for_each(|note| _ = site.note(primary, note));
    let end = primary.sql("SELECT pg_current_wal_flush_lsn()");
    standby.wait_for(&format!("SELECT pg_last_wal_receive_lsn() >= '{end}'"));
    // Slowly, so that the WAL runs ahead of the files.
    site.ok(&line(&standby, "-r 20M --accept-warnings all"));
    assert_eq!(Site::notes(&site.restore("latest --target-immediate")), "replayed");
    assert_eq!(Site::notes(&site.restore(&format!("a/pg/backups/{}", site.ids()[0]))), "replayed");
    assert_eq!(Site::notes(&site.restore("latest")), "replayed only received");
}
