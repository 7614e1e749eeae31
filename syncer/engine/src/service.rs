//! What is known of the service as a whole, and the one place that notices a reset.
//!
//! The `feed` has every change, the `socket` brings the same ones sooner, a `listing` is the truth
//! that both start from, and `peeks` list single directories ahead of it, or beyond the `frontier` at which
//! `pruning` has stopped it. `intake` turns what they bring into reports about paths.
//! Whatever concerns another part comes out as a [`Finding`].

mod feed;
mod frontier;
mod intake;
mod listing;
mod peeks;
mod pruning;
mod socket;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    meta::{Meta, Walk},
    report::EventListener,
};

use self::{
    feed::{Feed, FeedJob},
    listing::Listing,
    peeks::Peeks,
    socket::Socket,
};
pub use self::{frontier::Frontier, intake::Intake, socket::SocketNews};
use super::{
    clock::{Clock, Tick},
    names::Names,
    paths::Vantage,
};
use crate::{
    backoff::Backoff,
    bootstrap::{Reach, SpanId, Walker},
    config::Config,
    remote::Features,
    scope::Scope,
};

/// Without a socket, this is how long a drain vouches for the revisions that writes depend on.
const FRESH_FOR: Duration = Duration::from_millis(300);
/// With no feed, nothing shows that the socket has caught up; but one this far behind fails its pings.
const MAX_SOCKET_LAG: Duration = Duration::from_secs(60);
/// After the feed has failed this often in a row, a listing checks the service for a flush.
const FEED_TRIES: u32 = 4;

/// What a call of this part asks.
#[derive(Debug)]
pub enum Question {
    /// With the failures so far.
    Health(Backoff),
    Feed(FeedJob),
    List {
        listing: u32,
        span: SpanId,
    },
    Peek {
        dir: RelPath,
        reach: Reach,
        span: SpanId,
    },
    Glance(RelPath),
    /// How many files there are.
    Count,
}

#[derive(Debug)]
pub enum Finding {
    /// The service's history has started over: whatever it had stored may be lost.
    Reset,
    /// No event will come for what replies have shown of these paths; of any, if there are none.
    Unannounced(Option<Vec<RelPath>>),
    /// `first` says that the rows hold nothing yet; `doubtful`, that earlier passes fell short.
    ListingBegan {
        first: bool,
        doubtful: bool,
    },
    ListingEnded,
    /// An event has come for a path whose publication is unanswered. Nothing else shows that it landed.
    Landed(RelPath),
    /// An event says that the file is new to the workspace.
    Created(RelPath),
    /// A file that was never fetched has left the service.
    GapDeleted(RelPath),
    /// A peer has written a lazy file that is not on disk.
    GapChanged(RelPath),
    /// So many files have come out of directories that were unlisted.
    Discovered(u64),
    /// A file was written where no row is kept: the hashes of its name and of its content.
    Unfollowed(Hash, Option<Hash>),
}

/// Whether a row can be taken for the service's present state.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Currency {
    #[default]
    Current,
    /// A drain of the feed would show it.
    AskFeed,
    /// Only a read of the path would.
    AskPath,
}

#[derive(Debug)]
pub struct Service {
    pulls: bool,
    /// Missing until the service has been asked once.
    features: Option<Features>,
    /// The end of the last wait for them that has run out.
    features_missed: Option<Instant>,
    /// Missing while the question is on its way, and once it is answered.
    health: Option<Backoff>,
    feed: Feed,
    socket: Socket,
    listing: Listing,
    peeks: Peeks,
    frontier: Frontier,
    /// When a reset may last have gone unnoticed. A listing that begins later ends that.
    broken_at: Option<Tick>,
    /// Every remote change from before this tick is in the rows, as was learnt at this time.
    drained: (Tick, Option<Instant>),
    /// Every event still to come happened after this tick.
    horizon: Tick,
    /// A past tick and its time, by which old reports are forgotten where there is no feed.
    lag_mark: Option<(Tick, Instant)>,
    last_event: Option<(Timestamp, String)>,
    findings: Vec<Finding>,
}

