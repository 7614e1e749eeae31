//! Lets the kernel read and write a backing file itself, where it can and this process may ask for that.
//!
//! The handles of one inode must all be of one kind, so the first decides. It costs two more system
//! calls, and forgoes the mount's page cache, so small files are served as usual.

use std::{
    fs::File,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use fuser::BackingId;
use nix::fcntl::OFlag;

/// From this size on, a file that is opened to be read is passed through.
const LARGE_BYTES: u64 = 1 << 20;

/// Whether the kernel has offered it, and has not refused since.
pub static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// What the handles of one inode share.
#[derive(Default)]
pub struct Passthrough {
    id: OnceLock<Option<BackingId>>,
    /// A shared map goes to the backing file and outlives its handle, unseen. A handle that the
    /// mount's cache served would miss its stores, so the inode gets none again.
    is_lasting: AtomicBool,
}

impl Passthrough {
    /// For a file's first handle.
    pub fn suits(access: OFlag, size: u64) -> bool {
        let pays = access == OFlag::O_WRONLY || (access == OFlag::O_RDONLY && size >= LARGE_BYTES);
        pays && IS_ALLOWED.load(Ordering::Relaxed)
    }

    pub fn join(self: &Arc<Self>, access: OFlag) -> Arc<Self> {
        self.is_lasting.fetch_or(access == OFlag::O_RDWR, Ordering::Relaxed);
        Arc::clone(self)
    }

    pub fn is_lasting(&self) -> bool {
        self.is_lasting.load(Ordering::Relaxed)
    }

    /// Nothing, if the kernel refuses. It does for want of `CAP_SYS_ADMIN`, and on a stacked file system.
    pub fn id(
        &self,
        file: &File,
        register: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> Option<&BackingId> {
        let refused = |error: &io::Error| {
            tracing::debug!("the kernel will not pass files through: {error}");
            IS_ALLOWED.store(false, Ordering::Relaxed);
        };
        self.id.get_or_init(|| register(file).inspect_err(refused).ok()).as_ref()
    }
}
