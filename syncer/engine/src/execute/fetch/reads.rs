//! Bulk and single reads, of files that are wanted and of rows that need confirming.

use std::{ops::Bound, time::Duration};

use relayfile_state::{RelPath, row::Remote};

use super::Fetching;
use crate::{
    clock::Tick,
    paths::Origin,
    problem::{Problem, ProblemKind},
    remote::{BULK_READ_PATH_BYTES, BULK_READ_PATHS, Call, Failure, FailureKind, Fetched, Reply},
    schedule::{
        agenda::{Gate, News, Queue},
        calls::{Job, Lane, failure_of},
        retries::Way,
    },
};

/// Replies are held whole, so these bound memory. A larger file travels alone.
const BATCH_BYTES: u64 = 1 << 20;
const BYTES_IN_FLIGHT: u64 = 16 << 20;
/// How long a 404 means "not readable yet", for a file that was announced and one only listed.
const ANNOUNCED_PATIENCE: Duration = Duration::from_secs(300);
const LISTED_PATIENCE: Duration = Duration::from_secs(10);

/// The paths of one read.
#[derive(Default)]
struct Batch {
    paths: Vec<RelPath>,
    remote_paths: Vec<String>,
    bytes: u64,
}

impl Batch {
    fn has_room_for(&self, remote_path: &str, size: u64) -> bool {
        let names: usize = self.remote_paths.iter().map(String::len).sum();
        self.bytes.saturating_add(size) <= BATCH_BYTES
            && names + remote_path.len() <= BULK_READ_PATH_BYTES
    }
}

