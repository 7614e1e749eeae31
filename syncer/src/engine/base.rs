//! Moving a path's base: in its row, in the journal, and as the text that a merge starts from.

use std::io;

use relayfile_state::{RelPath, bases::MAX_BASE_BYTES, journal::Note, row::Content};

use super::{Engine, agenda::Standing, case::Case};
use crate::local::Node;

impl Engine {
    /// Makes what both sides have the base.
    pub(super) fn agree(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        self.set_base(path, case.local);
        self.keep_base_from_disk(path, case)?;
        self.note_progress();
        Ok(Standing::Settled)
    }

    /// A new base also ends whatever was under way or in doubt.
    pub(super) fn set_base(&mut self, path: &RelPath, base: Option<Content>) {
        self.table.update(path, |row, _| {
            row.base = base;
            row.base_revision = base.and(row.remote.revision()).cloned().unwrap_or_default();
            row.unvouched = false;
            row.held = false;
            row.intent = None;
        });
    }

    pub(super) fn keep_base_from_disk(&mut self, path: &RelPath, case: &Case) -> io::Result<()> {
        let fits = matches!(case.node, Node::File(stamp) if stamp.size <= MAX_BASE_BYTES as u64);
        let bytes = match fits.then(|| self.disk.read(path.as_str())) {
            Some(Ok(reading)) => reading.body.held().cloned(),
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => None,
        };
        self.ledger.save_base(path, bytes);
        Ok(())
    }

    /// Makes the row's base and intent outlive a crash.
    pub(super) fn note_row(&mut self, path: &RelPath) {
        let row = self.table.row(path);
        self.ledger.note(&Note {
            path: path.clone(),
            base: row.base,
            intent: row.intent.clone(),
            unflushed: false,
        });
    }
}
