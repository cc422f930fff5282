//! Backing up a running server by reading its files between `pg_backup_start` and `pg_backup_stop`.

mod follower;
mod server;

use std::path::Path;

use anyhow::{Result, bail};
use engine::internal::WarningCode;
use postgres::label::{self, Label};
use postgres::manifest::{Digest, WalRange};
use postgres::{Lsn, control, tablespace};
use store::{Area, ClusterFacts, Format, Place};

pub use self::server::Server;
use super::cluster::{Cluster, read_control, read_history};
use super::incremental::{self, Parent, Selection};
use super::wal::Wal;
use super::{Outcome, Reader, config, walk};
use crate::args::WalMethod;
use crate::context::Context;
use crate::pipeline::Pipeline;

pub fn read<'a>(
    server: &Server<'_>,
    cluster: &Cluster,
    reader: &'a Reader<'a>,
    parent: Option<&Parent>,
    pipeline: &Pipeline<'_, 'a>,
) -> Result<Outcome> {
    let (take, context) = (reader.take, reader.context);
    let planned = walk::tablespaces(reader.root, &context.disk)?;
    let start = server.start_backup(take)?;
    let (mut feeder, mut wal) = (pipeline.feeder(), Wal::new(reader, cluster, start));
    wal.feed_directories(&mut feeder)?;

    let (selection, listed) = follower::beside(server, &mut wal, start, reader, pipeline, || {
        let selection = Selection::with_server(reader, parent, server, start)?;
        // Only now: a file that appears later is made by the WAL that we keep.
        let listing = reader.keep(walk::cluster(reader, cluster, false)?);
        let listed: Vec<_> =
            listing.iter().filter_map(|listed| listed.entry.tablespace()).collect();
        if let Some(new) =
            listed.iter().find(|space| reader.format == Format::Plain && !planned.contains(space))
        {
            report_created(&new.location, reader.format, reader.context)?;
        }
        selection.feed(reader, listing, pipeline, &mut feeder)?;
        config::save(reader, &server.config_files, &mut feeder)?;
        feeder.settle()?;
        Ok((selection, listed))
    })?;

    // A standby's backup is consistent at this file's minimum recovery point, so it is read last.
    let (_, control_bytes) = read_control(reader.root, context)?;
    let (end, label) = server.stop_backup(take.wal_method == WalMethod::None)?;
    reader.provenance.lock().server_time = server.time()?;
    reader.provenance.lock().archives = (!server.is_standby).then_some(server.archives);
    let wal_ranges = wal_ranges(&label, end, reader)?;
    wal.feed_rest(&wal_ranges, &mut feeder)?;
    let created = wal.created_tablespaces();
    created
        .iter()
        .try_for_each(|location| report_created(location, reader.format, reader.context))?;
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
    let label = match parent.filter(|_| selection.choice().is_some()).and_then(Parent::start) {
        Some(parent) => label.into_incremental(parent, cluster.major),
        None => label,
    };
    feeder.feed(reader.job(Area::Data, label::PATH, label.as_bytes().to_vec()))?;
    // Only in a tar backup: elsewhere the map would point a restored server at the live tablespaces.
    if reader.format == Format::Tar {
        feeder.feed(reader.job(
            Area::Data,
            tablespace::MAP_PATH,
            tablespace::render_map(&listed),
        ))?;
    }
    feeder.feed(reader.job(Area::Data, control::PATH, control_bytes))?;
    feeder.settle()?;
    reader.outcome(Some(facts), &selection)
}

/// A standby may have followed its primary onto a new timeline meanwhile.
fn wal_ranges(label: &Label, end: Lsn, reader: &Reader<'_>) -> Result<Vec<WalRange>> {
    let (start, (control, _)) = (label.start(), read_control(reader.root, reader.context)?);
    let newest = control.min_recovery_timeline.max(control.timeline);
    if newest == start.timeline {
        return Ok(vec![WalRange { timeline: start.timeline, start: start.lsn, end }]);
    }
    let ranges = read_history(reader.root, newest, reader.context)?.ranges(start.lsn, end);
    if ranges.last().is_none_or(|first| first.timeline != start.timeline) {
        bail!(
            "the server's timeline {newest} does not come from {start}, where the backup began; take it again"
        );
    }
    Ok(ranges)
}

/// Replay links a new tablespace to its first place, so a plain backup could not be started safely.
pub(super) fn report_created(location: &Path, format: Format, context: &Context) -> Result<()> {
    let problem = format!(
        "the tablespace at {location:?} was created after the checkpoint that the backup starts at, so recovery would write into that very directory"
    );
    let way_out = "run CHECKPOINT on the primary and take the backup again";
    if format == Format::Plain {
        bail!("{problem}; {way_out}");
    }
    context.console.alarm(
        WarningCode::TablespaceCreated,
        format!("{problem}; restore it only where that is free, or {way_out}"),
    );
    Ok(())
}
