//! What can keep a remote version from its path: another kind of entry, or a process that is writing.

use std::time::Duration;

use relayfile_state::{RelPath, row::Local};

use crate::{
    engine::{
        Engine,
        agenda::{Gate, Problem, ProblemKind, Standing, Way},
        case::Case,
    },
    local::Node,
};

/// How long a replacement waits for a writer to close the file. What is written later is a conflict.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);
const WRITER_POLL: Duration = Duration::from_millis(20);

impl Engine {
    pub(super) fn obstacle(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        let reason = match case.node {
            Node::Dir if !self.tracks_files_below(path) && self.remove_empty_tree(path) => {
                return None;
            }
            Node::Dir => "a directory has its path; rename one of the two",
            Node::UnderFile => {
                "a file has the path of one of its directories; rename one of the two"
            }
            _ if self.gaps.is_destination(path) => return Some(Standing::Behind(Gate::Other)),
            _ => return None,
        };
        Some(Standing::Parked(Problem::new(ProblemKind::Obstructed, reason)))
    }

    /// Has the paths tried again that `path` may have been standing in the way of.
    pub(in crate::engine) fn reconsider_obstructed(&mut self, path: &RelPath) {
        for obstructed in self.agenda.obstructed_by(path) {
            self.agenda.forgive(&obstructed, Way::In);
            self.consider(&obstructed);
        }
    }

    /// Spares a listing of `dir` for each file that is removed from it. They go in order, so the last is asked first.
    fn tracks_files_below(&self, dir: &RelPath) -> bool {
        self.table.below(dir).rev().any(|(_, row)| row.base.is_some() && row.local != Local::Absent)
    }

    /// Whether `top` held nothing but directories, and is gone.
    fn remove_empty_tree(&mut self, top: &RelPath) -> bool {
        let mut unlisted = vec![top.clone()];
        let mut parents_first = Vec::new();
        while let Some(dir) = unlisted.pop() {
            let Ok(entries) = self.disk.list(dir.as_str()) else { return false };
            for (name, node) in entries {
                match name.to_str().map(|name| dir.join(name)) {
                    Some(Ok(subdir)) if node == Node::Dir => unlisted.push(subdir),
                    _ => return false,
                }
            }
            parents_first.push(dir);
        }
        parents_first.iter().rev().all(|dir| self.disk.remove_dir_if_empty(dir.as_str()))
    }

    /// A writer that is about to close the file is worth a short wait: its save can then be merged.
    pub(super) fn await_writer(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        if case.local.is_none() || self.disk.has_writer(path.as_str()) != Some(true) {
            self.writers.remove(path);
            return None;
        }
        let since = *self.writers.entry(path.clone()).or_insert(self.now.instant);
        let patient = self.now.instant < since + WRITER_PATIENCE;
        patient.then(|| Standing::Until(self.after(WRITER_POLL)))
    }
}
