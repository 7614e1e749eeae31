//! The thread that makes a batch durable: the identity, then the files, then the index.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use nix::{errno::Errno, unistd::fsync};
use relayfile_state::{
    RELAY_DIR, identity,
    index::{Batch, Index},
    journal,
};

use crate::{
    local::Root,
    mirror::{driver::Inbox, rooting::Rooting},
};

/// Up to here, files are flushed one by one, which spares the agent's other writes.
const MAX_SINGLE_FLUSHES: usize = 16;
const RETRY_GAP: Duration = Duration::from_secs(1);

pub struct Committer {
    pub folder: PathBuf,
    pub index: Index,
    pub root: Root,
    pub rooting: Arc<Rooting>,
    pub inbox: Inbox,
}

impl Committer {
    pub fn run(mut self, batches: &Receiver<Batch>) {
        while let Ok(batch) = batches.recv() {
            while let Err(message) = self.commit(&batch) {
                self.inbox.tell(|engine| engine.on_commit(Err(message)));
                // No batch comes before this one is committed, so only the end of the mirror cuts the wait short.
                if !matches!(batches.recv_timeout(RETRY_GAP), Err(RecvTimeoutError::Timeout)) {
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
        if batch.rows.len() > MAX_SINGLE_FLUSHES && self.root.flush_all()? {
            return Ok(());
        }
        let identity = Path::new(RELAY_DIR).join(identity::FILE_NAME);
        let files = batch.rows.iter().map(|(path, _)| path.as_path()).chain([identity.as_path()]);
        for path in files.flat_map(Path::ancestors).collect::<BTreeSet<_>>() {
            // What has gone, or cannot be opened, is not a file that we placed.
            let Ok(file) = self.root.open_to_read(path) else { continue };
            match fsync(file) {
                Ok(()) | Err(Errno::EINVAL) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
