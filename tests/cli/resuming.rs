//! Takes that go on from one that was interrupted.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use blockio::{Call, Hook, Operation};
use nix::errno::Errno;
use serde_json::Value;
use testkit::{Cluster, Postgres};

use crate::support::{
    Lab, Mount, Runner, Site, Tree, dying_after, failing_with, files_like, fill, flip, noise,
    outputs, seeds, touch, wait_until,
};

/// No write to a volume works once they have got `bytes`.
fn failing_after(bytes: u64) -> impl Hook {
    let written = AtomicU64::new(0);
    move |call: Call<'_>| {
        let is_volume =
            call.path.file_name().unwrap_or_default().to_string_lossy().starts_with("volume-");
        let is_counted = call.operation == Operation::Write && is_volume;
        match is_counted && written.fetch_add(call.bytes, Ordering::SeqCst) >= bytes {
            true => Err(io::Error::from(Errno::EIO)),
            false => Ok(()),
        }
    }
}

fn indexes(lab: &Lab) -> Vec<PathBuf> {
    let files = ["a", "b", "c"].into_iter().flat_map(|name| files_like(lab.path(name), "index-"));
    files.filter(|path| path.extension().is_none()).collect()
}

fn number(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap()
}

/// Changes a byte in about one block of `every`, and leaves the file's size and time as they were.
fn scatter(lab: &Lab, name: &str, every: u64, random: &mut fastrand::Rng) {
    let (path, before) = (lab.path(name), lab.path(name).metadata().unwrap());
    let blocks = (0..before.len() / 8192).filter(|_| random.u64(..every) == 0);
    blocks.for_each(|block| flip(&path, block * 8192 + 11));
    fs::File::open(path).unwrap().set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn a_take_writes_only_the_rest_and_the_blocks_that_changed() {
    let mut lab = Lab::with_source(150);
    let encrypted = format!("--encrypt-to {}", lab.key("key"));
    let mut random = fastrand::Rng::with_seed(1);
    for flags in ["-Z none", "--parity 1 -Z lz4", &format!("--copies 2 -Z lz4 {encrypted}")] {
        lab.environment.clear();
        let take = format!(
            "take @source -N --resume --writers 1 --volume-size 5M {flags} {}",
            outputs("a b c")
        );
        let full = lab.json(&take);
        assert!(number(&full, "resumed_bytes") == 0 && indexes(&lab).is_empty());
        let sizes =
            files_like(lab.path("a"), "").into_iter().map(|it| it.metadata().unwrap().len());
        assert!(sizes.max().unwrap() <= 5 << 20);
        lab.remove("a b c");

        let volume_bytes = number(&full, "stored_bytes") - number(&full, "parity_bytes");
        lab.run_with(&take, failing_after(volume_bytes * 9 / 10)).fails("Input/output error");
        lab.run("restore a -o restored").fails("incomplete");
        lab.run(&take.replace("--resume", "")).fails("add --resume");
        (0..3).for_each(|file| scatter(&lab, &format!("source/file-{file}"), 100, &mut random));
        let resumed = lab.json(&take);
        let written = number(&resumed, "stored_bytes") - number(&resumed, "resumed_bytes");
        assert!(written < number(&full, "stored_bytes") * 3 / 10, "{flags}: {resumed}");
        lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
        lab.ok("verify a");
        lab.assert_gives_source("a --copy-file-range", 0);
        for lost in ["a", "b"].into_iter().filter(|_| flags != "-Z none") {
            lab.without(&[lost], || {
                lab.assert_gives_source("c --accept-warnings backup-defect", 0)
            });
        }
        lab.run(&take).fails("not empty");
        lab.remove("a b c");
    }
}

#[test]
fn whatever_happens_to_the_source_and_to_what_was_kept_the_backup_is_right() {
    let mut resumed_bytes = 0;
    for seed in seeds().start * 3..seeds().end * 3 {
        let (lab, mut random) = (Lab::with_source(30), fastrand::Rng::with_seed(seed));
        fs::write(lab.path("source/zeros"), vec![0; 9 << 20]).unwrap();
        let flags = [
            "--parity 1 -Z none",
            "--copies 2 -Z lz4",
            "--parity 2 -Z gzip:1",
            "-Z lz4 -i @parent",
        ][seed as usize % 4];
        lab.ok("take source -N -Z lz4 -o parent");
        (0..3).for_each(|file| scatter(&lab, &format!("source/file-{file}"), 2, &mut random));
        let size = ["1M", "6M", "1G"][seed as usize % 3];
        let take =
            format!("take @source -N --resume --volume-size {size} {flags} {}", outputs("a b c"));
        for _ in 0..3 {
            if lab.run_with(&take, failing_after(random.u64(1 << 20..10 << 20))).status != 1 {
                lab.remove("a b c");
            }
            for path in files_like(lab.path("source"), "") {
                let (size, file) = (
                    path.metadata().unwrap().len(),
                    fs::File::options().write(true).open(&path).unwrap(),
                );
                match random.u8(..10) {
                    0 => fs::remove_file(path).unwrap(),
                    1 => file.set_len(random.u64(..=size)).unwrap(),
                    2 => file.set_len(size + random.u64(..20_000)).unwrap(),
                    3 => file.write_all_at(&noise(seed, 50_000), random.u64(..=size)).unwrap(),
                    4..8 => scatter(&lab, path.to_str().unwrap(), 50, &mut random),
                    _ => {}
                }
            }
            for path in ["a", "b", "c"].iter().flat_map(|name| files_like(lab.path(name), "")) {
                let size = path.metadata().unwrap().len();
                match random.u8(..20) {
                    _ if path.ends_with("pbackup.begin") || size == 0 => {}
                    0 => fs::remove_file(path).unwrap(),
                    1 => fs::File::options()
                        .write(true)
                        .open(path)
                        .unwrap()
                        .set_len(size / 2)
                        .unwrap(),
                    2 | 3 => flip(path, random.u64(..size)),
                    _ => {}
                }
            }
            lab.remove(["b", "nothing", "nothing"][random.usize(..3)]);
        }
        resumed_bytes += number(&lab.json(&take), "resumed_bytes");
        lab.ok("verify a");
        lab.assert_gives_source("a", 0);
        for volume in files_like(lab.path("a"), "volume-").iter().filter(|_| flags.contains("gzip"))
        {
            testkit::run(Command::new("gzip").arg("-t").arg(volume));
        }
        for lost in ["a", "b"].into_iter().filter(|_| !flags.contains("parent")) {
            lab.without(&[lost], || {
                lab.assert_gives_source("c --accept-warnings backup-defect", 0)
            });
        }
    }
    assert!(resumed_bytes > 0);
}

/// Kills `command`, a slow take, once it has closed a few more volumes.
fn kill_midway(mut command: Command, closed: impl Fn() -> usize) {
    let before = closed();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| closed() >= before + 3 || child.try_wait().unwrap().is_some());
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success(), "it ended before it could be killed");
}

