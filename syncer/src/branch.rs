//! Branches: reviews whose changes are kept on the service, in forks that are never committed.
//!
//! `registry` finds a branch's fork by its name, and `shelf` reads and writes the `envelope` that a fork
//! holds for each changed path. `step` says what to do where this mirror and the fork differ, from what
//! the two last agreed on, which is in `memory`. The mirror carries that out.

pub(crate) mod envelope;
pub(crate) mod memory;
pub(crate) mod registry;
pub(crate) mod shelf;
pub(crate) mod step;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use jiff::Timestamp;
use relayfile_state::{
    ownership::RelayDir,
    report::{Bootstrap, BranchReport, Report, Status},
};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use self::memory::Memory;
pub use crate::remote::is_branch_name;
use crate::remote::{Failure, FailureKind};

/// Of a record and of an envelope.
const FORMAT: u32 = 1;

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
pub(crate) struct Branch {
    pub name: String,
    pub relay: RelayDir,
    pub memory: Mutex<Memory>,
    /// Whether the disk has had the branch's changes, so that the mirror may be called ready.
    pub is_loaded: AtomicBool,
    pub expires_at: parking_lot::Mutex<Option<Timestamp>>,
    /// The engine's count of changes, and what that was when all of them were last stored.
    pub reviews: watch::Sender<u64>,
    pub stored: AtomicU64,
}

impl Branch {
    pub fn new(name: String, relay: RelayDir) -> Self {
        let (memory, is_loaded, expires_at, reviews, stored) = Default::default();
        Self { name, relay, memory, is_loaded, expires_at, reviews, stored }
    }

    /// Takes up what an earlier run agreed on, unless the engine has had to start anew. Blocks.
    pub fn recall(&self, is_bootstrapped: bool) -> Result<(), String> {
        let memory = Memory::recall(&self.relay, &self.name, is_bootstrapped)?;
        self.is_loaded.store(memory.is_loaded, Relaxed);
        *self.expires_at.lock() = memory.record.as_ref().map(|it| it.fork.expires_at);
        *self.memory.blocking_lock() = memory;
        Ok(())
    }

    pub fn amend(&self, report: &mut Report) {
        let expires_at = *self.expires_at.lock();
        report.branch = Some(BranchReport { name: self.name.clone(), expires_at });
        if *self.reviews.borrow() > self.stored.load(Relaxed) {
            report.pending_writeback += 1;
            report.states.has_pending_writeback = true;
            if report.status == Status::Ready {
                report.status = Status::WritebackPending;
            }
        }
        if report.is_ready() && !self.is_loaded.load(Relaxed) {
            let reason = Some(format!("the changes of branch {} are yet to arrive", self.name));
            let (files_synced, phase) = (report.tracked_files, Status::Bootstrapping);
            report.bootstrap =
                Some(Bootstrap { phase, files_synced, reason, ..Default::default() });
            (report.status, report.last_successful_reconcile_at) = (phase, None);
        }
    }
}

/// A failure that no repeat will cure.
pub(crate) fn refusal(message: impl Into<String>) -> Failure {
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
