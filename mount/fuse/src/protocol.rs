//! What the face and an engine say to each other. An upgrade puts a new engine behind an old face,
//! so any change to these types, or to those inside them, needs a new [`VERSION`].

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use relayfile_state::{
    RelPath, RemoteRoot,
    changes::Verb,
    coverage::{Coverage, EvictedFile},
};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// The face's first words, which come with a descriptor of the directory beneath the mount.
/// They keep this shape in every version, so that a mismatch can be explained.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub allow_other: bool,
    /// The listing has no times, so gaps show this one.
    pub began_at: SystemTime,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Options {
    pub allow_other: bool,
    /// How long a call waits for an engine, a listing or a file before it fails with `EIO`.
    pub timeout: Duration,
    /// How long the kernel trusts a name or attributes that nothing has invalidated.
    pub ttl: Duration,
}

/// Those of a mirror's settings that change what the face does.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terms {
    pub root: RemoteRoot,
    pub is_read_only: bool,
    pub lazy_repos: bool,
    pub gitignore: bool,
    pub coverage: Coverage,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToFace {
    /// Comes first, and only from the process that has the directory's lock.
    Attach(Terms),
    /// Mounts, unless that has been done. Answered once the mount works.
    Mount(PathBuf, Options),
    /// Whether there are gaps, and the token's scopes.
    Standing(bool, Vec<String>),
    EvictedFiles(BTreeMap<RelPath, EvictedFile>),
    EvictedFile(RelPath, Option<EvictedFile>),
    /// With a verb, it is also to be told to those who watch the mount.
    Changed(RelPath, Option<Verb>),
    /// Answered once the changes before it show.
    Settle,
    /// Answered once the disk has what was stored in shared maps.
    WriteBack,
    /// Whether a user has lately removed the evictable file.
    HasRemoved(RelPath),
    /// Answered by the file's `Look`, unless it is in use. No call then reaches it until `Release`.
    Hold(RelPath),
    Release,
    /// Unmounts, after serving a busy mount for up to this long.
    Leave(Duration),
}

/// The questions are those of [`relayfile_syncer::Mirror`], and have the same answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToEngine {
    Gaps(RelPath),
    Gap(RelPath),
    Fetch(RelPath),
    Materialize(RelPath),
    Discard(RelPath),
    Empty(RelPath),
    Opened(RelPath),
    /// The engine keeps the ticket under this number, and answers whether its source is a gap.
    PrepareMove(u64, RelPath, RelPath),
    CommitMove(u64),
    DropTicket(u64),
    /// A warning, or with `false` a line for debugging.
    Log(bool, String),
    /// The mount has gone in good order, and the face exits on the answer. It says whether the disk
    /// has all that was stored in shared maps.
    Left(bool),
}
