//! Real hangs: a mount whose server never answers, and a frozen filesystem.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, Postgres, give_to_server_user, is_root, skip};

use super::{backup_count, start, two_backups};
use crate::archiving::{CLUSTER, archived, name, segment};
use crate::support::{Lab, Mount, ObjectStore, Runner, Way, wait_until};

/// Every call below it waits until it is dropped.
struct Silence(PathBuf, Option<File>);

impl Silence {
    fn over(path: PathBuf) -> Option<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse").ok();
        let is_mounted = |device: &File| {
            let mut mount = Command::new("mount");
            mount.args(["-inc", "-t", "fuse", "-o", "fd=0,rootmode=40000,user_id=0,group_id=0"]);
            mount.arg("silence").arg(&path).stdin(device.try_clone().unwrap());
            is_root() && mount.output().is_ok_and(|output| output.status.success())
        };
        let Some(device) = device.filter(is_mounted) else {
            skip("needs root and /dev/fuse to make a mount hang");
            return None;
        };
        Some(Self(path, Some(device)))
    }
}

impl Drop for Silence {
    fn drop(&mut self) {
        drop(self.1.take());
        let _ = Command::new("umount").arg("-incl").arg(&self.0).status();
    }
}

fn impatient(mut lab: Lab) -> Lab {
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "3s".into()));
    lab
}

#[test]
fn every_command_names_a_member_that_hangs_and_takes_it_for_absent() {
    let lab = impatient(two_backups());
    let Some(_silence) = Silence::over(lab.path("b")) else { return };
    std::thread::scope(|scope| {
        for (line, status) in [
            ("list --repo b --repo a", 3),
            ("take source --repo a", 3),
            ("check --repo a", 1),
            ("expire --repo a --keep-full 1", 1),
            ("restore latest --repo a -o refused", 1),
            ("init c --add-to a", 1),
            ("list --repo b", 1),
        ] {
            let (lab, named) = (&lab, format!("{:?} does not answer", lab.path("b")));
            scope.spawn(move || lab.run(line).exits(status).says(&named).says("has not answered"));
        }
    });
    lab.ok("restore latest --repo a --without b -o out");
    assert_eq!(fs::read(lab.path("out/file")).unwrap(), b"content");
}

#[test]
fn ctrl_c_ends_the_wait_for_a_member() {
    let mut lab = two_backups();
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "1h".into()));
    let Some(_silence) = Silence::over(lab.path("b")) else { return };
    let mut take = start(&lab, "take source --repo a");
    let mut log = BufReader::new(take.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.next().unwrap().contains("does not answer"));
    kill(Pid::from_raw(take.id() as i32), Signal::SIGINT).unwrap();
    assert!(log.collect::<String>().contains("interrupted by SIGINT"));
    assert_eq!(take.wait().unwrap().code(), Some(1));
}

#[test]
fn wal_get_dies_of_the_signal_that_its_server_sends() {
    let mut lab = two_backups();
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "1h".into()));
    let Some(_silence) = Silence::over(lab.path("b")) else { return };
    // One at a time: a second lookup of one name waits for the first, and cannot be killed.
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut get = start(&lab, "wal-get --repo a 00000002.history got");
        let mut log = BufReader::new(get.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.next().unwrap().contains("does not answer"));
        assert!(log.next().unwrap().starts_with("detail: "));
        kill(Pid::from_raw(get.id() as i32), signal).unwrap();
        // The log ends only when the process that does the work has ended too.
        assert_eq!((log.count(), get.wait().unwrap().signal()), (0, Some(signal as i32)));
    }
}

#[test]
fn a_hang_behind_the_marker_is_passed_over_with_the_locks_kept_or_fails_the_command() {
    let lab = impatient(two_backups());
    let Some(silence) = Silence::over(lab.path("b/backups")) else { return };
    lab.run("take source --repo a").exits(3).says("is absent (it has not answered");
    drop(silence);

    lab.ok("init c d");
    lab.ok(&format!("wal-push --repo c {}", segment(&lab, "db", 1, CLUSTER)));
    let _silence = Silence::over(lab.path("d/wal")).unwrap();
    let run = lab.run("check --repo c --json").fails("is absent (it has not answered");
    assert!(run.json().is_object());
}

