//! From a row to its next step.
//!
//! The planner sees only trees that are known. This module decides whether they are, and hands the
//! plan to whichever part of the engine carries it out.

use std::{io, time::Duration};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Intent, Kind, Local, Remote, Row},
};

use super::{
    Engine,
    agenda::{Gate, Problem, ProblemKind, Standing, Way},
};
use crate::{
    local::Node,
    plan::{Action, plan, same_bytes},
};

/// A refusal is not retried in a loop, but it needs no restart to clear either.
const REFUSAL_REST: Duration = Duration::from_secs(60);
/// A step or two leads to another. More than this means that the disk keeps changing under them.
const MAX_STEPS: usize = 6;
const BUSY_PATH_REST: Duration = Duration::from_millis(50);

/// What came with the report that has a path considered.
#[derive(Debug, Default)]
pub struct News {
    /// Content, and its hash. It is used only while that is the hash of the row's remote version.
    content: Option<(Hash, Bytes)>,
    /// Whether the path has just been read from the service.
    pub looked: bool,
}

impl News {
    pub fn new(hash: Option<Hash>, bytes: Option<Bytes>, looked: bool) -> Self {
        Self { content: hash.zip(bytes), looked }
    }

    pub fn has_content(&self) -> bool {
        self.content.is_some()
    }

    pub fn bytes_for(&self, row: &Row) -> Option<&Bytes> {
        let (hash, bytes) = self.content.as_ref()?;
        (row.remote.version()?.hash == Some(*hash)).then_some(bytes)
    }
}

/// A row as the planner sees it, and what is on disk at its path.
#[derive(Debug)]
pub struct Case {
    pub row: Row,
    pub node: Node,
    pub remote: Option<Content>,
    pub base: Option<Content>,
    pub local: Option<Content>,
}

impl Case {
    /// Unvouched bytes are no edit, so the remote side wins; they are kept as a copy.
    fn action(&self) -> Action {
        let doubted = self.row.unvouched && !same_bytes(self.remote, self.local);
        plan(self.remote, if doubted { self.local } else { self.base }, self.local)
    }
}

impl Engine {
    pub(super) fn consider(&mut self, path: &RelPath) {
        self.consider_with(path, News::default());
    }

    pub(super) fn consider_all(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        paths.into_iter().for_each(|path| self.consider(&path));
    }

    pub(super) fn open_gate(&mut self, gate: Gate) {
        let paths = self.agenda.open_gate(gate);
        self.consider_all(paths);
    }

    pub(super) fn consider_with(&mut self, path: &RelPath, news: News) {
        // One write in flight a path. Its reply has the path considered again.
        if self.agenda.writing.contains(path) {
            return;
        }
        let mut steps = (0..MAX_STEPS).map(|_| {
            self.step(path, &news).unwrap_or_else(|error| self.on_disk_error(path, &error))
        });
        let standing = steps.find(|standing| *standing != Standing::Again);
        let standing = match standing.unwrap_or(Standing::Until(self.after(BUSY_PATH_REST))) {
            Standing::Wanted => self.backing_off(path, Way::In).unwrap_or(Standing::Wanted),
            standing => standing,
        };
        self.file(path, standing);
    }

    fn file(&mut self, path: &RelPath, standing: Standing) {
        let case = self.case(path, Node::Absent);
        let changed =
            case.local != case.base || case.row.unvouched || case.row.moving_to().is_some();
        let unsent = self.config.sync_mode.pushes()
            && match &standing {
                Standing::Parked(problem) => match problem.kind {
                    ProblemKind::StaysLocal | ProblemKind::Obstructed => false,
                    ProblemKind::Unsendable => true,
                    _ => changed,
                },
                _ => changed,
            };
        let unknown = case.row.unconfirmed || case.row.remote == Remote::Unknown;
        let unapplied = standing == Standing::Wanted
            || (standing != Standing::Sendable && (unknown || case.remote != case.base));
        match &standing {
            Standing::Wanted if !self.agenda.wanted.contains(path) => {
                self.hydration.note_wanted(path, unsent)
            }
            Standing::Settled | Standing::Parked(_) => self.hydration.note_settled(path),
            _ => {}
        }
        self.agenda.file(path, standing, unapplied, unsent, self.clock);
        if path.as_str() == self.rules.file_names(path)[0]
            && !self.agenda.inbound.contains_key(path)
        {
            self.open_gate(Gate::Rules);
        }
    }

