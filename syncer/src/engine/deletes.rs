//! The guard against mass deletes, in both directions.
//!
//! A delete waits a moment, so that a save by rename is one update. Deletes are counted over a whole
//! burst, those already carried out included; when too much of the tree has vanished, the rest are
//! held for a person to confirm. Content that reappears under another name has only moved.

mod guard;

use std::time::{Duration, Instant};

use relayfile_state::{Hash, RelPath, row::Remote};

use self::guard::{FEW, Guard};
use super::{
    Engine, Tick,
    agenda::{Gate, Problem, ProblemKind, Standing},
    consider::Case,
};
use crate::{config::Face, plan::Action};

/// Files that vanish this soon after `.relay/` did went with it.
const WIPE_WINDOW: Duration = Duration::from_secs(5);

/// Where a file vanished, or arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

#[derive(Debug, Default)]
pub struct Deletes {
    guards: [Guard; 2],
    /// When `.relay/` was last found gone, and the scan that was then asked for.
    wiped: Option<(Instant, Tick)>,
    /// Until when the service has asked for no deletes.
    pub braked_until: Option<Instant>,
}

impl Deletes {
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let wipe_ends = self.wiped.map(|(at, _)| at + WIPE_WINDOW).filter(|end| *end > now);
        self.guards.iter().filter_map(|guard| guard.due).chain(wipe_ends).min()
    }

    pub fn note_arrival(&mut self, side: Side, path: &RelPath, hash: Hash, now: Instant) {
        self.guards[side as usize].note_arrival(path, hash, now);
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.guards.iter_mut().for_each(|guard| guard.forget_old_arrivals(now));
    }
}

impl Engine {
    /// Counts a delete as soon as it is suspected, and says how the path stands unless it may go ahead.
    pub(super) fn guard_deletes(
        &mut self,
        path: &RelPath,
        case: &Case,
        action: Action,
    ) -> Option<Standing> {
        if let Some(new) = case.remote.filter(|_| case.base.is_none() && self.meta.bootstrapped) {
            self.deletes.note_arrival(Side::Remote, path, new.hash, self.now.instant);
        }
        let absent = case.row.remote == Remote::Absent;
        let (side, content) = match (action, case.base) {
            (Action::Delete, Some(base))
                if self.config.sync_mode.pushes() && !self.gaps.is_destination(path) =>
            {
                (Side::Local, base)
            }
            // Without a base the file is a leftover that is set aside, not a deletion.
            (Action::Remove, Some(base)) if absent => (Side::Remote, base),
            // A look that is under way says nothing yet.
            _ if case.row.unconfirmed && case.local.is_none() => return None,
            _ => {
                self.deletes.guards[Side::Local as usize].forget(path, case.local.is_some());
                self.deletes.guards[Side::Remote as usize].forget(path, case.remote.is_some());
                if case.row.held {
                    self.table.update(path, |row, _| row.held = false);
                }
                return None;
            }
        };
        if case.row.held {
            let (kind, place) = if side == Side::Local {
                (ProblemKind::HeldLocal, "disk")
            } else {
                (ProblemKind::HeldRemote, "service")
            };
            let reason = format!(
                "it vanished from the {place} in a mass delete, which `relayfile-mount resolve` can confirm or undo"
            );
            return Some(Standing::Parked(Problem::new(kind, reason)));
        }
        let guard = &mut self.deletes.guards[side as usize];
        if guard.cleared.contains(path) {
            return None;
        }
        let totals = self.table.totals();
        // Through FUSE, files that are not fetched yet are in the tree too.
        let tree = if self.config.face == Face::Fuse {
            totals.bases.max(totals.remote_files)
        } else {
            totals.bases
        };
        // A service that has forgotten its files has not deleted them, however few they are.
        guard.add(
            path,
            content.hash,
            tree,
            if case.row.unvouched { 0 } else { FEW },
            self.now.instant,
        );
        Some(Standing::Behind(Gate::Other))
    }

