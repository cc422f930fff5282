//! Bad input gets one clear error, and leaves nothing that looks like a backup.

use std::fs;
use std::os::unix::fs::symlink;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Tree};

fn lab() -> Lab {
    let lab = Lab::new();
    for directory in ["source/sub", "taken", "unmounted/lost+found", "etc"] {
        fs::create_dir_all(lab.path(directory)).unwrap();
    }
    for file in ["source/file", "taken/precious"] {
        fs::write(lab.path(file), "content").unwrap();
    }
    fs::write(lab.path("etc/postgresql.conf"), "data_directory = '/srv/pg'\n").unwrap();
    symlink("source/sub", lab.path("shortcut")).unwrap();
    lab
}

#[test]
fn bad_paths_are_refused_before_anything_is_written() {
    let lab = lab();
    let before = Tree::of(lab.path(""));
    for (line, message) in [
        ("take nowhere -o out", "\"nowhere\": No such file"),
        ("take source/file -o out", "is not a directory"),
        ("take unmounted -o out", "not mounted"),
        ("take etc -o out", "/srv/pg"),
        ("take source -o out -o taken", "is not empty"),
        ("take source -o taken/precious", "is not a directory"),
        ("take source -o source/new", "lies inside"),
        ("take source -o shortcut/new", "lies inside"),
        ("take source -o out -o ./out/", "the same directory"),
        ("take source -o out -o out/inner", "one holds the other"),
        ("take source -o out -i taken", "holds no backup"),
        ("verify taken", "holds no backup"),
        ("info nowhere", "No such file"),
        ("combine taken -o out", "holds no backup"),
    ] {
        lab.run(line).fails(message);
        Tree::of(lab.path("")).assert_equals(&before, line);
    }
}

#[test]
fn delta_is_not_advised_where_it_would_delete_other_files() {
    let lab = lab();
    lab.ok("take source -o backup");
    let run = lab.run("restore backup -o taken").fails("is not empty");
    assert!(!run.log.contains("--delta"), "{run:?}");
}

#[test]
fn wrong_usage_exits_with_2_and_says_what_to_use() {
    let lab = lab();
    for line in ["-h", "verify -h", "take --help", "combine -?"] {
        lab.ok(line).says("Usage:");
    }
    for (flags, message) in [
        ("", "with -o"),
        ("-o out -Z brotli", "use none, zstd, lz4 or gzip"),
        ("-o out -Z zstd:99", "from -131072 to 22"),
        ("-o out -Z server-zstd", "leave out \"server-\""),
        ("-o out -F plain -Z lz4", "cannot be compressed"),
        ("-o out -o more -F tar", "only -F striped"),
        ("-o out -F tar", "only the striped format"),
        ("-o out --copies 2", "needs 2 destinations"),
        ("-o out -j 0", "from 1 to"),
        ("-o out -r fast", "80M"),
        ("-o out -T relative=/x", "absolute"),
        ("-o -", "standard output"),
        ("-D out", "The source is DIR, and the output is -o"),
        ("-o out --slot=x", "temporary slot"),
        ("-o out -R", "restore --standby"),
    ] {
        lab.run(&format!("take source {flags}")).exits(2).says(message);
        assert_eq!(lab.run(&format!("take source --json {flags}")).json()["status"], "failed");
        assert!(!lab.has("out"));
    }
}

#[test]
fn an_unreadable_file_fails_the_backup_and_an_existing_output_is_left_empty() {
    let lab = lab();
    let denied = |call: Call<'_>| match call.operation {
        Operation::Open if call.path.ends_with("source/file") => {
            Err(nix::errno::Errno::EACCES.into())
        }
        _ => Ok(()),
    };
    lab.run_with("take @source -o @unmounted -o @new/out", denied)
        .fails("source/file\": Permission denied");
    assert_eq!(Tree::of(lab.path("unmounted")).0.len(), 2);
    assert!(!lab.has("new"));
}

#[test]
fn only_the_server_that_owns_the_directory_will_do() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source, other) = (Lab::new(), Cluster::new(&postgres), Cluster::new(&postgres));
    let standby = source.standby();
    let through = |server: &Cluster| {
        let flags = format!("-o out -h {} -p {}", server.socket_dir().display(), server.port());
        lab.run(&Lab::take_line(&source, &flags))
    };
    through(&other).fails("it is another cluster");
    through(&standby).fails("a copy or a standby");
    other.stop();
    through(&other).fails("could not back up the running server");
    lab.run(&Lab::take_line(&source, "-o out -U nobody")).fails("\"nobody\" does not exist");
    lab.run(&Lab::take_line(&source, "-o out --exclude 1259")).fails("a restore would not work");
    lab.run(&format!("take {} -o out", source.data_dir().parent().unwrap().display()))
        .fails("is a running cluster");
    lab.run(&Lab::take_line(&source, &format!("-o {}/out", source.data_dir().display())))
        .fails("lies inside");

    source.set("wal_level", "minimal");
    source.set("max_wal_senders", 0);
    source.set(if postgres.major() >= 17 { "summarize_wal" } else { "archive_mode" }, "off");
    source.restart();
    through(&source).fails("wal_level = minimal");
    assert!(!lab.has("out"));
    assert_eq!(standby.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}
