//! Disks that hang, that reserve nothing, that a filer looks after, or that WAL has to share.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use blockio::{Call, Disk, Operation};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Postgres, is_root, run, skip};

use crate::support::{Lab, Mount, Run, Runner, Site, Tree, noise, wait_until};

fn lab_with_source(mebibytes: usize) -> Lab {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/large"), noise(1, mebibytes << 20)).unwrap();
    lab
}

#[track_caller]
fn assert_restores(lab: &Lab, arguments: &str) {
    lab.ok(&format!("restore {arguments} -N -o restored"));
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), arguments);
    lab.remove("restored");
}

#[test]
fn backups_leave_a_third_of_a_small_member_for_wal() {
    let Some(mount) = Mount::new("tmpfs", 60) else { return };
    let (lab, small) = (lab_with_source(25), mount.path.join("repo").display().to_string());
    let assert_room = || assert!(mount.free_bytes() >= 19 << 20, "{}", mount.free_bytes());
    // Alone, it takes what fits beside that room, and refuses what only the room could hold.
    lab.ok(&format!("init {small}"));
    lab.ok(&format!("take source -Z none --repo {small}"));
    lab.run(&format!("take source -Z none --repo {small}"))
        .fails("20 MiB of this member stay free for WAL");
    assert_restores(&lab, &format!("latest --repo {small}"));
    fs::remove_dir_all(&small).unwrap();

    // Beside another, whose writes wait until the small one has had its share.
    lab.ok(&format!("init large {small}"));
    fs::write(lab.path("source/large"), noise(1, 80 << 20)).unwrap();
    let (large, full) = (lab.path("large"), mount.path.clone());
    let hook = move |call: Call<'_>| {
        let is_data = call.operation == Operation::Write && call.bytes > 1 << 20;
        let is_early = || Disk::default().free_bytes(&full).unwrap() > 25 << 20;
        while is_data && call.path.starts_with(&large) && is_early() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        Ok(())
    };
    lab.run_with("take @source -Z none --repo @large", hook).exits(0);
    assert_room();
    assert_restores(&lab, "latest --repo large");
    assert!([0, 3].contains(&lab.run("take source -Z none --repo large").status));
    assert_room();
}

#[test]
fn a_copy_leaves_room_for_wal_too() {
    let Some(mount) = Mount::new("tmpfs", 60) else { return };
    let (lab, small) = (lab_with_source(50), mount.path.join("repo").display().to_string());
    for line in ["init repo", "take source -Z none --repo repo", &format!("init {small}")] {
        lab.ok(line);
    }
    lab.run(&format!("copy --repo repo --to {small}")).fails("stay free for WAL");
    assert!(mount.free_bytes() > 55 << 20);
}

#[test]
fn a_destination_that_only_pretends_to_reserve_room_may_fill_up() {
    let Some(mount) = Mount::new("tmpfs", 18) else { return };
    let (lab, small) = (lab_with_source(30), mount.path.join("a").display().to_string());
    let key = format!("--encrypt-to {}", lab.key("key"));
    for flags in ["", &key] {
        // As on ZFS, the call succeeds and does nothing.
        // The copies go to different devices, so it gets every piece until it is full.
        let line = format!("take source -Z none --copies 2 -o {small} -o b -o c {flags}");
        let mut strace = Command::new("strace");
        strace.args([
            "-f",
            "-o",
            "/dev/null",
            "-e",
            "trace=fallocate",
            "-e",
            "inject=fallocate:retval=0",
        ]);
        strace.arg(env!("CARGO_BIN_EXE_pbackup")).args(lab.words(&line)).current_dir(lab.path(""));
        let Ok(output) = strace.output() else { return skip("needs strace") };
        Run::of(&line, output).exits(0).says("filled up");
        assert!(!mount.path.join("a/pbackup.ballast").exists() && !lab.has("b/pbackup.ballast"));
        lab.ok("verify b --identity key");
        assert_restores(&lab, "b --identity key");
        lab.remove(&format!("b c {small}"));
    }
}

#[test]
fn a_filesystem_that_will_not_copy_a_range_gets_the_bytes_from_us() {
    let lab = lab_with_source(9);
    lab.ok("take source -Z none -o whole");
    for errno in [Errno::EAGAIN, Errno::EPERM] {
        let hook = move |call: Call<'_>| match call.operation {
            Operation::Clone | Operation::CopyRange => Err(errno.into()),
            _ => Ok(()),
        };
        lab.run_with("combine @whole --copy-file-range -o @out", hook).exits(0);
        Tree::of(lab.path("out")).assert_equals(&Tree::of(lab.path("source")), "the copy");
        lab.remove("out");
    }
}

#[test]
fn an_output_that_holds_only_snapshots_is_empty_and_keeps_them() {
    let lab = lab_with_source(1);
    let snapshots = [".snapshot/hourly.0/file", ".zfs/snapshot/file", "#recycle/file"];
    for top in ["backup", "out", "repo"] {
        for path in snapshots.map(|name| lab.path(top).join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "old").unwrap();
        }
    }
    let failing = |call: Call<'_>| match call.operation {
        Operation::Rename => Err(Errno::EIO.into()),
        _ => Ok(()),
    };
    lab.run_with("take @source -o @backup", failing).fails("could not rename");
    for line in [
        "take source -o backup",
        "verify backup",
        "restore backup -o out",
        "restore backup -o out --delta",
        "init repo",
    ] {
        assert_eq!(lab.ok(&format!("{line} -q")).log, "", "{line}");
    }
    for top in ["backup", "out", "repo"] {
        assert!(snapshots.iter().all(|name| lab.has(Path::new(top).join(name))), "{top}");
    }
    fs::create_dir(lab.path("mine")).unwrap();
    fs::write(lab.path("mine/.snapshot"), "a file of the user's").unwrap();
    lab.run("take source -o mine").fails("not empty");
}

