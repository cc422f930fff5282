//! A cluster's life, drawn from a seed and played against the planner alone.
//!
//! `steps` is what operators and servers do, and `promises` is what has to hold after each step,
//! except within the `limits`.
//! `PBACKUP_MODEL_SEEDS=FIRST..END` plays other seeds than the usual ones.

mod limits;
mod promises;
mod steps;

use std::ops::Range;

use fastrand::Rng;

use self::steps::Step;
use super::world::{DB, ServerIndex, World};

const SEEDS: Range<u64> = 0..500;
const STEPS: usize = 30;

/// The broken promise, if any.
type Verdict = Result<(), String>;

/// What the operator knows, and the repository does not.
struct Life {
    world: World,
    production: ServerIndex,
    /// Every server that has been production, oldest first.
    reigns: Vec<ServerIndex>,
    standby: Option<ServerIndex>,
    /// The rehearsals and clones that were not given up. The last one may be running.
    rivals: Vec<ServerIndex>,
    running_rival: Option<ServerIndex>,
    /// Whether something was lost or forgotten.
    is_damaged: bool,
    /// For rows, restore points and backups.
    last_number: u32,
}

impl Life {
    fn new(is_release_1: bool) -> Self {
        let mut world = World::new();
        world.is_release_1 = is_release_1;
        world.take(DB, "b0x");
        Self {
            world,
            production: DB,
            reigns: vec![DB],
            standby: None,
            rivals: Vec::new(),
            running_rival: None,
            is_damaged: false,
            last_number: 0,
        }
    }

    fn is_without_mistakes(&self) -> bool {
        !self.is_damaged && self.rivals.is_empty()
    }
}

/// Says whether the life was played to its end, and not cut off by one of the `limits`.
fn play(steps: &[Step], is_release_1: bool) -> Result<bool, (usize, String)> {
    let mut life = Life::new(is_release_1);
    for (index, step) in steps.iter().enumerate() {
        let before = life.world.repository.summary();
        // Giving up the one twin can take the backups of both, and leave no trace of the mistake.
        let was_mistaken = matches!(step, Step::GiveUpRivals) && life.mistakes_a_twin();
        let verdict =
            life.apply(*step).and_then(|()| life.check(life.world.repository.summary() != before));
        if verdict.is_err()
            && (was_mistaken || life.mistakes_a_twin() || life.has_archived_a_child_of_a_twin())
        {
            return Ok(false);
        }
        verdict.map_err(|broken| (index, broken))?;
    }
    Ok(true)
}

/// Leaves out each step without which a promise is broken all the same.
fn shorten(mut steps: Vec<Step>, is_release_1: bool) -> Vec<Step> {
    let without = |steps: &[Step], at: usize| [&steps[..at], &steps[at + 1..]].concat();
    while let Some(at) =
        (0..steps.len()).rev().find(|at| play(&without(&steps, *at), is_release_1).is_err())
    {
        steps.remove(at);
    }
    steps
}

fn play_seeds(draw: fn(&mut Rng) -> Step, is_release_1: bool) {
    let seeds = std::env::var("PBACKUP_MODEL_SEEDS").map_or(SEEDS, |text| {
        let (first, end) = text.split_once("..").expect("the form is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut failures, mut excused) = (Vec::new(), Vec::new());
    for seed in seeds.clone() {
        let mut rng = Rng::with_seed(seed);
        let steps: Vec<_> = (0..STEPS).map(|_| draw(&mut rng)).collect();
        let result = play(&steps, is_release_1);
        excused.extend((result == Ok(false)).then_some(seed));
        if let Err((index, _)) = result {
            let steps = shorten(steps[..=index].into(), is_release_1);
            let (_, broken) = play(&steps, is_release_1).expect_err("it was shortened so");
            let steps: String = steps.iter().map(|step| format!("\n  {step:?}")).collect();
            failures.push(format!("seed {seed}: {broken}{steps}"));
        }
        if failures.len() == 4 {
            break;
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    // The limits apply to about one life in a thousand. Many more would hide a bug.
    assert!(excused.len() <= 2 + seeds.count() / 200, "too many are excused: {excused:?}");
}

#[test]
fn a_life_without_mistakes_never_gets_a_warning_or_a_refusal() {
    play_seeds(Step::ordinary, false);
}

#[test]
fn rehearsals_and_clones_never_give_a_wrong_result() {
    play_seeds(Step::with_rivals, false);
}

#[test]
fn losses_and_forgotten_flags_never_give_a_wrong_result() {
    play_seeds(Step::any, false);
}

#[test]
fn a_repository_of_release_1_keeps_the_same_promises() {
    play_seeds(Step::with_rivals, true);
}

#[test]
fn so_does_one_that_is_upgraded_on_the_way() {
    play_seeds(|rng| if rng.u8(..12) == 0 { Step::Upgrade } else { Step::any(rng) }, true);
}

#[test]
fn calendar_rules_and_holds_leave_holes_and_break_no_promise() {
    fn with_days(rng: &mut Rng, other: fn(&mut Rng) -> Step) -> Step {
        match rng.u8(..8) {
            0 => Step::Wait { seconds: 86_400 },
            1 => Step::KeepDaily { days: rng.usize(1..4), held: rng.usize(..6) },
            _ => other(rng),
        }
    }
    play_seeds(|rng| with_days(rng, Step::ordinary), false);
    play_seeds(|rng| with_days(rng, Step::any), false);
}
