//! What can happen next, and how likely it is.

use fastrand::Rng;

use crate::backups::{BackupOptions, Retention, Source};
use crate::client::faketime;
use crate::failure::Result;
use crate::recoveries::{Ending, Failover, TargetKind};
use crate::restore::Role;
use crate::world::World;

const CLOCK_OFFSETS: [&str; 4] = ["-1d", "-5m", "+5m", "+1d"];

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Write,
    SwitchWal,
    Crash,
    Backup(BackupOptions),
    Expire(Retention),
    Hold,
    /// `combine --into-repo`
    Combine,
    /// A `take --resume` is killed.
    Interrupt,
    /// `wal-receive`
    Receive,
    /// A member is lost for good, and `repair` fills its successor.
    ReplaceDisk,
    /// `verify`, `drill` and `find`
    Prove,
    /// `copy`, and a restore from there.
    OffSite,
    Mount(TargetKind),
    Failover(Failover),
    /// A recovery beside production, which is looked at and thrown away.
    Inspect(Role, TargetKind),
    /// A recovery that takes production's place. With [`Role::Copy`], the flag was forgotten.
    Replace(Role, TargetKind, Ending),
    /// A standby is promoted, archives, and is thrown away.
    Rehearsal,
    /// A copy runs the nightly job, and is thrown away.
    Clone(TargetKind),
    ClockJump(&'static str),
    LoseMember,
    ReturnMember,
    /// Somebody notices that production does not archive.
    StartArchiving,
    /// Somebody does all that `check` asks for.
    Mend,
}

impl Step {
    fn is_mistake(self) -> bool {
        match self {
            Self::Backup(options) => options.source == Source::StaleStandby,
            Self::Replace(role, _, ending) => role == Role::Copy || ending == Ending::CrashAndHurry,
            Self::Rehearsal | Self::Clone(_) | Self::ClockJump(_) | Self::LoseMember => true,
            _ => false,
        }
    }
}

impl World<'_> {
    pub fn draw_step(&mut self) -> Step {
        let mut steps = candidates(&mut self.random);
        steps.retain(|(_, step)| self.allows(*step));
        let mut lot = self.random.u32(..steps.iter().map(|(weight, _)| weight).sum::<u32>());
        for (weight, step) in steps {
            match lot.checked_sub(weight) {
                Some(rest) => lot = rest,
                None => return step,
            }
        }
        unreachable!("the lot is less than the sum of the weights")
    }

    fn allows(&self, step: Step) -> bool {
        let production = &self.ledger[self.ledger.production()];
        let is_whole = self.client.absent.is_none();
        match step {
            _ if step.is_mistake() && !self.is_careless => false,
            Step::Write | Step::SwitchWal | Step::Crash | Step::Expire(_) => true,
            Step::ClockJump(_) => faketime().is_some(),
            Step::Backup(options) if production.archives => is_whole || !options.is_of_standby(),
            Step::Backup(options) => options.has_wal && !options.is_of_standby(),
            Step::ReturnMember => !is_whole,
            Step::Inspect(..) | Step::Replace(..) | Step::Hold | Step::Combine => is_whole,
            Step::Prove | Step::Mount(_) => is_whole,
            Step::Interrupt => self.client.habits.resumes,
            Step::ReplaceDisk => self.client.habits.has_parity && !self.may_lack_parity,
            Step::StartArchiving => {
                !production.archives && self.ledger.is_unused(production.timeline)
            }
            // The rest needs a standby, or would take the number of a timeline that is not archived.
            _ if !is_whole || !production.archives => false,
            Step::Failover(_) | Step::Rehearsal | Step::Clone(_) => true,
            Step::Receive | Step::OffSite => true,
            Step::LoseMember => self.client.members.len() > 1,
            Step::Mend => !self.client.is_blameless,
        }
    }

    pub fn play(&mut self, step: Step) -> Result {
        self.client.is_blameless &= !step.is_mistake();
        // The application does not wait for the DBA, so any step can meet unarchived commits.
        self.write(0..=2)?;
        self.settle()?;
        match step {
            Step::Write => self.write(1..=3),
            Step::SwitchWal => self.switch_wal(),
            Step::Crash => self.crash_production().and_then(|()| self.production.start(&[])),
            Step::Backup(options) => self.back_up(options),
            Step::Expire(retention) => self.expire(retention),
            Step::Hold => self.hold(),
            Step::Combine => self.combine(),
            Step::Interrupt => self.interrupt_take(),
            Step::Receive => self.receive(),
            Step::ReplaceDisk => self.replace_disk(),
            Step::Prove => self.prove(),
            Step::OffSite => self.restore_from_copy(),
            Step::Mount(kind) => self.inspect_mount(kind),
            Step::Failover(kind) => self.fail_over(kind),
            Step::Inspect(role, kind) => self.inspect(role, kind),
            Step::Replace(role, kind, ending) => self.replace(role, kind, ending),
            Step::Rehearsal => self.rehearse(),
            Step::Clone(kind) => self.run_job_on_clone(kind),
            Step::ClockJump(offset) => self.set_clock(offset),
            Step::LoseMember => self.lose_member(),
            Step::ReturnMember => self.return_member(),
            Step::StartArchiving => self.start_archiving(),
            Step::Mend => self.mend(),
        }
    }
}

/// One step of each kind, with its weight. Those that end a mistake are heavy, or else most of a
/// careless seed would see only refusals.
fn candidates(random: &mut Rng) -> Vec<(u32, Step)> {
    let mut steps = vec![
        (3, Step::Write),
        (8, Step::SwitchWal),
        (3, Step::Crash),
        (8, Step::Expire(Retention::draw(random))),
        (3, Step::Hold),
        (3, Step::Combine),
        (5, Step::Interrupt),
        (5, Step::Receive),
        (5, Step::ReplaceDisk),
        (2, Step::Prove),
        (3, Step::OffSite),
        (3, Step::Mount(pick(random, &TargetKind::ALL))),
        (6, Step::Failover(pick(random, &Failover::ALL))),
        (5, Step::Rehearsal),
        (5, Step::Clone(pick(random, &TargetKind::ALL))),
        (3, Step::ClockJump(pick(random, &CLOCK_OFFSETS))),
        (4, Step::LoseMember),
        (20, Step::ReturnMember),
        (14, Step::StartArchiving),
        (10, Step::Mend),
    ];
    for (weight, source) in [
        (9, Source::Primary),
        (5, Source::Standby),
        (3, Source::Stopped),
        (2, Source::StaleStandby),
    ] {
        steps.push((weight, Step::Backup(BackupOptions::draw(source, random))));
    }
    for role in [Role::Copy, Role::Standby] {
        steps.push((3, Step::Inspect(role, pick(random, &TargetKind::ALL))));
    }
    for (weight, role) in [(8, Role::Replacement), (3, Role::Standby), (4, Role::Copy)] {
        let (kind, ending) = (pick(random, &TargetKind::ALL), pick(random, &Ending::ALL));
        steps.push((weight, Step::Replace(role, kind, ending)));
    }
    steps
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
