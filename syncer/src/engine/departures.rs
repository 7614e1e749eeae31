//! Every file that has left a name on one side while the other side still has it: a delete, or one
//! half of a rename.
//!
//! A departure waits a moment, so that a save by rename is one update, and then for a scan, so that a
//! new name has been seen if there is one. Then it is ruled on: it has moved (`pairs`), it is held as
//! part of a mass delete (`brake`), or it is cleared. Gaps that are renamed are followed here too.

mod brake;
mod pairs;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Local},
};

pub use self::pairs::Identity;
use self::{
    brake::{Brake, Tree},
    pairs::Pairs,
};
use super::schedule::retries::Way;
use super::{
    clock::{Clock, Tick},
    paths::{Case, Census, Paths, Trust},
    problem::Problem,
    scan::Scanner,
    schedule::agenda::Agenda,
};
use crate::{
    config::{Config, Face},
    patterns::Patterns,
};

const GRACE: Duration = Duration::from_millis(150);
/// How often departures are looked at while they wait for a scan or a lull.
const REVIEW_GAP: Duration = Duration::from_millis(20);
/// A file or directory that cannot be read may be a new name, but holds deletes up only so long.
const UNREADABLE_PATIENCE: Duration = Duration::from_secs(60);
/// Files that vanish this soon after `.relay/` did went with it.
const WIPE_WINDOW: Duration = Duration::from_secs(5);

/// Where a file left, or arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Local, Self::Remote];

    pub fn place(self) -> &'static str {
        match self {
            Self::Local => "the disk",
            Self::Remote => "the service",
        }
    }
}

/// How a departure stands, for the decision.
#[derive(Debug, Clone, PartialEq)]
pub enum Ruling {
    Pending,
    Held,
    /// Held for its name alone.
    Protected,
    Cleared,
    Moved(RelPath, NewName),
    /// It was renamed, and a peer's file has taken the new name.
    Displaced,
}

/// How far the new name of a renamed file has come on the other side.
#[derive(Debug, Clone, PartialEq)]
pub enum NewName {
    Unsent,
    Refused(Problem),
    /// The service has stored it, and its event is still to come.
    Unannounced,
    Stored,
}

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
    since: Instant,
    stage: Stage,
}

#[derive(Debug, Default)]
struct Watch {
    departures: BTreeMap<RelPath, Departure>,
    /// Those that have not been ruled on.
    pending: BTreeSet<RelPath>,
    pairs: Pairs,
    brake: Brake,
    protected: Patterns,
    due: Option<Instant>,
}

#[derive(Debug)]
pub struct Departures {
    max_share: f64,
    face: Face,
    pushes: bool,
    /// By [`Side`].
    sides: [Watch; 2],
    /// For each gap that was renamed, by its new path: its old one.
    moved_gaps: BTreeMap<RelPath, RelPath>,
    /// When `.relay/` was last found gone, and the scan that was then asked for.
    wiped: Option<(Instant, Tick)>,
}

/// What a review needs besides the departures.
pub struct Review<'a> {
    pub paths: &'a mut Paths,
    pub agenda: &'a mut Agenda,
    pub scanner: &'a mut Scanner,
    pub clock: &'a mut Clock,
    /// Whether the watcher sees every directory, so that a new name is hinted at.
    pub watched: bool,
    /// Whether more remote changes are on their way.
    pub more_to_come: bool,
    /// About how many lazy files the service has that are not in the side's own count.
    pub elsewhere: u64,
    /// Whether the file at the second path is an edit of what the first had.
    pub resembles: &'a mut dyn FnMut(&RelPath, Hash, &RelPath) -> bool,
}

impl Departures {
    pub fn new(config: &Config) -> Self {
        Self {
            max_share: config.max_delete,
            face: config.face,
            pushes: config.sync_mode.pushes(),
            sides: Default::default(),
            moved_gaps: BTreeMap::new(),
            wiped: None,
        }
    }

    /// Local deletes of these files are always held, even where they are renames.
    pub fn protect(&mut self, files: Patterns) {
        self.side_mut(Side::Local).protected = files;
    }

    fn side(&self, side: Side) -> &Watch {
        &self.sides[side as usize]
    }

    fn side_mut(&mut self, side: Side) -> &mut Watch {
        &mut self.sides[side as usize]
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let wipe_ends = self.wiped.map(|(at, _)| at + WIPE_WINDOW).filter(|end| *end > now);
        self.sides.iter().filter_map(|watch| watch.due).chain(wipe_ends).min()
    }

