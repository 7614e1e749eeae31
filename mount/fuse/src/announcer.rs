//! Lets inotify inside the mount see a peer's changes.
//!
//! The kernel tells watchers only of calls that it has made. So one thread repeats each change through
//! the mount: it makes the name that is new, touches the file, or removes the name that is gone. The
//! adapter knows that thread, and answers as if it had done so, while the disk stays as it is and nothing
//! is sent.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
};

use fuser::{FileType, INodeNo, Request};
use nix::{
    sys::{
        stat::{Mode, SFlag, UtimensatFlags, fstat, mkdirat, mknodat, utimensat},
        time::TimeSpec,
    },
    unistd::{UnlinkatFlags, gettid, unlinkat},
};
use parking_lot::Mutex;
use relayfile_syncer::local::Root;

use super::host::drop_descriptors;

/// As many as inotify itself queues by default. Further ones are not announced.
const BACKLOG: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum News {
    Directory,
    File,
    Edit,
    GoneFile,
    GoneDirectory,
    /// For those who watch the file itself.
    Superseded(INodeNo),
}

/// What the thread's lookups must find, for the kernel to go on with its call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pretence {
    Free,
    /// Where the disk has nothing.
    Ghost(FileType),
    /// This file, which has no name of its own any more.
    Alias(INodeNo),
}

/// Shared with the adapter.
#[derive(Default)]
pub struct Announcer {
    thread: AtomicU32,
    pretence: Mutex<Option<Pretence>>,
}

impl Announcer {
    pub fn is_caller(&self, request: &Request) -> bool {
        request.pid() != 0 && request.pid() == self.thread.load(Ordering::SeqCst)
    }

    pub fn pretence(&self, request: &Request) -> Option<Pretence> {
        self.is_caller(request).then(|| *self.pretence.lock())?
    }

    /// `backing` is the directory beneath the mount at `dir`. The thread ends with the sender.
    pub fn start(
        self: Arc<Self>,
        dir: PathBuf,
        backing: &Root,
    ) -> io::Result<SyncSender<(PathBuf, News)>> {
        let (sender, queue) = mpsc::sync_channel(BACKLOG);
        let backing = fstat(backing)?.st_dev;
        thread::Builder::new().name("fuse-announce".into()).spawn(move || {
            drop_descriptors();
            self.thread.store(gettid().as_raw().cast_unsigned(), Ordering::SeqCst);
            self.run(&dir, backing, &queue);
            // Its id may go to another process.
            self.thread.store(0, Ordering::SeqCst);
        })?;
        Ok(sender)
    }

    fn run(&self, dir: &Path, backing: u64, queue: &Receiver<(PathBuf, News)>) {
        while let Ok(first) = queue.recv() {
            // Opened for each burst, since a descriptor keeps the mount busy. After an unmount it would
            // lead to the real files.
            let top =
                File::open(dir).ok().filter(|it| it.metadata().is_ok_and(|it| it.dev() != backing));
            let Some(mount) = top.and_then(|top| Root::new(top.as_fd()).ok()) else { continue };
            for (path, news) in [first].into_iter().chain(queue.try_iter()) {
                if let Err(error) = self.repeat(&mount, &path, news) {
                    tracing::debug!("watchers in the mount are not told of {path:?}: {error}");
                }
            }
        }
    }

    fn repeat(&self, mount: &Root, path: &Path, news: News) -> nix::Result<()> {
        let make = |dir: &OwnedFd, name| mknodat(dir, name, SFlag::S_IFREG, Mode::empty(), 0);
        let (kind, how) = match news {
            News::GoneFile => (FileType::RegularFile, UnlinkatFlags::NoRemoveDir),
            News::GoneDirectory => (FileType::Directory, UnlinkatFlags::RemoveDir),
            News::Superseded(ino) => {
                let (dir, name) = mount.parent(path)?;
                let remove = || unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir);
                return match self.pretend(Pretence::Alias(ino), remove) {
                    Err(nix::Error::ENOENT) => Ok(()),
                    removed => removed,
                };
            }
            News::Directory => {
                let (dir, name) = mount.parent(path)?;
                return self.pretend(Pretence::Free, || mkdirat(&dir, name, Mode::empty()));
            }
            News::File | News::Edit => {
                let (dir, name) = mount.parent(path)?;
                let made =
                    (news == News::File).then(|| self.pretend(Pretence::Free, || make(&dir, name)));
                // To inotify, a change of the modification time alone is a change of the content.
                let (same, now) = (TimeSpec::UTIME_OMIT, TimeSpec::UTIME_NOW);
                let touched = utimensat(&dir, name, &same, &now, UtimensatFlags::NoFollowSymlink);
                return touched.and(made.unwrap_or(Ok(())));
            }
        };
        // The file's directories may have gone with it.
        let (dir, name) =
            self.pretend(Pretence::Ghost(FileType::Directory), || mount.parent(path))?;
        self.pretend(Pretence::Ghost(kind), || {
            // This fails, but has the kernel look again at a name that it has cached as absent.
            make(&dir, name).ok();
            unlinkat(&dir, name, how)
        })
    }

    fn pretend<T>(&self, pretence: Pretence, call: impl FnOnce() -> T) -> T {
        *self.pretence.lock() = Some(pretence);
        let outcome = call();
        *self.pretence.lock() = None;
        outcome
    }
}
