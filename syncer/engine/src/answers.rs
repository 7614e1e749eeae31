//! What the engine says of itself: in `state.json`, at the end of a goal, and about one path.

mod explain;
mod report;
mod unsent;
mod verdicts;

use relayfile_state::report::{LIST_CAP, PathNote};

pub use self::unsent::Unsent;
use super::{
    cache::Cache,
    clock::Clock,
    execute::copies::Copies,
    gaps::Gaps,
    names::Names,
    outlet::Outlet,
    paths::Paths,
    problem::{Problem, ProblemKind},
    rights::Rights,
    scan::{Scanner, Stray},
    schedule::{agenda::Agenda, periodic::Periodic, readiness::Readiness},
    service::Service,
};
use crate::{config::Config, scope::Scope};

/// The parts, to be read and not changed.
pub struct Answering<'a> {
    pub paths: &'a Paths,
    pub names: &'a Names,
    pub service: &'a Service,
    pub scanner: &'a Scanner,
    pub gaps: &'a Gaps,
    pub copies: &'a Copies,
    pub agenda: &'a Agenda,
    pub readiness: &'a Readiness,
    pub periodic: &'a Periodic,
    pub outlet: &'a Outlet,
    pub clock: &'a Clock,
    pub config: &'a Config,
    pub scope: &'a Scope,
    pub cache: &'a Cache,
    pub rights: &'a Rights,
}

/// A path that is parked, or that can have no row.
struct Troubled<'a> {
    path: &'a str,
    problem: &'a Problem,
    /// Whether it keeps local bytes from the service.
    unsent: bool,
}

impl Troubled<'_> {
    fn is_unpublished(&self) -> bool {
        self.problem.kind == ProblemKind::Unpublished
    }

    fn note(&self) -> PathNote {
        PathNote { code: self.problem.code(), ..PathNote::new(self.path, &self.problem.reason) }
    }
}

impl Answering<'_> {
    /// On a branch, a change of either side that waits is no trouble. The host stores ours.
    fn is_left_to_branch(&self, problem: &Problem) -> bool {
        self.rights.is_on_branch()
            && matches!(problem.kind, ProblemKind::Unpublished | ProblemKind::Deferred)
    }

    fn problems(&self) -> impl Iterator<Item = Troubled<'_>> {
        let parked =
            self.agenda.parked().iter().filter(|(_, it)| !self.is_left_to_branch(&it.problem));
        let parked = parked.map(|(path, it)| Troubled {
            path: path.as_str(),
            problem: &it.problem,
            unsent: it.unsent,
        });
        let strays = self.scanner.strays().map(|Stray { path, problem }| {
            let unsent = self.config.sync_mode.pushes() && problem.kind == ProblemKind::Unsendable;
            Troubled { path, problem, unsent }
        });
        parked.chain(strays)
    }
}

fn capped(notes: impl Iterator<Item = PathNote>) -> Vec<PathNote> {
    notes.take(LIST_CAP).collect()
}
