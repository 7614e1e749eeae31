//! A directory tree in memory, as its users see it: inodes that survive a rename, an open writer,
//! data that is not flushed yet, and a watcher that knows only the directories it was shown.

mod engine;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use relayfile_state::{Hash, RelPath, row::Stamp};
use relayfile_syncer::local::{Hint, Node, Touch};

pub use self::engine::{Faults, MemoryDisk};
use crate::{
    paths::{self, ancestors, is_private, is_within},
    service::Mark,
    text::{LineId, Text},
};

pub type InodeId = usize;

#[derive(Default)]
pub struct Files {
    inodes: Vec<Inode>,
    /// By inode, the number that `stat` gives for it.
    numbers: Vec<u64>,
    pub reuses_numbers: bool,
    names: BTreeMap<String, InodeId>,
    clock: i64,
    /// By inode, the path that each directory had when it was last watched. The top has no inode.
    watches: BTreeMap<Option<InodeId>, String>,
    pub hints: Vec<Hint>,
    is_watcher_blind: bool,
    /// The file that the user holds open, and the path at which it was opened or last written.
    pub writer: Option<(InodeId, String)>,
    working_dir: Option<InodeId>,
    /// How often the engine has called the disk since the judge last looked.
    pub calls: u32,
    pub faults: Faults,
    pub news: Vec<News>,
}

enum Inode {
    /// With when a user made it, if one did.
    Dir {
        by_user: Option<Mark>,
    },
    File {
        text: Text,
        flushed: Option<Text>,
        mtime: i64,
        ctime: i64,
    },
}

/// What has happened that the judge must hear of.
#[derive(Debug)]
pub enum News {
    /// This content has lost a place where it was.
    Dropped(Text),
    /// The engine put this at a path, or cleared it.
    Placed(String, Option<Text>),
    /// It had this version of a path pinned in the store.
    Pinned(String, Text),
    /// The user saved this line at a path just before the engine changed it.
    Raced(String, LineId),
    /// With when the user made it, unless it is the working directory.
    RemovedUsersDir(String, Option<Mark>),
    Failed,
}

impl Files {
    pub fn text(&self, path: &str) -> Option<&Text> {
        self.text_of(self.inode(path)?)
    }

    /// No later write has an earlier time.
    pub fn time(&self) -> i64 {
        self.clock + 1
    }

    pub fn inode(&self, path: &str) -> Option<InodeId> {
        self.names.get(path).copied()
    }

    pub fn text_of(&self, inode: InodeId) -> Option<&Text> {
        match &self.inodes[inode] {
            Inode::File { text, .. } => Some(text),
            Inode::Dir { .. } => None,
        }
    }

    pub fn name_of(&self, inode: InodeId) -> Option<&str> {
        self.names.iter().find(|(_, other)| **other == inode).map(|(path, _)| path.as_str())
    }

