//! `wal-push` and `wal-get`, when they are killed, squeezed, or meet what they do not know.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use blockio::{Call, Operation};
use nix::errno::Errno;
use testkit::Postgres;

use crate::support::{Lab, Run, Runner, Site, Tree, noise};

const SEGMENT_BYTES: u32 = 1 << 20;
const KNOWN_MAGIC: u16 = 0xD118;
pub const CLUSTER: u64 = 1_800_000_000 << 32 | 7;

/// With this much between its page address and the cluster, which is 8 bytes so far.
fn header(magic: u16, number: u64, cluster: u64, bytes: u32, gap: usize) -> Vec<u8> {
    let start = (number * u64::from(bytes)).to_le_bytes();
    let sizes = [bytes, 8192].map(u32::to_le_bytes).concat();
    let fields: [&[u8]; 6] = [
        &magic.to_le_bytes(),
        &[2, 0, 1, 0, 0, 0],
        &start,
        &vec![0; gap],
        &cluster.to_le_bytes(),
        &sizes,
    ];
    fields.concat()
}

pub fn name(number: u64) -> String {
    format!("0000000100000000{number:08X}")
}

/// Puts a finished segment of `bytes` into the `pg_wal` of `server`, and returns its path.
fn write_segment(lab: &Lab, server: &str, number: u64, mut content: Vec<u8>, bytes: u32) -> String {
    let (wal, name) = (lab.path(server).join("pg_wal"), name(number));
    fs::create_dir_all(wal.join("archive_status")).unwrap();
    content.resize(bytes as usize, number as u8);
    fs::write(wal.join(&name), content).unwrap();
    fs::write(wal.join(format!("archive_status/{name}.ready")), "").unwrap();
    format!("@{server}/pg_wal/{name}")
}

pub fn segment(lab: &Lab, server: &str, number: u64, cluster: u64) -> String {
    let header = header(KNOWN_MAGIC, number, cluster, SEGMENT_BYTES, 8);
    write_segment(lab, server, number, header, SEGMENT_BYTES)
}

/// The published files of a member, in order.
pub fn archived(lab: &Lab, member: &str) -> Vec<PathBuf> {
    let wal = lab.path(member).join("wal");
    let files: Vec<_> = Tree::of(&wal).files().map(|name| wal.join(name)).collect();
    files.into_iter().filter(|path| path.extension() != Some("partial".as_ref())).collect()
}

#[test]
fn wherever_wal_push_is_cut_off_or_fails_each_member_has_no_hole() {
    let lab = Lab::in_memory();
    let first = (1..=6).rev().map(|number| segment(&lab, "db", number, CLUSTER)).last().unwrap();
    let line = format!("wal-push --repo @a -j4 -Z lz4 {first}");
    for is_killed in [true, false] {
        for last in 0.. {
            lab.remove("a b");
            lab.run_here("init @a @b").exits(0);
            let changes = Arc::new(AtomicUsize::new(0));
            let counted = Arc::clone(&changes);
            let cut = move |call: Call<'_>| {
                let is_change = matches!(call.operation, Operation::Write | Operation::Rename);
                let count = counted.fetch_add(is_change.into(), Ordering::SeqCst);
                match is_killed && count > last || is_change && count == last {
                    true => Err(Errno::EIO.into()),
                    false => Ok(()),
                }
            };
            let run = lab.run_with(&line, cut);
            for files in ["a", "b"].map(|member| archived(&lab, member)) {
                assert!(run.status == 1 || !files.is_empty(), "step {last}");
                for (number, file) in (1..).zip(files) {
                    assert!(
                        file.to_str().unwrap().contains(&name(number)),
                        "step {last}: {file:?}"
                    );
                }
            }
            lab.run_here(&line).exits(0);
            let is_untouched = changes.load(Ordering::SeqCst) <= last;
            if is_untouched {
                break;
            }
        }
    }
    assert_eq!(archived(&lab, "b").len(), 6);
}

#[test]
fn a_failed_wal_push_leaves_the_repository_neither_bound_nor_encrypted() {
    let lab = Lab::in_memory();
    let (path, key) = (segment(&lab, "db", 1, CLUSTER), lab.key("key"));
    let (mut successes, mut failures) = (0, 0);
    for failing in 0.. {
        lab.remove("a b");
        lab.run_here("init @a @b").exits(0);
        let files = || ["a", "b"].map(|it| Tree::of(lab.path(it)).files().count());
        let (before, calls) = (files(), AtomicUsize::new(0));
        let fail = move |_: Call<'_>| match calls.fetch_add(1, Ordering::SeqCst) == failing {
            true => Err(Errno::EIO.into()),
            false => Ok(()),
        };
        match lab.run_with(&format!("wal-push --repo @a {path} --encrypt-to {key}"), fail).status {
            0 => successes += 1,
            _ => {
                assert_eq!(files(), before, "call {failing}");
                (successes, failures) = (0, failures + 1);
            }
        }
        if successes == 30 {
            break;
        }
    }
    assert!(failures > 20 && lab.has("b/pbackup-encrypted") && lab.has("b/pbackup-source.json"));
}

