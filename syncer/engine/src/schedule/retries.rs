//! What a failure means for one path: another try soon, or a refusal that parks it.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    time::{Duration, Instant},
};

use relayfile_state::{
    RelPath,
    row::{Local, Revision},
};

use crate::{
    Effect,
    backoff::Backoff,
    clock::{Clock, Tick},
    names::Names,
    outlet::Outlet,
    problem::{Problem, ProblemKind},
    remote::{Failure, FailureKind},
};

/// A refusal is not retried in a loop, but it needs no restart to clear either.
pub const REFUSAL_REST: Duration = Duration::from_secs(60);
const TOO_LARGE_REST: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// From the service to the disk.
    In,
    Out,
}

/// A wait after a failure.
#[derive(Debug, Clone, PartialEq)]
pub struct Pause {
    pub until: Instant,
    /// Set for a refusal, which parks the path between tries.
    pub problem: Option<Problem>,
}

impl Pause {
    pub fn is_denial(&self) -> bool {
        self.problem.as_ref().is_some_and(Problem::is_denial)
    }
}

#[derive(Debug)]
struct Retry {
    backoff: Backoff,
    first: Instant,
    problem: Option<Problem>,
    /// The size at which the service found the file too large.
    too_large: Option<u64>,
    /// The revision that was too large to read.
    unreadable: Option<Revision>,
    /// When the service last answered 403.
    denied: Option<Tick>,
}

/// By [`Way`].
#[derive(Debug, Default)]
pub struct Retries([BTreeMap<RelPath, Retry>; 2]);

impl Retries {
    fn get(&self, path: &RelPath, way: Way) -> Option<&Retry> {
        self.0[way as usize].get(path)
    }

    fn entry(&mut self, path: &RelPath, way: Way, now: Instant) -> &mut Retry {
        let (backoff, problem, too_large, unreadable, denied) = Default::default();
        let fresh = Retry { backoff, first: now, problem, too_large, unreadable, denied };
        self.0[way as usize].entry(path.clone()).or_insert(fresh)
    }

    pub fn pause(&self, path: &RelPath, way: Way, now: Instant) -> Option<Pause> {
        let retry = self.get(path, way)?;
        Some(Pause { until: retry.backoff.pending(now)?, problem: retry.problem.clone() })
    }

    pub fn failures(&self, path: &RelPath, way: Way) -> u32 {
        self.get(path, way).map_or(0, |retry| retry.backoff.failures())
    }

    pub fn was_refused(&self, path: &RelPath, way: Way) -> bool {
        self.get(path, way).is_some_and(|retry| retry.problem.is_some())
    }

    pub fn read_denied_at(&self, path: &RelPath) -> Option<Tick> {
        self.get(path, Way::In)?.denied
    }

    pub fn failing_since(&self, path: &RelPath, way: Way) -> Option<Instant> {
        Some(self.get(path, way)?.first)
    }

    /// The first `free` failures in a row are tried again at once.
    pub fn fail(&mut self, path: &RelPath, way: Way, free: u32, clock: &mut Clock) {
        let retry = self.entry(path, way, clock.instant());
        retry.problem = None;
        clock.back_off(&mut retry.backoff);
        if retry.backoff.failures() <= free {
            retry.backoff.reschedule(None);
        }
    }

    /// Parks the path, to be tried again slowly.
    pub fn refuse(&mut self, path: &RelPath, way: Way, problem: Problem, clock: &Clock) {
        let retry = self.entry(path, way, clock.instant());
        if retry.problem.as_ref().is_none_or(|known| known.kind != problem.kind) {
            tracing::warn!("{path} is left as it is: {}", problem.reason);
        }
        retry.problem = Some(problem);
        retry.backoff.reschedule(Some(clock.after(REFUSAL_REST)));
    }

    pub fn forgive(&mut self, path: &RelPath, way: Way) {
        self.0[way as usize].remove(path);
    }

    /// The refusal was of the file's `size`, so that only a smaller file is worth the transfer.
    pub fn refuse_size(&mut self, path: &RelPath, size: u64, clock: &Clock) {
        let retry = self.entry(path, Way::Out, clock.instant());
        retry.too_large = Some(size);
        retry.backoff.reschedule(Some(clock.after(TOO_LARGE_REST)));
    }

