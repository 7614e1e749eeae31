//! Receipts for drafts, which launchers look for before they tear a sandbox down.
//!
//! A receipt is written once the service has stored the draft, and that is delivery. What its
//! provider then makes of it is followed in the background and reported, but never waited for.

pub(crate) mod outbox;

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use relayfile_state::{Hash, report::Outbox};
use tokio::{
    runtime::Handle,
    sync::Notify,
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use self::outbox::{Folder, Record};
use crate::{
    local::Root,
    remote::{Client, ContentIdentity, FailureKind, Stored, off_runtime, quote},
};

const DAY_SECONDS: u32 = 24 * 3600;
/// Records kept in each folder: more than one agent's run makes.
const MAX_RECORDS: usize = 1000;
/// An operation is asked about at doubling intervals. On a service with no worker it never ends.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const DENIAL_LOG: &str = ".relay/permissions-denied.log";
const MAX_DENIAL_LOG_BYTES: u64 = 1 << 20;

/// Whether writing this path asks a provider to create something.
pub fn is_draft(remote_path: &str) -> bool {
    let stem = json_stem(remote_path);
    stem.is_some_and(|stem| stem.starts_with("draft") || stem == "create" || is_create_draft(stem))
}

/// The identity of a write. Creating a named draft goes by its content, so that the provider acts
/// once even if another process sends it again; any other write goes by `key`.
pub fn identity(
    workspace: &str,
    remote_path: &str,
    hash: Hash,
    creating: bool,
    key: &str,
) -> ContentIdentity {
    if creating && json_stem(remote_path).is_some_and(is_create_draft) {
        let key = format!("{workspace}:{remote_path}:{hash}");
        return ContentIdentity {
            kind: "mount-writeback-create-draft",
            key,
            ttl_seconds: 30 * DAY_SECONDS,
        };
    }
    ContentIdentity { kind: "mount-command", key: key.to_owned(), ttl_seconds: 7 * DAY_SECONDS }
}

fn json_stem(remote_path: &str) -> Option<&str> {
    remote_path.rsplit('/').next()?.strip_suffix(".json")
}

/// `<name> <uuid>` or `factory-create-*`.
fn is_create_draft(stem: &str) -> bool {
    let is_uuid = |text: &str| {
        text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
    };
    stem.starts_with("factory-create-")
        || stem.rsplit_once(' ').is_some_and(|(name, id)| !name.is_empty() && is_uuid(id))
}

/// Its methods block. Dropping it stops the following, which the next start takes up again.
pub struct Receipts {
    shared: Arc<Shared>,
    follower: JoinHandle<()>,
}

struct Shared {
    root: Root,
    workspace: String,
    /// Locked while the outbox's files change.
    ledger: Mutex<Ledger>,
    recorded: Notify,
}

#[derive(Default)]
struct Ledger {
    /// By key.
    pending: HashMap<String, Pending>,
    acked: u64,
    failed: u64,
    needs_attention: u64,
}

struct Pending {
    op_id: String,
    since: Timestamp,
    due: Instant,
    wait: Duration,
}

impl Receipts {
    /// An outbox that cannot be prepared is reported, and does not keep the mirror from running.
    pub fn start(root: Root, client: Client, runtime: &Handle, workspace: String) -> Self {
        let shared =
            Arc::new(Shared { root, workspace, ledger: Mutex::default(), recorded: Notify::new() });
        warn_on(shared.resume());
        Self { follower: runtime.spawn(follow(shared.clone(), client)), shared }
    }

    /// Notes that the service has stored a write. Anything but a draft needs no receipt.
    pub fn record(
        &self,
        remote_path: &str,
        hash: Hash,
        key: &str,
        stored: &Stored,
    ) -> io::Result<()> {
        if !is_draft(remote_path) {
            return Ok(());
        }
        let Shared { root, workspace, ledger, recorded } = &*self.shared;
        let mut record = Record {
            command_id: key.to_owned(),
            workspace_id: workspace.clone(),
            remote_path: remote_path.to_owned(),
            hash: hash.to_string(),
            first_seen_at: Timestamp::now(),
            op_id: stored.op_id.clone().unwrap_or_default(),
            revision: stored.revision.clone().unwrap_or_default(),
            ..Record::default()
        };
        let mut ledger = ledger.lock();
        if record.op_id.is_empty() {
            // There is nothing to follow, and so no word from the provider to pass on.
            record.dispatch_status = "unknown".to_owned();
            outbox::write(root, Folder::Acked, &mut record)?;
            return ledger.tidy(root);
        }
        record.dispatch_status = "pending".to_owned();
        outbox::write(root, Folder::Pending, &mut record)?;
        recorded.notify_one();
        ledger.track(root, record, FIRST_WAIT)
    }

    pub fn counts(&self) -> Outbox {
        let mut ledger = self.shared.ledger.lock();
        // Removing a marker is how a person says that they have seen it.
        if ledger.needs_attention > 0
            && let Ok(markers) = Folder::Attention.keys(&self.shared.root)
        {
            ledger.needs_attention = markers.len() as u64;
        }
        let Ledger { acked, failed, needs_attention, .. } = *ledger;
        Outbox { pending: ledger.pending.len() as u64, needs_attention, failed, acked }
    }

    /// Adds a line to `.relay/permissions-denied.log`. `action` is `WRITE_DENIED`, `WRITE_REVERTED` or `READ_DENIED`.
    pub fn log_denied(&self, action: &str, path: &str, reason: &str) {
        let line = format!(
            "[{:.0}] {action} {}: {}\n",
            Timestamp::now(),
            path.escape_debug(),
            quote(reason, "")
        );
        if let Err(error) =
            self.shared.root.append_file(DENIAL_LOG.as_ref(), line.as_bytes(), MAX_DENIAL_LOG_BYTES)
        {
            tracing::warn!("cannot write {DENIAL_LOG}: {error}");
        }
    }
}

impl Drop for Receipts {
    fn drop(&mut self) {
        self.follower.abort();
    }
}

fn warn_on(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(
            "cannot keep .relay/outbox up to date: {error}; launchers may miss receipts until that is mended"
        );
    }
}

