//! A history in memory, and beside it, for the judge, every state that the directory has been in.
//!
//! Time here counts those states: the `n`th second is the one in which the disk first showed the `n`th.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Entry, Verb},
    row::Content,
    store::Edit,
};
use relayfile_syncer::history::Archive;

use crate::{disk::Files, service::Mark, text::Text};

pub type State = BTreeMap<String, Text>;

#[derive(Default)]
pub struct Annals {
    pub entries: Vec<Entry>,
    /// Each with the path that it was last kept for.
    pub versions: HashMap<Hash, (RelPath, Bytes)>,
    /// The versions that are to be fetched from the service.
    pub doomed: Vec<RelPath>,
    pub states: Vec<State>,
    /// The last state that the mount has had a look at, in full.
    pub scanned: Option<usize>,
    /// One before each step.
    pub moments: Vec<Moment>,
}

#[derive(Clone, Copy)]
pub struct Moment {
    pub state: usize,
    pub scanned: Option<usize>,
    pub service: Mark,
}

pub fn time_of(state: usize) -> Timestamp {
    Timestamp::from_second(state as i64).unwrap()
}

impl Annals {
    /// Returns the number of the present state.
    pub fn observe(&mut self, files: &Files) -> usize {
        let known = self.states.last().into_iter().flatten();
        if self.states.is_empty() || !files.mirrored().eq(known.map(|(path, text)| (&**path, text)))
        {
            self.states
                .push(files.mirrored().map(|(path, text)| (path.into(), text.clone())).collect());
        }
        self.states.len() - 1
    }

    pub fn keep(&mut self, path: &RelPath, bytes: &[u8]) {
        self.versions.insert(Hash::of(bytes), (path.clone(), bytes.to_vec().into()));
    }
}

pub struct MemoryArchive {
    annals: Rc<RefCell<Annals>>,
    files: Rc<RefCell<Files>>,
}

impl MemoryArchive {
    pub fn new(annals: Rc<RefCell<Annals>>, files: Rc<RefCell<Files>>) -> Self {
        Self { annals, files }
    }

    fn write(&self, change: impl FnOnce(&mut Annals)) {
        if self.files.borrow_mut().faults.lives_on() {
            change(&mut self.annals.borrow_mut());
        }
    }
}

impl Archive for MemoryArchive {
    fn now(&self) -> Timestamp {
        time_of(self.annals.borrow_mut().observe(&self.files.borrow()))
    }

    /// A file that is gone has no time of its own.
    fn changed_at(&self, path: &RelPath, _is_new: bool) -> Timestamp {
        let (now, annals) = (self.now(), self.annals.borrow());
        let files = self.files.borrow();
        let Some(text) = files.text(path.as_str()) else { return now };
        let other = annals.states.iter().rposition(|state| state.get(path.as_str()) != Some(text));
        time_of(other.map_or(0, |state| state + 1))
    }

    fn append(&mut self, entry: Entry) {
        self.write(|annals| annals.entries.push(entry));
    }

    fn since(&self, _: Timestamp) -> Vec<Entry> {
        self.annals.borrow().entries.clone()
    }

    fn latest(&self) -> Vec<Entry> {
        self.annals.borrow().entries.clone()
    }

    fn announce(&self, _: &RelPath, _: Verb) {}

    fn has_room_for(&self, _size: u64) -> bool {
        true
    }

    fn keep(&mut self, path: &RelPath, _: Content, bytes: &[u8]) {
        self.write(|annals| annals.keep(path, bytes));
    }

    fn keep_remote(&mut self, path: &RelPath, _: String, _: Content, _: u64) {
        self.write(|annals| annals.doomed.push(path.clone()));
    }

    fn edit(&mut self, edit: Edit) {
        if let Edit::Denied(path) = edit {
            self.write(|annals| annals.versions.retain(|_, (owner, _)| *owner != path));
        }
    }
}
