//! Members that can be read, and take no writes.

use std::process::Command;

use blockio::{Call, Operation};
use nix::errno::Errno;

use super::two_backups;
use crate::archiving::{CLUSTER, archived, name, segment};
use crate::support::{Lab, Mount, Runner, wait_until};

#[test]
fn a_member_that_has_become_read_only_is_absent_for_writers_alone() {
    let Some(mount) = Mount::new("ext4", 64) else { return };
    let (lab, sick) = (Lab::new(), mount.path.join("b").display().to_string());
    let push = |number| format!("wal-push --repo a {}", segment(&lab, "db", number, CLUSTER));
    lab.ok(&format!("init a {sick}"));
    lab.ok(&format!("init first {sick}2"));
    lab.ok(&format!("init {sick}3"));
    lab.ok(&push(1));
    lab.ok("take db --as-directory --repo first --copies 2");
    // A child that another test is starting may hold one of our descriptors for a moment.
    wait_until(|| {
        let remount = Command::new("mount").args(["-o", "remount,ro"]).arg(&mount.path).output();
        remount.unwrap().status.success()
    });

    lab.ok(&push(2)).says("is absent (it is read-only)");
    lab.ok(&push(3).replace("--repo a", &format!("--repo {sick}"))).says("it is read-only");
    assert_eq!(["a", &sick].map(|member| archived(&lab, member).len()), [3, 1]);
    lab.run(&format!("take db --as-directory --repo {sick}2")).exits(3).says("it is read-only");
    lab.run(&push(1).replace("--repo a", &format!("--repo {sick}3")))
        .fails("Read-only file system");
    assert_eq!(lab.ok(&format!("wal-get --repo a {} got", name(2))).log, "");

    lab.run("check --repo first").fails("a member takes no writes");
    assert_eq!(lab.ok("restore latest --repo first -o out").log, "");
    lab.run("take db --as-directory --repo first").exits(3).says("it is read-only");
    lab.run("expire --repo first --keep-full 1").fails("it is read-only");
    lab.ok(&format!("init second --add-to first --without {sick}2"));
    lab.ok("take db --as-directory --repo first --copies 2");
}

#[test]
fn writes_that_fail_are_found_by_check_and_passed_over_only_when_asked() {
    for errno in [Errno::EIO, Errno::ENOSPC] {
        let failing = |lab: &Lab| {
            let sick = lab.path("b");
            move |call: Call<'_>| match call.operation == Operation::Sync
                && call.path.starts_with(&sick)
            {
                true => Err(errno.into()),
                false => Ok(()),
            }
        };
        let lab = two_backups();
        lab.ok("check --repo a");
        lab.run_with("check --repo @a", failing(&lab)).fails("a member takes no writes");

        let lab = Lab::new();
        lab.ok("init a b");
        let push = |number| format!("wal-push --repo @a {}", segment(&lab, "db", number, CLUSTER));
        lab.run_with(&push(1), |_: Call<'_>| Ok(())).exits(0);
        lab.run_with(&push(2), failing(&lab)).fails(&std::io::Error::from(errno).to_string()[..12]);
        lab.run_with(&format!("{} --without @b", push(2)), failing(&lab)).exits(0);
        assert_eq!(["a", "b"].map(|member| archived(&lab, member).len()), [2, 1]);
    }
}

#[test]
fn check_tells_a_folder_that_is_closed_from_a_host_that_may_only_read() {
    let lab = Lab::new();
    lab.ok("init a");
    lab.ok(&format!("wal-push --repo a {}", segment(&lab, "db", 1, CLUSTER)));
    let check = |closed: &str| {
        let closed = lab.path(closed);
        lab.run_with("check --repo @a", move |call: Call<'_>| {
            match call.operation == Operation::Create && call.path.starts_with(&closed) {
                true => Err(Errno::EACCES.into()),
                false => Ok(()),
            }
        })
    };
    for closed in ["a/wal", &format!("a/wal/{}", &name(1).to_string()[..16])] {
        check(closed).fails("a member takes no writes");
    }
    assert!(!check("a").log.contains("takes no writes"));
}
