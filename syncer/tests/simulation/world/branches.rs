//! Sandboxes on a branch: the real sessions, polled by hand, and their requests about forks.

mod desk;
mod ending;

use std::{
    collections::BTreeMap,
    io,
    pin::Pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake},
    time::Duration,
};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{Hash, RemoteRoot};
use relayfile_syncer::{
    branch::{self, MEMORY_FILE},
    request::{Goal, Outcome},
};

pub use self::desk::{Desk, NAME};
use self::desk::{Request, Serve};
use super::{MOUNTS, World, scene};
use crate::{
    branches::{LAG, LAGGARD},
    text::Text,
    trace::{BranchEvent, Fate},
    verdict::{Branch, Fault, Verdict},
};

/// No request is on its way for longer.
const LONGEST_FLIGHT: Duration = Duration::from_secs(100);

#[derive(Default)]
pub struct Branches {
    sandboxes: [Sandbox; MOUNTS],
}

#[derive(Default)]
struct Sandbox {
    desk: Option<Rc<Desk>>,
    /// A daemon's own round, and a caller's command.
    tasks: [Option<Task>; 2],
    flights: Vec<Flight>,
    /// Fates, each with how many requests pass before it.
    traps: Vec<(Fate, usize)>,
    ancestors: BTreeMap<Hash, Bytes>,
}

const KEEPER: usize = 0;
const CALLER: usize = 1;

struct Task {
    /// It ends with the answer to a goal, if it was asked for one.
    work: Pin<Box<dyn Future<Output = Option<Outcome>>>>,
    alarm: Arc<Alarm>,
}

struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct Flight {
    leg: Leg,
    lose: Rc<dyn Fn()>,
    /// When it left, and how many resets there had been.
    sent: (Duration, u32),
    fate: Option<Fate>,
    is_stalled: bool,
}

enum Leg {
    Request(Serve),
    Reply(Box<dyn FnOnce()>),
}

impl Branches {
    pub fn desk(&self, at: usize) -> Option<Rc<Desk>> {
        self.sandboxes[at].desk.clone()
    }

    /// The mount's process has ended, which does not stop its requests.
    pub fn orphan(&mut self, at: usize) {
        (self.sandboxes[at].desk, self.sandboxes[at].tasks) = Default::default();
    }

    pub fn release(&mut self, at: usize) {
        self.sandboxes[at].flights.iter_mut().for_each(|it| it.is_stalled = false);
    }

    fn is_busy(&self, at: usize) -> bool {
        let Sandbox { tasks, flights, .. } = &self.sandboxes[at];
        tasks.iter().any(Option::is_some) || !flights.is_empty()
    }

    fn spawn<F: Future<Output = Option<Outcome>> + 'static>(
        &mut self,
        (at, slot): (usize, usize),
        work: impl FnOnce(Rc<Desk>) -> F,
    ) -> bool {
        let Sandbox { desk: Some(desk), tasks, .. } = &mut self.sandboxes[at] else { return false };
        let is_free = tasks[slot].is_none();
        let alarm = Arc::new(Alarm(true.into()));
        tasks[slot].get_or_insert_with(|| Task { work: Box::pin(work(desk.clone())), alarm });
        is_free
    }
}

impl World {
    /// For a process that has just started.
    pub(super) fn join_branch(&mut self, at: usize) {
        let mount = &self.mounts[at];
        let Some(process) = mount.process.as_ref().filter(|_| mount.is_on_branch) else { return };
        let branch = branch::Branch::new(NAME.into());
        let json = mount.files.borrow().text(&format!(".relay/{MEMORY_FILE}")).cloned();
        let json = json.map(|it| it.bytes().clone()).unwrap_or_default();
        let anew = branch.recall(&json, process.engine.is_bootstrapped()).unwrap();
        if anew.is_some_and(|json| self.remember(at, &json).is_err()) {
            return self.crash(at);
        }
        let root = RemoteRoot::new(&self.setup.remote("")).unwrap();
        let (registry, now, last_date, requests) = Default::default();
        let desk = Desk { at, branch, root, registry, now, last_date, requests };
        self.branches.sandboxes[at].desk = Some(Rc::new(desk));
    }

    fn clock_of(&self, at: usize) -> Timestamp {
        self.now().wall - if at == LAGGARD { LAG } else { Duration::ZERO }
    }

    /// As the real one, it is not flushed.
    fn remember(&mut self, at: usize, json: &[u8]) -> io::Result<()> {
        let mut files = self.mounts[at].files.borrow_mut();
        if !files.faults.lives_on() || files.faults.full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        files.make_dirs(".relay", None);
        files.replace(&format!(".relay/{MEMORY_FILE}"), Text::new(json, false));
        Ok(())
    }

    pub(super) fn ask_on_branch(&mut self, at: usize, goal: Goal) {
        let (asked, now) = (goal.clone(), self.now().wall - LAG);
        let reach = async |desk: Rc<Desk>| Some(desk.session().reach(goal).await);
        if self.branches.spawn((at, CALLER), reach) {
            self.judge.ask_on_branch(scene!(self), at, asked, now);
        }
    }

