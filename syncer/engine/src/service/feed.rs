//! The event cursor: taking it, following it, and noticing when it no longer means anything.
//!
//! A service that has been reset answers our old cursor without an error, with events of its new
//! history. So a poll is *anchored*: the event just before its first must be the very one that the
//! cursor names. A poll is spared that only if it brings nothing that an open socket has not.

use std::time::Instant;

use relayfile_state::meta::{Cursor, Meta};

use crate::{
    backoff::Backoff,
    clock::{Clock, Tick},
    paths::revision_number,
    remote::{Call, Change, Event, Failure, FailureKind, Reply},
    schedule::calls::failure_of,
};

/// A feed that loses this many cursors in a row is no use, and is left alone for an interval.
const MAX_LOSSES: u32 = 3;
/// So many 404s, which take a few seconds, are put down to a proxy that is being redeployed.
const MAX_STRAYS: u32 = 6;

#[derive(Debug, Default)]
pub struct Feed {
    following: bool,
    /// It outlives `following`, so that the next one can be compared with it.
    cursor: Option<Cursor>,
    /// Whether the token may not read the feed, or the service has none. Listings stand in for it.
    closed: bool,
    /// Cursors lost in a row.
    losses: u32,
    /// The 404s since it last worked.
    strays: u32,
    wanted: bool,
    /// When a poll is wanted, unless one has begun by then.
    wanted_by: Option<Instant>,
    anchor_wanted: bool,
    busy: bool,
    paging: bool,
    /// Whether nobody has asked for a poll since the cursor was taken.
    is_fresh: bool,
    backoff: Backoff,
}

#[derive(Debug)]
pub enum FeedJob {
    /// Asks for the newest event, to be the cursor.
    Head,
    /// Asks for it again. If it is still this one, that does for an empty page and its anchor.
    Recheck(Cursor),
    Poll {
        after: Option<Cursor>,
        check: Check,
    },
    /// Asks for the event just before a page, which is held back meanwhile.
    Anchor {
        after: Cursor,
        page: Page,
        check: Check,
    },
}

/// How far a poll has come with its anchor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Check {
    /// A socket has been open throughout.
    Spared,
    Due,
    /// An event arrived between an empty page and its anchor, so the page was asked for again.
    Repeated,
    /// The same, because there was no anchor at all.
    AnchorMissing,
}

#[derive(Debug)]
pub struct Page {
    pub events: Vec<Event>,
    /// Whether the feed goes on after it.
    pub more: bool,
    pub sent: Tick,
    /// Whether there was no cursor to anchor on, so that events may have been lost unseen.
    pub adrift: bool,
}

/// What a reply has led to.
pub enum Step {
    Ask(FeedJob, Call),
    /// There is a new cursor. `reset` says that it lies before the old one.
    Started {
        newest: Option<Event>,
        reset: bool,
    },
    Page(Page),
    /// The cursor has expired, or else names an event of another history.
    Lost {
        reset: bool,
    },
    /// `was_following` says that a feed was there before.
    Closed {
        was_following: bool,
    },
    Failed(Failure),
}

impl Feed {
    pub fn new(meta: &Meta) -> Self {
        Self { following: meta.following, cursor: meta.cursor.clone(), ..Self::default() }
    }

    pub fn is_following(&self) -> bool {
        self.following
    }

