//! Goals, and the periodic reconcile.
//!
//! A round first observes both sides afresh, then waits for the work that was known at that moment,
//! and then commits. Work that arrives later is not its concern, so a busy workspace cannot starve it.

mod periodic;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use relayfile_state::RelPath;
use tokio::sync::oneshot;

use super::{Effect, Engine, Tick, agenda::Way, later};
use crate::{
    bootstrap::Reach,
    remote::Failure,
    request::{Goal, Outcome, Patience, Verdict},
};

#[derive(Debug, Default)]
pub struct Rounds {
    open: Vec<Round>,
    periodic: Option<(Tick, Stage)>,
    periodic_due: Option<Instant>,
    /// A past tick, and its time.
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
    Settling(Tick),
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
        if !matches!(goal, Goal::Paths(_)) || !self.scans.first_done {
            self.request_whole_scan();
        }
        let began = self.tick();
        match goal {
            Goal::Drain => {}
            // With no feed, only a listing could check the service, and a flush does not need one.
            Goal::Flush { .. } if self.feed.closed => {}
            // The bootstrap drains the feed by itself.
            Goal::Reconcile { .. } | Goal::Paths(_)
                if !self.meta.bootstrapped && !self.feed.is_failing() => {}
            _ => self.feed.want(),
        }
        if goal == (Goal::Reconcile { full: true }) && self.meta.listed {
            self.want_listing();
        }
        self.rounds.last_attempt_at = Some(self.now.wall);
        self.expedite();
        let (total, idle) = match self.readiness.is_done() {
            true => (patience.total, patience.idle),
            false => (patience.bootstrap_total, patience.bootstrap_idle),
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
            }
            round.stage = Stage::Committing(if reconcile {
                self.request_commit_now()
            } else {
                self.request_commit()
            });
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

    pub(super) fn is_out_of_budget(&self) -> bool {
        self.files_left_in_budget() == Some(0) && !self.agenda.wanted.is_empty()
    }

    fn is_current_since(&self, began: Tick) -> bool {
        !self.config.sync_mode.pulls()
            || (self.feed.drained > began && self.meta.listed && !self.listing.is_pending())
    }

    fn has_observed(&mut self, goal: &Goal, began: Tick) -> bool {
        let scanned = self.scans.is_done(began);
        match goal {
            Goal::Drain => scanned,
            Goal::Flush { .. } => {
                let checked = self.feed.drained.max(self.feed.failed) > began;
                // Only the listing after a lost cursor shows whether the service still has the files.
                let relisting = self.meta.bootstrapped
                    && !self.meta.listed
                    && !self.feed.is_failing()
                    && !self.listing.is_failing();
                let asks_nothing = !self.meta.following || !self.meta.listed;
                scanned
                    && (!self.config.sync_mode.pulls() || (!relisting && (checked || asks_nothing)))
            }
            Goal::Reconcile { .. } => {
                // The bootstrap's own drain may have been sent just before this round began.
                if self.readiness.is_done()
                    && !self.is_current_since(began)
                    && self.feed.is_idle()
                    && !self.listing.is_pending()
                {
                    self.feed.want();
                }
                scanned && self.readiness.is_done() && self.is_current_since(began)
            }
            Goal::Paths(paths) => {
                let unknown = |path: &&RelPath| {
                    !(self.peek(&path.parent(), Reach::Children) & self.peek(path, Reach::Tree))
                };
                let known = paths.iter().filter(unknown).count() == 0;
                if known
                    && self.meta.listed
                    && self.feed.drained <= began
                    && self.feed.is_idle()
                    && !self.listing.is_pending()
                {
                    self.feed.want();
                }
                known && (!self.meta.listed || self.is_current_since(began))
            }
        }
    }

    fn begin_settling(&mut self, goal: &Goal) {
        let Goal::Paths(paths) = goal else { return self.end_rests() };
        for path in paths {
            let changed = self.agenda.inbound.range(path.below()).map(|(path, _)| path.clone());
            let wanted: Vec<_> = self
                .gaps_within(path)
                .chain(changed)
                .chain(self.agenda.inbound.contains_key(path).then(|| path.clone()))
                .collect();
            let flying: Vec<_> =
                wanted.iter().filter(|path| self.agenda.reading.contains(*path)).cloned().collect();
            self.demand(wanted);
            flying.iter().for_each(|path| self.hurry(path));
        }
    }

    fn has_settled(&mut self, goal: &Goal, mark: Tick) -> bool {
        let settled = match goal {
            Goal::Paths(paths) => {
                let is_clear = |path: &RelPath| {
                    let below = self.agenda.inbound.range(path.below()).map(|(_, since)| since);
                    self.agenda
                        .inbound
                        .get(path)
                        .into_iter()
                        .chain(below)
                        .all(|since| *since > mark)
                };
                return paths.iter().all(is_clear);
            }
            Goal::Reconcile { .. } => {
                self.readiness.is_done()
                    && [Way::In, Way::Out].iter().all(|way| self.agenda.is_clear(*way, mark))
            }
            Goal::Flush { .. } | Goal::Drain => self.agenda.is_clear(Way::Out, mark),
        };
        if settled {
            self.inspect_all_displaced(false);
            self.recount_conflicts();
        }
        settled && !self.conflicts.is_stuck() && self.agenda.is_clear(Way::Out, mark)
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