    pub fn is_due(&self, side: Side, now: Instant) -> bool {
        self.side(side).due.is_some_and(|due| due <= now)
    }

    pub fn is_pending(&self, path: &RelPath) -> bool {
        self.sides.iter().any(|watch| watch.pending.contains(path) && watch.due.is_some())
    }

    pub fn len(&self) -> usize {
        let len = |watch: &Watch| watch.departures.len() + watch.pairs.len();
        self.sides.iter().map(len).sum::<usize>() + self.moved_gaps.len()
    }

    /// The file at `path` may have come from another name, or with no `identity` has gone again.
    pub fn note_arrival(
        &mut self,
        (side, path): (Side, &RelPath),
        identity: Option<Identity>,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        let watch = self.side_mut(side);
        let Some(identity) = identity else {
            // It may have been renamed once more, which takes a moment to show.
            if let Some(old) = watch.pairs.vacate(path) {
                watch.reopen(&old, now);
                agenda.push(&old);
            }
            return;
        };
        let is_ruled = |old: &RelPath| !watch.pending.contains(old);
        for old in
            watch.pairs.add_arrival(path, identity, (side == Side::Remote).then_some(now), is_ruled)
        {
            if watch.pairs.new_name(&old).is_none() {
                watch.reopen(&old, now);
            }
            agenda.push(&old);
        }
        if watch.brake.is_holding() {
            watch.due.get_or_insert(now + GRACE);
        }
    }

