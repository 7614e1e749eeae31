//! Listings of the whole tree: the first, and those for an audit, a lost cursor or a closed feed.
//!
//! A listing is complete when it names as many files as the service says it has. What it lacks is
//! only presumed gone, until a 404 confirms it.

use std::{collections::BTreeSet, time::Instant};

use relayfile_state::{
    RelPath,
    meta::Walk,
    row::{Remote, Version},
};

use super::{
    Engine, Tick,
    agenda::Gate,
    calls::{Job, Lane, failure_of},
    consider::News,
};
use crate::{
    backoff::Backoff,
    bootstrap::{Reach, SpanId, Walker},
    plan::same_bytes,
    remote::{Failure, FailureKind, Page, Reply},
};

/// Ten times the largest workspace that is measured. It stops a listing that never ends.
const MAX_FILES: u64 = 5_000_000;

#[derive(Debug, Default)]
pub struct Listing {
    pass: Option<Pass>,
    /// A pass must begin after this tick.
    wanted: Option<Tick>,
    /// When the last complete pass began.
    pub completed_from: Tick,
    number: u32,
    /// Counts passes that fell short of the service's total.
    shortfalls: Backoff,
}

#[derive(Debug)]
struct Pass {
    walker: Walker,
    began: Tick,
    /// Whether the rows held nothing older, so that a restart can carry on with it.
    resumable: bool,
    /// Names that have no place on disk, and directories that the service would not list.
    skipped: BTreeSet<String>,
    /// Files that were deleted before it reached them, each of which explains one that is missing.
    deleted: u64,
    /// Whether events have come since it began.
    eventful: bool,
    partial: bool,
    /// The whole tree is on its way as an export, which names every file too.
    exporting: bool,
    summary: Summary,
}

#[derive(Debug, Default)]
struct Summary {
    calls: u64,
    files: u64,
    directories: u64,
    bytes: u64,
}

impl Listing {
    pub fn is_pending(&self) -> bool {
        self.pass.is_some() || self.wanted.is_some()
    }

    pub fn is_failing(&self) -> bool {
        self.shortfalls.failures() > 0 || self.walker().is_some_and(Walker::is_failing)
    }

    pub fn walker(&self) -> Option<&Walker> {
        self.pass.as_ref().map(|pass| &pass.walker)
    }

    pub fn resume_point(&self) -> Option<Walk> {
        self.pass.as_ref().filter(|pass| pass.resumable).map(|pass| pass.walker.remaining())
    }

    /// `listed_in` is the last pass that named the event's path.
    pub fn note_event(&mut self, deleted: bool, listed_in: u32) {
        if let Some(pass) = &mut self.pass {
            pass.deleted += u64::from(deleted && listed_in != self.number);
            pass.eventful = true;
        }
    }

    /// An export without hashes cannot stand in for the listing, which has them.
    pub fn need_hashes(&mut self) {
        if let Some(pass) = &mut self.pass {
            pass.exporting = false;
        }
    }

    pub fn abandon(&mut self) {
        (self.pass, self.wanted) = (None, None);
    }

    pub fn expedite(&mut self) {
        self.shortfalls.reschedule(None);
        if let Some(pass) = &mut self.pass {
            pass.walker.expedite();
        }
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.walker().map_or(self.shortfalls.pending(now), |walker| walker.next_due(now))
    }
}

impl Engine {
    pub(super) fn want_listing(&mut self) {
        if self.config.sync_mode.pulls() {
            self.listing.wanted = Some(self.tick());
        }
    }

    pub(super) fn restart_listing(&mut self) {
        self.listing.abandon();
        self.want_listing();
    }

    pub(super) fn start_listing(&mut self) {
        let now = self.now.instant;
        // The cursor comes first, or what changes during the listing would be lost.
        let may_begin = (self.meta.following || self.feed.closed)
            && self.listing.shortfalls.pending(now).is_none();
        if self.listing.pass.is_none() && self.listing.wanted.is_some() && may_begin {
            self.begin_pass();
        }
        while self.has_room(Lane::Bulk)
            && let Some(pass) = &mut self.listing.pass
            // Beside an export, the first page is needed only for its total.
            && (!(pass.exporting && self.hydration.is_exporting_all(now)) || pass.summary.calls == 0)
            && let Some((span, call)) = pass.walker.next_call(now)
        {
            pass.summary.calls += 1;
            self.call(Lane::Bulk, Job::List { listing: self.listing.number, span }, call);
        }
    }

