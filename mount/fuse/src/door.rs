//! How an engine reaches a face: by starting one, or through the socket that its mount names.
//!
//! The socket has no file, since the mount would hide it. Anybody can connect to such a socket, so each
//! side talks only to a process of its own user. Everything here blocks.

use std::{
    env,
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        linux::net::SocketAddrExt,
        unix::{
            net::{SocketAddr, UnixListener, UnixStream},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use nix::{
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg,
        sockopt::PeerCredentials,
    },
    unistd::geteuid,
};
use relayfile_syncer::local::Root;

use super::{
    backing::magic_link,
    host::{self, Use},
    protocol::{Hello, VERSION},
};

/// The first argument of the face's process, which then takes its input and output as [`Door::start`] gives them.
pub const FACE_ARGUMENT: &str = "--serve-fuse-face";
/// A face greets at once, unless it is suspended.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const MAX_GREETING_BYTES: usize = 1024;

/// A connection to a face that has greeted.
pub struct Door {
    pub(super) stream: UnixStream,
    pub(super) hello: Hello,
    backing: OwnedFd,
    /// Its mount's name, if it has mounted.
    source: String,
}

impl Door {
    /// Starts a face for the directory that `backing` holds, at `dir`. It mounts when it is told to.
    pub fn start(dir: &Path, backing: BorrowedFd<'_>) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // Still this program after an upgrade has replaced its file. The face gets no token, none of the
        // launcher's streams, and no share in the directory's lock.
        let mut face = Command::new("/proc/self/exe")
            .arg0(env::args_os().next().unwrap_or_default())
            .arg(FACE_ARGUMENT)
            .arg(dir)
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Root::new(backing)?.as_fd().try_clone_to_owned()?)
            .stderr(Stdio::null())
            .spawn()?;
        thread::Builder::new().name("fuse-reaper".into()).spawn(move || face.wait())?;
        Self::greeted(ours, String::new())
    }

    /// The face that serves `dir`. Nothing, if there is none that this user could attach to.
    pub fn find(dir: &Path) -> io::Result<Option<Self>> {
        let Some(source) = host::source_over(dir)? else { return Ok(None) };
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&source)?);
        match stream.ok().filter(is_own_user).map(|it| Self::greeted(it, source)).transpose() {
            // It has just left.
            Err(error) if error.kind() != io::ErrorKind::TimedOut => Ok(None),
            found => found,
        }
    }

    fn greeted(stream: UnixStream, source: String) -> io::Result<Self> {
        stream.set_read_timeout(Some(GREETING_LIMIT))?;
        let (mut text, mut space) = ([0; MAX_GREETING_BYTES], nix::cmsg_space!(RawFd));
        let mut slices = [IoSliceMut::new(&mut text)];
        let (from, flags) = (stream.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
        let message = loop {
            match recvmsg::<()>(from, &mut slices, Some(&mut space), flags) {
                Err(nix::Error::EINTR) => {}
                Err(nix::Error::EAGAIN) => {
                    let why = "the process that serves its FUSE mount is silent; resume or kill it";
                    return Err(io::Error::new(io::ErrorKind::TimedOut, why));
                }
                message => break message.and_then(|it| Ok((it.bytes, it.cmsgs()?.next())))?,
            }
        };
        let (length, Some(ControlMessageOwned::ScmRights(received))) = message else {
            return Err(io::Error::other("the FUSE face ended as it started"));
        };
        // SAFETY: the kernel has just made this descriptor for us, and `ScmRights` is never empty.
        let backing = unsafe { OwnedFd::from_raw_fd(received[0]) };
        Ok(Self { stream, hello: serde_json::from_slice(&text[..length])?, backing, source })
    }

    /// A path to the directory beneath the mount, which lasts as long as this does.
    pub fn beneath(&self) -> PathBuf {
        magic_link(&self.backing)
    }

    /// Whether other users may enter the mount, which cannot change while it is up. Nothing, before that.
    pub fn allows_others(&self) -> Option<bool> {
        (!self.source.is_empty()).then_some(self.hello.allow_other)
    }

    /// Returns whether the mount has gone.
    pub fn unmount_if_idle(&self, dir: &Path) -> bool {
        host::unmount_if_idle(dir, &self.source) == Use::Over
    }

    /// Fails if this program cannot attach.
    pub fn check_version(&self) -> io::Result<()> {
        match self.hello.version {
            VERSION => Ok(()),
            theirs => Err(io::Error::other(format!(
                "its FUSE mount speaks protocol {theirs}, and this program {VERSION}; \
                 stop its daemon or unmount it, and start again"
            ))),
        }
    }
}

/// Comes before the mount shows `source`, so that nobody else can take the name.
pub fn listen(source: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(source)?)
}

/// The face's side. It never waits, since a new connection has room for so little.
pub fn greet(stream: &impl AsFd, hello: Hello, backing: &Root) -> io::Result<()> {
    if !is_own_user(stream) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (text, backing) = (serde_json::to_vec(&hello)?, [backing.as_fd().as_raw_fd()]);
    let (to, rights) = (stream.as_fd().as_raw_fd(), [ControlMessage::ScmRights(&backing)]);
    sendmsg::<()>(to, &[IoSlice::new(&text)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

fn is_own_user(stream: &impl AsFd) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}
