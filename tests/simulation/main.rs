//! A seeded life of a cluster on real servers, judged against a ledger that is kept outside it.
//!
//! A seed draws [`steps`] and plays them in a [`world`]. The [`ledger`] notes what really happened.
//! After each step the [`oracle`] compares that with what pbackup lists, checks and restores.
//! pbackup only ever runs as a subprocess, so any build of it can be judged.
//!
//! | Variable | Effect |
//! |---|---|
//! | `PBACKUP_TEST_SEEDS` | One seed, or `FIRST..END` without the end. |
//! | `PBACKUP_TEST_JOBS` | How many seeds run at once. |
//! | `PBACKUP_TEST_PROGRAM` | The pbackup to judge, in place of the one that was built. |
//! | `PBACKUP_TEST_KEEP` | If set, a failing seed leaves its directory behind. |
#![allow(clippy::disallowed_methods, reason = "a test may panic")]

mod backups;
mod chores;
mod client;
mod failure;
mod ledger;
mod mistakes;
mod oracle;
mod recoveries;
mod restore;
mod server;
mod steps;
mod workshop;
mod world;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::{env, mem, thread};

use parking_lot::Mutex;

use client::Tally;
use failure::{Failure, Fault};
use workshop::Workshop;
use world::World;

const SEEDS_DEFAULT: Range<u64> = 0..6;

#[derive(Default)]
struct Results {
    tally: Tally,
    failed_seeds: BTreeMap<Fault, Vec<u64>>,
}

#[test]
fn every_restore_has_the_rows_of_the_ledger() {
    let Some(workshop) = Workshop::new() else { return };
    let (seeds, results) = (seeds(), Mutex::new(Results::default()));
    let waiting = Mutex::new(seeds.clone());
    let next_seed = || waiting.lock().next();
    thread::scope(|scope| {
        for _ in 0..jobs() {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    play(seed, &workshop, &results);
                }
            });
        }
    });
    let Results { tally, failed_seeds } = results.into_inner();
    say(&format!("simulation: {} seeds, {tally}", seeds.count()));
    for (fault, seeds) in &failed_seeds {
        say(&format!("{} failed because {fault}: {seeds:?}", seeds.len()));
    }
    assert!(failed_seeds.is_empty(), "to play one again, set PBACKUP_TEST_SEEDS to its number");
}

fn play(seed: u64, workshop: &Workshop, results: &Mutex<Results>) {
    let _deadline = testkit::Deadline::start();
    let mut world = World::new(seed, workshop);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| world.live()));
    let outcome = outcome.unwrap_or_else(|_| Err(Failure::new(Fault::Simulation, "it panicked")));
    results.lock().tally += world.client.tally;
    let Err(Failure { fault, detail }) = outcome else { return };
    results.lock().failed_seeds.entry(fault).or_default().push(seed);
    let journal = world.client.journal();
    say(&format!("\n==== seed {seed}\n{journal}==== seed {seed} failed because {fault}: {detail}"));
    if env::var_os("PBACKUP_TEST_KEEP").is_some() {
        let scratch = world.into_scratch();
        say(&format!("its files are in {:?}", scratch.path()));
        mem::forget(scratch);
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("PBACKUP_TEST_SEEDS") else { return SEEDS_DEFAULT };
    let number = |text: &str| text.parse().expect("PBACKUP_TEST_SEEDS is SEED or FIRST..END");
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "PBACKUP_TEST_SEEDS={text} names no seed");
    seeds
}

/// A seed spends about half of its time waiting for servers.
fn jobs() -> usize {
    match env::var("PBACKUP_TEST_JOBS") {
        Ok(text) => {
            text.parse().ok().filter(|jobs| *jobs > 0).expect("PBACKUP_TEST_JOBS is 1 or more")
        }
        Err(_) => 2 * thread::available_parallelism().map_or(1, usize::from),
    }
}

/// libtest holds back what `eprintln!` writes, and a long run should report as it goes.
fn say(text: &str) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}