#[test]
fn a_cluster_is_right_after_writes_truncations_drops_a_restart_and_a_failover() {
    for postgres in Postgres::since(15).iter().filter(|it| [15, 18].contains(&it.major())) {
        let (lab, primary) = (Lab::new(), Cluster::new(postgres));
        fill(&primary);
        primary.sql(
            "CREATE TABLE cut AS TABLE t; CREATE TABLE emptied AS TABLE t; CREATE TABLE dropped AS TABLE t;
             CREATE TABLE later AS TABLE t; CREATE TABLE last AS TABLE t",
        );
        let standby = primary.standby();
        let flags = format!("--resume --parity 1 -Z none --volume-size 1M {}", outputs("a b c"));
        let kill = |server: &Cluster| {
            let load = server.pgbench_load();
            kill_midway(lab.command(&Lab::take_line(server, &format!("{flags} -r 15M"))), || {
                indexes(&lab).len() / 5
            });
            load.stop();
        };
        primary.pgbench_init(1);
        kill(&primary);
        touch(&primary);
        primary.sql("DELETE FROM cut WHERE id > 9000; TRUNCATE emptied; DROP TABLE dropped");
        primary.sql("VACUUM cut");
        primary.sql("INSERT INTO cut SELECT g, 1, 'again' FROM generate_series(1, 30000) g");
        primary.restart();
        kill(&primary);

        // The old primary goes on, so the second run has stored blocks that the new one never had.
        standby.wait_for_replay(&primary);
        standby.promote();
        primary.sql("UPDATE t SET n = -1 WHERE id % 500 = 0; CHECKPOINT");
        kill(&primary);
        standby.sql("UPDATE t SET n = -2 WHERE id % 700 = 0; CREATE TABLE new AS TABLE cut");
        let resumed = lab.json(&Lab::take_line(&standby, &flags));
        assert!(number(&resumed, "resumed_bytes") > 5 << 20 && resumed["cluster"]["timeline"] == 2);
        lab.assert_restores(&standby, "a");

        touch(&standby);
        lab.ok(&Lab::take_line(&standby, "-i a -o next"));
        lab.remove("b");
        lab.assert_restores(&standby, "next --accept-warnings backup-defect");
    }
}

