//! How a goal ended, and which paths stood in its way.

use super::{
    Engine, Tick,
    agenda::{Problem, ProblemKind},
    scan::Stray,
};
use crate::request::{Goal, Outcome, Verdict};
use relayfile_state::{
    RelPath,
    report::{LIST_CAP, PathNote},
};

impl Engine {
    /// Every path that is parked or can have no row, with whether it keeps local bytes from the service.
    pub(super) fn problems(&self) -> impl Iterator<Item = (&str, &Problem, bool)> {
        let parked = self
            .agenda
            .parked
            .iter()
            .map(|(path, parked)| (path.as_str(), &parked.problem, parked.unsent));
        let strays = self.scans.strays.values().flatten();
        let pushes = self.config.sync_mode.pushes();
        parked.chain(strays.map(move |Stray { path, problem }| {
            (path.as_str(), problem, pushes && problem.kind == ProblemKind::Unsendable)
        }))
    }

    pub(super) fn outcome(&self, verdict: Verdict, message: String) -> Outcome {
        let harmless = self.problems().filter(|(_, problem, unsent)| !unsent && !is_held(problem));
        let warnings = notes(harmless.map(|(path, problem, _)| (path, problem.reason.as_str())));
        Outcome { verdict, message, paths: Vec::new(), warnings }
    }

    pub(super) fn unsent_paths(&self) -> Vec<PathNote> {
        let refused = self
            .problems()
            .filter(|(.., unsent)| *unsent)
            .map(|(path, problem, _)| (path, problem.reason.as_str()));
        notes(
            self.agenda.outbound.keys().map(|path| (path.as_str(), "not sent yet")).chain(refused),
        )
    }

    pub(super) fn unfinished(&self, goal: &Goal, cause: &str) -> Outcome {
        let (unfetched, unsent) = (self.agenda.inbound.len(), self.agenda.outbound.len());
        let left = match goal {
            Goal::Flush { .. } | Goal::Drain => format!("{unsent} local changes unsent"),
            _ => format!("{unfetched} files to fetch and {unsent} to send"),
        };
        let error = self.trouble.postscript();
        Outcome {
            paths: self.unsent_paths(),
            ..self
                .outcome(Verdict::Unfinished, format!("{cause}, with {left}; run it again{error}"))
        }
    }

    /// The verdict on a goal that has nothing left to wait for.
    pub(super) fn judge(&self, goal: &Goal, began: Tick) -> Outcome {
        match goal {
            Goal::Paths(paths) => return self.judge_paths(paths),
            Goal::Reconcile { .. } if !self.readiness.is_done() => {
                return self.unfinished(goal, "--max-cycles was reached");
            }
            _ => {}
        }
        let reconcile = matches!(goal, Goal::Reconcile { .. });
        let blocking = || {
            self.problems()
                .filter(move |(_, problem, unsent)| *unsent || (reconcile && is_held(problem)))
        };
        let copies: Vec<_> = self
            .conflicts
            .open
            .iter()
            .map(|conflict| {
                (
                    conflict.path.as_str(),
                    format!("the local version lost a conflict, and is only in {}", conflict.copy),
                )
            })
            .collect();
        let copies = notes(copies.iter().map(|(path, reason)| (*path, reason.as_str())));
        if let Some((path, first, _)) = blocking().next() {
            let denied = blocking().any(|(_, problem, _)| {
                matches!(problem.kind, ProblemKind::WriteDenied | ProblemKind::ReadDenied)
            });
            let verdict = match goal {
                Goal::Drain => Verdict::Unfinished,
                _ if denied => Verdict::Denied,
                _ => Verdict::Failed,
            };
            let message = format!(
                "{} paths are not in sync, such as {path}: {}",
                blocking().count(),
                first.reason
            );
            return Outcome {
                paths: notes(blocking().map(|(path, problem, _)| (path, problem.reason.as_str()))),
                ..self.outcome(verdict, message)
            };
        }
        if *goal == (Goal::Flush { strict: true }) && !copies.is_empty() {
            let message = format!(
                "{} conflict copies are not on the service; settle them with `relayfile-mount resolve`",
                self.conflicts.open.len()
            );
            return Outcome { paths: copies, ..self.outcome(Verdict::Failed, message) };
        }
        let message = match goal {
            Goal::Reconcile { .. } => "the mirror is in sync",
            _ if self.feed.failed > began && self.feed.is_failing() => {
                "every local file had been stored; the service cannot be reached now"
            }
            _ => "the service has every local file",
        };
        let mut outcome = self.outcome(Verdict::Done, message.into());
        outcome.warnings.extend(copies);
        outcome
    }

    fn judge_paths(&self, paths: &[RelPath]) -> Outcome {
        let mut failures = Vec::new();
        for path in paths {
            let mut rows = self.table.below(path).chain([(path, self.table.row(path))]);
            let parked = self
                .agenda
                .parked
                .get_key_value(path)
                .into_iter()
                .chain(self.agenda.parked.range(path.below()));
            let missing = parked.filter(|(path, _)| {
                self.table.row(path).local.content().is_none()
                    && self.table.row(path).remote.version().is_some()
            });
            failures.extend(
                missing.map(|(path, parked)| (path.as_str(), parked.problem.reason.as_str())),
            );
            if !path.is_root() && rows.all(|(_, row)| row.is_spent()) {
                failures.push((path.as_str(), "the workspace has no such file or directory"));
            }
        }
        match failures.first() {
            None => self.outcome(Verdict::Done, "the paths are fetched".into()),
            Some((path, reason)) => Outcome {
                paths: notes(failures.iter().copied()),
                ..self.outcome(Verdict::Failed, format!("{path} is not fetched: {reason}"))
            },
        }
    }
}

pub fn is_held(problem: &Problem) -> bool {
    matches!(problem.kind, ProblemKind::HeldLocal | ProblemKind::HeldRemote)
}

fn notes<'a>(all: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<PathNote> {
    all.take(LIST_CAP)
        .map(|(path, reason)| PathNote { path: path.into(), reason: reason.into() })
        .collect()
}
