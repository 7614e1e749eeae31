//! The engine's [`Ledger`] in the state folder. Commits and the store each have a thread, so that
//! neither a flush nor compression holds up a save.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    directories::Directories,
    identity::Epoch,
    index::Batch,
    journal::{self, Journal, Note},
    kept::{Mark, MarkLog},
    row::Content,
    store::{Edit, Pin},
};

use super::{commits::Committer, identity_file::IdentityFile};
use crate::{
    engine::{
        Ledger, Passage,
        custody::{Kept, Store},
    },
    history::{History, Recorder, Running},
    local::Reading,
    mirror::{Mount, Shared},
    scope::Scope,
};

pub struct FolderLedger {
    journal: Journal,
    journal_failing: bool,
    directories: Directories,
    kept: MarkLog,
    is_kept_failing: bool,
    /// The commit that notes come after, until the directory's identity says that there are some.
    unmarked: Option<Epoch>,
    identity_file: Arc<IdentityFile>,
    commits: Worker<Batch>,
    history: Arc<History>,
    scope: Scope,
    mount: Option<Arc<dyn Mount>>,
    recorder: Recorder,
    _store: Running,
}

impl FolderLedger {
    /// `epoch` is the index's last commit.
    pub fn start(
        committer: Committer,
        epoch: Epoch,
        recorder: Recorder,
        Shared { history, scope, mount, .. }: &Shared,
    ) -> io::Result<Self> {
        Ok(Self {
            journal: Journal::new(&committer.folder, epoch.generation),
            journal_failing: false,
            directories: Directories::new(&committer.folder),
            kept: MarkLog::new(&committer.folder),
            is_kept_failing: false,
            unmarked: Some(epoch),
            identity_file: committer.identity_file.clone(),
            commits: Worker::start("commits", 1, move |batches| committer.run(&batches))?,
            history: history.clone(),
            scope: scope.clone(),
            mount: mount.clone(),
            _store: history.start()?,
            recorder,
        })
    }

    fn report_marks(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome.as_ref()
            && !self.is_kept_failing
        {
            tracing::warn!(
                "cannot record what is kept local: {error}; check the space in --state-dir"
            );
        }
        self.is_kept_failing = outcome.is_err();
    }

    fn append(&mut self, note: &Note) -> io::Result<()> {
        if let Some(epoch) = self.unmarked {
            self.identity_file.write(epoch, true)?;
            self.unmarked = None;
        }
        self.journal.append(note)
    }
}

impl Store for FolderLedger {
    fn keep(&mut self, path: &RelPath, reading: &Reading, pinned: bool) -> io::Result<()> {
        if !(pinned && self.history.queue.is_pinned(reading.content.hash)) {
            self.history.keep(path, reading, if pinned { Pin::Copy } else { Pin::History });
        }
        Ok(())
    }

    fn kept(&mut self, hash: Hash) -> Kept {
        self.history.queue.kept(hash)
    }

    fn wait(&mut self) {
        self.history.queue.wait();
    }

    fn keep_remote(
        &mut self,
        path: &RelPath,
        remote_path: String,
        old: Content,
        size: u64,
        is_delete: bool,
    ) -> bool {
        let base_text = |hash| self.history.get(path, hash).map(Vec::from);
        self.recorder.sending(path, remote_path, old, size, is_delete, base_text)
    }
}

impl Ledger for FolderLedger {
    /// With a disk full, syncing goes on: a crash could then cost a conflict copy, but no bytes.
    fn note(&mut self, note: &Note) {
        let outcome = self.append(note);
        if let Err(error) = &outcome
            && !self.journal_failing
        {
            tracing::warn!(
                "cannot write the journal: {error}; check the space in the mirror and --state-dir"
            );
        }
        self.journal_failing = outcome.is_err();
    }

    fn boot(&self) -> Option<u32> {
        journal::boot()
    }

    fn was_removed(&self, path: &RelPath) -> bool {
        self.mount.as_ref().is_some_and(|mount| mount.has_removed(path))
    }

    fn commit(&mut self, batch: Batch) {
        let flushed = self.kept.flush();
        self.report_marks(flushed);
        self.journal.advance(batch.meta.epoch.generation);
        self.unmarked = Some(batch.meta.epoch);
        self.recorder.set_bootstrapped(batch.meta.bootstrapped);
        self.commits.send(batch);
    }

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>) {
        let text = bytes.filter(|bytes| bytes.len() <= MAX_BASE_BYTES);
        let is_apart = self.scope.is_cached(path);
        self.history.queue.edit(Edit::Base { path: path.clone(), text, is_apart });
    }

    fn save_sent(&mut self, path: &RelPath, text: Bytes) {
        self.history.queue.edit(Edit::Sent { path: path.clone(), text });
    }

    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        self.history.get(path, hash).map(Vec::from)
    }

    fn recall(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let shared = self.history.shared_cache.as_ref().and_then(|cache| cache.get(hash));
        // A new mirror's store has only what has just been fetched.
        shared.or_else(|| self.recorder.is_bootstrapped().then(|| self.history.get(path, hash))?)
    }

    fn has_cache(&self) -> bool {
        self.history.shared_cache.as_ref().is_some_and(|cache| !cache.is_empty())
    }

    fn witness(&mut self, path: &RelPath, passage: Passage) {
        self.recorder.witness(path, passage, |hash| self.history.get(path, hash).map(Vec::from));
    }

    fn last_shown(&mut self) -> BTreeMap<RelPath, Option<Content>> {
        self.recorder.last_shown()
    }

    fn was_uprooted(&mut self) -> bool {
        self.identity_file.was_uprooted()
    }

    /// Without the record, a peer's delete can cost the user an empty directory, but no bytes.
    fn note_directory(&mut self, dir: &RelPath, is_users: bool) {
        if let Err(error) = self.directories.append(dir, is_users) {
            tracing::debug!("cannot record that {dir} was made here: {error}");
        }
    }

    fn note_marks(&mut self, marks: &[(RelPath, Option<Mark>)]) {
        let appended = self.kept.append(marks);
        self.report_marks(appended);
    }

    fn flush_marks(&mut self) -> io::Result<()> {
        self.kept.flush()
    }

    fn users_directories(&mut self) -> Vec<RelPath> {
        self.directories.load().unwrap_or_else(|error| {
            tracing::warn!(
                "cannot read which directories were made here: {error}; check --state-dir"
            );
            Vec::new()
        })
    }
}

/// A thread that finishes its queue when this is dropped.
pub struct Worker<T>(Option<(mpsc::SyncSender<T>, JoinHandle<()>)>);

impl<T: Send + 'static> Worker<T> {
    pub fn start(
        name: &str,
        backlog: usize,
        run: impl FnOnce(mpsc::Receiver<T>) + Send + 'static,
    ) -> io::Result<Self> {
        let (tasks, queue) = mpsc::sync_channel(backlog);
        Ok(Self(Some((tasks, thread::Builder::new().name(name.into()).spawn(move || run(queue))?))))
    }

    pub fn send(&self, task: T) {
        let sent = self.0.as_ref().is_some_and(|(tasks, _)| tasks.send(task).is_ok());
        assert!(
            sent,
            "a worker thread ends early only by a panic, and the engine cannot go on without it"
        );
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.0.take() {
            drop(tasks);
            // A panic has printed itself already.
            thread.join().ok();
        }
    }
}
