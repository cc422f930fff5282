//! How long the calls on each member have taken, and when that is too long.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blockio::internal::{CallId, Pending, Watched};
use blockio::{Operation, is_object};

use crate::args::{Repo, Usage};
use crate::ui::{Console, units};

/// Time is counted in these, so that a process that was stopped blames no member for it.
pub const TICK: Duration = Duration::from_millis(100);
const NAMED_AFTER: Duration = Duration::from_secs(5);
/// For a member that has failed before.
const SUSPECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A call gets the time that its bytes take at this speed, beside the time-out.
const SLOWEST_BYTES_PER_SECOND: u64 = 4 << 20;
/// Freeing the blocks of a large file takes this many time-outs.
const REMOVAL_FACTOR: u32 = 10;

pub struct Stopwatch {
    console: Arc<Console>,
    timeout: Duration,
    waited: BTreeMap<CallId, Duration>,
    named: Vec<PathBuf>,
}

impl Stopwatch {
    pub fn new(console: &Arc<Console>) -> Result<Self, Usage> {
        let (console, timeout) = (Arc::clone(console), Repo::member_timeout()?);
        Ok(Self { console, timeout, waited: BTreeMap::new(), named: Vec::new() })
    }

    pub fn has_named(&self) -> bool {
        !self.named.is_empty()
    }

    /// Of the calls that have not returned.
    pub fn longest(&self) -> Duration {
        self.waited.values().copied().max().unwrap_or_default()
    }

    /// Counts one [`TICK`] for the calls that `is_ours` picks. Gives up a member whose call has taken
    /// both its time-out and `at_least`, and returns it.
    pub fn tick(
        &mut self,
        members: &[Arc<Watched>],
        at_least: Duration,
        is_ours: impl Fn(&Pending) -> bool,
    ) -> Option<Arc<Watched>> {
        let before = std::mem::take(&mut self.waited);
        let mut hung = None;
        for member in members.iter().filter(|it| it.is_member() && it.verdict().is_none()) {
            for (id, call) in member.pending().into_iter().filter(|(_, call)| is_ours(call)) {
                let waited = before.get(&id).map_or(Duration::ZERO, |waited| *waited + TICK);
                self.waited.insert(id, waited);
                let limit = self.limit(member, &call).map(|limit| limit.max(at_least));
                if waited >= NAMED_AFTER.min(self.timeout / 2) && !is_transfer(member, &call) {
                    self.name(member, &call, limit);
                }
                if hung.is_none() && limit.is_some_and(|limit| waited >= limit) {
                    member.give_up(format!("it has not answered for {}", in_words(waited)));
                    hung = Some(Arc::clone(member));
                }
            }
        }
        hung
    }

    fn limit(&self, member: &Watched, call: &Pending) -> Option<Duration> {
        let timeout = match call.operation {
            _ if is_transfer(member, call) => return None,
            _ if member.is_suspect() => self.timeout.min(SUSPECT_TIMEOUT),
            Operation::Remove => self.timeout.saturating_mul(REMOVAL_FACTOR),
            _ => self.timeout,
        };
        Some(timeout.saturating_add(Duration::from_secs(call.bytes / SLOWEST_BYTES_PER_SECOND)))
    }

    fn name(&mut self, member: &Watched, call: &Pending, limit: Option<Duration>) {
        if !self.named.iter().any(|path| path == member.path()) {
            self.named.push(member.path().to_owned());
            self.console.notice(format!(
                "the member {:?} does not answer (waiting to {} {:?}); after {} it counts as absent",
                member.path(),
                call.operation,
                call.path,
                in_words(limit.unwrap_or(self.timeout)),
            ));
        }
    }
}

/// One such call on S3 can be any number of requests, which have time-outs of their own.
fn is_transfer(member: &Watched, call: &Pending) -> bool {
    is_object(member.path())
        && !member.is_suspect()
        && !matches!(call.operation, Operation::Stat | Operation::List | Operation::Lock)
}

fn in_words(duration: Duration) -> String {
    units::duration(duration.as_secs_f64())
}