    pub(super) fn befall_branch(&mut self, at: usize, event: BranchEvent) -> Verdict {
        match event {
            BranchEvent::Keep => {
                self.branches.spawn((at, KEEPER), async |desk| {
                    match desk.branch.is_loaded() {
                        true => drop(desk.session().store_saves().await),
                        false => drop(desk.session().reach(Goal::Reconcile { full: false }).await),
                    }
                    None
                });
            }
            BranchEvent::Discard => {
                self.branches.spawn((at, CALLER), async |desk| {
                    branch::discard(&*desk, NAME).await.ok();
                    None
                });
            }
            BranchEvent::GiveUp => self.branches.sandboxes[at].tasks[CALLER] = None,
            BranchEvent::Spoil(fate, nth) => self.branches.sandboxes[at].traps.push((fate, nth)),
            BranchEvent::Advance(count) => {
                return (0..count).try_for_each(|_| self.advance_branch(at).map(drop));
            }
            BranchEvent::KeepBoth => return self.keep_both(at),
            BranchEvent::Lose => {
                let id = self.service.forks.branch().unwrap_or_default().to_owned();
                return self.change_forks(true, |world| drop(world.service.forks.discard(&id)));
            }
        }
        Ok(())
    }

    pub(super) fn expire_forks(&mut self) -> Verdict {
        let now = self.now().wall;
        self.change_forks(true, |world| world.service.forks.expire(now))
    }

    /// Has the judge look at what the branch no longer has after `change`.
    pub(super) fn change_forks(
        &mut self,
        is_disaster: bool,
        change: impl FnOnce(&mut Self),
    ) -> Verdict {
        let before: Vec<_> = self.service.shelved().map(|(_, text)| text.clone()).collect();
        let fork = self.service.forks.branch().map(String::from);
        change(self);
        let now = self.service.forks.branch();
        let is_discarded = now.is_none();
        let is_renewed = !before.is_empty() && !is_discarded && now != fork.as_deref();
        self.judge.reached.extend(is_renewed.then_some(Branch::Renewed));
        self.judge.reached.extend(self.service.forks.is_lost().then_some(Branch::ForkLost));
        if !self.service.is_fenced() {
            let late = Text::of(&Vec::from_iter(std::mem::take(&mut self.service.forks.late)));
            self.judge.reached.extend(late.lines().first().map(|_| Branch::WroteAmidRenewal));
            self.judge.forks_changed(scene!(self), &[late], true)?;
        }
        self.judge.forks_changed(scene!(self), &before, is_disaster || is_discarded)
    }

    /// Returns whether anything moved.
    pub(super) fn advance_branch(&mut self, at: usize) -> Result<bool, Fault> {
        let (now, sent) = (self.clock_of(at), (self.elapsed, self.service.resets));
        let Sandbox { desk, tasks, flights, traps, .. } = &mut self.branches.sandboxes[at];
        desk.iter().for_each(|desk| desk.now.set(now));
        for slot in tasks {
            let Some(task) = slot.as_mut().filter(|it| it.alarm.0.swap(false, Relaxed)) else {
                continue;
            };
            let waker = task.alarm.clone().into();
            let Poll::Ready(answer) = task.work.as_mut().poll(&mut Context::from_waker(&waker))
            else {
                return Ok(true);
            };
            *slot = None;
            let Some(outcome) = answer else { return Ok(true) };
            self.log(format_args!("mount {at} answers {outcome:?}"));
            return self.judge.check_on_branch(scene!(self), at, &outcome).map(|()| true);
        }
        match desk.as_ref().and_then(|desk| desk.requests.borrow_mut().pop_front()) {
            Some(Request::Local(work)) => {
                work(self)?;
                self.judge_disk(at)?;
                self.has_died(at);
            }
            Some(Request::Remote(serve, lose)) => {
                let fate = traps.iter().position(|it| it.1 == 0).map(|it| traps.remove(it).0);
                traps.iter_mut().for_each(|it| it.1 = it.1.saturating_sub(1));
                flights.push(Flight {
                    leg: Leg::Request(serve),
                    lose,
                    sent,
                    fate,
                    is_stalled: false,
                });
            }
            None => {
                let Some(next) = flights.iter().position(|it| !it.is_stalled) else {
                    return Ok(false);
                };
                let flight = flights.remove(next);
                self.pass_branch_flight(at, flight)?;
            }
        }
        Ok(true)
    }

    fn pass_branch_flight(&mut self, at: usize, mut flight: Flight) -> Verdict {
        let is_lost = self.elapsed > flight.sent.0 + LONGEST_FLIGHT
            || flight.sent.1 < self.service.resets
            || self.wire.is_down(at, self.elapsed);
        let fate = flight.fate.take();
        if is_lost || matches!(fate, Some(Fate::LoseRequest | Fate::LoseReply | Fate::TimeOut)) {
            (flight.lose)();
        }
        flight.is_stalled =
            matches!(fate, Some(Fate::StallRequest | Fate::StallReply | Fate::TimeOut));
        match (flight.leg, fate) {
            _ if is_lost => return Ok(()),
            (_, Some(Fate::LoseRequest)) => return Ok(()),
            (Leg::Reply(deliver), _) => {
                deliver();
                return Ok(());
            }
            (request, Some(Fate::StallRequest | Fate::TimeOut)) => flight.leg = request,
            (Leg::Request(serve), _) => {
                let mut reply = None;
                self.expire_forks()?;
                self.change_forks(false, |world| {
                    reply = Some(serve(world, fate == Some(Fate::Throttle)))
                })?;
                flight.leg = Leg::Reply(reply.expect("it was served"));
            }
        }
        self.branches.sandboxes[at].flights.push(flight);
        Ok(())
    }
}
