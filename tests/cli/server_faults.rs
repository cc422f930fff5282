//! Servers that fail during a backup, and pages that are damaged or being written.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::reporting::start_until;
use crate::support::{Lab, Run, Runner, file_of, fill, flip, once};

const SESSION: &str = "FROM pg_stat_activity WHERE application_name = 'pbackup'";
const SWITCH: &str = "SELECT pg_logical_emit_message(true, '', ''); SELECT pg_switch_wal();";

/// At 32 kB a second the backup would take a quarter of an hour, so it ends only if it notices.
fn during_backup(lab: &Lab, source: &Cluster, flags: &str, action: impl FnOnce()) -> Run {
    let child = start_until(lab, &Lab::take_line(source, &format!("-o out -r 32k {flags}")), "out");
    source.wait_for(&format!("SELECT EXISTS (SELECT {SESSION} AND query LIKE '%wal_status%')"));
    action();
    let run = Run::of("take", child.wait_with_output().unwrap());
    assert!(!lab.has("out"));
    run
}

fn assert_nothing_stays(source: &Cluster) {
    source.wait_for(&format!("SELECT NOT EXISTS (SELECT {SESSION})"));
    assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn a_lost_session_a_crash_or_a_promotion_ends_the_backup() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        let terminate = || drop(source.sql(&format!("SELECT pg_terminate_backend(pid) {SESSION}")));
        during_backup(&lab, &source, "", terminate).fails("lost its session");
        assert_nothing_stays(&source);
        during_backup(&lab, &source, "-X none", || source.crash()).fails("lost its session");
        source.start();
        assert_nothing_stays(&source);

        let standby = source.standby();
        during_backup(&lab, &standby, "", || standby.promote()).fails("promoted");
        assert_nothing_stays(&standby);
    }
}

#[test]
fn wal_that_the_server_gives_up_ends_the_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("max_slot_wal_keep_size", "1MB").start());
    let overrun = || drop(source.sql(&format!("{} CHECKPOINT", SWITCH.repeat(8))));
    during_backup(&lab, &source, "-X fetch", overrun).fails("max_slot_wal_keep_size");
    assert_nothing_stays(&source);
}

#[test]
fn a_segment_that_is_recycled_while_it_is_read_is_never_stored() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    let wal = source.data_dir().join("pg_wal");
    let recycle = move |call: Call<'_>| {
        if call.operation == Operation::Read
            && call.bytes == 1 << 20
            && call.path.parent() == Some(&wal)
        {
            fs::rename(call.path, wal.join("0000000100000000000000F0"))?;
        }
        Ok(())
    };
    lab.run_with(&Lab::take_line(&source, "-o @out"), recycle).fails("removed or recycled");
    assert!(!lab.has("out"));
    assert_nothing_stays(&source);
}

#[test]
fn wal_does_not_pile_up_during_a_long_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let builder =
        Cluster::builder(&postgres).setting("max_wal_size", "2MB").setting("min_wal_size", "2MB");
    let (lab, source) = (Lab::new(), Arc::new(builder.start()));
    fill(&source);
    let busy = Arc::clone(&source);
    let is_reading =
        |call: &Call<'_>| call.operation == Operation::Read && call.path.ends_with("base/1/1259");
    // One worker stands still on this file while the server writes far more WAL than it keeps.
    let hook = once(is_reading, move || {
        let first = busy.sql("SELECT pg_walfile_name(redo_lsn) FROM pg_control_checkpoint()");
        for round in 0..3 {
            busy.sql(&format!("UPDATE t SET n = {round}; {SWITCH}"));
        }
        let now = busy.sql("SELECT pg_current_wal_lsn() - 1048576");
        busy.wait_for(&format!("SELECT restart_lsn >= '{now}' FROM pg_replication_slots"));
        busy.wait_for(&format!(
            "CHECKPOINT; SELECT NOT EXISTS (SELECT FROM pg_ls_waldir() WHERE name = '{first}')"
        ));
    });
    lab.run_with(&Lab::take_line(&source, "-o @out -j 3"), hook).exits(0);
    lab.assert_restores(&source, "out");
}

