//! Members that hang, locks between hosts, and changes to the marker.

mod hanging;
mod leases;
mod unwritable;

use std::fs;
use std::process::{Child, Stdio};
use std::sync::Mutex;

use blockio::Operation;

use crate::archiving::{CLUSTER, archived, segment};
use crate::support::{Lab, Run, Runner, once};

/// A repository of the members `a` and `b`, with two full backups of `source`.
fn two_backups() -> Lab {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), "content").unwrap();
    lab.ok("init a b");
    (0..2).for_each(|_| _ = lab.ok("take source --repo a --copies 2"));
    lab
}

fn backup_count(lab: &Lab) -> usize {
    lab.json("list --repo a")["backups"].as_array().unwrap().len()
}

fn start(lab: &Lab, line: &str) -> Child {
    lab.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn statuses(lab: &Lab, lines: &[String]) -> Vec<i32> {
    let children: Vec<_> = lines.iter().map(|line| start(lab, line)).collect();
    children.into_iter().map(|it| Run::of("", it.wait_with_output().unwrap()).status).collect()
}

fn present_count(lab: &Lab, member: &str) -> usize {
    lab.ok(&format!("list --repo {member} --json")).out.matches("\"present\"").count()
}

#[test]
fn members_that_are_added_at_once_are_all_kept() {
    for _ in 0..5 {
        let lab = Lab::in_memory();
        lab.ok("init a b");
        lab.ok(&format!("wal-push --repo a {}", segment(&lab, "db", 1, CLUSTER)));
        let lines = ["c --add-to a", "d --add-to b", "e --add-to a"].map(|it| format!("init {it}"));
        assert_eq!(statuses(&lab, &lines), [0; 3]);
        for member in ["a", "b", "c", "d", "e"] {
            assert_eq!((present_count(&lab, member), archived(&lab, member).len()), (5, 1));
        }
    }
}

#[test]
fn a_member_that_is_added_after_a_command_has_read_the_marker_is_not_missed() {
    for (line, members) in [("init @d --add-to @b", 4), ("expire --repo @a --unrestorable", 3)] {
        let lab = two_backups();
        let others = ["init c --add-to a", "take source --repo a"];
        let others = Mutex::new(others.map(|line| lab.command(line)));
        let meanwhile = move || {
            others
                .lock()
                .unwrap()
                .iter_mut()
                .for_each(|it| assert!(it.output().unwrap().status.success()))
        };
        lab.run_with(line, once(|call| call.operation == Operation::Lock, meanwhile)).exits(0);
        assert_eq!((present_count(&lab, "a"), backup_count(&lab)), (members, 3));
    }
}

#[test]
fn of_two_commands_that_want_one_directory_the_loser_leaves_nothing() {
    let lab = Lab::in_memory();
    let rival = Mutex::new(lab.command("init b"));
    let win = move || assert!(rival.lock().unwrap().output().unwrap().status.success());
    lab.run_with("init @a @b", once(|call| call.path.ends_with("a/wal"), win)).fails("already");
    assert_eq!((present_count(&lab, "b"), fs::read_dir(lab.path("a")).unwrap().count()), (1, 0));
    for round in 0..10 {
        let lines = [format!("init x{round}"), format!("init x{round} --add-to b")];
        let before = present_count(&lab, "b");
        let members = match statuses(&lab, &lines)[..] {
            [0, 1] => 1,
            [1, 0] => before + 1,
            ref other => panic!("{other:?}"),
        };
        assert_eq!(present_count(&lab, &format!("x{round}")), members);
    }
}

#[test]
fn of_two_first_writers_only_one_binds_the_repository() {
    let lab = Lab::in_memory();
    let lines = [("a", 1), ("b", 2)].map(|(member, number)| {
        let path = segment(&lab, &format!("db{number}"), number, CLUSTER + number);
        format!("wal-push --repo {member} {path}")
    });
    for _ in 0..20 {
        lab.remove("a b");
        lab.ok("init a b");
        let statuses = statuses(&lab, &lines);
        assert_eq!(statuses.iter().sum::<i32>(), 1);
        assert_eq!(["a", "b"].map(|member| archived(&lab, member).len()), [1, 1]);
        lab.ok(&lines[statuses[0] as usize]);
        let [a, b] =
            ["a", "b"].map(|it| fs::read(lab.path(it).join("pbackup-source.json")).unwrap());
        assert_eq!(a, b);
    }
}

#[test]
fn a_new_member_gets_the_wal_that_follows_a_damaged_file() {
    let lab = Lab::in_memory();
    lab.ok("init a");
    (1..=3).for_each(|it| {
        _ = lab.ok(&format!("wal-push --repo a {}", segment(&lab, "db", it, CLUSTER)))
    });
    fs::write(&archived(&lab, "a")[0], "rubbish").unwrap();
    lab.run("init b --add-to a").fails("is damaged");
    assert_eq!(archived(&lab, "b").len(), 2);
}