impl Fetching<'_> {
    /// Returns whether there was anything to read, and room for it.
    pub(super) fn start_read(&mut self, lane: Lane) -> bool {
        let Batch { paths, mut remote_paths, .. } = self.gather(lane);
        let call = match remote_paths.len() {
            0 => return false,
            1 => Call::Read { path: remote_paths.remove(0) },
            _ => Call::BulkRead { paths: remote_paths },
        };
        self.calls.start(lane, Job::Read(paths), call, self.clock, self.outlet);
        true
    }

    /// Moves the next wanted paths to those that are being read.
    fn gather(&mut self, lane: Lane) -> Batch {
        let most = self.paths_per_read(lane);
        let mut batch = Batch::default();
        while batch.paths.len() < most
            && let Some(path) = self.next_wanted(lane)
        {
            let (remote_path, size) = (self.names.remote(&path), self.listed_size(&path));
            let alone = self.travels_alone(&path);
            let fits = if batch.paths.is_empty() {
                (alone && lane == Lane::Demand) || self.has_memory_for(size)
            } else {
                !alone && batch.has_room_for(&remote_path, size)
            };
            if !fits {
                break;
            }
            self.agenda.dequeue(Queue::Read, &path);
            self.agenda.take_off(&path, Way::In);
            batch.paths.push(path);
            batch.remote_paths.push(remote_path);
            batch.bytes = batch.bytes.saturating_add(size);
            if alone {
                break;
            }
        }
        batch
    }

    fn paths_per_read(&self, lane: Lane) -> usize {
        let is_bulk = |job: &Job| matches!(job, Job::Read(paths) if paths.len() > 1);
        let most = match self.fetcher.bulk_read {
            Some(false) => 1,
            // One call finds out whether the route is served.
            None if self.calls.jobs().any(is_bulk) => 1,
            _ => BULK_READ_PATHS,
        };
        if lane == Lane::Bulk { most.min(self.allowance()) } else { most }
    }

    fn listed_size(&self, path: &RelPath) -> u64 {
        self.paths.row(path).remote.version().map_or(0, |version| version.size)
    }

    /// A path that keeps failing must not take others with it.
    fn travels_alone(&self, path: &RelPath) -> bool {
        self.agenda.retries().failures(path, Way::In) > 1 || self.fetcher.solitary.contains(path)
    }

    fn has_memory_for(&self, size: u64) -> bool {
        // A chore holds its file until it has placed it.
        let held = self.agenda.in_flight(Way::In).iter().chain(self.agenda.behind(Gate::Chore));
        let sizes = held.map(|path| self.listed_size(path));
        let in_flight = sizes.fold(0, u64::saturating_add);
        in_flight == 0 || in_flight.saturating_add(size) <= BYTES_IN_FLIGHT
    }

    fn next_wanted(&mut self, lane: Lane) -> Option<RelPath> {
        while let Some(path) = self.fetcher.front.front() {
            if self.agenda.queue(Queue::Read).contains(path) {
                return Some(path.clone());
            }
            self.fetcher.front.pop_front();
        }
        let mut path = self.agenda.queue(Queue::Read).first().filter(|_| lane == Lane::Bulk)?;
        while let Some(dir) = self.fetcher.export_over(path, self.clock.instant()) {
            if dir.is_root() {
                return None;
            }
            path = self.agenda.queue(Queue::Read).range((dir.past(), Bound::Unbounded)).next()?;
        }
        Some(path.clone())
    }

    pub fn on_read(&mut self, paths: Vec<RelPath>, sent: Tick, reply: Result<Reply, Failure>) {
        for path in &paths {
            self.agenda.land(path, Way::In);
        }
        let is_bulk = paths.len() > 1;
        let items = match reply {
            Ok(Reply::Files(items)) if items.len() == paths.len() => {
                if is_bulk {
                    self.fetcher.bulk_read.get_or_insert(true);
                }
                items
            }
            other => {
                let failure = failure_of(other);
                if failure.kind == FailureKind::Throttled {
                    // So it is not exports that the service objects to, and they take the fewest calls.
                    self.fetcher.export_throttles = 0;
                }
                if is_bulk && !failure.is_transient() && failure.kind != FailureKind::Unauthorized {
                    return self.read_singly(paths, &failure);
                }
                vec![Err(failure); paths.len()]
            }
        };
        for (path, item) in paths.into_iter().zip(items) {
            let news = self.take_read(&path, item, sent).unwrap_or_else(|failure| News {
                content: None,
                looked: self.on_read_failure(&path, sent, &failure),
            });
            self.agenda.push_with(path, news);
        }
    }

    /// The service refused a bulk read: the route, or one of these paths.
    fn read_singly(&mut self, paths: Vec<RelPath>, failure: &Failure) {
        if matches!(failure.kind, FailureKind::Unsupported | FailureKind::NotFound) {
            self.fetcher.bulk_read = Some(false);
        } else {
            self.fetcher.solitary.extend(paths.iter().cloned());
        }
        self.agenda.push_all(paths);
    }

    fn take_read(
        &mut self,
        path: &RelPath,
        item: Result<Fetched, Failure>,
        sent: Tick,
    ) -> Result<News, Failure> {
        let file = item?;
        self.check_against_listing(&file)?;
        let news = News::of(&file.version, Some(file.bytes));
        Ok(News { looked: self.report(path, Remote::File(file.version), sent), ..news })
    }

    /// Returns whether the row now rests on the reply.
    fn report(&mut self, path: &RelPath, remote: Remote, sent: Tick) -> bool {
        let revision = remote.revision().cloned();
        self.paths.take_reply(
            path,
            (remote, revision),
            (Origin::Read, sent),
            self.service.vantage(),
            self.clock,
        )
    }

    /// Returns whether the failure is an answer: there is no such file.
    fn on_read_failure(&mut self, path: &RelPath, sent: Tick, failure: &Failure) -> bool {
        let row = self.paths.row(path);
        // A version that only a reply has shown may have been lost with a restore, which has no event.
        let is_unannounced = row.unconfirmed && self.paths.sight(path).rechecked;
        let may_be_gone = row.remote.version().is_none()
            || is_unannounced
            || (self.scope.conventions().is_alias)(&self.names.remote(path));
        match failure.kind {
            FailureKind::NotFound if may_be_gone => {
                self.outlet.note_progress();
                let is_known = self.report(path, Remote::Absent, sent);
                // A listing shows whether the service has lost more than this.
                if self.paths.has_vanished(path) {
                    self.service.doubt_listing(self.clock.tick());
                }
                return is_known;
            }
            FailureKind::NotFound => self.on_missing(path),
            _ => {
                let retries = self.agenda.retries_mut();
                retries.on_failure((path, Way::In), failure, self.names, self.clock, self.outlet);
                if failure.kind == FailureKind::TooLarge
                    && self.paths.sight(path).seen < sent
                    && let Some(revision) = row.remote.revision()
                {
                    retries.refuse_revision(path, revision.clone(), self.clock);
                }
            }
        }
        false
    }

    /// A file that should be there is not. Either its deletion is still to be announced, or it was
    /// announced before it became readable.
    fn on_missing(&mut self, path: &RelPath) {
        let patience =
            if self.paths.was_announced(path) { ANNOUNCED_PATIENCE } else { LISTED_PATIENCE };
        let retries = self.agenda.retries_mut();
        if retries
            .failing_since(path, Way::In)
            .is_some_and(|since| self.clock.instant() >= since + patience)
        {
            // No event tells of a restore, so the tree is listed once. That ends a doubt either way.
            if self.paths.row(path).unconfirmed || !retries.was_refused(path, Way::In) {
                self.service.want_listing();
            }
            let reason = "the service names this file, but answers 404 when it is read";
            return retries.refuse(
                path,
                Way::In,
                Problem::new(ProblemKind::Unplaceable, reason),
                self.clock,
            );
        }
        retries.fail(path, Way::In, 0, self.clock);
        self.service.want_drain();
    }
}
