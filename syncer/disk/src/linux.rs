//! The calls that only Linux has. A sandbox may refuse any of them: [`super::Abilities`] says which.

pub mod mounts;
mod watcher;
mod working_dirs;
mod writers;

use std::{
    ffi::{CStr, CString, OsStr},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag, openat2, renameat2},
    sys::{
        stat::{Mode, fstat},
        statfs::{FsType, NFS_SUPER_MAGIC, TMPFS_MAGIC, fstatfs},
        time::TimeSpec,
    },
    time::{ClockId, clock_gettime},
    unistd::{Gid, Uid, fchownat, setfsuid},
};
use rustix::fs::{FileType, RawDir, XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr};

pub use self::{
    watcher::Watcher,
    working_dirs::WorkingDirs,
    writers::{Writers, shared_maps},
};

pub const ACCESS_ACL: &CStr = c"system.posix_acl_access";
pub const DEFAULT_ACL: &CStr = c"system.posix_acl_default";
const NFS_ACL: &CStr = c"system.nfs4_acl";
/// The kernel's limit on an extended attribute, and on a file's list of them.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
/// As large as libc's.
const LISTING_BYTES: usize = 32 << 10;
/// From `asm-generic/fcntl.h`; the libc crate does not have it for every target.
const F_SETSIG: libc::c_int = 10;
/// NFS, CIFS and SMB2 grant a lease only while the server has granted one too.
const LEASES_FROM_A_SERVER: [FsType; 3] =
    [NFS_SUPER_MAGIC, FsType(0xFF53_4D42), FsType(0xFE53_4D42)];

/// A name in an open directory.
pub type At<'a> = (&'a OwnedFd, &'a str);

/// Opens a path below `dir`, through no symlink and no mount point.
pub fn open_beneath(dir: impl AsFd, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
    let confined = ResolveFlag::RESOLVE_BENEATH
        | ResolveFlag::RESOLVE_NO_XDEV
        | ResolveFlag::RESOLVE_NO_SYMLINKS;
    let mode = if flags.contains(OFlag::O_CREAT) { mode } else { Mode::empty() };
    openat2(dir, path, OpenHow::new().flags(flags).mode(mode).resolve(confined))
}

/// Shows `visit` each name in a directory, and whether it is known to be a directory's. `readdir`
/// would add four system calls to each listing.
pub fn each_name(
    dir: &OwnedFd,
    mut visit: impl FnMut(&OsStr, bool) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
    let mut reader = RawDir::new(dir, &mut buffer);
    while let Some(entry) = reader.next() {
        let entry = match entry {
            // The directory was removed since it was opened.
            Err(rustix::io::Errno::NOENT) => break,
            entry => entry?,
        };
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            visit(name, entry.file_type() == FileType::Directory)?;
        }
    }
    Ok(())
}

pub fn rename_unless_taken(from: At<'_>, to: At<'_>) -> nix::Result<()> {
    renameat2(from.0, from.1, to.0, to.1, RenameFlags::RENAME_NOREPLACE)
}

pub fn exchange(one: At<'_>, other: At<'_>) -> nix::Result<()> {
    renameat2(one.0, one.1, other.0, other.1, RenameFlags::RENAME_EXCHANGE)
}

/// Works on a handle on a symlink too.
pub fn change_owner(file: impl AsFd, uid: Option<Uid>, gid: Option<Gid>) -> nix::Result<()> {
    fchownat(file, "", uid, gid, AtFlags::AT_EMPTY_PATH)
}

pub fn flush_file_system(file: impl AsFd) -> nix::Result<()> {
    nix::unistd::syncfs(file)
}

/// The clock that the kernel stamps files with.
pub fn file_clock() -> nix::Result<TimeSpec> {
    clock_gettime(ClockId::CLOCK_REALTIME_COARSE)
}

