//! Making backups and WAL whole again.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Call, Operation};
use nix::errno::Errno;
use testkit::Postgres;

use crate::support::{
    Lab, Runner, Site, Tree, dying_after, failing_with, files_like, fill, flip, margin, outputs,
    touch,
};

fn margin_in(lab: &Lab, repository: &str) -> u64 {
    margin(&lab.json(&format!("list --repo {repository}"))["backups"][0])
}

/// Kills `repair` at each step, in a lab that is `world` as it is now. `judge` sees each state, and
/// whether the repair has been run again.
fn kill_at_each_step(lab: &Lab, repair: &str, judge: impl Fn(bool)) {
    lab.copy("world", "far-saved");
    fs::create_dir(lab.path("far")).unwrap();
    fs::create_dir(lab.path("far/away")).unwrap();
    fs::rename(lab.path("far-saved"), lab.path("far/away/saved")).unwrap();
    for steps in 0.. {
        let run = lab.run_with(&format!("{repair} -j 1"), dying_after(steps));
        judge(false);
        lab.run_here(repair).exits(0);
        judge(true);
        let left = Tree::of(lab.path("world"));
        assert!(
            left.0.keys().all(|it| !it.to_string_lossy().contains("repairing")),
            "{steps}: {left:?}"
        );
        if run.status == 0 {
            return assert!(steps > 10);
        }
        lab.remove("world");
        lab.copy("far/away/saved", "world");
    }
}

#[test]
fn a_lost_destination_comes_back_as_it_was_without_a_key() {
    let lab = Lab::with_source(20);
    let encrypted = format!("--parity 2 --encrypt-to {}", lab.key("key"));
    for flags in
        ["--parity 1", &encrypted, "--copies 2 -Z gzip:1", "--copies 2 -Z none", "--copies 3"]
    {
        lab.ok(&format!("take source {flags} --volume-size 4M {}", outputs("a b c d")));
        let whole = Tree::of(lab.path("c")).without(&["pbackup.begin"]);
        lab.remove("c");
        lab.run("repair a").exits(1).says("--onto");
        let before = Tree::exactly(lab.path(""));
        lab.ok("repair a --onto e -n").says("Would rebuild");
        Tree::exactly(lab.path("")).assert_equals(&before, "a dry run");

        lab.ok("repair a --onto new/place");
        Tree::of(lab.path("new/place")).without(&["pbackup.begin"]).assert_equals(&whole, flags);
        for given in ["a", "d", "new/place"] {
            lab.ok(&format!("verify {given}"));
        }
        lab.ok("repair a --onto new/place").says("Nothing needs repair");
        lab.ok("repair a --onto e").says("is not used");
        lab.remove("a");
        lab.assert_gives_source("b --identity key --accept-warnings backup-defect", 0);
        lab.ok("repair new/place --onto a");
        lab.ok("verify b");
        assert!(!lab.has("e"));
        lab.remove("a b d new");
    }
}

#[test]
fn what_cannot_be_repaired_is_named_and_nothing_is_made_worse() {
    let lab = Lab::with_source(20);
    let encrypted = format!("--copies 2 --encrypt-to {}", lab.key("key"));
    for (flags, lost, text) in [
        ("--parity 1", &["b", "c"][..], "more is lost than parity makes up for"),
        ("", &["b"], "could not be rebuilt"),
        (&encrypted, &["b"], "its own key"),
    ] {
        lab.ok(&format!("take source {flags} {}", outputs("a b c")));
        let before = Tree::of(lab.path("a"));
        lab.without(lost, || lab.run("repair a --onto d --onto e").exits(1).says(text));
        Tree::of(lab.path("a")).assert_equals(&before, flags);
        assert!(!lab.has("d"), "{flags}");
        lab.remove("a b c e");
    }
    lab.ok(&format!("take source --parity 1 {}", outputs("a b c")));
    for line in ["init x y", "take source --repo x --parity 1", "take source -o other"] {
        lab.ok(line);
    }
    lab.remove("c");
    let before = Tree::of(lab.path(""));
    let inside = files_like(lab.path("x/backups"), "").remove(0);
    for (arguments, status, text) in [
        ("a --onto other", 1, "not empty"),
        ("a --onto source", 1, "not empty"),
        ("a --onto b/inside", 1, "lies inside"),
        ("a --onto x/inside", 1, "lies inside"),
        ("a other --onto d", 2, "one backup"),
        ("--repo x --onto d", 2, "--add-to"),
        ("--repo x --from y", 2, "the same repository"),
        ("source", 1, "holds no backup"),
        (inside.to_str().unwrap(), 2, "--repo"),
    ] {
        lab.run(&format!("repair {arguments}")).exits(status).says(text);
    }
    Tree::of(lab.path("")).assert_equals(&before, "refusals");
}

