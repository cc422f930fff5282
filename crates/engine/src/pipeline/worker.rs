//! The loop of one worker.

use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;
use store::sink::Lane;
use store::{FrameNumber, PIECE_BYTES};

use super::countdown::Ticket;
use super::transfer::Transfer;
use super::{Job, Shared};
use crate::{Error, Result};

/// What becomes one frame.
pub struct Batch<'a> {
    pub lane: Lane,
    pub work: Work<'a>,
    /// Its feeder's and the pipeline's.
    pub tickets: [Ticket; 2],
}

pub enum Work<'a> {
    /// The worker opens these one at a time, so that waiting batches hold no descriptors.
    Small(Vec<Job<'a>>),
    /// One piece of a large file, by its index.
    Piece(Arc<Transfer<'a>>, usize),
}

pub fn work(shared: &Shared<'_>, batches: &Receiver<(FrameNumber, Batch<'_>)>) -> Result<()> {
    let setup = &shared.setup;
    let mut packer = setup.sink.packer()?;
    for (number, Batch { lane, work, tickets }) in batches {
        let began = Instant::now();
        setup.stop.guard(|| {
            setup.stop.check()?;
            match work {
                Work::Piece(transfer, index) => {
                    if !transfer.try_pass_frame(index, number, &mut *packer, shared)? {
                        transfer.move_piece(index, number, &mut *packer, shared)?;
                    }
                }
                Work::Small(jobs) => {
                    for job in jobs {
                        if let Some(transfer) =
                            shared.clock.reading(|| Transfer::open(job, PIECE_BYTES, setup))?
                        {
                            transfer.move_piece(0, number, &mut *packer, shared)?;
                        }
                    }
                }
            }
            Ok::<_, Error>(packer.finish_batch(number, lane)?)
        })?;
        // Not before a failure is known to all.
        drop(tickets);
        shared.clock.spent.lock().busy += began.elapsed();
    }
    shared.clock.spent.lock().stalled += packer.waited();
    Ok(())
}
