//! The rows, in memory, with their totals and a list of those that the index does not have yet.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use relayfile_state::{
    RelPath,
    row::{Local, Row},
};

use crate::clock::Tick;

/// A search of the table costs about as much as stepping over this many rows.
const STEPS_PER_SEARCH: usize = 16;

#[derive(Debug, Default)]
struct Entry {
    /// The box that the index allocated. Copying rows out of theirs would double the peak of memory.
    row: Box<Row>,
    sight: Sight,
    dirty: bool,
}

/// How the engine came by a row. None of it outlives the process.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sight {
    /// When `remote` was last reported.
    pub seen: Tick,
    /// The earliest that this report can have been true: a reply is as old as its call.
    pub as_of: Tick,
    /// When a reply last put `remote` ahead of the feed; 0 once the feed has caught up with it.
    pub ahead: Tick,
    /// When a write's outcome was lost.
    pub reply_lost: Tick,
    /// Of the local file, when it was last examined.
    pub size: u32,
    /// The last listing that named it.
    pub listing: u32,
    /// Whether a listing has given `remote`, and its bytes are yet to be looked for on this machine.
    pub is_listed: bool,
    /// Whether the disk has been looked at since the start.
    pub examined: bool,
    /// Whether there is reason to look at it again.
    pub hinted: bool,
    /// Whether the local file was written while we watched, and so is no leftover.
    pub witnessed: bool,
    /// Whether the last that was heard of its writer is that it closed the file.
    pub closed: bool,
    /// Whether its local change dates from before this process, which may have sent or placed it.
    pub inherited: bool,
    /// Whether `remote` left the base with no event to show it, and none is to come.
    pub unannounced: bool,
    /// Whether a whole listing has lacked it, since the service last had it.
    pub was_unlisted: bool,
    /// Whether `remote` is being read again because its event never came.
    pub rechecked: bool,
    pub remembered: bool,
    pub refused: bool,
    /// Whether the last that the watcher told of it may have been its removal.
    pub heard_gone: bool,
    /// Whether the file was seen to be gone while its path was too busy to be examined.
    pub was_away: bool,
    /// Whether the file that was last sent has gone since, or another has come here.
    pub outdates_write: bool,
    /// Whether this process has put a file there, which a power cut may leave empty.
    pub placed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub all: Census,
    /// What `rm -r *` reaches: the paths that do not begin with a dot.
    pub visible: Census,
    pub remote_bytes: u64,
    pub mirrored_bytes: u64,
    /// Rows whose file the service has had, or may have.
    pub sent_or_synced: u64,
}

/// Numbers of files.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Census {
    pub remote: u64,
    pub bases: u64,
    /// Remote files that have a base.
    pub mirrored: u64,
    pub on_disk: u64,
    /// Local files that have a base.
    pub kept: u64,
    pub unfetched: u64,
}

#[derive(Debug, Default)]
pub struct Table {
    /// Boxed, because a tree filled in order is half empty.
    entries: BTreeMap<RelPath, Box<Entry>>,
    totals: Totals,
    dirty: Vec<RelPath>,
    /// Kept until no reply that is older than their emptiness can arrive.
    spent: BTreeSet<RelPath>,
    blank: Entry,
}

impl Table {
    pub fn load(rows: impl Iterator<Item = (RelPath, Box<Row>, Sight)>) -> Self {
        let (mut totals, mut spent) = (Totals::default(), BTreeSet::new());
        let entry = |(path, row, sight): (RelPath, Box<Row>, Sight)| {
            spent.extend(row.is_spent().then(|| path.clone()));
            totals.apply(&path, &row, u64::wrapping_add);
            (path, Box::new(Entry { row, sight, dirty: false }))
        };
        Self { entries: rows.map(entry).collect(), totals, spent, ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn len(&self) -> usize {
        self.entries.len()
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
            self.totals.apply(path, &before, u64::wrapping_sub);
            self.totals.apply(path, &entry.row, u64::wrapping_add);
            if !std::mem::replace(&mut entry.dirty, true) {
                self.dirty.push(path.clone());
            }
        }
        if (created || changed) && entry.row.is_spent() {
            self.spent.insert(path.clone());
        }
        outcome
    }

    /// The row is the same, but is to be stored otherwise.
    pub fn mark_dirty(&mut self, path: &RelPath) {
        if self
            .entries
            .get_mut(path)
            .is_some_and(|entry| !std::mem::replace(&mut entry.dirty, true))
        {
            self.dirty.push(path.clone());
        }
    }

    pub fn range(
        &self,
        range: (Bound<RelPath>, Bound<RelPath>),
    ) -> impl DoubleEndedIterator<Item = (&RelPath, &Row)> + use<'_> {
        self.entries.range(range).map(|(path, entry)| (path, &*entry.row))
    }

    pub fn select(&self, wanted: impl Fn(&Row, &Sight) -> bool) -> Vec<RelPath> {
        let found = self.entries.iter().filter(|(_, entry)| wanted(&entry.row, &entry.sight));
        found.map(|(path, _)| path.clone()).collect()
    }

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

    /// Gives each changed row to `store`, in order.
    pub fn take_dirty<T>(&mut self, mut store: impl FnMut(RelPath, &Row) -> T) -> Vec<T> {
        let mut paths = std::mem::take(&mut self.dirty);
        paths.sort_unstable();
        let stored = |path: RelPath| {
            let entry = self.entries.get_mut(&path)?;
            entry.dirty = false;
            Some(store(path, &entry.row))
        };
        paths.into_iter().filter_map(stored).collect()
    }

    /// Drops the spent rows that were last reported before `horizon`, but for those `in_use`.
    pub fn purge(&mut self, horizon: Tick, in_use: impl Fn(&RelPath) -> bool) {
        self.spent.retain(|path| match self.entries.get(path) {
            Some(entry) if entry.row.is_spent() => {
                let recent = entry.sight.seen.max(entry.sight.ahead) >= horizon;
                let needed = entry.dirty || recent || in_use(path);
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
    pub fn is_visible(path: &RelPath) -> bool {
        !path.as_str().starts_with('.')
    }

    /// Wrapping, because sizes are the service's word.
    fn apply(&mut self, path: &RelPath, row: &Row, op: fn(u64, u64) -> u64) {
        self.all.apply(row, op);
        if Self::is_visible(path) {
            self.visible.apply(row, op);
        }
        let size = row.remote.version().map_or(0, |version| version.size);
        self.sent_or_synced =
            op(self.sent_or_synced, (row.base.is_some() || row.intent.is_some()).into());
        self.remote_bytes = op(self.remote_bytes, size);
        self.mirrored_bytes = op(self.mirrored_bytes, u64::from(row.base.is_some()) * size);
    }
}

impl Census {
    fn apply(&mut self, row: &Row, op: fn(u64, u64) -> u64) {
        let (remote, based) = (row.remote.version().is_some(), row.base.is_some());
        self.remote = op(self.remote, remote.into());
        self.bases = op(self.bases, based.into());
        self.mirrored = op(self.mirrored, (remote && based).into());
        self.on_disk = op(self.on_disk, (row.local != Local::Absent).into());
        self.kept = op(self.kept, (based && row.local != Local::Absent).into());
        self.unfetched = op(self.unfetched, row.is_only_remote().into());
    }
}
