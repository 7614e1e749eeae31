//! A daemon's own reconcile, once an interval: the evidence that it is still current.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{agenda::Agenda, goals::Stage, retries::Way};
use crate::{clock::Clock, config::Config, service::Service};

#[derive(Debug)]
pub struct Periodic {
    /// Nothing, for a single run.
    interval: Option<Duration>,
    jitter: f64,
    due: Option<Instant>,
    cycle: Option<Stage>,
    last_attempt_at: Option<Timestamp>,
    /// Whether this process has been current with the service.
    caught_up: bool,
}

impl Periodic {
    pub fn new(config: &Config) -> Self {
        Self {
            interval: config.live.then_some(config.interval),
            jitter: config.interval_jitter,
            due: None,
            cycle: None,
            last_attempt_at: None,
            caught_up: false,
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due
    }

    /// Begins a cycle if one is due, and says whether the one before had ended.
    pub fn begin_if_due(&mut self, clock: &mut Clock) -> Option<bool> {
        let now = clock.instant();
        let interval = self.interval.filter(|_| self.due.is_none_or(|due| due <= now))?;
        let spread = self.jitter * (2.0 * clock.rng().f64() - 1.0);
        self.due =
            Some(clock.after((clock.after(interval) - now).mul_f64((1.0 + spread).max(0.1))));
        self.note_attempt(clock.wall());
        let ended = self.cycle.is_none();
        self.cycle.get_or_insert(Stage::Observing(clock.tick()));
        Some(ended)
    }

    /// For a mirror that is ready. Returns whether a cycle has just ended.
    pub fn advance(&mut self, service: &Service, agenda: &Agenda, clock: &mut Clock) -> bool {
        if let Some(Stage::Observing(began)) = self.cycle
            && (service.is_only_listening() || service.is_current_since(began))
        {
            self.cycle = Some(Stage::Settling(clock.tick()));
        }
        let is_settled = |cycle: &mut Stage| matches!(*cycle, Stage::Settling(mark) if agenda.is_clear(Way::In, mark));
        self.cycle.take_if(is_settled).is_some()
    }

    pub fn note_attempt(&mut self, at: Timestamp) {
        self.last_attempt_at = Some(at);
    }

    pub fn note_caught_up(&mut self, at: Timestamp) {
        (self.last_attempt_at, self.caught_up) = (Some(at), true);
    }

    pub fn last_attempt_at(&self) -> Option<Timestamp> {
        self.last_attempt_at
    }

    pub fn has_caught_up(&self) -> bool {
        self.caught_up
    }
}