    pub(super) fn review_deletes(&mut self) {
        let now = self.now.instant;
        if self.deletes.wiped.is_some_and(|(at, _)| now >= at + WIPE_WINDOW)
            && !self.is_surveying_wipe()
        {
            self.deletes.wiped = None;
        }
        for side in [Side::Local, Side::Remote] {
            if self.deletes.guards[side as usize].due.is_none_or(|due| due > now) {
                continue;
            }
            if side == Side::Local && self.check_identity() {
                continue;
            }
            let unsettled =
                if side == Side::Local { self.scans.is_busy() } else { self.feed.is_paging() };
            let guard = &mut self.deletes.guards[side as usize];
            let (paths, hold) = guard.review(now, self.config.max_delete, unsettled);
            let held: Vec<_> =
                paths.iter().filter(|path| hold && !guard.cleared.contains(*path)).collect();
            if !held.is_empty() {
                let place = if side == Side::Local { "the disk" } else { "the service" };
                tracing::warn!(
                    "holding {} deletes: too much of the tree vanished from {place}; run `relayfile-mount resolve`",
                    held.len()
                );
            }
            held.into_iter().for_each(|path| self.table.update(path, |row, _| row.held = true));
            self.consider_all(paths);
            let moved = self.deletes.guards[side as usize].acquit(self.config.max_delete);
            self.release(
                moved.into_iter().filter(|path| self.table.row(path).held).collect(),
                side,
            );
        }
    }

    fn release(&mut self, paths: Vec<RelPath>, side: Side) {
        self.deletes.guards[side as usize].cleared.extend(paths.iter().cloned());
        paths.iter().for_each(|path| self.table.update(path, |row, _| row.held = false));
        self.consider_all(paths);
    }

    /// If the directory has just lost its identity it was wiped, and its gaps are not deletions: they are
    /// fetched again. Returns whether that is so.
    pub fn check_identity(&mut self) -> bool {
        let now = self.now.instant;
        if self.ledger.was_uprooted() {
            tracing::warn!(
                ".relay/ was removed or replaced; files that went with it are fetched again, not deleted"
            );
            self.request_scan(RelPath::root());
            self.deletes.wiped = Some((now, self.tick()));
            if !self.readiness.is_done() {
                self.begin_bootstrap();
            }
            self.request_commit_now();
        }
        let wiped = self.deletes.wiped.is_some();
        if wiped {
            let guard = std::mem::take(&mut self.deletes.guards[Side::Local as usize]);
            self.restore(
                guard.waiting.into_keys().chain(self.held(Side::Local)).collect(),
                Side::Local,
            );
        }
        wiped
    }

    /// Whether files that went with `.relay/` may still be unaccounted for.
    pub(super) fn is_surveying_wipe(&self) -> bool {
        self.deletes.wiped.is_some_and(|(_, scan)| {
            !self.scans.is_done(scan)
                || !self.deletes.guards[Side::Local as usize].waiting.is_empty()
        })
    }

    pub(super) fn delete_brake(&self) -> Option<Instant> {
        self.deletes.braked_until.filter(|until| *until > self.now.instant)
    }

    pub(super) fn held(&self, side: Side) -> Vec<RelPath> {
        let kind =
            if side == Side::Local { ProblemKind::HeldLocal } else { ProblemKind::HeldRemote };
        self.agenda
            .parked
            .iter()
            .filter(|(_, parked)| parked.problem.kind == kind)
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Returns how many deletes were held.
    pub(super) fn settle_held(&mut self, confirm: bool) -> usize {
        let mut count = 0;
        for side in [Side::Local, Side::Remote] {
            let paths = self.held(side);
            count += paths.len();
            let waiting = self.deletes.guards[side as usize].end_burst();
            self.consider_all(waiting);
            if confirm {
                self.release(paths, side);
            } else {
                self.restore(paths, side);
            }
        }
        count
    }

    /// With no base, a file is new on the side that still has it.
    fn restore(&mut self, paths: Vec<RelPath>, side: Side) {
        if side == Side::Local && !paths.is_empty() {
            self.begin_bootstrap();
        }
        paths.iter().for_each(|path| self.set_base(path, None));
        self.consider_all(paths);
    }
}
