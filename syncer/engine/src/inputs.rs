//! What happens to the engine: replies, events, hints, chores, commits and the passing of time. Each
//! goes to the part that owns it, and what that part finds goes on to the others.

use relayfile_state::{
    Hash, RelPath,
    journal::Note,
    row::{Damage, Remote},
};

use super::{
    CallId, Chore, Done, Engine, Passage, SocketNews,
    cache::Progress,
    chores::Finished,
    departures::{Review, Side},
    execute::place::Grace,
    gaps,
    problem::{Problem, ProblemKind},
    schedule::{
        agenda::{News, Queue, Standing},
        calls::Job,
        readiness::Phase,
    },
    service::{Finding, Question},
};
use crate::{
    bootstrap::Reach,
    config::Face,
    local::Hint,
    merge::resembles,
    remote::{Failure, Fetched, Reply},
};

const NAMED_AT_IMPORT: usize = 5;

impl Engine {
    pub fn on_reply(&mut self, id: CallId, reply: Result<Reply, Failure>) {
        let Some((job, reply)) = self.calls.end(id, reply, &mut self.clock, &mut self.outlet)
        else {
            return;
        };
        match job {
            Job::Service(question) => self.intake().on_reply(question, id, reply),
            Job::Read(paths) => self.fetching().on_read(paths, id, reply),
            Job::Write(sent) => {
                self.on_written(sent, id, reply);
                if self.service.is_unanchored() {
                    self.service.want_drain();
                }
            }
            Job::Export(dir) => {
                let complete = self.fetching().on_export_end(&dir, reply);
                if dir.is_root() {
                    self.intake().on_whole_export(id, complete);
                }
            }
        }
        self.take_findings();
    }

    /// Part of an export.
    pub fn on_files(&mut self, id: CallId, files: Vec<Fetched>) {
        if !self.fetching().on_part(id) {
            return;
        }
        for file in files {
            if !file.checked {
                self.service.need_hashes();
            }
            // What is left out here is read later, and that failure is reported.
            if self.fetching().check_against_listing(&file).is_ok() {
                let news = News::of(&file.version, Some(file.bytes));
                self.intake().take_listed(&file.path, file.version, news, id);
            }
        }
        self.work();
    }

    pub fn on_socket(&mut self, news: SocketNews) {
        self.intake().on_socket(news);
        self.take_findings();
    }

    pub fn on_hints(&mut self, hints: Vec<Hint>) {
        if hints.contains(&Hint::Uprooted) {
            self.check_identity();
        }
        self.scanning().on_hints(hints);
        self.work();
    }

    pub fn on_commit(&mut self, outcome: Result<(), String>) {
        self.checkpoint.end(outcome.is_ok());
        match outcome {
            Ok(()) => self.cache.on_committed(),
            Err(message) => self.outlet.report_local_error(message),
        }
        self.check_identity();
    }

    /// A flush has failed, and these files have been found not to be on the disk as they were written.
    pub fn on_damage(&mut self, files: Vec<(RelPath, Damage)>) {
        self.readiness.begin_again(self.clock.now());
        self.goals.observe_again(self.clock.tick());
        for (path, damage) in files {
            self.paths.note_damage(&path, damage);
            self.ledger.note(&self.paths.note_as(&path, false, |_| {}));
            self.agenda.push(&path);
        }
        self.work();
    }

    /// Each is to be run once, and its result given to [`Engine::on_chore`].
    pub fn take_chores(&mut self) -> Vec<Chore> {
        self.chores.take()
    }

    pub fn on_chore(&mut self, done: Done) {
        self.outlet.note_progress();
        match self.chores.finish(done) {
            Finished::Read(file) => match RelPath::new(&file) {
                Ok(path) => self.agenda.push(&path),
                Err(_) => self.inspect_now(Some(&file), Grace::Given),
            },
            Finished::Merge(path, hash, remote) => {
                self.agenda.push_with(path, News { content: Some((hash, remote)), looked: false });
            }
            Finished::Put(path, outcome) => {
                if let Err(error) = self.on_put(&path, outcome) {
                    self.on_disk_error(&path, &error);
                }
                self.after_placing();
                self.agenda.push(&path);
            }
        }
        self.work();
    }

