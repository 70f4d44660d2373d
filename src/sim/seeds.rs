//! The tests that run the simulator.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use super::checks::Coverage;
use super::world::World;
use crate::planted::{self, Bug};

const SEEDS: Range<u64> = 0..400;

/// The default seeds must lead to each of these.
const COVERED: [&str; 24] = [
    "a conflict",
    "a crossed space that matches the model",
    "a death in a write",
    "a divergence",
    "a failed write",
    "a former master",
    "a gap",
    "a linearizable read",
    "a long read",
    "a plain read",
    "a quorum that timed out",
    "a refused write",
    "a rejoin",
    "a removed member",
    "a replaced member",
    "a run that converged",
    "a stalled log",
    "a twin",
    "a wait for an operator",
    "an LSN that was given again",
    "an acknowledged write",
    "an election",
    "an index build",
    "an overridden write",
];

/// Gives the world as the run has left it, or the message of its panic.
fn simulate(seed: u64) -> Result<World, String> {
    planted::IS_SIMULATED.set(true);
    let mut world = World::new(seed);
    match panic::catch_unwind(AssertUnwindSafe(|| world.run())) {
        Ok(()) => Ok(world),
        Err(panic) => {
            let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
            Err(text.or(panic.downcast_ref().cloned()).unwrap_or_default())
        }
    }
}

pub fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("LYCOSA_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("LYCOSA_SEEDS must be SEED or FIRST..END");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn every_promise_holds() {
    let seeds = chosen_seeds().unwrap_or(SEEDS);
    #[cfg(feature = "cli")]
    let _log = (seeds.end == seeds.start + 1).then(|| {
        let log = tracing_subscriber::fmt().without_time().with_target(false).with_test_writer();
        tracing::subscriber::set_default(log.with_max_level(tracing::Level::DEBUG).finish())
    });
    let (mut coverage, mut failed) = (Coverage::new(), Vec::new());
    for seed in seeds.clone() {
        match simulate(seed) {
            Ok(world) => {
                for (what, count) in world.checks.coverage {
                    *coverage.entry(what).or_default() += count;
                }
            }
            Err(cause) => {
                println!("seed {seed}: {cause}");
                failed.push(seed);
            }
        }
    }
    println!("seeds {seeds:?}: {coverage:#?}");
    assert_eq!(failed, [0; 0], "LYCOSA_SEEDS=SEED prints the log of one of these");
    let missing = Vec::from_iter(COVERED.iter().filter(|what| !coverage.contains_key(*what)));
    assert!(seeds != SEEDS || missing.is_empty(), "no seed has led to {missing:?}");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let digest = |seed| simulate(seed).unwrap().network.digest;
    for seed in 0..20 {
        assert_eq!(digest(seed), digest(seed), "seed {seed}");
    }
    assert_ne!(digest(0), digest(1));
}

#[test]
fn each_planted_bug_is_caught() {
    for bug in Bug::ALL {
        planted::plant(Some(*bug));
        let caught = SEEDS.into_iter().find_map(|seed| Some((seed, simulate(seed).err()?)));
        let (seed, cause) = caught.unwrap_or_else(|| panic!("{bug:?} is not caught"));
        planted::plant(None);
        assert!(simulate(seed).is_ok(), "seed {seed} fails without {bug:?} too");
        println!("{bug:?} is caught by seed {seed}: {}", cause.lines().next().unwrap_or_default());
    }
}
