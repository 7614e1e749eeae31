//! One path's three trees: what the service has, what was last agreed, and what the disk has.
//!
//! A row stores observations, never work. Work is derived from it, so a crash is an ordinary start.

use std::num::NonZeroU64;

use compact_str::CompactString;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Hash, RelPath};

/// The service's name for one write. Only ever a precondition: it has no order, and a reset
/// service reuses it for other bytes.
pub type Revision = CompactString;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Row {
    pub remote: Remote,
    /// Set in a stored row whose remote side a reply has shown, and no event up to the stored cursor.
    #[serde(skip_serializing_if = "is_default")]
    pub awaited: Option<Awaited>,
    /// Reports about `remote` crossed each other, or it is inferred; a read must settle it.
    #[serde(skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub base: Option<Content>,
    /// Names conflict copies. It outlives a base that is dropped in doubt, and then shows that the path is tracked.
    #[serde(skip_serializing_if = "is_default")]
    pub base_revision: Revision,
    #[serde(skip_serializing_if = "is_default")]
    pub local: Local,
    /// Of the last file that was at the path, even if it has gone or has no stamp.
    #[serde(skip_serializing_if = "is_default")]
    pub inode: Option<NonZeroU64>,
    /// The path is one half of a local rename, and the service has yet to be told of this half.
    #[serde(skip_serializing_if = "is_default")]
    pub renamed: bool,
    /// The local bytes may be old, or lost to the service. They are neither sent nor
    /// overwritten without a copy.
    #[serde(skip_serializing_if = "is_default")]
    pub unvouched: bool,
    /// The path vanished on one side in a mass delete, which awaits `resolve`.
    #[serde(skip_serializing_if = "is_default")]
    pub held: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub intent: Option<Box<Intent>>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What kind of reply has shown a version.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Awaited {
    Read,
    /// If the event of our own write never comes, the service has lost it.
    Write,
}

/// Stands for the revision of a base that has not been fetched, or that a journal of format 1 named.
pub const UNKNOWN_REVISION: &str = "0";

/// What two sides must share to be equal, and the one mode bit whose changes are followed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    /// For a symlink, of its target.
    pub hash: Hash,
    pub kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    File,
    Executable,
    Symlink,
}

impl Kind {
    pub fn of(is_symlink: bool, mode: Option<u16>) -> Self {
        if is_symlink { Self::Symlink } else { Self::of_file(mode.unwrap_or(0).into()) }
    }

    pub fn of_file(mode: u32) -> Self {
        if mode & 0o100 == 0 { Self::File } else { Self::Executable }
    }
}

impl Content {
    /// Equality of bytes, whatever the mode.
    pub fn same_bytes(&self, other: &Self) -> bool {
        self.hash == other.hash && (self.kind == Kind::Symlink) == (other.kind == Kind::Symlink)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Remote {
    /// The service has said nothing of this path, which does not mean that it lacks it.
    #[default]
    Unknown,
    Absent,
    File(Version),
}

/// A file as the service describes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    pub revision: Revision,
    /// Hosted services may leave it out of listings and events.
    pub hash: Option<Hash>,
    /// An estimate until the file is read: listings give the length of the encoded text.
    pub size: u64,
    pub symlink: bool,
    /// Permission bits, where the service keeps them.
    pub mode: Option<u16>,
}

impl Version {
    pub fn kind(&self) -> Kind {
        Kind::of(self.symlink, self.mode)
    }

    pub fn content(&self) -> Option<Content> {
        Some(Content { hash: self.hash?, kind: self.kind() })
    }

    pub fn omits_mode(&self) -> bool {
        self.mode.is_none() && !self.symlink
    }
}

impl Remote {
    pub fn version(&self) -> Option<&Version> {
        match self {
            Self::File(version) => Some(version),
            Self::Unknown | Self::Absent => None,
        }
    }

    pub fn revision(&self) -> Option<&Revision> {
        Some(&self.version()?.revision)
    }

    /// Nothing, too, for a file whose hash is not known.
    pub fn content(&self) -> Option<Content> {
        self.version()?.content()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Local {
    #[default]
    Absent,
    /// `stamp` is missing when the file was read so soon after a write that another write could
    /// leave it unchanged.
    File { content: Content, stamp: Option<Stamp> },
    /// Something is there that cannot be read or synced, which is not a deletion.
    Opaque,
}

impl Local {
    pub fn content(&self) -> Option<Content> {
        match self {
            Self::File { content, .. } => Some(*content),
            Self::Absent | Self::Opaque => None,
        }
    }
}

/// While this stays the same, a file's bytes have too. Times are in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
}

/// What the disk has of a synced file whose flush has failed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Damage {
    pub expected: Content,
    /// Nothing, if somebody may have written the file since.
    pub found: Option<Content>,
}

/// A step that has begun, and that may or may not have taken effect.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Intent {
    /// If the disk holds `local` (nothing, for a removal), the base is `base`. If not, `doubt` still stands.
    Place {
        local: Option<Content>,
        base: Option<Content>,
        /// Of `base`.
        #[serde(default)]
        revision: Option<Revision>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        doubt: Option<Sending>,
        /// Whether the step is known to have reached the disk, whatever is there now.
        #[serde(default, skip_serializing_if = "is_default")]
        is_done: bool,
    },
    Send(Sending),
    /// The file was renamed before it was fetched; its content belongs at `to`.
    Move {
        to: RelPath,
        /// The one that was renamed.
        #[serde(default)]
        revision: Option<Revision>,
    },
}

