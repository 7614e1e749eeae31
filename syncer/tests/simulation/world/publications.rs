//! Publications: the real `publish`, polled by hand, and the service's forks.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_channel::oneshot;
use relayfile_state::RelPath;
use relayfile_syncer::{
    branch,
    engine::{CallId, Engine},
    publication::{Channel, Delivered, deliver, publish},
    remote::{Call, Failure, FailureKind, Reply},
    request::{self, Goal, Outcome, Patience},
};

use super::{MOUNTS, World, branches, restores::top_of, scene, wire::lost};
use crate::{
    judge::{Asked, Motive},
    paths::is_within,
    setup::Given,
    trace::{Event, Fate, ForkCall, Mode},
    verdict::{Branch, Fault, Property, Verdict},
};

/// No request is on its way for longer.
const LONGEST_FLIGHT: Duration = Duration::from_secs(100);

type Answer = Result<Reply, Failure>;

#[derive(Default)]
pub struct Publications {
    running: [Option<Publication>; MOUNTS],
    /// Requests about forks, and their replies, on their way.
    flights: Vec<Flight>,
    traps: Vec<(usize, Fate, ForkCall)>,
    /// Those who await a call that goes the ordinary way, under an id that no engine reaches.
    callers: BTreeMap<CallId, oneshot::Sender<Answer>>,
    calls: CallId,
    forks: Forks,
    pub last: Option<Outcome>,
}

struct Publication {
    work: Pin<Box<dyn Future<Output = Outcome>>>,
    desk: Desk,
    asked: Asked,
    top: RelPath,
    has_landed: bool,
}

/// What a publication asks of the world.
#[derive(Clone)]
struct Desk {
    requests: Rc<RefCell<VecDeque<Request>>>,
    /// Nothing, if the service has none.
    forks: Option<Forks>,
    branch: Option<Rc<branches::Desk>>,
}

enum Request {
    Tell(Box<dyn FnOnce(&mut Engine)>),
    Send(Call, oneshot::Sender<Answer>),
    Fork(Fork, ForkCall, Option<Call>, oneshot::Sender<Answer>),
}

type Fork = Rc<RefCell<Overlay>>;
/// Each one's id is its place here.
type Forks = Rc<RefCell<Vec<Fork>>>;

#[derive(Default)]
struct Overlay {
    calls: Vec<Call>,
    motives: BTreeMap<String, Motive>,
    /// How many resets there had been when its first request left. Another one ends it.
    resets: Option<u32>,
    is_gone: bool,
    /// The ids of its commit's events.
    events: Vec<String>,
}

struct Flight {
    mount: usize,
    fork: Fork,
    kind: ForkCall,
    call: Option<Call>,
    /// Missing once the caller has given up or died, which does not stop its request.
    caller: Option<oneshot::Sender<Answer>>,
    sent: Duration,
    fate: Option<Fate>,
    is_stalled: bool,
    reply: Option<Answer>,
}

impl Flight {
    fn answer(&mut self, reply: Answer) {
        if let Some(caller) = self.caller.take() {
            caller.send(reply).ok();
        }
    }
}

impl Desk {
    fn fork(&self, id: &str) -> Fork {
        self.forks.as_ref().expect("it was opened").borrow()[id.parse::<usize>().unwrap()].clone()
    }

    async fn request<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> T {
        let (answer, answered) = oneshot::channel();
        self.requests.borrow_mut().push_back(request(answer));
        answered.await.expect("a publication ends with its process")
    }
}

impl Channel for Desk {
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome> {
        Ok(self.request(|to| Request::Tell(Box::new(|it| drop(to.send(question(it)))))).await)
    }

    async fn reconcile(&self) -> Outcome {
        let goal = Goal::Reconcile { full: false };
        if let Some(desk) = &self.branch {
            return desk.session().reach(goal).await;
        }
        self.request(|to| Request::Tell(Box::new(|it| it.reach(goal, Patience::default(), to))))
            .await
    }

