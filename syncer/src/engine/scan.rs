//! Learning what is on disk: from hints, which are quick, and from scans, which are the truth.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    io,
    time::{Duration, Instant},
};

use relayfile_state::{
    InvalidPath, RelPath,
    meta::Suspicion,
    row::{Local, Row},
};

use super::{
    Engine, Tick,
    agenda::{Problem, ProblemKind, Way},
    deletes::Side,
};
use crate::{
    local::{Hint, Node, Touch},
    plan::same_bytes,
};

/// Entries looked at before the engine turns to its other work.
const SLICE: usize = 2000;
/// The patrol finds what the watcher drops. An entry costs some microseconds, so this pace keeps an
/// idle daemon near a quarter of a percent of a core.
const PATROL_SLICE: usize = 500;
const PATROL_REST_PER_ENTRY: Duration = Duration::from_millis(3);
const PATROL_REST: Duration = Duration::from_secs(2);
/// A file that never stops being written is still sent, after this many settle delays.
const MAX_SETTLES: u32 = 10;
/// No service holds a larger file, so there is no use in hashing it.
const MAX_HASHED_BYTES: u64 = 128 << 20;

#[derive(Debug, Default)]
pub struct Scans {
    /// Trees to scan, oldest request first.
    queue: BTreeSet<(Tick, RelPath)>,
    patrol: Vec<RelPath>,
    patrol_due: Option<Instant>,
    /// Whether the first whole scan has ended, and whether it found the directory empty.
    pub first_done: bool,
    pub found_nothing: bool,
    first_requested: Tick,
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
    pub fn on_hints(&mut self, hints: Vec<Hint>) {
        let mut listed = BTreeSet::new();
        for hint in hints {
            match hint {
                Hint::File(path, touch) => self.on_touch(path, touch),
                Hint::Entries(dir) => drop(listed.insert(dir)),
                Hint::Tree(dir) => {
                    self.changed(&dir);
                    self.consider_all(
                        self.agenda
                            .obstructed_by(&dir)
                            .into_iter()
                            .chain(self.agenda.parked.contains_key(&dir).then(|| dir.clone())),
                    );
                    if self.table.below(&dir).next().is_some() || !self.rules.ignores(&dir, true) {
                        self.request_scan(dir);
                    }
                }
                Hint::Uprooted => drop(self.check_identity()),
            }
        }
        listed.iter().for_each(|dir| drop(self.scan_dir(dir)));
    }

    fn on_touch(&mut self, path: RelPath, touch: Touch) {
        self.changed(&path);
        if touch != Touch::Writing {
            self.reload_rules_at(&path);
        }
        let row = self.table.row(&path);
        let is_new = row.base.is_none();
        if row.is_spent() && self.rules.ignores(&path, false) {
            return;
        }
        self.table.update(&path, |_, sight| (sight.hinted, sight.witnessed) = (true, true));
        if matches!(touch, Touch::Writing | Touch::Closed) {
            self.distrust_stamp(&path);
        }
        let now = self.now.instant;
        let since = self.scans.resting.get(&path).map_or(now, |(since, _)| *since);
        let settle = self.config.file_settle_delay;
        let until = match touch {
            Touch::Writing => {
                self.after(settle).min(super::later(since, settle.saturating_mul(MAX_SETTLES)))
            }
            Touch::Other => self.scans.resting_until(&path).unwrap_or(now),
            _ if is_new => self.after(self.config.change_batch_window),
            Touch::RenamedIn => self.after(self.config.atomic_save_settle_delay),
            Touch::Closed => now,
        };
        self.agenda.wake_at(&path, until);
        self.scans.resting.insert(path, (since, until));
    }

    /// A path's timer has run out.
    pub(super) fn wake(&mut self, path: &RelPath) {
        match self.scans.resting_until(path) {
            Some(until) if until > self.now.instant => self.agenda.wake_at(path, until),
            _ => {
                self.scans.resting.remove(path);
                self.recheck(path);
            }
        }
    }

    /// Stops waiting for files that are still being written.
    pub(super) fn end_rests(&mut self) {
        std::mem::take(&mut self.scans.resting).keys().for_each(|path| self.recheck(path));
    }

    fn recheck(&mut self, path: &RelPath) {
        self.table.update(path, |_, sight| sight.hinted = true);
        self.consider(path);
        if self.table.row(path).local == Local::Absent {
            self.consider_all(self.agenda.obstructed_by(path));
        }
    }

