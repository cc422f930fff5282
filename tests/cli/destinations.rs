//! Destinations that fill up or are lost.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Call, Operation};

use crate::support::{Lab, Mount, Run, Runner, Scenario, Tree, flip, noise, once};

fn lab_with_source(files: u64, bytes: usize) -> Lab {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    for file in 0..files {
        fs::write(lab.path(format!("source/file-{file:02}")), noise(file, bytes)).unwrap();
    }
    lab
}

fn assert_restores(lab: &Lab, line: &str) -> Run {
    let run = lab.ok(&format!("combine {line} -N -o restored"));
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), line);
    lab.remove("restored");
    run
}

/// Fills the mount until about that much is left.
fn leave(mount: &Mount, bytes: u64) {
    let ballast =
        blockio::Disk::default().create(&mount.path.join("ballast"), blockio::Mode(0o600)).unwrap();
    assert!(ballast.try_allocate(0..mount.free_bytes() - bytes).unwrap());
}

#[test]
fn a_destination_that_fills_up_retires_and_the_others_finish() {
    let lab = lab_with_source(4, 40 << 20);
    for (filesystem, mebibytes, flags) in [
        ("tmpfs", 20, "-Z none"),
        ("tmpfs", 13, "-Z lz4 --copies 2"),
        ("xfs", 300, "-Z zstd:1"),
        ("ext4", 40, "-Z none"),
        ("btrfs", 200, "-Z none"),
    ] {
        let Some(mount) = Mount::new(filesystem, mebibytes) else { continue };
        if mount.free_bytes() > 20 << 20 {
            leave(&mount, 12 << 20);
        }
        // The others start very slowly, so that the small one gets its turn on a busy machine too.
        let (small, roomy, writes) = (mount.path.clone(), lab.path(""), AtomicUsize::new(0));
        let hook = move |call: Call<'_>| {
            if call.operation == Operation::Write
                && call.bytes > 1 << 20
                && call.path.starts_with(&roomy)
            {
                let millis = if writes.fetch_add(1, Ordering::Relaxed) < 6 { 1000 } else { 40 };
                std::thread::sleep(std::time::Duration::from_millis(millis));
            }
            Ok(())
        };
        let line = format!("take @source {flags} --json -o {}/a -o @b -o @c", small.display());
        let result = lab.run_with(&line, hook).exits(0).says("filled up").json();
        assert_eq!(result["destinations"][0]["filled_up"], true, "{filesystem}");
        lab.ok(&format!("verify {}/a", small.display()));
        assert_restores(&lab, "b");
        lab.remove("b c");
    }
}

#[test]
fn a_destination_that_is_full_from_the_start_is_left_out() {
    let Some(mount) = Mount::new("tmpfs", 2) else { return };
    let lab = lab_with_source(1, 5 << 20);
    lab.run(&format!("take source -o {}/a -o b", mount.path.display()))
        .exits(3)
        .says("has no room");
    assert!(!mount.path.join("a").exists());
    assert_restores(&lab, "b");
}

#[test]
fn when_all_are_full_nothing_is_left() {
    let Some((a, b)) = Mount::new("tmpfs", 12).zip(Mount::new("tmpfs", 12)) else { return };
    let (lab, paths) =
        (lab_with_source(1, 30 << 20), [&a, &b].map(|mount| mount.path.display().to_string()));
    lab.ok("take source -Z none -o whole");
    for (line, message) in [
        (format!("take source -Z none -o {}/x -o {}/x", paths[0], paths[1]), "no room is left"),
        (format!("take source -Z none --copies 2 -o {}/x -o more", paths[0]), "no room is left"),
        (format!("take source -Z none -o {}", paths[0]), "no room is left"),
        (format!("combine whole -o {}/x", paths[0]), "No space left"),
    ] {
        lab.run(&line).fails(message);
        assert!(
            !lab.has("more") && [&a, &b].iter().all(|mount| Tree::of(&mount.path).0.len() == 1),
            "{line}"
        );
    }
}

