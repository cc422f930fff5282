//! Incremental backups of real servers, judged by the values of the source.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Run, Runner, Tree, fill, noise, touch};

#[test]
fn a_chain_may_mix_every_format_and_both_methods() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        let full = lab.take(&source, "-o 0 -o 0b");
        let usual = if postgres.major() >= 17 { "summaries" } else { "hashes" };
        let steps = [
            ("-F plain", usual),
            ("-F tar -Z zstd --changes hashes", "hashes"),
            ("-Z none", usual),
            ("-F tar -Z zstd:long --manifest-checksums SHA256", usual),
            ("-Z lz4 --changes hashes", "hashes"),
        ];
        for (parent, (flags, method)) in steps.into_iter().enumerate() {
            touch(&source);
            let taken = lab.take(&source, &format!("-i {parent} -o {} {flags}", parent + 1));
            assert_eq!(taken["changes"]["method"], method, "{taken}");
            assert!(
                taken["bytes"].as_u64() < full["bytes"].as_u64().map(|bytes| bytes / 3),
                "{taken}"
            );
        }
        assert_eq!(lab.json("verify 5")["backups"].as_array().unwrap().len(), 6);
        lab.assert_restores(&source, "0b 1 2 3 4 5");
        lab.copy("1", "uncombined");
        assert!(Cluster::try_start_on(&postgres, lab.path("uncombined")).is_err());
    }
}

#[test]
fn later_incrementals_apply_to_a_combined_backup_in_any_format() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.tablespace(&source, "space");
    source.sql("ALTER INDEX t_pkey SET TABLESPACE space");
    lab.take(&source, "-o mon");
    touch(&source);
    lab.take(&source, "-i mon -o tue");
    touch(&source);
    lab.take(&source, "-i tue -o wed");
    for (name, flags) in
        [("striped", "-o more"), ("tar", "-Z lz4"), ("plain", "-T @space=@plain-space")]
    {
        lab.ok(&format!("combine mon tue -F {name} -o {name} {flags}"));
        assert_eq!(lab.json(&format!("info {name}"))["state_id"], lab.json("info tue")["state_id"]);
        lab.ok(&format!("verify {name}"));
        lab.assert_restores(&source, &format!("{name} wed -T @space=@{name}-new"));
    }
    lab.take(&source, "-i striped -o thu");
    lab.assert_restores(&source, "mon tue thu -T @space=@thu-new");
}

#[test]
fn hashes_take_over_when_summaries_are_off_or_have_a_gap() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, "-o full");
    touch(&source);
    lab.take(&source, "-o unused");
    let start = lab.json("info full")["cluster"]["start_lsn"].as_str().unwrap().to_owned();
    let (high, low) = start.split_once('/').unwrap();
    let summaries = fs::read_dir(source.data_dir().join("pg_wal/summaries")).unwrap();
    let mut summaries = summaries.map(|entry| entry.unwrap().path());
    let prefix = format!("00000001{high:0>8}{low:0>8}");
    fs::remove_file(
        summaries.find(|path| path.to_string_lossy().contains(&format!("/{prefix}"))).unwrap(),
    )
    .unwrap();

    lab.run(&Lab::take_line(&source, "-i full -o gap --changes summaries")).fails("has no summary");
    lab.ok(&Lab::take_line(&source, "-i full -o gap")).says("block hashes").says("has no summary");
    source.set("summarize_wal", "off");
    source.reload();
    touch(&source);
    lab.ok(&Lab::take_line(&source, "-i gap -o off")).says("does not summarize");
    lab.assert_restores(&source, "off");
}

#[test]
fn a_chain_goes_on_across_a_promotion() {
    for postgres in Postgres::all() {
        let (lab, primary) =
            (Lab::new(), Cluster::builder(&postgres).setting("wal_keep_size", "1GB").start());
        fill(&primary);
        let standby = primary.standby();
        lab.take(&primary, "-o full");
        touch(&primary);
        standby.wait_for_replay(&primary);
        standby.promote();
        // The old primary goes its own way, and a backup of that is no ancestor of the new one.
        primary.sql("UPDATE t SET n = -1 WHERE id < 3000");
        lab.take(&primary, "-i full -o astray");
        standby.sql("DELETE FROM t WHERE id > 30000; VACUUM t");
        touch(&standby);

        assert_eq!(lab.take(&standby, "-i full -o promoted")["cluster"]["timeline"], 2);
        lab.assert_restores(&standby, "full promoted");
        assert_eq!(lab.take(&standby, "-i astray -o across")["changes"]["method"], "hashes");
        lab.assert_restores(&standby, "full astray across");
    }
}

