//! Operations: the service's record of handing a stored write to its provider, asked for or announced.
//!
//! Their text has passed [`quote`], and so is fit for a log.

use std::sync::Arc;

use parking_lot::Mutex;
use relayfile_state::row::Revision;
use serde::Deserialize;

use super::{authors::Authors, refusal::quote};

const FAILED_STATUSES: [&str; 4] = ["failed", "dead_lettered", "canceled", "quarantined"];

/// Any field but the status may be left out.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub op_id: Option<String>,
    pub path: Option<String>,
    pub revision: Option<Revision>,
    /// An event has it in its type: `writeback.failed`.
    #[serde(default)]
    pub status: String,
    pub last_error: Option<String>,
    /// That of the request which caused it.
    pub correlation_id: Option<String>,
}

impl Operation {
    pub fn has_succeeded(&self) -> bool {
        self.status == "succeeded"
    }

    pub fn has_failed(&self) -> bool {
        FAILED_STATUSES.contains(&self.status.as_str())
    }

    pub(crate) fn quoted(self, secret: &str) -> Self {
        let last_error = self.last_error.map(|text| quote(&text, secret));
        Self { status: quote(&self.status, secret), last_error, ..self }
    }

    fn announced_by(event: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Announcement {
            #[serde(rename = "type")]
            kind: String,
            #[serde(flatten)]
            operation: Operation,
        }
        let Announcement { kind, operation } = serde_json::from_slice(event).ok()?;
        let status = kind.strip_prefix("writeback.")?.to_owned();
        // No token is at hand to take out of the reason, which asking for the operation brings anyway.
        Some(Self { status, last_error: None, ..operation }.quoted(""))
    }
}

/// The workspace's operations, newest first.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operations {
    pub items: Vec<Operation>,
    pub next_cursor: Option<String>,
}

/// Returns whether it wants to hear more. It must not block.
type Listener = Box<dyn Fn(Arc<Operation>) -> bool + Send>;

/// Whoever wants to hear of the `writeback.*` events that pass by, in the feed or on a socket.
#[derive(Clone, Default)]
pub struct Listeners {
    of_operations: Arc<Mutex<Vec<Listener>>>,
    pub authors: Arc<Authors>,
}

impl Listeners {
    pub fn add(&self, listener: Listener) {
        self.of_operations.lock().push(listener);
    }

    pub fn overhear(&self, event: &[u8]) {
        if let Some(operation) = Operation::announced_by(event).map(Arc::new) {
            self.of_operations.lock().retain(|listener| listener(operation.clone()));
        }
    }
}
