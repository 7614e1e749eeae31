//! Putting the engine together from what was stored, lending its parts what they need, and storing it
//! again. A crash is an ordinary start: the work is derived from the rows.

use std::sync::Arc;

use relayfile_state::{
    RelPath,
    index::{Batch, Snapshot},
    journal::{self, Note},
    meta::{Meta, Suspicion},
    row::Remote,
    row::Row,
};

use super::{
    Effect, Engine, Ledger, Names, Now,
    answers::Answering,
    cache::{Cache, EvictedFiles, EvictionHook},
    clock::Clock,
    departures::{Departures, Matching},
    execute::{
        copies::Copies,
        fetch::Fetching,
        place::{Grace, Placer},
    },
    gaps::Showing,
    outlet::Outlet,
    paths::Paths,
    rights::Rights,
    scan::{Scanner, Scanning, is_synced},
    schedule::{
        agenda::Gate,
        calls::Calls,
        checkpoint::{Checkpoint, Uncommitted},
        periodic::Periodic,
        readiness::Readiness,
    },
    service::{Frontier, Intake, Service},
    terms::Amendments,
    view::Viewing,
};
use crate::{
    config::{Config, SyncMode},
    local::Disk,
    patterns::Patterns,
    policy::Rules,
    remote::Grants,
    scope::Scope,
};

/// What earlier runs left.
#[derive(Debug, Default)]
pub struct Past {
    pub snapshot: Snapshot,
    pub notes: Vec<Note>,
}

/// Builds a part's borrowing struct from the engine's fields of the same names. One of them is
/// also lent inside another.
macro_rules! lend {
    ($engine:ident => Fetching) => {
        lend!($engine => Fetching {
            mut fetcher, service, paths, names, agenda, calls, clock, outlet;
            ref scope;
            budget: $engine.readiness.budget()
        })
    };
    ($engine:ident => $part:ident { mut $($changed:ident),*; ref $($read:ident),*; $($other:tt)* }) => {
        $part { $($changed: &mut $engine.$changed,)* $($read: &$engine.$read,)* $($other)* }
    };
}

impl Engine {
    /// `seed` decides jitter and the keys of writes, so it must differ from run to run.
    pub fn new(
        (config, mut scope): (Config, Scope),
        rules: Rules,
        mut disk: Box<dyn Disk>,
        mut ledger: Box<dyn Ledger>,
        mut past: Past,
        now: Now,
        seed: u64,
    ) -> Self {
        let boot = ledger.boot();
        let doubted = forget_doubted_steps(&mut past.snapshot);
        let mut noted = journal::replay(&mut past.snapshot, past.notes);
        let (amendments, has_new_terms) = Amendments::adopt(
            (&config, &mut scope),
            ledger.as_ref(),
            (&mut past.snapshot, &noted),
            disk.as_mut(),
        );
        noted.extend(doubted);
        let Snapshot { mut meta, mut rows, mut skipped, aliases, cache, .. } = past.snapshot;
        let checkpoint = Checkpoint::new(&meta);
        // A write-only mirror has followed nothing, and a partial one has left files out.
        if meta.sync_mode == SyncMode::WriteOnly.name() && config.sync_mode.pulls() {
            (meta.following, meta.listed, meta.bootstrapped) = (false, false, false);
        }
        let mut frontier = Frontier::load(&mut skipped);
        if has_new_terms || (meta.lazy && !config.lazy_repos) {
            (meta.listed, meta.listing, meta.bootstrapped) = (false, None, false);
            frontier.forget_withheld();
        }
        // An older index has missed our own writes, so only a listing shows what the service has.
        let is_old = matches!(meta.suspicion, Some(Suspicion::OldIndex { .. }));
        if is_old && !meta.following && !meta.listed && config.sync_mode.pulls() {
            for (path, row) in &mut rows {
                (row.remote, row.unconfirmed, row.awaited) = (Remote::Unknown, false, None);
                noted.insert(path.clone());
            }
        }
        let paths = Paths::load(rows, &noted, meta.following && config.sync_mode.pulls());
        let cache = Cache::load((&scope, &paths), cache, boot, now);
        Self {
            clock: Clock::new(now, seed),
            outlet: Outlet::new(&config, now),
            chores: Default::default(),
            names: Names::new(config.root.clone(), aliases, skipped)
                .sparing(&config.credential_files),
            service: Service::new(&config, &scope, &meta, frontier),
            scanner: Scanner::new(rules, meta.suspicion, ledger.users_directories()),
            departures: Departures::new(&config),
            gaps: Default::default(),
            fetcher: Default::default(),
            placer: Placer::new(cache.evicted_files().clone()),
            sender: Default::default(),
            copies: Copies::new(config.root.clone()),
            agenda: Default::default(),
            calls: Calls::new(config.concurrency),
            goals: Default::default(),
            periodic: Periodic::new(&config),
            readiness: Readiness::new(&config, &meta, now),
            rights: Rights::new(config.sync_mode, meta.sync_mode, meta.scopes),
            checkpoint,
            is_turn_cut_short: false,
            paths,
            cache,
            amendments,
            scope,
            config,
            disk,
            ledger,
        }
    }

