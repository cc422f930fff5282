//! pbackup and PostgreSQL's own tools, each reading what the other wrote.

use std::fs;
use std::process::Command;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Tree, fill, flip, touch};

const OURS_ALONE: [&str; 2] = ["backup_manifest", "pg_wal/pbackup"];

#[test]
fn on_stock_inputs_the_output_equals_that_of_pg_combinebackup() {
    for postgres in Postgres::with_stock_tools_since(17) {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        lab.tablespace(&source, "space");
        source.sql(
            "CREATE TABLE a TABLESPACE space AS SELECT * FROM t; CREATE TABLE goes AS SELECT 1",
        );
        lab.stock(&source, "pg_basebackup -c fast -N -D 0 -T @space=@0s");
        for (from, to, change) in [
            (0, 1, "DROP TABLE goes; CREATE DATABASE new"),
            (1, 2, "DELETE FROM a WHERE id > 30000; VACUUM a"),
        ] {
            touch(&source);
            source.sql(change);
            lab.stock(
                &source,
                &format!(
                    "pg_basebackup -c fast -N -D {to} -T @space=@{to}s -i {from}/backup_manifest"
                ),
            );
        }
        lab.stock(&source, "pg_combinebackup -N 0 1 2 -o stock -T @2s=@stock-space");
        let expected =
            |name: &str| Tree::of(lab.path(name)).without(&OURS_ALONE).without(&["pg_tblspc"]);
        for flags in [
            "",
            "--clone --link --copy --debug --no-sync",
            "--copy --copy-file-range --sync-method=syncfs --manifest-checksums=SHA224",
            "-k -d -N --no-manifest",
        ] {
            lab.ok(&format!(
                "combine {flags} --output=ours --tablespace-mapping=@2s=@ours-space 0 1 2"
            ));
            expected("ours").assert_equals(&expected("stock"), flags);
            Tree::of(lab.path("ours-space"))
                .assert_equals(&Tree::of(lab.path("stock-space")), flags);
            assert_eq!(
                OURS_ALONE.map(|name| lab.has(format!("ours/{name}"))),
                [!flags.contains("no-manifest"); 2]
            );
            lab.remove("ours ours-space");
        }
        lab.ok("combine -n 0 1 2 -o ours -T @2s=@ours-space").says("Would combine 3 backups");
        assert!(!lab.has("ours") && !lab.has("ours-space"));
        lab.ok("combine -V").says("pbackup");
        lab.ok("combine -?").says("--copy-file-range");
        lab.assert_restores(&source, "2 -T @2s=@found-space");
    }
}

#[test]
fn each_tool_builds_on_and_combines_the_backups_of_the_other() {
    for postgres in Postgres::with_stock_tools_since(17) {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        lab.take(&source, "-F plain -o 0");
        touch(&source);
        lab.stock(&source, "pg_basebackup -c fast -N -i 0/backup_manifest -D 1");
        touch(&source);
        assert_eq!(
            lab.take(&source, "-F plain -i 1/backup_manifest -o 2")["changes"]["method"],
            "summaries"
        );
        touch(&source);
        lab.take(&source, "-F plain -i 2 -o 3 --changes hashes");
        lab.stock(&source, "pg_verifybackup 3");
        lab.stock(&source, "pg_combinebackup -N 0 1 2 3 -o stock");
        lab.ok("verify stock");
        lab.copy("stock", "started");
        assert_eq!(Cluster::start_on(&postgres, lab.path("started")).contents(), source.contents());

        touch(&source);
        lab.take(&source, "-i 3 -o 4");
        lab.assert_restores(&source, "stock 4");
        touch(&source);
        lab.stock(&source, "pg_basebackup -c fast -N -Ft -z -i 4/backup_manifest -D 5");
        assert_eq!(lab.json("verify 5")["backups"][5]["unverified_bytes"], 0);
        lab.ok("info 5").says("Incremental backup by PostgreSQL's own tools");
        lab.assert_restores(&source, "0 1 2 3 4 5");
    }
}

#[test]
fn a_full_backup_by_pg_basebackup_in_any_form_is_a_parent() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        let forms = [
            ("plain", "-R"),
            ("tar", "-Ft -X fetch --manifest-checksums SHA256"),
            ("gzip", "-Ft -Z 1"),
        ];
        for (name, flags) in forms {
            lab.stock(&source, &format!("pg_basebackup -c fast -N -D {name} {flags}"));
            lab.ok(&format!("verify {name}"));
            touch(&source);
            let changes = if name == "gzip" { "hashes" } else { "auto" };
            lab.take(&source, &format!("-N -i {name} -o on-{name} --changes {changes}"));
            lab.assert_restores(&source, &format!("on-{name}"));
        }
        lab.run("combine gzip -o out --temp-dir nowhere").fails("nowhere");
    }
}

