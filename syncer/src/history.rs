//! A mirror's past: the record of its changes, and the versions that they replaced.
//!
//! `chronicler` decides what is written down, and `restorer` goes back by it. Neither has a disk or a
//! clock of its own, so the simulation runs both. This file and `archivist` keep it in the state folder.
//!
//! Sync never waits for room here and never fails for it. What cannot be written costs one warning,
//! and `log` and `restore` then name what they lack.

mod archivist;
mod chronicler;
mod restorer;

use std::{
    collections::HashMap,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use relayfile_state::{
    Hash, RelPath,
    changes::{self, Entry, Span, Writer},
    versions::Versions,
};
use tokio::sync::watch;

pub(crate) use self::archivist::Archivist;
pub use self::{
    chronicler::{Archive, Chronicler},
    restorer::{Past, Restoration, Restored, RestoredFile, Rows, Sources, restore},
};
use crate::{
    config::Config,
    remote::{Body, Call, off_runtime},
};

const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
const UPKEEP_EVERY: Duration = Duration::from_secs(3600);
/// Lets a start pass first. A shorter run does its upkeep only if it keeps a version.
const UPKEEP_DELAY: Duration = Duration::from_secs(2);
/// The index is committed long before a change is this old.
const UNCOMMITTED_AGE: SignedDuration = SignedDuration::from_secs(60);

pub(crate) struct History {
    folder: PathBuf,
    /// Opened once the state folder is in place.
    writer: Mutex<Option<Writer>>,
    versions: Versions,
    /// The number of the newest change.
    newest: watch::Sender<u64>,
    /// The versions that are yet to be written. A large one is a file that has lost its name.
    in_transit: Mutex<HashMap<Hash, Body>>,
    /// By remote path.
    doomed: Mutex<HashMap<String, Doomed>>,
    is_failing: AtomicBool,
}

/// A version that only the service has, and that a write is about to destroy.
#[derive(Clone)]
pub(crate) struct Doomed {
    pub path: RelPath,
    hash: Hash,
    size: u64,
    successor: Option<Body>,
}

impl History {
    pub fn new(config: &Config, max_bytes: u64) -> Self {
        let folder = config.state_folder();
        Self {
            versions: Versions::new(&folder, max_bytes),
            folder,
            writer: Mutex::new(None),
            newest: watch::Sender::new(0),
            in_transit: Mutex::default(),
            doomed: Mutex::default(),
            is_failing: AtomicBool::new(false),
        }
    }

    pub fn append(&self, entry: Entry) {
        self.with_writer(|writer| writer.append(entry));
    }

    pub fn newest(&self) -> watch::Receiver<u64> {
        self.newest.subscribe()
    }

    /// The entries since `time`, after the last ones before it, which a crash may have kept from the index.
    pub fn since(&self, time: Timestamp) -> io::Result<Span> {
        let span = changes::read_since(&self.folder, time)?;
        match span.previous.and_then(|last| last.checked_sub(UNCOMMITTED_AGE).ok()) {
            Some(earlier) => {
                Ok(Span { entries: changes::read_since(&self.folder, earlier)?.entries, ..span })
            }
            None => Ok(span),
        }
    }

    pub fn keep(&self, path: &RelPath, bytes: &[u8]) {
        self.survive(self.versions.put(path, Hash::of(bytes), bytes));
    }

    /// Keeps the first `size` bytes of `body` if they have this hash, and says whether they did.
    pub fn keep_body(&self, path: &RelPath, (hash, size): (Hash, u64), body: &Body) -> bool {
        let bytes = self.versions.has_room_for(size).then(|| start_of(body, hash, size)).flatten();
        bytes.map(|bytes| self.survive(self.versions.put(path, hash, &bytes))).is_some()
    }

    /// Whether it could be kept unfetched: it is here already, or its file was only appended to.
    pub fn keep_unfetched(&self, Doomed { path, hash, size, successor }: &Doomed) -> bool {
        self.versions.renew(path, *hash)
            || successor.as_ref().is_some_and(|body| self.keep_body(path, (*hash, *size), body))
    }

    pub fn version(&self, hash: Hash) -> Option<Vec<u8>> {
        let waiting = self.in_transit.lock().get(&hash).cloned();
        let bytes = waiting.and_then(|body| start_of(&body, hash, body.size()));
        bytes.map(Vec::from).or_else(|| self.versions.get(hash))
    }

    /// The versions that must be kept before `call` is made, by remote path.
    pub fn take_doomed(&self, call: &Call) -> Vec<(String, Doomed)> {
        let mut doomed = self.doomed.lock();
        let mut take = |path: &String, successor: Option<&Body>| {
            let (path, version) = doomed.remove_entry(path)?;
            Some((path, Doomed { successor: successor.cloned(), ..version }))
        };
        match call {
            Call::Write(uploads) => {
                uploads.iter().filter_map(|it| take(&it.path, Some(&it.body))).collect()
            }
            Call::Delete { path, .. } => Vec::from_iter(take(path, None)),
            _ => Vec::new(),
        }
    }

    /// Drops what is too old, for as long as it is awaited.
    pub async fn keep_up(self: Arc<Self>) {
        tokio::time::sleep(UPKEEP_DELAY).await;
        loop {
            let history = self.clone();
            off_runtime(move || history.expire()).await;
            tokio::time::sleep(UPKEEP_EVERY).await;
        }
    }

    fn expire(&self) {
        let horizon = SystemTime::now().checked_sub(MAX_AGE).unwrap_or(SystemTime::UNIX_EPOCH);
        self.survive(self.versions.expire(horizon));
        self.with_writer(|writer| writer.trim(horizon.try_into().unwrap_or(Timestamp::MIN)));
    }

    fn with_writer(&self, work: impl FnOnce(&mut Writer) -> io::Result<()>) {
        let mut writer = self.writer.lock();
        let opened = match &mut *writer {
            Some(writer) => Ok(writer),
            closed => Writer::open(&self.folder, Timestamp::now()).map(|it| closed.insert(it)),
        };
        self.survive(opened.and_then(|writer| {
            let done = work(writer);
            self.newest.send_if_modified(|seq| std::mem::replace(seq, writer.seq()) != *seq);
            done
        }));
    }

    fn survive(&self, outcome: io::Result<()>) {
        if let Err(error) = outcome
            && !self.is_failing.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "cannot keep history in {}: {error}; syncing goes on, but `log` and `restore` will \
                 lack some of it until --state-dir has room",
                self.folder.display()
            );
        }
    }
}

/// Its first `size` bytes, if they have this hash: somebody may have written to a file meanwhile.
fn start_of(body: &Body, hash: Hash, size: u64) -> Option<Bytes> {
    let size = usize::try_from(size).ok().filter(|_| size <= body.size())?;
    let bytes = match body {
        Body::Bytes(bytes) => bytes.slice(..size),
        Body::File { file, .. } => {
            let mut bytes = vec![0; size];
            file.read_exact_at(&mut bytes, 0).ok()?;
            bytes.into()
        }
    };
    (Hash::of(&bytes) == hash).then_some(bytes)
}
