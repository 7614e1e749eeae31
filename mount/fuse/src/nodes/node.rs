//! One inode, and whether the kernel's copy of it is still good.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::File,
    sync::Arc,
    time::{Instant, SystemTime},
};

use fuser::{FileAttr, FileType, INodeNo};
use relayfile_state::coverage::Look;
use relayfile_syncer::request::Gap;

use super::{Name, ids::Ids, times::Times};
use crate::{
    backing::{Identity, Stat},
    passthrough::Passthrough,
    tree::Listed,
};

/// Differs after any change to a file's content or attributes.
type Stamp = (u64, SystemTime, SystemTime);

fn stamp(attr: &FileAttr) -> Stamp {
    (attr.size, attr.mtime, attr.ctime)
}

/// What a name that no file has shows instead.
#[derive(PartialEq)]
pub enum StandIn {
    Guide(Box<str>),
    /// One version of the file that has this name in the same directory.
    Record(Box<str>, Option<Identity>),
    /// A symlink to the directory of this name.
    Link(Box<str>),
}

pub struct Node {
    /// As the kernel was last told.
    pub attr: FileAttr,
    /// Whether it is in `.relay/`, where no file, listing or absent name is cached.
    pub uncached: bool,
    /// Whether its file has lost its name past the mount.
    pub is_superseded: bool,
    /// One for each open handle.
    pub files: Vec<Arc<File>>,
    pub passthrough: Option<Arc<Passthrough>>,
    pub directory: Option<Box<Directory>>,
    pub stand_in: Option<Arc<StandIn>>,
    /// How its file looked when it was evicted, unless it has been changed since.
    pub former: Option<Box<Look>>,
    /// Each call that is busy with it holds a reference.
    pub occupants: Option<Arc<()>>,
    pub(super) identity: Option<Identity>,
    /// The last one stays when it is lost, so that a call in flight can find the successor.
    pub(super) names: Vec<Name>,
    pub(super) lookups: u64,
    /// What the kernel's cached pages are a copy of; nothing, once they are known to be outdated.
    pub(super) cached: Option<Stamp>,
    /// Changes under way through the mount, which the kernel makes to its cache as well.
    changing: u32,
}

#[derive(Default)]
pub struct Directory {
    pub(super) children: HashMap<Arc<OsStr>, INodeNo>,
    /// Until when the kernel may take each name for absent.
    pub(super) misses: HashMap<Arc<OsStr>, Instant>,
    pub reading: Option<Reading>,
    pub ids: Ids,
    pub times: Times,
}

/// A listing that the kernel has begun and not finished.
#[derive(Default)]
pub struct Reading {
    pub entries: Option<Arc<[Listed]>>,
    /// The directory changed meanwhile, so the kernel must not keep what it is given.
    pub overtaken: bool,
    /// The entries that have become gaps meanwhile.
    pub evicted: HashMap<OsString, Gap>,
}

impl Node {
    pub(super) fn new(stat: &Stat) -> Self {
        Self {
            attr: stat.attr,
            uncached: false,
            is_superseded: false,
            files: Vec::new(),
            passthrough: None,
            directory: (stat.attr.kind == FileType::Directory).then(Box::default),
            stand_in: None,
            former: None,
            occupants: None,
            identity: stat.identity,
            names: Vec::new(),
            lookups: 0,
            cached: Some(stamp(&stat.attr)),
            changing: 0,
        }
    }

    pub fn is_gap(&self) -> bool {
        self.identity.is_none() && self.stand_in.is_none()
    }

    /// Whether it has been looked up only once.
    pub fn is_new(&self) -> bool {
        self.lookups == 1
    }

    pub fn is_busy(&self) -> bool {
        !self.files.is_empty()
            || self.passthrough.is_some()
            || self.occupants.as_ref().is_some_and(|it| Arc::strong_count(it) > 1)
    }

    /// Records attributes that the kernel is about to be told.
    pub fn tell(&mut self, attr: &FileAttr) {
        self.attr = FileAttr { ino: self.attr.ino, ..*attr };
    }

    /// Whether the file changed past the mount. If so, the caller must drop the kernel's cache.
    pub fn take_outdated(&mut self, now: &FileAttr) -> bool {
        self.changing == 0 && self.cached.replace(stamp(now)) != Some(stamp(now))
    }

    pub fn has_wrong_size(&self, now: &FileAttr) -> bool {
        self.changing == 0 && self.passthrough.is_none() && self.attr.size != now.size
    }

    pub fn begin_change(&mut self, before: &FileAttr) {
        if self.changing == 0 {
            self.cached.take_if(|cached| *cached != stamp(before));
        }
        self.changing += 1;
        self.former = None;
    }

    pub fn end_change(&mut self, after: &FileAttr) {
        self.changing -= 1;
        self.directory.iter_mut().for_each(|directory| directory.times.release());
        self.cached = self.cached.and(Some(stamp(after)));
        self.tell(after);
    }
}
