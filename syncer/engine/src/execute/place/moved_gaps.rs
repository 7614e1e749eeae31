//! Putting the content of a file that was renamed before it was fetched under its new name.

use std::io;

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Local, Row, Version},
};

use crate::{
    Engine, Passage,
    local::{NewFile, Node},
    paths::Case,
    policy::link_may_travel,
    schedule::agenda::Standing,
};

impl Engine {
    /// Places a renamed gap's content at `to`; its old path is then an ordinary local delete.
    /// There is no `remote` content if the service has lost the file.
    pub(crate) fn finish_move(
        &mut self,
        (path, to): (&RelPath, &RelPath),
        case: &Case,
        remote: Option<&Bytes>,
    ) -> io::Result<Standing> {
        let placed = match case.row.remote.version().zip(remote) {
            Some((version, bytes)) if version.symlink && !link_may_travel(to, bytes) => {
                return Ok(self.refuse_link(path));
            }
            Some((version, bytes)) => self.place_moved(to, version, bytes)?,
            None => false,
        };
        // A new file under the old name is sent without waiting for the new name.
        if placed && case.row.local != Local::Absent {
            self.disk.flush(to.as_str())?;
        }
        self.departures.end_gap_move(to);
        self.paths.set_intent(path, None);
        if placed && case.row.is_rewritten_since_move() {
            tracing::warn!("{path} was renamed to {to} while a peer wrote it, so both names stay");
            self.outlet.changed(path);
        } else if placed {
            self.paths.claim_gap(path);
            if case.row.local == Local::Absent {
                self.ledger.witness(path, Passage::Vacated(self.paths.row(path).base));
            }
            self.ledger.save_base(path, remote.cloned());
        } else if remote.is_none()
            && matches!(self.paths.row(to), Row { local: Local::Absent, intent: None, .. })
        {
            // With nothing to take its place, the file that the gap was renamed over comes back.
            self.paths.drop_base(to);
            self.ledger.note(&self.paths.note(to));
            self.fetching().demand([to.clone()]);
        }
        self.ledger.note(&self.paths.note(path));
        self.hand_over(path, to);
        Ok(Standing::Again)
    }

    /// Returns whether `to` now has these bytes. If its name was taken, the file stays where it was.
    fn place_moved(&mut self, to: &RelPath, version: &Version, bytes: &[u8]) -> io::Result<bool> {
        let is_obstructed = match self.disk.stat(to.as_str())? {
            Node::Dir => !self.remove_empty_tree(to)?,
            node => node == Node::UnderFile,
        };
        if is_obstructed {
            return Ok(false);
        }
        let file =
            NewFile { bytes, symlink: version.symlink, mode: self.new_mode(to, version.mode) };
        match self.disk.create(to.as_str(), &file) {
            // Placed before a crash; or the name was taken since.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                // It is a new name all the same, and so is written before the old one goes.
                self.paths.saw_away(to);
                Ok(self.disk.read(to.as_str())?.content.hash == Hash::of(bytes))
            }
            created => {
                created?;
                // A peer may have brought the same lines to this name.
                self.paths.chosen(to);
                Ok(true)
            }
        }
    }

    /// What was unsent at `path` is now at `to`, and the goals that waited for it wait for that.
    fn hand_over(&mut self, path: &RelPath, to: &RelPath) {
        self.paths.witness(to);
        self.paths.forget_stamp(to);
        self.outlet.changed(to);
        self.agenda.carry_over(to, self.agenda.since(path));
    }
}
