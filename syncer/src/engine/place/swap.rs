//! The one step that changes a path on disk, with the notes that let a restart tell whether it happened.

use std::io;

use relayfile_state::{
    RelPath,
    journal::Note,
    row::{Content, Intent, Local, Sending, Stamp},
};

use super::Fate;
use crate::{
    engine::{Engine, agenda::Standing, case::Case},
    local::{NewFile, Node},
    plan::same_bytes,
};

/// A file to put at a path, and what the row's local side and base then are.
pub struct Replacement<'a> {
    pub file: NewFile<'a>,
    pub local: Content,
    pub base: Content,
}

#[derive(PartialEq)]
pub enum Swap {
    /// With the stamp of the new file, if there is one and nobody has written to it yet.
    Done(Option<Stamp>),
    /// Somebody changed the path first, and nothing was done.
    NotAsPlanned,
}

impl Engine {
    /// Puts `new`, or nothing, at the path.
    pub(super) fn swap(
        &mut self,
        path: &RelPath,
        case: &Case,
        new: Option<Replacement<'_>>,
        fate: Fate<'_>,
    ) -> io::Result<Swap> {
        let (local, base) = new.as_ref().map(|new| (new.local, new.base)).unzip();
        let intent = |doubt| Some(Box::new(Intent::Place { local, base, doubt }));
        self.ledger.note(&Note {
            path: path.clone(),
            base: case.row.base,
            intent: intent(case.row.sending().cloned()),
            unflushed: false,
        });
        match self.swap_on_disk(path, case, new, fate) {
            Ok(stamp) => {
                // From here on, an edit is of the new file, even if a crash comes first.
                let note = Note { path: path.clone(), base, intent: intent(None), unflushed: true };
                self.ledger.note(&note);
                Ok(Swap::Done(stamp))
            }
            Err(error) => {
                // The step did not happen, so a crash must not find it in the journal.
                self.note_row(path);
                if shows_a_change(&error, case) { Ok(Swap::NotAsPlanned) } else { Err(error) }
            }
        }
    }

    fn swap_on_disk(
        &mut self,
        path: &RelPath,
        case: &Case,
        new: Option<Replacement<'_>>,
        fate: Fate<'_>,
    ) -> io::Result<Option<Stamp>> {
        let Some(old) = case.local else {
            return new.map_or(Ok(None), |new| self.disk.create(path.as_str(), &new.file));
        };
        let planned = (fate != Fate::KeptAsCopy).then_some(old.hash);
        let aside = self.name_displaced(path, planned, new.as_ref().map(|new| new.local.hash));
        let swapped = match new {
            Some(new) => self.disk.exchange(path.as_str(), &new.file, &aside),
            None => self.disk.rename(path.as_str(), &aside).map(|()| None),
        };
        // Even a failed exchange may have moved the old file.
        self.hold_displaced(path, aside, planned, case.row.base_revision.clone());
        swapped
    }

    /// Finds out whether a swap that a crash interrupted had reached the disk.
    pub(in crate::engine) fn finish_placing(
        &mut self,
        path: &RelPath,
        case: &Case,
        local: Option<Content>,
        base: Option<Content>,
        doubt: Option<Sending>,
    ) -> io::Result<Standing> {
        self.table.update(path, |row, _| row.intent = doubt.map(Intent::Send).map(Box::new));
        if case.row.local != Local::Opaque && same_bytes(case.local, local) {
            self.set_base(path, base);
            if same_bytes(local, base) {
                self.keep_base_from_disk(path, case)?;
            }
        }
        Ok(Standing::Again)
    }
}

/// Whether the error only says that the disk is no longer as `case` has it.
fn shows_a_change(error: &io::Error, case: &Case) -> bool {
    match error.kind() {
        io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound => true,
        io::ErrorKind::NotADirectory => case.node == Node::Absent && case.local.is_none(),
        _ => error.raw_os_error() == Some(libc::ELOOP),
    }
}
