//! Who may use what arrives. A new file gets what a local program's would in the same directory, and
//! a new version what the old one had.

use std::{
    ffi::CString,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::Once,
    time::{Duration, UNIX_EPOCH},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, openat},
    sys::stat::{FileStat, Mode, fchmod, fstat, umask},
    unistd::{Gid, Uid, UnlinkatFlags, close, symlinkat, unlinkat},
};
use relayfile_engine::config::Permissions;
use relayfile_engine::local::Semblance;
use relayfile_state::row::Stamp;

use super::{
    NewMode, Root,
    directory::{coarse_now, stamp},
    linux::{self, ACCESS_ACL, At, DEFAULT_ACL},
};

const DIRECTORY: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// The rules for one mirror.
pub struct Policy {
    asked: Permissions,
    /// Applies where no default ACL does.
    mask: u32,
    /// The group of a mirror whose top is setgid, which passes to everything in it.
    shared_group: Option<u32>,
}

/// What one file is to get.
#[derive(Default, PartialEq)]
pub struct Access {
    pub mode: u32,
    /// Whether the ACL is a directory's default, which `mode` only narrows.
    inherits: bool,
    attributes: Vec<(CString, Vec<u8>)>,
    owner: Owner,
    /// In nanoseconds, if it is not to be now.
    modified: Option<i64>,
}

/// What is missing is left to the kernel.
#[derive(Clone, Copy, Default, PartialEq)]
struct Owner {
    uid: Option<u32>,
    gid: Option<u32>,
    /// A flag named it, so a file that cannot have it must not arrive.
    is_demanded: bool,
}

/// Makes a mirror's own directory, if it is missing, as the mirror's subdirectories are made.
/// Those above it stay this user's, since the state may be kept there.
pub fn make_mirror(dir: &Path, permissions: Permissions) -> io::Result<()> {
    let place = dir.parent().zip(dir.file_name());
    let Some((parent, name)) =
        place.filter(|_| permissions != Permissions::default() && !dir.exists())
    else {
        return std::fs::create_dir_all(dir);
    };
    std::fs::create_dir_all(parent)?;
    let root = Root::at(parent)?;
    Policy::new(&root, permissions)?.make_dirs(&root, name.as_ref()).map(drop)
}

impl Policy {
    pub fn new(root: &Root, asked: Permissions) -> io::Result<Self> {
        let top = fstat(root)?;
        let shared_group = group_passed_on(&top);
        let shared_bits = shared_group.map_or(0, |_| top.st_mode & libc::S_IRWXG);
        Ok(Self {
            asked,
            mask: asked.umask.unwrap_or(process_umask() & !shared_bits),
            shared_group,
        })
    }

    /// The mode, user and group of a new file in a directory that passes nothing on.
    pub fn attributes(&self, mode: NewMode) -> (u32, u32, u32) {
        (
            masked(mode, self.mask),
            self.asked.uid.unwrap_or(Uid::effective().as_raw()),
            self.asked.gid.or(self.shared_group).unwrap_or(Gid::effective().as_raw()),
        )
    }

    pub fn for_new_file(&self, dir: &OwnedFd, mode: NewMode) -> io::Result<Access> {
        let acl = match openat(dir, ".", DIRECTORY, Mode::empty()) {
            Err(Errno::EACCES) => None,
            readable => linux::attribute(readable?, DEFAULT_ACL)?,
        };
        let mask = if acl.is_some() { self.asked.umask.unwrap_or(0) } else { self.mask };
        Ok(Access {
            modified: None,
            mode: masked(mode, mask),
            inherits: acl.is_some(),
            attributes: acl.map(|acl| (ACCESS_ACL.to_owned(), acl)).into_iter().collect(),
            owner: self.owner_in(&fstat(dir)?),
        })
    }

    fn owner_in(&self, dir: &FileStat) -> Owner {
        let Permissions { uid, gid, .. } = self.asked;
        Owner {
            uid,
            gid: gid.or(group_passed_on(dir)).or(self.shared_group),
            is_demanded: uid.or(gid).is_some() && Uid::effective().is_root(),
        }
    }

    /// A handle on the directory, which is made if it is missing.
    pub fn make_dirs(&self, root: &Root, path: &Path) -> io::Result<OwnedFd> {
        // The kernel applies the parent's default ACL, or else the process's mask.
        let mode = Mode::from_bits_truncate(0o777 & !self.asked.umask.unwrap_or(0));
        root.make_dirs_with(path, mode, &|made| {
            // Left as it is, it would pass for finished at the next try.
            self.finish_dir(&root.open(made, DIRECTORY, Mode::empty())?).inspect_err(|_| {
                let parent = root.parent(made);
                parent.and_then(|(dir, name)| unlinkat(dir, name, UnlinkatFlags::RemoveDir)).ok();
            })
        })
    }

    fn finish_dir(&self, dir: &OwnedFd) -> io::Result<()> {
        let found = fstat(dir)?;
        let owner = self.owner_in(&found);
        let inherits = linux::attribute(dir, DEFAULT_ACL)?.is_some();
        let bits = if inherits { found.st_mode & 0o777 } else { 0o777 & !self.mask };
        let setgid = group_passed_on(&found).or(self.shared_group).map_or(0, |_| libc::S_ISGID);
        set_mode(dir, &found, bits | setgid)?;
        owner.give(dir, &found)
    }
}

