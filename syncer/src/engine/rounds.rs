//! Goals, and the periodic reconcile.
//!
//! A round first observes both sides afresh, then waits for the work that was known at that moment,
//! and then commits. Work that arrives later is not its concern, so a busy workspace cannot starve it.

mod goals;
mod periodic;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{Effect, Engine, Tick, later};
use crate::{
    remote::Failure,
    request::{Goal, Outcome, Patience, Verdict},
};

#[derive(Debug, Default)]
pub struct Rounds {
    open: Vec<Round>,
    periodic: Option<(Tick, Stage)>,
    periodic_due: Option<Instant>,
    /// A past tick and its time, by which old reports are forgotten where there is no feed.
    lag_mark: Option<(Tick, Instant)>,
    pub last_attempt_at: Option<Timestamp>,
    /// Whether this process has been current with the service.
    pub caught_up: bool,
}

#[derive(Debug)]
struct Round {
    goal: Goal,
    answer: oneshot::Sender<Outcome>,
    began: Tick,
    began_at: Instant,
    total: Option<Duration>,
    idle: Option<Duration>,
    stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Observing,
    /// Waiting for the work that was known at this tick.
    Settling(Tick),
    /// Waiting for this generation of the index.
    Committing(u64),
}

impl Engine {
    pub fn reach(&mut self, goal: Goal, patience: Patience, answer: oneshot::Sender<Outcome>) {
        if matches!(goal, Goal::Flush { .. }) && !self.config.sync_mode.pushes() {
            let outcome = self.outcome(
                Verdict::Failed,
                "the mount is pull-only, so it sends nothing; change --sync-mode".into(),
            );
            return self.effects.push(Effect::Answer(answer, outcome));
        }
        let began = self.begin_observing(&goal);
        self.rounds.last_attempt_at = Some(self.now.wall);
        self.expedite();
        let (total, idle) = if self.readiness.is_done() {
            (patience.total, patience.idle)
        } else {
            (patience.bootstrap_total, patience.bootstrap_idle)
        };
        self.rounds.open.push(Round {
            goal,
            answer,
            began,
            began_at: self.now.instant,
            total,
            idle,
            stage: Stage::Observing,
        });
    }

    pub(super) fn advance_rounds(&mut self) {
        self.advance_periodic();
        for mut round in std::mem::take(&mut self.rounds.open) {
            match self.advance_round(&mut round).or_else(|| self.time_out(&round)) {
                Some(outcome) => self.effects.push(Effect::Answer(round.answer, outcome)),
                None if round.answer.is_closed() => {}
                None => self.rounds.open.push(round),
            }
        }
    }

    fn advance_round(&mut self, round: &mut Round) -> Option<Outcome> {
        let reconcile = matches!(round.goal, Goal::Reconcile { .. });
        if reconcile && self.is_out_of_budget() && !matches!(round.stage, Stage::Committing(_)) {
            round.stage = Stage::Committing(self.request_commit());
        }
        if round.stage == Stage::Observing && self.has_observed(&round.goal, round.began) {
            self.begin_settling(&round.goal);
            round.stage = Stage::Settling(self.tick());
        }
        if let Stage::Settling(mark) = round.stage
            && self.has_settled(&round.goal, mark)
        {
            if reconcile {
                self.note_reconciled();
                self.request_commit_now();
            }
            round.stage = Stage::Committing(self.request_commit());
        }
        let Stage::Committing(generation) = round.stage else { return None };
        // What the service has stored is safe whether or not the index can say so.
        let sends_only = matches!(round.goal, Goal::Flush { .. } | Goal::Drain);
        if !sends_only && !self.is_committed(generation) {
            return None;
        }
        let outcome = self.judge(&round.goal, round.began);
        if reconcile && outcome.verdict == Verdict::Done {
            tracing::info!("mount sync cycle completed");
        }
        Some(outcome)
    }

    fn is_out_of_budget(&self) -> bool {
        self.files_left_in_budget() == Some(0) && !self.agenda.wanted.is_empty()
    }

    fn deadline(&self, round: &Round) -> Option<Instant> {
        let idle = round.idle.filter(|_| !self.checkpoint.is_working());
        let idle = idle.map(|idle| later(round.began_at.max(self.progressed_at), idle));
        round.total.map(|total| later(round.began_at, total)).into_iter().chain(idle).min()
    }

    fn time_out(&mut self, round: &Round) -> Option<Outcome> {
        self.deadline(round).filter(|deadline| *deadline <= self.now.instant)?;
        let waited = (self.now.instant - round.began_at).as_secs_f64();
        let outcome =
            self.unfinished(&round.goal, &format!("the deadline passed after {waited:.1} s"));
        self.report_deadline(&outcome.message);
        Some(outcome)
    }

    /// The service has refused something that every goal needs.
    pub(super) fn refuse_goals(&mut self, failure: &Failure) {
        // A drain has a few seconds, in which the token may yet be replaced.
        let refused: Vec<_> =
            self.rounds.open.extract_if(.., |round| round.goal != Goal::Drain).collect();
        for round in refused {
            let outcome = Outcome {
                paths: self.unsent_paths(),
                ..self.outcome(failure.verdict(), failure.to_string())
            };
            self.effects.push(Effect::Answer(round.answer, outcome));
        }
    }

    pub(super) fn abandon_rounds(&mut self) {
        for round in std::mem::take(&mut self.rounds.open) {
            let outcome = self.unfinished(&round.goal, "the mount was stopped");
            self.effects.push(Effect::Answer(round.answer, outcome));
        }
    }

    /// What [`Engine::wind_down`] has left to be done.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub(super) fn next_round_due(&self) -> Option<Instant> {
        self.rounds
            .open
            .iter()
            .filter_map(|round| self.deadline(round))
            .chain(self.rounds.periodic_due)
            .min()
    }
}
