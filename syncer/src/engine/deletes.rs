//! The guard against mass deletes, in both directions.
//!
//! A delete waits a moment, so that a save by rename is one update. Deletes are counted over a whole
//! burst, those already carried out included; when too much of the tree has vanished, the rest are
//! held for a person to confirm. Content that reappears under another name has only moved.

mod guard;

use std::time::{Duration, Instant};

use relayfile_state::{Hash, RelPath, row::Remote};

use self::guard::{FEW, Guard, Ruling};
use super::{
    Engine, Tick,
    agenda::{Gate, Problem, ProblemKind, Standing},
    case::Case,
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

impl Side {
    const BOTH: [Self; 2] = [Self::Local, Self::Remote];

    fn place(self) -> &'static str {
        match self {
            Self::Local => "the disk",
            Self::Remote => "the service",
        }
    }

    fn held(self) -> ProblemKind {
        match self {
            Self::Local => ProblemKind::HeldLocal,
            Self::Remote => ProblemKind::HeldRemote,
        }
    }
}

#[derive(Debug, Default)]
pub struct Deletes {
    local: Guard,
    remote: Guard,
    /// When `.relay/` was last found gone, and the scan that was then asked for.
    wiped: Option<(Instant, Tick)>,
    /// Until when the service has asked for no deletes.
    pub braked_until: Option<Instant>,
}

