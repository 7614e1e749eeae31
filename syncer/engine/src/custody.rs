//! The one gate through which a user's bytes are destroyed, on disk or on the service.
//!
//! Everything else can only set a file aside, or create one. [`Disk::unlink`] takes a token, and a write
//! that replaces a revision takes a [`Permit`]; only this module can make either. So whatever a caller has
//! guessed, the bytes have another copy, or their loss is a [`Waiver`] with a name.

use std::{io, ops::Deref};

use relayfile_state::{
    Hash, RELAY_DIR, RelPath,
    row::{Content, Revision, Stamp, Version},
};

use crate::local::{Disk, Node, Reading};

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
        old: Content,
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

/// Why bytes are destroyed with no copy here.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Waiver {
    /// They are more than `--history-max-size` allows.
    NoRoom,
    /// The service has them, as a drain of the feed has shown, and the FUSE face has no caller in the file.
    Evicted,
    /// The service no longer lets them be read.
    Denied,
    /// The service has named them with no hash, and a user has removed or overwritten them unread.
    Unread,
    /// They are a clone's copy of a file under a name that a newer one has taken over.
    Superseded,
    /// Upstream's command line has queued the write, and its own mount would have made it.
    Queued,
    /// They are in a fork: what a branch held before, which this mirror has taken or merged.
    Branch,
}

/// Where else the bytes of a file are.
pub enum Backup<'a> {
    Store(&'a mut dyn Store),
    /// Another file in the mirror.
    File(&'a str),
    Waived(Waiver),
}

/// What a file had when it was read.
#[derive(Debug, Clone, Copy)]
pub struct Hashed {
    content: Content,
    stamp: Option<Stamp>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unlinked {
    Gone,
    Waived(Waiver),
    /// The file stays: it may have a writer.
    InUse,
    /// The file stays: it has other bytes.
    Changed,
    /// The file stays: its copy is not flushed, or there is none.
    NotKept,
}

/// Leave to unlink one file.
#[derive(Debug)]
pub struct Unlink<'a>(&'a str);

/// Leave to overwrite or delete one revision on the service.
#[derive(Debug, Clone, PartialEq)]
pub struct Permit(Revision);

/// Unlinks a file that has been set aside below `.relay/`, where no program opens it by its name: if it
/// has no writer, its bytes are as `hashed`, and they have their `backup`.
pub fn unlink(
    disk: &mut dyn Disk,
    file: &str,
    hashed: Hashed,
    backup: Backup<'_>,
) -> io::Result<Unlinked> {
    if !file.strip_prefix(RELAY_DIR).is_some_and(|rest| rest.starts_with('/')) {
        return Err(io::Error::other(format!("{file} cannot be removed before it is set aside")));
    }
    // Asked before the bytes are looked at: a writer that closes in between has then written already.
    let is_vouched_for = matches!(backup, Backup::Waived(Waiver::Evicted));
    if disk.has_writer(file).unwrap_or(!is_vouched_for) {
        return Ok(Unlinked::InUse);
    }
    if !hashed.is_current(disk.stat(file)?) && !disk.read(file)?.content.same_bytes(&hashed.content)
    {
        return Ok(Unlinked::Changed);
    }
    let outcome = match backup {
        Backup::Store(store) => match store.kept(hashed.content.hash) {
            Kept::Flushed => Unlinked::Gone,
            Kept::NoRoom => Unlinked::Waived(Waiver::NoRoom),
            Kept::Pending | Kept::Missing => return Ok(Unlinked::NotKept),
        },
        Backup::File(other)
            if other != file && disk.read(other)?.content.same_bytes(&hashed.content) =>
        {
            disk.flush(other).map(|()| Unlinked::Gone)?
        }
        Backup::File(_) => return Ok(Unlinked::NotKept),
        Backup::Waived(waiver) => Unlinked::Waived(waiver),
    };
    disk.unlink(Unlink(file)).map(|()| outcome)
}

/// Has the `old` version kept, and permits a write of `new`, or a delete, to destroy it.
pub fn permit(
    store: &mut dyn Store,
    (path, remote_path): (&RelPath, String),
    old: &Version,
    new: Option<Content>,
) -> (Permit, Option<Waiver>) {
    let waiver = match old.content() {
        None => Some(Waiver::Unread),
        Some(content) if new.is_some_and(|new| new.hash == content.hash) => None,
        Some(content) => {
            let is_kept = store.keep_remote(path, remote_path, content, old.size, new.is_none());
            (!is_kept).then_some(Waiver::NoRoom)
        }
    };
    (Permit(old.revision.clone()), waiver)
}

/// Permits a write that keeps nothing.
pub fn waive(remote_path: &str, revision: Revision, waiver: Waiver) -> Permit {
    tracing::debug!("{remote_path} is written with no copy of {revision}: {waiver:?}");
    Permit(revision)
}

impl Hashed {
    pub fn of(reading: &Reading) -> Self {
        Self { content: reading.content, stamp: reading.stamp }
    }

    /// For a file that had `content` at `stamp`, and has been `renamed` since, which changes its ctime.
    pub(crate) fn renamed(content: Content, stamp: Stamp, renamed: Stamp) -> Self {
        Self { content, stamp: Some(Stamp { ctime: renamed.ctime, ..stamp }) }
    }

    pub fn content(&self) -> Content {
        self.content
    }

    /// Whether the file is sure to be unchanged.
    pub fn is_current(&self, node: Node) -> bool {
        matches!(node, Node::File(found) | Node::Symlink(found) if self.stamp == Some(found))
    }
}

impl<'a> Unlink<'a> {
    pub fn path(&self) -> &'a str {
        self.0
    }
}

impl Deref for Permit {
    type Target = Revision;

    fn deref(&self) -> &Revision {
        &self.0
    }
}
