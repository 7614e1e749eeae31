//! The running engine and the real service, as a branch's [`Host`].

use std::{io, sync::Arc};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use relayfile_state::{
    Hash, RelPath, RemoteRoot,
    row::{Content, Kind, Version},
};

use super::{Mirror, unfinished};
use crate::{
    branch::{Host, MEMORY_FILE, Registry, Service},
    engine::{Engine, bootstrap::Reach},
    local::{Directory, Disk, Reading},
    publication::Retries,
    remote::{
        Call, Client, Failure, FailureKind, Fetched, Stored, Upload, off_runtime, survey::Walk,
    },
    request::{Goal, Outcome, Patience},
};

/// A mirror, with one caller's patience.
#[derive(Clone)]
pub(super) struct Live {
    pub mirror: Mirror,
    pub retries: Arc<Retries>,
    disk: Arc<Mutex<Option<Directory>>>,
}

impl Live {
    pub fn new(mirror: &Mirror, patience: Patience) -> Self {
        let retries = Arc::new(Retries::new(patience));
        Self { mirror: mirror.clone(), retries, disk: Arc::default() }
    }

    pub(super) fn in_fork(&self, fork: &str) -> Result<Client, Failure> {
        self.mirror.client().in_fork(fork)
    }
}

/// On these routes the client takes a 404 for a wrong address, but in a fork it says that the fork is gone.
fn or_gone(failure: Failure) -> Failure {
    let is_gone =
        matches!(failure.code.as_deref(), Some("not_found")) || failure.status == Some(410);
    if is_gone { Failure { kind: FailureKind::NotFound, ..failure } } else { failure }
}

impl Service for Live {
    fn workspace(&self) -> &str {
        self.mirror.client().workspace()
    }

    fn root(&self) -> &RemoteRoot {
        &self.mirror.config().root
    }

    fn agent(&self) -> String {
        self.mirror.client().grants().agent().to_owned()
    }

    fn registry(&self) -> &Registry {
        &self.mirror.shared.registry
    }

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn last_date(&self) -> Option<Timestamp> {
        self.mirror.client().last_date()
    }

    async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        off_runtime(work).await
    }

    async fn open(&self, name: Option<&str>, seconds: u32) -> Result<(String, Timestamp), Failure> {
        self.retries.repeat(|| self.mirror.client().open_fork(name, seconds), |_| true).await
    }

    async fn list(&self, fork: &str, top: &str) -> Result<Vec<(String, Version)>, Failure> {
        let client = self.in_fork(fork)?;
        let list = || async {
            let mut files = Vec::new();
            let walk = Walk { top, reach: Reach::UnsplitTree, urgent: true, width: 1, first: None };
            walk.run(&client, &(), |page| files.extend(page)).await.map(|_| files)
        };
        self.retries.repeat(list, |_| true).await.map_err(or_gone)
    }

    async fn read(&self, fork: &str, path: &str) -> Result<Fetched, Failure> {
        let client = self.in_fork(fork)?;
        self.retries.read(path, |call| client.perform(call, true, &())).await
    }

    async fn write(&self, fork: &str, uploads: Vec<Upload>) -> Vec<Result<Stored, Failure>> {
        let client = match self.in_fork(fork) {
            Ok(client) => client,
            Err(failure) => return vec![Err(failure); uploads.len()],
        };
        let perform = |call| client.perform(call, true, &());
        let stored = self.retries.write(Call::Write(uploads), perform).await;
        stored.into_iter().map(|it| it.map_err(or_gone)).collect()
    }

    async fn discard(&self, fork: &str) -> Result<(), Failure> {
        let client = self.in_fork(fork)?;
        self.retries.repeat(|| client.discard_fork(), |_| true).await.map_err(or_gone)
    }
}

impl Host for Live {
    fn tell(&self, news: impl FnOnce(&mut Engine) + Send + 'static) {
        self.mirror.inbox.tell(news);
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome> {
        self.mirror.read(question).await.map_err(unfinished)
    }

    async fn reach(&self, goal: Goal) -> Outcome {
        self.mirror.reach_with_outbox(goal, self.retries.left()).await
    }

    async fn vouch(&self) -> Result<(), Outcome> {
        self.mirror.ask(Engine::vouch).await.map(drop).map_err(unfinished)
    }

    async fn settle(&self) {
        self.mirror.settle_cache().await;
    }

    fn excludes(&self, path: &RelPath) -> bool {
        self.mirror.scope().excludes(path)
    }

    async fn read_file(&self, path: &RelPath) -> io::Result<(Content, Bytes)> {
        let (Self { mirror, disk, .. }, path) = (self.clone(), path.clone());
        off_runtime(move || {
            let (config, mut disk) = (mirror.config(), disk.lock());
            let disk = match &mut *disk {
                Some(disk) => disk,
                None => {
                    disk.insert(Directory::new(mirror.root().clone(), config.permissions, None)?)
                }
            };
            let Reading { content, body, .. } = disk.read(path.as_str())?;
            if body.size() > config.max_upload_bytes {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            let bytes = body.read(0..body.size())?;
            // A large file is hashed and read in two passes.
            let hash = if body.held().is_some() { content.hash } else { Hash::of(&bytes) };
            Ok((Content { hash, ..content }, bytes))
        })
        .await
    }

    fn keep(&self, path: &RelPath, bytes: Bytes) {
        let (history, path) = (self.mirror.shared.history.clone(), path.clone());
        tokio::task::spawn_blocking(move || history.keep_bytes(&path, Kind::File, bytes));
    }

    async fn kept(&self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let (history, path) = (self.mirror.shared.history.clone(), path.clone());
        off_runtime(move || history.get(&path, hash)).await
    }

    async fn fetch(&self, path: &RelPath) -> Option<Bytes> {
        let fetched = self.mirror.shared.fetch(self.root().join(path.as_str()), true, &()).await;
        Some(fetched.ok()?.bytes)
    }

    async fn remember(&self, json: Vec<u8>) -> io::Result<()> {
        let relay = self.mirror.shared.relay.clone();
        off_runtime(move || relay.write(MEMORY_FILE, &json)).await
    }
}
