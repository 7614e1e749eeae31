//! The thread that carries the engine's changes into the kernel's caches, and has the kernel write
//! back what processes stored in shared maps.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    path::PathBuf,
    sync::{
        Arc, Weak,
        mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender},
    },
    thread,
    time::Duration,
};

use futures_channel::oneshot;
use relayfile_state::{RelPath, changes::Verb, coverage::Look};
use relayfile_syncer::{Cache, Mirror};

use super::{
    announcer::{Announcer, News},
    call::Calls,
    nodes::Name,
    tree::Tree,
};

/// How soon a name is tried again whose directory a waiting call had locked.
const RETRY_DELAY: Duration = Duration::from_millis(5);
/// Bounds the write-back at an unmount, which has to fit in a shutdown's ten seconds.
const STOP_WAIT: Duration = Duration::from_secs(2);

enum Message {
    Changed(RelPath),
    /// Also to be told to those who watch the mount.
    Announced(RelPath, Verb),
    /// Dropping the sender says that the changes before it show.
    Settle(oneshot::Sender<()>),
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

    fn announce(&self, path: &RelPath, change: Verb) {
        self.messages.send(Message::Announced(path.clone(), change)).ok();
    }

    fn settle(&self, done: oneshot::Sender<()>) {
        self.messages.send(Message::Settle(done)).ok();
    }

    fn evict(&self, path: &RelPath, remove: &mut dyn FnMut(Look) -> bool) -> bool {
        self.tree.upgrade().is_some_and(|tree| tree.evict(path, remove))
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
    pub fn start(
        mirror: &Mirror,
        tree: Arc<Tree>,
        calls: Arc<Calls>,
        announcer: Arc<Announcer>,
    ) -> io::Result<Self> {
        let watchers = announcer.start(mirror.config().local_dir.clone(), mirror.root())?;
        let (sender, messages) = mpsc::channel();
        let cache = KernelCache { messages: sender.clone(), tree: Arc::downgrade(&tree) };
        thread::Builder::new()
            .name("fuse-coherence".into())
            .spawn(move || run(&tree, &calls, &messages, &watchers))?;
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

fn run(
    tree: &Tree,
    calls: &Calls,
    messages: &Receiver<Message>,
    watchers: &SyncSender<(PathBuf, News)>,
) {
    // Outdated, and not dropped yet.
    let mut names: HashSet<Name> = HashSet::new();
    // These wait until those names are gone.
    let (mut announced, mut gone_dirs, mut settling) = (Vec::new(), BTreeSet::new(), Vec::new());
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
                Message::Announced(path, change) => {
                    announced.push((path.clone(), change));
                    changed.insert(path);
                }
                Message::Settle(done) => settling.push(done),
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
        gone_dirs.extend(outdated.gone_dirs);
        // Queueing for a locked directory would hold up every lookup in it, and this thread too.
        names.extract_if(|at| !calls.is_locked(at.parent)).for_each(|at| tree.drop_name(&at));
        if names.is_empty() {
            settling.clear();
            let mut news: Vec<_> = announced
                .drain(..)
                .filter_map(|(path, change)| tree.news_of(&path, change))
                .collect();
            news.dedup();
            // Each after what was in it.
            news.extend(
                std::mem::take(&mut gone_dirs)
                    .into_iter()
                    .rev()
                    .map(|dir| (dir, News::GoneDirectory)),
            );
            // Waiting for the announcer would delay the invalidations that come next.
            news.into_iter().try_for_each(|news| watchers.try_send(news)).ok();
        }
    }
}
