//! The order of a local rename's two halves.
//!
//! The service has no rename, so one is a create and a delete. The delete waits until the same content
//! is stored under its new name; otherwise a refused create would leave the service with neither.

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::{Hash, RelPath};

use super::{
    Engine,
    agenda::{Gate, Problem, Standing},
};
use crate::plan::same_bytes;

#[derive(Debug, Default)]
pub struct Renames {
    /// Files by the content that they were last seen with while unsent. Some have moved on since.
    unsent: BTreeMap<Hash, BTreeSet<RelPath>>,
    /// By new name, the deletes that wait for it.
    waiting: BTreeMap<RelPath, BTreeSet<RelPath>>,
}

impl Engine {
    /// How the delete of `old`, which had the content `hash`, stands while its new name is unsent.
    pub(super) fn await_new_name(&mut self, old: &RelPath, hash: Hash) -> Option<Standing> {
        // Where a file takes the place of its directory, or the reverse, a service may need the delete first.
        let is_apart = |new: &RelPath| !new.starts_with(old) && !old.starts_with(new);
        let mut names = self.renames.unsent.get(&hash)?.iter();
        let new = names.find(|new| self.unsent_content(new) == Some(hash) && is_apart(new))?;
        let standing = match self.agenda.problem(new) {
            None => Standing::Behind(Gate::Other),
            Some(problem) => {
                let reason = format!("it stays on the service until its new name, {new}, is sent");
                Standing::Parked(Problem::new(problem.kind, reason))
            }
        };
        self.renames.waiting.entry(new.clone()).or_default().insert(old.clone());
        Some(standing)
    }

    /// `path` has been considered, so the deletes that wait for it may stand differently too.
    pub(super) fn follow_renames(&mut self, path: &RelPath) {
        let unsent = self.unsent_content(path);
        // Empty files are too common to be taken for each other.
        if let Some(hash) = unsent.filter(|hash| *hash != Hash::of([])) {
            self.renames.unsent.entry(hash).or_default().insert(path.clone());
        }
        let Some(old_names) = self.renames.waiting.remove(path) else { return };
        let stored = self.table.row(path).base.map(|base| base.hash);
        for old in old_names {
            match self.table.row(&old).base.map(|base| base.hash) {
                // One stored copy is enough, however many more are on their way.
                Some(moved) if stored == Some(moved) => {
                    self.renames.unsent.remove(&moved);
                }
                // It may have been renamed once more, which takes a moment to show.
                moved if moved != unsent => self.deletes.reopen(&old),
                _ => {}
            }
            self.consider(&old);
        }
    }

    pub(super) fn forget_finished_renames(&mut self) {
        self.renames.unsent.retain(|_, paths| {
            paths.retain(|path| self.agenda.is_unsent(path));
            !paths.is_empty()
        });
    }

    /// The file's bytes, if they are yet to be sent under this name.
    fn unsent_content(&self, path: &RelPath) -> Option<Hash> {
        if !self.agenda.is_unsent(path) {
            return None;
        }
        let [_, base, local] = self.table.row(path).trees();
        local.filter(|_| !same_bytes(local, base)).map(|local| local.hash)
    }
}
