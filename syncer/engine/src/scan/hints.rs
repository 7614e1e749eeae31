//! What the watcher reports, and how long a file rests before it is sent.

use std::collections::BTreeSet;

use relayfile_state::{RelPath, row::Local};

use super::Scanning;
use crate::{
    clock::later,
    local::{Hint, Node, Touch},
};

/// A file that never stops being written is still sent, after this many settle delays.
const MAX_SETTLES: u32 = 10;

impl Scanning<'_> {
    pub fn on_hints(&mut self, hints: Vec<Hint>) {
        let mut to_list = BTreeSet::new();
        self.scanner.fresh.clear();
        for hint in hints {
            match hint {
                Hint::File(path, touch) => self.on_touch(path, touch),
                Hint::Tree(dir) => self.on_tree(dir),
                Hint::Entries(dir) => to_list.extend([dir]),
                Hint::Uprooted => {}
            }
        }
        let now = self.clock.tick();
        self.scan_dirs(&to_list.into_iter().map(|dir| (now, dir)).collect::<Vec<_>>());
    }

    fn on_tree(&mut self, dir: RelPath) {
        self.outlet.changed(&dir);
        self.agenda.clear_way(&dir);
        if self.agenda.problem(&dir).is_some() {
            self.agenda.push(&dir);
        }
        let has_rows = self.paths.below(&dir).any(|(_, row)| !row.is_spent());
        if has_rows || dir.is_root() || self.admits(&dir, true) {
            // The engine makes a directory only for a file that it knows of.
            if !has_rows && matches!(self.disk.stat(dir.as_str()), Ok(Node::Dir)) {
                self.set_users_dir(&dir, true);
            }
            self.scanner.request(dir, self.clock);
        }
    }

    fn on_touch(&mut self, path: RelPath, touch: Touch) {
        self.outlet.changed(&path);
        if touch != Touch::Writing {
            self.reload_rules_at(&path);
        }
        let row = self.paths.row(&path);
        let is_new = row.base.is_none();
        if row.is_spent() && !self.admits(&path, false) {
            return;
        }
        self.paths.hear(&path, touch == Touch::Other);
        self.paths.hint(&path, (touch != Touch::Other).then_some(touch != Touch::Writing));
        if matches!(touch, Touch::Writing | Touch::Closed) {
            self.paths.forget_stamp(&path);
        }
        let (now, config) = (self.clock.instant(), self.config);
        let since = self.scanner.resting.get(&path).map_or(now, |(since, _)| *since);
        let settle = config.file_settle_delay;
        let until = match touch {
            Touch::Writing => {
                self.clock.after(settle).min(later(since, settle.saturating_mul(MAX_SETTLES)))
            }
            Touch::Other => self.scanner.resting_until(&path).unwrap_or(now),
            _ if is_new => self.clock.after(config.change_batch_window),
            Touch::RenamedIn => self.clock.after(config.atomic_save_settle_delay),
            Touch::Closed => now,
        };
        self.agenda.wake_at(&path, until);
        // The old name's delete looks for the new one, and must find it even if it is being written.
        if touch == Touch::RenamedIn {
            self.agenda.push(&path);
        }
        self.scanner.resting.insert(path, (since, until));
    }

    /// A path's timer has run out.
    pub fn wake(&mut self, path: &RelPath) {
        match self.scanner.resting_until(path) {
            Some(until) if until > self.clock.instant() => self.agenda.wake_at(path, until),
            _ => {
                self.scanner.resting.remove(path);
                self.look_again(path);
            }
        }
    }

    /// Takes the files that are still being written as they are now.
    pub fn end_rests(&mut self) {
        self.forget_stamps_of_open_files();
        let resting = std::mem::take(&mut self.scanner.resting).into_keys();
        for path in resting.chain(self.scanner.open_files.clone()).collect::<BTreeSet<_>>() {
            self.look_again(&path);
        }
    }

    /// Examines the files that are being written, one of which may be a departed file's new name.
    pub fn look_at_resting(&mut self) {
        let unseen = self.scanner.resting.keys().filter(|path| self.paths.sight(path).hinted);
        self.agenda.push_all(unseen.cloned());
    }

    fn look_again(&mut self, path: &RelPath) {
        self.paths.hint(path, None);
        self.agenda.push(path);
        // A file that had no row, such as an ignored one, may have stood in another's way.
        if self.paths.row(path).local == Local::Absent {
            self.agenda.clear_way(path);
        }
    }
}
