//! What happens to a sandbox: its process starts, is asked things and ends, and its machine fails.

use std::time::Duration;

use futures_channel::oneshot;
use relayfile_state::RelPath;
use relayfile_syncer::request::{Goal, Patience, Resolution};

use super::{World, scene};
use crate::{
    cover::Cover,
    mount::Mount,
    service::Author,
    setup::Safeguard,
    trace::{Choice, Event, Mode, Question},
    verdict::{Branch, Fault, Verdict},
};

impl Question {
    fn goal(self) -> Goal {
        match self {
            Self::Flush => Goal::Flush { strict: true },
            Self::LenientFlush => Goal::Flush { strict: false },
            Self::Drain => Goal::Drain,
            Self::Reconcile => Goal::Reconcile { full: false },
            Self::FullReconcile => Goal::Reconcile { full: true },
        }
    }
}

impl World {
    pub(super) fn befall(&mut self, at: usize, event: Event) -> Verdict {
        let files = self.mounts[at].files.clone();
        match event {
            Event::Start(mode) => return self.start(at, mode),
            Event::Cover(cover) => {
                self.mounts[at].next_cover = cover;
                self.judge.may_refetch |= !matches!(cover, Cover::Whole | Cover::Lazy);
            }
            Event::Stop => return self.stop(at),
            Event::Crash => self.crash(at),
            Event::DieAfter(writes) => files.borrow_mut().faults.life = Some(writes),
            Event::PowerCut(tears, notes) => return self.cut_power(at, tears, notes),
            Event::Wipe => self.wipe(at),
            Event::CloneTo(other) => return self.clone_mount(at, other),
            Event::DiskFails(after, count) => files.borrow_mut().faults.failing = (after, count),
            Event::DiskFull(full) => files.borrow_mut().faults.full = full,
            Event::LoseNotes(count) => {
                files.borrow_mut().faults.lost_notes = count;
                self.judge.shaken = true;
            }
            Event::LoseCommit => {
                let paths = self.mounts[at].stored.borrow_mut().lose_commit();
                self.judge.lost_power(at, &paths);
                return self.cut_power(at, true, 0);
            }
            Event::NarrowToken(narrow) => {
                self.mounts[at].has_narrow_token = narrow;
                self.judge.has_denials |= narrow;
                let grants = self.mounts[at].grants(self.setup);
                return self.tell(at, |engine| engine.set_grants(grants));
            }
            Event::Ask(_) if self.mounts[at].mode() == Some(Mode::Fetch) => {}
            Event::Ask(question) if self.mounts[at].is_on_branch => {
                self.ask_on_branch(at, question.goal())
            }
            Event::Branch(event) => return self.befall_branch(at, event),
            Event::Ask(question) => return self.ask(at, question.goal()),
            Event::AskPath(path) => {
                return self.ask(at, Goal::Paths(vec![RelPath::new(&path).unwrap()]));
            }
            Event::Resolve(choice) => return self.resolve(at, choice),
            Event::Publish(top) => self.begin_publishing(at, &top),
            Event::SpoilFork(fate, call) => self.publications.doom(at, fate, call),
            Event::Scan => drop(self.scan(at)?),
            Event::Restore(top, steps) => return self.restore(at, &top, Some(steps)),
            Event::Discard(top) => return self.restore(at, &top, None),
            Event::Hear => drop(self.deliver_hints(at)?),
            Event::Miss => files.borrow_mut().miss_hints(),
            Event::Commit => drop(self.finish_commit(at)?),
            Event::CommitFails if self.mounts[at].stored.borrow().is_committing() => {
                return self.tell(at, |engine| engine.on_commit(Err("the disk is full".into())));
            }
            Event::FlushFails
                if self.mounts[at].process.is_some()
                    && self.mounts[at].stored.borrow().is_committing() =>
            {
                let lost = self.mounts[at].stored.borrow_mut().fail_flush(&mut files.borrow_mut());
                lost.iter().for_each(|(path, _, text)| {
                    self.judge.tore(scene!(self), at, path.as_str(), text)
                });
                self.judge.shaken = true;
                let damaged = lost.into_iter().map(|(path, damage, _)| (path, damage)).collect();
                return self.tell(at, |engine| engine.on_damage(damaged));
            }
            Event::CommitFails | Event::FlushFails => {}
            Event::Chore => drop(self.run_chore(at)?),
            Event::Done => drop(self.report_chore(at)?),
            Event::StallWorker => {
                self.mounts[at].process.iter_mut().for_each(|it| it.is_worker_stalled = true)
            }
            Event::Socket => drop(self.serve_socket(at)?),
            Event::DropSocket => return self.drop_socket(at),
            Event::Outage(route, time) => {
                self.wire.cut_off(at, route, self.elapsed + Duration::from_millis(time))
            }
            Event::Pass(nth) => drop(self.pass_message(at, nth)?),
            Event::StallSocket => {
                self.mounts[at].process.iter_mut().for_each(|it| it.is_socket_stalled = true)
            }
            Event::Release => {
                if let Some(process) = &mut self.mounts[at].process {
                    (process.is_socket_stalled, process.is_worker_stalled) = (false, false);
                }
                self.wire.release(at);
                self.publications.release(at);
                self.branches.release(at);
            }
        }
        Ok(())
    }

