//! Fetching what is wanted by the cheapest transport: an export, then bulk reads, then single reads.
//! What somebody is waiting for goes first.

mod exports;
mod reads;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use relayfile_state::RelPath;

use crate::{
    clock::Clock,
    config::Face,
    names::Names,
    outlet::Outlet,
    paths::Paths,
    remote::{BULK_READ_PATHS, Failure, FailureKind, Fetched},
    schedule::{
        agenda::{Agenda, Queue},
        calls::{Calls, Job, Lane},
        retries::Way,
    },
    scope::Scope,
    service::Service,
};

/// Reads wait this long for a listing, whose end may show that exports can do their work.
const LISTING_HEAD_START: Duration = Duration::from_millis(1500);
/// A big export can keep a service busy for a second, so the first opens through FUSE go before it.
const DEMAND_HEAD_START: Duration = Duration::from_millis(250);
/// Beyond this many exports in flight, reads get the free places first.
const EXPORTS_BEFORE_READS: usize = 2;
/// Fetching rests this long after a write has failed.
const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);
/// What a listing takes for each file, and the least download that is worth its round trips.
const LISTED_BYTES: u64 = 256;
const MIN_SPARED_BYTES: u64 = 64 << 10;
/// A read of its own takes about as long as so many bytes more in another reply: eight share a round trip
/// of 40 ms, at 100 Mbit/s.
pub const READ_COST_BYTES: u64 = 60 << 10;
/// After so many failures in a row, the route is given up.
const MAX_EXPORT_FAILURES: u32 = 8;
/// A 429 counts for more, since each holds up every other call.
const THROTTLE_WEIGHT: u32 = 4;

#[derive(Debug, Default)]
pub struct Fetcher {
    /// Chosen or running. Reads keep out of them while they are lively.
    exports: BTreeMap<RelPath, Export>,
    queued_exports: VecDeque<RelPath>,
    refused_exports: BTreeSet<RelPath>,
    export_failures: u32,
    /// Since a read was last throttled too.
    export_throttles: u32,
    exports_are_limited: bool,
    /// Files that became wanted since exports were last chosen.
    newly_wanted: usize,
    /// What the reads cost that another listing would spare.
    spared_bytes: u64,
    /// Missing until the route has been tried.
    bulk_read: Option<bool>,
    /// Paths that spoiled a bulk read.
    solitary: BTreeSet<RelPath>,
    /// Paths that somebody is waiting for, until they settle, and the order to read them in.
    demanded: BTreeSet<RelPath>,
    front: VecDeque<RelPath>,
    /// Lazy files that a walk is expected to need, until they settle.
    ahead: BTreeSet<RelPath>,
    /// The directory that this walk is in, if it needs only a file here and there.
    sparse_walk: Option<RelPath>,
    paused_until: Option<Instant>,
}

/// The fetcher, with what it changes.
pub struct Fetching<'a> {
    pub fetcher: &'a mut Fetcher,
    pub service: &'a mut Service,
    pub paths: &'a mut Paths,
    pub names: &'a mut Names,
    pub agenda: &'a mut Agenda,
    pub calls: &'a mut Calls,
    pub clock: &'a mut Clock,
    pub outlet: &'a mut Outlet,
    pub scope: &'a Scope,
    /// How many more files `--max-cycles` lets this run place.
    pub budget: Option<usize>,
}

#[derive(Debug, Default)]
struct Export {
    /// The wanted files that it stands for.
    files: usize,
    /// When it will have been silent for too long; nothing, while it is queued.
    silent_at: Option<Instant>,
}

impl Export {
    fn is_lively(&self, now: Instant) -> bool {
        self.silent_at.is_none_or(|at| now < at)
    }
}

impl Fetcher {
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let silences = self.exports.values().filter_map(|export| export.silent_at);
        silences.chain(self.paused_until).filter(|at| *at > now).min()
    }

    pub fn is_exporting_all(&self, now: Instant) -> bool {
        self.exports.get(&RelPath::root()).is_some_and(|export| export.is_lively(now))
    }

    /// What is fetched now could not be written.
    pub fn wait_for_space(&mut self, now: Instant) {
        self.paused_until = Some(now + FULL_DISK_PAUSE);
    }

    pub fn wait_for_listing(&mut self, now: Instant) {
        self.paused_until = self.exports_work().then_some(now + LISTING_HEAD_START);
    }

    pub fn listing_ended(&mut self, now: Instant, face: Face) {
        let exports_follow =
            face == Face::Fuse && self.exports_work() && self.newly_wanted > BULK_READ_PATHS;
        self.paused_until = exports_follow.then_some(now + DEMAND_HEAD_START);
        self.spared_bytes = 0;
    }

    pub fn is_demanded(&self, path: &RelPath) -> bool {
        self.demanded.contains(path)
    }

    /// Whether it is to be fetched even if it is lazy.
    pub fn is_wanted(&self, path: &RelPath) -> bool {
        self.is_demanded(path) || self.ahead.contains(path)
    }

    /// `blocks_a_save` is for a path that must be read before a local change can be sent.
    pub fn note_wanted(&mut self, path: &RelPath, blocks_a_save: bool) {
        self.newly_wanted += 1;
        if blocks_a_save || self.is_demanded(path) {
            self.front.push_back(path.clone());
        }
    }

    pub fn note_settled(&mut self, path: &RelPath) {
        self.demanded.remove(path);
        self.ahead.remove(path);
        self.solitary.remove(path);
    }

    pub fn len(&self) -> usize {
        self.demanded.len() + self.ahead.len() + self.solitary.len() + self.front.len()
    }

    fn exports_work(&self) -> bool {
        self.export_failures + self.export_throttles * THROTTLE_WEIGHT < MAX_EXPORT_FAILURES
    }

    /// The directory of a lively export that will bring `path`.
    fn export_over(&self, path: &RelPath, now: Instant) -> Option<&RelPath> {
        if self.exports.is_empty() {
            return None;
        }
        let dirs = path.ancestors().chain([RelPath::root()]);
        let mut exports = dirs.filter_map(|dir| self.exports.get_key_value(&dir));
        exports.find(|(_, export)| export.is_lively(now)).map(|(dir, _)| dir)
    }
}

