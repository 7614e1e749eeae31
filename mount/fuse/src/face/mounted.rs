//! The mount itself, and the threads that serve it. Everything here blocks.

use std::{
    io,
    os::fd::AsFd,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use fuser::{MountOption, Session, SessionACL, SessionUnmounter};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{
    DISPATCHERS,
    adapter::Adapter,
    announcer::Announcer,
    call::Calls,
    coherence::Coherence,
    engine::Engine,
    host::{self, Use},
    standby::Standby,
    tree::Tree,
    trial,
};

/// How often a face that is leaving tries whether its mount has been left.
const BUSY_POLL: Duration = Duration::from_millis(50);

pub struct Mounted {
    pub tree: Arc<Tree>,
    pub coherence: Coherence,
    dir: PathBuf,
    /// Its name in the mount table.
    source: String,
    /// Until it is served.
    session: Mutex<Option<Session<Adapter>>>,
    unmounter: Mutex<SessionUnmounter>,
    calls: Arc<Calls>,
}

impl Mounted {
    /// Calls wait until [`Self::serve`].
    pub fn new(
        dir: PathBuf,
        source: String,
        engine: Arc<Engine>,
        began_at: SystemTime,
    ) -> io::Result<Self> {
        let mut config = fuser::Config::default();
        // The face may be root, so it is the kernel that must judge each caller's permissions.
        config.mount_options =
            vec![MountOption::FSName(source.clone()), MountOption::DefaultPermissions];
        let allow_other = engine.options.read().allow_other;
        config.acl = if allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(DISPATCHERS);

        let tree = Arc::new(Tree::new(Arc::clone(&engine), began_at)?);
        let calls = Arc::new(Calls::new(Handle::current(), Arc::clone(&engine)));
        let (announcer, standby) = (Arc::<Announcer>::default(), Arc::<Standby>::default());
        let adapter = Adapter::new(tree.clone(), calls.clone(), announcer.clone(), standby.clone());
        let mut session = Session::new(adapter, &dir, &config)?;
        standby.connect(session.as_fd().try_clone_to_owned()?);
        trial::invalidate(&session.notifier())?;
        tree.connect(session.notifier());
        let watchers = announcer.start(dir.clone(), &engine.root)?;
        let coherence = Coherence::start(Arc::clone(&tree), Arc::clone(&calls), watchers)?;
        let unmounter = Mutex::new(session.unmount_callable());
        Ok(Self { tree, coherence, dir, source, session: Some(session).into(), unmounter, calls })
    }

    /// Returns once the mount has been seen to work. `on_end` is called when it has gone.
    pub fn serve(&self, on_end: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let session = self.session.lock().take();
        thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Some(Err(error)) = session.map(Session::run) {
                tracing::error!("the FUSE mount failed: {error}; start it again");
            }
            on_end();
        })?;
        // A first lookup needs the root's lock, which a call that waits for the service can hold. After
        // this one, `.relay/` never needs it.
        trial::read(&self.dir).inspect_err(|_| {
            self.leave(Duration::ZERO);
        })
    }

    pub fn unmount_if_idle(&self) -> Use {
        host::unmount_if_idle(&self.dir, &self.source)
    }

    /// Unmounts once nobody uses the mount, or else after `grace`, failing the calls that wait. Returns
    /// whether the disk has all that processes stored in shared maps.
    pub fn leave(&self, grace: Duration) -> bool {
        let deadline = Instant::now() + grace;
        while Instant::now() < deadline && self.unmount_if_idle() == Use::Busy {
            thread::sleep(BUSY_POLL);
        }
        self.calls.close();
        let is_written_back = self.coherence.stop();
        // If it has gone already, what is at its path may be a successor's.
        if host::source_over(&self.dir).is_ok_and(|it| it.as_ref() == Some(&self.source))
            && let Err(error) = self.unmounter.lock().unmount()
        {
            let dir = self.dir.display();
            tracing::warn!("cannot unmount {dir}: {error}; the next run detaches it");
        }
        is_written_back
    }
}
