//! `pbackup prefetch`: asking the kernel for the blocks that replay is about to read.
//!
//! Replay reads one block at a time, and waits for each. We decode the same WAL a little ahead.
//! Nothing is written and the server is never contacted, so a wrong guess costs only a read.

mod blocks;
mod replay;
mod segments;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use postgres::wal::{Reader, Segment};
use serde_json::json;

use self::blocks::Blocks;
use self::replay::{Progress, Replay};
use self::segments::Segments;
use crate::args::Prefetch;
use crate::context::Context;
use crate::source::Cluster;
use crate::ui::{Report, units};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// It may be started together with the server.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// So many records are decoded between two looks at the server.
const RECORDS_PER_ROUND: usize = 2000;

pub fn run(prefetch: &Prefetch, context: &Context) -> Result<Report> {
    let (root, began) = (&prefetch.directory, Instant::now());
    let cluster = Cluster::read(root, context)?;
    let size = cluster.control.wal_segment_size;
    let (mut replay, mut blocks) =
        (Replay::new(root, size, &context.disk), Blocks::new(root, &cluster, &context.disk));
    let (mut following, mut records, mut has_seen_server) =
        (None::<(Segments<'_>, Reader)>, 0, false);
    // A signal is the usual end beside a standby.
    while context.stop.check().is_ok() {
        let progress = replay.progress();
        has_seen_server |= progress != Progress::NoServer;
        let mut decoded = 0;
        match progress {
            Progress::NoServer if !has_seen_server && began.elapsed() > START_PATIENCE => {
                bail!(
                    "no server is running on {root:?}, or its processes cannot be seen from here; start it, and run this as its user"
                )
            }
            Progress::NoServer if !has_seen_server => {}
            Progress::NoServer | Progress::Ended => break,
            Progress::Unknown => {}
            Progress::At(segment @ Segment { timeline, number }) => {
                // Overtaken, stuck at a torn record, or on another timeline: start again from there.
                following.take_if(|(segments, reader)| {
                    segments.timeline != timeline || size.segment_of(reader.position()) < number
                });
                let (segments, reader) = following.get_or_insert_with(|| {
                    (
                        Segments::new(root, timeline, size, &context.disk),
                        Reader::new(size.start_of(number), size),
                    )
                });
                let limit =
                    size.start_of(segment.next().number).0.saturating_add(prefetch.distance);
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
        context.console.notice("the server is not recovering, so there was nothing to read ahead");
    }
    let mut report =
        Report::saying(format!("Followed {} of WAL.", units::count(records, "record")));
    report.row(
        "blocks",
        format!("{} requested, {} needed no read", blocks.requested, blocks.skipped),
    );
    report.extend(json!({"records": records, "blocks_requested": blocks.requested, "blocks_skipped": blocks.skipped}));
    Ok(report)
}