    /// A long call has advanced. While files are arriving, nothing waits for one to the feed.
    pub fn on_advance(&mut self, id: CallId) {
        let is_feed = matches!(self.calls.job(id), Some(Job::Service(Question::Feed(_))));
        if !(is_feed && self.readiness.is_hydrating()) {
            self.outlet.note_progress();
        }
    }

    /// Rises whenever work advances, and at no other time.
    pub fn progress(&self) -> u64 {
        self.outlet.progress().0
    }

    /// Passes on what the service's part has found, and then does the work.
    pub(super) fn take_findings(&mut self) {
        let (now, bootstrapping) = (self.clock.instant(), !self.readiness.is_bootstrapped());
        for finding in self.service.take_findings() {
            match finding {
                Finding::Reset => {
                    self.ledger.note(&Note::Reset);
                    self.goals.observe_again(self.clock.tick());
                    self.placer.on_reset(now);
                }
                Finding::Unannounced(paths) => self.placer.on_unannounced(paths.as_deref()),
                Finding::ListingBegan { first, doubtful } => {
                    self.ask_for_rules();
                    if bootstrapping {
                        self.fetcher.wait_for_listing(now);
                    }
                    // After two short listings, an export is the second opinion.
                    if (first && self.wants_everything()) || (doubtful && !self.scope.is_partial())
                    {
                        self.list_by_export();
                    }
                }
                Finding::ListingEnded if bootstrapping => {
                    if self.readiness.reconciled_at().is_none() && !self.scanner.found_nothing() {
                        self.scanning().hold_what_peers_deleted();
                    }
                    self.fetcher.listing_ended(now, self.config.face);
                    self.readiness.time("listing", now);
                }
                Finding::ListingEnded => self.fetcher.listing_ended(now, Face::Plain),
                Finding::Landed(path) => self.ledger.note(&self.paths.note(&path)),
                Finding::Created(path) => self.ledger.witness(&path, Passage::Created),
                Finding::GapDeleted(path) if self.config.face == Face::Fuse => {
                    self.remove_dirs_above(&path)
                }
                Finding::GapChanged(path) if self.config.face == Face::Fuse => {
                    self.cache.note_gap_change(&path, self.paths.row(&path), self.clock.now());
                }
                Finding::GapDeleted(_) | Finding::GapChanged(_) => {}
                Finding::Discovered(files) => self.departures.note_discovered(files),
                Finding::Unfollowed(name, content) => {
                    self.departures.note_unfollowed(name, content, now)
                }
            }
        }
        self.work();
    }

    /// Where the top is lazy, no listing shows the ignore file that new files must obey. Through FUSE,
    /// making a file has the top listed first.
    fn ask_for_rules(&mut self) {
        let root = RelPath::root();
        let is_unlisted = self.service.frontier().unlisted().contains(&root)
            && (self.config.face == Face::Plain || !self.scanner.found_nothing());
        let names = self.scanner.rules().file_names().iter().filter(|_| is_unlisted);
        for path in names.filter_map(|name| RelPath::new(name).ok()) {
            if self.paths.row(&path).is_spent()
                && !self.scope.is_lazy(&path)
                && !self.scope.excludes(&path)
            {
                self.paths.presume(&path, Remote::Unknown, self.clock.tick());
                self.agenda.push(&path);
            }
        }
    }

    /// The service has no empty directories, so those that only a removed file was in go too.
    pub(super) fn remove_dirs_above(&mut self, path: &RelPath) {
        let shows_gaps = self.config.face == Face::Fuse && self.has_gaps();
        let shows_more = |dir: &RelPath| {
            self.service.frontier().lacks(dir, Reach::Tree).is_some()
                || gaps::shows_more(&self.paths, &self.departures, dir, path)
        };
        let stays = |dir: &RelPath| {
            self.scanner.is_users_dir(dir)
                || (self.scope.conventions().is_lasting_dir)(&self.names.remote(dir))
                || (shows_gaps && shows_more(dir))
        };
        let dirs: Vec<_> = path.ancestors().take_while(|dir| !stays(dir)).collect();
        self.remove_empty_dirs(path, &dirs);
    }

