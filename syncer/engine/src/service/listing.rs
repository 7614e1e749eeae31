//! Listings of the whole tree: the first, and those for an audit, a lost cursor or a closed feed.
//!
//! A pass is believed when it names as many files as the service counts. Some services give no count,
//! so one that is empty, or lacks the file of the newest event, must be confirmed by another.

use std::{collections::BTreeSet, time::Instant};

use jiff::Timestamp;
use relayfile_state::{
    RelPath, RemoteRoot,
    meta::{Meta, Walk},
};

use super::{Finding, Question};
use crate::{
    backoff::Backoff,
    bootstrap::{Reach, SpanId, Walker},
    clock::{Clock, Tick},
    names::Names,
    outlet::Outlet,
    paths::Paths,
    remote::{Call, Failure, FailureKind, Page},
};

/// Ten times the largest workspace that is measured. It stops a listing that never ends.
const MAX_FILES: u64 = 5_000_000;
/// An ACL can hide the file that an event names, so passes that are empty are believed in the end.
const MAX_EMPTY_PASSES: u32 = 4;

#[derive(Debug)]
pub struct Listing {
    root: RemoteRoot,
    /// Whether a pass has completed since the cursor was taken.
    listed: bool,
    listed_at: Option<Timestamp>,
    /// What an earlier run left of its first pass.
    unfinished: Option<Walk>,
    pass: Option<Pass>,
    /// Another pass must begin. It is true if only events have asked for it.
    wanted: Option<bool>,
    /// When the last complete pass began.
    completed: Tick,
    /// Of the latest pass.
    number: u32,
    /// Counts passes that fell short of the service's total.
    shortfalls: Backoff,
    /// The file that the newest event had written when the cursor was taken.
    witness: Option<RelPath>,
    /// Passes in a row that wanted confirming, and refusals in a row of the top directory.
    unconfirmed: u32,
    refusals: u32,
}

#[derive(Debug)]
pub struct Pass {
    walker: Walker,
    pub began: Tick,
    pub number: u32,
    /// Whether the rows held nothing older, so that a restart can carry on with it.
    resumable: bool,
    announced: bool,
    /// Names that have no place on disk, and directories that the service would not list.
    skipped: BTreeSet<String>,
    /// Files that were deleted before it reached them, each of which explains one that is missing.
    deleted: u64,
    /// Whether events have come since it began.
    eventful: bool,
    /// Whether a directory was given up.
    partial: bool,
    /// Whether some were left out on purpose, and the lazy ones among those.
    pruned: bool,
    unlisted: BTreeSet<RelPath>,
    exporting: bool,
    /// Whether its own pages have named nothing. A lookup beside it may still have added to `files`.
    blank: bool,
    calls: u64,
    files: u64,
    directories: u64,
    bytes: u64,
}

/// A pass that is believed.
pub struct Complete {
    pub began: Tick,
    pub number: u32,
    pub is_empty: bool,
    pub is_first_since_cursor: bool,
    /// Whether an event had asked for it, and so stands for all that it found.
    pub announced: bool,
    pub unlisted: BTreeSet<RelPath>,
    /// How many more files the service counts than it listed.
    pub unseen_files: u64,
}

impl Listing {
    pub fn new(root: RemoteRoot, meta: &Meta) -> Self {
        Self {
            root,
            listed: meta.listed,
            listed_at: meta.listed_at,
            unfinished: meta.listing.clone().filter(|_| meta.following),
            pass: None,
            wanted: None,
            completed: 0,
            number: 0,
            shortfalls: Backoff::default(),
            witness: None,
            unconfirmed: 0,
            refusals: 0,
        }
    }

    pub fn is_listed(&self) -> bool {
        self.listed
    }

    pub fn listed_at(&self) -> Option<Timestamp> {
        self.listed_at
    }

    pub fn completed_from(&self) -> Tick {
        self.completed
    }

    /// Whether this process has begun a pass.
    pub fn is_of_this_run(&self) -> bool {
        self.number > 0
    }

    pub fn is_pending(&self) -> bool {
        self.pass.is_some() || self.wanted.is_some()
    }

