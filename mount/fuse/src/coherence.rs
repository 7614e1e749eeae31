//! The thread that carries the engine's changes into the kernel's caches, and has the kernel write
//! back what processes stored in shared maps.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender},
    },
    thread,
    time::Duration,
};

use relayfile_state::{RelPath, changes::Verb};
use tokio::sync::oneshot;

use super::{announcer::News, call::Calls, nodes::Name, tree::Tree};

/// How soon a name is tried again whose directory a waiting call had locked.
const RETRY_DELAY: Duration = Duration::from_millis(5);
/// Bounds the write-back at an unmount, which has to fit in a shutdown's ten seconds.
const STOP_WAIT: Duration = Duration::from_secs(2);

enum Message {
    /// With a verb, it is also to be told to those who watch the mount.
    Changed(RelPath, Option<Verb>),
    Settle(oneshot::Sender<()>),
    WriteBack(oneshot::Sender<()>),
    /// Dropping the sender says that it is done.
    Stop(Sender<()>),
}

/// The way to the thread. What is sent after it has stopped is dropped.
pub struct Coherence(Sender<Message>);

impl Coherence {
    pub fn start(
        tree: Arc<Tree>,
        calls: Arc<Calls>,
        watchers: SyncSender<(PathBuf, News)>,
    ) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        thread::Builder::new()
            .name("fuse-coherence".into())
            .spawn(move || run(&tree, &calls, &messages, &watchers))?;
        Ok(Self(sender))
    }

    pub fn note_change(&self, path: RelPath, change: Option<Verb>) {
        self.0.send(Message::Changed(path, change)).ok();
    }

    /// Answers once the changes before it show.
    pub fn settle(&self) -> oneshot::Receiver<()> {
        self.ask(Message::Settle)
    }

    pub fn write_back(&self) -> oneshot::Receiver<()> {
        self.ask(Message::WriteBack)
    }

    fn ask(&self, question: fn(oneshot::Sender<()>) -> Message) -> oneshot::Receiver<()> {
        let (done, answer) = oneshot::channel();
        self.0.send(question(done)).ok();
        answer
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
                Message::Changed(path, change) => {
                    announced.extend(change.map(|change| (path.clone(), change)));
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
            settling.drain(..).for_each(|done| _ = done.send(()));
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
            news.extend(tree.news_of_superseded());
            // Waiting for the announcer would delay the invalidations that come next.
            news.into_iter().try_for_each(|news| watchers.try_send(news)).ok();
        }
    }
}
