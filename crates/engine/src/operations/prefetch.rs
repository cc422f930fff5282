//! `pbackup prefetch`: asking the kernel for the blocks that replay is about to read.
//!
//! Replay reads one block at a time, and waits for each. We decode the same WAL a little ahead.
//! Nothing is written and the server is never contacted, so a wrong guess costs only a read.

mod blocks;
mod replay;
mod segments;

use std::path::Path;
use std::time::Duration;

use postgres::wal::{Reader, Segment};

use self::blocks::Blocks;
use self::replay::{Replay, ReplayPosition};
use self::segments::Segments;
use super::{Needs, perform};
use crate::source::SourceCluster;
use crate::{Context, Result, Task};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// It may be started together with the server.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// So many records are decoded between two looks at the server.
const RECORDS_PER_ROUND: usize = 2000;

pub struct ReadAhead {
    pub records: u64,
    pub blocks_requested: u64,
    pub blocks_skipped: u64,
}

/// Reads `distance_bytes` beyond the segment that the server on `root` is replaying.
pub fn prefetch(root: &Path, distance_bytes: u64, context: &Context) -> Result<ReadAhead> {
    perform(context, Needs::default(), |task| run(root, distance_bytes, task))
}

fn run(root: &Path, distance_bytes: u64, task: &Task) -> Result<ReadAhead> {
    let cluster = SourceCluster::read(root, task)?;
    let size = cluster.control.wal_segment_size;
    let (mut replay, mut blocks) =
        (Replay::new(root, size, &task.disk), Blocks::new(root, &cluster, &task.disk));
    let (mut following, mut records, mut has_seen_server) =
        (None::<(Segments<'_>, Reader)>, 0, false);
    // A signal is the usual end beside a standby.
    while task.stop.check().is_ok() {
        let progress = replay.progress();
        has_seen_server |= progress != ReplayPosition::NoServer;
        let mut decoded = 0;
        match progress {
            ReplayPosition::NoServer
                if !has_seen_server && task.began.elapsed() > START_PATIENCE =>
            {
                fail!(
                    Refused,
                    "no server is running on {root:?}, or its processes cannot be seen from here\nhint: Start the server, and run this command as its user."
                )
            }
            ReplayPosition::NoServer if !has_seen_server => {}
            ReplayPosition::NoServer | ReplayPosition::Ended => break,
            ReplayPosition::Unknown => {}
            ReplayPosition::At(segment @ Segment { timeline, number }) => {
                // Overtaken, stuck at a torn record, or on another timeline: start again from there.
                following.take_if(|(segments, reader)| {
                    segments.timeline != timeline || size.segment_of(reader.position()) < number
                });
                let (segments, reader) = following.get_or_insert_with(|| {
                    (
                        Segments::new(root, timeline, size, &task.disk),
                        Reader::new(size.start_of(number), size),
                    )
                });
                let limit = size.start_of(segment.next().number).0.saturating_add(distance_bytes);
                while decoded < RECORDS_PER_ROUND && reader.position().0 < limit {
                    let Some(record) = reader.next(segments) else {
                        segments.forget();
                        break;
                    };
                    // A record that we cannot decode is the server's to complain about.
                    let _ = record.blocks(|reference| blocks.note(reference));
                    decoded += 1;
                }
                blocks.flush();
            }
        }
        records += decoded as u64;
        if decoded == 0 {
            blocks.close_files();
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    if records == 0 {
        task.notice(message!("the server is not recovering, so there was nothing to read ahead"));
    }
    Ok(ReadAhead { records, blocks_requested: blocks.requested, blocks_skipped: blocks.skipped })
}
