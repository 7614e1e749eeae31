//! Drawing a run from a seed.
//!
//! Each seed draws a few themes, a few paths and a pace, and then only moves of those themes: a run
//! that does little else meets the rare orders of what it does. Most runs are short.

mod agents;
mod covers;
mod lone;
mod themes;

use std::{collections::VecDeque, env, sync::LazyLock};

use fastrand::Rng;

use self::themes::{THEMES, Theme, draw_themes};
pub use self::{agents::AGENT_SEEDS, covers::PARTIAL_SEEDS, lone::LONE_SEEDS};
use crate::{
    cover::Cover,
    judge::Scene,
    setup::{Given, Safeguard, Setup},
    trace::{
        Edit, Event, Incident, Mode,
        Question::{Flush, LenientFlush, Reconcile},
        Step,
    },
    world::{Run, World},
};

/// With how many runs of a hundred have each.
const GIVENS: [(Given, u8); 19] = [
    (Given::NoExport, 50),
    (Given::NoBulkRead, 30),
    (Given::Hashless, 20),
    (Given::BareEvents, 30),
    (Given::Symlinks, 50),
    (Given::Scoped, 15),
    (Given::NoWatcher, 12),
    (Given::NoSocket, 30),
    (Given::CoarseTimes, 15),
    (Given::UnsureOfWriters, 10),
    (Given::HiddenWriters, 5),
    (Given::NoExchange, 20),
    (Given::ReusedInodes, 30),
    (Given::AllChores, 15),
    (Given::SomeChores, 15),
    (Given::Emptied, 10),
    (Given::Audits, 10),
    (Given::Restoring, 50),
    (Given::Recalls, 30),
];
const PATHS: [&str; 8] = ["a", "d/b", "c", "d/e", "k/l", "d/f/g/h", "k/m", "o"];
const EDITS: [Edit; 8] = {
    use Edit::*;
    [Append, Append, Append, Prepend, Amend, Amend, Rewrite, Empty]
};
/// Just enough files for the brake against mass deletes, and their directory.
const CROWD: usize = 23;
const CROWDED_DIR: &str = "m";

/// Most failures take several rare things at once. A dense run has each more often, on fewer paths and with more
/// questions asked, and so finds them sooner.
pub static IS_DENSE: LazyLock<bool> = LazyLock::new(|| env::var_os("SIMULATION_DENSE").is_some());

fn densely(odds: u8) -> u8 {
    match odds {
        ..25 if *IS_DENSE => odds * 4,
        ..45 if *IS_DENSE => odds * 3 / 2,
        _ => odds,
    }
}

pub struct Generator {
    rng: Rng,
    /// Each as often as its weight in this run.
    themes: Vec<&'static Theme>,
    paths: Vec<&'static str>,
    edits: Vec<Edit>,
    modes: Vec<Mode>,
    covers: Vec<Cover>,
    mounts: usize,
    moves_left: usize,
    /// The mount that the move being drawn is about.
    at: usize,
    /// How many moves of a hundred are followed by some undisturbed work.
    pace: u8,
    has_blanked: bool,
    steps: VecDeque<Step>,
}

pub fn run(seed: u64, without: Option<Safeguard>, verbose: bool) -> Run {
    let mut generator = Generator::new(seed);
    if seed >= LONE_SEEDS {
        generator.leave_alone();
    } else if seed >= PARTIAL_SEEDS {
        generator.add_covers();
    } else if seed >= AGENT_SEEDS {
        generator.add_agents();
    }
    if *IS_DENSE {
        generator.save_time(seed);
    }
    generator.steps.extend(without.map(Step::Without));
    let setup = Setup::of(generator.steps.make_contiguous());
    World::play(setup, verbose, |scene| generator.next(scene))
}

