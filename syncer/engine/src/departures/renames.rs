//! Guessing where a file that has left a name on disk is now: at a path to which a file with its inode or
//! its bytes has come.
//!
//! A guess only orders writes, so that the service has the new name before it loses the old one. No byte
//! is moved or destroyed on the strength of it. One file may have several guesses, and waits for them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Instant,
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind},
};

use super::MEMORY;
use crate::clock::Tick;

/// Of thousands of files with the same bytes, a search looks at only so many.
const MAX_ALIKE: usize = 16;

/// Maps each number by which files are matched. A test shows with it that no byte depends on a match.
pub type Matching = fn(u64) -> Option<u64>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct File {
    pub inode: Option<u64>,
    pub content: Content,
}

/// A file that has been saved or moved to a path.
#[derive(Debug)]
struct Arrival {
    file: File,
    /// The tick by which our own write of it was stored.
    stored: Option<Tick>,
    settled_at: Option<Instant>,
    /// Whether it is to be written whatever its bytes, though its old name no longer waits for that.
    must_write: bool,
    /// Whether the service had it from here already. An old name with its inode then waits for nothing.
    is_as_synced: bool,
}

/// A synced file that is no longer at its path.
#[derive(Debug)]
struct Left {
    file: File,
    /// An editor saves by renaming over the new name, which gives the file another inode. Or the name
    /// has had a second file, and either may have been renamed.
    other_inode: Option<u64>,
    /// Set if another file has taken its name, as when a log is rotated.
    replaced_at: Option<Instant>,
    /// Whether a peer's file has taken its new name.
    is_displaced: bool,
    awaits: Option<RelPath>,
}

#[derive(Debug, Default)]
struct Index(BTreeSet<(u64, RelPath)>);

#[derive(Debug)]
pub struct Renames {
    arrivals: BTreeMap<RelPath, Arrival>,
    left: BTreeMap<RelPath, Left>,
    arrivals_by_key: Index,
    left_by_key: Index,
    /// New names, each with an old one that waits for it.
    waiting: BTreeSet<(RelPath, RelPath)>,
    matching: Matching,
}

/// By inode, by bytes, and by both.
type Keys = [Option<u64>; 3];

impl Index {
    fn set(&mut self, path: &RelPath, keys: Keys, is_there: bool) {
        for entry in keys.into_iter().flatten().map(|key| (key, path.clone())) {
            _ = if is_there { self.0.insert(entry) } else { self.0.remove(&entry) };
        }
    }

    /// Where a file takes the place of its own directory, or the reverse, a service may need the delete
    /// first; so the two are no match.
    fn find<'a>(&'a self, key: Option<u64>, other: &RelPath) -> impl Iterator<Item = &'a RelPath> {
        let from = |key| self.0.range((key, RelPath::root())..).take_while(move |it| it.0 == key);
        let found = key.into_iter().flat_map(from).map(|(_, path)| path).take(MAX_ALIKE);
        found.filter(|path| !path.starts_with(other) && !other.starts_with(path))
    }
}

impl Renames {
    pub fn new(matching: Matching) -> Self {
        let (arrivals, left, arrivals_by_key, left_by_key, waiting) = Default::default();
        Self { arrivals, left, arrivals_by_key, left_by_key, waiting, matching }
    }

    pub fn len(&self) -> usize {
        self.arrivals.len() + self.left.len() + self.waiting.len()
    }

    fn keys(&self, File { inode, content }: File) -> Keys {
        // A file system gives a freed inode to the next new file, which may be of another kind.
        let key = |inode: Option<u64>, hash: Option<Hash>| {
            let parts = (inode, hash.map(|it| it.0), content.kind == Kind::Symlink);
            (self.matching)(BuildHasherDefault::<DefaultHasher>::new().hash_one(parts))
        };
        let with_inode = |hash| inode.and_then(|_| key(inode, hash));
        [with_inode(None), key(None, Some(content.hash)), with_inode(Some(content.hash))]
    }

    /// By two inodes, and by bytes. Empty files are too common, and saves by rename too frequent, for
    /// anything but the very file to be taken for their new name.
    fn keys_of_left(&self, left: &Left) -> Keys {
        let [inode, bytes, both] = self.keys(left.file);
        if left.file.content.hash == Hash::of([]) || left.replaced_at.is_some() {
            return [both, None, None];
        }
        [inode, self.keys(File { inode: left.other_inode, ..left.file })[0], bytes]
    }

