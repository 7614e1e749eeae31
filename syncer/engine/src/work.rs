//! The way of one path off the worklist: it is examined, a step is decided on, and that is taken.

use std::{io, task::Poll, time::Duration};

use bytes::Bytes;
use relayfile_state::{Hash, RelPath, row::Local};

use crate::{
    Engine, Passage,
    decide::{Decision, PathView, decide, is_withdrawn},
    departures::Ruling,
    local::Node,
    paths::{Case, LocalChange},
    policy,
    problem::ProblemKind,
    scan,
    schedule::{
        agenda::{Gate, News, Queue, Standing},
        retries::{Way, fault_of_path},
    },
};

/// A step or two leads to another. More than this means that the disk keeps changing under them.
const MAX_STEPS: usize = 8;
/// A mirror that bootstraps again, as under other patterns, takes so many new files for possible new names.
const MAX_REFILL: usize = 10_000;
const BUSY_PATH_REST: Duration = Duration::from_millis(50);

impl Engine {
    /// Drains the worklist. Nothing that it calls comes back here.
    pub(crate) fn work(&mut self) {
        loop {
            while let Some((path, news)) = self.agenda.pop() {
                self.consider(&path, &news);
            }
            if self.agenda.behind(Gate::Rules).next().is_none()
                || self.scanner.awaits_rules(&self.paths, &self.agenda)
            {
                return;
            }
            self.agenda.open_gate(Gate::Rules);
        }
    }

    fn consider(&mut self, path: &RelPath, news: &News) {
        // One change of a path at a time. Its end has the path considered again.
        let is_being_sent = self.agenda.is_in_flight(path, Way::Out);
        if is_being_sent || self.placer.is_busy_with(path) {
            return self.scanning().put_off(path, is_being_sent);
        }
        self.agenda.retries_mut().forgive_revision(path, self.paths.row(path).remote.revision());
        let mut steps = (0..MAX_STEPS).map(|_| {
            let standing =
                self.step(path, news).unwrap_or_else(|error| self.on_disk_error(path, &error));
            self.after_placing();
            standing
        });
        let standing = match steps.find(|standing| *standing != Standing::Again) {
            Some(Standing::Queued(Queue::Read)) => {
                self.wait_out(path).unwrap_or(Standing::Queued(Queue::Read))
            }
            standing => {
                standing.unwrap_or_else(|| Standing::Until(self.clock.after(BUSY_PATH_REST)))
            }
        };
        self.record(path, standing);
    }

    fn step(&mut self, path: &RelPath, news: &News) -> io::Result<Standing> {
        if self.is_prepared(path) {
            self.scanning().put_off(path, false);
            return Ok(Standing::Behind(Gate::Ticket));
        }
        let (node, change) = match self.is_plainly_missing(path, news) {
            true => (Node::Absent, LocalChange::default()),
            false => match self.scanning().examine(path) {
                Poll::Ready(examined) => examined?,
                Poll::Pending => return Ok(Standing::Behind(Gate::Chore)),
            },
        };
        let case = self.paths.case(path, node);
        let departure = self.follow_departures(path, &case, change);
        let is_new_link = matches!(node, Node::Symlink(_)) && case.local != case.remote;
        let link = is_new_link.then(|| self.disk.read(path.as_str())).transpose()?;
        let verdict = self.scanning().judge(path, &case);
        let viewing = self.viewing();
        let facts = viewing.facts(
            path,
            (&case, link.as_ref().and_then(|it| Some(&it.body.held()?[..]))),
            news,
            (departure, &verdict),
        );
        let context = viewing.context(self.features_due());
        let decision = decide(&PathView { case: &case, facts }, &context);
        let replaces = matches!(
            decision,
            Decision::Download | Decision::Merge | Decision::Remove | Decision::Withdraw
        );
        let decision =
            match replaces.then(|| self.scanning().database_in_use(path, &case)).flatten() {
                Some(problem) => Decision::Park(problem, Some(self.clock.after(scan::WRITER_POLL))),
                None => decision,
            };
        tracing::trace!("{path}: {decision:?}, by {:?} trust in {:?}", case.trust, case.row);
        let lacks_bytes = matches!(decision, Decision::Download | Decision::Merge)
            && news.bytes_for(&case.row).is_none();
        let recalled = lacks_bytes.then(|| self.recall(path)).flatten();
        let remote = news.bytes_for(&case.row).or(recalled.as_ref());
        // An edit does not follow a rename.
        let is_edit =
            decision == Decision::Upload || (decision == Decision::Download && remote.is_some());
        if is_edit && self.departures.has_new_name(path) {
            tracing::warn!(
                "{path} was renamed on one side and written on the other, so both names stay"
            );
        }
        self.tell_policy((path, &case), (&decision, &verdict), remote)?;
        self.execute(path, &case, decision, remote)
    }

    /// The remote side's bytes, if they are on this machine. Only a listing's word will do for that: an
    /// event also names files that this token may not read, and need not say which are executable.
    fn recall(&mut self, path: &RelPath) -> Option<Bytes> {
        let hash = self.recallable(path).filter(|_| self.paths.take_listed(path))?;
        self.ledger.recall(path, hash)
    }

