//! The engine's [`Ledger`] in the state folder. Commits and merge bases each have a thread, so that
//! neither a flush nor compression holds up a save.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use bytes::Bytes;
use nix::{
    errno::Errno,
    fcntl::OFlag,
    sys::stat::Mode,
    unistd::{fsync, syncfs},
};
use relayfile_state::{
    Hash, RELAY_DIR, RelPath,
    bases::{Bases, BasesError, MAX_BASE_BYTES},
    identity::{self, Epoch},
    index::{Batch, Index},
    journal::{self, Journal, Note},
};

use super::{driver::Inbox, rooting::Rooting};
use crate::{engine::Ledger, local::Root};

/// Up to here, files are flushed one by one, which spares the agent's other writes.
const MAX_SINGLE_FLUSHES: usize = 16;
const RETRY_GAP: Duration = Duration::from_secs(1);
/// Bases that may wait to be compressed.
const BASES_BACKLOG: usize = 128;
/// Bases are committed once no more have come for this long.
const BASES_LULL: Duration = Duration::from_millis(50);

pub struct Keeper {
    journal: Journal,
    journal_failing: bool,
    /// The commit that notes come after, until the directory's identity says that there are some.
    unmarked: Option<Epoch>,
    rooting: Arc<Rooting>,
    commits: Worker<Batch>,
    bases: Worker<BasesTask>,
}

enum BasesTask {
    Put(RelPath, Option<Bytes>),
    Get(RelPath, Hash, mpsc::Sender<Option<Vec<u8>>>),
    Commit,
}

impl Keeper {
    pub fn start(
        folder: &Path,
        index: Index,
        epoch: Epoch,
        root: Root,
        rooting: Arc<Rooting>,
        inbox: Inbox,
    ) -> io::Result<Self> {
        let committer =
            Committer { folder: folder.to_owned(), index, root, rooting: rooting.clone(), inbox };
        let bases_folder = folder.to_owned();
        Ok(Self {
            journal: Journal::new(folder, epoch.generation),
            unmarked: Some(epoch),
            journal_failing: false,
            rooting,
            commits: Worker::start("commits", 1, move |batches| committer.run(&batches))?,
            bases: Worker::start("bases", BASES_BACKLOG, move |tasks| {
                keep_bases(&bases_folder, &tasks)
            })?,
        })
    }
}

impl Ledger for Keeper {
    /// With a disk full, syncing goes on: a crash could then cost a conflict copy, but no bytes.
    fn note(&mut self, note: &Note) {
        let marked = self.unmarked.map_or(Ok(()), |epoch| self.rooting.write(epoch, true));
        self.unmarked.take_if(|_| marked.is_ok());
        let outcome = marked.and_then(|()| self.journal.append(note));
        if let (Err(error), false) = (&outcome, self.journal_failing) {
            tracing::warn!(
                "cannot write the journal: {error}; check the space in the mirror and --state-dir"
            );
        }
        self.journal_failing = outcome.is_err();
    }

    fn commit(&mut self, batch: Batch) {
        self.journal.advance(batch.meta.epoch.generation);
        self.unmarked = Some(batch.meta.epoch);
        self.bases.send(BasesTask::Commit);
        self.commits.send(batch);
    }

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>) {
        self.bases.send(BasesTask::Put(
            path.clone(),
            bytes.filter(|bytes| bytes.len() <= MAX_BASE_BYTES),
        ));
    }

    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        let (answer, answered) = mpsc::channel();
        self.bases.send(BasesTask::Get(path.clone(), hash, answer));
        answered.recv().ok().flatten()
    }

    fn was_uprooted(&mut self) -> bool {
        self.rooting.was_uprooted()
    }
}

struct Committer {
    folder: PathBuf,
    index: Index,
    root: Root,
    rooting: Arc<Rooting>,
    inbox: Inbox,
}