#[test]
fn a_lone_manifest_allows_summaries_only() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.take(&source, "-o 0");
    fs::create_dir(lab.path("lone")).unwrap();
    for (from, to) in [(0, 1), (1, 2)] {
        lab.copy(format!("{from}/backup_manifest"), "lone/backup_manifest");
        touch(&source);
        let line = Lab::take_line(&source, &format!("-i lone/backup_manifest -o {to}"));
        lab.run(&format!("{line} --changes hashes")).fails("allows only WAL summaries");
        lab.ok(&line).says("WAL summaries");
    }
    lab.assert_restores(&source, "2");
}

/// The first segment of a plain backup, and an offset inside its checkpoint record.
fn checkpoint_of(lab: &Lab, name: &str) -> (String, u64) {
    let label = fs::read_to_string(lab.path(name).join("backup_label")).unwrap();
    let lsn = label.lines().find_map(|line| line.strip_prefix("CHECKPOINT LOCATION: 0/")).unwrap();
    let file = &label.split_once("(file ").unwrap().1[..24];
    (file.into(), u64::from_str_radix(lsn, 16).unwrap() % (1 << 20) + 30)
}

#[test]
fn verify_reads_the_wal_of_a_stock_backup_in_every_form() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        let standby = source.standby();
        for (name, flags) in [("plain", ""), ("fetched", "-Ft -z -X fetch"), ("tar", "-Ft")] {
            lab.stock(&source, &format!("pg_basebackup -c fast -N -D {name} {flags}"));
            assert_eq!(lab.ok(&format!("verify {name}")).log, "");
        }
        // Its WAL spans several segments.
        fill(&source);
        touch(&source);
        source.sql("UPDATE t SET n = 2 WHERE id < 9000");
        standby.wait_for_replay(&source);
        lab.stock(&standby, "pg_basebackup -c fast -N -D long -Ft -Z client-gzip:1");
        lab.ok("verify long");

        let shell = |script: &str| {
            testkit::run(Command::new("sh").args(["-ec", script]).current_dir(lab.path("")))
        };
        shell(
            "mkdir -p open/wal; tar -C open -xf tar/base.tar; tar -C open/wal -xf tar/pg_wal.tar",
        );
        for (backup, folder) in [("plain", "plain/pg_wal"), ("open", "open/wal")] {
            let (file, offset) = checkpoint_of(&lab, backup);
            flip(lab.path(folder).join(file), offset);
        }
        shell(
            "cd open/wal; tar -cf ../../tar/pg_wal.tar *; cd ../..; cp -a tar gz; gzip -1 gz/*.tar",
        );
        for name in ["plain", "tar", "gz"] {
            lab.run(&format!("verify {name}")).fails("the WAL record at");
            lab.run(&format!("restore {name} -N -o out")).fails("the WAL record at");
            lab.ok(&format!("verify {name} --no-parse-wal"));
        }
    }
}

#[test]
fn verify_takes_the_wal_from_a_directory_and_knows_a_later_major_from_damage() {
    let Some(postgres) = Postgres::with_stock_tools_since(15).into_iter().next_back() else {
        return;
    };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.stock(&source, "pg_basebackup -c fast -N -D plain");
    let (file, offset) = checkpoint_of(&lab, "plain");
    lab.copy("plain", "later");
    fs::rename(lab.path("plain/pg_wal"), lab.path("wal")).unwrap();
    lab.run("verify plain").exits(3);
    for flags in ["-n", "-w wal", "--wal-directory=wal"] {
        assert_eq!(lab.ok(&format!("verify plain {flags}")).log, "");
    }
    lab.run("verify plain -w nowhere").fails("it is missing");
    for at in [0, 3, 4, 8, offset] {
        flip(lab.path("wal").join(&file), at);
        assert_eq!(lab.run("verify plain -w wal --json").exits(1).json()["restorable"], false);
        flip(lab.path("wal").join(&file), at);
    }

    let mut segment = fs::read(lab.path("wal").join(&file)).unwrap();
    segment.chunks_mut(8192).for_each(|page| page[..2].copy_from_slice(&0xD150_u16.to_le_bytes()));
    fs::write(lab.path("later/pg_wal").join(&file), segment).unwrap();
    assert!(!lab.run("verify later").exits(3).says("a later PostgreSQL").log.contains("damage"));
}
