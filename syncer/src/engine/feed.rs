//! The event cursor: taking it, following it, and noticing when it no longer means anything.
//!
//! The service answers a cursor that it does not know without an error. So unless a socket has been
//! open throughout, each poll is anchored: the event just before its first must be the very one that
//! the cursor names.

mod events;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use relayfile_state::meta::Cursor;

use super::{
    Engine, Tick,
    agenda::Gate,
    calls::{Job, Lane, failure_of},
};
use crate::{
    backoff::Backoff,
    remote::{Call, Event, Failure, FailureKind, Reply},
};

/// Without a socket, this is how long a poll vouches for the revisions that writes depend on.
const FRESH_FOR: Duration = Duration::from_millis(300);

/// A feed that loses this many cursors in a row is no use, and is left alone for an interval.
const MAX_LOSSES: u32 = 3;

#[derive(Debug, Default)]
pub struct Feed {
    /// Cursors lost in a row.
    pub losses: u32,
    /// Whether the token may not read the feed, or the service has none. Listings stand in for it.
    pub closed: bool,
    /// Every remote change from before this tick is in the rows.
    pub drained: Tick,
    /// Every event still to come happened after this tick.
    pub horizon: Tick,
    /// When a call last failed.
    pub failed: Tick,
    pub last_event_at: Option<Timestamp>,
    pub last_revision: Option<String>,
    drained_at: Option<Instant>,
    wanted: bool,
    anchor_wanted: bool,
    busy: bool,
    paging: bool,
    backoff: Backoff,
}

#[derive(Debug)]
pub enum FeedJob {
    /// Asks for the newest event, to be the cursor.
    Head,
    Poll {
        after: Option<Cursor>,
        check: Check,
    },
    /// Asks for the event just before a page, which is held back meanwhile.
    Anchor {
        after: Cursor,
        page: FeedPage,
        check: Check,
    },
}

/// How far a poll has come with its anchor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Check {
    Due,
    /// An event arrived between an empty page and its anchor, so the page was asked for again.
    Repeated,
    /// The same, because there was no anchor at all.
    AnchorMissing,
    Passed,
}

/// Why a cursor no longer means anything.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Expired,
    /// The service's revisions and even its silence now mean nothing: what it held may exist only here.
    Reset,
}

#[derive(Debug)]
pub struct FeedPage {
    events: Vec<Event>,
    more: bool,
    sent: Tick,
}

impl Feed {
    pub fn want(&mut self) {
        self.wanted = true;
    }

    /// Even beside an open socket, which a host that has died does not close.
    pub fn want_anchored(&mut self) {
        self.wanted = true;
        self.anchor_wanted = true;
    }

    pub fn expedite(&mut self) {
        self.backoff.reschedule(None);
    }

    pub fn is_idle(&self) -> bool {
        !self.wanted && !self.busy
    }

    /// Whether a poll has more pages to come.
    pub fn is_paging(&self) -> bool {
        self.busy && self.paging
    }

    pub fn is_failing(&self) -> bool {
        self.backoff.failures() > 0
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.backoff.pending(now)
    }

    pub fn is_fresh(&self, now: Instant) -> bool {
        self.drained_at.is_some_and(|at| now < at + FRESH_FOR)
    }

    /// The service may have restarted since the last poll.
    pub fn doubt(&mut self) {
        self.drained_at = None;
    }
}

/// The place of an id in the feed, where ids have the Go server's form. Others cannot be ordered.
pub fn ordinal(id: &str) -> Option<u64> {
    id.strip_prefix("evt_")?.parse().ok()
}

fn is_at_or_before(id: &str, cursor: &Cursor) -> bool {
    ordinal(id).zip(ordinal(&cursor.id)).is_some_and(|(id, cursor)| id <= cursor)
}

impl Engine {
    pub(super) fn follow_feed(&mut self) {
        let Feed { wanted, busy, backoff, .. } = self.feed;
        if !wanted
            || busy
            || backoff.pending(self.now.instant).is_some()
            || !self.config.sync_mode.pulls()
        {
            return;
        }
        self.feed.wanted = false;
        if self.meta.following {
            let unbroken = self.socket.is_trusted() && !self.feed.anchor_wanted;
            self.feed.anchor_wanted = false;
            self.poll(if unbroken { Check::Passed } else { Check::Due });
        } else {
            self.ask_feed(FeedJob::Head, Call::EventBefore { before: None });
        }
    }

    /// Whether the feed has never shown an event, so that nothing would show its history starting over.
    pub(super) fn is_unanchored(&self) -> bool {
        self.meta.following && self.meta.cursor.is_none() && self.config.sync_mode.pulls()
    }

    /// Whether a poll is under way that may bring the event of our first write, as an anchor.
    pub(super) fn awaits_first_cursor(&self) -> bool {
        self.is_unanchored() && !self.feed.is_idle() && !self.feed.is_failing()
    }

    fn poll(&mut self, check: Check) {
        let after = self.meta.cursor.clone();
        let call = Call::Events { after: after.as_ref().map(|cursor| cursor.id.clone()) };
        self.ask_feed(FeedJob::Poll { after, check }, call);
    }

    fn ask_feed(&mut self, job: FeedJob, call: Call) {
        self.feed.busy = true;
        self.call(Lane::Control, Job::Feed(job), call);
    }

