//! Asking the service about the tree, and turning its events and listings into reports about paths.

use std::collections::BTreeMap;

use relayfile_state::{
    Hash, RelPath,
    row::{Remote, Version},
};

use super::{
    FRESH_FOR, Finding, Question, Service, SocketNews,
    feed::{self, Step, ordinal},
    listing::{Complete, Pass},
};
use crate::{
    Effect,
    backoff::Backoff,
    clock::{Clock, Tick},
    config::Config,
    gaps::{is_left_for_demand, track_announced},
    names::Names,
    outlet::Outlet,
    paths::{Origin, Paths},
    plan::same_bytes,
    problem::ProblemKind,
    remote::{ACL_NAME, Call, Change, Event, Failure, Page, Reply},
    schedule::{
        agenda::{Agenda, Gate, News},
        calls::{Calls, Job, Lane, failure_of},
        retries::Way,
    },
    scope::Scope,
};

/// The service's part, with what it changes.
pub struct Intake<'a> {
    pub service: &'a mut Service,
    pub paths: &'a mut Paths,
    pub names: &'a mut Names,
    pub agenda: &'a mut Agenda,
    pub calls: &'a mut Calls,
    pub clock: &'a mut Clock,
    pub outlet: &'a mut Outlet,
    pub config: &'a Config,
    pub scope: &'a Scope,
    pub bootstrapped: bool,
}

