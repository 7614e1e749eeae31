//! Receipts for drafts, which launchers look for before they tear a sandbox down.
//!
//! A receipt is written once the service has stored the draft, and that is delivery. What its
//! provider then makes of it is followed in the background and reported, but never waited for.

mod drafts;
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

pub use self::drafts::{identity, is_draft};
use self::outbox::{Folder, Record};
use crate::{
    local::Root,
    remote::{Client, Failure, FailureKind, Operation, Stored, off_runtime, quote},
};

/// Records kept in each folder: more than one agent's run makes.
const MAX_RECORDS: usize = 1000;
/// An operation is asked about at doubling intervals. On a service with no worker it never ends.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const FAILED_STATUSES: [&str; 4] = ["failed", "dead_lettered", "canceled", "quarantined"];
const DENIAL_LOG: &str = ".relay/permissions-denied.log";
const MAX_DENIAL_LOG_BYTES: u64 = 1 << 20;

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
        if key.is_empty() || !is_draft(remote_path) {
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

    fn take_answer(&self, key: &str, answer: Result<Operation, Failure>) -> io::Result<()> {
        match answer {
            Ok(op) if op.status == "succeeded" => return self.settle(key, op.status, None),
            Ok(op) if FAILED_STATUSES.contains(&op.status.as_str()) => {
                let error = op.last_error.unwrap_or_else(|| op.status.clone());
                return self.settle(key, op.status, Some(error));
            }
            // Many tokens may not read operations. The receipt stands as it is.
            Err(Failure { kind: FailureKind::Forbidden | FailureKind::Unsupported, .. }) => {
                self.postpone(key, LONGEST_WAIT);
            }
            _ => self.postpone(key, FIRST_WAIT),
        }
        Ok(())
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
        let folder = if record.needs_attention { Folder::Failed } else { Folder::Acked };
        outbox::write(root, folder, &mut record)?;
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
        with(&shared, move |shared| warn_on(shared.take_answer(&key, answer))).await;
    }
}

/// Runs `work` off the runtime.
async fn with<T: Send + 'static>(
    shared: &Arc<Shared>,
    work: impl FnOnce(&Shared) -> T + Send + 'static,
) -> T {
    let shared = shared.clone();
    off_runtime(move || work(&shared)).await
}
