//! The cluster's entry in the configuration. The rest of the file stays as it was written.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use engine::internal::setup::{RepositoryPlan, ServerPlan, SetupOptions};
use engine::{Result, error, fail};
use nix::unistd::{AccessFlags, access};
use toml_edit::{Array, DocumentMut, Item, Table, Value};

use super::account::Account;
use crate::args::config::{ClusterEntry, Configuration};
use crate::args::{Arguments, SetupArgs};
use crate::ui::units;

const BEST_COMPRESSION: &str = "zstd:level=1,columns";
const LISTS: [&str; 4] = ["repo", "encrypt-to", "identity", "storage"];

pub struct EntryPlan {
    pub path: PathBuf,
    /// That may be a link to `path`.
    given: PathBuf,
    name: String,
    /// Each key that gets a value.
    keys: Vec<(&'static str, Value)>,
    /// As the plan has found it.
    old: Option<ClusterEntry>,
    lacks_rule: bool,
}

impl EntryPlan {
    pub fn new(
        file: &Configuration,
        name: &str,
        (args, arguments): (&SetupArgs, &Arguments),
        options: &SetupOptions,
        (server, repository): (&ServerPlan, &RepositoryPlan),
        account: &Account,
    ) -> Result<Self> {
        let old = file.find(name).cloned().unwrap_or_default();
        require_same_cluster(file, name, options)?;
        let mut wanted = given_keys(args, arguments, options, server, account)?;
        wanted.retain(|(key, values)| !values.is_empty() && old.get(*key) != Some(values));
        let all = ClusterEntry::from_iter(file.defaults.clone().into_iter().chain(old.clone()));
        // The file's secret keys come to us without those that are kept elsewhere.
        let at_hand = Vec::from_iter(
            all.get("identity").into_iter().flatten().filter(|it| Path::new(it).exists()).cloned(),
        );
        wanted.retain(|(key, values)| *key != "identity" || *values != at_hand);
        let has_rule = all.keys().any(|key| key.starts_with("keep-"));
        // What the user has taken out stays out, and backups that are there are not ours to expire.
        let is_new = file.find(name).is_none();
        let usual = [
            ("compress", BEST_COMPRESSION, true),
            ("wal-compress", BEST_COMPRESSION, repository.is_upgraded),
            ("incremental", "latest", true),
            ("full-every", "7d", true),
            ("keep-within", "14d", !has_rule && !repository.has_backups),
            ("max-age", "26h", true),
        ];
        let usual =
            usual.into_iter().filter(|(key, _, fits)| is_new && *fits && !all.contains_key(*key));
        wanted.extend(usual.map(|(key, value, _)| (key, vec![value.into()])));
        let keys =
            Vec::from_iter(wanted.into_iter().map(|(key, values)| (key, to_value(key, values))));
        Configuration::parse(
            file.path.clone(),
            edited(&file.text, name, &keys),
            &Arguments::command(),
        )?;
        // The file may be a link.
        let path = fs::canonicalize(&file.path).unwrap_or(file.path.clone());
        if !keys.is_empty()
            && !args.dry_run
            && access(path.parent().unwrap_or(&path), AccessFlags::W_OK).is_err()
        {
            fail!(
                Refused,
                "cannot write {path:?}\nhint: Run setup as root, or name another file with --config."
            );
        }
        let lacks_rule = !has_rule && keys.iter().all(|(key, _)| !key.starts_with("keep-"));
        Ok(Self {
            path,
            given: file.path.clone(),
            name: name.into(),
            keys,
            old: file.find(name).cloned(),
            lacks_rule,
        })
    }

    pub fn changes(&self) -> Option<String> {
        let keys = Vec::from_iter(self.keys.iter().map(|(key, value)| format!("{key} = {value}")));
        (!keys.is_empty()).then(|| {
            format!(
                "write in {}, for the cluster {}: {}",
                units::path(&self.path),
                self.name,
                keys.join(", ")
            )
        })
    }

    pub fn next_step(&self) -> Option<(String, Vec<String>)> {
        let text = format!(
            "No rule says which backups to keep, so the nightly expire fails. Add one to the cluster in {}, such as:",
            units::path(&self.path)
        );
        self.lacks_rule.then(|| (text, vec!["keep-within = \"14d\"".into()]))
    }