/// Whether anybody has `file` open for writing: the kernel refuses a read lease exactly then.
pub fn ask_lease(file: &OwnedFd) -> nix::Result<bool> {
    let lease = || {
        // SAFETY: both calls take a descriptor that we own and an integer; neither touches memory.
        unsafe {
            // Should a writer come before `file` closes, the kernel signals us: SIGIO would kill,
            // and SIGURG is ignored.
            Errno::result(libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG))?;
            Errno::result(libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK))
        }
    };
    let leased = match lease() {
        // Root in a container lacks CAP_LEASE, but this one thread may stand in for the file's owner.
        Err(Errno::EACCES) if Uid::effective().is_root() => {
            let ourselves = setfsuid(fstat(file)?.st_uid.into());
            let leased = lease();
            setfsuid(ourselves);
            leased
        }
        leased => leased,
    };
    match leased {
        Err(Errno::EAGAIN) => Ok(true),
        leased => leased.map(|_| false),
    }
}

/// Whether a refused lease can mean something other than a writer.
pub fn leases_come_from_a_server(dir: &OwnedFd) -> nix::Result<bool> {
    Ok(LEASES_FROM_A_SERVER.contains(&fstatfs(dir)?.filesystem_type()))
}

/// Whether a store to a shared map may move no time: on tmpfs, and under gVisor, which is known by
/// having no leases where there is no server to refuse them.
pub fn hides_stores(dir: impl AsFd, has_leases: bool) -> nix::Result<bool> {
    let kind = fstatfs(&dir)?.filesystem_type();
    Ok(kind == TMPFS_MAGIC || !(has_leases || LEASES_FROM_A_SERVER.contains(&kind)))
}

/// An extended attribute; nothing, if the file or its file system lacks it.
pub fn attribute(file: impl AsFd, name: &CStr) -> io::Result<Option<Vec<u8>>> {
    read_attributes(|buffer| fgetxattr(&file, name, buffer))
}

/// The extended attributes that belong to the path and not to the bytes: the user's, and then the
/// ACL, which may forbid setting the others.
pub fn lasting_attributes(file: impl AsFd) -> io::Result<Vec<(CString, Vec<u8>)>> {
    let list = read_attributes(|buffer| flistxattr(&file, buffer))?.unwrap_or_default();
    let names = list.split_inclusive(|byte| *byte == 0).flat_map(CStr::from_bytes_with_nul);
    let users = names.clone().filter(|name| name.to_bytes().starts_with(b"user."));
    let mut attributes = Vec::new();
    for name in users.chain(names.filter(|name| [ACCESS_ACL, NFS_ACL].contains(name))) {
        attributes.extend(attribute(&file, name)?.map(|value| (name.to_owned(), value)));
    }
    Ok(attributes)
}

/// Without a value, removes it.
pub fn set_attribute(file: impl AsFd, name: &CStr, value: Option<&[u8]>) -> io::Result<()> {
    Ok(match value {
        Some(value) => fsetxattr(file, name, value, XattrFlags::empty()),
        None => fremovexattr(file, name),
    }?)
}

/// The kernel clears as much memory as it is offered, so a little is tried first.
fn read_attributes(
    read: impl Fn(&mut [u8]) -> rustix::io::Result<usize>,
) -> io::Result<Option<Vec<u8>>> {
    use rustix::io::Errno;
    let read_up_to = |limit| {
        let mut buffer = vec![0; limit];
        read(&mut buffer).map(|size| buffer[..size].to_vec())
    };
    let whole = match read_up_to(256) {
        Err(Errno::RANGE) => read_up_to(MAX_ATTRIBUTE_BYTES),
        whole => whole,
    };
    match whole {
        Err(Errno::NODATA | Errno::NOTSUP | Errno::NOSYS) => Ok(None),
        whole => Ok(Some(whole?)),
    }
}

/// Linux reports a failed write to the disk only once, and goes on showing the bytes from memory. After
/// this, a read shows what the disk has.
pub fn forget_cached(file: &OwnedFd) -> nix::Result<()> {
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)
}