    fn step(&mut self, path: &RelPath, news: &News) -> io::Result<Standing> {
        let node =
            if self.is_plainly_missing(path, news) { Node::Absent } else { self.examine(path)? };
        let case = self.case(path, node);
        match case.row.intent.as_deref() {
            Some(Intent::Place { local, base, doubt }) => {
                return self.finish_placing(path, &case, *local, *base, doubt.clone());
            }
            Some(Intent::Move { to }) => return self.finish_move(path, &case, to, news),
            Some(Intent::Send(_)) | None => {}
        }
        if case.row.local != Local::Absent && self.is_ignored(path, &case.row) {
            self.table.update(path, |row, _| (row.local, row.unvouched) = (Local::Absent, false));
            return Ok(Standing::Settled);
        }
        if case.row.local == Local::Opaque {
            return Ok(Standing::Parked(self.opaque_problem(node)));
        }
        let action = case.action();
        let clearance = self.guard_deletes(path, &case, action);
        if let Some(standing) = self
            .await_knowledge(path, &case)
            .or_else(|| self.settle_doubt(path, &case, news))
            .or(clearance)
        {
            return Ok(standing);
        }
        match action {
            Action::Nothing if case.row.unvouched => self.agree(path, &case),
            Action::Nothing => Ok(Standing::Settled),
            Action::Agree => self.agree(path, &case),
            Action::Download => self.download(path, &case, news),
            Action::Merge => self.merge(path, &case, news),
            Action::Remove => self.remove(path, &case),
            Action::Chmod => self.chmod(path, &case),
            Action::Upload | Action::Delete => self.prepare_send(path, &case, news),
        }
    }

    /// Whether looking at the disk can be left to the create, which overwrites nothing.
    fn is_plainly_missing(&self, path: &RelPath, news: &News) -> bool {
        let row = self.table.row(path);
        let gap =
            row.remote.version().is_some() && row.base.is_none() && row.local == Local::Absent;
        let unhindered = !self.table.sight(path).hinted && !self.agenda.parked.contains_key(path);
        gap && unhindered
            && (news.bytes_for(row).is_some() || (self.scans.found_nothing && !self.meta.listed))
    }

    /// A rule stops only what the service does not have.
    fn is_ignored(&self, path: &RelPath, row: &Row) -> bool {
        let untracked =
            row.base.is_none() && row.remote.version().is_none() && row.intent.is_none();
        untracked && !row.unconfirmed && self.rules.ignores(path, false)
    }

    pub(super) fn case(&self, path: &RelPath, node: Node) -> Case {
        let row = self.table.row(path).clone();
        let [mut remote, base, local] = self.trees(&row);
        // A service that did not mention the mode did not change it.
        if let (Some(remote), Some(known)) = (&mut remote, base.or(local))
            && row
                .remote
                .version()
                .is_some_and(|version| version.mode.is_none() && !version.symlink)
            && known.kind != Kind::Symlink
        {
            remote.kind = known.kind;
        }
        Case { row, node, remote, base, local }
    }

    /// Remote, base and local, without their modes where those do not travel.
    fn trees(&self, row: &Row) -> [Option<Content>; 3] {
        let remote = row.remote.version().and_then(|version| version.content());
        [remote, row.base, row.local.content()]
            .map(|side| side.map(|content| self.as_sent(content)))
    }

    pub(super) fn as_sent(&self, content: Content) -> Content {
        let plain = content.kind == Kind::Executable && !self.modes_travel();
        if plain { Content { kind: Kind::File, ..content } } else { content }
    }

    pub(super) fn modes_travel(&self) -> bool {
        self.features.is_some_and(|features| features.symlinks)
    }

    /// Whether the row's three trees agree and nothing is under way, so that considering it is no use.
    pub(super) fn is_at_rest(&self, path: &RelPath) -> bool {
        let agenda = &self.agenda;
        let filed = agenda.inbound.contains_key(path)
            || agenda.outbound.contains_key(path)
            || agenda.parked.contains_key(path);
        !filed && is_in_sync(self.table.row(path))
    }

