//! Fetching what is wanted by the cheapest transport: an export, then bulk reads, then single reads.
//! What somebody is waiting for goes first.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::{Duration, Instant},
};

use relayfile_state::{RelPath, row::Remote};

use super::{
    Effect, Engine, Tick,
    agenda::{Problem, ProblemKind, Way},
    calls::{CallId, Job, Lane, failure_of},
    consider::News,
};
use crate::{
    bootstrap::{ExportLimits, choose_exports},
    config::Face,
    remote::{BULK_READ_PATH_BYTES, BULK_READ_PATHS, Call, Failure, FailureKind, Fetched, Reply},
};

/// Replies are held whole, so these bound memory. A larger file travels alone.
const BATCH_BYTES: u64 = 1 << 20;
const BYTES_IN_FLIGHT: u64 = 16 << 20;
/// Reads wait this long for a listing, whose end may show that exports can do their work.
const LISTING_HEAD_START: Duration = Duration::from_millis(1500);
/// A big export can keep a service busy for a second, so the first opens through FUSE go before it.
const DEMAND_HEAD_START: Duration = Duration::from_millis(250);
/// Under the hosted service's 128 MiB and 50,000 files. Applied once a service has shown a limit.
const LIMITED_EXPORT: (u64, usize) = (100 << 20, 40_000);
const MIN_EXPORT_FILES: usize = 8;
/// After so many failures in a row, the route is given up.
const MAX_EXPORT_FAILURES: u32 = 8;
/// How long a 404 means "not readable yet", for a file that was announced and one only listed.
const ANNOUNCED_PATIENCE: Duration = Duration::from_secs(300);
const LISTED_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Hydration {
    /// Chosen or running, with the wanted files that each stands for. Reads keep out of them.
    exports: BTreeMap<RelPath, usize>,
    queued_exports: VecDeque<RelPath>,
    refused_exports: BTreeSet<RelPath>,
    export_failures: u32,
    exports_are_limited: bool,
    /// Files that became wanted since exports were last chosen.
    newly_wanted: usize,
    /// Missing until the route has been tried.
    bulk_read: Option<bool>,
    /// Paths that spoiled a bulk read.
    solitary: BTreeSet<RelPath>,
    /// Paths that somebody is waiting for, until they settle, and the order to read them in.
    eager: BTreeSet<RelPath>,
    front: VecDeque<RelPath>,
    paused_until: Option<Instant>,
}

impl Hydration {
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|until| *until > now)
    }

    pub fn wait_for_listing(&mut self, now: Instant) {
        self.paused_until = self.exports_work().then_some(now + LISTING_HEAD_START);
    }

    pub fn listing_ended(&mut self, now: Instant, face: Face) {
        let exports_follow =
            face == Face::Fuse && self.exports_work() && self.newly_wanted > BULK_READ_PATHS;
        self.paused_until = exports_follow.then_some(now + DEMAND_HEAD_START);
    }

    pub fn is_eager(&self, path: &RelPath) -> bool {
        self.eager.contains(path)
    }

    pub fn make_eager(&mut self, path: &RelPath) {
        self.eager.insert(path.clone());
    }

    /// Puts an eager path that is already queued at the very front.
    pub fn put_first(&mut self, path: &RelPath) {
        self.front.push_front(path.clone());
        self.solitary.insert(path.clone());
    }

    /// `blocks_a_save` is for a path that must be read before a local change can be sent.
    pub fn note_wanted(&mut self, path: &RelPath, blocks_a_save: bool) {
        self.newly_wanted += 1;
        if blocks_a_save || self.is_eager(path) {
            self.front.push_back(path.clone());
        }
    }

    pub fn note_settled(&mut self, path: &RelPath) {
        self.eager.remove(path);
        self.solitary.remove(path);
    }

    fn exports_work(&self) -> bool {
        self.export_failures < MAX_EXPORT_FAILURES
    }

    fn export_over(&self, path: &RelPath) -> Option<&RelPath> {
        let mut dirs =
            path.ancestors().chain([RelPath::root()]).take_while(|_| !self.exports.is_empty());
        dirs.find_map(|dir| self.exports.get_key_value(&dir)).map(|(dir, _)| dir)
    }
}

impl Engine {
    /// Whether everything will be wanted, so that no listing is needed to choose the transport.
    pub(super) fn is_cold_start(&self) -> bool {
        let whole = self.config.max_cycles.is_none() && !self.config.lazy_repos;
        self.scans.found_nothing && whole && self.config.face == Face::Plain
    }

    pub(super) fn export_everything(&mut self) -> bool {
        let possible = self.hydration.exports_work()
            && self.hydration.exports.insert(RelPath::root(), 0).is_none();
        if possible {
            self.start_export(RelPath::root());
        }
        possible
    }

