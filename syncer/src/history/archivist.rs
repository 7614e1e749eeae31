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
    changes::{Entry, Verb},
    row::{Content, Kind},
};

use super::{Archive, Doomed, History};
use crate::local::{Root, stamp};

/// A larger file is copied on another thread.
const COPIED_AT_ONCE: u64 = 256 << 10;
/// A file's times come from a clock that lags by up to one of the kernel's ticks.
const CLOCK_LAG: SignedDuration = SignedDuration::from_millis(10);

/// Tells a FUSE mount of a peer's change.
type Announce = Box<dyn Fn(&RelPath, Verb)>;
type Task = Box<dyn FnOnce(&History) + Send>;

pub struct Archivist {
    history: Arc<History>,
    root: Root,
    announce: Announce,

    worker: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
}

impl Archivist {
    pub(crate) fn start(history: Arc<History>, root: Root, announce: Announce) -> io::Result<Self> {
        history.with_writer(|_| Ok(()));

        let ((tasks, queue), served) = (mpsc::channel::<Task>(), history.clone());
        let work = move || queue.iter().for_each(|task| task(&served));
        let worker = Some((tasks, thread::Builder::new().name("history".into()).spawn(work)?));
        Ok(Self { history, root, announce, worker })
    }

    fn hand_over(&self, task: impl FnOnce(&History) + Send + 'static) {
        // The thread ends early only by a panic, which has printed itself.
        self.worker.as_ref().map(|(tasks, _)| tasks.send(Box::new(task)));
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

    fn announce(&self, path: &RelPath, change: Verb) {
        (self.announce)(path, change);
    }

    fn wants(&mut self, path: &RelPath, hash: Hash, size: u64) -> bool {
        self.history.versions.has_room_for(size) && !self.history.versions.renew(path, hash)
    }

    fn keep(&mut self, path: &RelPath, bytes: &[u8]) {
        self.history.keep(path, bytes);
    }

    fn keep_file(&mut self, path: &RelPath, Content { hash, kind }: Content) -> io::Result<u16> {
        if kind == Kind::Symlink {
            let link = self.root.open(path.as_path(), OFlag::O_PATH, Mode::empty())?;
            self.history.keep(path, readlinkat(&link, "")?.as_bytes());
            return Ok(0o777);
        }
        let file = File::from(self.root.open_to_read(path.as_path())?);
        let (found, path) = (file.metadata()?, path.clone());
        if found.is_file() && self.history.versions.has_room_for(found.len()) {
            self.history.in_transit.lock().insert(hash, Arc::new(file));
            let copy = move |history: &History| {
                if let Some(bytes) = history.in_transit(hash) {
                    history.survive(history.versions.put(&path, hash, &bytes));
                }
                history.in_transit.lock().remove(&hash);
            };
            if found.len() > COPIED_AT_ONCE { self.hand_over(copy) } else { copy(&self.history) }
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