    /// Has the file read again when it is next examined.
    pub(super) fn distrust_stamp(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            sight.hinted = true;
            if let Local::File { stamp, .. } = &mut row.local {
                *stamp = None;
            }
        });
    }

    /// Brings the row's local side up to date.
    pub(super) fn examine(&mut self, path: &RelPath) -> io::Result<Node> {
        let found =
            self.disk.stat(path.as_str()).and_then(|node| Ok((node, self.identify(path, node)?)));
        self.record_local(path, found.as_ref().map_or(Local::Opaque, |(_, local)| *local));
        found.map(|(node, _)| node)
    }

    fn identify(&mut self, path: &RelPath, node: Node) -> io::Result<Local> {
        let known = self.table.row(path).local;
        Ok(match node {
            _ if is_unchanged(known, node) => known,
            Node::Absent | Node::UnderFile | Node::Dir => Local::Absent,
            Node::File(stamp)
                if stamp.size > MAX_HASHED_BYTES.max(self.config.max_upload_bytes) =>
            {
                Local::Opaque
            }
            Node::Special => Local::Opaque,
            Node::File(_) | Node::Symlink(_) => match self.disk.read(path.as_str()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Local::Absent,
                reading => reading.map(|reading| Local::File {
                    content: reading.content,
                    stamp: reading.stamp,
                })?,
            },
        })
    }

    fn record_local(&mut self, path: &RelPath, local: Local) {
        let (suspicion, scanned) = (self.meta.suspicion, self.scans.first_done);
        let (changed, arrived) = self.table.update(path, |row, sight| {
            let changed = row.local.content() != local.content();
            let first_look = !std::mem::replace(&mut sight.examined, true);
            row.unvouched &= same_bytes(row.local.content(), local.content());
            // What differs from its base in a suspect directory is neither an edit nor a deletion.
            if first_look && suspicion.is_some() && !same_bytes(local.content(), row.base) {
                (row.base, row.base_revision) = Default::default();
                row.unvouched = suspicion == Some(Suspicion::OldDirectory)
                    && local.content().is_some()
                    && !sight.witnessed;
            }
            sight.witnessed |= scanned && changed;
            (row.local, sight.hinted) = (local, false);
            (
                changed,
                local.content().filter(|_| {
                    (changed || first_look) && row.base.is_none() && row.remote.version().is_none()
                }),
            )
        });
        if let Some(content) = arrived.filter(|_| self.table.totals().bases > 0) {
            self.deletes.note_arrival(Side::Local, path, content.hash, self.now.instant);
        }
        // A refusal was of other bytes, but a denial is of the path.
        let refused = self.agenda.retry(path, Way::Out).and_then(|retry| retry.problem.as_ref());
        if changed && refused.is_some_and(|problem| problem.kind == ProblemKind::Unsendable) {
            self.agenda.forgive(path, Way::Out);
        }
    }

    pub(super) fn opaque_problem(&self, node: Node) -> Problem {
        match node {
            Node::File(stamp) => Problem::new(ProblemKind::Unsendable, self.too_large(stamp.size)),
            _ => Problem::new(
                ProblemKind::StaysLocal,
                "the service cannot hold a FIFO, socket or device",
            ),
        }
    }

    pub(super) fn request_scan(&mut self, dir: RelPath) {
        // A scan of the whole mirror that has not begun serves any later request.
        if self.scans.queue.last().is_none_or(|(_, last)| !last.is_root()) {
            let since = self.tick();
            self.scans.queue.insert((since, dir));
        }
    }

    /// Also loads the top directory's rules, which are needed before any row is planned.
    pub(super) fn request_first_scan(&mut self) {
        let root = RelPath::root();
        (0..self.rules.file_names(&root).len())
            .for_each(|rank| drop(self.load_rule_file(&root, rank, true)));
        self.request_scan(root);
        self.scans.first_requested = self.clock;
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
        if !self.scans.first_done && self.scans.is_done(self.scans.first_requested) {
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
        let ignored = !dir.is_root() && self.rules.ignores(dir, true);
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
                Err(error) if !ignored => strays.extend(self.stray(dir, name, *node, error)),
                Err(_) => {}
            }
        }
        self.set_strays(dir, strays, &found);
        let (changed, subdirs) = self.compare(dir, found, ignored);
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
        ignored: bool,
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

    /// Whether the ignore file at the top is still to be fetched. One that only the disk has is not.
    pub(super) fn awaits_rules(&self) -> bool {
        let inbound = self.agenda.inbound.get_key_value(self.rules.file_names(&RelPath::root())[0]);
        inbound.is_some_and(|(path, _)| self.table.row(path).remote.version().is_some())
    }

    pub(super) fn reload_rules_at(&mut self, path: &RelPath) {
        let dir = path.split().0;
        if let Some(rank) = self.rules.file_names(path).iter().position(|name| *name == path.name())
            && let Ok(dir) = RelPath::new(dir)
        {
            self.load_rule_file(&dir, rank, true);
        }
    }

    fn load_rules(
        &mut self,
        dir: &RelPath,
        entries: &[(OsString, Node)],
        strays: &mut Vec<(String, Problem)>,
    ) {
        for (rank, name) in self.rules.file_names(dir).iter().enumerate() {
            let present = entries
                .iter()
                .any(|(entry, _)| name.split('/').next().is_some_and(|top| entry == top));
            if let Some(fault) = self.load_rule_file(dir, rank, present) {
                let reason = format!("not all of its rules apply: {fault}");
                strays.push((
                    dir.as_path().join(name).to_string_lossy().into_owned(),
                    Problem::new(ProblemKind::StaysLocal, reason),
                ));
            }
        }
    }

    /// Returns what is wrong with the file. Changed rules have the directory scanned again.
    fn load_rule_file(&mut self, dir: &RelPath, rank: usize, present: bool) -> Option<String> {
        let (changed, fault) = self.rules.reload(self.disk.as_mut(), dir, rank, present);
        if changed && self.scans.first_done {
            self.request_scan(dir.clone());
            let unsent = self.agenda.outbound.range(dir.below()).map(|(path, _)| path);
            let unsent: Vec<_> = unsent
                .chain(self.agenda.parked.range(dir.below()).map(|(path, _)| path))
                .cloned()
                .collect();
            unsent.iter().for_each(|path| self.agenda.wake_at(path, self.now.instant));
        }
        fault
    }
}

fn is_unchanged(known: Local, node: Node) -> bool {
    matches!((known, node), (Local::File { stamp: Some(known), .. }, Node::File(now) | Node::Symlink(now)) if known == now)
}
