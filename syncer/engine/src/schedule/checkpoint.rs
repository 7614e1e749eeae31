//! When the rows are committed. One commit is under way at a time, in the background.

use std::time::{Duration, Instant};

use relayfile_state::{identity::Epoch, meta::Meta};

use crate::clock::Clock;

/// The journal covers the time in between, so these only trade flushes against the work of a restart.
const DELAY: Duration = Duration::from_millis(500);
/// Longer, because the bootstrap's cycles commit by themselves.
const BOOTSTRAP_DELAY: Duration = Duration::from_secs(2);
/// A batch is a copy of its rows, so this bounds memory.
const MAX_DIRTY_ROWS: usize = 20_000;

#[derive(Debug)]
pub struct Checkpoint {
    epoch: Epoch,
    /// As last committed; nothing, if the next commit is wanted whatever has changed.
    meta: Option<Meta>,
    due: Option<Instant>,
    busy: bool,
    failing: bool,
}

/// What the index may lack.
pub struct Uncommitted {
    /// Without its epoch, its unfinished listing and its time of reconcile, which alone need no commit.
    pub meta: Meta,
    pub rows: usize,
}

impl Checkpoint {
    pub fn new(stored: &Meta) -> Self {
        let meta =
            Meta { epoch: Epoch::default(), listing: None, reconciled_at: None, ..stored.clone() };
        Self { epoch: stored.epoch, meta: Some(meta), due: None, busy: false, failing: false }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.busy)
    }

    pub fn is_failing(&self) -> bool {
        self.failing
    }

    /// Flushing a large tree takes a while, and is no stall.
    pub fn is_working(&self) -> bool {
        self.busy && !self.failing
    }

    pub fn is_committed(&self, generation: u64) -> bool {
        self.epoch.generation - u64::from(self.busy) >= generation
    }

    fn lacks(&self, state: &Uncommitted) -> bool {
        state.rows > 0 || self.meta.as_ref() != Some(&state.meta)
    }

    /// Has the next request commit even if nothing has changed.
    pub fn force(&mut self) {
        self.meta = None;
    }

    /// Returns the generation that will hold everything known now.
    pub fn request(&mut self, state: &Uncommitted, now: Instant) -> u64 {
        let lacks = self.lacks(state);
        self.due = lacks.then_some(now);
        self.epoch.generation + u64::from(lacks)
    }

    /// Begins a commit if one is due, and returns its meta data.
    pub fn begin_if_due(&mut self, state: Uncommitted, clock: &Clock) -> Option<Meta> {
        if !self.lacks(&state) && self.due.is_none() {
            return None;
        }
        let latest = clock.after(if state.meta.bootstrapped { DELAY } else { BOOTSTRAP_DELAY });
        let is_due =
            *self.due.get_or_insert(latest) <= clock.instant() || state.rows >= MAX_DIRTY_ROWS;
        if !is_due || self.busy {
            return None;
        }
        self.epoch.generation += 1;
        (self.meta, self.due, self.busy) = (Some(state.meta.clone()), None, true);
        Some(Meta { epoch: self.epoch, ..state.meta })
    }

    /// A commit that failed is still under way: the ledger keeps trying.
    pub fn end(&mut self, succeeded: bool) {
        (self.busy, self.failing) = (!succeeded, !succeeded);
    }
}
