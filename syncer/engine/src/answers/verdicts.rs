//! How a goal ended, and which paths stood in its way.

use relayfile_state::{Code, RelPath, report::PathNote, row::Row};

use super::{Answering, Troubled, capped};
use crate::{
    plan::same_bytes,
    problem::ProblemKind,
    request::{Goal, Outcome, Verdict, counted},
    schedule::{agenda::within, retries::Way},
};

/// Enough for the object files of a large build to hide nothing else.
const MAX_IGNORED: usize = 10_000;

impl Answering<'_> {
    pub fn outcome(&self, verdict: Verdict, message: String) -> Outcome {
        let harmless = self.problems().filter(|it| !it.unsent && !it.problem.is_held());
        let warnings = capped(harmless.map(|it| it.note()));
        Outcome { warnings, ..Outcome::new(verdict, message) }
    }

    pub fn unsent_paths(&self) -> Vec<PathNote> {
        let waiting = self
            .agenda
            .open(Way::Out)
            .keys()
            .map(|path| PathNote::new(path.as_str(), "not sent yet"));
        let refused = self.problems().filter(|it| it.unsent).map(|it| it.note());
        capped(waiting.chain(refused))
    }

    pub fn unfinished(&self, goal: &Goal, cause: &str) -> Outcome {
        let (unfetched, unsent) =
            (self.agenda.open(Way::In).len(), self.agenda.open(Way::Out).len());
        let left = match goal {
            Goal::Flush { .. } | Goal::Drain => {
                format!("{} unsent; `flush` sends the rest", counted(unsent, "local change"))
            }
            _ => format!(
                "{} to fetch and {unsent} to send; the next sync carries on",
                counted(unfetched, "file")
            ),
        };
        let message = format!("{cause}, with {left}{}", self.outlet.postscript());
        let outcome = self.outcome(Verdict::Unfinished, message).because(self.outlet.delay());
        Outcome { paths: self.unsent_paths(), ..outcome }
    }

    /// The verdict on a goal that has nothing left to wait for.
    pub fn judge(&self, goal: &Goal) -> Outcome {
        match goal {
            Goal::Paths(paths) => self.judge_paths(paths),
            Goal::Reconcile { .. } if !self.readiness.is_done() && !self.readiness.is_refused() => {
                self.unfinished(goal, "--max-cycles was reached")
            }
            _ => {
                let outcome =
                    self.judge_problems(goal).unwrap_or_else(|| self.judge_conflicts(goal));
                Outcome {
                    ignored: self.scanner.ignored().iter().take(MAX_IGNORED).cloned().collect(),
                    ..outcome
                }
            }
        }
    }

    /// A failure, if some problem keeps local bytes from the service or a reconcile from being whole.
    fn judge_problems(&self, goal: &Goal) -> Option<Outcome> {
        let reconcile = matches!(goal, Goal::Reconcile { .. });
        let is_missing =
            |it: &Troubled<'_>| it.problem.is_held() || it.problem.kind == ProblemKind::DiskRefused;
        let blocks = |it: &Troubled<'_>| match reconcile {
            true => (it.unsent && !it.is_unpublished()) || is_missing(it),
            false => it.unsent,
        };
        let blocking: Vec<_> = self.problems().filter(blocks).collect();
        let Troubled { path, problem, .. } = blocking.first()?;
        let verdict = match goal {
            Goal::Drain => Verdict::Unfinished,
            _ if blocking.iter().any(|it| it.problem.is_denial()) => Verdict::Denied,
            _ => Verdict::Failed,
        };
        let count = counted(blocking.len(), "path");
        let message = format!("{count} not in sync, such as {path}: {}", problem.reason);
        let paths = capped(blocking.iter().map(Troubled::note));
        let code = if verdict == Verdict::Denied { Some(Code::Forbidden) } else { problem.code() };
        Some(Outcome {
            paths,
            ..self.outcome(verdict, message).because(code.unwrap_or(Code::Failed))
        })
    }

    /// Conflict copies fail a strict flush, and are warnings to every other goal.
    fn judge_conflicts(&self, goal: &Goal) -> Outcome {
        let copies = capped(
            self.copies
                .open()
                .iter()
                .map(|it| PathNote::new(it.path.as_str(), it.account()).because(Code::Conflict)),
        );
        if let (Goal::Flush { strict: true }, Some(first)) = (goal, self.copies.open().first()) {
            let message = format!(
                "the service lacks {}, such as {}; run `relayfile-mount resolve`",
                counted(self.copies.open().len(), "conflict copy"),
                first.copy
            );
            return Outcome {
                paths: copies,
                ..self.outcome(Verdict::Failed, message).because(Code::Conflict)
            };
        }
        let staying = self.problems().filter(|it| it.problem.kind == ProblemKind::StaysLocal);
        let only_here: Vec<_> = staying
            .map(|it| it.path)
            .chain(self.copies.open().iter().map(|it| &*it.copy))
            .collect();
        let ignored: Vec<_> =
            self.scanner.ignored().iter().filter(|it| it.name() != ".git").collect();
        let ignored = ignored.first().map(|first| match ignored.len() {
            1 => format!("what the ignore rules keep local, such as {first}"),
            count => format!("the {count} paths that the ignore rules keep local, such as {first}"),
        });
        let message = match (goal, only_here.first(), ignored) {
            _ if self.problems().any(|it| it.is_unpublished()) => {
                "the mirror has the service's changes, and its own are under review".into()
            }
            (Goal::Reconcile { .. }, None, _) => "the mirror is in sync".into(),
            (_, Some(first), ignored) => format!(
                "all that may be sent is stored, with {} left out, such as {first}{}",
                counted(only_here.len(), "path"),
                ignored.map(|it| format!(", besides {it}")).unwrap_or_default()
            ),
            (_, None, Some(ignored)) => format!("all is stored but {ignored}"),
            (_, None, None) => "the service has every local file".into(),
        };
        let mut outcome = self.outcome(Verdict::Done, message);
        outcome.warnings.extend(copies);
        outcome
    }

    fn judge_paths(&self, paths: &[RelPath]) -> Outcome {
        let failures = capped(paths.iter().flat_map(|path| self.unfetched_within(path)));
        let Some(PathNote { path, reason, .. }) = failures.first() else {
            return self.outcome(Verdict::Done, "the paths are fetched".into());
        };
        let message = format!("{path} is not fetched: {reason}");
        Outcome { paths: failures, ..self.outcome(Verdict::Failed, message) }
    }

    fn unfetched_within(&self, top: &RelPath) -> Vec<PathNote> {
        if self.scope.excludes(top) || self.scope.excludes_dir(top) {
            return vec![PathNote::new(top.as_str(), "--exclude matches it")];
        }
        let is_unknown =
            self.paths.row(top).is_spent() && self.paths.below(top).all(|(_, row)| row.is_spent());
        if is_unknown && !top.is_root() {
            return vec![PathNote::new(
                top.as_str(),
                "the workspace has no such file or directory",
            )];
        }
        let is_missing = |row: &Row| {
            let [remote, base, local] = row.trees();
            row.remote.version().is_some() && (local.is_none() || !same_bytes(remote, base))
        };
        within(self.agenda.parked(), top)
            .filter(|(path, _)| is_missing(self.paths.row(path)))
            .map(|(path, parked)| PathNote::new(path.as_str(), &parked.problem.reason))
            .collect()
    }
}