#[test]
fn a_remote_take_resumes_and_expire_spares_it_for_a_week() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    fill(&site.source);
    let first = site.take(&site.source, "-N");
    let (socket, port) = (site.source.socket_dir().display(), site.source.port());
    let take = format!("take -h {socket} -p {port} -U postgres --resume -Z none --volume-size 1M");
    let closed = || {
        let backups = files_like(site.lab.path("a/pg/backups"), "").into_iter();
        backups
            .map(|it| files_like(it, "index-").iter().filter(|it| it.extension().is_none()).count())
            .sum::<usize>()
    };
    kill_midway(site.command(&format!("{take} -r 10M")), closed);
    let listed = site.json("list");
    let id = listed["unfinished"][0]["id"].as_str().unwrap();
    assert!(listed["unfinished"][0]["resumable_until"].is_string(), "{listed}");
    site.ok("expire --keep-full 1").says("take --resume");
    site.ok("check");
    let debris = |run: crate::support::Run| run.exits(0).json()["debris"].clone();
    assert_eq!(
        debris(site.with_clock("+6d", "expire --keep-full 1 -n --json")),
        serde_json::json!([])
    );
    assert_eq!(debris(site.with_clock("+8d", "expire --keep-full 1 -n --json"))[0], id);
    assert_eq!(debris(site.run(&format!("expire {id} -n --json")))[0], id);

    let other =
        site.ok(&format!("{} --json", take.replace("none", "lz4"))).says("not resuming").json();
    touch(&site.source);
    let resumed = site.json(&take);
    assert!(resumed["id"] == id && number(&resumed, "resumed_bytes") > 0, "{resumed}");
    assert_eq!(site.ids(), [&first, other["id"].as_str().unwrap(), id]);
    site.ok("expire --keep-full 1");
    assert_eq!(site.restore("latest --target-immediate").contents(), site.source.contents());
}

