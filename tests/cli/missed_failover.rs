//! A standby that was down during a failover has an unfinished segment under a whole one's name.

use testkit::{Cluster, Postgres};

use crate::support::{Runner, Site};

fn production() -> Option<Site> {
    let site = Site::new(&Postgres::newest()?);
    site.take(&site.source, "");
    Some(site)
}

/// The archiver is offered that segment only when a checkpoint wants to remove it.
fn keep_no_wal(server: &Cluster) {
    server.set("wal_keep_size", 0);
    if server.postgres().major() >= 17 {
        server.set("summarize_wal", "off");
    }
}

#[test]
fn a_short_segment_does_not_hide_the_rest_of_its_timeline() {
    let Some(site) = production() else { return };
    let heir = site.source.standby();
    Site::commit(&site.source, "early");
    heir.wait_for_replay(&site.source);
    let id = site.take(&heir, "");
    site.ok(&format!("restore {id} -N -o absent --standby"));
    Site::commit(&site.source, "wanted");
    site.source.sql("SELECT pg_create_restore_point('wanted')");
    Site::commit(&site.source, "late");
    heir.wait_for_replay(&site.source);
    site.source.crash();
    heir.promote();
    site.note(&heir, "second");
    heir.crash();

    let absent = site.start("absent");
    keep_no_wal(&absent);
    absent.reload();
    absent.wait_for("SELECT count(*) = 1 FROM log WHERE note = 'second'");
    absent.promote();
    absent.sql("CHECKPOINT");
    site.note(&absent, "third");
    absent.sql("CHECKPOINT");
    Site::wait_for_archiver(&absent);
    assert_eq!(Site::notes(&site.restore("latest --target-name wanted")), "early wanted");
    assert_eq!(Site::notes(&site.restore("latest")), "early wanted late second third");
}

#[test]
fn archiving_goes_on_beside_the_old_primarys_whole_segment() {
    let Some(site) = production() else { return };
    let (heir, absent) = (site.source.standby(), site.source.standby());
    Site::commit(&site.source, "shared");
    heir.wait_for_replay(&site.source);
    absent.wait_for_replay(&site.source);
    absent.stop();
    heir.promote();
    site.switch(&site.source);
    site.source.crash();
    site.note(&heir, "second");

    keep_no_wal(&absent);
    let (program, repo) = (site.program(), site.lab.path("a/pg"));
    let get = format!("{} wal-get --repo {} %f %p", program.display(), repo.display());
    absent.set("restore_command", get);
    absent.start();
    absent.wait_for("SELECT count(*) = 2 FROM log");
    heir.crash();
    absent.promote();
    site.note(&absent, "third");
    absent.sql("CHECKPOINT");
    Site::wait_for_archiver(&absent);
    assert_eq!(Site::notes(&site.restore("latest")), "shared second third");
}