impl Ledger {
    fn track(&mut self, root: &Root, record: Record, wait: Duration) -> io::Result<()> {
        let pending = Pending {
            op_id: record.op_id,
            since: record.first_seen_at,
            due: Instant::now() + wait,
            wait,
        };
        self.pending.insert(record.command_id, pending);
        if self.pending.len() > MAX_RECORDS
            && let Some(oldest) =
                self.pending.iter().min_by_key(|(_, it)| it.since).map(|(key, _)| key.clone())
        {
            self.pending.remove(&oldest);
            outbox::remove(root, Folder::Pending, &oldest)?;
        }
        Ok(())
    }

    fn tidy(&mut self, root: &Root) -> io::Result<()> {
        self.acked = outbox::prune(root, Folder::Acked, MAX_RECORDS)?;
        self.failed = outbox::prune(root, Folder::Failed, MAX_RECORDS)?;
        self.needs_attention = outbox::prune(root, Folder::Attention, MAX_RECORDS)?;
        Ok(())
    }
}

impl Shared {
    /// Takes up the receipts of earlier runs, upstream's included.
    fn resume(&self) -> io::Result<()> {
        outbox::prepare(&self.root)?;
        let mut ledger = self.ledger.lock();
        for record in outbox::pending(&self.root)? {
            if !record.op_id.is_empty() && record.workspace_id == self.workspace {
                ledger.track(&self.root, record, Duration::ZERO)?;
            }
        }
        ledger.tidy(&self.root)
    }

    /// The time, key and operation of the next question.
    fn next(&self) -> Option<(Instant, String, String)> {
        let ledger = self.ledger.lock();
        let (key, pending) = ledger.pending.iter().min_by_key(|(_, pending)| pending.due)?;
        Some((pending.due, key.clone(), pending.op_id.clone()))
    }

    fn postpone(&self, key: &str, least: Duration) {
        if let Some(pending) = self.ledger.lock().pending.get_mut(key) {
            pending.wait = (pending.wait * 2).clamp(least, LONGEST_WAIT);
            pending.due = Instant::now() + pending.wait;
        }
    }

