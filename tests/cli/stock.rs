//! pbackup and PostgreSQL's own tools, each reading what the other wrote.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Tree, fill, touch};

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
        lab.ok("verify 5").says("could be read but not verified");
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
