//! Processes that are killed, and machines that lose power.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blockio::{Call, Operation};

use crate::support::{Cache, Lab, Mount, Runner, Scenario, Tree};

/// Whatever is left at `name` is either refused, or right.
fn is_backup(scenario: &Scenario, name: &str, what: &str) -> bool {
    let lab = &scenario.lab;
    if lab.has(format!("{name}/global/pg_control")) {
        scenario.assert_is_right(name, what);
    }
    let restores = scenario.restores(name, what);
    assert!(restores || lab.run_here(&format!("verify @{name}")).status == 1, "{what}");
    restores
}

#[test]
fn a_killed_command_leaves_no_backup_or_a_whole_one() {
    let scenario = Scenario::new();
    let (lab, mut outcomes) = (&scenario.lab, HashSet::new());
    for command in Scenario::COMMANDS.map(|command| command.replace("OUT", "@out")) {
        let began = Instant::now();
        lab.ok(&command);
        let whole = began.elapsed();
        lab.remove("out");
        for step in 0..24 {
            let mut child =
                lab.command(&command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(whole * step / 20);
            child.kill().unwrap();
            let has_succeeded = child.wait().unwrap().success();
            let is_backup = is_backup(&scenario, "out/a", &command);
            assert!(is_backup || !has_succeeded, "{command}");
            outcomes.insert((lab.has("out/a"), is_backup));
            lab.remove("out");
        }
    }
    assert!(outcomes.contains(&(true, false)), "no kill came in the middle");
}

fn is_commit(path: &Path) -> bool {
    ["pbackup.json", "backup_manifest", "pg_control"].iter().any(|name| path.ends_with(name))
}

#[test]
fn losing_unsynced_writes_at_any_step_of_the_commit_leaves_no_backup_or_a_whole_one() {
    let scenario = Scenario::new();
    let lab = &scenario.lab;
    for command in Scenario::COMMANDS {
        let state = Arc::new(Mutex::new((Cache::default(), 0)));
        let (shared, out, cuts) = (Arc::clone(&state), lab.path("out"), lab.path("cuts"));
        let hook = move |call: Call<'_>| {
            // A sync counts only late, so that a commit that does not wait for it is caught.
            if matches!(call.operation, Operation::Sync | Operation::SyncFilesystem) {
                std::thread::sleep(Duration::from_millis(3));
            }
            let (cache, count) = &mut *shared.lock().unwrap();
            let has_begun =
                cache.unsynced_names.keys().any(|name| is_commit(name) && name.exists());
            if has_begun && matches!(call.operation, Operation::Sync | Operation::Rename) {
                // At worst, the commit's names alone reach the disk; or all names do, and no content.
                for survivors in [is_commit, |_: &Path| true, |_: &Path| false] {
                    cache.cut(&out, &cuts.join(count.to_string()), survivors);
                    *count += 1;
                }
            }
            cache.apply(&call);
            Ok(())
        };
        lab.run_with(&command.replace("OUT", "@out"), hook).exits(0);
        let (cache, count) = &*state.lock().unwrap();
        cache.cut(&lab.path("out"), &lab.path("cuts/end"), |_| false);
        lab.remove("out");

        assert!(*count > 0, "{command}");
        for cut in (0..*count).map(|cut| format!("cuts/{cut}")) {
            let is_committed =
                ["a", "b"].iter().any(|name| lab.has(format!("{cut}/{name}/pbackup.json")))
                    || lab.has(format!("{cut}/a/backup_manifest"))
                        && !lab.has(format!("{cut}/a/pbackup.begin"));
            let what =
                format!("{command}: {cut}: {:#?}", lab.has(&cut).then(|| Tree::of(lab.path(&cut))));
            assert_eq!(is_backup(&scenario, &format!("{cut}/a"), &what), is_committed, "{what}");
        }
        assert!(is_backup(&scenario, "cuts/end/a", command), "{command} is not durable");
        lab.run_here("verify @cuts/end/a").exits(0);
        lab.remove("cuts");
    }
}

#[test]
fn what_exit_status_0_promised_survives_a_real_shutdown_of_xfs() {
    let Some(mount) = Mount::new("xfs", 512) else { return };
    let (scenario, lab) = (Scenario::new(), Lab::inside(&mount.path));
    for (index, command) in Scenario::COMMANDS.iter().enumerate() {
        let out = lab.path(index.to_string());
        scenario.lab.ok(&command.replace("OUT", &out.to_string_lossy()));
        fs::write(lab.path("unsynced"), "lost").unwrap();
        mount.cut_power();
        assert!(
            !fs::read(lab.path("unsynced")).is_ok_and(|bytes| bytes == b"lost"),
            "the power stayed on"
        );
        std::os::unix::fs::symlink(&out, scenario.lab.path(index.to_string())).unwrap();
        scenario.lab.ok(&format!("verify {index}/a"));
        assert!(scenario.restores(&format!("{index}/a"), command));
    }
}
