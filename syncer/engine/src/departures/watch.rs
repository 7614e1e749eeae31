//! One side's departures, from their moment of grace to the ruling on whether they are held.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

use super::{
    Review, Ruling, Side,
    brake::{Brake, Loss, Tree},
    new_files::NewFiles,
    records::Records,
    renames::Renames,
};
use crate::{
    clock::Tick,
    paths::{Case, Paths, Trust},
    patterns::Patterns,
};

pub const GRACE: Duration = Duration::from_millis(150);
/// How often departures are looked at while they wait for a scan or a lull.
const REVIEW_GAP: Duration = Duration::from_millis(20);
/// What cannot be read may be a new name, but holds deletes up only so long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Grace,
    /// For the scans that were asked for by this tick.
    AwaitingScan(Tick),
    Held,
    Cleared,
}

#[derive(Debug)]
struct Departure {
    hash: Hash,
    since: Instant,
    stage: Stage,
    /// Whether a new file has its bytes.
    has_moved: bool,
}

#[derive(Debug)]
pub struct Watch {
    side: Side,
    departures: BTreeMap<RelPath, Departure>,
    /// Those that have not been ruled on, and those that are held.
    pending: BTreeSet<RelPath>,
    held: BTreeSet<(Hash, RelPath)>,
    pub new_files: NewFiles,
    pub brake: Brake,
    pub records: Records,
    pub protected: Patterns,
    due: Option<Instant>,
}

impl Watch {
    pub fn new(side: Side) -> Self {
        let (departures, pending, held, new_files, brake, records, protected) = Default::default();
        Self { side, departures, pending, held, new_files, brake, records, protected, due: None }
    }