    /// The name that the file at `path` was renamed from, while the service still has it.
    pub fn old_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.side(Side::Local).pairs.old_name(path)
    }

    /// The path whose step the other half of a rename at `path` waits for.
    pub fn other_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.moved_gaps.get(path).or_else(|| self.side(Side::Local).pairs.new_name(path))
    }

    /// Whether the file at `path` has an old name, or would have if its departure had been ruled on.
    pub fn may_be_new_name(&self, path: &RelPath) -> bool {
        self.side(Side::Local).pairs.may_be_new_name(path)
    }

    /// Whether the file at `path` is a new name that the service is yet to be sure to have.
    pub fn is_unsent_name(&self, path: &RelPath, trust: Trust) -> bool {
        let pairs = &self.side(Side::Local).pairs;
        let is_unsent = pairs.stored_by(path).is_none() || trust == Trust::EarlierHistory;
        pairs.old_name(path).is_some_and(|old| !pairs.is_lost(old) && is_unsent)
    }

    /// The service has stored what `path` held at `read_at`.
    pub fn note_stored(&mut self, path: &RelPath, read_at: Tick, now: Tick) {
        self.side_mut(Side::Local).pairs.note_stored(path, read_at, now);
    }

    /// The new name has been given more of the old one's content, which must be stored too.
    pub fn require_write(&mut self, path: &RelPath, now: Tick) {
        self.side_mut(Side::Local).pairs.require_write(path, now);
    }

    pub fn has_carried_to(&self, path: &RelPath) -> bool {
        self.side(Side::Local).pairs.has_required_write(path)
    }

    /// A remote version has taken the place of the file at `path`.
    pub fn note_replaced(&mut self, path: &RelPath) {
        self.side_mut(Side::Local).pairs.note_replaced(path);
    }

    /// The service may have lost every new name.
    pub fn on_reset(&mut self) {
        self.side_mut(Side::Local).pairs.forget_stored();
    }

    /// Starts or ends the path's departure, as its row now has it. `withdrawn` says that the service
    /// no longer lets it be read.
    pub fn track(
        &mut self,
        path: &RelPath,
        (case, withdrawn): (&Case, bool),
        paths: &mut Paths,
        agenda: &mut Agenda,
        now: Instant,
    ) -> Option<Ruling> {
        let side = case.base.and_then(|_| match case.row.local {
            Local::Absent => (self.pushes && !self.awaits_gap(path)).then_some(Side::Local),
            _ => (case.is_remote_absent() || withdrawn).then_some(Side::Remote),
        });
        // A look at the service that is under way says nothing yet.
        let is_unknown =
            case.row.unconfirmed || case.row.remote.content().is_none() && !case.is_remote_absent();
        for other in Side::BOTH.into_iter().filter(|other| Some(*other) != side) {
            if !(other == Side::Remote && is_unknown && side.is_none() && case.base.is_some()) {
                let is_back = [case.local, case.remote][other as usize].is_some();
                agenda.push_all(
                    self.side_mut(other).end(path, is_back).filter(|_| other == Side::Local),
                );
            }
        }
        let (side, base) = side.zip(case.base)?;
        let tree = self.tree(side, paths);
        let watch = self.side_mut(side);
        if !watch.departures.contains_key(path) {
            let inode = paths.sight(path).inode().filter(|_| side == Side::Local);
            watch.begin(path, Identity { inode, content: base }, case.row.held, now);
            agenda.push_all(watch.pairs.new_name(path).filter(|_| side == Side::Local).cloned());
        }
        // An edit beats a delete, and a file that both sides lack needs none.
        let deletes = match side {
            Side::Local => !case.is_remote_absent(),
            Side::Remote => case.local == case.base,
        };
        if !deletes && side == Side::Remote {
            watch.brake.forget(path);
        } else if deletes && watch.pending.contains(path) {
            // A service that has forgotten its files has not deleted them, however few they are.
            let forgotten = side == Side::Remote && case.trust == Trust::EarlierHistory;
            watch.brake.count((path, base.hash), tree, (forgotten, watch.pending.len() > 1), now);
        }
        Some(watch.ruling(path, side, paths, agenda))
    }

    /// The new name of the file that left `path`, where there can be no doubt of it: the two have one
    /// inode, or content that is not empty and that no other file has.
    pub fn certain_new_name(&self, side: Side, path: &RelPath, paths: &Paths) -> Option<RelPath> {
        let pairs = &self.side(side).pairs;
        let (new, hash) = (pairs.new_name(path)?, paths.row(path).base?.hash);
        let has_it = |side: Option<Content>| side.is_some_and(|content| content.hash == hash);
        let root = RelPath::root();
        let mut others = paths.below(&root).filter(|(other, _)| *other != path && *other != new);
        let is_certain =
            pairs.shares_inode(path) || !others.any(|(_, row)| row.trees().into_iter().any(has_it));
        is_certain.then(|| new.clone())
    }

    /// The local file cannot be moved to the name that a peer has given it.
    pub fn give_up_following(&mut self, path: &RelPath) {
        let pairs = &mut self.side_mut(Side::Remote).pairs;
        if let Some(new) = pairs.new_name(path).cloned() {
            pairs.vacate(&new);
        }
    }

    /// So many files have come out of lazy directories.
    pub fn note_discovered(&mut self, files: u64) {
        if self.face == Face::Fuse {
            self.side_mut(Side::Local).brake.note_discovered(files);
        }
    }

    /// Through FUSE, files that are not fetched yet are in the tree too.
    fn tree(&self, side: Side, paths: &Paths) -> [Tree; 2] {
        let tree = |census: Census| match (side, self.face) {
            (Side::Local, Face::Plain) => Tree { synced: census.bases, present: census.on_disk },
            (Side::Local, Face::Fuse) => Tree {
                synced: census.bases.max(census.remote),
                present: census.on_disk + census.unfetched,
            },
            (Side::Remote, _) => Tree { synced: census.bases, present: census.mirrored },
        };
        [paths.totals().all, paths.totals().visible].map(tree)
    }

    /// Rules on the departures whose wait is over.
    pub fn review(&mut self, side: Side, review: &mut Review<'_>) {
        let (now, share) = (review.clock.instant(), self.max_share);
        let tree = self.tree(side, review.paths);
        let mut ripe = self.find_ripe(side, review);
        let watch = self.side_mut(side);
        ripe.iter().for_each(|path| watch.pairs.pair_by_any(path));
        review.agenda.push_all(ripe.iter().filter_map(|path| watch.pairs.reclaim(path)));
        // A path is not examined while its write is under way, and the file may have gone back there.
        let sending = review
            .agenda
            .in_flight(Way::Out)
            .iter()
            .filter(|it| review.paths.row(it).local != Local::Absent);
        let sending: BTreeSet<_> =
            sending.filter_map(|it| review.paths.sight(it).inode()).collect();
        ripe.retain(|path| {
            let is_there = review.paths.sight(path).inode().is_some_and(|it| sending.contains(&it));
            side == Side::Remote || !is_there || watch.pairs.new_name(path).is_some()
        });
        let (moved, others): (Vec<_>, Vec<_>) =
            ripe.into_iter().partition(|path| watch.pairs.is_exact(path));
        moved.iter().for_each(|path| watch.brake.forget(path));
        let oldest = others.iter().filter_map(|path| Some(watch.departures.get(path)?.since)).min();
        let more_to_come = side == Side::Remote && review.more_to_come;
        let is_too_early =
            oldest.is_some_and(|it| watch.brake.awaits_lull(side, it, more_to_come, now));
        let mut rulings: Vec<_> = moved.into_iter().map(|path| (path, false)).collect();
        if !is_too_early && (oldest.is_some() || watch.brake.is_holding()) {
            let was_holding = watch.brake.is_holding();
            let is_open = |path: &RelPath| {
                watch.departures.get(path).is_some_and(|it| it.stage != Stage::Cleared)
            };
            let lost =
                |left: &_| watch.pairs.unexplained(side, left, review.paths, review.resembles);
            let hold = watch.brake.judge((tree, review.elsewhere), share, lost, is_open);
            if hold && !was_holding {
                let place = side.place();
                tracing::warn!(
                    "holding deletes: too much of the tree vanished from {place}; run `relayfile-mount resolve`"
                );
            }
            let is_held = |path: &RelPath| hold && watch.brake.counts(path);
            rulings.extend(others.into_iter().map(|path| (path.clone(), is_held(&path))));
            // The verdict is on the whole burst: also on what was held, or let go and not carried out yet.
            let is_ruled = |path: &&RelPath| {
                watch.departures.contains_key(*path) && !watch.pending.contains(*path)
            };
            let earlier = watch.brake.counted().filter(|_| hold != was_holding).filter(is_ruled);
            rulings.extend(earlier.map(|path| (path.clone(), hold)));
        }
        for (path, held) in rulings {
            watch.rule(&path, held || watch.protected.matches(&path), review.paths, review.agenda);
        }
        let next = |it: &Departure| {
            if it.stage == Stage::Grace { it.since + GRACE } else { now + REVIEW_GAP }
        };
        watch.due =
            watch.pending.iter().filter_map(|path| watch.departures.get(path)).map(next).min();
        watch.due = watch.due.map(|due| due.max(now + REVIEW_GAP));
    }

    /// Returns the departures that have had their moment and their scan.
    fn find_ripe(&mut self, side: Side, review: &mut Review<'_>) -> Vec<RelPath> {
        let Review { scanner, clock, watched, .. } = review;
        let now = clock.instant();
        let [local, remote] = &mut self.sides;
        let (Watch { departures, pending, .. }, arrivals) = match side {
            Side::Local => (local, None),
            Side::Remote => (remote, Some(&local.pairs)),
        };
        let (mut whole, mut done) = (None, BTreeMap::new());
        let is_ripe = |path: &&RelPath| {
            let Some(departure) = departures.get_mut(*path) else { return false };
            if departure.stage == Stage::Grace && now >= departure.since + GRACE {
                // A file that the service has lost needs one only if it may be another's new name.
                if arrivals.is_some_and(|pairs| !pairs.is_unsent_arrival(path))
                    && scanner.has_scanned()
                {
                    return true;
                }
                let needs_whole = !(*watched && scanner.has_scanned());
                let mark = *whole.get_or_insert_with(|| match needs_whole {
                    true => scanner.request_whole(clock),
                    false => clock.tick(),
                });
                departure.stage = Stage::AwaitingScan(mark);
            }
            let Stage::AwaitingScan(mark) = departure.stage else { return false };
            let (done, tried) = *done
                .entry(mark)
                .or_insert_with(|| (scanner.is_done(mark), scanner.has_tried(mark)));
            done || (tried && now >= departure.since + UNREADABLE_PATIENCE)
        };
        pending.iter().filter(is_ripe).cloned().collect()
    }

    /// A person has ruled on the held deletes. Those that come next are a burst of their own.
    pub fn end_holds(
        &mut self,
        side: Side,
        held: &[RelPath],
        paths: &mut Paths,
        agenda: &mut Agenda,
    ) {
        let watch = self.side_mut(side);
        watch.brake = Brake::default();
        agenda.push_all(watch.pending.iter().cloned());
        held.iter().for_each(|path| watch.rule(path, false, paths, agenda));
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.sides.iter_mut().for_each(|watch| watch.pairs.forget_old_arrivals(now));
    }

    /// The path needs no write, so its arrival can be forgotten in time.
    pub fn note_settled(&mut self, path: &RelPath, now: Instant) {
        self.side_mut(Side::Local).pairs.note_settled(path, now);
    }

    // A directory that was wiped.

    /// `.relay/` has gone, and `scan` will show what went with it.
    pub fn note_wipe(&mut self, scan: Tick, now: Instant) {
        self.wiped = Some((now, scan));
    }

    /// While a wipe lasts: the files that went with it, which are to be fetched again.
    pub fn take_wiped(&mut self, scanner: &Scanner, now: Instant) -> Option<Vec<RelPath>> {
        let is_surveyed = !self.is_surveying_wipe(scanner);
        self.wiped.take_if(|(at, _)| now >= *at + WIPE_WINDOW && is_surveyed);
        self.wiped?;
        let watch = std::mem::take(self.side_mut(Side::Local));
        self.protect(watch.protected);
        Some(watch.departures.into_keys().collect())
    }

    /// Whether files that went with `.relay/` may still be unaccounted for.
    pub fn is_surveying_wipe(&self, scanner: &Scanner) -> bool {
        self.wiped.is_some_and(|(_, scan)| {
            !scanner.is_done(scan) || !self.side(Side::Local).pending.is_empty()
        })
    }

    // Gaps that were renamed.

    /// By new path.
    pub fn moved_gaps(&self) -> &BTreeMap<RelPath, RelPath> {
        &self.moved_gaps
    }

    /// Whether the content of a renamed gap is on its way to `path`.
    pub fn awaits_gap(&self, path: &RelPath) -> bool {
        self.moved_gaps.contains_key(path)
    }

    pub fn move_gap(&mut self, from: RelPath, to: RelPath) {
        self.moved_gaps.insert(to, from);
    }

    pub fn end_gap_move(&mut self, to: &RelPath) {
        self.moved_gaps.remove(to);
    }
}

