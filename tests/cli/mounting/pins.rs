//! A mount keeps from `expire` what it needs, and nothing else.

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Mounted, Runner, Site, Tree, files_like, has_fuse, sample_tree};

/// With the ids of an old full backup, a full one, an incremental on that, and a newer full one.
fn site_with_backups() -> Option<(Site, [String; 4])> {
    let site = Site::new(&Postgres::newest().filter(|_| has_fuse())?);
    let ids = ["", "", "-i latest", ""].map(|flags| {
        site.note(&site.source, "n");
        site.take(&site.source, flags)
    });
    site.note(&site.source, "last");
    Some((site, ids))
}

#[test]
fn a_mount_keeps_its_chain_and_its_wal_for_as_long_as_its_process_lives() {
    let Some((site, [_, full, child, newest])) = site_with_backups() else { return };
    let mut mounted = Mounted::new(&site.as_ourselves(), &format!("{child} data"));
    site.ok("expire --keep-full 1 --wait 0 --ignore-recoveries").says(&format!("{child} stays"));
    assert_eq!(site.ids(), [&*full, &child, &newest]);
    site.run(&format!("expire {child}")).fails("reads it");
    assert_eq!(
        Site::notes(&Cluster::start_on(site.source.postgres(), &mounted.path)),
        "n n n n last"
    );
    mounted.kill();
    let by_path = Mounted::new(&site.as_ourselves(), &format!("b/pg/backups/{full} other"));
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [&*full, &newest]);
    by_path.unmount();
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [newest]);
    site.ok("check");
}

#[test]
fn the_pin_of_a_filling_directory_outlives_a_crash_until_that_is_full_or_given_up() {
    let Some((site, [old, full, child, newest])) = site_with_backups() else { return };
    let us = site.as_ourselves();
    let line = format!("{child} data --into real");
    Mounted::new(&us, &format!("{line} -r 32k")).kill();
    Mounted::new(&us, &format!("{old} other --into abandoned -r 32k")).unmount();
    site.lab.remove("abandoned");
    us.run(&format!("mount {old} other --into abandoned")).fails("its files are not there");
    let said = site.ok("expire --keep-full 1 --ignore-recoveries").log;
    assert_eq!(site.ids().len(), 4);

    let pin = said.split("abandoned needs it").nth(1).unwrap().split("--unpin ").nth(1).unwrap();
    for member in ["a", "b"] {
        let file =
            std::fs::File::open(site.lab.path(format!("{member}/pg/pbackup-pin.{}", &pin[..16])));
        file.unwrap().set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }
    site.run("check").exits(3).says("[old-pin]");
    site.run("expire --unpin 0123").fails("no pin");
    site.ok(&format!("expire --keep-full 1 --ignore-recoveries --unpin {}", &pin[..16]));
    assert_eq!(site.ids(), [&*full, &child, &newest]);

    let mounted = Mounted::new(&us, &format!("{line} -r 32k"));
    let own = said.split("real needs it").nth(1).unwrap().split("--unpin ").nth(1).unwrap();
    site.run(&format!("expire --unpin {}", &own[..16])).fails("still running");
    site.ok("list").says("real reads it");
    mounted.unmount();
    let mounted = Mounted::new(&us, &line);
    assert_eq!(
        Site::notes(&Cluster::start_on(site.source.postgres(), &mounted.path)),
        "n n n n last"
    );
    mounted.wait_until_full();
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [newest]);
}

#[test]
fn every_member_gets_the_pins_and_holds_so_that_the_others_may_be_replaced() {
    let Some((site, [old, full, _, newest])) = site_with_backups() else { return };
    let us = site.as_ourselves();
    let notes = || {
        let member = site.lab.path("c/pg");
        ["pbackup-pin.", "pbackup-hold."].map(|start| files_like(&member, start)).concat()
    };
    site.ok("init --upgrade a/pg");
    site.ok(&format!("hold {old}"));
    Mounted::new(&us, &format!("{full} data --into real -r 32k")).kill();
    let passing = Mounted::new(&us, &format!("{newest} other"));
    site.ok("init c/pg --add-to a/pg");
    assert_eq!(notes().len(), 3);
    passing.unmount();
    for mending in ["check --mend", "repair"] {
        assert_eq!(notes().len(), 2);
        notes().iter().for_each(|note| std::fs::remove_file(note).unwrap());
        site.ok(mending);
    }
    for member in ["a/pg", "b/pg"].map(|it| site.lab.path(it)) {
        let own = [files_like(&member, "pbackup-pin."), files_like(&member, "pbackup-hold.")];
        own.concat().iter().for_each(|note| std::fs::remove_file(note).unwrap());
    }
    site.ok("expire --keep-full 1 --ignore-recoveries");
    assert_eq!(site.ids(), [old, full, newest]);
}

#[test]
fn repair_moves_no_share_away_under_a_mount() {
    let Some(lab) = has_fuse().then(Lab::new) else { return };
    sample_tree(&lab.path("source"));
    for line in
        ["init a b c", "init one", "take source --repo a --parity 1", "copy --repo a --to one"]
    {
        lab.ok(line);
    }
    let guests =
        || files_like(files_like(lab.path("one/backups"), "").remove(0), "destination-").len();
    let mounted = Mounted::new(&lab, "latest --repo one shown");
    lab.ok("init two three --add-to one");
    lab.ok("repair --repo one");
    assert_eq!(guests(), 2);
    Tree::of(&mounted.path).assert_equals(&Tree::of(lab.path("source")), "the mount");
    mounted.unmount();
    lab.ok("repair --repo one");
    assert_eq!(guests(), 0);
}
