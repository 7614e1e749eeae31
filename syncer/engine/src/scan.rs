//! Learning what is on disk: from hints, which are quick, and from scans, which are the truth.

mod compare;
mod examine;
mod hints;
mod rules;
mod writers;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{
    RelPath,
    meta::Suspicion,
    row::{Local, Stamp},
};

pub use self::{
    compare::is_lasting,
    examine::{is_unchanged, too_large},
    rules::is_synced,
    writers::{WRITER_POLL, database_of},
};
use super::{
    Ledger,
    chores::Chores,
    clock::{Clock, Tick},
    outlet::Outlet,
    paths::Paths,
    problem::Problem,
    schedule::agenda::Agenda,
    service::Service,
};
use crate::{
    config::{Config, Face},
    conventions::Conventions,
    local::{Disk, Node},
    policy::Rules,
};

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
/// A directory that could not be listed is tried again after this long.
const RETRY_GAP: Duration = Duration::from_millis(500);

pub struct Scanner {
    rules: Rules,
    /// The directories whose rules have been read since a new file was last found.
    fresh: BTreeSet<RelPath>,
    /// The files that held a private key when they were read.
    keys: BTreeMap<RelPath, Option<Stamp>>,
    /// A scan that was asked for by this tick is a flush's, and takes temporaries too.
    flush_mark: Tick,
    /// A reading that began before this tick, and is out of date, will not do for the history's last scan.
    history_mark: Tick,
    /// Set until a whole scan has judged every file on disk.
    suspicion: Option<Suspicion>,
    /// Trees to scan, oldest request first.
    queue: BTreeSet<(Tick, RelPath)>,
    /// Those whose listing failed, and when they go back in the queue.
    failed: BTreeSet<(Tick, RelPath)>,
    retry_at: Option<Instant>,
    /// Files that were found changed, and are not read yet: since when.
    unread: BTreeMap<RelPath, (Tick, Unread)>,
    /// What the history last heard of a file, where its row says otherwise, as after a look that failed.
    last_recorded: BTreeMap<RelPath, Local>,
    patrol: Vec<RelPath>,
    patrol_due: Option<Instant>,
    first: First,
    /// Whether the stamps from earlier runs have been weighed for a flush.
    has_doubted_stamps: bool,
    /// Files that are being written: since when, and until when they rest.
    resting: BTreeMap<RelPath, (Instant, Instant)>,
    /// Files that had a writer when they were read. A store to a shared map need not change a stamp.
    open_files: BTreeSet<RelPath>,
    /// Those of them that are of no use until their writer is done.
    half_made: BTreeSet<RelPath>,
    is_flushing: bool,
    /// By directory, what is in it that can have no row.
    strays: BTreeMap<RelPath, Vec<Stray>>,
    /// Directories that a local user made, or made a file in.
    users_dirs: BTreeSet<RelPath>,
    /// What rules have kept local since the last whole scan was asked for.
    ignored: BTreeSet<RelPath>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Unread {
    /// It is on the worklist, and may be a file that has gone.
    Queued,
    /// It is being hashed, or its path is busy.
    Waiting,
    Failed,
}

/// The first scan of the whole mirror.
#[derive(Debug, Clone, Copy, PartialEq)]
enum First {
    Unasked,
    Asked(Tick),
    Done { found_nothing: bool },
}

/// An entry that cannot be synced or that the policy names, or a file of rules with a fault.
#[derive(Debug)]
pub struct Stray {
    pub path: String,
    pub problem: Problem,
}

/// The scanner, with what it looks at and changes.
pub struct Scanning<'a> {
    pub scanner: &'a mut Scanner,
    pub disk: &'a mut dyn Disk,
    pub ledger: &'a mut dyn Ledger,
    pub chores: &'a mut Chores,
    pub paths: &'a mut Paths,
    pub agenda: &'a mut Agenda,
    pub clock: &'a mut Clock,
    pub outlet: &'a mut Outlet,
    pub config: &'a Config,
    pub service: &'a Service,
    pub conventions: &'a Conventions,
}

