//! The thread that carries the engine's changes into the kernel's caches, and has the kernel write
//! back what processes stored in shared maps.

use std::{
    collections::HashSet,
    io,
    sync::{
        Arc, Weak,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use relayfile_state::RelPath;
use relayfile_syncer::{Cache, Mirror};
use tokio::sync::oneshot;

use super::{call::Calls, nodes::Name, tree::Tree};

/// How soon a name is tried again whose directory a waiting call had locked.
const RETRY_DELAY: Duration = Duration::from_millis(5);
/// Bounds the write-back at an unmount, which has to fit in a shutdown's ten seconds.
const STOP_WAIT: Duration = Duration::from_secs(2);

enum Message {
    Changed(RelPath),
    WriteBack(oneshot::Sender<()>),
    /// Dropping the sender says that it is done.
    Stop(Sender<()>),
}

/// The mirror's way to the thread. What is sent after an unmount is dropped.
struct KernelCache {
    messages: Sender<Message>,
    /// Weak, since the tree holds the mirror.
    tree: Weak<Tree>,
}

impl Cache for KernelCache {
    fn invalidate(&self, path: &RelPath) {
        self.messages.send(Message::Changed(path.clone())).ok();
    }

    fn write_back(&self, done: oneshot::Sender<()>) {
        // With nothing open the answer needs no thread, which may be busy or have stopped.
        if self.tree.upgrade().is_some_and(|tree| tree.has_open_files()) {
            self.messages.send(Message::WriteBack(done)).ok();
        } else {
            done.send(()).ok();
        }
    }
}

pub struct Coherence(Sender<Message>);

impl Coherence {
    pub fn start(mirror: &Mirror, tree: Arc<Tree>, calls: Arc<Calls>) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let cache = KernelCache { messages: sender.clone(), tree: Arc::downgrade(&tree) };
        thread::Builder::new()
            .name("fuse-coherence".into())
            .spawn(move || run(&tree, &calls, &messages))?;
        mirror.set_cache(Box::new(cache));
        Ok(Self(sender))
    }

    /// The process must not exit amid a notification: that can wait for a call that nobody serves.
    /// Returns whether the last write-back has finished.
    pub fn stop(&self) -> bool {
        let (done, finished) = mpsc::channel();
        self.0.send(Message::Stop(done)).is_ok()
            && finished.recv_timeout(STOP_WAIT) != Err(RecvTimeoutError::Timeout)
    }
}

fn run(tree: &Tree, calls: &Calls, messages: &Receiver<Message>) {
    // Outdated, and not dropped yet.
    let mut names: HashSet<Name> = HashSet::new();
    loop {
        let wait = if names.is_empty() { Duration::MAX } else { RETRY_DELAY };
        let first = match messages.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return,
            message => message.ok(),
        };
        let mut changed = HashSet::new();
        for message in first.into_iter().chain(messages.try_iter()) {
            match message {
                Message::Changed(path) => {
                    changed.insert(path);
                }
                Message::WriteBack(done) => {
                    tree.write_back();
                    // A caller that has given up needs no answer.
                    done.send(()).ok();
                }
                Message::Stop(_done) => return tree.write_back(),
            }
        }
        let outdated = tree.review(&changed);
        outdated.inodes.into_iter().for_each(|ino| tree.drop_cache(ino));
        names.extend(outdated.names);
        // Queueing for a locked directory would hold up every lookup in it, and this thread too.
        names.extract_if(|at| !calls.is_locked(at.parent)).for_each(|at| tree.drop_name(&at));
    }
}
