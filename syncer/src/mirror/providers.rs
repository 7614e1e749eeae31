//! The part of a mirror's answers that concerns providers, which the engine does not know of.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use relayfile_state::{Code, RelPath};
use tokio::time::timeout;

use super::{Mirror, Stopped, unfinished};
use crate::{
    receipts::Deliveries,
    remote::FailureKind,
    request::{Goal, Outcome, Patience, Verdict},
};

/// Enough to see that the outbox is empty, for a goal that was reached at its very deadline.
const LEAST_TIME: Duration = Duration::from_millis(500);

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
        let left = || patience.after(began.elapsed());
        let sending = async {
            match self.safeguards().review {
                true => Ok(0),
                false => deliveries.send_unsent(config, Duration::ZERO).await,
            }
        };
        match timeout(left().total.map_or(Duration::MAX, |left| left.max(LEAST_TIME)), sending)
            .await
        {
            Ok(Ok(1..)) if matches!(goal, Goal::Reconcile { .. }) => {
                outcome = self.reach_in_engine(Goal::Reconcile { full: false }, left()).await;
            }
            Ok(Ok(_)) => {}
            Ok(Err(failure)) => {
                outcome.fail(failure.verdict, failure.code.unwrap_or(Code::Failed), failure.message)
            }
            Err(_) => {
                let message = "the deadline passed before .relay/outbox/pending was sent; `flush` sends the rest";
                outcome.fail(Verdict::Unfinished, Code::Unfinished, message.into());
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

    /// Has the service fill the lazy repository at `github/repos/<owner>/<name>`, which is then listed
    /// afresh. For a mirror of `/`.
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
        let repo = repo.clone();
        Ok(self.read(move |engine| engine.forget_listing(&repo)).await?)
    }
}