    /// The files and symlinks at and below `top`, those in `.relay/` included.
    pub fn within<'a>(&'a self, top: &'a str) -> impl Iterator<Item = (&'a str, &'a Text)> {
        self.entries(top).filter_map(|(path, inode)| Some((path, self.text_of(inode)?)))
    }

    pub fn mirrored(&self) -> impl Iterator<Item = (&str, &Text)> {
        self.within("").filter(|(path, _)| !is_private(path))
    }

    pub fn node(&self, path: &str) -> Node {
        match self.inode(path).map(|inode| (inode, &self.inodes[inode])) {
            Some((inode, Inode::File { text, mtime, ctime, .. })) => {
                let (inode, size) = (self.numbers[inode], text.bytes().len() as u64);
                let stamp = Stamp { inode, size, mtime: *mtime, ctime: *ctime };
                if text.is_link() { Node::Symlink(stamp) } else { Node::File(stamp) }
            }
            Some(_) => Node::Dir,
            None if path.is_empty() => Node::Dir,
            None if self.file_above(path).is_some() => Node::UnderFile,
            None => Node::Absent,
        }
    }

    /// Like `mkdir -p`. Returns whether the directory is there.
    pub fn make_dirs(&mut self, dir: &str, by_user: Option<Mark>) -> bool {
        if self.node(dir) == Node::Absent {
            self.make_dirs(paths::parent(dir), by_user);
            self.link(dir, Inode::Dir { by_user });
            self.hint(dir, None);
        }
        self.node(dir) == Node::Dir
    }

    pub fn enter(&mut self, dir: &str) {
        self.working_dir = self.inode(dir).filter(|_| self.node(dir) == Node::Dir);
    }

    /// Writes to the file that is there, or else as [`Self::replace`] does. Users flush what they save.
    pub fn write(&mut self, path: &str, text: Text) {
        match self.inode(path) {
            Some(inode) => self.set(inode, text),
            None => self.link_file(path, text),
        }
        self.flush(path);
        self.hint(path, Some(Touch::Writing));
        self.hint(path, Some(Touch::Closed));
    }

    /// Renames a new, unflushed file into place. Its directory must be there.
    pub fn replace(&mut self, path: &str, text: Text) {
        self.link_file(path, text);
        self.hint(path, Some(Touch::RenamedIn));
    }

    /// Writes through an open file, whatever has become of its name, and flushes nothing.
    pub fn write_open(&mut self, inode: InodeId, text: Text) {
        self.set(inode, text.clone());
        match self.name_of(inode).map(String::from) {
            Some(path) => self.hint(&path, Some(Touch::Writing)),
            None => self.news.push(News::Dropped(text)),
        }
    }

    /// Closes the open file, if it is at or below `top`.
    pub fn close(&mut self, top: &str) {
        let name = self.writer.as_ref().and_then(|(inode, _)| self.name_of(*inode));
        let name = name.unwrap_or_default().to_owned();
        if is_within(&name, top) && self.writer.take().is_some() && !name.is_empty() {
            self.hint(&name, Some(Touch::Closed));
        }
    }

    /// Like `rm -r`.
    pub fn remove(&mut self, top: &str) {
        let doomed: Vec<_> = self.entries(top).map(|(path, _)| path.to_owned()).collect();
        for path in doomed.iter().rev() {
            self.hint(path, self.text(path).map(|_| Touch::Other));
            self.unlink(path);
        }
    }

    /// Replaces what is at `to`, whose directory must be there.
    pub fn rename(&mut self, from: &str, to: &str) {
        let is_file = self.text(from).is_some();
        self.hint(from, is_file.then_some(Touch::Other));
        self.unlink(to);
        let moving: Vec<_> =
            self.entries(from).map(|(path, inode)| (path.to_owned(), inode)).collect();
        for (path, inode) in moving {
            self.names.remove(&path);
            self.names.insert(paths::moved(&path, from, to), inode);
        }
        self.clock += 1;
        if let Some(Inode::File { ctime, .. }) = self.inode(to).map(|it| &mut self.inodes[it]) {
            *ctime = self.clock;
        }
        self.hint(to, is_file.then_some(Touch::RenamedIn));
    }

    /// A user's directories at and below `top` have only now been given these names.
    pub fn redate_dirs(&mut self, top: &str, now: Mark) {
        for inode in self.entries(top).map(|(_, inode)| inode).collect::<Vec<_>>() {
            if let Inode::Dir { by_user: Some(made) } = &mut self.inodes[inode] {
                *made = now;
            }
        }
    }

    /// Makes the data at and below `top` survive a power cut. Names always do.
    pub fn flush(&mut self, top: &str) {
        for inode in self.entries(top).map(|(_, inode)| inode).collect::<Vec<_>>() {
            if let Inode::File { text, flushed, .. } = &mut self.inodes[inode] {
                *flushed = Some(text.clone());
            }
        }
    }

    /// Takes each file back to what was flushed. Returns those that changed, with what they had.
    pub fn tear(&mut self) -> Vec<(String, Text)> {
        let mut torn = Vec::new();
        for (path, inode) in self.names.clone() {
            if let Inode::File { text, flushed, .. } = &self.inodes[inode]
                && flushed.as_ref() != Some(text)
                && !text.is_link()
            {
                torn.push((path, text.clone()));
                self.set(inode, flushed.clone().unwrap_or_else(|| Text::of(&[])));
            }
        }
        torn
    }

    /// Empties the file if it has these bytes and was never flushed. Returns what it had.
    pub fn lose_unflushed(&mut self, path: &str, hash: Hash) -> Option<Text> {
        match &mut self.inodes[*self.names.get(path)?] {
            Inode::File { text, flushed: None, .. } if text.hash() == hash && !text.is_link() => {
                Some(std::mem::replace(text, Text::of(&[])))
            }
            _ => None,
        }
    }

    pub fn wipe(&mut self) {
        *self = Self { clock: self.clock, ..Self::default() };
    }

    /// A watcher that has dropped hints knows that it has, but not which.
    pub fn miss_hints(&mut self) {
        self.is_watcher_blind |= !self.hints.is_empty();
        self.hints.clear();
    }

    /// The process has ended, and its watcher with it.
    pub fn unwatch(&mut self) {
        self.watches.clear();
        self.is_watcher_blind = false;
        self.hints.clear();
    }

    fn entries<'a>(&'a self, top: &'a str) -> impl Iterator<Item = (&'a str, InodeId)> {
        let from_top = self.names.range::<str, _>((Bound::Included(top), Bound::Unbounded));
        from_top
            .take_while(move |(path, _)| path.starts_with(top))
            .filter(move |(path, _)| is_within(path, top))
            .map(|(path, inode)| (path.as_str(), *inode))
    }

    fn file_above(&self, path: &str) -> Option<&Text> {
        ancestors(path).find_map(|dir| self.text(dir))
    }

    fn link_file(&mut self, path: &str, text: Text) {
        self.clock += 1;
        self.link(path, Inode::File { text, flushed: None, mtime: self.clock, ctime: self.clock });
    }

    fn link(&mut self, path: &str, inode: Inode) {
        let number =
            if self.reuses_numbers { self.free_number() } else { self.inodes.len() as u64 + 1 };
        self.numbers.push(number);
        self.unlink(path);
        self.names.insert(path.into(), self.inodes.len());
        self.inodes.push(inode);
    }

    fn free_number(&self) -> u64 {
        let in_use = self.names.values().chain(self.writer.iter().map(|(inode, _)| inode));
        let taken: BTreeSet<_> = in_use.map(|inode| self.numbers[*inode]).collect();
        (1..).find(|number| !taken.contains(number)).expect("there are few files")
    }

    fn unlink(&mut self, path: &str) {
        self.news.extend(self.text(path).cloned().map(News::Dropped));
        self.names.remove(path);
    }

    fn set(&mut self, inode: InodeId, new: Text) {
        self.clock += 1;
        if let Inode::File { text, mtime, ctime, .. } = &mut self.inodes[inode] {
            self.news.push(News::Dropped(std::mem::replace(text, new)));
            (*mtime, *ctime) = (self.clock, self.clock);
        }
    }

    /// With no touch, it is about a directory.
    fn hint(&mut self, path: &str, touch: Option<Touch>) {
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        if !is_private(path)
            && let Some(watched) = self.watches.get(&self.inode(dir))
            && let Ok(path) = RelPath::new(&paths::join(watched, name))
        {
            self.hints.push(match touch {
                Some(touch) => Hint::File(path, touch),
                None => Hint::Tree(path),
            });
        }
    }
}
