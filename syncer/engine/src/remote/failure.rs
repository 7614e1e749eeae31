//! Why a call failed, sorted by what can be done about it.

use std::time::Duration;

use relayfile_state::Code;

use crate::request::{Outcome, Verdict};

pub const BREAKS_SCHEMA: &str = "schema_validation_failed";

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub status: Option<u16>,
    /// The service's error code.
    pub code: Option<String>,
    /// One line for people: the cause, the service's own sentence and the remedy. Never a token.
    pub message: String,
    pub retry_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// 401, even after the credentials were reread or refreshed.
    Unauthorized,
    Forbidden,
    /// The service itself said that there is no such file. A proxy's 404 is not this.
    NotFound,
    /// A precondition failed.
    Conflict,
    /// 413 for one file on its own, or a reply past our own limit.
    TooLarge,
    /// The feed's cursor, or a listing's, is no longer known.
    CursorExpired,
    /// The route is not served at this address.
    Unsupported,
    /// Any other refusal that a repeat would meet again.
    Rejected,
    /// 429.
    Throttled,
    /// 5xx.
    Unavailable,
    Unreachable,
    /// Our own time limit passed with nothing arriving.
    Deadline,
    /// The reply was cut, empty, not JSON or wrongly hashed.
    Malformed,
    /// The local file changed while it was being sent, so nothing was stored.
    Changed,
}

impl FailureKind {
    pub fn code(self) -> Code {
        use FailureKind::*;
        match self {
            Unauthorized => Code::Unauthorized,
            Forbidden => Code::Forbidden,
            Throttled | Unavailable | Unreachable | Deadline | Malformed => Code::Offline,
            Conflict => Code::Conflict,
            Changed => Code::Unfinished,
            NotFound | TooLarge | CursorExpired | Unsupported | Rejected => Code::Rejected,
        }
    }
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, status: None, code: None, message: message.into(), retry_after: None }
    }

    /// For a reply of the wrong shape, which a sound client never gives.
    pub fn mismatched() -> Self {
        Self::new(FailureKind::Malformed, "the service answered another question than was asked")
    }

    /// How a goal ends that cannot do without the call.
    pub fn verdict(&self) -> Verdict {
        match self.kind {
            FailureKind::Unauthorized | FailureKind::Forbidden => Verdict::Denied,
            _ if self.is_transient() => Verdict::Unfinished,
            _ => Verdict::Failed,
        }
    }

    pub fn outcome(&self, message: String) -> Outcome {
        Outcome::new(self.verdict(), message).because(self.kind.code())
    }

    /// The service's own brake against a burst of deletes, which each refused try prolongs.
    pub fn brakes_deletes(&self) -> bool {
        self.code.as_deref() == Some("delete_storm_rejected")
    }

    /// Whether a provider's schema refused the bytes, so that only others can succeed.
    pub fn breaks_schema(&self) -> bool {
        self.kind == FailureKind::Rejected && self.code.as_deref() == Some(BREAKS_SCHEMA)
    }

    /// Whether the same call may succeed later with nothing else changed.
    pub fn is_transient(&self) -> bool {
        self.kind.code() == Code::Offline
    }

    /// Whether a call about another path may well succeed.
    pub fn concerns_the_path(&self) -> bool {
        use FailureKind::*;
        matches!(self.kind, Forbidden | NotFound | Conflict | TooLarge | Rejected | Changed)
    }
}
