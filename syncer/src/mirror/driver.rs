//! The engine's thread: it feeds the engine, carries out its effects, and alone writes `state.json`.

use std::{
    fs, io,
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_state::{ownership::Ownership, report::Report};
use tokio::{runtime::Handle, sync::watch};

use super::{
    Mirror, Shared, StartError, Stopped,
    network::Network,
    open::{Opened, open},
    rooting::Rooting,
};
use crate::{
    config::Config,
    engine::{Effect, Engine, Now},
    local::Root,
    receipts::Receipts,
    remote::{Call, Client},
    request::Verdict,
    upstream,
};

/// The least time between two writes of `state.json`, unless somebody is waiting for an answer.
const PUBLISH_GAP: Duration = Duration::from_millis(100);
const PROGRESS_GAP: Duration = Duration::from_millis(250);
/// Messages taken before the engine acts on them: enough to batch, too few to delay a timer.
const MESSAGES_PER_TURN: usize = 32;
const PROGRESS_FORMAT_VERSION: u32 = 1;

pub enum Message {
    Tell(Box<dyn FnOnce(&mut Engine) + Send>),
    Stop,
}

impl Message {
    pub fn tell(news: impl FnOnce(&mut Engine) + Send + 'static) -> Self {
        Self::Tell(Box::new(news))
    }
}

/// Tells the engine things from other threads. Once it has ended, nothing needs telling.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub fn tell(&self, news: impl FnOnce(&mut Engine) + Send + 'static) {
        drop(self.0.send(Message::tell(news)));
    }
}

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

pub fn spawn(
    config: Config,
    ownership: Ownership,
    client: Client,
    runtime: Handle,
) -> Result<Mirror, StartError> {
    let dir = config.local_dir.clone();
    let root = Root::new(ownership.relay().mirror()).map_err(StartError::at(&dir))?;
    let shared = Arc::new(Shared {
        config,
        client,
        root,
        has_gaps: AtomicBool::new(true),
        listener: OnceLock::new(),
    });
    let (inbox, messages) = mpsc::channel();
    let (publish, reports) = watch::channel(Arc::default());
    let (stop, stopped) = watch::channel(None);
    let (started, start) = mpsc::channel();
    let mirror = Mirror { shared: shared.clone(), inbox: inbox.clone(), reports, stopped };
    let run = move || match Driver::start(shared, ownership, Inbox(inbox), runtime, publish) {
        Err(error) => drop(started.send(Err(error))),
        Ok(driver) => {
            drop(started.send(Ok(())));
            stop.send_replace(Some(driver.run(&messages)));
        }
    };
    thread::Builder::new().name("engine".into()).spawn(run).map_err(StartError::at(&dir))?;
    start
        .recv()
        .unwrap_or_else(|_| Err(StartError::at(&dir)(Stopped::Crashed.into())))
        .map(|()| mirror)
}

