//! Lazy files that come and go beneath the mount, without its users being able to tell.
//!
//! A file is evicted only while nobody has it open and no call is busy with it, or is listing or
//! renaming in its directory.
//! Its node then is a gap again, with the attributes that it had.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use fuser::{FileAttr, FileType, INodeNo};
use relayfile_state::{Hash, RelPath, coverage::Look};
use relayfile_syncer::request::Gap;

use super::{Tree, xattrs};
use crate::{
    backing,
    backing::Stat,
    call::Call,
    nodes::{Name, Node},
    protocol::ToEngine,
    removals::Cause,
};

/// Lazy files are numbered from here by their paths, so that a fetch, an eviction or a remount changes
/// no number. It is above the spare numbers, and all stay exact in a JavaScript number.
const FIRST_LAZY_NUMBER: u64 = 1 << 52;

impl Tree {
    /// Keeps the node's file, or the files of a directory, from being evicted until the call has ended.
    pub(super) fn occupy(&self, call: &Call, ino: INodeNo) {
        if self.engine.rules().scope.coverage().cache_max_bytes.is_some() {
            // An eviction that is under way ends first.
            let _paths = self.paths.read();
            if let Some(node) = self.nodes.lock().get(ino) {
                call.hold(Arc::clone(node.occupants.get_or_insert_default()));
            }
        }
    }

    /// Tells the engine of an open, if the file is lazy.
    pub(super) fn note_open(&self, ino: INodeNo) {
        let path =
            self.engine.rules().scope.has_lazy().then(|| self.nodes.lock().path(ino)).flatten();
        if let Some(path) = path.and_then(|path| self.lazy_path(&path)) {
            self.engine.tell(ToEngine::Opened(path));
        }
    }

    pub(super) fn lazy_path(&self, path: &Path) -> Option<RelPath> {
        let scope = &self.engine.rules().scope;
        scope.has_lazy().then(|| RelPath::from_path(path).ok())?.filter(|path| scope.is_lazy(path))
    }

    /// Gives what was found at a lazy path its lasting number, and a gap the attributes that it had as a
    /// file. Returns how that looked, unless it has changed since.
    pub(super) fn recall(&self, path: &RelPath, stat: &mut Stat) -> Option<Look> {
        if stat.attr.kind != FileType::RegularFile {
            return None;
        }
        let by_path =
            Hash::of(path.as_str()).0[..7].iter().fold(0, |sum, &it| sum << 8 | u64::from(it));
        stat.attr.ino = INodeNo(FIRST_LAZY_NUMBER + by_path % FIRST_LAZY_NUMBER);
        let evicted_file = self.engine.evicted_file(path)?;
        let (look, attr) = (evicted_file.look, &mut stat.attr);
        if stat.identity.is_none() {
            (attr.mtime, attr.ctime) = (time(look.mtime), time(look.ctime));
        }
        evicted_file.hash?;
        attr.ino = INodeNo(look.inode);
        if stat.identity.is_none() {
            (attr.size, attr.blocks) = (look.size, look.size.div_ceil(512));
            (attr.perm, attr.uid, attr.gid) = (look.mode as u16, look.uid, look.gid);
        }
        Some(look)
    }

    /// A user has taken the name from its file or directory. Call it under the lock on paths.
    pub(super) fn note_removal(&self, at: &Name) {
        if self.engine.rules().scope.coverage().cache_max_bytes.is_some()
            && let Some(path) =
                self.path_at(at).ok().and_then(|path| RelPath::from_path(&path).ok())
        {
            self.engine.note_removal(path, Cause::User);
        }
    }

    /// As [`relayfile_syncer::Mount::has_removed`].
    pub fn has_removed(&self, path: &RelPath) -> bool {
        // A file that was missing before this was asked has been noted once the lock is ours.
        let _paths = self.paths.write();
        self.engine.has_removed(path)
    }

    /// As [`relayfile_syncer::Mount::evict`].
    pub fn evict(&self, path: &RelPath, remove: impl FnOnce(Look) -> bool) -> bool {
        let _paths = self.paths.write();
        let Ok(Some(found)) = backing::find(&self.engine.root, path.as_path()) else {
            return false;
        };
        let mut stat = found.stat;
        let former = self.recall(path, &mut stat);
        // Another name, or a bit or attribute that a fetch would not bring back, would be lost with it.
        let has_xattrs = !xattrs::names(&found.file).is_ok_and(|names| names.is_empty());
        if stat.attr.nlink > 1 || stat.attr.perm > 0o777 || has_xattrs {
            return false;
        }
        let (dir, ino, former) = {
            let mut nodes = self.nodes.lock();
            let step = |dir, name| nodes.child(&Name::new(dir, name));
            let dir = path.parent().as_path().iter().try_fold(INodeNo::ROOT, step);
            let ino = dir.and_then(|dir| nodes.child(&Name::new(dir, path.name().as_ref())));
            let ino = ino.filter(|&ino| nodes.claim(ino, &stat)).or_else(|| nodes.of_file(&stat));
            if [dir, ino]
                .into_iter()
                .flatten()
                .any(|it| nodes.get(it).is_some_and(|it| it.is_busy()))
            {
                return false;
            }
            (
                dir,
                ino,
                ino.and_then(|ino| nodes.get(ino))
                    .map_or(former, |node| node.former.as_deref().copied()),
            )
        };
        let attr = as_formerly(
            FileAttr { ino: ino.unwrap_or(stat.attr.ino), ..stat.attr },
            former.as_ref(),
        );
        let look = look_of(&attr);
        self.engine.note_removal(path.clone(), Cause::Eviction);
        if !remove(look) {
            return false;
        }
        self.evictions.fetch_add(1, Ordering::Release);
        let mut nodes = self.nodes.lock();
        ino.into_iter().for_each(|ino| nodes.vacate(ino, &attr, look));
        // The listing that a reader is part-way through has it as a file.
        if let Some(reading) = dir.and_then(|dir| nodes.directory(dir)?.reading.as_mut()) {
            let Look { size, mode, uid, gid, .. } = look;
            let gap = Gap { name: path.name().into(), size, symlink: false, mode, uid, gid };
            reading.evicted.insert(path.name().into(), gap);
        }
        true
    }
}

/// The node's attributes, as its users are to see them.
pub fn shown(node: &Node) -> FileAttr {
    as_formerly(node.attr, node.former.as_deref())
}

/// A file that was fetched again has got back everything but its ctime.
fn as_formerly(attr: FileAttr, former: Option<&Look>) -> FileAttr {
    let is_as =
        |look: &&Look| Look { inode: look.inode, ctime: look.ctime, ..look_of(&attr) } == **look;
    former.filter(is_as).map_or(attr, |look| FileAttr { ctime: time(look.ctime), ..attr })
}

fn look_of(attr: &FileAttr) -> Look {
    let nanoseconds = |time: SystemTime| {
        time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_nanos().try_into().unwrap_or(i64::MAX))
    };
    let FileAttr { ino, size, perm, uid, gid, mtime, ctime, .. } = *attr;
    let (mtime, ctime) = (nanoseconds(mtime), nanoseconds(ctime));
    Look { inode: ino.0, size, mode: perm.into(), uid, gid, mtime, ctime }
}

fn time(nanoseconds: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(nanoseconds.max(0).cast_unsigned())
}
