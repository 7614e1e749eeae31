//! Sets of files that are found by inode and by content.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind},
};

/// Of thousands of files with the same bytes, a search looks at only so many.
pub const MAX_ALIKE: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Identity {
    pub inode: Option<u64>,
    pub content: Content,
}

/// A file system gives a freed inode to the next new file, so a key includes whether it is a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Inode(u64, bool),
    Content(Hash, bool),
}

impl Identity {
    pub fn is_link(&self) -> bool {
        self.content.kind == Kind::Symlink
    }

    pub fn by_inode(&self) -> Option<Key> {
        Some(Key::Inode(self.inode?, self.is_link()))
    }

    pub fn by_content(&self) -> Key {
        Key::Content(self.content.hash, self.is_link())
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> + use<> {
        self.by_inode().into_iter().chain([self.by_content()])
    }
}

/// Files by inode and by content.
#[derive(Debug, Default)]
pub struct Files(BTreeSet<(Key, RelPath)>);

impl Files {
    pub fn insert(&mut self, path: &RelPath, identity: &Identity) {
        self.0.extend(identity.keys().map(|key| (key, path.clone())));
    }

    pub fn remove(&mut self, path: &RelPath, identity: &Identity) {
        identity.keys().for_each(|key| self.remove_key(path, key));
    }

    pub fn remove_key(&mut self, path: &RelPath, key: Key) {
        self.0.remove(&(key, path.clone()));
    }

    pub fn has(&self, key: Key, path: &RelPath) -> bool {
        self.0.contains(&(key, path.clone()))
    }

    /// Where a file takes the place of its own directory, or the reverse, a service may need the
    /// delete first; so the two are no pair.
    pub fn all<'a>(&'a self, key: Key, other: &RelPath) -> impl Iterator<Item = &'a RelPath> {
        let found = self.0.range((key, RelPath::root())..).take_while(move |(it, _)| *it == key);
        found
            .map(|(_, path)| path)
            .filter(|path| !path.starts_with(other) && !other.starts_with(path))
    }

    pub fn find(&self, key: Key, other: &RelPath) -> Option<&RelPath> {
        self.all(key, other).next()
    }
}

/// Synced files whose name another file has taken, as when a log is rotated. They may have been
/// renamed, though no delete is left to show it.
#[derive(Debug, Default)]
pub struct Ousted {
    /// By that name and their inode.
    since: BTreeMap<(RelPath, Option<u64>), (Identity, Instant)>,
    files: Files,
}

impl Ousted {
    pub fn len(&self) -> usize {
        self.since.len()
    }

    pub fn insert(&mut self, path: &RelPath, file: Identity, now: Instant) {
        if let Some((earlier, _)) = self.since.insert((path.clone(), file.inode), (file, now)) {
            self.files.remove(path, &earlier);
        }
        self.files.insert(path, &file);
    }

    pub fn from(&self, path: &RelPath) -> impl Iterator<Item = &Identity> {
        let found = self.since.range((path.clone(), None)..=(path.clone(), Some(u64::MAX)));
        found.take(MAX_ALIKE).map(|(_, (file, _))| file)
    }

    /// The name that this very file had, which is at `path` now.
    pub fn name_of(&self, file: Identity, path: &RelPath) -> Option<&RelPath> {
        self.files.all(file.by_inode()?, path).take(MAX_ALIKE).find(|old| {
            let ousted = self.since.get(&((*old).clone(), file.inode));
            ousted.is_some_and(|(it, _)| it.content.same_bytes(&file.content))
        })
    }

    pub fn forget(&mut self, is_old: impl Fn(Instant) -> bool) {
        for ((path, _), (file, _)) in self.since.extract_if(.., |_, (_, at)| is_old(*at)) {
            self.files.remove(&path, &file);
        }
    }
}
