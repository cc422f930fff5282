//! Every call on a file fails in turn, under the engine's own interface.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use blockio::{Call, Disk, Operation, in_parallel};
use engine::{
    CombineOptions, Context, CopyMethod, Durability, Event, Format, Mapping, TakeOptions,
    WarningCode, WriteOptions,
};
use nix::errno::Errno;

use crate::support::{Lab, Scenario, Tree, sample_tree};

#[derive(Clone, Copy, PartialEq, Debug)]
enum Fault {
    Once,
    /// Once, with the one error that a striped backup can survive.
    NoSpace,
    /// The clean-up fails too, so this is also what a killed process leaves.
    FromThenOn,
}

/// The scenario's command with this `index`, as a program would ask the engine for it.
fn perform(lab: &Lab, index: usize, out: &str, context: &Context) -> engine::Result<()> {
    let (mut writing, [a, b]) =
        (WriteOptions::default(), ["a", "b"].map(|it| lab.path(out).join(it)));
    let (format, compression) = [
        (Format::Striped, "lz4"),
        (Format::Plain, "none"),
        (Format::Tar, "zstd:1"),
        (Format::Striped, "none"),
        (Format::Plain, "none"),
        (Format::Plain, "none"),
        (Format::Striped, "lz4"),
        (Format::Tar, "none"),
    ][index];
    (writing.format, writing.compression) = (Some(format), compression.parse().ok());
    writing.outputs = vec![a];
    let old = lab.path(if index == 5 { "in/plain1-space" } else { "in/space" });
    match format {
        Format::Striped => writing.outputs.push(b),
        Format::Plain => writing.mappings.push(Mapping { old, new: b }),
        Format::Tar if index == 2 => writing.durability = Durability::Syncfs,
        Format::Tar => {}
    }
    let chains =
        [["striped0", "striped1"], ["plain0", "plain1"], ["tar0", "tar1"], ["plain0", "striped1b"]];
    let Some(chain) = index.checked_sub(4).map(|index| chains[index]) else {
        let mut take = TakeOptions::default();
        (take.directory, take.writing) = (Some(lab.path("in/source")), writing);
        if index == 3 {
            (take.parent, take.writing.copies) = (Some(lab.path("in/striped0")), 2);
        }
        return engine::take(&take, context).map(drop);
    };
    let mut combine = CombineOptions::default();
    (combine.backups, combine.writing) = (chain.map(|it| lab.path("in").join(it)).into(), writing);
    if index == 5 {
        (combine.method, combine.trust_inputs) = (CopyMethod::CopyFileRange, true);
    }
    engine::combine(&combine, context).map(drop)
}

/// Says whether the command made that many calls.
fn fail_at(scenario: &Scenario, command: usize, nth: usize, fault: Fault) -> bool {
    let (lab, out) = (&scenario.lab, format!("out-{nth}"));
    let (calls, failed) = (AtomicUsize::new(0), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&failed);
    let hook = move |call: Call<'_>| {
        let number = calls.fetch_add(1, Ordering::SeqCst);
        if number == nth || number > nth && fault == Fault::FromThenOn {
            seen.lock().unwrap().push((call.operation, call.path.to_owned()));
            return Err(if fault == Fault::NoSpace { Errno::ENOSPC } else { Errno::EIO }.into());
        }
        Ok(())
    };
    let (sender, events) = std::sync::mpsc::channel();
    let mut context = Context::new(move |event| _ = sender.send(event));
    (context.jobs, context.disk) = (2.try_into().ok(), Some(Disk::with_hook(Arc::new(hook))));
    let result = perform(lab, command, &out, &context);
    let warnings = Vec::from_iter(events.try_iter().filter_map(|event| match event {
        Event::Warning(warning) if warning.code != WarningCode::FewerCopies => Some(warning),
        _ => None,
    }));
    let needs_a_person = warnings.iter().any(|warning| warning.needs_a_person);
    let Some((operation, path)) = failed.lock().unwrap().first().cloned() else {
        assert!(result.is_ok() && !needs_a_person, "{result:?} {warnings:?}");
        lab.remove(&out);
        return false;
    };
    let (what, backup) = (
        format!("{fault:?} at {operation:?} {path:?}: {result:?} {warnings:?}"),
        format!("{out}/a"),
    );
    if result.is_ok() && (!needs_a_person || fault == Fault::NoSpace) {
        // Only advice, or a search, may pass over a failure.
        let is_reported =
            fault == Fault::NoSpace && warnings.iter().any(|it| it.code == WarningCode::MemberFull);
        assert!(is_reported || !path.starts_with(lab.path(&out)), "swallowed: {what}");
        let is_left_out = warnings.iter().any(|it| it.message.text.contains("/a\" has no room"));
        let backup = if is_left_out { format!("{out}/b") } else { backup };
        assert!(scenario.restores(&backup, &what), "{what}");
        lab.run_here(&format!("verify @{backup}")).exits(0);
    } else {
        assert!(result.is_err_and(|error| !error.message().text.starts_with("stopped")), "{what}");
        assert!(fault == Fault::FromThenOn || !lab.has(&out), "debris: {what}");
        // What could not be removed is no backup, unless it had been committed, and is then whole.
        let has_record =
            ["a", "b"].iter().any(|name| lab.has(format!("{out}/{name}/pbackup.json")));
        let is_committed = has_record
            || lab.has(format!("{backup}/backup_manifest"))
                && !lab.has(format!("{backup}/pbackup.begin"));
        if lab.has(&backup) {
            assert_eq!(scenario.restores(&backup, &what), is_committed, "{what}");
            assert!(
                is_committed || lab.run_here(&format!("verify @{backup}")).status == 1,
                "{what}"
            );
        }
        if lab.has(format!("{backup}/global/pg_control")) {
            scenario.assert_is_right(&backup, &what);
        }
    }
    lab.remove(&out);
    true
}

