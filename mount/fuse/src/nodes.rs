//! The inodes that the kernel knows, and what it has cached of each. No I/O happens here.
//!
//! A file's node stands for one backing file, so each remote revision gets a new node and hard
//! links share one. A directory's node stands for its path. A gap's node becomes its file's when
//! that arrives. Only open files hold a descriptor, and a node lives until the kernel forgets it.

mod ids;
mod node;
#[cfg(test)]
mod tests;
mod times;

use std::{
    collections::HashMap,
    ffi::OsStr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use fuser::{FileAttr, FileType, INodeNo};
use relayfile_state::{RELAY_DIR, coverage::Look};

pub use self::node::{Directory, Node, Reading, StandIn};
use super::backing::{Identity, Stat};

/// A node takes its backing file's number, which is the same after a remount. Gaps, and files whose
/// number an outdated node still has, count from here: above most file systems' numbers, and exact
/// in a JavaScript number.
const FIRST_SPARE_NUMBER: u64 = 1 << 48;
/// The kernel may remember the absence of this many names in one directory.
const MAX_MISSES: usize = 4096;

/// A place in a directory.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub parent: INodeNo,
    pub name: Arc<OsStr>,
}

impl Name {
    pub fn new(parent: INodeNo, name: &OsStr) -> Self {
        Self { parent, name: name.into() }
    }
}

pub struct Nodes {
    nodes: HashMap<INodeNo, Node>,
    by_identity: HashMap<Identity, INodeNo>,
    next_spare: u64,
    superseded: Vec<INodeNo>,
}

impl Nodes {
    pub fn new(root: &Stat) -> Self {
        let mut node = Node::new(root);
        node.attr.ino = INodeNo::ROOT;
        Self {
            nodes: [(INodeNo::ROOT, node)].into(),
            by_identity: HashMap::new(),
            next_spare: FIRST_SPARE_NUMBER,
            superseded: Vec::new(),
        }
    }

    pub fn get(&mut self, ino: INodeNo) -> Option<&mut Node> {
        self.nodes.get_mut(&ino)
    }

    pub fn directory(&mut self, ino: INodeNo) -> Option<&mut Directory> {
        self.get(ino)?.directory.as_deref_mut()
    }

    pub fn child(&self, at: &Name) -> Option<INodeNo> {
        self.nodes.get(&at.parent)?.directory.as_ref()?.children.get(&at.name).copied()
    }

    /// The names in a directory that the kernel may have cached, as present or as absent.
    pub fn cached_names(&self, parent: INodeNo) -> Vec<Name> {
        let directory = self.nodes.get(&parent).and_then(|node| node.directory.as_ref());
        let Some(directory) = directory else { return Vec::new() };
        let names = directory.children.keys().chain(directory.misses.keys());
        names.map(|name| Name { parent, name: Arc::clone(name) }).collect()
    }

    pub fn all_cached_names(&self) -> Vec<Name> {
        self.nodes.keys().flat_map(|&parent| self.cached_names(parent)).collect()
    }

    /// The nodes that somebody has open.
    pub fn in_use(&self) -> Vec<INodeNo> {
        self.nodes.iter().filter(|(_, node)| !node.files.is_empty()).map(|(&ino, _)| ino).collect()
    }

    /// Nothing, if a directory on the way was removed.
    pub fn path_at(&self, at: &Name) -> Option<PathBuf> {
        let mut names = vec![&*at.name];
        let mut dir = at.parent;
        while dir != INodeNo::ROOT {
            let at = self.name(dir)?;
            names.push(&at.name);
            dir = at.parent;
        }
        Some(names.into_iter().rev().collect())
    }

    /// Where a directory or gap is now.
    pub fn path(&self, ino: INodeNo) -> Option<PathBuf> {
        if ino == INodeNo::ROOT { Some(PathBuf::new()) } else { self.path_at(self.name(ino)?) }
    }

    /// Where to look for the node's file. What is found there must pass [`Self::claim`].
    pub fn places(&self, ino: INodeNo) -> Vec<PathBuf> {
        match self.nodes.get(&ino) {
            Some(node) if node.is_gap() || node.directory.is_some() => {
                self.path(ino).into_iter().collect()
            }
            _ => self.last_places(ino),
        }
    }

    /// Like [`Self::places`], with the name that a node has lost to another.
    pub fn last_places(&self, ino: INodeNo) -> Vec<PathBuf> {
        self.nodes
            .get(&ino)
            .iter()
            .flat_map(|node| &node.names)
            .filter_map(|at| self.path_at(at))
            .collect()
    }

    /// A name that still leads to the node.
    pub fn name(&self, ino: INodeNo) -> Option<&Name> {
        self.nodes.get(&ino)?.names.iter().find(|at| self.child(at) == Some(ino))
    }

