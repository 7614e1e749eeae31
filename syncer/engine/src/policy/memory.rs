//! The paths that have been kept local, and those that were released.
//!
//! A path is remembered while its file is away too: `git stash -u` takes a file and its rule, and
//! `git stash pop` may bring the file back first.

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::{RelPath, kept::Mark};

/// Past this many paths, and each time that they have doubled since, the absent ones are forgotten.
const MIN_TO_PRUNE: usize = 100_000;

#[derive(Debug, Default)]
pub struct Memory {
    kept: BTreeMap<RelPath, Mark>,
    released: BTreeSet<RelPath>,
    /// What has yet to be stored.
    changes: Vec<(RelPath, Option<Mark>)>,
    /// How many were left by the last pruning.
    pruned_to: usize,
}

impl Memory {
    pub fn new(marks: BTreeMap<RelPath, Mark>) -> Self {
        let (released, kept): (BTreeMap<_, _>, _) =
            marks.into_iter().partition(|(_, mark)| *mark == Mark::Released);
        Self { kept, released: released.into_keys().collect(), ..Self::default() }
    }

    pub(super) fn mark(&self, path: &RelPath) -> Option<Mark> {
        self.kept.get(path).copied().or(self.released.contains(path).then_some(Mark::Released))
    }

    pub(super) fn has_released_below(&self, dir: &RelPath) -> bool {
        self.released.range(dir.below()).next().is_some()
    }

    /// Returns whether that is news.
    pub(super) fn set(&mut self, path: &RelPath, mark: Option<Mark>) -> bool {
        if self.mark(path) == mark {
            return false;
        }
        self.kept.remove(path);
        self.released.remove(path);
        match mark {
            Some(Mark::Released) => drop(self.released.insert(path.clone())),
            Some(mark) => drop(self.kept.insert(path.clone(), mark)),
            None => {}
        }
        self.changes.push((path.clone(), mark));
        true
    }

    pub(super) fn prune(&mut self, mut is_gone: impl FnMut(&RelPath) -> bool) {
        if self.kept.len() > MIN_TO_PRUNE.max(2 * self.pruned_to) {
            let gone = self.kept.extract_if(.., |path, _| is_gone(path));
            self.changes.extend(gone.map(|(path, _)| (path, None)));
            self.pruned_to = self.kept.len();
        }
    }

    pub(super) fn take_changes(&mut self) -> Vec<(RelPath, Option<Mark>)> {
        std::mem::take(&mut self.changes)
    }
}