    async fn deliver(&self, paths: Vec<RelPath>) -> Delivered {
        match &self.branch {
            Some(desk) => branch::deliver(&**desk, branches::NAME, self, paths).await,
            None => deliver(self, paths).await,
        }
    }

    async fn open_fork(&self) -> Result<Result<String, &'static str>, Failure> {
        let Some(forks) = &self.forks else { return Ok(Err("there are no forks")) };
        forks.borrow_mut().push(Fork::default());
        Ok(Ok((forks.borrow().len() - 1).to_string()))
    }

    async fn perform(&self, fork: Option<&str>, call: Call) -> Answer {
        self.request(|to| match fork {
            Some(fork) => Request::Fork(self.fork(fork), ForkCall::Write, Some(call), to),
            None => Request::Send(call, to),
        })
        .await
    }

    async fn commit(&self, fork: &str) -> Result<(), Failure> {
        self.request(|to| Request::Fork(self.fork(fork), ForkCall::Commit, None, to))
            .await
            .map(drop)
    }

    async fn operations(&self, _: &[String]) -> std::collections::HashMap<String, String> {
        Default::default()
    }

    async fn discard(&self, fork: &str, _: bool) -> Result<(), Failure> {
        self.request(|to| Request::Fork(self.fork(fork), ForkCall::Discard, None, to))
            .await
            .map(drop)
    }

    fn width(&self) -> usize {
        2
    }
}

impl Publications {
    pub fn doom(&mut self, at: usize, fate: Fate, call: ForkCall) {
        self.traps.push((at, fate, call));
    }

    pub fn release(&mut self, at: usize) {
        self.flights.iter_mut().filter(|it| it.mount == at).for_each(|it| it.is_stalled = false);
    }

    pub fn calm(&mut self) {
        self.traps.clear();
    }

    pub fn orphan(&mut self, at: usize) {
        self.running[at] = None;
        self.flights.iter_mut().filter(|it| it.mount == at).for_each(|it| it.caller = None);
    }

    pub fn is_busy(&self, at: usize) -> bool {
        self.running[at].is_some() || self.flights.iter().any(|it| it.mount == at)
    }

    /// Gives the reply back, unless it is for a publication.
    pub fn intercept(&mut self, id: CallId, reply: Answer) -> Option<Answer> {
        let Some(caller) = self.callers.remove(&id) else { return Some(reply) };
        caller.send(reply).ok();
        None
    }
}

impl World {
    /// For a call that the engine makes by itself.
    pub(super) fn check_reviewed(&self, at: usize, call: &Call) -> Verdict {
        match self.mounts[at].is_under_review
            && matches!(call, Call::Write(_) | Call::Delete { .. })
        {
            true => Property::Unreviewed.broken(format!("mount {at} sent {call:?}")),
            false => Ok(()),
        }
    }

    pub(super) fn begin_publishing(&mut self, at: usize, top: &str) {
        let mount = &self.mounts[at];
        let is_able = mount.is_under_review && mount.mode().is_some_and(|it| it != Mode::Fetch);
        if !is_able || self.publications.running[at].is_some() {
            return;
        }
        let forks =
            Some(self.publications.forks.clone()).filter(|_| !self.setup.is(Given::NoForks));
        let desk = Desk { requests: Rc::default(), forks, branch: self.branches.desk(at) };
        let (top, channel) = (top_of(top), desk.clone());
        let (tops, asked) =
            ([top.clone()], self.judge.ask(scene!(self), at, Goal::Flush { strict: true }));
        let work = Box::pin(async move { publish(&channel, &tops).await });
        self.publications.running[at] =
            Some(Publication { work, desk, asked, top, has_landed: false });
    }

