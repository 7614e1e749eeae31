//! The engine's thread: it feeds the engine, carries out its effects, and has its reports published.
//!
//! Blocking on the disk is fine there. Calls to the service run on the async runtime, and commits and
//! chores on threads of their own.

mod calls;
mod chores;
pub mod commits;
pub mod identity_file;
pub mod ledger;
mod network;
mod reporter;

use std::{
    io,
    sync::{Arc, OnceLock, atomic::AtomicBool, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures_channel::oneshot;
use jiff::Timestamp;
use relayfile_state::{Code, ownership::Ownership, report::Report};
use tokio::{runtime::Handle, sync::watch};

use self::{chores::Chores, identity_file::IdentityFile, network::Network, reporter::Reporter};
use crate::{
    branch::{Branch, MEMORY_FILE},
    config::{Config, Safeguards, SyncMode},
    engine::{Effect, Engine, Now},
    history::History,
    local::Root,
    mirror::{Mirror, Mount, Shared, Stopped},
    opening::{Opened, StartError, open},
    receipts::Receipts,
    remote::{Call, Client, exporter::Exporter, repository::Repository},
    request::{Outcome, Verdict},
    scope::Scope,
    upstream,
};

/// How long messages are taken before the engine acts on them. Quick ones then share a turn, while a
/// reply that took work has its next call sent at once, and not after all the replies behind it.
const TURN: Duration = Duration::from_millis(1);

type Answers = Vec<(oneshot::Sender<Outcome>, Outcome)>;

enum Message {
    Tell(Box<dyn FnOnce(&mut Engine) + Send>),
    Stop,
}

/// Tells the engine things from other threads. Once it has ended, nothing needs telling.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub fn tell(&self, news: impl FnOnce(&mut Engine) + Send + 'static) {
        self.0.send(Message::Tell(Box::new(news))).ok();
    }

    pub fn stop(&self) {
        self.0.send(Message::Stop).ok();
    }
}

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

pub fn spawn(
    (config, safeguards, scope): (Config, Safeguards, Scope),
    ownership: Ownership,
    client: Client,
    mount: Option<Arc<dyn Mount>>,
    runtime: Handle,
) -> Result<Mirror, StartError> {
    let dir = config.local_dir.clone();
    let repository = Repository::of(&config, &client);
    if safeguards.branch.is_some() && (repository.is_some() || config.sync_mode != SyncMode::Mirror)
    {
        let message = "a branch needs --sync-mode mirror, and a root that is no cloned repository; \
                       pass --branch= --review";
        return Err(StartError::Rules(message.into()));
    }
    let root = Root::new(ownership.relay().mirror()).map_err(StartError::at(&dir))?;
    let shared = Arc::new(Shared {
        repository,
        exporter: Exporter::new(&client, &config.root, config.concurrency),
        history: Arc::new(History::new(&config, safeguards.history_bytes)),
        branch: safeguards.branch.clone().map(Branch::new),
        relay: ownership.relay().without_lock().map_err(StartError::at(&dir))?,
        registry: Default::default(),
        publishing: Default::default(),
        moved_copies: Default::default(),
        config,
        safeguards,
        client,
        root,
        is_fetching: AtomicBool::new(false),
        mount,
        deliveries: OnceLock::new(),
        scope,
    });
    let (sender, messages) = mpsc::channel();
    let inbox = Inbox(sender);
    let (publish, reports) = watch::channel(Arc::default());
    let (stop, stopped) = watch::channel(None);
    let mirror = Mirror { shared: shared.clone(), inbox: inbox.clone(), reports, stopped };
    let (started, start) = mpsc::channel();
    // The engine cannot move between threads, so it is built on its own.
    let run = move || match Driver::start(shared, ownership, inbox, runtime, publish) {
        Ok(driver) => {
            started.send(Ok(())).ok();
            stop.send_replace(Some(driver.run(&messages)));
        }
        Err(error) => {
            started.send(Err(error)).ok();
        }
    };
    thread::Builder::new().name("engine".into()).spawn(run).map_err(StartError::at(&dir))?;
    start.recv().map_err(|_| StartError::at(&dir)(Stopped::Crashed.into()))??;
    Ok(mirror)
}

