//! What the program prints, and how it ends.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Run, Runner, Tree, noise, sample_tree};

#[test]
fn the_summary_gives_size_ratio_time_and_each_destination() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    let run = lab
        .ok("take source -o a -o b")
        .says("ratio")
        .says("time")
        .says("both destinations are needed");
    assert_eq!(
        (
            run.out.matches(" % ").count() - run.out.matches("% of the time").count(),
            run.log.as_str()
        ),
        (2, "")
    );
    let quiet = lab.ok("verify a -q");
    assert_eq!(quiet.out + &quiet.log, "");

    let (info, source) = (lab.json("info b"), Tree::of(lab.path("source")));
    assert_eq!(
        (&info["version"], &info["status"], &info["warnings"]),
        (&1.into(), &"ok".into(), &serde_json::json!([]))
    );
    let sizes: Vec<_> = source
        .files()
        .map(|path| lab.path("source").join(path).metadata().unwrap().len())
        .collect();
    assert_eq!(
        (&info["files"], &info["bytes"]),
        (&sizes.len().into(), &sizes.iter().sum::<u64>().into())
    );
    for (index, name) in ["a", "b"].into_iter().enumerate() {
        let entries = fs::read_dir(lab.path(name)).unwrap().map(Result::unwrap);
        let volumes =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("volume-"));
        let bytes: u64 = volumes.map(|entry| entry.metadata().unwrap().len()).sum();
        assert_eq!(info["destinations"][index]["stored_bytes"], bytes);
    }
    let failure = lab.run("verify nowhere --json").exits(1).json();
    assert!(
        failure["status"] == "failed" && failure["error"].as_str().unwrap().contains("nowhere")
    );
}

#[test]
fn positions_and_identifiers_are_strings_in_json() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    let taken = lab.take(&source, "-o full -l nightly");
    assert_eq!(
        taken["cluster"]["system_identifier"],
        source.sql("SELECT system_identifier FROM pg_control_system()")
    );
    assert_eq!(
        taken["cluster"]["start_lsn"],
        source.sql("SELECT redo_lsn FROM pg_control_checkpoint()")
    );
    let info = lab.json("info full");
    assert_eq!((&info["cluster"], &info["label"]), (&taken["cluster"], &"nightly".into()));
}

pub fn slow_source(lab: &Lab) {
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), noise(1, 24 << 20)).unwrap();
}

/// Returns once `name` exists.
pub fn start_until(lab: &Lab, line: &str, name: &str) -> Child {
    let mut child =
        lab.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    while !lab.has(name) {
        assert!(child.try_wait().unwrap().is_none(), "pbackup {line} ended early");
        std::thread::sleep(Duration::from_millis(2));
    }
    child
}

fn interrupt(child: Child, signal: Signal) -> Run {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
    Run::of("take", child.wait_with_output().unwrap())
}

#[test]
fn a_signal_removes_the_output() {
    let lab = Lab::new();
    slow_source(&lab);
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let child = start_until(&lab, "take source -o a -o b -r 32k", "b/pbackup.begin");
        lab.run("verify a").fails("is incomplete");
        lab.run("take source -o a").exits(1);
        interrupt(child, signal).fails(&format!("interrupted by {signal}"));
        assert!(!lab.has("a") && !lab.has("b"));
    }
}

#[test]
fn a_signal_leaves_no_slot_and_no_session_even_during_a_spread_checkpoint() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("checkpoint_timeout", "1d").start());
    let sessions = "FROM pg_stat_activity WHERE application_name = 'pbackup'";
    for (flags, doing) in [("-r 32k", "pg_replication_slots"), ("-c spread", "pg_backup_start")] {
        source.sql(
            "DROP TABLE IF EXISTS dirty; CREATE TABLE dirty AS SELECT generate_series(1, 200000)",
        );
        let child =
            start_until(&lab, &Lab::take_line(&source, &format!("-F plain -o out {flags}")), "out");
        source.wait_for(&format!("SELECT EXISTS (SELECT {sessions} AND query LIKE '%{doing}%')"));
        interrupt(child, Signal::SIGTERM).fails("interrupted");
        assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
        source.wait_for(&format!("SELECT NOT EXISTS (SELECT {sessions})"));
        assert!(!lab.has("out"));
    }
}
