//! Backups of clusters that were shut down.

use std::fs;
use std::sync::Arc;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Tree, fill, once, touch};

#[test]
fn a_stopped_cluster_is_copied_exactly_with_its_unlogged_tables() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        fill(&source);
        source.sql("CREATE UNLOGGED TABLE u AS SELECT generate_series(1, 5000) n");
        source.stop();
        let before = Tree::exactly(source.data_dir());
        assert_eq!(lab.take(&source, "-o full")["source"]["kind"], "stopped");
        Tree::exactly(source.data_dir()).assert_equals(&before, "the source");
        lab.ok("combine full -o copy");
        let control = |root: &std::path::Path| fs::read(root.join("global/pg_control")).unwrap();
        assert!(
            control(&lab.path("copy")) == control(source.data_dir())
                && !lab.has("copy/backup_label")
        );

        source.start();
        assert_eq!(lab.assert_restores(&source, "full").sql("SELECT count(*) FROM u"), "5000");
        touch(&source);
        source.sql("DELETE FROM u WHERE n > 4000");
        source.stop();
        lab.take(&source, "-i full -F plain -o changes");
        lab.copy("changes", "uncombined");
        assert!(Cluster::try_start_on(&postgres, lab.path("uncombined")).is_err());
        source.start();
        assert_eq!(lab.assert_restores(&source, "changes").sql("SELECT count(*) FROM u"), "4000");

        // The newest member decides: after an online backup, recovery empties the table.
        touch(&source);
        lab.take(&source, "-i changes -o online");
        assert_eq!(lab.assert_restores(&source, "online").sql("SELECT count(*) FROM u"), "0");
    }
}

#[test]
fn the_tar_of_a_stopped_cluster_holds_its_tablespace_links() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.tablespace(&source, "space");
    source.sql("CREATE TABLE a TABLESPACE space AS SELECT 1");
    source.stop();
    lab.take(&source, "-F tar -o tar");
    let listing =
        testkit::run(std::process::Command::new("tar").arg("-tvf").arg(lab.path("tar/base.tar")));
    assert!(listing.contains(&format!("-> {}", lab.path("space").display())), "{listing}");
    source.start();
    lab.assert_restores(&source, "tar -T @space=@new");
}

#[test]
fn a_cluster_that_is_not_consistent_is_refused_with_the_way_out() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    let take = |cluster: &Cluster| lab.run(&Lab::take_line(cluster, "-o out"));
    lab.take(&source, "-F plain -o plain");
    lab.run("take plain -o out").fails("is itself a backup");
    let standby = source.standby();
    standby.stop();
    take(&standby).fails("stopped standby");
    source.crash();
    take(&source).fails("not shut down cleanly").says("--as-directory");
    fs::write(source.data_dir().join("PG_VERSION"), "14\n").unwrap();
    take(&source).fails("PostgreSQL 14");
    assert!(!lab.has("out"));

    assert_eq!(lab.take(&source, "--as-directory -o out")["source"]["kind"], "directory");
    lab.ok("combine out -o files");
    Tree::exactly(lab.path("files")).assert_equals(&Tree::exactly(source.data_dir()), "the copy");
}

#[test]
fn a_server_that_starts_meanwhile_fails_the_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
    source.stop();
    let starting = Arc::clone(&source);
    let is_reading =
        |call: &Call<'_>| call.operation == Operation::Read && call.path.ends_with("base/1/1259");
    let run = lab
        .run_with(&Lab::take_line(&source, "-o @out"), once(is_reading, move || starting.start()));
    run.exits(1);
    assert!(!lab.has("out"));
}
