//! `restore --delta`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, Tree, file_of, fill, flip, sample_tree, touch};

#[test]
fn a_cluster_that_has_diverged_is_brought_back_with_few_writes_however_often_that_is_cut_off() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.tablespace(&source, "space");
    source.sql("CREATE TABLE a TABLESPACE space AS SELECT * FROM t LIMIT 999");
    lab.take(&source, "-N -o full");
    let restore =
        |backup| format!("restore @{backup} --delta -N -o @copy --tablespace-dir @spaces --json");
    lab.ok(&restore("full"));
    testkit::give_to_server_user(lab.path("spaces"));
    let copy = Cluster::start_on(&postgres, lab.path("copy"));
    copy.sql("DELETE FROM a; CREATE TABLE extra TABLESPACE space AS SELECT 1; UPDATE t SET n = 9 WHERE id = 5");
    lab.run(&restore("full")).fails("a server is running");
    copy.stop();
    touch(&source);
    lab.take(&source, "-N -i full -o next");

    let catalog = lab.path("copy").join(file_of(&source, "a"));
    fs::hard_link(&catalog, lab.path("linked")).unwrap();
    fs::create_dir(lab.path("outside")).unwrap();
    fs::remove_dir_all(lab.path("copy/pg_xact")).unwrap();
    symlink(lab.path("outside"), lab.path("copy/pg_xact")).unwrap();
    let linked = fs::read(lab.path("linked")).unwrap();
    for last in [2, 4, 9, 15] {
        let changes = AtomicUsize::new(0);
        let cut = move |call: Call<'_>| {
            let is_change = matches!(call.operation, Operation::Write | Operation::Remove);
            match changes.fetch_add(usize::from(is_change), Ordering::SeqCst) > last {
                true => Err(std::io::Error::from_raw_os_error(5)),
                false => Ok(()),
            }
        };
        lab.run_with(&restore("next"), cut).exits(1);
        assert!(Cluster::try_start_on(&postgres, lab.path("copy")).is_err(), "cut after {last}");
    }
    let report = lab.ok(&restore("next")).json();
    assert!(
        report["copy"]["written_bytes"].as_u64().unwrap() < report["bytes"].as_u64().unwrap() / 10,
        "{report}"
    );
    assert!(
        fs::read(lab.path("linked")).unwrap() == linked
            && fs::read_dir(lab.path("outside")).unwrap().count() == 0
    );
    lab.ok("restore next -N -o fresh --tablespace-dir fresh-spaces");
    Tree::of(lab.path("spaces"))
        .assert_equals(&Tree::of(lab.path("fresh-spaces")), "the tablespace");
    let tree = |name| Tree::of(lab.path(name)).without(&["pg_tblspc"]);
    tree("copy").assert_equals(&tree("fresh"), "the delta restore");
    assert_eq!(Cluster::start_on(&postgres, lab.path("copy")).contents(), source.contents());

    let stranger = Cluster::builder(&postgres).initdb_arg("--no-instructions").start();
    stranger.stop();
    let onto =
        |path: &str| lab.run(&format!("restore next --delta -o {path} --tablespace-dir elsewhere"));
    onto(stranger.data_dir().to_str().unwrap()).fails("and the backup is of");
    onto("spaces").fails("it may be anything");
    lab.run("restore next --delta -o fresh --original-tablespaces").fails("not empty");
}

#[test]
fn a_backup_is_neither_overwritten_nor_written_into() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.take(&source, "-N -o kept/striped");
    lab.take(&source, "-N -F plain -o kept/plain");
    lab.take(&source, "-N -F tar -o kept/tar");
    lab.ok("combine kept/striped -N -o kept/combined");
    lab.stock(&source, "pg_basebackup -c fast -N -D kept/stock");
    lab.stock(&source, "pg_basebackup -c fast -N -D kept/stock-tar -Ft");
    lab.ok("restore kept/striped -N -o copy");
    lab.tablespace(&source, "space");
    lab.take(&source, "-N -o spaced");
    let (before, old) = (Tree::of(lab.path("kept")), lab.path("space"));

    for name in ["striped", "plain", "tar", "combined", "stock", "stock-tar"] {
        let (kept, spaces) = (format!("kept/{name}"), "--tablespace-dir spaces");
        let run = lab.run(&format!("restore spaced {spaces} -o {kept}"));
        let run = run.fails("not empty");
        assert!(!run.log.contains("--delta"), "{run:?}");
        lab.run(&format!("restore spaced {spaces} --delta -o {kept}")).fails("which --delta would");

        let moved = format!("-T {}=@{kept}/new -o out", old.display());
        for line in [
            format!("restore spaced {spaces} -o {kept}/new"),
            format!("restore spaced --tablespace-dir {kept}/new -o out"),
            format!("restore spaced {moved}"),
            format!("combine spaced {moved}"),
            Lab::take_line(&source, &format!("-F plain {moved}")),
            format!("init {kept}/new"),
        ] {
            lab.run(&line).fails("lies inside");
        }

        fs::rename(lab.path(&kept), lab.path("copy/nested")).unwrap();
        lab.run(&format!("restore spaced {spaces} --delta -o copy")).fails("move it away");
        fs::rename(lab.path("copy/nested"), lab.path(&kept)).unwrap();
    }
    Tree::of(lab.path("kept")).assert_equals(&before, "the backups");

    lab.take(&source, &format!("-N -F plain -i spaced -o more -T {}=@more-space", old.display()));
    assert!(Cluster::try_start_on(&postgres, lab.path("more")).is_err());
    assert!(lab.has("more/postmaster.opts"));
    lab.run("restore kept/striped --delta -o more").fails("is a backup");
    lab.ok("take kept/stock --as-directory -N -o files");
    lab.run("restore files --delta -o kept/combined").fails("is a backup");
    lab.run("restore files --delta -o more-space").fails("is a tablespace");

    // Either of these makes it a mere copy.
    Cluster::start_on(&postgres, lab.path("kept/plain")).stop();
    fs::remove_file(lab.path("kept/stock/backup_manifest")).unwrap();
    for name in ["plain", "stock"] {
        lab.ok(&format!("restore kept/striped -N --delta -o kept/{name}"));
        Tree::of(lab.path("kept").join(name)).assert_equals(&Tree::of(lab.path("copy")), name);
    }
}

