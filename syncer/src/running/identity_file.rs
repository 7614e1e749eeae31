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

use crate::{
    config::{Config, Face},
    remote::repository::Contents,
};

const WIPE_PAUSE: Duration = Duration::from_millis(500);

pub struct IdentityFile {
    relay: RelayDir,
    /// Where the directory should still be found; not known under our own mount.
    path: Option<PathBuf>,
    /// Without a watcher, nobody can tell which files went with `.relay/`.
    watched: bool,
    /// Held across each write.
    written: Mutex<Written>,
    uprooted: AtomicBool,
    lost_files: AtomicBool,
    replaced: AtomicBool,
}

struct Written {
    identity: Identity,
    /// Whether it is still expected on disk.
    present: bool,
    /// The same, of its spare copy.
    has_spare: bool,
    /// When it went, until it is known whether the mirror was wiped or only cleaned by git.
    lost_at: Option<Instant>,
}

impl IdentityFile {
    pub fn new(config: &Config, relay: RelayDir) -> Self {
        let identity = Identity {
            version: match Contents::at(&config.root) {
                Some(_) => identity::REAL_NAMES_VERSION,
                None => identity::FORMAT_VERSION,
            },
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
            written: Mutex::new(Written {
                identity,
                present: false,
                has_spare: false,
                lost_at: None,
            }),
            uprooted,
            lost_files,
            replaced,
        }
    }

    /// An identity that cannot be parsed is as good as none.
    pub fn read(relay: &RelayDir) -> io::Result<Option<Identity>> {
        relay.read_identity().map(parse)
    }

    /// Never goes back. Refuses to mark a directory that has been replaced, which the next start must be able to tell.
    pub fn write(&self, epoch: Epoch, stepped: bool) -> io::Result<()> {
        self.wait_out_wipe();
        if self.is_replaced() {
            return Err(crate::mirror::Stopped::Replaced.into());
        }
        let written = &mut *self.written.lock();
        let identity = &written.identity;
        let is_older = epoch.index_id == identity.epoch.index_id
            && (epoch.generation, stepped) < (identity.epoch.generation, identity.stepped);
        let next = if is_older {
            identity.clone()
        } else {
            Identity { epoch, stepped, ..identity.clone() }
        };
        self.store(written, next)
    }

    fn store(&self, written: &mut Written, identity: Identity) -> io::Result<()> {
        let bytes = serde_json::to_vec(&identity)?;
        // A start that has nothing to change must work on a full disk.
        let differs = parse(self.relay.read(identity::FILE_NAME)?).as_ref() != Some(&identity);
        if differs {
            self.relay.write(identity::FILE_NAME, &bytes)?;
        }
        (written.identity, written.present) = (identity, true);
        if differs || !written.has_spare {
            // Without it, a `git clean` passes for a wipe, which loses nothing.
            written.has_spare = self.relay.keep_spare_identity(&bytes).is_ok();
        }
        self.relay.hide_from_git()
    }

    /// Call before writing in `.relay/`. If that has just gone, it waits, so that an `rm -rf` of the
    /// whole mirror can finish.
    pub fn wait_out_wipe(&self) {
        self.check();
        let Some(lost_at) = self.written.lock().lost_at else { return };
        thread::sleep(WIPE_PAUSE.saturating_sub(lost_at.elapsed()));
        self.check();
        let written = &mut *self.written.lock();
        if written.lost_at.take().is_none() || self.is_replaced() {
            return;
        }
        let is_cleaned = written.has_spare
            && Self::read(&self.relay).is_ok_and(|spare| spare.as_ref() == Some(&written.identity));
        // A `git add` may follow the clean at once, and must not find the identity.
        let mut put_back = || {
            self.relay.hide_from_git().and_then(|()| self.store(written, written.identity.clone()))
        };
        if !is_cleaned || put_back().is_err() {
            self.uprooted.store(true, SeqCst);
        }
    }

    /// Looks whether the identity on disk is still the one last written.
    pub fn check(&self) {
        let Written { identity, present, has_spare, lost_at } = &mut *self.written.lock();
        // An `rm -rf` that is slower than the pause takes the spare only after the identity is back.
        let lost_spare = *has_spare && self.relay.spare_identity().is_none();
        *has_spare &= !lost_spare;
        match self.relay.read(identity::FILE_NAME).map(parse) {
            _ if self.has_moved() => self.replaced.store(true, SeqCst),
            Ok(Some(found)) if *present && found != *identity => self.replaced.store(true, SeqCst),
            Ok(Some(_)) if !lost_spare => {}
            Ok(_) if *present && !self.watched => self.replaced.store(true, SeqCst),
            // The next write finds out, and says, what is wrong.
            _ if std::mem::take(present) => {
                *lost_at = Some(Instant::now());
                self.lost_files.store(true, SeqCst);
            }
            _ => {}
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

    /// Whether `.relay/` has been wiped since this was last asked.
    pub fn was_uprooted(&self) -> bool {
        self.wait_out_wipe();
        self.uprooted.swap(false, SeqCst)
    }

    /// Whether it has been wiped or cleaned since this was last asked, so that its files must be put back.
    pub fn lost_files(&self) -> bool {
        self.lost_files.swap(false, SeqCst)
    }

    pub fn is_replaced(&self) -> bool {
        self.replaced.load(SeqCst)
    }
}

fn parse(bytes: Option<Vec<u8>>) -> Option<Identity> {
    serde_json::from_slice(&bytes?).ok()
}