    /// Forgets every departure, and returns their paths.
    pub fn clear(&mut self) -> Vec<RelPath> {
        let old = std::mem::replace(self, Self::new(self.side));
        self.protected = old.protected;
        old.departures.into_keys().collect()
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_pending(&self, path: &RelPath) -> bool {
        self.pending.contains(path) && self.due.is_some()
    }

    pub fn has(&self, path: &RelPath) -> bool {
        self.departures.contains_key(path)
    }

    pub fn has_moved(&self, path: &RelPath) -> bool {
        self.departures.get(path).is_some_and(|it| it.has_moved)
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn len(&self) -> usize {
        self.departures.len() + self.new_files.len()
    }

    /// A file has come to this side, and may be one that is held.
    pub fn arrive(&mut self, path: &RelPath, hash: Hash, now: Instant) {
        self.new_files.add(path, hash, now);
        if self.held.range((hash, RelPath::root())..).next().is_some_and(|held| held.0 == hash) {
            self.due = Some(now);
        } else if self.brake.is_holding() {
            self.review_soon(now);
        }
    }

    /// The file that had `hash` has left this side, now or earlier.
    pub fn track(
        &mut self,
        (path, case): (&RelPath, &Case),
        (hash, is_record): (Hash, bool),
        tree: [Tree; 2],
        paths: &mut Paths,
        now: Instant,
    ) -> Ruling {
        let is_local = self.side == Side::Local;
        let stage = if case.row.held { Stage::Held } else { Stage::Grace };
        if !self.departures.contains_key(path) {
            self.departures
                .insert(path.clone(), Departure { hash, since: now, stage, has_moved: false });
            if case.row.held {
                self.held.insert((hash, path.clone()));
                self.due = Some(now);
            } else {
                self.pending.insert(path.clone());
                self.review_soon(now);
            }
        }
        // An edit beats a delete, and a file that both sides lack needs none.
        let deletes = if is_local { !case.is_remote_absent() } else { case.local == case.base };
        if !deletes && !is_local {
            self.brake.forget(path);
            paths.set_held(path, false);
        } else if deletes && self.pending.contains(path) {
            // A service that has forgotten its files has not deleted them, however few they are.
            let forgotten = !is_local && case.trust == Trust::EarlierHistory;
            let others_wait = self.pending.len() > 1;
            let loss = Loss { hash, forgotten, withdrawn: !is_local && !case.is_remote_absent() };
            self.brake.count((path, loss), tree, others_wait, now);
            if is_record {
                self.records.count(path, hash, others_wait, now);
            }
        }
        match self.departures[path].stage {
            Stage::Grace | Stage::AwaitingScan(_) => Ruling::Pending,
            Stage::Cleared => Ruling::Cleared,
            Stage::Held if !paths.row(path).held => {
                self.forget(path);
                self.rule(path, false, paths);
                Ruling::Cleared
            }
            Stage::Held if self.protected.matches(path) => Ruling::Protected,
            Stage::Held if is_record => Ruling::HeldRecord,
            Stage::Held => Ruling::Held,
        }
    }

    /// The file may have been renamed once more, or been removed under its new name.
    pub fn reopen(&mut self, path: &RelPath, now: Instant) {
        if let Some(departure) = self.departures.get_mut(path).filter(|it| it.stage != Stage::Held)
        {
            (departure.since, departure.stage, departure.has_moved) = (now, Stage::Grace, false);
            self.pending.insert(path.clone());
            self.review_soon(now);
        }
    }

    fn review_soon(&mut self, now: Instant) {
        self.due = Some(self.due.map_or(now + GRACE, |due| due.min(now + GRACE)));
    }

    /// `is_back` says that the file is there again, and so never vanished.
    pub fn end(&mut self, path: &RelPath, is_back: bool) {
        if is_back {
            self.forget(path);
        }
        if let Some(departure) = self.departures.remove(path) {
            self.pending.remove(path);
            self.held.remove(&(departure.hash, path.clone()));
        }
    }

    fn forget(&mut self, path: &RelPath) {
        self.brake.forget(path);
        self.records.forget(path);
    }

    /// Lets these go, and begins a new burst. Returns the paths to consider again.
    pub fn end_holds(&mut self, held: &[RelPath], paths: &mut Paths) -> Vec<RelPath> {
        (self.brake, self.records) = Default::default();
        held.iter().for_each(|path| self.rule(path, false, paths));
        self.pending.iter().chain(held).cloned().collect()
    }

    /// Rules on the departures whose wait is over, and returns them. `share` of the tree may vanish.
    pub fn review(
        &mut self,
        share: f64,
        review: &mut Review<'_>,
        renames: &Renames,
    ) -> Vec<RelPath> {
        for path in self.pending.iter().chain(self.held.iter().map(|held| &held.1)) {
            let unmoved = self.departures.get_mut(path).filter(|it| !it.has_moved);
            unmoved.into_iter().for_each(|it| it.has_moved = self.new_files.take(it.hash));
        }
        let (mut moved, others): (Vec<_>, Vec<_>) = self
            .find_ripe(review, renames)
            .into_iter()
            .partition(|it| self.departures[it].has_moved);
        moved.extend(
            self.held
                .iter()
                .map(|held| &held.1)
                .filter(|it| self.departures[*it].has_moved)
                .cloned(),
        );
        moved.iter().for_each(|path| self.forget(path));
        let judged = self.judge(others, share, review, renames).unwrap_or_default();
        let mut ruled = Vec::new();
        for (path, held) in moved.into_iter().map(|path| (path, false)).chain(judged) {
            self.rule(&path, held || self.protected.matches(&path), review.paths);
            ruled.push(path);
        }
        let soon = review.clock.after(REVIEW_GAP);
        let next = |it: &Departure| match it.stage {
            Stage::Grace => soon.max(it.since + GRACE),
            _ => soon,
        };
        self.due = self.pending.iter().map(|path| next(&self.departures[path])).min();
        ruled
    }

    /// Returns the departures that have had their moment and their scan.
    fn find_ripe(
        &mut self,
        Review { scanner, clock, paths, watched, .. }: &mut Review<'_>,
        renames: &Renames,
    ) -> Vec<RelPath> {
        let (now, is_remote) = (clock.instant(), self.side == Side::Remote);
        let (mut whole, mut hinted, mut done) = (None, None, BTreeMap::new());
        let is_ripe = |path: &&RelPath| {
            let Some(departure) = self.departures.get_mut(*path) else { return false };
            if departure.stage == Stage::Grace && now >= departure.since + GRACE {
                // A file that the service has lost needs a scan only if it may be another's new name.
                if is_remote && !renames.is_unsent(path) && scanner.has_scanned() {
                    return true;
                }
                // A watcher that has not told of the old name has not told of the new one.
                let is_heard = is_remote || paths.sight(path).heard_gone || departure.has_moved;
                departure.stage =
                    Stage::AwaitingScan(match *watched && is_heard && scanner.has_scanned() {
                        true => *hinted.get_or_insert_with(|| clock.tick()),
                        false => *whole.get_or_insert_with(|| scanner.request_whole(clock)),
                    });
            }
            let Stage::AwaitingScan(mark) = departure.stage else { return false };
            let (done, tried) = *done
                .entry(mark)
                .or_insert_with(|| (scanner.is_done(mark), scanner.has_tried(mark)));
            done || (tried && now >= departure.since + PATIENCE)
        };
        self.pending.iter().filter(is_ripe).cloned().collect()
    }

    /// Which deletes to hold, and which to let go, among the `ripe` and the rest of their burst.
    /// Nothing, if it is too early to say.
    fn judge(
        &mut self,
        mut ripe: Vec<RelPath>,
        share: f64,
        review: &mut Review<'_>,
        renames: &Renames,
    ) -> Option<Vec<(RelPath, bool)>> {
        let Self { side, departures, pending, new_files, brake, records, .. } = self;
        let (was_holding, now) = (brake.is_holding(), review.clock.instant());
        let more_to_come = *side == Side::Remote && review.more_to_come;
        let oldest = ripe.iter().map(|path| departures[path].since).min();
        if oldest.map_or(!was_holding, |it| brake.awaits_lull(*side, it, more_to_come, now)) {
            return None;
        }
        let stage = |path: &RelPath| departures.get(path).map(|it| it.stage);
        // Those that still wait for their scan may turn out to have moved.
        let is_unsure = |path: &RelPath| {
            stage(path) != Some(Stage::Grace)
                && ripe.binary_search(path).is_err()
                && !departures[path].has_moved
        };
        let limit = (review.elsewhere, share);
        let mut unexplained = |vanished: &BTreeMap<RelPath, Hash>| {
            let mut vanished = vanished.clone();
            vanished.retain(|path, _| departures.get(path).is_none_or(|it| !it.has_moved));
            new_files.unexplained(*side, &vanished, review.paths, |old, hash, namesake| {
                let mut names = renames.new_names(old).into_iter().chain(namesake);
                names.any(|new| (review.resembles)(old, hash, new))
            })
        };
        let may_hold = was_holding || !pending.iter().any(is_unsure);
        let is_open = |path: &RelPath| stage(path).is_some_and(|it| it != Stage::Cleared);
        let hold = brake.judge(limit, may_hold, &mut unexplained, is_open)?;
        ripe.retain(|path| hold || !records.counts(path) || !records.awaits_lull(now));
        // The verdict is also on what was held, or let go and not carried out yet.
        let is_ruled = |path: &&RelPath| stage(path).is_some() && !pending.contains(*path);
        ripe.extend(brake.counted().filter(|_| hold != was_holding).filter(is_ruled).cloned());
        let has_records = ripe.iter().any(|path| records.counts(path));
        let held_records = if has_records { records.to_hold(unexplained) } else { Vec::new() };
        if !was_holding && (hold || !held_records.is_empty()) {
            let what = if hold { "too much of the tree" } else { "several records of a provider" };
            tracing::warn!(
                "holding deletes: {what} vanished from {}; run `relayfile-mount resolve`",
                side.place()
            );
        }
        let is_held = |path: &RelPath| {
            (hold && brake.counts(path)) || held_records.binary_search(path).is_ok()
        };
        Some(
            ripe.into_iter()
                .map(|path| (is_held(&path), path))
                .map(|(held, path)| (path, held))
                .collect(),
        )
    }

    fn rule(&mut self, path: &RelPath, held: bool, paths: &mut Paths) {
        if let Some(departure) = self.departures.get_mut(path) {
            departure.stage = if held { Stage::Held } else { Stage::Cleared };
            let entry = (departure.hash, path.clone());
            _ = if held { self.held.insert(entry) } else { self.held.remove(&entry) };
        }
        self.pending.remove(path);
        paths.set_held(path, held);
    }
}
