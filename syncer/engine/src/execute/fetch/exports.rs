//! Running exports, and learning from each failure what to ask for next.

use std::time::Duration;

use relayfile_state::{RelPath, row::Row};

use super::{Export, Fetching, MAX_EXPORT_FAILURES, READ_COST_BYTES};
use crate::{
    CallId,
    bootstrap::{ExportLimits, choose_exports},
    gaps::is_left_for_demand,
    plan::same_bytes,
    remote::{BULK_READ_PATHS, Call, Failure, FailureKind, Reply},
    schedule::{
        agenda::Queue,
        calls::{Job, Lane, failure_of},
    },
};

/// Under the hosted service's 128 MiB and 50,000 files. Applied once a service has shown a limit.
const LIMITED_EXPORT_BYTES: u64 = 100 << 20;
const LIMITED_EXPORT_FILES: usize = 40_000;
/// An export that sends nothing for this long may be hanging, so listings and reads go on beside it.
const SILENCE: Duration = Duration::from_secs(3);
const MIN_EXPORT_FILES: usize = 8;

impl Fetching<'_> {
    /// Returns whether an export of the whole tree has begun.
    pub fn export_everything(&mut self) -> bool {
        let possible =
            self.fetcher.exports_work() && !self.fetcher.exports.contains_key(&RelPath::root());
        if possible {
            self.start_export(RelPath::root());
        }
        possible
    }

    pub(super) fn start_export(&mut self, dir: RelPath) {
        self.fetcher.exports.entry(dir.clone()).or_default().silent_at =
            Some(self.clock.after(SILENCE));
        let call = Call::Export { path: self.names.remote(&dir) };
        self.calls.start(Lane::Bulk, Job::Export(dir), call, self.clock, self.outlet);
    }

    pub(super) fn choose_exports(&mut self) {
        let fetcher = &self.fetcher;
        let has_bulk_read = fetcher.bulk_read.unwrap_or(fetcher.exports_are_limited);
        let min_files = if has_bulk_read { BULK_READ_PATHS } else { MIN_EXPORT_FILES };
        let now = self.clock.instant();
        let hanging = fetcher.exports.values().any(|export| !export.is_lively(now));
        if !self.service.is_listed()
            || hanging
            || !fetcher.exports_work()
            // Choosing takes a look at every wanted file, so the queue must have grown by a share.
            || fetcher.newly_wanted < min_files.max(self.agenda.queue(Queue::Read).len() / 8)
        {
            return;
        }
        let (max_bytes, max_files) = if fetcher.exports_are_limited {
            (LIMITED_EXPORT_BYTES, LIMITED_EXPORT_FILES)
        } else {
            (u64::MAX, usize::MAX)
        };
        let limits = ExportLimits { min_files, max_files, max_bytes, budget: self.allowance() };
        let open = self
            .agenda
            .queue(Queue::Read)
            .iter()
            .filter(|path| fetcher.export_over(path, now).is_none());
        // A peer's edits, and the files of a sparse walk, lie among others. An export may bring those too, to
        // spare reads, and they are dropped.
        let sparse_walk = fetcher.sparse_walk.as_ref().filter(|_| !fetcher.ahead.is_empty());
        let is_walked = |path: &RelPath| sparse_walk.is_some_and(|top| path.starts_with(top));
        let worth = |path: &RelPath| {
            let row = self.paths.row(path);
            let is_edited = row.base.is_some() && !same_bytes(row.remote.content(), row.base);
            let is_sparse = is_edited || is_walked(path);
            let credit = if is_sparse && !has_bulk_read { READ_COST_BYTES } else { 0 };
            Some((path.clone(), row.remote.version()?.size.saturating_add(credit)))
        };
        let wanted: Vec<_> = open.filter_map(worth).collect();
        // Anything else that is excluded, or lazy and not asked for, makes an export too large.
        let size = |(path, row): (&RelPath, &Row)| {
            let is_unwanted = is_left_for_demand(self.scope, path, row)
                && !fetcher.is_wanted(path)
                && !is_walked(path);
            row.remote.version().map(|version| if is_unwanted { u64::MAX } else { version.size })
        };
        let sizes_below = |dir: &RelPath| {
            let hidden = self.service.frontier().hides_within(dir).then_some(u64::MAX);
            hidden.into_iter().chain(self.paths.below(dir).filter_map(size))
        };
        for (dir, files) in choose_exports(&wanted, sizes_below, &fetcher.refused_exports, limits) {
            self.fetcher.exports.insert(dir.clone(), Export { files, silent_at: None });
            self.fetcher.queued_exports.push_back(dir);
        }
        self.fetcher.newly_wanted = 0;
    }

    /// Part of an export has arrived. Returns whether it counts.
    pub fn on_part(&mut self, id: CallId) -> bool {
        let Some(Job::Export(dir)) = self.calls.job(id) else { return false };
        if let Some(export) = self.fetcher.exports.get_mut(dir) {
            export.silent_at = Some(self.clock.after(SILENCE));
        }
        true
    }

    /// Returns whether the export was complete.
    pub fn on_export_end(&mut self, dir: &RelPath, reply: Result<Reply, Failure>) -> bool {
        self.fetcher.exports.remove(dir);
        let complete = matches!(reply, Ok(Reply::Exported));
        if complete {
            (self.fetcher.export_failures, self.fetcher.export_throttles) = (0, 0);
        } else {
            self.on_export_failure(dir, &failure_of(reply));
        }
        complete
    }

    fn on_export_failure(&mut self, dir: &RelPath, failure: &Failure) {
        let fetcher = &mut *self.fetcher;
        fetcher.paused_until = None;
        fetcher.newly_wanted = self.agenda.queue(Queue::Read).len();
        match failure.kind {
            // The service is busy or the token old, which says nothing about this export.
            FailureKind::Throttled => fetcher.export_throttles += 1,
            FailureKind::Unauthorized => {}
            FailureKind::Unsupported | FailureKind::NotFound => {
                fetcher.export_failures = MAX_EXPORT_FAILURES;
            }
            kind => {
                fetcher.export_failures += 1;
                fetcher.exports_are_limited |= kind == FailureKind::TooLarge;
                fetcher.refused_exports.insert(dir.clone());
            }
        }
        if !fetcher.exports_work() {
            for dir in fetcher.queued_exports.drain(..) {
                fetcher.exports.remove(&dir);
            }
        }
        if failure.is_transient() {
            self.outlet.report_failure(failure);
        }
    }
}
