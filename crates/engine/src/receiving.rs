//! Streaming a server's WAL into a repository, over one connection.
//!
//! The start of a segment goes into a log, and the whole of it into the archive. No later byte is
//! stored before that, so the repository never has more than one unfinished segment of a timeline.
//!
//! - `sender` asks the server what it is, and keeps our slot there.
//! - `plan` says where to start, and which history files the archive lacks.
//! - `inflow` stores what one stream brings.

mod inflow;
mod plan;
mod sender;

use std::cell::RefCell;

use blockio::internal::limits;
use jiff::Timestamp;
use postgres::Lsn;
use postgres::wal::{FileName, Segment, SegmentNumber};
use store::Recipient;
use store::internal::LogId;
use store::repository::Repository;

use self::inflow::Inflow;
use self::plan::Detour;
pub use self::plan::StreamPlan;
pub use self::sender::WalSender;
use crate::session::sqlstate;
use crate::{Result, Task, WarningCode};

/// The server has removed the WAL that was asked for.
const WAL_REMOVED: &str = "58P01";
/// It has given the slot up, as for `idle_replication_slot_timeout`.
const SLOT_INVALID: &str = "55000";

/// Archives a file with this content and time, and removes its logs.
pub type Archiver<'a> = &'a dyn Fn(&FileName, Vec<u8>, Timestamp) -> Result<()>;

/// What outlasts a connection.
#[derive(Default)]
pub struct Reception {
    /// All before it is durable.
    pub durable: Option<Lsn>,
    /// How many were archived.
    pub segments: u64,
    /// Our latest, which the next one of its segment replaces.
    log: Option<(Segment, LogId)>,
}

pub struct WalReceiver<'a> {
    pub sender: &'a WalSender<'a>,
    /// `archive` may open it again.
    pub repository: &'a RefCell<Repository>,
    pub recipients: &'a [Recipient],
    pub archive: Archiver<'a>,
    /// Whether commits may be waiting for it.
    pub is_synchronous: bool,
    pub task: &'a Task,
}

impl WalReceiver<'_> {
    /// Returns only with an error, of which a cancellation is one.
    pub fn receive(&self, mut plan: StreamPlan, reception: &mut Reception) -> Result<()> {
        limits::require_memory(4 * self.sender.size.bytes(), "a WAL segment")?;
        self.make_detours(&mut plan, reception)?;
        let mut starts = std::mem::take(&mut plan.starts).into_iter();
        let mut first = starts.next().expect("there is a start");
        let mut may_renew_slot = true;
        loop {
            let mut inflow = Inflow::new(self, &mut plan, reception, first);
            let ended = inflow.run();
            let has_begun = inflow.has_moved_from(first);
            first = match ended {
                Ok(next) => next,
                Err(error) if !has_begun && sqlstate(&error) == Some(WAL_REMOVED) => {
                    let next = starts.next().ok_or(error)?;
                    if !plan.is_passed(first) {
                        let missing = first.file_name(self.sender.size);
                        self.task.alarm(WarningCode::ArchiveGap, message!(
                            "the server no longer has {missing}, so the archive has a gap there\nhint: Take a backup. To keep WAL through a failover, give each standby the slot {} too.",
                            self.sender.slot
                        ));
                    }
                    self.sender.reconnect()?;
                    next
                }
                Err(error)
                    if !has_begun && may_renew_slot && sqlstate(&error) == Some(SLOT_INVALID) =>
                {
                    may_renew_slot = false;
                    self.sender.reconnect()?;
                    self.sender.drop_slot()?;
                    self.sender.hold_wal()?;
                    first
                }
                Err(error) => return Err(error),
            };
        }
    }

    /// Ends at the first whose start the server has removed, since it has nothing older either.
    fn make_detours(&self, plan: &mut StreamPlan, reception: &mut Reception) -> Result<()> {
        for Detour { starts, end } in std::mem::take(&mut plan.detours) {
            let mut is_last = false;
            for start in starts {
                if self.fetch(start, end, plan, reception)? {
                    break;
                }
                is_last = true;
            }
            if is_last {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether the server had that WAL.
    fn fetch(
        &self,
        start: Segment,
        end: SegmentNumber,
        plan: &mut StreamPlan,
        reception: &mut Reception,
    ) -> Result<bool> {
        let mut next = Ok(start);
        while let Some(segment) = next.as_ref().ok().filter(|it| it.number < end) {
            next = Inflow::new(self, plan, reception, *segment).ending_at(end).run();
        }
        let was_there = match next {
            Err(error) if sqlstate(&error) != Some(WAL_REMOVED) => return Err(error),
            ended => ended.is_ok(),
        };
        self.sender.reconnect()?;
        Ok(was_there)
    }
}

/// Two repositories must not share one, since each moves it.
pub fn usual_slot(repository: &Repository) -> String {
    let id = repository.id().as_str().to_ascii_lowercase();
    format!("pbackup_{}", id.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"))
}