/// Lets the engine evict through the mount, and keeps that told how the evicted files look.
fn connect(engine: &mut Engine, mount: &Arc<dyn Mount>) {
    let (evicting, told) = (Arc::clone(mount), Arc::clone(mount));
    let evicted_files =
        engine.set_eviction_hook(Box::new(move |path, remove| evicting.evict(path, remove)));
    engine.set_gap_time(Timestamp::try_from(mount.began_at()).unwrap_or_default());
    let all = evicted_files.watch(Box::new(move |path, file| told.set_evicted_file(path, file)));
    mount.set_evicted_files(all);
}

struct Driver {
    engine: Engine,
    shared: Arc<Shared>,
    identity_file: Arc<IdentityFile>,
    network: Network,
    chores: Chores,
    receipts: Receipts,
    stopping: bool,
    /// Whether the bootstrap was done when `state.json` was last written.
    published_bootstrapped: bool,
    publish_failed: bool,
    /// Last, because it holds the lock, which must outlive everything that writes.
    reporter: Reporter,
}

impl Driver {
    fn start(
        shared: Arc<Shared>,
        ownership: Ownership,
        inbox: Inbox,
        runtime: Handle,
        reports: watch::Sender<Arc<Report>>,
    ) -> Result<Self, StartError> {
        let Shared { config, client, root, .. } = &*shared;
        tracing::info!(
            "mirroring {} of workspace {} in {}",
            config.root,
            config.workspace,
            config.local_dir.display()
        );
        let Opened { mut engine, identity_file, adopted, was_ready } =
            open(&shared, ownership.relay(), &inbox)?;
        engine.set_grants(client.grants());
        if let Some(branch) = &shared.branch {
            let unusable =
                |error| StartError::Rules(format!("cannot use .relay/{MEMORY_FILE}: {error}"));
            let json = shared.relay.read(MEMORY_FILE).map_err(unusable)?.unwrap_or_default();
            let anew = branch.recall(&json, engine.is_bootstrapped()).map_err(StartError::Rules)?;
            anew.map_or(Ok(()), |json| shared.relay.write(MEMORY_FILE, &json)).map_err(unusable)?;
            engine.set_branch();
        }
        let chores =
            Chores::start(&shared, inbox.clone()).map_err(StartError::at(&config.local_dir))?;
        engine.delegate(chores::MIN_BYTES);
        if let Some(mount) = &shared.mount {
            connect(&mut engine, mount);
            mount.set_standing(engine.has_gaps(), client.grants().scopes());
        }
        engine.begin();
        let receipts =
            Receipts::start(root.clone(), client.clone(), &runtime, config.workspace.clone());
        shared.deliveries.get_or_init(|| receipts.deliveries().clone());
        let (background, waker) = (runtime.clone(), inbox.clone());
        let mut driver = Self {
            engine,
            shared: shared.clone(),
            identity_file: identity_file.clone(),
            network: Network::new(shared.clone(), inbox, runtime),
            chores,
            receipts,
            stopping: false,
            published_bootstrapped: false,
            publish_failed: false,
            reporter: Reporter::new(shared.clone(), identity_file, reports, ownership, was_ready),
        };
        driver.publish().map_err(StartError::at(&config.local_dir))?;
        if let Some(legacy) = adopted
            && let Err(error) = upstream::retire(root, &legacy)
        {
            tracing::warn!("cannot clear upstream's leftovers from .relay/: {error}");
        }
        driver
            .receipts
            .attend(config, shared.safeguards.review, &background, move || waker.tell(|_| ()));
        Ok(driver)
    }

    fn run(mut self, messages: &mpsc::Receiver<Message>) -> Stopped {
        loop {
            if self.identity_file.lost_files() {
                self.identity_file.wait_out_wipe();
                self.reporter.forget();
                // Counting the conflict copies puts them back.
                self.engine.unresolved();
            }
            self.engine.set_time(now());
            self.engine.set_grants(self.shared.client.grants());
            let finished = self.stopping && self.engine.wind_down();
            let effects =
                if self.stopping { self.engine.take_effects() } else { self.engine.advance() };
            if self.is_replaced(&effects) {
                return Stopped::Replaced;
            }
            if let Some(branch) = &self.shared.branch {
                let reviews = self.engine.reviews();
                branch.reviews.send_if_modified(|it| std::mem::replace(it, reviews) != reviews);
            }
            if let Some(mount) = &self.shared.mount {
                mount.set_standing(self.engine.has_gaps(), self.shared.client.grants().scopes());
            }
            self.engine.take_chores().into_iter().for_each(|chore| self.chores.hand_over(chore));
            let answers = self.carry_out(effects);
            let must_publish = finished || !answers.is_empty() || self.is_publishing_due();
            if must_publish {
                self.publish_and_answer(answers);
            }
            if finished {
                return Stopped::Asked;
            }
            let is_behind = !must_publish || self.publish_failed;
            let publish_at = is_behind.then(|| self.reporter.next_at());
            let wake_at = if self.stopping { None } else { self.engine.next_wake() };
            self.take_messages(messages, publish_at.into_iter().chain(wake_at).min());
        }
    }