#[test]
fn a_destination_that_has_lost_both_files_that_name_it_is_known_by_its_volumes() {
    let lab = Lab::with_source(5);
    lab.ok("take source -o a -o b");
    let whole = Tree::of(lab.path("b"));
    fs::remove_file(lab.path("b/pbackup.json")).unwrap();
    flip(lab.path("b/pbackup.begin"), 9);
    lab.ok("repair a");
    Tree::of(lab.path("b")).assert_equals(&whole, "b");

    lab.ok("take source --parity 1 -o c -o d");
    let whole = Tree::of(lab.path("d"));
    fs::remove_file(files_like(lab.path("d"), "volume-").remove(0)).unwrap();
    flip(lab.path("d/pbackup.begin"), 9);
    lab.ok("repair c");
    Tree::of(lab.path("d")).assert_equals(&whole, "without its first volume");
}

#[test]
fn a_chain_is_repaired_with_its_ancestors_and_a_copy_of_it_leaves_the_original_alone() {
    let lab = Lab::with_source(9);
    lab.ok(&format!("take source --parity 1 {}", outputs("a/mon b/mon")));
    fs::write(lab.path("source/new"), "new").unwrap();
    lab.ok(&format!("take source --parity 1 -i b/mon {}", outputs("a/tue b/tue")));
    flip(lab.fullest_volume("a/mon b/mon"), 1000);
    lab.ok("repair a/tue");
    lab.ok("verify b/tue");

    let original = Tree::exactly(lab.path("b"));
    lab.copy("a/mon", "copied");
    lab.ok("repair copied");
    Tree::exactly(lab.path("b")).assert_equals(&original, "the original");

    lab.remove("b");
    lab.run("repair a/tue --onto c/tue").exits(1).says("b/mon").says("--onto");
    lab.ok("repair a/mon --onto c/mon");
    lab.remove("a copied");
    lab.assert_gives_source("c/tue", 3);
}

#[test]
fn in_a_repository_the_others_take_a_lost_share_until_a_member_is_added() {
    let lab = Lab::with_source(20);
    for line in ["init a b c d", "take source --repo a --parity 1"] {
        lab.ok(line);
    }
    lab.remove("c");
    let before = Tree::of(lab.path(""));
    lab.run("repair --repo a").exits(1).says("is absent");
    Tree::of(lab.path("")).assert_equals(&before, "while the member may come back");

    lab.run("repair --repo a --without c").exits(3).says("survives only 0");
    lab.ok("verify --repo a --without c");
    lab.ok("check --repo a --without c");
    lab.assert_gives_source("latest --repo b --without c", 0);
    lab.ok("repair --repo a --without c").says("Nothing needs repair");
    assert_eq!(margin_in(&lab, "a --without c"), 0);

    lab.ok("init e --add-to a --without c");
    let before = Tree::of(lab.path(""));
    lab.ok("repair --repo a -n").says("Would rebuild");
    Tree::of(lab.path("")).assert_equals(&before, "a dry run");
    let saved = files_like(lab.path("a/backups"), "").remove(0).join("destination-3.saved");
    fs::create_dir(&saved).unwrap();
    lab.ok("repair --repo a").says("[shared-device]");
    fs::remove_dir(saved).unwrap();
    assert_eq!(margin_in(&lab, "a"), 1);
    assert!(
        Tree::of(lab.path("")).0.keys().all(|it| !it.to_string_lossy().contains("destination-"))
    );
    for (lost, given) in [("a", "e"), ("b", "a"), ("d", "a"), ("e", "a")] {
        lab.without(&[lost], || {
            lab.assert_gives_source(&format!("latest --repo {given} --without {lost}"), 3)
        });
    }
}

