//! Removing a file that the service keeps, so that it is a gap again.

use relayfile_state::{
    RelPath,
    row::{Content, Intent, Local, Row, Stamp},
};

use super::aside::{Keep, name_aside};
use crate::{
    Engine,
    custody::{self, Backup, Hashed, Unlinked, Waiver},
    local::Node,
};

/// For a row whose base is to be taken away, since its file may have been evicted. It gets that back only
/// if the file is found there: one that somebody has made since must not pass for an edit of it.
pub fn eviction(Row { base, base_revision, .. }: &Row) -> Intent {
    let revision = Some(base_revision.clone());
    Intent::Place { local: *base, base: *base, revision, doubt: None, is_done: false }
}

impl Engine {
    /// Returns whether the file, which had `content` at `stamp`, has gone. Like any other, it is moved aside
    /// first and examined there, so that a save which races this is kept.
    pub(crate) fn remove_evicted(
        &mut self,
        path: &RelPath,
        content: Content,
        stamp: Stamp,
    ) -> bool {
        let is_open = self.disk.has_writer(path.as_str()) == Some(true);
        if is_open || self.disk.stat(path.as_str()).ok() != Some(Node::File(stamp)) {
            self.agenda.push(path);
            return false;
        }
        self.ledger.note(&self.paths.note_as(path, false, |row| {
            (row.intent, row.base, row.inode) = (Some(Box::new(eviction(row))), None, None);
        }));
        let aside = name_aside(path, (content.hash, None), Keep::Spare, self.clock.rng().u32(..));
        let put_away = self.disk.rename(path.as_str(), &aside).and_then(|()| {
            if let Node::File(renamed) = self.disk.stat(&aside)?
                && let hashed = Hashed::renamed(content, stamp, renamed)
                && let Unlinked::Waived(_) = custody::unlink(
                    self.disk.as_mut(),
                    &aside,
                    hashed,
                    Backup::Waived(Waiver::Evicted),
                )?
            {
                self.outlet.count().waivers += 1;
                return Ok(());
            }
            self.disk.rename(&aside, path.as_str())
        });
        if let Err(error) = put_away {
            self.outlet.report_disk_error(&format!("cannot evict {path}"), &error);
            self.hold_displaced(
                path,
                aside,
                (content.hash, Keep::Spare),
                self.paths.row(path).base_revision.clone(),
            );
        }
        self.agenda.push(path);
        // In doubt the base goes: a file that has one and is missing would be deleted on the service.
        if matches!(self.disk.stat(path.as_str()), Ok(Node::File(_) | Node::Symlink(_))) {
            self.ledger.note(&self.paths.note(path));
            return false;
        }
        self.paths.note_placed(path, Local::Absent);
        self.paths.agree(path, None, None);
        self.agenda.push_all(self.departures.vacate(path, self.clock.instant()));
        self.ledger.save_base(path, None);
        self.outlet.changed(path);
        true
    }
}
