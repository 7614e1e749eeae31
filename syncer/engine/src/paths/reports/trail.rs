//! One path's recent revisions: those that the feed has announced, and those that it is yet to.

use std::collections::VecDeque;

use relayfile_state::{
    Hash,
    row::{Content, Landing, Remote, Revision, Row},
};

use crate::{
    clock::{LOADED, Tick},
    decide::Landed,
    plan::same_bytes,
};

/// Forgetting a revision costs one more read.
const LENGTH: usize = 32;

/// What kind of reply a report came in.
#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// To our own write, which replaced this revision.
    Write(Option<Revision>),
    Read,
    /// `announced` says that an event had asked for the listing, and so stands for all that it finds.
    Listing {
        announced: bool,
    },
}

impl Origin {
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Write(_))
    }
}

/// It is kept until no report that old can arrive.
#[derive(Debug, Default)]
pub struct Trail {
    /// A service that has started over gives a revision again, to other bytes.
    announced: VecDeque<(Revision, Option<Hash>)>,
    /// Of our own writes.
    own: VecDeque<(Revision, Option<Hash>)>,
    /// The revision from the latest reply: once it is announced, the feed has caught up.
    ahead: Option<Revision>,
    expected: Vec<Expected>,
    /// What the feed showed of a write whose reply was lost, though the path has changed again.
    pub landing: Option<Landing>,
    touched: Tick,
}

/// A version that a reply has shown, and no event yet.
#[derive(Debug)]
pub struct Expected {
    /// Nothing, for a delete.
    version: Option<(Revision, Option<Hash>)>,
    origin: Origin,
    /// Whether it came in the place of a version that both sides had.
    replaces_base: bool,
    /// When its call was sent, and when the reply came.
    sent: Tick,
    since: Tick,
}

impl Expected {
    fn new(remote: &Remote, origin: Origin, (sent, since): (Tick, Tick)) -> Self {
        Self {
            version: remote.version().map(|it| (it.revision.clone(), it.hash)),
            origin,
            replaces_base: false,
            sent,
            since,
        }
    }

    pub fn is(&self, remote: &Remote) -> bool {
        match (&self.version, remote) {
            (Some((revision, hash)), Remote::File(version)) => {
                *revision == version.revision && hash.zip(version.hash).is_none_or(|(a, b)| a == b)
            }
            (version, remote) => version.is_none() && *remote == Remote::Absent,
        }
    }

    pub fn is_own(&self) -> bool {
        self.origin.is_own()
    }

    /// Whether a write or a read has shown these bytes.
    pub fn has_shown(&self, content: Option<Content>) -> bool {
        let written = self.version.as_ref().filter(|_| !self.is_listed()).zip(content);
        written.is_some_and(|((_, hash), content)| hash.is_none_or(|hash| hash == content.hash))
    }

    pub fn is_listed(&self) -> bool {
        matches!(self.origin, Origin::Listing { .. })
    }
}

impl Trail {
    /// `in_step` says that the feed has caught up with the row.
    pub fn of(row: &Row, in_step: bool) -> Self {
        let revision = row.remote.revision().cloned().filter(|_| !row.unconfirmed);
        let announced = revision
            .iter()
            .filter(|_| in_step)
            .map(|it| (it.clone(), hash_of(&row.remote)))
            .collect();
        Self { announced, ahead: revision, ..Self::default() }
    }

    /// For a row that was stored before its event came.
    pub fn awaiting(remote: &Remote, is_own: bool) -> Self {
        let origin = if is_own { Origin::Write(None) } else { Origin::Read };
        let expected = vec![Expected::new(remote, origin, (LOADED, LOADED))];
        Self { expected, ahead: remote.revision().cloned(), ..Self::default() }
    }

    /// Takes an event. Returns whether it was expected.
    pub fn announce(&mut self, row: &Row, remote: &Remote, revision: &Revision, now: Tick) -> bool {
        self.touched = now;
        self.note_landing(row, remote, revision);
        remember(&mut self.announced, (revision.clone(), hash_of(remote)));
        self.expected.extract_if(.., |expected| expected.is(remote)).count() > 0
    }

    /// The first event with the outcome of a write in doubt is that write, unless the state that the write was
    /// conditional on is announced after it.
    fn note_landing(&mut self, row: &Row, remote: &Remote, revision: &Revision) {
        let Some(sending) = row.sending() else {
            return self.forget_landing();
        };
        let is_precondition =
            sending.revision.as_ref().map_or(*remote == Remote::Absent, |it| it == revision);
        let is_event = |sent: &Option<Content>| match sent {
            Some(_) => same_bytes(*sent, remote.content()),
            None => *remote == Remote::Absent,
        };
        let shown = sending.candidates().find(is_event);
        let earlier = self.landing.filter(|it| !it.is_undone).map(|it| it.content);
        if let Some(content) = earlier.or(shown) {
            self.landing = Some(Landing { content, is_undone: is_precondition });
        }
    }

