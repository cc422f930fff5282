//! Which stretches form a parity group, and which destinations get its parity.
//!
//! A group has one seat for each destination, for a stretch of its data or for parity. The more
//! seats are taken, the less room parity needs. So a destination that is far ahead of the others
//! waits for them, unless enough are waiting to form a group by themselves. That way all write at
//! their own speed, but for the M fastest, whose further speed could only make narrower groups.
//!
//! This module only decides; it does no I/O and reads no clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use blockio::Buffer;

use crate::parity::{ParityGroup, Stretch};
use crate::writing::cutter::CutStretch;

/// A destination with this many stretches outside any group gets no more frames.
pub const LEAD_STRETCHES: usize = 8;
/// Enough parity to keep a destination busy.
const PARITY_LOAD_MAX: usize = 4;

/// Too few destinations have room.
#[derive(Debug)]
pub struct NoRoom;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Intake {
    #[default]
    Open,
    Full,
    /// It has failed. Parity still goes to it, and is not written: it is a loss that every group
    /// has to bear anyway, and `repair` gives its successor a full share.
    Dropped,
}

/// Why groups have to form although some seats would stay empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupingNeed {
    None,
    /// A frame waits, and no destination takes it.
    Stalled,
    /// No destination may keep more stretches than this outside a group.
    Drain(usize),
}

/// The data of a group, in memory until all its parity is written.
pub struct GroupData {
    /// Each with its destination.
    pub cuts: Vec<(usize, Arc<CutStretch>)>,
    /// The first writer that needs it computes it all.
    pub parity: OnceLock<Vec<Buffer>>,
}

/// One parity stretch, for a writer to put on `destination`.
pub struct ParityTask {
    pub data: Arc<GroupData>,
    pub rank: usize,
    pub destination: usize,
    group: u64,
}

#[derive(Default)]
struct Seat {
    intake: Intake,
    ungrouped: VecDeque<Arc<CutStretch>>,
    due: VecDeque<ParityTask>,
    writing: usize,
    /// The number of groups that it has had a seat in.
    taken: u64,
}

struct FormedGroup {
    data: Arc<GroupData>,
    written: Vec<Option<Stretch>>,
}

pub struct Grouping {
    parity: usize,
    seats: Vec<Seat>,
    formed: BTreeMap<u64, FormedGroup>,
    formed_count: u64,
    done: Vec<ParityGroup>,
}

impl Seat {
    fn load(&self) -> usize {
        self.due.len() + self.writing
    }

    fn is_ahead(&self) -> bool {
        self.intake == Intake::Open && self.ungrouped.len() >= LEAD_STRETCHES
    }
}

impl Grouping {
    pub fn new(destinations: usize, parity: usize) -> Self {
        let seats = (0..destinations).map(|_| Seat::default()).collect();
        Self { parity, seats, formed: BTreeMap::new(), formed_count: 0, done: Vec::new() }
    }

    pub fn add(&mut self, destination: usize, cuts: impl IntoIterator<Item = CutStretch>) {
        self.seats[destination].ungrouped.extend(cuts.into_iter().map(Arc::new));
    }

    /// The number of its stretches that are in no group.
    pub fn lead(&self, destination: usize) -> usize {
        self.seats[destination].ungrouped.len()
    }

    pub fn is_ahead(&self, destination: usize) -> bool {
        self.seats[destination].is_ahead()
    }

    /// The number of groups whose parity is not all written.
    pub fn unwritten(&self) -> usize {
        self.formed.len()
    }

    pub fn is_drained(&self) -> bool {
        self.formed.is_empty() && self.seats.iter().all(|seat| seat.ungrouped.is_empty())
    }

    pub fn take_groups(&mut self) -> Vec<ParityGroup> {
        std::mem::take(&mut self.done)
    }

    /// Says whether any group has formed.
    pub fn form(&mut self, need: GroupingNeed) -> Result<bool, NoRoom> {
        let takers = self.seats.iter().filter(|seat| seat.intake != Intake::Full).count();
        let is_stranded = |seat: &Seat| {
            !seat.ungrouped.is_empty()
                && takers - usize::from(seat.intake != Intake::Full) < self.parity
        };
        if self.seats.iter().any(is_stranded) {
            return Err(NoRoom);
        }
        let before = self.formed_count;
        while let Some(holders) = self.wide_holders().or_else(|| self.narrow_holders(need)) {
            let others = self.seats.iter_mut().enumerate().filter(|(at, _)| !holders.contains(at));
            let cuts = others.filter_map(|(at, seat)| Some((at, seat.ungrouped.pop_front()?)));
            let data = Arc::new(GroupData { cuts: cuts.collect(), parity: OnceLock::new() });
            let (group, seated) = (self.formed_count, data.cuts.iter().map(|(at, _)| at));
            seated.chain(&holders).for_each(|at| self.seats[*at].taken += 1);
            for (rank, destination) in holders.into_iter().enumerate() {
                let task = ParityTask { data: Arc::clone(&data), rank, destination, group };
                self.seats[destination].due.push_back(task);
            }
            self.formed.insert(group, FormedGroup { data, written: vec![None; self.parity] });
            self.formed_count += 1;
        }
        Ok(self.formed_count > before)
    }

