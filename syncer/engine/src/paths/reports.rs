//! Taking the service's word about a path: which report is the newest, and which can be relied on.
//!
//! Replies and events cross each other, and revisions have no order, so age is worked out from ticks:
//! a reply is newer than everything seen before its call was sent, and an event is newer than a reply
//! only once the feed has caught up with that reply. Where neither holds, the row is *unconfirmed*
//! and a read settles it. So an old report never rolls a file back.
//!
//! Suppose that the service stores our write and is then restored from a backup taken just before.
//! Our cursor still names a true event, so the feed shows no reset. Therefore a version that only a
//! reply has shown is *unannounced* until its event comes, and is read again if a drain lacks it.

mod trail;

use relayfile_state::{
    RelPath,
    row::{Kind, Local, Remote, Revision, Row, Version},
};

pub use self::trail::{Origin, Trail};
use super::{Paths, Sight};
use crate::{
    clock::{Clock, Tick},
    decide::Landed,
    plan::same_bytes,
};

/// What is known of the service as a whole when a report comes in.
#[derive(Debug, Clone, Copy)]
pub struct Vantage {
    /// Every event still to come happened after this tick.
    pub horizon: Tick,
    /// Every revision with a higher number has its event after the cursor.
    pub cursor_revision: Option<u64>,
    /// When the last complete listing began.
    pub listed_from: Tick,
    /// Whether the feed will announce every change.
    pub following: bool,
    /// Whether a reset since the rows were listed would have been noticed.
    pub unbroken: bool,
}

impl Paths {
    /// Takes an event's word that `path` became `remote` at `revision`.
    pub fn take_event(
        &mut self,
        path: &RelPath,
        (remote, revision): (Remote, Revision),
        vantage: Vantage,
        now: Tick,
    ) {
        let (row, in_step) =
            (self.table.row(path), self.table.sight(path).ahead <= vantage.horizon);
        let trail = self.trails.entry(path.clone()).or_insert_with(|| Trail::of(row, in_step));
        if trail.announce(row, &remote, &revision, now) {
            self.table.mark_dirty(path);
        }
        self.table.update(path, |row, sight| {
            if in_step || trail.catches_up_at(&revision) {
                sight.ahead = 0;
            }
            // The echo of a write that we have already followed with another, whose own is still to come.
            let is_followed = sight.ahead > 0 && (!vantage.following || trail.expects(&row.remote));
            if trail.take_own(&revision, &remote) && is_followed && !row.unconfirmed {
                return;
            }
            // After a reset this is a new file, whatever its bytes and revision, and no delete is meant for it.
            if row.unvouched
                && !sight.remembered
                && row.local == Local::Absent
                && row.intent.is_none()
                && row.base.is_some()
            {
                (row.base, row.unvouched) = (None, false);
            }
            row.unconfirmed = sight.ahead > 0 || hides_mode(row, &remote);
            (sight.seen, sight.as_of) = (now, now);
            adopt(row, sight, remote, vantage.unbroken);
        });
    }