    /// After a failure, a read must show whether the file may be had.
    fn recallable(&self, path: &RelPath) -> Option<Hash> {
        let has_failed = self.agenda.retries().failing_since(path, Way::In).is_some();
        self.paths.row(path).remote.version().filter(|_| !has_failed)?.hash
    }

    /// The size of a peer's change that is about to be read, if the store has its bytes.
    fn size_in_store(&mut self, path: &RelPath) -> Option<usize> {
        let base = self.paths.row(path).base.map(|base| base.hash);
        let is_peers = self.readiness.is_done() && !self.fetcher.is_wanted(path);
        let hash = self.recallable(path).filter(|hash| is_peers && Some(*hash) != base)?;
        Some(self.ledger.load_base(path, hash)?.len())
    }

    fn tell_policy(
        &mut self,
        (path, case): (&RelPath, &Case),
        (decision, verdict): (&Decision, &policy::Verdict),
        remote: Option<&Bytes>,
    ) -> io::Result<()> {
        let has_no_users_files = self.scanner.found_nothing() && !self.readiness.is_bootstrapped();
        match (decision, remote) {
            (Decision::Ignore, _) => self.scanning().leave_local(path, verdict),
            _ if has_no_users_files => {}
            (Decision::Download | Decision::Merge, Some(new)) => {
                self.scanning().outlive_rules_at(path, case, new)?
            }
            (Decision::Remove | Decision::Withdraw, _) => {
                self.scanning().outlive_rules_at(path, case, &[])?
            }
            _ => {}
        }
        Ok(())
    }

    fn is_prepared(&self, path: &RelPath) -> bool {
        let moving_to = self.paths.row(path).moving_to();
        self.gaps.is_prepared(path) || moving_to.is_some_and(|to| self.gaps.is_prepared(to))
    }

    /// Whether looking at the disk can be left to the create, which overwrites nothing.
    fn is_plainly_missing(&self, path: &RelPath, news: &News) -> bool {
        let row = self.paths.row(path);
        let into_empty_mirror = self.scanner.found_nothing() && !self.service.is_listed();
        // A chore that is refused has lost the content, which would be fetched for it again.
        let is_large = news.bytes_for(row).is_some_and(|it| self.chores.is_large(it.len() as u64));
        row.is_only_remote()
            && !is_large
            && (news.bytes_for(row).is_some() || into_empty_mirror)
            && !self.paths.sight(path).hinted
            && self.agenda.problem(path).is_none()
    }

    /// Tells `departures` what has come to the path or left it, and returns how a departure stands.
    fn follow_departures(
        &mut self,
        path: &RelPath,
        case: &Case,
        change: LocalChange,
    ) -> Option<Ruling> {
        let (now, row) = (self.clock.instant(), &case.row);
        if let Some(since) = self.agenda.open(Way::Out).get(path).filter(|_| change.left) {
            self.goals.lose_sight(*since);
        }
        let others = self.departures.note_local(path, change, &mut self.paths, now);
        self.agenda.push_all(others);
        let was_ready =
            self.readiness.reconciled_at().is_some() && self.departures.len() < MAX_REFILL;
        let may_be_new = (self.readiness.is_bootstrapped() || was_ready)
            && self.paths.totals().all.bases > 0
            && !self.scope.is_lazy(path);
        self.departures.note_remote(path, case, may_be_new, now);
        let pause = self.agenda.retries().pause(path, Way::In, now);
        let withdrawn = is_withdrawn(case, pause.as_ref(), self.config.sync_mode);
        let is_record = || (self.scope.conventions().is_record)(&self.names.remote(path));
        let ruling = self.departures.track(
            (path, case),
            (withdrawn, is_record),
            &mut self.paths,
            &mut self.agenda,
            now,
        );
        // Its new name may have lost a conflict before the two were paired, or in an earlier run.
        let is_copy = row.local == Local::Absent && self.copies.has_inode(row.inode());
        ruling.map(|it| if it == Ruling::Cleared && is_copy { Ruling::Displaced } else { it })
    }