    /// Where the file that left `old` may be now.
    pub fn new_names(&self, old: &RelPath) -> Vec<&RelPath> {
        let Some(left) = self.left.get(old) else { return Vec::new() };
        let [first, other, bytes] = self.keys_of_left(left);
        let is_done = |it: &Arrival| it.is_as_synced && it.file.inode == left.file.inode;
        let find =
            |key| self.arrivals_by_key.find(key, old).filter(|new| !is_done(&self.arrivals[*new]));
        let mut names: Vec<_> = find(first).chain(find(other)).collect();
        if !names.iter().any(|new| self.arrivals[*new].file.content.same_bytes(&left.file.content))
        {
            names.extend(find(bytes).min_by_key(|new| self.arrivals[*new].stored.is_none()));
        }
        names
    }

    /// Where the file at `new` may have come from.
    pub fn old_names(&self, new: &RelPath) -> BTreeSet<RelPath> {
        let arrival = self.arrivals.get(new).filter(|_| !self.left.is_empty());
        let keys = arrival.into_iter().flat_map(|it| self.keys(it.file));
        let alike = keys.flat_map(|key| self.left_by_key.find(key, new));
        let found = alike.filter(|old| self.new_names(old).contains(&new));
        found.chain(self.waiting_for(new)).cloned().collect()
    }

    pub fn waiting_for(&self, new: &RelPath) -> impl Iterator<Item = &RelPath> {
        let from = self.waiting.range((new.clone(), RelPath::root())..);
        from.take_while(move |(it, _)| it == new).map(|(_, old)| old)
    }

    pub fn awaited(&self, old: &RelPath) -> Option<&RelPath> {
        self.left.get(old)?.awaits.as_ref()
    }

    pub fn stored_by(&self, new: &RelPath) -> Option<Tick> {
        self.arrivals.get(new)?.stored
    }

    pub fn is_unsent(&self, path: &RelPath) -> bool {
        self.arrivals.get(path).is_some_and(|arrival| arrival.stored.is_none())
    }

    pub fn must_write(&self, new: &RelPath) -> bool {
        self.arrivals.get(new).is_some_and(|arrival| arrival.must_write)
    }

    pub fn is_displaced(&self, old: &RelPath) -> bool {
        self.left.get(old).is_some_and(|left| left.is_displaced)
    }

    /// Whether the file that had `base` at `old` has another name now.
    pub fn has_moved(&self, old: &RelPath, base: Content) -> bool {
        self.left.get(old).is_some_and(|left| left.file.content.same_bytes(&base))
            && !self.new_names(old).is_empty()
    }

    /// `was_renamed` says that an earlier run took it for a new name. Returns the old names of the file that
    /// was there, if this is another.
    pub fn arrive(
        &mut self,
        path: &RelPath,
        file: File,
        was_renamed: bool,
        is_as_synced: bool,
    ) -> BTreeSet<RelPath> {
        let mut old_names = self.old_names(path);
        let former = self.remove_arrival(path);
        let is_same = former.as_ref().is_some_and(|it| it.file.inode == file.inode);
        let must_write = was_renamed || former.as_ref().is_some_and(|it| it.must_write);
        let is_as_synced = is_as_synced && former.as_ref().is_none_or(|it| it.is_as_synced);
        let stored = former.and_then(|it| it.stored).filter(|_| is_same && !old_names.is_empty());
        self.arrivals_by_key.set(path, self.keys(file), true);
        self.arrivals.insert(
            path.clone(),
            Arrival { file, stored, settled_at: None, must_write, is_as_synced },
        );
        old_names.retain(|_| !is_same);
        old_names.iter().for_each(|old| self.change_left(old, |it| it.other_inode = file.inode));
        old_names
    }

    /// The file has gone from the path. Returns its old names.
    pub fn vacate(&mut self, path: &RelPath) -> BTreeSet<RelPath> {
        let old_names = self.old_names(path);
        self.remove_arrival(path);
        old_names
    }

    /// A remote version has taken the place of the file. Returns its old names.
    pub fn displace(&mut self, path: &RelPath) -> BTreeSet<RelPath> {
        let (is_unsent, old_names) = (self.is_unsent(path), self.vacate(path));
        old_names.iter().for_each(|old| self.change_left(old, |it| it.is_displaced |= is_unsent));
        old_names
    }

