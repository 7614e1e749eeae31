//! What the index knows about the mirror as a whole. It is committed together with the rows,
//! so a cursor never stands ahead of what it announced.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::identity::Epoch;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub epoch: Epoch,
    pub sync_mode: String,
    /// Of the token last used, by which files were made read-only.
    pub scopes: Vec<String>,
    /// Whether repositories may have been left unfetched.
    pub lazy: bool,
    /// Whether `cursor` is in use, and was taken before the rows were listed. It is empty if the feed was.
    pub following: bool,
    pub cursor: Option<Cursor>,
    /// Whether a listing has completed since the cursor was taken.
    pub listed: bool,
    /// An unfinished first listing.
    pub listing: Option<Walk>,
    pub listed_at: Option<Timestamp>,
    /// Whether every listed file has been on disk, flushed.
    pub bootstrapped: bool,
    pub reconciled_at: Option<Timestamp>,
    /// Set until a whole scan has judged every file on disk.
    pub suspicion: Option<Suspicion>,
}

/// The last event applied.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub id: String,
    /// Tells the event from another with its id, after a reset of the service.
    pub timestamp: String,
    /// The number of the last revision that an event has named. Any higher one has its event after this one.
    #[serde(default)]
    pub revision: Option<u64>,
}

/// Why a difference between the disk and a base may not be an edit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Suspicion {
    /// The bases are lost or out of date. A file modified since `synced_until`, in nanoseconds, is
    /// somebody's work; an older one may be something that the service has since deleted.
    #[serde(rename_all = "camelCase")]
    OldIndex { synced_until: i64 },
    /// The directory was wiped, rolled back or reused.
    OldDirectory,
}

/// What remains of a listing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Walk {
    pub spans: Vec<Span>,
    pub total_files: Option<u64>,
}

/// The pages still to come of one remote directory.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Span {
    pub dir: String,
    pub cursor: Option<String>,
    /// The cursor before, for when the entry that `cursor` names has been deleted.
    pub fallback: Option<String>,
    /// Directories with nothing seen below them yet. The service has no empty directories, so
    /// each that is left at the end lies at its depth limit.
    pub unopened: BTreeSet<String>,
    /// The next call asks for the children alone, to split the span among them.
    pub splitting: bool,
}
