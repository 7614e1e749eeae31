//! Where each unsettled path stands: queued, in flight, waiting or parked. It is all derived from
//! the rows, and rebuilt at every start.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use relayfile_state::RelPath;

use super::Tick;
use crate::backoff::Backoff;

/// What a path needs next.
#[derive(Debug, Clone, PartialEq)]
pub enum Standing {
    Settled,
    /// It must be read from the service.
    Wanted,
    Sendable,
    Until(Instant),
    Behind(Gate),
    /// Nothing will be done until something changes; it delays no other path.
    Parked(Problem),
    /// A step was taken, or the disk changed under one: plan again.
    Again,
}

impl Standing {
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Parked(problem) => Some(problem),
            _ => None,
        }
    }
}

/// On which sides a path differs from its base.
#[derive(Debug, Clone, Copy, Default)]
pub struct Differences {
    pub unapplied: bool,
    pub unsent: bool,
}

/// Something that many paths may be waiting for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gate {
    Listing,
    Feed,
    Features,
    /// The service's ignore file is on its way.
    Rules,
    /// Whoever holds the path will consider it again.
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub kind: ProblemKind,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProblemKind {
    /// By design or by its kind, and so no more than a warning.
    StaysLocal,
    /// Something on disk stands in its way.
    Obstructed,
    /// It cannot be fetched or placed.
    Unplaceable,
    ReadDenied,
    WriteDenied,
    /// A local file that cannot be read, or that the service will not take.
    Unsendable,
    HeldLocal,
    HeldRemote,
    /// A file that a takeover found beside too many missing ones.
    HeldUpload,
}

impl Problem {
    pub fn new(kind: ProblemKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.kind, ProblemKind::HeldLocal | ProblemKind::HeldRemote)
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.kind, ProblemKind::ReadDenied | ProblemKind::WriteDenied)
    }
}

#[derive(Debug, Clone)]
pub struct Parked {
    pub problem: Problem,
    /// Whether it keeps a local change from the service.
    pub unsent: bool,
    /// Carried over, so that a goal which was waiting for the path still is when it moves again.
    since: Tick,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    In,
    Out,
}

#[derive(Debug, Clone)]
pub struct Retry {
    pub backoff: Backoff,
    pub first: Instant,
    /// Set for a refusal, which parks the path between tries.
    pub problem: Option<Problem>,
}

#[derive(Debug, Default)]
pub struct Agenda {
    /// Remote changes not yet on disk, and local ones not yet on the service, with when each began.
    pub inbound: BTreeMap<RelPath, Tick>,
    pub outbound: BTreeMap<RelPath, Tick>,
    pub wanted: BTreeSet<RelPath>,
    pub sendable: BTreeSet<RelPath>,
    pub reading: BTreeSet<RelPath>,
    pub writing: BTreeSet<RelPath>,
    pub parked: BTreeMap<RelPath, Parked>,
    retries: BTreeMap<(RelPath, Way), Retry>,
    gated: BTreeMap<Gate, BTreeSet<RelPath>>,
    timers: BTreeSet<(Instant, RelPath)>,
    timer_of: BTreeMap<RelPath, Instant>,
}

impl Agenda {
    pub fn record(
        &mut self,
        path: &RelPath,
        standing: Standing,
        differences: Differences,
        now: Tick,
    ) {
        let Differences { unapplied, unsent } = differences;
        self.wanted.remove(path);
        self.sendable.remove(path);
        let parked_since = self.parked.remove(path).map(|parked| parked.since);
        let (was_in, was_out) = (self.inbound.remove(path), self.outbound.remove(path));
        let since = [parked_since, was_in, was_out].into_iter().flatten().min().unwrap_or(now);
        match standing {
            Standing::Settled | Standing::Again => {
                self.forgive(path, Way::In);
                self.forgive(path, Way::Out);
                return;
            }
            Standing::Parked(problem) => {
                self.parked.insert(path.clone(), Parked { problem, unsent, since });
                return;
            }
            Standing::Wanted if self.reading.contains(path) => {}
            Standing::Wanted => {
                self.wanted.insert(path.clone());
            }
            Standing::Sendable => {
                self.sendable.insert(path.clone());
            }
            Standing::Until(due) => self.wake_at(path, due),
            Standing::Behind(gate) => {
                self.gated.entry(gate).or_default().insert(path.clone());
            }
        }
        // An open path is in at least one of the two, so that some goal waits for it.
        if unapplied || !unsent {
            self.inbound.insert(path.clone(), was_in.unwrap_or(since));
        }
        if unsent {
            self.outbound.insert(path.clone(), was_out.unwrap_or(since));
        }
    }

