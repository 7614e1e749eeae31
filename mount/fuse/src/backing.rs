//! System calls on the backing directory, which is reached through [`Root`] alone.
//!
//! A file is first found, as a descriptor, and checked; whatever is then done goes through that
//! descriptor. So no swap of names in between can redirect it.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, IoSlice},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, MetadataExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use fuser::{FileAttr, FileType, Owner, TimeOrNow};
use nix::{
    dir::Dir,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, OFlag, open, openat},
    sys::{
        stat::{Mode, SFlag, UtimensatFlags, fstat, mkdirat, mknodat, utimensat},
        time::TimeSpec,
    },
    unistd::{fchownat, geteuid, symlinkat, truncate},
};
use relayfile_syncer::local::Root;

/// Tells backing files apart. Inode numbers are reused, so the time of birth counts too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    device: u64,
    inode: u64,
    born: SystemTime,
    kind: FileType,
}

#[derive(Debug, Clone, Copy)]
pub struct Stat {
    /// Nothing, for a gap.
    pub identity: Option<Identity>,
    pub attr: FileAttr,
}

impl Stat {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let attr = FileAttr::try_from(&metadata)?;
        let identity = Identity {
            device: metadata.dev(),
            inode: metadata.ino(),
            born: attr.crtime,
            kind: attr.kind,
        };
        Ok(Self { identity: Some(identity), attr })
    }
}

pub struct Found {
    pub file: File,
    pub stat: Stat,
}

impl Found {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        Ok(Self { stat: Stat::of(&file)?, file })
    }
}

pub fn find(root: &Root, path: &Path) -> io::Result<Option<Found>> {
    find_as(root, path, OFlag::O_PATH)
}

pub fn find_as(root: &Root, path: &Path, flags: OFlag) -> io::Result<Option<Found>> {
    match root.open(path, flags, Mode::empty()) {
        // EXDEV is another mount, which ours hides.
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EXDEV) => Ok(None),
        opened => Found::new(opened?).map(Some),
    }
}

/// A path that leads to the very file that `fd` holds, for the calls that take no `O_PATH` descriptor.
pub fn magic_link(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

pub fn reopen(file: &File, access: OFlag) -> io::Result<File> {
    Ok(open(&magic_link(file), access | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

pub fn open_dir(root: &Root, path: &Path) -> io::Result<File> {
    Ok(root.open(path, OFlag::O_RDONLY | OFlag::O_DIRECTORY, Mode::empty())?.into())
}

/// The names in a directory, without `.` and `..`.
pub fn names(root: &Root, path: &Path) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::from_fd(open_dir(root, path)?.into())? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    Ok(names)
}

/// Fills `buffer`, unless the file ends first: the kernel takes a short read for the end.
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}

/// Writes at the real end of the file, wherever the kernel believes that to be.
pub fn append(file: &File, data: &[u8], believed_end: u64) -> io::Result<usize> {
    let slice = IoSlice::new(data);
    // SAFETY: `IoSlice` has the layout of `iovec`, and both it and `data` outlive the call.
    let written = unsafe {
        libc::pwritev2(file.as_raw_fd(), (&raw const slice).cast(), 1, 0, libc::RWF_APPEND)
    };
    match Errno::result(written) {
        // Kernels before 4.16, and gVisor.
        Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => file.write_at(data, believed_end),
        written => Ok(written?.cast_unsigned()),
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<TimeOrNow>,
    pub mtime: Option<TimeOrNow>,
    /// Whether the setuid and setgid bits go. The kernel leaves that to us, and root would keep them.
    pub drops_privileges: bool,
}

impl Attributes {
    /// In this order, since a new owner clears setuid bits and a new size sets the times.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        if self.uid.is_some() || self.gid.is_some() {
            fchownat(
                file,
                "",
                self.uid.map(Into::into),
                self.gid.map(Into::into),
                AtFlags::AT_EMPTY_PATH,
            )?;
        }
        if let Some(mode) = self.mode {
            fs::set_permissions(magic_link(file), Permissions::from_mode(mode & 0o7777))?;
        }
        if self.drops_privileges {
            let mode = file.metadata()?.mode();
            if mode & libc::S_IFMT == libc::S_IFREG && without_privileges(mode) != mode {
                let kept = Permissions::from_mode(without_privileges(mode) & 0o7777);
                // A face that may not do this is not privileged either, and its change clears them.
                fs::set_permissions(magic_link(file), kept)
                    .or_else(|error| if geteuid().is_root() { Err(error) } else { Ok(()) })?;
            }
        }
        if let Some(size) = self.size {
            resize(file, size)?;
        }
        if self.atime.is_some() || self.mtime.is_some() {
            let (atime, mtime) = (timespec(self.atime), timespec(self.mtime));
            utimensat(AT_FDCWD, &magic_link(file), &atime, &mtime, UtimensatFlags::FollowSymlink)?;
        }
        Ok(())
    }
}

/// The setgid bit grants nothing on a file that its group may not run, and then stays.
fn without_privileges(mode: u32) -> u32 {
    let setgid = if mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
    mode & !(libc::S_ISUID | setgid)
}

/// A descriptor that is open for writing may resize its file whatever the mode has become.
fn resize(file: &File, size: u64) -> io::Result<()> {
    match file.set_len(size) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EBADF | libc::EINVAL)) => {
            Ok(truncate(&magic_link(file), size.cast_signed())?)
        }
        resized => resized,
    }
}

