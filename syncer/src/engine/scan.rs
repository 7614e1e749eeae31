//! Learning what is on disk: from hints, which are quick, and from scans, which are the truth.

mod examine;
mod hints;
mod rules;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    io,
    time::{Duration, Instant},
};

use relayfile_state::{
    InvalidPath, RelPath,
    row::{Local, Row},
};

use self::examine::is_unchanged;
use super::{
    Engine, Tick,
    agenda::{Problem, ProblemKind},
};
use crate::local::Node;

/// Entries looked at before the engine turns to its other work.
const SLICE: usize = 2000;
/// The patrol finds what the watcher drops. A cold entry costs about 13 µs, so this pace keeps it
/// under a fifth of a percent of a core.
const PATROL_SLICE: usize = 500;
const PATROL_REST_PER_ENTRY: Duration = Duration::from_millis(8);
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
    /// By directory, what is in it that can have no row.
    pub strays: BTreeMap<RelPath, Vec<(String, Problem)>>,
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
        while seen < SLICE
            && let Some((since, dir)) = self.scans.queue.pop_first()
        {
            let (count, subdirs) = self.scan_dir(&dir);
            seen += count + 1;
            self.scans.queue.extend(subdirs.into_iter().map(|dir| (since, dir)));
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
            let (count, subdirs) = self.scan_dir(&dir);
            // Opening and watching a directory costs as much as a few entries.
            seen += count + 4;
            self.scans.patrol.extend(subdirs);
        }
        let pause = if self.scans.patrol.is_empty() { PATROL_REST } else { Duration::ZERO };
        self.scans.patrol_due =
            Some(self.after(pause.max(PATROL_REST_PER_ENTRY.saturating_mul(seen as u32))));
    }

    /// Compares one directory with its rows. Returns its size, and the directories to scan below it.
    fn scan_dir(&mut self, dir: &RelPath) -> (usize, Vec<RelPath>) {
        // Watched first, so that nothing falls between the listing and the watch.
        self.disk.watch(dir.as_str());
        let mut strays = Vec::new();
        let entries = self.disk.list(dir.as_str()).unwrap_or_else(|error| {
            // Another file system that is mounted here is not part of the mirror.
            let kind = if error.kind() == io::ErrorKind::CrossesDevices {
                ProblemKind::StaysLocal
            } else {
                ProblemKind::Unsendable
            };
            strays.push((
                dir.as_str().to_owned(),
                Problem::new(kind, format!("the directory cannot be read: {error}")),
            ));
            Vec::new()
        });
        self.load_rules(dir, &entries, &mut strays);
        let mut found = BTreeMap::new();
        for (name, node) in &entries {
            match name.to_str().ok_or(InvalidPath::NotUtf8).and_then(|name| dir.join(name)) {
                Ok(path) => drop(found.insert(path, *node)),
                Err(InvalidPath::Reserved) => {}
                Err(error) if !self.ignores_dir(dir) => {
                    strays.extend(self.stray(dir, name, *node, error))
                }
                Err(_) => {}
            }
        }
        self.set_strays(dir, strays, &found);
        let (changed, subdirs) = self.compare(dir, found);
        for path in changed {
            if self.scans.resting_until(&path).is_none() {
                self.recheck(&path);
            }
        }
        (entries.len(), subdirs)
    }

    /// The files that differ from their rows, and the directories that may hold more.
    fn compare(
        &self,
        dir: &RelPath,
        mut found: BTreeMap<RelPath, Node>,
    ) -> (Vec<RelPath>, Vec<RelPath>) {
        let was_on_disk = |row: &Row| row.local != Local::Absent;
        let (files, tracked_dirs) = self.table.children(dir);
        let (mut changed, mut subdirs) = (Vec::new(), Vec::new());
        for sub in tracked_dirs {
            let is_there = found.get(&sub) == Some(&Node::Dir) && found.remove(&sub).is_some();
            if is_there || self.table.below(&sub).any(|(_, row)| was_on_disk(row)) {
                subdirs.push(sub);
            }
        }
        for (path, row) in files.into_iter().filter(|(_, row)| !row.is_spent()) {
            let node = if found.get(path) == Some(&Node::Dir) { None } else { found.remove(path) };
            let suspect = self.meta.suspicion.is_some() && row.local.content() != row.base;
            if suspect || node.map_or(was_on_disk(row), |node| !is_unchanged(row.local, node)) {
                changed.push(path.clone());
            }
        }
        let ignored = !found.is_empty() && self.ignores_dir(dir);
        for (path, node) in found {
            if !ignored && !self.rules.ignores_name(&path, node == Node::Dir) {
                if node == Node::Dir { &mut subdirs } else { &mut changed }.push(path);
            }
        }
        (changed, subdirs)
    }

    fn stray(
        &self,
        dir: &RelPath,
        name: &OsStr,
        node: Node,
        error: InvalidPath,
    ) -> Option<(String, Problem)> {
        let shown = dir.as_path().join(name).to_string_lossy().into_owned();
        let ignored = RelPath::new(&shown)
            .is_ok_and(|path| self.rules.ignores_name(&path, node == Node::Dir));
        let kind = if matches!(node, Node::File(_) | Node::Dir) {
            ProblemKind::Unsendable
        } else {
            ProblemKind::StaysLocal
        };
        (!ignored).then(|| (shown, Problem::new(kind, error.to_string())))
    }

    fn set_strays(
        &mut self,
        dir: &RelPath,
        strays: Vec<(String, Problem)>,
        found: &BTreeMap<RelPath, Node>,
    ) {
        if strays.is_empty() && self.scans.strays.is_empty() {
            return;
        }
        let known = self.scans.strays.remove(dir).unwrap_or_default();
        for (path, problem) in strays.iter().filter(|stray| !known.contains(stray)) {
            tracing::warn!("{path} is left as it is: {}", problem.reason);
        }
        let is_scanned = |child: RelPath| {
            found.get(&child) == Some(&Node::Dir) && !self.rules.ignores_name(&child, true)
        };
        let gone = self
            .scans
            .strays
            .range(dir.below())
            .filter(|(below, _)| !below.step_from(dir).is_some_and(is_scanned));
        let gone: Vec<_> = gone.map(|(below, _)| below.clone()).collect();
        gone.iter().for_each(|below| drop(self.scans.strays.remove(below)));
        if !strays.is_empty() {
            self.scans.strays.insert(dir.clone(), strays);
        }
    }
}