    /// Takes a reply's word, from a call sent at `sent`, and says whether the row now rests on it.
    /// `revision` is missing where the reply only says that there is no file.
    pub fn take_reply(
        &mut self,
        path: &RelPath,
        (remote, revision): (Remote, Option<Revision>),
        (origin, sent): (Origin, Tick),
        vantage: Vantage,
        clock: &mut Clock,
    ) -> bool {
        let same = is_same(&self.row(path).remote, &remote);
        let now = clock.tick();
        let trail = self.trails.get(path);
        // Asked after the feed had moved on from a revision, only a restored service answers with it.
        let is_fresh = sent > self.sight(path).seen && !origin.is_own();
        let announced = trail.zip(revision.as_ref()).is_some_and(|(trail, it)| {
            trail.has_announced(it, &remote) && (!is_fresh || trail.ends_at(it))
        });
        let may_be_lost = !vantage.following || trail.is_some_and(Trail::awaits_own_event);
        let expects_event = vantage.following && (vantage.unbroken || origin.is_own());
        let numbers = revision.as_ref().and_then(revision_number).zip(vantage.cursor_revision);
        let is_after_cursor =
            vantage.following && numbers.is_some_and(|(number, first)| number > first);
        if (expects_event || is_after_cursor) && !same && !announced {
            let replaces_base = self.row(path).base.is_some();
            self.trails.entry(path.clone()).or_default().expect(
                (&remote, &origin),
                replaces_base,
                (sent, now),
            );
        }
        // What a whole listing has shown since is not undone, even where it showed nothing.
        if sent < vantage.listed_from && !same {
            // A gap stays one meanwhile.
            let row = self.row(path);
            let guess = if row.is_only_remote() && !origin.is_own() {
                row.remote.clone()
            } else {
                Remote::Unknown
            };
            self.presume(path, guess, now);
            self.table.update(path, |_, sight| sight.unannounced |= origin.is_own());
            return false;
        }
        if origin.is_own() {
            let awaited = revision.clone().filter(|_| !announced);
            self.trails.entry(path.clone()).or_default().note_own(awaited, &remote, now);
        } else if !same {
            self.trails.get_mut(path).into_iter().for_each(Trail::forget_own);
        }
        let trail = self.trails.get_mut(path);
        self.table.update(path, |row, sight| {
            // Whether the call was sent after every other report, and after every other reply.
            let (newest, newest_reply) = (sent > sight.seen, sent > sight.ahead);
            if announced && newest_reply {
                // The feed has passed this reply, so its last word stands.
                (row.unconfirmed, sight.ahead) = (false, 0);
            } else if newest_reply && (!same || row.unconfirmed) {
                (row.unconfirmed, sight.ahead) = (!newest, now);
                if let Some(trail) = trail {
                    trail.run_ahead(revision, now);
                }
            } else if !same {
                row.unconfirmed = true;
            }
            if newest {
                row.unconfirmed = false;
                sight.as_of = sent.max(sight.as_of);
                sight.seen = if same { sight.seen } else { now };
                row.unvouched |= may_be_lost && !origin.is_own() && went_back(row, &remote);
            }
            if newest || same {
                let vouched = same
                    || (!sight.rechecked && ((announced && vantage.unbroken) || expects_event));
                adopt(row, sight, remote, vouched || origin.is_own());
                sight.is_listed |= matches!(origin, Origin::Listing { .. });
            }
            newest || same
        })
    }

    /// A listed hash is its revision's, whatever came before it in a reply that had no hash.
    pub fn correct_hash(&mut self, path: &RelPath, listed: &Version) {
        let is_wrong =
            |known: &Version| known.revision == listed.revision && known.hash != listed.hash;
        if listed.hash.is_some() && self.row(path).remote.version().is_some_and(is_wrong) {
            // Or the service has started over, and given the revision to other bytes.
            self.table.update(path, |row, sight| {
                (row.remote, sight.unannounced) = (Remote::File(listed.clone()), true)
            });
        }
    }

    /// Records a guess that a read must confirm. A 404 confirms any guess but a file.
    pub fn presume(&mut self, path: &RelPath, remote: Remote, now: Tick) {
        self.table.update(path, |row, sight| {
            (row.remote, row.unconfirmed) = (remote, true);
            (sight.seen, sight.ahead) = (now, now);
        });
        if let Some(trail) = self.trails.get_mut(path) {
            trail.run_ahead(None, now);
        }
    }

