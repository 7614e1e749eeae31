//! Putting content under the name that its file has been given: a renamed gap's, and an edit that one
//! side made while the other renamed the file.

use std::io;

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    journal::Note,
    row::{Intent, Kind, Local, Row, Version},
};

use super::{Placing, displaced::Keep};
use crate::{
    Passage,
    execute::copies::Copy,
    local::{NewFile, Node},
    merge::{leading_lines, merge, repeats_a_line, resembles},
    paths::{Case, UNKNOWN_REVISION},
    plan::same_bytes,
    policy::link_may_travel,
    schedule::agenda::{Gate, Standing},
};

impl Placing<'_> {
    /// Places a renamed gap's content at `to`; its old path is then an ordinary local delete.
    /// There is no `remote` content if the service has lost the file.
    pub fn finish_move(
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
        if placed {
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
            self.paths.journal(self.ledger, to);
        }
        self.paths.journal(self.ledger, path);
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
            created => created.map(|_| true),
        }
    }

    /// Our user renamed `path` to `to`, and a peer made it `remote`. Where the two versions cannot be
    /// merged, the edit brings the old path back.
    pub fn carry(
        &mut self,
        (path, to): (&RelPath, &RelPath),
        case: &Case,
        remote: &Bytes,
    ) -> io::Result<Standing> {
        let node = self.disk.stat(to.as_str())?;
        let there = self.paths.case(to, node);
        if self.placer.is_busy_with(to) || self.paths.sight(to).was_away {
            return Ok(Standing::Behind(Gate::OtherName));
        }
        // One mirror renames `a` over `b`, and another `b` over `a`. Each would carry the other's write back for ever.
        let is_append = case.base.is_some_and(|base| leading_lines(remote, base.hash).is_some());
        if self.departures.has_required_write(to) && !is_append {
            return self.download(path, case, Some(remote));
        }
        let are_files = [case.remote, case.base, there.local]
            .iter()
            .all(|it| it.is_some_and(|it| it.kind != Kind::Symlink));
        let new = match there.local.filter(|_| are_files && matches!(node, Node::File(_))) {
            Some(local) if same_bytes(Some(local), case.base) => Some((local, remote.to_vec())),
            Some(local) => {
                self.merge_into(path, case, (to, local.hash), remote)?.map(|merged| (local, merged))
            }
            None => None,
        };
        let Some((old, bytes)) = new else { return self.download(path, case, Some(remote)) };
        if let Some(standing) = self.await_writer(to, &there) {
            return Ok(standing);
        }
        // The peer may have made a new file under the old name, and never have seen these bytes.
        let mut keep = self.keep_merged(path, case);
        keep.never_drop();
        self.witness_replacing(to, &there);
        self.rewrite(to, (old.hash, &bytes), keep)?;
        self.disk.flush(to.as_str())?;
        tracing::info!("{path} was renamed to {to} here, so a peer's edit of it goes there");
        self.departures.require_write(to, self.clock.tick());
        self.paths.agree(path, case.remote, None);
        // After a crash, a file that somebody has made at the old name is no edit of the peer's.
        let intent = Some(Box::new(Intent::Place { local: None, base: case.remote, doubt: None }));
        self.ledger.note(&Note { path: path.clone(), base: None, intent, unflushed: false });
        self.ledger.save_base(path, Some(remote.clone()));
        self.hand_over(path, to);
        Ok(Standing::Again)
    }

    /// Two mirrors rotate one log. The new log, under the old name, is no edit of the renamed one.
    fn is_edit_of(&mut self, path: &RelPath, case: &Case, text: &Bytes) -> bool {
        let base = case.base.and_then(|base| self.base_text(path, base.hash, [text, text]));
        base.is_some_and(|base| resembles(&base, text))
    }

    /// A new file can get the inode of one that was just deleted, so the texts must be alike too.
    fn merge_into(
        &mut self,
        path: &RelPath,
        case: &Case,
        (to, planned): (&RelPath, Hash),
        remote: &Bytes,
    ) -> io::Result<Option<Vec<u8>>> {
        let local = self.read_text(to.as_str())?.filter(|local| Hash::of(local) == planned);
        Ok(local.zip(case.base).and_then(|(local, base)| {
            let base = self
                .base_text(path, base.hash, [remote, &local])
                .filter(|it| resembles(it, &local))?;
            merge(&base, &local, remote).filter(|merged| !repeats_a_line(&local, remote, merged))
        }))
    }

    /// A peer renamed `path` to `to`, and our user has edited it. The file moves there with its base,
    /// and is then an ordinary edit of `to`.
    pub fn follow(
        &mut self,
        (path, to): (&RelPath, &RelPath),
        case: &Case,
    ) -> io::Result<Standing> {
        let node = self.disk.stat(to.as_str())?;
        let there = self.paths.case(to, node);
        let is_as_known = matches!(
            (there.row.local, node),
            (Local::File { .. }, Node::File(_) | Node::Symlink(_)) | (Local::Absent, Node::Absent)
        );
        let is_edit =
            self.read_text(path.as_str())?.is_some_and(|it| self.is_edit_of(path, case, &it));
        if !is_as_known || self.placer.is_busy_with(to) || (!is_edit && there.local.is_none()) {
            self.departures.give_up_following(path);
            return Ok(Standing::Again);
        }
        if there.local.is_some() {
            let keep =
                if is_edit { self.keep_for(to, &there, None) } else { Keep::As(Copy::Quiet) };
            let removed = self.swap(to, &there, None, keep);
            self.placer.done.clear();
            self.agenda.push(to);
            removed?;
            if self.paths.row(to).local != Local::Absent {
                return Ok(Standing::Again);
            }
        }
        let base = case.base.and_then(|base| self.ledger.load_base(path, base.hash));
        self.paths.set_intent(
            to,
            Some(Intent::Place { local: case.local, base: case.base, doubt: None }),
        );
        self.paths.journal(self.ledger, to);
        let renamed = self.disk.rename(path.as_str(), to.as_str());
        self.paths.agree(to, case.base.filter(|_| renamed.is_ok()), Some(UNKNOWN_REVISION.into()));
        self.paths.journal(self.ledger, to);
        if let Err(error) = renamed {
            tracing::warn!("cannot move {path} to its new name, {to}, so both stay: {error}");
            self.departures.give_up_following(path);
            return Ok(self.look_again(path));
        }
        tracing::info!("a peer renamed {path} to {to}, so the local edit of it goes there");
        self.ledger.witness(to, Passage::arrival(&there.row, case.base, false));
        self.ledger.save_base(to, base.map(Bytes::from));
        self.outlet.changed(path);
        self.placer.done.push((path.clone(), false));
        self.hand_over(path, to);
        Ok(self.look_again(path))
    }

    /// What was unsent at `path` is now at `to`, and the goals that waited for it wait for that.
    fn hand_over(&mut self, path: &RelPath, to: &RelPath) {
        self.paths.witness(to);
        self.paths.forget_stamp(to);
        self.outlet.changed(to);
        self.agenda.carry_over(to, self.agenda.since(path));
    }
}