impl Intake<'_> {
    /// `exporting` says that an export of everything is lively.
    pub fn start_calls(&mut self, exporting: bool) {
        let now = self.clock.instant();
        if let Some(backoff) = self.service.health.take_if(|it| it.pending(now).is_none()) {
            self.ask(Lane::Control, (Question::Health(backoff), Call::Health));
        }
        if !self.service.pulls {
            return;
        }
        if let Some((job, call)) =
            self.service.feed.next_call(self.service.socket.is_trusted(), now)
        {
            self.ask(Lane::Control, (Question::Feed(job), call));
        }
        while self.calls.has_room(Lane::Demand, now)
            && let Some(asking) = self.service.peeks.next_call(self.clock)
        {
            self.ask(Lane::Demand, asking);
        }
        // The cursor comes first, or what changes during the listing would be lost.
        let Service { feed, socket, listing, findings, .. } = self.service;
        if !feed.is_following() && !feed.is_closed() {
            return;
        }
        if socket.connect(now) {
            let cursor = feed.cursor().filter(|_| feed.is_following()).map(|it| it.id.clone());
            self.outlet.emit(Effect::Listen { cursor });
        }
        if let Some(began) =
            listing.begin_if_due(self.scope.prunes(), self.paths, self.names, self.clock)
        {
            findings.push(began);
            self.advance_pass();
        }
        while self.calls.has_room(Lane::Bulk, now)
            && let Some(asking) = self.service.listing.next_call(exporting, now)
        {
            self.ask(Lane::Bulk, asking);
        }
    }

    fn ask(&mut self, lane: Lane, (question, call): (Question, Call)) {
        self.calls.start(lane, Job::Service(question), call, self.clock, self.outlet);
    }

    pub fn on_reply(&mut self, question: Question, sent: Tick, reply: Result<Reply, Failure>) {
        let page = |reply| match reply {
            Ok(Reply::Page(page)) => Ok(page),
            other => Err(failure_of(other)),
        };
        let Self { service, names, clock, outlet, .. } = self;
        match question {
            Question::Health(backoff) => self.on_health(backoff, reply),
            Question::Feed(job) => {
                let step =
                    service.feed.on_reply((job, sent), reply, service.socket.is_trusted(), clock);
                self.on_feed(step, sent);
            }
            Question::List { listing, span } => {
                let page =
                    service.listing.on_page((listing, span), page(reply), names, clock, outlet);
                page.into_iter().for_each(|page| self.take_page(page, sent));
                self.advance_pass();
            }
            // Without an answer, the brake is only quicker to hold.
            Question::Count => {
                if let Some(total) = page(reply).ok().and_then(|page| page.total_files) {
                    let known = self.paths.totals().all.remote;
                    service.frontier.set_unseen_files(total.saturating_sub(known));
                }
            }
            Question::Glance(dir) => {
                let page = service.peeks.on_glance((&dir, sent), page(reply).ok(), names);
                page.into_iter().for_each(|page| self.take_page(page, sent));
            }
            Question::Peek { dir, reach, span } => {
                let key = (dir, reach);
                match service.peeks.on_page(
                    (&key, span, sent),
                    page(reply),
                    (names, self.scope),
                    clock,
                ) {
                    Some(Ok(page)) => self.take_page(page, sent),
                    Some(Err(failure)) => outlet.report_failure(&failure),
                    None => {}
                }
                let is_listed = self.service.is_listed();
                let Service { peeks, frontier, .. } = self.service;
                peeks.end_if_walked(key, frontier, is_listed, self.names);
                if is_listed {
                    self.follow_listing();
                }
            }
        }
    }

    fn advance_pass(&mut self) {
        self.guide_listing();
        let walked = self.service.listing.take_if_walked();
        walked.into_iter().for_each(|pass| self.end_pass(pass));
    }

    /// Until the service answers, it is taken to offer nothing, so that plain files need not wait.
    fn on_health(&mut self, mut backoff: Backoff, reply: Result<Reply, Failure>) {
        let features = self.service.features.get_or_insert_default();
        if let Ok(Reply::Features(offered)) = reply {
            *features = offered;
        } else {
            self.clock.back_off(&mut backoff);
            self.service.health = Some(backoff);
        }
        self.agenda.open_gate(Gate::Features);
    }

    fn on_feed(&mut self, step: Step, sent: Tick) {
        match step {
            Step::Ask(job, call) => return self.ask(Lane::Control, (Question::Feed(job), call)),
            Step::Page(page) => return self.take_events(page),
            Step::Started { newest, reset } => {
                let written = match newest.map(|event| event.change) {
                    Some(Change::Written { path, .. }) => {
                        self.names.local(&path).and_then(Result::ok)
                    }
                    _ => None,
                };
                let is_listed = |it: &RelPath| !self.scope.is_lazy(it) && !self.scope.excludes(it);
                self.service.horizon = sent;
                self.break_off(reset, written.filter(is_listed));
            }
            Step::Lost { reset } => self.break_off(reset, None),
            // Whatever closed it may also have lost the files, which only a listing can show now.
            Step::Closed { was_following: true } => self.break_off(false, None),
            Step::Closed { was_following: false } => self.service.listing.want(false),
            Step::Failed(failure) => self.outlet.report_failure(&failure),
        }
        self.agenda.open_gate(Gate::Feed);
    }

    /// The feed no longer leads on from the rows, so the tree must be listed again.
    fn break_off(&mut self, reset: bool, witness: Option<RelPath>) {
        let now = self.clock.tick();
        let service = &mut *self.service;
        (service.broken_at, service.drained.1) = (Some(now), None);
        service.socket.distrust(now);
        service.listing.start_over(witness);
        self.paths.expect_no_events();
        if reset {
            service.peeks.start_over(now);
            self.calls.on_reset();
            self.agenda.push_all(self.paths.on_reset(now));
        }
        service.findings.push(if reset { Finding::Reset } else { Finding::Unannounced(None) });
    }

    fn take_events(&mut self, page: feed::Page) {
        let is_just_listed = !self.bootstrapped && self.service.listing.is_of_this_run();
        if page.adrift && !(is_just_listed && page.events.is_empty()) {
            self.service.doubt_listing(self.clock.tick());
        }
        self.apply(page.events);
        if page.more {
            return;
        }
        self.service.horizon = page.sent;
        self.note_drained(page.sent);
        let (missed, were_listed) = self
            .paths
            .give_up_on_events((page.sent, self.clock.tick()), |path| self.scope.is_lazy(path));
        if were_listed {
            self.service.doubt_listing(self.clock.tick());
        }
        self.agenda.push_all(missed.iter().cloned());
        self.service.findings.push(Finding::Unannounced(Some(missed)));
        self.forget_reports(page.sent);
    }

    /// Everything from before `as_of` is in the rows.
    fn note_drained(&mut self, as_of: Tick) {
        let held = self.service.socket.trust(as_of);
        self.apply(held);
        self.service.drained = (as_of, Some(self.clock.instant()));
        if !self.service.listing.is_pending() && self.service.frontier.take_question() {
            let call =
                Call::Tree { path: self.config.root.as_str().into(), depth: 1, cursor: None };
            self.ask(Lane::Control, (Question::Count, call));
        }
        self.agenda.open_gate(Gate::Feed);
    }

    /// No event from before `caught_up_at` is still to come.
    pub fn forget_reports(&mut self, caught_up_at: Tick) {
        let oldest_call = self.calls.oldest().unwrap_or(Tick::MAX);
        self.paths.forget_old_reports(caught_up_at.min(oldest_call));
    }

    pub fn on_socket(&mut self, news: SocketNews) {
        let now = self.clock.tick();
        let Service { feed, socket, horizon, drained, broken_at, .. } = self.service;
        match news {
            SocketNews::Opened => {
                socket.opened(now, self.clock.wall());
                if feed.is_closed() {
                    (*horizon, *broken_at) = (now, Some(now));
                }
                feed.want(false);
                feed.expedite();
            }
            SocketNews::Event(event) if feed.is_closed() => self.apply(vec![event]),
            // An id that cannot be ordered cannot be told from one that a poll has brought.
            SocketNews::Event(event) if ordinal(&event.id).is_none() => feed.want(false),
            SocketNews::Event(event) if socket.is_trusted() => self.apply(vec![event]),
            SocketNews::Event(event) => {
                if !socket.hold(event, now) {
                    feed.want(false);
                }
            }
            SocketNews::Closed(failure) => {
                if socket.closed(&failure, self.clock) {
                    feed.want(false);
                    drained.1 = None;
                }
            }
        }
    }

    /// All events are taken before any is acted on, so that a file which came and went is not fetched.
    fn apply(&mut self, events: Vec<Event>) {
        let mut touched = BTreeMap::new();
        for event in events {
            if self.service.feed.advance(&event) {
                touched.extend(self.take_change(event.change));
            }
        }
        if !touched.is_empty() {
            self.calls.wake_lanes();
        }
        for (path, news) in touched {
            self.gap_changed(&path);
            self.agenda.push_with(path, news);
        }
    }

    /// Returns the path in the mirror that the change is of.
    fn take_change(&mut self, change: Change) -> Option<(RelPath, News)> {
        let is_new = matches!(change, Change::Written { is_new: true, .. });
        let (remote_path, revision, news, remote) = match change {
            Change::Written { path, version, bytes, .. } => {
                (path, version.revision.clone(), News::of(&version, bytes), Remote::File(version))
            }
            Change::Deleted { path, revision } => (path, revision, News::default(), Remote::Absent),
            Change::Reconcile => {
                self.service.listing.want(true);
                return None;
            }
            Change::Other => return None,
        };
        if self.governs_access(&remote_path) {
            self.service.listing.want(true);
        }
        let deleted = remote == Remote::Absent;
        let path = self.locate(&remote_path, !deleted)?;
        if self.withholds(&path) || !self.follows(&path, deleted) {
            self.service.listing.note_event(&path, deleted, 0);
            let written =
                remote.version().map(|it| Finding::Unfollowed(Hash::of(path.name()), it.hash));
            self.service.findings.extend(written);
            return None;
        }
        if deleted && is_left_for_demand(self.scope, &path, self.paths.row(&path)) {
            self.service.findings.push(Finding::GapDeleted(path.clone()));
        }
        let news = if self.is_granted(&path) { news } else { News::default() };
        // A clone's file is created again under each new head.
        if is_new && self.paths.row(&path).remote.version().is_none() {
            self.service.findings.push(Finding::Created(path.clone()));
        }
        self.outlet.count().events += 1;
        self.service.listing.note_event(&path, deleted, self.paths.sight(&path).listing);
        self.service.last_event = Some((self.clock.wall(), revision.to_string()));
        self.paths.take_event(&path, (remote, revision), self.service.vantage(), self.clock.tick());
        if self.paths.row(&path).sending().is_some_and(|it| it.fork.is_some()) {
            self.service.findings.push(Finding::Landed(path.clone()));
        }
        self.agenda.retries_mut().forgive(&path, Way::In);
        track_announced(self.scope, self.paths, &path);
        if is_left_for_demand(self.scope, &path, self.paths.row(&path)) {
            self.service.findings.push(Finding::GapChanged(path.clone()));
        }
        Some((path, news))
    }

    /// A socket's events carry content whatever the access rules say. So it is taken only for a file
    /// whose last version we were given, while no listing is owed for a change of those rules. What
    /// such a listing leaves out is no longer known to be on the service, until a read says so.
    fn is_granted(&self, path: &RelPath) -> bool {
        let row = self.paths.row(path);
        let is_denied =
            self.agenda.problem(path).is_some_and(|it| it.kind == ProblemKind::ReadDenied);
        let is_known = row.base.is_some() && same_bytes(row.remote.content(), row.base);
        is_known && !row.unconfirmed && !is_denied && !self.service.listing.is_pending()
    }

    /// Whether the file holds access rules for part of the mirror. What those hide or show gets no event.
    fn governs_access(&self, remote_path: &str) -> bool {
        let root = &self.config.root;
        let dir = remote_path.strip_suffix(ACL_NAME).filter(|dir| dir.ends_with('/'));
        dir.is_some_and(|dir| root.strip(remote_path).is_some() || root.as_str().starts_with(dir))
    }

    fn take_page(&mut self, page: Page, sent: Tick) {
        for entry in page.entries {
            if let Some(version) = entry.version {
                self.take_listed(&entry.path, version, News::default(), sent);
            }
        }
    }

    /// One file, as a page or an export names it.
    pub fn take_listed(&mut self, remote_path: &str, version: Version, news: News, sent: Tick) {
        let path = self.locate(remote_path, true);
        if path.as_ref().is_some_and(|path| self.withholds(path)) {
            return self.service.listing.count_excluded();
        }
        let named = (remote_path, path.as_ref());
        if self.service.listing.count(named, (version.size, sent), self.paths, self.names) {
            self.outlet.note_progress();
        }
        let Some(path) = path else { return };
        let revision = version.revision.clone();
        let is_news = self.paths.row(&path).remote.revision() != Some(&revision);
        if news.content.is_none() {
            self.paths.correct_hash(&path, &version);
        }
        let origin = Origin::Listing { announced: self.service.listing.is_announced() };
        let (report, mut vantage) =
            ((Remote::File(version), Some(revision)), self.service.vantage());
        let is_found = self.paths.row(&path).remote == Remote::Unknown
            && self.service.frontier.above(&path).is_some();
        if is_found {
            // Its events were dropped, and no whole listing has looked there.
            (vantage.unbroken, vantage.listed_from) = (false, 0);
            self.service.frontier.count_off();
            match self.service.findings.last_mut() {
                Some(Finding::Discovered(files)) => *files += 1,
                _ => self.service.findings.push(Finding::Discovered(1)),
            }
        }
        self.paths.take_reply(&path, report, (origin, sent), vantage, self.clock);
        if is_news {
            self.agenda.retries_mut().forgive(&path, Way::In);
        }
        if is_news && !is_found && !self.service.is_first_listing() {
            self.gap_changed(&path);
        }
        if is_news
            || !Paths::is_in_sync(self.paths.row(&path))
            || self.agenda.since(&path).is_some()
        {
            self.agenda.push_with(path, news);
        }
    }

    /// An export of the whole tree, sent at `sent`, has ended.
    pub fn on_whole_export(&mut self, sent: Tick, complete: bool) {
        let done = self.service.listing.take_if_exported(sent, complete);
        done.into_iter().for_each(|pass| self.end_pass(pass));
    }

    fn end_pass(&mut self, pass: Pass) {
        // With no feed, a listing is routine.
        let routine = self.service.feed.is_closed() && self.bootstrapped;
        let tables = (&*self.paths, &mut *self.names);
        let complete = self.service.listing.judge((pass, routine), tables, self.clock, self.outlet);
        complete.into_iter().for_each(|pass| self.complete_pass(&pass));
    }

    /// What a pass lacks is only presumed gone, until a 404 confirms it.
    fn complete_pass(&mut self, pass: &Complete) {
        let (closed, first) = (self.service.feed.is_closed(), pass.is_first_since_cursor);
        // With no feed to drain, an event that came during the listing may still be older than it.
        let newer_than = if closed { Tick::MAX } else { pass.began };
        let has_events = self.service.feed.is_following() && !first && !pass.announced;
        let lacking =
            self.paths.presume_unlisted(pass.number, (newer_than, self.clock.tick()), has_events);
        if pass.is_empty && first && !self.bootstrapped {
            let root = &self.config.root;
            match self.paths.below(&RelPath::root()).any(|(_, row)| row.local.content().is_some()) {
                true => tracing::info!(
                    "the remote root {root} is empty, so it gets this directory's files"
                ),
                false => tracing::warn!(
                    "the remote root {root} is empty; unless it is new, check --remote-path, --workspace and the token"
                ),
            }
        }
        // A service with no files, or one that has announced nothing, has more likely forgotten these
        // than deleted them. So too those that a read has found gone first.
        if pass.is_empty || (self.service.is_unanchored() && !first) {
            for path in self.paths.vanished().iter().chain(&lacking) {
                self.paths.distrust_base(path, false);
                self.agenda.push(path);
            }
        }
        for path in lacking {
            self.gap_changed(&path);
            self.agenda.push(&path);
        }
        let was_broken = self.service.broken_at.is_some();
        self.service.peeks.start_over(if was_broken { pass.began } else { 0 });
        self.service.broken_at.take_if(|at| *at < pass.began);
        self.take_frontier(pass);
        self.service.findings.push(Finding::ListingEnded);
        self.agenda.open_gate(Gate::Listing);
        if closed {
            self.note_drained(pass.began);
        } else if first && self.bootstrapped {
            self.service.want_drain();
        } else if first {
            self.follow_listing();
        }
    }

    /// Only a cursor that has passed the deletes which a listing showed notices their undoing.
    fn follow_listing(&mut self) {
        if self.service.feed.is_following() {
            let rested = self.service.drained.1.map(|at| at + FRESH_FOR);
            self.service.feed.want_by(rested.unwrap_or(self.clock.after(FRESH_FOR)));
        }
    }

    /// A file that is on disk is reported when it changes there.
    fn gap_changed(&mut self, path: &RelPath) {
        if self.paths.row(path).base.is_none() {
            self.outlet.changed(path);
        }
    }

    /// The place on disk of a remote path below the root. One that has none is named while it `exists`.
    fn locate(&mut self, remote_path: &str, exists: bool) -> Option<RelPath> {
        match self.names.local(remote_path)? {
            Ok(path) => Some(self.paths.intern(path)),
            Err(reason) => {
                self.names.set_skipped(remote_path, exists.then_some(reason));
                None
            }
        }
    }
}
