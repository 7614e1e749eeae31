//! When the rows are committed. One commit is under way at a time, in the background.

use std::time::{Duration, Instant};

use relayfile_state::{index::Batch, meta::Meta};

use super::{Engine, displaced::Grace};

/// The journal covers the time in between, so these only trade flushes against the work of a restart.
const DELAY: Duration = Duration::from_millis(500);
/// Longer, because the bootstrap's cycles commit by themselves.
const BOOTSTRAP_DELAY: Duration = Duration::from_secs(2);
/// A batch is a copy of its rows, so this bounds memory.
const MAX_DIRTY_ROWS: usize = 20_000;

#[derive(Debug, Default)]
pub struct Checkpoint {
    meta_changed: bool,
    due: Option<Instant>,
    busy: bool,
    failing: bool,
}

impl Checkpoint {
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
}

impl Engine {
    pub(super) fn meta_mut(&mut self) -> &mut Meta {
        self.checkpoint.meta_changed = true;
        &mut self.meta
    }

    fn has_uncommitted(&self) -> bool {
        self.checkpoint.meta_changed || self.table.dirty_count() > 0 || self.names.has_changes()
    }

    /// Returns the generation that will hold everything known now.
    pub(super) fn request_commit(&mut self) -> u64 {
        if !self.has_uncommitted() {
            return self.meta.epoch.generation;
        }
        self.checkpoint.due = Some(self.now.instant);
        self.meta.epoch.generation + 1
    }

    /// Commits even if nothing has changed.
    pub(super) fn request_commit_now(&mut self) {
        self.checkpoint.meta_changed = true;
        self.request_commit();
    }

    pub(super) fn is_committed(&self, generation: u64) -> bool {
        self.meta.epoch.generation - u64::from(self.checkpoint.busy) >= generation
    }

    pub(super) fn checkpoint_if_due(&mut self) {
        if !self.has_uncommitted() {
            self.checkpoint.due = None;
            return;
        }
        let latest = self.after(if self.meta.bootstrapped { DELAY } else { BOOTSTRAP_DELAY });
        let due = *self.checkpoint.due.get_or_insert(latest);
        let is_due = due <= self.now.instant || self.table.dirty_count() >= MAX_DIRTY_ROWS;
        if is_due && !self.checkpoint.busy {
            self.meta.epoch.generation += 1;
            let listing = self.listing.resume_point().or_else(|| self.meta.listing.clone());
            let meta = Meta { listing, ..self.meta.clone() };
            self.ledger.commit(Batch {
                meta,
                rows: self.table.take_dirty(),
                ..self.names.take_changes()
            });
            self.checkpoint = Checkpoint { busy: true, ..Checkpoint::default() };
        }
    }

    pub fn on_commit(&mut self, outcome: Result<(), String>) {
        // A commit that failed is still under way: the ledger keeps trying.
        self.checkpoint.busy = outcome.is_err();
        self.checkpoint.failing = outcome.is_err();
        if let Err(message) = outcome {
            self.report_local_error(message);
        }
        self.check_identity();
    }

    /// Ends open goals and commits. Returns whether nothing more can be saved; if not, call it again
    /// after [`Engine::on_commit`].
    pub fn wind_down(&mut self) -> bool {
        self.abandon_rounds();
        self.distrust_open_files();
        self.inspect_all_displaced(Grace::Waived);
        let generation = self.request_commit();
        self.checkpoint_if_due();
        self.is_committed(generation) || self.checkpoint.failing
    }
}
