//! How files enter the mirror: written whole under `.relay/tmp`, given their mode and owner, and
//! then renamed into place without overwriting anything.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    time::{Duration, UNIX_EPOCH},
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag, RenameFlags, openat, renameat, renameat2},
    sys::stat::{FileStat, Mode, fchmod, fstat, fstatat, umask},
    unistd::{Gid, Uid, UnlinkatFlags, fchownat, linkat, symlinkat, unlinkat},
};
use relayfile_state::row::Stamp;

use super::{
    NewFile, NewMode, Node, Root, TEMPORARY_DIR,
    directory::{coarse_now, node, stamp},
};
use crate::config::Permissions;

/// One file is staged at a time, so a crash leaves at most this one behind.
const STAGED: &str = "incoming";

pub struct Staging {
    root: Root,
    /// What new files and directories are to get.
    mask: u32,
    owner: Owner,
    setgid: bool,
    /// Whether the kernel gives exactly that unasked, which saves two calls a file.
    by_default: bool,
    temporary: Option<OwnedFd>,
}

type Owner = (Uid, Gid);

impl Staging {
    pub fn new(root: Root, permissions: Permissions) -> io::Result<Self> {
        let top = fstat(&root)?;
        let setgid = top.st_mode & libc::S_ISGID != 0;
        let own_mask = process_umask();
        let shared = if setgid { top.st_mode & libc::S_IRWXG } else { 0 };
        let mask = permissions.umask.unwrap_or(own_mask & !shared);
        let gid = permissions.gid.or(setgid.then_some(top.st_gid));
        let owner = (
            permissions.uid.map_or_else(Uid::effective, Uid::from),
            gid.map_or_else(Gid::effective, Gid::from),
        );
        let by_default = mask == own_mask && permissions.uid.is_none() && gid.is_none();
        Ok(Self { root, mask, owner, setgid, by_default, temporary: None })
    }

    pub fn attributes(&self, mode: NewMode) -> (u32, u32, u32) {
        // The service's bits say who else may read and run a file; the mask says who may write.
        let bits = mode.bits.map_or(0o666, |bits| u32::from(bits) & 0o777);
        let writers = if mode.read_only { 0 } else { (bits & 0o222) | ((bits & 0o044) >> 1) };
        (
            ((bits & 0o555) | writers | 0o400) & !self.mask,
            self.owner.0.as_raw(),
            self.owner.1.as_raw(),
        )
    }

    pub fn create(&mut self, path: &str, file: &NewFile<'_>) -> io::Result<Option<Stamp>> {
        let (parent, name) = split(path);
        let dir = self.make_dirs(parent)?;
        self.with_staged(file, None, |temporary| rename_new(temporary, STAGED, &dir, name))
    }

    pub fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>> {
        let (parent, name) = split(path);
        let (_, displaced) = split(displaced);
        let dir = self.root.dir(parent.as_ref())?;
        let old = fstatat(&dir, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        let old_file = matches!(node(&old), Node::File(_)).then_some(old);
        self.with_staged(file, old_file, |temporary| exchange(temporary, displaced, &dir, name))
    }

    pub fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        let (from_parent, from_name) = split(from);
        let (to_parent, to_name) = split(to);
        let source = self.root.dir(from_parent.as_ref())?;
        Ok(rename_new(&source, from_name, &self.make_dirs(to_parent)?, to_name)?)
    }

    pub fn make_dirs(&self, path: &str) -> nix::Result<OwnedFd> {
        let mode = Mode::from_bits_truncate(0o777 & !self.mask);
        self.root.make_dirs_with(path.as_ref(), mode, &|made| {
            if self.by_default {
                return Ok(());
            }
            let dir = self.root.open(made, OFlag::O_RDONLY | OFlag::O_DIRECTORY, Mode::empty())?;
            give(&dir, self.owner)?;
            fchmod(&dir, if self.setgid { mode | Mode::S_ISGID } else { mode })
        })
    }

    /// Stages `file` in the likeness of `old`, and has `install` move it out of the temporary directory.
    fn with_staged(
        &mut self,
        file: &NewFile<'_>,
        old: Option<FileStat>,
        install: impl FnOnce(&OwnedFd) -> nix::Result<()>,
    ) -> io::Result<Option<Stamp>> {
        // Kept only after a success, so that a directory removed under us is opened afresh.
        let temporary = match self.temporary.take() {
            Some(dir) if fstat(&dir)?.st_nlink > 0 => dir,
            _ => self.open_temporary()?,
        };
        let installed = self.stage(&temporary, file, old).and_then(|staged| {
            let before = stamp(&fstat(&staged)?);
            install(&temporary)?;
            let after = stamp(&fstat(&staged)?);
            // The rename changed only the ctime, unless somebody has written already.
            Ok((Stamp { ctime: before.ctime, ..after } == before).then_some(after))
        });
        match installed {
            Ok(_) => self.temporary = Some(temporary),
            Err(_) => clear(&temporary)?,
        }
        installed
    }

