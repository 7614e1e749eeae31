//! Running a restore beside the engine: catching up first, and giving it the history and the service.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Entry, Span, Verb},
    row::Content,
    store::Pin,
};
use tokio::runtime::Handle;

use super::{Mirror, unfinished};
use crate::{
    history::{Past, Restoration, Restored, Sources, restore},
    local::{Directory, Reading},
    remote::off_runtime,
    request::{Outcome, Patience, Verdict},
};

/// How long the service is waited for. History is worth having even when it is down.
const CATCH_UP: Duration = Duration::from_secs(5);

impl Mirror {
    pub async fn restore(&self, request: Restoration) -> Restored {
        self.try_to_restore(request).await.unwrap_or_else(Restored::from)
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
        let entries = match &mut request.to {
            Some(time) => self.entries_since(time).await?,
            None => Vec::new(),
        };
        let now = Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let past =
            Past { rows, entries, dropped: format!(".relay/conflicts/resolved/dropped-{now}") };
        let (mut disk, caller) = (self.directory().await?, Arc::new(()));
        let mut sources = Supplier {
            mirror: self.clone(),
            runtime: Handle::current(),
            caller: Arc::downgrade(&caller),
        };
        let restored = off_runtime(move || restore(&request, &past, &mut disk, &mut sources)).await;
        let paths = restored.files.iter().filter(|_| !dry_run).map(|it| it.path.clone()).collect();
        self.read(|engine| engine.on_restored(paths)).await.map_err(unfinished)?;
        // So that the index agrees with the record. The files are restored either way.
        self.scan().await.ok();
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

    /// The bytes of a version of `path`, if they are in the state folder.
    pub(super) async fn kept_version(&self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let (history, path) = (self.shared.history.clone(), path.clone());
        off_runtime(move || history.get(&path, hash)).await
    }
}

/// Is used off the runtime, where it may wait for it.
struct Supplier {
    mirror: Mirror,
    runtime: Handle,
    /// Gone once nobody awaits the restore, which then changes no more files.
    caller: Weak<()>,
}

impl Supplier {
    fn remote(&self, path: &RelPath) -> String {
        self.mirror.config().root.join(path.as_str())
    }
}

impl Sources for Supplier {
    fn version(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        self.runtime.block_on(self.mirror.kept_version(path, hash))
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

    fn changed(&mut self, path: &RelPath, old: Option<&Reading>, after: Option<Content>) {
        let (shared, time) = (&self.mirror.shared, Timestamp::now());
        old.inspect(|old| shared.history.keep(path, old, Pin::History));
        let (before, mode) = old.map(|old| (old.content, old.mode)).unzip();
        let blank = Entry::blank(path.clone(), time);
        shared.history.append(Entry { made: Some(time), before, after, mode, ..blank });
        shared
            .cache
            .get()
            .zip(Verb::between(before, after))
            .inspect(|(cache, change)| cache.announce(path, *change));
    }
}
