//! Times are the server's own, however the clock of the host that runs pbackup is set.

use testkit::Postgres;

use crate::support::{Run, Runner, Site};

fn take_at(site: &Site, offset: &str) -> String {
    let (host, port) = (site.source.socket_dir().display(), site.source.port());
    let line = format!("take -h {host} -p {port} -U postgres -w --json");
    site.with_clock(offset, &line).exits(0).json()["id"].as_str().unwrap().into()
}

#[test]
fn a_backup_from_a_clock_that_was_ahead_is_not_the_newest() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    take_at(&site, "+1d");
    let newest = site.take(&site.source, "");
    site.note(&site.source, "later");
    site.with_clock("+400d", "expire --keep-within 1h").exits(0);
    assert_eq!(site.ids().len(), 2);
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [newest]);
}

#[test]
fn a_backup_from_a_clock_that_was_behind_is_not_used_for_an_earlier_target() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    take_at(&site, "-5m");
    Site::commit(&site.source, "wanted");
    let time = Site::now(&site.source);
    site.source.sql("DELETE FROM log");
    let late = take_at(&site, "-5m");
    site.note(&site.source, "later");
    assert_eq!(Site::notes(&site.restore(&format!("latest --target-time {time}"))), "wanted");
    site.run(&format!("restore {late} -o x --target-time {time}")).fails("after the target");
}

#[test]
fn the_end_of_a_window_is_reached_on_a_quiet_server() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        site.take(&site.source, "");
        Site::commit(&site.source, "last");
        site.source.sql("SELECT pg_sleep(0.1); CHECKPOINT");
        site.switch(&site.source);
        let listed = site.json("list");
        let end = listed["windows"][0]["to"].as_str().unwrap();
        assert_eq!(Site::notes(&site.restore(&format!("latest --target-time {end}"))), "last");
    }
}

#[test]
fn a_target_time_means_the_same_in_each_spelling_or_gets_a_message_that_offers_some() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let restore = |time: &str| {
        let mut command = site.command("restore latest -n -o x --target-time");
        Run::of(time, command.arg(time).output().unwrap())
    };
    for time in [
        "2099-12-24 18:00:00 CET",
        "2099-12-24 18:00 Europe/Paris",
        "2099-12-24T18:00:00+01:00",
        "2099-12-24 18:00:00+01",
        "2099-12-24 17:00:00 UTC",
        "@4101814800",
    ] {
        restore(time).exits(3).says("2099-12-24 17:00:00");
    }
    restore("2099-12-24 18:00 Europe/Paris").says("18:00:00+01:00");
    restore("2025-10-26 02:30 Europe/Paris").exits(2).says("+02").says("+01");
    restore("2099-12-24 18:00").exits(2).says("UTC");
}
