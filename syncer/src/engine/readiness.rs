//! The way to a true "ready": listed, placed, drained, and flushed, in that order.

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;

use super::{Engine, Now, Tick, agenda::Way};

#[derive(Debug)]
pub struct Readiness {
    phase: Phase,
    pub started: Now,
    /// Milliseconds from `started` to the end of each phase.
    pub timings: BTreeMap<String, u64>,
    /// Files placed since `started`, and the most that were ever reported as mirrored.
    placed: u64,
    pub most_mirrored: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Listing,
    /// Waiting for what was known at this tick.
    Hydrating(Tick),
    /// Waiting for a drain of the feed that starts after this tick.
    Draining(Tick),
    CatchingUp(Tick),
    Committing(u64),
    Done,
}

impl Readiness {
    pub fn new(done: bool, started: Now) -> Self {
        let phase = if done { Phase::Done } else { Phase::Listing };
        Self { phase, started, timings: BTreeMap::new(), placed: 0, most_mirrored: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    pub fn time(&mut self, phase: &str, now: Instant) {
        if !self.is_done() {
            self.timings
                .entry(phase.into())
                .or_insert((now - self.started.instant).as_millis() as u64);
        }
    }
}

impl Engine {
    pub fn is_bootstrapped(&self) -> bool {
        self.readiness.is_done()
    }

    /// Files are missing that a ready mirror must have.
    pub(super) fn begin_bootstrap(&mut self) {
        if self.readiness.is_done() {
            self.readiness = Readiness::new(false, self.now);
        }
        self.readiness.phase = Phase::Listing;
        self.meta_mut().bootstrapped = false;
    }

    pub(super) fn advance_readiness(&mut self) {
        while let Some(next) = self.next_phase() {
            self.readiness.phase = next;
        }
        self.readiness.most_mirrored =
            self.readiness.most_mirrored.max(self.table.totals().mirrored_files);
    }

    fn next_phase(&mut self) -> Option<Phase> {
        let (now, pulls) = (self.now.instant, self.config.sync_mode.pulls());
        let listed = !pulls || (self.meta.listed && !self.listing.is_pending());
        match self.readiness.phase {
            Phase::Listing
                if self.scans.first_done
                    && !self.is_surveying_wipe()
                    && (self.meta.listed || !pulls) =>
            {
                Some(Phase::Hydrating(self.tick()))
            }
            Phase::Hydrating(mark) if self.agenda.is_clear(Way::In, mark) => {
                self.readiness.time("hydration", now);
                // The flush and the drain's round trip overlap.
                self.request_commit();
                self.feed.want();
                Some(Phase::Draining(self.tick()))
            }
            // The cursor was lost on the way.
            Phase::Draining(_) | Phase::CatchingUp(_) if pulls && !self.meta.listed => {
                Some(Phase::Listing)
            }
            Phase::Draining(mark) if listed && (!pulls || self.feed.drained > mark) => {
                // The service has just answered, so a refusal that is repeated now is the path's own.
                self.expedite();
                Some(Phase::CatchingUp(self.tick()))
            }
            Phase::CatchingUp(mark) if self.agenda.is_clear(Way::In, mark) => {
                self.readiness.time("drain", now);
                self.note_reconciled();
                self.meta_mut().bootstrapped = true;
                Some(Phase::Committing(self.request_commit()))
            }
            Phase::Committing(generation) if self.is_committed(generation) => {
                self.readiness.time("flush", now);
                tracing::info!("initial sync: bootstrap complete");
                Some(Phase::Done)
            }
            _ => None,
        }
    }

    pub(super) fn note_reconciled(&mut self) {
        self.meta.reconciled_at = Some(self.now.wall);
        self.rounds.last_attempt_at = Some(self.now.wall);
        self.rounds.caught_up = true;
    }

    /// Unset until the first reconcile is complete and committed.
    pub(super) fn reconciled_at(&self) -> Option<Timestamp> {
        self.meta.reconciled_at.filter(|_| self.readiness.is_done())
    }

    /// A cycle is a checkpoint, not a pause: the next one is already under way.
    pub(super) fn count_placed(&mut self) {
        if self.meta.bootstrapped {
            return;
        }
        self.readiness.placed += 1;
        if let Some(budget) = self
            .config
            .files_per_cycle
            .filter(|budget| self.readiness.placed.is_multiple_of(*budget))
        {
            tracing::info!(
                "bootstrap file budget reached ({budget} files this cycle, max {budget})"
            );
            tracing::info!("mount sync cycle completed");
            self.request_commit();
        }
    }

    /// How many more files `--max-cycles` lets this run place.
    pub(super) fn files_left_in_budget(&self) -> Option<usize> {
        let (cycles, files) = self
            .config
            .max_cycles
            .zip(self.config.files_per_cycle)
            .filter(|_| !self.meta.bootstrapped)?;
        Some(cycles.saturating_mul(files).saturating_sub(self.readiness.placed) as usize)
    }
}