    pub fn cursor(&self) -> Option<&Cursor> {
        self.cursor.as_ref()
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn is_idle(&self) -> bool {
        !self.wanted && !self.busy
    }

    pub fn is_paging(&self) -> bool {
        self.paging && self.failures() == 0
    }

    pub fn failures(&self) -> u32 {
        self.backoff.failures()
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.backoff.pending(now).into_iter().chain(self.wanted_by).min()
    }

    pub fn want_by(&mut self, due: Instant) {
        self.wanted_by.get_or_insert(due);
    }

    /// `anchored` asks for the anchor even beside an open socket.
    pub fn want(&mut self, anchored: bool) {
        self.wanted = true;
        self.anchor_wanted |= anchored;
    }

    pub fn expedite(&mut self) {
        self.backoff.reschedule(None);
    }

    pub fn forgive_losses(&mut self) {
        self.losses = 0;
    }

    /// Moves the cursor, and says whether the event is new.
    pub fn advance(&mut self, event: &Event) -> bool {
        let is_new = !self.following || !self.has_passed(event);
        if is_new && self.following {
            self.cursor = Some(cursor_at(event, self.cursor.as_ref().and_then(|it| it.revision)));
        }
        is_new
    }

    fn has_passed(&self, event: &Event) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| is_at_or_before(&event.id, cursor))
    }

    /// `listening` says that a socket has been open since the last drain.
    pub fn next_call(&mut self, listening: bool, now: Instant) -> Option<(FeedJob, Call)> {
        let is_early = self.wanted_by.take_if(|due| *due <= now).is_some() && !listening;
        self.wanted |= is_early;
        if !self.wanted || self.busy || self.backoff.pending(now).is_some() {
            return None;
        }
        let spared = listening && !self.anchor_wanted;
        (self.wanted, self.anchor_wanted, self.busy) = (false, false, true);
        self.wanted_by = None;
        let is_fresh = self.is_fresh;
        self.is_fresh &= is_early;
        let newest = Call::EventBefore { before: None };
        Some(match &self.cursor {
            _ if !self.following => (FeedJob::Head, newest),
            _ if spared => self.poll(Check::Spared),
            Some(cursor) if is_fresh => (FeedJob::Recheck(cursor.clone()), newest),
            _ => self.poll(Check::Due),
        })
    }

    fn poll(&self, check: Check) -> (FeedJob, Call) {
        let call = Call::Events { after: self.cursor.as_ref().map(|cursor| cursor.id.clone()) };
        (FeedJob::Poll { after: self.cursor.clone(), check }, call)
    }

    pub fn on_reply(
        &mut self,
        (job, sent): (FeedJob, Tick),
        reply: Result<Reply, Failure>,
        listening: bool,
        clock: &mut Clock,
    ) -> Step {
        let step = match (job, reply) {
            (FeedJob::Head, Ok(Reply::Event(newest))) => self.start(newest),
            (FeedJob::Recheck(after), Ok(Reply::Event(newest))) => {
                let page = Page { events: Vec::new(), more: false, sent, adrift: false };
                self.check_anchor(&after, page, Check::Due, newest, listening)
            }
            (FeedJob::Poll { after, check }, Ok(Reply::Events { events, more })) => {
                let check = if check == Check::Spared && !listening { Check::Due } else { check };
                let is_news = events.iter().any(|event| !self.has_passed(event));
                let adrift = after.is_none() && (check != Check::Spared || is_news);
                let more = more && !events.is_empty();
                self.check_page(after, Page { events, more, sent, adrift }, check)
            }
            (FeedJob::Anchor { after, page, check }, Ok(Reply::Event(anchor))) => {
                self.check_anchor(&after, page, check, anchor, listening)
            }
            (_, reply) => self.on_failure(failure_of(reply), clock),
        };
        self.busy = matches!(step, Step::Ask(..));
        step
    }

    fn start(&mut self, newest: Option<Event>) -> Step {
        if self.losses >= MAX_LOSSES {
            return self.close();
        }
        // A service that lets cursors expire says the same of one from before a reset.
        let reset = newest.as_ref().zip(self.cursor.as_ref()).is_some_and(|(newest, lost)| {
            is_at_or_before(&newest.id, lost) && !names(lost, newest)
        });
        let cursor = newest.as_ref().map(|event| cursor_at(event, None));
        *self = Self {
            following: true,
            is_fresh: true,
            cursor,
            losses: self.losses,
            ..Self::default()
        };
        Step::Started { newest, reset }
    }

    fn check_page(&mut self, after: Option<Cursor>, page: Page, check: Check) -> Step {
        let first = page.events.first().map(|event| event.id.clone());
        let is_news = page.events.iter().any(|event| !self.has_passed(event));
        match after {
            Some(after) if first.as_ref().is_some_and(|id| is_at_or_before(id, &after)) => {
                self.lose(true)
            }
            Some(after) if check != Check::Spared || is_news => Step::Ask(
                FeedJob::Anchor { after, page, check },
                Call::EventBefore { before: first },
            ),
            _ => self.take(page),
        }
    }

    fn check_anchor(
        &mut self,
        after: &Cursor,
        page: Page,
        check: Check,
        anchor: Option<Event>,
        listening: bool,
    ) -> Step {
        let again = |(job, call)| Step::Ask(job, call);
        let empty = page.events.is_empty();
        match anchor {
            Some(anchor) if names(after, &anchor) => self.take(page),
            Some(anchor) if anchor.id == after.id || is_at_or_before(&anchor.id, after) => {
                self.lose(true)
            }
            // The socket has brought the newer event, so the connection outlived the page.
            Some(anchor) if listening && empty && self.has_passed(&anchor) => self.take(page),
            Some(_)
                if empty && (check != Check::Repeated || self.cursor.as_ref() != Some(after)) =>
            {
                again(self.poll(Check::Repeated))
            }
            Some(_) => self.lose(false),
            // If the cursor has just expired, the service says so when it is asked again.
            None if check != Check::AnchorMissing => again(self.poll(Check::AnchorMissing)),
            // Workspaces share one counter, so a new history may begin above the cursor.
            None => self.lose(true),
        }
    }

    fn take(&mut self, page: Page) -> Step {
        // A socket has moved the cursor on since the poll was sent, but in a history that has been lost.
        let is_another =
            |event: &Event, cursor: &Cursor| event.id == cursor.id && !names(cursor, event);
        if self
            .cursor
            .as_ref()
            .is_some_and(|it| page.events.iter().any(|event| is_another(event, it)))
        {
            return self.lose(true);
        }
        (self.backoff, self.paging) = (Backoff::default(), page.more);
        (self.losses, self.strays) = (0, 0);
        self.wanted |= page.more;
        Step::Page(page)
    }

    fn lose(&mut self, reset: bool) -> Step {
        let cause = match reset {
            true => "the service's history has started over",
            false => "the event cursor has expired",
        };
        tracing::warn!("{cause}; comparing the whole tree");
        self.cursor.take_if(|_| reset);
        (self.following, self.paging, self.wanted) = (false, false, true);
        self.losses += 1;
        Step::Lost { reset }
    }

    fn close(&mut self) -> Step {
        if !std::mem::replace(&mut self.closed, true) {
            tracing::info!(
                "the event feed is not open to this mount; listings and the WebSocket stand in for it"
            );
        }
        (self.backoff, self.paging) = (Backoff::default(), false);
        Step::Closed { was_following: std::mem::take(&mut self.following) }
    }

    fn on_failure(&mut self, failure: Failure, clock: &mut Clock) -> Step {
        use FailureKind::*;
        match failure.kind {
            CursorExpired | Rejected if self.following => self.lose(false),
            Forbidden | Rejected => self.close(),
            Unsupported | NotFound if !self.following || self.strays >= MAX_STRAYS => self.close(),
            _ => {
                self.strays += u32::from(matches!(failure.kind, Unsupported | NotFound));
                clock.back_off(&mut self.backoff);
                self.want(true);
                Step::Failed(failure)
            }
        }
    }
}

/// `earlier` is the number of the last revision before the event.
fn cursor_at(Event { id, timestamp, change }: &Event, earlier: Option<u64>) -> Cursor {
    let revision = match change {
        Change::Written { version, .. } => revision_number(&version.revision),
        Change::Deleted { revision, .. } => revision_number(revision),
        Change::Reconcile | Change::Other => earlier,
    };
    Cursor { id: id.clone(), timestamp: timestamp.clone(), revision }
}

/// The place of an id in the feed, where ids have the Go server's form. Others cannot be ordered.
pub fn ordinal(id: &str) -> Option<u64> {
    id.strip_prefix("evt_")?.parse().ok()
}

fn is_at_or_before(id: &str, cursor: &Cursor) -> bool {
    ordinal(id).zip(ordinal(&cursor.id)).is_some_and(|(id, cursor)| id <= cursor)
}

/// A reset service reuses ids, but at other times.
fn names(cursor: &Cursor, event: &Event) -> bool {
    event.id == cursor.id && event.timestamp == cursor.timestamp
}
