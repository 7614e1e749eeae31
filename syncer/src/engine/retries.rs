//! What a failure means for one path: another try soon, or a refusal that parks it.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use relayfile_state::{RelPath, row::Local};

use super::{
    Effect, Engine,
    agenda::{Problem, ProblemKind, Standing, Way},
};
use crate::remote::{Failure, FailureKind};

/// A refusal is not retried in a loop, but it needs no restart to clear either.
const REFUSAL_REST: Duration = Duration::from_secs(60);

impl Engine {
    /// How the path stands while it waits out a failure in that direction.
    pub(super) fn backing_off(&mut self, path: &RelPath, way: Way) -> Option<Standing> {
        let retry = self.agenda.retry(path, way)?;
        let due = retry.backoff.pending(self.now.instant)?;
        let standing = retry.problem.clone().map_or(Standing::Until(due), Standing::Parked);
        self.agenda.wake_at(path, due);
        Some(standing)
    }

    pub(super) fn retry_later(&mut self, path: &RelPath, way: Way) {
        let retry = self.agenda.retry_mut(path, way, self.now.instant);
        retry.problem = None;
        retry.backoff.fail(self.now.instant, &mut self.rng);
    }

    /// Parks the path, to be tried again slowly.
    pub(super) fn refuse(&mut self, path: &RelPath, way: Way, problem: Problem) {
        let due = self.after(REFUSAL_REST);
        let retry = self.agenda.retry_mut(path, way, self.now.instant);
        if retry.problem.as_ref().is_none_or(|known| known.kind != problem.kind) {
            tracing::warn!("{path} is left as it is: {}", problem.reason);
        }
        retry.problem = Some(problem);
        retry.backoff.reschedule(Some(due));
    }

    /// The service would not read or write the path, in a way that says nothing of what it holds there.
    pub(super) fn on_path_failure(&mut self, path: &RelPath, way: Way, failure: &Failure) {
        let (action, denied, rejected) = match way {
            Way::In => ("READ_DENIED", ProblemKind::ReadDenied, ProblemKind::Unplaceable),
            Way::Out => ("WRITE_DENIED", ProblemKind::WriteDenied, ProblemKind::Unsendable),
        };
        let reason = failure.to_string();
        match failure.kind {
            FailureKind::Forbidden => {
                self.refuse(path, way, Problem::new(denied, &reason));
                let remote_path = self.names.remote(path);
                self.effects.push(Effect::Denied { action, remote_path, reason });
            }
            FailureKind::TooLarge | FailureKind::Rejected => {
                self.refuse(path, way, Problem::new(rejected, reason));
            }
            _ => {
                self.retry_later(path, way);
                self.report_failure(failure);
            }
        }
    }

    /// A fault of the path parks it. A fault of the disk keeps it open, so that nothing claims to be done.
    pub(super) fn on_disk_error(&mut self, path: &RelPath, error: &io::Error) -> Standing {
        self.table.update(path, |_, sight| sight.hinted = true);
        if let Some(problem) = fault_of_path(error, self.table.row(path).local) {
            self.refuse(path, Way::In, problem);
        } else {
            self.retry_later(path, Way::In);
            self.hydration.wait_for_space(self.now.instant);
            self.report_disk_error(&format!("cannot sync {path}"), error);
        }
        self.backing_off(path, Way::In).unwrap_or(Standing::Again)
    }
}

/// Nothing, for an error that any other path would meet too.
fn fault_of_path(error: &io::Error, local: Local) -> Option<Problem> {
    let (kind, reason) = match error.kind() {
        ErrorKind::NotADirectory | ErrorKind::CrossesDevices => {
            (ProblemKind::Obstructed, format!("it cannot be reached on disk: {error}"))
        }
        ErrorKind::PermissionDenied
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::IsADirectory => match local {
            Local::Opaque => (
                ProblemKind::Unsendable,
                format!("it cannot be read: {error}; check its permissions"),
            ),
            _ => (
                ProblemKind::Unplaceable,
                format!("it cannot be written: {error}; check its directory"),
            ),
        },
        _ => return None,
    };
    Some(Problem::new(kind, reason))
}
