//! The log, and the three parts of a message.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use testkit::Postgres;

use crate::support::{Lab, Runner, Site, sample_tree};

fn read(lab: &Lab) -> String {
    fs::read_to_string(lab.path("log")).unwrap()
}

#[test]
fn each_run_adds_its_version_command_decisions_and_status() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let [old, full, child] = ["", "", "-i latest"]
        .map(|flags| site.take(&site.source, &format!("{flags} -q --log-file log")));
    site.note(&site.source, "one");
    site.ok("restore latest -o new -N --log-file log");
    site.ok("expire --keep-full 1 --log-file log");
    site.run("restore latest -o new --log-file log").exits(1);

    let log = read(&site.lab);
    for line in log.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        words[0].parse::<jiff::Timestamp>().unwrap();
        assert!(["INFO", "WARN", "ERROR"].contains(&words[2]), "{line}");
    }
    assert_eq!(log.matches(&format!("pbackup {} ", env!("CARGO_PKG_VERSION"))).count(), 6);
    assert_eq!(log.matches("exit status 0").count(), 5);
    for text in [
        r#"["expire", "--keep-full", "1", "--log-file", "log"]"#.into(),
        format!("{full}\", for -i latest"),
        format!("recovery starts from {child}, follows timeline 1"),
        format!("{full} stays: --keep-full keeps it"),
        format!("removing {old}"),
        format!("{child} is the newest usable backup on that timeline before the end of the WAL"),
        format!("Incremental backup {child} is complete"),
        "removing WAL from 0000".into(),
        "Removed 1 backup and".into(),
        "ERROR the output".into(),
        "exit status 1".into(),
    ] {
        assert!(log.contains(&text), "the log lacks {text:?}:\n{log}");
    }
    assert_eq!(site.lab.mode("log"), 0o600);
}

#[test]
fn the_level_chooses_the_lines_and_without_a_file_they_go_to_stderr() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("take source -o a -o b --copies 2 --log-file log --log-level WARNING");
    assert!(read(&lab).lines().all(|line| line.contains("WARN  [shared-device]")));
    assert_eq!(read(&lab).lines().count(), 1);
    let run = lab.ok("verify a --json --log-level debug").says(" DEBUG ").says(" INFO ");
    assert_eq!(run.json()["status"], "ok");
    assert_eq!(lab.ok("verify a").log, "");
}

#[test]
fn no_secret_reaches_the_log() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("take source -o backup");
    let socket = format!("host={}", lab.path("nowhere").display());
    let uri = format!("postgresql://u:sesame@/postgres?{socket}");
    let lines: [&[&str]; 14] = [
        &["take", "-o", "out", "-d", &socket, "password=sesame"],
        &["take", "-o", "out", &format!("{socket} password=sesame")],
        &["take", "-o", "out", "-h", "/nowhere password=sesame"],
        &["list", "--repo", "s3://key:sesame@bucket/pg"],
        &["verify", "AGE-SECRET-KEY-1sesame"],
        &["take", "-o", "out", "-d", &format!("{socket} password=sesame")],
        &["take", "-o", "out", &format!("-dpassword='sesame' {socket}")],
        &["take", "-o", "out", "--dbname=password = sesame", "-d", &socket],
        &["take", "-o", "out", &format!("--dbname={uri}")],
        &["take", "-o", "out", &uri],
        &["restore", "backup", "-o", "out", "--standby", "--primary-conninfo", "password=sesame"],
        &["restore", "backup", "-o", "out", "--set", "restore_command=fetch --token sesame"],
        &["verify", "backup", "--identity", "AGE-SECRET-KEY-1sesame"],
        &["verify", "backup", "--identity", "# created: today\nAGE-SECRET-KEY-1sesame"],
    ];
    for words in lines {
        let mut command = lab.command("--log-file log --log-level debug");
        let output = command.args(words).output().unwrap();
        assert!(!output.status.success(), "{words:?}");
        assert!(!String::from_utf8_lossy(&output.stderr).contains("sesame"), "{output:?}");
    }
    let log = read(&lab);
    assert_eq!(log.matches(" runs in ").count(), lines.len(), "{log}");
    assert!(!log.contains("sesame"), "{log}");
}

#[test]
fn a_log_that_cannot_be_written_costs_no_backup_and_no_segment() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    for (out, log) in [("a", "/dev/full"), ("b", "no/such/folder")] {
        let run = lab.run(&format!("take source -o {out} --json --log-file {log}")).exits(3);
        assert_eq!(run.json()["warning_codes"], serde_json::json!(["not-logged"]));
        lab.ok(&format!("verify {out}"));
    }
    lab.ok("init repo");
    // Opening it waits for a reader, as it would for a mount that hangs.
    mkfifo(&lab.path("stuck"), Mode::all()).unwrap();
    lab.run("wal-get --repo repo 00000002.history out --log-file stuck")
        .exits(1)
        .says("it does not answer [not-logged]");
    lab.run("wal-get --repo repo 00000002.history out --log-file /dev/full")
        .exits(1)
        .says("[not-logged]");
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let name = site.note(&site.source, "one");
    site.ok(&format!("wal-get {name} {name} --log-file /dev/full")).says("[not-logged]");
    site.ok(&format!("wal-push {name} --log-file /dev/full")).says("[not-logged]");
}

#[test]
fn a_message_has_its_parts_on_lines_of_their_own_and_in_json_on_one() {
    let lab = Lab::new();
    fs::create_dir(lab.path("empty")).unwrap();
    let run = lab.run("take empty -o out --json").exits(1);
    let parts = [
        r#"the source "empty" is empty"#,
        "A disk that is not mounted would look like that.",
        "Either mount it, or give --as-directory.",
    ];
    let [text, detail, hint] = parts;
    assert_eq!(run.log, format!("pbackup: error: {text}\ndetail: {detail}\nhint: {hint}\n"));
    assert_eq!(run.json()["error"], format!("{text}. {detail} {hint}"));
}

#[test]
fn a_command_line_that_is_refused_is_logged_for_the_owner_of_the_directory() {
    let lab = Lab::new();
    lab.run("expire --repo a --keep-within 1m --log-file log").exits(2);
    lab.run("list --bogus --log-file=log").exits(2);
    // As with --log-file $LOG %p, and a variable that is not set.
    fs::write(lab.path("segment"), "WAL").unwrap();
    for command in ["wal-push --repo a", "verify"] {
        lab.run(&format!("{command} --log-file segment")).exits(2);
    }
    assert_eq!(fs::read(lab.path("segment")).unwrap(), b"WAL");
    lab.ok("take --help --log-file log");
    assert_eq!(read(&lab).matches(" ERROR ").count(), 2, "{}", read(&lab));
    assert!(read(&lab).contains("m could be minutes or months"));

    let mut as_caller = std::process::Command::new(env!("CARGO_BIN_EXE_pbackup"));
    as_caller.args(["list", "--log-file"]).arg(lab.path("new")).output().unwrap();
    assert_eq!(lab.path("new").metadata().unwrap().uid(), lab.path("").metadata().unwrap().uid());
}
