//! The public `.relay/state.json`: its schema, and the rule that says when a mirror is ready.
//!
//! Launchers scrape this file with `sed`, so it is one line and each counter's key occurs once.

use std::{collections::BTreeMap, path::PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Code;

pub const SCHEMA_VERSION: u32 = 1;
/// The file's name inside `.relay/`.
pub const FILE_NAME: &str = "state.json";
/// How many paths each list names, so that a write costs the same for any workspace.
pub const LIST_CAP: usize = 100;

/// Applies the readiness rule to a file's bytes, whichever implementation wrote them.
pub fn guard_passes_on(state_json: &[u8]) -> serde_json::Result<bool> {
    let state: serde_json::Value = serde_json::from_slice(state_json)?;
    let reconciled = state["lastSuccessfulReconcileAt"].as_str();
    Ok(state["bootstrap"].is_null() && reconciled.is_some_and(|time| !time.trim().is_empty()))
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub schema_version: u32,
    pub workspace_id: String,
    pub remote_root: String,
    pub local_root: PathBuf,
    pub mode: String,
    pub sync_mode: String,
    pub interval_ms: u64,
    pub writer: Writer,
    pub status: Status,
    pub states: States,
    /// Always written; null exactly when the guard passes.
    pub bootstrap: Option<Bootstrap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_reconcile_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_successful_reconcile_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale_after: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reconcile_age_secs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_event_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_applied_revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<LastError>,
    /// Files on the service below the root.
    pub tracked_files: u64,
    /// Remote changes that are known and not yet on disk.
    pub pending_downloads: u64,
    pub pending_writeback: u64,
    pub pending_conflicts: u64,
    pub denied_paths: u64,
    pub held_deletes: HeldDeletes,
    pub outbox: Outbox,
    /// By remote path, only those not in sync. Left out under `--low-memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<BTreeMap<String, FileState>>,
    pub skipped_paths: Vec<PathNote>,
    pub skipped_paths_total: u64,
    pub event_listener: EventListener,
    pub counters: Counters,
    /// Milliseconds from the start of the bootstrap to the end of each phase.
    pub timings: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub low_memory: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cred_expires_in_secs: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<BranchReport>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BranchReport {
    pub name: String,
    pub expires_at: Option<Timestamp>,
}

impl Report {
    pub fn is_ready(&self) -> bool {
        self.bootstrap.is_none() && self.last_successful_reconcile_at.is_some()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    pub pid: u32,
    pub version: String,
    pub commit: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    #[default]
    Bootstrapping,
    Stalled,
    Offline,
    WritebackNeedsAttention,
    Conflict,
    WritebackPending,
    Syncing,
    Stale,
    Ready,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct States {
    pub stale: bool,
    pub offline: bool,
    pub syncing: bool,
    pub has_conflicts: bool,
    pub has_pending_writeback: bool,
    pub outbox_needs_attention: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    /// `bootstrapping` or `stalled`.
    pub phase: Status,
    pub files_synced: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_total: Option<u64>,
    pub bytes_synced: u64,
    /// Known once the listing is complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_total: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    pub directories_pending: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastError {
    pub kind: ErrorKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_code: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    pub message: String,
    pub at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The network, 429 or 5xx.
    Offline,
    Http,
    Conflict,
    BootstrapStalled,
    Error,
}

/// Deletes that await `resolve`, by the side on which the files vanished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct HeldDeletes {
    pub local: u64,
    pub remote: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Outbox {
    pub pending: u64,
    pub needs_attention: u64,
    /// Stored writes that a provider then failed to take.
    pub failed: u64,
    pub acked: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileState {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dirty: bool,
    pub status: FileStatus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FileStatus {
    Ready,
    Conflict,
    WriteDenied,
    ReadDenied,
    WritebackPending,
    WritebackSkipped,
}

/// A path, and why it is worth naming.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathNote {
    pub path: String,
    pub reason: String,
    /// Where the path has a cause of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
}

impl PathNote {
    pub fn new(path: impl ToString, reason: impl ToString) -> Self {
        Self { path: path.to_string(), reason: reason.to_string(), code: None }
    }

    pub fn because(self, code: Code) -> Self {
        Self { code: Some(code), ..self }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EventListener {
    /// `websocket`, `poll` or `disabled`.
    pub mode: String,
    /// `listening`, `connecting`, `reconnecting`, `polling` or `disabled`.
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_connected_at: Option<Timestamp>,
}

/// Totals since this process started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counters {
    pub calls: u64,
    pub failed_calls: u64,
    pub events: u64,
    pub files_downloaded: u64,
    pub bytes_downloaded: u64,
    pub files_uploaded: u64,
    pub bytes_uploaded: u64,
    pub merges: u64,
    /// How often bytes were replaced or removed, here or on the service, with no copy in the history.
    pub waivers: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_needs_no_bootstrap_and_a_reconcile() {
        for (state, passes) in [
            (r#"{"bootstrap":null,"lastSuccessfulReconcileAt":"2026-01-01T00:00:00Z"}"#, true),
            (r#"{"lastSuccessfulReconcileAt":"2026-01-01T00:00:00Z"}"#, true),
            (r#"{"bootstrap":{},"lastSuccessfulReconcileAt":"2026-01-01T00:00:00Z"}"#, false),
            (r#"{"bootstrap":null,"lastSuccessfulReconcileAt":" "}"#, false),
            (r#"{"bootstrap":null,"status":"ready"}"#, false),
            ("[]", false),
        ] {
            assert_eq!(guard_passes_on(state.as_bytes()).unwrap(), passes, "{state}");
        }
    }

    #[test]
    fn the_writer_and_the_guard_agree() {
        for bootstrap in [None, Some(Bootstrap::default())] {
            for last_successful_reconcile_at in [None, Some(Timestamp::UNIX_EPOCH)] {
                let report = Report {
                    bootstrap: bootstrap.clone(),
                    last_successful_reconcile_at,
                    ..Report::default()
                };
                let text = serde_json::to_string(&report).unwrap();
                assert_eq!(guard_passes_on(text.as_bytes()).unwrap(), report.is_ready());
                assert_eq!(text.matches("\"bootstrap\":").count(), 1);
                assert_eq!(text.matches("\"pendingWriteback\":").count(), 1);
            }
        }
    }
}
