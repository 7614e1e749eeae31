//! The engine's [`Ledger`] in the state folder. Commits and merge bases each have a thread, so that
//! neither a flush nor compression holds up a save.

mod bases;
mod commits;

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
    row::Content,
};

use self::bases::{BaseKeeper, Task};
pub use self::commits::Committer;
use super::rooting::Rooting;
use crate::{
    engine::{Ledger, Passage},
    history::Chronicler,
    scope::Scope,
};

/// Bases that may wait to be compressed.
const BASES_BACKLOG: usize = 128;

pub struct Keeper {
    journal: Journal,
    journal_failing: bool,
    directories: Directories,
    /// The commit that notes come after, until the directory's identity says that there are some.
    unmarked: Option<Epoch>,
    rooting: Arc<Rooting>,
    commits: Worker<Batch>,
    bases: Worker<Task>,
    chronicler: Chronicler,
}

impl Keeper {
    /// `epoch` is the index's last commit.
    pub fn start(
        committer: Committer,
        epoch: Epoch,
        chronicler: Chronicler,
        scope: &Scope,
    ) -> io::Result<Self> {
        let bases = BaseKeeper::new(&committer.folder, scope.clone());
        Ok(Self {
            journal: Journal::new(&committer.folder, epoch.generation),
            journal_failing: false,
            directories: Directories::new(&committer.folder),
            unmarked: Some(epoch),
            rooting: committer.rooting.clone(),
            commits: Worker::start("commits", 1, move |batches| committer.run(&batches))?,
            bases: Worker::start("bases", BASES_BACKLOG, move |tasks| bases.run(&tasks))?,
            chronicler,
        })
    }

    fn append(&mut self, note: &Note) -> io::Result<()> {
        if let Some(epoch) = self.unmarked {
            self.rooting.write(epoch, true)?;
            self.unmarked = None;
        }
        self.journal.append(note)
    }
}

impl Ledger for Keeper {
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

    fn commit(&mut self, batch: Batch) {
        self.journal.advance(batch.meta.epoch.generation);
        self.unmarked = Some(batch.meta.epoch);
        self.chronicler.set_bootstrapped(batch.meta.bootstrapped);
        self.bases.send(Task::Commit);
        self.commits.send(batch);
    }

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>) {
        self.bases
            .send(Task::Put(path.clone(), bytes.filter(|bytes| bytes.len() <= MAX_BASE_BYTES)));
    }

    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        load(&self.bases, path, hash)
    }

    fn witness(&mut self, path: &RelPath, passage: Passage) {
        self.chronicler.witness(path, passage, |hash| load(&self.bases, path, hash));
    }

    fn last_shown(&mut self) -> BTreeMap<RelPath, Option<Content>> {
        self.chronicler.last_shown()
    }

    fn was_uprooted(&mut self) -> bool {
        self.rooting.was_uprooted()
    }

    /// Without the record, a peer's delete can cost the user an empty directory, but no bytes.
    fn note_directory(&mut self, dir: &RelPath, is_users: bool) {
        if let Err(error) = self.directories.append(dir, is_users) {
            tracing::debug!("cannot record that {dir} was made here: {error}");
        }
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

fn load(bases: &Worker<Task>, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
    let (answer, answered) = mpsc::channel();
    bases.send(Task::Get(path.clone(), hash, answer));
    bases.0.iter().for_each(|(_, thread)| thread.thread().unpark());
    answered.recv().ok().flatten()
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
