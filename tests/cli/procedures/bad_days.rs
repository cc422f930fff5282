//! The bad days.

use super::{DebianHost, FOUND, Page, found};
use crate::support::{flip, has_fuse};

/// The host is lost, but for its disk, which is now at /srv/old. A new one has the same paths.
fn replace_host(host: &DebianHost) {
    host.ok("echo \"work_mem = '77MB'\" >>/etc/postgresql/17/main/postgresql.conf
             sudo -u postgres pbackup take --cluster main");
    host.sql("DELETE FROM orders WHERE id > 800");
    host.ok("sudo pg_ctlcluster 17 main stop -m immediate
             mv /var/lib/postgresql/17/main /srv/old; rm -r /etc/postgresql/17/main");
    host.install_postgres();
}

/// Follows the page up to its last part, by the way that `way` begins.
fn revive<'a>(host: &'a DebianHost, way: &str) -> Page<'a> {
    let mut page = Page::open(host, "bad-days/dead-server.md");
    page.run_until("## 3.");
    page.skip_to(way);
    page.run();
    page.skip_to("## 4.");
    page.run();
    page.repeat();
    assert_eq!(host.sql("SELECT count(*), current_setting('work_mem') FROM orders"), "800|77MB");
    page.run();
    page
}

#[test]
fn a_dropped_table_and_overwritten_values_come_back() {
    let Some(host) = DebianHost::set_up() else { return };
    for (name, mistake) in [
        ("bad-days/dropped-table.md", "DROP TABLE orders"),
        ("bad-days/bad-update.md", "UPDATE orders SET price = 0"),
    ] {
        host.ok("sudo -u postgres pbackup take --cluster main");
        host.sql("UPDATE orders SET price = price + 1 WHERE id = 5");
        let before = host.orders();
        host.sql(mistake);
        let mut page = Page::open(&host, name);
        let output = page.run();
        page.put(FOUND, found(&output));
        page.finish();
        assert_eq!(host.orders(), before, "{name}");
    }
}

#[test]
fn a_cluster_goes_back_to_a_time_and_then_to_a_later_one() {
    let Some(host) = DebianHost::set_up() else { return };
    let moments = [1, 2].map(|id| {
        host.sql(&format!("UPDATE orders SET price = 0 WHERE id = {id}"));
        (host.orders(), host.sql("SELECT now()"))
    });
    host.sql("DELETE FROM orders");
    for ((orders, time), status) in moments.iter().zip([0, 3]) {
        let mut page = Page::open(&host, "bad-days/recover-to-a-time.md");
        page.put("2026-12-24 18:00+01", time);
        if status == 0 {
            page.run_until("## 2.")
        } else {
            page.skip_to("## 2.")
        }
        page.run();
        assert_eq!(page.run_exiting(status).contains("[abandoned-timeline]"), status == 3);
        page.run();
        page.repeat();
        assert_eq!(host.orders(), *orders);
        page.finish();
    }
    host.assert_restores_orders();
}

#[test]
fn a_dead_server_is_restored_with_its_last_commit_and_its_settings() {
    let Some(host) = DebianHost::set_up() else { return };
    replace_host(&host);
    revive(&host, "**Restore it.**");
    host.assert_restores_orders();
}

#[test]
fn or_it_is_mounted() {
    let Some(host) = has_fuse().then(DebianHost::set_up).flatten() else { return };
    replace_host(&host);
    let mut page = revive(&host, "**Or mount it**");
    page.repeat();
    page.finish();
    host.assert_restores_orders();
}

#[test]
fn the_off_site_copy_is_enough() {
    let Some(host) = DebianHost::set_up() else { return };
    Page::open(&host, "tasks/off-site.md").finish();
    replace_host(&host);
    host.ok("sudo -u postgres pbackup copy --cluster main --to /mnt/far/pg; rm -r /mnt/a /mnt/b");
    Page::open(&host, "bad-days/lost-repository.md").finish();
    revive(&host, "**Restore it.**");
    host.assert_restores_orders();
}

#[test]
fn a_replica_is_made_and_rebuilt_and_its_promotion_is_given_up() {
    let Some(primary) = DebianHost::set_up() else { return };
    primary.sql("CREATE ROLE replicator LOGIN REPLICATION");
    let replica = primary.second();
    for is_new in [true, false] {
        let mut page = Page::open(&replica, "bad-days/rebuild-a-replica.md");
        page.put("db1", primary.path("run").to_str().unwrap());
        page.run();
        let directory = "/var/lib/postgresql/17/main";
        replica.ok(&if is_new {
            format!("rm -r {directory}")
        } else {
            format!("rm -r {directory}/base/1")
        });
        page.run_until("## Did it work?");
        page.repeat();
        primary.sql("UPDATE orders SET price = price + 1");
        crate::support::wait_until(|| replica.orders() == primary.orders());
    }

    replica.sql("SELECT pg_promote(); DELETE FROM orders");
    replica.ok("sudo pg_ctlcluster 17 main stop");
    primary.sql("UPDATE orders SET price = price + 1");
    let check = primary.real("sudo -u postgres pbackup check --cluster main -d postgres");
    primary
        .shell(std::process::Command::new("bash"), &check)
        .exits(1)
        .says("more than one timeline");
    let mut page = Page::open(&primary, "bad-days/two-timelines.md");
    assert!(page.run().starts_with("1\n"));
    page.run_exiting(3);
    page.finish();
    primary.assert_restores_orders();
}

#[test]
fn damage_a_closed_folder_and_a_lost_disk_are_mended() {
    let Some(host) = DebianHost::set_up() else { return };
    let volume = host.ok("ls -S /mnt/*/pg/backups/*/volume-* | sed -n 1p");
    flip(volume, 5000);
    let mut page = Page::open(&host, "bad-days/damaged-backup.md");
    page.run_exiting(1);
    page.finish();

    let folder = "/mnt/b/pg/wal/0000000100000000";
    host.set_mode(folder, 0o500);
    host.sql("UPDATE orders SET price = 1; SELECT pg_switch_wal()");
    let mut page = Page::open(&host, "bad-days/archiving-stopped.md");
    page.repeat();
    host.set_mode(folder, 0o700);
    page.finish();

    host.ok("rm -r /mnt/b");
    let mut page = Page::open(&host, "bad-days/lost-disk.md");
    page.run_exiting(1);
    page.finish();
    host.ok("rm -r /mnt/a/pg/backups/*");
    host.ok("sudo -u postgres pbackup repair --cluster main");
    host.assert_restores_orders();
}
