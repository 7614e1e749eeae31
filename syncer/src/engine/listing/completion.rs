//! The end of a listing: whether it can be believed, and what follows for the files that it lacks.

use relayfile_state::{RelPath, row::Remote};

use super::{Pass, Summary};
use crate::{
    backoff::Backoff,
    engine::{Engine, Tick, agenda::Gate},
    plan::same_bytes,
    remote::{Failure, FailureKind},
};

impl Pass {
    /// Whether it accounts for as many files as the service counts.
    fn adds_up(&self) -> bool {
        self.summary.files + self.deleted >= self.walker.total_files().unwrap_or(0)
    }
}

impl Engine {
    /// An export of the whole tree, sent at `sent`, has ended.
    pub(in crate::engine) fn on_whole_export(&mut self, sent: Tick, complete: bool) {
        let Some(pass) = self.listing.pass.as_mut().filter(|pass| sent > pass.began) else {
            return;
        };
        let stands_in = std::mem::take(&mut pass.exporting) && complete;
        if stands_in && pass.walker.total_files().is_some_and(|total| pass.summary.files >= total) {
            self.end_pass();
        }
    }

    pub(super) fn end_pass(&mut self) {
        let Some(pass) = self.listing.pass.take() else { return };
        let complete = pass.partial || pass.adds_up();
        // With no feed, a listing is routine.
        if !(complete && self.feed.closed && self.meta.bootstrapped) {
            self.log_summary(&pass.summary, complete);
        }
        if complete { self.complete_pass(&pass) } else { self.repeat_pass(&pass) }
    }

    /// In upstream's words, which operators search for.
    fn log_summary(&self, summary: &Summary, complete: bool) {
        let Summary { calls, files, directories, bytes } = summary;
        tracing::info!(
            "mount full-tree traversal summary remote_root={} list_calls={calls} entries_seen={} files_seen={files} \
             directories_seen={directories} bytes_seen={bytes} traversal_complete={complete} traversal_failed={}",
            self.config.root,
            files + directories,
            !complete,
        );
    }

    fn repeat_pass(&mut self, pass: &Pass) {
        self.listing.shortfalls.fail(self.now.instant, &mut self.rng);
        self.want_listing();
        // Once is ordinary: the workspace may have changed between two pages.
        if self.listing.shortfalls.failures() > 1 {
            let message = format!(
                "the service counts {} files below {} but lists {}; listing again",
                pass.walker.total_files().unwrap_or(0),
                self.config.root,
                pass.summary.files,
            );
            self.report_failure(&Failure::new(FailureKind::Malformed, message));
        }
    }

    fn complete_pass(&mut self, pass: &Pass) {
        self.listing.shortfalls = Backoff::default();
        self.listing.completed_from = pass.began;
        let is_first_since_cursor = !self.meta.listed;
        // One that left a directory out is due again.
        self.meta_mut().listed_at = (!pass.partial).then_some(self.now.wall);
        self.meta_mut().listed = true;
        self.forget_stale_skips(pass);
        let lacking = self.presume_lacking_gone(pass);
        let is_empty = is_first_since_cursor && pass.summary.files == 0;
        if is_empty {
            tracing::warn!(
                "the remote root {} is empty; check --remote-path, --workspace and the token",
                self.config.root
            );
        }
        // A service with no files, or one that has announced nothing, has more likely forgotten these
        // than deleted them.
        if is_empty || (self.is_unanchored() && !is_first_since_cursor) {
            self.unvouch(&lacking);
        }
        self.consider_all(lacking);
        self.open_gate(Gate::Listing);
        if !self.meta.bootstrapped {
            self.hydration.listing_ended(self.now.instant, self.config.face);
        }
        self.readiness.time("listing", self.now.instant);
        if self.feed.closed {
            self.trust_socket(pass.began);
            self.note_drained(pass.began);
        } else if is_first_since_cursor && self.meta.bootstrapped {
            self.feed.want();
        }
    }

    /// Not after events, one of which may have brought a name that the pass came too early for.
    fn forget_stale_skips(&mut self, pass: &Pass) {
        if pass.eventful {
            return;
        }
        let skipped = self.names.skipped().keys();
        let stale: Vec<_> = skipped.filter(|path| !pass.skipped.contains(*path)).cloned().collect();
        for path in &stale {
            self.names.set_skipped(path, None);
        }
    }

    /// Returns the files that the service had, and that the pass did not name.
    fn presume_lacking_gone(&mut self, pass: &Pass) -> Vec<RelPath> {
        let lacking = self.table.select(|row, sight| {
            let was_there = row.remote.version().is_some()
                || (row.remote == Remote::Unknown && row.base.is_some());
            // With no feed to drain, an event that came during the listing may still be older than it.
            let is_older = sight.as_of < pass.began || self.feed.closed;
            was_there && is_older && sight.listing != self.listing.number
        });
        for path in &lacking {
            self.presume(path, Remote::Absent);
            self.gap_changed(path);
        }
        lacking
    }

    fn unvouch(&mut self, lacking: &[RelPath]) {
        for path in lacking {
            self.table.update(path, |row, _| {
                row.unvouched |= row.base.is_some() && same_bytes(row.local.content(), row.base);
            });
        }
    }
}
