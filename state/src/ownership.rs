//! The lock that gives a directory one owner, and the one writer of its `state.json`.
//!
//! The lock is on the directory itself, so it holds whatever a process's `HOME` or state directory,
//! and outlives a removal of `.relay/`. A FUSE mount hides the directory, and its lock with it:
//! callers must rule out a live mount before they acquire.

mod shelter;

use std::{
    fs::{File, TryLockError},
    io::{self, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, openat, renameat},
    sys::stat::{Mode, fchmod, mkdirat},
    unistd::{UnlinkatFlags, unlinkat},
};
use serde_json::{Map, Value};

use crate::{
    RELAY_DIR,
    coverage::CoverageReport,
    report::{self, Report},
};

/// Upstream's `state.json` names every file, at about 150 bytes each.
const MAX_RELAY_FILE_BYTES: u64 = 128 << 20;
const GITIGNORE: &str = ".gitignore";

/// Given up when the disk fills, so that `state.json` can still say so.
const RESERVE_NAME: &str = "reserve";
const RESERVE_BYTES: usize = 128 << 10;
/// Other tools add keys to `state.json`; these are the ones that are ours to drop.
const OPTIONAL_KEYS: [&str; 13] = [
    "branch",
    "coverage",
    "lastReconcileAt",
    "lastSuccessfulReconcileAt",
    "staleAfter",
    "reconcileAgeSecs",
    "lastEventAt",
    "lastAppliedRevision",
    "lastError",
    "files",
    "lowMemory",
    "credExpiresInSecs",
    "circuit",
];

#[derive(Debug, thiserror::Error)]
pub enum AcquireError {
    #[error(
        "mount lease is already held: another process owns {0}; stop it, or use another --local-dir"
    )]
    Held(PathBuf),
    #[error(
        "cannot open {0}: {1}; check that --local-dir names a directory that this user can write"
    )]
    Io(PathBuf, #[source] io::Error),
}

/// Proof that this process owns a directory. It cannot be cloned, and only it writes `state.json`.
#[derive(Debug)]
pub struct Ownership {
    relay: RelayDir,
    reserved: bool,
}

impl Ownership {
    /// Creates `dir` if need be, and locks it until every handle made from this one is dropped.
    pub fn acquire(dir: &Path) -> Result<Self, AcquireError> {
        let failed = |error| AcquireError::Io(dir.to_owned(), error);
        std::fs::create_dir_all(dir).map_err(failed)?;
        let relay = RelayDir::of(dir).map_err(failed)?;
        match relay.mirror.try_lock() {
            Ok(()) => Ok(Self { relay, reserved: false }),
            Err(TryLockError::WouldBlock) => Err(AcquireError::Held(dir.to_owned())),
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }

    pub fn relay(&self) -> &RelayDir {
        &self.relay
    }

    /// Replaces `state.json`, whole, keeping the top-level keys that other tools added.
    pub fn publish(
        &mut self,
        report: &Report,
        coverage: Option<&CoverageReport>,
    ) -> io::Result<()> {
        let mut state = self.foreign_keys();
        if let Some(coverage) = coverage {
            state.insert("coverage".into(), serde_json::to_value(coverage)?);
        }
        if let Value::Object(ours) = serde_json::to_value(report)? {
            state.extend(ours);
        }
        let mut text = serde_json::to_vec(&state)?;
        text.push(b'\n');
        match self.relay.replace(report::FILE_NAME, &text) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                self.reserved = false;
                remove_if_present(&self.relay.open()?, RESERVE_NAME)?;
                self.relay.replace(report::FILE_NAME, &text)
            }
            Ok(()) if !self.reserved && report.last_error.is_none() => {
                // With no room for a reserve, the next write tries again.
                self.reserved = self.relay.replace(RESERVE_NAME, &vec![0; RESERVE_BYTES]).is_ok();
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// A previous file that is missing or damaged has no keys to keep.
    fn foreign_keys(&self) -> Map<String, Value> {
        let previous = self.relay.read(report::FILE_NAME).ok().flatten();
        let mut keys: Map<_, _> =
            previous.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        keys.retain(|key, _| !OPTIONAL_KEYS.contains(&key.as_str()));
        keys
    }
}

/// The files directly in a mirror's `.relay/`, reached by descriptor and never through a symlink.
#[derive(Debug, Clone)]
pub struct RelayDir {
    mirror: Arc<File>,
}

impl RelayDir {
    /// For readers, which need no lock.
    pub fn of(mirror: &Path) -> io::Result<Self> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        Ok(Self { mirror: Arc::new(nix::fcntl::open(mirror, flags, Mode::empty())?.into()) })
    }

    /// The same folder, by a handle that does not keep its lock alive.
    pub fn without_lock(&self) -> io::Result<Self> {
        Ok(Self { mirror: Arc::new(open_dir(self.mirror(), ".")?.into()) })
    }

    /// The mirror directory as it was opened, beneath any later mount.
    pub fn mirror(&self) -> BorrowedFd<'_> {
        self.mirror.as_fd()
    }

    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        read_in(self.open(), name)
    }

    /// Writes any file but `state.json`, which is [`Ownership::publish`]'s alone.
    pub fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if name == report::FILE_NAME {
            return Err(io::Error::other("state.json has one writer, the directory's owner"));
        }
        self.replace(name, bytes)
    }

    pub fn hide_from_git(&self) -> io::Result<()> {
        if self.read(GITIGNORE)?.is_some() { Ok(()) } else { self.replace(GITIGNORE, b"*\n") }
    }

    fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let dir = self.open_or_create()?;
        let temporary = format!(".{name}.new");
        remove_if_present(&dir, &temporary)?;
        if let Err(error) = create(&dir, &temporary, bytes) {
            remove_if_present(&dir, &temporary)?;
            return Err(error);
        }
        Ok(renameat(&dir, temporary.as_str(), &dir, name)?)
    }

    fn open(&self) -> nix::Result<OwnedFd> {
        open_dir(self.mirror(), RELAY_DIR)
    }

    fn open_or_create(&self) -> nix::Result<OwnedFd> {
        match self.open() {
            Err(Errno::ENOENT) => {}
            // A symlink or file in its place is not ours, and must not be written through.
            Err(Errno::ENOTDIR | Errno::ELOOP) => {
                unlinkat(self.mirror(), RELAY_DIR, UnlinkatFlags::NoRemoveDir)?
            }
            opened => return opened,
        }
        make_dir(self.mirror(), RELAY_DIR)
    }
}

