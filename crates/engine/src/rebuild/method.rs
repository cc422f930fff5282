//! What the copy method that was asked for comes to, on these inputs and this filesystem.

use std::collections::HashSet;
use std::path::Path;

use blockio::copy::Attempt;
use compress::Codec;
use postgres::checksum::Algorithm;
use postgres::{BLOCK_BYTES, tablespace};
use store::sink::{Sink, Traffic};
use store::{Area, Backup, Chain, Entry, Format, Restorable, SourceKind};

use super::Request;
use super::tree::Planned;
use crate::error::During;
use crate::options::CopyMethod;
use crate::output::Tree;
use crate::{Result, Task, WarningCode};

const NOTHING_TO_SHARE: &str = "the inputs are compressed, or their files do not start on a block";

/// Which way the bytes of an output went.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Copied {
    /// What was asked for.
    pub method: CopyMethod,
    /// In blocks that it shares with its inputs.
    pub shared_bytes: u64,
    /// In files that are hard links.
    pub linked_bytes: u64,
    /// By `copy_file_range`, without sharing.
    pub kernel_bytes: u64,
    /// Already in place.
    pub unchanged_bytes: u64,
    /// All the rest.
    pub written_bytes: u64,
    /// Why nothing was shared or linked, although that was asked for.
    pub why_not_shared: Option<&'static str>,
    /// Whether what was shared or linked stayed unread.
    pub trusted_inputs: bool,
}

pub struct Method {
    /// Whether the sink is offered the inputs' extents.
    pub shares: bool,
    pub links: bool,
    /// Whether what is shared or linked stays unread.
    pub trusts: bool,
    /// Why a probe failed.
    obstacle: Option<&'static str>,
}

/// `copy_file_range` beats our own writes only if it saves reading the bytes, or sending them back.
pub fn copies_in_kernel(request: &Request, chain: &Chain, task: &Task) -> Result<bool> {
    Ok(request.method == CopyMethod::CopyFileRange
        && (request.trust_inputs || task.disk.is_remote(chain.backups()[0].path())?))
}

/// A server rewrites `pg_control` and the WAL as soon as it starts, and the metadata is the output's own.
pub fn may_be_linked(entry: &Entry) -> bool {
    entry.area == Area::Data
        && !entry.is_in_wal()
        && entry.path != Path::new(postgres::control::PATH)
}

/// What can be refused without writing anything.
pub fn check_inputs(request: &Request, planned: &Planned<'_>) -> Result<()> {
    let mut sources = planned.files().flat_map(Restorable::sources);
    let is_compressed =
        |backup: &Backup| backup.record().is_some_and(|record| record.codec != Codec::None);
    match request.method {
        CopyMethod::Link => {
            if let Some(other) = sources.find(|backup| backup.format() != Format::Plain) {
                let (path, format) = (other.path(), other.format());
                fail!(
                    Refused,
                    "--link needs plain inputs, and {path:?} is {format}\nhint: Use --copy-file-range or --copy."
                );
            }
        }
        CopyMethod::Clone if sources.all(is_compressed) => {
            fail!(
                Refused,
                "--clone has nothing to share, because the inputs are compressed\nhint: Use --copy."
            );
        }
        _ => {}
    }
    Ok(())
}

impl Method {
    pub fn copy() -> Self {
        Self { shares: false, links: false, trusts: false, obstacle: None }
    }

