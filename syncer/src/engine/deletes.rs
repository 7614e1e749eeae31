//! The guard against mass deletes, in both directions.
//!
//! A delete waits a moment, so that a save by rename is one update. Deletes are counted over a whole
//! burst, those already carried out included; when too much of the tree has vanished, the rest are
//! held for a person to confirm. Content that reappears under another name has only moved.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

use super::{
    Engine, Tick,
    agenda::{Gate, Problem, ProblemKind, Standing},
    consider::Case,
};
use crate::{config::Face, plan::Action};

/// So few are never held.
const FEW: usize = 20;
const DELAY: Duration = Duration::from_millis(150);
/// More than a few are judged together, once they have stopped coming, or at the latest after this long.
const LULL: Duration = Duration::from_millis(300);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Deletes this close together are one burst.
const BURST_GAP: Duration = Duration::from_secs(10);
/// How long a new file may turn out to be the other half of a move.
const ARRIVAL_MEMORY: Duration = Duration::from_secs(60);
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

#[derive(Debug, Default)]
struct Guard {
    burst: Option<Burst>,
    waiting: BTreeMap<RelPath, Instant>,
    cleared: BTreeSet<RelPath>,
    arrivals: BTreeMap<RelPath, (Hash, Instant)>,
    due: Option<Instant>,
}

#[derive(Debug)]
struct Burst {
    began: Instant,
    last: Instant,
    /// Files in the tree when it began, and those of them that have vanished.
    tree: u64,
    vanished: BTreeMap<RelPath, Hash>,
    /// How many may vanish whatever their share.
    few: usize,
    held: bool,
}

impl Deletes {
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let wipe_ends = self.wiped.map(|(at, _)| at + WIPE_WINDOW).filter(|end| *end > now);
        self.guards.iter().filter_map(|guard| guard.due).chain(wipe_ends).min()
    }

    pub fn note_arrival(&mut self, side: Side, path: &RelPath, hash: Hash, now: Instant) {
        let guard = &mut self.guards[side as usize];
        guard.arrivals.insert(path.clone(), (hash, now));
        if guard.burst.as_ref().is_some_and(|burst| burst.held) {
            guard.due.get_or_insert(now + LULL);
        }
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.guards
            .iter_mut()
            .for_each(|guard| guard.arrivals.retain(|_, (_, at)| now < *at + ARRIVAL_MEMORY));
    }
}

impl Guard {
    fn add(&mut self, path: &RelPath, hash: Hash, tree: u64, few: usize, now: Instant) {
        if self.waiting.contains_key(path) {
            return;
        }
        let ongoing = self
            .burst
            .take()
            .filter(|burst| now < burst.last + BURST_GAP || !self.waiting.is_empty());
        let burst = self.burst.insert(ongoing.unwrap_or(Burst {
            began: now,
            last: now,
            tree,
            vanished: BTreeMap::new(),
            few,
            held: false,
        }));
        // A file that came during the burst was never part of the tree.
        if self.arrivals.remove(path).is_none_or(|(_, at)| at < burst.began) {
            burst.vanished.insert(path.clone(), hash);
            (burst.last, burst.few) = (now, burst.few.min(few));
        }
        self.waiting.insert(path.clone(), now);
        self.due.get_or_insert(now + DELAY);
    }

    /// `back` says that the file is there again, and so never vanished.
    fn forget(&mut self, path: &RelPath, back: bool) {
        self.waiting.remove(path);
        self.cleared.remove(path);
        if back && let Some(burst) = &mut self.burst {
            burst.vanished.remove(path);
        }
    }