#[test]
fn an_empty_history_file_is_refused_and_stops_no_segment() {
    let lab = Lab::new();
    lab.ok("init a");
    segment(&lab, "db", 1, CLUSTER);
    for text in ["", "\n", "# nothing\n"] {
        fs::write(lab.path("db/pg_wal/00000002.history"), text).unwrap();
        lab.run("wal-push --repo a db/pg_wal/00000002.history").fails("it is empty");
    }
    let [old, new] = [name(1), name(1).replacen('1', "2", 1)].map(|it| format!("db/pg_wal/{it}"));
    fs::rename(lab.path(old), lab.path(&new)).unwrap();
    lab.ok(&format!("wal-push --repo a {new}"));
    lab.run("wal-get --repo a 00000002.history x").exits(1);
}

#[test]
fn a_file_in_an_unknown_form_or_an_empty_one_is_never_taken_for_absent() {
    let lab = Lab::new();
    lab.ok("init a");
    let push = format!("wal-push --repo a {}", segment(&lab, "db", 1, CLUSTER));
    let get = format!("wal-get --repo a {} got", name(1));
    lab.ok(&push);
    let ours = archived(&lab, "a").remove(0);
    let foreign = ["", ".gz", "_v2"].map(|suffix| ours.with_file_name(name(1) + suffix));
    for odd in &foreign {
        fs::rename(&ours, odd).unwrap();
        lab.run(&get).exits(126).says("in a form that this one does not know");
        lab.run(&format!("{get} --standby")).exits(126);
        lab.run(&push).fails("move it away");
        fs::rename(odd, &ours).unwrap();
    }

    // This name still tells the content.
    let future = ours.with_extension("future");
    fs::rename(&ours, &future).unwrap();
    lab.run(&get).exits(126);
    let mut other = header(KNOWN_MAGIC, 1, CLUSTER, SEGMENT_BYTES, 8);
    other.push(9);
    let other = write_segment(&lab, "twin", 1, other, SEGMENT_BYTES);
    lab.run(&format!("wal-push --repo a {other}")).fails("with other content");
    lab.ok(&push);
    lab.ok(&get);
    assert_eq!(archived(&lab, "a"), [future.clone(), ours.clone()]);

    fs::remove_file(future).unwrap();
    fs::write(&ours, "").unwrap();
    lab.run(&format!("{get} --standby")).exits(126).says("it is empty");
    lab.ok(&push);
    lab.ok(&get);
    // What a killed push has left is no form of the file.
    fs::rename(&ours, ours.with_added_extension("0123456789abcdef.partial")).unwrap();
    lab.run(&get).exits(1);
}

#[test]
fn expire_keeps_a_file_in_an_unknown_form_and_the_backup_that_needs_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let early = site.note(&site.source, "early");
    let start = &site.json(&Lab::take_line(&site.source, "-N -X none"))["cluster"]["start_lsn"];
    let first = site.source.sql(&format!("SELECT pg_walfile_name('{}')", start.as_str().unwrap()));
    site.take(&site.source, "-N");
    let mut odd = vec![site.stored(&early)[0].with_file_name(format!("{early}.partial"))];
    fs::File::create(&odd[0]).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    for copy in [early, first].iter().flat_map(|name| site.stored(name)) {
        fs::rename(&copy, odd.push_mut(copy.with_extension("future"))).unwrap();
    }
    site.run("expire --unrestorable").fails("in a form that this one does not know");
    assert_eq!(site.ids().len(), 2);
    site.ok("expire --keep-full 1");
    assert!(site.ids().len() == 1 && odd.iter().all(|path| path.exists()));
}

#[test]
fn the_wal_of_an_unknown_major_comes_back_byte_for_byte_and_is_still_one_clusters() {
    // Only the magic differs; the header is longer; it has nothing that we know but the cluster.
    let layouts: [fn(u64, u64) -> Vec<u8>; 3] = [
        |number, cluster| header(0xD1F0, number, cluster, SEGMENT_BYTES, 8),
        |number, cluster| header(0xE001, number, cluster, SEGMENT_BYTES, 24),
        |number, cluster| {
            [[0xF0, 0xD1, 0xFF, 0xFF, 0, 0, 0, number as u8], cluster.to_le_bytes()].concat()
        },
    ];
    for (index, layout) in layouts.into_iter().enumerate() {
        let lab = Lab::new();
        lab.ok("init a b");
        let write = |server, number, cluster: u64| {
            let content = [layout(number, cluster), noise(1, 9000)].concat();
            let path = write_segment(&lab, server, number, content, SEGMENT_BYTES);
            if index == 2 {
                fs::create_dir_all(lab.path(server).join("global")).unwrap();
                let control = [&cluster.to_le_bytes()[..], &[0xEE; 8184]].concat();
                fs::write(lab.path(server).join("global/pg_control"), control).unwrap();
            }
            path
        };
        (1..=3).for_each(|number| _ = write("db", number, CLUSTER));
        let wal = lab.path("db/pg_wal");
        let (partial, label) = (name(3) + ".partial", name(1) + ".00000028.backup");
        fs::rename(wal.join(name(3)), wal.join(&partial)).unwrap();
        fs::write(wal.join(&label), "START WAL LOCATION: elsewhere\n").unwrap();
        let history = if index == 2 { "a new syntax\n" } else { "1\t0/00300028\tno target\n" };
        fs::write(wal.join("00000002.history"), history).unwrap();
        let key = lab.key("key");
        for file in [name(1), name(2), label, "00000002.history".into(), partial] {
            let push = format!("wal-push --repo a db/pg_wal/{file} --encrypt-to {key}");
            assert_eq!(lab.ok(&push).log, "");
            lab.ok(&format!("wal-get --repo b {file} got --identity key"));
            assert!(fs::read(lab.path("got")).unwrap() == fs::read(wal.join(&file)).unwrap());
        }
        let push = |path: String| lab.run(&format!("wal-push --repo a {path} --encrypt-to {key}"));
        push(write("other", 4, CLUSTER + 1)).fails("the repository is for the cluster");
        push(write_segment(&lab, "db", 5, vec![0; 200], SEGMENT_BYTES)).fails("not what its name");
        if index == 0 {
            push(write_segment(&lab, "db", 6, layout(2, CLUSTER), SEGMENT_BYTES)).fails("start at");
        }
    }
}