    /// Tries the method once for each input and each output directory, before any work.
    pub fn probe(
        request: &Request,
        planned: &Planned<'_>,
        sink: &dyn Sink,
        tree: &Tree<'_>,
        task: &Task,
    ) -> Result<Self> {
        check_inputs(request, planned)?;
        let mut method = Self::copy();
        match request.method {
            CopyMethod::Copy => {}
            CopyMethod::Link => {
                probe_links(planned, sink)?;
                method.links = true;
                task.warn(
                    WarningCode::LinkedOutput, message!("with --link the output shares files with its inputs\ndetail: Starting a server on it, or changing it, damages them."),
                );
            }
            asked @ (CopyMethod::CopyFileRange | CopyMethod::Clone) => {
                let attempts = probe_clones(planned, sink)?;
                let failure = attempts.iter().find_map(|(attempt, backup)| match attempt {
                    Attempt::Unsupported(why) => Some((*why, backup.path())),
                    Attempt::Done => None,
                });

                match failure {
                    _ if asked != CopyMethod::Clone => {}
                    Some((why, path)) => {
                        fail!(
                            Refused,
                            "--clone cannot share blocks with {path:?}: {why}\nhint: --copy-file-range shares what it can, and copies the rest."
                        )
                    }
                    None if attempts.is_empty() => {
                        fail!(
                            Refused,
                            "--clone has nothing to share: {NOTHING_TO_SHARE}\nhint: --copy-file-range shares what it can, and copies the rest."
                        )
                    }
                    None => {}
                }
                method.obstacle = failure.map(|(why, _)| why);
                method.shares = attempts.iter().any(|(attempt, _)| *attempt == Attempt::Done)
                    || tree.copies_in_kernel
                        && request.writing.format.is_none_or(|format| format == Format::Plain);
            }
        }
        let objection = match request.writing.manifest_checksums {
            _ if !method.shares && !method.links => Some("nothing is shared or linked"),
            _ if !tree.manifest || tree.source == SourceKind::Directory => {
                Some("the output has no manifest by which to find damage later")
            }
            Algorithm::Crc32c | Algorithm::None => None,
            _ => Some("a SHA checksum cannot be derived"),
        };
        method.trusts = request.trust_inputs && objection.is_none();
        if let Some(why) = objection.filter(|_| request.trust_inputs) {
            task.notice(message!(
                "--trust-inputs has no effect, because {why}\ndetail: Everything is read and verified."
            ));
        }
        Ok(method)
    }

    pub fn outcome(&self, request: &Request, traffic: Traffic, bytes: u64) -> Copied {
        let Traffic { shared_bytes, kernel_bytes, linked_bytes, unchanged_bytes } = traffic;
        let written_bytes =
            bytes.saturating_sub(shared_bytes + kernel_bytes + linked_bytes + unchanged_bytes);
        let why_not_shared = match request.method {
            CopyMethod::Copy => None,
            _ if shared_bytes + linked_bytes > 0 => None,
            CopyMethod::Link => Some("no file is whole and unchanged in a plain input"),
            _ => Some(self.obstacle.unwrap_or(NOTHING_TO_SHARE)),
        };
        Copied {
            method: request.method,
            shared_bytes,
            linked_bytes,
            kernel_bytes,
            unchanged_bytes,
            written_bytes,
            why_not_shared,
            trusted_inputs: self.trusts,
        }
    }
}

/// For each tablespace and each backup that files are based on, the first of `files` that `probe`
/// has an answer for.
fn sample<'f, 'c: 'f, T>(
    files: impl Iterator<Item = &'f Restorable<'c>>,
    mut probe: impl FnMut(&Restorable<'c>) -> Result<Option<T>>,
) -> Result<Vec<(T, &'c Backup)>> {
    /// A backup with no answer for this many files is taken to have none.
    const TRIES_MAX: usize = 64;
    let (mut answered, mut tries, mut answers) = (HashSet::new(), Vec::new(), Vec::new());
    for file in files {
        let base = file.sources().last().expect("a file has a source");
        let key = (tablespace::split_path(&file.entry.path).map(|(oid, _)| oid), base.path());
        if !answered.contains(&key) {
            tries.push(key);
            let answer = probe(file)?;
            if answer.is_some() || tries.iter().filter(|tried| **tried == key).count() == TRIES_MAX
            {
                answered.insert(key);
            }
            answers.extend(answer.map(|answer| (answer, base)));
        }
    }
    Ok(answers)
}

fn probe_clones<'c>(planned: &Planned<'c>, sink: &dyn Sink) -> Result<Vec<(Attempt, &'c Backup)>> {
    sample(planned.files().filter(|file| file.entry.size() >= BLOCK_BYTES as u64), |file| {
        let mut attempt = None;
        file.open()?.extents(0..BLOCK_BYTES as u64, &mut |extent| {
            if attempt.is_none()
                && extent.span.source_offset.is_multiple_of(blockio::ALIGNMENT as u64)
            {
                attempt = Some(sink.probe_clone(&file.entry, &extent)?);
            }
            Ok(())
        })?;
        Ok(attempt)
    })
}

fn probe_links(planned: &Planned<'_>, sink: &dyn Sink) -> Result<()> {
    let probed = sample(planned.files().filter(|file| may_be_linked(&file.entry)), |file| {
        let Some(original) = file.open()?.identical_file() else { return Ok(None) };
        let probed = sink.probe_link(&file.entry, &original);
        probed
            .map(Some)
            .during(|| message!("--link needs {original:?} and the output on one filesystem"))
    });
    probed.map(drop)
}