fn timespec(time: Option<TimeOrNow>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(TimeOrNow::Now) => TimeSpec::UTIME_NOW,
        Some(TimeOrNow::SpecificTime(time)) => {
            let nanos = match time.duration_since(UNIX_EPOCH) {
                Ok(after) => after.as_nanos().cast_signed(),
                Err(before) => -before.duration().as_nanos().cast_signed(),
            };
            // The kernel's own seconds and nanoseconds, so they fit.
            TimeSpec::new(
                nanos.div_euclid(1_000_000_000) as _,
                nanos.rem_euclid(1_000_000_000) as _,
            )
        }
    }
}

#[derive(Debug, Clone)]
pub enum Shape {
    File {
        access: OFlag,
    },
    /// A file with no name, in the directory.
    Nameless {
        flags: OFlag,
    },
    Directory,
    Symlink {
        target: PathBuf,
    },
    /// A FIFO, socket, device or file, as the mode says.
    Node {
        device: u32,
    },
}

/// Something to create.
#[derive(Debug, Clone)]
pub struct Blueprint {
    pub shape: Shape,
    /// The kernel has applied the caller's umask already.
    pub mode: u32,
    pub owner: Owner,
}

impl Blueprint {
    /// How the file is open once it is built.
    pub fn access(&self) -> OFlag {
        match self.shape {
            Shape::File { access: flags } | Shape::Nameless { flags } => flags & OFlag::O_ACCMODE,
            _ => OFlag::O_PATH,
        }
    }

    /// Creates it as its owner would have, whatever this process's ids and umask. A file is open.
    pub fn build(&self, root: &Root, path: &Path) -> io::Result<Found> {
        let (dir, name) = match self.shape {
            Shape::Nameless { .. } => (root.dir(path)?, ".".as_ref()),
            _ => root.parent(path)?,
        };
        let made = Found::new(self.make(&dir, name)?)?;
        let attr = made.stat.attr;
        let is_dir = attr.kind == FileType::Directory;
        if !is_dir && attr.nlink > 1 {
            // Somebody put another file in its place, which must not be given away.
            return Err(Errno::EEXIST.into());
        }
        // A setgid directory hands its group to everything in it, and that bit to its directories.
        let inherits = fstat(&dir)?.st_mode & libc::S_ISGID != 0;
        let inherited_bit = if is_dir && inherits { libc::S_ISGID } else { 0 };
        let mode = (self.mode & 0o7777) | inherited_bit;
        let may_give = geteuid().is_root();
        let corrections = Attributes {
            uid: Some(self.owner.uid).filter(|&uid| may_give && uid != attr.uid),
            gid: Some(self.owner.gid).filter(|&gid| may_give && !inherits && gid != attr.gid),
            mode: Some(mode)
                .filter(|&mode| attr.kind != FileType::Symlink && mode != u32::from(attr.perm)),
            ..Attributes::default()
        };
        corrections.apply(&made.file)?;
        Found::new(made.file.into())
    }

    fn make(&self, dir: &OwnedFd, name: &OsStr) -> nix::Result<OwnedFd> {
        // Never setuid while it is still this process's.
        let mode = Mode::from_bits_truncate(self.mode & 0o1777);
        let flags = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        match &self.shape {
            Shape::File { access } => {
                return openat(dir, name, flags | *access | OFlag::O_CREAT | OFlag::O_EXCL, mode);
            }
            Shape::Nameless { flags: given } => {
                return openat(dir, name, flags | *given | OFlag::O_TMPFILE, mode);
            }
            Shape::Directory => mkdirat(dir, name, mode),
            Shape::Symlink { target } => symlinkat(target, dir, name),
            Shape::Node { device } => {
                mknodat(dir, name, SFlag::from_bits_truncate(self.mode), mode, (*device).into())
            }
        }?;
        openat(dir, name, flags | OFlag::O_PATH, Mode::empty())
    }
}
