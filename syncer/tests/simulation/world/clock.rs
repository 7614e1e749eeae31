//! Time: letting it pass, letting mounts work through it, and the quiet at the end of a run.
//!
//! An engine is woken only when it asked to be, so a missing timer shows.

use std::{
    ops::Range,
    sync::LazyLock,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_syncer::engine::Now;

use super::{MOUNTS, World, scene};
use crate::{
    disk::Faults,
    judge::Judge,
    mount::{INTERVAL, Mount},
    paths::is_private,
    service::Refusals,
    setup::Given,
    trace::{Act, Choice, Event, FaceCall, Incident, Mode, Question},
    verdict::{Branch, Fault, Property, Verdict},
};

/// Long enough for a daemon to poll the service and patrol its disk.
pub(super) const FULL_LOOK: Duration = INTERVAL.saturating_add(Duration::from_secs(2));
/// Once the faults have stopped, everything must settle by itself within this long.
const SETTLING_TIME: Duration = Duration::from_secs(400);
/// How long an engine may remember a file that is gone.
const LONGEST_MEMORY: Duration = Duration::from_secs(4000);
/// More turns than any honest work takes with the clock standing still.
const MAX_TURNS: u32 = 1000;

/// Shared, so that a clone's memory fits the world that it is put in.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

impl World {
    pub(super) fn now(&self) -> Now {
        Now { instant: *EPOCH + self.elapsed, wall: Timestamp::UNIX_EPOCH + self.elapsed }
    }

    pub(super) fn wait(&mut self, time: Duration) -> Verdict {
        self.elapsed += time;
        self.expire_forks()?;
        (0..MOUNTS).try_for_each(|at| self.wake(at).map(drop))
    }

    pub(super) fn work(&mut self, mounts: Range<usize>, time: Duration) -> Verdict {
        let (end, mishaps, mark) = (self.elapsed + time, self.wire.mishaps(), self.service.mark());
        let mut quiet_since = (self.elapsed, mark);
        loop {
            self.work_now(mounts.clone())?;
            if self.service.mark() != quiet_since.1 {
                quiet_since = (self.elapsed, self.service.mark());
            }
            if self.elapsed == end {
                break;
            }
            let wakes = mounts.clone().filter_map(|at| self.next_wake(at));
            self.elapsed = wakes.fold(end, Duration::min);
        }
        if end - quiet_since.0 >= FULL_LOOK && mishaps == self.wire.mishaps() {
            for at in mounts {
                if self.is_at_rest(at) {
                    self.judge.note_agreement(scene!(self), at);
                }
            }
        }
        Ok(())
    }

    /// Delivers everything that is not stalled, and all that follows from it.
    fn work_now(&mut self, mounts: Range<usize>) -> Verdict {
        for _ in 0..MAX_TURNS {
            let mut is_busy = false;
            for at in mounts.clone() {
                is_busy |= self.deliver_hints(at)?
                    | self.serve_socket(at)?
                    | self.pass_message(at, 0)?
                    | self.advance_branch(at)?
                    | self.advance_publication(at)?
                    | self.report_chore(at)?
                    | self.run_chore(at)?
                    | self.finish_commit(at)?
                    | self.wake(at)?;
            }
            if !is_busy {
                return Ok(());
            }
        }
        Property::Spinning.broken("the mounts keep working while no time passes")
    }

    fn next_wake(&self, at: usize) -> Option<Duration> {
        let wake = self.mounts[at].process.as_ref()?.engine.next_wake()?;
        Some(wake.saturating_duration_since(*EPOCH))
    }

    fn wake(&mut self, at: usize) -> Result<bool, Fault> {
        let is_due = self.next_wake(at).is_some_and(|wake| wake <= self.elapsed);
        if is_due {
            self.tell(at, |_| {})?;
        }
        Ok(is_due)
    }

    fn is_at_rest(&self, at: usize) -> bool {
        let mount = &self.mounts[at];
        let Some(process) = mount.process.as_ref().filter(|it| it.mode.is_live()) else {
            return false;
        };
        let files = mount.files.borrow();
        let is_undisturbed =
            files.writer.is_none() && files.faults.failing.1 == 0 && !files.faults.full;
        is_undisturbed
            && !process.is_socket_stalled
            && !process.is_worker_stalled
            && !self.is_awaiting(at)
            && Judge::is_idle(&process.engine.report())
    }

    /// Whether a call of the mount's is on its way, or a caller of its own is waiting.
    pub(super) fn is_awaiting(&self, at: usize) -> bool {
        let has_goal = self.mounts[at].process.as_ref().is_some_and(|it| it.goal.is_some());
        has_goal
            || self.wire.carries(at)
            || self.faces[at].is_busy()
            || self.publications.is_busy(at)
    }

    /// What a rule has once kept stays local until its user releases it, as do edits of a peer's file of that name.
    fn add_kept(&mut self, at: usize) -> Verdict {
        let files = self.mounts[at].files.borrow();
        let is_owed = |path: &&str| {
            path.split('/').any(|name| name.ends_with(".log"))
                || self.service.changes_of(path, 0).next().is_some()
        };
        let kept = files.mirrored().map(|it| it.0).filter(|it| crate::paths::is_ignored(it, true));
        let kept = kept.filter(is_owed);
        let kept: Vec<_> = kept.map(|path| relayfile_state::RelPath::new(path).unwrap()).collect();
        drop(files);
        if kept.is_empty() { Ok(()) } else { self.tell(at, |engine| drop(engine.add(&kept))) }
    }

    /// Ends the faults, and has a daemon run in every sandbox. What the service refuses must block
    /// nothing else, so it is allowed only once the rest has converged.
    pub(super) fn settle(&mut self) -> Verdict {
        self.log(format_args!("== the faults stop"));
        self.wire.calm();
        self.publications.calm();
        self.service.blank_once(false);
        for at in self.used_mounts() {
            self.mounts[at].files.borrow_mut().faults =
                Faults { are_over: true, ..Faults::default() };
            self.mounts[at].files.borrow_mut().close("");
            self.befall(at, Event::Release)?;
            self.call_face(at, FaceCall::Resume)?;
            if !self.mounts[at].mode().is_some_and(Mode::is_live) {
                self.crash(at);
                self.befall(at, Event::Start(Mode::Daemon))?;
            }
        }

        self.end_branch()?;
        self.used_mounts().into_iter().try_for_each(|at| self.end_review(at))?;
        if self.service.refusals.any() || self.mounts.iter().any(|mount| mount.has_narrow_token) {
            self.converge(true)?;
            self.log(format_args!("== the refusals stop"));
            self.service.refusals = Refusals::default();
            for at in self.used_mounts() {
                self.befall(at, Event::NarrowToken(false))?;
            }
        }
        // A file that was too large is not sent again within the hour, unless somebody asks.
        if self.judge.reached.contains(&Branch::TooLarge) {
            self.work(0..MOUNTS, FULL_LOOK)?;
            self.used_mounts()
                .into_iter()
                .try_for_each(|at| self.befall(at, Event::Ask(Question::LenientFlush)))?;
        }
        self.converge(false)?;
        if self.uncover()? {
            self.converge(false)?;
        }
        self.judge.check_end(scene!(self))?;
        if self.setup.is(Given::Emptied) { self.check_all_is_forgotten() } else { Ok(()) }
    }

    fn check_all_is_forgotten(&mut self) -> Verdict {
        self.log(format_args!("== every file is removed"));
        self.disturb_service(Incident::Remove(String::new()))?;
        for at in self.used_mounts() {
            let files = self.mounts[at].files.borrow();
            let tops = files.children("").filter(|top| !is_private(top));
            let tops: Vec<_> = tops.map(String::from).collect();
            drop(files);
            tops.into_iter().try_for_each(|top| self.act(at, &Act::Remove(top)))?;
        }
        self.setup = self.setup.less(Given::Restoring);
        self.converge(false)?;
        let footprint =
            |mount: &Mount| mount.process.as_ref().map_or(0, |it| it.engine.footprint());
        let deadline = self.elapsed + LONGEST_MEMORY;
        while let Some(at) = self.mounts.iter().position(|mount| footprint(mount) > 0) {
            if self.elapsed > deadline {
                let entries = footprint(&self.mounts[at]);
                return Property::Leaked
                    .broken(format!("mount {at} has {entries} entries, and no files"));
            }
            self.wait(Duration::from_secs(200))?;
            self.work_now(0..MOUNTS)?;
        }
        Ok(())
    }

    fn converge(&mut self, has_refusals: bool) -> Verdict {
        let (deadline, mut stride) = (self.elapsed + SETTLING_TIME, Duration::from_millis(700));
        let is_restoring = self.setup.is(Given::Restoring);
        let ruling = if is_restoring { Choice::RestoreDeletes } else { Choice::ConfirmDeletes };
        loop {
            self.used_mounts().into_iter().try_for_each(|at| self.add_kept(at))?;
            self.work(0..MOUNTS, stride)?;
            stride = (2 * stride).min(INTERVAL);
            let mut first_difference = None;
            for at in self.used_mounts() {
                let report =
                    self.mounts[at].process.as_ref().expect("it was started").engine.report();
                let waiting = self.is_awaiting(at).then(|| "a caller is still waiting".into());
                let difference = self.judge.difference(scene!(self), at, &report, has_refusals);
                first_difference = first_difference.or(difference.or(waiting).map(|it| (at, it)));
                if report.held_deletes != Default::default() {
                    first_difference.get_or_insert((at, "deletes are held".into()));
                    self.befall(at, Event::Resolve(ruling))?;
                }
            }
            let Some((at, difference)) = first_difference else { return Ok(()) };
            if self.elapsed > deadline {
                return Property::Stuck.broken(format!("in mount {at}, {difference}"));
            }
        }
    }

    pub(super) fn used_mounts(&self) -> Vec<usize> {
        (0..MOUNTS).filter(|at| self.mounts[*at].is_used).collect()
    }
}