    /// With the faults over, a publication must come to a verdict. What it leaves is then sent as usual.
    pub(super) fn end_review(&mut self, at: usize) -> Verdict {
        if !self.mounts[at].is_under_review {
            return Ok(());
        }
        for is_last in [false, true] {
            if is_last {
                self.begin_publishing(at, ".");
            }
            let deadline = self.elapsed + 4 * LONGEST_FLIGHT;
            while self.publications.is_busy(at) {
                if self.elapsed > deadline {
                    return Property::Stuck.broken(format!("mount {at} is still publishing"));
                }
                self.work(0..MOUNTS, Duration::from_secs(2))?;
            }
            self.work(0..MOUNTS, Duration::from_secs(8))?;
        }
        if let Some(last) =
            self.publications.last.take_if(|it| it.verdict == request::Verdict::Unfinished)
        {
            return Property::Stuck.broken(format!("mount {at} says: {}", last.message));
        }
        self.befall(at, Event::Stop)?;
        self.mounts[at].is_under_review = false;
        self.befall(at, Event::Start(Mode::Daemon))
    }

    /// Returns whether anything moved.
    pub(super) fn advance_publication(&mut self, at: usize) -> Result<bool, Fault> {
        let flights = &mut self.publications.flights;
        if let Some(next) = flights.iter().position(|it| it.mount == at && !it.is_stalled) {
            let flight = flights.remove(next);
            return self.pass_flight(flight).map(|()| true);
        }
        let Some(publication) = &mut self.publications.running[at] else { return Ok(false) };
        let polled = publication.work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(outcome) = polled {
            return self.end_publication(at, outcome).map(|()| true);
        }
        let Some(request) = publication.desk.requests.borrow_mut().pop_front() else {
            return Ok(false);
        };
        match request {
            Request::Tell(news) => self.tell(at, news)?,
            Request::Send(call, caller) => {
                self.check_asked_for(at, &call)?;
                self.judge.reached.insert(Branch::PublishedSingly);
                self.publications.calls += 1;
                let id = CallId::MAX - self.publications.calls;
                self.publications.callers.insert(id, caller);
                self.send(at, id, call)?;
            }
            Request::Fork(fork, kind, call, caller) => {
                if let Some(call) = &call {
                    self.check_asked_for(at, call)?;
                    fork.borrow_mut().motives.extend(self.judge.motives(scene!(self), at, call));
                }
                let Publications { traps, flights, .. } = &mut self.publications;
                let trap = traps.iter().position(|trap| (trap.0, trap.2) == (at, kind));
                let (fate, caller, sent) =
                    (trap.map(|it| traps.remove(it).1), Some(caller), self.elapsed);
                fork.borrow_mut().resets.get_or_insert(self.service.resets);
                flights.push(Flight {
                    mount: at,
                    fork,
                    kind,
                    call,
                    caller,
                    sent,
                    fate,
                    is_stalled: false,
                    reply: None,
                });
            }
        }
        Ok(true)
    }

    fn check_asked_for(&self, at: usize, call: &Call) -> Verdict {
        let top = &self.publications.running[at].as_ref().expect("it made the call").top;
        let is_asked = |remote: &str| is_within(self.setup.local(remote), top.as_str());
        match call {
            Call::Write(uploads) if uploads.iter().all(|it| is_asked(&it.path)) => Ok(()),
            Call::Delete { path, .. } if is_asked(path) => Ok(()),
            _ => Property::Unreviewed.broken(format!("mount {at} published {call:?} with {top}")),
        }
    }

    fn pass_flight(&mut self, mut flight: Flight) -> Verdict {
        let is_lost = self.elapsed > flight.sent + LONGEST_FLIGHT
            || self.wire.is_down(flight.mount, self.elapsed);
        let reply = match (flight.reply.take(), flight.fate.take()) {
            (Some(reply), _) => reply,
            _ if is_lost => Err(lost()),
            (_, None) => self.serve_fork(&flight)?,
            (_, Some(Fate::LoseReply)) => {
                flight.answer(Err(lost()));
                self.serve_fork(&flight)?
            }
            (_, Some(fate @ (Fate::StallRequest | Fate::StallReply | Fate::TimeOut))) => {
                if fate == Fate::TimeOut {
                    flight.answer(Err(lost()));
                }
                flight.reply =
                    (fate == Fate::StallReply).then(|| self.serve_fork(&flight)).transpose()?;
                self.publications.flights.push(Flight { is_stalled: true, ..flight });
                return Ok(());
            }
            (_, Some(_)) => Err(lost()),
        };
        if flight.kind == ForkCall::Commit && flight.caller.is_some() && reply.is_ok() {
            flight.fork.borrow().events.iter().for_each(|id| self.judge.heard(flight.mount, id));
        }
        flight.answer(reply);
        Ok(())
    }