    /// Finds the work that the rows imply. Call it once, after [`Engine::set_grants`].
    pub fn begin(&mut self) {
        self.rights.apply(self.disk.as_mut(), &self.paths, &self.names);
        for path in self.paths.select(|row| row.moving_to().is_some()) {
            if let Some(to) = self.paths.row(&path).moving_to() {
                self.departures.move_gap(path.clone(), to.clone());
            }
        }
        self.recover_displaced();
        self.copies.recount(self.disk.as_mut(), &mut self.outlet);
        self.scanning().refresh_rules(&RelPath::root(), None);
        // Only reading a file shows whether it is a key.
        let unsent = self.paths.select(|row| !is_synced(row) && row.local.content().is_some());
        unsent.iter().for_each(|path| self.paths.forget_stamp(path));
        self.scanning().catch_up_with_history();
        // A single run's goal asks for a scan, and one is enough.
        if self.config.live {
            self.scanner.request_whole(&mut self.clock);
        }
        self.agenda.push_all(self.paths.unsettled());
        self.service.begin(self.config.live || !self.readiness.is_done());
        self.work();
    }

    /// The token changed, and with it perhaps what may be written.
    pub fn set_grants(&mut self, grants: Arc<Grants>) {
        if self.rights.set_grants(grants) {
            self.rights.apply(self.disk.as_mut(), &self.paths, &self.names);
            self.expedite();
        }
    }

    /// Has local changes wait to be published, and deletes of `protected` files be held. Call it before
    /// [`Engine::begin`].
    pub fn set_safeguards(&mut self, review: bool, protected: Patterns) {
        self.rights.set_review(review);
        self.departures.protect(protected);
    }

    /// Has renames guessed otherwise, or not at all. Call it before [`Engine::begin`].
    pub fn set_matching(&mut self, matching: Matching) {
        self.departures.set_matching(matching);
    }

    /// Lets files be evicted, and returns how those look that have been.
    pub fn set_eviction_hook(&mut self, hook: EvictionHook) -> EvictedFiles {
        if self.config.sync_mode.pulls() {
            self.cache.set_eviction_hook(hook);
        }
        self.cache.evicted_files().clone()
    }

    /// The time that gaps show, which a lazy file keeps when it is fetched.
    pub fn set_gap_time(&mut self, time: jiff::Timestamp) {
        self.placer.gap_time = Some(time.as_nanosecond() as i64);
    }

    /// Has work on `min_bytes` or more come out of [`Engine::take_chores`], to be run elsewhere.
    pub fn delegate(&mut self, min_bytes: u64) {
        self.chores.delegate(min_bytes);
    }

    fn uncommitted(&self) -> Uncommitted {
        let (sync_mode, scopes) = self.rights.applied();
        let meta = Meta {
            sync_mode: sync_mode.into(),
            scopes: scopes.to_vec(),
            lazy: self.config.lazy_repos,
            bootstrapped: self.readiness.is_bootstrapped(),
            suspicion: self.scanner.suspicion(),
            ..self.service.meta()
        };
        let has_others = self.names.has_changes()
            || self.service.frontier().has_changes()
            || self.cache.has_changes()
            || !self.amendments.is_empty();
        Uncommitted { meta, rows: self.paths.dirty_count() + usize::from(has_others) }
    }

    /// Returns the generation that will hold everything known now.
    pub(super) fn request_commit(&mut self) -> u64 {
        self.checkpoint.request(&self.uncommitted(), self.clock.instant())
    }

    pub(super) fn checkpoint_if_due(&mut self) {
        if let Some(meta) = self.checkpoint.begin_if_due(self.uncommitted(), &self.clock) {
            let (listing, reconciled_at) =
                (self.service.unfinished_listing(), self.readiness.reconciled_at());
            let (meta, rows) = (Meta { listing, reconciled_at, ..meta }, self.paths.take_dirty());
            let mut batch = Batch { meta, rows, ..self.names.take_changes() };
            batch.skipped.append(&mut self.service.take_frontier_changes());
            self.amendments.add_to(&mut batch);
            self.ledger.commit(Batch { cache: self.cache.take_changes(), ..batch });
        }
    }

