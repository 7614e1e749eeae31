//! The real engine in up to four sandboxes, against a model service, under a judge.
//!
//! `generator` draws steps from a seed, and `enumerator` tries every order of a few. `world` takes them,
//! while `oracle` and `judge` check the promises. A failure is shrunk and printed as a `trace`. One that is
//! saved in `traces/` is replayed from then on. `docs/simulation.md` has the variables that steer all this.

mod annals;
mod branches;
mod campaign;
mod cover;
mod disk;
mod enumerator;
mod gate;
mod generator;
mod judge;
mod ledger;
mod mount;
mod oracle;
mod paths;
mod service;
mod setup;
mod shrink;
mod text;
mod trace;
mod verdict;
mod world;

use std::{
    env, fs,
    ops::Range,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use tracing::Level;

use crate::{
    campaign::{Ceiling, in_parallel},
    enumerator::ALPHABETS,
    generator::{AGENT_SEEDS, IS_DENSE, LONE_SEEDS, PARTIAL_SEEDS},
    setup::{Given, Safeguard},
    trace::{Step, Trace},
    verdict::{Branch, Property},
    world::World,
};

const DEFAULT_SEEDS: Range<u64> = 0..1200;
const SEEDED: Ceiling = Ceiling { expiring: 8, inconvenient: 1 };
const DENSE: Ceiling = Ceiling { expiring: 40, inconvenient: 1 };
const ENUMERATED: Ceiling = Ceiling { expiring: 4, inconvenient: 1 };

fn seeds() -> Option<Range<u64>> {
    let text = env::var("SIMULATION_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SIMULATION_SEEDS is N or FROM..TO");
    let one = || number(&text)..number(&text) + 1;
    Some(text.split_once("..").map_or_else(one, |(from, to)| number(from)..number(to)))
}

#[test]
fn seeds_keep_every_promise_and_reach_every_branch() {
    check_seeds(DEFAULT_SEEDS, |branch| branch < Branch::Published);
}

#[test]
fn agents_review_publish_and_restore() {
    check_seeds(AGENT_SEEDS..AGENT_SEEDS + 500, |branch| {
        (Branch::Published..Branch::Evicted).contains(&branch)
    });
}

#[test]
fn mounts_that_are_lazy_exclude_or_evict() {
    check_seeds(PARTIAL_SEEDS..PARTIAL_SEEDS + 500, |branch| {
        (Branch::Evicted..Branch::Loaded).contains(&branch)
    });
}

#[test]
fn a_lone_writer_is_never_overruled() {
    check_seeds(LONE_SEEDS..LONE_SEEDS + 500, |_| false);
}

fn check_seeds(default: Range<u64>, must_reach: fn(Branch) -> bool) {
    let seeds = seeds().unwrap_or(default.clone());
    let verbose = seeds.end - seeds.start == 1;
    let ceiling = if *IS_DENSE { DENSE } else { SEEDED };
    let reached = campaign::check("seeds", seeds.clone(), ceiling, |seed| {
        generator::run(seed, None, verbose)
    });
    let missed = Branch::ALL.iter().filter(|it| must_reach(**it) && !reached.contains(it));
    let missed: Vec<_> = missed.filter(|_| seeds == default).collect();
    assert!(missed.is_empty(), "no run reached {missed:?}");
}

#[test]
fn every_short_sequence_of_each_alphabet() {
    let length = env::var("SIMULATION_MOVES")
        .map_or(3, |it| it.parse().expect("SIMULATION_MOVES is a number"));
    let chosen = env::var("SIMULATION_ALPHABET").ok();
    for alphabet in ALPHABETS.iter().filter(|it| chosen.as_ref().is_none_or(|name| name == it.name))
    {
        let numbers = seeds().unwrap_or(0..alphabet.sequences(length));
        campaign::check(alphabet.name, numbers, ENUMERATED, |number| alphabet.run(length, number));
    }
}

#[test]
fn a_sample_of_long_sequences() {
    campaign::check("sample", seeds().unwrap_or(0..500), ENUMERATED, enumerator::sample);
}

/// The gate carries the promise, and no guess does. So only that promise is asked for here.
#[test]
fn no_line_is_nowhere_with_renames_unguessed_or_guessed_at_random() {
    let anything = Ceiling { expiring: 1000, inconvenient: 1000 };
    for given in [Given::NoPairing, Given::FalsePairing] {
        campaign::check(&format!("{given:?}"), seeds().unwrap_or(0..300), anything, |number| {
            let run = if number % 2 == 0 {
                generator::run(number, None, false)
            } else {
                enumerator::sample(number)
            };
            let mut run = World::replay(&[&[Step::Given(given)], &run.trace.0[..]].concat(), false);
            run.faults.retain(|it| matches!(it.property, Property::Lost | Property::Expiring));
            run
        });
    }
}

#[test]
fn kept_traces_hold() {
    let chosen = env::var_os("SIMULATION_TRACE").map(PathBuf::from);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/simulation/traces");
    let kept = || fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let files: Vec<_> = chosen.clone().map_or_else(kept, |file| vec![file]);
    let decisions = tracing_subscriber::fmt().with_max_level(Level::TRACE).without_time();
    let _log = chosen.is_some().then(|| tracing::subscriber::set_default(decisions.finish()));
    let failure = |file: &PathBuf| {
        let trace: Trace = fs::read_to_string(file).unwrap().parse().unwrap();
        let faults = World::replay(&trace.0, chosen.is_some()).faults;
        let fault =
            faults.into_iter().find(|it| !trace.0.contains(&Step::Tolerate(it.property)))?;
        Some(format!("{}: {:?}: {}", file.file_name()?.display(), fault.property, fault.detail))
    };
    let mut failures: Vec<_> = files.iter().filter_map(failure).collect();
    failures.sort();
    assert!(!files.is_empty() && failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn the_text_of_a_run_replays_it_exactly() {
    for seed in
        (0..40).chain(AGENT_SEEDS..AGENT_SEEDS + 20).chain(PARTIAL_SEEDS..PARTIAL_SEEDS + 10)
    {
        let run = generator::run(seed, None, false);
        let trace: Trace = run.trace.to_string().parse().unwrap();
        assert_eq!(World::replay(&trace.0, false), run, "seed {seed}");
    }
}

/// Some run must fail without the safeguard, and pass with it.
#[test]
fn removing_any_safeguard_is_noticed() {
    let unnoticed = Mutex::new(Vec::new());
    in_parallel(Safeguard::ALL.len(), |number| {
        let (safeguard, likely) = Safeguard::ALL[number];
        let first = if safeguard == Safeguard::Marks { PARTIAL_SEEDS } else { 0 };
        let seeds = (likely..DEFAULT_SEEDS.end).chain(0..likely);
        let noticed = seeds.map(|seed| first + seed).find_map(|seed| {
            let mut run = generator::run(seed, Some(safeguard), false);
            let fault = run.faults.pop()?;
            run.trace.0.retain(|step| *step != Step::Without(safeguard));
            World::replay(&run.trace.0, false).faults.is_empty().then_some((seed, fault))
        });
        println!("without {safeguard:?}: {noticed:?}");
        unnoticed.lock().extend(noticed.is_none().then_some(safeguard));
    });
    assert_eq!(unnoticed.into_inner(), []);
}