    fn remove_arrival(&mut self, path: &RelPath) -> Option<Arrival> {
        let arrival = self.arrivals.remove(path)?;
        self.arrivals_by_key.set(path, self.keys(arrival.file), false);
        Some(arrival)
    }

    /// The synced file has left the path, where another may be since `replaced_at`. Returns whether
    /// that is news.
    pub fn leave(&mut self, path: &RelPath, file: File, replaced_at: Option<Instant>) -> bool {
        let is_known = self.left.get(path).is_some_and(|left| match replaced_at {
            // A save of the file that took its name does not end the rename.
            Some(_) => left.replaced_at.is_some() && !self.new_names(path).is_empty(),
            None => left.replaced_at.is_none() && left.file == file,
        });
        if !is_known {
            let other_inode = self.end_left(path).and_then(|it| it.file.inode);
            let left = Left { file, other_inode, replaced_at, is_displaced: false, awaits: None };
            self.insert_left(path, left);
        }
        !is_known
    }

    /// The path has its synced bytes again, so no other name need be written for its sake. Returns those that
    /// were to be.
    pub fn come_back(&mut self, old: &RelPath) -> Vec<RelPath> {
        let names = self.demand_writes(old, false);
        self.remove_left(old);
        names
    }

    /// A peer who has removed the old name may be about to remove the new one too.
    fn end_left(&mut self, old: &RelPath) -> Option<Left> {
        self.demand_writes(old, true);
        self.remove_left(old)
    }

    fn demand_writes(&mut self, old: &RelPath, must_write: bool) -> Vec<RelPath> {
        let names: Vec<_> = self.new_names(old).into_iter().cloned().collect();
        for new in &names {
            let unsent = self.arrivals.get_mut(new).filter(|it| it.stored.is_none());
            unsent.into_iter().for_each(|it| it.must_write = must_write);
        }
        names
    }

    /// The path is no longer waiting to be deleted.
    pub fn end_departure(&mut self, path: &RelPath) {
        if self.left.get(path).is_some_and(|left| left.replaced_at.is_none()) {
            self.end_left(path);
        }
    }

    /// Has `old` woken whenever `new` is decided on. Returns whether that is news.
    pub fn wait_for(&mut self, old: &RelPath, new: Option<RelPath>) -> bool {
        let is_news = self.awaited(old) != new.as_ref();
        if is_news {
            self.change_left(old, |left| left.awaits = new);
        }
        is_news
    }

    fn change_left(&mut self, path: &RelPath, change: impl FnOnce(&mut Left)) {
        if let Some(mut left) = self.remove_left(path) {
            change(&mut left);
            self.insert_left(path, left);
        }
    }

    fn insert_left(&mut self, path: &RelPath, left: Left) {
        self.left_by_key.set(path, self.keys_of_left(&left), true);
        self.waiting.extend(left.awaits.clone().map(|new| (new, path.clone())));
        self.left.insert(path.clone(), left);
    }

    fn remove_left(&mut self, path: &RelPath) -> Option<Left> {
        let left = self.left.remove(path)?;
        self.left_by_key.set(path, self.keys_of_left(&left), false);
        left.awaits.clone().map(|new| self.waiting.remove(&(new, path.clone())));
        Some(left)
    }

    pub fn note_stored(&mut self, path: &RelPath, now: Tick) {
        if let Some(arrival) = self.arrivals.get_mut(path) {
            arrival.stored.get_or_insert(now);
            arrival.must_write = false;
        }
    }

    /// The path has been decided on, and since `settled_at` has needed no more work.
    pub fn note_decided(&mut self, path: &RelPath, settled_at: Option<Instant>) {
        if let Some(arrival) = self.arrivals.get_mut(path) {
            arrival.settled_at = settled_at.map(|now| arrival.settled_at.unwrap_or(now));
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        let is_old = |at: Option<Instant>| at.is_some_and(|at| now >= at + MEMORY);
        let left = self.left.iter().filter(|(_, it)| is_old(it.replaced_at));
        for path in left.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.end_left(&path);
        }
        let settled = self.arrivals.iter().filter(|(_, it)| is_old(it.settled_at));
        let spare = settled.filter(|(path, _)| self.old_names(path).is_empty());
        for path in spare.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.remove_arrival(&path);
        }
    }
}
