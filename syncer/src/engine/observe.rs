//! Which report about a remote path is the newest.
//!
//! Replies and events cross each other, and revisions have no order, so age is worked out from ticks:
//! a reply is newer than everything seen before its call was sent, and an event is newer than a reply
//! only once the feed has caught up with that reply. Where neither holds, the row is `unconfirmed`
//! and a read settles it. So an old report never rolls a file back.

use std::collections::VecDeque;

use relayfile_state::{
    RelPath,
    row::{Content, Remote, Revision, Row},
};

use super::{Engine, Tick, agenda::Way};
use crate::plan::same_bytes;

/// Forgetting a revision costs one more read.
const TRAIL_LENGTH: usize = 32;

/// A path's recent revisions, kept until no report that old can arrive.
#[derive(Debug, Default)]
pub struct Trail {
    announced: VecDeque<Revision>,
    /// Of our own writes.
    own: VecDeque<Revision>,
    /// The revision from the latest reply: once it is announced, the feed has caught up.
    awaited: Option<Revision>,
    /// What the feed showed of a write whose reply was lost, though the path has changed again.
    pub landed: Option<Content>,
    touched: Tick,
}

impl Engine {
    /// Takes an event's word that `path` became `remote` at `revision`.
    pub(super) fn observe_event(&mut self, path: &RelPath, remote: Remote, revision: Revision) {
        let now = self.tick();
        let horizon = self.feed.horizon;
        let modes_travel = self.modes_travel();
        let row = self.table.row(path);
        let trail = self
            .trails
            .entry(path.clone())
            .or_insert_with(|| Trail::of(row, self.table.sight(path).ahead <= horizon));
        trail.touched = now;
        trail.note_landing(row, &remote, &revision);
        remember(&mut trail.announced, revision.clone());
        self.table.update(path, |row, sight| {
            if sight.ahead <= horizon || trail.awaited.as_ref() == Some(&revision) {
                sight.ahead = 0;
            }
            // The echo of a write that we have already followed with another.
            if sight.ahead > 0 && !row.unconfirmed && trail.own.contains(&revision) {
                return;
            }
            // The same bytes again may be a change of mode, which an event need not spell out.
            let hides_mode = modes_travel && hides_mode(&row.remote, &remote);
            row.unconfirmed = sight.ahead > 0 || hides_mode;
            sight.seen = now;
            sight.as_of = now;
            adopt(&mut row.remote, remote);
        });
        self.agenda.forgive(path, Way::In);
    }

    /// Takes a reply's word, from a call sent at `sent`, and says whether the row now rests on it.
    /// `revision` is missing where the reply only says that there is no file.
    pub(super) fn observe_reply(
        &mut self,
        path: &RelPath,
        remote: Remote,
        revision: Option<Revision>,
        sent: Tick,
    ) -> bool {
        // What a whole listing has shown since is not undone, even where it showed nothing.
        if sent < self.listing.completed_from && !is_same(&self.table.row(path).remote, &remote) {
            self.presume(path, Remote::Unknown);
            return false;
        }
        let now = self.tick();
        let mut trail = self.trails.get_mut(path);
        let announced = trail
            .as_ref()
            .zip(revision.as_ref())
            .is_some_and(|(trail, revision)| trail.announced.contains(revision));
        self.table.update(path, |row, sight| {
            let same = is_same(&row.remote, &remote);
            // Whether the call was sent after every other report, and after every other reply.
            let newest = sent > sight.seen;
            let newest_reply = sent > sight.ahead;
            if announced && newest_reply {
                // The feed has passed this reply, so its last word stands.
                row.unconfirmed = false;
                sight.ahead = 0;
            } else if newest_reply && (!same || row.unconfirmed) {
                // This reply is ahead of the feed, until its revision is announced.
                sight.ahead = now;
                if let Some(trail) = &mut trail {
                    trail.awaited = revision;
                    trail.touched = now;
                }
                row.unconfirmed = !newest;
            } else if !same {
                row.unconfirmed = true;
            }
            if newest {
                row.unconfirmed = false;
                sight.as_of = sent.max(sight.as_of);
                sight.seen = if same { sight.seen } else { now };
            }
            if newest || same {
                adopt(&mut row.remote, remote);
            }
            newest || same
        })
    }

    pub(super) fn observe_own_write(
        &mut self,
        path: &RelPath,
        remote: Remote,
        revision: Revision,
        sent: Tick,
    ) {
        let trail = self.trails.entry(path.clone()).or_default();
        remember(&mut trail.own, revision.clone());
        trail.landed = None;
        trail.touched = self.clock;
        self.observe_reply(path, remote, Some(revision), sent);
    }

    /// Records a guess that a read must confirm. A 404 confirms any guess but a file.
    pub(super) fn presume(&mut self, path: &RelPath, remote: Remote) {
        let now = self.tick();
        self.table.update(path, |row, sight| {
            row.remote = remote;
            row.unconfirmed = true;
            sight.seen = now;
            sight.ahead = now;
        });
        if let Some(trail) = self.trails.get_mut(path) {
            trail.awaited = None;
        }
    }

    /// Drops what was kept only to judge reports that can no longer arrive.
    pub(super) fn forget_old_reports(&mut self, caught_up_at: Tick) {
        let horizon = self.calls.oldest().map_or(caught_up_at, |oldest| oldest.min(caught_up_at));
        self.trails.retain(|path, trail| {
            trail.touched >= horizon || self.table.row(path).sending().is_some()
        });
        self.table.purge(horizon);
    }
}

impl Trail {
    fn of(row: &Row, in_step: bool) -> Self {
        let revision = row.remote.revision().cloned();
        let announced = revision.iter().filter(|_| in_step && !row.unconfirmed).cloned().collect();
        Self { announced, awaited: revision.filter(|_| !row.unconfirmed), ..Self::default() }
    }

    /// An event with the bytes of a write in doubt is that write, unless the state that the write was
    /// conditional on is announced after it.
    fn note_landing(&mut self, row: &Row, remote: &Remote, revision: &Revision) {
        let Some(sending) = row.sending() else {
            self.landed = None;
            return;
        };
        let content = remote.content();
        let is_precondition = sending
            .revision
            .as_ref()
            .map_or(*remote == Remote::Absent, |expected| expected == revision);
        if is_precondition {
            self.landed = None;
        } else if let Some(sent) =
            sending.candidates().flatten().find(|sent| same_bytes(Some(*sent), content))
        {
            self.landed = Some(sent);
        }
    }
}

fn remember(revisions: &mut VecDeque<Revision>, revision: Revision) {
    if revisions.len() == TRAIL_LENGTH {
        revisions.pop_front();
    }
    revisions.push_back(revision);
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

fn hides_mode(known: &Remote, reported: &Remote) -> bool {
    known.version().zip(reported.version()).is_some_and(|(known, reported)| {
        reported.omits_mode() && known.hash == reported.hash && known.revision != reported.revision
    })
}

/// A report of the same revision keeps the details that it leaves out.
fn adopt(known: &mut Remote, mut reported: Remote) {
    if is_same(known, &reported)
        && let (Remote::File(known), Remote::File(reported)) = (&known, &mut reported)
    {
        reported.hash = reported.hash.or(known.hash);
        reported.mode = reported.mode.or(known.mode);
        reported.symlink |= known.symlink;
        reported.size = if known.size > 0 { known.size } else { reported.size };
    }
    *known = reported;
}
