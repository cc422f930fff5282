//! From the flags that say how to write, to a sink.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use blockio::in_parallel;
use blockio::internal::Owner;
use compress::{Codec, Spec};
use nix::unistd::User;
use postgres::tablespace::Tablespace;
use store::internal::{
    InterruptedTake, PARITY_DESTINATIONS_MAX, ResumeTerms, StripeOptions, USUAL_VOLUME_BYTES,
    cluster_outputs, create_with,
};
use store::repository::Source;
use store::sink::{self, Overwriting, Sink, Written};
use store::{BackupId, Destination, Entry, Format, Kind, Outputs, Permissions, Record, SourceKind};

use crate::bottleneck::{Activity, Circumstances};
use crate::options::{WriteOptions, check_output, check_recipients};
use crate::owner::Ownership;
use crate::{Result, Task, WarningCode, margins, resuming};

/// Flags that go together.
pub struct Output<'a> {
    writing: &'a WriteOptions,
    pub format: Format,
    compression: Spec,
    /// Present if it goes on from an interrupted take.
    pub resume: Option<ResumeTerms>,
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
    /// Whether its files are only holes, which take no time to write.
    pub is_hollow: bool,
    /// Present if the output is changed in place: the cluster that it is a copy of, if any.
    pub delta: Option<&'a Overwriting>,
}

impl<'a> Output<'a> {
    /// For flags that [`Output::validate`] has accepted.
    pub fn new(writing: &'a WriteOptions, default: Format) -> Self {
        let format = writing.format.unwrap_or(default);
        let usual = if format == Format::Striped { Codec::Zstd } else { Codec::None };
        let compression = match writing.compression {
            // That is for the way here. It is unpacked, and stored in the same codec.
            Some(spec) if spec.is_on_server() && format == Format::Plain => Spec::new(Codec::None),
            Some(spec) if spec.is_on_server() => spec.on_client(),
            spec => spec.unwrap_or(Spec::new(usual)),
        };
        Self { writing, format, compression, resume: None }
    }

    /// What an interrupted take has to have in common with this one.
    pub fn terms(&self, source: &Source, is_incremental: bool) -> ResumeTerms {
        let WriteOptions { recipients, copies, parity, .. } = self.writing;
        ResumeTerms::new(source, is_incremental, self.compression, recipients, *copies, *parity)
    }

    /// Refuses flags that do not go together, and says which have no effect.
    pub fn validate(writing: &'a WriteOptions, default: Format, task: &Task) -> Result<Self> {
        let Self { format, compression, .. } = Self::new(writing, default);
        writing.outputs.iter().try_for_each(|path| check_output(path))?;
        check_recipients(&writing.recipients)?;
        let (outputs, copies) = (writing.outputs.len(), writing.copies);
        let is_remote = writing.outputs.iter().any(|path| blockio::is_object(path));
        match format {
            _ if outputs == 0 => fail!(Usage, "name the directory to write with -o"),
            _ if copies == 0 || writing.writers == Some(0) => {
                fail!(Usage, "--copies and --writers need at least 1")
            }
            Format::Plain if compression.codec() != Codec::None => {
                fail!(
                    Usage,
                    "the plain format cannot be compressed\nhint: Add -F striped or -F tar."
                )
            }
            Format::Plain | Format::Tar if is_remote => {
                fail!(
                    Usage,
                    "only the striped format can lie in remote storage, not {format}\nhint: For that format, give a directory."
                )
            }
            Format::Plain | Format::Tar if !writing.recipients.is_empty() => {
                fail!(Usage, "only the striped format can be encrypted, not {format}")
            }
            Format::Tar if compression.encoding().filter.is_some() => {
                fail!(
                    Usage,
                    "no other program could read a tar archive with a filter\nhint: Use -F striped."
                )
            }
            Format::Plain | Format::Tar if outputs > 1 || copies > 1 => fail!(
                Usage,
                "the {format} format is one directory, and only -F striped takes several -o, or --copies"
            ),
            Format::Plain | Format::Tar if writing.parity > 0 || writing.volume_bytes.is_some() => {
                fail!(Usage, "only the striped format has --parity and --volume-size, not {format}")
            }
            _ if writing.parity > 0 && copies > 1 => fail!(
                Usage,
                "give either --parity or --copies\ndetail: Parity survives as many losses in less room."
            ),
            _ if writing.parity >= outputs => fail!(
                Usage,
                "--parity {} needs at least {} destinations, and this backup has {outputs}\nhint: Add one, with -o or with `pbackup init --add-to`.",
                writing.parity,
                writing.parity.saturating_add(1)
            ),
            _ if writing.parity > 0 && outputs > PARITY_DESTINATIONS_MAX => {
                fail!(
                    Usage,
                    "a backup with --parity has at most {PARITY_DESTINATIONS_MAX} destinations"
                )
            }
            _ if outputs > Record::DESTINATIONS_MAX => {
                fail!(Usage, "a backup has at most {} destinations", Record::DESTINATIONS_MAX)
            }
            _ if copies > outputs => {
                fail!(
                    Usage,
                    "--copies {copies} needs {copies} destinations, and -o names {outputs}"
                )
            }
            _ => {}
        }
        if compression.wants_single_frame() && format != Format::Tar {
            task.notice(message!(
                "workers and long apply only to -F tar\ndetail: Here, -j sets the number of threads."
            ));
        }
        if compression.has_idle_level() {
            task.notice(message!("lz4 has one level here, so the level has no effect"));
        }
        Ok(Self::new(writing, default))
    }

