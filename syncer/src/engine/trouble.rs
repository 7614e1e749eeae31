//! The last thing that went wrong: said once when it happens, and shown for as long as it lasts.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use relayfile_state::report::{ErrorKind, LastError};

use super::Engine;
use crate::remote::{Failure, FailureKind};

/// A failure of one kind is logged no more often than this.
const LOG_GAP: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Trouble {
    pub last: Option<LastError>,
    /// The run is ending unfinished, so its last error stays for whoever reads the state next.
    gave_up: bool,
    /// By kind of failure and status; local errors have neither.
    logged_at: BTreeMap<(Option<u8>, Option<u16>), Instant>,
}

impl Trouble {
    /// For the end of a sentence about something that has not happened yet.
    pub fn postscript(&self) -> String {
        self.last
            .as_ref()
            .map(|error| format!("; last error: {}", error.message))
            .unwrap_or_default()
    }
}

impl Engine {
    pub(super) fn report_failure(&mut self, failure: &Failure) {
        let kind = if failure.is_transient() { ErrorKind::Offline } else { ErrorKind::Http };
        let (status_code, code, message) =
            (failure.status, failure.code.clone(), failure.message.clone());
        self.record_error(
            Some(failure.kind),
            LastError { kind, status_code, code, message, at: self.now.wall },
        );
        if failure.kind == FailureKind::Unauthorized {
            self.refuse_goals(failure);
        }
    }

    pub(super) fn report_disk_error(&mut self, what: &str, error: &io::Error) {
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some space, and it carries on by itself"
            }
            _ => "it is tried again",
        };
        self.report_local_error(format!(
            "{what} in {}: {error}; {remedy}",
            self.config.local_dir.display()
        ));
    }

    pub(super) fn report_local_error(&mut self, message: String) {
        self.record_error(
            None,
            LastError {
                kind: ErrorKind::Error,
                status_code: None,
                code: None,
                message,
                at: self.now.wall,
            },
        );
    }

    /// A daemon carries on past a caller's deadline. A single run ends, and its state must say why.
    pub(super) fn report_deadline(&mut self, message: &str) {
        if !self.config.live {
            self.trouble.gave_up = true;
            self.trouble.last.get_or_insert(LastError {
                kind: ErrorKind::Error,
                status_code: None,
                code: None,
                message: message.into(),
                at: self.now.wall,
            });
        }
    }

    fn record_error(&mut self, kind: Option<FailureKind>, error: LastError) {
        let (now, key) = (self.now.instant, (kind.map(|kind| kind as u8), error.status_code));
        if self.trouble.logged_at.get(&key).is_none_or(|at| now >= *at + LOG_GAP) {
            self.trouble.logged_at.insert(key, now);
            tracing::warn!("{}", error.message);
        }
        self.trouble.last = Some(error);
    }

    pub(super) fn forget_past_trouble(&mut self) {
        let failing = || {
            self.feed.is_failing()
                || self.listing.is_failing()
                || self.checkpoint.is_failing()
                || self.agenda.is_failing()
                || self.displaced.is_stuck()
        };
        if self.trouble.last.is_some() && !self.trouble.gave_up && !failing() {
            self.trouble.last = None;
        }
    }
}
