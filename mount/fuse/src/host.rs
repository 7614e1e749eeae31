//! What this machine allows and has mounted. Nothing here needs a running mirror.

use std::{
    env, fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open},
    mount::{MntFlags, umount2},
    sys::{stat::Mode, statvfs::fstatvfs},
};
use relayfile_state::files::if_present;
use relayfile_syncer::local::mounts;

use super::{backing::magic_link, status::Status};

const DEVICE: &str = "/dev/fuse";
const HELPERS: [&str; 2] = ["fusermount3", "fusermount"];
const CAP_SYS_ADMIN: u64 = 1 << 21;
/// In the mount table, our mounts are named by this, the face's pid and a random number.
const SOURCE_PREFIX: &str = "relayfile:";
/// A dead mount answers at once, and a live one in well under this.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error(
        "cannot open {DEVICE}: {0}; load the fuse module, or give the container or this user the device"
    )]
    Device(io::Error),
    #[error("cannot read /proc/self/status: {0}; mount /proc")]
    Proc(io::Error),
    #[error("this process may not mount, nor gain the right to; allow it CAP_SYS_ADMIN")]
    Forbidden,
    #[error(
        "mounting without CAP_SYS_ADMIN needs fusermount3, which is not on PATH; install the fuse3 package"
    )]
    Helper,
}

/// Whether this process can mount, by itself or through the setuid helper.
pub fn probe() -> Result<(), Unavailable> {
    fs::File::options().read(true).write(true).open(DEVICE).map_err(Unavailable::Device)?;
    let status = Status::of("self").map_err(Unavailable::Proc)?;
    if status.bits("CapEff") & CAP_SYS_ADMIN != 0 {
        Ok(())
    } else if status.bits("CapBnd") & CAP_SYS_ADMIN == 0 || status.bits("NoNewPrivs") != 0 {
        Err(Unavailable::Forbidden)
    } else {
        helper().map(drop).ok_or(Unavailable::Helper)
    }
}

fn helper() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/bin".into(), "/sbin".into()]);
    dirs.flat_map(|dir| HELPERS.map(|name| dir.join(name))).find(|file| file.is_file())
}

pub(super) fn new_source() -> String {
    format!("{SOURCE_PREFIX}{}:{:016x}", process::id(), fastrand::u64(..))
}

/// The name of our mount over `dir`, if there is one.
pub(super) fn source_over(dir: &Path) -> io::Result<Option<String>> {
    Ok(Mount::over(dir)?.map(|mount| mount.source))
}

/// For a new thread, which from then on may use only descriptors that it opens itself.
///
/// Any thread of the face that looks into the mount must do this. It cannot be killed while it waits
/// for a reply, so if it shared the descriptor of `/dev/fuse`, SIGKILL would take the threads that
/// answer but leave the connection open, and the mount would hang for ever.
pub(super) fn drop_descriptors() {
    // A kernel before 5.9 refuses this, and the look is then worth its brief risk.
    // SAFETY: `CLOSE_RANGE_UNSHARE` first gives this thread a table of its own, so no other thread
    // loses a descriptor. This one owns none yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Covering {
    Nothing,
    /// A face serves it, with or without an engine.
    Live,
    /// Its face is gone, and it hides the files until it is detached.
    Dead,
}

/// Whether one of our mounts is over `dir`. Blocks for a second at most.
pub fn covering(dir: &Path) -> io::Result<Covering> {
    let Some(mount) = Mount::over(dir)? else { return Ok(Covering::Nothing) };
    let (answer, answered) = mpsc::channel();
    let pid = mount.source.split(':').nth(1).unwrap_or_default().to_owned();
    thread::Builder::new().spawn(move || answer.send(fstatvfs(&mount.root).err()))?;
    let dead = match answered.recv_timeout(ANSWER_WAIT) {
        Ok(error) => matches!(error, Some(Errno::ENOTCONN | Errno::ECONNABORTED)),
        // A face killed amid an invalidation can leave a thread in the kernel, which keeps the
        // connection open with nobody to serve it.
        Err(_) => Status::of(&pid).is_ok_and(|status| status.is_zombie()),
    };
    Ok(if dead { Covering::Dead } else { Covering::Live })
}

/// Removes a dead mount, even one that is in use.
pub fn detach(dir: &Path) -> io::Result<()> {
    let Some(mount) = Mount::over(dir)? else { return Ok(()) };
    // Forcing aborts the connection, which frees whatever still waits on it.
    match umount2(&mount.point, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH) {
        Err(Errno::EPERM) => unmount_with_helper(&mount.point, &["-u", "-z"]),
        detached => Ok(detached?),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Over,
    Busy,
}

/// Removes the mount named `source`, unless some process has a file open or its working directory there.
pub(super) fn unmount_if_idle(dir: &Path, source: &str) -> Use {
    let is_ours = |mount: &Mount| mount.source == source;
    // Our own descriptor would keep it busy.
    let point = Mount::over(dir).ok().flatten().filter(is_ours).map(|mount| mount.point);
    let is_busy = point.is_some_and(|point| match umount2(&point, MntFlags::empty()) {
        Err(Errno::EPERM) => unmount_with_helper(&point, &["-u"]).is_err(),
        unmounted => unmounted == Err(Errno::EBUSY),
    });
    if is_busy { Use::Busy } else { Use::Over }
}

fn unmount_with_helper(point: &Path, flags: &[&str]) -> io::Result<()> {
    let helper = helper().ok_or_else(|| io::Error::other(Unavailable::Helper))?;
    let output = Command::new(helper).args(flags).arg("--").arg(point).output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}

/// One of our mounts, found without asking it anything.
struct Mount {
    root: OwnedFd,
    point: PathBuf,
    source: String,
}

impl Mount {
    fn over(dir: &Path) -> io::Result<Option<Self>> {
        // A trailing dot would make the kernel ask the mount for permission to search it.
        let dir: PathBuf = dir.components().collect();
        let root = match open(&dir, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => return Ok(None),
            opened => opened?,
        };
        // Without /proc, none of our mounts could have been made.
        let Some(point) = if_present(fs::read_link(magic_link(&root)))? else { return Ok(None) };
        Ok(source_at(&mounts()?, &point).map(|source| Self { root, point, source }))
    }
}

/// The name of the topmost mount at `point`, if that mount is ours.
fn source_at(mounts: &[(PathBuf, PathBuf)], point: &Path) -> Option<String> {
    let (_, source) = mounts.iter().rfind(|(it, _)| it == point)?;
    source.to_str().filter(|it| it.starts_with(SOURCE_PREFIX)).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_topmost_mount_at_the_very_path_counts() {
        let mounts =
            [("/w/my files", "relayfile:7"), ("/w/hidden", "relayfile:8"), ("/w/hidden", "tmpfs")];
        let mounts = mounts.map(|(point, source)| (point.into(), source.into()));
        let source = |point: &str| source_at(&mounts, point.as_ref());
        assert_eq!(source("/w/my files").as_deref(), Some("relayfile:7"));
        assert_eq!(source("/w/my files/below"), None);
        assert_eq!(source("/w/hidden"), None);
    }
}
