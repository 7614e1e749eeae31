//! What becomes of stored writes at their providers, and the receipts that launchers look for.
//!
//! A write is safe once the service has stored it. What its provider then makes of it is followed in
//! the background and reported, and is waited for only by `flush --delivered`.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | Which writes are waiting or have failed, kept across restarts |
//! | `follower` | Asking the service about them, at a bounded cost |
//! | `deliveries` | The answers for `state.json`, `status PATH` and `flush` |
//! | `unsent` | Sending the records that the `relayfile` command left |
//! | `outbox` | The files that launchers read |

mod deliveries;
mod follower;
mod ledger;
pub(crate) mod outbox;
mod unsent;

use std::{io, sync::Arc};

use jiff::Timestamp;
use parking_lot::Mutex;
use relayfile_state::{Hash, report::Outbox};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::JoinSet,
};

use self::{follower::Thrift, ledger::Ledger, unsent::Passed};
use crate::{
    config::Config,
    engine::WRITE_INVALID,
    local::Root,
    providers::drafts::{identity, is_draft},
    remote::{Client, Operation, Stored, off_runtime, quote},
};

const DENIAL_LOG: &str = ".relay/permissions-denied.log";
const MAX_DENIAL_LOG_BYTES: u64 = 1 << 20;

/// Its methods block. Dropping it stops the following, which the next start takes up again.
pub struct Receipts {
    deliveries: Arc<Deliveries>,
    tasks: JoinSet<()>,
}

/// What the engine's thread, the background tasks and the mirror's callers share.
pub(crate) struct Deliveries {
    root: Root,
    client: Client,
    /// Locked while the outbox's files change, and so never on the runtime.
    ledger: Mutex<Ledger>,
    /// What events have said, and the ledger has yet to hear.
    overheard: Mutex<Vec<Arc<Operation>>>,
    /// There is something new for the follower.
    news: Notify,
    /// The follower has taken it in.
    heard: watch::Sender<()>,
    thrift: Mutex<Thrift>,
    /// Shared by those who await every delivery, so that none is shelved meanwhile.
    attention: tokio::sync::RwLock<()>,
    /// Locked while the command's records are being sent.
    passed: tokio::sync::Mutex<Passed>,
}

impl Receipts {
    /// An outbox that cannot be prepared is reported, and does not keep the mirror from running.
    pub fn start(root: Root, client: Client, runtime: &Handle, workspace: String) -> Self {
        let mut ledger = Ledger::new(root.clone(), workspace);
        warn_on(ledger.resume());
        let deliveries = Arc::new(Deliveries {
            root,
            client,
            ledger: Mutex::new(ledger),
            overheard: Mutex::default(),
            news: Notify::new(),
            heard: watch::Sender::default(),
            thrift: Mutex::default(),
            attention: Default::default(),
            passed: Default::default(),
        });
        let weak = Arc::downgrade(&deliveries);
        deliveries.client.on_operation(move |operation| {
            let Some(deliveries) = weak.upgrade() else { return false };
            deliveries.overheard.lock().push(operation);
            deliveries.news.notify_one();
            true
        });
        let mut tasks = JoinSet::new();
        tasks.spawn_on(deliveries.clone().follow(), runtime);
        Self { deliveries, tasks }
    }

    /// Does a daemon's share too: calls `republish` when there may be news for `state.json`, and sends
    /// the command's records without being asked.
    pub(crate) fn attend(
        &mut self,
        config: &Config,
        is_under_review: bool,
        runtime: &Handle,
        republish: impl Fn() + Send + 'static,
    ) {
        let mut heard = self.deliveries.heard.subscribe();
        let relay = async move {
            while heard.changed().await.is_ok() {
                republish();
            }
        };
        self.tasks.spawn_on(relay, runtime);
        if config.live && !is_under_review {
            self.tasks.spawn_on(self.deliveries.clone().keep_sending(config.clone()), runtime);
        }
    }

    pub(crate) fn deliveries(&self) -> &Arc<Deliveries> {
        &self.deliveries
    }

    /// Notes that the service has stored a write or, with an empty `key`, a delete. Only a draft gets
    /// a receipt of its own.
    pub fn record(
        &self,
        remote_path: &str,
        hash: Hash,
        key: &str,
        stored: &Stored,
    ) -> io::Result<()> {
        let recorded = self.deliveries.ledger.lock().record(remote_path, hash, key, stored);
        self.deliveries.news.notify_one();
        recorded
    }

    /// How many files each folder of the outbox holds for us.
    pub fn counts(&self) -> Outbox {
        self.deliveries.with_ledger(|ledger| ledger.counts())
    }

    /// Adds a line to `.relay/permissions-denied.log`. `action` is `WRITE_DENIED`, `WRITE_REVERTED` or
    /// `READ_DENIED`. A schema's refusal, `WRITE_INVALID`, gets a record in `failed/` instead.
    pub fn log_denied(&self, action: &str, path: &str, reason: &str) {
        let Deliveries { root, ledger, news, .. } = &*self.deliveries;
        if action == WRITE_INVALID {
            warn_on(ledger.lock().record_invalid(path, reason));
            return news.notify_one();
        }
        let (now, path, reason) = (Timestamp::now(), path.escape_debug(), quote(reason, ""));
        let line = format!("[{now:.0}] {action} {path}: {reason}\n");
        if let Err(error) =
            root.append_file(DENIAL_LOG.as_ref(), line.as_bytes(), MAX_DENIAL_LOG_BYTES)
        {
            tracing::warn!("cannot write {DENIAL_LOG}: {error}");
        }
    }
}

impl Drop for Receipts {
    fn drop(&mut self) {
        warn_on(self.deliveries.with_ledger(Ledger::save));
    }
}

impl Deliveries {
    /// Runs `work` on a ledger that has heard all there is. Blocking.
    fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let overheard = std::mem::take(&mut *self.overheard.lock());
        overheard.into_iter().for_each(|operation| warn_on(ledger.overhear(operation)));
        warn_on(ledger.tidy());
        work(&mut ledger)
    }

    /// The same, off the runtime.
    async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Ledger) -> T + Send + 'static,
    ) -> T {
        let deliveries = self.clone();
        off_runtime(move || deliveries.with_ledger(work)).await
    }
}

fn warn_on(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(
            "cannot keep .relay/outbox up to date: {error}; launchers may miss receipts until that is mended"
        );
    }
}