    /// The refusal was of the size of this revision, which no other try would change.
    pub fn refuse_revision(&mut self, path: &RelPath, revision: Revision, clock: &Clock) {
        let retry = self.entry(path, Way::In, clock.instant());
        retry.unreadable = Some(revision);
        retry.backoff.reschedule(Some(clock.after(TOO_LARGE_REST)));
    }

    /// The service has `revision` now, which ends the refusal of any other.
    pub fn forgive_revision(&mut self, path: &RelPath, revision: Option<&Revision>) {
        let refused = self.get(path, Way::In).and_then(|retry| retry.unreadable.as_ref());
        if refused.is_some_and(|refused| Some(refused) != revision) {
            self.forgive(path, Way::In);
        }
    }

    /// The file has `size` other bytes now. That ends a refusal of the old ones, but no denial of the path.
    pub fn forgive_bytes(&mut self, path: &RelPath, size: u64) {
        let is_moot = |retry: &Retry| {
            retry.problem.as_ref().is_some_and(|problem| problem.kind == ProblemKind::Unsendable)
                && retry.too_large.is_none_or(|refused| size < refused)
        };
        if self.get(path, Way::Out).is_some_and(is_moot) {
            self.forgive(path, Way::Out);
        }
    }

    /// The service would not read or write the path, in a way that says nothing of what it holds there.
    pub fn on_failure(
        &mut self,
        (path, way): (&RelPath, Way),
        failure: &Failure,
        names: &Names,
        clock: &mut Clock,
        outlet: &mut Outlet,
    ) {
        let (action, denied, rejected) = match way {
            Way::In => ("READ_DENIED", ProblemKind::ReadDenied, ProblemKind::Unplaceable),
            Way::Out => ("WRITE_DENIED", ProblemKind::WriteDenied, ProblemKind::Unsendable),
        };
        let reason = failure.to_string();
        match failure.kind {
            FailureKind::Forbidden => {
                self.refuse(path, way, Problem::new(denied, &reason), clock);
                self.entry(path, way, clock.instant()).denied = Some(clock.tick());
                outlet.emit(Effect::Denied { action, remote_path: names.remote(path), reason });
            }
            FailureKind::TooLarge | FailureKind::Rejected => {
                self.refuse(path, way, Problem::new(rejected, reason), clock);
            }
            _ => {
                self.fail(path, way, 0, clock);
                outlet.report_failure(failure);
            }
        }
    }

    /// The paths whose last failure was no refusal.
    pub fn failing(&self) -> impl Iterator<Item = &RelPath> {
        self.0.iter().flatten().filter(|(_, retry)| retry.problem.is_none()).map(|(path, _)| path)
    }

    /// Makes every try due that could end otherwise, and returns their paths.
    pub fn expedite(&mut self) -> impl Iterator<Item = &RelPath> {
        let retries = self.0.iter_mut().flatten().filter(|(_, it)| it.unreadable.is_none());
        retries.for_each(|(_, retry)| retry.backoff.reschedule(None));
        self.0.iter().flat_map(BTreeMap::keys)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(BTreeMap::len).sum()
    }
}

/// Nothing, for an error that may pass, or that any other path would meet too.
pub fn fault_of_path(error: &io::Error, local: Local) -> Option<Problem> {
    use ErrorKind::*;
    let (kind, reason) = match error.kind() {
        NotADirectory | CrossesDevices => {
            (ProblemKind::Obstructed, format!("it cannot be reached on disk: {error}"))
        }
        PermissionDenied | InvalidFilename | InvalidInput | IsADirectory
            if local == Local::Opaque =>
        {
            (ProblemKind::Unsendable, format!("it cannot be read: {error}; check its permissions"))
        }
        InvalidFilename | IsADirectory => {
            (ProblemKind::Unplaceable, format!("it cannot be written: {error}; rename it"))
        }
        PermissionDenied | InvalidInput => (
            ProblemKind::DiskRefused,
            format!(
                "it cannot be written: {error}; check its directory, and run `relayfile-mount doctor`"
            ),
        ),
        _ => return None,
    };
    Some(Problem::new(kind, reason))
}
