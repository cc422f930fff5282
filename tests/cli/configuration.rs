//! The configuration file.

use std::fs;

use serde_json::json;
use testkit::Postgres;

use crate::support::{Lab, Runner, Site, Tree, sample_tree};

fn lab_with(text: &str) -> Lab {
    let mut lab = Lab::new();
    sample_tree(&lab.path("source"));
    fs::create_dir(lab.path("etc")).unwrap();
    fs::write(lab.path("etc/pbackup.toml"), text).unwrap();
    lab.environment.push(("PBACKUP_CONFIG", "etc/pbackup.toml".into()));
    ["init a b", "init other"].iter().for_each(|line| _ = lab.ok(line));
    lab
}

const TEXT: &str = r#"
[defaults]
compress = "lz4"
label = "nightly"
no-sync = true

[cluster.main]
source = "../source"
repo = ["../a", "../b"]
compress = "zstd:1"
incremental = "latest"
full-every = "7d"
copies = 2
keep-full = 1
slot = "receiver"

[cluster.bare]
source = "../source"
"#;

#[test]
fn the_command_line_wins_and_then_the_entry_the_environment_and_the_defaults() {
    let mut lab = lab_with(TEXT);
    lab.environment.push(("PBACKUP_REPO", "other".into()));
    let told = |line: &str| {
        let taken = lab.json(line);
        json!([taken["compression"], taken["label"], taken["incremental"], taken["copies"]])
    };
    assert_eq!(told("take --cluster main"), json!(["zstd:1", "nightly", false, 2]));
    assert_eq!(
        told("--cluster main take -Z none -l mine --parity 1"),
        json!(["none", "mine", true, 1])
    );
    assert_eq!(told("take --cluster=main --full -z"), json!(["gzip:6", "nightly", false, 2]));
    assert_eq!(told("take --cluster main -o loose"), json!(["zstd:1", "nightly", false, 1]));
    assert_eq!(lab.json("list")["backups"], json!([]));
    assert_eq!(told("take --cluster bare"), json!(["lz4", "nightly", false, 1]));
    assert_eq!(told("take source"), json!(["zstd:3", "pbackup", false, 1]));
    assert_eq!(lab.json("list")["backups"].as_array().unwrap().len(), 2);

    lab.environment.push(("PBACKUP_CLUSTER", "main".into()));
    for (index, line) in ["restore latest", "restore ./loose", "combine latest"].iter().enumerate()
    {
        lab.ok(&format!("{line} -o out{index}"));
        Tree::of(lab.path(format!("out{index}")))
            .assert_equals(&Tree::of(lab.path("source")), line);
    }
    let second = lab.json("list")["backups"][1]["id"].clone();
    assert_eq!(
        lab.json(&format!("expire {}", second.as_str().unwrap()))["removed"],
        json!([second])
    );
    assert_eq!(lab.json("expire")["kept"].as_array().unwrap().len(), 1);
}

#[test]
fn its_ordinary_spellings_mean_the_same() {
    let lab = lab_with(TEXT);
    for text in [
        format!("\u{feff}{TEXT}"),
        TEXT.replace('\n', "\r\n"),
        TEXT.trim().replace('"', "'").replace(" = ", "\t=\t"),
        TEXT.replace("full-every", "Full_Every")
            .replace("= 2", "= \"2\"  # two")
            .replace("true", "\"on\""),
        "cluster.main = { source = '../source', repo = '../a', copies = 2, compress = 'zstd:1' }"
            .into(),
    ] {
        fs::write(lab.path("etc/pbackup.toml"), &text).unwrap();
        let taken = lab.json("take --cluster main");
        assert_eq!(
            (&taken["copies"], &taken["compression"]),
            (&json!(2), &json!("zstd:1")),
            "{text}"
        );
    }
}

