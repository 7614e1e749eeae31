//! A mirror on a branch: deadlines for its goals, and the task that stores its changes as they are saved.

use std::time::{Duration, Instant};

use relayfile_state::Code;
use tokio::time::{sleep, timeout};

use super::{Mirror, live::Live};
use crate::{
    branch::{self, Branch, Session, Summary, outcome_of},
    engine::backoff::Backoff,
    request::{Goal, Outcome, Patience, Verdict, counted},
};

/// Between two rounds that nobody has asked for.
const PACE: Duration = Duration::from_millis(200);
/// A sandbox that was suspended has lost track of the time, so no wait is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
/// The engine's own verdict at the deadline says more than ours.
const GRACE: Duration = Duration::from_millis(200);

impl Mirror {
    pub(super) async fn reach_on_branch(
        &self,
        branch: &Branch,
        goal: Goal,
        patience: Patience,
    ) -> Outcome {
        let host = &Live::new(self, patience);
        let reached = Session { host, branch }.reach(goal);
        let limit = patience.total.map_or(Duration::MAX, |total| total.saturating_add(GRACE));
        let overdue = |_| {
            let message = format!("the deadline passed before branch {} was stored", branch.name);
            Outcome::new(Verdict::Unfinished, message + "; the next sync carries on")
        };
        timeout(limit, reached).await.unwrap_or_else(overdue)
    }

    /// After a command has changed the disk: no daemon may be there to store that.
    pub(super) async fn store_branch(&self, outcome: &mut Outcome) {
        if self.shared.branch.is_some() {
            let idle = Some(Duration::from_secs(15));
            let stored =
                self.reach_once(Goal::Drain, Patience { idle, ..Patience::default() }).await;
            outcome.fail(
                stored.verdict,
                stored.code.unwrap_or(Code::Failed),
                format!("{}, but {}", outcome.message, stored.message),
            );
        }
    }

    /// For a daemon: fetches the branch, then stores each change and renews the fork. It ends only if
    /// the branch can never be fetched, and says why.
    pub async fn keep_branch(&self) -> Outcome {
        let Some(branch) = &self.shared.branch else { return std::future::pending().await };
        let (mut reviews, mut backoff) = (branch.reviews.subscribe(), Backoff::default());
        loop {
            reviews.mark_unchanged();
            let kept = match branch.is_loaded() {
                true => {
                    Session { host: &Live::new(self, Patience::default()), branch }
                        .store_saves()
                        .await
                }
                false => {
                    let goal = Goal::Reconcile { full: false };
                    match self.reach_on_branch(branch, goal, Patience::default()).await {
                        _ if branch.is_loaded() => Ok(Duration::ZERO),
                        failed if failed.verdict == Verdict::Failed && failed.paths.is_empty() => {
                            return failed;
                        }
                        failed => Err(failed),
                    }
                }
            };
            match kept {
                Ok(renewal) => {
                    backoff = Backoff::default();
                    sleep(PACE).await;
                    timeout(renewal.min(LONGEST_SLEEP), reviews.changed()).await.ok();
                }
                Err(failed) => {
                    tracing::warn!("branch {}: {}", branch.name, failed.message);
                    let now = Instant::now();
                    sleep(PACE + (backoff.fail(now, &mut fastrand::Rng::new()) - now)).await;
                }
            }
        }
    }

    /// For after a publication: what the branch has besides, such as changes that this token may not read.
    pub(super) async fn rest_of_branch(&self) -> Option<String> {
        let branch = self.shared.branch.as_ref()?;
        let left = branch.changes().await;
        (left > 0)
            .then(|| format!("; branch {} still has {}", branch.name, counted(left, "change")))
    }

    pub async fn branches(&self, patience: Patience) -> Result<Vec<Summary>, Outcome> {
        branch::summaries(&Live::new(self, patience)).await.map_err(outcome_of)
    }

    pub async fn discard_branch(&self, name: &str, patience: Patience) -> Outcome {
        let message = match branch::discard(&Live::new(self, patience), name).await {
            Ok(true) => format!("discarded branch {name}, which had expired"),
            Ok(false) => format!("discarded branch {name}"),
            Err(failure) => return outcome_of(failure),
        };
        let is_ours = self.safeguards().branch.as_deref() == Some(name);
        let rest = "; this mirror still has its changes, and a flush begins it anew";
        Outcome::new(Verdict::Done, message + if is_ours { rest } else { "" })
    }
}
