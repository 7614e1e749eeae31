//! What can keep a remote version from its path: another kind of entry, or a process that is writing.

use std::{io, time::Duration};

use relayfile_state::{RelPath, row::Local};

use crate::{
    Engine,
    local::Node,
    paths::Case,
    problem::{Problem, ProblemKind},
    schedule::{agenda::Standing, retries::REFUSAL_REST},
};

/// How long a replacement waits for a writer to close the file. What is written later is a conflict.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);
const WRITER_POLL: Duration = Duration::from_millis(20);
/// Where no watcher tells of an obstacle's going.
const OBSTACLE_POLL: Duration = Duration::from_secs(2);

impl Engine {
    pub(super) fn obstacle(&mut self, path: &RelPath, case: &Case) -> io::Result<Option<Standing>> {
        // The chore would take a directory that is made here for the file that it replaces.
        if !self.placer.swaps.is_empty()
            && path.ancestors().any(|dir| self.placer.is_busy_with(&dir))
        {
            return Ok(Some(Standing::Until(self.clock.after(WRITER_POLL))));
        }
        let reason = match case.node {
            Node::Dir if !self.tracks_files_below(path) && self.remove_empty_tree(path)? => {
                return Ok(None);
            }
            Node::Dir => "a directory has its path; rename one of the two",
            Node::UnderFile => {
                "a file has the path of one of its directories; rename one of the two"
            }
            _ => return Ok(None),
        };
        // The remote version has beaten the local delete, even if it cannot be placed.
        if case.base.is_some() {
            self.witness_replacing(path, case);
            self.paths.drop_base(path);
        }
        // The obstacle may come and go between two scans.
        let rest = if self.disk.is_watched() { REFUSAL_REST } else { OBSTACLE_POLL };
        self.agenda.wake_at(path, self.clock.after(rest));
        Ok(Some(Standing::Parked(Problem::new(ProblemKind::Obstructed, reason))))
    }

    /// A peer replaces a directory with a file, which is tried again each time that one of the directory's
    /// files goes. This answers without a listing, from the end, since they go from the start.
    fn tracks_files_below(&self, dir: &RelPath) -> bool {
        self.paths.below(dir).rev().any(|(_, row)| row.base.is_some() && row.local != Local::Absent)
    }

    /// Whether `top` held nothing but directories, and is gone.
    pub(super) fn remove_empty_tree(&mut self, top: &RelPath) -> io::Result<bool> {
        let (mut unlisted, mut parents_first) = (vec![top.clone()], Vec::new());
        while let Some(dir) = unlisted.pop() {
            for (name, node) in self.disk.list(dir.as_str())? {
                match name.to_str().map(|name| dir.join(name)) {
                    Some(Ok(subdir)) if node == Node::Dir => unlisted.push(subdir),
                    _ => return Ok(false),
                }
            }
            parents_first.push(dir);
        }
        Ok(parents_first.iter().rev().all(|dir| self.disk.remove_dir_if_empty(dir.as_str())))
    }

    /// A writer that is about to close the file is worth a short wait: its save can then be merged.
    pub(super) fn await_writer(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        if case.local.is_none() || self.disk.has_writer(path.as_str()) != Some(true) {
            self.placer.writers.remove(path);
            return None;
        }
        let now = self.clock.instant();
        let since = *self.placer.writers.entry(path.clone()).or_insert(now);
        (now < since + WRITER_PATIENCE).then(|| Standing::Until(now + WRITER_POLL))
    }
}