    /// For the places that the user named. A tablespace may always go back to where it was.
    pub fn require_outside_backups(&self, task: &Task) -> Result<()> {
        let moved = self.writing.mappings.iter().filter(|mapping| mapping.old != mapping.new);
        watch(&self.writing.outputs, task);
        let mut paths = self.writing.outputs.iter().chain(moved.map(|mapping| &mapping.new));
        Ok(paths.try_for_each(|path| Outputs::require_outside_backups(&task.disk, path))?)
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
            copies: self.writing.copies + self.writing.parity,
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
    pub fn check(&self, tree: &Tree<'_>, task: &Task) -> Result<Outputs> {
        let mut paths = self.writing.outputs.clone();
        if self.format == Format::Plain {
            let unmapped =
                tree.tablespaces.iter().filter(|space| self.mapped(&space.location).is_none());
            let advice: Vec<_> =
                unmapped.map(|space| format!("-T {:?}=NEW", space.location)).collect();
            if !advice.is_empty() {
                fail!(
                    Refused,
                    "the output must not point at the source's tablespaces\ndetail: Each tablespace needs a new directory.\nhint: To give it one, add {}",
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
                task.warn(
                    WarningCode::UnusedMapping,
                    message!("-T names {:?}, but no tablespace is there", mapping.old),
                );
            }
        }
        watch(&paths, task);
        let outputs = match tree.manifest {
            true => self.check_new(&paths, tree.inputs, task),
            false => Ok(cluster_outputs(&task.disk, &paths, tree.inputs, tree.delta.is_some())?),
        }?;
        // Without their links, they may have other names.
        watch(outputs.paths(), task);
        Ok(outputs)
    }

    /// Refuses `paths` that are not empty, unless they hold a take that this one resumes.
    pub fn check_new(&self, paths: &[PathBuf], inputs: &[PathBuf], task: &Task) -> Result<Outputs> {
        match &self.resume {
            Some(terms) => resuming::check_outputs(paths, inputs, terms, task),
            None => {
                Outputs::check(&task.disk, paths, inputs).map_err(|it| resuming::explain(it, task))
            }
        }
    }

    pub fn create(&self, tree: &Tree<'_>, task: &Task) -> Result<Box<dyn Sink>> {
        let (mut outputs, needed) =
            (self.check(tree, task)?, self.writing.copies + self.writing.parity);
        let interrupted =
            self.resume.as_ref().map(|_| InterruptedTake::find(&task.disk, outputs.paths()));
        if let Some(InterruptedTake { id, .. }) = interrupted.transpose()?.flatten() {
            task.notice(message!("resuming the backup {id}, after checking what it has written"));
        } else if self.format == Format::Striped && outputs.paths().len() > needed {
            report_left_out(&outputs.leave_out_full(needed)?, task);
        }
        if tree.manifest && tree.source != SourceKind::Directory {
            give_to_server_user(outputs.paths(), tree.inputs, task)?;
        }
        let settings = sink::SinkSettings {
            disk: task.disk.clone(),
            stop: task.stop.clone(),
            id: tree.id.clone(),
            format: self.format,
            compression: self.compression,
            recipients: self.writing.recipients.clone(),
            source: tree.source,
            permissions: tree.permissions,
            durability: self.writing.durability,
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
        let sink = create_with(&outputs, settings, self.stripe_options(task))?;
        if tree.is_hollow {
            return Ok(sink);
        }
        // A mount that cannot take a backup says so now, and not after hours.
        let probe = |path: &PathBuf| blockio::probe(&task.disk, path, self.writing.durability);
        let lacking = in_parallel(outputs.paths(), outputs.paths().len(), probe)?;
        for (path, lacking) in
            outputs.paths().iter().zip(lacking).filter(|(_, lacking)| !lacking.is_empty())
        {
            task.step(format!("{path:?} has no {}; doing without", lacking.join(", no ")));
        }
        if needed > 1 {
            margins::warn_of_shared_devices(outputs.paths(), self.writing.parity, task)?;
        }
        Ok(sink)
    }

    fn stripe_options(&self, task: &Task) -> StripeOptions {
        let (task, has_discarded) = (task.clone(), task.has_discarded.clone());
        let on_drop = move |path: &Path, why: &dyn Display| {
            let text = message!(
                "{path:?} has failed, and the backup goes on without it: {why}\ndetail: Parity makes up for it, so the backup survives one loss less.\nhint: Replace the disk, and run `pbackup repair`."
            );
            task.alarm(WarningCode::DestinationDropped, text);
        };
        StripeOptions {
            parity: self.writing.parity,
            volume_bytes: self.writing.volume_bytes.map_or(USUAL_VOLUME_BYTES, u64::from),
            resume: self.resume.clone(),
            on_drop: Box::new(on_drop),
            has_discarded,
        }
    }
}

fn watch(outputs: &[PathBuf], task: &Task) {
    task.outputs.lock().extend(outputs.iter().filter_map(|output| task.watch(output)));
}

/// What root writes into a directory of the server's user is that user's. Nobody else gets a
/// backup that way, since it holds all of the data.
fn give_to_server_user(outputs: &[PathBuf], inputs: &[PathBuf], task: &Task) -> Result<()> {
    let disk = &task.disk;
    let is_servers = |Owner { user, .. }| match inputs {
        [] => User::from_name("postgres").ok().flatten().is_some_and(|it| it.uid.as_raw() == user),
        _ => inputs.iter().any(|input| disk.metadata(input).is_ok_and(|it| it.uid() == user)),
    };
    for output in outputs {
        let ownership = Ownership::like(output, None, std::slice::from_ref(output), disk)?;
        if ownership.owner.is_some_and(is_servers) {
            ownership.apply(disk)?;
        }
    }
    Ok(())
}

fn report_left_out(paths: &[PathBuf], task: &Task) {
    for path in paths {
        task.alarm(
            WarningCode::MemberFull,
            message!("{path:?} has no room, and is no part of this backup"),
        );
    }
}

pub fn warn_of_full_destinations(written: &Written, task: &Task) {
    report_left_out(&written.left_out, task);
    for Destination { path, .. } in written.destinations.iter().filter(|place| place.filled_up) {
        task.warn(
            WarningCode::MemberFull,
            message!("{path:?} filled up, and the other destinations took the rest"),
        );
    }
}
