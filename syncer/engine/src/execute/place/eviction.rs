//! Removing a file that the service keeps, so that it is a gap again.

use relayfile_state::{
    Hash, RelPath,
    journal::Note,
    row::{Content, Intent, Local, Stamp},
};

use super::{Keep, Placing};
use crate::local::Node;

/// For a row whose `base` has been taken away, since its file may have been evicted. It gets that back only
/// if the file is found there: one that somebody has made since must not pass for an edit of it.
pub fn eviction(base: Option<Content>) -> Intent {
    Intent::Place { local: base, base, doubt: None }
}

impl Placing<'_> {
    /// Returns whether the file, which had `hash` at `stamp`, has gone. Like any other, it is moved aside
    /// first and examined there, so that a save which races this is kept.
    pub fn evict(&mut self, path: &RelPath, hash: Hash, stamp: Stamp) -> bool {
        let is_idle = |placing: &mut Self, file: &str, is_same: &dyn Fn(Stamp) -> bool| {
            placing.disk.has_writer(file) != Some(true)
                && matches!(placing.disk.stat(file), Ok(Node::File(found)) if is_same(found))
        };
        if !is_idle(self, path.as_str(), &|found| found == stamp) {
            self.agenda.push(path);
            return false;
        }
        let intent = Some(Box::new(eviction(self.paths.row(path).base)));
        self.ledger.note(&Note { path: path.clone(), base: None, intent, unflushed: false });
        let aside = self.name_displaced(path, (hash, None), Keep::No);
        let put_away = self.disk.rename(path.as_str(), &aside).and_then(|()| {
            match is_idle(self, &aside, &|found| Stamp { ctime: stamp.ctime, ..found } == stamp) {
                true => self.disk.remove_file(&aside),
                false => self.disk.rename(&aside, path.as_str()),
            }
        });
        if let Err(error) = put_away {
            self.outlet.report_disk_error(&format!("cannot evict {path}"), &error);
            self.hold_displaced(
                path,
                aside,
                (hash, Keep::No),
                self.paths.row(path).base_revision.clone(),
            );
        }
        self.agenda.push(path);
        // In doubt the base goes: a file that has one and is missing would be deleted on the service.
        if matches!(self.disk.stat(path.as_str()), Ok(Node::File(_) | Node::Symlink(_))) {
            self.paths.journal(self.ledger, path);
            return false;
        }
        self.paths.note_placed(path, Local::Absent);
        self.paths.agree(path, None, None);
        self.departures.vacate(path, self.agenda, self.clock.instant());
        self.ledger.save_base(path, None);
        self.outlet.changed(path);
        true
    }
}
