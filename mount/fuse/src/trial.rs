//! Whether a mount that the kernel has accepted also works. gVisor accepts one, and then refuses
//! every invalidation, so that no remote change would ever show.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::mpsc,
    thread,
    time::Duration,
};

use fuser::{Filesystem, INodeNo, Notifier, Session};
use relayfile_state::{RELAY_DIR, identity};

use super::host::drop_descriptors;

/// A read takes well under a millisecond, and no service is involved.
const READ_LIMIT: Duration = Duration::from_secs(10);

/// Needs no dispatcher, so it can come before any call is served.
pub(super) fn invalidate(notifier: &Notifier) -> io::Result<()> {
    notifier.inval_inode(INodeNo::ROOT, -1, 0).map_err(|error| {
        io::Error::other(format!(
            "this kernel refuses to drop its caches ({error}), so remote changes would not show"
        ))
    })
}

/// Reads a file of ours through the mount at `dir`. Blocking.
pub(super) fn read(dir: &Path) -> io::Result<()> {
    let file = dir.join(RELAY_DIR).join(identity::FILE_NAME);
    let (answer, answered) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        drop_descriptors();
        // Without O_NONBLOCK, a FIFO planted here would hang the open.
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let opened = File::options().read(true).custom_flags(flags).open(file);
        answer.send(opened.and_then(|mut file| file.read(&mut [0])))
    })?;
    match answered.recv_timeout(READ_LIMIT).unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
        // Somebody has removed it, which the mount has shown.
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(io::Error::other(format!("a read through the new mount fails: {error}")))
        }
        _ => Ok(()),
    }
}

/// Mounts an empty file system over `scratch` for a moment, and tries an invalidation. Blocking.
pub fn rehearse(scratch: &Path) -> io::Result<()> {
    struct Empty;
    impl Filesystem for Empty {}
    invalidate(&Session::new(Empty, scratch, &fuser::Config::default())?.notifier())
}
