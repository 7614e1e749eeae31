//! The part of a mirror's answers that concerns providers, which the engine does not know of.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use relayfile_state::RelPath;
use tokio::time::timeout;

use super::{Mirror, Stopped, unfinished};
use crate::{
    engine::Engine,
    receipts::Deliveries,
    remote::{Call, FailureKind, Reply},
    request::{Goal, Outcome, Patience, Verdict},
    survey,
};

/// Enough to see that the outbox is empty, for a goal that was reached at its very deadline.
const LEAST_TIME: Duration = Duration::from_millis(500);
/// The most that the hosted service lists at once.
const SAMPLE_DEPTH: u32 = 10;
/// Each may cost a listing.
const SAMPLE_SIZE: usize = 4;

impl Mirror {
    pub(super) fn deliveries(&self) -> Result<&Arc<Deliveries>, Stopped> {
        self.shared.deliveries.get().ok_or(Stopped::Crashed)
    }

    /// Reaches the goal, sends what the `relayfile` command left, and names the providers' failures.
    /// The engine goes first, since it may be sending the same files.
    pub(super) async fn reach_with_outbox(&self, goal: Goal, patience: Patience) -> Outcome {
        let (config, began) = (self.config(), Instant::now());
        let mut outcome = self.reach_in_engine(goal.clone(), patience).await;
        let is_over = matches!(goal, Goal::Paths(_)) || outcome.verdict == Verdict::Unfinished;
        let Some(deliveries) = self.deliveries().ok().filter(|_| !is_over) else { return outcome };
        let left = || patience.total.map(|total| total.saturating_sub(began.elapsed()));
        let sending = async {
            match self.safeguards().review {
                true => Ok(0),
                false => deliveries.send_unsent(config, Duration::ZERO).await,
            }
        };
        match timeout(left().map_or(Duration::MAX, |left| left.max(LEAST_TIME)), sending).await {
            Ok(Ok(1..)) if matches!(goal, Goal::Reconcile { .. }) => {
                let (fetch, total) = (Goal::Reconcile { full: false }, left());
                outcome = self.reach_in_engine(fetch, Patience { total, ..patience }).await;
            }
            Ok(Ok(_)) => {}
            Ok(Err(failure)) => outcome.fail(failure.verdict, failure.message),
            Err(_) => {
                let message =
                    "the deadline passed before .relay/outbox/pending was sent; run it again";
                outcome.fail(Verdict::Unfinished, message.into());
            }
        }
        let is_last_look = !config.live && goal != Goal::Drain;
        outcome.warnings.extend(deliveries.warnings(config.root.clone(), is_last_look).await);
        outcome
    }

    async fn reach_in_engine(&self, goal: Goal, patience: Patience) -> Outcome {
        let reached = self.ask(move |engine, answer| engine.reach(goal, patience, answer));
        reached.await.unwrap_or_else(unfinished)
    }

    /// Waits until the providers have answered for what is stored by now. A failure of theirs fails it.
    pub async fn delivered(&self, patience: Patience) -> Outcome {
        let waiting = async {
            Ok(self.deliveries()?.await_providers(self.config().root.clone(), patience).await)
        };
        tokio::select! {
            outcome = waiting => outcome.unwrap_or_else(unfinished),
            why = self.stopped() => unfinished(why),
        }
    }

    /// Has the service fill the lazy repository at `github/repos/<owner>/<name>`, and waits until the
    /// mirror knows its files. For a mirror of `/`.
    pub async fn materialize(&self, repo: &RelPath) -> io::Result<()> {
        use FailureKind::{Forbidden, NotFound, Unsupported};
        match self.client().materialize(repo.parent().name(), repo.name()).await {
            // Asking again would not help, and what the service lists can still be read.
            Err(failure) if matches!(failure.kind, Unsupported | NotFound | Forbidden) => {
                tracing::info!("{repo:?} shows only what the service has already: {failure}");
                return Ok(());
            }
            asked => asked.map_err(io::Error::other)?,
        }
        let mut outcome = self.reach_in_engine(Goal::Paths(Vec::new()), Patience::default()).await;
        if !self.knows_first_page(repo).await? {
            outcome =
                self.reach_in_engine(Goal::Reconcile { full: true }, Patience::default()).await;
        }
        // Any other failure is about local changes, and comes after the listing.
        match outcome.verdict {
            Verdict::Unfinished => Err(io::Error::other(outcome.message)),
            _ => Ok(()),
        }
    }

    /// Whether events have brought what the service lists first below `dir`. If so, they have brought
    /// the rest too, and the whole workspace need not be listed again.
    async fn knows_first_page(&self, dir: &RelPath) -> io::Result<bool> {
        let root = &self.config().root;
        let call = Call::Tree { path: root.join(dir.as_str()), depth: SAMPLE_DEPTH, cursor: None };
        let listed = survey::perform(self.client(), call).await.map_err(io::Error::other)?;
        let Reply::Page(page) = listed else { return Ok(false) };
        let files = page.entries.iter().filter(|entry| entry.version.is_some());
        let paths: Vec<_> =
            files.filter_map(|it| RelPath::new(root.strip(&it.path)?).ok()).collect();
        let is_new =
            |engine: &mut Engine, path: &RelPath| engine.explain(path.clone()).revision.is_none();
        let new =
            self.read(move |engine| paths.into_iter().filter(|it| is_new(engine, it)).collect());
        let new: Vec<_> = new.await?;
        // A bootstrap that has yet to come this far lists a directory when it is asked about it.
        for path in new.iter().step_by(new.len() / SAMPLE_SIZE + 1) {
            if self.gap(path.clone()).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