    pub(super) fn on_feed_reply(
        &mut self,
        job: FeedJob,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        self.feed.busy = false;
        match (job, reply) {
            (FeedJob::Head, Ok(Reply::Event(newest))) => self.start_following(newest, sent),
            (FeedJob::Poll { after, check }, Ok(Reply::Events { events, more })) => {
                self.check_page(after, FeedPage { events, more, sent }, check);
            }
            (FeedJob::Anchor { after, page, check }, Ok(Reply::Event(anchor))) => {
                self.check_anchor(&after, page, check, anchor)
            }
            (_, reply) => self.on_feed_failure(&failure_of(reply)),
        }
    }

    fn start_following(&mut self, newest: Option<Event>, sent: Tick) {
        if self.feed.losses >= MAX_LOSSES {
            return self.close_feed();
        }
        // A service that lets cursors expire says the same of one from before a reset.
        if let Some((newest, lost)) = newest.as_ref().zip(self.meta.cursor.as_ref())
            && is_at_or_before(&newest.id, lost)
            && (newest.id != lost.id || newest.timestamp != lost.timestamp)
        {
            self.distrust_remote();
        }
        self.feed.backoff = Backoff::default();
        self.feed.closed = false;
        self.feed.wanted = false;
        self.feed.horizon = sent;
        self.socket.distrust();
        let meta = self.meta_mut();
        meta.cursor = newest.map(|event| Cursor { id: event.id, timestamp: event.timestamp });
        meta.following = true;
        meta.listed = false;
        meta.listing = None;
        self.restart_listing();
    }

    fn check_page(&mut self, after: Option<Cursor>, page: FeedPage, check: Check) {
        let first = page.events.first().map(|event| event.id.clone());
        match after {
            Some(after) if first.as_ref().is_some_and(|first| is_at_or_before(first, &after)) => {
                self.lose_cursor(Loss::Reset)
            }
            Some(after) if check != Check::Passed => {
                self.ask_feed(
                    FeedJob::Anchor { after, page, check },
                    Call::EventBefore { before: first },
                );
            }
            after => {
                // With no cursor there is nothing to anchor on, so events may have expired unseen.
                if after.is_none()
                    && check != Check::Passed
                    && (self.meta.bootstrapped || !page.events.is_empty())
                {
                    self.want_listing();
                }
                self.take_page(page);
            }
        }
    }

    fn check_anchor(
        &mut self,
        after: &Cursor,
        page: FeedPage,
        check: Check,
        anchor: Option<Event>,
    ) {
        let empty = page.events.is_empty();
        match anchor {
            Some(anchor) if anchor.id == after.id && anchor.timestamp == after.timestamp => {
                self.take_page(page)
            }
            Some(anchor) if anchor.id == after.id || is_at_or_before(&anchor.id, after) => {
                self.lose_cursor(Loss::Reset)
            }
            // Whatever is newer is on its way over the socket.
            Some(_) if self.socket.is_trusted() => self.take_page(page),
            Some(_) if empty && check == Check::Due => self.poll(Check::Repeated),
            Some(_) => self.lose_cursor(Loss::Expired),
            // If the cursor has just expired, the service says so when it is asked again.
            None if check != Check::AnchorMissing => self.poll(Check::AnchorMissing),
            // Workspaces share one counter, so a new history may begin above the cursor.
            None => self.lose_cursor(Loss::Reset),
        }
    }

    fn take_page(&mut self, FeedPage { events, more, sent }: FeedPage) {
        self.feed.backoff = Backoff::default();
        self.feed.losses = 0;
        self.feed.paging = more && !events.is_empty();
        self.apply_events(events);
        if self.feed.paging {
            return self.poll(Check::Passed);
        }
        self.feed.horizon = sent;
        self.trust_socket(sent);
        self.forget_old_reports(sent);
        self.note_drained(sent);
    }

    pub(super) fn note_drained(&mut self, as_of: Tick) {
        self.feed.drained = as_of;
        self.feed.drained_at = Some(self.now.instant);
        self.open_gate(Gate::Feed);
    }

    /// Takes a new cursor and lists again.
    fn lose_cursor(&mut self, loss: Loss) {
        let cause = match loss {
            Loss::Reset => "the service's history has started over",
            Loss::Expired => "the event cursor has expired",
        };
        tracing::warn!("{cause}; comparing the whole tree");
        self.stop_following();
        self.meta_mut().listed = false;
        self.listing.abandon();
        self.feed.want();
        self.feed.losses += 1;
        if loss == Loss::Reset {
            self.distrust_remote();
        }
        self.open_gate(Gate::Feed);
    }

    fn stop_following(&mut self) {
        self.socket.distrust();
        self.feed.doubt();
        if self.meta.following {
            self.meta_mut().following = false;
        }
    }

    fn close_feed(&mut self) {
        if !std::mem::replace(&mut self.feed.closed, true) {
            tracing::info!(
                "the event feed is not open to this mount; listings and the WebSocket stand in for it"
            );
            // Whatever closed it may also have lost the files, which only a listing can show now.
            if self.meta.following {
                self.meta_mut().listed = false;
            }
            self.stop_following();
        }
        self.feed.backoff = Backoff::default();
        self.want_listing();
    }

    fn on_feed_failure(&mut self, failure: &Failure) {
        self.feed.failed = self.tick();
        match failure.kind {
            FailureKind::CursorExpired | FailureKind::Rejected if self.meta.following => {
                self.lose_cursor(Loss::Expired)
            }
            FailureKind::Forbidden
            | FailureKind::Unsupported
            | FailureKind::NotFound
            | FailureKind::Rejected => {
                self.close_feed();
            }
            _ => {
                self.feed.backoff.fail(self.now.instant, &mut self.rng);
                self.feed.want_anchored();
                self.report_failure(failure);
            }
        }
        self.open_gate(Gate::Feed);
    }
}