impl Scanner {
    pub fn new(rules: Rules, suspicion: Option<Suspicion>, users_dirs: Vec<RelPath>) -> Self {
        Self {
            rules,
            suspicion,
            queue: BTreeSet::new(),
            failed: BTreeSet::new(),
            retry_at: None,
            unread: BTreeMap::new(),
            last_recorded: BTreeMap::new(),
            patrol: Vec::new(),
            patrol_due: None,
            first: First::Unasked,
            has_doubted_stamps: false,
            ignored: BTreeSet::new(),
            fresh: BTreeSet::new(),
            keys: BTreeMap::new(),
            flush_mark: 0,
            history_mark: 0,
            resting: BTreeMap::new(),
            open_files: BTreeSet::new(),
            half_made: BTreeSet::new(),
            is_flushing: false,
            strays: BTreeMap::new(),
            users_dirs: users_dirs.into_iter().collect(),
        }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn suspicion(&self) -> Option<Suspicion> {
        self.suspicion
    }

    pub fn strays(&self) -> impl Iterator<Item = &Stray> {
        self.strays.values().flatten()
    }

    pub fn is_users_dir(&self, dir: &RelPath) -> bool {
        self.users_dirs.contains(dir)
    }

    pub fn has_scanned(&self) -> bool {
        matches!(self.first, First::Done { .. })
    }

    /// Whether the first scan found the directory empty.
    pub fn found_nothing(&self) -> bool {
        self.first == First::Done { found_nothing: true }
    }

    /// Whether every scan that was asked for by `mark` has ended, and all that it found has been read.
    pub fn is_done(&self, mark: Tick) -> bool {
        let unread = self.unread.values().map(|(since, _)| since);
        let failed = self.failed.iter().map(|(since, _)| since);
        self.has_tried(mark) && unread.chain(failed).all(|since| *since > mark)
    }

    /// The same, but for what has failed.
    pub fn has_tried(&self, mark: Tick) -> bool {
        self.queue.first().is_none_or(|(since, _)| *since > mark)
            && self.unread.values().all(|(since, why)| *why == Unread::Failed || *since > mark)
    }

    /// Whether the file has changed, and its new content is not known yet.
    pub fn is_reading(&self, path: &RelPath) -> bool {
        self.unread.contains_key(path)
    }

    pub fn ignored(&self) -> &BTreeSet<RelPath> {
        &self.ignored
    }

    pub fn is_failing(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn resting_until(&self, path: &RelPath) -> Option<Instant> {
        self.resting.get(path).map(|(_, until)| *until)
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let busy = (!self.queue.is_empty()).then_some(now);
        [busy, self.retry_at, self.patrol_due].into_iter().flatten().min()
    }

    pub fn len(&self) -> usize {
        let files = self.unread.len() + self.last_recorded.len() + self.open_files.len();
        files + self.resting.len() + self.strays.len()
    }

    fn request(&mut self, dir: RelPath, clock: &mut Clock) {
        // A scan of the whole mirror that has not begun serves any later request.
        if self.queue.last().is_none_or(|(_, last)| !last.is_root()) {
            self.queue.insert((clock.tick(), dir));
        }
    }

    /// Returns a mark for [`Self::is_done`].
    pub fn request_whole(&mut self, clock: &mut Clock) -> Tick {
        self.request(RelPath::root(), clock);
        self.ignored.clear();
        let mark = clock.tick();
        if self.first == First::Unasked {
            self.first = First::Asked(mark);
        }
        mark
    }

    /// The same, for one who wants every file stored.
    pub fn request_all(&mut self, clock: &mut Clock) -> Tick {
        self.flush_mark = self.request_whole(clock);
        self.flush_mark
    }

    /// The same, for a history that must show the files as they are now.
    pub fn request_for_history(&mut self, clock: &mut Clock) -> Tick {
        self.history_mark = self.request_all(clock);
        self.history_mark
    }
}

impl Stray {
    fn announce(&self) {
        tracing::warn!("{} is left as it is: {}", self.path, self.problem.reason);
    }
}

impl Scanning<'_> {
    /// Does a slice of the scans that are due.
    pub fn run(&mut self) {
        let now = self.clock.instant();
        if self.scanner.retry_at.take_if(|at| *at <= now).is_some() {
            self.scanner.queue.append(&mut self.scanner.failed);
        }
        let mut seen = 0;
        while seen < SLICE && !self.scanner.queue.is_empty() {
            let batch: Vec<_> =
                std::iter::from_fn(|| self.scanner.queue.pop_first()).take(BATCH).collect();
            let (entries, subdirs) = self.scan_dirs(&batch);
            seen += entries + batch.len();
            self.scanner.queue.extend(subdirs);
        }
        if seen >= SLICE {
            self.outlet.note_progress();
        }
        if self.scanner.patrol_due.is_some_and(|due| due <= now) {
            self.patrol();
        }
    }

    /// Call once the worklist is empty. Returns whether the first scan has just ended.
    pub fn end_first_scan(&mut self) -> bool {
        let ended = matches!(self.scanner.first, First::Asked(mark) if self.scanner.is_done(mark));
        if ended {
            self.scanner.first =
                First::Done { found_nothing: self.paths.totals().all.on_disk == 0 };
            self.scanner.patrol_due = self.config.live.then(|| self.clock.after(PATROL_REST));
            self.scanner.suspicion = None;
            self.end_catching_up();
        }
        ended
    }

    fn patrol(&mut self) {
        if self.scanner.patrol.is_empty() {
            self.scanner.patrol.push(RelPath::root());
        }
        let mut seen = 0;
        while seen < PATROL_SLICE
            && let Some(dir) = self.scanner.patrol.pop()
        {
            let request = (self.clock.tick(), dir);
            let (entries, subdirs) = self.scan_dirs(&[request]);
            seen += entries + PATROL_DIR_COST;
            self.scanner.patrol.extend(subdirs.into_iter().map(|(_, dir)| dir));
        }
        let pause = if self.scanner.patrol.is_empty() { PATROL_REST } else { Duration::ZERO };
        let rest = pause.max(PATROL_REST_PER_ENTRY.saturating_mul(seen as u32));
        self.scanner.patrol_due = Some(self.clock.after(rest));
    }

    /// Returns how many entries they have, and the directories to scan below them.
    fn scan_dirs(&mut self, requests: &[(Tick, RelPath)]) -> (usize, Vec<(Tick, RelPath)>) {
        let dirs: Vec<_> = requests.iter().map(|(_, dir)| dir.clone()).collect();
        let listings = self.disk.watch_and_list(&dirs);
        self.scanner.fresh.clear();
        let entries = listings.iter().flatten().map(Vec::len).sum();
        let mut subdirs = Vec::new();
        for ((since, dir), listing) in requests.iter().zip(listings) {
            match listing {
                // It may hold a new file, or the new name of one, so nothing may count it as seen.
                Err(error) if !compare::is_lasting(&error) => {
                    self.outlet.report_disk_error(&format!("cannot list {dir}/"), &error);
                    if self.scanner.failed.iter().all(|(at, other)| other != dir || at > since) {
                        self.scanner.failed.insert((*since, dir.clone()));
                    }
                    self.scanner.retry_at.get_or_insert(self.clock.after(RETRY_GAP));
                }
                listing => {
                    let found = self.take_listing(dir, listing, *since);
                    subdirs.extend(found.into_iter().map(|dir| (*since, dir)));
                }
            }
        }
        self.store_marks();
        (entries, subdirs)
    }

    /// With no watcher, a file that is about to be placed may be the first sign of a user's directory.
    pub fn look_for_users_dir(&mut self, path: &RelPath) {
        if self.disk.is_watched() || self.config.face != Face::Plain {
            return;
        }
        let is_unknown =
            |dir: &RelPath| self.paths.below(dir).all(|(_, row)| row.local == Local::Absent);
        for dir in path.ancestors().take_while(is_unknown).collect::<Vec<_>>() {
            if matches!(self.disk.stat(dir.as_str()), Ok(Node::Dir)) {
                self.set_users_dir(&dir, true);
            }
        }
    }

    /// A peer's delete of the last file in a directory removes it, unless it is the user's.
    fn set_users_dir(&mut self, dir: &RelPath, is_users: bool) {
        // A lazy directory is made before its files are known.
        let is_users =
            is_users && (self.scanner.is_users_dir(dir) || !self.service.frontier().leads_to(dir));
        let dirs = &mut self.scanner.users_dirs;
        let changed =
            if is_users { !dir.is_root() && dirs.insert(dir.clone()) } else { dirs.remove(dir) };
        if changed {
            self.ledger.note_directory(dir, is_users);
        }
    }
}