#[test]
fn a_restored_cluster_is_not_taken_for_the_history_that_it_left() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, "-o mon");
    source.sql("UPDATE t SET n = 1 WHERE id < 500");
    let tuesday = lab.take(&source, "-i mon -o tue");

    // The same timeline and the same LSNs, with other changes.
    let restored = lab.restore(&postgres, "mon");
    restored.sql("UPDATE t SET n = 2 WHERE id > 39500");
    let twin = lab.take(&restored, "-i mon -o twin");
    assert_eq!(twin["cluster"]["timeline"], tuesday["cluster"]["timeline"]);
    for _ in 0..3 {
        touch(&restored);
        restored.sql("SELECT pg_switch_wal(); CHECKPOINT");
    }
    assert_eq!(lab.take(&restored, "-i tue -o wed")["changes"]["method"], "hashes");
    lab.assert_restores(&restored, "mon tue wed");
    lab.take(&restored, "-i twin -o thu");
    lab.assert_restores(&restored, "mon twin thu");
    lab.run("combine mon tue thu -o mixed").fails("\"thu\"");
}

#[test]
fn incrementals_of_a_standby_work_even_when_it_has_not_moved() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, primary) = (Lab::new(), Cluster::new(&postgres));
    fill(&primary);
    let standby = primary.standby();
    lab.take(&standby, "-o 0");
    lab.take(&standby, "-i 0 -o 1");
    touch(&primary);
    primary.sql("CHECKPOINT");
    standby.wait_for_replay(&primary);
    lab.take(&standby, "-i 1 -o 2");
    lab.ok("combine 0 1 2 -N -o restored");
    fs::remove_file(lab.path("restored/standby.signal")).unwrap();
    assert_eq!(Cluster::start_on(&postgres, lab.path("restored")).contents(), primary.contents());
}

#[test]
fn a_long_chain_needs_few_descriptors() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    for file in 0..8 {
        fs::write(lab.path(format!("source/{file}")), noise(file, 1_500_000)).unwrap();
    }
    lab.ok("take source -N -o 0");
    for step in 1..40 {
        (0..8).for_each(|file| {
            crate::support::flip(lab.path(format!("source/{file}")), step * 30_000)
        });
        lab.ok(&format!("take source -N -i {} -o {step}", step - 1));
    }
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "ulimit -n 96 && exec \"$0\" combine 39 -j 8 -o restored",
        env!("CARGO_BIN_EXE_pbackup"),
    ]);
    Run::of("combine", limited.current_dir(lab.path("")).output().unwrap())
        .exits(0)
        .says("40 backups");
    Tree::exactly(lab.path("restored"))
        .assert_equals(&Tree::exactly(lab.path("source")), "the restore");
}

#[test]
fn copies_whose_lsns_and_summaries_coincide_are_still_two_histories() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, one) = (Lab::new(), Cluster::builder(&postgres).setting("autovacuum", "off").start());
    one.sql("CREATE TABLE x AS SELECT generate_series(1, 9000) n; CREATE TABLE y AS TABLE x; VACUUM FREEZE");
    one.sql("SELECT pg_switch_wal()");
    one.stop();
    lab.take(&one, "-o cold");
    one.start();
    let two = lab.restore(&postgres, "cold");
    let starts = [(&one, "x"), (&two, "y")].map(|(cluster, table)| {
        cluster.sql(&format!("UPDATE {table} SET n = -1 WHERE n = 1"));
        lab.take(cluster, &format!("-o first/{table}"));
        lab.take(cluster, &format!("-o second/{table}"))["cluster"]["start_lsn"].clone()
    });
    assert_eq!(starts[0], starts[1], "the trap is not set");

    assert_eq!(lab.take(&two, "-i second/x -o across")["changes"]["method"], "hashes");
    lab.assert_restores(&two, "across");
    lab.stock(&two, "pg_basebackup -c fast -N -i second/y/backup_manifest -D second/stock");
    lab.run("combine second/stock -o out").fails("both start there");
    lab.assert_restores(&two, "second/y second/stock");
}

#[test]
fn ancestors_count_as_inputs_and_a_missing_one_needs_a_person() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.take(&source, "-F plain -N -o 1");
    lab.take(&source, "-i 1 -o 2");
    lab.run(&Lab::take_line(&source, "-i 2 -o 1/inside")).fails("lies inside");

    // The WAL of an ancestor is not needed.
    let wal = fs::read_dir(lab.path("1/pg_wal")).unwrap().map(|entry| entry.unwrap().path());
    wal.filter(|path| path.is_file()).for_each(|path| fs::remove_file(path).unwrap());
    lab.run("verify 2").fails("can still be restored");
    fs::remove_file(lab.path("1/base/1/1259")).unwrap();
    lab.run(&Lab::take_line(&source, "-i 2 -o on-damage"))
        .exits(3)
        .says("\"base/1/1259\" in the backup");
    lab.remove("1");
    lab.run(&Lab::take_line(&source, "-i 2 -o 3")).exits(3).says("was not found");
}