#[test]
fn with_copies_any_smaller_number_of_destinations_may_be_lost() {
    let lab = lab_with_source(6, 6 << 20);
    let result = lab
        .ok("take source -Z none --copies 3 -o 0 -o 1 -o 2 -o 3 --json")
        .says("are on one device")
        .json();
    for destination in result["destinations"].as_array().unwrap() {
        assert!((0.2..0.3).contains(&destination["share"].as_f64().unwrap()), "{result}");
    }
    for (lost, damaged, given) in [(0, 1, 2), (3, 2, 2), (1, 3, 0)] {
        fs::create_dir(lab.path("away")).unwrap();
        fs::rename(lab.path(lost.to_string()), lab.path("away/lost")).unwrap();
        lab.copy(damaged.to_string(), "away/whole");
        for file in Tree::of(lab.path(damaged.to_string())).files() {
            let path = lab.path(damaged.to_string()).join(file);
            let size = path.metadata().unwrap().len();
            (size.min(1 << 20) / 2..size)
                .step_by(1 << 20)
                .filter(|_| !file.ends_with("pbackup.begin"))
                .for_each(|offset| flip(&path, offset));
        }
        let verified =
            lab.run(&format!("verify {given} --json")).fails("can still be restored").json();
        assert_eq!(
            (&verified["restorable"], &verified["backups"][0]["intact"]),
            (&true.into(), &false.into())
        );
        assert_restores(&lab, &format!("{given} --copy-file-range"))
            .says("warning: the destination");

        lab.remove(&damaged.to_string());
        fs::rename(lab.path("away/whole"), lab.path(damaged.to_string())).unwrap();
        fs::rename(lab.path("away/lost"), lab.path(lost.to_string())).unwrap();
        lab.remove("away");
    }
    lab.ok("verify 0");
}

/// The files of which tar finds a part in the volumes of `directory`.
fn files_in(directory: &Path) -> BTreeSet<String> {
    let script = "for volume in volume-*; do tar -tvf $volume | awk '/^-/ { print $NF }'; done";
    let members =
        testkit::run(std::process::Command::new("sh").args(["-ec", script]).current_dir(directory));
    let files = members.lines().filter_map(|member| {
        member
            .strip_prefix("data/")
            .or_else(|| Some(member.strip_prefix("parts/")?.rsplit_once('/')?.0))
    });
    files.map(str::to_owned).collect()
}

#[track_caller]
fn assert_affected(lab: &Lab, backup: &str, flags: &str, expected: &BTreeSet<String>) {
    let verified = lab.run(&format!("verify {backup} --json")).fails("cannot be restored").json();
    let listed = verified["backups"][0]["affected_files"].as_array().unwrap();
    assert_eq!(
        &listed.iter().map(|file| file.as_str().unwrap().to_owned()).collect::<BTreeSet<_>>(),
        expected
    );
    let log = lab.run(&format!("combine {backup} {flags} -o restored")).exits(1).log;
    let named =
        log.lines().filter_map(|line| line.split_once("\" in the backup")?.0.rsplit('"').next());
    assert_eq!(
        &named
            .filter(|name| !name.starts_with("hashes-"))
            .map(str::to_owned)
            .collect::<BTreeSet<_>>(),
        expected
    );
    assert!(!lab.has("restored"));
}

#[test]
fn without_copies_exactly_the_affected_files_are_listed() {
    let lab = lab_with_source(9, 3 << 20);
    lab.ok("take source -Z none -o a -o b -o c");
    let on_b = files_in(&lab.path("b"));
    assert!((1..9).contains(&on_b.len()));
    for volume in
        Tree::of(lab.path("b")).files().filter(|file| file.to_string_lossy().starts_with("volume-"))
    {
        let path = lab.path("b").join(volume);
        (1 << 20..path.metadata().unwrap().len())
            .step_by(2 << 20)
            .for_each(|offset| flip(&path, offset));
    }
    assert_affected(&lab, "a", "", &on_b);
    lab.remove("b");
    assert_affected(&lab, "a", "", &on_b);
}

