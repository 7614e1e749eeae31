//! Every file that has left a name on one side while the other side still has it: a delete, or one
//! half of a rename.
//!
//! A departure waits a moment, so that a save by rename is one update, and then for a scan, so that a
//! new name has been seen if there is one. Then its side's `watch` holds it, as part of a mass delete
//! (`brake`) or as one of several `records`, or clears it. A local one still waits for the new name that
//! `renames` has guessed. Renamed gaps are followed here too.

mod brake;
mod new_files;
mod records;
mod renames;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Local},
};

use self::{
    brake::Tree,
    renames::{File, Renames},
    watch::Watch,
};
pub use self::{brake::is_mass_delete, renames::Matching};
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
/// Deletes this close together are one burst.
const BURST_GAP: Duration = Duration::from_secs(10);
/// How long a file that needs no more work may still turn out to be a new name.
const MEMORY: Duration = Duration::from_secs(60);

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
    HeldRecord,
    Cleared,
    Moved(RelPath, NewName),
    /// It was renamed, and a peer's file has taken the new name.
    Displaced,
}

/// How far the new name of a renamed file has come on the service.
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
    renames: Renames,
    /// For each gap that was renamed, by its new path: its old one.
    moved_gaps: BTreeMap<RelPath, RelPath>,
    /// When `.relay/` was last found gone, and the scan that was then asked for.
    wiped: Option<(Instant, Tick)>,
}

