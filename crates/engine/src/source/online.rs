//! Backing up a running server by reading its files between `pg_backup_start` and `pg_backup_stop`.

mod follower;

use std::time::{Duration, Instant};

use blockio::if_exists;
use postgres::label::{self, Label};
use postgres::manifest::{Digest, WalRange};
use postgres::tablespace::Tablespace;
use postgres::wal::Segment;
use postgres::{Lsn, control, tablespace};
use store::{Area, ClusterFacts, Format, Place};

use super::catalog::ServerCatalog;
use super::cluster::{SourceCluster, read_control, read_history};
use super::hazards::report_created;
use super::incremental::{self, ParentBackup, Selection};
use super::server::Server;
use super::standing::standing;
use super::wal::Wal;
use super::{Outcome, SourceReader, config, walk};
use crate::options::WalMethod;
use crate::pipeline::{Feeder, Pipeline};
use crate::{Error, Result};

const ARCHIVER_REMINDER: Duration = Duration::from_secs(60);

/// One backup, from its checkpoint on.
struct Online<'o, 's, 'p, 'a> {
    server: &'o Server<'s>,
    cluster: &'o SourceCluster,
    reader: &'a SourceReader<'a>,
    pipeline: &'o Pipeline<'p, 'a>,
    start: Lsn,
}

/// What is known once the files and the WAL have been read.
struct BackupEnd {
    label: Label,
    control_bytes: Vec<u8>,
    end: Lsn,
    wal_ranges: Vec<WalRange>,
}

pub fn read<'a>(
    server: &Server<'_>,
    cluster: &SourceCluster,
    reader: &'a SourceReader<'a>,
    parent: Option<&ParentBackup>,
    pipeline: &Pipeline<'_, 'a>,
) -> Result<Outcome> {
    let (take, task) = (reader.take, reader.task);
    let planned = walk::tablespaces(reader.root, &task.disk)?;
    let start = server.start_backup(take)?;
    let (online, mut wal) =
        (Online { server, cluster, reader, pipeline, start }, Wal::new(reader, cluster, start));
    let (selection, tablespaces, stopped) = follower::keeping_slot(server, || {
        let mut feeder = pipeline.feeder();
        // They wait in the feeder's batch: before the plan, this thread must queue nothing.
        wal.feed_directories(&mut feeder)?;
        let (selection, tablespaces) =
            follower::beside(server, &mut wal, start, reader, pipeline, || {
                online.feed_files(parent, &planned, &mut feeder)
            })?;
        Ok((selection, tablespaces, online.stop(&mut wal)?))
    })?;
    server.slot.release_all()?;
    let BackupEnd { label, control_bytes, end, wal_ranges } = stopped;
    let created = wal.created_tablespaces();
    created.iter().try_for_each(|location| report_created(location, reader.format, task))?;
    let facts = ClusterFacts {
        system_identifier: cluster.control.system_identifier,
        major: cluster.major,
        timeline: label.start().timeline,
        start_lsn: start,
        end_lsn: end,
        wal_ranges,
        wal_included: take.wal_method != WalMethod::None,
        data_checksums: Some(cluster.control.data_checksums),
        damaged_pages: reader.report_damage(Some(start..=end)),
        control_sha256: Digest::of(&control_bytes),
        summary: incremental::summary_proof(reader, server, label.start())?,
        created_tablespaces: created.into_iter().map(Place).collect(),
    };
    if let Some(last) = facts.last_range().filter(|_| server.archives && !facts.wal_included) {
        online.await_archiver(last)?;
    }
    reader.provenance.lock().standing = standing(&server.session, &take.writing.outputs);
    let label = match parent.filter(|_| selection.choice().is_some()).and_then(ParentBackup::start)
    {
        Some(parent) => label.into_incremental(parent, cluster.major),
        None => label,
    };
    let mut feeder = pipeline.feeder();
    feeder.feed(reader.job(Area::Data, label::PATH, label.as_bytes().to_vec()))?;
    // Only in a tar backup: elsewhere the map would point a restored server at the live tablespaces.
    if reader.format == Format::Tar {
        let map = tablespace::render_map(&tablespaces);
        feeder.feed(reader.job(Area::Data, tablespace::MAP_PATH, map))?;
    }
    feeder.feed(reader.job(Area::Data, control::PATH, control_bytes))?;
    feeder.settle()?;
    reader.outcome(Some(facts), selection.choice())
}