impl Watch {
    fn begin(&mut self, path: &RelPath, identity: Identity, held: bool, now: Instant) {
        self.departures.insert(path.clone(), Departure { since: now, stage: Stage::Held });
        self.pairs.add_departure(path, identity);
        match held {
            true => self.pairs.pair_by_any(path),
            false => self.reopen(path, now),
        }
    }

    fn reopen(&mut self, path: &RelPath, now: Instant) {
        if let Some(departure) = self.departures.get_mut(path) {
            *departure = Departure { since: now, stage: Stage::Grace };
            self.pending.insert(path.clone());
            self.due = Some(self.due.map_or(now + GRACE, |due| due.min(now + GRACE)));
        }
    }

    /// `is_back` says that the file is there again, and so never vanished. Returns its new name.
    fn end(&mut self, path: &RelPath, is_back: bool) -> Option<RelPath> {
        if is_back {
            self.brake.forget(path);
        }
        self.departures.remove(path)?;
        self.pending.remove(path);
        self.pairs.remove_departure(path)
    }

    fn rule(&mut self, path: &RelPath, held: bool, paths: &mut Paths, agenda: &mut Agenda) {
        if let Some(departure) = self.departures.get_mut(path) {
            departure.stage = if held { Stage::Held } else { Stage::Cleared };
        }
        self.pending.remove(path);
        paths.set_held(path, held);
        agenda.push_all(self.pairs.new_name(path).cloned());
        agenda.push(path);
    }