#[test]
fn a_repair_onto_a_new_directory_can_be_killed_at_each_step() {
    let lab = Lab::with_source(6);
    lab.ok(&format!(
        "take source --parity 2 -Z lz4 {}",
        outputs("world/a world/b world/c world/d")
    ));
    lab.remove("world/c");
    flip(lab.fullest_volume("world/a world/b"), 100);
    kill_at_each_step(&lab, "repair @world/a --onto @world/e/new", |is_done| {
        if is_done {
            for name in ["a", "d", "e/new"] {
                lab.run_here(&format!("verify @world/{name}")).exits(0);
            }
        }
        lab.assert_gives_source("world/a --accept-warnings backup-defect", 0);
    });
}

#[test]
fn moving_a_share_to_a_new_member_can_be_killed_at_each_step() {
    let lab = Lab::with_source(6);
    for it in ["init world/a world/b world/c", "take source --repo world/a --parity 1 -Z lz4"] {
        lab.ok(it);
    }
    lab.remove("world/c");
    lab.run("repair --repo world/a --without world/c").exits(3);
    lab.ok("init world/d --add-to world/a --without world/c");
    kill_at_each_step(&lab, "repair --repo @world/a", |is_done| {
        lab.assert_gives_source("latest --repo world/a --accept-warnings backup-defect", 0);
        assert!(!is_done || margin_in(&lab, "world/a") == 1);
    });
}

#[test]
fn another_repository_gives_volumes_ancestors_and_wal() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    fill(&site.source);
    let full = site.take(&site.source, "");
    touch(&site.source);
    let child = site.take(&site.source, "-i latest");
    let [damaged, missing, single] =
        ["one", "two", "three"].map(|note| site.note(&site.source, note));
    for line in ["init far", "copy --to far", "init strange"] {
        site.ok(line);
    }
    site.ok("take far/wal --as-directory --repo strange");
    site.run("repair --from strange").fails("that of --from is for");

    site.lab.remove(&format!("a/pg/backups/{full} b/pg/backups/{full}"));
    flip(site.lab.fullest_volume(&format!("a/pg/backups/{child} b/pg/backups/{child}")), 500);
    site.stored(&damaged).iter().for_each(|path| flip(path, 20));
    site.stored(&missing).iter().for_each(|path| fs::remove_file(path).unwrap());
    flip(&site.stored(&single)[0], 20);
    let alone = site.run("repair --json").exits(1).says("--from").says(&damaged).json();
    assert_eq!(alone["wal_files"], 1);

    let far = Tree::exactly(site.lab.path("far/backups"));
    let before = Tree::of(site.lab.path("a/pg/backups"));
    assert_eq!(site.json("repair --from far -n")["copied"][0], full.as_str());
    Tree::of(site.lab.path("a/pg/backups")).assert_equals(&before, "a dry run");
    let repaired = site.json("repair --from far");
    assert_eq!((&repaired["copied"][0], &repaired["wal_files"]), (&full.into(), &2.into()));
    Tree::exactly(site.lab.path("far/backups")).assert_equals(&far, "the other repository");
    for line in ["verify", "check"] {
        site.ok(line);
    }
    let restored = site.restore("latest");
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.contents(), site.source.contents());
}

#[test]
fn each_missing_ancestor_is_named() {
    let lab = Lab::with_source(1);
    for line in ["take source -o one", "take source -i one -o two", "take source -i two -o three"] {
        lab.ok(line);
    }
    lab.remove("one");
    lab.run("repair three").exits(1).says("one");

    lab.ok("init a");
    let take = |flags: &str| {
        lab.json(&format!("take source --repo a {flags}"))["id"].as_str().unwrap().to_owned()
    };
    let full = take("");
    let children = [(); 2].map(|()| take(&format!("-i {full}")));
    lab.remove(&format!("a/backups/{full}"));
    let run = lab.run("repair --repo a").exits(1);
    run.says(&format!("parent of {}", children[0])).says(&format!("parent of {}", children[1]));
}

#[test]
fn the_share_of_a_failing_member_that_was_given_up_moves_while_it_is_still_mounted() {
    use Operation::{Create, MakeDirectory, Remove, Rename, Write};
    for errno in [Errno::EIO, Errno::EROFS] {
        let lab = Lab::with_source(9);
        for line in ["init a b c", "take source --repo a --parity 1"] {
            lab.ok(line);
        }
        let failing = || {
            let member = lab.path("c");
            failing_with(errno, move |call| {
                let is_change =
                    matches!(call.operation, Create | MakeDirectory | Remove | Rename | Write);
                let is_hit = errno == Errno::EIO && call.path.starts_with(member.join("backups"));
                is_hit || is_change && call.path.starts_with(&member)
            })
        };
        lab.run_with("init @e --add-to @a --without @c", failing()).exits(0);
        lab.run_with("repair --repo @a", failing()).exits(0);
        lab.remove("c b");
        lab.assert_gives_source("latest --repo e --without b", 3);
    }
}

