//! Restores of clusters whose parts lie elsewhere: behind links, in tablespaces, or in /etc.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres, give_to_server_user};

use crate::support::{Runner, Site, flip};

/// Moves a part of the stopped server into the lab, and leaves a link.
fn move_out(site: &Site, name: &str) {
    let (inside, outside) = (site.source.data_dir().join(name), site.lab.path(name));
    fs::rename(&inside, &outside).unwrap();
    symlink(outside, inside).unwrap();
}

fn is_link(server: &Cluster, name: &str) -> bool {
    server.data_dir().join(name).is_symlink()
}

fn create_tablespace(server: &Cluster, name: &str, location: &Path) {
    fs::create_dir_all(location).unwrap();
    give_to_server_user(location);
    server.sql(&format!(
        "CREATE TABLESPACE {name} LOCATION '{}'; CREATE TABLE {name} TABLESPACE {name} AS SELECT 1",
        location.display()
    ));
}

#[test]
fn a_replacement_gets_its_links_again_and_a_copy_gets_files() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, names) = (&site.source, ["pg_hba.conf", "postgresql.conf", "pg_wal"]);
    source.stop();
    names.iter().for_each(|name| move_out(&site, name));
    source.start();
    site.run(&crate::support::Lab::take_line(source, ""));
    site.note(source, "kept");

    let copy = site.restore("latest");
    assert_eq!(Site::notes(&copy), "kept");
    assert_eq!(names.map(|name| is_link(&copy, name)), [false; 3]);

    source.stop();
    fs::write(site.lab.path("pg_wal/notes"), "not the server's").unwrap();
    site.ok(&Site::over(source, "latest --replace"));
    assert!(site.lab.has("pg_wal/notes"));
    source.start();
    assert_eq!(Site::notes(source), "kept");
    assert_eq!(names.map(|name| is_link(source, name)), [true; 3]);

    // The first still has the directory of the WAL.
    source.stop();
    let other = site.restore("latest --replace");
    assert!(!is_link(&other, "pg_wal"));
    assert_eq!(Site::notes(&other), "kept");
}

#[test]
fn tablespaces_inside_one_another_or_inside_the_data_directory_go_back_there() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    create_tablespace(source, "a", &site.lab.path("outer"));
    create_tablespace(source, "b", &site.lab.path("outer/inner"));
    create_tablespace(source, "c", &source.data_dir().join("spaces/c"));
    site.take(source, "");
    site.note(source, "kept");
    let locations = "SELECT pg_tablespace_location(oid) FROM pg_tablespace ORDER BY oid";
    let state = || [source.contents(), source.sql(locations)];
    let before = state();
    assert_eq!(site.restore("latest --tablespace-dir spaces").contents(), before[0]);

    for is_lost in [false, true] {
        source.stop();
        if is_lost {
            site.lab.remove("outer");
            fs::remove_dir_all(source.data_dir()).unwrap();
        }
        site.ok(&Site::over(source, "latest --replace --original-tablespaces"));
        source.start();
        assert_eq!(state(), before);
        Site::wait_for_archiver(source);
    }
}

#[test]
fn the_directory_of_a_tablespace_that_replay_creates_is_made() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    create_tablespace(&site.source, "late", &site.lab.path("disk/late"));
    site.switch(&site.source);
    site.source.stop();
    site.lab.remove("disk");
    assert_eq!(site.restore("latest --original-tablespaces").sql("TABLE late"), "1");
}

#[test]
fn a_copy_of_a_debian_cluster_starts_beside_it_every_time() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.source.stop();
    let (data, etc) = (site.source.data_dir().display(), site.lab.path("etc"));
    let etc = etc.display();
    let start = format!("pg_ctl -D {etc} -l {etc}/log -w start");
    site.shell(&format!(
        r#"mkdir -p {etc}/conf.d; mv {data}/{{postgresql,pg_hba,pg_ident}}.conf {etc}
        echo "work_mem = '7MB'" >{etc}/conf.d/tuning.conf
        echo postgres >{etc}/admins; sed -i '1i local all @admins trust' {etc}/pg_hba.conf
        cat >>{etc}/postgresql.conf <<END
data_directory = '{data}'
hba_file = '{etc}/pg_hba.conf'
ident_file = '{etc}/pg_ident.conf'
external_pid_file = '{etc}/main.pid'
listen_addresses = ''
port = $PGPORT
unix_socket_directories = '$PGHOST'
include_dir = 'conf.d'
END
        {start}"#
    ));
    site.take(&site.source, "");
    for rows in ["first", "first second"] {
        site.note(&site.source, rows.rsplit(' ').next().unwrap());
        site.ok("restore latest -N --delta -o copy");
        let copy = site.start("copy");
        assert_eq!([Site::notes(&copy), copy.sql("SHOW work_mem")], [rows, "7MB"]);
        let paths = "SELECT name FROM pg_settings WHERE setting ~ ";
        assert_eq!(copy.sql(&format!("{paths} '^({etc}|{data})'")), "");
        copy.stop();
    }

    site.source.stop();
    site.ok(&Site::over(&site.source, "latest --replace"));
    site.shell(&start);
    site.source.wait_for("SELECT NOT pg_is_in_recovery()");
    site.note(&site.source, "third");
    assert_eq!(Site::notes(&site.restore("latest")), "first second third");

    // The host is lost, and the package makes the cluster's configuration anew.
    site.shell(&format!("pg_ctl -D {etc} stop; sed -i /^archive_/d {etc}/postgresql.conf"));
    site.run(&Site::over(&site.source, "latest --replace")).exits(3).says("saved-config");
}

#[test]
fn a_delta_that_was_cut_off_still_knows_the_link_to_the_wal() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    let id = site.take(source, "");
    site.note(source, "kept");
    source.stop();
    move_out(&site, "pg_wal");
    let line = Site::over(source, "latest --repo @a/pg --standby");
    let volume = site.lab.fullest_volume(&format!("a/pg/backups/{id} b/pg/backups/{id}"));
    flip(&volume, 100_000);
    site.run(&line).fails("damaged");
    assert!(!source.data_dir().join("pbackup-links").exists());
    flip(&volume, 100_000);
    for (operation, name) in [(Operation::Write, "backup_label"), (Operation::MakeLink, "pg_wal")] {
        let fail =
            move |call: Call<'_>| match call.operation == operation && call.path.ends_with(name) {
                true => Err(std::io::Error::from_raw_os_error(5)),
                false => Ok(()),
            };
        site.lab.run_with(&line, fail).exits(1);
    }
    site.ok(&line);
    assert!(is_link(source, "pg_wal") && !source.data_dir().join("pbackup-links").exists());
    source.start();
    source.wait_for("SELECT count(*) = 1 FROM log");
}