    /// At one stroke, since every `wal-push` of the host reads it.
    pub fn write(&self) -> Result<()> {
        if self.keys.is_empty() {
            return Ok(());
        }
        let (path, folder) = (&self.path, self.path.parent().unwrap_or(&self.path));
        let write = || {
            let directory = fs::File::open(folder)?;
            directory.lock()?;
            // Another cluster may have been set up meanwhile.
            let file = Configuration::read(Some(&self.given), true, &Arguments::command()).ok();
            let Some(file) = file.filter(|it| it.find(&self.name) == self.old.as_ref()) else {
                return Err(std::io::Error::other("it has changed meanwhile, so run setup again"));
            };
            let (old, mut staged) =
                (fs::metadata(path).ok(), tempfile::NamedTempFile::new_in(folder)?);
            staged.write_all(edited(&file.text, &self.name, &self.keys).as_bytes())?;
            if let Some(old) = &old {
                fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            }
            staged.as_file().set_permissions(
                old.map_or(Permissions::from_mode(0o644), |old| old.permissions()),
            )?;
            staged.as_file().sync_all()?;
            staged.persist(path)?;
            directory.sync_all()
        };
        write().map_err(|why| error!(Io, "could not write {path:?}: {why}"))
    }
}

fn require_same_cluster(file: &Configuration, name: &str, options: &SetupOptions) -> Result<()> {
    let real = |path: &Path| fs::canonicalize(path).unwrap_or(path.into());
    let is_source = |it: &String| real(it.as_ref()) == real(&options.directory);
    let is_member =
        |it: &String| options.members.iter().any(|member| real(member) == real(it.as_ref()));
    for (other, entry) in &file.clusters {
        let [source, repo] =
            ["source", "repo"].map(|key| entry.get(key).filter(|it| !it.is_empty()));
        let fits =
            [source.map(|it| it.iter().any(is_source)), repo.map(|it| it.iter().any(is_member))];
        if other == name && fits.contains(&Some(false)) {
            fail!(
                Refused,
                "{:?} has the cluster {name:?} already, with another source or repository\nhint: Give another name with --cluster, or change that entry.",
                file.path
            );
        } else if other != name && fits[1] == Some(true) {
            fail!(
                Refused,
                "that repository is for the cluster {other:?} in {:?}\nhint: Give --cluster {other}, or another repository.",
                file.path
            );
        }
    }
    Ok(())
}

/// What the command line has said, as far as later commands need it.
fn given_keys(
    args: &SetupArgs,
    arguments: &Arguments,
    options: &SetupOptions,
    server: &ServerPlan,
    account: &Account,
) -> Result<Vec<(&'static str, Vec<String>)>> {
    let texts = |paths: &[PathBuf]| {
        let text = |path: &PathBuf| {
            path.to_str().map(String::from).ok_or_else(|| {
                error!(Refused, "{path:?} is not UTF-8, as the configuration has to be")
            })
        };
        paths.iter().map(text).collect::<Result<Vec<_>>>()
    };
    let connect = &args.connect;
    let has_password = |text: &&String| {
        text.contains("password")
            || text.split_once('@').is_some_and(|(user, _)| user.matches(':').count() > 1)
    };
    if connect.password || connect.dbname.as_ref().filter(has_password).is_some() {
        fail!(
            Usage,
            "the timers cannot be given a password, and anybody may read the configuration\nhint: Put it into ~{}/.pgpass.",
            account.name
        );
    }
    let keys: Vec<_> =
        arguments.identity.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    let port = server.port.map(|port| port.to_string());
    Ok(vec![
        ("source", texts(std::slice::from_ref(&options.directory))?),
        ("repo", texts(&options.members)?),
        ("host", Vec::from_iter(connect.host.clone().filter(|_| connect.host != server.host))),
        ("port", Vec::from_iter(connect.port.clone().filter(|_| connect.port != port))),
        ("dbname", Vec::from_iter(connect.dbname.clone())),
        ("username", Vec::from_iter((server.role != account.name).then(|| server.role.clone()))),
        ("copies", Vec::from_iter(args.copies.map(|count| count.to_string()))),
        ("parity", Vec::from_iter(args.parity.map(|count| count.to_string()))),
        ("encrypt-to", args.encryption.recipients.iter().map(ToString::to_string).collect()),
        ("identity", texts(&keys)?),
        (
            "storage",
            crate::args::storage::settings(&arguments.storage)?
                .iter()
                .map(ToString::to_string)
                .fold(Vec::new(), once),
        ),
    ])
}

/// A flag that is given again comes beside the entry's own.
fn once(mut all: Vec<String>, next: String) -> Vec<String> {
    all.retain(|earlier| *earlier != next);
    all.push(next);
    all
}

fn to_value(key: &str, mut values: Vec<String>) -> Value {
    match values[0].parse::<i64>() {
        _ if LISTS.contains(&key) => Array::from_iter(values).into(),
        Ok(number) if ["copies", "parity", "port"].contains(&key) => number.into(),
        _ => values.swap_remove(0).into(),
    }
}

fn edited(text: &str, name: &str, keys: &[(&str, Value)]) -> String {
    let mut document: DocumentMut = text.parse().expect("it was read before");
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let clusters = document.entry("cluster").or_insert(implicit.into());
    let new = if clusters.is_table() {
        Item::from(Table::new())
    } else {
        toml_edit::InlineTable::new().into()
    };
    let clusters = clusters.as_table_like_mut().expect("it was read before");
    let entry =
        clusters.entry(name).or_insert(new).as_table_like_mut().expect("it was read before");
    for (key, value) in keys {
        let other_way = match *key {
            "copies" => "parity",
            "parity" => "copies",
            _ => key,
        };
        let names = Vec::from_iter(entry.iter().map(|(written, _)| written.to_owned()));
        let is_replaced = |written: &&String| {
            written != key
                && [*key, other_way].contains(&&*written.to_ascii_lowercase().replace('_', "-"))
        };
        names.iter().filter(is_replaced).for_each(|written| _ = entry.remove(written));
        *entry.entry(key).or_insert(Item::None) = value.clone().into();
    }
    document.to_string()
}
