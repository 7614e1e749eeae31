//! The engine's side of its conversation with a face.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_channel::oneshot;
use parking_lot::Mutex;
use relayfile_state::{
    RelPath,
    changes::Verb,
    coverage::{Coverage, EvictedFile, Look},
};
use relayfile_syncer::{Mirror, Mount, Stopped, config::Config, engine::Ticket};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::UnixStream,
    runtime::Handle,
    sync::{SetOnce, watch},
    task::AbortHandle,
    time::timeout,
};

use super::{
    door::Door,
    protocol::{Options, Terms, ToEngine, ToFace},
    wire::{Peer, Work, work},
};

/// The engine's own thread waits for a few answers, and a face that is suspended must not stop it.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// It was unmounted, with or without all that was stored in shared maps.
    Left { is_written_back: bool },
    /// Its mount is dead.
    Killed,
}

/// Dropping it leaves the mount up for the next engine.
pub struct Attachment {
    face: Arc<Face>,
    mirror: Arc<SetOnce<Mirror>>,
    ending: watch::Receiver<Option<Ending>>,
    conversation: AbortHandle,
}

/// The face, as a mirror sees it.
struct Face {
    peer: Arc<Peer<ToFace>>,
    runtime: Handle,
    began_at: SystemTime,
    standing: Mutex<Option<(bool, Vec<String>)>>,
}

impl Attachment {
    /// Only for the process that has the directory's lock. Call it within a runtime.
    pub fn new(door: Door, config: &Config, coverage: &Coverage) -> io::Result<Self> {
        door.check_version()?;
        door.stream.set_nonblocking(true)?;
        let (stream, (peer, conversation)) = (UnixStream::from_std(door.stream)?, Peer::new());
        peer.tell(ToFace::Attach(Terms {
            root: config.root.clone(),
            is_read_only: !config.sync_mode.pushes(),
            lazy_repos: config.lazy_repos,
            gitignore: config.gitignore,
            coverage: coverage.clone(),
        }));
        let (mirror, (end, ending)) = (Arc::default(), watch::channel(None));
        let mut server =
            Server { mirror: Arc::clone(&mirror), tickets: HashMap::new(), left: None };
        let conversation = tokio::spawn(async move {
            if let Err(error) = conversation.run(stream, |it| server.take(it)).await {
                tracing::error!("cannot understand the FUSE face: {error}");
            }
            end.send_replace(Some(server.left.unwrap_or(Ending::Killed)));
        });
        let (runtime, began_at) = (Handle::current(), door.hello.began_at);
        let face = Arc::new(Face { peer, runtime, began_at, standing: Mutex::default() });
        Ok(Self { face, mirror, ending, conversation: conversation.abort_handle() })
    }

    /// For [`Mirror::start`].
    pub fn for_mirror(&self) -> Arc<dyn Mount> {
        self.face.clone()
    }

    /// The face's questions have waited for this.
    pub fn serve(&self, mirror: Mirror) {
        self.mirror.set(mirror).ok();
    }

    /// Of a mount that is up already, this changes the times in `options`.
    pub async fn mount(&self, dir: &Path, options: Options) -> io::Result<()> {
        let mounted = self.face.peer.ask(ToFace::Mount(dir.into(), options)).await;
        mounted.unwrap_or_else(|| Err(io::Error::other("its process has ended")))
    }

    /// Unmounts once nobody uses the mount, or else after `grace`.
    pub async fn leave(&self, grace: Duration) -> Ending {
        self.face.peer.tell(ToFace::Leave(grace));
        self.ended().await
    }

    /// Returns when the face's process has gone.
    pub fn ended(&self) -> impl Future<Output = Ending> + use<> {
        let mut ending = self.ending.clone();
        async move {
            ending.wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or(Ending::Killed)
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.conversation.abort();
    }
}

impl Face {
    fn await_answer<T: DeserializeOwned>(&self, question: ToFace) -> Option<T> {
        let answer = self.peer.ask(question);
        self.runtime.block_on(async { timeout(ANSWER_LIMIT, answer).await }).ok()??.ok()
    }

    fn confirm(&self, question: ToFace, done: oneshot::Sender<()>) {
        let answer = self.peer.ask(question);
        // A caller that has given up needs no answer.
        self.runtime.spawn(async { done.send(answer.await?.ok()?).ok() });
    }
}

impl Mount for Face {
    fn began_at(&self) -> SystemTime {
        self.began_at
    }

