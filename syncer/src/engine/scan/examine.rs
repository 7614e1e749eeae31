//! Bringing one row's local side up to date. A file is read only when its stamp has changed.

use std::{collections::BTreeSet, io};

use relayfile_state::{RelPath, meta::Suspicion, row::Local};

use crate::{
    engine::{
        Engine,
        agenda::{Problem, ProblemKind, Way},
        deletes::Side,
    },
    local::{Node, Reading},
    plan::same_bytes,
};

/// No service holds a larger file, so there is no use in hashing it.
const MAX_HASHED_BYTES: u64 = 128 << 20;

impl Engine {
    pub(super) fn recheck(&mut self, path: &RelPath) {
        self.table.update(path, |_, sight| sight.hinted = true);
        self.consider(path);
        if self.table.row(path).local == Local::Absent {
            self.reconsider_obstructed(path);
        }
    }

    /// Has the file read again when it is next examined.
    pub(in crate::engine) fn distrust_stamp(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            sight.hinted = true;
            if let Local::File { stamp, .. } = &mut row.local {
                *stamp = None;
            }
        });
    }

    /// Brings the row's local side up to date.
    pub(in crate::engine) fn examine(&mut self, path: &RelPath) -> io::Result<Node> {
        let found =
            self.disk.stat(path.as_str()).and_then(|node| Ok((node, self.identify(path, node)?)));
        self.record_local(path, found.as_ref().map_or(Local::Opaque, |(_, local)| *local));
        found.map(|(node, _)| node)
    }

    fn identify(&mut self, path: &RelPath, node: Node) -> io::Result<Local> {
        let known = self.table.row(path).local;
        Ok(match node {
            _ if is_unchanged(known, node) => known,
            Node::Absent | Node::UnderFile | Node::Dir => Local::Absent,
            Node::File(stamp)
                if stamp.size > MAX_HASHED_BYTES.max(self.config.max_upload_bytes) =>
            {
                Local::Opaque
            }
            Node::Special => Local::Opaque,
            Node::File(_) | Node::Symlink(_) => self.read_local(path)?,
        })
    }

    fn read_local(&mut self, path: &RelPath) -> io::Result<Local> {
        // Asking can fail another process's non-blocking open, so an ordinary save is spared it.
        let may_be_open = self.scans.open_files.remove(path) || !self.table.sight(path).closed;
        if may_be_open && self.disk.has_writer(path.as_str()) == Some(true) {
            self.scans.open_files.insert(path.clone());
        }
        match self.disk.read(path.as_str()) {
            Ok(Reading { content, stamp, .. }) => Ok(Local::File { content, stamp }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Local::Absent),
            Err(error) => Err(error),
        }
    }

    /// Has each file that had a writer read again when it is next examined, in this run or a later one.
    pub(in crate::engine) fn distrust_open_files(&mut self) -> BTreeSet<RelPath> {
        let open = self.scans.open_files.clone();
        for path in &open {
            self.distrust_stamp(path);
        }
        open
    }

    fn record_local(&mut self, path: &RelPath, local: Local) {
        let suspicion = self.meta.suspicion;
        let changed = self.table.row(path).local.content() != local.content();
        let first_look = !self.table.sight(path).examined;
        let is_untracked = self.table.update(path, |row, sight| {
            row.unvouched &= same_bytes(row.local.content(), local.content());
            row.held &= !changed || row.local == Local::Opaque;
            // What differs from its base in a suspect directory is neither an edit nor a deletion.
            if first_look && suspicion.is_some() && !same_bytes(local.content(), row.base) {
                row.base = None;
                row.base_revision.clear();
                row.unvouched = !sight.witnessed && is_leftover(local, suspicion);
            }
            row.local = local;
            sight.examined = true;
            sight.hinted = false;
            sight.witnessed |= self.scans.first_done && changed;
            row.base.is_none() && row.remote.version().is_none() && !row.held
        });
        if local.content().is_none() {
            self.scans.open_files.remove(path);
        }
        // The watcher may have missed it. To the first scan, every file can be new.
        if changed && self.scans.first_done {
            self.changed(path);
        }
        // A new file may be the other half of a move.
        if let Some(content) = local.content()
            && (changed || first_look)
            && is_untracked
            && self.table.totals().bases > 0
        {
            self.deletes.note_arrival(Side::Local, path, content.hash, self.now.instant);
        }
        // A refusal was of other bytes, but a denial is of the path.
        let refused = self.agenda.retry(path, Way::Out).and_then(|retry| retry.problem.as_ref());
        if changed && refused.is_some_and(|problem| problem.kind == ProblemKind::Unsendable) {
            self.agenda.forgive(path, Way::Out);
        }
    }

    pub(in crate::engine) fn opaque_problem(&self, node: Node) -> Problem {
        match node {
            Node::File(stamp) => Problem::new(ProblemKind::Unsendable, self.too_large(stamp.size)),
            _ => Problem::new(
                ProblemKind::StaysLocal,
                "the service cannot hold a FIFO, socket or device",
            ),
        }
    }
}

fn is_leftover(local: Local, suspicion: Option<Suspicion>) -> bool {
    match (local, suspicion) {
        (Local::File { stamp, .. }, Some(Suspicion::OldIndex { synced_until })) => {
            stamp.is_some_and(|stamp| stamp.mtime < synced_until)
        }
        (Local::File { .. }, Some(Suspicion::OldDirectory)) => true,
        _ => false,
    }
}

pub(super) fn is_unchanged(known: Local, node: Node) -> bool {
    match (known, node) {
        (Local::File { stamp, .. }, Node::File(found) | Node::Symlink(found)) => {
            stamp == Some(found)
        }
        _ => false,
    }
}