    /// Waits for the first, but not beyond `deadline`.
    fn take_messages(&mut self, messages: &mpsc::Receiver<Message>, deadline: Option<Instant>) {
        let first = match deadline {
            Some(at) => messages.recv_timeout(at.saturating_duration_since(Instant::now())).ok(),
            None => messages.recv().ok(),
        };
        let turn_ends = Instant::now() + TURN;
        let more = std::iter::from_fn(|| {
            (Instant::now() < turn_ends).then(|| messages.try_recv().ok())?
        });
        for message in first.into_iter().chain(more) {
            self.engine.set_time(now());
            match message {
                Message::Tell(news) => news(&mut self.engine),
                Message::Stop => self.stopping = true,
            }
        }
    }

    /// Looked at afresh before a write or an answer: a directory that was rolled back must never push,
    /// nor one that was wiped be called ready.
    fn is_replaced(&self, effects: &[Effect]) -> bool {
        let is_irrevocable = |effect: &Effect| {
            matches!(
                effect,
                Effect::Answer(..)
                    | Effect::Call { call: Call::Write(_) | Call::Delete { .. }, .. }
            )
        };
        if effects.iter().any(is_irrevocable) {
            self.identity_file.check();
        }
        self.identity_file.is_replaced()
    }

    /// Returns the answers, which must wait for `state.json`.
    fn carry_out(&mut self, effects: Vec<Effect>) -> Answers {
        let mut answers = Vec::new();
        for effect in effects {
            match effect {
                Effect::Call { id, call, urgent } => self.network.call(id, call, urgent),
                Effect::Listen { cursor } => self.network.listen(cursor),
                Effect::Answer(to, outcome) => answers.push((to, outcome)),
                Effect::Changed(path) => {
                    if let Some(mount) = &self.shared.mount {
                        mount.invalidate(&path);
                    }
                }
                Effect::Denied { action, remote_path, reason } => {
                    self.receipts.log_denied(action, &remote_path, &reason);
                }
                Effect::Delivered { remote_path, hash, key, stored } => {
                    if let Err(error) = self.receipts.record(&remote_path, hash, &key, &stored) {
                        tracing::warn!(
                            "{remote_path} is stored, but its receipt cannot be written: {error}"
                        );
                    }
                }
            }
        }
        answers
    }

    fn readiness_changed(&self) -> bool {
        self.engine.is_bootstrapped() != self.published_bootstrapped
    }

    fn is_publishing_due(&self) -> bool {
        (self.readiness_changed() && !self.publish_failed)
            || Instant::now() >= self.reporter.next_at()
    }

    fn publish_and_answer(&mut self, mut answers: Answers) {
        let published = self.publish();
        if let Err(error) = &published {
            let dir = self.shared.config.local_dir.display();
            let message = format!("cannot write .relay/state.json in {dir}: {error}");
            if !self.publish_failed && !self.identity_file.is_replaced() {
                tracing::warn!("{message}");
            }
            // The guard reads that file, so without it a mirror is not ready.
            if self.readiness_changed() {
                for (_, outcome) in &mut answers {
                    outcome.fail(Verdict::Unfinished, Code::Disk, message.clone());
                }
            }
        }
        self.publish_failed = published.is_err();
        for (to, outcome) in answers {
            // A caller that has gone needs no answer.
            to.send(outcome).ok();
        }
    }

    fn publish(&mut self) -> io::Result<()> {
        let mut report = self.engine.report();
        report.counters.waivers += self.shared.history.queue.waivers();
        self.receipts.deliveries().complete_report(&mut report);
        self.shared.branch.iter().for_each(|branch| branch.amend(&mut report));
        self.reporter.publish(report, self.engine.coverage())?;
        self.published_bootstrapped = self.engine.is_bootstrapped();
        Ok(())
    }
}
