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

#[derive(Debug, Default)]
pub struct Renames {
    /// The latest new file with each content. It may have been sent or changed since.
    new_files: BTreeMap<Hash, RelPath>,
    /// By new name, the deletes that wait for it.
    waiting: BTreeMap<RelPath, BTreeSet<RelPath>>,
}

impl Renames {
    pub fn note_new_file(&mut self, path: &RelPath, hash: Hash) {
        self.new_files.insert(hash, path.clone());
    }
}

impl Engine {
    /// How the delete of `old`, which had the content `hash`, stands while its new name is unsent.
    pub(super) fn await_new_name(&mut self, old: &RelPath, hash: Hash) -> Option<Standing> {
        let new = self.renames.new_files.get(&hash)?;
        let row = self.table.row(new);
        let is_unsent_copy = row.base.is_none()
            && row.local.content().is_some_and(|local| local.hash == hash)
            && self.agenda.is_unsent(new);
        // Where a file takes the place of its directory, or the reverse, a service may need the delete first.
        if !is_unsent_copy || new.starts_with(old) || old.starts_with(new) {
            return None;
        }
        self.renames.waiting.entry(new.clone()).or_default().insert(old.clone());
        Some(match self.agenda.problem(new) {
            None => Standing::Behind(Gate::Other),
            Some(problem) => {
                let reason = format!("it stays on the service until its new name, {new}, is sent");
                Standing::Parked(Problem::new(problem.kind, reason))
            }
        })
    }

    /// `path` stands differently now, and so may the deletes that wait for it.
    pub(super) fn reconsider_old_names(&mut self, path: &RelPath) {
        if let Some(old_names) = self.renames.waiting.remove(path) {
            self.consider_all(old_names);
        }
    }

    pub(super) fn forget_finished_renames(&mut self) {
        self.renames.new_files.retain(|_, path| self.agenda.is_unsent(path));
    }
}