    pub(super) fn make_room_for(&mut self, path: &RelPath, content: &[u8]) {
        if self.scope.is_cached(path) {
            let more =
                self.cache.note_arriving(path, self.paths.row(path), content, self.clock.now());
            self.make_room(more);
        }
    }

    pub(super) fn tell_cache(&mut self, path: &RelPath, standing: &Standing) {
        let progress = match standing {
            Standing::Settled => Progress::Settled,
            Standing::Queued(Queue::Read) => Progress::Fetching,
            _ if self.placer.is_busy_with(path) => Progress::Placing,
            _ => Progress::Other,
        };
        // Without the note, a crash would make an eviction of this delete.
        if self.cache.note(path, (&self.scope, &self.paths), progress, self.clock.now()) {
            self.ledger.note(&self.paths.note(path));
        }
    }

    /// A service that is near can begin the listing before the directory is known to be empty.
    pub(super) fn on_first_scan(&mut self) {
        if self.service.is_first_listing()
            && self.service.walker().is_some()
            && self.wants_everything()
        {
            self.list_by_export();
        }
    }

    fn list_by_export(&mut self) {
        if self.fetching().export_everything() {
            self.service.list_by_export();
        }
    }

    /// Whether every file is to be fetched, so that no listing is needed to choose the transport.
    fn wants_everything(&self) -> bool {
        let whole = self.config.max_cycles.is_none() && !self.scope.is_partial();
        self.scanner.found_nothing()
            && whole
            && self.config.face == Face::Plain
            && !self.ledger.has_cache()
    }

    pub(super) fn review_departures(&mut self) {
        let now = self.clock.instant();
        let is_wiped = match self.departures.is_due(Side::Local, now) {
            true => self.check_identity(),
            false => self.restore_wiped(),
        };
        for side in Side::BOTH {
            if !self.departures.is_due(side, now) || (side == Side::Local && is_wiped) {
                continue;
            }
            self.scanning().look_at_resting();
            self.work();
            let (watched, disk, ledger) =
                (self.disk.is_watched(), &mut self.disk, &mut self.ledger);
            let mut is_edit_of = |old: &RelPath, base: Hash, new: &RelPath| {
                let text = ledger.load_base(old, base);
                text.is_some_and(|text| {
                    disk.read(new.as_str())
                        .is_ok_and(|it| it.body.held().is_some_and(|new| resembles(&text, new)))
                })
            };
            let unseen = self.service.frontier().unseen_files();
            let elsewhere = match side {
                Side::Local if self.config.face == Face::Fuse => unseen,
                Side::Remote if self.scope.has_lazy() => unseen + self.paths.totals().all.unfetched,
                _ => 0,
            };
            let mut review = Review {
                elsewhere,
                paths: &mut self.paths,
                scanner: &mut self.scanner,
                clock: &mut self.clock,
                watched,
                more_to_come: self.service.has_more(),
                resembles: &mut is_edit_of,
            };
            self.agenda.push_all(self.departures.review(side, &mut review));
            self.work();
        }
    }

    /// If the directory has just lost its identity it was wiped, and its missing files are not deletes:
    /// they are fetched again. Returns whether that is so.
    pub fn check_identity(&mut self) -> bool {
        if self.ledger.was_uprooted() {
            tracing::warn!(
                ".relay/ was removed or replaced; files that went with it are fetched again, not deleted"
            );
            self.departures
                .note_wipe(self.scanner.request_whole(&mut self.clock), self.clock.instant());
            if !self.readiness.is_done() {
                self.readiness.begin_again(self.clock.now());
            }
            self.checkpoint.force();
            self.request_commit();
        }
        self.restore_wiped()
    }

    fn restore_wiped(&mut self) -> bool {
        let wiped = self.departures.take_wiped(&self.scanner, self.clock.instant());
        wiped.map(|paths| self.restore(paths, Side::Local)).is_some()
    }

    /// Undoes deletes, from the side that still has the files.
    fn restore(&mut self, paths: Vec<RelPath>, side: Side) {
        if side == Side::Local && !paths.is_empty() {
            self.readiness.begin_again(self.clock.now());
        }
        paths.iter().for_each(|path| self.paths.drop_base(path));
        self.agenda.push_all(paths);
        self.work();
    }

