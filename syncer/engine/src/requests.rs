//! What callers ask of the engine: goals, explanations and rulings.

use std::{io, time::Instant};

use futures_channel::oneshot;
use relayfile_state::{
    RelPath,
    coverage::CoverageReport,
    report::{PathNote, Report},
    row::{Content, Row},
};

use super::{
    Effect, Engine, Unsent,
    clock::Tick,
    departures::Side,
    schedule::{
        agenda::{Queue, within},
        goals::{Round, Stage},
        retries::Way,
    },
};
use crate::{
    bootstrap::Reach,
    local::Node,
    policy::{self, Subject},
    request::{
        Conflict, Explanation, Goal, Outcome, Patience, Resolution, Unresolved, Verdict, counted,
    },
};

impl Engine {
    pub fn reach(&mut self, goal: Goal, patience: Patience, answer: oneshot::Sender<Outcome>) {
        if matches!(goal, Goal::Flush { .. }) && !self.config.sync_mode.pushes() {
            let message = "the mount is pull-only, so it sends nothing; change --sync-mode".into();
            return self
                .outlet
                .emit(Effect::Answer(answer, self.answering().outcome(Verdict::Failed, message)));
        }
        let began = self.begin_observing(&goal);
        self.periodic.note_attempt(self.clock.wall());
        self.expedite();
        let limits = match self.readiness.is_done() {
            true => (patience.total, patience.idle),
            false => (patience.bootstrap_total, patience.bootstrap_idle),
        };
        self.goals.add(goal, (began, self.clock.instant()), limits, self.copies.settled(), answer);
    }

    /// Asks for the fresh look at both sides that the goal needs. Returns the goal's mark.
    fn begin_observing(&mut self, goal: &Goal) -> Tick {
        if matches!(goal, Goal::Flush { .. }) {
            self.scanning().doubt_old_stamps();
        }
        if !matches!(goal, Goal::Paths(_)) {
            self.scanner.request_all(&mut self.clock);
        } else if !self.scanner.has_scanned() {
            self.scanner.request_whole(&mut self.clock);
        }
        match goal {
            Goal::Drain => {}
            Goal::Flush { .. } => self.service.begin_check(),
            // The bootstrap drains the feed by itself.
            _ if !self.readiness.is_bootstrapped() && !self.service.is_failing() => {}
            _ => self.service.begin_check(),
        }
        if matches!(goal, Goal::Reconcile { full: true }) && self.service.is_listed() {
            self.service.want_listing();
        }
        self.clock.tick()
    }

    /// Nothing, while a commit is known to be at work.
    pub(super) fn progressed_at(&self) -> Option<Instant> {
        (!self.checkpoint.is_working()).then(|| self.outlet.progress().1)
    }

    pub(super) fn advance_goals(&mut self) {
        let refusal = self.outlet.take_refusal();
        for mut round in self.goals.take() {
            // A drain has a few seconds, in which the token may yet be replaced.
            let refused = refusal.as_ref().filter(|_| round.goal != Goal::Drain).map(|failure| {
                let answering = self.answering();
                Outcome {
                    paths: answering.unsent_paths(),
                    ..answering
                        .outcome(failure.verdict(), failure.to_string())
                        .because(failure.kind.code())
                }
            });
            match refused
                .or_else(|| self.advance_round(&mut round))
                .or_else(|| self.time_out(&round))
            {
                Some(outcome) => self.outlet.emit(round.end(outcome)),
                None => self.goals.put_back(round),
            }
        }
    }

