//! Unlinking, emptying and renaming files that are not fetched yet. All are journalled, and need no service.
//!
//! A rename moves files on disk and gaps here, and must happen to both or to neither. So everything that
//! can wait or fail is done first, and gives a [`Ticket`]. The face then renames on disk, and commits.

use std::{io, sync::Arc};

use relayfile_state::{
    RelPath,
    row::{Intent, Revision},
};

use super::{Prepared, Showing};
use crate::{
    Passage,
    bootstrap::Reach,
    local::{NewFile, Node},
    schedule::agenda::Gate,
};

/// A gap as a user could see it: the row that has its content, and the revision.
pub type Seen = (RelPath, Option<Revision>);

/// A rename that can no longer fail. Dropping it calls the rename off.
#[derive(Debug)]
pub struct Ticket {
    from: RelPath,
    to: RelPath,
    /// The gap that was at `to` when the rename was asked for. It replaces none that has come since.
    replaced_gap: Option<Seen>,
    is_gap: bool,
    alive: Arc<()>,
}

impl Ticket {
    /// Whether what is renamed is itself a gap, and so is not on disk.
    pub fn is_gap(&self) -> bool {
        self.is_gap
    }
}

impl Showing<'_> {
    /// Like [`Self::source`], unless a chore is placing that very file.
    fn idle_source(&self, path: &RelPath) -> io::Result<Option<RelPath>> {
        match self.placer.is_busy_with(path) {
            true => Err(io::ErrorKind::ResourceBusy.into()),
            false => Ok(self.source(path)),
        }
    }

    /// Returns whether there was a gap.
    pub fn discard(&mut self, path: &RelPath) -> io::Result<bool> {
        let Some(source) = self.idle_source(path)? else { return Ok(false) };
        // Somebody may have taken the name past the mount.
        let node = self.disk.stat(path.as_str())?;
        if matches!(node, Node::File(_) | Node::Symlink(_))
            || (source == *path && node != Node::Absent)
        {
            self.fetching.paths.hint(path, None);
            self.fetching.agenda.push(path);
            return Ok(false);
        }
        self.close(path, &source);
        Ok(true)
    }

    /// Returns whether there was a gap. The empty file comes first: a gap that is closed without one is
    /// deleted on the service.
    pub fn empty(&mut self, path: &RelPath) -> io::Result<bool> {
        let Some(source) = self.idle_source(path)? else { return Ok(false) };
        let bits =
            self.fetching.paths.row(&source).remote.version().and_then(|version| version.mode);
        let mode = self.rights.new_mode(&self.fetching.names.remote(path), bits);
        match self.disk.create(path.as_str(), &NewFile { bytes: &[], symlink: false, mode }) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
            created => created?,
        };
        self.close(path, &source);
        Ok(true)
    }

    fn close(&mut self, path: &RelPath, source: &RelPath) {
        self.departures.end_gap_move(path);
        self.delete(path, source);
    }

    fn delete(&mut self, path: &RelPath, source: &RelPath) {
        if self.fetching.paths.row(source).is_rewritten_since_move() {
            self.fetching.paths.set_intent(source, None);
            self.fetching.outlet.changed(source);
        } else {
            self.fetching.paths.claim_gap(source);
            self.ledger.witness(source, Passage::Vacated(self.fetching.paths.row(source).base));
        }
        self.ledger.note(&self.fetching.paths.note(source));
        self.fetching.agenda.push_all([source.clone(), path.clone()]);
    }

    pub fn seen_at(&self, path: &RelPath) -> Option<Seen> {
        let source = self.source(path)?;
        let revision = self.fetching.paths.row(&source).remote.revision().cloned();
        Some((source, revision))
    }

    /// A file whose name is not UTF-8 can be renamed over a gap too. `from` is then given as `to`.
    pub(super) fn prepare(
        &mut self,
        from: &RelPath,
        to: &RelPath,
        seen: Option<&Seen>,
    ) -> Option<io::Result<Ticket>> {
        let node = match self.disk.stat(from.as_str()) {
            Ok(node) => node,
            Err(error) => return Some(Err(error)),
        };
        // A file has nothing below it to list.
        let (dir, reach) = if node == Node::Dir {
            (from.clone(), Reach::Tree)
        } else {
            (from.parent(), Reach::Children)
        };
        if !self.peek(&dir, reach) || [from, to].iter().any(|path| self.placer.is_busy_within(path))
        {
            return None;
        }
        if let Some(error) = self.within(from).find_map(|gap| renamed(&gap, from, to).err()) {
            return Some(Err(error));
        }
        let alive = Arc::new(());
        let paths = [from.clone(), to.clone()];
        self.gaps.prepared.push(Prepared { paths, ticket: Arc::downgrade(&alive) });
        let is_gap = node == Node::Absent && from != to && self.source(from).is_some();
        // A directory replaces no file, not even one that has appeared since the kernel looked.
        let is_file = is_gap || from == to || !matches!(node, Node::Dir | Node::Absent);
        let replaced_gap = seen.filter(|_| is_file).cloned();
        Some(Ok(Ticket { from: from.clone(), to: to.clone(), replaced_gap, is_gap, alive }))
    }

    /// Returns whether any gap moved.
    pub fn commit(&mut self, Ticket { from, to, replaced_gap, is_gap, alive }: Ticket) -> bool {
        self.gaps.prepared.retain(|it| !it.ticket.ptr_eq(&Arc::downgrade(&alive)));
        self.fetching.agenda.open_gate(Gate::Ticket);
        let replaced = replaced_gap.filter(|it| self.seen_at(&to).as_ref() == Some(it));
        if replaced.is_some() {
            self.departures.end_gap_move(&to);
        }
        // A file that a peer has just made, and whose new path would be too long, stays where it is.
        let gaps = self.within(&from).filter(|gap| is_gap || *gap != from);
        let moves: Vec<_> =
            gaps.filter_map(|gap| Some((renamed(&gap, &from, &to).ok()?, gap))).collect();
        moves.iter().for_each(|(new, old)| self.move_gap(old, new));
        // Noted last, so that a crash cannot leave it as a delete without the rename.
        replaced.iter().for_each(|(source, _)| self.delete(&to, source));
        !moves.is_empty()
    }

    fn move_gap(&mut self, from: &RelPath, to: &RelPath) {
        let Some(source) = self.source(from) else { return };
        self.departures.end_gap_move(from);
        let row = self.fetching.paths.row(&source);
        let revision = match row.intent.as_deref() {
            Some(Intent::Move { revision, .. }) => revision.clone(),
            _ => row.remote.revision().cloned(),
        };
        let intent = (source != *to).then(|| Intent::Move { to: to.clone(), revision });
        let replaced = self.departures.moved_gaps().get(to).filter(|_| intent.is_some()).cloned();
        if intent.is_some() {
            self.departures.move_gap(source.clone(), to.clone());
        }
        self.fetching.paths.set_intent(&source, intent);
        self.ledger.note(&self.fetching.paths.note(&source));
        replaced.iter().for_each(|other| self.delete(to, other));
        self.fetching.agenda.push_all([source, from.clone()]);
    }
}

fn renamed(gap: &RelPath, from: &RelPath, to: &RelPath) -> io::Result<RelPath> {
    let tail = gap.strip_prefix(from).unwrap_or_default();
    to.join(tail).map_err(|error| io::Error::new(io::ErrorKind::InvalidFilename, error))
}
