//! The FUSE face: a mount over the mirror's own directory.
//!
//! It passes every call through to that directory, and adds the gaps: files that the service has
//! and the disk does not have yet. It uploads nothing; the engine finds local changes on the disk,
//! as it does without a mount. Serving a call never resolves a path inside the mount.

mod adapter;
mod announcer;
mod backing;
mod call;
mod coherence;
mod dispatch;
mod guides;
mod host;
mod inward;
mod nodes;
mod reply;
mod standby;
mod status;
mod tree;
mod trial;

use std::{
    io,
    os::fd::AsFd,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use fuser::{MountOption, Session, SessionACL, SessionUnmounter};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use relayfile_syncer::Mirror;
use tokio::runtime::Handle;

use self::{
    adapter::Adapter, announcer::Announcer, call::Calls, coherence::Coherence, host::Use,
    standby::Standby, tree::Tree,
};
pub use self::{
    host::{Covering, covering, detach, probe},
    inward::stat_inward,
    trial::rehearse,
};

/// Calls that wait leave these threads, so a few suffice to ride out a slow disk.
const DISPATCHERS: usize = 4;
/// How often a stopping daemon tries whether its mount has been left.
const BUSY_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub allow_other: bool,
    /// How long a call waits for a listing or a file before it fails with `EIO`.
    pub timeout: Duration,
    /// How long the kernel trusts a name or attributes that nothing has invalidated.
    pub ttl: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot mount FUSE over {}: {}; `doctor` checks what FUSE needs, and --mode poll needs none", dir.display(), cause.to_string().trim())]
pub struct MountError {
    dir: PathBuf,
    cause: io::Error,
}

pub struct Mounted {
    dir: PathBuf,
    unmounter: SessionUnmounter,
    calls: Arc<Calls>,
    coherence: Coherence,
}

/// Mounts over the mirror's directory, and serves it on threads of its own. Blocking.
pub fn mount(mirror: Mirror, options: Options, runtime: Handle) -> Result<Mounted, MountError> {
    let dir = mirror.config().local_dir.clone();
    start(mirror, options, runtime).map_err(|cause| MountError { dir, cause })
}

fn start(mirror: Mirror, options: Options, runtime: Handle) -> io::Result<Mounted> {
    // Every file that any user has open in the mount is a descriptor here.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let tree = Arc::new(Tree::new(mirror.clone(), options.ttl)?);
    let calls = Arc::new(Calls::new(runtime, options.timeout));
    let announcer = Arc::new(Announcer::default());
    let standby = Arc::new(Standby::default());
    let adapter = Adapter::new(tree.clone(), calls.clone(), announcer.clone(), standby.clone());
    let mut session = Session::new(adapter, &mirror.config().local_dir, &session_config(options))?;
    standby.connect(session.as_fd().try_clone_to_owned()?);
    trial::invalidate(&session.notifier())?;
    tree.connect(session.notifier());
    let coherence = Coherence::start(&mirror, tree, Arc::clone(&calls), announcer)?;
    let unmounter = session.unmount_callable();
    thread::Builder::new().name("fuse".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::error!(
                "the FUSE mount failed: {error}; the directory holds plain files until a restart"
            );
        }
    })?;
    let mounted = Mounted { dir: mirror.config().local_dir.clone(), unmounter, calls, coherence };
    // A first lookup needs the root's lock, which a call that waits for the service can hold. After
    // this one, `.relay/` never needs it.
    if let Err(error) = trial::read(&mirror.config().local_dir) {
        mounted.wind_down();
        return mounted.unmount().and(Err(error));
    }
    Ok(mounted)
}

fn session_config(options: Options) -> fuser::Config {
    let mut config = fuser::Config::default();
    // The daemon may be root, so it is the kernel that must judge each caller's permissions.
    config.mount_options =
        vec![MountOption::FSName(host::source()), MountOption::DefaultPermissions];
    config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    config.n_threads = Some(DISPATCHERS);
    config
}

impl Mounted {
    /// Unmounts once nobody uses the mount, or else after `grace`. Returns what [`Self::wind_down`]
    /// and [`Self::unmount`] do. Blocking.
    pub fn leave(self, grace: Duration) -> (bool, io::Result<()>) {
        let deadline = Instant::now() + grace;
        while Instant::now() < deadline && host::unmount_if_idle(&self.dir) == Use::Busy {
            thread::sleep(BUSY_POLL);
        }
        (self.wind_down(), self.unmount())
    }

    /// Comes before [`Self::unmount`]. Fails the calls that wait, and returns whether the disk has
    /// all that processes stored in shared maps. Blocking.
    fn wind_down(&self) -> bool {
        self.calls.close();
        self.coherence.stop()
    }

    /// Uncovers the plain files at once, even while the mount is busy. Descriptors that are open in
    /// it work for as long as this process lives. Blocking.
    fn unmount(mut self) -> io::Result<()> {
        self.unmounter.unmount()
    }
}
