//! The goals of a mirror on a branch.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use relayfile_state::{
    Code, RelPath,
    report::{LIST_CAP, PathNote},
};

use super::{
    Branch, Host, ROUNDS,
    exchange::{Aim, Round},
};
use crate::request::{Goal, Outcome, Verdict, counted};

const RENEWAL_RETRY: Duration = Duration::from_secs(60);

/// One caller's work on the mirror's branch.
pub struct Session<'a, H> {
    pub host: &'a H,
    pub branch: &'a Branch,
}

impl<H> Copy for Session<'_, H> {}

impl<H> Clone for Session<'_, H> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Lets the disk take peers' changes for as long as it lives.
struct Thaw<'a, H: Host>(&'a H);

impl<H: Host> Drop for Thaw<'_, H> {
    fn drop(&mut self) {
        self.0.tell(|engine| engine.thaw(false));
    }
}

impl<H: Host> Session<'_, H> {
    pub async fn reach(self, goal: Goal) -> Outcome {
        let reached = async {
            let Goal::Paths(_) = goal else { return self.sync(goal).await };
            if !self.branch.is_loaded() {
                self.sync(Goal::Reconcile { full: false }).await?;
            }
            Ok(self.host.reach(goal).await)
        };
        reached.await.unwrap_or_else(|failed| failed)
    }

    /// A round that nobody has asked for. Returns how long it is until the next is due.
    pub async fn store_saves(self) -> Result<Duration, Outcome> {
        let round = self.exchange(Aim::Saves, None).await?;
        if let Some((note, verdict)) = round.refused.iter().find(|it| it.1 == Verdict::Unfinished) {
            return Err(Outcome::new(
                *verdict,
                format!("{} is not stored: {}", note.path, note.reason),
            ));
        }
        if !round.again.is_empty() {
            return Ok(Duration::ZERO);
        }
        let renewal = self.branch.memory.lock().await.record.as_ref().map(|it| it.fork.renewal());
        let left = renewal.map(|due| due.duration_since(self.host.now()));
        // One that is overdue could not be made.
        Ok(left.and_then(|left| left.try_into().ok()).unwrap_or(RENEWAL_RETRY))
    }

    /// Fails if nothing more is worth trying.
    async fn in_engine(self, goal: Goal) -> Result<Outcome, Outcome> {
        let outcome = self.host.reach(goal).await;
        // A drain is unfinished for any path that cannot be sent, and the others are still stored.
        let is_over = outcome.verdict == Verdict::Unfinished && outcome.paths.is_empty();
        if is_over { Err(outcome) } else { Ok(outcome) }
    }

    async fn is_bootstrapped(self) -> bool {
        self.host.ask(|engine| engine.is_bootstrapped()).await == Ok(true)
    }

    async fn sync(self, goal: Goal) -> Result<Outcome, Outcome> {
        let catches_up = matches!(goal, Goal::Reconcile { .. });
        let first = match catches_up && self.is_bootstrapped().await {
            true => Goal::Paths(Vec::new()),
            false => goal.clone(),
        };
        let number = self.branch.asks.fetch_add(1, Relaxed) + 1;
        let pull = async {
            let memory = &mut *self.branch.memory.lock().await;
            if memory.is_fresh && memory.asks_seen >= number {
                Ok(())
            } else {
                self.pull(memory).await
            }
        };
        let (mut outcome, ()) = tokio::try_join!(self.in_engine(first.clone()), pull)?;
        let mut notes = Vec::new();
        if catches_up && !self.is_bootstrapped().await {
            return Ok(outcome);
        }
        // The branch's changes come first, since they may be edits of what peers have published since.
        if catches_up {
            let round = self.settle(Aim::CatchUp, &goal).await?;
            notes = round.left_out;
            if round.has_adopted || first != goal {
                self.host.tell(|engine| engine.thaw(true));
                let _thaw = Thaw(self.host);
                outcome = self.in_engine(goal.clone()).await?;
            }
            if outcome.verdict != Verdict::Unfinished {
                self.call_loaded().await?;
            }
        }
        // A dropped change may live on only in a file that cannot be stored.
        let aim = if outcome.verdict == Verdict::Done { Aim::All } else { Aim::Saves };
        let mut round = self.settle(aim, &goal).await?;
        if round.has_adopted && !catches_up {
            outcome = self.in_engine(goal).await?;
        }
        let graver = round.verdict.take().filter(|it| it.verdict > outcome.verdict);
        let mut outcome = graver.unwrap_or(outcome);
        outcome.warnings.extend(notes.into_iter().take(LIST_CAP));
        self.conclude(outcome, round).await
    }

    /// Makes rounds until each path has been dealt with as it was at some time since the first.
    async fn settle(self, aim: Aim, goal: &Goal) -> Result<Round, Outcome> {
        let look_again = if let Goal::Reconcile { .. } = goal { &Goal::Drain } else { goal };
        let (mut has_adopted, mut owed) = (false, None::<BTreeSet<RelPath>>);
        for _ in 0..ROUNDS {
            let mut round = self.exchange(aim, Some(goal.clone())).await?;
            has_adopted |= round.has_adopted;
            round.passing.retain(|path| owed.as_ref().is_none_or(|owed| owed.contains(path)));
            round.passing.append(&mut round.again);
            if round.passing.is_empty() {
                return Ok(Round { has_adopted, ..round });
            }
            // Neither of those goals waits for a peer's change that is still being judged.
            if owed.is_some() {
                self.in_engine(Goal::Paths(round.passing.iter().cloned().collect())).await?;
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
        if !self.branch.is_loaded() {
            self.host.settle().await;
            let mut memory = self.branch.memory.lock().await;
            memory.is_loaded = true;
            self.save(&mut memory).await?;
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
        self.host.vouch().await?;
        let report = self.branch.report();
        if let Some(until) = report.expires_at.filter(|_| outcome.verdict == Verdict::Done) {
            let changes = counted(round.changes, "change");
            outcome.message = format!("branch {name} has {changes}, and is kept until {until:.0}");
            outcome.branch = Some(Box::new(report));
        }
        Ok(outcome)
    }
}
