//! `check` for monitoring, and the drills that it tells of.

use std::collections::BTreeMap;
use std::fs;

use testkit::Postgres;

use crate::support::{Runner, Site};

/// By name and labels. Each metric has to come once, after its help and its type.
fn samples(text: &str) -> BTreeMap<String, f64> {
    let mut all = BTreeMap::new();
    for family in text.split("# HELP ").skip(1) {
        let (name, mut lines) = (family.split(' ').next().unwrap(), family.lines().skip(1));
        assert_eq!(lines.next(), Some(&*format!("# TYPE {name} gauge")));
        assert!(
            include_str!("../../docs/reference/monitoring.md").contains(&format!("`{name}`")),
            "{name}"
        );
        for (series, value) in lines.map(|line| line.rsplit_once(' ').unwrap()) {
            assert!(
                series.starts_with(&format!("{name}{{")) && series.ends_with("\"}"),
                "{series}"
            );
            assert_eq!(
                all.insert(series["pbackup_".len()..].to_owned(), value.parse().unwrap()),
                None
            );
        }
    }
    all
}

#[test]
fn every_cluster_has_its_metrics_even_if_its_check_fails() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut site = Site::new(&postgres);
    let text =
        "[cluster.main]\nrepo = 'a/pg'\n[cluster.\"a \\\"b\\\"\\\\\\n\"]\nrepo = 'nowhere'\n";
    fs::write(site.lab.path("pbackup.toml"), text).unwrap();
    site.lab.environment.push(("PBACKUP_CONFIG", "pbackup.toml".into()));
    site.run("check --max-wal-age 1h").exits(1).says("no WAL has arrived");
    let full = site.json(&crate::support::Lab::take_line(&site.source, "--parity 1"));
    site.take(&site.source, "-i latest --parity 1");
    site.note(&site.source, "row");
    site.ok("verify");
    site.run("drill latest --bindir /nowhere").exits(1);

    let run = site.run("check --all --prometheus").exits(1).says("nowhere");
    let all = samples(&run.out);
    let of_main = |name: &str, label: &str| all[&format!("{name}{{cluster=\"main\"{label}}}")];
    assert_eq!(all[r#"check_ok{cluster="a \"b\"\\\n"}"#], 0.0);
    for (name, value) in [
        ("check_ok", 1),
        ("backups", 2),
        ("survivable_losses", 1),
        ("verify_ok", 1),
        ("drill_ok", 0),
    ] {
        assert_eq!(of_main(name, ""), f64::from(value), "{name}");
    }
    assert_eq!(
        of_main("backup_stored_bytes", ",kind=\"full\""),
        full["stored_bytes"].as_f64().unwrap()
    );
    assert!(
        of_main("backup_age_seconds", ",kind=\"full\"")
            > of_main("backup_age_seconds", ",kind=\"any\"")
    );
    assert!(
        of_main("window_start_timestamp_seconds", "") < of_main("window_end_timestamp_seconds", "")
    );
    assert_eq!(of_main("window_end_timestamp_seconds", ""), of_main("wal_timestamp_seconds", ""));
    assert!(of_main("member_free_bytes", &format!(",member={:?}", site.lab.path("b/pg"))) > 1e6);

    let clusters = site.run("check --all --json").exits(1).json()["clusters"].clone();
    assert!(clusters[0]["status"] == "ok" && clusters[1]["status"] == "failed", "{clusters}");
    site.run("check --all --repo a/pg").exits(2);
    assert_eq!(
        samples(&site.run("check --repo nowhere --prometheus").exits(1).out)["check_ok{cluster=\"nowhere\"}"],
        0.0
    );
    site.ok("check --max-wal-age 1h");
    site.with_clock("+2h", "check --max-wal-age 1h").exits(1).says("the newest WAL is 2");
}

#[test]
fn a_drill_goes_through_the_archive_and_runs_the_users_checks() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.source.sql("CREATE DATABASE shop");
    site.take(&site.source, "");
    site.note(&site.source, "one");
    let time = Site::now(&site.source);
    let last = site.note(&site.source, "two");
    let drill = |flags: &str, sql: &[u8]| {
        fs::write(site.lab.path("checks.sql"), sql).unwrap();
        site.run(&format!(
            "drill latest --bindir {} --sql checks.sql {flags}",
            postgres.bindir().display()
        ))
    };
    let notes = b"SELECT '<' || coalesce(string_agg(note, ' '), '') || '>' FROM log";
    drill("", notes).exits(0).says("<>");
    drill(&format!("--target-time {time}"), notes).exits(0).says("<one>");
    drill(
        "--target-end",
        &[b"\xEF\xBB\xBF", &notes[..], b";\r\n\\c shop\r\nSELECT current_database()"].concat(),
    )
    .exits(0)
    .says("<one two>")
    .says("shop");
    drill("--database shop", b"SELECT count(*) > 0 FROM pg_class WHERE false")
        .exits(1)
        .says("has given false");
    drill("", b"SELECT 1;\nSELECT * FROM orders;\nSELECT 2")
        .exits(1)
        .says("checks.sql:2")
        .says("orders");
    drill("", b"SELECT max(n) > 0 FROM log").exits(1).says("has given null");
    drill("", b"SELECT true, false").exits(1).says("has given false");
    drill(
        "",
        b"-- by hand, use \\x here\nSELECT true, 'a' !~ '[\\f\\r]'; SELECT '\\x'::bytea, false",
    )
    .exits(0);
    for restyled in [
        &b"\\x on\nSELECT false"[..],
        br"SELECT false\gx",
        br"SELECT false \g (expanded=on)",
        br"\pset null ''",
        br#"SELECT false AS "it's" \gx"#,
        b"SELECT 'a\nb' = 'c' \\gx",
    ] {
        drill("", restyled).exits(2).says("how psql shows rows");
    }
    drill("", b"\n").exits(2).says("empty");
    drill("", b"S\0E\0").exits(2).says("UTF-8");
    drill("--target-name never", notes).exits(1);
    site.stored(&last).iter().for_each(|copy| crate::support::flip(copy, 20));
    drill("--target-end", notes).exits(1).says("damaged");
}
