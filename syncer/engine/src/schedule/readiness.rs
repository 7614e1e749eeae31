//! The way to a true "ready": listed, placed, drained, and flushed, in that order.

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;
use relayfile_state::meta::Meta;

use super::{agenda::Agenda, checkpoint::Checkpoint, retries::Way};
use crate::{
    Now,
    clock::{Clock, Tick},
    config::Config,
    problem::ProblemKind,
    service::Service,
};

#[derive(Debug)]
pub struct Readiness {
    phase: Phase,
    started: Now,
    reconciled_at: Option<Timestamp>,
    /// Milliseconds from `started` to the end of each phase.
    timings: BTreeMap<String, u64>,
    files_per_cycle: Option<u64>,
    max_cycles: Option<u64>,
    /// Files placed since `started`, and the most that were ever reported as mirrored.
    placed: u64,
    most_mirrored: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    Listing,
    /// Waiting for what was known at this tick.
    Hydrating(Tick),
    /// Waiting for a drain of the feed that starts after this tick.
    Draining(Tick),
    CatchingUp(Tick),
    /// Everything is done but for files that the disk will not take.
    Refused(Tick),
    /// Waiting for this generation of the index, once it has been asked for, with that work done.
    Committing(Option<u64>, Tick),
    Done,
}

impl Readiness {
    pub fn new(config: &Config, meta: &Meta, started: Now) -> Self {
        Self {
            phase: if meta.bootstrapped { Phase::Done } else { Phase::Listing },
            started,
            reconciled_at: meta.reconciled_at,
            timings: BTreeMap::new(),
            files_per_cycle: config.files_per_cycle,
            max_cycles: config.max_cycles,
            placed: 0,
            most_mirrored: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// Whether every file has been placed, though that may not be committed yet.
    pub fn is_bootstrapped(&self) -> bool {
        matches!(self.phase, Phase::Committing(..) | Phase::Done)
    }

    pub fn is_hydrating(&self) -> bool {
        matches!(self.phase, Phase::Hydrating(_))
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.phase, Phase::Refused(_))
    }

    /// Files are missing that a ready mirror must have.
    pub fn begin_again(&mut self, now: Now) {
        if self.is_done() {
            (self.started, self.placed, self.most_mirrored) = (now, 0, 0);
            self.timings.clear();
        }
        self.phase = Phase::Listing;
    }

    /// Takes one step if it can, and returns the new phase. `scanned` says that the disk is known.
    pub fn advance(
        &mut self,
        scanned: bool,
        (service, agenda, checkpoint): (&Service, &Agenda, &Checkpoint),
        clock: &mut Clock,
    ) -> Option<Phase> {
        let is_refused = || agenda.parked_as(ProblemKind::DiskRefused).next().is_some();
        let (next, ended) = match self.phase {
            Phase::Listing if scanned && service.is_listed() => {
                (Phase::Hydrating(clock.tick()), None)
            }
            Phase::Hydrating(mark) if agenda.is_clear(Way::In, mark) => {
                (Phase::Draining(clock.tick()), Some("hydration"))
            }
            // The cursor was lost on the way.
            Phase::Draining(_) | Phase::CatchingUp(_) if !service.is_listed() => {
                (Phase::Listing, None)
            }
            Phase::Draining(mark) if service.is_current_since(mark) => {
                (Phase::CatchingUp(clock.tick()), None)
            }
            Phase::CatchingUp(mark) if agenda.is_clear(Way::In, mark) => match is_refused() {
                true => (Phase::Refused(mark), None),
                false => (Phase::Committing(None, mark), Some("drain")),
            },
            Phase::Refused(mark) if !is_refused() || !agenda.is_clear(Way::In, mark) => {
                (Phase::Listing, None)
            }
            // A path that was parked has moved again, so it is no longer named as left out.
            Phase::Committing(_, mark) if !agenda.is_clear(Way::In, mark) => {
                (Phase::CatchingUp(mark), None)
            }
            Phase::Committing(Some(generation), _) if checkpoint.is_committed(generation) => {
                tracing::info!("initial sync: bootstrap complete");
                (Phase::Done, Some("flush"))
            }
            _ => return None,
        };
        ended.into_iter().for_each(|phase| self.time(phase, clock.instant()));
        self.phase = next;
        Some(next)
    }

    pub fn await_commit(&mut self, generation: u64, mark: Tick) {
        self.phase = Phase::Committing(Some(generation), mark);
    }

    pub fn time(&mut self, phase: &str, now: Instant) {
        if !self.is_done() {
            let millis = (now - self.started.instant).as_millis() as u64;
            self.timings.entry(phase.into()).or_insert(millis);
        }
    }

    pub fn timings(&self) -> &BTreeMap<String, u64> {
        &self.timings
    }

    pub fn started(&self) -> Now {
        self.started
    }

    pub fn note_reconciled(&mut self, at: Timestamp) {
        self.reconciled_at = Some(at);
    }

    pub fn reconciled_at(&self) -> Option<Timestamp> {
        self.reconciled_at
    }

    /// Launchers take a count that falls for a stall, so it is the highest so far.
    pub fn note_mirrored(&mut self, files: u64) {
        self.most_mirrored = self.most_mirrored.max(files);
    }

    pub fn most_mirrored(&self) -> u64 {
        self.most_mirrored
    }

    /// Returns whether that ends a cycle: a checkpoint, and no pause.
    pub fn count_placed(&mut self) -> bool {
        if self.is_bootstrapped() {
            return false;
        }
        self.placed += 1;
        let reached = self.files_per_cycle.filter(|budget| self.placed.is_multiple_of(*budget));
        if let Some(budget) = reached {
            tracing::info!(
                "bootstrap file budget reached ({budget} files this cycle, max {budget})"
            );
            tracing::info!("mount sync cycle completed");
        }
        reached.is_some()
    }

    /// How many more files `--max-cycles` lets this run place.
    pub fn budget(&self) -> Option<usize> {
        let (cycles, files) = self.max_cycles.zip(self.files_per_cycle)?;
        let left = cycles.saturating_mul(files).saturating_sub(self.placed) as usize;
        (!self.is_bootstrapped()).then_some(left)
    }
}
