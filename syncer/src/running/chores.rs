//! The thread that hashes, writes and merges large files, so that a small save never waits for one.

use std::{
    io,
    sync::{Arc, mpsc},
};

use super::{Inbox, ledger::Worker};
use crate::{engine::Chore, local::Directory, mirror::Shared};

/// Up to here a file takes a few milliseconds, which is no more than handing it over would cost.
pub const MIN_BYTES: u64 = 4 << 20;
/// The engine has one chore a path at most, and must never wait to hand it over.
const BACKLOG: usize = 1 << 14;

pub struct Chores {
    /// The thread drops what is still queued once this is gone, and so it is dropped first.
    _wanted: Arc<()>,
    /// Boxed, since the queue takes the memory of all its places at once.
    worker: Worker<Box<Chore>>,
}

impl Chores {
    pub fn start(shared: &Shared, inbox: Inbox) -> io::Result<Self> {
        let mut disk = Directory::new(shared.root.clone(), shared.config.permissions, None)?;
        let wanted = Arc::new(());
        let is_wanted = Arc::downgrade(&wanted);
        let run = move |chores: mpsc::Receiver<Box<Chore>>| {
            for chore in chores.iter().take_while(|_| is_wanted.strong_count() > 0) {
                let done = chore.run(&mut disk);
                inbox.tell(|engine| engine.on_chore(done));
            }
        };
        Ok(Self { _wanted: wanted, worker: Worker::start("chores", BACKLOG, run)? })
    }

    pub fn hand_over(&self, chore: Chore) {
        self.worker.send(Box::new(chore));
    }
}