#[test]
fn the_affected_files_are_listed_even_when_the_control_file_is_among_them() {
    let scenario = Scenario::new();
    let lab = &scenario.lab;
    lab.ok("take in/source -Z none -o a -o b");
    let (lost, left) = if files_in(&lab.path("a")).contains("global/pg_control") {
        ("a", "b")
    } else {
        ("b", "a")
    };
    let expected = files_in(&lab.path(lost));
    lab.remove(lost);
    assert_affected(lab, left, "-T @in/space=@space", &expected);
}

#[test]
fn a_destination_without_room_for_the_catalog_of_many_files_is_left_out() {
    let Some(mount) = Mount::new("tmpfs", 9) else { return };
    let lab = lab_with_source(22_000, 1);
    lab.run(&format!("take source -N -o {}/a -o b -o c", mount.path.display()))
        .exits(3)
        .says("has no room");
    assert_eq!(Tree::of(&mount.path).files().count(), 0);
    assert_eq!(lab.json("info c")["destinations"].as_array().unwrap().len(), 2);
    lab.ok("verify c");
}

#[test]
fn another_program_cannot_take_the_room_that_the_commit_needs() {
    let Some(mount) = Mount::new("ext4", 24) else { return };
    let (lab, log) = (lab_with_source(6, 5 << 20), mount.path.join("log"));
    // From the first read of the source on, every byte that comes free is gone before our next call.
    let has_begun = std::sync::Mutex::new(false);
    let hook = move |call: Call<'_>| {
        let mut has_begun = has_begun.lock().unwrap();
        *has_begun |= call.operation == Operation::Read && call.path.ends_with("file-02");
        if *has_begun {
            let mut file = fs::File::options().create(true).append(true).open(&log)?;
            while std::io::Write::write_all(&mut file, &[1; 1024]).is_ok() {}
        }
        Ok(())
    };
    lab.run_with(&format!("take @source -Z lz4 -o {}/a -o @b", mount.path.display()), hook)
        .exits(0);
    lab.ok("verify b");
    assert_restores(&lab, "b");
}

#[test]
fn an_output_that_is_replaced_or_loses_a_file_fails_and_spares_what_took_its_place() {
    let scenario = Scenario::new();
    let lab = &scenario.lab;
    let is_closing = |call: &Call<'_>| {
        call.operation == Operation::Write && call.path.ends_with("catalog.jsonl.zst")
    };
    for command in Scenario::COMMANDS.map(|command| command.replace("OUT", "@out")) {
        let output = lab.path("out/a");
        let rotate = once(is_closing, move || {
            fs::rename(&output, output.with_file_name("previous")).unwrap();
            fs::create_dir(&output).unwrap();
            fs::write(output.join("backup_manifest"), "precious").unwrap();
        });
        lab.run_with(&command, rotate).exits(1);
        assert_eq!(fs::read(lab.path("out/a/backup_manifest")).unwrap(), b"precious", "{command}");
        lab.remove("out");

        let output = lab.path("out/a");
        let delete = once(is_closing, move || {
            let names = [
                "volume-0001.tar",
                "volume-0001.tar.lz4",
                "base.tar",
                "base.tar.zst",
                "global/1262",
            ];
            assert!(names.iter().any(|name| fs::remove_file(output.join(name)).is_ok()));
        });
        lab.run_with(&command, delete).exits(1);
        assert!(!lab.has("out"), "{command}");
    }
}

#[test]
fn a_destination_that_cannot_be_read_is_not_called_absent() {
    let lab = lab_with_source(2, 100);
    lab.ok("take source -o a -o b");
    let closed = lab.path("b");
    let hook = move |call: Call<'_>| match call.path.starts_with(&closed) {
        true => Err(nix::errno::Errno::EIO.into()),
        false => Ok(()),
    };
    lab.run_with("verify @a", hook).exits(1).says("could not be read").says("Input/output error");
}