impl Generator {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let themes = draw_themes(THEMES, &mut rng);
        let longest = if rng.u8(..12) == 0 { 120 } else { 30 };
        let (most_paths, kinds_of_edit) = (rng.usize(1..=PATHS.len()), rng.usize(1..=4));
        let most_paths = if *IS_DENSE { most_paths.min(3) } else { most_paths };
        let mut generator = Self {
            themes,
            paths: PATHS[..rng.usize(1..=most_paths)].to_vec(),
            edits: (0..kinds_of_edit).map(|_| EDITS[rng.usize(..EDITS.len())]).collect(),
            modes: vec![Mode::Daemon],
            covers: Vec::new(),
            mounts: [1, 2, 2, 2, 3][rng.usize(..5)],
            moves_left: rng.usize(5..longest),
            at: 0,
            pace: rng.u8(10..80),
            has_blanked: false,
            steps: VecDeque::new(),
            rng,
        };
        generator.open();
        generator
    }

    /// The givens, the service's first files, and the mounts' first start.
    fn open(&mut self) {
        for (given, odds) in GIVENS {
            if self.chance(densely(odds)) {
                self.steps.push_back(Step::Given(given));
            }
        }
        for path in self.paths.clone() {
            for _ in 0..self.pick(&[0, 1, 2, 3]) {
                self.incident(Incident::Write(path.into(), Edit::Append));
            }
        }
        let mut themes = self.themes.clone();
        themes.dedup_by(|one, other| std::ptr::eq(*one, *other));
        themes.iter().for_each(|theme| (theme.prepare)(self));
        for at in 0..self.mounts {
            let mode = self.pick(&self.modes.clone());
            self.steps.push_back(Step::Mount(at, Event::Start(mode)));
        }
        // Only a mount that is still starting has unfetched files.
        if self.chance(if self.modes.contains(&Mode::Fuse) { 10 } else { 80 }) {
            self.steps.push_back(Step::Sync(7000));
        }
    }

    /// Calls off most of the runs that have a crowd, and most of the long endings.
    fn save_time(&mut self, seed: u64) {
        let has_crowd = self.steps.iter().any(|it| matches!(it, Step::Service(Incident::Fill(..))));
        if has_crowd && !seed.is_multiple_of(16) {
            (self.steps, self.moves_left) = Default::default();
        }
        self.steps.retain(|it| *it != Step::Given(Given::Emptied) || seed % 8 == 1);
    }

    fn next(&mut self, scene: Scene<'_>) -> Option<Step> {
        while self.steps.is_empty() && self.moves_left > 0 {
            self.moves_left -= 1;
            self.at = self.rng.usize(..self.mounts);
            if scene.mounts[self.at].process.is_none() && self.chance(50) {
                let mode = self.pick(&self.modes.clone());
                self.event(Event::Start(mode));
            }
            let theme = self.themes[self.rng.usize(..self.themes.len())];
            (theme.draw)(self, scene);
            if *IS_DENSE && self.chance(15) {
                let question = self.pick(&[Flush, Flush, LenientFlush, Reconcile]);
                self.event(Event::Ask(question));
            }
            if self.chance(self.pace) {
                self.let_work();
            }
        }
        self.steps.pop_front()
    }

    fn let_work(&mut self) {
        let time = self.pick(&[0, 10, 10, 10, 100, 200, 200, 700, 700, 1500, 2500, 8000]);
        let step = match self.rng.u8(..10) {
            0..5 => Step::Run(self.at, time),
            5 => Step::Run(self.rng.usize(..self.mounts), time),
            _ => Step::Sync(time),
        };
        self.steps.push_back(step);
    }

    fn chance(&mut self, of_a_hundred: u8) -> bool {
        self.rng.u8(..100) < of_a_hundred
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn path(&mut self) -> String {
        self.paths[self.rng.usize(..self.paths.len())].into()
    }

    /// Most often, one that the mount has.
    fn file(&mut self, scene: Scene<'_>) -> String {
        let files = scene.mounts[self.at].files.borrow();
        let paths = files.mirrored().map(|(path, _)| path).filter(|path| !path.starts_with('.'));
        let found = self.rng.choice(paths.collect::<Vec<_>>()).map(String::from);
        found.filter(|_| self.chance(85)).unwrap_or_else(|| self.path())
    }

    fn edit(&mut self) -> Edit {
        self.edits[self.rng.usize(..self.edits.len())]
    }

    fn event(&mut self, event: Event) {
        self.steps.push_back(Step::Mount(self.at, event));
    }

    fn incident(&mut self, incident: Incident) {
        self.steps.push_back(Step::Service(incident));
    }
}