    /// For a group in which every destination that has room takes a seat.
    fn wide_holders(&self) -> Option<Vec<usize>> {
        let holders = self.holders(|seat| seat.load() < PARITY_LOAD_MAX)?;
        let is_seated = |(at, seat): (usize, &Seat)| {
            seat.intake == Intake::Full || !seat.ungrouped.is_empty() || holders.contains(&at)
        };
        self.seats.iter().enumerate().all(is_seated).then_some(holders)
    }

    fn narrow_holders(&self, need: GroupingNeed) -> Option<Vec<usize>> {
        match need {
            GroupingNeed::None => None,
            GroupingNeed::Stalled => {
                let is_idle = |seat: &Seat| {
                    (seat.is_ahead() || seat.intake == Intake::Dropped)
                        && seat.load() < PARITY_LOAD_MAX
                };
                let idle = self.seats.iter().filter(|seat| is_idle(seat)).count();
                (idle > self.parity).then(|| self.holders(is_idle))?
            }
            GroupingNeed::Drain(kept) => {
                let is_due = self.seats.iter().any(|seat| seat.ungrouped.len() > kept);
                // The end of the backup would wait for parity that went to a slow one.
                let keeps_up = |seat: &Seat| 3 * seat.taken >= 2 * self.formed_count;
                is_due.then(|| self.holders(keeps_up).or_else(|| self.holders(|_| true)))?
            }
        }
    }

    /// Those of the `eligible` that have the least data to offer, if another then has some.
    fn holders(&self, eligible: impl Fn(&Seat) -> bool) -> Option<Vec<usize>> {
        let may_hold =
            |at: &usize| self.seats[*at].intake != Intake::Full && eligible(&self.seats[*at]);
        let mut holders: Vec<_> = (0..self.seats.len()).filter(may_hold).collect();
        holders.sort_by_key(|at| match &self.seats[*at] {
            Seat { intake: Intake::Dropped, ungrouped, .. } if ungrouped.is_empty() => (0, 0, 0),
            // It gets no more data, so what it has would never become the most.
            Seat { intake: Intake::Dropped, .. } => (2, 0, 0),
            seat => (1, seat.ungrouped.len(), seat.load()),
        });
        holders.truncate(self.parity);
        let has_data =
            |(at, seat): (usize, &Seat)| !seat.ungrouped.is_empty() && !holders.contains(&at);
        (holders.len() == self.parity && self.seats.iter().enumerate().any(has_data))
            .then_some(holders)
    }

    pub fn take(&mut self, destination: usize) -> Option<ParityTask> {
        let seat = &mut self.seats[destination];
        seat.due.pop_front().inspect(|_| seat.writing += 1)
    }

    pub fn written(&mut self, task: ParityTask, stretch: Stretch) {
        self.seats[task.destination].writing -= 1;
        let Some(formed) = self.formed.get_mut(&task.group) else { return };
        formed.written[task.rank] = Some(stretch);
        if let Some(parity) = formed.written.iter().copied().collect() {
            let data = formed.data.cuts.iter().map(|(_, cut)| cut.stretch).collect();
            self.done.push(ParityGroup { data, parity });
            self.formed.remove(&task.group);
        }
    }

    /// For a task that has failed. Its destination is about to be retired.
    pub fn hand_back(&mut self, task: ParityTask) {
        let seat = &mut self.seats[task.destination];
        seat.writing -= 1;
        if self.formed.contains_key(&task.group) {
            seat.due.push_front(task);
        }
    }

    /// Every other seat of a group may be taken. So one whose parity does not fit is dissolved, and
    /// any parity that it has elsewhere is left unused.
    pub fn retire(&mut self, destination: usize, intake: Intake) {
        let seat = &mut self.seats[destination];
        seat.intake = seat.intake.max(intake);
        if seat.intake != Intake::Full {
            return;
        }
        for ParityTask { group, data, .. } in std::mem::take(&mut seat.due) {
            self.formed.remove(&group);
            self.seats.iter_mut().for_each(|seat| seat.due.retain(|task| task.group != group));
            for (at, cut) in &data.cuts {
                self.seats[*at].ungrouped.push_front(Arc::clone(cut));
            }
        }
    }
}

impl ParityTask {
    pub fn bytes(&self) -> usize {
        crate::parity::width(self.data.cuts.iter().map(|(_, cut)| cut.stretch.bytes as usize))
    }
}