/// A write whose outcome is not known.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sending {
    /// Nothing, for a delete.
    pub content: Option<Content>,
    /// The precondition; nothing, for a create.
    pub revision: Option<Revision>,
    /// A repeat carries the same key, so that the service applies it once.
    pub key: String,
    #[serde(default)]
    pub sent_at: Timestamp,
    /// Unanswered writes under the same precondition, any one of which may yet land instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Option<Content>>,
    /// Set in a stored row, if an event or the reply to a commit has shown one of them landing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub landing: Option<Landing>,
    /// The id of the fork whose commit would apply it, if it is part of a publication.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<String>,
}

/// What the feed has shown of a write in doubt.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Landing {
    /// Nothing, for a delete.
    pub content: Option<Content>,
    /// Whether the path has since gone back to what the write was conditional on.
    pub is_undone: bool,
}

impl Sending {
    /// In upstream's form, which receipts are named after.
    pub fn new_key(random: u128) -> String {
        format!("mountcmd_{random:032x}")
    }

    /// Every write that may have landed, newest first.
    pub fn candidates(&self) -> impl Iterator<Item = Option<Content>> + '_ {
        std::iter::once(self.content).chain(self.earlier.iter().copied())
    }
}

impl Row {
    /// Remote, base and local.
    pub fn trees(&self) -> [Option<Content>; 3] {
        [self.remote.content(), self.base, self.local.content()]
    }

    /// Whether the service has a file that has never been on disk.
    pub fn is_only_remote(&self) -> bool {
        self.remote.version().is_some() && self.base.is_none() && self.local == Local::Absent
    }

    /// Whether the row says nothing that its absence would not.
    pub fn is_spent(&self) -> bool {
        let nowhere =
            self.remote.version().is_none() && self.base.is_none() && self.local == Local::Absent;
        nowhere && self.intent.is_none() && !self.unconfirmed && self.awaited.is_none()
    }

    pub fn inode(&self) -> Option<u64> {
        self.inode.map(u64::from)
    }

    pub fn set_inode(&mut self, inode: Option<u64>) {
        self.inode = inode.and_then(NonZeroU64::new);
    }

    /// Bytes that are nobody's edit become the base, so that the service's version replaces them. Any
    /// others get no base, and so are kept as a conflict.
    pub fn take_damage(&mut self, Damage { expected, found }: Damage) {
        if self.base.is_some_and(|base| base.same_bytes(&expected)) {
            self.base = found;
            self.local = Local::File { content: found.unwrap_or(expected), stamp: None };
        }
    }

    /// After a reset, nothing that the service said holds, and the base may exist only here.
    pub fn forget_service(&mut self) {
        (self.remote, self.unconfirmed, self.awaited) = (Remote::Unknown, false, None);
        // The revision may be given again, to another file.
        if let Some(Intent::Move { revision, .. }) = self.intent.as_deref_mut() {
            *revision = Some(UNKNOWN_REVISION.into());
        }
        self.unvouched |= self.base.is_some();
        self.replace_landing(None);
    }

    /// Returns the one that its write in doubt had.
    pub fn replace_landing(&mut self, landing: Option<Landing>) -> Option<Landing> {
        let Some(Intent::Send(sending)) = self.intent.as_deref_mut() else { return None };
        std::mem::replace(&mut sending.landing, landing)
    }

    pub fn sending(&self) -> Option<&Sending> {
        match self.intent.as_deref() {
            Some(Intent::Send(sending)) => Some(sending),
            _ => None,
        }
    }

    pub fn moving_to(&self) -> Option<&RelPath> {
        match self.intent.as_deref() {
            Some(Intent::Move { to, .. }) => Some(to),
            _ => None,
        }
    }

    /// Whether a peer has written the path since its gap was renamed, and so has made another file.
    pub fn is_rewritten_since_move(&self) -> bool {
        let Some(Intent::Move { revision: Some(moved), .. }) = self.intent.as_deref() else {
            return false;
        };
        Some(moved) != self.remote.revision()
    }
}
