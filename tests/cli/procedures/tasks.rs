//! The routine tasks.

use testkit::Postgres;

use super::{DebianHost, Page};

const KEY: &str = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";
const NEXT_KEY: &str = "age1lggyhqrw2nlhcxprm67z43rta597azn8gknawjehu9d9dl0jq3yqqvfafg";

/// Takes the first step of a page, which makes the key that stands as `example`.
fn make_key<'a>(host: &'a DebianHost, name: &str, example: &str) -> (Page<'a>, String) {
    let mut page = Page::open(host, name);
    let key = page.run().trim().strip_prefix("Public key: ").unwrap().to_owned();
    page.put(example, &key);
    (page, key)
}

/// tests/install takes the steps before.
#[test]
fn an_installed_pbackup_says_its_version() {
    let host = DebianHost::bare();
    let mut page = Page::open(&host, "tasks/install.md");
    page.skip_to("## Did it work?");
    assert!(include_str!("../../../docs/tasks/install.md").contains(&page.run()));
}

#[test]
fn a_cluster_is_set_up_backed_up_checked_and_held() {
    let Some(host) = DebianHost::with_shop() else { return };
    let mut page = Page::open(&host, "tasks/set-up.md");
    page.run_until("## 3.");
    page.run_exiting(3);
    page.finish();
    Page::open(&host, "tasks/back-up.md").finish();
    Page::open(&host, "tasks/check.md").finish();

    let mut page = Page::open(&host, "tasks/keep.md");
    page.run_until("## Keep one");
    let held = page.run();
    page.put("20261223T020000Z-5f0c2a91c3d8", held.split(' ').next().unwrap());
    assert!(host.ok("sudo -u postgres pbackup list --cluster main").contains("held until"));
    page.finish();
    assert!(!host.ok("sudo -u postgres pbackup list --cluster main").contains("held until"));
    host.assert_restores_orders();
}

#[test]
fn so_is_one_by_hand() {
    let Some(host) = DebianHost::with_shop() else { return };
    Page::open(&host, "tasks/set-up-by-hand.md").finish();
    let listed = host.ok("sudo -u postgres pbackup list --repo /mnt/a/pg");
    assert!(listed.contains(" full ") && listed.contains(" incr "), "{listed}");
}

#[test]
fn a_test_server_has_the_rows_and_a_new_disk_gets_the_next_backup() {
    let Some(host) = DebianHost::set_up() else { return };
    let mut page = Page::open(&host, "tasks/test-server.md");
    page.run_until("## Did it work?");
    page.repeat();
    assert_eq!(
        host.ok("sudo -u postgres psql -XAt -p 5433 shop -c 'SELECT count(*) FROM orders'"),
        "900"
    );
    page.finish();

    Page::open(&host, "tasks/add-a-disk.md").finish();
    assert!(host.ok("sudo -u postgres pbackup take --cluster main").contains("/c/pg/backups/"));
    host.assert_restores_orders();
}

#[test]
fn after_a_change_of_keys_the_new_one_is_enough() {
    let Some(host) = DebianHost::set_up() else { return };
    let (page, old) = make_key(&host, "tasks/encrypt.md", KEY);
    page.finish();
    let (mut page, new) = make_key(&host, "tasks/change-a-key.md", NEXT_KEY);
    page.run_until("## When the old key can go");
    host.ok("sudo -u postgres pbackup expire --repo /mnt/a/pg --keep-full 1");
    page.finish();
    host.ok("sed -i 's|, \"/etc/pbackup-keys/2026.key\"||' /etc/pbackup.toml; rm /etc/pbackup-keys/2026.key");
    let listed = host.ok("sudo -u postgres pbackup list --cluster main");
    assert!(listed.contains(&new) && !listed.contains(&old), "{listed}");
    host.assert_restores_orders();

    // The proof fails while a host still archives to another key, although no backup has that one.
    host.ok(&format!("sed -i s/{new}/{old}/ /etc/pbackup.toml"));
    host.sql("DELETE FROM orders");
    host.ok("sudo -u postgres pbackup check --cluster main -d postgres");
    let mut page = Page::open(&host, "tasks/change-a-key.md");
    page.skip_to("## When the old key can go");
    assert!(page.run_exiting(1).contains("another key"));
}

#[test]
fn a_streamed_commit_outlives_its_server() {
    let Some(primary) = DebianHost::set_up() else { return };
    let second = primary.second();
    let name = "tasks/stream-wal.md";
    let (mut here, mut there) = (Page::open(&primary, name), Page::open(&second, name));
    here.run();
    there.skip_to("## 2.");
    there.put("db1", primary.path("run").to_str().unwrap());
    there.run();
    second.ok("sed -i /^source/d /etc/pbackup.toml");
    there.run();
    here.skip_to("## Did it work?");
    here.repeat();
    here.finish();
    crate::support::wait_until(|| {
        primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync"
    });
    primary.sql("DELETE FROM orders WHERE id > 7");
    primary.ok("sudo pg_ctlcluster 17 main stop -m immediate");
    let query = "psql -XAt shop -c 'SELECT count(*) FROM orders'";
    assert_eq!(second.ok(&format!("sudo pbackup open -q latest --cluster main -- {query}")), "7");
}

#[test]
fn an_upgraded_cluster_gets_a_repository_of_its_own() {
    let Some((postgres, host)) = Postgres::newest().zip(DebianHost::set_up()) else { return };
    let mut page = Page::open(&host, "tasks/major-upgrade.md");
    page.run();
    let bin = postgres.bindir().display();
    let checksums = if postgres.major() >= 18 { "--no-data-checksums" } else { "" };
    // The installation's path must not be taken for one of the manual's.
    let upgrade = host.real(&format!(
        "sudo pg_ctlcluster 17 main stop; new=/var/lib/postgresql/18/main
         sudo -u postgres BIN/initdb -D $new --no-sync --wal-segsize=1 {checksums}
         sudo -u postgres BIN/pg_upgrade -N -b /usr/lib/postgresql/17/bin -B BIN -D $new -s $PGHOST -d /etc/postgresql/17/main
         sudo -u postgres cp /var/lib/postgresql/17/main/postgresql.auto.conf $new
         sudo -u postgres BIN/pg_ctl -D $new -l /var/log/postgresql/new.log start -o \"-h '' -k $PGHOST\""
    ));
    host.shell(std::process::Command::new("bash"), &upgrade.replace("BIN", &bin.to_string()))
        .exits(0);
    page.finish();
    let query = "psql -XAt shop -c 'SELECT count(*) FROM orders'";
    let open = format!("sudo pbackup open -q latest --cluster main18 --bindir {bin} -- {query}");
    assert_eq!(host.shell(std::process::Command::new("bash"), &open).exits(0).out, "900\n");
}
