//! Why a path is, or is not, in sync.

use relayfile_state::{RelPath, report::FileStatus, row::Local};

use super::Answering;
use crate::{
    bootstrap::Reach,
    gaps::is_left_for_demand,
    local::Node,
    policy::{Subject, Verdict},
    problem::ProblemKind,
    request::{Conflict, Explanation},
    schedule::retries::Way,
};

impl Answering<'_> {
    pub(super) fn file_status(&self, path: &RelPath) -> Option<FileStatus> {
        match self.agenda.problem(path).map(|problem| problem.kind) {
            Some(ProblemKind::WriteDenied) => Some(FileStatus::WriteDenied),
            Some(ProblemKind::ReadDenied) => Some(FileStatus::ReadDenied),
            Some(ProblemKind::Unsendable | ProblemKind::StaysLocal) => {
                Some(FileStatus::WritebackSkipped)
            }
            Some(ProblemKind::HeldLocal | ProblemKind::HeldUpload | ProblemKind::Unpublished) => {
                Some(FileStatus::WritebackPending)
            }
            _ if self.copies.of(path).next().is_some_and(Conflict::is_invalid) => {
                Some(FileStatus::WritebackSkipped)
            }
            _ if self.copies.of(path).next().is_some() => Some(FileStatus::Conflict),
            _ => self
                .agenda
                .open(Way::Out)
                .contains_key(path)
                .then_some(FileStatus::WritebackPending),
        }
    }

    /// `node` is what is on disk at the path, unless that could not be found out.
    pub fn explain(&self, path: RelPath, node: Option<Node>) -> Explanation {
        let (in_sync, reason) = if node == Some(Node::Dir) {
            self.explain_dir(&path)
        } else {
            self.explain_file(&path, node)
        };
        Explanation {
            remote_path: self.names.remote(&path),
            revision: self.paths.row(&path).remote.revision().map(ToString::to_string),
            status: self.file_status(&path).or(in_sync.then_some(FileStatus::Ready)),
            in_sync,
            reason,
            path,
        }
    }

    fn explain_file(&self, path: &RelPath, node: Option<Node>) -> (bool, String) {
        let row = self.paths.row(path);
        let error = self.outlet.postscript();
        let reason = if let Some(parked) = self.agenda.parked().get(path) {
            parked.problem.reason.clone()
        } else if let Some(conflict) = self.copies.of(path).next() {
            format!("{}; `relayfile-mount resolve` settles it", conflict.account())
        } else if self.agenda.open(Way::Out).contains_key(path) {
            format!("a local change is waiting to be sent{error}")
        } else if self.agenda.open(Way::In).contains_key(path) {
            format!("a remote change is waiting to be fetched{error}")
        } else if let Some(reason) = self.names.skipped().get(&self.names.remote(path)) {
            reason.clone()
        } else if self.scope.excludes(path) {
            "--exclude matches it, so it is neither fetched nor sent".into()
        } else if is_left_for_demand(self.scope, path, row) {
            let place = if self.scope.is_in_lazy_repository(path) {
                "in a lazy repository"
            } else {
                "lazy"
            };
            format!("it is {place}; `relayfile-mount ready PATH` fetches it")
        } else if row.local != Local::Absent {
            return (true, "the disk and the service have the same bytes".into());
        } else if !matches!(node, Some(Node::Absent | Node::UnderFile)) {
            match self.scanner.verdict(path, row) {
                Verdict::Stays(reason) => reason.to_string(),
                Verdict::Delayed => "it is named like a temporary, so it waits for a flush".into(),
                _ => "it is never synced".into(),
            }
        } else if let Some(dir) = self.service.frontier().above(path) {
            format!(
                "{dir} is lazy, and has not been listed; `relayfile-mount ready PATH` asks for it"
            )
        } else if self.service.is_listed() {
            "it is neither on the disk nor on the service".into()
        } else {
            "it is not on the disk, and the listing is not complete yet".into()
        };
        (false, reason)
    }

    fn is_partly_lazy(&self, dir: &RelPath) -> bool {
        self.service.frontier().lacks(dir, Reach::Tree).is_some()
            || self.paths.below(dir).any(|(path, row)| is_left_for_demand(self.scope, path, row))
    }

    fn explain_dir(&self, dir: &RelPath) -> (bool, String) {
        let agenda = &self.agenda;
        let unfetched = agenda.open(Way::In).range(dir.below()).count();
        let unsent = agenda.open(Way::Out).range(dir.below()).count();
        let left_out = agenda.parked().range(dir.below()).count()
            + self.copies.open().iter().filter(|conflict| conflict.path.starts_with(dir)).count();
        let verdict = (!dir.is_root()).then(|| self.scanner.rules().verdict(dir, Subject::Dir));
        if let Some(Verdict::Stays(reason)) = verdict {
            (false, format!("{reason}, with the new files in it"))
        } else if self.is_partly_lazy(dir) {
            (
                false,
                "it has lazy files that are not fetched; `relayfile-mount ready PATH` fetches them"
                    .into(),
            )
        } else if !self.readiness.is_done() && !self.service.knows(dir, Reach::Tree, self.names) {
            (false, "its listing is not complete yet".into())
        } else if unfetched + unsent + left_out > 0 {
            (
                false,
                format!(
                    "below it: {unfetched} to fetch, {unsent} to send, {left_out} needing attention"
                ),
            )
        } else {
            (true, "everything below it is in sync".into())
        }
    }
}
