//! Starting from what was stored. A crash is an ordinary start: the work is derived from the rows.

use std::{collections::BTreeMap, sync::Arc};

use relayfile_state::{
    RelPath,
    index::Snapshot,
    journal::Note,
    row::{Intent, Remote},
};

use super::{
    Engine, Ledger, Now, Tick,
    calls::Calls,
    case::is_in_sync,
    names::Names,
    readiness::Readiness,
    table::{Sight, Table},
};
use crate::{
    config::Config,
    local::{Disk, Rules},
    plan::same_bytes,
    remote::Grants,
};

/// When everything that was stored counts as having been seen: after any cursor, and before any call.
const LOADED: Tick = 1;

/// What earlier runs left.
#[derive(Debug, Default)]
pub struct Past {
    pub snapshot: Snapshot,
    pub notes: Vec<Note>,
}

impl Engine {
    /// `seed` decides jitter and the keys of writes, so it must differ from run to run.
    pub fn new(
        config: Config,
        rules: Rules,
        disk: Box<dyn Disk>,
        ledger: Box<dyn Ledger>,
        past: Past,
        now: Now,
        seed: u64,
    ) -> Self {
        let Snapshot { meta, rows, skipped, aliases } = past.snapshot;
        let mut engine = Self {
            disk,
            ledger,
            rules,
            grants: Arc::new(Grants::default()),
            features: None,
            now,
            clock: LOADED,
            rng: fastrand::Rng::with_seed(seed),
            effects: Vec::new(),
            table: Table::load(
                rows,
                Sight { seen: LOADED, ahead: LOADED, doubted: LOADED, ..Sight::default() },
            ),
            names: Names::new(config.root.clone(), aliases, skipped),
            trails: BTreeMap::new(),
            agenda: Default::default(),
            calls: Calls::new(),
            feed: Default::default(),
            socket: Default::default(),
            listing: Default::default(),
            hydration: Default::default(),
            scans: Default::default(),
            deletes: Default::default(),
            renames: Default::default(),
            writers: BTreeMap::new(),
            displaced: Default::default(),
            conflicts: Default::default(),
            invalid: BTreeMap::new(),
            gaps: Default::default(),
            checkpoint: Default::default(),
            readiness: Readiness::new(meta.bootstrapped, now),
            rounds: Default::default(),
            trouble: Default::default(),
            counters: Default::default(),
            progress: 0,
            progressed_at: now.instant,
            config,
            meta,
        };
        for note in past.notes {
            engine.replay(note);
        }
        engine
    }

    /// Finds the work that the rows imply. Call it once, after [`Engine::set_grants`].
    pub fn begin(&mut self) {
        self.follow_sync_mode();
        self.follow_scopes();
        if self.meta.lazy != self.config.lazy_repos {
            self.meta_mut().lazy = self.config.lazy_repos;
            if !self.meta.lazy {
                self.begin_bootstrap();
            }
        }
        if self.meta.suspicion.is_some() {
            for path in self.table.select(|row, _| row.intent.is_some() || row.held) {
                self.table.update(&path, |row, _| {
                    row.intent = None;
                    row.held = false;
                });
            }
        }
        for path in self.table.select(|row, _| row.moving_to().is_some()) {
            if let Some(to) = self.table.row(&path).moving_to() {
                self.gaps.note_move(path.clone(), to.clone(), self.now.instant);
            }
        }
        if let Err(error) = self.recover_displaced() {
            self.report_disk_error("cannot list .relay/tmp", &error);
        }
        self.recount_conflicts();
        self.load_top_rules();
        let (top_files, _) = self.table.children(&RelPath::root());
        for (path, _) in top_files.into_iter().filter(|(_, row)| row.base.is_some()) {
            self.warn_of_secrets(path);
        }
        // A single run's goal asks for a scan, and one is enough.
        if self.config.live {
            self.request_whole_scan();
        }
        self.consider_all(self.table.select(|row, _| !is_in_sync(row)));
        // A single run's goal asks for what it needs.
        if self.config.live || !self.meta.bootstrapped || !self.meta.listed {
            self.feed.want();
        }
        if !self.meta.listed || self.meta.listed_at.is_none() {
            self.want_listing();
        }
    }

    /// The index may be older than the step in the note, on the remote side too.
    fn replay(&mut self, Note { path, base, intent, .. }: Note) {
        self.table.update(&path, |row, _| {
            let expected = match intent.as_deref() {
                Some(Intent::Place { base, .. }) => *base,
                _ => base,
            };
            let was_tracked = base.or(expected).or(row.base).is_some();
            let outdated =
                row.remote != Remote::Unknown && !same_bytes(row.remote.content(), expected);
            row.unconfirmed |= was_tracked && outdated;
            row.base = base;
            row.intent = intent;
        });
    }

    /// After a reset of the service, nothing that it said holds, and the files that it had may exist only here.
    pub(super) fn distrust_remote(&mut self) {
        let now = self.tick();
        let paths = self.table.select(|row, _| !row.is_spent());
        self.trails.clear();
        self.meta_mut().cursor = None;
        for path in &paths {
            self.table.update(path, |row, sight| {
                // Merged against its base, an edit would take older text on the service for a peer's change.
                row.base.take_if(|base| !same_bytes(row.local.content(), Some(*base)));
                row.unvouched |= row.base.is_some();
                row.remote = Remote::Unknown;
                row.unconfirmed = false;
                sight.seen = now;
                row.intent.take_if(|intent| matches!(**intent, Intent::Send(_)));
            });
        }
        self.consider_all(paths);
    }
}
