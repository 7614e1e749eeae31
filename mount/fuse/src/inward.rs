//! The one safe way for this process to look into its own mount.
//!
//! A thread that waits for a FUSE reply cannot be killed once its request has been read. If it shares
//! the descriptor of `/dev/fuse`, SIGKILL then takes the threads that would answer but leaves the
//! connection open: the process, its lock and the mount would all hang for ever.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    panic,
    path::Path,
    thread,
};

/// Blocking.
pub fn stat_inward(path: &Path) -> io::Result<fs::Metadata> {
    apart(|| fs::metadata(path))
}

/// Reads the start of a file, and drops it. Blocking.
pub(super) fn read_inward(path: &Path) -> io::Result<()> {
    // Without O_NONBLOCK, a FIFO planted here would hang the open.
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    apart(|| {
        fs::File::options().read(true).custom_flags(flags).open(path)?.read(&mut [0]).map(drop)
    })
}

/// Runs `call` on a thread that holds none of the process's descriptors, so it must use none.
fn apart<T: Send>(call: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let look = || {
        drop_descriptors();
        call()
    };
    thread::scope(|scope| {
        let looker = thread::Builder::new().spawn_scoped(scope, look)?;
        looker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// For a new thread, which from then on may use only descriptors that it opens itself.
pub(super) fn drop_descriptors() {
    // A kernel before 5.9 refuses this, and the look is then worth its brief risk.
    // SAFETY: `CLOSE_RANGE_UNSHARE` first gives this thread a table of its own, so no other thread
    // loses a descriptor. This one owns none yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
}
