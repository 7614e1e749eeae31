//! What the watcher reports, and how long a file rests before it is sent.

use std::collections::BTreeSet;

use relayfile_state::RelPath;

use crate::{
    engine::{Engine, later},
    local::{Hint, Touch},
};

/// A file that never stops being written is still sent, after this many settle delays.
const MAX_SETTLES: u32 = 10;

impl Engine {
    pub fn on_hints(&mut self, hints: Vec<Hint>) {
        let mut to_list = BTreeSet::new();
        for hint in hints {
            match hint {
                Hint::File(path, touch) => self.on_touch(path, touch),
                Hint::Tree(dir) => self.on_tree(dir),
                Hint::Entries(dir) => {
                    to_list.insert(dir);
                }
                Hint::Uprooted => {
                    self.check_identity();
                }
            }
        }
        self.scan_dirs(&Vec::from_iter(to_list));
    }

    fn on_tree(&mut self, dir: RelPath) {
        self.changed(&dir);
        self.reconsider_obstructed(&dir);
        if self.agenda.parked.contains_key(&dir) {
            self.consider(&dir);
        }
        if self.table.below(&dir).next().is_some() || !self.rules.ignores(&dir, true) {
            self.request_scan(dir);
        }
    }

    fn on_touch(&mut self, path: RelPath, touch: Touch) {
        self.changed(&path);
        if touch != Touch::Writing {
            self.reload_rules_at(&path);
        }
        let row = self.table.row(&path);
        let is_new = row.base.is_none();
        if row.is_spent() && self.rules.ignores(&path, false) {
            return;
        }
        self.table.update(&path, |_, sight| {
            sight.witness();
            if touch != Touch::Other {
                sight.closed = touch != Touch::Writing;
            }
        });
        if matches!(touch, Touch::Writing | Touch::Closed) {
            self.distrust_stamp(&path);
        }
        let now = self.now.instant;
        let since = self.scans.resting.get(&path).map_or(now, |(since, _)| *since);
        let settle = self.config.file_settle_delay;
        let until = match touch {
            Touch::Writing => {
                self.after(settle).min(later(since, settle.saturating_mul(MAX_SETTLES)))
            }
            Touch::Other => self.scans.resting_until(&path).unwrap_or(now),
            _ if is_new => self.after(self.config.change_batch_window),
            Touch::RenamedIn => self.after(self.config.atomic_save_settle_delay),
            Touch::Closed => now,
        };
        self.agenda.wake_at(&path, until);
        self.scans.resting.insert(path, (since, until));
    }

    /// A path's timer has run out.
    pub(in crate::engine) fn wake(&mut self, path: &RelPath) {
        match self.scans.resting_until(path) {
            Some(until) if until > self.now.instant => self.agenda.wake_at(path, until),
            _ => {
                self.scans.resting.remove(path);
                self.recheck(path);
            }
        }
    }

    /// Takes the files that are still being written as they are now.
    pub(in crate::engine) fn end_rests(&mut self) {
        let mut written = self.distrust_open_files();
        written.extend(std::mem::take(&mut self.scans.resting).into_keys());
        for path in &written {
            self.recheck(path);
        }
    }
}
