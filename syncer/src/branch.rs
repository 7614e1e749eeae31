//! Branches: reviews whose changes are kept on the service, in forks that are never committed.
//!
//! `registry` finds a branch's fork by its name, and `shelf` reads and writes the `envelope` that a fork
//! holds for each changed path. `step` says what to do where this mirror and the fork differ, from what
//! the two last agreed on, which is in `memory`. A `session` reaches a goal by `lookup`s and `exchange`s,
//! and `archive` keeps what a publication changed. All reach the outside only through a `host`.

pub(crate) mod archive;
pub(crate) mod envelope;
mod exchange;
mod host;
mod lookup;
mod memory;
mod packing;
mod registry;
mod roster;
mod session;
mod shelf;
pub(crate) mod step;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jiff::Timestamp;
use relayfile_state::report::{Bootstrap, BranchReport, Report, Status};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use self::memory::Memory;
pub use self::{
    archive::deliver,
    host::{Host, Service},
    memory::FILE as MEMORY_FILE,
    registry::Registry,
    roster::{discard, summaries},
    session::Session,
};
pub use crate::remote::is_branch_name;
use crate::{
    remote::{Failure, FailureKind},
    request::Outcome,
};

/// Of a record and of an envelope.
const FORMAT: u32 = 1;
/// Each race that another sandbox on the branch wins costs one.
const ROUNDS: usize = 16;

/// What `branches` says of one.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub name: String,
    pub agent: String,
    /// When it was begun, or last published.
    pub time: Timestamp,
    pub paths: usize,
    pub state: State,
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Open,
    Published,
    /// Its fork has expired, or the service has lost it.
    Lost,
}

/// The branch that a mirror is on.
#[derive(Default)]
pub struct Branch {
    pub name: String,
    /// Held across each round.
    memory: Mutex<Memory>,
    /// What [`Memory::status`] was when it was last saved, for those who cannot wait for a round.
    status: parking_lot::Mutex<(bool, Option<Timestamp>)>,
    /// The engine's count of changes, and what that was when all of them were last stored.
    pub reviews: watch::Sender<u64>,
    stored: AtomicU64,
    /// How many goals have been asked for.
    asks: AtomicU64,
}

impl Branch {
    pub fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    /// Takes up what an earlier run agreed on, unless the engine has had to start anew. Returns what
    /// [`MEMORY_FILE`] must hold before the engine begins, if that is not `json`.
    pub fn recall(&self, json: &[u8], is_bootstrapped: bool) -> Result<Option<Vec<u8>>, String> {
        let recalled = Memory::recall(json, &self.name, is_bootstrapped)?;
        let is_new = recalled.is_none();
        let mut memory = self.memory.blocking_lock();
        *memory = recalled.unwrap_or_else(|| Memory::new(&self.name));
        *self.status.lock() = memory.status();
        Ok(is_new.then(|| memory.to_json()))
    }

    /// Whether the disk has had the branch's changes, so that the mirror may be called ready.
    pub fn is_loaded(&self) -> bool {
        self.status.lock().0
    }

    fn report(&self) -> BranchReport {
        BranchReport { name: self.name.clone(), expires_at: self.status.lock().1 }
    }

    /// How many changes it had at the last look, those that this token may not read included.
    pub async fn changes(&self) -> usize {
        shelf::count_changes(&self.memory.lock().await.markers)
    }

    pub fn amend(&self, report: &mut Report) {
        report.branch = Some(self.report());
        if *self.reviews.borrow() > self.stored.load(Relaxed) {
            report.pending_writeback += 1;
            report.states.has_pending_writeback = true;
            if report.status == Status::Ready {
                report.status = Status::WritebackPending;
            }
        }
        if report.is_ready() && !self.is_loaded() {
            let reason = Some(format!("the changes of branch {} are yet to arrive", self.name));
            let (files_synced, phase) = (report.tracked_files, Status::Bootstrapping);
            report.bootstrap =
                Some(Bootstrap { phase, files_synced, reason, ..Default::default() });
            (report.status, report.last_successful_reconcile_at) = (phase, None);
        }
    }
}

pub(crate) fn outcome_of(failure: Failure) -> Outcome {
    failure.outcome(failure.to_string())
}

/// A failure that no repeat will cure.
fn refusal(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Rejected, message)
}

/// Parses one of our formats, which `what` names for a message.
fn parse<T: serde::de::DeserializeOwned>(json: &[u8], what: &str) -> Result<T, Failure> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    match serde_json::from_slice(json) {
        Ok(Versioned { format }) if format > FORMAT => {
            Err(refusal(format!("{what} was written by a newer relayfile-mount; run that one")))
        }
        _ => serde_json::from_slice(json).map_err(|_| damaged(what)),
    }
}

fn damaged(what: &str) -> Failure {
    refusal(format!("{what} is damaged; `relayfile-mount discard` drops its branch"))
}
