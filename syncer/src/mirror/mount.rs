//! What stands between the mirror's users and its directory: a FUSE mount, and the kernel's caches of it.

use std::{collections::BTreeMap, time::SystemTime};

use futures_channel::oneshot;
use relayfile_state::{
    RelPath,
    changes::Verb,
    coverage::{EvictedFile, Look},
};

/// It may be older than the engine, and may outlive it. Only the calls that return something block.
pub trait Mount: Send + Sync {
    /// The time that its gaps show.
    fn began_at(&self) -> SystemTime;
    /// Whether the service may have files that the disk lacks, and the token's scopes.
    fn set_standing(&self, has_gaps: bool, scopes: &[String]);
    /// How the files that were evicted are to look, since a mount must describe them with no engine.
    fn set_evicted_files(&self, all: BTreeMap<RelPath, EvictedFile>);
    fn set_evicted_file(&self, path: &RelPath, file: Option<&EvictedFile>);

    /// `path` has changed on disk or as a gap.
    fn invalidate(&self, path: &RelPath);
    /// Like `invalidate`, for a change that the mirror's users did not make and may be watching for.
    fn announce(&self, path: &RelPath, change: Verb);
    /// Answers once the users see every change that it has been told of.
    fn settle(&self, done: oneshot::Sender<()>);
    /// Starts handing the disk what only the kernel holds, and answers once all of that is there.
    fn write_back(&self, done: oneshot::Sender<()>);

    /// Unless the file is in use, runs `remove` while no user can reach it, with how it looks to them.
    /// Returns whether it has gone.
    fn evict(&self, path: &RelPath, remove: &mut dyn FnMut(Look) -> bool) -> bool;
    /// Whether a user has lately removed the file, which could otherwise have been evicted.
    fn has_removed(&self, path: &RelPath) -> bool;
}
