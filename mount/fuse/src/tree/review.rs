//! Compares what the kernel has cached with the disk, and makes it drop what differs.
//!
//! Changes made through the mount are reported like any other, and must cost the kernel nothing
//! that it still needs. No notification is sent under a lock, since it can wait for a call.

use std::{collections::HashSet, io, path::PathBuf};

use fuser::{INodeNo, Notifier};
use relayfile_state::RelPath;
use relayfile_syncer::{providers::name_by_id, request::listing_position};

use super::Tree;
use crate::{backing, nodes::Name};

/// What the kernel must drop.
#[derive(Default)]
pub struct Outdated {
    pub inodes: HashSet<INodeNo>,
    pub names: HashSet<Name>,
    /// The directories that it knew, and that were removed past it.
    pub gone_dirs: Vec<PathBuf>,
}

impl Tree {
    pub fn review(&self, changed: &HashSet<RelPath>) -> Outdated {
        // A call that looked before the change has recorded what it saw once this lock is ours.
        drop(self.paths.write());
        let mut outdated = Outdated::default();
        let mut suspects = HashSet::new();
        for path in changed {
            self.follow(path, &mut suspects, &mut outdated);
        }
        // The root stands for changes that the watcher lost, which could be anywhere.
        if changed.contains(&RelPath::root()) {
            let mut nodes = self.nodes.lock();
            nodes.drop_ids();
            suspects.extend(nodes.all_cached_names());
        }
        let mut suspects = Vec::from_iter(suspects);
        while let Some(at) = suspects.pop() {
            suspects.extend(self.review_name(&at, &mut outdated));
        }
        outdated
    }

    /// Walks towards a path as far as the kernel knows the way. Any step may have come or gone with it.
    fn follow(&self, path: &RelPath, suspects: &mut HashSet<Name>, outdated: &mut Outdated) {
        let mut nodes = self.nodes.lock();
        let mut dir = INodeNo::ROOT;
        let mut names = path.as_path().iter().peekable();
        while let Some(name) = names.next() {
            let at = Name::new(dir, name);
            let child = nodes
                .child(&at)
                .filter(|&child| names.peek().is_some() && nodes.directory(child).is_some());
            suspects.insert(at);
            if let Some(directory) = nodes.directory(dir) {
                directory.ids.note(name);
                if child.is_none() {
                    directory.times.note_change(listing_position(name), self.engine.has_gaps());
                }
            }
            // The kernel may take a new record's id for absent.
            let by_id = name.to_str().and_then(name_by_id);
            suspects.extend(by_id.map(|short| Name::new(dir, short.as_ref())));
            let Some(child) = child else { break };
            dir = child;
        }
        nodes.overtake(dir);
        outdated.inodes.insert(dir);
    }

    /// Returns the names that must be reviewed in turn.
    fn review_name(&self, at: &Name, outdated: &mut Outdated) -> Vec<Name> {
        let _paths = self.paths.read();
        let (missed, known) = {
            let mut nodes = self.nodes.lock();
            (nodes.take_miss(at), nodes.child(at).zip(nodes.path_at(at)))
        };
        if missed {
            outdated.names.insert(at.clone());
            outdated.inodes.insert(at.parent);
        }
        let Some((ino, path)) = known else { return Vec::new() };
        let was_gap = self.with_node(ino, |node| node.is_gap()).unwrap_or(true);
        // What cannot be examined is dropped, and the next call meets the error.
        let found = backing::find(&self.engine.root, &path).ok().flatten();
        let mut nodes = self.nodes.lock();
        outdated
            .gone_dirs
            .extend((found.is_none() && nodes.directory(ino).is_some()).then_some(path));
        let Some(stat) = found.map(|found| found.stat).filter(|stat| nodes.claim(ino, stat)) else {
            if !was_gap {
                nodes.touch(at.parent);
                nodes.supersede(ino);
            }
            outdated.names.insert(at.clone());
            outdated.inodes.insert(at.parent);
            // An open file keeps its pages with its version; a directory's are its listing.
            outdated.inodes.extend(nodes.directory(ino).map(|_| ino));
            return Vec::new();
        };
        if nodes.get(ino).is_some_and(|node| node.take_outdated(&stat.attr)) {
            outdated.inodes.insert(ino);
        }
        if nodes.take_replaced(ino, &stat) { nodes.cached_names(ino) } else { Vec::new() }
    }

    /// A map keeps its file open, even after the process has closed its descriptor.
    pub fn has_open_files(&self) -> bool {
        !self.nodes.lock().in_use().is_empty()
    }

    /// Hands the disk what processes have written to shared maps and the kernel still holds.
    pub fn write_back(&self) {
        let open = self.nodes.lock().in_use();
        open.into_iter().for_each(|ino| self.drop_cache(ino));
    }

    /// Waits for calls that hold the directory's lock in the kernel.
    pub fn drop_name(&self, at: &Name) {
        self.notify(|notifier| notifier.inval_entry(at.parent, &at.name));
    }

    /// For a file, waits for its reads and writes in flight.
    pub fn drop_cache(&self, ino: INodeNo) {
        self.notify(|notifier| notifier.inval_inode(ino, 0, 0));
    }

    /// Never waits, so a call may do it before it replies.
    pub(super) fn drop_attributes(&self, ino: INodeNo) {
        self.notify(|notifier| notifier.inval_inode(ino, -1, 0));
    }

    fn notify(&self, send: impl FnOnce(&Notifier) -> io::Result<()>) {
        if let Some(Err(error)) = self.notifier.get().map(send) {
            tracing::debug!(
                "the kernel refused an invalidation, so its cache lasts until the TTL: {error}"
            );
        }
    }
}