    pub fn expect(
        &mut self,
        (remote, origin): (&Remote, &Origin),
        replaces_base: bool,
        ticks: (Tick, Tick),
    ) {
        // A log is written many times between two polls, and each write shows that the one before held.
        let is_replaced = |it: &mut Expected| {
            let revision = it.version.as_ref().map(|(revision, _)| revision.clone());
            it.is(remote) || (it.is_own() && *origin == Origin::Write(revision))
        };
        self.expected.extract_if(.., is_replaced).for_each(drop);
        self.expected
            .push(Expected { replaces_base, ..Expected::new(remote, origin.clone(), ticks) });
    }

    /// Returns what a drain sent at `sent` should have announced.
    pub fn take_overdue(&mut self, sent: Tick) -> Vec<Expected> {
        let overdue = self.expected.extract_if(.., |expected| expected.since < sent);
        overdue.filter(|it| it.origin != Origin::Listing { announced: true }).collect()
    }

    pub fn note_own(&mut self, revision: Option<Revision>, remote: &Remote, now: Tick) {
        revision
            .into_iter()
            .for_each(|revision| remember(&mut self.own, (revision, hash_of(remote))));
        self.forget_landing();
        self.touched = now;
    }

    /// The service has something else than we wrote. If it was restored, it may give our revisions to a peer.
    pub fn forget_own(&mut self) {
        self.own.clear();
    }

    /// The row is ahead of the feed until `revision` is announced.
    pub fn run_ahead(&mut self, revision: Option<Revision>, now: Tick) {
        (self.ahead, self.touched) = (revision, now);
    }

    pub fn catches_up_at(&self, revision: &Revision) -> bool {
        self.ahead.as_ref() == Some(revision)
    }

    pub fn has_announced(&self, revision: &Revision, remote: &Remote) -> bool {
        has(&self.announced, revision, remote)
    }

    pub fn ends_at(&self, revision: &Revision) -> bool {
        self.announced.back().is_some_and(|(last, _)| last == revision)
    }

    pub fn has_events(&self) -> bool {
        !self.announced.is_empty()
    }

    /// Whether this is the event of one of our writes. A restored service may give its revision again.
    pub fn take_own(&mut self, revision: &Revision, remote: &Remote) -> bool {
        let is_own = has(&self.own, revision, remote);
        self.own.retain(|(own, _)| own != revision);
        is_own
    }

    pub fn landed(&self, even_if_undone: bool) -> Option<Landed> {
        let landing = self.landing.filter(|it| even_if_undone || !it.is_undone)?;
        Some(landing.content.map_or(Landed::Delete, Landed::Write))
    }

    pub fn forget_landing(&mut self) {
        self.landing = None;
    }

    pub fn expects(&self, remote: &Remote) -> bool {
        self.expected.iter().any(|it| it.is(remote))
    }

    pub fn awaits_event(&self) -> bool {
        self.expected.iter().any(|it| it.origin != Origin::Listing { announced: true })
    }

    pub fn awaits_peers_change(&self) -> bool {
        self.expected.iter().any(|it| {
            it.replaces_base
                && matches!(it.origin, Origin::Read | Origin::Listing { announced: false })
        })
    }

    pub fn awaits_own_event(&self) -> bool {
        self.awaits_write_before(Tick::MAX)
    }

    pub fn awaits_write_before(&self, tick: Tick) -> bool {
        self.expected.iter().any(|it| it.is_own() && it.sent < tick)
    }

    pub fn awaits_event_since(&self, tick: Tick) -> bool {
        self.expected.iter().any(|expected| expected.since < tick)
    }

    pub fn is_needed(&self, horizon: Tick) -> bool {
        self.touched >= horizon || !self.expected.is_empty()
    }
}

fn has(list: &VecDeque<(Revision, Option<Hash>)>, revision: &Revision, remote: &Remote) -> bool {
    let fits = |hash: Option<Hash>| hash.zip(hash_of(remote)).is_none_or(|(a, b)| a == b);
    list.iter().any(|(it, hash)| it == revision && fits(*hash))
}

fn hash_of(remote: &Remote) -> Option<Hash> {
    remote.version()?.hash
}

fn remember<T>(revisions: &mut VecDeque<T>, revision: T) {
    if revisions.len() == LENGTH {
        revisions.pop_front();
    }
    revisions.push_back(revision);
}
