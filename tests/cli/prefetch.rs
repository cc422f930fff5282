//! `prefetch`, beside a real standby.

use std::sync::{Arc, Mutex};

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, file_of, fill, wait_until};

#[test]
fn it_asks_for_the_blocks_that_replay_will_read_a_bounded_way_ahead_and_changes_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("wal_keep_size", "1GB").start());
    fill(&source);
    source.sql("CREATE TABLE imaged AS TABLE t LIMIT 500; CREATE TABLE far AS TABLE t LIMIT 500; VACUUM FREEZE; CHECKPOINT");
    let standby = source.standby();
    standby.wait_for_replay(&source);
    source.sql("SELECT pg_switch_wal(); CHECKPOINT");
    standby.wait_for_replay(&source);
    standby.sql("SELECT pg_wal_replay_pause()");
    source.sql("DELETE FROM imaged WHERE id % 9 = 0");
    source.set("full_page_writes", "off");
    source.reload();
    source.sql("CHECKPOINT");
    source.sql(
        "DELETE FROM t WHERE id % 400 = 0; SELECT pg_logical_emit_message(false, '', repeat('x', 5000000));
         DELETE FROM far",
    );
    standby.wait_for(&format!(
        "SELECT pg_last_wal_receive_lsn() >= '{}'",
        source.sql("SELECT pg_current_wal_lsn()")
    ));

    let calls = Arc::new(Mutex::new(Vec::new()));
    let [changed, imaged, far] = ["t", "imaged", "far"]
        .map(|table| (Operation::Open, standby.data_dir().join(file_of(&source, table))));
    let has_seen = |call| calls.lock().unwrap().contains(call);
    let (line, seen) = (
        format!("prefetch {} --distance 2M --json", standby.data_dir().display()),
        Arc::clone(&calls),
    );
    let watch = move |call: Call<'_>| {
        seen.lock().unwrap().push((call.operation, call.path.to_owned()));
        Ok(())
    };
    let report = std::thread::scope(|scope| {
        let running = scope.spawn(|| lab.run_with(&line, watch));
        wait_until(|| has_seen(&changed) || running.is_finished());
        let (is_imaged_read, is_far_read) = (has_seen(&imaged), has_seen(&far));
        standby.sql("SELECT pg_wal_replay_resume()");
        standby.wait_for_replay(&source);
        standby.promote();
        assert!(!is_imaged_read && !is_far_read);
        running.join().unwrap().exits(0).json()
    });
    assert!(report["blocks_requested"].as_u64().unwrap() >= 100, "{report}");
    assert!(calls.lock().unwrap().iter().all(|(operation, _)| matches!(
        operation,
        Operation::Open | Operation::Read | Operation::Stat | Operation::List
    )));
    assert_eq!(standby.contents(), source.contents());
}
