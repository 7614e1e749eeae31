//! A state folder in memory. A commit takes effect only when the scheduler says so.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    index::{Batch, Snapshot},
    journal::Note,
    meta::{Meta, Suspicion},
    row::Row,
};
use relayfile_syncer::engine::{Ledger, Past};

use crate::disk::Files;

#[derive(Default)]
pub struct Stored {
    meta: Meta,
    rows: BTreeMap<RelPath, Box<Row>>,
    /// Each with the generation that it comes after.
    notes: Vec<(u64, Note)>,
    bases: BTreeMap<RelPath, Bytes>,
    committing: Option<Batch>,
    pub drops_notes: bool,
}

impl Stored {
    pub fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    pub fn finish_commit(&mut self) {
        let Some(Batch { meta, rows, .. }) = self.committing.take() else { return };
        for (path, row) in rows {
            match row {
                Some(row) => self.rows.insert(path, row),
                None => self.rows.remove(&path),
            };
        }
        self.notes.retain(|(after, _)| *after >= meta.epoch.generation);
        self.meta = meta;
    }

    /// What a start does on finding that the directory has lost its identity.
    pub fn suspect_directory(&mut self) {
        self.notes.clear();
        self.meta = Meta { suspicion: Some(Suspicion::OldDirectory), ..Meta::default() };
    }

    pub fn reopen(&mut self) -> Past {
        self.committing = None;
        self.notes.iter_mut().for_each(|(after, _)| *after = self.meta.epoch.generation);
        let snapshot = Snapshot {
            meta: self.meta.clone(),
            rows: self.rows.clone().into_iter().collect(),
            ..Snapshot::default()
        };
        Past { snapshot, notes: self.notes.iter().map(|(_, note)| note.clone()).collect() }
    }
}

pub struct MemoryLedger(pub Rc<RefCell<Stored>>, pub Rc<RefCell<Files>>);

impl Ledger for MemoryLedger {
    fn note(&mut self, note: &Note) {
        let mut stored = self.0.borrow_mut();
        if self.1.borrow_mut().lives_on() && !stored.drops_notes {
            let after = stored
                .committing
                .as_ref()
                .map_or(&stored.meta, |batch| &batch.meta)
                .epoch
                .generation;
            stored.notes.push((after, note.clone()));
        }
    }

    fn commit(&mut self, batch: Batch) {
        assert!(
            self.0.borrow_mut().committing.replace(batch).is_none(),
            "one commit is under way at a time"
        );
    }

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>) {
        if self.1.borrow_mut().lives_on() {
            self.0.borrow_mut().bases.insert(path.clone(), bytes.unwrap_or_default());
        }
    }

    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        self.0
            .borrow()
            .bases
            .get(path)
            .filter(|bytes| Hash::of(bytes) == hash)
            .map(|bytes| bytes.to_vec())
    }

    fn was_uprooted(&mut self) -> bool {
        false
    }
}