    pub fn is_first(&self) -> bool {
        self.number <= 1 && !self.listed && self.listed_at.is_none()
    }

    /// Whether an event stands for all that the pass finds.
    pub fn is_announced(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.announced)
    }

    pub fn is_failing(&self) -> bool {
        self.shortfalls.failures() > 0 || self.walker().is_some_and(Walker::is_failing)
    }

    pub fn walker(&self) -> Option<&Walker> {
        self.pass.as_ref().map(|pass| &pass.walker)
    }

    pub fn resume_point(&self) -> Option<Walk> {
        let running = self.pass.as_ref().filter(|pass| pass.resumable);
        running.map(|pass| pass.walker.remaining()).or_else(|| self.unfinished.clone())
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.walker().map_or(self.shortfalls.pending(now), |walker| walker.next_due(now))
    }

    /// `announced` says that an event asks for it.
    pub fn want(&mut self, announced: bool) {
        self.wanted = Some(announced && self.wanted.unwrap_or(true));
    }

    /// What has been listed so far may be out of date, so no later run may carry on from it.
    pub fn doubt(&mut self) {
        self.pass.iter_mut().for_each(|pass| pass.resumable = false);
        self.unfinished = None;
        self.want(false);
    }

    /// The cursor has gone, or is a new one, and so no earlier pass counts.
    pub fn start_over(&mut self, witness: Option<RelPath>) {
        (self.listed, self.unfinished, self.pass, self.witness) = (false, None, None, witness);
        self.want(false);
    }

    pub fn expedite(&mut self) {
        self.shortfalls.reschedule(None);
        self.pass.iter_mut().for_each(|pass| pass.walker.expedite());
    }

    pub fn set_exporting(&mut self, exporting: bool) {
        self.pass.iter_mut().for_each(|pass| pass.exporting = exporting);
    }

    /// `listed_in` is the last pass that named the event's path.
    pub fn note_event(&mut self, path: &RelPath, deleted: bool, listed_in: u32) {
        self.witness.take_if(|witness| witness == path);
        if let Some(pass) = &mut self.pass {
            pass.deleted += u64::from(deleted && listed_in != self.number);
            pass.eventful = true;
        }
    }

    pub fn take_forks(&mut self) -> Vec<String> {
        self.pass.as_mut().map(|pass| pass.walker.take_forks()).unwrap_or_default()
    }

    pub fn descend(&mut self, remote_dir: &str, reach: Reach) {
        self.pass.iter_mut().for_each(|pass| pass.walker.descend(remote_dir, reach));
    }

    /// The pass does not vouch for some directory: for this one, which is lazy, or else an excluded one.
    pub fn leave_out(&mut self, lazy: Option<RelPath>) {
        if let Some(pass) = &mut self.pass {
            pass.pruned = true;
            pass.unlisted.extend(lazy);
        }
    }

    /// The service counts an excluded file like any other.
    pub fn count_excluded(&mut self) {
        self.pass.iter_mut().for_each(|pass| pass.files += 1);
    }

    /// A pass that `prunes` enters only the directories given to [`Self::descend`].
    pub fn begin_if_due(
        &mut self,
        prunes: bool,
        paths: &mut Paths,
        names: &Names,
        clock: &mut Clock,
    ) -> Option<Finding> {
        if self.pass.is_some() || self.shortfalls.pending(clock.instant()).is_some() {
            return None;
        }
        let announced = self.wanted.take()?;
        let reach = if self.shortfalls.failures() == 0 { Reach::Tree } else { Reach::UnsplitTree };
        self.unfinished.take_if(|_| prunes);
        let first = !prunes && self.unfinished.is_none() && paths.totals().all.remote == 0;
        self.number += 1;
        let mut pass = Pass {
            walker: if prunes { Walker::guided } else { Walker::new }(self.root.as_str(), reach),
            began: clock.tick(),
            number: self.number,
            resumable: first,
            announced,
            skipped: BTreeSet::new(),
            deleted: 0,
            eventful: false,
            partial: false,
            pruned: false,
            unlisted: BTreeSet::new(),
            exporting: false,
            blank: true,
            calls: 0,
            files: 0,
            directories: 0,
            bytes: 0,
        };
        // Everything in the rows came from the part that an earlier run listed.
        if let Some(walk) = self.unfinished.take() {
            let listed = paths.select(|row| row.remote.version().is_some());
            for path in &listed {
                paths.mark_listed(path, self.number);
            }
            pass.walker = Walker::resume(self.root.as_str(), reach, walk);
            pass.skipped = names.skipped().keys().cloned().collect();
            (pass.files, pass.resumable) = ((listed.len() + pass.skipped.len()) as u64, true);
        }
        self.pass = Some(pass);
        Some(Finding::ListingBegan { first, doubtful: self.shortfalls.failures() >= 2 })
    }

    /// Beside a `lively` export of everything, only the first page is needed, for its total.
    pub fn next_call(&mut self, lively: bool, now: Instant) -> Option<(Question, Call)> {
        let pass =
            self.pass.as_mut().filter(|pass| !(pass.exporting && lively) || pass.calls == 0)?;
        let (span, call) = pass.walker.next_call(now)?;
        pass.calls += 1;
        Some((Question::List { listing: pass.number, span }, call))
    }

    /// Gives the page back if its entries are to be taken.
    pub fn on_page(
        &mut self,
        (number, span): (u32, SpanId),
        page: Result<Page, Failure>,
        names: &mut Names,
        clock: &mut Clock,
        outlet: &mut Outlet,
    ) -> Option<Page> {
        let pass = self.pass.as_mut().filter(|pass| pass.number == number)?;
        let failure = match page.and_then(|page| pass.take_page(span, page)) {
            Ok(page) => {
                self.refusals = 0;
                return Some(page);
            }
            Err(failure) => failure,
        };
        let (routine, is_top) = (pass.walker.lost_cursor(span, &failure), pass.walker.is_top(span));
        if let Some(dir) = pass.walker.take_failure(span, &failure, clock.instant(), clock.rng()) {
            names.set_skipped(&dir, Some(format!("the directory cannot be listed: {failure}")));
            pass.skipped.insert(dir);
            pass.partial = true;
        } else if !routine {
            outlet.report_failure(&failure);
            // A proxy that is being redeployed answers 404 for a moment, so one refusal is not believed.
            self.refusals += u32::from(is_top && !failure.is_transient());
            let is_denied = failure.kind == FailureKind::Forbidden;
            if is_top && !failure.is_transient() && (is_denied || self.refusals > 1) {
                outlet.refuse_goals(&failure);
            }
        }
        None
    }

    /// Counts each file once a pass, however often it is named. `path` is its place on disk. Returns
    /// whether that is progress: a pass that repeats a short one has shown all this before.
    pub fn count(
        &mut self,
        (remote_path, path): (&str, Option<&RelPath>),
        (size, sent): (u64, Tick),
        paths: &mut Paths,
        names: &Names,
    ) -> bool {
        let Some(pass) = self.pass.as_mut().filter(|pass| sent > pass.began) else { return false };
        let is_new = match path {
            Some(path) => paths.mark_listed(path, pass.number),
            None => {
                names.skipped().contains_key(remote_path) && pass.skipped.insert(remote_path.into())
            }
        };
        pass.files += u64::from(is_new);
        pass.bytes = pass.bytes.saturating_add(if is_new { size } else { 0 });
        is_new && self.shortfalls.failures() == 0
    }

    /// The pass, if it has no page left to ask for.
    pub fn take_if_walked(&mut self) -> Option<Pass> {
        self.pass.take_if(|pass| pass.walker.spans_left() == 0)
    }

    /// The pass, if an export of everything that was sent at `sent` has done its work.
    pub fn take_if_exported(&mut self, sent: Tick, complete: bool) -> Option<Pass> {
        self.pass.take_if(|pass| {
            let stands_in = sent > pass.began && std::mem::take(&mut pass.exporting) && complete;
            stands_in && pass.walker.total_files().is_some_and(|total| pass.files >= total)
        })
    }

    /// Has a pass that has ended repeated, unless it can be believed. `routine` spares it the log.
    pub fn judge(
        &mut self,
        (pass, routine): (Pass, bool),
        (paths, names): (&Paths, &mut Names),
        clock: &mut Clock,
        outlet: &mut Outlet,
    ) -> Option<Complete> {
        let total = pass.walker.promised_files().unwrap_or(0);
        let adds_up = pass.partial || pass.files + pass.deleted >= total;
        let is_empty = pass.files == 0 && !pass.partial && !pass.pruned;
        let lacks_witness =
            self.witness.as_ref().is_some_and(|it| paths.sight(it).listing != pass.number);
        let confirmations =
            match (is_empty, lacks_witness && pass.walker.total_files().is_none_or(|it| it == 0)) {
                (true, true) => MAX_EMPTY_PASSES,
                _ if pass.blank && pass.files > 0 => MAX_EMPTY_PASSES,
                (empty, lacks) => u32::from(empty || lacks),
            };
        if adds_up && self.unconfirmed < confirmations {
            // To whoever has asked since it began, it confirms nothing.
            self.unconfirmed += u32::from(self.wanted.is_none());
            if self.unconfirmed > 1 {
                clock.back_off(&mut self.shortfalls);
            }
            self.want(pass.announced);
            return None;
        }
        if !(adds_up && routine) {
            pass.log(&self.root, adds_up);
        }
        if !adds_up {
            clock.back_off(&mut self.shortfalls);
            self.want(pass.announced);
            // Once is ordinary: the workspace may have changed between two pages.
            if self.shortfalls.failures() > 1 {
                let (root, files) = (&self.root, pass.files);
                let message = format!(
                    "the service counts {total} files below {root} but lists {files}; listing again"
                );
                outlet.report_failure(&Failure::new(FailureKind::Malformed, message));
            }
            return None;
        }
        pass.forget_stale_skips(names);
        (self.shortfalls, self.unconfirmed, self.witness) = (Backoff::default(), 0, None);
        self.completed = pass.began;
        // One that left a directory out is due again.
        self.listed_at = (!pass.partial).then_some(clock.wall());
        let is_first_since_cursor = !std::mem::replace(&mut self.listed, true);
        let unseen_files = pass.walker.total_files().unwrap_or(0).saturating_sub(pass.files);
        let Pass { began, number, announced, unlisted, .. } = pass;
        Some(Complete {
            began,
            number,
            is_empty,
            is_first_since_cursor,
            announced,
            unlisted,
            unseen_files,
        })
    }
}

