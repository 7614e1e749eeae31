//! Becoming the one process that works in a directory, and ceasing to be it.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
    time::Duration,
};

use relayfile_state::{
    RELAY_DIR,
    ownership::{AcquireError, Ownership, RelayDir},
};
use relayfile_syncer::{
    Mirror,
    config::{Face, Permissions},
    local::make_mirror,
};
use tokio::{runtime::Handle, task::JoinHandle, time::timeout};

use crate::{
    control::{Host, Server, Tenure},
    disk,
    exit::{Fault, Result},
    fuse::{self, Attachment, Covering, Door},
    lease::Lease,
    off_runtime,
    progress::Slot,
    settings::{Settings, stored},
};

/// Past this the process exits anyway: to the next run, a crash is an ordinary start.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// What kind of run an owner is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Daemon,
    OneShot,
    /// It borrows the latest mount's settings, and may have no token.
    Command,
}

/// A running engine, and all that tells other processes so.
pub struct Owner {
    pub host: Arc<Host>,
    pub server: Server,
    follower: JoinHandle<()>,
    // Dropped in this order, so that a successor who gets the directory finds the others free.
    pub face: Option<Attachment>,
    _lease: Option<File>,
    _lock: RelayDir,
}

/// The lock on a directory, and the way to the face that is mounted over it.
pub struct Claim {
    pub ownership: Ownership,
    pub face: Option<Door>,
}

/// Locks `dir`, a path without symlinks. Nothing, if another process of ours has it.
/// If it is missing, it is made with `permissions`.
pub async fn claim(dir: &Path, permissions: Permissions) -> Result<Option<Claim>> {
    let dir = dir.to_owned();
    off_runtime(move || {
        let failed = |error| Fault::failed(format!("cannot take {}: {error}", dir.display()));
        if is_mounted(&dir).map_err(failed)? {
            return claim_beneath(&dir).map_err(failed);
        }
        refuse_redirection(&dir, &disk::real(&dir))?;
        make_mirror(&dir, permissions)
            .map_err(|error| Fault::failed(AcquireError::Io(dir.clone(), error)))?;
        let ownership = match Ownership::acquire(&dir) {
            Err(AcquireError::Held(_)) => return Ok(None),
            acquired => acquired.map_err(Fault::failed)?,
        };
        // Mounted since the first look: then what we have locked is the mount, not the directory.
        if is_mounted(&dir).map_err(failed)? {
            return Ok(None);
        }
        // A symlink may also have been planted since the first look. Without /proc, that one must do.
        if let Ok(opened) =
            fs::read_link(format!("/proc/self/fd/{}", ownership.relay().mirror().as_raw_fd()))
        {
            refuse_redirection(&dir, &opened)?;
        }
        Ok(Some(Claim { ownership, face: None }))
    })
    .await
}

/// Takes the directory that a live mount hides, if that has no engine.
fn claim_beneath(dir: &Path) -> io::Result<Option<Claim>> {
    let Some(door) = Door::find(dir)? else { return Ok(None) };
    let ownership = match Ownership::acquire(&door.beneath()) {
        Err(AcquireError::Held(_)) => return Ok(None),
        acquired => acquired.map_err(io::Error::other)?,
    };
    let face = match door.check_version() {
        Err(_) if door.unmount_if_idle(dir) => None,
        checked => checked.map(|()| Some(door))?,
    };
    Ok(Some(Claim { ownership, face }))
}

/// Marks the place of each of several roots before any starts, so that the first to be ready cannot
/// be taken for all there are.
pub async fn stake_out(roots: &[Settings]) {
    if roots.len() == 1 {
        return;
    }
    let dirs: Vec<_> =
        roots.iter().map(|root| (root.dir.clone(), root.config.permissions)).collect();
    off_runtime(move || {
        for (dir, permissions) in dirs {
            // Whatever goes wrong here goes wrong again, and is reported, in `claim`.
            if let Err(error) = mark(&dir, permissions) {
                tracing::debug!("cannot mark {} as a mirror: {error}", dir.display());
            }
        }
    })
    .await;
}

