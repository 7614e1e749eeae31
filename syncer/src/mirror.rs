//! The handle on one running mirror, and in its modules what each command asks of it.

mod branch;
mod changes;
mod conflicts;
mod diff;
mod gaps;
mod handover;
pub(crate) mod kept;
mod live;
mod marks;
mod mount;
mod providers;
mod restore;
mod revert;
mod review;

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_channel::oneshot;
use relayfile_state::{
    RelPath,
    coverage::Coverage,
    ownership::{Ownership, RelayDir},
    report::Report,
};
use tokio::{runtime::Handle, sync::watch, time::timeout};

pub use self::{changes::Viewer, diff::Differences, handover::Conflicts, mount::Mount};
use crate::{
    branch::{Branch, Registry},
    config::{Config, Safeguards},
    engine::Engine,
    history::History,
    local::Root,
    opening::StartError,
    receipts::Deliveries,
    remote::{Client, exporter::Exporter, repository::Repository},
    request::{Explanation, Goal, Outcome, Patience, Resolution, Unresolved, Verdict},
    running::{self, Inbox},
    scope::Scope,
    seal::{SealTerms, seal},
    verify::verify,
};

/// Why an engine has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Stopped {
    #[error("the mount was stopped")]
    Asked,
    /// A daemon should acquire the directory again, and start anew.
    #[error("the directory was removed or rolled back under the mount")]
    Replaced,
    #[error("the mount's engine failed; start it again, and report the log")]
    Crashed,
}

/// A write-back goes only to the local disk, so one that takes longer than this is stuck.
const WRITE_BACK_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Mirror {
    pub(crate) shared: Arc<Shared>,
    pub(crate) inbox: Inbox,
    pub(crate) reports: watch::Receiver<Arc<Report>>,
    pub(crate) stopped: watch::Receiver<Option<Stopped>>,
}

pub(crate) struct Shared {
    pub config: Config,
    pub safeguards: Safeguards,
    /// Without the pins, which only the engine knows.
    pub scope: Scope,
    pub client: Client,
    pub root: Root,
    pub relay: RelayDir,
    pub history: Arc<History>,
    /// Held across a publication or a restore, so that no half of one is in the other.
    pub publishing: tokio::sync::Mutex<()>,
    /// Counts the conflict copies that were put beside their files, and is held across each move.
    pub moved_copies: tokio::sync::Mutex<u64>,
    pub branch: Option<Branch>,
    pub registry: Registry,
    /// For a root that is a cloned repository.
    pub repository: Option<Repository>,
    /// For any other.
    pub exporter: Exporter,
    /// Whether a goal has been set that does more than send.
    pub is_fetching: AtomicBool,
    pub mount: Option<Arc<dyn Mount>>,
    /// Set before [`Mirror::start`] returns.
    pub deliveries: OnceLock<Arc<Deliveries>>,
}

impl Mirror {
    /// Blocks until the first `state.json` is written, which is before the first request.
    pub fn start(
        config: Config,
        safeguards: Safeguards,
        coverage: &Coverage,
        ownership: Ownership,
        client: Client,
        mount: Option<Arc<dyn Mount>>,
        runtime: Handle,
    ) -> Result<Self, StartError> {
        let scope = Scope::new(&config, coverage, crate::providers::CONVENTIONS)
            .map_err(StartError::Rules)?;
        let mirror =
            running::spawn((config, safeguards, scope), ownership, client, mount, runtime.clone())?;
        if mirror.safeguards().keep_both && mirror.config().live {
            runtime.spawn(mirror.clone().keep_both_from_now());
        }
        Ok(mirror)
    }

    async fn reach_once(&self, goal: Goal, patience: Patience) -> Outcome {
        if !matches!(goal, Goal::Flush { .. } | Goal::Drain) {
            self.shared.is_fetching.store(true, Ordering::Release);
        }
        // A drain follows the unmount, which has written back.
        if matches!(goal, Goal::Flush { .. } | Goal::Reconcile { .. })
            && let Err(outcome) = self.write_back(patience).await
        {
            return outcome;
        }
        match &self.shared.branch {
            Some(branch) => Box::pin(self.reach_on_branch(branch, goal, patience)).await,
            None => self.reach_with_outbox(goal, patience).await,
        }
    }