    fn advance_round(&mut self, round: &mut Round) -> Option<Outcome> {
        let reconcile = matches!(round.goal, Goal::Reconcile { .. });
        let is_out_of_budget =
            self.readiness.budget() == Some(0) && !self.agenda.queue(Queue::Read).is_empty();
        if reconcile && is_out_of_budget && !matches!(round.stage, Stage::Committing(..)) {
            round.stage = Stage::Committing(self.request_commit(), 0);
        }
        if let Stage::Observing(scan) = round.stage
            && self.has_observed(&round.goal, round.began)
            && (self.scanner.is_done(scan) || matches!(round.goal, Goal::Paths(_)))
        {
            self.begin_settling(&round.goal);
            round.stage = Stage::Settling(self.clock.tick());
        }
        if let Stage::Settling(mark) = round.stage
            && self.has_settled(&round.goal, mark)
        {
            if round.takes_another_look(self.copies.settled()) {
                round.stage = Stage::Observing(self.scanner.request_whole(&mut self.clock));
                return None;
            }
            // A write that was on its way may have been stored, and lost, before the look at the service.
            let is_checked =
                matches!(round.goal, Goal::Drain | Goal::Paths(_)) || round.began > round.asked;
            if !is_checked && self.paths.awaits_write_before(round.asked) {
                self.service.begin_check();
                round.observe_again(self.clock.tick());
                return None;
            }
            if reconcile && self.readiness.is_done() {
                self.note_reconciled();
                self.checkpoint.force();
            }
            round.stage = Stage::Committing(self.request_commit(), mark);
        }
        let Stage::Committing(generation, mark) = round.stage else { return None };
        // What the service has stored is safe whether or not the index can say so.
        let sends_only = matches!(round.goal, Goal::Flush { .. } | Goal::Drain);
        if !sends_only && !self.checkpoint.is_committed(generation) {
            return None;
        }
        // A parked path or a conflict would have been named. If one has moved again since, it is waited for.
        let is_clear = [Way::In, Way::Out].iter().all(|way| self.agenda.is_clear(*way, mark));
        if reconcile && mark > 0 && !(is_clear && round.settled == self.copies.settled()) {
            round.stage = Stage::Settling(mark);
            return None;
        }
        let outcome = self.answering().judge(&round.goal);
        if reconcile && outcome.verdict == Verdict::Done {
            let sent = self.outlet.counters().files_uploaded;
            if sent > 0 && !self.config.live {
                tracing::info!("sent {}", counted(sent as usize, "file"));
            }
            tracing::info!("mount sync cycle completed");
        }
        Some(outcome)
    }

    /// Whether the goal has seen what it needs to of the service.
    fn has_observed(&mut self, goal: &Goal, began: Tick) -> bool {
        match goal {
            Goal::Drain => true,
            // A listing stands in for a feed that is slow or failing, but cannot tell a peer's edit from a backup.
            Goal::Flush { .. } => {
                let awaits_feed =
                    self.service.is_draining() && !self.service.has_drained_since(began);
                self.service.check(began, self.paths.totals().sent_or_synced > 0)
                    && !(awaits_feed && self.paths.awaits_peers_change())
            }
            Goal::Reconcile { .. } => self.has_bootstrapped() && self.service.catch_up(began),
            Goal::Paths(paths) => {
                // Every listing is asked for, so that they run side by side.
                let wanted = paths.iter().flat_map(|path| {
                    [(path.parent(), Reach::Children), (path.clone(), Reach::Tree)]
                });
                let known =
                    wanted.filter(|(dir, reach)| !self.showing().peek(dir, *reach)).count() == 0;
                let is_early = !self.service.is_listed() && !self.readiness.is_done();
                // Until the first scan, a row may describe a file that is no longer there.
                known && (is_early || self.service.catch_up(began)) && self.scanner.has_scanned()
            }
        }
    }

    fn has_bootstrapped(&self) -> bool {
        self.readiness.is_done() || self.readiness.is_refused()
    }

    fn begin_settling(&mut self, goal: &Goal) {
        let Goal::Paths(tops) = goal else {
            self.scanning().end_rests();
            self.departures.complete_burst();
            self.agenda.push_all(self.sender.end_paces());
            return self.work();
        };
        for top in tops {
            let changed: Vec<_> =
                within(self.agenda.open(Way::In), top).map(|(path, _)| path.clone()).collect();
            let wanted: Vec<_> = self.showing().within(top).chain(changed).collect();
            self.fetching().demand(wanted.iter().cloned());
            for path in wanted {
                if self.agenda.is_in_flight(&path, Way::In) {
                    self.fetching().hurry(&path);
                }
            }
        }
        self.work();
    }

