//! The configuration file. Each key is a long flag, and reaches a command as more words of its line.
//!
//! - `keys` says which flags a key stands for, and checks its values.
//! - `serving` adds a cluster's keys to a command line.

mod keys;
pub mod serving;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::Command;
use engine::internal::NamedCluster;
use engine::{Error, Result, error, fail};
use toml_edit::{Document, Item, TableLike, Value};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// For each key in its usual spelling, its values. A flag that takes none has `true` or `false`.
pub type ClusterEntry = BTreeMap<String, Vec<String>>;

#[derive(Default)]
pub struct Configuration {
    /// Absolute.
    pub path: PathBuf,
    pub text: String,
    pub defaults: ClusterEntry,
    /// In the order of the file.
    pub clusters: Vec<(String, ClusterEntry)>,
}

impl Configuration {
    /// All of it is checked, whichever cluster is wanted. `definition` is that of the command line.
    pub fn read(path: Option<&Path>, may_be_absent: bool, definition: &Command) -> Result<Self> {
        let path = std::path::absolute(path.unwrap_or(NamedCluster::USUAL_FILE.as_ref()))?;
        let mut bytes = Vec::new();
        match std::fs::File::open(&path)
            .and_then(|it| it.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        {
            Err(why) if may_be_absent && why.kind() == io::ErrorKind::NotFound => {}
            Err(why) => fail!(
                Usage,
                "could not read the configuration {path:?}: {why}\nhint: `pbackup setup` writes it. --config or PBACKUP_CONFIG names another."
            ),
            Ok(read) if read as u64 > FILE_BYTES_MAX => {
                fail!(Usage, "the configuration {path:?} has more than {FILE_BYTES_MAX} bytes")
            }
            Ok(_) => {}
        }
        let text = String::from_utf8(bytes).map_err(|why| {
            let line = line_at(why.as_bytes(), why.utf8_error().valid_up_to());
            error!(Usage, "line {line} of {path:?} is not UTF-8\nhint: Save the file as UTF-8.")
        })?;
        Self::parse(path, text, definition)
    }

    pub fn parse(path: PathBuf, text: String, definition: &Command) -> Result<Self> {
        let mut own = Self { path, text, ..Self::default() };
        // Its own message would quote the line, which may hold a password.
        let document = Document::parse(own.text.clone()).map_err(|why| {
            own.fault(why.span(), &format!("{}\nhint: The file is TOML: put a text in quotes, as in keep-within = \"14d\".", why.message().replace('\n', ", ")))
        })?;
        for (name, item) in document.iter() {
            let place = document.key(name).and_then(|key| key.span());
            match (name, item.as_table_like()) {
                ("defaults", Some(table)) => own.defaults = own.entry(table, definition)?,
                ("cluster", Some(clusters)) => {
                    for (name, item) in clusters.iter() {
                        let place = clusters.key(name).and_then(|key| key.span());
                        let unnamed = || own.fault(place, "the cluster has no name\nhint: Write its heading as [cluster.NAME].");
                        let entry = own.entry(item.as_table_like().ok_or_else(unnamed)?, definition)?;
                        own.clusters.push((name.into(), entry));
                    }
                }
                _ => return Err(own.fault(place, &format!("{name:?} is not in a known section\nhint: Put each key below [defaults] or [cluster.NAME]."))),
            }
        }
        Ok(own)
    }

    pub fn find(&self, name: &str) -> Option<&ClusterEntry> {
        self.clusters.iter().find(|(other, _)| other == name).map(|(_, entry)| entry)
    }

    pub fn require(&self, name: &str) -> Result<&ClusterEntry> {
        self.find(name).ok_or_else(|| {
            let names = Vec::from_iter(self.clusters.iter().map(|(name, _)| format!("{name:?}")));
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            error!(Usage, "{:?} has no cluster {name:?}\ndetail: It has {known}.", self.path)
        })
    }

    fn entry(&self, table: &dyn TableLike, definition: &Command) -> Result<ClusterEntry> {
        let (mut entry, folder) = (ClusterEntry::new(), self.path.parent().unwrap_or(&self.path));
        for (written, item) in table.iter() {
            let fault =
                |why: String| self.fault(table.key(written).and_then(|key| key.span()), &why);
            let key = written.to_ascii_lowercase().replace('_', "-");
            let values = keys::check(&key, texts(item), folder, definition).map_err(fault)?;
            if entry.insert(key.clone(), values).is_some() {
                return Err(fault(format!("{key} is there twice, in two spellings")));
            }
        }
        Ok(entry)
    }

    fn fault(&self, place: Option<Range<usize>>, why: &str) -> Error {
        let line = line_at(self.text.as_bytes(), place.map_or(0, |place| place.start));
        error!(Usage, "line {line} of {:?}: {why}", self.path)
    }
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Gives nothing for a table, or a list of lists.
fn texts(item: &Item) -> Option<Vec<String>> {
    let text = |value: &Value| match value {
        Value::String(text) => Some(text.value().clone()),
        Value::Integer(number) => Some(number.value().to_string()),
        Value::Float(number) => Some(number.value().to_string()),
        Value::Boolean(truth) => Some(truth.value().to_string()),
        Value::Datetime(time) => Some(time.value().to_string()),
        Value::Array(_) | Value::InlineTable(_) => None,
    };
    match item.as_value()? {
        Value::Array(values) => values.iter().map(text).collect(),
        value => Some(vec![text(value)?]),
    }
}
