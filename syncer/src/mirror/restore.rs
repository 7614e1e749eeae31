//! The history of a running mirror: restoring by it, listing its versions, and its upkeep.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Entry, Span, Verb},
    store::{Deposit, NotKept, Version},
};
use tokio::{runtime::Handle, time::sleep};

use super::{Mirror, Shared, unfinished};
use crate::{
    history::{Past, Point, Restoration, Restored, Sources, restore},
    local::Directory,
    remote::off_runtime,
    request::{Outcome, Patience, Verdict},
};

/// How long the service is waited for. History is worth having even when it is down.
const CATCH_UP: Duration = Duration::from_secs(5);
/// How long the engine is waited for to put the old files away. One that is open stays aside for longer.
const PUTTING_AWAY: Duration = Duration::from_secs(1);
const UPKEEP_EVERY: Duration = Duration::from_secs(3600);
/// Lets a start pass first. A shorter run does its upkeep as it ends, and only if it has kept a version.
const UPKEEP_DELAY: Duration = Duration::from_secs(2);

impl Shared {
    /// Looks after the store, for as long as it is awaited.
    pub(crate) async fn keep_up(self: Arc<Self>) {
        sleep(UPKEEP_DELAY).await;
        loop {
            self.take_in_settled().await;
            let history = self.history.clone();
            off_runtime(move || history.expire()).await;
            sleep(UPKEEP_EVERY).await;
        }
    }

    async fn take_in_settled(self: &Arc<Self>) {
        let shared = self.clone();
        let work = move || shared.history.take_in_settled(&shared.config, &shared.root);
        self.history.survive(off_runtime(work).await);
    }
}

impl Mirror {
    /// The kept versions at and below `tops`, by path and then by age.
    pub async fn versions(&self, tops: Vec<RelPath>) -> Result<Vec<Version>, Outcome> {
        self.shared.take_in_settled().await;
        let history = self.shared.history.clone();
        let listed = off_runtime(move || {
            history.queue.wait();
            history.queue.store.versions(&RelPath::root())
        });
        let mut versions = listed.await.map_err(|error| {
            Outcome::new(
                Verdict::Failed,
                format!("cannot read the kept versions: {error}; check --state-dir"),
            )
        })?;
        let grants = self.client().grants();
        // Newest first, so that of several pins of one version the one that lasts longest is told.
        let mut told = HashSet::new();
        versions.reverse();
        versions.retain(|Version { path, hash, .. }| {
            let is_asked = !path.is_root() && tops.iter().any(|top| path.starts_with(top));
            is_asked
                && grants.may_read(&self.config().root.join(path.as_str()))
                && told.insert((path.clone(), *hash))
        });
        versions.reverse();
        Ok(versions)
    }

    pub async fn restore(&self, request: Restoration) -> Restored {
        let mut restored = self.try_to_restore(request).await.unwrap_or_else(Restored::from);
        if !restored.files.is_empty() {
            self.store_branch(&mut restored.outcome).await;
        }
        restored
    }

    async fn try_to_restore(&self, mut request: Restoration) -> Result<Restored, Outcome> {
        let _turn = self.shared.publishing.lock().await;
        let idle = Some(CATCH_UP);
        let patience = Patience { idle, bootstrap_idle: idle, ..Patience::default() };
        // A mirror whose deletes are held is not ready, and is the one most in need of this.
        let is_bootstrapped = || self.read(|engine| engine.is_bootstrapped());
        let current = match is_bootstrapped().await {
            Ok(true) => self.fetch_changes(patience).await,
            _ => self.catch_up(patience).await,
        };
        if current.verdict != Verdict::Done {
            if is_bootstrapped().await != Ok(true) {
                return Err(current);
            }
            tracing::warn!("going by what was last heard of the service: {}", current.message);
        }
        self.scan().await?;
        let dry_run = request.dry_run;
        let rows = self.read(move |engine| {
            if !dry_run {
                engine.keep_holding();
            }
            engine.rows(&RelPath::root()).map(|(path, row)| (path.clone(), row.clone())).collect()
        });
        let rows = rows.await.map_err(unfinished)?;
        let conflicts = self.unresolved().await.map_err(unfinished)?.conflicts;
        let mut past =
            Past { rows, conflicts, entries: Vec::new(), versions: Vec::new(), mark: None };
        match &mut request.to {
            Point::Stored => {}
            Point::Time(time) => past.entries = self.entries_since(time).await?,
            Point::Mark(name) => {
                let mark = self.marked(name).await?;
                // A mark outlasts the record, without which fewer files can be shown to be new.
                past.entries = self.entries_since(&mut mark.time.clone()).await.unwrap_or_default();
                past.mark = Some(mark);
            }
            Point::Copy(_) => past.versions = self.versions(request.paths.clone()).await?,
        }
        self.shared.take_in_settled().await;
        let (mut disk, caller) = (self.directory().await?, Arc::new(()));
        let mut sources = Supplier {
            mirror: self.clone(),
            runtime: Handle::current(),
            caller: Arc::downgrade(&caller),
            imagined_bytes: dry_run.then_some(0),
        };
        let restored = off_runtime(move || {
            // The modes that the scan has just seen.
            sources.mirror.shared.history.queue.wait();
            restore(&request, &past, &mut disk, &mut sources)
        });
        let restored = restored.await;
        let files = restored
            .files
            .iter()
            .filter(|_| !dry_run)
            .map(|it| (it.path.clone(), it.content))
            .collect();
        self.read(|engine| engine.on_restored(files)).await.map_err(unfinished)?;
        // So that the index agrees with the record. The files are restored either way.
        self.scan().await.ok();
        // So that the room is free again, and a save that raced the restore is an open conflict by now.
        let deadline = Instant::now() + PUTTING_AWAY;
        while !dry_run
            && Instant::now() < deadline
            && self.read(|it| it.has_displaced()).await == Ok(true)
        {
            sleep(PUTTING_AWAY / 50).await;
        }
        self.settle_cache().await;
        Ok(restored)
    }

