//! One mirror's state machine.
//!
//! The engine is told what happened, looks at the disk, and says what to ask of the service. It has
//! no thread, socket or clock of its own, so a simulation can decide the order of everything. Every
//! report about a path ends in [`Engine::consider`], which plans from the row and takes one step.
//!
//! | Job | Modules |
//! |---|---|
//! | Learning the remote side | `feed`, `socket`, `listing`, `hydrate`; `observe` picks the newest report |
//! | Learning the local side | `scan` |
//! | Deciding | `table` holds the rows, `case` and `consider` plan, `agenda` and `retries` say what waits |
//! | Changing the disk | `place`, `displaced`, `conflicts`, `refusals`, `base` |
//! | Changing the service | `send`, `doubt`, `renames`, `write`; `deletes` guards both directions |
//! | Lasting | `checkpoint`, `recover`, `rights` |
//! | Answering | `rounds`, `readiness`, `verdicts`, `report`, `explain`, `trouble`; `gaps` for FUSE |

mod agenda;
mod base;
mod calls;
mod case;
mod checkpoint;
mod conflicts;
mod consider;
mod deletes;
mod displaced;
mod doubt;
mod explain;
mod feed;
mod gaps;
mod hydrate;
mod listing;
mod names;
mod observe;
mod place;
mod readiness;
mod recover;
mod refusals;
mod renames;
mod report;
mod retries;
mod rights;
mod rounds;
mod scan;
mod send;
mod socket;
mod table;
mod trouble;
mod verdicts;
mod write;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{Hash, RelPath, index::Batch, journal::Note, meta::Meta, report::Counters};
use tokio::sync::oneshot;

pub use self::{calls::CallId, recover::Past, socket::SocketNews};
pub(crate) use self::{
    gaps::is_lazy,
    names::{LEADS_OUTSIDE, Names, link_stays_inside},
};
use crate::{
    config::{Config, Face},
    local::{Disk, Rules},
    remote::{Call, Features, Grants, Stored},
    request::{Conflict, Outcome},
};

/// Orders what the engine sees and does. It stands in for revisions, which have no order.
type Tick = u64;

#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

/// What the engine stores outside the mirror.
pub trait Ledger {
    /// Must outlive the process once this returns.
    fn note(&mut self, note: &Note);
    /// Advances the directory's identity, flushes the batch's files and commits, in that order and in
    /// the background, until it succeeds. [`Engine::on_commit`] hears of each try.
    fn commit(&mut self, batch: Batch);
    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>);
    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>>;
    /// Whether the directory has lost its identity since this was last asked.
    fn was_uprooted(&mut self) -> bool;
}

#[derive(Debug)]
pub enum Effect {
    /// To be answered by [`Engine::on_reply`], exactly once.
    Call {
        id: CallId,
        call: Call,
        urgent: bool,
    },
    /// To be answered by [`Engine::on_socket`], until it is told `Closed`.
    Listen {
        cursor: Option<String>,
    },
    /// To be sent once the current report is published.
    Answer(oneshot::Sender<Outcome>, Outcome),
    /// For the FUSE face, whose caches must forget this path.
    Changed(RelPath),
    /// The service has stored a write, or with an empty `key` a delete.
    Delivered {
        remote_path: String,
        hash: Hash,
        key: String,
        stored: Stored,
    },
    Denied {
        action: &'static str,
        remote_path: String,
        reason: String,
    },
}

pub struct Engine {
    config: Config,
    disk: Box<dyn Disk>,
    ledger: Box<dyn Ledger>,
    rules: Rules,
    grants: Arc<Grants>,
    /// Missing until the service has been asked once.
    features: Option<Features>,

    now: Now,
    clock: Tick,
    rng: fastrand::Rng,
    effects: Vec<Effect>,

    meta: Meta,
    table: table::Table,
    names: names::Names,
    trails: BTreeMap<RelPath, observe::Trail>,

    agenda: agenda::Agenda,
    calls: calls::Calls,
    feed: feed::Feed,
    socket: socket::Socket,
    listing: listing::Listing,
    hydration: hydrate::Hydration,
    scans: scan::Scans,
    deletes: deletes::Deletes,
    renames: renames::Renames,
    /// Since when a replacement has been waiting for each file's writer.
    writers: BTreeMap<RelPath, Instant>,
    displaced: displaced::DisplacedFiles,
    conflicts: BTreeSet<Conflict>,
    /// Bytes that a schema refused, until they are set aside.
    invalid: BTreeMap<RelPath, Hash>,
    gaps: gaps::Gaps,
    checkpoint: checkpoint::Checkpoint,
    readiness: readiness::Readiness,
    rounds: rounds::Rounds,
    trouble: trouble::Trouble,

    counters: Counters,
    /// Rises whenever work advances, and at no other time.
    progress: u64,
    progressed_at: Instant,
}

impl Engine {
    /// Call before telling the engine anything.
    pub fn set_time(&mut self, now: Now) {
        self.now = now;
    }

    /// Does whatever is due, and returns what the outside must do. Call after telling it something,
    /// and at [`Engine::next_wake`].
    pub fn advance(&mut self) -> Vec<Effect> {
        while let Some(path) = self.agenda.pop_due(self.now.instant) {
            self.wake(&path);
        }
        self.run_scans();
        self.review_deletes();
        self.inspect_displaced();
        self.serve_waiters();
        self.advance_readiness();
        self.advance_rounds();

        self.ask_features();
        self.follow_feed();
        self.keep_listening();
        self.start_sends();
        self.start_listing();
        self.start_fetches();

        self.checkpoint_if_due();
        self.forget_past_trouble();
        std::mem::take(&mut self.effects)
    }

    pub fn next_wake(&self) -> Option<Instant> {
        let now = self.now.instant;
        [
            self.agenda.next_due(),
            self.scans.next_due(now),
            self.deletes.next_due(now),
            self.displaced.next_due(),
            self.calls.next_due(now),
            self.feed.next_due(now),
            self.socket.next_due(now),
            self.listing.next_due(now),
            self.gaps.next_due(now),
            self.hydration.next_due(now),
            self.checkpoint.next_due(),
            self.next_round_due(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Work has advanced, if only by part of a long transfer.
    pub fn note_progress(&mut self) {
        self.progress += 1;
        self.progressed_at = self.now.instant;
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }

    fn tick(&mut self) -> Tick {
        self.clock += 1;
        self.clock
    }

    fn after(&self, wait: Duration) -> Instant {
        later(self.now.instant, wait)
    }

    fn changed(&mut self, path: &RelPath) {
        if self.config.face == Face::Fuse {
            self.effects.push(Effect::Changed(path.clone()));
        }
    }

    /// Tries everything that is waiting out a failure now, because somebody is asking.
    fn expedite(&mut self) {
        self.calls.wake_lanes();
        self.feed.expedite();
        self.listing.expedite();
        for path in self.agenda.expedite() {
            self.consider(&path);
        }
    }
}

/// Durations come from the command line, where one may be too long to add to an instant.
fn later(instant: Instant, wait: Duration) -> Instant {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    instant + wait.min(YEAR)
}