impl Fetching<'_> {
    /// Has the paths fetched ahead of all others.
    pub fn demand(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        for path in paths {
            if self.fetcher.demanded.insert(path.clone()) {
                self.agenda.dequeue(Queue::Read, &path);
                self.agenda.push(&path);
            }
        }
    }

    /// Has lazy files fetched in the way of a bootstrap.
    pub fn want_ahead(&mut self, paths: Vec<RelPath>, sparse_walk: Option<RelPath>) {
        self.fetcher.sparse_walk = sparse_walk;
        self.fetcher.ahead.extend(paths.iter().cloned());
        self.agenda.push_all(paths);
    }

    /// A listing would spare a read of this size, since the bytes are here already. Where it costs less than
    /// such reads do, they give it a head start.
    pub fn note_sparable(&mut self, size: u64) {
        self.fetcher.spared_bytes += size;
        let cost = MIN_SPARED_BYTES.max(self.paths.totals().all.remote * LISTED_BYTES);
        if self.fetcher.spared_bytes > cost {
            self.service.want_listing();
            self.fetcher.spared_bytes = 0;
            self.fetcher.paused_until = Some(self.clock.after(LISTING_HEAD_START));
        }
    }

    /// Has a demanded path read next, and alone: a batch that it is in may be waiting for another file.
    pub fn hurry(&mut self, path: &RelPath) {
        let in_batch =
            |job: &Job| matches!(job, Job::Read(paths) if paths.len() > 1 && paths.contains(path));
        self.fetcher.front.push_front(path.clone());
        if self.fetcher.solitary.insert(path.clone()) && self.calls.jobs().any(in_batch) {
            self.agenda.land(path, Way::In);
        }
        self.agenda.push(path);
    }

    pub fn start_calls(&mut self) {
        while self.calls.has_room(Lane::Demand, self.clock.instant())
            && self.start_read(Lane::Demand)
        {}
        if self.fetcher.paused_until.is_some_and(|until| until > self.clock.instant()) {
            return;
        }
        self.choose_exports();
        while self.calls.has_room(Lane::Bulk, self.clock.instant()) && self.start_bulk_fetch() {}
    }

    /// A few exports keep the disk busy, while reads mostly wait for round trips; so the two share the lane.
    fn start_bulk_fetch(&mut self) -> bool {
        let exports = self.calls.jobs().filter(|job| matches!(job, Job::Export(_))).count();
        if exports >= EXPORTS_BEFORE_READS && self.start_read(Lane::Bulk) {
            return true;
        }
        let Some(dir) = self.fetcher.queued_exports.pop_front() else {
            return self.start_read(Lane::Bulk);
        };
        self.start_export(dir);
        true
    }

    /// Content that came without a hash must have the one that was listed for its revision.
    pub fn check_against_listing(&mut self, file: &Fetched) -> Result<(), Failure> {
        if file.checked {
            return Ok(());
        }
        let Some(Ok(path)) = self.names.local(&file.path) else { return Ok(()) };
        let row = self.paths.row(&path);
        let version = row.remote.version().filter(|known| known.revision == file.version.revision);
        let Some(listed) = version.and_then(|version| version.hash) else { return Ok(()) };
        // The hash of what is on disk may itself have come from such content, and so proves nothing.
        if file.version.hash == Some(listed) || row.base.is_some_and(|base| base.hash == listed) {
            return Ok(());
        }
        let message =
            format!("the content of {path} does not match its listed hash; it is fetched again");
        Err(Failure::new(FailureKind::Malformed, message))
    }

    /// How many more files may be asked for, under `--max-cycles`.
    fn allowance(&self) -> usize {
        let Some(left) = self.budget else { return usize::MAX };
        let lively =
            self.fetcher.exports.values().filter(|export| export.is_lively(self.clock.instant()));
        let exported: usize = lively.map(|export| export.files).sum();
        left.saturating_sub(self.agenda.in_flight(Way::In).len() + exported)
    }
}
