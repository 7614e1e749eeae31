//! From a row to its next step.
//!
//! The planner sees only trees that are known. This module decides whether they are, and hands the
//! plan to whichever part of the engine carries it out.

use std::{io, time::Duration};

use relayfile_state::{
    RelPath,
    row::{Intent, Local, Remote, Row},
};

use super::{
    Engine,
    agenda::{Differences, Gate, ProblemKind, Standing, Way},
    case::{Case, News, is_in_sync},
};
use crate::{local::Node, plan::Action};

/// A step or two leads to another. More than this means that the disk keeps changing under them.
const MAX_STEPS: usize = 6;
const BUSY_PATH_REST: Duration = Duration::from_millis(50);

impl Engine {
    pub(super) fn consider(&mut self, path: &RelPath) {
        self.consider_with(path, News::default());
    }

    pub(super) fn consider_all(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        for path in paths {
            self.consider(&path);
        }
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
        let standing = match self.take_steps(path, &news) {
            Standing::Wanted => self.backing_off(path, Way::In).unwrap_or(Standing::Wanted),
            standing => standing,
        };
        self.record_standing(path, standing);
    }

    /// Whether the row's three trees agree and nothing is under way, so that considering it is no use.
    pub(super) fn is_at_rest(&self, path: &RelPath) -> bool {
        !self.agenda.contains(path) && is_in_sync(self.table.row(path))
    }

    fn take_steps(&mut self, path: &RelPath, news: &News) -> Standing {
        for _ in 0..MAX_STEPS {
            match self.step(path, news).unwrap_or_else(|error| self.on_disk_error(path, &error)) {
                Standing::Again => {}
                standing => return standing,
            }
        }
        Standing::Until(self.after(BUSY_PATH_REST))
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
            self.table.update(path, |row, _| {
                row.local = Local::Absent;
                row.unvouched = false;
            });
            return Ok(Standing::Settled);
        }
        if case.row.local == Local::Opaque {
            return Ok(Standing::Parked(self.opaque_problem(node)));
        }
        if self.is_withdrawn(path, &case) {
            return self.withdraw(path, &case);
        }
        let action = case.action();
        // A delete is counted at once, even if something else makes it wait.
        let guarded = self.guard_deletes(path, &case, action);
        let waiting =
            self.await_knowledge(path, &case).or_else(|| self.settle_doubt(path, &case, news));
        if let Some(standing) = waiting.or(guarded) {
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
        let into_empty_mirror = self.scans.found_nothing && !self.meta.listed;
        row.is_only_remote()
            && (news.bytes_for(row).is_some() || into_empty_mirror)
            && !self.table.sight(path).hinted
            && !self.agenda.parked.contains_key(path)
    }

    /// A rule stops only new paths.
    fn is_ignored(&self, path: &RelPath, row: &Row) -> bool {
        let was_synced = row.base.is_some() || !row.base_revision.is_empty();
        let tracked = was_synced || row.remote.version().is_some() || row.intent.is_some();
        !tracked && !row.unconfirmed && self.rules.ignores(path, false)
    }

    /// What must happen before the remote side is known well enough to plan.
    fn await_knowledge(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        let row = &case.row;
        match &row.remote {
            _ if row.unconfirmed => Some(Standing::Wanted),
            Remote::File(version) if version.hash.is_none() => {
                let later = self.leave_for_demand(path, row);
                Some(if later { Standing::Settled } else { Standing::Wanted })
            }
            Remote::Unknown if !row.is_spent() => {
                // A file written under our eyes goes out at once, on condition that it is new.
                let is_new =
                    row.base.is_none() && !row.unvouched && self.table.sight(path).witnessed;
                let unlisted = !self.meta.listed && self.config.sync_mode.pulls();
                if unlisted && !is_new {
                    return Some(Standing::Behind(Gate::Listing));
                }
                let needs_look = row.base.is_some() || (row.unvouched && !self.meta.listed);
                needs_look.then_some(Standing::Wanted)
            }
            _ => None,
        }
    }

    fn record_standing(&mut self, path: &RelPath, standing: Standing) {
        let differences = self.differences(path, &standing);
        match &standing {
            Standing::Wanted if !self.agenda.wanted.contains(path) => {
                self.hydration.note_wanted(path, differences.unsent);
            }
            Standing::Settled | Standing::Parked(_) => self.hydration.note_settled(path),
            _ => {}
        }
        self.agenda.record(path, standing, differences, self.clock);
        self.follow_renames(path);
        let is_rules_file = path.as_str() == self.rules.file_names(path)[0];
        if is_rules_file && !self.agenda.inbound.contains_key(path) {
            self.open_gate(Gate::Rules);
        }
    }

    fn differences(&self, path: &RelPath, standing: &Standing) -> Differences {
        if *standing == Standing::Settled {
            return Differences::default();
        }
        let Case { row, remote, base, local, .. } = self.case(path, Node::Absent);
        let unsent = match standing.problem().map(|problem| problem.kind) {
            _ if !self.config.sync_mode.pushes() => false,
            Some(ProblemKind::StaysLocal | ProblemKind::Obstructed) => false,
            Some(ProblemKind::Unsendable) => true,
            // A write in doubt may have landed, even if the disk has since gone back to the base.
            _ => local != base || row.unvouched || row.intent.is_some(),
        };
        let unapplied = match standing {
            Standing::Wanted => true,
            Standing::Sendable => false,
            _ => remote != base || row.unconfirmed || row.remote == Remote::Unknown,
        };
        Differences { unapplied, unsent }
    }
}
