//! A mirror's past: the record of its changes, and the versions that they replaced.
//!
//! Sync never waits for room here and never fails for it. What cannot be written costs one warning,
//! and `log` and `restore` then name what they lack.

mod chronicler;

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use relayfile_state::{
    Hash, RelPath,
    changes::{self, Entry, Span, Writer},
    versions::Versions,
};
use tokio::sync::{Notify, watch};

pub use self::chronicler::{Chronicler, changed_at};
use crate::{
    config::Config,
    remote::{Body, Call, Fetched, off_runtime},
};

const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
const UPKEEP_EVERY: Duration = Duration::from_secs(3600);
/// Lets a start, or a burst of denials, pass first.
const UPKEEP_DELAY: Duration = Duration::from_millis(200);
/// Lists, as lines of JSON, the paths whose versions are still to be forgotten.
const DENIED_FILE: &str = "changes-denied-v1";

pub struct History {
    folder: PathBuf,
    /// Opened once the state folder is in place.
    writer: Mutex<Option<Writer>>,
    versions: Versions,
    /// The number of the newest change.
    newest: watch::Sender<u64>,
    /// Large files that have lost their names, and are yet to be copied.
    in_transit: Mutex<HashMap<Hash, Arc<File>>>,
    /// The remote paths whose version is about to be destroyed, and is only on the service.
    doomed: Mutex<HashSet<String>>,
    denials: Mutex<()>,
    has_denials: Notify,
    is_failing: AtomicBool,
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
            denials: Mutex::default(),
            has_denials: Notify::new(),
            is_failing: AtomicBool::new(false),
        }
    }

    pub fn append(&self, entry: Entry) {
        self.with_writer(|writer| writer.append(entry));
    }

    pub fn newest(&self) -> watch::Receiver<u64> {
        self.newest.subscribe()
    }

    pub fn since(&self, time: Timestamp) -> io::Result<Span> {
        changes::read_since(&self.folder, time)
    }

    pub fn keep(&self, bytes: &[u8]) {
        self.survive(self.versions.put(Hash::of(bytes), bytes));
    }

    pub fn keep_body(&self, hash: Hash, body: &Body) {
        match body {
            Body::Bytes(bytes) => self.keep(bytes),
            Body::File { file, len } if self.versions.has_room_for(*len) => {
                read_as(file, hash).inspect(|bytes| self.keep(bytes));
            }
            Body::File { .. } => {}
        }
    }

    pub fn version(&self, hash: Hash) -> Option<Vec<u8>> {
        let in_transit = self.in_transit.lock().get(&hash).cloned();
        in_transit.and_then(|file| read_as(&file, hash)).or_else(|| self.versions.get(hash))
    }

    /// The paths in `call` whose versions must be fetched and given to [`Self::rescue`] before it is made.
    pub fn take_doomed(&self, call: &Call) -> Vec<String> {
        let mut doomed = self.doomed.lock();
        match call {
            Call::Write(uploads) => uploads.iter().filter_map(|it| doomed.take(&it.path)).collect(),
            Call::Delete { path, .. } => Vec::from_iter(doomed.take(path)),
            _ => Vec::new(),
        }
    }

    pub async fn rescue(self: Arc<Self>, fetched: Fetched) {
        off_runtime(move || self.keep(&fetched.bytes)).await;
    }

    /// Drops what is too old, or was denied, for as long as it is awaited.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP_DELAY).await;
            let history = self.clone();
            off_runtime(move || history.tidy()).await;
            tokio::time::timeout(UPKEEP_EVERY, self.has_denials.notified()).await.ok();
        }
    }

    fn tidy(&self) {
        self.forget_denied();
        let horizon = SystemTime::now().checked_sub(MAX_AGE).unwrap_or(SystemTime::UNIX_EPOCH);
        self.survive(self.versions.expire(horizon));
        self.with_writer(|writer| writer.trim(horizon.try_into().unwrap_or(Timestamp::MIN)));
    }

    /// Notes the path for [`Self::forget_denied`], which reads the whole record and so takes many at once.
    fn deny(&self, path: &RelPath) {
        let _turn = self.denials.lock();
        let mut options = File::options();
        let file =
            options.append(true).create(true).mode(0o600).open(self.folder.join(DENIED_FILE));
        let line = format!("{}\n", serde_json::json!(path));
        self.survive(file.and_then(|mut file| file.write_all(line.as_bytes())));
        self.has_denials.notify_one();
    }

    pub fn forget_denied(&self) {
        let (_turn, list) = (self.denials.lock(), self.folder.join(DENIED_FILE));
        let Ok(text) = fs::read(&list) else { return };
        let lines = text.split(|byte| *byte == b'\n');
        let denied: HashSet<RelPath> =
            lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        self.survive(self.since(Timestamp::MIN).and_then(|span| {
            let entries = span.entries.iter().filter(|entry| denied.contains(&entry.path));
            entries.filter_map(|it| it.before).try_for_each(|it| self.versions.forget(it.hash))?;
            fs::remove_file(list)
        }));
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

/// Nothing, if somebody has written to the file since it had this hash.
fn read_as(file: &File, hash: Hash) -> Option<Vec<u8>> {
    let mut bytes = vec![0; file.metadata().ok()?.len().try_into().ok()?];
    file.read_exact_at(&mut bytes, 0).ok()?;
    (Hash::of(&bytes) == hash).then_some(bytes)
}
