//! A mirror that holds only part of its workspace: what was asked for, what the index keeps about
//! it, and what `state.json` says.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Hash, RelPath, row::Revision};

/// How much of the workspace a mirror holds. The default is all of it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Coverage {
    /// Gitignore patterns of what is listed and fetched only when somebody asks.
    pub lazy: Vec<String>,
    /// And of what is never fetched or sent.
    pub exclude: Vec<String>,
    /// The most that lazy files and their merge bases may take.
    pub cache_max_bytes: Option<u64>,
}

/// The key `coverage` of `state.json`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CoverageReport {
    #[serde(flatten)]
    pub coverage: Coverage,
    pub pinned_paths: u64,
    pub unlisted_directories: u64,
    /// Nothing, without a limit.
    pub cache_bytes: Option<u64>,
    /// Whether what may not be evicted keeps the cache over its limit.
    pub cache_over_size: bool,
}

/// What the rows were kept under.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terms {
    pub lazy: Vec<String>,
    pub exclude: Vec<String>,
    /// Files and directories that `ready PATH` has asked for.
    pub pins: BTreeSet<RelPath>,
}

/// Of a lazy file that is, or was, in the cache.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CacheRecord {
    /// If the file is missing, it was evicted and not deleted. This is flushed before it goes.
    pub may_go: bool,
    /// The machine's boot in which that was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<u32>,
    /// Whether it is known to have no merge base.
    pub is_binary: bool,
    #[serde(rename = "likeness")]
    pub evicted_file: Option<EvictedFile>,
}

/// How a file looked when it was evicted, which it goes on doing until it changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EvictedFile {
    pub revision: Revision,
    /// Nothing, once a peer has changed the file. Only the times, which are those of the change, then count.
    pub hash: Option<Hash>,
    #[serde(flatten)]
    pub look: Look,
}

/// What `stat` says through the mount. Times are in nanoseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Look {
    pub inode: u64,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub ctime: i64,
}