    fn start(&mut self, at: usize, mode: Mode) -> Verdict {
        if self.mounts[at].process.is_some() {
            return Ok(());
        }
        self.starts += 1;
        let unnoted = self.mounts[at].stored.borrow_mut().take_unnoted();
        if !unnoted.is_empty() {
            self.judge.lost_power(at, &unnoted);
        }
        // After a crash, one of these that its user has removed unheard comes back.
        if !std::mem::take(&mut self.mounts[at].was_stopped) {
            let Mount { stored, files, .. } = &self.mounts[at];
            let mut missing = stored.borrow().marked();
            missing.retain(|path| files.borrow().text(path).is_none());
            missing.into_iter().for_each(|path| self.judge.wrote_unseen(at, path));
        }
        self.judge.started(&self.service, at, self.mounts[at].next_cover);
        let now = self.now();
        self.mounts[at].start(mode, self.setup, now, self.service.mark(), self.starts);
        self.join_branch(at);
        self.tell(at, |_| {})
    }

    fn stop(&mut self, at: usize) -> Verdict {
        let now = self.now();
        let mut disk = self.mounts[at].disk(self.setup, false);
        let mount = &mut self.mounts[at];
        let Some(process) = &mut mount.process else { return Ok(()) };
        process.engine.set_time(now);
        while !process.engine.wind_down() && !mount.files.borrow().faults.has_died() {
            if mount.stored.borrow().is_committing() {
                mount.stored.borrow_mut().finish_commit(&mut mount.files.borrow_mut(), self.setup);
                process.engine.on_commit(Ok(()));
                continue;
            }
            process.chores.extend(process.engine.take_chores());
            let done = process
                .done
                .pop_front()
                .or_else(|| Some(process.chores.pop_front()?.run(&mut disk)));
            process
                .engine
                .on_chore(done.expect("an engine that is ending waits for a commit or a chore"));
        }
        mount.was_stopped = !mount.files.borrow().faults.has_died();
        self.crash(at);
        self.judge_disk(at)
    }

    pub(super) fn crash(&mut self, at: usize) {
        self.log(format_args!("mount {at} ends"));
        self.mounts[at].process = None;
        self.faces[at] = Default::default();
        self.wire.orphan(at);
        self.publications.orphan(at);
        self.branches.orphan(at);
        let mut files = self.mounts[at].files.borrow_mut();
        files.unwatch();
        files.faults.life = None;
    }

    fn cut_power(&mut self, at: usize, tears: bool, surviving_notes: usize) -> Verdict {
        self.crash(at);
        let mut files = self.mounts[at].files.borrow_mut();
        files.close("");
        let torn = if tears { files.tear() } else { Vec::new() };
        files.flush("");
        drop(files);
        torn.iter().for_each(|(path, before)| self.judge.tore(scene!(self), at, path, before));
        let mut stored = self.mounts[at].stored.borrow_mut();
        let (mut writes, noted) = (stored.noted_writes(), stored.cut_power(surviving_notes));
        let left = stored.noted_writes();
        drop(stored);
        writes.retain(|path, key| left.get(path) != Some(key));
        self.judge.forgot_writes(at, writes.into_keys());
        self.judge.lost_power(at, &noted);
        self.judge_disk(at)
    }

    /// The directory is emptied while nothing runs.
    fn wipe(&mut self, at: usize) {
        self.crash(at);
        let texts: Vec<_> =
            self.mounts[at].files.borrow().within("").map(|it| it.1.clone()).collect();
        self.mounts[at].files.borrow_mut().wipe();
        if self.setup.keeps(Safeguard::Lineage) {
            self.mounts[at].stored.borrow_mut().suspect_directory();
        }
        self.judge.wiped(scene!(self), at, &texts);
    }

    /// A second world that takes the same steps has the same mount in it, down to its random numbers.
    fn clone_mount(&mut self, from: usize, to: usize) -> Verdict {
        if self.mounts[to].is_used
            || self.mounts[from].process.is_none()
            || self.faces[from].is_busy()
            || self.publications.is_busy(from)
        {
            return Ok(());
        }
        let mut twin = Self::new(self.setup, false);
        let (_, earlier) = self.trace.0.split_last().expect("this is a step");
        earlier.iter().try_for_each(|step| twin.take(step.clone()))?;
        self.mounts[to] = std::mem::take(&mut twin.mounts[from]);
        self.mounts[to].files.borrow_mut().faults.racing = None;
        self.mounts[to].process.iter_mut().for_each(|process| process.goal = None);
        self.judge.cloned(&self.mounts[to].files.borrow(), from, to);
        self.wire.share_downtime(from, to);
        self.drop_connections(to, twin.wire.calls(from))
    }

