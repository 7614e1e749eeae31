//! The thread that keeps merge bases. They are only a cache, so its failures stop nothing.

use std::{
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    bases::{Bases, BasesError},
};

use crate::scope::Scope;

/// Bases are committed once no more have come for this long.
const LULL: Duration = Duration::from_millis(50);
/// Waking this thread for each file would cost the engine a tenth of its time, so it naps instead.
/// Whoever waits for an answer unparks it.
const NAP: Duration = Duration::from_millis(2);

pub enum Task {
    Put(RelPath, Option<Bytes>),
    Get(RelPath, Hash, mpsc::Sender<Option<Vec<u8>>>),
    Commit,
}

pub struct BaseKeeper {
    folder: PathBuf,
    scope: Scope,
    /// Opened on first use, which a restart with no change never makes.
    bases: Option<Bases>,
    uncommitted: bool,
    /// A failure has been logged, and no commit has succeeded since.
    failing: bool,
}

impl BaseKeeper {
    pub fn new(folder: &Path, scope: Scope) -> Self {
        Self { folder: folder.to_owned(), scope, bases: None, uncommitted: false, failing: false }
    }

    pub fn run(mut self, tasks: &Receiver<Task>) {
        while let Some(task) = self.next_task(tasks) {
            if matches!(task, Task::Commit) && !self.uncommitted {
                continue;
            }
            self.uncommitted = match task {
                Task::Put(..) => true,
                Task::Get(..) => self.uncommitted,
                Task::Commit => false,
            };
            match self.perform(task) {
                Ok(()) => self.failing &= self.uncommitted,
                Err(_) if self.failing => {}
                Err(error) => {
                    self.failing = true;
                    tracing::warn!(
                        "cannot keep merge bases in {}: {error}; edits on both sides will become conflicts",
                        self.folder.display()
                    );
                }
            }
        }
    }

    fn next_task(&self, tasks: &Receiver<Task>) -> Option<Task> {
        if !self.uncommitted {
            return tasks.recv().ok();
        }
        let task = tasks.try_recv().or_else(|_| {
            thread::park_timeout(NAP);
            tasks.recv_timeout(LULL)
        });
        Some(task.unwrap_or(Task::Commit))
    }

    fn perform(&mut self, task: Task) -> Result<(), BasesError> {
        let bases = match &mut self.bases {
            Some(bases) => bases,
            closed => closed.insert(Bases::open(&self.folder)?),
        };
        match task {
            Task::Put(path, bytes) if self.scope.is_cached(&path) => {
                bases.put_apart(path, bytes.as_deref())
            }
            Task::Put(path, bytes) => bases.put(path, bytes.as_deref()),
            Task::Get(path, hash, answer) => {
                answer.send(bases.get(&path, hash)?).ok();
                Ok(())
            }
            Task::Commit => bases.commit(),
        }
    }
}