#[test]
fn a_fault_is_named_with_its_line_and_touches_only_commands_that_ask_for_a_cluster() {
    let lab = lab_with(TEXT);
    lab.run("list --cluster mian").exits(2).says("pbackup.toml").says("\"main\", \"bare\"");
    lab.run("list --cluster main --config none").exits(2).says("could not read");
    for (line, why) in [
        ("keep-montly = 12", "nearest is keep-monthly"),
        ("keep-within = 14", "with a unit"),
        ("keep-within = 14d", "in quotes"),
        ("keep-daily = -1", "whole number"),
        ("label = ['a', 'b']", "one value"),
        ("checkpoint = 'quick'", "fast, spread"),
        ("resume = 'perhaps'", "true or false"),
        ("repo = '~/pg'", "whole path"),
        ("Source = '/x'", "twice"),
        ("cluster = 'main'", "no key"),
        ("encrypt-to = 'AGE-SECRET-KEY-1SESAME'", "encrypt-to"),
        ("dbname = \"password=SESAME", "line 19"),
        ("storage = 's3://b,secret=SESAME'", "unknown"),
        ("[clusters.x]", "known section"),
    ] {
        fs::write(lab.path("etc/pbackup.toml"), format!("{TEXT}{line}\n")).unwrap();
        let run = lab
            .run("list --cluster main")
            .exits(2)
            .says("line 19 of")
            .says("pbackup.toml")
            .says(why);
        assert!(!run.log.contains("SESAME"), "{run:?}");
        lab.run("wal-get --cluster main --standby 000000010000000000000001 x").exits(126);
        lab.run("check --all").exits(2);
        lab.ok("list --repo a");
    }
    let wide: Vec<_> =
        format!("\u{feff}{TEXT}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(lab.path("etc/pbackup.toml"), wide).unwrap();
    lab.run("list --cluster main").exits(2).says("not UTF-8");
}

#[test]
fn a_server_names_only_its_cluster_so_members_and_keys_change_in_one_place() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut site = Site::without_repository(&postgres);
    let (source, file) = (site.source.data_dir().display(), site.lab.path("it's 100%.toml"));
    let write = |site: &Site, members: &str, key: &str| {
        let recipient = site.lab.key(key);
        let text = format!(
            "[cluster.main]\nsource = '{source}'\nusername = 'postgres'\nrepo = [{members}]\nencrypt-to = '{recipient}'\nidentity = ['old', '{key}']"
        );
        fs::write(&file, text).unwrap();
    };
    write(&site, "'a/pg'", "old");
    site.lab.environment.push(("PBACKUP_CONFIG", file.display().to_string()));
    site.ok("init a/pg");
    let flags =
        format!("--config \"{}\" --cluster main", file.display().to_string().replace('%', "%%"));
    site.source.set("archive_command", format!("{} wal-push {flags} %p", site.program().display()));
    site.source.reload();
    site.ok("take --cluster main");
    site.note(&site.source, "one");
    assert_eq!(site.ok("restore latest --cluster main --replace -N -o restored").log, "");
    let settings = fs::read_to_string(site.lab.path("restored/postgresql.auto.conf")).unwrap();
    assert!(
        settings.contains("--cluster main")
            && !settings.contains("--repo")
            && !settings.contains("--identity"),
        "{settings}"
    );

    fs::rename(site.lab.path("a"), site.lab.path("moved")).unwrap();
    write(&site, "'moved/pg'", "new");
    site.note(&site.source, "two");
    site.source.stop();
    site.ok("check --cluster main");
    let restored = site.start("restored");
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(Site::notes(&restored), "one two");
}

#[test]
fn a_key_does_not_reach_a_command_for_which_it_means_something_else() {
    let mut lab = lab_with(&format!(
        "{TEXT}repo = '../nowhere'\nstandby = true\n[cluster.keyless]\nrepo = '../a'\nidentity = 'elsewhere'\n"
    ));
    lab.run("wal-get --cluster bare 000000010000000000000001 got").exits(126);
    lab.ok("take source --cluster keyless");
    lab.run("restore latest --cluster keyless -o restored").fails("elsewhere");
    lab = lab_with("[cluster.main]\ntarget-time = '2020-01-01'\n");
    lab.run("list --cluster main").exits(2).says("line 2").says("command line");
}