/// Gives `dir` a `.relay/`, unless a symlink lies on the way to it.
fn mark(dir: &Path, permissions: Permissions) -> io::Result<()> {
    if disk::real(dir) != dir || dir.join(RELAY_DIR).exists() {
        return Ok(());
    }
    make_mirror(dir, permissions)?;
    RelayDir::of(dir)?.hide_from_git()
}

/// Whether a live mount covers `dir`, once any dead ones are out of the way.
pub fn is_mounted(dir: &Path) -> io::Result<bool> {
    loop {
        match fuse::covering(dir)? {
            Covering::Nothing => return Ok(false),
            Covering::Live => return Ok(true),
            Covering::Dead => {
                fuse::detach(dir)?;
                tracing::info!("detached the dead FUSE mount on {}", dir.display());
            }
        }
    }
}

fn refuse_redirection(dir: &Path, reached: &Path) -> Result<()> {
    if reached == dir {
        return Ok(());
    }
    let (dir, reached) = (dir.display(), reached.display());
    Err(Fault::failed(format!(
        "a symlink leads from the mirror {dir} to {reached}; remove it, or mount that path by name"
    )))
}

impl Owner {
    pub async fn start(
        settings: Settings,
        Claim { ownership, face }: Claim,
        role: Role,
        slot: Slot,
    ) -> Result<Self> {
        if role != Role::Command {
            settings.service.require_token()?;
        }
        let client = settings.service.client().await?;
        let runtime = Handle::current();
        let owner = off_runtime(move || {
            let mut settings = stored::inherit(settings)?;
            settings.config.face = if face.is_some() { Face::Fuse } else { Face::Plain };
            let lock = ownership.relay().clone();
            let lease = Lease::of(&settings).map(|lease| lease.take()).transpose()?.flatten();
            let (config, safeguards) = (settings.config.clone(), settings.safeguards.clone());
            let attach = |door| Attachment::new(door, &config, &settings.coverage);
            let face = face.map(attach).transpose().map_err(|error| {
                Fault::failed(format!("cannot attach to {}: {error}", settings.dir.display()))
            })?;
            let (coverage, mount) = (&settings.coverage, face.as_ref().map(Attachment::for_mirror));
            let mirror =
                Mirror::start(config, safeguards, coverage, ownership, client, mount, runtime)
                    .map_err(Fault::failed)?;
            face.iter().for_each(|face| face.serve(mirror.clone()));
            if role != Role::Command {
                stored::save(&settings)?;
            }
            let tenure = if role == Role::Daemon { Tenure::Lasting } else { Tenure::Passing };
            let follower = tokio::spawn(slot.clone().follow(mirror.clone()));
            let host = Arc::new(Host::new(mirror, &settings, tenure, slot));
            Ok(Self {
                server: Server::listen(host.clone()),
                host,
                follower,
                face,
                _lease: lease,
                _lock: lock,
            })
        });
        let mut owner = owner.await?;
        // A daemon has yet to mount, or to tell the mount its options.
        if role != Role::Daemon && owner.face.is_some() {
            owner.open_over_mount().await;
        }
        Ok(owner)
    }

    /// Lets in the guests that come by way of the mount, which is up.
    pub async fn open_over_mount(&mut self) {
        self.server.listen_over_mount().await;
        self.host.announce_mount();
    }

    pub fn mirror(&self) -> &Mirror {
        &self.host.mirror
    }

    /// Gives guests up to `grace` to be answered; those that are not take the work over.
    pub async fn close(self, grace: Duration) {
        self.server.close(grace).await;
        if timeout(STOP_LIMIT, self.host.mirror.stop()).await.is_err() {
            tracing::warn!(
                "the engine did not stop within {STOP_LIMIT:?}; the next run will pick up after it"
            );
        }
        self.follower.abort();
    }
}
