//! The real engine in up to four sandboxes, against a model service, under a judge.
//!
//! `generator` draws steps from a seed, `world` takes them, and `judge` checks the promises as it does.
//! A failure is shrunk and printed as a `trace`. One that is saved in `traces/` is replayed from then on.
//!
//! | Variable | Does |
//! |---|---|
//! | `SIMULATION_SEEDS=0..200000` | Runs these seeds. A single one also prints all that happens |
//! | `SIMULATION_SHRINK=40` | Shrinks so many failures of each property, in place of 4 |
//! | `SIMULATION_SAVE=DIR` | Saves the shrunken traces there |
//! | `SIMULATION_TRACE=FILE` | Replays this trace in place of the kept ones, and prints all that happens |

mod annals;
mod campaign;
mod cover;
mod disk;
mod generator;
mod judge;
mod ledger;
mod mount;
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

use crate::{
    campaign::{Findings, in_parallel},
    generator::{AGENT_SEEDS, LONE_SEEDS, PARTIAL_SEEDS},
    setup::Safeguard,
    trace::{Step, Trace},
    verdict::Branch,
    world::World,
};

const DEFAULT_SEEDS: Range<u64> = 0..1200;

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
    check_seeds(PARTIAL_SEEDS..PARTIAL_SEEDS + 500, |branch| branch >= Branch::Evicted);
}

#[test]
fn a_lone_writer_is_never_overruled() {
    check_seeds(LONE_SEEDS..LONE_SEEDS + 500, |_| false);
}

fn check_seeds(default: Range<u64>, must_reach: fn(Branch) -> bool) {
    let seeds = seeds().unwrap_or(default.clone());
    let findings = Findings::of(seeds.clone());
    println!("runs that reached each branch: {:?}", findings.reached);
    let most = env::var("SIMULATION_SHRINK")
        .map_or(4, |it| it.parse().expect("SIMULATION_SHRINK is a number"));
    let failures =
        findings.describe_failures(most, env::var_os("SIMULATION_SAVE").as_ref().map(Path::new));
    assert!(failures.is_empty(), "\n{failures}");
    if seeds == default {
        let missed: Vec<_> = Branch::ALL
            .iter()
            .filter(|it| must_reach(**it) && !findings.reached.contains_key(it))
            .collect();
        assert!(missed.is_empty(), "no run reached {missed:?}");
    }
}

#[test]
fn kept_traces_hold() {
    let chosen = env::var_os("SIMULATION_TRACE").map(PathBuf::from);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/simulation/traces");
    let kept = || fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    let files: Vec<_> = chosen.clone().map_or_else(kept, |file| vec![file]);
    let failure = |file: &PathBuf| {
        let trace: Trace = fs::read_to_string(file).unwrap().parse().unwrap();
        let fault = World::replay(&trace.0, chosen.is_some()).verdict.err()?;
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
        let safeguard = Safeguard::ALL[number];
        let first = if safeguard == Safeguard::Marks { PARTIAL_SEEDS } else { 0 };
        let noticed = DEFAULT_SEEDS.map(|seed| first + seed).find_map(|seed| {
            let mut run = generator::run(seed, Some(safeguard), false);
            let fault = run.verdict.err()?;
            run.trace.0.retain(|step| *step != Step::Without(safeguard));
            World::replay(&run.trace.0, false).verdict.is_ok().then_some((seed, fault))
        });
        println!("without {safeguard:?}: {noticed:?}");
        unnoticed.lock().extend(noticed.is_none().then_some(safeguard));
    });
    assert_eq!(unnoticed.into_inner(), []);
}