impl Service {
    pub fn new(config: &Config, scope: &Scope, meta: &Meta, mut frontier: Frontier) -> Self {
        let pulls = config.sync_mode.pulls();
        if !pulls {
            frontier.open_tree(&RelPath::root());
        }
        Self {
            pulls,
            features: None,
            features_missed: None,
            health: Some(Backoff::default()),
            feed: Feed::new(meta),
            socket: Socket::new(config.live && config.websocket && pulls),
            listing: Listing::new(config.root.clone(), meta),
            peeks: Peeks::new(scope.is_partial()),
            frontier,
            broken_at: (!meta.listed || !meta.following || meta.cursor.is_none()).then_some(0),
            drained: (0, None),
            horizon: 0,
            lag_mark: None,
            last_event: None,
            findings: Vec::new(),
        }
    }

    /// This part's share of what is committed, but for the unfinished listing.
    pub fn meta(&self) -> Meta {
        // The cursor may have passed what called for the listing, so the next start must make it.
        let is_owed = self.feed.is_following() && self.listing.is_pending();
        Meta {
            following: self.feed.is_following(),
            cursor: self.feed.cursor().cloned(),
            listed: self.listing.is_listed(),
            listed_at: self.listing.listed_at().filter(|_| !is_owed),
            ..Meta::default()
        }
    }

    pub fn unfinished_listing(&self) -> Option<Walk> {
        self.listing.resume_point()
    }

