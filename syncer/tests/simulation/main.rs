//! The real engine under a seeded scheduler: two or three mounts, a model service and a paused clock.
//!
//! A seed decides every edit, the order of every message, and each lost reply, dropped socket and
//! crash. `SIMULATION_SEEDS=0..100000` runs more of them; a single seed also prints its history.

mod disk;
mod judge;
mod ledger;
mod mount;
mod service;
mod world;

use std::ops::Range;

use world::{Safeguards, World};

const DEFAULT_SEEDS: Range<u64> = 0..400;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SIMULATION_SEEDS is N or FROM..TO");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

fn failures(seeds: Range<u64>, safeguards: Safeguards) -> impl Iterator<Item = String> {
    let verbose = seeds.end - seeds.start == 1;
    seeds.filter_map(move |seed| {
        Some(format!("seed {seed}: {}", World::new(seed, safeguards, verbose).run().err()?))
    })
}

#[test]
fn mounts_converge_and_lose_nothing_and_never_lie() {
    let failures: Vec<_> = failures(seeds(), Safeguards::ALL).take(20).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn seeds_that_once_found_a_fault_hold() {
    for (seed, fault) in [
        (1160, "with no feed, a late event met a row that had been forgotten"),
        (1638, "the inline content of an old event was placed as a newer revision"),
        (1850, "a read from before a lost cursor outlived the listing after it"),
        (2883, "a cursor that expired between a page and its anchor was taken for a reset"),
        (2992, "with no feed, late events outlived the listing after them"),
        (2997, "a file created after a wipe was taken for an edit of the one before"),
        (3974, "an old event was trusted over a guess that a newer reply had led to"),
        (8581, "a crash while placing forgot a write in doubt"),
        (20833, "a write lost its key to an earlier delete that was also in doubt"),
        (25110, "events expired unseen while there was no cursor"),
        (46065, "a restart forgot a write in doubt, which then landed"),
    ] {
        assert_eq!(World::new(seed, Safeguards::ALL, false).run().err(), None, "{fault}");
    }
}

#[test]
fn a_seed_always_plays_out_the_same_way() {
    let run = || World::new(7, Safeguards::ALL, false).run();
    assert_eq!(run(), run());
}

#[test]
fn removing_any_safeguard_is_noticed() {
    for (safeguards, symptom) in [
        (Safeguards { preconditions: false, ..Safeguards::ALL }, "was lost"),
        (Safeguards { identities: false, ..Safeguards::ALL }, "applied twice"),
        (Safeguards { journal: false, ..Safeguards::ALL }, "never touched"),
        (Safeguards { writer_check: false, ..Safeguards::ALL }, "was lost"),
    ] {
        assert!(
            failures(0..5000, safeguards).any(|failure| failure.contains(symptom)),
            "{safeguards:?}"
        );
    }
}
