//! One side's departures, from their moment of grace to the ruling on them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{RelPath, row::Local};

use super::{
    NewName, Review, Ruling, Side,
    brake::{Brake, Tree},
    files::Identity,
    pairs::Pairs,
};
use crate::{
    clock::{LOADED, Tick},
    paths::{Case, Paths, Trust, UNKNOWN_REVISION},
    patterns::Patterns,
    plan::same_bytes,
    schedule::{agenda::Agenda, retries::Way},
};

pub const GRACE: Duration = Duration::from_millis(150);
/// How often departures are looked at while they wait for a scan or a lull.
const REVIEW_GAP: Duration = Duration::from_millis(20);
/// What cannot be read, or has a write in doubt, may be a new name, but holds deletes up only so long.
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
    since: Instant,
    stage: Stage,
    /// An unsent file that it waits for, though the two are no pair.
    holder: Option<RelPath>,
}

#[derive(Debug)]
pub struct Watch {
    side: Side,
    departures: BTreeMap<RelPath, Departure>,
    /// Those that have not been ruled on.
    pending: BTreeSet<RelPath>,
    /// Those that wait for each holder.
    waiting: BTreeMap<RelPath, BTreeSet<RelPath>>,
    pairs: Pairs,
    brake: Brake,
    protected: Patterns,
    due: Option<Instant>,
}

impl Watch {
    pub fn new(side: Side) -> Self {
        let (departures, pending, waiting, pairs, brake, protected) = Default::default();
        Self { side, departures, pending, waiting, pairs, brake, protected, due: None }
    }

    pub fn protect(&mut self, files: Patterns) {
        self.protected = files;
    }

    /// Forgets every departure, and returns their paths.
    pub fn clear(&mut self) -> Vec<RelPath> {
        let old = std::mem::replace(self, Self::new(self.side));
        self.protected = old.protected;
        old.departures.into_keys().collect()
    }

    pub fn pairs(&self) -> &Pairs {
        &self.pairs
    }

    pub fn pairs_mut(&mut self) -> &mut Pairs {
        &mut self.pairs
    }