    fn execute(
        &mut self,
        path: &RelPath,
        case: &Case,
        decision: Decision,
        remote: Option<&Bytes>,
    ) -> io::Result<Standing> {
        match decision {
            Decision::Rest => return Ok(Standing::Settled),
            Decision::Linger(until) => {
                self.agenda.wake_at(path, until);
                return Ok(Standing::Settled);
            }
            Decision::LeaveForDemand => {
                self.gaps.leave_for_demand(&self.config, &self.scope, path);
                return Ok(Standing::Settled);
            }
            Decision::Ignore => {
                self.agenda.push_all(self.departures.vacate(path, self.clock.instant()));
                return Ok(Standing::Settled);
            }
            Decision::Wait(gate) => return Ok(Standing::Behind(gate)),
            Decision::WaitUntil(until) => return Ok(Standing::Until(until)),
            Decision::WaitOut(pause) => return Ok(self.agenda.wait_out(path, pause)),
            Decision::Park(problem, retry) => {
                retry.into_iter().for_each(|due| self.agenda.wake_at(path, due));
                return Ok(Standing::Parked(problem));
            }
            Decision::Upload => return Ok(Standing::Queued(Queue::Upload)),
            Decision::Delete => return Ok(Standing::Queued(Queue::Delete)),
            Decision::Read => return Ok(Standing::Queued(Queue::Read)),
            Decision::Download => {
                let may_place =
                    self.readiness.budget() != Some(0) || self.fetcher.is_demanded(path);
                remote.into_iter().for_each(|content| self.make_room_for(path, content));
                if remote.is_some() && case.local.is_none() {
                    self.scanning().look_for_users_dir(path);
                }
                return self.download(path, case, remote.filter(|_| may_place));
            }
            Decision::Merge => {
                return self.merge(path, case, remote);
            }
            Decision::FinishMove(to) => {
                return self.finish_move((path, &to), case, remote);
            }
            Decision::FinishPlacing => return self.finish_placing(path, case),
            Decision::Withdraw => return self.withdraw(path, case),
            Decision::Chmod => return self.chmod(path, case),
            Decision::Remove => return self.remove(path, case),
            Decision::Agree => self.agree(path, case)?,
            Decision::Renew => self.paths.agree(path, case.row.base, None),
            Decision::TrustBase => self.paths.trust_base(path),
            Decision::AdoptBase => self.paths.adopt_base(path, case.remote),
            Decision::ForgetWrite => self.paths.set_sending(path, None),
            Decision::Release => self.paths.set_held(path, false),
            Decision::Landed(landed) => self.on_landed(path, landed),
            Decision::Restore { denied } => self.undo_delete(path, denied),
        }
        Ok(Standing::Again)
    }

    /// What follows for the other parts from the files that were just placed or removed.
    pub(crate) fn after_placing(&mut self) {
        for (path, is_there) in self.placer.take_done() {
            self.scanning().reload_rules_at(&path);
            if self.readiness.reconciled_at().is_none() {
                self.scanning().note_first_rules(&path);
            }
            if is_there && self.readiness.count_placed() {
                self.request_commit();
            } else if !is_there {
                self.remove_dirs_above(&path);
            }
        }
    }

    /// A fault of the path parks it. A fault of the disk keeps it open, so that nothing claims to be done.
    pub(crate) fn on_disk_error(&mut self, path: &RelPath, error: &io::Error) -> Standing {
        self.paths.hint(path, None);
        // Where a remote file is yet to be placed, the disk keeps it out, whatever else it may hold there.
        let row = self.paths.row(path);
        let is_missing = row.base.is_none() && row.remote.version().is_some();
        if let Some(problem) =
            fault_of_path(error, if is_missing { Local::Absent } else { row.local })
        {
            self.agenda.retries_mut().refuse(path, Way::In, problem, &self.clock);
        } else {
            self.agenda.retries_mut().fail(path, Way::In, 0, &mut self.clock);
            self.fetcher.wait_for_space(self.clock.instant());
            self.outlet.report_disk_error(&format!("cannot sync {path}"), error);
        }
        self.wait_out(path).unwrap_or(Standing::Again)
    }

    /// How the path stands while it waits out a failure to read or place it.
    fn wait_out(&mut self, path: &RelPath) -> Option<Standing> {
        let pause = self.agenda.retries().pause(path, Way::In, self.clock.instant())?;
        Some(self.agenda.wait_out(path, pause))
    }

    pub(crate) fn record(&mut self, path: &RelPath, standing: Standing) {
        let differences = self.viewing().differences(path, &standing);
        match &standing {
            Standing::Queued(Queue::Read) if !self.agenda.queue(Queue::Read).contains(path) => {
                self.fetcher.note_wanted(path, differences.unsent);
                if let Some(size) = self.size_in_store(path) {
                    self.fetching().note_sparable(size as u64);
                }
            }
            Standing::Queued(Queue::Upload) if !self.agenda.queue(Queue::Upload).contains(path) => {
                self.sender.note_queued(path);
            }
            Standing::Parked(problem)
                if problem.kind == ProblemKind::ReadDenied
                    && self.agenda.problem(path) != Some(problem) =>
            {
                self.ledger.witness(path, Passage::Denied);
                self.fetcher.note_settled(path);
            }
            Standing::Behind(Gate::Feed) => self.service.want_drain(),
            Standing::Settled | Standing::Parked(_) => self.fetcher.note_settled(path),
            _ => {}
        }
        if standing == Standing::Settled {
            self.placer.note_settled(path);
        } else if matches!(standing, Standing::Parked(_)) {
            self.agenda.push_all(self.paths.row(path).moving_to().cloned());
        }
        self.tell_cache(path, &standing);
        let settled_at = (standing == Standing::Settled).then(|| self.clock.instant());
        self.agenda.record(path, standing, differences, self.clock.tick());
        self.agenda.push_all(self.departures.note_decided(path, settled_at, &mut self.paths));
    }
}
