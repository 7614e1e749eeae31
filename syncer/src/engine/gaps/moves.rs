//! Unlinking, emptying and renaming files that are not fetched yet. All are journalled, and need no service.

use std::{io, time::Duration};

use relayfile_state::{
    Hash, RelPath,
    row::{Intent, Remote, Version},
};

use super::{Answer, is_unfetched};
use crate::{
    bootstrap::Reach,
    engine::{
        Engine,
        agenda::Standing,
        case::{Case, News},
        deletes::Side,
        names::link_stays_inside,
    },
    local::{Hint, NewFile, Node, Touch},
};

/// The face records a rename here and then makes it on disk. No content may land in between.
const RENAME_TIME: Duration = Duration::from_millis(500);

impl Engine {
    /// Returns whether there was a gap.
    pub fn discard_gap(&mut self, path: &RelPath) -> io::Result<bool> {
        let Some(source) = self.checked_source(path)? else { return Ok(false) };
        self.close_gap(path, source);
        Ok(true)
    }

    /// The empty file comes first: a gap that is closed without one is deleted on the service.
    pub fn empty_gap(&mut self, path: &RelPath) -> io::Result<()> {
        let Some(source) = self.checked_source(path)? else { return Ok(()) };
        let bits = self.table.row(&source).remote.version().and_then(|version| version.mode);
        let empty = NewFile { bytes: &[], symlink: false, mode: self.new_mode(path, bits) };
        match self.disk.create(path.as_str(), &empty) {
            // Somebody has taken the name past the mount, so it is no gap.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            created => created?,
        };
        // The caller is about to write, so the file is not sent as it is now.
        self.on_hints(vec![Hint::File(path.clone(), Touch::Writing)]);
        self.close_gap(path, source);
        Ok(())
    }

    /// Like [`Self::source`], after a look at the disk.
    fn checked_source(&mut self, path: &RelPath) -> io::Result<Option<RelPath>> {
        if is_unfetched(self.table.row(path)) {
            self.examine(path)?;
        }
        Ok(self.source(path))
    }

    /// The user has removed or overwritten a gap, having seen its name: that counts as its base.
    fn close_gap(&mut self, path: &RelPath, source: RelPath) {
        self.gaps.moves.remove(path);
        self.claim(&source);
        self.consider_all([source, path.clone()]);
    }

    fn claim(&mut self, path: &RelPath) {
        let base = self.table.update(path, |row, _| {
            let Remote::File(version) = &mut row.remote else { return None };
            // Where the listing gave no hash, any value serves that the next revision will not have.
            version.hash.get_or_insert_with(|| {
                Hash::of_parts(&[b"unfetched", version.revision.as_bytes()])
            });
            version.content()
        });
        self.set_base(path, base);
        self.note_row(path);
    }

    pub fn move_gaps(&mut self, from: RelPath, to: RelPath, answer: Answer<bool>) {
        // A file has nothing below it to list.
        let is_dir = matches!(self.disk.stat(from.as_str()), Ok(Node::Dir));
        let (dir, reach) =
            if is_dir { (from.clone(), Reach::Tree) } else { (from.parent(), Reach::Children) };
        self.wait(answer, move |engine| {
            engine.peek(&dir, reach).then(|| engine.move_known_gaps(&from, &to))
        });
    }

    fn move_known_gaps(&mut self, from: &RelPath, to: &RelPath) -> io::Result<bool> {
        // Every new path is checked before any gap moves.
        let mut renames = Vec::new();
        for gap in self.gaps_within(from) {
            let new = to
                .join(gap.strip_prefix(from).unwrap_or_default())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidFilename, error))?;
            renames.push((gap, new));
        }
        renames.iter().try_for_each(|(gap, new)| self.move_gap(gap, new))?;
        Ok(!renames.is_empty())
    }

    fn move_gap(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let Some(source) = self.source(from) else { return Ok(()) };
        self.gaps.moves.remove(from);
        let intent = (source != *to).then(|| Box::new(Intent::Move { to: to.clone() }));
        if intent.is_some() {
            self.discard_gap(to)?;
            self.gaps.note_move(source.clone(), to.clone(), self.after(RENAME_TIME));
        }
        self.table.update(&source, |row, _| row.intent = intent);
        self.note_row(&source);
        self.consider_all([source, from.clone()]);
        Ok(())
    }

    /// Places a renamed gap's content at its new path; the old one is then an ordinary local delete.
    pub(in crate::engine) fn finish_move(
        &mut self,
        path: &RelPath,
        case: &Case,
        to: &RelPath,
        news: &News,
    ) -> io::Result<Standing> {
        if let Some((_, due)) = self.gaps.moves.get(to).filter(|(_, due)| *due > self.now.instant) {
            return Ok(Standing::Until(*due));
        }
        let placed = match (&case.row.remote, news.bytes_for(&case.row)) {
            _ if case.row.unconfirmed => return Ok(Standing::Wanted),
            (Remote::Absent, _) => false,
            (Remote::File(version), Some(bytes)) => {
                if version.symlink && !link_stays_inside(to, bytes) {
                    return Ok(self.refuse_link(path));
                }
                self.place_moved(to, version, bytes)?
            }
            _ => return Ok(Standing::Wanted),
        };
        self.gaps.moves.remove(to);
        self.table.update(path, |row, _| row.intent = None);
        if let Some(content) = case.remote.filter(|_| placed) {
            self.claim(path);
            self.deletes.note_arrival(Side::Local, to, content.hash, self.now.instant);
        }
        self.table.update(to, |_, sight| sight.witness());
        self.changed(to);
        self.consider(to);
        // A flush that was waiting for the move now waits for its upload.
        if let Some((since, sent)) =
            self.agenda.outbound.get(path).copied().zip(self.agenda.outbound.get_mut(to))
        {
            *sent = since.min(*sent);
        }
        Ok(Standing::Again)
    }

    /// Returns whether `to` now has these bytes. If its name was taken, the file stays where it was.
    fn place_moved(&mut self, to: &RelPath, version: &Version, bytes: &[u8]) -> io::Result<bool> {
        let is_obstructed = match self.disk.stat(to.as_str())? {
            Node::Dir => !self.disk.remove_dir_if_empty(to.as_str()),
            node => node == Node::UnderFile,
        };
        if is_obstructed {
            return Ok(false);
        }
        let mode = self.new_mode(to, version.mode);
        match self.disk.create(to.as_str(), &NewFile { bytes, symlink: version.symlink, mode }) {
            // Placed before a crash; or the name was taken since.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Ok(Some(self.disk.read(to.as_str())?.content.hash) == version.hash)
            }
            created => created.map(|_| true),
        }
    }
}