#[test]
fn damaged_pages_are_named_and_the_backup_is_kept() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        source.sql("CREATE TABLE whole AS SELECT 42 n");
        let table = file_of(&source, "t");
        source.stop();
        // Content, the high bits of the LSN, and a header that claims a new page.
        let path = source.data_dir().join(&table);
        flip(&path, 8192 * 3 + 5000);
        flip(&path, 8192 * 600 + 3);
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&[0; 24], 8192 * 700)
            .unwrap();
        let named = format!("{table:?} has 3 pages with a wrong checksum: block 3, 600, 700");
        lab.run(&Lab::take_line(&source, "-o stopped")).exits(3).says(&named);
        source.start();

        let result =
            lab.run(&Lab::take_line(&source, "-o running --json")).exits(3).says(&named).json();
        assert_eq!(
            (&result["status"], &result["cluster"]["damaged_pages"]),
            (&"warning".into(), &3.into())
        );
        lab.take(&source, "-o unchecked --no-verify-checksums");
        lab.run("info running").exits(3).says(&named);
        lab.run("verify running").exits(3).says("is intact");
        lab.run("combine running -o restored").exits(3).says(&named);
        assert_eq!(Cluster::start_on(&postgres, lab.path("restored")).sql("TABLE whole"), "42");
    }
}

#[test]
fn a_page_that_is_torn_by_a_slow_write_raises_no_alarm() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("autovacuum", "off").start());
    fill(&source);
    let path = source.data_dir().join(file_of(&source, "t"));
    source.restart();
    flip(&path, 8192 * 3 + 5000);
    // The second half of the write arrives only when the page is read for the third time.
    let rereads = AtomicUsize::new(0);
    let complete = move |call: Call<'_>| {
        let is_reread =
            call.operation == Operation::Read && call.path == path && call.bytes == 8192;
        if is_reread && rereads.fetch_add(1, Ordering::SeqCst) == 1 {
            flip(&path, 8192 * 3 + 5000);
        }
        Ok(())
    };
    assert_eq!(lab.run_with(&Lab::take_line(&source, "-o @out"), complete).exits(0).log, "");
    lab.assert_restores(&source, "out");
}

#[test]
fn a_page_that_stays_torn_is_no_loss_if_the_wal_has_its_image() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Arc::new(Cluster::builder(&postgres).setting("autovacuum", "off").start()));
    fill(&source);
    let (busy, path) = (Arc::clone(&source), source.data_dir().join(file_of(&source, "t")));
    let hook = once(crate::online::is_listing_base, move || {
        busy.sql("UPDATE t SET n = 9 WHERE id = 1; CHECKPOINT");
        flip(&path, 5000);
    });
    let expected = "SELECT count(*), sum(n) FROM t";
    assert_eq!(lab.run_with(&Lab::take_line(&source, "-o @out"), hook).exits(0).log, "");
    assert_eq!(lab.restore(&postgres, "out").sql(expected), "40000|9");
}

#[test]
fn a_fault_in_any_call_that_is_special_to_an_online_backup_leaves_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.take(&source, "-N -o parent");
    for nth in 0.. {
        let (data, calls) = (source.data_dir().to_owned(), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&calls);
        let hook = move |call: Call<'_>| {
            let special =
                ["pg_wal", "pg_replslot", "pg_tblspc", "postmaster.pid", "global/pg_control"];
            let is_special = special.iter().any(|name| call.path.starts_with(data.join(name)));
            if is_special && counted.fetch_add(1, Ordering::SeqCst) == nth {
                return Err(nix::errno::Errno::EIO.into());
            }
            Ok(())
        };
        let run = lab.run_with(&Lab::take_line(&source, "-N -Z lz4 -i @parent -o @out"), hook);
        if calls.load(Ordering::SeqCst) <= nth {
            run.exits(0);
            assert!(nth > 30);
            break;
        }
        run.fails("Input/output error");
        assert!(!lab.has("out"));
        // Each backup leaves a summary, which would add calls without end.
        if nth % 10 == 9 {
            lab.remove("parent");
            lab.take(&source, "-N -Z lz4 -o parent");
        }
    }
    assert_nothing_stays(&source);
    lab.assert_restores(&source, "out");
}