    fn ruling(
        &mut self,
        path: &RelPath,
        side: Side,
        paths: &mut Paths,
        agenda: &mut Agenda,
    ) -> Ruling {
        let stage = self.departures.get(path).map(|departure| departure.stage);
        if stage == Some(Stage::Held) && paths.row(path).held && self.protected.matches(path) {
            return Ruling::Protected;
        } else if stage == Some(Stage::Held) && (self.pairs.is_exact(path) || !paths.row(path).held)
        {
            self.brake.forget(path);
            self.rule(path, false, paths, agenda);
        } else if stage == Some(Stage::Held) {
            return Ruling::Held;
        } else if stage != Some(Stage::Cleared) {
            return Ruling::Pending;
        }
        if self.pairs.is_lost(path) {
            return Ruling::Displaced;
        }
        let Some(new) = self.pairs.new_name(path) else { return Ruling::Cleared };
        let stored = self.pairs.stored_by(new);
        let progress = match agenda.problem(new) {
            _ if side == Side::Remote => NewName::Stored,
            _ if stored.is_some_and(|tick| paths.awaits_event(new, tick)) => NewName::Unannounced,
            _ if stored.is_some() && paths.trust(new) == Trust::Agreed => NewName::Stored,
            Some(problem) => NewName::Refused(problem.clone()),
            None => NewName::Unsent,
        };
        Ruling::Moved(new.clone(), progress)
    }
}