    fn begin_pass(&mut self) {
        let (root, shortfalls) = (self.config.root.as_str(), self.listing.shortfalls.failures());
        let resumed = self.meta.listing.take().filter(|_| self.meta.following);
        let reach = if shortfalls == 0 { Reach::Tree } else { Reach::UnsplitTree };
        let carries_on = resumed.is_some();
        let walker = resumed
            .map_or_else(|| Walker::new(root, reach), |walk| Walker::resume(root, reach, walk));
        let first = self.table.totals().remote_files == 0;
        let mut pass = Pass {
            walker,
            began: self.tick(),
            resumable: carries_on || first,
            skipped: BTreeSet::new(),
            deleted: 0,
            eventful: false,
            partial: false,
            exporting: false,
            summary: Summary::default(),
        };
        self.listing.number += 1;
        if carries_on {
            let (number, listed) =
                (self.listing.number, self.table.select(|row, _| row.remote.version().is_some()));
            listed
                .iter()
                .for_each(|path| self.table.update(path, |_, sight| sight.listing = number));
            pass.skipped = self.names.skipped().keys().cloned().collect();
            pass.summary.files = (listed.len() + pass.skipped.len()) as u64;
        }
        if !self.meta.bootstrapped {
            self.hydration.wait_for_listing(self.now.instant);
        }
        // After two short listings, an export is the second opinion.
        pass.exporting = ((first && !carries_on && self.is_cold_start()) || shortfalls >= 2)
            && self.export_everything();
        (self.listing.pass, self.listing.wanted) = (Some(pass), None);
    }

    pub(super) fn on_page(
        &mut self,
        number: u32,
        span: SpanId,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let Some(pass) = self.listing.pass.as_mut().filter(|_| number == self.listing.number)
        else {
            return;
        };
        let page = match reply {
            Ok(Reply::Page(_)) if pass.summary.files.max(pass.summary.directories) > MAX_FILES => {
                let message = format!(
                    "the workspace lists more than {MAX_FILES} files; mount a part of it with --remote-path"
                );
                Err(Failure::new(FailureKind::Rejected, message))
            }
            Ok(Reply::Page(page)) => pass.walker.take_page(span, &page).map(|()| page),
            other => Err(failure_of(other)),
        };
        match page {
            Ok(page) => {
                pass.summary.directories +=
                    page.entries.iter().filter(|entry| entry.version.is_none()).count() as u64;
                self.take_entries(page, sent);
            }
            Err(failure) => self.on_page_failure(span, &failure),
        }
        if self.listing.walker().is_some_and(|walker| walker.spans_left() == 0) {
            self.end_pass(false);
        }
    }

    fn on_page_failure(&mut self, span: SpanId, failure: &Failure) {
        let Some(pass) = &mut self.listing.pass else { return };
        let (routine, is_top) = (pass.walker.lost_cursor(span, failure), pass.walker.is_top(span));
        if let Some(dir) = pass.walker.take_failure(span, failure, self.now.instant, &mut self.rng)
        {
            pass.partial = true;
            self.names
                .set_skipped(&dir, Some(format!("the directory cannot be listed: {failure}")));
            pass.skipped.insert(dir);
        } else if !routine {
            self.report_failure(failure);
            if is_top && !failure.is_transient() {
                self.refuse_goals(failure);
            }
        }
    }

    pub(super) fn take_entries(&mut self, page: Page, sent: Tick) {
        for entry in page.entries {
            if let Some(version) = entry.version {
                self.take_listed(&entry.path, version, News::default(), sent);
            }
        }
    }

    /// One file, as a page or an export names it.
    pub(super) fn take_listed(
        &mut self,
        remote_path: &str,
        version: Version,
        news: News,
        sent: Tick,
    ) {
        let path = self.locate(remote_path, true);
        if let Some(pass) = self.listing.pass.as_mut().filter(|pass| sent > pass.began) {
            let number = self.listing.number;
            let new = match &path {
                Some(path) => {
                    self.table
                        .update(path, |_, sight| std::mem::replace(&mut sight.listing, number))
                        != number
                }
                None => {
                    self.names.skipped().contains_key(remote_path)
                        && pass.skipped.insert(remote_path.into())
                }
            };
            pass.summary.files += u64::from(new);
            pass.summary.bytes =
                pass.summary.bytes.saturating_add(if new { version.size } else { 0 });
            // A pass that repeats a short one has shown all this before.
            if new && self.listing.shortfalls.failures() == 0 {
                self.note_progress();
            }
        }
        let Some(path) = path else { return };
        let revision = version.revision.clone();
        // A listed hash is its revision's, whatever came before it in a reply that had no hash.
        let known = self.table.row(&path).remote.version();
        if version.hash.is_some()
            && known.is_some_and(|known| known.revision == revision && known.hash != version.hash)
            && !news.has_content()
        {
            self.table.update(&path, |row, _| row.remote = Remote::File(version.clone()));
        }
        self.observe_reply(&path, Remote::File(version), Some(revision), sent);
        if !self.is_at_rest(&path) {
            self.consider_with(&path, news);
        }
    }

