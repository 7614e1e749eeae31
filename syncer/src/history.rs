//! A mirror's past: the record of its changes, and the versions that they replaced.
//!
//! `recorder` decides what is written down, and `restorer` goes back by it. Neither has a disk or a
//! clock of its own, so the simulation runs both. This file, `archive` and `queue` keep it in the state
//! folder, and `settled` moves old copies there from the mirror.
//!
//! Sync never waits for room here and never fails for it. What cannot be written costs one warning,
//! and `log` and `restore` then name what they lack.

mod archive;
mod queue;
mod recorder;
mod restorer;
mod settled;

use std::{
    collections::HashMap,
    fmt::Display,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use relayfile_state::{
    Hash, RelPath,
    changes::{self, Entry, Span, Writer},
    row::{Content, Kind},
    store::{Pin, SharedCache, Store, Version},
};
use tokio::sync::watch;

pub(crate) use self::archive::FolderArchive;
use self::queue::Queue;
pub use self::{
    recorder::{Archive, Recorder},
    restorer::{
        Marked, Past, Point, Restoration, Restored, RestoredFile, Rows, Sources, restore,
        version_id,
    },
};
use crate::{
    config::Config,
    local::Reading,
    remote::{Body, Call},
};

const MAX_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The index is committed long before a change is this old.
const UNCOMMITTED_AGE: SignedDuration = SignedDuration::from_secs(60);

pub(crate) struct History {
    folder: PathBuf,
    /// Opened once the state folder is in place.
    writer: Mutex<Option<Writer>>,
    pub queue: Queue,
    pub shared_cache: Option<SharedCache>,
    /// The number of the newest change.
    newest: watch::Sender<u64>,
    /// By remote path.
    doomed: Mutex<HashMap<String, Doomed>>,
    is_upkeep_owed: AtomicBool,
    is_failing: AtomicBool,
}

/// A version that only the service has, and that a write is about to destroy.
#[derive(Clone)]
pub(crate) struct Doomed {
    pub path: RelPath,
    pub old: Content,
    size: u64,
    successor: Option<Body>,
}

impl History {
    pub fn new(config: &Config, max_bytes: u64) -> Self {
        let folder = config.state_folder();
        Self {
            queue: Queue::new(Store::new(&folder, max_bytes)),
            shared_cache: config
                .shared_cache
                .as_ref()
                .map(|(dir, max)| SharedCache::new(dir, *max)),
            folder,
            writer: Mutex::new(None),
            newest: watch::Sender::new(0),
            doomed: Mutex::default(),
            is_upkeep_owed: AtomicBool::new(false),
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

    pub fn keep(&self, path: &RelPath, Reading { content, mode, body, .. }: &Reading, pin: Pin) {
        let is_link = content.kind == Kind::Symlink;
        let version = version(path, content.hash, body.size());
        self.is_upkeep_owed.store(true, Ordering::Relaxed);
        self.queue.keep((
            Version { is_link, mode: Some(*mode).filter(|_| !is_link), pin, ..version },
            body.clone(),
        ));
    }

    /// For bytes that are not on the disk, and whose mode the store remembers.
    pub fn keep_bytes(&self, path: &RelPath, kind: Kind, bytes: Bytes) {
        self.is_upkeep_owed.store(true, Ordering::Relaxed);
        let version = version(path, Hash::of(&bytes), bytes.len() as u64);
        let version = Version { is_link: kind == Kind::Symlink, ..version };
        self.queue.keep_or_waive((version, Body::Bytes(bytes)));
    }

    /// Whether it could be kept unfetched: its file was only appended to, or it is here already.
    pub fn keep_unfetched(&self, Doomed { path, old, size, successor }: &Doomed) -> bool {
        let start = successor.as_ref().and_then(|body| body.read(0..*size).ok());
        let bytes =
            start.filter(|start| Hash::of(start) == old.hash).or_else(|| self.get(path, old.hash));
        bytes.map(|bytes| self.keep_bytes(path, old.kind, bytes)).is_some()
    }

    /// Any kept bytes with this hash, such as the base of `path`.
    pub fn get(&self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        self.queue.get(path, hash).map_err(|error| self.warn(error)).ok()?
    }

    /// Takes in what an earlier release kept, and starts the store's thread.
    pub fn start(self: &Arc<Self>) -> io::Result<Running> {
        self.with_writer(|_| Ok(()));
        self.survive(self.queue.store.import());
        let history = self.clone();
        let run = move || history.queue.run(|cause| history.warn(cause));
        Ok(Running(self.clone(), Some(thread::Builder::new().name("store".into()).spawn(run)?)))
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

    /// Drops what is too old.
    pub fn expire(&self) {
        self.is_upkeep_owed.store(false, Ordering::Relaxed);
        let horizon = Timestamp::now().checked_sub(MAX_AGE).unwrap_or(Timestamp::MIN);
        self.survive(self.queue.store.expire(horizon));
        self.with_writer(|writer| writer.trim(horizon));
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

    pub fn survive(&self, outcome: io::Result<()>) {
        outcome.unwrap_or_else(|error| self.warn(error));
    }

    fn warn(&self, cause: impl Display) {
        if !self.is_failing.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "cannot keep history in {}: {cause}; syncing goes on, but until --state-dir has room \
                 `log` and `restore` will lack some of it, and edits on both sides may become conflicts",
                self.folder.display()
            );
        }
    }
}

/// The store's thread. Dropping this has it write what is queued, and close the store.
pub(crate) struct Running(Arc<History>, Option<JoinHandle<()>>);

impl Drop for Running {
    fn drop(&mut self) {
        let Self(history, thread) = self;
        if history.is_upkeep_owed.load(Ordering::Relaxed) {
            history.expire();
        }
        history.queue.close();
        // A panic has printed itself already.
        thread.take().map(JoinHandle::join);
    }
}

fn version(path: &RelPath, hash: Hash, size: u64) -> Version {
    let (path, time) = (path.clone(), Timestamp::now());
    Version { path, hash, size, is_link: false, mode: None, time, pin: Pin::History }
}