    /// What must happen before the remote side is known well enough to plan.
    fn await_knowledge(&self, path: &RelPath, case: &Case) -> Option<Standing> {
        let row = &case.row;
        match &row.remote {
            _ if row.unconfirmed => Some(Standing::Wanted),
            Remote::File(_) if case.remote.is_none() && self.is_left_for_demand(path, row) => {
                Some(Standing::Settled)
            }
            Remote::File(_) if case.remote.is_none() => Some(Standing::Wanted),
            Remote::Unknown if !row.is_spent() => {
                // A file written under our eyes goes out at once, on condition that it is new.
                let is_new =
                    row.base.is_none() && !row.unvouched && self.table.sight(path).witnessed;
                let unlisted = !self.meta.listed && self.config.sync_mode.pulls();
                if unlisted && !is_new {
                    Some(Standing::Behind(Gate::Listing))
                } else {
                    let needs_look = row.base.is_some() || (row.unvouched && !self.meta.listed);
                    needs_look.then_some(Standing::Wanted)
                }
            }
            _ => None,
        }
    }

    /// How the path stands while it waits out a failure in that direction.
    pub(super) fn backing_off(&mut self, path: &RelPath, way: Way) -> Option<Standing> {
        let retry = self.agenda.retry(path, way)?;
        let due = retry.backoff.pending(self.now.instant)?;
        let standing = retry.problem.clone().map_or(Standing::Until(due), Standing::Parked);
        self.agenda.wake_at(path, due);
        Some(standing)
    }

    pub(super) fn retry_later(&mut self, path: &RelPath, way: Way) {
        let retry = self.agenda.retry_mut(path, way, self.now.instant);
        retry.problem = None;
        retry.backoff.fail(self.now.instant, &mut self.rng);
    }

    /// Parks the path, to be tried again slowly.
    pub(super) fn refuse(&mut self, path: &RelPath, way: Way, problem: Problem) {
        let due = self.after(REFUSAL_REST);
        let retry = self.agenda.retry_mut(path, way, self.now.instant);
        if retry.problem.as_ref().is_none_or(|known| known.kind != problem.kind) {
            tracing::warn!("{path} is left as it is: {}", problem.reason);
        }
        retry.problem = Some(problem);
        retry.backoff.reschedule(Some(due));
    }

    /// A fault of the path parks it. A fault of the disk keeps it open, so that nothing claims to be done.
    fn on_disk_error(&mut self, path: &RelPath, error: &io::Error) -> Standing {
        use io::ErrorKind::*;
        self.table.update(path, |_, sight| sight.hinted = true);
        let row = self.table.row(path);
        let obstructed = matches!(error.kind(), NotADirectory | CrossesDevices);
        if obstructed
            || matches!(
                error.kind(),
                PermissionDenied | InvalidFilename | InvalidInput | IsADirectory
            )
        {
            let problem = match row.local {
                _ if obstructed => Problem::new(
                    ProblemKind::Obstructed,
                    format!("it cannot be reached on disk: {error}"),
                ),
                Local::Opaque => Problem::new(
                    ProblemKind::Unsendable,
                    format!("it cannot be read: {error}; check its permissions"),
                ),
                _ => Problem::new(
                    ProblemKind::Unplaceable,
                    format!("it cannot be written: {error}; check its directory"),
                ),
            };
            self.refuse(path, Way::In, problem);
        } else {
            self.retry_later(path, Way::In);
            self.hydration.wait_for_space(self.now.instant);
            self.report_disk_error(&format!("cannot sync {path}"), error);
        }
        self.backing_off(path, Way::In).unwrap_or(Standing::Again)
    }
}

/// Whether a stored row needs no work, as far as it knows. Modes are looked at once they travel.
pub fn is_in_sync(row: &Row) -> bool {
    let remote = row.remote.version().and_then(|version| version.content());
    let plain = !row.unconfirmed && !row.unvouched && !row.held && row.intent.is_none();
    plain && row.base.is_some() && remote == row.base && same_bytes(row.local.content(), row.base)
}
