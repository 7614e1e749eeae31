//! How evicted files looked. Git and make judge a file by `stat`, so one that is evicted and fetched
//! again must look the same throughout, and one that a peer changes meanwhile must not.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use relayfile_state::{
    RelPath,
    coverage::{EvictedFile, Look},
    row::{Local, Remote, Row},
};

use crate::Now;

/// Is told of each change.
type Watcher = Box<dyn Fn(&RelPath, Option<&EvictedFile>) + Send>;

#[derive(Clone, Default)]
pub struct EvictedFiles(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    files: BTreeMap<RelPath, EvictedFile>,
    watcher: Option<Watcher>,
}

impl EvictedFiles {
    pub fn of(&self, path: &RelPath) -> Option<EvictedFile> {
        self.0.lock().files.get(path).cloned()
    }

    /// For the FUSE face, which must describe a file with no engine. Returns them all as they are now.
    pub fn watch(&self, watcher: Watcher) -> BTreeMap<RelPath, EvictedFile> {
        let mut entries = self.0.lock();
        entries.watcher = Some(watcher);
        entries.files.clone()
    }

    pub(super) fn len(&self) -> usize {
        self.0.lock().files.len()
    }

    pub(super) fn set(&self, path: &RelPath, evicted_file: Option<EvictedFile>) {
        let Entries { files, watcher } = &mut *self.0.lock();
        if files.get(path) == evicted_file.as_ref() {
            return;
        }
        watcher.iter().for_each(|watcher| watcher(path, evicted_file.as_ref()));
        match evicted_file {
            Some(evicted_file) => files.insert(path.clone(), evicted_file),
            None => files.remove(path),
        };
    }

    /// A peer has changed a gap, which from now on shows the time of that. Returns whether that is news.
    pub(super) fn note_change(&self, path: &RelPath, row: &Row, now: Now) -> bool {
        let Some(revision) = row.remote.revision().cloned().filter(|_| self.of(path).is_none())
        else {
            return false;
        };
        let time = now.wall.as_nanosecond() as i64;
        let look = Look { mtime: time, ctime: time, ..Look::default() };
        self.set(path, Some(EvictedFile { revision, hash: None, look }));
        true
    }

    /// Brings the path's entry in step with its row. Returns whether that changed it.
    pub(super) fn follow(&self, path: &RelPath, row: &Row, now: Now) -> bool {
        let Some(old) = self.of(path) else { return false };
        let new = match (&row.remote, row.local) {
            (_, Local::File { content, stamp }) => {
                let is_untouched = stamp.is_none_or(|stamp| stamp.mtime == old.look.mtime);
                (old.hash == Some(content.hash) && is_untouched).then(|| old.clone())
            }
            (Remote::File(version), Local::Absent) if row.base.is_none() => {
                let is_same = match version.hash.zip(old.hash) {
                    Some((listed, known)) => listed == known,
                    None => version.revision == old.revision,
                };
                let (revision, time) = (version.revision.clone(), now.wall.as_nanosecond() as i64);
                let look = Look { mtime: time, ctime: time, ..old.look };
                Some(if is_same { old.clone() } else { EvictedFile { revision, hash: None, look } })
            }
            _ => None,
        };
        let has_changed = new.as_ref() != Some(&old);
        self.set(path, new);
        has_changed
    }
}