    pub fn note_discovered(&mut self, files: u64) {
        self.brake.note_discovered(files);
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_pending(&self, path: &RelPath) -> bool {
        self.pending.contains(path) && self.due.is_some()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn len(&self) -> usize {
        self.departures.len() + self.pairs.len() + self.waiting.len()
    }

    /// The file whose write the delete of `path` waits for.
    pub fn awaited(&self, path: &RelPath) -> Option<&RelPath> {
        self.departures.get(path)?.holder.as_ref().or_else(|| self.pairs.new_name(path))
    }

    pub fn wake_old_names(&mut self, path: &RelPath, agenda: &mut Agenda) {
        // Two names that have lost their files to each other would wake each other for ever.
        let old = self.pairs.old_name(path).filter(|_| !self.departures.contains_key(path));
        agenda.push_all(old.cloned());
        agenda.push_all(self.waiting.remove(path).unwrap_or_default());
    }

    pub fn arrive(&mut self, path: &RelPath, file: Identity, agenda: &mut Agenda, now: Instant) {
        let is_ruled = |old: &RelPath| !self.pending.contains(old);
        let settled_at = (self.side == Side::Remote).then_some(now);
        // A file that was here may have gone on to a name that only a scan will find.
        let ousts = self.pairs.would_oust(path, file);
        let swapped = ousts.and(self.pairs.ousted_from(path)).cloned();
        for old in self.pairs.add_arrival(path, file, settled_at, is_ruled) {
            let new = self.pairs.new_name(&old).cloned();
            if new.is_none() || ousts == Some(true) {
                self.reopen(&old, now);
            }
            agenda.push_all(new.filter(|new| new != path));
            agenda.push(&old);
        }
        let waiting = ousts.and_then(|_| self.waiting.get(path).cloned()).unwrap_or_default();
        waiting.iter().chain(&swapped).for_each(|old| self.reopen(old, now));
        agenda.push_all(swapped);
        if self.brake.is_holding() {
            self.due.get_or_insert(now + GRACE);
        }
    }

    /// The service has deleted `new`. If its old name was in doubt, what looked like that name's base
    /// may have been a peer that renamed the file back, so the old name stays.
    pub fn note_deleted(&mut self, new: &RelPath, paths: &Paths) {
        let [_, base, local] = paths.row(new).trees();
        let is_reclaimed = self.pairs.has_required_write(new) && same_bytes(base, local);
        let is_stored = self.pairs.stored_by(new).is_some();
        let old = self.pairs.possible_old_name(new).cloned();
        if let Some(old) = old.filter(|old| is_reclaimed || (is_stored && was_in_doubt(old, paths)))
        {
            self.pairs.lose(&old);
        }
    }

    /// If `path` was a new name, the file may have been renamed once more, which takes a moment to show.
    pub fn vacate(&mut self, path: &RelPath, agenda: &mut Agenda, now: Instant) {
        for old in
            self.pairs.vacate(path).into_iter().chain(self.waiting.remove(path).unwrap_or_default())
        {
            self.reopen(&old, now);
            agenda.push(&old);
        }
    }

    /// The file has left this side, now or earlier.
    pub fn track(
        &mut self,
        (path, case): (&RelPath, &Case),
        tree: [Tree; 2],
        paths: &mut Paths,
        agenda: &mut Agenda,
        now: Instant,
    ) -> Option<Ruling> {
        let (base, is_local) = (case.base?, self.side == Side::Local);
        // A write in doubt turns out to have landed, so it is another file that has left.
        if self.pairs.is_single_other_than(path, base) {
            self.end(path, false);
        }
        if !self.departures.contains_key(path) {
            let departure = Departure { since: now, stage: Stage::Held, holder: None };
            self.departures.insert(path.clone(), departure);
            let inode = paths.sight(path).inode().filter(|_| is_local);
            self.pairs.add_departure(path, Identity { inode, content: base });
            if case.row.held || (is_local && was_in_doubt(path, paths)) {
                self.pairs.pair_by_any(path);
            }
            if !case.row.held {
                self.reopen(path, now);
            }
            agenda.push_all(self.pairs.new_name(path).filter(|_| is_local).cloned());
        }
        if self.departures[path].stage == Stage::Cleared && self.may_follow(path, paths) {
            self.reopen(path, now);
        }
        // An edit beats a delete, and a file that both sides lack needs none.
        let deletes = if is_local { !case.is_remote_absent() } else { case.local == case.base };
        if !deletes && !is_local {
            self.brake.forget(path);
            paths.set_held(path, false);
        } else if deletes && self.pending.contains(path) {
            // A service that has forgotten its files has not deleted them, however few they are.
            let forgotten = !is_local && case.trust == Trust::EarlierHistory;
            self.brake.count((path, base.hash), tree, (forgotten, self.pending.len() > 1), now);
        }
        Some(self.ruling(path, paths, agenda))
    }

    /// Whether the other side has an edit that would follow the file, if its pair were certain.
    fn may_follow(&self, path: &RelPath, paths: &Paths) -> bool {
        let [remote, base, local] = paths.row(path).trees();
        let other = if self.side == Side::Local { remote } else { local };
        other.is_some() && !same_bytes(other, base) && self.pairs.is_unexamined(path)
    }

    fn reopen(&mut self, path: &RelPath, now: Instant) {
        if let Some(departure) = self.departures.get_mut(path) {
            *departure = Departure { since: now, stage: Stage::Grace, holder: None };
            self.pending.insert(path.clone());
            self.due = Some(self.due.map_or(now + GRACE, |due| due.min(now + GRACE)));
        }
    }

    /// `is_back` says that the file is there again, and so never vanished. Returns its new name.
    pub fn end(&mut self, path: &RelPath, is_back: bool) -> Option<RelPath> {
        if is_back {
            self.brake.forget(path);
        }
        self.departures.remove(path)?;
        self.pending.remove(path);
        self.pairs.remove_departure(path, is_back)
    }

    pub fn end_holds(&mut self, held: &[RelPath], paths: &mut Paths, agenda: &mut Agenda) {
        self.brake = Brake::default();
        agenda.push_all(self.pending.iter().cloned());
        held.iter().for_each(|path| self.rule(path, false, paths, agenda));
    }

    /// `limit` is the tree, and the share of it that may vanish. The service's side is given the `local` one.
    pub fn review(
        &mut self,
        limit: ([Tree; 2], f64),
        review: &mut Review<'_>,
        local: Option<&Self>,
    ) {
        // A file that the service has lost needs a scan only if it may be another's new name.
        let needs_scan = |path: &RelPath| local.is_none_or(|it| it.pairs.is_unsent_arrival(path));
        let mut ripe = self.find_ripe(review, needs_scan);
        self.pair_up(&mut ripe, review.paths, review.agenda);
        if let Some(local) = local {
            ripe.retain(|old| !self.may_be_renamed_back(old, local, review));
        }
        let (moved, others): (Vec<_>, Vec<_>) = ripe
            .into_iter()
            .partition(|path| self.pairs.is_exact(path) || self.pairs.is_lost(path));
        moved.iter().for_each(|path| self.brake.forget(path));
        let judged = self.judge(&others, limit, review).unwrap_or_default();
        for (path, held) in moved.into_iter().map(|path| (path, false)).chain(judged) {
            self.rule(&path, held || self.protected.matches(&path), review.paths, review.agenda);
        }
        let soon = review.clock.after(REVIEW_GAP);
        let next = |it: &Departure| match it.stage {
            Stage::Grace => soon.max(it.since + GRACE),
            _ => soon,
        };
        self.due = self.pending.iter().filter_map(|path| self.departures.get(path)).map(next).min();
    }

    /// Whether our user may have renamed the peer's new name to the `old` one, which must then not be removed.
    fn may_be_renamed_back(&self, old: &RelPath, local: &Self, review: &Review<'_>) -> bool {
        let is_recent = |it: &Departure| review.clock.instant() < it.since + PATIENCE;
        let is_leaving = |new: &RelPath| {
            let row = review.paths.row(new);
            let is_in_doubt = row.local == Local::Absent && row.sending().is_some();
            local.is_pending(new) || (is_in_doubt && review.agenda.problem(new).is_none())
        };
        self.departures.get(old).is_some_and(is_recent)
            && self.pairs.new_name(old).is_some_and(is_leaving)
    }

    /// Returns the departures that have had their moment and their scan.
    fn find_ripe(
        &mut self,
        Review { scanner, clock, paths, watched, .. }: &mut Review<'_>,
        needs_scan: impl Fn(&RelPath) -> bool,
    ) -> Vec<RelPath> {
        let now = clock.instant();
        let (mut whole, mut hinted, mut done) = (None, None, BTreeMap::new());
        let is_ripe = |path: &&RelPath| {
            let Some(departure) = self.departures.get_mut(*path) else { return false };
            if departure.stage == Stage::Grace && now >= departure.since + GRACE {
                if !needs_scan(path) && scanner.has_scanned() {
                    return true;
                }
                // A watcher that has not told of the old name has not told of the new one.
                let is_heard = self.side == Side::Remote
                    || paths.sight(path).heard_gone
                    || self.pairs.is_exact(path);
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

    /// Finds the new names of the `ripe`, and takes out those that cannot be ruled on after all.
    fn pair_up(&mut self, ripe: &mut Vec<RelPath>, paths: &Paths, agenda: &mut Agenda) {
        ripe.iter().for_each(|path| self.pairs.pair_by_any(path));
        agenda.push_all(ripe.iter().filter_map(|path| self.pairs.reclaim(path, paths)));
        // An earlier run may have met the new name and not missed the old one. If it died just after it
        // had sent or placed the file, it has left no word of its inode either.
        let is_untraced = |path: &RelPath| {
            let sight = paths.sight(path);
            let is_lost = match sight.inode() {
                Some(_) => sight.inherited && !self.pairs.has_looked_for_twins(path),
                None => was_in_doubt(path, paths),
            };
            self.side == Side::Local && self.pairs.new_name(path).is_none() && is_lost
        };
        let doubtful = ripe.iter().filter(|it| self.may_follow(it, paths) || is_untraced(it));
        let doubtful: Vec<_> = doubtful.collect();
        agenda.push_all(self.pairs.look_for_twins(&doubtful, paths));
        // A path is not examined while its write is under way, and the file may have gone back there.
        let sending = agenda.in_flight(Way::Out).iter().filter(|_| self.side == Side::Local);
        let present = sending.filter(|it| paths.row(it).local.content().is_some());
        let inodes: BTreeSet<_> = present.filter_map(|it| paths.sight(it).inode()).collect();
        ripe.retain(|path| {
            self.pairs.new_name(path).is_some()
                || paths.sight(path).inode().is_none_or(|it| !inodes.contains(&it))
        });
    }

    /// Which deletes to hold, and which to let go, among the `ripe` and the rest of their burst.
    /// Nothing, if it is too early to say.
    fn judge(
        &mut self,
        ripe: &[RelPath],
        (tree, share): ([Tree; 2], f64),
        review: &mut Review<'_>,
    ) -> Option<Vec<(RelPath, bool)>> {
        let Self { side, departures, pending, pairs, brake, .. } = self;
        let (was_holding, now) = (brake.is_holding(), review.clock.instant());
        let more_to_come = *side == Side::Remote && review.more_to_come;
        let oldest = ripe.iter().filter_map(|path| Some(departures.get(path)?.since)).min();
        if oldest.map_or(!was_holding, |it| brake.awaits_lull(*side, it, more_to_come, now)) {
            return None;
        }
        let stage = |path: &RelPath| departures.get(path).map(|it| it.stage);
        // Those that still wait for their scan may turn out to have moved.
        let is_unsure = |path: &RelPath| {
            stage(path) != Some(Stage::Grace)
                && ripe.binary_search(path).is_err()
                && !pairs.is_exact(path)
        };
        let hold = brake.judge(
            (tree, review.elsewhere, share),
            was_holding || !pending.iter().any(is_unsure),
            |left| pairs.unexplained(*side, left, review.paths, review.resembles),
            |path| stage(path).is_some_and(|it| it != Stage::Cleared),
        )?;
        if hold && !was_holding {
            let place = side.place();
            tracing::warn!(
                "holding deletes: too much of the tree vanished from {place}; run `relayfile-mount resolve`"
            );
        }
        // The verdict is also on what was held, or let go and not carried out yet.
        let is_ruled = |path: &&RelPath| stage(path).is_some() && !pending.contains(*path);
        let earlier = brake.counted().filter(|_| hold != was_holding).filter(is_ruled);
        Some(ripe.iter().chain(earlier).map(|it| (it.clone(), hold && brake.counts(it))).collect())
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

    fn ruling(&mut self, path: &RelPath, paths: &mut Paths, agenda: &mut Agenda) -> Ruling {
        let is_held = paths.row(path).held;
        match self.departures[path].stage {
            Stage::Grace | Stage::AwaitingScan(_) => return Ruling::Pending,
            Stage::Held if is_held && self.protected.matches(path) => return Ruling::Protected,
            Stage::Held if is_held && !self.pairs.is_exact(path) => return Ruling::Held,
            Stage::Held => {
                self.brake.forget(path);
                self.rule(path, false, paths, agenda);
            }
            Stage::Cleared => {}
        }
        match self.pairs.new_name(path) {
            _ if self.side == Side::Local => self.whereabouts(path, paths, agenda),
            Some(new) => Ruling::Moved(new.clone(), NewName::Stored),
            None => Ruling::Cleared,
        }
    }

    /// Where the bytes of a local file that has left `path` are, and whether the service has them there.
    fn whereabouts(&mut self, path: &RelPath, paths: &Paths, agenda: &Agenda) -> Ruling {
        if self.pairs.is_lost(path) {
            return Ruling::Displaced;
        }
        let progress = |new: &RelPath| match (self.pairs.stored_by(new), agenda.problem(new)) {
            (Some(tick), _) if paths.awaits_event(new, tick) => NewName::Unannounced,
            (Some(_), _) if paths.trust(new) == Trust::Agreed && !paths.row(new).unconfirmed => {
                NewName::Stored
            }
            (_, Some(problem)) => NewName::Refused(problem.clone()),
            (_, None) => NewName::Unsent,
        };
        let (base, paired) = (paths.row(path).base, self.pairs.new_name(path));
        let is_unaccounted = paired.is_none_or(|new| {
            progress(new) == NewName::Stored && !same_bytes(paths.row(new).base, base)
        });
        let is_open =
            |new: &RelPath| paths.row(new).local.content().is_some() && agenda.since(new).is_some();
        let holder =
            base.filter(|_| is_unaccounted).and_then(|it| self.pairs.holder(path, it, is_open));

        let ruling = match (holder.as_ref(), paired) {
            (Some(holder), _) if self.pairs.was_replaced(holder) => Ruling::Displaced,
            (Some(new), _) | (None, Some(new)) => Ruling::Moved(new.clone(), progress(new)),
            (None, None) => Ruling::Cleared,
        };
        if let Some(holder) = holder.as_ref().filter(|_| ruling != Ruling::Displaced) {
            self.waiting.entry(holder.clone()).or_default().insert(path.clone());
        }
        self.departures.entry(path.clone()).and_modify(|it| it.holder = holder);
        ruling
    }
}

/// Whether a peer's write of the base's bytes could pass for the base: the reply to a write of the path
/// has been lost, in this run or with the last, or a crash has taken the base's revision.
fn was_in_doubt(path: &RelPath, paths: &Paths) -> bool {
    let sight = paths.sight(path);
    sight.reply_lost > LOADED
        || sight.outdates_write
        || paths.row(path).base_revision == UNKNOWN_REVISION
}