impl<'a> Online<'_, '_, '_, 'a> {
    /// `planned` are the tablespaces that the output was made for. Returns those that there are.
    fn feed_files<'b>(
        &self,
        parent: Option<&'b ParentBackup>,
        planned: &[Tablespace],
        feeder: &mut Feeder<'_, '_, 'a>,
    ) -> Result<(Selection<'b>, Vec<Tablespace>)> {
        let Self { server, cluster, reader, pipeline, start } = *self;
        let catalog = ServerCatalog::new(&server.session, cluster.control.system_identifier);
        catalog.store_names_beside(reader.permissions, pipeline, || {
            let selection = Selection::with_server(reader, parent, server, start)?;
            // Only now: a file that appears later is made by the WAL that we keep.
            let listing = reader.keep(walk::cluster(reader, cluster, Some(&catalog))?);
            let listed: Vec<_> =
                listing.iter().filter_map(|listed| listed.entry.tablespace()).collect();
            if let Some(new) = listed
                .iter()
                .find(|space| reader.format == Format::Plain && !planned.contains(space))
            {
                report_created(&new.location, reader.format, reader.task)?;
            }
            selection.feed(reader, listing, pipeline)?;
            config::save(reader, cluster.major, &server.config_files, feeder)?;
            feeder.settle()?;
            Ok((selection, listed))
        })
    }

    /// Ends the backup, and reads the rest of its WAL.
    fn stop(&self, wal: &mut Wal<'a>) -> Result<BackupEnd> {
        let Self { server, reader, .. } = *self;
        // A standby's backup is consistent at this file's minimum recovery point, so it is read last.
        let (_, control_bytes) = read_control(reader.root, reader.task)?;
        let (end, label) = server.stop_backup(reader.take)?;
        reader.provenance.lock().server_time = server.time()?;
        reader.provenance.lock().archives = (!server.is_standby).then_some(server.archives);
        let (wal_ranges, mut feeder) = (wal_ranges(&label, end, reader)?, self.pipeline.feeder());
        wal.feed_rest(&wal_ranges, &mut feeder)?;
        feeder.settle()?;
        Ok(BackupEnd { label, control_bytes, end, wal_ranges })
    }

    /// As `pg_backup_stop(true)` would, but without a slot or a query that the server could end meanwhile.
    fn await_archiver(&self, last: &WalRange) -> Result<()> {
        let (SourceReader { root, task, .. }, size) =
            (self.reader, self.cluster.control.wal_segment_size);
        let number = size.segment_of(Lsn(last.end.0.saturating_sub(1)));
        let name = Segment { timeline: last.timeline, number }.file_name(size);
        let has = |path: String| {
            Ok::<_, Error>(
                if_exists(task.disk.metadata(&root.join("pg_wal").join(path)))?.is_some(),
            )
        };
        task.phase("waiting for the archiver");
        let mut reminded = Instant::now();
        while has(name.clone())? && !has(format!("archive_status/{name}.done"))? {
            self.server.session.rows("")?;
            if reminded.elapsed() > ARCHIVER_REMINDER {
                let advice = match self.server.is_standby {
                    true => "If the primary is idle, run pg_switch_wal() there.",
                    false => "Check its archive_command.",
                };
                task.notice(message!(
                    "still waiting for the server to archive {name}\nhint: {advice}"
                ));
                reminded = Instant::now();
            }
            task.stop.sleep(Duration::from_millis(100))?;
        }
        Ok(())
    }
}

/// A standby may have followed its primary onto a new timeline meanwhile.
fn wal_ranges(label: &Label, end: Lsn, reader: &SourceReader<'_>) -> Result<Vec<WalRange>> {
    let (start, (control, _)) = (label.start(), read_control(reader.root, reader.task)?);
    let newest = control.current_timeline();
    if newest == start.timeline {
        return Ok(vec![WalRange { timeline: start.timeline, start: start.lsn, end }]);
    }
    let ranges = read_history(reader.root, newest, reader.task)?.ranges(start.lsn, end);
    if ranges.last().is_none_or(|first| first.timeline != start.timeline) {
        fail!(
            Server,
            "the server's timeline {newest} does not come from {start}, where the backup began\nhint: Take the backup again."
        );
    }
    Ok(ranges)
}
