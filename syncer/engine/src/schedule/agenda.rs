//! Where each unsettled path stands: queued, in flight, waiting or parked. It is all derived from
//! the rows, and rebuilt at every start.
//!
//! No part considers a path itself. It puts the path on the worklist, which the coordinator drains.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Row, Version},
};

use super::retries::{Pause, Retries, Way};
use crate::{
    clock::Tick,
    problem::{Problem, ProblemKind},
};

/// What a path needs next.
#[derive(Debug, Clone, PartialEq)]
pub enum Standing {
    Settled,
    Queued(Queue),
    Until(Instant),
    Behind(Gate),
    /// Nothing will be done until something changes; it delays no other path.
    Parked(Problem),
    /// A step was taken, or the disk changed under one: plan again.
    Again,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    Read,
    Upload,
    Delete,
}

/// What a path can wait for, other than a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gate {
    Listing,
    Feed,
    Features,
    /// The service's ignore file is on its way.
    Rules,
    /// The FUSE face has prepared a rename that concerns it.
    Ticket,
    /// Its file has left one side, and `departures` has yet to say whether it may leave the other.
    Ruling,
    /// The other half of its rename.
    OtherName,
    Chore,
}

/// On which sides a path differs from its base.
#[derive(Debug, Clone, Copy, Default)]
pub struct Differences {
    pub unapplied: bool,
    pub unsent: bool,
}

/// What came with the report that has a path considered.
#[derive(Debug, Default)]
pub struct News {
    /// Content, and its hash. It is used only while that is the hash of the row's remote version.
    pub content: Option<(Hash, Bytes)>,
    /// Whether the path has just been read from the service.
    pub looked: bool,
}

impl News {
    pub fn of(version: &Version, bytes: Option<Bytes>) -> Self {
        Self { content: version.hash.zip(bytes), looked: false }
    }

