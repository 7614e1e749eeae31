//! The thread that carries the engine's changes into the kernel's caches.

use std::{
    collections::HashSet,
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use relayfile_state::RelPath;
use relayfile_syncer::Mirror;

use super::{call::Calls, nodes::Name, tree::Tree};

/// How soon a name is tried again whose directory a waiting call had locked.
const RETRY_DELAY: Duration = Duration::from_millis(5);
/// Bounds the write-back at an unmount, which has to fit in a shutdown's ten seconds.
const STOP_WAIT: Duration = Duration::from_secs(2);

enum Message {
    Changed(RelPath),
    /// Dropping the sender says that it is done.
    Stop(Sender<()>),
}

pub struct Coherence(Sender<Message>);

impl Coherence {
    pub fn start(mirror: &Mirror, tree: Arc<Tree>, calls: Arc<Calls>) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        thread::Builder::new()
            .name("fuse-coherence".into())
            .spawn(move || run(&tree, &calls, &messages))?;
        let changes = sender.clone();
        // After an unmount nobody listens, and nothing is cached.
        mirror.on_change(Box::new(move |path| drop(changes.send(Message::Changed(path.clone())))));
        Ok(Self(sender))
    }

    /// The process must not exit amid a notification: that can wait for a call that nobody serves.
    pub fn stop(&self) {
        let (done, finished) = mpsc::channel();
        if self.0.send(Message::Stop(done)).is_ok()
            && finished.recv_timeout(STOP_WAIT) == Err(RecvTimeoutError::Timeout)
        {
            tracing::warn!(
                "unmounting before every mapped file was written back; close files before stopping"
            );
        }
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
                Message::Changed(path) => changed.insert(path),
                Message::Stop(_done) => return tree.write_back(),
            };
        }
        let outdated = tree.review(&changed);
        outdated.inodes.into_iter().for_each(|ino| tree.drop_cache(ino));
        names.extend(outdated.names);
        // Queueing for a locked directory would hold up every lookup in it, and this thread too.
        names.extract_if(|at| !calls.is_locked(at.parent)).for_each(|at| tree.drop_name(&at));
    }
}
