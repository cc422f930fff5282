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
        "The source is DIR, and the output is -o: pbackup take DIR -o OUTPUT",
    ),
    (
        &["-R", "--write-recovery-conf"],
        "`pbackup restore --standby --primary-conninfo …` writes standby.signal and the settings.",
    ),
    (
        &["-t", "--target"],
        "pbackup writes on the host where it runs, so name the directories with -o.",
    ),
    (&["--waldir"], "After a restore, move pg_wal, and leave a link in its place."),
    (
        &["-S", "--slot", "-C", "--create-slot", "--no-slot"],
        "pbackup always uses a temporary slot of its own. Create a standby's slot with SQL.",
    ),
    (&["-s", "--status-interval"], "pbackup reports after each segment of WAL, so leave it out."),
    (
        &["-n", "--no-clean"],
        "A failed backup is always removed, so that none is mistaken for whole.",
    ),
    (
        &["--no-manifest"],
        "The manifest commits a backup. --manifest-checksums NONE makes it small.",
    ),
    (&["--manifest-force-encode"], "Names are encoded where they have to be, so leave it out."),
    (&["--no-estimate-size"], "The size comes with the list of files at no cost, so leave it out."),
    (
        &["--type"],
        "A backup is full by default. -i latest makes it incremental, and -i latest-full differential.",
    ),
];

const OF_RESTORE: &[Advice] = &[
    (&["-D", "--pgdata", "--pg1-path"], "Name the directory to write with -o."),
    (
        &["--type", "--target"],
        "Use --target-time, --target-lsn, --target-name, --target-xid, --target-immediate or --standby.",
    ),
    (
        &["--db-include", "--db-exclude"],
        "--database NAME restores only that database. For one table, use `pbackup open`.",
    ),
    (&["--force"], "--delta changes a directory that has files."),
];

const OF_ANY: &[Advice] = &[
    (
        &["--stanza", "--repo1-path"],
        "A repository holds one cluster, so name it with --repo, or with --cluster.",
    ),
    (&["--process-max"], "Here, use -j."),
];

pub fn command(name: &str) -> Option<String> {
    Some(format!(
        "pbackup has no command {name}\nhint: Here, use `pbackup {}`.",
        find(COMMANDS, name)?
    ))
}

pub fn flag(command: &str, flag: &str) -> Option<String> {
    let own = match command {
        "take" => OF_TAKE,
        "restore" => OF_RESTORE,
        _ => &[],
    };
    Some(format!("pbackup has no {flag}\nhint: {}", find(own, flag).or(find(OF_ANY, flag))?))
}

fn find(table: &[Advice], word: &str) -> Option<&'static str> {
    table.iter().find(|(words, _)| words.contains(&word)).map(|(_, advice)| *advice)
}
