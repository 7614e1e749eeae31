//! Creating, linking and removing.
//!
//! The kernel has looked up every name first, and has checked kinds and permissions against what it
//! found, gaps included.

use fuser::INodeNo;
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags},
    unistd::{UnlinkatFlags, linkat, unlinkat},
};

use super::{Entry, Opened, Tree};
use crate::{
    backing::{Blueprint, Found, Shape, Stat, magic_link},
    call::{Call, Fault, Result},
    nodes::Name,
    protocol::ToEngine,
};

impl Tree {
    pub fn make(&self, at: &Name, blueprint: &Blueprint) -> Result<Entry> {
        self.build(at, blueprint).map(|(entry, _)| entry)
    }

    pub fn create(
        &self,
        at: &Name,
        blueprint: &Blueprint,
        exclusive: bool,
    ) -> Result<(Entry, Opened)> {
        let (entry, made) = match self.build(at, blueprint) {
            // It came after the lookup. The kernel must judge whether the caller may open it.
            Err(Fault::Errno(Errno::EEXIST)) if !exclusive => return Err(Errno::ESTALE.into()),
            built => built?,
        };
        self.with_node(entry.attr.ino, |node| {
            (entry, Opened::new(node, made.file, blueprint.access(), true))
        })
    }

    /// For `O_TMPFILE`. Whether its path may be written is judged when it gets one.
    pub fn create_nameless(&self, dir: INodeNo, blueprint: &Blueprint) -> Result<(Entry, Opened)> {
        if self.is_read_only() {
            return Err(Errno::EROFS.into());
        }
        let _paths = self.paths.read();
        let made = blueprint.build(&self.engine.root, &self.path(dir)?)?;
        let mut nodes = self.nodes.lock();
        let node = nodes.enter_nameless(None, &made.stat);
        Ok((self.entry(node), Opened::new(node, made.file, blueprint.access(), true)))
    }

    pub fn link(&self, call: &Call, ino: INodeNo, at: &Name) -> Result<Entry> {
        self.check_writable(&self.path_at(at)?)?;
        self.check_real(ino)?;
        self.hydrate(call, ino)?;
        self.make_parent(at)?;
        let is_nameless = self.nodes.lock().last_places(ino).is_empty();
        let nameless = self.held(ino)?.filter(|_| is_nameless);
        let file = nameless.map_or_else(|| self.reach(call, ino), Ok)?;
        let _paths = self.paths.read();
        let dir = self.engine.root.dir(&self.path(at.parent)?)?;
        linkat(AT_FDCWD, &magic_link(&file), dir, &*at.name, AtFlags::AT_SYMLINK_FOLLOW)?;
        let stat = Stat::of(&file)?;
        self.nodes.lock().touch(at.parent);
        Ok(self.entry(self.nodes.lock().enter_as(Some(ino), at, &stat)))
    }

    pub fn unlink(&self, call: &Call, at: &Name) -> Result<()> {
        self.check_writable(&self.path_at(at)?)?;
        self.check_real_at(at)?;
        let discarded = self.discard(call, at)?;
        if discarded != Some(true) {
            match self.remove(at, UnlinkatFlags::NoRemoveDir) {
                // An engine has dropped the gap, and died before it could say so.
                Err(Fault::Errno(Errno::ENOENT)) if discarded.is_some() => {}
                removed => return removed,
            }
        }
        self.nodes.lock().remove(at);
        Ok(())
    }

    pub fn remove_dir(&self, call: &Call, at: &Name) -> Result<()> {
        self.check_real_at(at)?;
        self.check_no_gaps(call, at)?;
        self.remove(at, UnlinkatFlags::RemoveDir)
    }

    /// Refuses a directory that has gaps. Whether it has files, the disk will say.
    pub(super) fn check_no_gaps(&self, call: &Call, at: &Name) -> Result<()> {
        match self.directory_at(at) {
            Some(dir) if !self.gaps(call, dir)?.is_empty() => Err(Errno::ENOTEMPTY.into()),
            _ => Ok(()),
        }
    }

    fn build(&self, at: &Name, blueprint: &Blueprint) -> Result<(Entry, Found)> {
        self.make_parent(at)?;
        let _paths = self.paths.read();
        let path = self.path_at(at)?;
        // The service has no directories, and a token may be allowed paths below this one.
        if !matches!(blueprint.shape, Shape::Directory) || self.is_read_only() {
            self.check_writable(&path)?;
        }
        let mut made = blueprint.build(&self.engine.root, &path)?;
        // Once it is evicted, the disk gives its own number to another file.
        if let Some(path) = self.lazy_path(&path) {
            self.recall(&path, &mut made.stat);
        }
        self.nodes.lock().touch(at.parent);
        Ok((self.entry(self.nodes.lock().enter_as(None, at, &made.stat)), made))
    }

    pub(super) fn remove(&self, at: &Name, kind: UnlinkatFlags) -> Result<()> {
        let _paths = self.paths.read();
        unlinkat(self.engine.root.dir(&self.path(at.parent)?)?, &*at.name, kind)?;
        self.note_removal(at);
        self.nodes.lock().remove(at);
        Ok(())
    }

    /// If the name was a gap, whether the engine has dropped that.
    fn discard(&self, call: &Call, at: &Name) -> Result<Option<bool>> {
        let Some(ino) = self.nodes.lock().child(at) else { return Ok(None) };
        self.occupy(call, ino);
        self.unfetched(ino)?.map(|path| self.change_gap(call, path, ToEngine::Discard)).transpose()
    }
}
