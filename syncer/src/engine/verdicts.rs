//! How a goal ended, and which paths stood in its way.

use relayfile_state::{
    RelPath,
    report::{LIST_CAP, PathNote},
    row::Row,
};

use super::{
    Engine, Tick,
    agenda::{Problem, ProblemKind, within},
    scan::Stray,
};
use crate::{
    plan::same_bytes,
    request::{Goal, Outcome, Verdict, counted},
};

/// A path that is parked, or that can have no row.
pub struct Troubled<'a> {
    pub path: &'a str,
    pub problem: &'a Problem,
    /// Whether it keeps local bytes from the service.
    pub unsent: bool,
}

impl Troubled<'_> {
    fn note(&self) -> PathNote {
        note(self.path, &self.problem.reason)
    }
}

impl Engine {
    pub(super) fn problems(&self) -> impl Iterator<Item = Troubled<'_>> {
        let parked = self.agenda.parked.iter().map(|(path, parked)| Troubled {
            path: path.as_str(),
            problem: &parked.problem,
            unsent: parked.unsent,
        });
        let strays = self.scans.strays.values().flatten().map(|Stray { path, problem }| {
            let unsent = self.config.sync_mode.pushes() && problem.kind == ProblemKind::Unsendable;
            Troubled { path, problem, unsent }
        });
        parked.chain(strays)
    }

    pub(super) fn outcome(&self, verdict: Verdict, message: String) -> Outcome {
        let harmless = self.problems().filter(|it| !it.unsent && !it.problem.is_held());
        let warnings = capped(harmless.map(|it| it.note()));
        Outcome { verdict, message, paths: Vec::new(), warnings }
    }

    pub(super) fn unsent_paths(&self) -> Vec<PathNote> {
        let waiting = self.agenda.outbound.keys().map(|path| note(path.as_str(), "not sent yet"));
        let refused = self.problems().filter(|it| it.unsent).map(|it| it.note());
        capped(waiting.chain(refused))
    }

    pub(super) fn unfinished(&self, goal: &Goal, cause: &str) -> Outcome {
        let (unfetched, unsent) = (self.agenda.inbound.len(), self.agenda.outbound.len());
        let left = match goal {
            Goal::Flush { .. } | Goal::Drain => {
                format!("{} unsent", counted(unsent, "local change"))
            }
            _ => format!("{} to fetch and {unsent} to send", counted(unfetched, "file")),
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
            Goal::Paths(paths) => self.judge_paths(paths),
            Goal::Reconcile { .. } if !self.readiness.is_done() => {
                self.unfinished(goal, "--max-cycles was reached")
            }
            _ => self.judge_problems(goal).unwrap_or_else(|| self.judge_conflicts(goal, began)),
        }
    }

    /// A failure, if some problem keeps local bytes from the service or a reconcile from being whole.
    fn judge_problems(&self, goal: &Goal) -> Option<Outcome> {
        let reconcile = matches!(goal, Goal::Reconcile { .. });
        let blocking: Vec<_> =
            self.problems().filter(|it| it.unsent || (reconcile && it.problem.is_held())).collect();
        let Troubled { path, problem, .. } = blocking.first()?;
        let verdict = match goal {
            Goal::Drain => Verdict::Unfinished,
            _ if blocking.iter().any(|it| it.problem.is_denial()) => Verdict::Denied,
            _ => Verdict::Failed,
        };
        let count = counted(blocking.len(), "path");
        let message = format!("{count} not in sync, such as {path}: {}", problem.reason);
        let paths = capped(blocking.iter().map(Troubled::note));
        Some(Outcome { paths, ..self.outcome(verdict, message) })
    }

    /// Conflict copies fail a strict flush, and are warnings to every other goal.
    fn judge_conflicts(&self, goal: &Goal, began: Tick) -> Outcome {
        let copies = capped(self.conflicts.iter().map(|it| note(it.path.as_str(), it.account())));
        if let (Goal::Flush { strict: true }, Some(first)) = (goal, self.conflicts.first()) {
            let message = format!(
                "the service lacks {}, such as {}; run `relayfile-mount resolve`",
                counted(self.conflicts.len(), "conflict copy"),
                first.copy
            );
            return Outcome { paths: copies, ..self.outcome(Verdict::Failed, message) };
        }
        let staying = self.problems().filter(|it| it.problem.kind == ProblemKind::StaysLocal);
        let only_here: Vec<_> =
            staying.map(|it| it.path).chain(self.conflicts.iter().map(|it| &*it.copy)).collect();
        let is_offline = self.feed.failed > began && self.feed.is_failing();
        let message = match (goal, only_here.first()) {
            (Goal::Reconcile { .. }, None) => "the mirror is in sync".into(),
            (_, Some(first)) => format!(
                "all that may be sent is stored, with {} left out, such as {first}",
                counted(only_here.len(), "path")
            ),
            _ if is_offline => {
                "every local file had been stored; the service cannot be reached now".into()
            }
            _ => "the service has every local file".into(),
        };
        let mut outcome = self.outcome(Verdict::Done, message);
        outcome.warnings.extend(copies);
        outcome
    }

    fn judge_paths(&self, paths: &[RelPath]) -> Outcome {
        let failures = capped(paths.iter().flat_map(|path| self.unfetched_within(path)));
        let Some(PathNote { path, reason }) = failures.first() else {
            return self.outcome(Verdict::Done, "the paths are fetched".into());
        };
        let message = format!("{path} is not fetched: {reason}");
        Outcome { paths: failures, ..self.outcome(Verdict::Failed, message) }
    }

    fn unfetched_within(&self, top: &RelPath) -> Vec<PathNote> {
        let is_unknown =
            self.table.row(top).is_spent() && self.table.below(top).all(|(_, row)| row.is_spent());
        if is_unknown && !top.is_root() {
            return vec![note(top.as_str(), "the workspace has no such file or directory")];
        }
        let is_missing = |row: &Row| {
            let [remote, base, local] = row.trees();
            row.remote.version().is_some() && (local.is_none() || !same_bytes(remote, base))
        };
        within(&self.agenda.parked, top)
            .filter(|(path, _)| is_missing(self.table.row(path)))
            .map(|(path, parked)| note(path.as_str(), &parked.problem.reason))
            .collect()
    }
}

fn note(path: &str, reason: impl Into<String>) -> PathNote {
    PathNote { path: path.into(), reason: reason.into() }
}

fn capped(notes: impl Iterator<Item = PathNote>) -> Vec<PathNote> {
    notes.take(LIST_CAP).collect()
}
