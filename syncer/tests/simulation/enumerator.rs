//! Every short sequence of a few moves, and a sample of the longer ones.
//!
//! Seeds spread over all that can happen, and so seldom meet one rare order. An alphabet has only the
//! moves of one kind of trouble, on one or two files, and each order of them is tried.

use fastrand::Rng;

use crate::{
    trace::{Step, Trace},
    world::{Run, World},
};

/// How long a sampled sequence is.
const SAMPLED_MOVES: usize = 10;

pub struct Alphabet {
    pub name: &'static str,
    /// As in a trace, with `;` between steps.
    opening: &'static str,
    moves: &'static [&'static str],
}

pub const ALPHABETS: &[Alphabet] = &[
    // Two users rename two files with the same bytes onto each other.
    Alphabet {
        name: "twins",
        opening: "service write a append; service copy a b; \
                  mount 0 start daemon; mount 1 start daemon; sync 7000",
        moves: &[
            "user 0 rename a b",
            "user 0 rename b a",
            "user 0 write a append",
            "user 1 rename a b",
            "user 1 rename b a",
            "user 1 write a append",
            "run 0 200",
            "run 1 200",
            "mount 0 crash; mount 0 start daemon",
            "mount 0 die-after 1",
            "wire 0 lose-reply write",
            "wire 0 lose-reply delete",
            "service restore 1",
        ],
    },
    // Two users rotate one log, and one of them flushes.
    Alphabet {
        name: "rotation",
        opening: "service write a append; mount 0 start daemon; mount 1 start daemon; sync 7000",
        moves: &[
            "user 0 rename a b",
            "user 0 save a append",
            "user 1 rename a b",
            "user 1 write a append",
            "run 0 200",
            "run 1 200",
            "wire 0 lose-request write",
            "mount 0 ask flush",
        ],
    },
    // A file is open, on a disk that shows no writers and replaces in two steps.
    Alphabet {
        name: "writers",
        opening: "given hidden-writers; given no-exchange; \
                  service write a append; mount 0 start daemon; sync 7000",
        moves: &[
            "user 0 open a; user 0 log",
            "user 0 log",
            "user 0 race",
            "service write a prepend",
            "service remove a",
            "run 0 700",
            "mount 0 die-after 3",
            "mount 0 crash; mount 0 start daemon",
        ],
    },
    // One writer, whose service and machine both fail.
    Alphabet {
        name: "disasters",
        opening: "service write a append; mount 0 start daemon; sync 7000",
        moves: &[
            "user 0 write a append",
            "service write a prepend",
            "run 0 200",
            "service restore 1",
            "mount 0 die-after 2",
            "mount 0 power-cut true 1; mount 0 start daemon",
            "mount 0 lose-notes 2",
            "mount 0 ask flush",
        ],
    },
    // A cache with no room, beside a service that forgets.
    Alphabet {
        name: "cache",
        opening: "service write a append; mount 0 cover cache 0; mount 0 start fuse; sync 7000",
        moves: &[
            "face 0 fetch a; run 0 10",
            "face 0 rename a b; run 0 0",
            "user 0 write a append",
            "service write a append",
            "run 0 700",
            "service restore 1",
            "mount 0 die-after 2",
            "mount 0 crash; mount 0 start fuse",
        ],
    },
];

impl Alphabet {
    /// How many sequences have this length. A shorter one is the start of many.
    pub fn sequences(&self, length: u32) -> u64 {
        (self.moves.len() as u64).pow(length)
    }

    /// The sequence whose moves are the digits of `number`.
    pub fn run(&self, length: u32, number: u64) -> Run {
        let count = self.moves.len() as u64;
        self.play((0..length).map(|place| (number / count.pow(place) % count) as usize))
    }

    fn play(&self, moves: impl Iterator<Item = usize>) -> Run {
        let texts = std::iter::once(self.opening).chain(moves.map(|it| self.moves[it]));
        let steps: Vec<_> = texts.flat_map(steps_of).collect();
        World::replay(&steps, false)
    }
}

/// A long sequence, of the alphabet that the seed picks.
pub fn sample(seed: u64) -> Run {
    let mut rng = Rng::with_seed(seed);
    let alphabet = &ALPHABETS[rng.usize(..ALPHABETS.len())];
    alphabet.play((0..SAMPLED_MOVES).map(|_| rng.usize(..alphabet.moves.len())))
}

fn steps_of(text: &str) -> Vec<Step> {
    text.replace(';', "\n").parse::<Trace>().expect("an alphabet is made of steps").0
}
