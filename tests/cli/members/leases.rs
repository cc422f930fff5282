//! Locks where `flock` does not reach.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use blockio::Operation;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use testkit::{as_server_user, give_to_server_user, is_root, run};

use super::{backup_count, start, two_backups};
use crate::support::{Lab, Mount, Run, Runner, noise, once, wait_until};

const EXPIRE: &str = "expire --repo a --keep-full 1";

fn leases(member: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(member).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_str().unwrap().contains(".pbackup-lease.")).collect()
}

/// With new lock files, those who come later do not see the holder's `flock`, as on another host.
fn hide_flocks(members: &[PathBuf]) {
    for path in members.iter().flat_map(|it| ["use.lock", "take.lock"].map(|name| it.join(name))) {
        fs::remove_file(&path).and_then(|()| fs::write(&path, "\n")).unwrap();
    }
}

/// Writes the beat of a holder on another host, whose clock says `time`.
fn beat(member: &Path, lock: &str, number: u32, time: SystemTime) {
    let name = format!(".pbackup-lease.{lock}.{}.77.1-2.abc", "f".repeat(42));
    for name in [format!("{name}+{number}"), name.clone()] {
        File::create(member.join(name)).unwrap().set_modified(time).unwrap();
    }
    let _ = fs::remove_file(member.join(format!("{name}+{}", number.wrapping_sub(1))));
}

#[test]
fn a_lease_keeps_out_those_that_flock_does_not() {
    let lab = two_backups();
    for (holder, rival, refusal) in [
        ("take @source --repo @a", "expire --repo b --keep-full 1 --wait 0", "nothing was deleted"),
        (
            "restore latest --repo @a -o @out",
            "expire --repo b --keep-full 1 --wait 0",
            "nothing was",
        ),
        ("take @source --repo @a", "take source --repo b", "another `pbackup take`"),
    ] {
        let (command, members) =
            (Mutex::new(lab.command(rival)), ["a", "b"].map(|it| lab.path(it)));
        let refuse = move || {
            hide_flocks(&members);
            Run::of(rival, command.lock().unwrap().output().unwrap()).fails(refusal);
        };
        lab.run_with(holder, once(|call| call.path.ends_with("catalog.jsonl.zst"), refuse))
            .exits(0);
    }
    assert_eq!((backup_count(&lab), leases(&lab.path("a")).len()), (4, 0));
    lab.ok("verify --repo a");
}