    /// Whether `stat`, found at one of its places, is the node's file. A gap takes what arrives.
    pub fn claim(&mut self, ino: INodeNo, stat: &Stat) -> bool {
        let may_be = |node: &&mut Node| node.attr.kind == stat.attr.kind && node.stand_in.is_none();
        let Some(node) = self.nodes.get_mut(&ino).filter(may_be) else { return false };
        if node.is_gap() {
            node.identity = stat.identity;
            self.by_identity.extend(stat.identity.map(|identity| (identity, ino)));
        }
        node.directory.is_some() || node.identity == stat.identity
    }

    /// Makes a node stand for another file than it did. Only for one that nobody has open.
    pub fn succeed(&mut self, ino: INodeNo, successor: &Stat) {
        let Some(node) = self.get(ino) else { return };
        (node.cached, node.passthrough) = (None, None);
        let former = std::mem::replace(&mut node.identity, successor.identity);
        self.drop_identity(ino, former);
    }

    /// Makes a node, whose file has been evicted, a gap again.
    pub fn vacate(&mut self, ino: INodeNo, attr: &FileAttr, look: Look) {
        let Some(node) = self.get(ino) else { return };
        node.tell(attr);
        node.former = Some(look.into());
        let former = node.identity.take();
        self.drop_identity(ino, former);
    }

    /// The node that stands for this file, under whatever name.
    pub fn of_file(&self, stat: &Stat) -> Option<INodeNo> {
        let ino = *self.by_identity.get(&stat.identity?)?;
        self.nodes.get(&ino).filter(|node| node.identity == stat.identity).map(|_| ino)
    }

    /// Whether another directory has taken the node's path since this was last asked.
    pub fn take_replaced(&mut self, ino: INodeNo, stat: &Stat) -> bool {
        self.get(ino).is_some_and(|node| {
            std::mem::replace(&mut node.identity, stat.identity) != stat.identity
        })
    }

    /// Counts one lookup of what was found at a name.
    pub fn enter(&mut self, at: &Name, stat: &Stat) -> &Node {
        let known =
            self.child(at).filter(|&ino| self.claim(ino, stat)).or_else(|| self.linked(stat));
        self.enter_as(known, at, stat)
    }

    /// Counts one lookup of a node: the given one, or else a new one.
    pub fn enter_as(&mut self, known: Option<INodeNo>, at: &Name, stat: &Stat) -> &Node {
        let ino = self.enter_nameless(known, stat).attr.ino;
        self.place(ino, at);
        &self.nodes[&ino]
    }

    /// Like [`Self::enter_as`], but gives it no name.
    pub fn enter_nameless(&mut self, known: Option<INodeNo>, stat: &Stat) -> &mut Node {
        let ino = known.unwrap_or_else(|| self.free_number(stat));
        if known.is_none() && stat.attr.kind != FileType::Directory {
            self.by_identity.extend(stat.identity.map(|identity| (identity, ino)));
        }
        let node = self.nodes.entry(ino).or_insert_with(|| Node::new(stat));
        node.lookups += 1;
        node.attr = FileAttr { ino, ..stat.attr };
        node
    }

    /// The node's file has lost its name past the mount, which those who watch that file are to be told.
    pub fn supersede(&mut self, ino: INodeNo) {
        let is_file =
            |it: &&mut Node| it.identity.is_some() && it.directory.is_none() && !it.uncached;
        if let Some(node) = self.nodes.get_mut(&ino).filter(is_file)
            && !std::mem::replace(&mut node.is_superseded, true)
        {
            self.superseded.push(ino);
        }
    }

    pub fn take_superseded(&mut self) -> Vec<INodeNo> {
        std::mem::take(&mut self.superseded)
    }

    /// Counts one lookup of a stand-in. Its node lasts for as long as it stands for the same.
    pub fn enter_stand_in(&mut self, at: &Name, attr: FileAttr, stand_in: StandIn) -> &Node {
        let is_same = |ino: &INodeNo| {
            self.nodes.get(ino).is_some_and(|node| node.stand_in.as_deref() == Some(&stand_in))
        };
        let stat = Stat { identity: None, attr: FileAttr { ino: INodeNo(0), ..attr } };
        let ino = self.enter_as(self.child(at).filter(is_same), at, &stat).attr.ino;
        self.nodes.entry(ino).and_modify(|node| node.stand_in = Some(stand_in.into()));
        &self.nodes[&ino]
    }

    /// Has each directory's ids read again when they are next needed.
    pub fn drop_ids(&mut self) {
        let directories = self.nodes.values_mut().filter_map(|node| node.directory.as_mut());
        directories.for_each(|directory| directory.ids = Default::default());
    }

