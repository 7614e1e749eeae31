//! The themes of mounts that are lazy, exclude or evict, under flags that change from start to start.
//! They come on top of the others.

use super::{Generator, themes::Theme};
use crate::{
    cover::Cover,
    judge::Scene,
    trace::{Event, FaceCall, Mode, Step},
};

/// Seeds from here on have them.
pub const PARTIAL_SEEDS: u64 = 2_000_000_000;

static READ: Theme = Theme { odds: 0, weight: 0, prepare: |_| {}, draw: Generator::read };
static RESTART: Theme = Theme { draw: Generator::restart, ..READ };

impl Generator {
    pub(super) fn add_covers(&mut self) {
        let cache = Cover::Cache(self.rng.u64(..3));
        let others = [Cover::Whole, Cover::Lazy, Cover::Mixed, Cover::Excluding];
        self.covers = (0..self.rng.usize(1..4)).map(|_| self.pick(&others)).collect();
        if self.chance(60) {
            self.covers.extend([cache; 3]);
        }
        self.modes.extend([Mode::Fuse; 3]);
        let weight = self.themes.len().div_ceil(self.rng.usize(2..6));
        self.themes.extend(std::iter::repeat_n(&READ, weight));
        self.themes.extend(std::iter::repeat_n(&RESTART, weight.div_ceil(4)));
        for at in 0..self.mounts {
            let cover = self.pick(&self.covers.clone());
            self.steps.push_front(Step::Mount(at, Event::Cover(cover)));
        }
    }

    fn read(&mut self, _: Scene<'_>) {
        let (path, dir) = (self.path(), self.pick(&[".", "d", "k", "d/f"]));
        let call = match self.rng.u8(..8) {
            0 => FaceCall::List(dir.into()),
            1 => FaceCall::Lookup(path),
            _ => FaceCall::Fetch(path),
        };
        let time = self.pick(&[0, 0, 10, 700, 700]);
        self.steps.extend([Step::Face(self.at, call), Step::Run(self.at, time)]);
    }

    fn restart(&mut self, scene: Scene<'_>) {
        if self.chance(40) {
            let writes = self.rng.u32(1..12);
            self.event(Event::DieAfter(writes));
            self.read(scene);
            self.steps.push_back(Step::Run(self.at, 1500));
        }
        let ending =
            self.pick(&[Event::Stop, Event::Crash, Event::Crash, Event::PowerCut(true, 0)]);
        let (cover, mode) = (self.pick(&self.covers.clone()), self.pick(&self.modes.clone()));
        for event in [ending, Event::Cover(cover), Event::Start(mode)] {
            self.event(event);
        }
    }
}