    pub fn problem(&self, path: &RelPath) -> Option<&Problem> {
        Some(&self.parked.get(path)?.problem)
    }

    pub fn is_unsent(&self, path: &RelPath) -> bool {
        self.outbound.contains_key(path)
            || self.parked.get(path).is_some_and(|parked| parked.unsent)
    }

    /// Whether the path is open or parked.
    pub fn contains(&self, path: &RelPath) -> bool {
        self.inbound.contains_key(path)
            || self.outbound.contains_key(path)
            || self.parked.contains_key(path)
    }

    /// Whether everything that began by `mark` has settled or been parked.
    pub fn is_clear(&self, way: Way, mark: Tick) -> bool {
        let open = if way == Way::In { &self.inbound } else { &self.outbound };
        open.values().all(|since| *since > mark)
    }

    pub fn open_gate(&mut self, gate: Gate) -> BTreeSet<RelPath> {
        self.gated.remove(&gate).unwrap_or_default()
    }

    /// The paths that `path` may have been standing in the way of.
    pub fn obstructed_by(&self, path: &RelPath) -> Vec<RelPath> {
        if self.parked.is_empty() {
            return Vec::new();
        }
        let above = path.ancestors().filter_map(|dir| self.parked.get_key_value(&dir));
        let related = above.chain(self.parked.range(path.below()));
        related
            .filter(|(_, parked)| parked.problem.kind == ProblemKind::Obstructed)
            .map(|(path, _)| path.clone())
            .collect()
    }

    pub fn retry(&self, path: &RelPath, way: Way) -> Option<&Retry> {
        self.retries.get(&(path.clone(), way))
    }

    pub fn retry_mut(&mut self, path: &RelPath, way: Way, now: Instant) -> &mut Retry {
        self.retries.entry((path.clone(), way)).or_insert(Retry {
            backoff: Backoff::default(),
            first: now,
            problem: None,
        })
    }

    pub fn forgive(&mut self, path: &RelPath, way: Way) {
        self.retries.remove(&(path.clone(), way));
    }

    pub fn is_failing(&self) -> bool {
        self.retries
            .iter()
            .any(|((path, _), retry)| retry.problem.is_none() && !self.parked.contains_key(path))
    }

    /// Makes every retry due, and returns the paths that are worth another look.
    pub fn expedite(&mut self) -> BTreeSet<RelPath> {
        self.retries.values_mut().for_each(|retry| retry.backoff.reschedule(None));
        self.retries.keys().map(|(path, _)| path).chain(self.parked.keys()).cloned().collect()
    }

    /// A path has one timer, its earliest: whatever else it waits for is found again then.
    pub fn wake_at(&mut self, path: &RelPath, due: Instant) {
        if self.timer_of.get(path).is_some_and(|set| *set <= due) {
            return;
        }
        if let Some(later) = self.timer_of.insert(path.clone(), due) {
            self.timers.remove(&(later, path.clone()));
        }
        self.timers.insert((due, path.clone()));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<RelPath> {
        self.next_due().filter(|due| *due <= now)?;
        let (_, path) = self.timers.pop_first()?;
        self.timer_of.remove(&path);
        Some(path)
    }
}

/// What `map` holds at `path` and below it.
pub fn within<'a, T>(
    map: &'a BTreeMap<RelPath, T>,
    path: &RelPath,
) -> impl Iterator<Item = (&'a RelPath, &'a T)> + use<'a, T> {
    map.get_key_value(path).into_iter().chain(map.range(path.below()))
}