    /// The node that the same file has under another name. A closed file with one link is not
    /// trusted to be the same: not every file system records births.
    fn linked(&self, stat: &Stat) -> Option<INodeNo> {
        self.of_file(stat).filter(|ino| stat.attr.nlink > 1 || !self.nodes[ino].files.is_empty())
    }

    fn free_number(&mut self, stat: &Stat) -> INodeNo {
        let mut ino = stat.attr.ino;
        while ino.0 == 0 || self.nodes.contains_key(&ino) {
            ino = INodeNo(self.next_spare);
            self.next_spare += 1;
        }
        ino
    }

    /// Gives a name to a node, which drops those that no longer lead to it.
    fn place(&mut self, ino: INodeNo, at: &Name) {
        let Some(parent) = self.nodes.get_mut(&at.parent) else { return };
        let is_relay_dir = at.parent == INodeNo::ROOT && *at.name == *RELAY_DIR;
        let uncached = parent.uncached || is_relay_dir;
        let Some(directory) = &mut parent.directory else { return };
        directory.misses.remove(&at.name);
        directory.ids.note(&at.name);
        match directory.children.insert(Arc::clone(&at.name), ino) {
            Some(former) if former == ino => return,
            Some(former) => self.supersede(former),
            None => {}
        }
        let Some(mut names) = self.get(ino).map(|node| std::mem::take(&mut node.names)) else {
            return;
        };
        names.retain(|name| name != at && self.child(name) == Some(ino));
        // Nearly every node has one name, and a plain push would make room for four.
        names.reserve_exact(1);
        names.push(at.clone());
        if let Some(node) = self.get(ino) {
            (node.names, node.uncached, node.is_superseded) = (names, uncached, false);
        }
    }

    /// Takes a name from its node.
    pub fn remove(&mut self, at: &Name) -> Option<INodeNo> {
        self.overtake(at.parent);
        self.touch(at.parent);
        self.directory(at.parent)?.children.remove(&at.name)
    }

    pub fn rename(&mut self, from: &Name, to: &Name, exchange: bool) {
        let (moved, displaced) = (self.remove(from), self.remove(to));
        for (ino, at) in [(moved, to), (displaced.filter(|_| exchange), from)] {
            if let Some(ino) = ino {
                self.place(ino, at);
            }
        }
    }

    /// Records that the kernel may take a name for absent, and says for how long it may.
    pub fn miss(&mut self, at: &Name, ttl: Duration) -> Duration {
        let cached =
            self.get(at.parent).is_some_and(|parent| !parent.uncached) && *at.name != *RELAY_DIR;
        let Some(directory) = self.directory(at.parent).filter(|_| cached) else {
            return Duration::ZERO;
        };
        let now = Instant::now();
        if directory.misses.len() >= MAX_MISSES {
            // Sweeping only when a sample has expired keeps a flood of misses linear.
            if directory.misses.values().next().is_some_and(|&until| until > now) {
                return Duration::ZERO;
            }
            directory.misses.retain(|_, until| *until > now);
        }
        // Twice, since the kernel counts from the reply.
        directory.misses.insert(Arc::clone(&at.name), now + 2 * ttl);
        ttl
    }

    /// Whether the kernel may take the name for absent. If so, the caller must correct it.
    pub fn take_miss(&mut self, at: &Name) -> bool {
        self.directory(at.parent)
            .is_some_and(|directory| directory.misses.remove(&at.name).is_some())
    }

    /// Lets a directory show the times that it has on the disk.
    pub fn touch(&mut self, dir: INodeNo) {
        if let Some(directory) = self.directory(dir) {
            directory.times.release();
        }
    }

    /// Notes a change to a directory's entries for whoever is reading it.
    pub fn overtake(&mut self, dir: INodeNo) {
        if let Some(reading) = self.directory(dir).and_then(|directory| directory.reading.as_mut())
        {
            reading.overtaken = true;
        }
    }

    pub fn forget(&mut self, ino: INodeNo, lookups: u64) {
        let Some(node) = self.get(ino).filter(|_| ino != INodeNo::ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return;
        }
        let Some(node) = self.nodes.remove(&ino) else { return };
        // The number may be given out again, so nothing may still lead to it.
        for at in &node.names {
            if self.child(at) == Some(ino)
                && let Some(directory) = self.directory(at.parent)
            {
                directory.children.remove(&at.name);
            }
        }
        self.drop_identity(ino, node.identity);
    }

    /// Unless a newer node stands for that file by now.
    fn drop_identity(&mut self, ino: INodeNo, identity: Option<Identity>) {
        if let Some(identity) = identity
            && self.by_identity.get(&identity) == Some(&ino)
        {
            self.by_identity.remove(&identity);
        }
    }
}
