//! Bulk and single reads, of files that are wanted and of rows that need confirming.

use crate::engine::{
    Effect, Engine, Tick,
    agenda::{Problem, ProblemKind, Way},
    calls::{Job, Lane, failure_of},
    consider::News,
};
use crate::remote::{
    BULK_READ_PATH_BYTES, BULK_READ_PATHS, Call, Failure, FailureKind, Fetched, Reply,
};
use relayfile_state::{RelPath, row::Remote};
use std::{ops::Bound, time::Duration};

/// Replies are held whole, so these bound memory. A larger file travels alone.
const BATCH_BYTES: u64 = 1 << 20;
const BYTES_IN_FLIGHT: u64 = 16 << 20;
/// How long a 404 means "not readable yet", for a file that was announced and one only listed.
const ANNOUNCED_PATIENCE: Duration = Duration::from_secs(300);
const LISTED_PATIENCE: Duration = Duration::from_secs(10);

impl Engine {
    pub(super) fn start_read(&mut self, lane: Lane) -> bool {
        let size = |engine: &Self, path: &RelPath| {
            engine.table.row(path).remote.version().map_or(0, |version| version.size)
        };
        let flying =
            self.agenda.reading.iter().map(|path| size(self, path)).fold(0, u64::saturating_add);
        let most = match self.hydration.bulk_read {
            Some(false) => 1,
            // One call finds out whether the route is served.
            None if self
                .calls
                .jobs()
                .any(|job| matches!(job, Job::Read(paths) if paths.len() > 1)) =>
            {
                1
            }
            _ => BULK_READ_PATHS,
        };
        let most = if lane == Lane::Bulk { most.min(self.allowance()) } else { most };
        let (mut paths, mut remote_paths, mut bytes) = (Vec::new(), Vec::<String>::new(), 0u64);
        while paths.len() < most
            && let Some(path) = self.next_wanted(lane)
        {
            let remote_path = self.names.remote(&path);
            let troubled =
                self.agenda.retry(&path, Way::In).is_some_and(|retry| retry.backoff.failures() > 1);
            let alone = troubled || self.hydration.solitary.contains(&path);
            bytes = bytes.saturating_add(size(self, &path));
            let fits = if paths.is_empty() {
                flying == 0
                    || flying.saturating_add(bytes) <= BYTES_IN_FLIGHT
                    || (alone && lane == Lane::Demand)
            } else {
                let names = remote_paths.iter().map(String::len).sum::<usize>() + remote_path.len();
                !alone && bytes <= BATCH_BYTES && names <= BULK_READ_PATH_BYTES
            };
            if !fits {
                break;
            }
            self.agenda.wanted.remove(&path);
            self.agenda.reading.insert(path.clone());
            paths.push(path);
            remote_paths.push(remote_path);
            if alone {
                break;
            }
        }
        let call = match remote_paths.len() {
            0 => return false,
            1 => Call::Read { path: remote_paths.remove(0) },
            _ => Call::BulkRead { paths: remote_paths },
        };
        self.call(lane, Job::Read(paths), call);
        true
    }

    fn next_wanted(&mut self, lane: Lane) -> Option<RelPath> {
        while let Some(path) = self.hydration.front.front() {
            if self.agenda.wanted.contains(path) {
                return Some(path.clone());
            }
            self.hydration.front.pop_front();
        }
        let mut path = self.agenda.wanted.first().filter(|_| lane == Lane::Bulk)?;
        while let Some(dir) = self.hydration.export_over(path, self.now.instant) {
            if dir.is_root() {
                return None;
            }
            path = self.agenda.wanted.range((dir.past(), Bound::Unbounded)).next()?;
        }
        Some(path.clone())
    }

    pub(in crate::engine) fn on_read(
        &mut self,
        paths: Vec<RelPath>,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let bulk = paths.len() > 1;
        if reply.as_ref().is_err_and(|failure| failure.kind == FailureKind::Throttled) {
            // So it is not exports that the service objects to, and they take the fewest calls.
            self.hydration.export_throttles = 0;
        }
        for path in &paths {
            self.agenda.reading.remove(path);
        }
        let items = match reply {
            Ok(Reply::Files(items)) if items.len() == paths.len() => {
                self.hydration.bulk_read = self.hydration.bulk_read.or(bulk.then_some(true));
                items
            }
            other => match failure_of(other) {
                failure
                    if !bulk
                        || failure.is_transient()
                        || failure.kind == FailureKind::Unauthorized =>
                {
                    vec![Err(failure); paths.len()]
                }
                failure => {
                    match failure.kind {
                        FailureKind::Unsupported | FailureKind::NotFound => {
                            self.hydration.bulk_read = Some(false)
                        }
                        _ => self.hydration.solitary.extend(paths.iter().cloned()),
                    }
                    return self.consider_all(paths);
                }
            },
        };
        for (path, item) in paths.iter().zip(items) {
            let news = match item.and_then(|file| self.check_against_listing(&file).map(|()| file))
            {
                Ok(Fetched { version, bytes, .. }) => {
                    let (revision, hash) = (version.revision.clone(), version.hash);
                    let looked =
                        self.observe_reply(path, Remote::File(version), Some(revision), sent);
                    News::new(hash, Some(bytes), looked)
                }
                Err(failure) => News::new(None, None, self.on_read_failure(path, sent, &failure)),
            };
            self.consider_with(path, news);
        }
    }

    /// Returns whether the failure is an answer: there is no such file.
    fn on_read_failure(&mut self, path: &RelPath, sent: Tick, failure: &Failure) -> bool {
        match failure.kind {
            FailureKind::NotFound if self.table.row(path).remote.version().is_none() => {
                self.note_progress();
                return self.observe_reply(path, Remote::Absent, None, sent);
            }
            FailureKind::NotFound => self.on_missing(path),
            FailureKind::Forbidden => {
                let (remote_path, reason) = (self.names.remote(path), failure.to_string());
                self.effects.push(Effect::Denied {
                    action: "READ_DENIED",
                    remote_path,
                    reason: reason.clone(),
                });
                self.refuse(path, Way::In, Problem::new(ProblemKind::ReadDenied, reason));
            }
            FailureKind::TooLarge | FailureKind::Rejected => {
                self.refuse(
                    path,
                    Way::In,
                    Problem::new(ProblemKind::Unplaceable, failure.to_string()),
                );
            }
            _ => {
                self.retry_later(path, Way::In);
                self.report_failure(failure);
            }
        }
        false
    }

    /// A file that should be there is not. Either its deletion is still to be announced, or it was
    /// announced before it became readable.
    fn on_missing(&mut self, path: &RelPath) {
        let patience = if self.trails.contains_key(path) || self.table.sight(path).ahead == 0 {
            ANNOUNCED_PATIENCE
        } else {
            LISTED_PATIENCE
        };
        if self
            .agenda
            .retry(path, Way::In)
            .is_some_and(|retry| self.now.instant >= retry.first + patience)
        {
            let reason = "the service names this file, but answers 404 when it is read";
            return self.refuse(path, Way::In, Problem::new(ProblemKind::Unplaceable, reason));
        }
        self.retry_later(path, Way::In);
        self.feed.want();
    }
}
