//! The order of writes and syncs in the commands that change a repository, or a tree in place.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blockio::{Call, Operation};

use crate::support::{Cache, Lab, Runner, Scenario, Tree};

/// Runs `line`, and asks `judge` before each call. At the end, nothing may be left unsynced.
fn audit(
    lab: &Lab,
    line: &str,
    judge: impl Fn(&Call<'_>, &Cache) + Send + Sync + 'static,
) -> Vec<(Operation, PathBuf)> {
    let state = Arc::new(Mutex::new((Cache::default(), Vec::new())));
    let shared = Arc::clone(&state);
    let hook = move |call: Call<'_>| {
        // A sync counts only late, so that a commit that does not wait for it is caught.
        if call.operation == Operation::Sync {
            std::thread::sleep(std::time::Duration::from_millis(3));
        }
        let (cache, calls) = &mut *shared.lock().unwrap();
        judge(&call, cache);
        if !(call.operation == Operation::MakeDirectory && call.path.exists()) {
            cache.apply(&call);
        }
        calls.push((call.operation, call.path.to_owned()));
        Ok(())
    };
    lab.run_with(line, hook).exits(0);
    let (cache, calls) = std::mem::take(&mut *state.lock().unwrap());
    assert_eq!(at_risk(&cache), BTreeSet::new(), "{line}");
    calls
}

/// The name of a file that is about to be renamed does not matter.
fn at_risk(cache: &Cache) -> BTreeSet<&Path> {
    let names =
        cache.unsynced_names.keys().filter(|name| name.extension() != Some("partial".as_ref()));
    names.chain(&cache.unsynced_files).filter(|path| path.exists()).map(PathBuf::as_path).collect()
}

fn is_rename_to(call: &Call<'_>, name: &str) -> bool {
    call.operation == Operation::Rename && call.path.ends_with(name)
}

#[test]
fn init_and_wal_push_leave_nothing_unsynced_and_a_repeat_syncs_again() {
    let lab = Scenario::new().lab;
    audit(&lab, "init @repo/a @repo/b", |_, _| {});
    let wal = Tree::of(lab.path("in/source/pg_wal"));
    let name = wal.files().next().unwrap().to_str().unwrap();
    let push = format!("wal-push --repo @repo/a @in/source/pg_wal/{name}");
    audit(&lab, &push, |_, _| {});
    // The first one might have died before its last sync.
    let calls = audit(&lab, &push, |_, _| {});
    for folder in ["a/wal".into(), "b/wal".into(), format!("b/wal/{}", &name[..16])] {
        assert!(calls.contains(&(Operation::Sync, lab.path("repo").join(&folder))), "{folder}");
    }
}

#[test]
fn copy_commits_only_what_is_durable_and_expire_retracts_that_durably_first() {
    let lab = Scenario::new().lab;
    for line in
        ["init a b", "init far/a far/b", "take in/source --repo a", "take in/source --repo a"]
    {
        lab.ok(line);
    }
    audit(&lab, "copy --repo @a --to @far/a", |call, cache| {
        if is_rename_to(call, "pbackup.json") {
            let is_record = |path: &&Path| path.to_string_lossy().contains("pbackup.json");
            assert!(at_risk(cache).iter().all(is_record), "{:?}", at_risk(cache));
        }
    });

    let calls = audit(&lab, "expire --repo @a --keep-full 1", |_, _| {});
    let is_record = |path: &PathBuf| path.ends_with("pbackup.json");
    let first_data = calls
        .iter()
        .position(|(operation, path)| *operation == Operation::Remove && !is_record(path));
    let before = &calls[..first_data.unwrap()];
    let retracted = before.iter().enumerate().filter(|(at, (operation, path))| {
        *operation == Operation::Remove
            && before[*at..].contains(&(Operation::Sync, path.parent().unwrap().into()))
    });
    assert_eq!(retracted.count(), 2, "{before:#?}");
}

#[test]
fn a_delta_restore_changes_nothing_before_its_marker_and_ends_it_only_when_all_is_durable() {
    let lab = Scenario::new().lab;
    let flags = "-o @out/data --tablespace-dir @out/spaces";
    lab.ok(&format!("restore in/striped0 {flags}"));
    fs::remove_file(lab.path("out/data/PG_VERSION")).unwrap();
    let control = lab.path("out/data/global/pg_control");
    let calls =
        audit(&lab, &format!("restore @in/striped1 {flags} --delta"), move |call, cache| {
            let is_marked = fs::read(&control).unwrap().starts_with(b"pbackup");
            if is_rename_to(call, "pg_control") && is_marked {
                assert_eq!(at_risk(cache), BTreeSet::new());
            } else if call.operation == Operation::Write
                && !call.path.to_string_lossy().contains("pg_control")
            {
                assert!(is_marked && !at_risk(cache).contains(&*control), "{call:?}");
            }
        });
    assert!(calls.iter().any(|(operation, path)| *operation == Operation::Write
        && path.to_string_lossy().contains("/base/")));
}
