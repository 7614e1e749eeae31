//! The WebSocket, as a quicker view of the feed.
//!
//! A socket says nothing when its cursor is unknown. So its events are held back until a poll sent
//! after it opened has reached the end of the feed; from then on it cannot skip one.

use std::time::Instant;

use jiff::Timestamp;
use relayfile_state::report::EventListener;

use super::{Effect, Engine, Tick, feed::ordinal};
use crate::{
    backoff::Backoff,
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

#[derive(Debug, Default)]
pub struct Socket {
    state: State,
    backoff: Backoff,
    last_connected_at: Option<Timestamp>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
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
    pub fn is_trusted(&self) -> bool {
        matches!(self.state, State::Trusted)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. } | State::Trusted)
    }

    pub fn distrust(&mut self) {
        if self.is_trusted() {
            self.state = State::Open { since: 0, held: Vec::new() };
        }
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.backoff.pending(now)
    }
}

impl Engine {
    fn uses_socket(&self) -> bool {
        self.config.live && self.config.websocket && self.config.sync_mode.pulls()
    }

    pub(super) fn keep_listening(&mut self) {
        let due = matches!(self.socket.state, State::Closed)
            && self.socket.backoff.pending(self.now.instant).is_none();
        if due && self.uses_socket() && (self.meta.following || self.feed.closed) {
            self.socket.state = State::Connecting;
            let cursor = self.meta.cursor.as_ref().filter(|_| self.meta.following);
            self.effects.push(Effect::Listen { cursor: cursor.map(|cursor| cursor.id.clone()) });
        }
    }

    pub fn on_socket(&mut self, news: SocketNews) {
        match news {
            SocketNews::Opened => {
                let since = self.tick();
                self.socket.state = State::Open { since, held: Vec::new() };
                self.socket.last_connected_at = Some(self.now.wall);
                if self.feed.closed {
                    self.feed.horizon = since;
                }
                self.feed.want();
                self.feed.expedite();
            }
            SocketNews::Event(event) => self.on_socket_event(event),
            SocketNews::Closed(failure) => {
                if self.socket.backoff.failures() == 0 {
                    tracing::warn!("no WebSocket, so polling until it is back: {failure}");
                }
                if self.socket.is_open() {
                    self.feed.want();
                    self.feed.doubt();
                }
                self.socket.state = State::Closed;
                self.socket.backoff.fail(self.now.instant, &mut self.rng);
            }
        }
    }

    fn on_socket_event(&mut self, mut event: Event) {
        let now = self.tick();
        match &mut self.socket.state {
            _ if self.feed.closed => self.apply_events(vec![event]),
            // An id that cannot be ordered cannot be told from one that a poll has brought.
            _ if ordinal(&event.id).is_none() => self.feed.want(),
            State::Trusted => self.apply_events(vec![event]),
            State::Open { since, held } => {
                if let Change::Written { bytes, .. } = &mut event.change {
                    *bytes = None;
                }
                held.push(event);
                if held.len() > MAX_HELD_EVENTS {
                    *since = now;
                    *held = Vec::new();
                    self.feed.want();
                }
            }
            State::Closed | State::Connecting => {}
        }
    }

    /// Everything from before `as_of` is in the rows.
    pub(super) fn trust_socket(&mut self, as_of: Tick) {
        if let State::Open { since, held } = &mut self.socket.state
            && *since < as_of
        {
            let held = std::mem::take(held);
            self.socket.state = State::Trusted;
            self.socket.backoff = Backoff::default();
            self.apply_events(held);
        }
    }

    pub(super) fn listener_report(&self) -> EventListener {
        let (mode, status) = match self.socket.state {
            _ if !self.config.sync_mode.pulls() => ("disabled", "disabled"),
            _ if !self.uses_socket() => ("poll", "polling"),
            State::Open { .. } | State::Trusted => ("websocket", "listening"),
            _ if self.socket.backoff.failures() == 0 => ("websocket", "connecting"),
            _ => ("websocket", "reconnecting"),
        };
        EventListener {
            mode: mode.into(),
            status: status.into(),
            heartbeat_at: self.rounds.last_attempt_at,
            last_connected_at: self.socket.last_connected_at,
        }
    }
}