    /// Moves a record out of `pending/`; an `error` is the provider's.
    fn settle(&self, key: &str, status: String, error: Option<String>) -> io::Result<()> {
        let (root, mut ledger) = (&self.root, self.ledger.lock());
        ledger.pending.remove(key);
        let mut record = outbox::read(root, Folder::Pending, key)?;
        (record.dispatch_status, record.needs_attention) = (status, error.is_some());
        if let Some(error) = &error {
            let (path, marker) = (&record.remote_path, Folder::Attention.path(key)?);
            tracing::warn!(
                "{path:?} is stored, but its provider did not take it: {error}; mend and save it again"
            );
            root.replace_file(&marker, b"attention\n")?;
        } else {
            record.acked_at = Some(Timestamp::now());
            self.clear_markers(&record.remote_path)?;
        }
        record.last_error = error;
        outbox::write(
            root,
            if record.needs_attention { Folder::Failed } else { Folder::Acked },
            &mut record,
        )?;
        outbox::remove(root, Folder::Pending, key)?;
        ledger.tidy(root)
    }

    /// A success supersedes the earlier failures of its path.
    fn clear_markers(&self, remote_path: &str) -> io::Result<()> {
        for key in Folder::Attention.keys(&self.root)? {
            if outbox::read(&self.root, Folder::Failed, &key)
                .is_ok_and(|failed| failed.remote_path == remote_path)
            {
                outbox::remove(&self.root, Folder::Attention, &key)?;
            }
        }
        Ok(())
    }
}

/// Asks about one operation at a time. The ledger's lock is held across disk access, so it is
/// never taken on the runtime.
async fn follow(shared: Arc<Shared>, client: Client) {
    loop {
        let Some((due, key, op_id)) = with(&shared, Shared::next).await else {
            shared.recorded.notified().await;
            continue;
        };
        if timeout_at(due, shared.recorded.notified()).await.is_ok() {
            continue;
        }
        let answer = client.operation(&op_id).await;
        with(&shared, move |shared| match answer {
            Ok(op) if op.status == "succeeded" => warn_on(shared.settle(&key, op.status, None)),
            Ok(op)
                if matches!(
                    op.status.as_str(),
                    "failed" | "dead_lettered" | "canceled" | "quarantined"
                ) =>
            {
                let error = op.last_error.unwrap_or_else(|| op.status.clone());
                warn_on(shared.settle(&key, op.status, Some(error)));
            }
            // Many tokens may not read operations. The receipt stands as it is.
            Err(failure)
                if matches!(failure.kind, FailureKind::Forbidden | FailureKind::Unsupported) =>
            {
                shared.postpone(&key, LONGEST_WAIT);
            }
            _ => shared.postpone(&key, FIRST_WAIT),
        })
        .await;
    }
}

async fn with<T: Send + 'static>(
    shared: &Arc<Shared>,
    work: impl FnOnce(&Shared) -> T + Send + 'static,
) -> T {
    let shared = shared.clone();
    off_runtime(move || work(&shared)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMED: &str = "/slack/hello 123e4567-e89b-12d3-a456-426614174000.json";

    #[test]
    fn drafts_are_known_by_their_names() {
        for path in [
            "/a/draft.json",
            "/a/draft-2.json",
            "/a/create.json",
            "/a/factory-create-x.json",
            NAMED,
        ] {
            assert!(is_draft(path), "{path}");
        }
        for path in ["/drafts/a.json", "/a/draft.md", "/a/created.json", "/a/hello 123e4567.json"] {
            assert!(!is_draft(path), "{path}");
        }
    }

    #[test]
    fn only_creating_a_named_draft_goes_by_content() {
        let hash = Hash::of("{}");
        assert_eq!(identity("ws", NAMED, hash, true, "key").key, format!("ws:{NAMED}:{hash}"));
        assert_eq!(identity("ws", NAMED, hash, false, "key").key, "key");
        assert_eq!(identity("ws", "/a/draft.json", hash, true, "key").key, "key");
    }
}