    fn set_standing(&self, has_gaps: bool, scopes: &[String]) {
        let mut told = self.standing.lock();
        if told.as_ref().is_none_or(|told| (told.0, &*told.1) != (has_gaps, scopes)) {
            *told = Some((has_gaps, scopes.into()));
            self.peer.tell(ToFace::Standing(has_gaps, scopes.into()));
        }
    }

    fn set_evicted_files(&self, all: BTreeMap<RelPath, EvictedFile>) {
        self.peer.tell(ToFace::EvictedFiles(all));
    }

    fn set_evicted_file(&self, path: &RelPath, file: Option<&EvictedFile>) {
        self.peer.tell(ToFace::EvictedFile(path.clone(), file.cloned()));
    }

    fn invalidate(&self, path: &RelPath) {
        self.peer.tell(ToFace::Changed(path.clone(), None));
    }

    fn announce(&self, path: &RelPath, change: Verb) {
        self.peer.tell(ToFace::Changed(path.clone(), Some(change)));
    }

    fn settle(&self, done: oneshot::Sender<()>) {
        self.confirm(ToFace::Settle, done);
    }

    fn write_back(&self, done: oneshot::Sender<()>) {
        self.confirm(ToFace::WriteBack, done);
    }

    fn has_removed(&self, path: &RelPath) -> bool {
        self.await_answer(ToFace::HasRemoved(path.clone())).unwrap_or_default()
    }

    fn evict(&self, path: &RelPath, remove: &mut dyn FnMut(Look) -> bool) -> bool {
        let is_gone = self.await_answer(ToFace::Hold(path.clone())).flatten().is_some_and(remove);
        self.peer.tell(ToFace::Release);
        is_gone
    }
}

/// Answers the face.
struct Server {
    mirror: Arc<SetOnce<Mirror>>,
    /// Each place is made at once, so that a ticket which comes after its rename was called off is dropped.
    tickets: HashMap<u64, Arc<Mutex<Option<Ticket>>>>,
    left: Option<Ending>,
}

impl Server {
    fn take(&mut self, message: ToEngine) -> Option<Work> {
        match message {
            ToEngine::Gaps(dir) => return self.ask(|it| async move { it.gaps(dir).await }),
            ToEngine::Gap(path) => return self.ask(|it| async move { it.gap(path).await }),
            ToEngine::Fetch(path) => return self.ask(|it| async move { it.fetch(path).await }),
            ToEngine::Empty(path) => return self.ask(|it| async move { it.empty(path).await }),
            ToEngine::Discard(path) => return self.ask(|it| async move { it.discard(path).await }),
            ToEngine::Materialize(repo) => {
                return self.ask(|it| async move { it.materialize(&repo).await });
            }
            ToEngine::PrepareMove(number, from, to) => {
                let place = Arc::clone(self.tickets.entry(number).or_default());
                return self.ask(|it| async move {
                    let ticket = it.prepare_move(from, to).await?;
                    Ok(place.lock().insert(ticket).is_gap())
                });
            }
            ToEngine::CommitMove(number) => {
                let ticket = self.tickets.remove(&number)?.lock().take()?;
                return self.ask(|it| async move { it.commit_move(ticket).await });
            }
            ToEngine::Left(is_written_back) => {
                self.left = Some(Ending::Left { is_written_back });
                return work(async { Ok(()) });
            }
            ToEngine::DropTicket(number) => drop(self.tickets.remove(&number)),
            ToEngine::Opened(path) => self.mirror.get()?.note_open(path),
            ToEngine::Log(true, text) => tracing::warn!("{text}"),
            ToEngine::Log(false, text) => tracing::debug!("{text}"),
        }
        None
    }

    /// What an engine that is stopping cannot answer, it leaves for the next.
    fn ask<T: Serialize + Send, F: Future<Output = io::Result<T>> + Send>(
        &self,
        question: impl FnOnce(Mirror) -> F + Send + 'static,
    ) -> Option<Work> {
        let mirror = Arc::clone(&self.mirror);
        work(async move {
            let answer = question(mirror.wait().await.clone()).await;
            let cause = answer.as_ref().err().and_then(io::Error::get_ref);
            if cause.is_some_and(|cause| cause.is::<Stopped>()) {
                std::future::pending::<()>().await;
            }
            answer
        })
    }
}