    pub fn take_findings(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.findings)
    }

    pub fn features(&self) -> Option<Features> {
        self.features
    }

    /// Whether they were `due` and have not come. It is said once.
    pub fn gives_up_on_features(&mut self, due: Instant, now: Instant) -> bool {
        self.features.is_none() && now >= due && self.features_missed.replace(due) != Some(due)
    }

    /// Whether the rows name every file on this side of the frontier. A write-only mirror needs none.
    pub fn is_listed(&self) -> bool {
        self.listing.is_listed() || !self.pulls
    }

    pub fn walker(&self) -> Option<&Walker> {
        self.listing.walker()
    }

    /// Whether the rows hold every remote change from before `mark`.
    pub fn is_current_since(&self, mark: Tick) -> bool {
        !self.pulls || (self.drained.0 > mark && self.is_listed() && !self.listing.is_pending())
    }

    pub fn has_drained_since(&self, mark: Tick) -> bool {
        self.drained.0 > mark
    }

    /// With no feed, a socket that has stayed open since a listing is the evidence of being current.
    pub fn is_only_listening(&self) -> bool {
        self.feed.is_closed() && self.socket.is_trusted() && !self.listing.is_pending()
    }

    /// For a row that was last in doubt at `since`.
    pub fn currency(&self, since: Tick, now: Instant) -> Currency {
        let (drained, at) = self.drained;
        let in_touch = self.socket.is_trusted() || at.is_some_and(|at| now < at + FRESH_FOR);
        if self.pulls
            && self.broken_at.is_some()
            && self.listing.is_pending()
            && self.feed.is_following()
        {
            Currency::AskPath
        } else if !self.pulls || (in_touch && self.is_listed() && drained > since) {
            Currency::Current
        } else if self.feed.is_following() && self.is_listed() && self.feed.failures() == 0 {
            Currency::AskFeed
        } else {
            Currency::AskPath
        }
    }

    pub fn vantage(&self) -> Vantage {
        let following = self.pulls && self.feed.is_following();
        Vantage {
            horizon: self.horizon,
            cursor_revision: self.feed.cursor().and_then(|cursor| cursor.revision),
            listed_from: self.listing.completed_from(),
            following,
            unbroken: self.broken_at.is_none() && (following || self.socket.is_trusted()),
        }
    }

    /// Whether more remote changes are known to be on their way, or the listing that would show a reset is.
    pub fn has_more(&self) -> bool {
        self.feed.is_paging() || (self.broken_at.is_some() && self.is_draining())
    }

    pub fn is_failing(&self) -> bool {
        self.feed.failures() > 0 || self.listing.is_failing()
    }

    pub fn last_event(&self) -> Option<&(Timestamp, String)> {
        self.last_event.as_ref()
    }

    pub fn listener(&self, heartbeat_at: Option<Timestamp>) -> EventListener {
        self.socket.report(self.pulls, heartbeat_at)
    }

    /// With no feed, that asks whether there is one now, and lists the tree if not.
    pub fn want_drain(&mut self) {
        self.feed.want(false);
    }

    pub fn want_listing(&mut self) {
        self.listing.want(false);
    }

    /// The service may have changed with no event since the last listing.
    pub fn doubt_listing(&mut self, now: Tick) {
        self.broken_at = Some(now);
        self.listing.doubt();
    }

    /// Asks for what is missing at the start. A single run's goal asks for the rest.
    pub fn begin(&mut self, eager: bool) {
        if eager || !self.is_listed() {
            self.want_drain();
        }
        if !self.is_listed() || self.listing.listed_at().is_none() {
            self.want_listing();
        }
    }

    /// Like [`Self::is_current_since`], and asks again if the last drain was sent just before `mark`.
    pub fn catch_up(&mut self, mark: Tick) -> bool {
        let current = self.is_current_since(mark);
        if !current && self.feed.is_idle() && !self.listing.is_pending() {
            self.want_drain();
        }
        current
    }

    /// Starts finding out whether the service still has what it stored. A host that has died closes
    /// no connection, so an open socket is no proof.
    pub fn begin_check(&mut self) {
        self.feed.want(true);
    }

    /// Whether a check that began at `mark` has ended. If not, asks for what it lacks.
    /// `has_stake` says that there is anything which the service could have lost.
    pub fn check(&mut self, mark: Tick, has_stake: bool) -> bool {
        if !self.pulls || !has_stake || self.listing.completed_from() > mark {
            return true;
        }
        if self.broken_at.is_none() && self.drained.0 > mark {
            return true;
        }
        if !self.listing.is_pending() && (self.feed.is_idle() || self.feed.failures() >= FEED_TRIES)
        {
            self.want_listing();
        }
        false
    }

    /// Whether a poll is under way that may bring the event of our first write, as an anchor.
    pub fn awaits_first_cursor(&self) -> bool {
        self.is_unanchored() && !self.feed.is_idle() && self.feed.failures() == 0
    }

    /// Whether the feed has never shown an event, so that nothing would show its history starting over.
    pub fn is_unanchored(&self) -> bool {
        self.pulls && self.feed.is_following() && self.feed.cursor().is_none()
    }

    /// A daemon's look at the service, once an interval. `audit` is how old a listing may grow.
    pub fn begin_cycle(&mut self, audit: Option<Duration>, clock: &Clock) {
        // With no feed this asks for a listing, and one upon another would keep goals waiting for ever.
        if !(self.feed.is_closed() && (self.socket.is_trusted() || self.listing.is_pending())) {
            self.want_drain();
        }
        let age = self.listing.listed_at().map(|at| clock.wall().duration_since(at).unsigned_abs());
        if age.is_none_or(|age| audit.is_some_and(|audit| age >= audit))
            && !self.listing.is_pending()
        {
            self.want_listing();
        }
    }

    /// With no feed, no drain ever shows which reports can still arrive. Returns a tick that is so
    /// long ago that none can.
    pub fn age_reports(&mut self, clock: &mut Clock) -> Option<Tick> {
        self.feed.forgive_losses();
        let now = clock.instant();
        let old = self.lag_mark.take_if(|(_, at)| now >= *at + MAX_SOCKET_LAG);
        self.lag_mark.get_or_insert((clock.tick(), now));
        old.map(|(tick, _)| tick).filter(|_| !self.vantage().following)
    }

    pub fn frontier(&self) -> &Frontier {
        &self.frontier
    }

    pub fn take_frontier_changes(&mut self) -> BTreeMap<String, Option<String>> {
        self.frontier.take_changes()
    }

    /// Has a lazy directory listed again when it is next asked for, since it may have changed with no event.
    pub fn forget_listing(&mut self, dir: &RelPath) {
        self.frontier.close(dir);
        self.listing.leave_out(Some(dir.clone()));
    }

    /// Whether the rows hold everything that the service has in `dir`, as far as `reach`.
    pub fn knows(&self, dir: &RelPath, reach: Reach, names: &Names) -> bool {
        let is_walked = || self.walker().is_some_and(|walker| walker.covers(&names.remote(dir)));
        self.frontier.lacks(dir, reach).is_none()
            && (self.is_listed() || self.peeks.knows(dir, reach) || is_walked())
    }

    /// Starts listing `dir` unless it is known, and says whether it is. A mirror that `was_ready` knows
    /// all but what is beyond the frontier.
    pub fn peek(&mut self, dir: &RelPath, reach: Reach, was_ready: bool, names: &Names) -> bool {
        let (dir, reach) = match self.frontier.lacks(dir, reach) {
            Some(next) => next,
            None if was_ready || self.knows(dir, reach, names) => return true,
            None => (dir.clone(), reach),
        };
        self.peeks.begin(&dir, reach, &names.remote(&dir));
        false
    }

    /// Has the peeks that are waiting out a failure tried now, because somebody new is asking.
    pub fn expedite_peeks(&mut self) {
        self.peeks.expedite();
    }

    /// As the service counted them when the directory was opened.
    pub fn files_below(&self, dir: &RelPath) -> Option<u64> {
        self.peeks.total(dir)
    }

    pub fn is_listing_tree_around(&self, dir: &RelPath) -> bool {
        self.peeks.is_listing_tree_around(dir)
    }

    /// The subdirectories of `dir` that may have no rows: those that a peek named, and the unlisted.
    pub fn named_in(&self, dir: &RelPath) -> BTreeSet<RelPath> {
        let mut named = self.frontier.steps_from(dir);
        named.extend(self.peeks.named_in(dir).cloned());
        named
    }

    /// Whether the service has named the directory, and what it holds is not known.
    pub fn is_only_named(&self, dir: &RelPath, names: &Names) -> bool {
        self.frontier.leads_to(dir)
            || (self.peeks.has_named(dir) && !self.knows(dir, Reach::Tree, names))
    }

    /// Whether the FUSE face waits for what the listing will say, and so has cached nothing against it.
    pub fn is_first_listing(&self) -> bool {
        self.listing.is_first()
    }

    /// An export of the whole tree is on its way, which names every file too.
    pub fn list_by_export(&mut self) {
        self.listing.set_exporting(true);
    }

    /// An export without hashes cannot stand in for the listing, which has them.
    pub fn need_hashes(&mut self) {
        self.listing.set_exporting(false);
    }

    /// Tries now whatever is waiting out a failure, because somebody is asking.
    pub fn expedite(&mut self) {
        self.feed.expedite();
        self.listing.expedite();
        self.peeks.expedite();
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let health = self.health.and_then(|backoff| backoff.pending(now));
        let parts =
            [self.feed.next_due(now), self.socket.next_due(now), self.listing.next_due(now)];
        parts.into_iter().chain([health, self.peeks.next_due(now)]).flatten().min()
    }

    /// Whether a drain is under way or wanted, which will open the feed's gate.
    pub fn is_draining(&self) -> bool {
        !self.feed.is_idle() || self.listing.is_pending()
    }
}
