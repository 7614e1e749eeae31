//! Lets inotify inside the mount see a peer's creates and edits.
//!
//! The kernel tells watchers only of calls that it has made. So one thread repeats each change through
//! the mount: it makes the name that is new, and touches the file. The adapter knows that thread, and
//! answers as if it had done so, while the disk stays as it is and nothing is sent.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
};

use fuser::Request;
use nix::{
    sys::{
        stat::{Mode, SFlag, UtimensatFlags, fstat, mkdirat, mknodat, utimensat},
        time::TimeSpec,
    },
    unistd::gettid,
};
use relayfile_syncer::local::Root;

use super::inward::drop_descriptors;

/// As many as inotify itself queues by default. Further ones are not announced.
const BACKLOG: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum News {
    Directory,
    File,
    Edit,
}

/// Shared with the adapter.
#[derive(Default)]
pub struct Announcer {
    thread: AtomicU32,
    /// Set while the thread makes a name, which the kernel does only if a lookup finds it free.
    is_making: AtomicBool,
}

impl Announcer {
    pub fn is_caller(&self, request: &Request) -> bool {
        request.pid() != 0 && request.pid() == self.thread.load(Ordering::SeqCst)
    }

    pub fn expects_free_name(&self, request: &Request) -> bool {
        self.is_caller(request) && self.is_making.load(Ordering::SeqCst)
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
        let (dir, name) = mount.parent(path)?;
        self.is_making.store(news != News::Edit, Ordering::SeqCst);
        let made = match news {
            News::Directory => mkdirat(&dir, name, Mode::empty()),
            News::File => mknodat(&dir, name, SFlag::S_IFREG, Mode::empty(), 0),
            News::Edit => Ok(()),
        };
        self.is_making.store(false, Ordering::SeqCst);
        if news == News::Directory {
            return made;
        }
        // To inotify, a change of the modification time alone is a change of the content.
        let (same, now) = (TimeSpec::UTIME_OMIT, TimeSpec::UTIME_NOW);
        utimensat(&dir, name, &same, &now, UtimensatFlags::NoFollowSymlink).and(made)
    }
}
