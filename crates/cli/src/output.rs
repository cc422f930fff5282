//! From the flags that say how to write, to a sink.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use blockio::in_parallel;
use blockio::internal::Owner;
use compress::{Codec, Spec};
use engine::internal::{Ownership, WarningCode};
use nix::unistd::User;
use postgres::tablespace::Tablespace;
use store::internal::cluster_outputs;
use store::sink::{self, Overwriting, Sink, Written};
use store::{BackupId, Destination, Entry, Format, Kind, Outputs, Permissions, Record, SourceKind};

use crate::args::{Usage, Writing};
use crate::bottleneck::{Activity, Circumstances};
use crate::context::Context;

/// Flags that go together.
pub struct Output<'a> {
    writing: &'a Writing,
    pub format: Format,
    compression: Spec,
}

/// What is about to be written.
pub struct Tree<'a> {
    pub id: BackupId,
    pub source: SourceKind,
    pub permissions: Permissions,
    pub tablespaces: &'a [Tablespace],
    /// The directories that are read, which no output may lie in.
    pub inputs: &'a [PathBuf],
    pub jobs: usize,
    pub manifest: bool,
    pub copies_in_kernel: bool,
    /// Present if the output is changed in place: the cluster that it is a copy of, if any.
    pub delta: Option<&'a Overwriting>,
}

impl<'a> Output<'a> {
    /// For flags that [`Output::validate`] has accepted.
    pub fn new(writing: &'a Writing, default: Format) -> Self {
        let format = writing.format.unwrap_or(default);
        let usual = if format == Format::Striped { Codec::Zstd } else { Codec::None };
        let compression = match writing.compress {
            // That is for the way here. It is unpacked, and stored in the same codec.
            Some(spec) if spec.is_on_server() && format == Format::Plain => Spec::new(Codec::None),
            Some(spec) if spec.is_on_server() => spec.on_client(),
            spec => spec.unwrap_or(Spec::new(if writing.gzip { Codec::Gzip } else { usual })),
        };
        Self { writing, format, compression }
    }

    /// Refuses flags that do not go together, and says which have no effect.
    pub fn validate(writing: &'a Writing, default: Format, context: &Context) -> Result<Self> {
        let Self { format, compression, .. } = Self::new(writing, default);
        writing.encryption.validate()?;
        let (outputs, copies) = (writing.outputs.len(), writing.copies);
        let problem = match format {
            _ if outputs == 0 => Some("name the directory to write with -o".to_owned()),
            Format::Plain if compression.codec() != Codec::None => {
                Some("the plain format cannot be compressed; add -F striped or -F tar".to_owned())
            }
            Format::Plain | Format::Tar
                if writing.outputs.iter().any(|path| blockio::is_object(path)) =>
            {
                Some(format!(
                    "only the striped format can lie in S3, not {format}; give a directory"
                ))
            }
            Format::Plain | Format::Tar if !writing.encryption.recipients.is_empty() => {
                Some(format!("only the striped format can be encrypted, not {format}"))
            }
            Format::Tar if compression.encoding().filter.is_some() => Some(
                "no other program could read a tar archive with pages; use -F striped".to_owned(),
            ),
            Format::Plain | Format::Tar if outputs > 1 || copies > 1 => Some(format!(
                "the {format} format is one directory; only -F striped takes several -o, or --copies"
            )),
            _ if outputs > Record::DESTINATIONS_MAX => {
                Some(format!("a backup has at most {} destinations", Record::DESTINATIONS_MAX))
            }
            _ if copies > outputs => Some(format!(
                "--copies {copies} needs {copies} destinations, and -o names {outputs}"
            )),
            _ => None,
        };
        if let Some(problem) = problem {
            bail!(Usage(problem));
        }
        if compression.wants_single_frame() && format != Format::Tar {
            context
                .console
                .notice("workers and long apply only to -F tar; here -j sets the threads");
        }
        if compression.has_idle_level() {
            context.console.notice("lz4 has one level here, so the level has no effect");
        }
        Ok(Self { writing, format, compression })
    }

    /// For the places that the user named. A tablespace may always go back to where it was.
    pub fn require_outside_backups(&self, context: &Context) -> Result<()> {
        let moved = self.writing.mappings.iter().filter(|mapping| mapping.old != mapping.new);
        watch(&self.writing.outputs, context);
        let mut paths = self.writing.outputs.iter().chain(moved.map(|mapping| &mapping.new));
        Ok(paths.try_for_each(|path| Outputs::require_outside_backups(&context.disk, path))?)
    }

