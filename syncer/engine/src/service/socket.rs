//! The WebSocket, as a quicker view of the feed.
//!
//! A socket says nothing when its cursor is unknown. So its events are held back until a poll sent
//! after it opened has reached the end of the feed; from then on it cannot skip one.

use std::time::Instant;

use jiff::Timestamp;
use relayfile_state::report::EventListener;

use crate::{
    backoff::Backoff,
    clock::{Clock, Tick},
    remote::{Change, Event, Failure},
};

/// Beyond this, held events are dropped, and another poll brings them.
const MAX_HELD_EVENTS: usize = 4096;

#[derive(Debug)]
pub enum SocketNews {
    Opened,
    Event(Event),
    Closed(Failure),
}

#[derive(Debug)]
pub struct Socket {
    state: State,
    backoff: Backoff,
    last_connected_at: Option<Timestamp>,
}

#[derive(Debug)]
enum State {
    Unused,
    Closed,
    Connecting,
    /// Waiting for a poll, or a listing, that starts after `since`.
    Open {
        since: Tick,
        held: Vec<Event>,
    },
    Trusted,
}

impl Socket {
    pub fn new(used: bool) -> Self {
        let state = if used { State::Closed } else { State::Unused };
        Self { state, backoff: Backoff::default(), last_connected_at: None }
    }

    pub fn is_trusted(&self) -> bool {
        matches!(self.state, State::Trusted)
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.backoff.pending(now)
    }

    /// Returns whether to connect now.
    pub fn connect(&mut self, now: Instant) -> bool {
        let due = matches!(self.state, State::Closed) && self.backoff.pending(now).is_none();
        if due {
            self.state = State::Connecting;
        }
        due
    }

    pub fn opened(&mut self, since: Tick, at: Timestamp) {
        self.state = State::Open { since, held: Vec::new() };
        self.last_connected_at = Some(at);
    }

    /// Returns whether it had been open.
    pub fn closed(&mut self, failure: &Failure, clock: &mut Clock) -> bool {
        if self.backoff.failures() == 0 {
            tracing::warn!("no WebSocket, so polling until it is back: {failure}");
        }
        clock.back_off(&mut self.backoff);
        matches!(
            std::mem::replace(&mut self.state, State::Closed),
            State::Open { .. } | State::Trusted
        )
    }

    /// Returns false if the event, or others, had to be dropped.
    pub fn hold(&mut self, mut event: Event, now: Tick) -> bool {
        let State::Open { since, held } = &mut self.state else { return true };
        if let Change::Written { bytes, .. } = &mut event.change {
            *bytes = None;
        }
        held.push(event);
        let fits = held.len() <= MAX_HELD_EVENTS;
        if !fits {
            (*since, *held) = (now, Vec::new());
        }
        fits
    }

    /// The cursor is no longer the one that the socket's events followed. What it has brought so far
    /// may be of an earlier history.
    pub fn distrust(&mut self, now: Tick) {
        if matches!(self.state, State::Open { .. } | State::Trusted) {
            self.state = State::Open { since: now, held: Vec::new() };
        }
    }

    /// Everything from before `as_of` is in the rows. Returns the events that were held back.
    pub fn trust(&mut self, as_of: Tick) -> Vec<Event> {
        let State::Open { since, held } = &mut self.state else { return Vec::new() };
        if *since >= as_of {
            return Vec::new();
        }
        let held = std::mem::take(held);
        (self.state, self.backoff) = (State::Trusted, Backoff::default());
        held
    }

    pub fn report(&self, pulls: bool, heartbeat_at: Option<Timestamp>) -> EventListener {
        let (mode, status) = match self.state {
            _ if !pulls => ("disabled", "disabled"),
            State::Unused => ("poll", "polling"),
            State::Open { .. } | State::Trusted => ("websocket", "listening"),
            _ if self.backoff.failures() == 0 => ("websocket", "connecting"),
            _ => ("websocket", "reconnecting"),
        };
        let last_connected_at = self.last_connected_at;
        EventListener { mode: mode.into(), status: status.into(), heartbeat_at, last_connected_at }
    }
}
