//! The commands and flags of other tools, and what to use in their place.

type Advice = (&'static [&'static str], &'static str);

/// Of pgBackRest and WAL-G.
const COMMANDS: &[Advice] = &[
    (&["backup", "backup-push", "basebackup"], "take"),
    (&["backup-fetch", "recover"], "restore"),
    (&["backup-list", "ls"], "list"),
    (&["stanza-create"], "init"),
    (&["archive-push"], "wal-push"),
    (&["archive-get", "wal-fetch"], "wal-get"),
    (&["delete"], "expire"),
];

/// Of pg_basebackup, and then of pgBackRest.
const OF_TAKE: &[Advice] = &[
    (
        &["-D", "--pgdata", "--pg1-path"],
        "the source is DIR, the output is -o: pbackup take DIR -o OUTPUT",
    ),
    (
        &["-R", "--write-recovery-conf"],
        "`pbackup restore --standby --primary-conninfo …` writes standby.signal and the settings",
    ),
    (&["-t", "--target"], "pbackup writes where it runs; name the directories with -o"),
    (&["--waldir"], "move pg_wal of the restored directory, and leave a link in its place"),
    (
        &["-S", "--slot", "-C", "--create-slot", "--no-slot"],
        "pbackup always uses a temporary slot of its own; create a standby's slot with SQL",
    ),
    (&["-s", "--status-interval"], "pbackup reports after each segment of WAL; leave it out"),
    (
        &["-n", "--no-clean"],
        "a failed backup is always removed, so that none is mistaken for whole",
    ),
    (&["--no-manifest"], "the manifest commits a backup; --manifest-checksums NONE makes it small"),
    (&["--manifest-force-encode"], "names are encoded where they have to be; leave it out"),
    (&["--no-estimate-size"], "the size comes with the list of files, at no cost; leave it out"),
    (
        &["--type"],
        "a backup is full, or with -i latest incremental, or with -i latest-full differential",
    ),
];

const OF_RESTORE: &[Advice] = &[
    (&["-D", "--pgdata", "--pg1-path"], "name the directory to write with -o"),
    (
        &["--type", "--target"],
        "use --target-time, --target-lsn, --target-name, --target-xid, --target-immediate or --standby",
    ),
    (
        &["--db-include", "--db-exclude"],
        "a restore is of the whole cluster; use pg_dump on the restored copy",
    ),
    (&["--force"], "--delta changes a directory that has files"),
];

const OF_ANY: &[Advice] = &[
    (&["--stanza", "--repo1-path"], "a repository holds one cluster; name it with --repo"),
    (&["--process-max"], "use -j"),
];

pub fn command(name: &str) -> Option<String> {
    Some(format!("pbackup has no command {name}; use `pbackup {}`", find(COMMANDS, name)?))
}

pub fn flag(command: &str, flag: &str) -> Option<String> {
    let own = match command {
        "take" => OF_TAKE,
        "restore" => OF_RESTORE,
        _ => &[],
    };
    Some(format!("pbackup has no {flag}; {}", find(own, flag).or(find(OF_ANY, flag))?))
}

fn find(table: &[Advice], word: &str) -> Option<&'static str> {
    table.iter().find(|(words, _)| words.contains(&word)).map(|(_, advice)| *advice)
}
