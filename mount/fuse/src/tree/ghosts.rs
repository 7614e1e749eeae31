//! What the announcer is told: which change to repeat, and that a name which is gone is still there.

use std::path::PathBuf;

use fuser::{FileAttr, FileType, INodeNo};
use nix::{errno::Errno, unistd::geteuid};
use relayfile_state::{RELAY_DIR, RelPath, changes::Verb};

use super::{Entry, Tree};
use crate::{announcer::News, backing, backing::Stat, call::Result, nodes::Name};

impl Tree {
    /// What a watcher could be told of a peer's change. The kernel knows each directory that is watched,
    /// so for a new file that is the first name on its way which the kernel does not know.
    pub fn news_of(&self, path: &RelPath, change: Verb) -> Option<(PathBuf, News)> {
        let (mut nodes, mut dir, mut reached) = (self.nodes.lock(), INodeNo::ROOT, PathBuf::new());
        for name in path.parent().as_path() {
            reached.push(name);
            match nodes.child(&Name::new(dir, name)).filter(|&it| nodes.directory(it).is_some()) {
                Some(child) => dir = child,
                None => return (change == Verb::Created).then_some((reached, News::Directory)),
            }
        }
        // What is announced is no gap's arrival.
        if change != Verb::Updated {
            nodes.touch(dir);
        }
        let news = match change {
            Verb::Deleted => News::GoneFile,
            // Making a name that the kernel knows would cut off whoever has it open.
            Verb::Created if nodes.child(&Name::new(dir, path.name().as_ref())).is_none() => {
                News::File
            }
            Verb::Created | Verb::Updated => News::Edit,
        };
        Some((path.as_path().into(), news))
    }

    /// A watch on a file holds its inode, which a peer's change leaves with no name to tell it by. So it
    /// is given one, where nobody watches, and loses that: as on a disk, the watch hears of the loss.
    pub fn news_of_superseded(&self) -> impl Iterator<Item = (PathBuf, News)> {
        let news = |ino| ([RELAY_DIR, "superseded"].iter().collect(), News::Superseded(ino));
        self.nodes.lock().take_superseded().into_iter().map(news)
    }

    /// Counts a lookup of a superseded file, unless the kernel has forgotten it, as it has if nobody watches.
    pub fn alias(&self, ino: INodeNo) -> Result<Entry> {
        let mut nodes = self.nodes.lock();
        let attr = nodes.get(ino).filter(|node| node.is_superseded).ok_or(Errno::ENOENT)?.attr;
        let attr = FileAttr { nlink: attr.nlink.max(1), ..attr };
        nodes.enter_nameless(Some(ino), &Stat { identity: None, attr });
        Ok(Entry { attr, ttl: Default::default() })
    }

    /// Counts a lookup of what the disk has at a name, or else of an entry that nobody may cache.
    /// A directory keeps its node, which is what its watchers hold.
    pub fn ghost(&self, at: &Name, kind: FileType) -> Result<Entry> {
        if let Some(entry) = self.enter(at, None)? {
            return Ok(entry);
        }
        let known = self.directory_at(at).filter(|_| kind == FileType::Directory);
        let blank = FileAttr { kind, perm: 0o700, uid: geteuid().as_raw(), ..self.blank_attr() };
        let mut nodes = self.nodes.lock();
        let known = known.and_then(|ino| Some(nodes.get(ino)?.attr));
        let stat = Stat { identity: None, attr: known.unwrap_or(blank) };
        let attr = nodes.enter_as(known.map(|attr| attr.ino), at, &stat).attr;
        Ok(Entry { attr, ttl: Default::default() })
    }

    /// Refuses if the name has come back.
    pub fn remove_ghost(&self, at: &Name) -> Result<()> {
        let _paths = self.paths.read();
        if backing::find(&self.engine.root, &self.path_at(at)?)?.is_some() {
            return Err(Errno::EBUSY.into());
        }
        self.nodes.lock().remove(at);
        Ok(())
    }
}