struct Driver {
    engine: Engine,
    shared: Arc<Shared>,
    rooting: Arc<Rooting>,
    network: Network,
    receipts: Receipts,
    reports: watch::Sender<Arc<Report>>,
    /// As the engine gave it, without what only the clock changes.
    published: Option<Report>,
    published_bootstrapped: bool,
    publish_after: Instant,
    publish_failed: bool,
    /// The engine's progress when the `--state-file` was last written, and when that was.
    progress: Option<(u64, Instant)>,
    /// Last, so that the lock outlives everything that writes.
    ownership: Ownership,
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
        let Opened { mut engine, rooting, adopted } =
            open(config, root, ownership.relay(), &inbox)?;
        engine.set_grants(client.grants());
        engine.begin();
        let mut driver = Self {
            engine,
            rooting,
            receipts: Receipts::start(
                root.clone(),
                client.clone(),
                &runtime,
                config.workspace.clone(),
            ),
            network: Network::new(client.clone(), config.root.clone(), inbox, runtime),
            reports,
            published: None,
            published_bootstrapped: false,
            publish_after: Instant::now(),
            publish_failed: false,
            progress: None,
            shared: shared.clone(),
            ownership,
        };
        driver.publish().map_err(StartError::at(&config.local_dir))?;
        if let Some(Err(error)) = adopted.map(|legacy| upstream::retire(root, &legacy)) {
            tracing::warn!("cannot clear upstream's leftovers from .relay/: {error}");
        }
        Ok(driver)
    }

    fn run(mut self, messages: &mpsc::Receiver<Message>) -> Stopped {
        let mut stopping = false;
        loop {
            if self.rooting.lost_files() {
                self.rooting.wait_out_wipe();
                self.published = None;
            }
            self.engine.set_time(now());
            self.engine.set_grants(self.shared.client.grants());
            let finished = stopping && self.engine.wind_down();
            let effects = if stopping { self.engine.take_effects() } else { self.engine.advance() };
            if self.is_replaced(&effects) {
                return Stopped::Replaced;
            }
            self.shared.has_gaps.store(self.engine.has_gaps(), Ordering::Release);
            let behind = self.carry_out(effects, finished);
            if finished {
                return Stopped::Asked;
            }
            let wake = self
                .engine
                .next_wake()
                .filter(|_| !stopping)
                .into_iter()
                .chain(behind.then_some(self.publish_after))
                .min();
            let first = match wake {
                Some(wake) => {
                    messages.recv_timeout(wake.saturating_duration_since(Instant::now())).ok()
                }
                None => messages.recv().ok(),
            };
            for message in first.into_iter().chain(messages.try_iter()).take(MESSAGES_PER_TURN) {
                self.engine.set_time(now());
                match message {
                    Message::Tell(news) => news(&mut self.engine),
                    Message::Stop => stopping = true,
                }
            }
        }
    }

    /// Looked at afresh before a write or an answer: a directory that was rolled back must never push,
    /// nor one that was wiped be called ready.
    fn is_replaced(&self, effects: &[Effect]) -> bool {
        let writes = |call: &Call| matches!(call, Call::Write(_) | Call::Delete { .. });
        if effects.iter().any(|effect| {
            matches!(effect, Effect::Answer(..))
                || matches!(effect, Effect::Call { call, .. } if writes(call))
        }) {
            self.rooting.check();
        }
        self.rooting.is_replaced()
    }

    /// Returns whether `state.json` may be behind the engine.
    fn carry_out(&mut self, effects: Vec<Effect>, last: bool) -> bool {
        let mut answers = Vec::new();
        for effect in effects {
            match effect {
                Effect::Call { id, call, urgent } => self.network.call(id, call, urgent),
                Effect::Listen { cursor } => self.network.listen(cursor),
                Effect::Answer(to, outcome) => answers.push((to, outcome)),
                Effect::Changed(path) => {
                    self.shared.listener.get().into_iter().for_each(|listener| listener(&path))
                }
                Effect::Denied { action, remote_path, reason } => {
                    self.receipts.log_denied(action, &remote_path, &reason)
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
        let became_ready = self.engine.is_bootstrapped() != self.published_bootstrapped;
        if answers.is_empty()
            && !last
            && (!became_ready || self.publish_failed)
            && Instant::now() < self.publish_after
        {
            return true;
        }
        let outcome = self.publish();
        if let Err(error) = &outcome {
            let message = format!(
                "cannot write .relay/state.json in {}: {error}",
                self.shared.config.local_dir.display()
            );
            if !self.publish_failed && !self.rooting.is_replaced() {
                tracing::warn!("{message}");
            }
            // The guard reads that file, so without it a mirror is not ready.
            for (_, outcome) in answers.iter_mut().filter(|_| became_ready) {
                outcome.fail(Verdict::Unfinished, message.clone());
            }
        }
        self.publish_failed = outcome.is_err();
        // A caller that has gone needs no answer.
        answers.into_iter().for_each(|(to, outcome)| drop(to.send(outcome)));
        self.publish_failed
    }

    fn publish(&mut self) -> io::Result<()> {
        self.publish_after = Instant::now() + PUBLISH_GAP;
        let mut report = self.engine.report();
        let receipts = self.receipts.counts();
        (report.outbox.acked, report.outbox.failed) = (receipts.acked, receipts.failed);
        self.record_progress(&report);
        if self.published.as_ref() == Some(&report) {
            self.published_bootstrapped = self.engine.is_bootstrapped();
            return Ok(());
        }
        let now = Timestamp::now();
        let timed = Report {
            reconcile_age_secs: report
                .last_successful_reconcile_at
                .map(|at| now.duration_since(at).unsigned_abs().as_secs()),
            cred_expires_in_secs: self
                .shared
                .client
                .grants()
                .expires_at()
                .map(|at| at.duration_since(now).as_secs()),
            ..report.clone()
        };
        self.published = None;
        self.rooting.wait_out_wipe();
        if self.rooting.is_replaced() {
            return Err(Stopped::Replaced.into());
        }
        self.ownership.publish(&timed)?;
        (self.published, self.published_bootstrapped) =
            (Some(report), self.engine.is_bootstrapped());
        self.reports.send_replace(Arc::new(timed));
        Ok(())
    }

    fn record_progress(&mut self, report: &Report) {
        let (progress, now) = (self.engine.progress(), Instant::now());
        let Some(file) = &self.shared.config.state_file else { return };
        if self.progress.is_some_and(|(written, at)| written == progress || now < at + PROGRESS_GAP)
        {
            return;
        }
        if let Err(error) = write_progress(file, progress, report)
            && self.progress.is_none()
        {
            tracing::warn!(
                "cannot write --state-file {}: {error}; a watchdog on it will see no progress",
                file.display()
            );
        }
        self.progress = Some((progress, now));
    }
}

fn write_progress(file: &Path, progress: u64, report: &Report) -> io::Result<()> {
    let record = serde_json::json!({
        "schemaVersion": PROGRESS_FORMAT_VERSION,
        "workspaceId": report.workspace_id,
        "remoteRoot": report.remote_root,
        "localRoot": report.local_root.to_string_lossy(),
        "progress": progress,
        "bootstrap": report.bootstrap,
    });
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Several roots may share the file, so each write has a temporary of its own.
    let temporary = file.with_added_extension(format!("{:x}", fastrand::u64(..)));
    io::Write::write_all(&mut fs::File::create_new(&temporary)?, format!("{record}\n").as_bytes())?;
    fs::rename(temporary, file)
}