    fn open_temporary(&self) -> nix::Result<OwnedFd> {
        let dir = self.make_dirs(TEMPORARY_DIR)?;
        clear(&dir)?;
        Ok(dir)
    }

    fn stage(
        &self,
        temporary: &OwnedFd,
        new: &NewFile<'_>,
        old: Option<FileStat>,
    ) -> io::Result<OwnedFd> {
        let owner = old.map_or(self.owner, |old| (old.st_uid.into(), old.st_gid.into()));
        let adjust = old.is_some() || !self.by_default;
        if new.symlink {
            symlinkat(OsStr::from_bytes(new.bytes), temporary, STAGED)?;
            let link = openat(
                temporary,
                STAGED,
                OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?;
            // Whoever can write here could have swapped in a link to a file that is not theirs.
            if matches!(node(&fstat(&link)?), Node::Symlink(_)) {
                give(&link, owner)?;
            }
            return Ok(link);
        }
        // Set-id bits are not kept: they would pass to bytes that the service chose.
        let kept = old.filter(|_| new.mode.bits.is_none()).map(|old| old.st_mode & 0o777);
        let mode = Mode::from_bits_truncate(kept.unwrap_or(self.attributes(new.mode).0));
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut file = File::from(openat(temporary, STAGED, flags, mode)?);
        file.write_all(new.bytes)?;
        // Just before the kernel's clock, so that even a write within the same tick changes the stamp.
        file.set_modified(UNIX_EPOCH + Duration::from_nanos((coarse_now()? - 1).cast_unsigned()))?;
        let file = OwnedFd::from(file);
        if adjust {
            fchmod(&file, mode)?;
            give(&file, owner)?;
        }
        Ok(file)
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn clear(temporary: &OwnedFd) -> nix::Result<()> {
    match unlinkat(temporary, STAGED, UnlinkatFlags::NoRemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        removed => removed,
    }
}

/// Only root can give a file away; anyone else keeps it, in the group if they may.
fn give(file: &OwnedFd, (uid, gid): Owner) -> nix::Result<()> {
    let uid = Uid::effective().is_root().then_some(uid);
    match fchownat(file, "", uid, Some(gid), AtFlags::AT_EMPTY_PATH) {
        Err(Errno::EPERM) if uid.is_none() => Ok(()),
        changed => changed,
    }
}

/// Puts the staged file at `name` in `dir`, and what was there at `displaced` in `temporary`.
fn exchange(temporary: &OwnedFd, displaced: &str, dir: &OwnedFd, name: &str) -> nix::Result<()> {
    // Under its final name first, so that a crash leaves the old file where recovery looks.
    rename_new(temporary, STAGED, temporary, displaced)?;
    let Err(error) = renameat2(temporary, displaced, dir, name, RenameFlags::RENAME_EXCHANGE)
    else {
        return Ok(());
    };
    renameat(temporary, displaced, temporary, STAGED)?;
    if !matches!(error, Errno::EINVAL | Errno::ENOSYS) {
        return Err(error);
    }
    // Without the flag, the path is empty for a moment; still nothing is overwritten.
    renameat(dir, name, temporary, displaced)?;
    rename_new(temporary, STAGED, dir, name)
}

/// Network file systems lack the flag, but a link never overwrites either.
fn rename_new(from_dir: &OwnedFd, from: &str, to_dir: &OwnedFd, to: &str) -> nix::Result<()> {
    match renameat2(from_dir, from, to_dir, to, RenameFlags::RENAME_NOREPLACE) {
        Err(Errno::EINVAL | Errno::ENOSYS) => {
            linkat(from_dir, from, to_dir, to, AtFlags::empty())?;
            unlinkat(from_dir, from, UnlinkatFlags::NoRemoveDir)
        }
        renamed => renamed,
    }
}

/// The only way to read the mask is to set it, so it is read once.
fn process_umask() -> u32 {
    static MASK: std::sync::LazyLock<u32> = std::sync::LazyLock::new(|| {
        let mask = umask(Mode::from_bits_truncate(0o022));
        umask(mask);
        mask.bits()
    });
    *MASK
}
