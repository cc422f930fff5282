//! Ordinary mistakes. Each error says what happened, and what to do.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use testkit::Postgres;

use crate::support::{Lab, Run, Runner, Site, Tree};

#[test]
fn each_error_names_the_mistake_and_the_way_out() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut site = Site::new(&postgres);
    let id = site.take(&site.source, "-N");
    site.ok(&Lab::take_line(&site.source, "-N -o mon"));
    site.ok(&Lab::take_line(&site.source, "-N -o tue -o more -i mon"));
    site.ok(&Lab::take_line(
        &site.source,
        &format!("-N -o secret --encrypt-to {}", site.lab.key("key")),
    ));
    site.ok(&Lab::take_line(&site.source, "-N -o half -o lost"));
    site.lab.remove("lost");
    site.ok("restore ./tue -N -o restored");
    let again = site.ok("restore ./tue -N -o restored --delta");
    assert!(!again.log.contains("deletes"), "{again:?}");
    fs::create_dir(site.lab.path("closed")).unwrap();
    fs::set_permissions(site.lab.path("closed"), fs::Permissions::from_mode(0o500)).unwrap();
    site.lab.environment.push(("PGUSER", "postgres".into()));
    let before = Tree::of(site.lab.path("")).without(&["a", "b"]);

    let data = site.source.data_dir().to_str().unwrap();
    for (line, status, what, way_out) in [
        ("backup", 2, "no command backup", "pbackup take"),
        ("tkae", 2, "'tkae'", "'take'"),
        ("take -o out", 2, "name the data directory", "is PGDATA set?"),
        ("take DATA", 2, "name a directory to write", "-o"),
        ("take DATA out", 2, "one argument too many", "put -o before"),
        ("take DATA -D out", 2, "no -D", "the output is -o"),
        ("take DATA --stanza main", 2, "no --stanza", "--repo"),
        ("take DATA --type incr", 2, "no --type", "-i latest"),
        ("take DATA -o out -i latest", 2, "latest needs a repository", "--repo"),
        ("take DATA -o out --full-every 7", 2, "'7'", "7d"),
        ("take nowhere -o out", 1, "No such file", "check the path"),
        ("take DATA -o mon", 1, "not empty", "new or empty directory"),
        ("take DATA -o closed/out", 1, "Permission denied", "as the server's user"),
        ("take DATA -o a/pg", 1, "is a repository", "--repo"),
        ("take DATA -o out -p 1", 1, "could not back up the running server", "-p"),
        ("take DATA --repo mon", 1, "is no repository", "pbackup init"),
        ("take DATA -o out --encrypt-to key", 2, "--encrypt-to", "starts with age1"),
        ("verify DATA", 1, "is a data directory", "pbackup take"),
        ("verify mon/volume-0001.tar.zst", 1, "holds no backup", "give a directory"),
        ("verify half", 1, "was not found", "--search"),
        ("restore mon out", 2, "one argument too many", "put -o before"),
        ("restore latest -o out", 2, "latest needs a repository", "--repo"),
        ("restore ID -o out", 2, "needs a repository", "--repo"),
        ("restore a/pg -o out", 2, "is a repository", "as latest"),
        ("restore mon -o DATA", 1, "not empty", "--delta"),
        ("restore mon -o DATA --delta", 1, "a server is running", "stop it first"),
        ("restore secret -o out", 1, "is encrypted", "--identity"),
        ("restore 1999 --repo a/pg -o out", 1, "no complete backup", "pbackup list"),
        (
            "restore latest --repo a/pg -o out --target-time 2026-01-01T00:00",
            2,
            "--target-time",
            "UTC offset",
        ),
        (
            "restore latest --repo a/pg -o out --target-time 2001-01-01T00:00Z",
            1,
            "no backup ended before",
            "pbackup list",
        ),
        ("restore mon tue -o out", 2, "one argument too many", "only the newest"),
        ("restore --repo a/pg -o out", 2, "name a backup", "latest"),
        ("restore mon -o mon/out", 1, "lies inside", "somewhere else"),
        ("take DATA -o a/pg/backups/mine", 1, "lies inside", "somewhere else"),
        ("take DATA -o db2:/backups", 2, "another host", "Mount"),
        ("take postgresql:///postgres -o out", 2, "the data directory", "-d"),
        ("take -h", 2, "the server's host", "--help"),
        ("verify mon --repo a/pg", 1, "no complete backup", "./mon"),
        ("verify restored", 1, "no backup", "pbackup take"),
        ("expire --repo a/pg --keep-within 1m", 2, "'1m'", "90min"),
        ("combine tue mon -o out", 1, "comes before", "oldest first"),
        ("list", 2, "name the repository", "PBACKUP_REPO"),
        ("list a/pg", 2, "unexpected", "--repo a/pg"),
        ("expire --repo a/pg", 2, "say what to keep", "--keep-full"),
        ("expire --repo a/pg ID", 1, "cannot be expired", "Take a newer backup"),
        ("init a/pg", 1, "already", "--add-to"),
        ("copy --repo a/pg --to far", 1, "is no repository", "pbackup init"),
    ] {
        let line = line.replace("DATA", data).replace("ID", &id);
        let output = site.command(&line).env("PBACKUP_REPO", "").output().unwrap();
        let run = Run::of(&line, output);

        run.exits(status).says(what).says(way_out);
    }
    Tree::of(site.lab.path("")).without(&["a", "b"]).assert_equals(&before, "the lab");
}