#[test]
fn wal_push_and_wal_get_go_on_with_the_members_that_answer() {
    for place in ["b", "b/wal"] {
        let lab = impatient(Lab::new());
        lab.ok("init a b");
        let push =
            |number| format!("wal-push --repo b --repo a {}", segment(&lab, "db", number, CLUSTER));
        let get = |number| format!("wal-get --repo a {} got", name(number));
        let Some(silence) = Silence::over(lab.path(place)) else { return };
        lab.ok(&push(1)).says("does not answer").says("[member-absent]");
        // The next ones know of it.
        assert!(!lab.ok(&push(2)).says("[member-absent]").log.contains("does not answer"));
        lab.ok(&get(2));
        lab.run(&get(3)).exits(126).says("is absent");
        lab.run(&format!("{} --standby", get(3))).exits(1);
        drop(silence);
        // The last process that was stuck may not have ended yet.
        wait_until(|| lab.ok(&push(3)).log.is_empty());
        assert_eq!(["a", "b"].map(|member| archived(&lab, member).len()), [3, 1]);
    }
}

#[test]
fn wal_push_gives_its_status_although_a_thread_cannot_be_killed() {
    let Some(mount) = Mount::new("ext4", 64) else { return };
    let (lab, frozen) = (impatient(Lab::new()), mount.path.join("b"));
    lab.ok(&format!("init a {}", frozen.display()));
    let push =
        |number| lab.ok(&format!("wal-push --repo a {}", segment(&lab, "db", number, CLUSTER)));
    push(1);
    let frost = mount.freeze();
    push(2).says("it has not answered for");
    push(3).says("it has not answered an earlier command yet");
    assert_eq!(fs::read_dir(archived(&lab, "a")[0].parent().unwrap()).unwrap().count(), 3);
    drop(frost);
    // The stuck process has to be scheduled before it is gone.
    let number = (4..1000).find(|number| push(*number).log.is_empty()).unwrap();
    let last = archived(&lab, frozen.to_str().unwrap()).pop().unwrap();
    assert!(last.to_str().unwrap().contains(&name(number)));
}

#[test]
fn a_killed_wal_get_leaves_no_orphan_that_a_postmaster_would_take_for_a_crash() {
    let mut lab = two_backups();
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "1h".into()));
    let Some(_silence) = Silence::over(lab.path("b")) else { return };
    let mut traced = Command::new("strace");
    traced.args(["-f", "-e", "trace=none", "-o", "trace", "sh", "-c", r#"echo $$ >&2; exec "$@""#]);
    traced.args(["sh", env!("CARGO_BIN_EXE_pbackup")]);
    traced.args(lab.words("wal-get --repo a 00000002.history got"));
    traced.envs(lab.environment.clone()).current_dir(lab.path("")).stderr(Stdio::piped());
    let mut traced = traced.spawn().unwrap();
    let mut log = BufReader::new(traced.stderr.take().unwrap()).lines().map(Result::unwrap);
    let parent = Pid::from_raw(log.next().unwrap().parse().unwrap());
    assert!(log.next().unwrap().contains("does not answer"));
    kill(parent, Signal::SIGKILL).unwrap();
    traced.wait().unwrap();
    let trace = fs::read_to_string(lab.path("trace")).unwrap();
    assert_eq!(trace.matches("+++ killed by").count(), 1, "{trace}");
    assert!(trace.trim_end().ends_with("+++ exited with 0 +++"), "{trace}");
}

#[test]
fn a_stray_signal_does_not_make_wal_push_claim_a_segment() {
    let mut lab = Lab::new();
    lab.ok("init a b");
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "10s".into()));
    let Some(_silence) = Silence::over(lab.path("b")) else { return };
    let mut push = start(&lab, &format!("wal-push --repo a {}", segment(&lab, "db", 1, CLUSTER)));
    let mut log = BufReader::new(push.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.next().unwrap().contains("does not answer"));
    let is_worker = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|status| status.contains(&format!("PPid:\t{}\n", push.id())))
    };
    let pids = fs::read_dir("/proc").unwrap().flatten();
    let worker = pids.filter_map(|it| it.file_name().to_str()?.parse().ok()).find(is_worker);
    kill(Pid::from_raw(worker.unwrap()), Signal::SIGUSR2).unwrap();
    assert!(push.wait().unwrap().success());
    assert_eq!(archived(&lab, "a").len(), 1);
}