    /// Whatever has replaced the base on the service may have come with a reset.
    pub fn doubt_successor(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            sight.unannounced |= !same_bytes(row.remote.content(), row.base);
        });
    }

    /// Counts the path for listing `number`. Returns whether that had not named it before.
    pub fn mark_listed(&mut self, path: &RelPath, number: u32) -> bool {
        self.table.update(path, |_, sight| std::mem::replace(&mut sight.listing, number) != number)
    }

    /// Whether a listing has given the remote side since this was last asked.
    pub fn take_listed(&mut self, path: &RelPath) -> bool {
        self.table.update(path, |_, sight| std::mem::take(&mut sight.is_listed))
    }

    /// Presumes gone, and returns, the files that listing `number` lacks. One that was reported
    /// after `newer_than` may have come since. `has_events` says that the feed should show each going.
    pub fn presume_unlisted(
        &mut self,
        number: u32,
        (newer_than, now): (Tick, Tick),
        has_events: bool,
    ) -> Vec<RelPath> {
        let lacking = self.table.select(|row, sight| {
            let was_there = row.remote.version().is_some()
                || (row.remote == Remote::Unknown && row.base.is_some());
            was_there && sight.as_of < newer_than && sight.listing != number
        });
        for path in &lacking {
            if has_events {
                let report = (&Remote::Absent, &Origin::Listing { announced: false });
                let replaces_base = self.row(path).base.is_some();
                self.trails.entry(path.clone()).or_default().expect(
                    report,
                    replaces_base,
                    (newer_than, now),
                );
            }
            self.presume(path, Remote::Absent, now);
            self.trails.get_mut(path).into_iter().for_each(Trail::forget_own);
            self.table
                .update(path, |_, sight| (sight.unannounced, sight.was_unlisted) = (true, true));
        }
        lacking
    }

    /// Whether only a 404 has shown a synced file to be gone, and no event or listing.
    pub fn has_vanished(&self, path: &RelPath) -> bool {
        has_vanished(self.row(path), &self.sight(path))
    }

    pub fn vanished(&self) -> Vec<RelPath> {
        self.table.select(has_vanished)
    }

    /// Whether an event has named the path lately.
    pub fn was_announced(&self, path: &RelPath) -> bool {
        self.trails.get(path).is_some_and(Trail::has_events) || self.sight(path).ahead == 0
    }

    /// What the feed showed of a write whose reply was lost.
    pub fn announced_landing(&self, path: &RelPath, even_if_undone: bool) -> Option<Landed> {
        self.trails.get(path)?.landed(even_if_undone)
    }

    /// Whether a version that a reply had shown by `tick` is still waiting for its event.
    pub fn awaits_event(&self, path: &RelPath, tick: Tick) -> bool {
        self.trails.get(path).is_some_and(|trail| trail.awaits_event_since(tick))
    }

    /// The same, of any write of ours that was sent before `tick`.
    pub fn awaits_write_before(&self, tick: Tick) -> bool {
        self.trails.values().any(|trail| trail.awaits_write_before(tick))
    }

    /// Whether a reply has shown a synced file to have changed, and the feed has yet to say if a peer did that.
    pub fn awaits_peers_change(&self) -> bool {
        self.trails.values().any(Trail::awaits_peers_change)
    }

    /// A drain that was sent at `sent` has ended. Returns the paths whose event it should have brought,
    /// and whether a listing had shown any of them. Those are checked by another, not one by one.
    pub fn give_up_on_events(
        &mut self,
        (sent, now): (Tick, Tick),
        is_lazy: impl Fn(&RelPath) -> bool,
    ) -> (Vec<RelPath>, bool) {
        let (mut missed, mut were_listed) = (Vec::new(), false);
        for (path, trail) in self.trails.iter_mut().filter(|(_, it)| it.awaits_event_since(sent)) {
            self.table.mark_dirty(path);
            for expected in trail.take_overdue(sent) {
                self.table.update(path, |row, sight| {
                    sight.unannounced |= !same_bytes(row.remote.content(), row.base);
                    were_listed |= expected.is(&row.remote) && expected.is_listed();
                    if expected.is(&row.remote) && !expected.is_listed() {
                        (row.unconfirmed, sight.rechecked) = (true, true);
                        (sight.seen, sight.ahead) = (now, now);
                    }
                    // The event of a lazy file may have come before anybody followed the path.
                    row.unvouched |=
                        expected.has_shown(row.base) && (expected.is_own() || !is_lazy(path));
                });
                missed.push(path.clone());
            }
        }
        missed.dedup();
        (missed, were_listed)
    }

    /// The cursor is lost, so no event will come for anything that replies have shown.
    pub fn expect_no_events(&mut self) {
        for (path, trail) in
            self.trails.iter_mut().filter(|(_, it)| it.awaits_event_since(Tick::MAX))
        {
            trail.take_overdue(Tick::MAX);
            self.table.update(path, |row, sight| {
                sight.unannounced |= !same_bytes(row.remote.content(), row.base);
            });
        }
    }

    /// After a reset, nothing that the service said holds, and the files that it had may exist only
    /// here. Returns the paths that this concerns.
    pub fn on_reset(&mut self, now: Tick) -> Vec<RelPath> {
        let paths = self.select(|row| !row.is_spent());
        self.trails.clear();
        for path in &paths {
            self.table.update(path, |row, sight| {
                row.forget_service();
                (sight.remembered, sight.seen) = (false, now);
            });
        }
        paths
    }

    /// Drops what was kept only to judge reports from before `horizon`.
    pub fn forget_old_reports(&mut self, horizon: Tick) {
        self.trails.retain(|path, trail| {
            let row = self.table.row(path);
            trail.is_needed(horizon) || row.sending().is_some() || row.unconfirmed
        });
        self.table.purge(horizon, |path| self.trails.contains_key(path));
    }
}

