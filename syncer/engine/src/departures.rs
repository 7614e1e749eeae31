//! Every file that has left a name on one side while the other side still has it: a delete, or one
//! half of a rename.
//!
//! A departure waits a moment, so that a save by rename is one update, and then for a scan, so that a
//! new name has been seen if there is one. Then its side's `watch` rules on it: it has moved (`pairs`),
//! it is held as part of a mass delete (`brake`), or it is cleared. Renamed gaps are followed here too.

mod brake;
mod files;
mod pairs;
mod watch;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Local},
};

use self::{brake::Tree, files::Identity, pairs::Pairs, watch::Watch};
use super::{
    clock::{Clock, Tick},
    paths::{Case, Census, LocalChange, Paths, Trust},
    problem::Problem,
    scan::Scanner,
    schedule::agenda::Agenda,
};
use crate::{
    config::{Config, Face},
    patterns::Patterns,
};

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
            sides: Side::BOTH.map(Watch::new),
            moved_gaps: BTreeMap::new(),
            wiped: None,
        }
    }

    /// Local deletes of these files are always held, even where they are renames.
    pub fn protect(&mut self, files: Patterns) {
        self.side_mut(Side::Local).protect(files);
    }

    fn side(&self, side: Side) -> &Watch {
        &self.sides[side as usize]
    }

    fn side_mut(&mut self, side: Side) -> &mut Watch {
        &mut self.sides[side as usize]
    }

    fn local(&self) -> &Pairs {
        self.side(Side::Local).pairs()
    }

    fn local_mut(&mut self) -> &mut Pairs {
        self.side_mut(Side::Local).pairs_mut()
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let wipe_ends = self.wiped.map(|(at, _)| at + WIPE_WINDOW).filter(|end| *end > now);
        self.sides.iter().filter_map(Watch::due).chain(wipe_ends).min()
    }

    pub fn is_due(&self, side: Side, now: Instant) -> bool {
        self.side(side).due().is_some_and(|due| due <= now)
    }

    pub fn is_pending(&self, path: &RelPath) -> bool {
        self.sides.iter().any(|watch| watch.is_pending(path))
    }

    pub fn len(&self) -> usize {
        self.sides.iter().map(Watch::len).sum::<usize>() + self.moved_gaps.len()
    }

    /// Takes in what a look at the disk has found: a file that may have come from another name, or none.
    pub fn note_local(
        &mut self,
        path: &RelPath,
        change: LocalChange,
        (paths, agenda, clock): (&mut Paths, &mut Agenda, &mut Clock),
    ) {
        let (row, now, watch) = (paths.row(path), clock.instant(), self.side_mut(Side::Local));
        let Some(content) = row.local.content() else {
            // If the watcher has yet to tell of this, it has yet to tell of the next name.
            if let Some(old) =
                watch.pairs().old_name(path).filter(|_| !paths.sight(path).heard_gone)
            {
                paths.hear(old, false);
            }
            return if paths.row(path).local == Local::Absent {
                watch.vacate(path, agenda, now)
            };
        };
        // With nothing synced, nothing can have been renamed.
        let may_be_new_name = change.arrived && (!row.held || change.ousted.is_some());
        if may_be_new_name && paths.totals().sent_or_synced > 0 {
            watch.arrive(path, Identity { inode: paths.sight(path).inode(), content }, agenda, now);
        }
        let pairs = watch.pairs_mut();
        if change.was_stored {
            pairs.note_stored(path, clock.tick(), clock.tick());
        }
        if let Some((inode, content)) = change.ousted {
            let file = Identity { inode: Some(inode), content };
            agenda.push_all(pairs.oust(path, file, now));
            if pairs.has_copy(path, file) {
                paths.note_base_moved(path);
            }
        }
        agenda.push_all(pairs.ousted_from(path).filter(|old| paths.note_base_moved(old)).cloned());
    }

    /// The same for the service. `may_be_new` says that a file which has no base came after the bootstrap.
    pub fn note_remote(
        &mut self,
        (path, case): (&RelPath, &Case),
        may_be_new: bool,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        let watch = self.side_mut(Side::Remote);
        // A name that a peer has only just deleted is as good as new.
        let is_new = (may_be_new && case.base.is_none() && case.row.base_revision.is_empty())
            || (watch.is_pending(path) && !case.row.unconfirmed);
        match case.remote {
            Some(content) if is_new => {
                watch.arrive(path, Identity { inode: None, content }, agenda, now)
            }
            None if case.is_remote_absent() => watch.vacate(path, agenda, now),
            _ => {}
        }
    }

    /// The service has a file that is given no row, and that may be the new name of one which has.
    pub fn note_unfollowed(&mut self, name: Hash, content: Option<Hash>, now: Instant) {
        self.side_mut(Side::Remote).pairs_mut().add_unfollowed(name, content, now);
    }

    /// The name that the file at `path` was renamed from, while the service still has it.
    pub fn old_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.local().old_name(path)
    }

    /// The path whose step the other half of a rename at `path` waits for.
    pub fn other_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.moved_gaps.get(path).or_else(|| self.side(Side::Local).awaited(path))
    }

    /// The file at `path` is ignored or evicted, and so is no new name.
    pub fn vacate(&mut self, path: &RelPath, agenda: &mut Agenda, now: Instant) {
        self.side_mut(Side::Local).vacate(path, agenda, now);
    }

    /// Whether our user has put the file there lately, and we have not written it there.
    pub fn is_unsent_arrival(&self, path: &RelPath) -> bool {
        self.local().is_unsent_arrival(path)
    }

    /// Whether the file at `path` has an old name, or would have if its departure had been ruled on.
    pub fn may_be_new_name(&self, path: &RelPath) -> bool {
        self.local().possible_old_name(path).is_some()
    }

    /// A name that a file with this content has left, for no known one.
    pub fn departed_with(&self, content: Content, other: &RelPath) -> Option<&RelPath> {
        self.local().departed_with(content, other)
    }

    /// Whether the file at `path` has lately come from another name, even one that has gone by now.
    pub fn was_renamed_to(&self, path: &RelPath) -> bool {
        self.local().was_renamed_to(path) || self.may_be_new_name(path)
    }

    /// Whether the file at `path` is a new name that the service is yet to be sure to have.
    pub fn is_unsent_name(&self, path: &RelPath, trust: Trust) -> bool {
        let pairs = self.local();
        let is_unsent = pairs.stored_by(path).is_none() || trust == Trust::EarlierHistory;
        let is_renamed = pairs.old_name(path).is_some_and(|old| !pairs.is_lost(old));
        (is_renamed && is_unsent)
            || (pairs.ousted_from(path).is_some() && pairs.is_unsent_arrival(path))
    }

    /// The service has stored what `path` held at `read_at`.
    pub fn note_stored(&mut self, path: &RelPath, read_at: Tick, now: Tick) {
        self.local_mut().note_stored(path, read_at, now);
        let remote = self.side_mut(Side::Remote);
        remote.end(path, true);
        remote.pairs_mut().forget_single(path);
    }

    /// The new name must be stored once more, as when it has been given more of the old one's content.
    pub fn require_write(&mut self, path: &RelPath, now: Tick) {
        self.local_mut().require_write(path, now);
    }

    pub fn has_required_write(&self, path: &RelPath) -> bool {
        self.local().has_required_write(path)
    }

    /// A remote version has taken the place of the file at `path`, which may have had the base's bytes.
    pub fn note_replaced(&mut self, path: &RelPath, was_unmodified: bool) {
        self.local_mut().note_replaced(path);
        if was_unmodified {
            self.local_mut().forget_inode(path);
        }
    }

    /// The service may have lost every new name.
    pub fn on_reset(&mut self) {
        self.local_mut().forget_stored();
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
        // An old event may tell of a delete that came before our write.
        if side == Some(Side::Remote) && !withdrawn && !case.row.unconfirmed {
            self.side_mut(Side::Local).note_deleted(path, paths);
        }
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
        let (side, tree) = side.map(|side| (side, self.tree(side, paths)))?;
        self.side_mut(side).track((path, case), tree, paths, agenda, now)
    }

    /// The new name of the file that left `path`, where there can be no doubt of it.
    pub fn certain_new_name(&self, side: Side, path: &RelPath) -> Option<&RelPath> {
        self.side(side).pairs().certain_new_name(path)
    }

    /// The local file cannot be moved to the name that a peer has given it.
    pub fn give_up_following(&mut self, path: &RelPath) {
        let pairs = self.side_mut(Side::Remote).pairs_mut();
        if let Some(new) = pairs.new_name(path).cloned() {
            pairs.vacate(&new);
        }
    }

    /// Rules on the departures whose wait is over.
    pub fn review(&mut self, side: Side, review: &mut Review<'_>) {
        let limit = (self.tree(side, review.paths), self.max_share);
        let [local, remote] = &mut self.sides;
        match side {
            Side::Local => local.review(limit, review, None),
            Side::Remote => remote.review(limit, review, Some(local)),
        }
    }

    /// So many files have come out of lazy directories.
    pub fn note_discovered(&mut self, files: u64) {
        if self.face == Face::Fuse {
            self.side_mut(Side::Local).note_discovered(files);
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

    /// A person has ruled on the held deletes. Those that come next are a burst of their own.
    pub fn end_holds(
        &mut self,
        side: Side,
        held: &[RelPath],
        paths: &mut Paths,
        agenda: &mut Agenda,
    ) {
        self.side_mut(side).end_holds(held, paths, agenda);
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.sides.iter_mut().for_each(|watch| watch.pairs_mut().forget_old_arrivals(now));
    }

    /// The path has been decided on, so those that wait for it are to be. If it `is_settled`, its
    /// arrival can be forgotten in time.
    pub fn note_decided(
        &mut self,
        (path, is_settled): (&RelPath, bool),
        paths: &mut Paths,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        let pairs = self.local_mut();
        if is_settled {
            pairs.note_settled(path, now);
        }
        paths.set_new_name(path, pairs.old_name(path).map(|_| pairs.stored_by(path).is_some()));
        self.side_mut(Side::Local).wake_old_names(path, agenda);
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
        Some(self.side_mut(Side::Local).clear())
    }

    /// Whether files that went with `.relay/` may still be unaccounted for.
    pub fn is_surveying_wipe(&self, scanner: &Scanner) -> bool {
        self.wiped
            .is_some_and(|(_, scan)| !scanner.is_done(scan) || self.side(Side::Local).has_pending())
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
