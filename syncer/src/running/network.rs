//! Runs the engine's calls and its socket on the async runtime.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Semaphore, task::JoinSet};

use super::Inbox;
use crate::{
    engine::{CallId, SocketNews},
    history::History,
    mirror::Shared,
    remote::{
        Call, Change, Event, Failure, Fetched, Reply, Sink, Socket, off_runtime,
        repository::Listener,
    },
};

/// Of exports, and of the socket, the content that may wait for the disk, in KiB. Beyond it, the stream waits instead.
const BACKLOG_KIB: usize = 4 << 10;
/// The least that an event counts as, so that a save waits behind few.
const EVENT_KIB: usize = BACKLOG_KIB / 64;
/// Only a transfer this long counts as progress by itself: short ones count by their results, so
/// that replies which keep failing feed no watchdog.
const LONG_TRANSFER: Duration = Duration::from_millis(400);

/// Dropping it cancels everything in flight.
pub struct Network {
    shared: Arc<Shared>,
    inbox: Inbox,
    runtime: Handle,
    backlog: Arc<Semaphore>,
    tasks: JoinSet<()>,
}

impl Network {
    pub(super) fn new(shared: Arc<Shared>, inbox: Inbox, runtime: Handle) -> Self {
        let mut tasks = JoinSet::new();
        tasks.spawn_on(shared.clone().keep_up(), &runtime);
        // Each turn of the engine ends in a report, which is to say so.
        let (mut silent_at, waker) = (shared.client.silent_at(), inbox.clone());
        let report_silence = async move {
            while silent_at.changed().await.is_ok() {
                waker.tell(|_| ());
            }
        };
        tasks.spawn_on(report_silence, &runtime);
        Self { shared, inbox, runtime, backlog: Arc::new(Semaphore::new(BACKLOG_KIB)), tasks }
    }

    pub fn call(&mut self, id: CallId, call: Call, urgent: bool) {
        let shared = self.shared.clone();
        let transfer = Transfer {
            id,
            history: shared.history.clone(),
            inbox: self.inbox.clone(),
            backlog: self.backlog.clone(),
            counted_at: Mutex::new(None),
        };
        self.spawn(async move {
            let reply = shared.perform(call, urgent, &transfer).await;
            if let Ok(Reply::Files(files)) = &reply {
                transfer.share(files.iter().flatten()).await;
            }
            transfer.inbox.tell(move |engine| engine.on_reply(id, reply));
        });
    }

    pub fn listen(&mut self, cursor: Option<String>) {
        let (shared, inbox) = (self.shared.clone(), self.inbox.clone());
        self.spawn(async move {
            let Err(failure) = relay_events(&shared, cursor.as_deref(), &inbox).await;
            inbox.tell(|engine| engine.on_socket(SocketNews::Closed(failure)));
        });
    }

    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while let Some(ended) = self.tasks.try_join_next() {
            // The engine would wait for that task's reply for ever.
            if let Err(Ok(panic)) = ended.map_err(tokio::task::JoinError::try_into_panic) {
                std::panic::resume_unwind(panic);
            }
        }
        self.tasks.spawn_on(task, &self.runtime);
    }
}

async fn relay_events(
    shared: &Shared,
    cursor: Option<&str>,
    inbox: &Inbox,
) -> Result<std::convert::Infallible, Failure> {
    let mut source = match &shared.repository {
        Some(repository) => Source::Repository(repository.listen(cursor).await?),
        None => Source::Plain(shared.client.listen(&shared.config.root, cursor).await?),
    };
    inbox.tell(|engine| engine.on_socket(SocketNews::Opened));
    let backlog = Arc::new(Semaphore::new(BACKLOG_KIB));
    loop {
        let event = source.next().await?;
        let size = match &event.change {
            Change::Written { bytes: Some(bytes), .. } => bytes.len(),
            _ => 0,
        };
        let place = take_place(&backlog, EVENT_KIB.max(size / 1024)).await;
        inbox.tell(move |engine| {
            engine.on_socket(SocketNews::Event(event));
            drop(place);
        });
    }
}

enum Source<'a> {
    Plain(Socket),
    Repository(Listener<'a>),
}

impl Source<'_> {
    async fn next(&mut self) -> Result<Event, Failure> {
        match self {
            Self::Plain(socket) => socket.next().await,
            Self::Repository(listener) => listener.next().await,
        }
    }
}

/// Dropping the result frees the place.
async fn take_place(backlog: &Arc<Semaphore>, kib: usize) -> impl Send + use<> {
    backlog.clone().acquire_many_owned(kib.min(BACKLOG_KIB) as u32).await
}

struct Transfer {
    id: CallId,
    history: Arc<History>,
    inbox: Inbox,
    backlog: Arc<Semaphore>,
    counted_at: Mutex<Option<Instant>>,
}

impl Transfer {
    /// Awaited before the engine hears of the files, so that a run which ends with them has shared them.
    async fn share(&self, files: impl Iterator<Item = &Fetched>) {
        if self.history.shared_cache.is_none() {
            return;
        }
        let files: Vec<_> =
            files.filter_map(|it| Some((it.version.hash?, it.bytes.clone()))).collect();
        let history = self.history.clone();
        off_runtime(move || history.shared_cache.iter().for_each(|cache| cache.fill(&files))).await;
    }
}

impl Sink for Transfer {
    async fn files(&self, files: Vec<Fetched>) {
        self.share(files.iter()).await;
        // A KiB a file stands for its name and the rest.
        let kib: usize = files.iter().map(|file| file.bytes.len() / 1024 + 1).sum();
        let place = take_place(&self.backlog, kib).await;
        let id = self.id;
        self.inbox.tell(move |engine| {
            engine.on_files(id, files);
            drop(place);
        });
    }

    fn advanced(&self) {
        let (now, mut counted_at) = (Instant::now(), self.counted_at.lock());
        if now >= *counted_at.get_or_insert(now) + LONG_TRANSFER {
            *counted_at = Some(now);
            let id = self.id;
            self.inbox.tell(move |engine| engine.on_advance(id));
        }
    }
}
