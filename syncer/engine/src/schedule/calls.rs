//! The calls in flight, and how many more may start.
//!
//! Work travels in lanes, so that a bootstrap or a mass delete never delays a save or an open. A failed
//! call keeps its place in its lane for a while, so a service that is down is not asked once for every
//! waiting path.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::RelPath;

use crate::{
    CallId, Effect,
    backoff::{Backoff, LONGEST},
    clock::{Clock, Tick},
    execute::send::Write,
    outlet::Outlet,
    remote::{Call, Failure, FailureKind, Reply},
    service::Question,
};

/// Hosted services admit about four writes at once.
const UPLOADS: usize = 3;
const DEMANDS: usize = 6;
/// Somebody may be waiting on any lane but the bulk one, so failing paths may not close it for long.
const URGENT_REST: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// One call of each kind at a time, with its own backoff.
    Control,
    Upload,
    /// The newest small files, while the upload lane is full.
    Save,
    Delete,
    /// Reads and listings that somebody is waiting for.
    Demand,
    Bulk,
}

/// Which part asked, and what it needs to take the reply.
#[derive(Debug)]
pub enum Job {
    Service(Question),
    Export(RelPath),
    Read(Vec<RelPath>),
    Write(Vec<Write>),
}

#[derive(Debug)]
struct Flight {
    lane: Lane,
    job: Job,
    epoch: u32,
}

#[derive(Debug)]
pub struct Calls {
    concurrency: usize,
    /// Counts the resets of the service that have been noticed.
    epoch: u32,
    flights: BTreeMap<CallId, Flight>,
    rests: BTreeMap<Lane, (Backoff, Vec<Instant>)>,
}

impl Calls {
    pub fn new(concurrency: usize) -> Self {
        Self { concurrency, epoch: 0, flights: BTreeMap::new(), rests: BTreeMap::new() }
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.flights.values().map(|flight| &flight.job)
    }

    /// Nothing, for a call whose replies no longer count.
    pub fn job(&self, id: CallId) -> Option<&Job> {
        self.flights.get(&id).filter(|flight| flight.epoch == self.epoch).map(|flight| &flight.job)
    }

    /// When the oldest call in flight was sent.
    pub fn oldest(&self) -> Option<Tick> {
        self.flights.keys().next().copied()
    }

    pub fn has_room(&self, lane: Lane, now: Instant) -> bool {
        let width = match lane {
            Lane::Control => return true,
            Lane::Upload => UPLOADS,
            Lane::Save => 1,
            Lane::Demand => DEMANDS,
            // One place is left for the other lanes.
            Lane::Bulk => self.concurrency.saturating_sub(1).max(1),
            // A few wait in the client, to leave the moment that one ends. An urgent call passes them.
            Lane::Delete => (self.concurrency * 3 / 2).max(1),
        };
        let flying = self.flights.values().filter(|flight| flight.lane == lane).count();
        let rests = self.rests.get(&lane).into_iter().flat_map(|(_, until)| until);
        flying + rests.filter(|until| **until > now).count() < width
    }

    pub fn start(
        &mut self,
        lane: Lane,
        job: Job,
        call: Call,
        clock: &mut Clock,
        outlet: &mut Outlet,
    ) {
        let id = self.enlist(lane, job, clock);
        outlet.count().calls += 1;
        outlet.emit(Effect::Call { id, call, urgent: !matches!(lane, Lane::Bulk | Lane::Delete) });
    }

    /// Expects a reply, to a call that somebody else makes.
    pub fn enlist(&mut self, lane: Lane, job: Job, clock: &mut Clock) -> CallId {
        let id = clock.tick();
        self.flights.insert(id, Flight { lane, job, epoch: self.epoch });
        id
    }

    /// Where every reply enters. One to a call from before a reset may describe either history, so
    /// it counts as lost: a read is repeated, and a write is in doubt.
    pub fn end(
        &mut self,
        id: CallId,
        reply: Result<Reply, Failure>,
        clock: &mut Clock,
        outlet: &mut Outlet,
    ) -> Option<(Job, Result<Reply, Failure>)> {
        let Flight { lane, job, epoch } = self.flights.remove(&id)?;
        if epoch != self.epoch {
            let message = "the service started over during a request, which is repeated";
            return Some((job, Err(Failure::new(FailureKind::Unreachable, message))));
        }
        let failure = match &reply {
            Ok(Reply::Written(outcomes)) if outcomes.iter().all(Result::is_err) => {
                outcomes.iter().find_map(|outcome| outcome.as_ref().err())
            }
            other => other.as_ref().err(),
        };
        outlet.count().failed_calls += u64::from(failure.is_some());
        match failure {
            Some(it) if it.is_transient() || it.kind == FailureKind::Unauthorized => {
                self.rest(lane, clock)
            }
            Some(_) => {}
            None => drop(self.rests.remove(&lane)),
        }
        Some((job, reply))
    }

    fn rest(&mut self, lane: Lane, clock: &mut Clock) {
        let now = clock.instant();
        let longest = if lane == Lane::Bulk { LONGEST } else { URGENT_REST };
        let (backoff, places) = self.rests.entry(lane).or_default();
        places.retain(|until| *until > now);
        places.push(clock.back_off(backoff).min(now + longest));
    }

    pub fn on_reset(&mut self) {
        self.epoch += 1;
    }

    /// The service is answering, or somebody is asking.
    pub fn wake_lanes(&mut self) {
        self.rests.clear();
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.rests.values().flat_map(|(_, until)| until).copied().filter(|until| *until > now).min()
    }
}

/// For a reply that is a failure, or not of the kind that its call asks for.
pub fn failure_of(reply: Result<Reply, Failure>) -> Failure {
    reply.err().unwrap_or_else(Failure::mismatched)
}
