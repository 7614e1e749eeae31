//! The themes of an agent's work: review, publications and restores. They come on top of the others.

use super::{Generator, themes::Theme};
use crate::{
    judge::Scene,
    setup::Given,
    trace::{Act, Event, Fate, ForkCall, Incident, Step},
};

/// Seeds from here on have them.
pub const AGENT_SEEDS: u64 = 1_000_000_000;

static PUBLISH: Theme = Theme { odds: 0, weight: 0, prepare: |_| {}, draw: Generator::publish };
static RESTORE: Theme = Theme { draw: Generator::restore, ..PUBLISH };

impl Generator {
    pub(super) fn add_agents(&mut self) {
        let (reviews, restores) = self.pick(&[(true, false), (false, true), (true, true)]);
        let has_no_forks = reviews && self.chance(20);
        let givens =
            [(Given::Review, reviews), (Given::History, restores), (Given::NoForks, has_no_forks)];
        for (given, _) in givens.into_iter().filter(|(_, holds)| *holds) {
            self.steps.push_front(Step::Given(given));
        }
        let weight = self.themes.len().div_ceil(self.rng.usize(2..8));
        for (theme, _) in [(&PUBLISH, reviews), (&RESTORE, restores)].into_iter().filter(|it| it.1)
        {
            self.themes.extend(std::iter::repeat_n(theme, weight));
        }
        self.steps.extend((0..self.mounts).map(|at| Step::Mount(at, Event::Scan)));
    }

    fn top(&mut self, scene: Scene<'_>) -> String {
        match self.rng.u8(..10) {
            0 => "d".into(),
            1 | 2 => self.file(scene),
            _ => ".".into(),
        }
    }

    /// Most often, something happens while one of its requests or replies is on its way.
    fn publish(&mut self, scene: Scene<'_>) {
        self.at = 0;
        let (path, edit, top) = (self.file(scene), self.edit(), self.top(scene));
        if self.chance(60) {
            self.steps.push_back(Step::User(0, Act::Write(path.clone(), edit)));
        }
        for _ in 0..self.pick(&[0, 1, 1, 1, 2]) {
            use {Fate::*, ForkCall::*};
            let fate = self.pick(&[
                StallRequest,
                StallRequest,
                StallReply,
                LoseRequest,
                LoseReply,
                TimeOut,
            ]);
            let call = self.pick(&[Write, Commit, Commit, Commit, Discard]);
            self.event(Event::SpoilFork(fate, call));
        }
        self.event(Event::Publish(top));
        let time = self.pick(&[10, 700, 700]);
        self.steps.push_back(Step::Run(0, time));
        let edit = self.edit();
        match self.rng.u8(..8) {
            0 | 1 => self.incident(Incident::Write(path, edit)),
            2 => self.incident(Incident::Remove(path)),
            3 => self.steps.push_back(Step::User(0, Act::Write(path, edit))),
            4 => self.event(Event::Crash),
            _ => {}
        }
        if self.chance(70) {
            self.event(Event::Release);
        }
    }

    fn restore(&mut self, scene: Scene<'_>) {
        let (top, steps) = (self.top(scene), self.rng.usize(1..40));
        match self.rng.u8(..10) {
            0..5 => self.event(Event::Scan),
            5 => self.event(Event::Discard(top)),
            _ => self.event(Event::Restore(top, steps)),
        }
    }
}