    pub(super) fn held(&self, side: Side) -> Vec<RelPath> {
        let is_on_side = |it: &Problem| {
            it.is_held() && (it.kind == ProblemKind::HeldRemote) == (side == Side::Remote)
        };
        let held = self.agenda.parked().iter().filter(|(_, it)| is_on_side(&it.problem));
        held.map(|(path, _)| path.clone()).collect()
    }

    /// Returns how many deletes were held.
    pub(super) fn settle_held(&mut self, confirm: bool) -> usize {
        for path in self.agenda.parked_as(ProblemKind::HeldUpload).cloned().collect::<Vec<_>>() {
            self.paths.set_held(&path, false);
            self.agenda.push(&path);
        }
        let mut count = 0;
        for (side, paths) in Side::BOTH.map(|side| (side, self.held(side))) {
            count += paths.len();
            self.agenda.push_all(self.departures.end_holds(side, &paths, &mut self.paths));
            self.restore(if confirm { Vec::new() } else { paths }, side);
        }
        count
    }

    pub(super) fn advance_readiness(&mut self) {
        let scanned =
            self.scanner.has_scanned() && !self.departures.is_surveying_wipe(&self.scanner);
        while let Some(phase) = self.readiness.advance(
            scanned,
            (&self.service, &self.agenda, &self.checkpoint),
            &mut self.clock,
        ) {
            match phase {
                // The flush and the drain's round trip overlap.
                Phase::Draining(_) => {
                    self.request_commit();
                    self.service.want_drain();
                }
                // The service has just answered, so a refusal that is repeated now is the path's own.
                Phase::CatchingUp(_) => self.expedite(),
                Phase::Committing(None, mark) => {
                    self.note_reconciled();
                    let generation = self.request_commit();
                    self.readiness.await_commit(generation, mark);
                }
                _ => {}
            }
        }
        self.readiness.note_mirrored(self.paths.totals().all.mirrored);
    }

    pub(super) fn note_reconciled(&mut self) {
        // An import says once what it has left out.
        if self.readiness.reconciled_at().is_none() && self.config.sync_mode.pushes() {
            let ignored = self.scanner.ignored().iter().filter(|it| it.name() != ".git");
            let mut names = ignored.map(RelPath::as_str);
            let first = names.by_ref().take(NAMED_AT_IMPORT).collect::<Vec<_>>().join(", ");
            match names.count() {
                _ if first.is_empty() => {}
                0 => tracing::warn!("{first}: ignored, and so not imported"),
                more => tracing::warn!("{first} and {more} more: ignored, and so not imported"),
            }
        }
        self.readiness.note_reconciled(self.clock.wall());
        self.periodic.note_caught_up(self.clock.wall());
    }

    pub(super) fn advance_periodic(&mut self) {
        if let Some(last_ended) = self.periodic.begin_if_due(&mut self.clock) {
            if let Some(error) = self.outlet.last_error().filter(|_| !last_ended) {
                tracing::warn!("mount sync cycle failed: {}", error.message);
            }
            self.tidy_up();
            self.check_identity();
            if self.readiness.is_bootstrapped() {
                self.service.begin_cycle(self.config.audit_interval, &self.clock);
            }
        }
        if self.readiness.is_done()
            && self.periodic.advance(&self.service, &self.agenda, &mut self.clock)
        {
            self.note_reconciled();
            tracing::info!("mount sync cycle completed");
        }
    }

    fn tidy_up(&mut self) {
        let now = self.clock.now();
        self.departures.forget_old_arrivals(now.instant);
        self.sender.forget_the_past(now.instant);
        if let Some(old) = self.service.age_reports(&mut self.clock) {
            self.intake().forget_reports(old);
        }
        self.copies.recount(self.disk.as_mut(), &mut self.outlet);
    }

    /// Tries everything that is waiting out a failure now, because somebody is asking.
    pub(super) fn expedite(&mut self) {
        self.calls.wake_lanes();
        self.service.expedite();
        self.agenda.expedite();
        self.work();
    }
}