#[test]
fn a_take_whose_own_thread_is_stuck_lets_go_of_the_servers_wal() {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new("ext4", 200)) else { return };
    let (lab, server) = (impatient(Lab::new()), Cluster::new(&postgres));
    lab.ok(&format!("init {}/member", mount.path.display()));
    let checkpointer =
        server.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'");
    let checkpointer = Pid::from_raw(checkpointer.parse().unwrap());
    // The thread that owns the session is the first to write after the checkpoint.
    kill(checkpointer, Signal::SIGSTOP).unwrap();
    let flags = format!("--repo {}/member", mount.path.display());
    let mut take = start(&lab, &Way::Remote.line(&server, &flags));
    server.wait_for("SELECT count(*) = 1 FROM pg_replication_slots");
    let frost = mount.freeze();
    kill(checkpointer, Signal::SIGCONT).unwrap();
    let mut log = BufReader::new(take.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.find(|line| line.contains("error:")).unwrap().contains("has not answered"));
    server.wait_for("SELECT count(*) = 0 FROM pg_replication_slots");
    drop(frost);
    assert_eq!(take.wait().unwrap().code(), Some(1));
}

#[test]
fn a_take_whose_member_hangs_midway_fails_and_lets_go_of_the_servers_wal() {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new("ext4", 200)) else { return };
    let (lab, server) = (impatient(Lab::new()), Cluster::new(&postgres));
    let member = mount.path.join("member");
    lab.ok(&format!("init a {}", member.display()));
    let mut take = start(&lab, &Lab::take_line(&server, "-Z none -r 1M --copies 2 --repo a"));
    server.wait_for("SELECT count(*) = 1 FROM pg_replication_slots");
    let frost = mount.freeze();
    let mut log = BufReader::new(take.stderr.take().unwrap()).lines().map(Result::unwrap);
    let error = log.find(|line| line.contains("error:")).unwrap();
    assert!(error.contains("member") && error.contains("has not answered"), "{error}");
    server.wait_for("SELECT count(*) = 0 FROM pg_replication_slots");
    drop(frost);
    assert_eq!(take.wait().unwrap().code(), Some(1));
    lab.ok(&Lab::take_line(&server, "-N --repo a"));
    assert_eq!(backup_count(&lab), 1);
}

#[test]
fn the_lock_on_a_bucket_is_not_left_with_an_attempt_that_hangs_elsewhere() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = two_backups();
    lab.environment = ObjectStore::environment(store.port);
    lab.environment.push(("PBACKUP_MEMBER_TIMEOUT", "10s".into()));
    lab.ok("init s3://bucket/repo c");
    let Some(_silence) = Silence::over(lab.path("c/backups")) else { return };
    lab.run("take source --repo s3://bucket/repo").exits(3).says("is absent (it has not answered");
}

#[test]
fn a_source_that_hangs_is_named_and_an_interrupt_is_answered() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, cluster) = (Lab::new(), Cluster::new(&postgres));
    fs::create_dir_all(lab.path("source/disk/space")).unwrap();
    give_to_server_user(lab.path(""));
    let space = lab.path("source/disk/space");
    cluster.sql(&format!("CREATE TABLESPACE space LOCATION '{}'", space.display()));
    cluster.stop();
    let Some(silence) = Silence::over(lab.path("source/disk")) else { return };
    // It lies in the source, on the way to it, and behind a link.
    let sources = ["source", "source/disk/space", cluster.data_dir().to_str().unwrap()];
    let mut takes = [0, 1, 2].map(|index| {
        let line = format!("take {} -q -o out{index}", sources[index]);
        lab.command(&line).stderr(Stdio::piped()).spawn().unwrap()
    });
    for take in &mut takes {
        let mut lines = BufReader::new(take.stderr.take().unwrap()).lines().map(Result::unwrap);
        let notice = lines.next().unwrap();
        assert!(notice.contains("has not answered") && notice.contains("source/disk"), "{notice}");
        kill(Pid::from_raw(take.id() as i32), Signal::SIGINT).unwrap();
        let error = lines.find(|line| line.contains("error: interrupted by SIGINT")).unwrap();
        assert!(error.contains("source/disk"), "{error}");
    }
    drop(silence);
    for mut take in takes {
        assert_eq!(take.wait().unwrap().code(), Some(1));
    }
}