    /// Must come before any claim that the service has what the mirror's users wrote.
    pub async fn write_back(&self, patience: Patience) -> Result<(), Outcome> {
        let Some(mount) = &self.shared.mount else { return Ok(()) };
        let (done, finished) = oneshot::channel();
        mount.write_back(done);
        let limit = patience.total.map_or(WRITE_BACK_LIMIT, |total| total.min(WRITE_BACK_LIMIT));
        let message = "files that are open in the mount were not written back in time; \
                       close them, and flush";
        match timeout(limit, finished).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(Outcome::new(Verdict::Unfinished, message.into())),
        }
    }

    pub async fn explain(&self, path: RelPath) -> Result<Explanation, Stopped> {
        let found = self.read(|engine| engine.explain(path)).await?;
        let mut found = self.deliveries()?.complete_explanation(found).await;
        if let Some(repository) = &self.shared.repository {
            found.remote_path = repository.look_up(&found.remote_path).await;
        }
        Ok(found)
    }

    pub async fn unresolved(&self) -> Result<Unresolved, Stopped> {
        self.read(Engine::unresolved).await
    }

    /// Settles it on this side; a [`Goal::Reconcile`] then carries it to the service.
    pub async fn resolve(&self, resolution: Resolution) -> Outcome {
        self.ask(move |engine, answer| engine.resolve(&resolution, answer))
            .await
            .unwrap_or_else(unfinished)
    }

    pub async fn verify(&self) -> Outcome {
        verify((self.config(), self.scope()), self.root(), self.client()).await
    }

    pub async fn seal(&self, terms: SealTerms) -> Result<serde_json::Value, Outcome> {
        self.write_back(Patience::default()).await?;
        let sealed = seal((self.config(), self.scope()), self.root(), self.client(), terms).await;
        sealed.map_err(|error| Outcome::new(error.verdict(), error.to_string()))
    }

    /// Commits, writes `state.json` and releases the directory. Open goals end unfinished.
    pub async fn stop(&self) {
        self.inbox.stop();
        self.stopped().await;
    }

    pub async fn stopped(&self) -> Stopped {
        let mut stopped = self.stopped.clone();
        stopped
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|why| *why)
            .unwrap_or(Stopped::Crashed)
    }

    /// Each `state.json`, just after it is written.
    pub fn reports(&self) -> watch::Receiver<Arc<Report>> {
        self.reports.clone()
    }

    /// A trip through the engine's loop. The number rises when work advances.
    pub async fn ping(&self) -> Result<u64, Stopped> {
        self.read(|engine| engine.progress()).await
    }

    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    pub fn safeguards(&self) -> &Safeguards {
        &self.shared.safeguards
    }

    pub fn scope(&self) -> &Scope {
        &self.shared.scope
    }

    pub fn client(&self) -> &Client {
        &self.shared.client
    }

    /// The directory itself, beneath any mount.
    pub fn root(&self) -> &Root {
        &self.shared.root
    }

    async fn read<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        self.ask(|engine, answer| {
            // A caller that has gone needs no answer.
            answer.send(question(engine)).ok();
        })
        .await
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T, Stopped> {
        let (answer, answered) = oneshot::channel();
        self.inbox.tell(|engine| question(engine, answer));
        match answered.await {
            Ok(value) => Ok(value),
            Err(_) => Err(self.stopped().await),
        }
    }
}

fn unfinished(why: Stopped) -> Outcome {
    Outcome::new(Verdict::Unfinished, why.to_string())
}

impl From<Stopped> for io::Error {
    fn from(why: Stopped) -> Self {
        io::Error::other(why)
    }
}
