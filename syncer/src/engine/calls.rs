//! The calls in flight, and how many more may start.
//!
//! Work travels in lanes, so that a bootstrap never delays a save or an open. A failed call keeps its
//! place in its lane for a while, so a service that is down is not asked once for every waiting path.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::{
    RelPath,
    row::{Kind, Row},
};

use super::{Effect, Engine, Tick, agenda::Gate, feed::FeedJob, write::Sent};
use crate::{
    backoff::{Backoff, LONGEST},
    bootstrap::{Reach, SpanId},
    remote::{Call, Failure, FailureKind, Reply},
};

pub type CallId = Tick;

/// Hosted services admit about four writes at once.
const WRITES: usize = 3;
const DEMANDS: usize = 6;
/// Somebody is waiting on those two lanes, so paths that keep failing may not close them for long.
const URGENT_REST: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// One call of each kind at a time, with its own backoff.
    Control,
    Write,
    Demand,
    Bulk,
}

#[derive(Debug)]
pub enum Job {
    Health,
    Feed(FeedJob),
    List { listing: u32, span: SpanId },
    Peek { dir: RelPath, reach: Reach, span: SpanId },
    Export(RelPath),
    Read(Vec<RelPath>),
    Write(Vec<Sent>),
}

#[derive(Debug, Default)]
pub struct Calls {
    flights: BTreeMap<CallId, (Lane, Job)>,
    rests: BTreeMap<Lane, (Backoff, Vec<Instant>)>,
    /// Missing once the service has said what it offers.
    health: Option<Backoff>,
}

impl Calls {
    pub fn new() -> Self {
        Self { health: Some(Backoff::default()), ..Self::default() }
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.flights.values().map(|(_, job)| job)
    }

    pub fn job(&self, id: CallId) -> Option<&Job> {
        self.flights.get(&id).map(|(_, job)| job)
    }

    /// When the oldest call in flight was sent.
    pub fn oldest(&self) -> Option<Tick> {
        self.flights.keys().next().copied()
    }

    /// The service is answering, or somebody is asking.
    pub fn wake_lanes(&mut self) {
        self.rests.clear();
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let rests =
            self.rests.values().flat_map(|(_, until)| until).copied().filter(|until| *until > now);
        rests.chain(self.health.and_then(|backoff| backoff.pending(now))).min()
    }
}

impl Engine {
    pub(super) fn has_room(&self, lane: Lane) -> bool {
        let width = match lane {
            Lane::Control => return true,
            Lane::Write => WRITES,
            Lane::Demand => DEMANDS,
            // One place is left for the other lanes.
            Lane::Bulk => self.config.concurrency.saturating_sub(1).max(1),
        };
        let flying = self.calls.flights.values().filter(|(other, _)| *other == lane).count();
        let rests = self.calls.rests.get(&lane).into_iter().flat_map(|(_, until)| until);
        flying + rests.filter(|until| **until > self.now.instant).count() < width
    }

    pub(super) fn call(&mut self, lane: Lane, job: Job, call: Call) {
        let id = self.tick();
        self.counters.calls += 1;
        self.calls.flights.insert(id, (lane, job));
        self.effects.push(Effect::Call { id, call, urgent: lane != Lane::Bulk });
    }

    pub fn on_reply(&mut self, id: CallId, reply: Result<Reply, Failure>) {
        let Some((lane, job)) = self.calls.flights.remove(&id) else { return };
        let failure = match &reply {
            Ok(Reply::Written(outcomes)) if outcomes.iter().all(Result::is_err) => {
                outcomes.iter().find_map(|outcome| outcome.as_ref().err())
            }
            other => other.as_ref().err(),
        };
        match failure {
            Some(failure) => self.count_failure(lane, failure),
            None => {
                self.calls.rests.remove(&lane);
            }
        }
        match job {
            Job::Health => self.on_health(reply),
            Job::Feed(job) => self.on_feed_reply(job, id, reply),
            Job::List { listing, span } => self.on_page(listing, span, id, reply),
            Job::Peek { dir, reach, span } => self.on_peek(dir, reach, span, id, reply),
            Job::Export(dir) => self.on_export_end(&dir, id, reply),
            Job::Read(paths) => self.on_read(paths, id, reply),
            Job::Write(sent) => self.on_written(sent, id, reply),
        }
    }

    fn count_failure(&mut self, lane: Lane, failure: &Failure) {
        self.counters.failed_calls += 1;
        if failure.is_transient() || failure.kind == FailureKind::Unauthorized {
            self.rest(lane);
        }
    }

    fn rest(&mut self, lane: Lane) {
        let now = self.now.instant;
        let longest = if lane == Lane::Bulk { LONGEST } else { URGENT_REST };
        let (backoff, places) = self.calls.rests.entry(lane).or_default();
        places.retain(|until| *until > now);
        places.push(backoff.fail(now, &mut self.rng).min(now + longest));
    }

    pub(super) fn ask_features(&mut self) {
        let due =
            self.calls.health.is_some_and(|backoff| backoff.pending(self.now.instant).is_none());
        if due && !self.calls.jobs().any(|job| matches!(job, Job::Health)) {
            self.call(Lane::Control, Job::Health, Call::Health);
        }
    }

    /// Until the service answers, it is taken to offer nothing, so that plain files need not wait.
    fn on_health(&mut self, reply: Result<Reply, Failure>) {
        let features = self.features.get_or_insert_default();
        if let Ok(Reply::Features(offered)) = reply {
            *features = offered;
            self.calls.health = None;
        } else if let Some(backoff) = &mut self.calls.health {
            backoff.fail(self.now.instant, &mut self.rng);
        }
        if self.modes_travel() {
            self.consider_all(self.table.select(|row, _| may_differ_in_kind(row)));
        }
        self.open_gate(Gate::Features);
    }
}

fn may_differ_in_kind(row: &Row) -> bool {
    let trees = row.trees();
    trees.iter().flatten().any(|content| content.kind != Kind::File) && trees != [row.base; 3]
}

/// For a reply that is a failure, or not of the kind that its call asks for.
pub fn failure_of(reply: Result<Reply, Failure>) -> Failure {
    reply.err().unwrap_or_else(Failure::mismatched)
}