impl Access {
    /// Set-id bits and capabilities are left out: they would pass to bytes that the service chose.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self {
            attributes: linux::lasting_attributes(&file)?,
            ..Self::owned_like(&fstat(&file)?)
        })
    }

    pub fn owned_like(stat: &FileStat) -> Self {
        let owner = Owner { uid: Some(stat.st_uid), gid: Some(stat.st_gid), is_demanded: false };
        Self { mode: stat.st_mode & 0o777, owner, ..Self::default() }
    }

    pub fn resemble(&mut self, look: &Semblance) {
        let look = match look {
            Semblance::Listed(mtime) => return self.modified = Some(*mtime),
            Semblance::Evicted(look) => look,
        };
        (self.mode, self.inherits, self.modified) = (look.mode & 0o777, false, Some(look.mtime));
        (self.owner.uid, self.owner.gid) = (Some(look.uid), Some(look.gid));
    }

    pub fn private() -> Self {
        Self { mode: 0o600, ..Self::default() }
    }

    /// Creates an empty file for [`Self::fill`], or fails with `EEXIST`.
    pub fn create(&self, (dir, name): At<'_>) -> nix::Result<File> {
        // Setting attributes takes the right to write, and until then the mode alone may allow too much.
        let mode = if self.attributes.is_empty() { self.mode } else { 0o600 };
        // Appending overwrites nothing, should somebody else find the file first.
        let flags =
            OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        openat(dir, name, flags, Mode::from_bits_truncate(mode)).map(File::from)
    }

    /// Finishes the file and closes it: one that is open for writing cannot be run.
    pub fn fill(&self, mut file: File, bytes: &[u8]) -> io::Result<Stamp> {
        file.write_all(bytes)?;
        // It may have inherited one from the directory that it is staged in.
        if linux::attribute(&file, ACCESS_ACL)?.is_some() {
            linux::set_attribute(&file, ACCESS_ACL, None)?;
        }
        for (name, value) in &self.attributes {
            linux::set_attribute(&file, name, Some(value))?;
        }
        // Just before the kernel's clock, so that even a write within the same tick changes the stamp.
        let modified = self.modified.unwrap_or(coarse_now()? - 1);
        file.set_modified(UNIX_EPOCH + Duration::from_nanos(modified.max(0).cast_unsigned()))?;
        let found = fstat(&file)?;
        set_mode(&file, &found, if self.inherits { self.mode & found.st_mode } else { self.mode })?;
        // Last, since a file that is another's may be closed to us.
        self.owner.give(&file, &found)?;
        // A network file system reports a failed write only here.
        close(file)?;
        Ok(stamp(&found))
    }

    pub fn give(&self, file: &File) -> io::Result<()> {
        self.owner.give(file, &fstat(file)?)
    }

    /// Makes a symlink, or fails with `AlreadyExists`.
    pub fn link(&self, (dir, name): At<'_>, target: &Path) -> io::Result<Stamp> {
        symlinkat(target, dir, name)?;
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let link = openat(dir, name, flags, Mode::empty())?;
        let found = fstat(&link)?;
        // Whoever can write here could have swapped in a link to a file that is not theirs.
        if found.st_mode & libc::S_IFMT == libc::S_IFLNK {
            match self.owner.give(&link, &found) {
                // gVisor cannot do it by handle, and a symlink's owner grants nothing.
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => {}
                given => given?,
            }
        }
        Ok(stamp(&found))
    }
}

impl Owner {
    /// Whoever may not give a file away keeps it, in the group if they may.
    fn give(self, file: impl AsFd, found: &FileStat) -> io::Result<()> {
        let uid = self.uid.filter(|uid| *uid != found.st_uid).map(Uid::from);
        let gid = self.gid.filter(|gid| *gid != found.st_gid).map(Gid::from);
        if uid.is_none() && gid.is_none() {
            return Ok(());
        }
        // An id that the user namespace does not map is invalid.
        let refusal = match linux::change_owner(&file, uid, gid) {
            Err(refusal @ (Errno::EPERM | Errno::EINVAL | Errno::EOPNOTSUPP)) => refusal,
            changed => return Ok(changed?),
        };
        let remedy =
            "run as root with CAP_CHOWN, where those ids are mapped and root is not squashed";
        if self.is_demanded {
            let cause = format!("files cannot be given to --uid and --gid ({refusal})");
            let message = format!("{cause}; drop the flags, or {remedy}");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "some files that arrive stay this user's, since their owner or group cannot be set ({refusal}); {remedy}"
            );
        });
        linux::change_owner(&file, None, gid).ok();
        Ok(())
    }
}

/// The service's bits say who else may read and run a file; a mask or an ACL says who may write.
fn masked(mode: NewMode, mask: u32) -> u32 {
    let bits = mode.bits.map_or(0o666, |bits| u32::from(bits) & 0o777);
    if mode.is_exact {
        return bits;
    }
    let writers = if mode.read_only { 0 } else { (bits & 0o222) | ((bits & 0o044) >> 1) };
    ((bits & 0o555) | writers | 0o400) & !mask
}

fn group_passed_on(dir: &FileStat) -> Option<u32> {
    (dir.st_mode & libc::S_ISGID != 0).then_some(dir.st_gid)
}

pub fn set_mode(file: impl AsFd, found: &FileStat, mode: u32) -> nix::Result<()> {
    if found.st_mode & 0o7777 == mode {
        Ok(())
    } else {
        fchmod(file, Mode::from_bits_truncate(mode))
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
