//! The goals that callers are waiting for, how far each has come, and when it is given up.
//!
//! A goal first observes both sides afresh, then waits for the work that was known at that moment,
//! and then commits. Work that arrives later is not its concern, so a busy workspace cannot starve it.

use std::time::{Duration, Instant};

use futures_channel::oneshot;

use crate::{
    Effect,
    clock::{Tick, later},
    request::{Goal, Outcome},
};

/// A tool that keeps making and removing files would otherwise have a flush scan for ever.
const MAX_LOOKS: u32 = 4;

#[derive(Debug, Default)]
pub struct Goals(Vec<Round>);

#[derive(Debug)]
pub struct Round {
    pub goal: Goal,
    /// When it was asked for, and when it last began to observe the service.
    pub asked: Tick,
    pub began: Tick,
    pub stage: Stage,
    answer: oneshot::Sender<Outcome>,
    began_at: Instant,
    total: Option<Duration>,
    idle: Option<Duration>,
    /// Whether a file that it waits for has left its name, and how often that had it scan again.
    lost_sight: bool,
    looks: u32,
    /// How many conflicts had been settled when it last looked.
    pub settled: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// Waiting for a look at the service, and for the scans that were asked for by this tick.
    Observing(Tick),
    /// Waiting for the work that was known at this tick.
    Settling(Tick),
    /// Waiting for this generation of the index, with the work that was known at this tick done.
    Committing(u64, Tick),
}

impl Goals {
    /// `limits` are the whole time, and the time without progress.
    pub fn add(
        &mut self,
        goal: Goal,
        (began, began_at): (Tick, Instant),
        (total, idle): (Option<Duration>, Option<Duration>),
        settled: usize,
        answer: oneshot::Sender<Outcome>,
    ) {
        let stage = Stage::Observing(began);
        self.0.push(Round {
            goal,
            asked: began,
            began,
            stage,
            answer,
            began_at,
            total,
            idle,
            lost_sight: false,
            looks: 0,
            settled,
        });
    }

    /// What the goals had seen no longer holds.
    pub fn observe_again(&mut self, now: Tick) {
        self.0.iter_mut().for_each(|round| round.observe_again(now));
    }

    pub fn take(&mut self) -> Vec<Round> {
        std::mem::take(&mut self.0)
    }

    /// Unless its caller has gone.
    pub fn put_back(&mut self, round: Round) {
        self.0.extend((!round.answer.is_canceled()).then_some(round));
    }

    /// Whether somebody has asked for more than files to be fetched.
    pub fn wants_sending(&self) -> bool {
        self.0.iter().any(|round| !matches!(round.goal, Goal::Paths(_)))
    }

    /// A file that had been unsent since `since` has left its name. If it was renamed, it is unsent
    /// under a name that the goals which wait for it have not seen.
    pub fn lose_sight(&mut self, since: Tick) {
        for round in &mut self.0 {
            round.lost_sight |= match round.stage {
                Stage::Observing(_) => true,
                Stage::Settling(mark) => since <= mark,
                Stage::Committing(..) => false,
            };
        }
    }

    /// `progressed_at` is missing while work is known to be going on.
    pub fn next_due(&self, progressed_at: Option<Instant>) -> Option<Instant> {
        self.0.iter().filter_map(|round| round.deadline(progressed_at)).min()
    }
}

impl Round {
    pub fn deadline(&self, progressed_at: Option<Instant>) -> Option<Instant> {
        let idle =
            self.idle.zip(progressed_at).map(|(idle, at)| later(self.began_at.max(at), idle));
        self.total.map(|total| later(self.began_at, total)).into_iter().chain(idle).min()
    }

    pub fn observe_again(&mut self, now: Tick) {
        (self.began, self.stage) = (now, Stage::Observing(now));
    }

    pub fn waited(&self, now: Instant) -> Duration {
        now - self.began_at
    }

    /// Whether it must scan once more, which is then counted. A conflict that has been `settled` meanwhile
    /// no longer fails it, and its copy may have become a file that is unsent.
    pub fn takes_another_look(&mut self, settled: usize) -> bool {
        self.lost_sight |= std::mem::replace(&mut self.settled, settled) != settled;
        let again = std::mem::take(&mut self.lost_sight) && self.looks < MAX_LOOKS;
        self.looks += u32::from(again);
        again && !matches!(self.goal, Goal::Paths(_))
    }

    pub fn end(self, outcome: Outcome) -> Effect {
        Effect::Answer(self.answer, outcome)
    }
}
