//! The keys of `--json`, which programs rely on.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use testkit::Postgres;

use crate::manual::commands;
use crate::support::{Mounted, Receiver, Runner, Site, has_fuse};

/// Notes the type of each key, at any depth.
fn collect(value: &Value, types: &mut BTreeMap<String, BTreeSet<&'static str>>) {
    value.as_array().into_iter().flatten().for_each(|item| collect(item, types));
    for (key, value) in value.as_object().into_iter().flatten() {
        let kind = match value {
            Value::Null => None,
            Value::Bool(_) => Some("truth"),
            Value::Number(_) => Some("number"),
            Value::String(_) => Some("text"),
            Value::Array(items) => {
                items.first().map(|item| if item.is_object() { "objects" } else { "texts" })
            }
            Value::Object(_) => Some("object"),
        };
        types.entry(key.clone()).or_default().extend(kind);
        collect(value, types);
    }
}

#[test]
fn a_key_has_one_type_in_every_command_and_is_documented() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    let segment = site.note(&site.source, "between");
    let (source, bindir) = (site.source.data_dir().display(), postgres.bindir().display());
    let lines = [
        format!("take {source} -U postgres -N -i latest"),
        "verify".into(),
        "restore latest -N -o restored".into(),
        "combine latest -N -F striped -o combined".into(),
        "info latest".into(),
        "init far".into(),
        "list".into(),
        "find".into(),
        "check --mend".into(),
        "copy --to far".into(),
        "repair --from far".into(),
        "init --upgrade a/pg".into(),
        "hold latest --until 1d".into(),
        "expire --keep-full 1".into(),
        format!("setup {source} -U postgres --repo a/pg --config pbackup.toml"),
        "check --all --config pbackup.toml".into(),
        format!("drill latest --bindir {bindir} --sql checks.sql"),
        format!("open latest --bindir {bindir}"),
        format!("wal-get {segment} {segment}"),
        format!("wal-push {segment}"),
        format!("prefetch {source}"),
        "probe a --time 10ms --space 1M".into(),
        "completions bash".into(),
        "man".into(),
    ];
    std::fs::write(site.lab.path("checks.sql"), "SELECT 1").unwrap();
    let mut types = BTreeMap::new();
    collect(&Receiver::start(&site, &[&site.source], "--json").stop().json(), &mut types);
    for line in &lines {
        let object = site.json(line);
        for key in ["version", "pbackup_version", "status", "warnings", "error", "seconds"] {
            assert!(object.get(key).is_some(), "{line} lacks {key}");
        }
        collect(&object, &mut types);
    }
    if has_fuse() {
        let mounted = Mounted::new(&site.as_ourselves(), "latest shown --into real");
        collect(&mounted.report, &mut types);
    }
    let names =
        lines.iter().map(|line| line.split(' ').next().unwrap()).chain(["mount", "wal-receive"]);
    let run: BTreeSet<_> = names.map(String::from).collect();
    assert_eq!(run, commands(&site.lab).into_iter().collect());

    let page = [
        include_str!("../../docs/reference/json.md"),
        include_str!("../../docs/reference/find.md"),
    ]
    .concat();
    types.retain(|key, types| types.len() > 1 || !page.contains(&format!("`{key}`")));
    assert_eq!(types, BTreeMap::new());
}
