//! The one way to reach a path in the mirror.
//!
//! Everything is opened relative to a descriptor taken before any mount, follows no symlink and
//! crosses no mount point. So nothing can lead outside, or back into our own FUSE mount.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Component, Path},
    sync::Arc,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag, openat},
    sys::stat::{FileStat, Mode, fstat, fstatat, mkdirat},
};
use relayfile_state::RelPath;

use super::linux::open_beneath;

#[derive(Debug, Clone)]
pub struct Root {
    dir: Arc<OwnedFd>,
    device: u64,
    /// Kernels before 5.6, gVisor and some seccomp profiles lack it.
    has_openat2: bool,
}

impl Root {
    pub fn new(dir: BorrowedFd<'_>) -> io::Result<Self> {
        // A new open file, not a duplicate: it must not keep the directory's lock alive.
        let dir = openat(
            dir,
            ".",
            OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        let has_openat2 =
            open_beneath(&dir, ".".as_ref(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
                .is_ok();
        Ok(Self { device: fstat(&dir)?.st_dev, dir: Arc::new(dir), has_openat2 })
    }

    /// Of whatever shows at `dir`, which may be a FUSE mount.
    pub fn at(dir: impl AsRef<Path>) -> io::Result<Self> {
        Self::new(File::open(dir)?.as_fd())
    }

    /// Opens `path`, which is relative; the empty path is the mirror. A symlink on the way is
    /// `ELOOP`, as is one at the end unless `flags` has `O_PATH`, which opens the link itself.
    pub fn open(&self, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        if self.has_openat2 {
            open_beneath(self, path, flags, mode)
        } else {
            self.walk(path, flags, mode)
        }
    }

    /// Without `O_NONBLOCK`, a FIFO swapped in for the file would hang the open.
    pub fn open_to_read(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.open(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY, Mode::empty())
    }

    /// A handle on a directory, for the `*at` calls. A file on the way is `ENOTDIR`, a symlink `ELOOP`.
    pub fn dir(&self, path: &Path) -> nix::Result<OwnedFd> {
        // With the final dot, a symlink in last place is refused like any other.
        self.open(&path.join("."), OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())
    }

    /// The directory that holds `path`, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> nix::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Ok((self.dir(parent)?, name))
    }

    /// Like [`Root::dir`], but makes what is missing. `made` hears of each new directory.
    pub(crate) fn make_dirs_with<E: From<Errno>>(
        &self,
        path: &Path,
        mode: Mode,
        made: &impl Fn(&Path) -> Result<(), E>,
    ) -> Result<OwnedFd, E> {
        let (parent, name) = match (self.dir(path), path.parent().zip(path.file_name())) {
            (Err(Errno::ENOENT), Some(place)) => place,
            (opened, _) => return Ok(opened?),
        };
        match mkdirat(self.make_dirs_with(parent, mode, made)?, name, mode) {
            Err(Errno::EEXIST) => {}
            outcome => outcome.map_err(E::from).and_then(|()| made(path))?,
        }
        Ok(self.dir(path)?)
    }

    /// Describes a symlink itself, not its target.
    pub fn stat(&self, path: &Path) -> nix::Result<FileStat> {
        fstat(self.open(path, OFlag::O_PATH, Mode::empty())?)
    }

    /// Whether nothing has the name.
    pub fn lacks(&self, path: &RelPath) -> bool {
        self.stat(path.as_path()).err() == Some(Errno::ENOENT)
    }

    /// What `openat2` does, one component at a time.
    fn walk(&self, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
        let mut names = Vec::new();
        for component in path.components() {
            match component {
                Component::Normal(name) => names.push(name),
                Component::CurDir => {}
                _ => return Err(Errno::EXDEV),
            }
        }
        // gVisor follows a symlink despite `O_NOFOLLOW` if a directory is opened to be read, so a
        // directory is reached like those on the way.
        let last = if flags.contains(OFlag::O_DIRECTORY) { None } else { names.pop() };
        let mut dir: Option<OwnedFd> = None;
        for name in names {
            let step = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            let at = dir.as_ref().map_or(self.as_fd(), AsFd::as_fd);
            dir = Some(match self.step(at, name, step, Mode::empty()) {
                Err(Errno::ENOTDIR) if is_symlink(at, name) => Err(Errno::ELOOP),
                opened => opened,
            }?);
        }
        self.step(
            dir.as_ref().map_or(self.as_fd(), AsFd::as_fd),
            last.unwrap_or(".".as_ref()),
            flags,
            mode,
        )
    }

    fn step(
        &self,
        at: BorrowedFd<'_>,
        name: &OsStr,
        flags: OFlag,
        mode: Mode,
    ) -> nix::Result<OwnedFd> {
        let opened = openat(at, name, flags, mode)?;
        let stat = fstat(&opened)?;
        // Only directories are judged: on overlayfs, files report the device of their layer.
        let elsewhere = stat.st_mode & libc::S_IFMT == libc::S_IFDIR && stat.st_dev != self.device;
        if elsewhere { Err(Errno::EXDEV) } else { Ok(opened) }
    }
}

fn is_symlink(at: BorrowedFd<'_>, name: &OsStr) -> bool {
    fstatat(at, name, AtFlags::AT_SYMLINK_NOFOLLOW)
        .is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFLNK)
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn nothing_leads_outside_with_or_without_openat2() {
        let home = tempfile::tempdir().unwrap();
        let mirror = home.path().join("mirror");
        fs::create_dir_all(mirror.join("dir")).unwrap();
        fs::write(home.path().join("secret"), "").unwrap();
        fs::write(mirror.join("dir/file"), "").unwrap();
        std::os::unix::fs::symlink("..", mirror.join("up")).unwrap();
        let native = Root::at(&mirror).unwrap();
        for root in [Root { has_openat2: false, ..native.clone() }, native] {
            let open = |path: &str| root.open(path.as_ref(), OFlag::O_RDONLY, Mode::empty()).err();
            assert_eq!(open("dir/file"), None);
            assert_eq!(open(""), None);
            assert_eq!(open("../secret"), Some(Errno::EXDEV));
            assert_eq!(open("up/secret"), Some(Errno::ELOOP));
            assert_eq!(open("up"), Some(Errno::ELOOP));
            assert_eq!(root.dir("up".as_ref()).err(), Some(Errno::ELOOP));
            assert_eq!(root.dir("dir/file".as_ref()).err(), Some(Errno::ENOTDIR));
            assert!(root.dir("".as_ref()).is_ok());
            assert_eq!(root.stat("up".as_ref()).unwrap().st_mode & libc::S_IFMT, libc::S_IFLNK);
        }
    }
}