#[test]
fn nobody_on_its_host_waits_for_a_killed_holder() {
    for is_reaped in [true, false] {
        let lab = two_backups();
        fs::write(lab.path("source/large"), noise(1, 32 << 20)).unwrap();
        let mut take = start(&lab, "take source --repo a --max-rate 32k");
        wait_until(|| fs::read_dir(lab.path("b/backups")).unwrap().count() >= 3);
        take.kill().unwrap();
        let pid = Id::Pid(Pid::from_raw(take.id() as i32));
        waitid(pid, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        // Either its number shows that it is gone, or its `flock`, as from another container.
        if is_reaped {
            take.wait().unwrap();
            hide_flocks(&["a", "b"].map(|it| lab.path(it)));
        }
        assert!(!leases(&lab.path("a")).is_empty());
        assert_eq!(lab.ok(&format!("{EXPIRE} --wait 0")).log, "");
        assert!(!lab.ok("take source --repo a").log.contains("waiting"));
        assert_eq!(leases(&lab.path("a")), [] as [PathBuf; 0]);
        take.wait().unwrap();
    }
}

#[test]
fn a_holder_that_has_lost_its_lease_commits_and_deletes_nothing() {
    let lab = two_backups();
    for (line, due) in [
        ("take @source --repo @a", "catalog.jsonl.zst"),
        ("expire --repo @a --keep-full 1", "pbackup.json"),
    ] {
        let members = ["a", "b"].map(|it| lab.path(it));
        let lose =
            move || members.iter().flat_map(|it| leases(it)).for_each(|it| _ = fs::remove_file(it));
        lab.run_with(line, once(move |call| call.path.ends_with(due), lose)).fails("was lost");
        assert_eq!(backup_count(&lab), 2, "{line}");
    }
    lab.ok(EXPIRE);
    lab.ok("verify --repo a");
}

#[test]
fn another_hosts_lease_lapses_only_when_it_is_no_longer_renewed_whatever_its_clock_says() {
    let (lab, day) = (two_backups(), Duration::from_secs(86_400));
    let (member, now) = (lab.path("b"), SystemTime::now());
    for time in [now, now + day] {
        beat(&member, "use-lock.shared", 0, time);
        lab.run(&format!("{EXPIRE} --wait 0")).fails("nothing was deleted");
        lab.ok("verify --repo a");
    }
    beat(&member, "use-lock.shared", 0, now - day);
    let mut expire = start(&lab, &format!("{EXPIRE} --wait 0"));
    for number in 1.. {
        beat(&member, "use-lock.shared", number, now - day);
        std::thread::sleep(Duration::from_millis(100));
        if expire.try_wait().unwrap().is_some() {
            break;
        }
    }
    Run::of(EXPIRE, expire.wait_with_output().unwrap()).fails("nothing was deleted");

    lab.ok(&format!("{EXPIRE} --wait 0")).says("waiting for an old lock");
    assert_eq!((backup_count(&lab), leases(&member).len()), (1, 0));
}

#[test]
fn expire_on_a_file_server_sees_the_lock_of_a_client_that_writes_no_lease() {
    let lab = two_backups();
    // This is what the NFS server makes of a client's `flock`.
    let (file, l_type) = (File::open(lab.path("b/use.lock")).unwrap(), libc::F_RDLCK as _);
    let range = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&range)).unwrap();
    lab.run(&format!("{EXPIRE} --wait 0")).fails("nothing was deleted");
    drop(file);
    lab.ok(EXPIRE);
}

#[test]
fn a_user_who_may_only_read_restores_and_roots_lease_is_the_owners() {
    let (lab, bin) = (two_backups(), tempfile::tempdir_in("/var/tmp").unwrap());
    run(Command::new("cp").arg(env!("CARGO_BIN_EXE_pbackup")).arg(bin.path()));
    [bin.path(), &lab.path("")].iter().for_each(give_to_server_user);
    if is_root() {
        let member = lab.path("a");
        let owner = |path: &Path| std::os::unix::fs::MetadataExt::uid(&path.metadata().unwrap());
        let judge = move || assert!(leases(&member).iter().all(|it| owner(it) == owner(&member)));
        lab.run_with("verify --repo @a", once(|call| call.operation == Operation::List, judge))
            .exits(0);
    }
    let set_mode = |mode| fs::set_permissions(lab.path("a"), fs::Permissions::from_mode(mode));
    set_mode(0o500).unwrap();
    let mut restore = as_server_user(bin.path().join("pbackup"));
    let restored = restore.args(lab.words("restore latest --repo @a -o @out")).output().unwrap();
    set_mode(0o700).unwrap();
    assert_eq!(Run::of("restore", restored).exits(0).log, "");
    assert_eq!(fs::read(lab.path("out/file")).unwrap(), b"content");
}

#[test]
fn a_full_member_is_expired_and_a_read_only_one_is_read() {
    let Some(mount) = Mount::new("tmpfs", 64) else { return };
    let remount = |options| run(Command::new("mount").args(["-o", options]).arg(&mount.path));
    let lab = Lab::new();
    std::os::unix::fs::symlink(&mount.path, lab.path("a")).unwrap();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), "content").unwrap();
    lab.ok("init a");
    (0..2).for_each(|_| _ = lab.ok("take source --repo a"));
    remount("remount,ro");
    assert_eq!(lab.ok("check --repo a").log, "");
    remount("remount,rw,nr_inodes=100");
    (0..).take_while(|number| File::create(lab.path(format!("a/{number}"))).is_ok()).for_each(drop);
    lab.ok(EXPIRE);
    assert_eq!((backup_count(&lab), leases(&mount.path).len()), (1, 0));
}
