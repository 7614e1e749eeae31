//! Runs with one writer, who shuffles the same few files while replies are lost and the process dies.
//! With no peer to blame, its mount must never change what it has left.

use super::{
    Generator,
    themes::{THEMES_WITHOUT_PEERS, Theme, draw_themes},
};
use crate::{
    judge::Scene,
    trace::{Act, Event, Fate, Route, Step},
};

/// Seeds from here on are such runs.
pub const LONE_SEEDS: u64 = 3_000_000_000;

static SHUFFLE: Theme = Theme { odds: 0, weight: 0, prepare: |_| {}, draw: Generator::shuffle };
static LOSE_TOUCH: Theme = Theme { draw: Generator::lose_touch, ..SHUFFLE };

impl Generator {
    pub(super) fn leave_alone(&mut self) {
        self.mounts = 1;
        self.steps.push_back(Step::Sync(8000));
        self.themes = draw_themes(THEMES_WITHOUT_PEERS, &mut self.rng);
        self.themes.extend([&SHUFFLE; 6].into_iter().chain([&LOSE_TOUCH; 2]));
    }

    fn shuffle(&mut self, scene: Scene<'_>) {
        let (file, other, free) = (self.file(scene), self.file(scene), self.path());
        let rename = |from: &str, to: &str| Act::Rename(from.into(), to.into());
        let acts = match self.rng.u8(..8) {
            0 | 1 => vec![rename(&file, "z"), rename(&other, &file), rename("z", &other)],
            2 | 3 => vec![Act::Revert(free, self.rng.usize(..3))],
            4 => vec![Act::Remove(file)],
            5 => vec![rename(&file, &free), rename(&free, &file)],
            _ => vec![rename(&file, &free)],
        };
        for act in acts {
            self.steps.push_back(Step::User(0, act));
            if self.chance(self.pace / 2) {
                self.let_work();
            }
        }
    }

    /// Requests arrive, and for a while nothing comes back.
    fn lose_touch(&mut self, scene: Scene<'_>) {
        let fate = self.pick(&[Fate::Hang, Fate::Hang, Fate::LoseReply]);
        let routes = [Route::Write, Route::Write, Route::Delete, Route::Feed, Route::Read];
        self.steps.extend(routes.map(|route| Step::Wire(0, fate, route)));
        self.event(Event::StallSocket);
        for _ in 0..self.rng.u8(1..4) {
            self.shuffle(scene);
            self.let_work();
        }
        let ending = self.pick(&[Event::DropSocket, Event::DropSocket, Event::Crash]);
        self.event(ending);
        self.event(Event::Release);
    }
}
