//! Giving a file a name without overwriting anything, by the best means that the directory has.
//!
//! Only this process makes names in `.relay/`. Any other name may be taken by a save at any moment,
//! so it is never renamed over and never unlinked.

mod recovery;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag, openat, readlinkat, renameat},
    sys::stat::{FileStat, Mode, fstat, fstatat},
    unistd::{Gid, Uid, UnlinkatFlags, linkat, unlinkat},
};
use relayfile_state::{Hash, RELAY_DIR};

use self::recovery::Plan;
use super::{
    Abilities, Node,
    access::Access,
    directory::node,
    linux::{self, At},
};

/// A path in the mirror, with its directory open.
pub struct Place<'a> {
    pub dir: OwnedFd,
    pub path: &'a str,
}

pub struct Moves {
    pub temporary: OwnedFd,
    pub abilities: Abilities,
}

impl Place<'_> {
    pub fn at(&self) -> At<'_> {
        (&self.dir, split(self.path).1)
    }

    fn is_ours(&self) -> bool {
        Path::new(self.path).starts_with(RELAY_DIR)
    }
}

impl Moves {
    /// Moves the staged file to a free name.
    pub fn create(&self, staged: &str, to: &Place<'_>) -> io::Result<()> {
        if to.is_ours() {
            Ok(rename_among_ours((&self.temporary, staged), to.at())?)
        } else if self.must_copy() {
            self.with_plan(staged, Plan::new(to, None), || self.claim(staged, to))
        } else {
            self.claim(staged, to)
        }
    }

    /// Puts the staged file at `to`, and what was there at `displaced` in the temporary directory.
    pub fn exchange(&self, staged: &str, to: &Place<'_>, displaced: &str) -> io::Result<()> {
        let aside = (&self.temporary, displaced);
        if self.abilities.exchange {
            // Under its final name first, so that a crash leaves the old file where recovery looks.
            rename_among_ours((&self.temporary, staged), aside)?;
            return Ok(
                linux::exchange(aside, to.at()).or_else(|error| remove(aside).and(Err(error)))?
            );
        }
        // The path is empty for a moment. Renaming over it instead could overwrite a save.
        self.with_plan(staged, Plan::new(to, Some(displaced)), || {
            rename_among_ours(to.at(), aside)?;
            self.claim(staged, to).inspect_err(|_| {
                // If it cannot go back, the caller finds it displaced.
                if !self.must_copy() {
                    self.claim(displaced, to).ok();
                }
            })
        })
    }

    /// `is_free` says whether the file is known to have no writer.
    pub fn rename(
        &self,
        from: &Place<'_>,
        to: &Place<'_>,
        is_free: impl FnOnce() -> bool,
    ) -> io::Result<()> {
        if self.abilities.no_replace {
            return Ok(linux::rename_unless_taken(from.at(), to.at())?);
        }
        let found = look(from.at())?.ok_or(Errno::ENOENT)?;
        // A directory cannot be renamed over anything that holds bytes.
        if to.is_ours() || node(&found) == Node::Dir {
            return Ok(rename_among_ours(from.at(), to.at())?);
        }
        if self.must_copy() && !is_free() {
            let reason = format!(
                "{} may be open for writing, and this file system can only copy it; close it, or move it by hand",
                from.path
            );
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, reason));
        }
        self.duplicate(from.at(), to)?;
        self.withdraw(from, &found)
    }

    fn must_copy(&self) -> bool {
        !self.abilities.no_replace && !self.abilities.links
    }

    /// Moves a file out of the temporary directory, or fails with `AlreadyExists`.
    fn claim(&self, name: &str, to: &Place<'_>) -> io::Result<()> {
        let from = (&self.temporary, name);
        if self.abilities.no_replace {
            return Ok(linux::rename_unless_taken(from, to.at())?);
        }
        self.duplicate(from, to)?;
        Ok(remove(from)?)
    }

    /// A link, or else a copy, which a reader can see half written.
    fn duplicate(&self, from: At<'_>, to: &Place<'_>) -> io::Result<()> {
        if self.abilities.links {
            return link(from, to.at());
        }
        let source = match open(from, OFlag::O_RDONLY) {
            Err(Errno::ELOOP) => {
                let access = Access::owned_like(&look(from)?.ok_or(Errno::ENOENT)?);
                return access.link(to.at(), readlinkat(from.0, from.1)?.as_ref()).map(drop);
            }
            source => source?,
        };
        let (access, bytes) = (Access::of(&source)?, read(&source)?);
        let copy = access.create(to.at())?;
        let made = fstat(&copy)?;
        // Half a file must not pass for an edit.
        access
            .fill(copy, &bytes)
            .map(drop)
            .or_else(|error| self.withdraw(to, &made).and(Err(error)))
    }

    /// Removes `file` from its place. Whatever has taken the name instead stays there.
    fn withdraw(&self, from: &Place<'_>, file: &FileStat) -> io::Result<()> {
        let name = name_to_keep(from.path);
        let aside = (&self.temporary, name.as_str());
        match rename_among_ours(from.at(), aside) {
            Err(Errno::ENOENT) => return Ok(()),
            moved => moved?,
        }
        if look(aside)?.is_some_and(|moved| moved.st_ino != file.st_ino) {
            return self.claim(&name, from);
        }
        Ok(remove(aside)?)
    }
}

fn link(from: At<'_>, to: At<'_>) -> io::Result<()> {
    let before = look(from)?.ok_or(Errno::ENOENT)?;
    linkat(from.0, from.1, to.0, to.1, AtFlags::empty())?;
    // gVisor's overlay gives a file to whoever links it. The name may be a save's again by now.
    if before.st_uid != Uid::effective().as_raw() || before.st_gid != Gid::effective().as_raw() {
        let linked = open(to, OFlag::O_RDONLY).ok();
        if let Some(file) =
            linked.filter(|file| fstat(file).is_ok_and(|it| it.st_ino == before.st_ino))
        {
            Access::owned_like(&before).give(&file)?;
        }
    }
    Ok(())
}

/// A displaced file's name that vouches for no bytes, so that a start makes it a conflict copy.
fn name_to_keep(path: &str) -> String {
    format!("{}...{:x}", Hash::of(path).short(), fastrand::u32(..))
}

/// For a name that nobody else can take between the look and the rename.
fn rename_among_ours(from: At<'_>, to: At<'_>) -> nix::Result<()> {
    match look(to)? {
        Some(_) => Err(Errno::EEXIST),
        None => renameat(from.0, from.1, to.0, to.1),
    }
}

pub fn look((dir, name): At<'_>) -> nix::Result<Option<FileStat>> {
    match fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
        Err(Errno::ENOENT) => Ok(None),
        found => found.map(Some),
    }
}

/// Without `O_NONBLOCK`, a FIFO swapped in for the file would hang the open.
pub fn open((dir, name): At<'_>, access: OFlag) -> nix::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    openat(dir, name, access | flags, Mode::empty()).map(File::from)
}

/// No more than a file of the service's can hold.
fn read(file: &File) -> io::Result<Vec<u8>> {
    const MAX_BYTES: u64 = 256 << 20;
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES).read_to_end(&mut bytes)? as u64 == MAX_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Only for a name of our own.
pub fn remove((dir, name): At<'_>) -> nix::Result<()> {
    match unlinkat(dir, name, UnlinkatFlags::NoRemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        removed => removed,
    }
}

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
