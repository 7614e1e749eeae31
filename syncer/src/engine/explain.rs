//! The engine's answers to people: why a path is as it is, and what awaits them.

use relayfile_state::{RelPath, report::FileStatus, row::Local};
use tokio::sync::oneshot;

use super::{Effect, Engine, agenda::ProblemKind, deletes::Side};
use crate::{
    bootstrap::Reach,
    local::Node,
    request::{Conflict, Explanation, Outcome, Resolution, Unresolved, Verdict},
};

impl Engine {
    pub(super) fn file_status(&self, path: &RelPath) -> Option<FileStatus> {
        match self.agenda.problem(path).map(|problem| problem.kind) {
            Some(ProblemKind::WriteDenied) => Some(FileStatus::WriteDenied),
            Some(ProblemKind::ReadDenied) => Some(FileStatus::ReadDenied),
            Some(ProblemKind::Unsendable | ProblemKind::StaysLocal) => {
                Some(FileStatus::WritebackSkipped)
            }
            Some(ProblemKind::HeldLocal | ProblemKind::HeldUpload) => {
                Some(FileStatus::WritebackPending)
            }
            _ if self.conflict_at(path).is_some_and(Conflict::is_invalid) => {
                Some(FileStatus::WritebackSkipped)
            }
            _ if self.conflict_at(path).is_some() => Some(FileStatus::Conflict),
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
            revision: self.table.row(&path).remote.revision().map(ToString::to_string),
            status: self.file_status(&path).or(in_sync.then_some(FileStatus::Ready)),
            in_sync,
            reason,
            path,
        }
    }

    fn explain_file(&self, path: &RelPath, node: Option<Node>) -> (bool, String) {
        let row = self.table.row(path);
        let error = self.trouble.postscript();
        let reason = if let Some(parked) = self.agenda.parked.get(path) {
            parked.problem.reason.clone()
        } else if let Some(conflict) = self.conflict_at(path) {
            format!("{}; `relayfile-mount resolve` settles it", conflict.account())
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
        let unfetched = agenda.inbound.range(dir.below()).count();
        let unsent = agenda.outbound.range(dir.below()).count();
        let left_out = agenda.parked.range(dir.below()).count()
            + self.conflicts.iter().filter(|conflict| conflict.path.starts_with(dir)).count();
        if self.ignores_dir(dir) {
            (false, "an ignore rule matches it, so new files in it stay local".into())
        } else if !self.knows(dir, Reach::Tree) {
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

    pub fn unresolved(&mut self) -> Unresolved {
        self.recount_conflicts();
        Unresolved {
            conflicts: self.conflicts.iter().cloned().collect(),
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