#[test]
fn a_copy_that_cannot_be_read_is_neither_replaced_nor_removed() {
    let lab = Lab::new();
    lab.ok("init a b");
    let push = format!("wal-push --repo @a {}", segment(&lab, "db", 1, CLUSTER));
    lab.ok(&push);
    for errno in [Errno::ETIMEDOUT, Errno::EACCES, Errno::EIO, Errno::EAGAIN] {
        let (copy, changes) = (archived(&lab, "b").remove(0), Arc::new(Mutex::new(Vec::new())));
        let seen = Arc::clone(&changes);
        let trouble = move |call: Call<'_>| {
            let is_change = matches!(call.operation, Operation::Create | Operation::Remove);
            seen.lock().unwrap().extend(is_change.then(|| call.path.to_owned()));
            if call.path == copy { Err(errno.into()) } else { Ok(()) }
        };
        let run = lab.run_with(&format!("{push} -Z lz4"), trouble).fails("could not open");
        assert!(!run.log.contains("damaged") && changes.lock().unwrap().is_empty(), "{run:?}");
    }
}

#[test]
fn many_jobs_fit_a_small_limit_on_memory() {
    const BYTES: u32 = 16 << 20;
    let (lab, filling) = (Lab::new(), noise(1, BYTES as usize));
    lab.ok("init a");
    for number in 1..=12 {
        let content = [&header(KNOWN_MAGIC, number, CLUSTER, BYTES, 8)[..], &filling].concat();
        write_segment(&lab, "db", number, content, BYTES);
    }
    let limited = |line: String| {
        let mut command = std::process::Command::new("prlimit");
        command.args([&format!("--data={}", 160 << 20), env!("CARGO_BIN_EXE_pbackup")]);
        command.args(lab.words(&line)).env_clear().env("TMPDIR", lab.path(""));
        Run::of(&line, command.output().unwrap()).exits(0)
    };
    limited(format!("wal-push --repo @a -j64 @db/pg_wal/{}", name(1)));
    assert_eq!(archived(&lab, "a").len(), 12);
    fs::create_dir(lab.path("spool")).unwrap();
    limited(format!("wal-get --repo @a -j64 --ahead 12 --fill-spool {} @spool", name(1)));
    let sizes = fs::read_dir(lab.path("spool")).unwrap().map(|it| it.unwrap().metadata().unwrap());
    assert_eq!(sizes.map(|it| it.len()).collect::<Vec<_>>(), [u64::from(BYTES); 12]);
}

#[test]
fn of_two_files_of_one_name_neither_is_delivered_and_check_names_both() {
    let lab = Lab::new();
    ["init a", "init c"].iter().for_each(|line| _ = lab.ok(line));
    let path = segment(&lab, "db", 1, CLUSTER);
    lab.ok(&format!("wal-push --repo a {path}"));
    let mut other = header(KNOWN_MAGIC, 1, CLUSTER, SEGMENT_BYTES, 8);
    other.push(9);
    lab.ok(&format!("wal-push --repo c {}", write_segment(&lab, "twin", 1, other, SEGMENT_BYTES)));
    let [ours, rival] = ["a", "c"].map(|member| archived(&lab, member).remove(0));
    let stray = ours.with_file_name(rival.file_name().unwrap());
    let get = format!("wal-get --repo a {} got", name(1));
    let check = || {
        let run = lab.run("check --repo a").exits(1).says("different files");
        run.says(stray.to_str().unwrap()).says(ours.to_str().unwrap())
    };

    fs::copy(&rival, &stray).unwrap();
    lab.run(&get).exits(126);
    check();
    fs::write(&stray, "junk").unwrap();
    lab.run(&get).exits(126);
    check().says("checksum in its name");
    fs::remove_file(&stray).unwrap();
    lab.ok(&get);
    assert!(fs::read(lab.path("got")).unwrap() == fs::read(lab.path(&path[1..])).unwrap());
}