fn has_vanished(row: &Row, sight: &Sight) -> bool {
    let is_trusted = row.base.is_some() && (!row.unvouched || sight.remembered);
    let is_unexplained = sight.unannounced && !sight.was_unlisted && !row.held;
    is_trusted && row.remote == Remote::Absent && row.local != Local::Absent && is_unexplained
}

/// Hashes have the last word: a reset service reuses revisions.
fn is_same(known: &Remote, reported: &Remote) -> bool {
    match (known, reported) {
        (Remote::File(known), Remote::File(reported)) => {
            known.revision == reported.revision
                && known.hash.zip(reported.hash).is_none_or(|(one, other)| one == other)
        }
        _ => known == reported,
    }
}

/// An event need not spell out a mode. The same bytes again may be a change of it, and an
/// executable may have lost its bit in a write whose event said nothing.
fn hides_mode(row: &Row, reported: &Remote) -> bool {
    row.remote.version().zip(reported.version()).is_some_and(|(known, reported)| {
        let mut kinds = row.base.map(|base| base.kind).into_iter().chain([known.kind()]);
        let may_differ = known.hash == reported.hash || kinds.any(|kind| kind == Kind::Executable);
        reported.omits_mode() && known.revision != reported.revision && may_differ
    })
}

/// The Go server numbers its revisions. Others have no order.
pub fn revision_number(revision: &Revision) -> Option<u64> {
    revision.strip_prefix("rev_")?.parse().ok()
}

/// A present revision below the base's comes from a backup.
fn went_back(row: &Row, reported: &Remote) -> bool {
    let numbers =
        reported.revision().and_then(revision_number).zip(revision_number(&row.base_revision));
    row.base.is_some() && numbers.is_some_and(|(reported, base)| reported < base)
}

/// A report of the same revision keeps the details that it leaves out. `vouched` says that an event
/// in an unbroken history stands behind the report, or will.
fn adopt(row: &mut Row, sight: &mut Sight, mut reported: Remote, vouched: bool) {
    sight.is_listed &= is_same(&row.remote, &reported);
    if is_same(&row.remote, &reported)
        && let (Remote::File(known), Remote::File(reported)) = (&row.remote, &mut reported)
    {
        reported.hash = reported.hash.or(known.hash);
        reported.mode = reported.mode.or(known.mode);
        reported.symlink |= known.symlink;
        reported.size = if known.size > 0 { known.size } else { reported.size };
    }
    let left_base = row.base.is_some() && !same_bytes(reported.content(), row.base);
    sight.unannounced = left_base && (sight.unannounced || !vouched);
    sight.rechecked = false;
    sight.was_unlisted &= reported == Remote::Absent;
    row.remote = reported;
}