    /// Whether the work that was known at `mark` is done.
    fn has_settled(&mut self, goal: &Goal, mark: Tick) -> bool {
        let fetched = match goal {
            Goal::Paths(tops) => {
                let moved = tops.iter().flat_map(|top| within(self.departures.moved_gaps(), top));
                let sources =
                    moved.filter_map(|(_, source)| self.agenda.open(Way::In).get_key_value(source));
                let open = tops.iter().flat_map(|top| within(self.agenda.open(Way::In), top));
                // A run that sends nothing cannot settle a local change, nor need it.
                let is_local = |path| {
                    !self.config.live
                        && self.agenda.is_unsent(path)
                        && self.agenda.is_sendable(path)
                };
                return open.chain(sources).all(|(path, since)| *since > mark || is_local(path));
            }
            Goal::Reconcile { .. } => {
                self.has_bootstrapped() && self.agenda.is_clear(Way::In, mark)
            }
            // Where a file has changed on the service with no event, ours may turn out to be the only copy.
            Goal::Flush { .. } => {
                let has_feed = self.service.vantage().following;
                let is_in_doubt = |path| {
                    let row = self.paths.row(path);
                    let is_unsure = row.unconfirmed && row.base.is_some() && !has_feed;
                    is_unsure || self.paths.sight(path).unannounced
                };
                self.agenda
                    .open(Way::In)
                    .iter()
                    .all(|(path, since)| *since > mark || !is_in_doubt(path))
            }
            Goal::Drain => true,
        };
        let is_sent = self.scanner.has_tried(mark) && self.agenda.is_clear(Way::Out, mark);
        if !fetched || !is_sent || self.service.awaits_first_cursor() {
            return false;
        }
        // A displaced file may hold a save, which then has to be sent too.
        self.inspect_after(mark);
        self.work();
        let is_counted = self.copies.recount(self.disk.as_mut(), &mut self.outlet);
        is_counted && !self.placer.is_stuck() && self.agenda.is_clear(Way::Out, mark)
    }

    fn time_out(&mut self, round: &Round) -> Option<Outcome> {
        let now = self.clock.instant();
        round.deadline(self.progressed_at()).filter(|deadline| *deadline <= now)?;
        let cause = format!("the deadline passed after {:.1} s", round.waited(now).as_secs_f64());
        let outcome = self.answering().unfinished(&round.goal, &cause);
        // A daemon carries on past a caller's deadline.
        if !self.config.live {
            self.outlet.give_up(&outcome.message);
        }
        Some(outcome)
    }

    pub(super) fn abandon_goals(&mut self) {
        for round in self.goals.take() {
            let outcome = self.answering().unfinished(&round.goal, "the mount was stopped");
            self.outlet.emit(round.end(outcome));
        }
    }

    pub fn is_bootstrapped(&self) -> bool {
        self.readiness.is_done()
    }

    /// What `state.json` is to say.
    pub fn report(&self) -> Report {
        self.answering().report()
    }

    pub fn coverage(&self) -> Option<CoverageReport> {
        self.answering().coverage()
    }

    /// Looks at the disk first, so that the answer is about the present.
    pub fn explain(&mut self, path: RelPath) -> Explanation {
        let node = self.disk.stat(path.as_str()).ok();
        self.scanning().refresh_rules_above(&path);
        if node != Some(Node::Dir) && !self.scanner.passes_over(&path, self.paths.row(&path)) {
            self.paths.hint(&path, None);
            // A large file is not hashed for a question: the answer would only be that it is being read.
            if !matches!(node, Some(Node::File(stamp)) if self.chores.is_large(stamp.size)) {
                self.paths.forget_stamp(&path);
            }
            self.agenda.push(&path);
            self.work();
        }
        self.copies.recount(self.disk.as_mut(), &mut self.outlet);
        self.answering().explain(path, node)
    }

    pub fn unresolved(&mut self) -> Unresolved {
        self.copies.recount(self.disk.as_mut(), &mut self.outlet);
        Unresolved {
            conflicts: self.copies.open().iter().cloned().collect(),
            held_local_deletes: self.held(Side::Local),
            held_remote_deletes: self.held(Side::Remote),
        }
    }

    pub fn resolve(&mut self, resolution: &Resolution, answer: oneshot::Sender<Outcome>) {
        let settled = match resolution {
            Resolution::ConfirmDeletes => {
                Ok(format!("{} held deletes go ahead", self.settle_held(true)))
            }
            Resolution::RestoreDeletes => {
                Ok(format!("{} files are being restored", self.settle_held(false)))
            }
            Resolution::KeepLocal(conflicts) => self.settle_conflicts(conflicts, true),
            Resolution::KeepRemote(conflicts) => self.settle_conflicts(conflicts, false),
        };
        self.work();
        self.request_commit();
        let outcome = match settled {
            Ok(message) => Outcome::new(Verdict::Done, message),
            Err(message) => Outcome::new(Verdict::Failed, message),
        };
        self.outlet.emit(Effect::Answer(answer, outcome));
    }

