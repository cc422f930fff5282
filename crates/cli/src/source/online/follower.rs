//! Keeping up with the server while its files are read, so that WAL does not pile up there and a
//! lost session is noticed at once.

use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError};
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
    let (stop, method) = (&reader.context.stop, reader.take.wal_method);
    let (working, ended) = crossbeam_channel::bounded::<()>(0);
    let result = std::thread::scope(|scope| {
        scope.spawn(|| stop.guard(|| follow(server, wal, start, method, pipeline, &ended)));
        let _working = working;
        stop.guard(work)
    })?;
    stop.check()?;
    Ok(result)
}

fn follow<'a>(
    server: &Server<'_>,
    wal: &mut Wal<'a>,
    start: Lsn,
    method: WalMethod,
    pipeline: &Pipeline<'_, 'a>,
    ended: &Receiver<()>,
) -> Result<()> {
    let (size, mut feeder) = (wal.size(), pipeline.feeder());
    let (mut next, mut pause) = (size.segment_of(start), POLL_INTERVAL);
    while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let current = size.segment_of(server.wal_position()?);
        let until = current.min(SegmentNumber(next.0 + SEGMENTS_PER_ROUND_MAX));
        pause = POLL_INTERVAL;
        if method == WalMethod::Fetch || until <= next {
            continue;
        }
        if method == WalMethod::Stream {
            wal.feed_finished(next..until, &mut feeder)?;
            feeder.settle()?;
        }
        server.release_wal(size.start_of(until))?;
        (next, pause) = (until, Duration::ZERO);
    }
    Ok(())
}