#[test]
fn another_kind_of_take_is_refused_and_nothing_is_removed() {
    let lab = Lab::with_source(20);
    let take = format!("take @source --resume -Z lz4 {}", outputs("a b"));
    let at_once = failing_with(Errno::EIO, |call| call.path.to_string_lossy().contains("/volume-"));
    lab.run_with(&take, at_once).fails("Input/output error");
    assert!(!lab.has("a"), "without a frame, nothing is worth keeping");
    lab.run_with(&take, failing_after(12 << 20)).fails("Input/output error");
    lab.copy("source", "twin");
    let (key, before) = (lab.key("key"), ["a", "b"].map(|name| Tree::of(lab.path(name))));
    for (line, text) in [
        (take.replace("lz4", "zstd"), "it had -Z lz4"),
        (take.replace("@source", "twin"), "it was of the directory"),
        (format!("{take} --parity 1"), "it had --parity 0"),
        (format!("{take} --encrypt-to {key}"), "it was not encrypted"),
        (take.replace("-o @b", ""), "it had the destination"),
        (take.replace("@b", "twin"), "not empty"),
    ] {
        lab.run(&line).fails(text);
    }
    fs::write(lab.path("b/mine"), "mine").unwrap();
    lab.run(&take).fails("not empty");
    fs::remove_file(lab.path("b/mine")).unwrap();
    ["a", "b"]
        .iter()
        .zip(&before)
        .for_each(|(name, it)| Tree::of(lab.path(name)).assert_equals(it, name));

    // In another order, with one more, and with one that no longer says whose it is.
    flip(lab.path("b/pbackup.begin"), 9);
    let resumed = lab.json(&take.replace("-o @a", "-o c").replace("-o @b", "-o b -o a"));
    assert!(number(&resumed, "resumed_bytes") > 0);
    lab.ok("verify c");
    lab.assert_gives_source("c", 0);
}

#[test]
fn a_take_can_be_cut_off_at_each_step_and_run_again() {
    let lab = Lab::with_source(5);
    let take = format!(
        "take @source --resume -j 1 --parity 1 -Z lz4 --volume-size 1M {}",
        outputs("a b c")
    );
    for steps in 0.. {
        let first = lab.run_with(&take, dying_after(steps));
        if ["a", "b", "c"].iter().any(|name| lab.has(format!("{name}/pbackup.json"))) {
            lab.run_here(&take).fails("not empty");
            lab.run_here("repair @a").exits(0);
        } else {
            lab.run_here(&take).exits(0);
        }
        lab.run_here("verify @a").exits(0);
        lab.assert_gives_source("a", 0);
        if first.status == 0 {
            return assert!(steps > 20);
        }
        lab.remove("a b c");
    }
}

#[test]
fn a_volume_whose_sync_failed_is_not_kept_although_it_reads_well() {
    let lab = Lab::with_source(9);
    let take = "take @source --resume -Z none --volume-size 2M -o @a";
    let failing = failing_with(Errno::EIO, |call| {
        call.operation == Operation::Sync && call.path.ends_with("volume-0002.tar")
    });
    lab.run_with(take, failing).fails("Input/output error");
    assert!(lab.has("a/volume-0001.tar") && !lab.has("a/volume-0002.tar"));
    assert!(number(&lab.json(take), "resumed_bytes") > 0);
    lab.assert_gives_source("a", 0);
}

#[test]
fn expire_spares_an_interrupted_take_that_it_cannot_read() {
    let lab = Lab::with_source(20);
    for line in ["init a b", "take source --repo a"] {
        lab.ok(line);
    }
    let take = "take @source --repo @a --resume -Z none --volume-size 2M";
    lab.run_with(take, failing_after(12 << 20)).fails("Input/output error");
    let failing = failing_with(Errno::EIO, |call| call.path.to_string_lossy().contains("/index-"));
    lab.run_with("expire --repo @a --keep-full 1", failing).says("could not be read");
    assert!(number(&lab.json(take), "resumed_bytes") > 0);
}

#[test]
fn volumes_that_leave_no_room_to_finish_do_not_block_each_later_run() {
    let (lab, Some(mount)) = (Lab::with_source(30), Mount::new("tmpfs", 40)) else { return };
    let take = format!("take @source --resume -Z none -o {}", mount.path.join("a").display());
    lab.run_with(&take, failing_after(25 << 20)).fails("Input/output error");
    for file in 0..3 {
        fs::write(lab.path(format!("source/file-{file}")), noise(50 + file, 10 << 20)).unwrap();
    }
    lab.run(&take).fails("The next run begins anew");
    lab.ok(&take);
    lab.assert_gives_source(mount.path.join("a").to_str().unwrap(), 0);
}
