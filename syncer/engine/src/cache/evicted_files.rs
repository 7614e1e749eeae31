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

/// The engine writes it. The FUSE face reads it, and must not wait for the engine to describe a file.
#[derive(Debug, Clone, Default)]
pub struct EvictedFiles(Arc<Mutex<BTreeMap<RelPath, EvictedFile>>>);

impl EvictedFiles {
    pub fn of(&self, path: &RelPath) -> Option<EvictedFile> {
        self.0.lock().get(path).cloned()
    }

    pub(super) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(super) fn set(&self, path: &RelPath, evicted_file: Option<EvictedFile>) {
        match evicted_file {
            Some(evicted_file) => self.0.lock().insert(path.clone(), evicted_file),
            None => self.0.lock().remove(path),
        };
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