/// What a review needs besides the departures.
pub struct Review<'a> {
    pub paths: &'a mut Paths,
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
            renames: Renames::new(Some),
            moved_gaps: BTreeMap::new(),
            wiped: None,
        }
    }

    /// Local deletes of these files are always held, even where they are renames.
    pub fn protect(&mut self, files: Patterns) {
        self.side_mut(Side::Local).protected = files;
    }

    pub fn set_matching(&mut self, matching: Matching) {
        self.renames = Renames::new(matching);
    }

    fn side(&self, side: Side) -> &Watch {
        &self.sides[side as usize]
    }

    fn side_mut(&mut self, side: Side) -> &mut Watch {
        &mut self.sides[side as usize]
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
        self.sides.iter().map(Watch::len).sum::<usize>()
            + self.renames.len()
            + self.moved_gaps.len()
    }

    /// Takes in what a look at the disk has found: a file that may have come from another name, or none.
    /// Returns the other paths to consider.
    pub fn note_local(
        &mut self,
        path: &RelPath,
        change: LocalChange,
        paths: &mut Paths,
        now: Instant,
    ) -> Vec<RelPath> {
        let row = paths.row(path);
        let Some(content) = row.local.content().filter(|_| self.pushes) else {
            let is_gone = row.local == Local::Absent;
            let old_names = if is_gone { self.vacate(path, now) } else { Vec::new() };
            // If the watcher has yet to tell of this, it has yet to tell of the next name.
            if !paths.sight(path).heard_gone {
                old_names.iter().for_each(|old| paths.hear(old, false));
            }
            return old_names;
        };
        let mut others = Vec::new();
        if change.arrived && row.base.is_some_and(|base| base.same_bytes(&content)) {
            others.extend(self.renames.come_back(path));
        } else if let Some((inode, content)) = change.replaced {
            self.renames.leave(path, File { inode: Some(inode), content }, Some(now));
            others.extend(self.renames.new_names(path).into_iter().cloned());
        }
        // With nothing synced, nothing can have been renamed.
        if change.arrived
            && (!row.held || change.replaced.is_some())
            && paths.totals().sent_or_synced > 0
        {
            self.side_mut(Side::Local).arrive(path, content.hash, now);
            let old_names = self.renames.arrive(
                path,
                File { inode: row.inode(), content },
                row.renamed && change.is_first_look,
                change.is_as_synced,
            );
            others.extend(self.reopen(old_names, now));
            others.extend(self.renames.old_names(path));
        }
        others
    }

    /// The same for the service. `may_be_new` says that a file which has no base came after the bootstrap.
    pub fn note_remote(&mut self, path: &RelPath, case: &Case, may_be_new: bool, now: Instant) {
        let watch = self.side_mut(Side::Remote);
        // A name that a peer has only just deleted is as good as new.
        let is_new = (may_be_new && case.base.is_none() && case.row.base_revision.is_empty())
            || (watch.is_pending(path) && !case.row.unconfirmed);
        match case.remote {
            Some(content) if is_new => watch.arrive(path, content.hash, now),
            None if case.is_remote_absent() => watch.new_files.remove(path),
            _ => {}
        }
    }

    /// The service has a file that is given no row, and that may be the new name of one which has.
    pub fn note_unfollowed(&mut self, name: Hash, content: Option<Hash>, now: Instant) {
        self.side_mut(Side::Remote).new_files.add_unfollowed(name, content, now);
    }

    /// The path whose step the other half of a rename at `path` waits for.
    pub fn other_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.moved_gaps.get(path).or_else(|| self.renames.awaited(path))
    }

    /// Whether the file that has left `path` on either side has come to another name there.
    pub fn has_new_name(&self, path: &RelPath) -> bool {
        self.renames.awaited(path).is_some() || self.side(Side::Remote).has_moved(path)
    }

    /// The file at `path` has gone, or is ignored. Returns its old names, for which a rename to yet
    /// another takes a moment to show.
    pub fn vacate(&mut self, path: &RelPath, now: Instant) -> Vec<RelPath> {
        self.side_mut(Side::Local).new_files.remove(path);
        let old_names = self.renames.vacate(path);
        self.reopen(old_names, now)
    }

    fn reopen(&mut self, old_names: BTreeSet<RelPath>, now: Instant) -> Vec<RelPath> {
        old_names.iter().for_each(|old| self.side_mut(Side::Local).reopen(old, now));
        old_names.into_iter().collect()
    }

    /// Whether our user has put the file there lately, and we have not written it there.
    pub fn is_unsent_arrival(&self, path: &RelPath) -> bool {
        self.renames.is_unsent(path)
    }

    /// The names that the service still has, and that the file at `path` may have come from.
    pub fn old_names(&self, path: &RelPath) -> BTreeSet<RelPath> {
        self.renames.old_names(path)
    }

    pub fn is_new_name(&self, path: &RelPath) -> bool {
        !self.old_names(path).is_empty()
    }

    /// Whether the file at `path` is a new name that we have yet to write.
    pub fn is_unsent_name(&self, path: &RelPath) -> bool {
        self.renames.must_write(path) || (self.renames.is_unsent(path) && self.is_new_name(path))
    }

    /// Whether the file that had `base` at `path` has been renamed.
    pub fn has_moved(&self, path: &RelPath, base: Content) -> bool {
        self.renames.has_moved(path, base)
    }

    /// The service has stored the file that is at `path`.
    pub fn note_stored(&mut self, path: &RelPath, now: Tick) {
        self.renames.note_stored(path, now);
        self.side_mut(Side::Remote).end(path, true);
    }

    /// A remote version has taken the place of the file at `path`. `has_lost` says that it lacks that file's
    /// lines. Returns the file's old names.
    pub fn note_replaced(&mut self, path: &RelPath, has_lost: bool) -> BTreeSet<RelPath> {
        if has_lost { self.renames.displace(path) } else { self.renames.vacate(path) }
    }

    /// Starts or ends the path's departure, as its row now has it. `withdrawn` says that the service
    /// no longer lets it be read.
    pub fn track(
        &mut self,
        (path, case): (&RelPath, &Case),
        (withdrawn, is_record): (bool, impl FnOnce() -> bool),
        paths: &mut Paths,
        agenda: &mut Agenda,
        now: Instant,
    ) -> Option<Ruling> {
        let side = case.base.and_then(|_| match case.row.local {
            Local::Absent => (self.pushes && !self.awaits_gap(path)).then_some(Side::Local),
            _ => (case.is_remote_absent() || withdrawn).then_some(Side::Remote),
        });
        if side != Some(Side::Local) {
            self.side_mut(Side::Local).end(path, case.local.is_some());
            self.renames.end_departure(path);
        }
        // A look at the service that is under way says nothing yet.
        let is_unknown =
            case.row.unconfirmed || case.row.remote.content().is_none() && !case.is_remote_absent();
        if side == Some(Side::Local) || (side.is_none() && !(is_unknown && case.base.is_some())) {
            self.side_mut(Side::Remote).end(path, case.remote.is_some());
        }
        let (side, content) = side.zip(case.base)?;
        let is_record = side == Side::Local && self.max_share < 1.0 && is_record();
        let tree = self.tree(side, paths);
        let ruling =
            self.side_mut(side).track((path, case), (content.hash, is_record), tree, paths, now);
        if side == Side::Remote {
            return Some(ruling);
        }
        self.renames.leave(path, File { inode: case.row.inode(), content }, None);
        let new_name = self.least_stored_name(path, paths, agenda);
        let awaited = new_name.as_ref().map(|(new, _)| new.clone());
        if self.renames.wait_for(path, awaited.clone()) {
            agenda.push_all(awaited);
        }
        Some(match (ruling, new_name) {
            (Ruling::Cleared, _) if self.renames.is_displaced(path) => Ruling::Displaced,
            (Ruling::Cleared, Some((new, progress))) => Ruling::Moved(new, progress),
            (ruling, _) => ruling,
        })
    }

    /// Of the paths at which the file that left `old` may be, the one that has come least far.
    fn least_stored_name(
        &self,
        old: &RelPath,
        paths: &Paths,
        agenda: &Agenda,
    ) -> Option<(RelPath, NewName)> {
        let progress = |new: &RelPath| match (self.renames.stored_by(new), agenda.problem(new)) {
            (Some(tick), _) if paths.awaits_event(new, tick) => NewName::Unannounced,
            (Some(_), _) if paths.trust(new) == Trust::Agreed && !paths.row(new).unconfirmed => {
                NewName::Stored
            }
            (_, Some(problem)) => NewName::Refused(problem.clone()),
            (_, None) => NewName::Unsent,
        };
        let names = self.renames.new_names(old).into_iter().map(|new| (new.clone(), progress(new)));
        names.min_by_key(|(_, it)| (*it == NewName::Stored, *it == NewName::Unannounced))
    }

    /// Rules on the departures whose wait is over, and returns them.
    pub fn review(&mut self, side: Side, review: &mut Review<'_>) -> Vec<RelPath> {
        self.sides[side as usize].review(self.max_share, review, &self.renames)
    }

    /// A goal has looked at the whole disk, so no delete of a record need wait for a second.
    pub fn complete_burst(&mut self) {
        self.side_mut(Side::Local).records.complete();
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
            (Side::Local, Face::Plain) => Tree { synced: census.bases, present: census.kept },
            (Side::Local, Face::Fuse) => Tree {
                synced: census.bases + census.unfetched,
                present: census.kept + census.unfetched,
            },
            (Side::Remote, _) => Tree { synced: census.bases, present: census.mirrored },
        };
        [paths.totals().all, paths.totals().visible].map(tree)
    }

    /// A person has ruled on the held deletes. Those that come next are a burst of their own. Returns the
    /// paths to consider.
    pub fn end_holds(&mut self, side: Side, held: &[RelPath], paths: &mut Paths) -> Vec<RelPath> {
        self.side_mut(side).end_holds(held, paths)
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.sides.iter_mut().for_each(|watch| watch.new_files.forget_old(now));
        self.renames.forget_old(now);
    }

    /// The path has been decided on, and since `settled_at` needs no work. Returns those that wait for it.
    pub fn note_decided(
        &mut self,
        path: &RelPath,
        settled_at: Option<Instant>,
        paths: &mut Paths,
    ) -> Vec<RelPath> {
        self.renames.note_decided(path, settled_at);
        let row = paths.row(path);
        let is_renamed = match row.local {
            Local::Absent => {
                self.renames.awaited(path).is_some() || (row.renamed && self.is_departing(path))
            }
            _ => self.is_unsent_name(path),
        };
        paths.set_renamed(path, is_renamed);
        self.renames.waiting_for(path).cloned().collect()
    }

    fn is_departing(&self, path: &RelPath) -> bool {
        self.side(Side::Local).has(path)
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
        let wiped = self.side_mut(Side::Local).clear();
        wiped.iter().for_each(|path| self.renames.end_departure(path));
        Some(wiped)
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
