//! Time as the engine is told it, the order of what it has seen, and its only source of chance.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Now;
use crate::backoff::Backoff;

/// Orders what the engine sees and does. It stands in for revisions, which have no order.
pub type Tick = u64;

/// When everything that was stored counts as having been seen: before any call.
pub const LOADED: Tick = 1;

#[derive(Debug)]
pub struct Clock {
    now: Now,
    tick: Tick,
    rng: fastrand::Rng,
}

impl Clock {
    pub fn new(now: Now, seed: u64) -> Self {
        Self { now, tick: LOADED, rng: fastrand::Rng::with_seed(seed) }
    }

    pub fn set(&mut self, now: Now) {
        self.now = now;
    }

    pub fn now(&self) -> Now {
        self.now
    }

    pub fn instant(&self) -> Instant {
        self.now.instant
    }

    pub fn wall(&self) -> Timestamp {
        self.now.wall
    }

    pub fn after(&self, wait: Duration) -> Instant {
        later(self.now.instant, wait)
    }

    /// A tick after all earlier ones.
    pub fn tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.rng
    }

    /// Counts one more failure, and returns when the next try is due.
    pub fn back_off(&mut self, backoff: &mut Backoff) -> Instant {
        backoff.fail(self.now.instant, &mut self.rng)
    }
}

/// Durations come from the command line, where one may be too long to add to an instant.
pub fn later(instant: Instant, wait: Duration) -> Instant {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    instant + wait.min(YEAR)
}