    fn ask(&mut self, at: usize, goal: Goal) -> Verdict {
        let asked = self.judge.ask(scene!(self), at, goal.clone());
        let Some(process) = self.mounts[at].process.as_mut().filter(|it| it.goal.is_none()) else {
            return Ok(());
        };
        let (answer, answered) = oneshot::channel();
        process.goal = Some((asked, answered));
        self.tell(at, |engine| {
            if let Goal::Paths(tops) = &goal {
                tops.iter().for_each(|top| engine.pin(top));
            }
            engine.reach(goal, Patience::default(), answer)
        })
    }

    /// Settles the first open conflict, or all held deletes.
    fn resolve(&mut self, at: usize, choice: Choice) -> Verdict {
        let (now, files) = (self.now(), self.mounts[at].files.clone());
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        process.engine.set_time(now);
        let open = process.engine.unresolved();
        let held = open.held_local_deletes.iter().chain(&open.held_remote_deletes);
        let resolution = match (choice, open.conflicts.first().cloned()) {
            (Choice::KeepLocal, Some(conflict)) => {
                let (files, path) = (files.borrow(), conflict.path.as_str());
                self.judge.settling(scene!(self), at, &conflict.copy);
                self.judge.saved(
                    Author::Mount(at),
                    path,
                    files.text(path),
                    files.text(&conflict.copy),
                );
                self.judge.reached.insert(Branch::ConflictSettled);
                Resolution::KeepLocal(vec![conflict])
            }
            (Choice::KeepRemote, Some(conflict)) => {
                let (files, path) = (files.borrow(), conflict.path.as_str());
                self.judge.settling(scene!(self), at, &conflict.copy);
                self.judge.kept_remote(at, path, files.text(&conflict.copy), files.text(path));
                Resolution::KeepRemote(vec![conflict])
            }
            (Choice::KeepLocal | Choice::KeepRemote, None) => return self.tell(at, |_| {}),
            (Choice::ConfirmDeletes, _) => Resolution::ConfirmDeletes,
            (Choice::RestoreDeletes, _) => Resolution::RestoreDeletes,
        };
        if matches!(choice, Choice::ConfirmDeletes | Choice::RestoreDeletes) {
            self.judge.ruled_on(at, held.map(ToString::to_string));
        }
        self.log(format_args!("user {at} chooses {resolution:?}"));
        self.tell(at, |engine| engine.resolve(&resolution, oneshot::channel().0))
    }

    /// Returns whether there were any.
    pub(super) fn deliver_hints(&mut self, at: usize) -> Result<bool, Fault> {
        let hints = std::mem::take(&mut self.mounts[at].files.borrow_mut().hints);
        if hints.is_empty() {
            return Ok(false);
        }
        self.log(format_args!("mount {at} hears {hints:?}"));
        self.tell(at, |engine| engine.on_hints(hints)).map(|()| true)
    }

    /// Returns whether there was one.
    pub(super) fn run_chore(&mut self, at: usize) -> Result<bool, Fault> {
        let mut disk = self.mounts[at].disk(self.setup, false);
        let process = self.mounts[at].process.as_mut().filter(|it| !it.is_worker_stalled);
        let Some((chore, process)) = process.and_then(|it| Some((it.chores.pop_front()?, it)))
        else {
            return Ok(false);
        };
        process.done.push_back(chore.run(&mut disk));
        self.judge_disk(at)?;
        self.has_died(at);
        Ok(true)
    }

    /// Returns whether one was done.
    pub(super) fn report_chore(&mut self, at: usize) -> Result<bool, Fault> {
        let Some(done) = self.mounts[at].process.as_mut().and_then(|it| it.done.pop_front()) else {
            return Ok(false);
        };
        self.log(format_args!("mount {at} hears {done:?}"));
        self.judge.reached.insert(Branch::ChoreDone);
        self.tell(at, |engine| engine.on_chore(done)).map(|()| true)
    }

    /// Returns whether one was under way.
    pub(super) fn finish_commit(&mut self, at: usize) -> Result<bool, Fault> {
        let mount = &self.mounts[at];
        if mount.process.is_none() || !mount.stored.borrow().is_committing() {
            return Ok(false);
        }
        self.log(format_args!("mount {at} commits"));
        mount.stored.borrow_mut().finish_commit(&mut mount.files.borrow_mut(), self.setup);
        self.tell(at, |engine| engine.on_commit(Ok(()))).map(|()| true)
    }
}
