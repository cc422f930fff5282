//! Keeping up with the server while its files are read, so that WAL does not pile up there and a
//! lost session is noticed at once.

use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use postgres::Lsn;
use postgres::wal::SegmentNumber;

use super::Server;
use crate::args::WalMethod;
use crate::pipeline::Pipeline;
use crate::source::Reader;
use crate::source::wal::Wal;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The slot moves at least this often while we catch up.
const SEGMENTS_PER_ROUND_MAX: u64 = 64;

/// Follows the WAL from `start` for as long as `work` runs.
pub fn beside<'a, T>(
    server: &Server<'_>,
    wal: &mut Wal<'a>,
    start: Lsn,
    reader: &Reader<'a>,
    pipeline: &Pipeline<'_, 'a>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let stop = &reader.context.stop;
    let (working, ended) = crossbeam_channel::bounded::<()>(0);
    let (reported, positions) = crossbeam_channel::bounded(1);
    let result = std::thread::scope(|scope| {
        // Apart from the copying, which a slow destination can hold up for long.
        scope.spawn(move || stop.guard(|| watch(server, &reported, &ended)));
        if reader.take.wal_method != WalMethod::Fetch {
            scope.spawn(|| stop.guard(|| follow(server, wal, start, pipeline, &positions)));
        }
        let _working = working;
        stop.guard(work)
    })?;
    stop.check()?;
    Ok(result)
}

fn watch(server: &Server<'_>, reported: &Sender<Lsn>, ended: &Receiver<()>) -> Result<()> {
    while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        // If the last one is still waiting, the next will do.
        let _ = reported.try_send(server.wal_position()?);
    }
    Ok(())
}

fn follow<'a>(
    server: &Server<'_>,
    wal: &mut Wal<'a>,
    start: Lsn,
    pipeline: &Pipeline<'_, 'a>,
    positions: &Receiver<Lsn>,
) -> Result<()> {
    let (size, mut feeder) = (wal.size(), pipeline.feeder());
    let mut next = size.segment_of(start);
    for position in positions {
        while next < size.segment_of(position) {
            let until =
                size.segment_of(position).min(SegmentNumber(next.0 + SEGMENTS_PER_ROUND_MAX));
            wal.feed_finished(next..until, &mut feeder)?;
            feeder.settle()?;
            server.release_wal(size.start_of(until))?;
            next = until;
        }
    }
    Ok(())
}