#[test]
fn wal_that_was_never_archived_is_not_deleted() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.source.set("archive_command", "");
    site.source.restart();
    site.source.sql("INSERT INTO log (note) VALUES ('ready'); SELECT pg_switch_wal()");
    site.source.sql("INSERT INTO log (note) VALUES ('last')");
    let last = site.source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    site.source.crash();
    let (data, wal) = (site.source.data_dir().display(), site.source.data_dir().join("pg_wal"));
    site.run(&format!("restore latest --delta -o {data}")).fails("was never archived");
    let lone = format!("restore @a/pg/backups/{} --delta -o {data}", site.ids()[0]);
    site.run(&lone).fails("was never archived");
    for status in Tree::of(wal.join("archive_status"))
        .files()
        .filter_map(|name| name.to_str()?.strip_suffix(".ready"))
    {
        site.ok(&format!("wal-push {}", wal.join(status).display()));
    }
    site.run(&format!("restore latest --delta -o {data}")).fails(&last);
    site.ok(&format!("wal-push {}", wal.join(last).display()));
    site.ok(&format!("restore latest --delta -o {data}"));
    site.source.start();
    assert_eq!(Site::notes(&site.source), "ready last");
}

#[test]
fn replay_never_takes_over_the_old_files_of_a_tablespace_that_it_creates() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, data) = (&site.source, site.source.data_dir().display());
    site.take(source, "");
    site.lab.tablespace(source, "late");
    source.sql("CREATE TABLE a TABLESPACE late AS SELECT generate_series(1, 10)");
    source.sql("SELECT pg_create_restore_point('good')");
    source.sql("INSERT INTO a SELECT generate_series(11, 10000); VACUUM FREEZE a");
    site.note(source, "after");
    source.stop();

    site.run("restore latest -o x --original-tablespaces --target-name good")
        .fails("would take over");
    site.run("restore latest -o x -T @late=@late").fails("would take over");
    site.run("restore latest -n -o x -T @late=@late --target-name good").fails("would take over");
    site.run(&format!("restore latest -n --delta -o {data} --target-immediate"))
        .exits(3)
        .says("is left");
    site.ok(&format!("restore latest --delta -o {data} --original-tablespaces --target-name good"));
    assert_eq!(Cluster::start_on(&postgres, source.data_dir()).sql("SELECT count(*) FROM a"), "10");
}

#[test]
fn an_ordinary_directory_gets_its_files_links_modes_and_times_back() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("take source -o kept/backup");
    lab.ok("restore kept/backup -o copy");
    let (tree, expected) = (Tree::of(lab.path("copy")), Tree::exactly(lab.path("source")));
    for (index, file) in tree.files().map(|file| lab.path("copy").join(file)).enumerate() {
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        match index % 3 {
            _ if file.metadata().unwrap().len() == 0 => fs::write(&file, "grown").unwrap(),
            0 => flip(&file, 0),
            1 => fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap(),
            _ => fs::write(&file, "short").unwrap(),
        }
    }
    fs::write(lab.path("copy/stray"), "x").unwrap();
    lab.ok("init copy/nested/repository");
    lab.run("restore kept/backup --delta -o copy").fails("holds backups");
    lab.remove("copy/nested/repository");
    fs::create_dir(lab.path("copy/nested/global")).unwrap();
    fs::write(lab.path("copy/nested/global/pg_control"), "").unwrap();
    lab.run("restore kept/backup --delta -o copy").fails("is a cluster");
    lab.remove("copy/nested");
    lab.ok("restore kept/backup --delta -o copy").says("deletes 1 file that the backup lacks");
    Tree::exactly(lab.path("copy")).assert_equals(&expected, "the delta restore");
    lab.run("restore kept/backup --delta -o kept").fails("holds backups");
    lab.ok("take source -o other");
    lab.run("restore kept/backup --delta -o other").fails("holds backups");
}