#[test]
fn a_new_disk_may_take_the_path_of_the_lost_one() {
    let lab = Lab::with_source(9);
    for line in ["init a b c", "take source --repo a --parity 1"] {
        lab.ok(line);
    }
    for _ in 0..2 {
        lab.remove("c");
        for line in ["init c --add-to a --without c", "repair --repo a"] {
            lab.ok(line);
        }
    }
    lab.remove("c");
    lab.assert_gives_source("latest --repo a --without c", 3);
}

#[test]
fn ten_times_the_backups_take_ten_times_the_calls() {
    let calls = |backups: usize| {
        let (lab, calls) = (Lab::with_source(0), Arc::new(AtomicUsize::new(0)));
        lab.ok("init a b c");
        (0..backups)
            .for_each(|_| _ = lab.run_here("take @source -N --repo @a --parity 1").exits(0));
        files_like(lab.path("c/backups"), "").iter().for_each(|it| fs::remove_dir_all(it).unwrap());
        let counter = Arc::clone(&calls);
        let count = move |_: Call<'_>| Ok(_ = counter.fetch_add(1, Ordering::SeqCst));
        lab.run_with("repair --repo @a", count).exits(0);
        calls.load(Ordering::SeqCst)
    };
    assert!(calls(30) < 11 * calls(3));
}

#[test]
fn what_the_backup_reads_through_links_stays_and_so_do_the_files_of_others() {
    let lab = Lab::with_source(9);
    let link = |from: &str, to: &str| symlink(lab.path(to), lab.path(from)).unwrap();
    for name in ["volume-0002.tar.zst", "catalog.jsonl.zst"] {
        for folder in ["a", "a/destination-2", "away"] {
            lab.ok("take source -o a -o b");
            fs::create_dir_all(lab.path(folder)).unwrap();
            if folder != "a" {
                fs::copy(lab.path("a/pbackup.begin"), lab.path(folder).join("pbackup.begin"))
                    .unwrap();
            }
            let own = format!("b/{name}");
            fs::rename(lab.path(&own), lab.path(folder).join(name)).unwrap();
            if folder == "away" {
                link("a/destination-2", "away");
            }
            link(&own, &format!("{}/{name}", folder.replace("away", "a/destination-2")));
            lab.ok("repair a");
            lab.ok("verify b");
            lab.remove("a b away");
        }
    }

    for line in ["init a b c", "take source --repo a --parity 1", "init x", "copy --repo a --to x"]
    {
        lab.ok(line);
    }
    let share = files_like(lab.path("x/backups"), "").remove(0);
    fs::write(share.join("index-2024"), "mine").unwrap();
    fs::write(share.join("destination-2/notes"), "mine").unwrap();
    lab.ok("init y z --add-to x");
    lab.ok("repair --repo x");
    assert!(share.join("index-2024").exists() && share.join("destination-2/notes").exists());
    assert!(!share.join("destination-3").exists());

    for line in ["init v", "copy --repo a --to v"] {
        lab.ok(line);
    }
    let guest = files_like(lab.path("v/backups"), "").remove(0).join("destination-3");
    fs::rename(&guest, lab.path("away")).unwrap();
    symlink(lab.path("away"), guest).unwrap();
    lab.ok("repair --repo v").says("Nothing needs repair");
}

#[test]
fn of_a_timeline_that_was_given_up_only_the_wal_before_the_fork_comes_back() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let old = &site.source;
    site.take(old, "");
    let needed = site.note(old, "shared");
    site.note(old, "too");
    let new = old.standby();
    new.promote();
    site.note(&new, "new");
    site.note(old, "stray");
    let stray = site.note(old, "more");
    ["and", "on"].iter().for_each(|note| _ = site.note(&new, note));
    old.stop();
    site.ok("init far");
    site.ok("copy --to far");
    site.ok("expire --timeline 1");
    site.stored(&needed).iter().for_each(|copy| fs::remove_file(copy).unwrap());
    site.ok("repair --from far");
    assert!(site.stored(&stray).is_empty());
    assert_eq!(Site::notes(&site.restore("latest")), "shared too new and on");
}
