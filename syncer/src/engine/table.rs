//! The rows, in memory, with their totals and a list of those that the index does not have yet.

use std::{collections::BTreeMap, ops::Bound};

use relayfile_state::{RelPath, row::Row};

use super::Tick;

/// A search of the table costs about as much as stepping over this many rows.
const STEPS_PER_SEARCH: usize = 16;

#[derive(Debug, Default)]
pub struct Entry {
    /// As the index gave it: a copy would leave as much memory again in holes.
    row: Box<Row>,
    pub sight: Sight,
    dirty: bool,
}

/// How the engine came by a row. None of it is stored.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sight {
    /// When `remote` was last reported.
    pub seen: Tick,
    /// The earliest that this report can have been true: a reply is as old as its call.
    pub as_of: Tick,
    /// When a reply last put `remote` ahead of the feed; 0 once the feed has caught up with it.
    pub ahead: Tick,
    /// When a write's outcome was lost.
    pub doubted: Tick,
    /// The last listing that named it.
    pub listing: u32,
    /// Whether the disk has been looked at since the start.
    pub examined: bool,
    /// Whether there is reason to look at it again.
    pub hinted: bool,
    /// Whether the local file was written while we watched, and so is no leftover.
    pub witnessed: bool,
    /// Whether the last that was heard of its writer is that it closed the file.
    pub closed: bool,
}

impl Sight {
    /// Somebody has just written the file.
    pub fn witness(&mut self) {
        self.hinted = true;
        self.witnessed = true;
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub remote_files: u64,
    pub remote_bytes: u64,
    /// Remote files that have a base.
    pub mirrored_files: u64,
    pub mirrored_bytes: u64,
    pub bases: u64,
}

#[derive(Debug, Default)]
pub struct Table {
    /// Boxed, because a tree filled in order is half empty.
    entries: BTreeMap<RelPath, Box<Entry>>,
    totals: Totals,
    dirty: Vec<RelPath>,
    /// Kept until no reply that is older than their emptiness can arrive.
    spent: Vec<RelPath>,
    blank: Entry,
}

impl Table {
    pub fn load(rows: Vec<(RelPath, Box<Row>)>, sight: Sight) -> Self {
        let mut totals = Totals::default();
        let entry = |(path, row): (_, Box<Row>)| {
            totals.apply(&row, u64::wrapping_add);
            (path, Box::new(Entry { row, sight, dirty: false }))
        };
        Self { entries: rows.into_iter().map(entry).collect(), totals, ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn row(&self, path: &RelPath) -> &Row {
        &self.entry(path).row
    }

    pub fn sight(&self, path: &RelPath) -> Sight {
        self.entry(path).sight
    }

    fn entry(&self, path: &RelPath) -> &Entry {
        self.entries.get(path).map_or(&self.blank, Box::as_ref)
    }

    /// The table's own copy of a path, so that other collections share its text.
    pub fn intern(&self, path: RelPath) -> RelPath {
        self.entries.get_key_value(&path).map_or(path, |(key, _)| key.clone())
    }

    pub fn update<T>(
        &mut self,
        path: &RelPath,
        change: impl FnOnce(&mut Row, &mut Sight) -> T,
    ) -> T {
        let mut created = false;
        let entry = self.entries.entry(path.clone()).or_insert_with(|| {
            created = true;
            Box::default()
        });
        let before = Row::clone(&entry.row);
        let outcome = change(&mut entry.row, &mut entry.sight);
        let changed = *entry.row != before;
        if changed {
            self.totals.apply(&before, u64::wrapping_sub);
            self.totals.apply(&entry.row, u64::wrapping_add);
            if !std::mem::replace(&mut entry.dirty, true) {
                self.dirty.push(path.clone());
            }
        }
        if (created || changed) && entry.row.is_spent() {
            self.spent.push(path.clone());
        }
        outcome
    }

    pub fn below(
        &self,
        dir: &RelPath,
    ) -> impl DoubleEndedIterator<Item = (&RelPath, &Row)> + use<'_> {
        self.range(dir.below())
    }

    pub fn range(
        &self,
        range: (Bound<RelPath>, Bound<RelPath>),
    ) -> impl DoubleEndedIterator<Item = (&RelPath, &Row)> + use<'_> {
        self.entries.range(range).map(|(path, entry)| (path, &*entry.row))
    }

    pub fn select(&self, wanted: impl Fn(&Row, &Sight) -> bool) -> Vec<RelPath> {
        self.entries
            .iter()
            .filter(|(_, entry)| wanted(&entry.row, &entry.sight))
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// The rows directly in `dir`, and its subdirectories that have any.
    pub fn children(&self, dir: &RelPath) -> (Vec<(&RelPath, &Row)>, Vec<RelPath>) {
        let (mut files, mut dirs) = (Vec::new(), Vec::<RelPath>::new());
        let mut rest = self.entries.range(dir.below());
        let mut stepped_over = 0;
        while let Some((path, entry)) = rest.next() {
            if let Some(subdir) = dirs.last().filter(|subdir| path.starts_with(subdir)) {
                stepped_over += 1;
                if stepped_over == STEPS_PER_SEARCH {
                    rest = self.entries.range((subdir.past(), dir.below().1));
                }
            } else if let Some(subdir) = path.step_from(dir).filter(|child| child != path) {
                dirs.push(subdir);
                stepped_over = 0;
            } else {
                files.push((path, &*entry.row));
            }
        }
        (files, dirs)
    }

    pub fn dirty_count(&self) -> usize {
        self.dirty.len()
    }

    pub fn take_dirty(&mut self) -> Vec<(RelPath, Option<Box<Row>>)> {
        let mut paths = std::mem::take(&mut self.dirty);
        paths.sort_unstable();
        let stored = |path: RelPath| {
            let entry = self.entries.get_mut(&path)?;
            entry.dirty = false;
            Some((path, (!entry.row.is_spent()).then(|| entry.row.clone())))
        };
        paths.into_iter().filter_map(stored).collect()
    }

    /// Drops the spent rows that were last reported before `horizon`.
    pub fn purge(&mut self, horizon: Tick) {
        self.spent.retain(|path| match self.entries.get(path) {
            Some(entry) if entry.row.is_spent() => {
                let needed = entry.dirty || entry.sight.seen.max(entry.sight.ahead) >= horizon;
                if !needed {
                    self.entries.remove(path);
                }
                needed
            }
            _ => false,
        });
    }
}

impl Totals {
    /// Wrapping, because sizes are the service's word.
    fn apply(&mut self, row: &Row, op: fn(u64, u64) -> u64) {
        let based = u64::from(row.base.is_some());
        self.bases = op(self.bases, based);
        if let Some(version) = row.remote.version() {
            self.remote_files = op(self.remote_files, 1);
            self.remote_bytes = op(self.remote_bytes, version.size);
            self.mirrored_files = op(self.mirrored_files, based);
            self.mirrored_bytes = op(self.mirrored_bytes, based * version.size);
        }
    }
}