/// Opens a directory, which is made if it is missing.
fn make_dir(parent: impl AsFd, name: &str) -> nix::Result<OwnedFd> {
    let mode = Mode::from_bits_truncate(0o755);
    match mkdirat(&parent, name, mode) {
        Err(Errno::EEXIST) => return open_dir(parent, name),
        made => made?,
    }
    let dir = open_dir(parent, name)?;
    // Whatever the umask, every user of the mirror must be able to run the guard.
    fchmod(&dir, mode).map(|()| dir)
}

/// In two steps, since gVisor follows a symlink despite `O_NOFOLLOW` if a directory is opened to be read.
fn open_dir(parent: impl AsFd, name: &str) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let found = openat(parent, name, flags | OFlag::O_PATH, Mode::empty())?;
    openat(found, ".", flags | OFlag::O_RDONLY, Mode::empty())
}

fn read_in(dir: nix::Result<OwnedFd>, name: &str) -> io::Result<Option<Vec<u8>>> {
    // Without O_NONBLOCK, a FIFO planted here would hang the open.
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = match dir.and_then(|dir| openat(dir, name, flags, Mode::empty())) {
        Err(Errno::ENOENT) => return Ok(None),
        opened => File::from(opened?),
    };
    let mut bytes = Vec::new();
    file.take(MAX_RELAY_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// Makes a file that every user can read, whatever the umask.
fn create(dir: &OwnedFd, name: &str, bytes: &[u8]) -> io::Result<()> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let mode = Mode::from_bits_truncate(0o644);
    let mut file = File::from(openat(dir, name, flags, mode)?);
    fchmod(&file, mode)?;
    file.write_all(bytes)
}

fn remove_if_present(dir: &OwnedFd, name: &str) -> nix::Result<()> {
    match unlinkat(dir, name, UnlinkatFlags::NoRemoveDir) {
        Err(Errno::ENOENT) => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_directory_has_one_owner_even_after_its_relay_folder_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let mut first = Ownership::acquire(dir.path()).unwrap();
        first.publish(&Report::default(), None).unwrap();
        fs::remove_dir_all(dir.path().join(RELAY_DIR)).unwrap();
        assert!(matches!(Ownership::acquire(dir.path()), Err(AcquireError::Held(_))));
        drop(first);
        assert!(Ownership::acquire(dir.path()).is_ok());
    }

    #[test]
    fn other_tools_keys_survive_a_rewrite_and_our_stale_ones_do_not() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join(".relay/state.json");
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::write(&file, r#"{"providers":[1],"lastSuccessfulReconcileAt":"2026-01-01T00:00:00Z"}"#)
            .unwrap();
        Ownership::acquire(dir.path()).unwrap().publish(&Report::default(), None).unwrap();
        let state: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        assert_eq!(state["providers"][0], 1);
        assert!(state.get("lastSuccessfulReconcileAt").is_none());
    }

    #[test]
    fn a_symlink_in_place_of_the_relay_folder_is_not_written_through() {
        let [dir, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(outside.path(), dir.path().join(RELAY_DIR)).unwrap();
        Ownership::acquire(dir.path()).unwrap().publish(&Report::default(), None).unwrap();
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
        assert!(dir.path().join(".relay/state.json").is_file());
    }

    #[test]
    fn only_the_owner_writes_the_public_state() {
        let dir = tempfile::tempdir().unwrap();
        assert!(RelayDir::of(dir.path()).unwrap().write(report::FILE_NAME, b"{}").is_err());
    }
}