impl Deletes {
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let wipe_ends = self.wiped.map(|(at, _)| at + WIPE_WINDOW).filter(|end| *end > now);
        [self.local.due, self.remote.due, wipe_ends].into_iter().flatten().min()
    }

    pub fn note_arrival(&mut self, side: Side, path: &RelPath, hash: Hash, now: Instant) {
        self.guard(side).note_arrival(path, hash, now);
    }

    /// Has a local delete that was cleared wait its moment again.
    pub fn reopen(&mut self, path: &RelPath) {
        self.local.cleared.remove(path);
    }

    /// Files that have left the disk, and whose deletes are not held.
    pub fn local_departures(&self) -> impl Iterator<Item = &RelPath> {
        self.local.waiting.keys().chain(&self.local.cleared)
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.local.forget_old_arrivals(now);
        self.remote.forget_old_arrivals(now);
    }

    fn guard(&mut self, side: Side) -> &mut Guard {
        match side {
            Side::Local => &mut self.local,
            Side::Remote => &mut self.remote,
        }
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
            // The service names a file that may still be unreadable, so a hold lasts until it is placed.
            (Action::Download, _) if case.row.held && case.local.is_some() => return None,
            // A look that is under way says nothing yet.
            _ if case.row.unconfirmed && case.local.is_none() => return None,
            _ if case.row.held && case.row.remote == Remote::Unknown && !self.meta.listed => {
                return Some(Standing::Behind(Gate::Listing));
            }
            (Action::Upload, _) if case.row.held => {
                let reason = "most of upstream's files were missing at the takeover, so it is held \
                              until `relayfile-mount resolve` confirms or undoes their deletes";
                return Some(Standing::Parked(Problem::new(ProblemKind::HeldUpload, reason)));
            }
            _ => {
                self.deletes.local.forget(path, case.local.is_some());
                self.deletes.remote.forget(path, case.remote.is_some());
                if case.row.held {
                    self.table.update(path, |row, _| row.held = false);
                }
                return None;
            }
        };
        if case.row.held {
            self.deletes.guard(side).note_held(path, content.hash);
            let reason = format!(
                "it vanished from {} in a mass delete, which `relayfile-mount resolve` can confirm or undo",
                side.place()
            );
            return Some(Standing::Parked(Problem::new(side.held(), reason)));
        }
        if self.deletes.guard(side).cleared.contains(path) {
            return None;
        }
        let tree = self.files_in_tree();
        // A service that has forgotten its files has not deleted them, however few they are.
        let few = if case.row.unvouched { 0 } else { FEW };
        self.deletes.guard(side).add(path, content.hash, tree, few, self.now.instant);
        Some(Standing::Behind(Gate::Other))
    }

    /// Through FUSE, files that are not fetched yet are in the tree too.
    fn files_in_tree(&self) -> u64 {
        let totals = self.table.totals();
        match self.config.face {
            Face::Plain => totals.bases,
            Face::Fuse => totals.bases.max(totals.remote_files),
        }
    }

    pub(super) fn review_deletes(&mut self) {
        let now = self.now.instant;
        if self.deletes.wiped.is_some_and(|(at, _)| now >= at + WIPE_WINDOW)
            && !self.is_surveying_wipe()
        {
            self.deletes.wiped = None;
        }
        let is_due = |guard: &Guard| guard.due.is_some_and(|due| due <= now);
        if is_due(&self.deletes.local) && !self.check_identity() {
            self.review(Side::Local, self.scans.is_busy());
        }
        if is_due(&self.deletes.remote) {
            self.review(Side::Remote, self.feed.is_paging());
        }
    }

    /// Lets the deletes whose wait is over go ahead, or holds them.
    fn review(&mut self, side: Side, more_to_come: bool) {
        let share = self.config.max_delete;
        let Ruling { held, free } =
            self.deletes.guard(side).review(self.now.instant, share, more_to_come);
        if !held.is_empty() {
            tracing::warn!(
                "holding {} deletes: too much of the tree vanished from {}; run `relayfile-mount resolve`",
                held.len(),
                side.place()
            );
        }
        self.set_held(&held, true);
        self.consider_all(held.into_iter().chain(free));
        let mut moved = self.deletes.guard(side).acquit(share);
        moved.retain(|path| self.table.row(path).held);
        self.release(moved, side);
    }

    fn release(&mut self, paths: Vec<RelPath>, side: Side) {
        self.deletes.guard(side).cleared.extend(paths.iter().cloned());
        self.set_held(&paths, false);
        self.consider_all(paths);
    }

    fn set_held(&mut self, paths: &[RelPath], held: bool) {
        for path in paths {
            self.table.update(path, |row, _| row.held = held);
        }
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
            let guard = std::mem::take(&mut self.deletes.local);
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
            !self.scans.is_done(scan) || !self.deletes.local.waiting.is_empty()
        })
    }

    pub(super) fn delete_brake(&self) -> Option<Instant> {
        self.deletes.braked_until.filter(|until| *until > self.now.instant)
    }

    pub(super) fn held(&self, side: Side) -> Vec<RelPath> {
        let held =
            self.agenda.parked.iter().filter(|(_, parked)| parked.problem.kind == side.held());
        held.map(|(path, _)| path.clone()).collect()
    }

    /// Returns how many deletes were held.
    pub(super) fn settle_held(&mut self, confirm: bool) -> usize {
        let parked = self.agenda.parked.iter();
        let uploads = parked.filter(|(_, parked)| parked.problem.kind == ProblemKind::HeldUpload);
        self.release(uploads.map(|(path, _)| path.clone()).collect(), Side::Local);
        let mut count = 0;
        for side in Side::BOTH {
            let paths = self.held(side);
            count += paths.len();
            let waiting = self.deletes.guard(side).end_burst();
            self.consider_all(waiting);
            if confirm {
                self.release(paths, side);
            } else {
                self.restore(paths, side);
            }
        }
        count
    }

    /// With no base, a file is new on the side that still has it, though not to the ignore rules.
    fn restore(&mut self, paths: Vec<RelPath>, side: Side) {
        if side == Side::Local && !paths.is_empty() {
            self.begin_bootstrap();
        }
        for path in &paths {
            let revision = self.table.row(path).base_revision.clone();
            self.set_base(path, None);
            self.table.update(path, |row, _| row.base_revision = revision);
        }
        self.consider_all(paths);
    }
}
