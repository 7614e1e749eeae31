//! What the engine may ask of the service, and what comes back, as plain values.
//!
//! Paths here are the service's own: absolute, exact and untrusted.

use bytes::Bytes;
pub use relayfile_state::Body;
use relayfile_state::{
    Hash,
    row::{Kind, Revision, Version},
};

use super::Failure;
use crate::custody::Permit;

/// The most paths that one bulk read takes, and the most bytes that their names add up to.
pub const BULK_READ_PATHS: usize = 32;
pub const BULK_READ_PATH_BYTES: usize = 32 << 10;

#[derive(Debug, Clone)]
pub enum Call {
    /// Answered by [`Reply::Features`].
    Health,
    /// One page of the feed, oldest first. Answered by [`Reply::Events`].
    Events { after: Option<String> },
    /// The event just before `before`, or the newest of all. Answered by [`Reply::Event`].
    EventBefore { before: Option<String> },
    /// Answered by [`Reply::Page`].
    Tree { path: String, depth: u32, cursor: Option<String> },
    /// Files are handed over in parts as they arrive; [`Reply::Exported`] follows the closing bracket.
    Export { path: String },
    /// Answered by [`Reply::Files`], with one item.
    Read { path: String },
    /// Answered by [`Reply::Files`], with one item a path, in order.
    BulkRead { paths: Vec<String> },
    /// Answered by [`Reply::Written`], with one item an upload, in order.
    Write(Vec<Upload>),
    /// Answered by [`Reply::Written`], with one item.
    Delete { path: String, revision: Permit },
}

/// A failure that concerns one path is that item's, even in a call about one path. Any other
/// fails the call, unless some of its writes are already settled.
#[derive(Debug)]
pub enum Reply {
    Features(Features),
    Events { events: Vec<Event>, more: bool },
    Event(Option<Event>),
    Page(Page),
    Exported,
    Files(Vec<Result<Fetched, Failure>>),
    Written(Vec<Result<Stored, Failure>>),
}

impl Reply {
    /// The one item of the reply to a [`Call::Read`].
    pub fn into_file(self) -> Result<Result<Fetched, Failure>, Failure> {
        let Self::Files(mut items) = self else { return Err(Failure::mismatched()) };
        items.pop().ok_or_else(Failure::mismatched)
    }

    /// The one item of the reply to a delete, or to a write of one file.
    pub fn into_stored(self) -> Result<Result<Stored, Failure>, Failure> {
        let Self::Written(mut items) = self else { return Err(Failure::mismatched()) };
        items.pop().ok_or_else(Failure::mismatched)
    }
}

/// What `/health` offers. Nothing newer than the oldest service is sent unless it is named here.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Features {
    /// `symlink-v1`: symlinks and modes.
    pub symlinks: bool,
    /// `file-stream-v1`.
    pub raw_upload: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Page {
    pub entries: Vec<Entry>,
    pub next_cursor: Option<String>,
    /// Files at any depth below the listed directory, where the service says.
    pub total_files: Option<u64>,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub path: String,
    /// Nothing, for a directory.
    pub version: Option<Version>,
}

/// A file's exact bytes (a symlink's target). `version.hash` and `version.size` are always those
/// of `bytes`, and equal to the hash that the service claimed, if it claimed one.
#[derive(Debug, Clone)]
pub struct Fetched {
    pub path: String,
    pub version: Version,
    pub bytes: Bytes,
    /// Whether it did claim one.
    pub checked: bool,
}

#[derive(Debug, Clone)]
pub struct Event {
    /// Empty only for a socket message that could not be read, which must not move the cursor.
    pub id: String,
    /// The service's text, compared only for equality: it tells an id from its reuse after a reset.
    pub timestamp: String,
    pub change: Change,
}

#[derive(Debug, Clone)]
pub enum Change {
    /// `bytes` is inline content that matched its hash; `version` then describes it as in [`Fetched`].
    Written {
        path: String,
        version: Version,
        bytes: Option<Bytes>,
        /// Whether the service says that the write created the file.
        is_new: bool,
    },
    Deleted {
        path: String,
        revision: Revision,
    },
    /// Anything may have changed: compare in full.
    Reconcile,
    /// Changes no file, but still moves the cursor.
    Other,
}

/// One conditional write.
#[derive(Debug, Clone)]
pub struct Upload {
    pub path: String,
    /// The revision to replace; nothing, to create.
    pub revision: Option<Permit>,
    /// Unless it still has `hash`, the write must not complete: it fails with `FailureKind::Changed`.
    pub body: Body,
    pub hash: Hash,
    /// `body` is then the target.
    pub symlink: bool,
    pub mode: Option<u16>,
    /// Whether the service may hold the file as another kind, or else a new file is no plain one.
    pub kind_is_news: bool,
    /// Whether the body may travel as plain bytes.
    pub raw: bool,
    pub identity: ContentIdentity,
}

impl Upload {
    pub fn kind(&self) -> Kind {
        Kind::of(self.symlink, self.mode)
    }
}

/// Lets the service recognise a repeat of a write, and apply it once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ContentIdentity {
    pub kind: &'static str,
    pub key: String,
    pub ttl_seconds: u32,
}

/// The service has the write, or the delete.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    /// Missing where the service did not say; it must then be read back.
    pub revision: Option<Revision>,
    pub op_id: Option<String>,
    /// Whether this may be the answer to an earlier write with the same identity.
    pub remembered: bool,
}
