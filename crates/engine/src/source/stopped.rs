//! Backing up a cluster that was shut down cleanly.
//!
//! The copy has no label, because any label forces recovery, which empties unlogged tables.

use std::path::Path;
use std::time::Duration;

use blockio::if_exists;
use postgres::control::{self, State};
use postgres::label::{self, Label, Start};
use postgres::manifest::{Digest, WalRange};
use postgres::wal::{Segment, record_end};
use postgres::{Lsn, postmaster};
use store::{Area, ClusterFacts};

use super::cluster::{SourceCluster, modified, read_control};
use super::incremental::{ParentBackup, Selection};
use super::wal::Wal;
use super::{Outcome, SourceReader, config, walk};
use crate::options::WalMethod;
use crate::pipeline::Pipeline;
use crate::{Result, Task};

/// The clock for files moves only with the kernel's tick, so a commit can seem later than the shutdown.
const FILE_CLOCK_LAG_MAX: Duration = Duration::from_millis(10);

pub fn require_clean(root: &Path, cluster: &SourceCluster, task: &Task) -> Result<()> {
    let way_out = "or give --as-directory to copy it as plain files";
    if if_exists(task.disk.metadata(&root.join(label::PATH)))?.is_some() {
        fail!(
            Refused,
            "{root:?} is itself a backup\nhint: Copy it with `pbackup combine`, {way_out}."
        );
    }
    match cluster.control.state {
        State::ShutDown => Ok(()),
        State::ShutDownInRecovery => {
            fail!(
                Refused,
                "{root:?} is a stopped standby, which is not consistent by itself\nhint: Either start it, {way_out}."
            )
        }
        state => fail!(
            Refused,
            "no server runs on {root:?}, and it was not shut down cleanly\ndetail: Its state is \"{state}\".\nhint: Either start it so that it recovers, {way_out}."
        ),
    }
}

pub fn read<'a>(
    cluster: &SourceCluster,
    reader: &'a SourceReader<'a>,
    parent: Option<&ParentBackup>,
    pipeline: &Pipeline<'_, 'a>,
) -> Result<Outcome> {
    let (task, control) = (reader.task, &cluster.control);
    if reader.take.wal_method == WalMethod::None {
        task.notice(message!(
            "a stopped cluster cannot start without its last WAL, so that is included"
        ));
    }
    let start = Start { lsn: control.checkpoint, timeline: control.timeline };
    let range = WalRange {
        timeline: start.timeline,
        start: start.lsn,
        end: shutdown_end(cluster, reader)?,
    };
    let selection = Selection::without_server(reader, parent, "the cluster is stopped")?;

    let (mut feeder, mut wal) = (pipeline.feeder(), Wal::new(reader, cluster, start.lsn));
    let listing = reader.keep(walk::cluster(reader, cluster, None)?);
    selection.feed(reader, listing, pipeline)?;
    config::save(reader, cluster.major, &[], &mut feeder)?;
    wal.feed_directories(&mut feeder)?;
    wal.feed_rest(&[range], &mut feeder)?;
    if let Some(parent) =
        parent.filter(|_| selection.choice().is_some()).and_then(ParentBackup::start)
    {
        let label =
            Label::of_stopped_cluster(start, parent, control.wal_segment_size, &reader.take.label);
        feeder.feed(reader.job(Area::Data, label::PATH, label.as_bytes().to_vec()))?;
    }
    feeder.settle()?;

    let (now, bytes) = read_control(reader.root, task)?;
    if now != *control
        || if_exists(task.disk.metadata(&reader.root.join(postmaster::PID_PATH)))?.is_some()
    {
        fail!(
            Refused,
            "a server was started on {:?} during the backup\nhint: Take the backup again.",
            reader.root
        );
    }
    let stopped = modified(&reader.root.join(control::PATH), task)?;
    reader.provenance.lock().server_time =
        stopped.and_then(|it| it.checked_add(FILE_CLOCK_LAG_MAX).ok());
    let facts = ClusterFacts {
        system_identifier: control.system_identifier,
        major: cluster.major,
        timeline: start.timeline,
        start_lsn: start.lsn,
        end_lsn: range.end,
        wal_ranges: vec![range],
        wal_included: true,
        data_checksums: Some(control.data_checksums),
        damaged_pages: reader.report_damage(None),
        control_sha256: Digest::of(&bytes),
        summary: None,
        created_tablespaces: Vec::new(),
    };
    feeder.feed(reader.job(Area::Data, control::PATH, bytes))?;
    feeder.settle()?;
    reader.outcome(Some(facts), selection.choice())
}

/// Where the shutdown record ends. It opens with its length.
fn shutdown_end(cluster: &SourceCluster, reader: &SourceReader<'_>) -> Result<Lsn> {
    let (control, size) = (&cluster.control, cluster.control.wal_segment_size);
    let segment =
        Segment { timeline: control.timeline, number: size.segment_of(control.checkpoint) };
    let file = reader.task.disk.open(&reader.root.join("pg_wal").join(segment.file_name(size)))?;
    let mut length = [0; 4];
    file.read_exact(&mut length, control.checkpoint.0 % size.bytes())?;
    record_end(control.checkpoint, u32::from_le_bytes(length), size)
        .map_err(|error| error!(Refused, "{:?} lacks the shutdown record: {error}", file.path()))
}