    /// Stops at the first that cannot be settled.
    fn settle_conflicts(&mut self, conflicts: &[Conflict], local: bool) -> Result<String, String> {
        for conflict @ Conflict { path, .. } in conflicts {
            let settled = match self.placer.is_busy_with(path) {
                true => Err(io::Error::other("a newer version is being placed; run it again")),
                false => self.copies.settle(self.disk.as_mut(), conflict, local, &mut self.outlet),
            };
            settled.map_err(|error| format!("cannot settle the conflict on {path}: {error}"))?;
            if local {
                self.paths.chosen(path);
                self.outlet.changed(path);
                self.agenda.push(path);
            }
        }
        Ok(format!("settled {}", counted(conflicts.len(), "conflict")))
    }

    /// Has every file looked at, whatever the service does. Returns a mark for [`Engine::has_scanned`].
    pub fn request_scan(&mut self) -> u64 {
        self.scanning().end_rests();
        self.scanner.request_for_history(&mut self.clock)
    }

    /// Nothing, while that scan is under way.
    pub fn has_scanned(&self, mark: u64) -> Option<Result<(), String>> {
        let failure = || format!("part of the mirror cannot be read{}", self.outlet.postscript());
        self.scanner
            .has_tried(mark)
            .then(|| self.scanner.is_done(mark).then_some(()).ok_or_else(failure))
    }

    /// The rows at and below `top`.
    pub fn rows<'a>(&'a self, top: &'a RelPath) -> impl Iterator<Item = (&'a RelPath, &'a Row)> {
        self.paths.within(top)
    }

    pub fn is_parked(&self, path: &RelPath) -> bool {
        self.agenda.problem(path).is_some()
    }

    /// The paths whose remote changes are known, and are not on disk yet.
    pub fn unfetched(&self) -> Vec<RelPath> {
        self.agenda.open(Way::In).keys().cloned().collect()
    }

    /// Whether a file at this path would have no row, and so is none of the mirror's.
    pub fn passes_over(&self, path: &RelPath) -> bool {
        self.scanner.passes_over(path, self.paths.row(path))
    }

    /// The policy's verdict on what stands at the path, or might.
    pub fn verdict(&mut self, path: &RelPath, subject: Subject) -> policy::Verdict {
        self.scanning().refresh_rules_above(path);
        self.scanner.rules().verdict(path, subject)
    }

    /// Releases what the policy keeps local at these paths.
    pub fn add(&mut self, paths: &[RelPath]) -> Outcome {
        let (mut count, mut failures) = (0, Vec::new());
        for path in paths {
            match self.scanning().release(path) {
                Ok(files) => count += files,
                Err(why) => failures.push(PathNote::new(path, why)),
            }
        }
        let done = format!("{} may be sent", counted(count, "file"));
        if failures.is_empty() {
            return Outcome::new(Verdict::Done, done);
        }
        let message = format!("{done}, but {} cannot be added", counted(failures.len(), "path"));
        Outcome { paths: failures, ..Outcome::new(Verdict::Failed, message) }
    }

    pub fn unsent(&self, top: &RelPath) -> Vec<Unsent> {
        self.answering().unsent(top)
    }

    /// Makes the present holds last, as a restart does. Otherwise a restore would bring back enough
    /// files for the rest to pass as no mass delete.
    pub fn keep_holding(&mut self) {
        for side in Side::BOTH {
            if !self.held(side).is_empty() {
                self.agenda.push_all(self.departures.end_holds(side, &[], &mut self.paths));
            }
        }
        self.work();
    }

    /// Whether files that were set aside are yet to be put away.
    pub fn has_displaced(&self) -> bool {
        self.placer.has_displaced()
    }

    /// A restore has left this content at these paths. That undoes a peer's held deletes of them, and what a failure
    /// has left aside becomes a conflict copy.
    pub fn on_restored(&mut self, files: Vec<(RelPath, Option<Content>)>) {
        self.recover_displaced();
        for (path, content) in &files {
            if !self.passes_over(path) {
                self.scanning().compare_with_history(path, *content);
            }
        }
        let held = self.held(Side::Remote);
        let paths: Vec<_> = files
            .into_iter()
            .map(|(path, _)| path)
            .filter(|it| held.binary_search(it).is_ok())
            .collect();
        if !held.is_empty() && paths.len() == held.len() {
            self.agenda.push_all(self.departures.end_holds(Side::Remote, &held, &mut self.paths));
        }
        paths.iter().for_each(|path| self.paths.drop_base(path));
        self.agenda.push_all(paths);
        self.work();
    }

    /// Where the file that left `path` is now, if it was renamed.
    pub fn new_name(&self, path: &RelPath) -> Option<&RelPath> {
        self.departures.other_name(path)
    }
}
