//! The local changes that the service lacks, for `diff` and `publish`.

use relayfile_state::{RelPath, row::Content};

use super::Answering;
use crate::{
    local::Node,
    plan::same_bytes,
    problem::ProblemKind,
    schedule::{agenda::within, retries::Way},
};

#[derive(Debug, Clone)]
pub struct Unsent {
    pub path: RelPath,
    /// What the service has, as far as is known.
    pub old: Option<Content>,
    /// Why it could not be published.
    pub obstacle: Option<String>,
    /// Whether the policy keeps its bytes local, so that no patch may show them.
    pub is_private: bool,
}

impl Answering<'_> {
    pub fn unsent(&self, top: &RelPath) -> Vec<Unsent> {
        let parked = within(self.agenda.parked(), top).filter(|(_, it)| it.unsent);
        let parked = parked.filter(|(_, it)| it.problem.kind != ProblemKind::HeldRemote);
        let parked = parked.map(|(path, it)| {
            let is_ready = it.problem.kind == ProblemKind::Unpublished;
            (path, (!is_ready).then(|| it.problem.reason.clone()))
        });
        let waiting = within(self.agenda.open(Way::Out), top).map(|(path, _)| (path, None));
        // No flush waits for an edit in a pull-only mirror, but the service lacks it all the same.
        let rows = (!self.config.sync_mode.pushes()).then(|| self.paths.within(top));
        let kept = rows
            .into_iter()
            .flatten()
            .filter(|(_, row)| !same_bytes(row.local.content(), row.base));
        let describe = |(path, obstacle): (&RelPath, _)| {
            let case = self.paths.case(path, Node::Absent);
            let old = match self.rights.is_on_branch() {
                true => case.base,
                false => case.remote.or(case.base).filter(|_| !case.is_remote_absent()),
            };
            let is_private =
                case.local.is_some() && self.scanner.verdict(path, &case.row).reason().is_some();
            Unsent { path: path.clone(), old, obstacle, is_private }
        };
        parked.chain(waiting).chain(kept.map(|(path, _)| (path, None))).map(describe).collect()
    }
}
