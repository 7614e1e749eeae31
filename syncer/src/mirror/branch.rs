//! A mirror on a branch: its goals, and the task that stores its changes as they are saved.

mod commands;
mod exchange;
mod lookup;

use std::{
    collections::BTreeSet,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_state::{
    Code, RelPath,
    report::{BranchReport, LIST_CAP, PathNote},
};
use tokio::time::{sleep, timeout};

use self::exchange::{Aim, Round};
use super::{Mirror, unfinished};
use crate::{
    branch::{
        Branch,
        shelf::{Forks, counts_as_a_change},
    },
    engine::{Engine, backoff::Backoff},
    publication::Retries,
    remote::Failure,
    request::{Goal, Outcome, Patience, Verdict, counted},
};

/// Each race that another sandbox on the branch wins costs one.
const ROUNDS: usize = 16;
/// Between two rounds that nobody has asked for.
const PACE: Duration = Duration::from_millis(200);
/// A sandbox that was suspended has lost track of the time, so no wait is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
const RENEWAL_RETRY: Duration = Duration::from_secs(60);
/// The engine's own verdict at the deadline says more than ours.
const GRACE: Duration = Duration::from_millis(200);

/// One caller's work on the mirror's branch.
#[derive(Clone, Copy)]
struct Session<'a> {
    mirror: &'a Mirror,
    branch: &'a Branch,
    forks: Forks<'a>,
}

/// Lets the disk take peers' changes for as long as it lives.
struct Thaw<'a>(&'a Mirror);

impl Drop for Thaw<'_> {
    fn drop(&mut self) {
        self.0.inbox.tell(|engine| engine.thaw(false));
    }
}

fn outcome_of(failure: Failure) -> Outcome {
    failure.outcome(failure.to_string())
}

impl Mirror {
    fn forks<'a>(&'a self, retries: &'a Retries) -> Forks<'a> {
        Forks { client: self.client(), root: &self.config().root, retries }
    }

