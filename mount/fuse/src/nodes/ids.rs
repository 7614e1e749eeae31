//! A directory's records by id, so that a lookup which misses need not read the directory.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
};

use relayfile_syncer::providers::name_by_id;

/// Names are only ever added, so the index starts over once it has doubled, and grown by this many.
const SLACK: usize = 1024;

/// May hold names that are gone.
#[derive(Default)]
pub struct Ids {
    /// Nothing, until somebody asks.
    names: Option<HashMap<String, BTreeSet<String>>>,
    count: usize,
    /// The count at which it starts over; nothing, until it has had a whole listing.
    limit: Option<usize>,
}

impl Ids {
    /// The names that go by `short`. After `None`, list the directory and call [`Self::complete`].
    pub fn find(&mut self, short: &str) -> Option<Vec<String>> {
        let names = self.names.get_or_insert_default();
        self.limit.map(|_| names.get(short).into_iter().flatten().cloned().collect())
    }

    pub fn complete<'a>(&mut self, listing: impl Iterator<Item = &'a OsStr>) {
        self.limit = None;
        listing.for_each(|name| self.note(name));
        self.limit = self.names.as_ref().map(|_| 2 * self.count + SLACK);
    }

    /// For a name that may be new.
    pub fn note(&mut self, name: &OsStr) {
        let (Some(names), Some(name)) = (&mut self.names, name.to_str()) else { return };
        if let Some(short) = name_by_id(name) {
            self.count += usize::from(names.entry(short.into()).or_default().insert(name.into()));
        }
        if self.limit.is_some_and(|limit| self.count > limit) {
            *self = Self::default();
        }
    }
}
