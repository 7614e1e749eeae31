//! Listings of the whole tree: the first, and those for an audit, a lost cursor or a closed feed.
//!
//! A listing is complete when it names as many files as the service says it has. What it lacks is
//! only presumed gone, until a 404 confirms it.

mod completion;

use std::{collections::BTreeSet, mem, time::Instant};

use relayfile_state::{
    RelPath,
    meta::Walk,
    row::{Remote, Version},
};

use super::{
    Engine, Tick,
    calls::{Job, Lane, failure_of},
    case::News,
};
use crate::{
    backoff::Backoff,
    bootstrap::{Reach, SpanId, Walker},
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
    /// Of the latest pass.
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
    /// Whether a directory was given up.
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

impl Pass {
    fn new(walker: Walker, began: Tick, resumable: bool) -> Self {
        Self {
            walker,
            began,
            resumable,
            skipped: BTreeSet::new(),
            deleted: 0,
            eventful: false,
            partial: false,
            exporting: false,
            summary: Summary::default(),
        }
    }
}

impl Listing {
    pub fn is_pending(&self) -> bool {
        self.pass.is_some() || self.wanted.is_some()
    }

    /// Whether one is pending, and none has been made since `mark`. Later ones cannot starve a goal.
    pub fn is_awaited(&self, mark: Tick) -> bool {
        self.is_pending() && self.completed_from <= mark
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
        self.pass = None;
        self.wanted = None;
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
        let shortfalls = self.listing.shortfalls.failures();
        let reach = if shortfalls == 0 { Reach::Tree } else { Reach::UnsplitTree };
        let unfinished = self.meta.listing.take().filter(|_| self.meta.following);
        let is_first = unfinished.is_none() && self.table.totals().remote_files == 0;
        let began = self.tick();
        self.listing.number += 1;
        let mut pass = match unfinished {
            Some(walk) => self.resume_pass(walk, reach, began),
            None => Pass::new(Walker::new(self.config.root.as_str(), reach), began, is_first),
        };
        if !self.meta.bootstrapped {
            self.hydration.wait_for_listing(self.now.instant);
        }
        // After two short listings, an export is the second opinion.
        if (is_first && self.is_cold_start()) || shortfalls >= 2 {
            pass.exporting = self.export_everything();
        }
        self.listing.pass = Some(pass);
        self.listing.wanted = None;
    }

    /// Everything in the rows came from the part that an earlier run listed.
    fn resume_pass(&mut self, walk: Walk, reach: Reach, began: Tick) -> Pass {
        let listed = self.table.select(|row, _| row.remote.version().is_some());
        for path in &listed {
            self.table.update(path, |_, sight| sight.listing = self.listing.number);
        }
        let mut pass =
            Pass::new(Walker::resume(self.config.root.as_str(), reach, walk), began, true);
        pass.skipped = self.names.skipped().keys().cloned().collect();
        pass.summary.files = (listed.len() + pass.skipped.len()) as u64;
        pass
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
            self.end_pass();
        }
    }

    fn on_page_failure(&mut self, span: SpanId, failure: &Failure) {
        let Some(pass) = &mut self.listing.pass else { return };
        let routine = pass.walker.lost_cursor(span, failure);
        let is_top = pass.walker.is_top(span);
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
        self.count_listed(remote_path, path.as_ref(), version.size, sent);
        let Some(path) = path else { return };
        let revision = version.revision.clone();
        // A listed hash is its revision's, whatever came before it in a reply that had no hash.
        let known = self.table.row(&path).remote.version();
        let corrects = |known: &Version| known.revision == revision && known.hash != version.hash;
        let is_news = known.is_none_or(|known| known.revision != revision);
        if version.hash.is_some() && !news.has_content() && known.is_some_and(corrects) {
            self.table.update(&path, |row, _| row.remote = Remote::File(version.clone()));
        }
        self.observe_reply(&path, Remote::File(version), Some(revision), sent);
        if is_news && !self.is_first_listing() {
            self.gap_changed(&path);
        }
        if !self.is_at_rest(&path) {
            self.consider_with(&path, news);
        }
    }

    /// The FUSE face waits for what this one will say, and so has cached nothing against it.
    fn is_first_listing(&self) -> bool {
        self.listing.number <= 1 && !self.meta.listed && !self.meta.bootstrapped
    }

    /// A file that is on disk is reported when it changes there.
    pub(super) fn gap_changed(&mut self, path: &RelPath) {
        if self.table.row(path).base.is_none() {
            self.changed(path);
        }
    }

    /// Counts each file once a pass, however often it is named. `path` is its place on disk.
    fn count_listed(&mut self, remote_path: &str, path: Option<&RelPath>, size: u64, sent: Tick) {
        let Some(pass) = self.listing.pass.as_mut().filter(|pass| sent > pass.began) else {
            return;
        };
        let number = self.listing.number;
        let is_new = match path {
            Some(path) => self
                .table
                .update(path, |_, sight| mem::replace(&mut sight.listing, number) != number),
            None => {
                self.names.skipped().contains_key(remote_path)
                    && pass.skipped.insert(remote_path.into())
            }
        };
        if is_new {
            pass.summary.files += 1;
            pass.summary.bytes = pass.summary.bytes.saturating_add(size);
            // A pass that repeats a short one has shown all this before.
            if self.listing.shortfalls.failures() == 0 {
                self.note_progress();
            }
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
}
