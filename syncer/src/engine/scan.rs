//! Learning what is on disk: from hints, which are quick, and from scans, which are the truth.

mod compare;
mod examine;
mod hints;
mod rules;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{RelPath, row::Local};

use super::{Engine, Tick, agenda::Problem};

/// Entries looked at before the engine turns to its other work.
const SLICE: usize = 2000;
/// Directories read in one go: enough to keep several cores busy.
const BATCH: usize = 1024;
/// The patrol finds what the watcher drops. A cold entry costs about 13 µs, so this pace keeps it
/// under a fifth of a percent of a core.
const PATROL_SLICE: usize = 500;
const PATROL_REST_PER_ENTRY: Duration = Duration::from_millis(8);
/// Opening and watching a directory costs as much as this many entries.
const PATROL_DIR_COST: usize = 4;
const PATROL_REST: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Scans {
    /// Trees to scan, oldest request first.
    queue: BTreeSet<(Tick, RelPath)>,
    patrol: Vec<RelPath>,
    patrol_due: Option<Instant>,
    /// Whether the first whole scan has ended, and whether it found the directory empty.
    pub first_done: bool,
    pub found_nothing: bool,
    first_requested: Option<Tick>,
    /// Files that are being written: since when, and until when they rest.
    resting: BTreeMap<RelPath, (Instant, Instant)>,
    /// Files that had a writer when they were read. A store to a shared map need not change a stamp.
    open_files: BTreeSet<RelPath>,
    /// By directory, what is in it that can have no row.
    pub strays: BTreeMap<RelPath, Vec<Stray>>,
}

/// An entry whose name or kind cannot be synced, or a file of rules with a fault.
#[derive(Debug)]
pub struct Stray {
    pub path: String,
    pub problem: Problem,
}

impl Scans {
    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether every scan that was asked for by `mark` has ended.
    pub fn is_done(&self, mark: Tick) -> bool {
        self.queue.first().is_none_or(|(since, _)| *since > mark)
    }

    pub fn resting_until(&self, path: &RelPath) -> Option<Instant> {
        self.resting.get(path).map(|(_, until)| *until)
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.is_busy() { Some(now) } else { self.patrol_due }
    }
}

impl Engine {
    pub(super) fn request_scan(&mut self, dir: RelPath) {
        // A scan of the whole mirror that has not begun serves any later request.
        if self.scans.queue.last().is_none_or(|(_, last)| !last.is_root()) {
            let since = self.tick();
            self.scans.queue.insert((since, dir));
        }
    }

    pub(super) fn request_whole_scan(&mut self) {
        self.request_scan(RelPath::root());
        self.scans.first_requested.get_or_insert(self.clock);
    }

    pub(super) fn run_scans(&mut self) {
        let mut seen = 0;
        while seen < SLICE && self.scans.is_busy() {
            let batch = std::iter::from_fn(|| self.scans.queue.pop_first()).take(BATCH);
            let (requests, dirs): (Vec<Tick>, Vec<RelPath>) = batch.unzip();
            let (entries, subdirs) = self.scan_dirs(&dirs);
            seen += entries + dirs.len();
            for (since, subdirs) in requests.into_iter().zip(subdirs) {
                self.scans.queue.extend(subdirs.into_iter().map(|dir| (since, dir)));
            }
        }
        if seen >= SLICE {
            self.note_progress();
        }
        if !self.scans.first_done
            && self.scans.first_requested.is_some_and(|mark| self.scans.is_done(mark))
        {
            self.end_first_scan();
        }
        if self.scans.patrol_due.is_some_and(|due| due <= self.now.instant) {
            self.patrol();
        }
    }

    fn end_first_scan(&mut self) {
        self.scans.first_done = true;
        self.scans.found_nothing =
            self.table.below(&RelPath::root()).all(|(_, row)| row.local == Local::Absent);
        self.scans.patrol_due = self.config.live.then(|| self.after(PATROL_REST));
        self.readiness.time("scan", self.now.instant);
        if self.meta.suspicion.is_some() {
            self.meta_mut().suspicion = None;
        }
    }

    fn patrol(&mut self) {
        if self.scans.patrol.is_empty() {
            self.scans.patrol.push(RelPath::root());
        }
        let mut seen = 0;
        while seen < PATROL_SLICE
            && let Some(dir) = self.scans.patrol.pop()
        {
            let (entries, subdirs) = self.scan_dirs(&[dir]);
            seen += entries + PATROL_DIR_COST;
            self.scans.patrol.extend(subdirs.concat());
        }
        let pause = if self.scans.patrol.is_empty() { PATROL_REST } else { Duration::ZERO };
        self.scans.patrol_due =
            Some(self.after(pause.max(PATROL_REST_PER_ENTRY.saturating_mul(seen as u32))));
    }

    /// Returns how many entries they have, and for each the directories to scan below it.
    fn scan_dirs(&mut self, dirs: &[RelPath]) -> (usize, Vec<Vec<RelPath>>) {
        let listings = self.disk.watch_and_list(dirs);
        let entries = listings.iter().flatten().map(Vec::len).sum();
        let subdirs = dirs.iter().zip(listings).map(|(dir, found)| self.take_listing(dir, found));
        (entries, subdirs.collect())
    }
}