    /// Ends open goals and commits. Returns whether nothing more can be saved; if not, call it again
    /// after [`Engine::on_commit`].
    pub fn wind_down(&mut self) -> bool {
        self.abandon_goals();
        self.cache.stop();
        self.scanning().forget_stamps_of_open_files();
        let generation = self.request_commit();
        self.checkpoint_if_due();
        let is_saved = self.checkpoint.is_committed(generation) || self.checkpoint.is_failing();
        if is_saved {
            self.chores.stop_delegating();
            self.inspect_now(None, Grace::Waived);
            if self.placer.has_displaced() {
                self.ledger.wait();
                self.inspect_now(None, Grace::Waived);
            }
        }
        is_saved && !self.placer.is_busy_within(&RelPath::root())
    }

    /// What [`Engine::wind_down`] has left to be done.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        self.outlet.take_effects()
    }

    /// Checks, after [`Engine::advance`], that something will wake every path that waits.
    pub fn audit(&self) -> Result<(), String> {
        if let Some(path) = self.agenda.forgotten() {
            return Err(format!("{path} is open, and in no queue"));
        }
        let is_open = |path: &RelPath| self.agenda.since(path).is_some();
        let is_woken = |gate, path: &RelPath| match gate {
            Gate::Listing => !self.service.is_listed(),
            Gate::Feed => self.service.is_draining(),
            Gate::Features => self.service.features().is_none(),
            Gate::Rules => self.scanner.awaits_rules(&self.paths, &self.agenda),
            Gate::Ticket => self.gaps.next_due(self.clock.instant()).is_some(),
            Gate::Ruling => self.departures.is_pending(path),
            Gate::OtherName => self.departures.other_name(path).is_some_and(is_open),
            Gate::Chore => self.chores.is_busy_with(path) || self.placer.is_busy_with(path),
        };
        let stranded = self.agenda.waits().find(|(gate, path)| !is_woken(*gate, path));
        stranded.map_or(Ok(()), |(gate, path)| {
            Err(format!("{path} waits for {gate:?}, which will not come"))
        })?;
        let unplanned = self.paths.unsettled().into_iter().find(|path| {
            let row = self.paths.row(path);
            !is_open(path)
                && row.sending().is_none()
                && !super::gaps::is_left_for_demand(&self.scope, path, row)
        });
        unplanned.map_or(Ok(()), |path| {
            Err(format!("{path} is not in sync, and nothing is planned for it"))
        })
    }

    /// How many entries all tables have together.
    pub fn footprint(&self) -> usize {
        let acting = self.fetcher.len() + self.placer.len() + self.sender.len() + self.cache.len();
        self.paths.len() + self.agenda.len() + self.scanner.len() + self.departures.len() + acting
    }

    pub(super) fn intake(&mut self) -> Intake<'_> {
        lend!(self => Intake {
            mut service, paths, names, agenda, calls, clock, outlet;
            ref config, scope; bootstrapped: self.readiness.is_bootstrapped()
        })
    }

    pub(super) fn scanning(&mut self) -> Scanning<'_> {
        lend!(self => Scanning {
            mut scanner, chores, paths, agenda, clock, outlet;
            ref config, service; disk: self.disk.as_mut(), ledger: self.ledger.as_mut(),
            conventions: self.scope.conventions()
        })
    }

    pub(super) fn viewing(&self) -> Viewing<'_> {
        lend!(self => Viewing {
            mut;
            ref paths, names, service, scanner, departures, agenda, fetcher, sender, rights, clock, config, scope, readiness;
        })
    }

    pub(super) fn fetching(&mut self) -> Fetching<'_> {
        lend!(self => Fetching)
    }

    pub(super) fn showing(&mut self) -> Showing<'_> {
        let fetching = lend!(self => Fetching);
        lend!(self => Showing {
            mut gaps, departures;
            ref placer, cache, rights;
            fetching, disk: self.disk.as_mut(), ledger: self.ledger.as_mut(), ready: self.readiness.is_done()
        })
    }

    pub(super) fn answering(&self) -> Answering<'_> {
        lend!(self => Answering {
            mut;
            ref paths, names, service, scanner, gaps, copies, agenda, readiness, periodic, outlet, clock, config, scope, cache, rights;
        })
    }
}

/// An index that may not be the directory's cannot say what was under way there. The journal can, since it
/// begins anew with each such doubt. Returns the paths whose rows have changed.
fn forget_doubted_steps(Snapshot { meta, rows, .. }: &mut Snapshot) -> Vec<RelPath> {
    let doubted = rows.iter_mut().filter(|_| meta.suspicion.is_some());
    let begun = doubted.filter(|(_, row)| row.intent.is_some() || row.held);
    let forget = |(path, row): &mut (RelPath, Box<Row>)| {
        (row.intent, row.held) = (None, false);
        path.clone()
    };
    begun.map(forget).collect()
}
