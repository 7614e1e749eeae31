//! Running exports, and learning from each failure what to ask for next.

use std::time::Duration;

use relayfile_state::RelPath;

use super::{Export, MAX_EXPORT_FAILURES};
use crate::{
    bootstrap::{ExportLimits, choose_exports},
    config::Face,
    engine::{
        Engine, Tick,
        calls::{CallId, Job, Lane, failure_of},
        case::News,
    },
    remote::{BULK_READ_PATHS, Call, Failure, FailureKind, Fetched, Reply},
};

/// Under the hosted service's 128 MiB and 50,000 files. Applied once a service has shown a limit.
const LIMITED_EXPORT_BYTES: u64 = 100 << 20;
const LIMITED_EXPORT_FILES: usize = 40_000;
/// An export that sends nothing for this long may be hanging, so listings and reads go on beside it.
const SILENCE: Duration = Duration::from_secs(3);
const MIN_EXPORT_FILES: usize = 8;

impl Engine {
    /// Whether everything will be wanted, so that no listing is needed to choose the transport.
    pub(in crate::engine) fn is_cold_start(&self) -> bool {
        let whole = self.config.max_cycles.is_none() && !self.config.lazy_repos;
        self.scans.found_nothing && whole && self.config.face == Face::Plain
    }

    pub(in crate::engine) fn export_everything(&mut self) -> bool {
        let possible =
            self.hydration.exports_work() && !self.hydration.exports.contains_key(&RelPath::root());
        if possible {
            self.start_export(RelPath::root());
        }
        possible
    }

    pub(super) fn start_export(&mut self, dir: RelPath) {
        self.hydration.exports.entry(dir.clone()).or_default().silent_at =
            Some(self.after(SILENCE));
        let call = Call::Export { path: self.names.remote(&dir) };
        self.call(Lane::Bulk, Job::Export(dir), call);
    }

    pub(super) fn choose_exports(&mut self) {
        let hydration = &self.hydration;
        let has_bulk_read = hydration.bulk_read.unwrap_or(hydration.exports_are_limited);
        let min_files = if has_bulk_read { BULK_READ_PATHS } else { MIN_EXPORT_FILES };
        let now = self.now.instant;
        let hanging = hydration.exports.values().any(|export| !export.is_lively(now));
        if !self.meta.listed
            || hanging
            || !hydration.exports_work()
            || hydration.newly_wanted < min_files
        {
            return;
        }
        let (max_bytes, max_files) = if hydration.exports_are_limited {
            (LIMITED_EXPORT_BYTES, LIMITED_EXPORT_FILES)
        } else {
            (u64::MAX, usize::MAX)
        };
        let limits = ExportLimits { min_files, max_files, max_bytes, budget: self.allowance() };
        let open =
            self.agenda.wanted.iter().filter(|path| hydration.export_over(path, now).is_none());
        let wanted: Vec<_> = open
            .filter_map(|path| Some((path.clone(), self.table.row(path).remote.version()?.size)))
            .collect();
        let sizes_below = |dir: &RelPath| {
            self.table.below(dir).filter_map(|(_, row)| Some(row.remote.version()?.size))
        };
        for (dir, files) in choose_exports(&wanted, sizes_below, &hydration.refused_exports, limits)
        {
            self.hydration.exports.insert(dir.clone(), Export { files, silent_at: None });
            self.hydration.queued_exports.push_back(dir);
        }
        self.hydration.newly_wanted = 0;
    }

    /// Part of an export.
    pub fn on_files(&mut self, id: CallId, files: Vec<Fetched>) {
        let Some(Job::Export(dir)) = self.calls.job(id) else { return };
        if let Some(export) = self.hydration.exports.get_mut(dir) {
            export.silent_at = Some(self.now.instant + SILENCE);
        }
        for file in files {
            if !file.checked {
                self.listing.need_hashes();
            }
            // What is left out here is read later, and that failure is reported.
            if self.check_against_listing(&file).is_ok() {
                let news = News::of(&file.version, Some(file.bytes));
                self.take_listed(&file.path, file.version, news, id);
            }
        }
    }

    pub(in crate::engine) fn on_export_end(
        &mut self,
        dir: &RelPath,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        self.hydration.exports.remove(dir);
        let complete = matches!(reply, Ok(Reply::Exported));
        if complete {
            self.hydration.export_failures = 0;
            self.hydration.export_throttles = 0;
        } else {
            self.on_export_failure(dir, &failure_of(reply));
        }
        if dir.is_root() {
            self.on_whole_export(sent, complete);
        }
    }

    fn on_export_failure(&mut self, dir: &RelPath, failure: &Failure) {
        let hydration = &mut self.hydration;
        hydration.paused_until = None;
        hydration.newly_wanted = self.agenda.wanted.len();
        match failure.kind {
            // The service is busy or the token old, which says nothing about this export.
            FailureKind::Throttled => hydration.export_throttles += 1,
            FailureKind::Unauthorized => {}
            FailureKind::Unsupported | FailureKind::NotFound => {
                hydration.export_failures = MAX_EXPORT_FAILURES;
            }
            kind => {
                hydration.export_failures += 1;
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
            self.report_failure(failure);
        }
    }
}
