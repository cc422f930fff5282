//! How long the calls on each member have taken, and when that is too long.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blockio::internal::{CallId, Pending, Watched};
use blockio::{Operation, is_object};

use crate::{Message, units};

/// Time is counted in these, so that a process that was stopped blames no member for it.
pub const TICK: Duration = Duration::from_millis(100);
/// For a member that has failed before.
const SUSPECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A call gets the time that its bytes take at this speed, beside the time-out.
const SLOWEST_BYTES_PER_SECOND: u64 = 4 << 20;
/// The same where no other member could take over.
const SLOWEST_OF_LAST_BYTES_PER_SECOND: u64 = 32 << 10;
const FOR_BYTES_MAX: Duration = Duration::from_secs(600);
/// Freeing the blocks of a large file takes this many time-outs.
const REMOVAL_FACTOR: u32 = 10;

pub struct Stopwatch {
    timeout: Duration,
    /// Since each call began, or its member last answered another: a slow one does not hang.
    waited: BTreeMap<CallId, Duration>,
    answers: BTreeMap<PathBuf, u64>,
    named: Vec<PathBuf>,
}

impl Stopwatch {
    pub fn new(timeout: Duration) -> Self {
        let (waited, answers, named) = Default::default();
        Self { timeout, waited, answers, named }
    }

    pub fn has_named(&self) -> bool {
        !self.named.is_empty()
    }

    /// Of the calls that have not returned.
    pub fn longest(&self) -> Duration {
        self.waited.values().copied().max().unwrap_or_default()
    }

    /// Counts one [`TICK`]. Gives up a member whose call has taken both its time-out and
    /// `at_least`, and returns it.
    pub fn tick(
        &mut self,
        members: &[Arc<Watched>],
        at_least: Duration,
        notice: &dyn Fn(Message),
    ) -> Option<Arc<Watched>> {
        let (before, mut hung) = (std::mem::take(&mut self.waited), None);
        let left: Vec<_> =
            members.iter().filter(|it| it.is_member() && it.verdict().is_none()).collect();
        for member in &left {
            let answers = member.answers();
            let is_silent = self.answers.insert(member.path().into(), answers) == Some(answers);
            for (id, call) in member.pending() {
                let earlier = before.get(&id).filter(|_| is_silent);
                let waited = earlier.map_or(Duration::ZERO, |waited| *waited + TICK);
                self.waited.insert(id, waited);
                let Some(limit) = self.limit(member, &call, left.len() == 1) else { continue };
                if waited >= named_after(&call).min(self.timeout / 2) {
                    self.name(member, &call, limit.max(at_least), notice);
                }
                if hung.is_none() && waited >= limit.max(at_least) {
                    member.give_up(format!("it has not answered for {}", in_words(waited)));
                    hung = Some(Arc::clone(member));
                }
            }
        }
        hung
    }

    fn limit(&self, member: &Watched, call: &Pending, is_last: bool) -> Option<Duration> {
        let timeout = match call.operation {
            _ if has_own_patience(member, call, is_last) => return None,
            _ if member.is_suspect() => self.timeout.min(SUSPECT_TIMEOUT),
            Operation::Remove => self.timeout.saturating_mul(REMOVAL_FACTOR),
            _ => self.timeout,
        };
        let speed =
            if is_last { SLOWEST_OF_LAST_BYTES_PER_SECOND } else { SLOWEST_BYTES_PER_SECOND };
        Some(timeout.saturating_add(Duration::from_secs(call.bytes / speed).min(FOR_BYTES_MAX)))
    }

    fn name(
        &mut self,
        member: &Watched,
        call: &Pending,
        limit: Duration,
        notice: &dyn Fn(Message),
    ) {
        if !self.named.iter().any(|path| path == member.path()) {
            self.named.push(member.path().to_owned());
            notice(message!(
                "the member {:?} does not answer\ndetail: pbackup is waiting to {} {:?}. After {} it counts as absent.",
                member.path(),
                call.operation,
                call.path,
                in_words(limit),
            ));
        }
    }
}

/// A call that takes this long is worth a word. A sync may have much to do.
pub fn named_after(call: &Pending) -> Duration {
    let is_sync = matches!(call.operation, Operation::Sync | Operation::SyncFilesystem);
    Duration::from_secs(if is_sync { 10 } else { 5 })
}

/// A store on another host waits out an outage. Only a small call is cut short, where another
/// member could take over.
fn has_own_patience(member: &Watched, call: &Pending, is_last: bool) -> bool {
    let is_small = matches!(call.operation, Operation::Stat | Operation::List | Operation::Lock);
    is_object(member.path()) && !member.is_suspect() && (is_last || !is_small)
}

fn in_words(duration: Duration) -> String {
    units::duration(duration.as_secs_f64())
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "a test may panic")]
mod tests {
    use blockio::{Call, Disk, Mode};
    use crossbeam_channel::bounded;

    use super::*;

    /// How many seconds' worth of ticks a write of a mebibyte survives on the first of `count`
    /// members, up to a thousand.
    fn seconds_until_absent(count: usize, answers_others: bool) -> usize {
        let (scratch, (gate, at_gate)) = (tempfile::tempdir().unwrap(), bounded(0));
        let disk = Disk::with_hook(Arc::new(move |call: Call<'_>| {
            (0..2).filter(|_| call.operation == Operation::Write).for_each(|_| _ = at_gate.recv());
            Ok(())
        }));
        let paths = [scratch.path(), "/other".as_ref()];
        let members: Vec<_> = paths[..count].iter().map(|it| Watched::member(&disk, it)).collect();
        let mut stopwatch = Stopwatch::new(Duration::from_secs(30));
        let file = disk.create(&scratch.path().join("file"), Mode(0o600)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| file.write_all(&vec![0; 1 << 20], 0));
            gate.send(()).unwrap();
            let survived = (0..10_000).take_while(|tick| {
                if answers_others && tick % 100 == 0 {
                    disk.metadata(scratch.path()).unwrap();
                }
                stopwatch.tick(&members, Duration::ZERO, &drop).is_none()
            });
            let seconds = survived.count() / 10;
            drop(gate);
            seconds
        })
    }

    #[test]
    fn a_member_that_is_slow_does_not_hang() {
        assert_eq!(seconds_until_absent(2, false), 30);
        assert_eq!(seconds_until_absent(2, true), 1000);
        assert_eq!(seconds_until_absent(1, false), 62);
    }
}