    pub(super) async fn reach_on_branch(
        &self,
        branch: &Branch,
        goal: Goal,
        patience: Patience,
    ) -> Outcome {
        let retries = Retries::new(patience);
        let session = Session { mirror: self, branch, forks: self.forks(&retries) };
        let reached = async {
            if let Goal::Paths(_) = goal {
                if !branch.is_loaded.load(Relaxed) {
                    session.reach(Goal::Reconcile { full: false }).await?;
                }
                return Ok(self.reach_with_outbox(goal, retries.left()).await);
            }
            session.reach(goal).await
        };
        let limit = patience.total.map_or(Duration::MAX, |total| total.saturating_add(GRACE));
        let overdue = |_| {
            let message = format!("the deadline passed before branch {} was stored", branch.name);
            Err(Outcome::new(Verdict::Unfinished, message + "; the next sync carries on"))
        };
        timeout(limit, reached).await.unwrap_or_else(overdue).unwrap_or_else(|failed| failed)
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
            let kept = match branch.is_loaded.load(Relaxed) {
                true => self.store_saves(branch).await,
                false => {
                    let goal = Goal::Reconcile { full: false };
                    match self.reach_on_branch(branch, goal, Patience::default()).await {
                        _ if branch.is_loaded.load(Relaxed) => Ok(Duration::ZERO),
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

    /// Returns how long it is until the next round is due.
    async fn store_saves(&self, branch: &Branch) -> Result<Duration, Outcome> {
        let retries = Retries::new(Patience::default());
        let session = Session { mirror: self, branch, forks: self.forks(&retries) };
        let round = session.exchange(Aim::Saves).await?;
        if let Some((note, verdict)) = round.refused.iter().find(|it| it.1 == Verdict::Unfinished) {
            return Err(Outcome::new(
                *verdict,
                format!("{} is not stored: {}", note.path, note.reason),
            ));
        }
        if !round.again.is_empty() {
            return Ok(Duration::ZERO);
        }
        let renewal = branch.memory.lock().await.record.as_ref().map(|it| it.fork.renewal());
        let left = renewal.map(|due| due.duration_since(Timestamp::now()));
        // One that is overdue could not be made.
        Ok(left.and_then(|left| left.try_into().ok()).unwrap_or(RENEWAL_RETRY))
    }

    /// For after a publication: what the branch has besides, such as changes that this token may not read.
    pub(super) async fn rest_of_branch(&self) -> Option<String> {
        let Branch { name, memory, .. } = self.shared.branch.as_ref()?;
        let left = memory.lock().await.markers.values().filter(|it| counts_as_a_change(it)).count();
        (left > 0).then(|| format!("; branch {name} still has {}", counted(left, "change")))
    }
}

impl Session<'_> {
    /// Fails if nothing more is worth trying.
    async fn in_engine(self, goal: Goal) -> Result<Outcome, Outcome> {
        let outcome = self.mirror.reach_with_outbox(goal, self.forks.retries.left()).await;
        // A drain is unfinished for any path that cannot be sent, and the others are still stored.
        let is_over = outcome.verdict == Verdict::Unfinished && outcome.paths.is_empty();
        if is_over { Err(outcome) } else { Ok(outcome) }
    }

    async fn is_bootstrapped(self) -> bool {
        self.mirror.read(|engine| engine.is_bootstrapped()).await == Ok(true)
    }

    async fn reach(self, goal: Goal) -> Result<Outcome, Outcome> {
        let (mirror, catches_up) = (self.mirror, matches!(goal, Goal::Reconcile { .. }));
        let first = match catches_up && self.is_bootstrapped().await {
            true => Goal::Paths(Vec::new()),
            false => goal.clone(),
        };
        let pull = async { self.pull(&mut *self.branch.memory.lock().await).await };
        let (mut outcome, ()) = tokio::try_join!(self.in_engine(first.clone()), pull)?;
        let mut notes = Vec::new();
        if catches_up && !self.is_bootstrapped().await {
            return Ok(outcome);
        }
        // The branch's changes come first, since they may be edits of what peers have published since.
        if catches_up {
            let round = self.settle(Aim::CatchUp, Goal::Drain).await?;
            notes = round.left_out;
            if round.has_adopted || first != goal {
                mirror.inbox.tell(|engine| engine.thaw(true));
                let _thaw = Thaw(mirror);
                outcome = self.in_engine(goal.clone()).await?;
            }
            if outcome.verdict != Verdict::Unfinished {
                self.call_loaded().await?;
            }
        }
        // A dropped change may live on only in a file that cannot be stored.
        let aim = if outcome.verdict == Verdict::Done { Aim::All } else { Aim::Saves };
        let again = if catches_up { Goal::Drain } else { goal.clone() };
        let round = self.settle(aim, again).await?;
        if round.has_adopted && !catches_up {
            outcome = self.in_engine(goal).await?;
        }
        outcome.warnings.extend(notes.into_iter().take(LIST_CAP));
        self.conclude(outcome, round).await
    }

    /// Makes rounds until each path has been dealt with as it was at some time since the first.
    async fn settle(self, aim: Aim, look_again: Goal) -> Result<Round, Outcome> {
        let (mut has_adopted, mut owed) = (false, None::<BTreeSet<RelPath>>);
        for _ in 0..ROUNDS {
            let mut round = self.exchange(aim).await?;
            has_adopted |= round.has_adopted;
            round.passing.retain(|path| owed.as_ref().is_none_or(|owed| owed.contains(path)));
            round.passing.append(&mut round.again);
            if round.passing.is_empty() {
                return Ok(Round { has_adopted, ..round });
            }
            owed = Some(round.passing);
            self.in_engine(look_again.clone()).await?;
        }
        let (name, path) = (&self.branch.name, owed.into_iter().flatten().next());
        let path = path.map(|it| it.to_string()).unwrap_or_default();
        let message = format!(
            "{path} keeps changing, and branch {name} lacks it; stop its writer, and flush"
        );
        Err(Outcome::new(Verdict::Unfinished, message))
    }

    async fn call_loaded(self) -> Result<(), Outcome> {
        if !self.branch.is_loaded.load(Relaxed) {
            let mut memory = self.branch.memory.lock().await;
            memory.is_loaded = true;
            self.save(&mut memory).await?;
            self.mirror.settle_cache().await;
            self.branch.is_loaded.store(true, Relaxed);
        }
        Ok(())
    }

    async fn conclude(self, mut outcome: Outcome, round: Round) -> Result<Outcome, Outcome> {
        let name = &self.branch.name;
        if let Some((PathNote { path, reason, code }, verdict)) = round.refused.first() {
            let count = counted(round.refused.len(), "path");
            outcome.fail(
                *verdict,
                code.unwrap_or(Code::Failed),
                format!("branch {name} lacks {count}, such as {path}: {reason}"),
            );
            outcome.paths.extend(round.refused.into_iter().map(|(note, _)| note).take(LIST_CAP));
        }
        // An answer of the engine's comes after `state.json` is written.
        self.mirror.ask(Engine::vouch).await.map_err(unfinished)?;
        let expires_at = *self.branch.expires_at.lock();
        if let Some(until) = expires_at.filter(|_| outcome.verdict == Verdict::Done) {
            let changes = counted(round.changes, "change");
            outcome.message = format!("branch {name} has {changes}, and is kept until {until:.0}");
            outcome.branch = Some(Box::new(BranchReport { name: name.clone(), expires_at }));
        }
        Ok(outcome)
    }
}