    /// A write is tried on a copy of the service. A commit tries them all again, and then makes them.
    fn serve_fork(&mut self, flight: &Flight) -> Result<Answer, Fault> {
        let (at, mut fork) = (flight.mount, flight.fork.borrow_mut());
        self.log(format_args!(
            "the service hears {:?} of mount {at}: {:?}",
            flight.kind, flight.call
        ));
        if fork.is_gone || fork.resets != Some(self.service.resets) {
            return Ok(Err(Failure::new(FailureKind::NotFound, "no such fork")));
        }
        let (mut trial, grants) = (self.service.clone(), self.mounts[at].grants(self.setup));
        if let Some(mut call) = flight.call.clone() {
            if let Call::Write(uploads) = &mut call {
                uploads.iter_mut().for_each(|it| it.identity.key += &format!(":{}", trial.mark()));
            }
            let (reply, _) = trial.answer(&call, at, &grants);
            self.judge.reached.extend(trial.reached);
            fork.calls.push(call);
            return Ok(reply);
        }
        let is_stored =
            |reply| matches!(reply, Ok(Reply::Written(all)) if all.iter().all(Result::is_ok));
        if flight.kind == ForkCall::Commit {
            if !fork.calls.iter().all(|call| is_stored(trial.answer(call, at, &grants).0)) {
                self.judge.reached.insert(Branch::ForkOvertaken);
                return Ok(Err(Failure::new(FailureKind::Conflict, "its parent has moved")));
            }
            let mark = std::mem::replace(&mut self.service, trial).mark();
            self.judge.reached.extend(flight.caller.is_none().then_some(Branch::CommitUnheard));
            self.judge.service_changed(scene!(self), mark, &fork.motives)?;
            self.judge.committed(&self.service, at, mark);
            fork.events = self.service.events_since(mark).map(|it| it.0).collect();
            // A fork's writes have keys of their own, so only the feed's hashes show that an earlier one landed.
            if self.setup.is(Given::Scoped) || self.setup.is(Given::Hashless) {
                self.judge.landed_unseen(at);
            }
            if flight.caller.is_some() {
                self.judge.answered(&self.service, at, mark);
                self.publications.running[at].iter_mut().for_each(|it| it.has_landed = true);
                self.check_whole(at)?;
            }
        }
        fork.is_gone = true;
        Ok(Ok(Reply::Written(Vec::new())))
    }

    /// A publication of everything is judged as a flush is: when it is committed, and when it says so.
    fn check_whole(&mut self, at: usize) -> Verdict {
        let running = self.publications.running[at].as_ref().filter(|it| it.top.is_root());
        let Some(publication) = running else { return Ok(()) };
        let done = Outcome::new(request::Verdict::Done, "published".into());
        let checked = self.judge.check_answer(scene!(self), at, &publication.asked, &done, 0);
        checked.or_else(|fault| Property::FalsePublish.broken(fault.detail))
    }

    fn end_publication(&mut self, at: usize, outcome: Outcome) -> Verdict {
        self.log(format_args!("mount {at} ends its publication: {outcome:?}"));
        let has_landed = self.publications.running[at].as_ref().is_some_and(|it| it.has_landed);
        if outcome.verdict == request::Verdict::Done {
            self.judge.reached.extend(has_landed.then_some(Branch::Published));
            self.check_whole(at)?;
        } else if has_landed {
            return Property::FalsePublish.broken(format!("it landed, yet: {}", outcome.message));
        }
        (self.publications.running[at], self.publications.last) = (None, Some(outcome));
        Ok(())
    }
}
