//! `pbackup copy`.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::Call;
use testkit::Postgres;

use crate::support::{Lab, Runner, Site, Tree, fill, flip, noise, touch};

#[test]
fn a_copy_keeps_ids_adds_only_what_is_new_and_recovers_alone() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    fill(&site.source);
    site.take(&site.source, "");
    let full = site.take(&site.source, "");
    touch(&site.source);
    let incremental = site.take(&site.source, "-i latest");
    site.note(&site.source, "one");
    site.ok("init far");
    site.run("copy --to @b/pg").exits(2).says("the same repository");
    assert_eq!(site.json("copy latest --to far")["copied"], serde_json::json!([full, incremental]));

    // Killed while it writes the backup that is left.
    site.note(&site.source, "two");
    let mut killed = site.command("copy --to far -q").spawn().unwrap();
    while fs::read_dir(site.lab.path("far/backups")).unwrap().count() < 3 {
        assert!(killed.try_wait().unwrap().is_none_or(|status| status.success()));
    }
    killed.kill().and_then(|()| killed.wait()).unwrap();
    site.ok("copy --to far");
    let again = site.json("copy --to far");
    assert_eq!([&again["stored_bytes"], &again["wal_files"]], [0, 0]);

    let expected = site.source.contents();
    site.source.stop();
    site.lab.remove("a b");
    site.ok("verify --repo far");
    assert_eq!(site.restore("latest --repo @far").contents(), expected);
}

fn two_backups(lab: &Lab) -> [String; 2] {
    lab.ok("init a b");
    fs::create_dir(lab.path("source")).unwrap();
    [1, 2].map(|seed| {
        fs::write(lab.path(format!("source/{seed}")), noise(seed, 100_000)).unwrap();
        lab.json("take source --repo a -i latest")["id"].as_str().unwrap().into()
    })
}

#[test]
fn a_copy_that_is_cut_off_at_any_step_shows_nothing_broken_and_can_be_rerun() {
    let lab = Lab::in_memory();
    two_backups(&lab);
    let before = Tree::of(lab.path("a"));
    for last in 0.. {
        lab.run_here("init @far").exits(0);
        let (calls, far) = (AtomicUsize::new(0), lab.path("far"));
        let cut = move |call: Call<'_>| match calls
            .fetch_add(usize::from(call.path.starts_with(&far)), Ordering::SeqCst)
            > last
        {
            true => Err(std::io::Error::from_raw_os_error(5)),
            false => Ok(()),
        };
        let status = lab.run_with("copy --repo @a --to @far", cut).status;
        for backup in lab.run_here("list --repo @far --json").json()["backups"].as_array().unwrap()
        {
            lab.run_here(&format!(
                "combine {} --repo @far -N -o @x",
                backup["id"].as_str().unwrap()
            ))
            .exits(0);
            lab.remove("x");
        }
        lab.run_here("copy --repo @a --to @far").exits(0);
        lab.run_here("restore latest --repo @far -N -o @x").exits(0);
        Tree::of(lab.path("x"))
            .assert_equals(&Tree::of(lab.path("source")), &format!("cut after {last}"));
        lab.remove("x far");
        if status == 0 {
            assert!(last > 30);
            break;
        }
    }
    Tree::of(lab.path("a")).assert_equals(&before, "the original");
}

#[test]
fn a_damaged_backup_is_not_copied_and_nor_are_its_children() {
    let lab = Lab::new();
    let ids = two_backups(&lab);
    flip(lab.fullest_volume(&format!("a/backups/{0} b/backups/{0}", ids[0])), 50_000);
    lab.ok("init far");
    lab.run("copy --repo a --to far").exits(1).says("does not match").says("its parent was not");
    assert_eq!(fs::read_dir(lab.path("far/backups")).unwrap().count(), 0);
}

#[test]
fn an_unreadable_file_stops_only_its_own_backup_and_a_loss_in_the_target_is_reported() {
    let lab = Lab::new();
    let ids = two_backups(&lab);
    let whole = lab.json("take source --repo a")["id"].as_str().unwrap().to_owned();
    lab.ok("init far");
    let bad = ids[0].clone();
    let unreadable = move |call: Call<'_>| match call.path.to_str().unwrap() {
        path if path.contains(&format!("{bad}/volume-")) && !path.contains("/far/") => {
            Err(std::io::Error::from_raw_os_error(5))
        }
        _ => Ok(()),
    };
    assert_eq!(
        lab.run_with("copy --repo @a --to @far --json", unreadable).exits(1).json()["copied"][0],
        whole.as_str()
    );
    lab.ok("copy --repo a --to far");
    lab.ok("copy --repo far --to a");

    fs::remove_file(lab.path(format!("far/backups/{whole}/volume-0001.tar.zst"))).unwrap();
    lab.run("copy --repo a --to far").exits(1).says("has lost data");
    lab.remove(&format!("far/backups/{whole}"));
    lab.ok("copy --repo a --to far");
    lab.ok("verify --repo far");
}

#[test]
fn what_was_taken_before_encryption_began_does_not_block_later_copies() {
    let lab = Lab::new();
    two_backups(&lab);
    let take = format!("take source --repo a --encrypt-to {}", lab.key("key"));
    lab.ok("init far");
    lab.ok(&take);
    lab.ok("copy --repo a --to far");
    lab.ok("expire --repo far --keep-full 1");
    let newest = lab.json(&take)["id"].clone();
    let copied = lab.ok("copy --repo a --to far --json").says("stay out").json();
    assert_eq!(copied["copied"], serde_json::json!([newest]));
    lab.ok("copy --repo far --to a");
}
