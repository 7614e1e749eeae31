//! What a directory's kernel and file system can do, found by trying.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag},
    unistd::{fsync, linkat},
};
use relayfile_engine::config::Permissions;
use relayfile_state::RelPath;

use super::{
    Root, Watcher,
    access::Access,
    linux::{self, At, Writers},
    moves::{open, remove},
    staging::Staging,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Abilities {
    /// Two names can be swapped in one step.
    pub exchange: bool,
    /// A rename can refuse a name that is taken, and refuses no other.
    pub no_replace: bool,
    /// A hard link, which never overwrites either, can stand in for that.
    pub links: bool,
    /// A lease tells whether a file has a writer.
    pub leases: bool,
}

/// All that `doctor` shows. A mirror finds out the rest as it goes, since that takes longer.
#[derive(Debug)]
pub struct Platform {
    pub abilities: Abilities,
    /// Every process that could write here shows in `/proc`.
    pub sees_writers: bool,
    pub watches: bool,
    pub flushes_files: bool,
    pub flushes_at_once: bool,
}

impl Platform {
    /// Leaves `.relay/` behind in `scratch`. Fails where a mirror would refuse to start.
    pub fn examine(scratch: &Path, permissions: Permissions) -> io::Result<Self> {
        let dir = OwnedFd::from(File::open(scratch)?);
        let root = Root::new(dir.as_fd())?;
        Ok(Self {
            abilities: Staging::new(root.clone(), permissions)?.abilities()?,
            sees_writers: Writers::can_rule_out(&root),
            watches: Watcher::start(drop).is_ok_and(|it| it.add(&dir, &RelPath::root()).is_ok()),
            flushes_files: works(fsync(&dir))?,
            flushes_at_once: root.flush_all()?,
        })
    }
}

impl Root {
    /// Flushes the whole file system. Returns false where that cannot be asked for.
    pub fn flush_all(&self) -> nix::Result<bool> {
        match linux::flush_file_system(self) {
            Err(Errno::ENOSYS | Errno::EINVAL | Errno::EPERM | Errno::EOPNOTSUPP) => Ok(false),
            flushed => flushed.map(|()| true),
        }
    }
}

impl Abilities {
    /// Tries each on files in `dir` whose names start with `stem`. Fails if no file can be made with `access`.
    pub(super) fn probe(dir: &OwnedFd, stem: &str, access: &Access) -> io::Result<Self> {
        let names = ["a", "b", "c"].map(|letter| format!("{stem}-{letter}"));
        let places = names.each_ref().map(|name| (dir, name.as_str()));
        let found = Self::try_at(places, access);
        let removed = places.into_iter().try_for_each(remove);
        found.and_then(|found| Ok(removed.map(|()| found)?))
    }

    fn try_at([a, b, c]: [At<'_>; 3], access: &Access) -> io::Result<Self> {
        for place in [a, b] {
            access.fill(access.create(place)?, b"")?;
        }
        let file = OwnedFd::from(open(a, OFlag::O_RDONLY)?);
        let leases =
            !linux::leases_come_from_a_server(a.0)? && linux::ask_lease(&file) == Ok(false);
        drop(file);
        let exchange = works(linux::exchange(a, b))?;
        let links = works(linkat(a.0, a.1, c.0, c.1, AtFlags::empty()))?;
        remove(c)?;
        // gVisor's overlay once refused a name that had just been vacated, so there and back.
        let no_replace = linux::rename_unless_taken(a, b) == Err(Errno::EEXIST)
            && works(linux::rename_unless_taken(a, c))?
            && works(linux::rename_unless_taken(c, a))?;
        Ok(Self { exchange, no_replace, links, leases })
    }
}

/// A full or failing disk says nothing of what it can do.
fn works(outcome: nix::Result<()>) -> nix::Result<bool> {
    match outcome {
        Err(error @ (Errno::ENOSPC | Errno::EDQUOT | Errno::EIO | Errno::ENOMEM)) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}
