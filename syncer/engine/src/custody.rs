//! Where bytes go before they are destroyed.

use std::io;

use relayfile_state::{Hash, RelPath};

use crate::local::Reading;

/// Where versions are kept, by their hash, outside the mirror.
pub trait Store {
    /// Begins to keep these bytes as a version of `path`, for a week. Unless they are `pinned`, they give
    /// way when the history is over its size.
    fn keep(&mut self, path: &RelPath, reading: &Reading, pinned: bool) -> io::Result<()>;

    /// Does not wait.
    fn kept(&mut self, hash: Hash) -> Kept;

    /// Waits until nothing is [`Kept::Pending`].
    fn wait(&mut self);

    /// Sees to it that the service's version is kept before the next write of `remote_path` leaves.
    /// Returns false if the history has no room for it.
    fn keep_remote(
        &mut self,
        path: &RelPath,
        remote_path: String,
        hash: Hash,
        size: u64,
        is_delete: bool,
    ) -> bool;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kept {
    /// It would outlast a power cut.
    Flushed,
    Pending,
    /// It is not pinned, and the history has no room for it.
    NoRoom,
    /// Nobody has asked for it, or its write or its flush has failed.
    Missing,
}