    /// Moves `time` up to where the record begins.
    async fn entries_since(&self, time: &mut Timestamp) -> Result<Vec<Entry>, Outcome> {
        let failed = |message| Outcome::new(Verdict::Failed, message);
        let (history, asked) = (self.shared.history.clone(), *time);
        let Span { entries, begins, missed, .. } =
            off_runtime(move || history.since(asked)).await.map_err(|error| {
                failed(format!("cannot read the record of changes: {error}; check --state-dir"))
            })?;
        if missed {
            return Err(failed(format!(
                "not every change since {time:.0} is still recorded, so nothing is restored; \
                 `log` shows those that are"
            )));
        }
        if let Some(begins) = begins {
            tracing::warn!("this mirror's history begins at {begins:.0}, so that is the time used");
            *time = begins;
        }
        Ok(entries)
    }

    /// A way to the files that is not the engine's.
    pub(super) async fn directory(&self) -> Result<Directory, Outcome> {
        let (root, permissions) = (self.root().clone(), self.config().permissions);
        let opened = off_runtime(move || Directory::new(root, permissions, None)).await;
        opened.map_err(|error| {
            Outcome::new(Verdict::Failed, format!("cannot use the mirror: {error}"))
        })
    }
}

/// Is used off the runtime, where it may wait for it.
struct Supplier {
    mirror: Mirror,
    runtime: Handle,
    /// Gone once nobody awaits the restore, which then changes no more files.
    caller: Weak<()>,
    /// In a dry run, how much would have been pinned by now.
    imagined_bytes: Option<u64>,
}

impl Supplier {
    fn remote(&self, path: &RelPath) -> String {
        self.mirror.config().root.join(path.as_str())
    }
}

impl Sources for Supplier {
    fn version(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        self.mirror.shared.history.get(path, hash)
    }

    fn mode(&mut self, path: &RelPath, hash: Hash) -> Option<u16> {
        let history = &self.mirror.shared.history;
        history.queue.store.mode(path, hash).map_err(|error| history.survive(Err(error))).ok()?
    }

    fn pin(&mut self, deposits: Vec<Deposit>) -> Vec<Result<(), NotKept>> {
        let queue = &self.mirror.shared.history.queue;
        let Some(taken) = &mut self.imagined_bytes else { return queue.pin(&deposits) };
        let free = queue.store.free_bytes().map_err(|error| NotKept::Failed(error.to_string()));
        let fit = |(version, _): &Deposit| {
            *taken += version.size;
            let full = || NotKept::Failed(io::Error::from(io::ErrorKind::StorageFull).to_string());
            (*taken < free.clone()?).then_some(()).ok_or_else(full)
        };
        deposits.iter().map(fit).collect()
    }

    fn fetch(&mut self, path: &RelPath) -> Result<Bytes, String> {
        let fetched = self.runtime.block_on(self.mirror.shared.fetch(self.remote(path), true, &()));
        fetched.map(|file| file.bytes).map_err(|failure| failure.to_string())
    }

    fn objection(&mut self, path: &RelPath) -> Option<String> {
        if self.caller.strong_count() == 0 {
            return Some("the command was interrupted".into());
        }
        let may_read = self.mirror.client().grants().may_read(&self.remote(path));
        (!may_read).then(|| "the token may no longer read it".into())
    }

    fn is_ignored(&mut self, path: &RelPath) -> bool {
        let path = path.clone();
        let rule = self.mirror.read(move |engine| engine.passes_over(&path).then_some(()));
        self.runtime.block_on(rule) != Ok(None)
    }

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn record(&mut self, entry: Entry) {
        let (shared, path) = (&self.mirror.shared, entry.path.clone());
        let change = Verb::between(entry.before, entry.after).unwrap_or(Verb::Created);
        shared.history.append(entry);
        shared.mount.as_ref().inspect(|mount| mount.announce(&path, change));
    }
}