#[test]
fn a_user_who_only_may_read_the_source_reads_ahead() {
    if !is_root() {
        return skip("needs root to be another user");
    }
    let (lab, bin) = (lab_with_source(9), tempfile::tempdir_in("/var/tmp").unwrap());
    run(Command::new("cp").arg(env!("CARGO_BIN_EXE_pbackup")).arg(bin.path()));
    run(Command::new("chmod").args(["-R", "a+rX"]).arg(lab.path("source")).arg(bin.path()));
    run(Command::new("chmod").arg("777").arg(lab.path("")));
    let mut strace = Command::new("strace");
    strace.args(["-f", "-u", "nobody", "-e", "trace=/fadvise", "-P"]).arg(lab.path("source/large"));
    strace.arg(bin.path().join("pbackup")).args(["take", "source", "-N", "-o", "out"]);
    let Ok(output) = strace.current_dir(lab.path("")).output() else { return skip("needs strace") };
    let calls = Run::of("take", output).exits(0).log;
    assert!(
        calls.contains("POSIX_FADV_WILLNEED") && !calls.contains("POSIX_FADV_RANDOM"),
        "{calls}"
    );
}

#[test]
fn a_destination_that_hangs_is_named_and_an_interrupt_is_answered() {
    let Some(mount) = Mount::new("ext4", 200) else { return };
    let (lab, place) = (lab_with_source(100), mount.path.display().to_string());
    lab.ok("take source -N -o whole");
    let start = |line: String| lab.command(&line).stderr(Stdio::piped()).spawn().unwrap();
    let take = start(format!("take source -q -r 1M -o {place}/take"));
    let has_volume = |mut files: fs::ReadDir| {
        files.any(|it| it.unwrap().file_name().to_string_lossy().starts_with("volume-"))
    };
    wait_until(|| fs::read_dir(mount.path.join("take")).is_ok_and(has_volume));
    let frozen = mount.freeze();
    let restore = start(format!("restore whole -q -o {place}/restore"));
    let mut children = [("restore", restore), ("take", take)];
    for (name, child) in &mut children {
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let (named, notice) =
            (format!("\"{place}/{name}\" has not answered"), lines.next().unwrap());
        assert!(notice.contains(&named), "{notice}");
        kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
        let error = lines.find(|line| line.contains("error: interrupted by SIGINT")).unwrap();
        assert!(error.contains(&named), "{error}");
    }
    // The kernel lets no process end while it waits for a frozen filesystem.
    drop(frozen);
    for (_, mut child) in children {
        assert_eq!(child.wait().unwrap().code(), Some(1));
    }
    lab.run(&format!("verify {place}/take")).exits(1);
}

#[test]
fn root_leaves_nothing_that_is_not_the_server_users() {
    if !is_root() {
        return skip("needs root");
    }
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (lab, source) = (&site.lab, &site.source);
    site.take(source, "");
    let segment = site.note(source, "archived");
    site.ok("init copy");
    site.shell("mkdir -p fetched/pg_wal pushed");
    site.ok(&format!("wal-get {segment} pushed/{segment}"));
    site.ok("init other");
    // As on a mount point.
    run(Command::new("chown").arg("root").arg(lab.path("b/pg")));
    run(Command::new("chmod").arg("1777").arg(lab.path("b/pg")));
    for line in [
        Lab::take_line(source, "--repo a/pg"),
        Lab::take_line(source, "--repo a/pg -i latest"),
        Lab::take_line(source, "-F plain -o plain"),
        "combine plain -F striped -o combined".into(),
        "init c/pg --add-to a/pg".into(),
        format!("wal-push --repo other pushed/{segment}"),
        format!("wal-get --repo a/pg {segment} fetched/pg_wal/RECOVERYXLOG"),
        "copy --repo a/pg --to copy".into(),
        "check --repo a/pg --mend".into(),
        "verify --repo a/pg".into(),
        "restore latest --repo a/pg -o restored".into(),
        "restore latest --repo a/pg -o restored --delta".into(),
        "expire --repo a/pg --keep-full 1".into(),
    ] {
        lab.ok(&line);
        let user = source.data_dir().metadata().unwrap().uid().to_string();
        let mut find = Command::new("find");
        find.args([".", "!", "-uid", &user, "!", "-path", "./b/pg", "!", "-name", "script"]);
        // `wal-get` goes on fetching ahead, and each new file is root's for a moment.
        wait_until(|| {
            let found = find.current_dir(lab.path("")).output().unwrap();
            println!("after {line}, root has: {}", String::from_utf8_lossy(&found.stdout));
            found.status.success() && found.stdout.is_empty()
        });
    }
    site.take(source, "");
    site.ok("expire --keep-full 1");
}