    /// The deletes whose wait is over, and whether to hold them. `unsettled` says that more news is coming.
    fn review(&mut self, now: Instant, share: f64, unsettled: bool) -> (Vec<RelPath>, bool) {
        self.due = None;
        let (Some(burst), Some(oldest)) = (&self.burst, self.waiting.values().min().copied())
        else {
            return (Vec::new(), false);
        };
        let many = burst.vanished.len() > burst.few;
        if (unsettled || (many && now < burst.last + LULL)) && now < oldest + LONGEST_WAIT {
            self.due = Some(now + LULL / 6);
            return (Vec::new(), false);
        }
        let hold = many && self.is_too_much(burst, share);
        let ripe =
            self.waiting.extract_if(.., |_, since| now >= *since + DELAY).map(|(path, _)| path);
        let (held, free): (Vec<_>, Vec<_>) =
            ripe.partition(|path| hold && burst.vanished.contains_key(path));
        self.cleared.extend(free.iter().cloned());
        self.due = self.waiting.values().min().map(|since| *since + DELAY);
        self.burst.iter_mut().for_each(|burst| burst.held |= hold);
        ([held, free].concat(), hold)
    }

    /// The files of a held burst, once enough of them have turned out to be moved.
    fn acquit(&mut self, share: f64) -> Vec<RelPath> {
        let acquitted =
            self.burst.as_ref().is_some_and(|burst| burst.held && !self.is_too_much(burst, share));
        let Some(burst) = self.burst.as_mut().filter(|_| acquitted) else { return Vec::new() };
        burst.held = false;
        burst.vanished.keys().cloned().collect()
    }

    /// Each arrival accounts for one vanished file with its content.
    fn is_too_much(&self, burst: &Burst, share: f64) -> bool {
        let mut unclaimed = BTreeMap::<Hash, usize>::new();
        burst.vanished.values().for_each(|hash| *unclaimed.entry(*hash).or_default() += 1);
        for (hash, _) in self.arrivals.values() {
            unclaimed.entry(*hash).and_modify(|count| *count = count.saturating_sub(1));
        }
        let lost: usize = unclaimed.values().sum();
        lost > burst.few && lost as f64 > share * burst.tree as f64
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
        let absent = case.row.remote == relayfile_state::row::Remote::Absent;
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
            self.deletes.guards[side as usize].burst = None;
            self.requeue_waiting(side);
            if confirm {
                self.release(paths, side);
            } else {
                self.restore(paths, side);
            }
        }
        count
    }

    /// Has the deletes that were waiting start a burst of their own.
    fn requeue_waiting(&mut self, side: Side) {
        let waiting = std::mem::take(&mut self.deletes.guards[side as usize].waiting);
        self.consider_all(waiting.into_keys());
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

#[cfg(test)]
mod tests {
    use super::*;

    fn path(n: u64) -> RelPath {
        RelPath::new(&format!("f{n}")).unwrap()
    }

    /// Deletes `count` files of `tree`, one every `gap` ms, of which `moved` reappear; returns how many are held.
    fn held(tree: u64, count: u64, gap: u64, moved: u64) -> usize {
        let (mut guard, start, mut held) = (Guard::default(), Instant::now(), 0);
        for ms in 0..count * gap + 1000 {
            let now = start + Duration::from_millis(ms);
            if ms % gap == 0 && ms / gap < count {
                let (n, hash) = (ms / gap, Hash::of((ms / gap).to_string()));
                guard.add(&path(n), hash, tree, FEW, now);
                guard.arrivals.extend((n < moved).then(|| (path(tree + n), (hash, now))));
            }
            if guard.due.is_some_and(|due| due <= now) {
                let (paths, _) = guard.review(now, 0.5, false);
                held += paths.iter().filter(|path| !guard.cleared.contains(*path)).count();
            }
        }
        assert!(guard.waiting.is_empty());
        held
    }

    #[test]
    fn a_burst_is_held_when_it_is_both_many_and_most() {
        assert_eq!(held(20, 20, 1, 0), 0);
        assert_eq!(held(200, 100, 1, 0), 0);
        assert_eq!(held(200, 101, 1, 0), 101);
    }

    #[test]
    fn a_slow_burst_is_counted_whole() {
        assert_eq!(held(60, 60, 500, 0), 30);
    }

    #[test]
    fn moved_content_does_not_count() {
        assert_eq!(held(100, 100, 1, 100), 0);
        assert_eq!(held(100, 100, 1, 40), 100);
    }
}