    /// For the advice on a command that has written `tree` to `destinations`.
    pub fn circumstances<'w>(
        &self,
        tree: &Tree<'_>,
        destinations: &'w [Destination],
        activity: Activity,
    ) -> Circumstances<'w> {
        Circumstances {
            jobs: tree.jobs,
            format: self.format,
            compression: self.compression,
            algorithm: self.writing.manifest_checksums,
            is_cluster: tree.source != SourceKind::Directory,
            copies: self.writing.copies,
            destinations,
            activity,
        }
    }

    /// Where `-T` puts the tablespace that is at `location`.
    pub fn mapped(&self, location: &Path) -> Option<&'a Path> {
        let mapping = self.writing.mappings.iter().find(|mapping| mapping.old == location);
        mapping.map(|mapping| mapping.new.as_path())
    }

    /// Gives a tablespace the location that `-T` names. Other entries stay as they are.
    pub fn relocate(&self, entry: &mut Entry) {
        if let Kind::Tablespace(location) = &mut entry.kind
            && let Some(new) = self.mapped(location)
        {
            *location = new.to_owned();
        }
    }

    /// Refuses outputs that cannot be used. Writes nothing.
    pub fn check(&self, tree: &Tree<'_>, context: &Context) -> Result<Outputs> {
        let mut paths = self.writing.outputs.clone();
        if self.format == Format::Plain {
            let unmapped =
                tree.tablespaces.iter().filter(|space| self.mapped(&space.location).is_none());
            let advice: Vec<_> =
                unmapped.map(|space| format!("-T {:?}=NEW", space.location)).collect();
            if !advice.is_empty() {
                bail!(
                    "the output must not point at the source's tablespaces, so each needs a new directory; add {}",
                    advice.join(" ")
                );
            }
            let locations =
                tree.tablespaces.iter().filter_map(|space| self.mapped(&space.location));
            paths.extend(locations.map(Path::to_owned));
        }
        // One that maps a place to itself may be meant for a tablespace that the WAL creates.
        for mapping in self.writing.mappings.iter().filter(|mapping| mapping.old != mapping.new) {
            if tree.tablespaces.iter().all(|space| space.location != mapping.old) {
                context.console.warn(
                    WarningCode::UnusedMapping,
                    format!("-T names {:?}, but no tablespace is there", mapping.old),
                );
            }
        }
        watch(&paths, context);
        let outputs = match tree.manifest {
            true => Outputs::check(&context.disk, &paths, tree.inputs),
            false => cluster_outputs(&context.disk, &paths, tree.inputs, tree.delta.is_some()),
        }?;
        // Without their links, they may have other names.
        watch(outputs.paths(), context);
        Ok(outputs)
    }

    pub fn create(&self, tree: &Tree<'_>, context: &Context) -> Result<Box<dyn Sink>> {
        let mut outputs = self.check(tree, context)?;
        if self.format == Format::Striped && outputs.paths().len() > self.writing.copies {
            report_left_out(&outputs.leave_out_full(self.writing.copies)?, context);
        }
        if tree.manifest && tree.source != SourceKind::Directory {
            give_to_server_user(outputs.paths(), tree.inputs, context)?;
        }
        let settings = sink::Settings {
            disk: context.disk.clone(),
            stop: context.stop.clone(),
            id: tree.id.clone(),
            format: self.format,
            compression: self.compression,
            recipients: self.writing.encryption.recipients.clone(),
            source: tree.source,
            permissions: tree.permissions,
            durability: self.writing.syncing.durability(),
            jobs: tree.jobs,
            writers: self.writing.writers,
            copies: self.writing.copies,
            manifest: tree.manifest,
            tablespaces: tree.tablespaces.iter().map(|space| space.oid).collect(),
            copies_in_kernel: tree.copies_in_kernel,
        };
        if let Some(found) = tree.delta {
            return Ok(Box::new(sink::Delta::open(&outputs, settings, found.clone())?));
        }
        let sink = sink::create(&outputs, settings)?;
        // A mount that cannot take a backup says so now, and not after hours.
        let probe =
            |path: &PathBuf| blockio::probe(&context.disk, path, self.writing.syncing.durability());
        let lacking = in_parallel(outputs.paths(), outputs.paths().len(), probe)?;
        for (path, lacking) in
            outputs.paths().iter().zip(lacking).filter(|(_, lacking)| !lacking.is_empty())
        {
            context
                .console
                .step(format!("{path:?} has no {}; doing without", lacking.join(", no ")));
        }
        if self.writing.copies > 1 {
            warn_of_shared_devices(outputs.paths(), context)?;
        }
        Ok(sink)
    }
}

fn watch(outputs: &[PathBuf], context: &Context) {
    outputs.iter().for_each(|output| context.watchlist.add(output, &context.disk));
}

/// What root writes into a directory of the server's user is that user's. Nobody else gets a
/// backup that way, since it holds all of the data.
fn give_to_server_user(outputs: &[PathBuf], inputs: &[PathBuf], context: &Context) -> Result<()> {
    let disk = &context.disk;
    let is_servers = |Owner { user, .. }| match inputs {
        [] => User::from_name("postgres").ok().flatten().is_some_and(|it| it.uid.as_raw() == user),
        _ => inputs.iter().any(|input| disk.metadata(input).is_ok_and(|it| it.uid() == user)),
    };
    for output in outputs {
        let ownership = Ownership::like(output, None, std::slice::from_ref(output), disk)?;
        if ownership.owner().is_some_and(is_servers) {
            ownership.apply(disk)?;
        }
    }
    Ok(())
}

fn warn_of_shared_devices(paths: &[PathBuf], context: &Context) -> Result<()> {
    let mut devices = Vec::new();
    for path in paths {
        let device = context.disk.device(path)?;
        if let Some(first) = devices.iter().position(|known| *known == device) {
            context.console.warn(
                WarningCode::SharedDevice,
                format!(
                    "{:?} and {path:?} are on one device, so they would be lost together",
                    paths[first]
                ),
            );
        }
        devices.push(device);
    }
    Ok(())
}

fn report_left_out(paths: &[PathBuf], context: &Context) {
    for path in paths {
        context.console.alarm(
            WarningCode::MemberFull,
            format!("{path:?} has no room, and is no part of this backup"),
        );
    }
}

pub fn warn_of_full_destinations(written: &Written, context: &Context) {
    report_left_out(&written.left_out, context);
    for Destination { path, .. } in written.destinations.iter().filter(|place| place.filled_up) {
        context.console.warn(
            WarningCode::MemberFull,
            format!("{path:?} filled up, and the other destinations took the rest"),
        );
    }
}