fn sweep(fault: Fault) {
    let scenario = Scenario::new();
    let inputs = Tree::exactly(scenario.lab.path("in"));
    let numbers: Vec<_> = (0..100_000).collect();
    let has_spare = |command: &str| command.ends_with("-o OUT/b") && !command.contains("--copies");
    for (index, command) in Scenario::COMMANDS
        .into_iter()
        .enumerate()
        .filter(|(_, command)| fault != Fault::NoSpace || has_spare(command))
    {
        let past_the_end =
            |&nth: &usize| fail_at(&scenario, index, nth, fault).then_some(()).ok_or(nth);
        let calls = in_parallel(&numbers, 8, past_the_end).unwrap_err();
        assert!(calls > 80, "{command} made only {calls} calls");
        println!("{calls} calls: {command}");
    }
    Tree::exactly(scenario.lab.path("in")).assert_equals(&inputs, "the inputs");
}

#[test]
fn a_call_that_fails_once_leaves_nothing_or_a_right_backup() {
    sweep(Fault::Once);
}

#[test]
fn a_call_that_finds_no_space_leaves_nothing_or_a_right_backup() {
    sweep(Fault::NoSpace);
}

#[test]
fn calls_that_keep_failing_leave_nothing_half_done_that_verifies_or_starts() {
    sweep(Fault::FromThenOn);
}

#[test]
fn a_mount_may_lack_direct_io_fallocate_reflinks_locks_and_directory_sync() {
    let scenario = Scenario::new();
    let (lab, mount) = (&scenario.lab, scenario.lab.path("out"));
    for command in Scenario::COMMANDS {
        let mount = mount.clone();
        let hook = move |call: Call<'_>| match call.operation {
            _ if !call.path.starts_with(&mount) => Ok(()),
            Operation::SetDirect => Err(Errno::EINVAL.into()),
            Operation::Sync if call.path.is_dir() => Err(Errno::EINVAL.into()),
            Operation::Lock => Err(Errno::ENOLCK.into()),
            Operation::Allocate
            | Operation::Clone
            | Operation::CopyRange
            | Operation::Writeback => Err(Errno::EOPNOTSUPP.into()),
            _ => Ok(()),
        };
        let run = lab.run_with(&format!("{} -v", command.replace("OUT", "@out")), hook).exits(0);
        run.says("has no direct I/O, no fallocate, no fsync of directories");
        assert!(scenario.restores("out/a", command));
        lab.remove("out");
    }
}

#[test]
fn a_mount_that_cannot_rename_fails_before_the_source_is_read() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    let hook = |call: Call<'_>| {
        assert!(call.operation != Operation::Read, "{:?} was read", call.path);
        if call.operation == Operation::Rename { Err(Errno::EOPNOTSUPP.into()) } else { Ok(()) }
    };
    lab.run_with("take @source -o @out", hook).fails("could not rename");
    assert!(!lab.has("out"));
}
