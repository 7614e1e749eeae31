//! Whether the directory is still the one that the index describes.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use nix::sys::stat::fstat;
use parking_lot::Mutex;
use relayfile_state::{
    identity::{self, Epoch, Identity},
    ownership::RelayDir,
};

use crate::config::{Config, Face};

const WIPE_PAUSE: Duration = Duration::from_millis(500);
const GITIGNORE: (&str, &[u8]) = (".gitignore", b"*\n");

pub struct Rooting {
    relay: RelayDir,
    /// Where the directory should still be found; not known under our own mount.
    path: Option<PathBuf>,
    /// Without a watcher, nobody can tell which files went with `.relay/`.
    watched: bool,
    /// Held across each write.
    written: Mutex<Written>,
    lost_at: Mutex<Option<Instant>>,
    uprooted: AtomicBool,
    lost_files: AtomicBool,
    replaced: AtomicBool,
}

struct Written {
    identity: Identity,
    /// Whether it is still expected on disk.
    present: bool,
}

impl Rooting {
    pub fn new(config: &Config, relay: RelayDir) -> Self {
        let identity = Identity {
            version: identity::FORMAT_VERSION,
            workspace_id: config.workspace.clone(),
            remote_root: config.root.clone(),
            epoch: Epoch::default(),
            stepped: false,
            state_folder: config.state_folder(),
        };
        let path = (config.face == Face::Plain).then(|| config.local_dir.clone());
        let [uprooted, lost_files, replaced] = [false; 3].map(AtomicBool::new);
        Self {
            relay,
            path,
            watched: config.live,
            written: Mutex::new(Written { identity, present: false }),
            lost_at: Mutex::new(None),
            uprooted,
            lost_files,
            replaced,
        }
    }

    /// An identity that cannot be parsed is as good as none.
    pub fn read(relay: &RelayDir) -> io::Result<Option<Identity>> {
        Ok(relay.read(identity::FILE_NAME)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Never goes back. Refuses to mark a directory that has been replaced, which the next start must be able to tell.
    pub fn write(&self, epoch: Epoch, stepped: bool) -> io::Result<()> {
        self.wait_out_wipe();
        if self.is_replaced() {
            return Err(super::Stopped::Replaced.into());
        }
        let Written { identity, present } = &mut *self.written.lock();
        if self.relay.read(GITIGNORE.0)?.is_none() {
            self.relay.write(GITIGNORE.0, GITIGNORE.1)?;
        }
        let is_older = epoch.index_id == identity.epoch.index_id
            && (epoch.generation, stepped) < (identity.epoch.generation, identity.stepped);
        let next = if is_older {
            identity.clone()
        } else {
            Identity { epoch, stepped, ..identity.clone() }
        };
        // A start that has nothing to change must work on a full disk.
        if Self::read(&self.relay)?.as_ref() != Some(&next) {
            self.relay.write(identity::FILE_NAME, &serde_json::to_vec(&next)?)?;
        }
        *identity = next;
        *present = true;
        Ok(())
    }

    /// Call before writing in `.relay/`. If that has just gone, it waits, so that an `rm -rf` of the
    /// whole mirror can finish.
    pub fn wait_out_wipe(&self) {
        self.check();
        let lost_at = *self.lost_at.lock();
        if let Some(left) = lost_at.and_then(|at| WIPE_PAUSE.checked_sub(at.elapsed())) {
            thread::sleep(left);
            self.check();
        }
    }

    /// Looks whether the identity on disk is still the one last written.
    pub fn check(&self) {
        let Written { identity, present } = &mut *self.written.lock();
        match Self::read(&self.relay) {
            _ if self.has_moved() => self.replaced.store(true, SeqCst),
            Ok(Some(found)) if *present && found != *identity => self.replaced.store(true, SeqCst),
            Ok(Some(_)) => {}
            Ok(None) if *present && !self.watched => self.replaced.store(true, SeqCst),
            // The next write finds out, and says, what is wrong.
            Ok(None) | Err(_) if std::mem::take(present) => {
                *self.lost_at.lock() = Some(Instant::now());
                self.uprooted.store(true, SeqCst);
                self.lost_files.store(true, SeqCst);
            }
            Ok(None) | Err(_) => {}
        }
    }

    fn has_moved(&self) -> bool {
        let Ok(held) = fstat(self.relay.mirror()) else { return true };
        let is_elsewhere = |path: &PathBuf| match path.metadata() {
            Ok(found) => (found.dev(), found.ino()) != (held.st_dev, held.st_ino),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        held.st_nlink == 0 || self.path.as_ref().is_some_and(is_elsewhere)
    }

    /// Whether `.relay/` has gone since this was last asked.
    pub fn was_uprooted(&self) -> bool {
        self.check();
        self.uprooted.swap(false, SeqCst)
    }

    /// The same, for whoever has other files to put back.
    pub fn lost_files(&self) -> bool {
        self.lost_files.swap(false, SeqCst)
    }

    pub fn is_replaced(&self) -> bool {
        self.replaced.load(SeqCst)
    }
}
