//! The chronicler's [`Archive`], with the real clock, the mirror's directory and the state folder.

use std::{
    fs::File,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use jiff::{SignedDuration, Timestamp};
use nix::{
    fcntl::{OFlag, readlinkat},
    sys::stat::Mode,
};
use relayfile_state::{
    Hash, RelPath,
    changes::{self, Entry, Verb},
    row::{Content, Kind},
};

use super::{Archive, Doomed, History, start_of};
use crate::{
    local::{Root, stamp},
    remote::Body,
};

/// A larger file waits for its turn as a descriptor.
const MAX_HELD_BYTES: u64 = 256 << 10;
/// With so many versions waiting, the engine writes the next one itself.
const BACKLOG: usize = 32;
/// A file's times come from a clock that lags by up to one of the kernel's ticks.
const CLOCK_LAG: SignedDuration = SignedDuration::from_millis(10);

/// Tells a FUSE mount of a peer's change.
type Announce = Box<dyn Fn(&RelPath, Verb)>;
type Task = Box<dyn FnOnce(&History) + Send>;

pub struct Archivist {
    history: Arc<History>,
    root: Root,
    announce: Announce,
    has_kept: bool,
    worker: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
}

impl Archivist {
    pub(crate) fn start(history: Arc<History>, root: Root, announce: Announce) -> io::Result<Self> {
        history.with_writer(|_| Ok(()));

        let ((tasks, queue), served) = (mpsc::channel::<Task>(), history.clone());
        let work = move || queue.iter().for_each(|task| task(&served));
        let worker = Some((tasks, thread::Builder::new().name("history".into()).spawn(work)?));
        Ok(Self { history, root, announce, has_kept: false, worker })
    }

    fn hand_over(&self, task: impl FnOnce(&History) + Send + 'static) {
        // The thread ends early only by a panic, which has printed itself.
        self.worker.as_ref().map(|(tasks, _)| tasks.send(Box::new(task)));
    }

    /// On the worker, since a save must not wait for a file to be made.
    fn keep_body(&mut self, path: &RelPath, hash: Hash, body: Body) {
        let (path, mut in_transit) = (path.clone(), self.history.in_transit.lock());
        in_transit.insert(hash, body.clone());
        let is_behind = in_transit.len() > BACKLOG;
        drop(in_transit);
        let write = move |history: &History| {
            history.keep_body(&path, (hash, body.size()), &body);
            history.in_transit.lock().remove(&hash);
        };
        if is_behind {
            write(&self.history)
        } else {
            self.hand_over(write)
        }
        if !std::mem::replace(&mut self.has_kept, true) {
            self.hand_over(History::expire);
        }
    }

    fn ctime(&self, path: &RelPath, is_new: bool) -> Option<i64> {
        let look = |path: &RelPath| self.root.stat(path.as_path()).ok().map(|found| stamp(&found));
        let Some(file) = look(path) else {
            return path.ancestors().chain([RelPath::root()]).find_map(|it| Some(look(&it)?.ctime));
        };
        let dirs = path.ancestors().filter(|_| is_new).filter_map(|dir| look(&dir));
        Some(
            dirs.filter(|dir| dir.ctime != dir.mtime)
                .map(|dir| dir.ctime)
                .fold(file.ctime, i64::max),
        )
    }
}

impl Archive for Archivist {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    /// A file that is gone went no later than its directory last changed. One that `is_new` may have
    /// come with a directory, whose rename changes that directory's ctime and not its mtime.
    fn changed_at(&self, path: &RelPath, is_new: bool) -> Timestamp {
        let time =
            self.ctime(path, is_new).and_then(|it| Timestamp::from_nanosecond(it.into()).ok());
        time.and_then(|time| time.checked_add(CLOCK_LAG).ok()).unwrap_or_else(Timestamp::now)
    }

    fn append(&mut self, entry: Entry) {
        self.history.append(entry);
    }

    fn since(&self, time: Timestamp) -> Vec<Entry> {
        self.history.since(time).unwrap_or_default().entries
    }

    fn latest(&self) -> Vec<Entry> {
        let latest = changes::read_latest(&self.history.folder);
        latest.map_err(|error| self.history.survive(Err(error))).unwrap_or_default()
    }

    fn announce(&self, path: &RelPath, change: Verb) {
        (self.announce)(path, change);
    }

    fn has_room_for(&self, size: u64) -> bool {
        self.history.versions.has_room_for(size)
    }

    fn keep(&mut self, path: &RelPath, bytes: &[u8]) {
        self.keep_body(path, Hash::of(bytes), Body::Bytes(bytes.to_vec().into()));
    }

    fn keep_file(&mut self, path: &RelPath, Content { hash, kind }: Content) -> io::Result<u16> {
        if kind == Kind::Symlink {
            let link = self.root.open(path.as_path(), OFlag::O_PATH, Mode::empty())?;
            self.keep(path, readlinkat(&link, "")?.as_bytes());
            return Ok(0o777);
        }
        let file = File::from(self.root.open_to_read(path.as_path())?);
        let found = file.metadata()?;
        if found.is_file() && self.has_room_for(found.len()) {
            let body = Body::File { file: Arc::new(file), len: found.len() };
            let held = (found.len() <= MAX_HELD_BYTES).then(|| start_of(&body, hash, found.len()));
            self.keep_body(path, hash, held.flatten().map_or(body, Body::Bytes));
        }
        Ok((found.mode() & 0o777) as u16)
    }

    fn keep_remote(&mut self, path: &RelPath, remote_path: String, hash: Hash, size: u64) {
        let doomed = Doomed { path: path.clone(), hash, size, successor: None };
        self.history.doomed.lock().insert(remote_path, doomed);
    }

    /// On the worker, so that it comes after any copy that is under way.
    fn forget(&mut self, path: &RelPath) {
        let path = path.clone();
        self.hand_over(move |history| history.survive(history.versions.forget_path(&path)));
    }
}

impl Drop for Archivist {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.worker.take() {
            drop(tasks);
            thread.join().ok();
        }
    }
}
