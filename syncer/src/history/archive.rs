//! The recorder's [`Archive`], with the real clock, the mirror's directory and the state folder.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use relayfile_state::{
    RelPath,
    changes::{self, Change, Entry, Verb},
    row::Content,
    store::Edit,
};

use super::{Archive, Doomed, History};
use crate::local::{Root, stamp};

/// A file's times come from a clock that lags by up to one of the kernel's ticks.
const CLOCK_LAG: SignedDuration = SignedDuration::from_millis(10);

/// Tells a FUSE mount of a peer's change.
type Announce = Box<dyn Fn(&RelPath, Verb)>;

/// Names the branch that a change came from.
type Attribute = Box<dyn Fn(&RelPath, &Change) -> Option<String>>;

pub struct FolderArchive {
    history: Arc<History>,
    root: Root,
    announce: Announce,
    attribute: Attribute,
}

impl FolderArchive {
    pub(crate) fn new(
        history: Arc<History>,
        root: Root,
        announce: Announce,
        attribute: Attribute,
    ) -> Self {
        Self { history, root, announce, attribute }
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

impl Archive for FolderArchive {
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

    fn append(&mut self, mut entry: Entry) {
        if let Some(change) = &mut entry.change {
            change.branch = (self.attribute)(&entry.path, change);
        }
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
        self.history.queue.store.has_room_for(size)
    }

    fn keep(&mut self, path: &RelPath, old: Content, bytes: &[u8]) {
        self.history.keep_bytes(path, old.kind, bytes.to_vec().into());
    }

    fn keep_remote(&mut self, path: &RelPath, remote_path: String, old: Content, size: u64) {
        let doomed = Doomed { path: path.clone(), old, size, successor: None };
        self.history.doomed.lock().insert(remote_path, doomed);
    }

    fn edit(&mut self, edit: Edit) {
        self.history.queue.edit(edit);
    }
}
