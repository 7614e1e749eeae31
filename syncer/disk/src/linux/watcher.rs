//! Hints about local changes, from inotify.
//!
//! Directories are watched by descriptor: a watch set by path would land on our own FUSE mount and
//! miss everything that bypasses it. A hint only says where to look; scans find what it misses.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, Once},
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        eventfd::{EfdFlags, EventFd},
        inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
    },
};
use parking_lot::Mutex;
use relayfile_engine::local::{Hint, Touch};
use relayfile_state::{RELAY_DIR, RelPath, identity};

const CHANGES: Mask = Mask::IN_CREATE
    .union(Mask::IN_MODIFY)
    .union(Mask::IN_CLOSE_WRITE)
    .union(Mask::IN_ATTRIB)
    .union(Mask::IN_MOVE)
    .union(Mask::IN_DELETE)
    .union(Mask::IN_MOVE_SELF);
/// After this many deliveries with no lull between them, events gather for a moment before each next
/// one. An untar would otherwise wake three threads for every write, and have each directory scanned thrice.
const BURST: u32 = 16;
const LULL: Duration = Duration::from_millis(10);
const GATHER: Duration = Duration::from_millis(4);
/// Ends a delivery however fast events come.
const MAX_HINTS: usize = 4096;

pub struct Watcher {
    shared: Arc<Shared>,
    thread: thread::JoinHandle<()>,
    warning: Once,
}

struct Shared {
    inotify: Inotify,
    dirs: Mutex<HashMap<WatchDescriptor, RelPath>>,
    stop: EventFd,
}

impl Watcher {
    /// Calls `deliver` from a thread of its own, until the watcher is dropped.
    pub fn start(deliver: impl Fn(Vec<Hint>) + Send + 'static) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let shared = Arc::new(Shared {
            inotify,
            dirs: Mutex::default(),
            stop: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
        });
        let reader = shared.clone();
        let thread = thread::Builder::new().name("watcher".into()).spawn(move || {
            if let Err(error) = reader.run(deliver) {
                tracing::warn!(
                    "the file watcher stopped ({error}); local changes are now found by scans alone"
                );
            }
        })?;
        Ok(Self { shared, thread, warning: Once::new() })
    }

    /// Watching a directory again after it has moved corrects its path.
    pub(crate) fn watch(&self, dir: &OwnedFd, path: &RelPath) {
        if let Err(error) = self.add(dir, path) {
            self.warning.call_once(|| {
                tracing::warn!(
                    "cannot watch {path} ({error}), so changes there are found by slower scans; raise fs.inotify.max_user_watches"
                );
            });
        }
    }

    /// Whether it is still running, and no watch has failed.
    pub(crate) fn is_complete(&self) -> bool {
        !self.warning.is_completed() && !self.thread.is_finished()
    }

    pub(crate) fn add(&self, dir: &OwnedFd, path: &RelPath) -> nix::Result<()> {
        let by_descriptor = format!("/proc/self/fd/{}", dir.as_raw_fd());
        // Held across the call, so that the watch's first event finds its path.
        let mut dirs = self.shared.dirs.lock();
        dirs.insert(self.shared.inotify.add_watch(by_descriptor.as_str(), CHANGES)?, path.clone());
        if path.is_root() {
            // `git clean` empties `.relay/` and leaves the folder. If that is missing, its return is a hint.
            let removals = Mask::IN_DELETE | Mask::IN_DONT_FOLLOW | Mask::IN_ONLYDIR;
            self.shared.inotify.add_watch(&*format!("{by_descriptor}/{RELAY_DIR}"), removals).ok();
        }
        Ok(())
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Err(error) = self.shared.stop.write(1) {
            tracing::warn!("cannot stop the file watcher: {error}");
        }
    }
}

impl Shared {
    fn run(&self, deliver: impl Fn(Vec<Hint>)) -> nix::Result<()> {
        let mut in_a_row = 0;
        loop {
            let began = Instant::now();
            let mut sources = [self.stop.as_fd(), self.inotify.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut sources, PollTimeout::NONE) {
                _ if sources[0].any() == Some(true) => return Ok(()),
                Err(Errno::EINTR) => continue,
                polled => polled?,
            };
            in_a_row = if began.elapsed() < LULL { BURST.min(in_a_row + 1) } else { 0 };
            let hints = self.take_hints()?;
            let is_drained = hints.len() < MAX_HINTS;
            deliver(hints);
            if in_a_row == BURST && is_drained {
                thread::sleep(GATHER);
            }
        }
    }

    fn take_hints(&self) -> nix::Result<Vec<Hint>> {
        let mut hints = Vec::new();
        while hints.len() < MAX_HINTS {
            match self.inotify.read_events() {
                Err(Errno::EINTR | Errno::EAGAIN) => break,
                events => hints.extend(events?.into_iter().filter_map(|event| self.hint(event))),
            }
        }
        Ok(hints)
    }

    fn hint(&self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) -> Option<Hint> {
        if mask.contains(Mask::IN_Q_OVERFLOW) {
            return Some(Hint::Tree(RelPath::root()));
        }
        let mut dirs = self.dirs.lock();
        if !dirs.contains_key(&wd) {
            return (name? == identity::FILE_NAME).then_some(Hint::Uprooted);
        }
        let dir = if mask.contains(Mask::IN_IGNORED) {
            dirs.remove(&wd)
        } else {
            dirs.get(&wd).cloned()
        }?;
        let Some(name) = name else {
            return (dir.is_root() && mask.intersects(Mask::IN_MOVE_SELF | Mask::IN_IGNORED))
                .then_some(Hint::Uprooted);
        };
        if name == RELAY_DIR && dir.is_root() && mask.contains(Mask::IN_CREATE) {
            return Some(Hint::Entries(dir));
        }
        if name == RELAY_DIR {
            return (dir.is_root() && mask.intersects(Mask::IN_DELETE | Mask::IN_MOVE))
                .then_some(Hint::Uprooted);
        }
        let Some(path) = name.to_str().and_then(|name| dir.join(name).ok()) else {
            return (!mask.contains(Mask::IN_MODIFY)).then_some(Hint::Entries(dir));
        };
        Some(match mask {
            _ if mask.contains(Mask::IN_ISDIR) => Hint::Tree(path),
            Mask::IN_CREATE | Mask::IN_MODIFY => Hint::File(path, Touch::Writing),
            Mask::IN_CLOSE_WRITE => Hint::File(path, Touch::Closed),
            Mask::IN_MOVED_TO => Hint::File(path, Touch::RenamedIn),
            _ => Hint::File(path, Touch::Other),
        })
    }
}