    fn start_export(&mut self, dir: RelPath) {
        let call = Call::Export { path: self.names.remote(&dir) };
        self.call(Lane::Bulk, Job::Export(dir), call);
    }

    pub(super) fn start_fetches(&mut self) {
        while self.has_room(Lane::Demand) && self.start_read(Lane::Demand) {}
        if self.hydration.next_due(self.now.instant).is_some() && !self.meta.bootstrapped {
            return;
        }
        self.choose_exports();
        while self.has_room(Lane::Bulk) {
            match self.hydration.queued_exports.pop_front() {
                Some(dir) => self.start_export(dir),
                None if self.start_read(Lane::Bulk) => {}
                None => break,
            }
        }
    }

    /// How many more files may be asked for, under `--max-cycles`.
    fn allowance(&self) -> usize {
        let Some(left) = self.files_left_in_budget() else { return usize::MAX };
        left.saturating_sub(
            self.agenda.reading.len() + self.hydration.exports.values().sum::<usize>(),
        )
    }

    fn choose_exports(&mut self) {
        let hydration = &self.hydration;
        let has_bulk_read = hydration.bulk_read.unwrap_or(hydration.exports_are_limited);
        let min_files = if has_bulk_read { BULK_READ_PATHS } else { MIN_EXPORT_FILES };
        if !self.meta.listed || !hydration.exports_work() || hydration.newly_wanted < min_files {
            return;
        }
        let (max_bytes, max_files) =
            if hydration.exports_are_limited { LIMITED_EXPORT } else { (u64::MAX, usize::MAX) };
        let limits = ExportLimits { min_files, max_files, max_bytes, budget: self.allowance() };
        let open = self.agenda.wanted.iter().filter(|path| hydration.export_over(path).is_none());
        let wanted: Vec<_> = open
            .filter_map(|path| Some((path.clone(), self.table.row(path).remote.version()?.size)))
            .collect();
        let sizes_below = |dir: &RelPath| {
            self.table.below(dir).filter_map(|(_, row)| Some(row.remote.version()?.size))
        };
        for (dir, files) in choose_exports(&wanted, sizes_below, &hydration.refused_exports, limits)
        {
            self.hydration.exports.insert(dir.clone(), files);
            self.hydration.queued_exports.push_back(dir);
        }
        self.hydration.newly_wanted = 0;
    }

    /// Part of an export.
    pub fn on_files(&mut self, id: CallId, files: Vec<Fetched>) {
        if matches!(self.calls.job(id), Some(Job::Export(_))) {
            for Fetched { path, version, bytes } in files {
                self.take_listed(&path, version, News { bytes: Some(bytes), looked: false }, id);
            }
        }
    }

    pub(super) fn on_export_end(
        &mut self,
        dir: &RelPath,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let hydration = &mut self.hydration;
        hydration.exports.remove(dir);
        let complete = matches!(reply, Ok(Reply::Exported));
        if complete {
            hydration.export_failures = 0;
        } else {
            let failure = failure_of(reply);
            hydration.paused_until = None;
            hydration.newly_wanted = self.agenda.wanted.len();
            hydration.export_failures += 1;
            match failure.kind {
                // The service is busy or the token old, which says nothing about this export.
                FailureKind::Throttled | FailureKind::Unauthorized => {}
                FailureKind::Unsupported | FailureKind::NotFound => {
                    hydration.export_failures = MAX_EXPORT_FAILURES
                }
                kind => {
                    hydration.exports_are_limited |= kind == FailureKind::TooLarge;
                    hydration.refused_exports.insert(dir.clone());
                }
            }
            if !hydration.exports_work() {
                for dir in hydration.queued_exports.drain(..) {
                    hydration.exports.remove(&dir);
                }
            }
            if failure.is_transient() {
                self.report_failure(&failure);
            }
        }
        if dir.is_root() {
            self.on_whole_export(sent, complete);
        }
    }

    fn start_read(&mut self, lane: Lane) -> bool {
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
        while let Some(dir) = self.hydration.export_over(path) {
            let Bound::Excluded(end) = dir.below().1 else { return None };
            path = self.agenda.wanted.range(end..).next()?;
        }
        Some(path.clone())
    }

    pub(super) fn on_read(
        &mut self,
        paths: Vec<RelPath>,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let bulk = paths.len() > 1;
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
            let news = match item {
                Ok(Fetched { version, bytes, .. }) => {
                    let revision = version.revision.clone();
                    let looked =
                        self.observe_reply(path, Remote::File(version), Some(revision), sent);
                    News { bytes: looked.then_some(bytes), looked }
                }
                Err(failure) => {
                    News { bytes: None, looked: self.on_read_failure(path, sent, &failure) }
                }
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