impl Pass {
    fn take_page(&mut self, span: SpanId, page: Page) -> Result<Page, Failure> {
        if self.files.max(self.directories) > MAX_FILES {
            let message = format!(
                "the workspace lists more than {MAX_FILES} files; mount a part of it with --remote-path"
            );
            return Err(Failure::new(FailureKind::Rejected, message));
        }
        self.walker.take_page(span, &page)?;
        self.blank &= page.entries.is_empty();
        self.directories +=
            page.entries.iter().filter(|entry| entry.version.is_none()).count() as u64;
        Ok(page)
    }

    /// In upstream's words, which operators search for.
    fn log(&self, root: &RemoteRoot, complete: bool) {
        let Self { calls, files, directories, bytes, .. } = self;
        tracing::info!(
            "mount full-tree traversal summary remote_root={root} list_calls={calls} entries_seen={} files_seen={files} \
             directories_seen={directories} bytes_seen={bytes} traversal_complete={complete} traversal_failed={}",
            files + directories,
            !complete,
        );
    }

    /// A skipped name that the pass did not meet is gone, unless an event brought it during the pass.
    fn forget_stale_skips(&self, names: &mut Names) {
        let is_stale = |path: &&String| !self.eventful && !self.skipped.contains(*path);
        for path in names.skipped().keys().filter(is_stale).cloned().collect::<Vec<_>>() {
            names.set_skipped(&path, None);
        }
    }
}