    /// The place on disk of a remote path below the root. One that has none is named while it `exists`.
    pub(super) fn locate(&mut self, remote_path: &str, exists: bool) -> Option<RelPath> {
        match self.names.local(remote_path)? {
            Ok(path) => Some(self.table.intern(path)),
            Err(reason) => {
                self.names.set_skipped(remote_path, exists.then_some(reason));
                None
            }
        }
    }

    /// An export of the whole tree, sent at `sent`, has ended.
    pub(super) fn on_whole_export(&mut self, sent: Tick, complete: bool) {
        let Some(pass) = self.listing.pass.as_mut().filter(|pass| sent > pass.began) else {
            return;
        };
        let complete = std::mem::take(&mut pass.exporting) && complete;
        if complete && pass.walker.total_files().is_some_and(|total| pass.summary.files >= total) {
            self.end_pass(true);
        }
    }

    fn end_pass(&mut self, exported: bool) {
        let Some(pass) = self.listing.pass.take() else { return };
        let total = pass.walker.total_files().unwrap_or(0);
        let complete = exported || pass.partial || pass.summary.files + pass.deleted >= total;
        let Summary { calls, files, directories, bytes } = pass.summary;
        // With no feed, a listing is routine.
        if !(complete && self.feed.closed && self.meta.bootstrapped) {
            tracing::info!(
                "mount full-tree traversal summary remote_root={} list_calls={calls} entries_seen={} files_seen={files} \
                 directories_seen={directories} bytes_seen={bytes} traversal_complete={complete} traversal_failed={}",
                self.config.root,
                files + directories,
                !complete,
            );
        }
        if complete {
            return self.complete_pass(&pass);
        }
        self.listing.shortfalls.fail(self.now.instant, &mut self.rng);
        self.want_listing();
        // Once is ordinary: the workspace may have changed between two pages.
        if self.listing.shortfalls.failures() > 1 {
            let message = format!(
                "the service counts {total} files below {} but lists {files}; listing again",
                self.config.root
            );
            self.report_failure(&Failure::new(FailureKind::Malformed, message));
        }
    }

    fn complete_pass(&mut self, pass: &Pass) {
        let (number, now) = (self.listing.number, self.now.wall);
        (self.listing.shortfalls, self.listing.completed_from) = (Backoff::default(), pass.began);
        let emptied = pass.summary.files == 0 && !self.meta.listed;
        if emptied {
            tracing::warn!(
                "the remote root {} is empty; check --remote-path, --workspace and the token",
                self.config.root
            );
        }
        let meta = self.meta_mut();
        let recovered = meta.bootstrapped && !meta.listed;
        // One that left a directory out is due again.
        (meta.listed, meta.listed_at) = (true, (!pass.partial).then_some(now));
        let stale: Vec<_> = self
            .names
            .skipped()
            .keys()
            .filter(|path| !pass.skipped.contains(*path))
            .cloned()
            .collect();
        stale.iter().filter(|_| !pass.eventful).for_each(|path| self.names.set_skipped(path, None));
        let lacking = self.table.select(|row, sight| {
            let was_there = row.remote.version().is_some()
                || (row.remote == Remote::Unknown && row.base.is_some());
            // With no feed to drain, an event that came during the listing may still be older than it.
            was_there && sight.listing != number && (sight.as_of < pass.began || self.feed.closed)
        });
        lacking.iter().for_each(|path| self.presume(path, Remote::Absent));
        // With no history and no files, a service has more likely forgotten everything than deleted it.
        for path in lacking.iter().filter(|_| emptied) {
            self.table.update(path, |row, _| {
                row.unvouched |= row.base.is_some() && same_bytes(row.local.content(), row.base)
            });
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
        } else if recovered {
            self.feed.want();
        }
    }
}
