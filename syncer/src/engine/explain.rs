//! The engine's answers to people: how a goal ended, why a path is as it is, and what awaits them.

use relayfile_state::{
    RelPath,
    report::{FileStatus, LIST_CAP, PathNote},
    row::Local,
};

use tokio::sync::oneshot;

use super::{
    Effect, Engine, Tick,
    agenda::{Problem, ProblemKind},
    deletes::Side,
};
use crate::{
    local::Node,
    request::{Explanation, Goal, Outcome, Resolution, Unresolved, Verdict},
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
        parked.chain(strays.map(move |(path, problem)| {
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
        let error = self
            .trouble
            .last
            .as_ref()
            .map(|error| format!("; last error: {}", error.message))
            .unwrap_or_default();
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

    pub(super) fn file_status(&self, path: &RelPath) -> Option<FileStatus> {
        let conflicted = || self.conflicts.open.iter().any(|conflict| conflict.path == *path);
        match self.agenda.parked.get(path).map(|parked| parked.problem.kind) {
            Some(ProblemKind::WriteDenied) => Some(FileStatus::WriteDenied),
            Some(ProblemKind::ReadDenied) => Some(FileStatus::ReadDenied),
            Some(ProblemKind::Unsendable | ProblemKind::StaysLocal) => {
                Some(FileStatus::WritebackSkipped)
            }
            Some(ProblemKind::HeldLocal) => Some(FileStatus::WritebackPending),
            _ if conflicted() => Some(FileStatus::Conflict),
            _ => self.agenda.outbound.contains_key(path).then_some(FileStatus::WritebackPending),
        }
    }

    /// Looks at the disk first, so that the answer is about the present.
    pub fn explain(&mut self, path: RelPath) -> Explanation {
        let node = self.disk.stat(path.as_str()).ok();
        if node != Some(Node::Dir) {
            self.distrust_stamp(&path);
            self.consider(&path);
        }
        self.recount_conflicts();
        let (in_sync, reason) = if node == Some(Node::Dir) {
            self.explain_dir(&path)
        } else {
            self.explain_file(&path, node)
        };
        Explanation {
            remote_path: self.names.remote(&path),
            revision: self
                .table
                .row(&path)
                .remote
                .version()
                .map(|version| version.revision.to_string()),
            status: self.file_status(&path).or(in_sync.then_some(FileStatus::Ready)),
            in_sync,
            reason,
            path,
        }
    }

    fn explain_file(&self, path: &RelPath, node: Option<Node>) -> (bool, String) {
        let row = self.table.row(path);
        let error = self
            .trouble
            .last
            .as_ref()
            .map(|error| format!("; last error: {}", error.message))
            .unwrap_or_default();
        let reason = if let Some(parked) = self.agenda.parked.get(path) {
            parked.problem.reason.clone()
        } else if let Some(conflict) =
            self.conflicts.open.iter().find(|conflict| conflict.path == *path)
        {
            format!(
                "the local version lost a conflict and is kept as {}; `relayfile-mount resolve` settles it",
                conflict.copy
            )
        } else if self.agenda.outbound.contains_key(path) {
            format!("a local change is waiting to be sent{error}")
        } else if self.agenda.inbound.contains_key(path) {
            format!("a remote change is waiting to be fetched{error}")
        } else if let Some(reason) = self.names.skipped().get(&self.names.remote(path)) {
            reason.clone()
        } else if self.is_left_for_demand(path, row) {
            "it is in a lazy repository; `relayfile-mount ready PATH` fetches it".into()
        } else if row.local != Local::Absent {
            return (true, "the disk and the service have the same bytes".into());
        } else if !matches!(node, Some(Node::Absent | Node::UnderFile)) {
            "an ignore rule matches it, so it stays local".into()
        } else if self.meta.listed || !self.config.sync_mode.pulls() {
            "it is neither on the disk nor on the service".into()
        } else {
            "it is not on the disk, and the listing is not complete yet".into()
        };
        (false, reason)
    }

    fn explain_dir(&self, dir: &RelPath) -> (bool, String) {
        let agenda = &self.agenda;
        let (unfetched, unsent) =
            (agenda.inbound.range(dir.below()).count(), agenda.outbound.range(dir.below()).count());
        let left_out = agenda.parked.range(dir.below()).count()
            + self.conflicts.open.iter().filter(|conflict| conflict.path.starts_with(dir)).count();
        if !dir.is_root() && self.rules.ignores(dir, true) {
            (false, "an ignore rule matches it, so new files in it stay local".into())
        } else if !self.knows(dir, crate::bootstrap::Reach::Tree) {
            (false, "its listing is not complete yet".into())
        } else if unfetched + unsent + left_out > 0 {
            (
                false,
                format!(
                    "below it, {unfetched} files are to be fetched, {unsent} are to be sent and {left_out} need attention"
                ),
            )
        } else {
            (true, "everything below it is in sync".into())
        }
    }

    pub fn unresolved(&mut self) -> Unresolved {
        self.recount_conflicts();
        Unresolved {
            conflicts: self.conflicts.open.iter().cloned().collect(),
            held_local_deletes: self.held(Side::Local),
            held_remote_deletes: self.held(Side::Remote),
        }
    }

    pub fn resolve(&mut self, resolution: &Resolution, answer: oneshot::Sender<Outcome>) {
        let settled = match resolution {
            Resolution::ConfirmDeletes => {
                Ok(format!("{} held deletes go ahead", self.settle_held(true)))
            }
            Resolution::RestoreDeletes => {
                Ok(format!("{} files are being restored", self.settle_held(false)))
            }
            Resolution::KeepLocal(conflict) | Resolution::KeepRemote(conflict) => {
                let local = matches!(resolution, Resolution::KeepLocal(_));
                let (path, side) = (&conflict.path, if local { "local" } else { "remote" });
                match self.settle_conflict(conflict, local) {
                    Ok(()) => Ok(format!("{path} has its {side} version")),
                    Err(error) => Err(format!("cannot settle the conflict on {path}: {error}")),
                }
            }
        };
        self.request_commit();
        let (verdict, message) = settled
            .map_or_else(|message| (Verdict::Failed, message), |message| (Verdict::Done, message));
        self.effects.push(Effect::Answer(answer, Outcome::new(verdict, message)));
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