impl Committer {
    fn run(mut self, batches: &mpsc::Receiver<Batch>) {
        while let Ok(batch) = batches.recv() {
            while let Err(message) = self.commit(&batch) {
                self.inbox.tell(|engine| engine.on_commit(Err(message)));
                // No batch comes before this one is committed, so only the end of the mirror cuts the wait short.
                if !matches!(batches.recv_timeout(RETRY_GAP), Err(mpsc::RecvTimeoutError::Timeout))
                {
                    return;
                }
            }
            self.inbox.tell(|engine| engine.on_commit(Ok(())));
        }
    }

    /// A base that outlived its file in a power cut would make the torn file an edit; so files come first.
    fn commit(&mut self, batch: &Batch) -> Result<(), String> {
        let epoch = batch.meta.epoch;
        self.rooting
            .write(epoch, false)
            .map_err(|error| format!("cannot write .relay/{}: {error}", identity::FILE_NAME))?;
        self.flush(batch)
            .map_err(|error| format!("cannot flush the mirror to its disk: {error}"))?;
        self.index.commit(batch).map_err(|error| error.to_string())?;
        let covered = journal::remove(&self.folder, |generation| generation < epoch.generation);
        covered.map_err(|error| {
            format!("cannot clear the journal in {}: {error}", self.folder.display())
        })
    }

    fn flush(&self, batch: &Batch) -> nix::Result<()> {
        if batch.rows.len() > MAX_SINGLE_FLUSHES {
            return syncfs(&self.root);
        }
        let identity = Path::new(RELAY_DIR).join(identity::FILE_NAME);
        let files = batch.rows.iter().map(|(path, _)| path.as_path()).chain([identity.as_path()]);
        for path in files.flat_map(Path::ancestors).collect::<BTreeSet<_>>() {
            // What has gone, or cannot be opened, is not a file that we placed.
            let Ok(file) = self.root.open(
                path,
                OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY,
                Mode::empty(),
            ) else {
                continue;
            };
            match fsync(file) {
                Ok(()) | Err(Errno::EINVAL) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn keep_bases(folder: &Path, tasks: &mpsc::Receiver<BasesTask>) {
    let (mut bases, mut failing, mut uncommitted) = (None, false, false);
    loop {
        let task = match tasks.recv_timeout(if uncommitted { BASES_LULL } else { Duration::MAX }) {
            Err(_) if uncommitted => BasesTask::Commit,
            Err(_) => return,
            Ok(BasesTask::Commit) if !uncommitted => continue,
            Ok(task) => task,
        };
        uncommitted = matches!(task, BasesTask::Put(..));
        let outcome = run_bases_task(folder, &mut bases, task);
        if let (Err(error), false) = (&outcome, failing) {
            tracing::warn!(
                "cannot keep merge bases in {}: {error}; edits on both sides will become conflicts",
                folder.display()
            );
        }
        failing = outcome.is_err() || (failing && uncommitted);
    }
}

/// They are opened on first use, which a restart with no change never makes.
fn run_bases_task(
    folder: &Path,
    bases: &mut Option<Bases>,
    task: BasesTask,
) -> Result<(), BasesError> {
    let bases = match bases {
        Some(bases) => bases,
        closed => closed.insert(Bases::open(folder)?),
    };
    match task {
        BasesTask::Put(path, bytes) => bases.put(path, bytes.as_deref()),
        BasesTask::Get(path, hash, answer) => {
            bases.get(&path, hash).map(|base| drop(answer.send(base)))
        }
        BasesTask::Commit => bases.commit(),
    }
}

/// A thread that finishes its queue when this is dropped.
struct Worker<T>(Option<(mpsc::SyncSender<T>, JoinHandle<()>)>);

impl<T: Send + 'static> Worker<T> {
    fn start(
        name: &str,
        backlog: usize,
        run: impl FnOnce(mpsc::Receiver<T>) + Send + 'static,
    ) -> io::Result<Self> {
        let (tasks, queue) = mpsc::sync_channel(backlog);
        Ok(Self(Some((tasks, thread::Builder::new().name(name.into()).spawn(move || run(queue))?))))
    }

    fn send(&self, task: T) {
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
            drop(thread.join());
        }
    }
}
