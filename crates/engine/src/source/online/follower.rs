//! Keeping up with the server while its files are read, so that WAL does not pile up there and a
//! lost session is noticed at once.

use blockio::internal::threads;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use postgres::Lsn;
use postgres::wal::SegmentNumber;

use super::Server;
use crate::options::WalMethod;
use crate::pipeline::Pipeline;
use crate::source::SourceReader;
use crate::source::wal::Wal;
use crate::{Error, Result};

/// The slot moves at least this often while we catch up.
const SEGMENTS_PER_ROUND_MAX: u64 = 64;

/// Follows the WAL from `start` for as long as `work` runs.
pub fn beside<'a, T>(
    server: &Server<'_>,
    wal: &mut Wal<'a>,
    start: Lsn,
    reader: &SourceReader<'a>,
    pipeline: &Pipeline<'_, 'a>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (stop, (reported, positions)) = (&reader.task.stop, crossbeam_channel::bounded(1));
    // Apart from the copying, which a slow destination can hold up for long.
    let watch = move || {
        // If the last one is still waiting, the next will do.
        let _ = reported.try_send(server.slot.wal_position()?);
        Ok(())
    };
    let result = std::thread::scope(|scope| {
        stop.guard(|| {
            // A standby's slot may have to be made again, and then keeps only recent WAL.
            if reader.take.wal_method != WalMethod::Fetch || server.is_standby {
                threads::spawn_scoped(scope, || {
                    stop.guard(|| follow(server, wal, start, pipeline, &positions))
                })?;
            }
            repeating(server, watch, work)
        })
    })?;
    stop.check()?;
    Ok(result)
}

/// Keeps the slot from counting as idle for as long as `work` runs.
pub fn keeping_slot<T>(server: &Server<'_>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if !server.slot.limits.expires_when_idle {
        return work();
    }
    repeating(server, || server.slot.release(Lsn(0)), work)
}

fn repeating<T>(
    server: &Server<'_>,
    mut chore: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (stop, interval) = (&server.session.task.stop, server.slot.limits.poll_interval());
    let (working, ended) = crossbeam_channel::bounded::<()>(0);
    let repeat = move || {
        while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            chore()?;
        }
        Ok::<_, Error>(())
    };
    std::thread::scope(|scope| {
        let _working = working;
        threads::spawn_scoped(scope, || stop.guard(repeat))?;
        Ok(stop.guard(work)?)
    })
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
            server.slot.release(size.start_of(until))?;
            next = until;
        }
    }
    Ok(())
}