    pub fn bytes_for(&self, row: &Row) -> Option<&Bytes> {
        let (hash, bytes) = self.content.as_ref()?;
        (row.remote.version()?.hash == Some(*hash)).then_some(bytes)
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

#[derive(Debug, Default)]
pub struct Agenda {
    worklist: VecDeque<(RelPath, News)>,
    /// By [`Way`]: changes that the other side lacks, with when each began.
    open: [BTreeMap<RelPath, Tick>; 2],
    /// By [`Way`]: the paths that a call is reading or writing.
    in_flight: [BTreeSet<RelPath>; 2],
    /// By [`Queue`].
    queues: [BTreeSet<RelPath>; 3],
    gated: BTreeMap<Gate, BTreeSet<RelPath>>,
    parked: BTreeMap<RelPath, Parked>,
    /// How often a path has been parked for review.
    reviews: u64,
    retries: Retries,
    timers: BTreeSet<(Instant, RelPath)>,
    timer_of: BTreeMap<RelPath, Instant>,
}

impl Agenda {
    pub fn push(&mut self, path: &RelPath) {
        self.push_with(path.clone(), News::default());
    }

    pub fn push_with(&mut self, path: RelPath, news: News) {
        self.worklist.push_back((path, news));
    }

    pub fn push_all(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        self.worklist.extend(paths.into_iter().map(|path| (path, News::default())));
    }

    pub fn pop(&mut self) -> Option<(RelPath, News)> {
        let next = self.worklist.pop_front();
        if next.is_none() {
            self.worklist.shrink_to(1024);
        }
        next
    }

    pub fn record(
        &mut self,
        path: &RelPath,
        standing: Standing,
        differences: Differences,
        now: Tick,
    ) {
        let Differences { unapplied, unsent } = differences;
        for set in self.queues.iter_mut().chain(self.gated.values_mut()) {
            set.remove(path);
        }
        let parked_since = self.parked.remove(path).map(|parked| parked.since);
        let [was_in, was_out] = self.open.each_mut().map(|open| open.remove(path));
        let since = [parked_since, was_in, was_out].into_iter().flatten().min().unwrap_or(now);
        match standing {
            Standing::Settled | Standing::Again => {
                self.retries.forgive(path, Way::In);
                return self.retries.forgive(path, Way::Out);
            }
            Standing::Parked(problem) => {
                self.reviews += u64::from(problem.kind == ProblemKind::Unpublished);
                self.parked.insert(path.clone(), Parked { problem, unsent, since });
                return;
            }
            Standing::Queued(Queue::Read) if self.is_in_flight(path, Way::In) => {}
            Standing::Queued(queue) => self.queues[queue as usize].extend([path.clone()]),
            Standing::Until(due) => self.wake_at(path, due),
            Standing::Behind(gate) => {
                self.gated.entry(gate).or_default().insert(path.clone());
            }
        }
        // An open path is in at least one of the two, so that some goal waits for it.
        if unapplied || !unsent {
            self.open[Way::In as usize].insert(path.clone(), was_in.unwrap_or(since));
        }
        if unsent {
            self.open[Way::Out as usize].insert(path.clone(), was_out.unwrap_or(since));
        }
    }

    pub fn reviews(&self) -> u64 {
        self.reviews
    }

    pub fn open(&self, way: Way) -> &BTreeMap<RelPath, Tick> {
        &self.open[way as usize]
    }

    /// When the path's oldest unfinished change began.
    pub fn since(&self, path: &RelPath) -> Option<Tick> {
        let open = self.open.iter().filter_map(|open| open.get(path).copied());
        open.chain(self.parked.get(path).map(|parked| parked.since)).min()
    }

    /// Has the goals that were asked for since `since` wait for the path, and no earlier ones.
    pub fn date(&mut self, path: &RelPath, way: Way, since: Tick) {
        self.open[way as usize].insert(path.clone(), since);
    }

    /// A local change that began at `since` now lies at `path`, and whoever waited for it still does.
    pub fn carry_over(&mut self, path: &RelPath, since: Option<Tick>) {
        if let Some(since) = since.into_iter().chain(self.since(path)).min() {
            self.date(path, Way::Out, since);
        }
        self.push(path);
    }

    /// Whether everything that began by `mark` has settled or been parked.
    pub fn is_clear(&self, way: Way, mark: Tick) -> bool {
        self.open(way).values().all(|since| *since > mark)
    }

    pub fn is_unsent(&self, path: &RelPath) -> bool {
        self.open(Way::Out).contains_key(path) || self.parked.get(path).is_some_and(|it| it.unsent)
    }

    pub fn queue(&self, queue: Queue) -> &BTreeSet<RelPath> {
        &self.queues[queue as usize]
    }

    /// Whether all that it waits for is a write, its own or its new name's.
    pub fn is_sendable(&self, path: &RelPath) -> bool {
        let is_renamed = self.gated.get(&Gate::OtherName).is_some_and(|paths| paths.contains(path));
        is_renamed
            || [Queue::Upload, Queue::Delete].iter().any(|queue| self.queue(*queue).contains(path))
    }

    /// Whether a local change waits for a drain of the feed, or for a read of its path.
    pub fn awaits_service(&self, path: &RelPath) -> bool {
        let awaits_feed = self.gated.get(&Gate::Feed).is_some_and(|paths| paths.contains(path));
        self.is_unsent(path) && (awaits_feed || self.is_being_read(path))
    }

    pub fn is_being_read(&self, path: &RelPath) -> bool {
        self.queue(Queue::Read).contains(path) || self.is_in_flight(path, Way::In)
    }

    pub fn dequeue(&mut self, queue: Queue, path: &RelPath) {
        self.queues[queue as usize].remove(path);
    }

    pub fn in_flight(&self, way: Way) -> &BTreeSet<RelPath> {
        &self.in_flight[way as usize]
    }

    pub fn is_in_flight(&self, path: &RelPath, way: Way) -> bool {
        self.in_flight(way).contains(path)
    }

    pub fn take_off(&mut self, path: &RelPath, way: Way) {
        self.in_flight[way as usize].insert(path.clone());
    }

    pub fn land(&mut self, path: &RelPath, way: Way) {
        self.in_flight[way as usize].remove(path);
    }

    pub fn parked(&self) -> &BTreeMap<RelPath, Parked> {
        &self.parked
    }

    pub fn problem(&self, path: &RelPath) -> Option<&Problem> {
        Some(&self.parked.get(path)?.problem)
    }

    pub fn parked_as(&self, kind: ProblemKind) -> impl Iterator<Item = &RelPath> {
        self.parked
            .iter()
            .filter(move |(_, parked)| parked.problem.kind == kind)
            .map(|(path, _)| path)
    }

    pub fn behind(&self, gate: Gate) -> impl Iterator<Item = &RelPath> {
        self.gated.get(&gate).into_iter().flatten()
    }

    pub fn waits(&self) -> impl Iterator<Item = (Gate, &RelPath)> {
        self.gated.iter().flat_map(|(gate, paths)| paths.iter().map(|path| (*gate, path)))
    }

    pub fn open_gate(&mut self, gate: Gate) {
        let paths = self.gated.remove(&gate);
        self.push_all(paths.into_iter().flatten());
    }

    /// Has the paths tried again that `path` may have been standing in the way of.
    pub fn clear_way(&mut self, path: &RelPath) {
        if self.parked.is_empty() {
            return;
        }
        let above = path.ancestors().filter_map(|dir| self.parked.get_key_value(&dir));
        let related = above.chain(self.parked.range(path.below()));
        let obstructed =
            related.filter(|(_, parked)| parked.problem.kind == ProblemKind::Obstructed);
        for path in obstructed.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.retries.forgive(&path, Way::In);
            self.push(&path);
        }
    }

    pub fn retries(&self) -> &Retries {
        &self.retries
    }

    pub fn retries_mut(&mut self) -> &mut Retries {
        &mut self.retries
    }

    pub fn wait_out(&mut self, path: &RelPath, pause: Pause) -> Standing {
        self.wake_at(path, pause.until);
        pause.problem.map_or(Standing::Until(pause.until), Standing::Parked)
    }

    pub fn is_failing(&self) -> bool {
        self.retries.failing().any(|path| !self.parked.contains_key(path))
    }

    /// Makes every retry due, and has the paths considered that are worth another look.
    pub fn expedite(&mut self) {
        let paths: BTreeSet<_> =
            self.retries.expedite().chain(self.parked.keys()).cloned().collect();
        self.push_all(paths);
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

    pub fn len(&self) -> usize {
        let sets = self.queues.iter().chain(&self.in_flight).chain(self.gated.values());
        let maps = self.open.iter().map(BTreeMap::len).sum::<usize>() + self.parked.len();
        sets.map(BTreeSet::len).sum::<usize>() + maps + self.retries.len() + self.timers.len()
    }

    /// An open path that is in no queue, flight, gate or timer, and so would wait for ever.
    pub fn forgotten(&self) -> Option<&RelPath> {
        self.open.iter().flat_map(BTreeMap::keys).find(|path| {
            let mut sets = self.queues.iter().chain(&self.in_flight).chain(self.gated.values());
            !sets.any(|set| set.contains(*path)) && !self.timer_of.contains_key(*path)
        })
    }
}

/// What `map` holds at `path` and below it.
pub fn within<'a, T>(
    map: &'a BTreeMap<RelPath, T>,
    path: &RelPath,
) -> impl Iterator<Item = (&'a RelPath, &'a T)> + use<'a, T> {
    map.get_key_value(path).into_iter().chain(map.range(path.below()))
}
