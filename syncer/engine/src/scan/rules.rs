//! Asking the policy about what is on disk, with its rules as the disk has them.

use std::{collections::BTreeSet, io};

use relayfile_state::{
    RelPath,
    kept::Mark,
    row::{Local, Row},
};

use super::{Scanner, Scanning, Stray, database_of};
use crate::{
    local::{Entries, Node},
    paths::{Case, Paths},
    policy::{OWN_FILE, Reason, Subject, Verdict},
    problem::{Problem, ProblemKind},
    schedule::{agenda::Agenda, retries::Way},
};

impl Scanner {
    /// Whether a file of rules at the top is still to be fetched. One that only the disk has is not.
    pub fn awaits_rules(&self, paths: &Paths, agenda: &Agenda) -> bool {
        let names = self.rules.file_names().iter();
        names.filter_map(|name| agenda.open(Way::In).get_key_value(*name)).any(|(path, _)| {
            let [remote, _, local] = paths.row(path).trees();
            paths.row(path).remote.version().is_some() && (remote.is_none() || remote != local)
        })
    }

    /// For the file at the path, as it was last read.
    pub fn verdict(&self, path: &RelPath, row: &Row) -> Verdict {
        self.rules.verdict(path, self.subject(path, row))
    }

    /// Whether a file at the path gets no row.
    pub fn passes_over(&self, path: &RelPath, row: &Row) -> bool {
        row.is_spent() && matches!(self.verdict(path, row), Verdict::Stays(_) | Verdict::Delayed)
    }

    fn subject(&self, path: &RelPath, row: &Row) -> Subject {
        match is_synced(row) {
            true => Subject::Synced,
            false => Subject::New { holds_key: self.keys.contains_key(path) },
        }
    }
}

impl Scanning<'_> {
    /// The verdict on a path that has just been examined. It may leave if it has nothing to send.
    pub fn judge(&mut self, path: &RelPath, Case { row, local, base, .. }: &Case) -> Verdict {
        let (subject, is_there) = (self.scanner.subject(path, row), row.local != Local::Absent);
        let is_new = subject != Subject::Synced;
        let is_journal = is_new && is_there && database_of(self.disk, path).is_some();
        let subject = if is_journal { Subject::Journal } else { subject };
        if is_new && is_there {
            self.refresh_rules_above(path);
        }
        if is_new && row.remote.version().is_some() {
            self.scanner.rules.note_arrival(path, is_there.then_some(subject));
        }
        let verdict = match is_there && (is_new || local != base) {
            true => self.scanner.rules.admit(path, subject),
            false => Verdict::Leaves,
        };
        self.store_marks();
        verdict
    }

    /// Whether a new file or directory that the watcher has told of needs a closer look.
    pub(super) fn admits(&mut self, path: &RelPath, is_dir: bool) -> bool {
        self.refresh_rules_above(path);
        let verdict = match is_dir {
            true => self.scanner.rules.closes(path).map_or(Verdict::Leaves, Verdict::Stays),
            false if database_of(self.disk, path).is_some() => return false,
            false => self.scanner.rules.admit(path, Subject::UNREAD),
        };
        match verdict {
            // It is named once it has been found to be there.
            Verdict::Stays(reason) => reason.is_named() && !is_dir,
            verdict => verdict != Verdict::Delayed,
        }
    }

    /// The file has been examined, and stays local with no row.
    pub fn leave_local(&mut self, path: &RelPath, verdict: &Verdict) {
        self.paths.ignore(path);
        self.scanner.open_files.remove(path);
        self.scanner.half_made.remove(path);
        let Some(stray) = verdict.reason().and_then(|it| self.note_kept(path, it)) else { return };
        let strays = self.scanner.strays.entry(path.parent()).or_default();
        if strays.iter().all(|known| known.path != stray.path) {
            stray.announce();
            strays.push(stray);
        }
    }

    /// Returns how the path is to be named, if it is.
    pub(super) fn note_kept(&mut self, path: &RelPath, reason: &Reason) -> Option<Stray> {
        if !reason.is_named() {
            self.scanner.ignored.insert(path.clone());
        }
        reason.is_named().then(|| Stray { path: path.to_string(), problem: Problem::of(reason) })
    }

    /// A rule is written before the file that it is for. So the rules that are read after a file was
    /// found are all that were meant to apply to it, and [`Scanner::fresh`] lasts until the next find.
    pub fn refresh_rules_above(&mut self, path: &RelPath) {
        if self.scanner.fresh.contains(path.split().0) {
            return;
        }
        let dirs: Vec<_> = path.ancestors().chain([RelPath::root()]).collect();
        for dir in dirs.into_iter().rev() {
            if self.scanner.fresh.insert(dir.clone()) {
                self.refresh_rules(&dir, None);
            }
        }
    }

    pub fn reload_rules_at(&mut self, path: &RelPath) {
        if self.scanner.rules.file_names().contains(&path.name()) {
            self.refresh_rules(&path.parent(), None);
        }
    }

    /// Changed rules have the directory scanned again.
    pub fn refresh_rules(&mut self, dir: &RelPath, entries: Option<&Entries>) {
        let is_synced = |path: &RelPath| is_synced(self.paths.row(path));
        if !self.scanner.rules.refresh(self.disk, (dir, entries), &is_synced) {
            return;
        }
        let unsent = self.agenda.open(Way::Out).range(dir.below()).map(|(path, _)| path);
        let parked = self.agenda.parked().range(dir.below()).map(|(path, _)| path);
        self.agenda.push_all(unsent.chain(parked).cloned().collect::<Vec<_>>());
        if self.scanner.has_scanned() {
            self.scanner.request(dir.clone(), self.clock);
        }
    }

    /// The files of rules in `dir` that have a fault.
    pub(super) fn faulty_rules(&self, dir: &RelPath) -> Vec<Stray> {
        let stray = |(name, fault): (&str, &str)| Stray {
            path: dir.as_path().join(name).to_string_lossy().into_owned(),
            problem: Problem::new(
                ProblemKind::StaysLocal,
                format!("new files wait, since {fault}"),
            ),
        };
        self.scanner.rules.faults(dir).map(stray).collect()
    }

    /// A peer's version, or its delete, is about to take the place of `path`. If that could end a rule,
    /// what the rule keeps is remembered for good first, since nothing would show it after a crash.
    pub fn outlive_rules_at(&mut self, path: &RelPath, case: &Case, new: &[u8]) -> io::Result<()> {
        let may_weaken = || case.local.is_some() || new.contains(&b'!');
        if !self.scanner.rules.file_names().contains(&path.name()) || !may_weaken() {
            return Ok(());
        }
        self.scanner.fresh.clear();
        self.refresh_rules_above(path);
        let is_synced = |path: &RelPath| is_synced(self.paths.row(path));
        self.scanner.rules.walk(self.disk, &path.parent(), &is_synced, &mut |_, _| {})?;
        self.store_marks();
        self.ledger.flush_marks()
    }

    /// The files of a bootstrap arrive together, so a rule that is among them came with each.
    pub fn note_first_rules(&mut self, path: &RelPath) {
        if path.name() == OWN_FILE {
            let arrived = self.paths.below(&path.parent()).filter(|(_, row)| row.base.is_some());
            arrived.for_each(|(path, _)| self.scanner.rules.note_arrival(path, None));
            self.store_marks();
        }
    }

    /// For a new mirror, once it is listed. Suppose that the directory is a clone of last week's commit.
    /// What peers have deleted since is here, tracked and untouched, and must not come back for everybody.
    pub fn hold_what_peers_deleted(&mut self) {
        let (paths, frontier) = (&*self.paths, self.service.frontier());
        let mut pick = |tracked: &[RelPath]| {
            let listed = tracked.iter().filter(|it| frontier.above(it).is_none());
            let (stored, lacking): (BTreeSet<_>, BTreeSet<_>) =
                listed.cloned().partition(|it| paths.row(it).remote.version().is_some());
            if stored.len() > lacking.len() { lacking } else { BTreeSet::new() }
        };
        for path in self.disk.unmodified_in_git(&self.config.local_dir, &mut pick) {
            self.refresh_rules_above(&path);
            let row = self.paths.row(&path);
            if !is_synced(row) && self.scanner.verdict(&path, row).reason().is_none() {
                self.scanner.rules.mark_unless_released(&path, Mark::Deleted);
                self.agenda.push(&path);
            }
        }
        self.store_marks();
    }

    /// See [`crate::policy::Rules::release`].
    pub fn release(&mut self, top: &RelPath) -> io::Result<usize> {
        self.scanner.fresh.clear();
        self.refresh_rules_above(top);
        let is_synced = |path: &RelPath| is_synced(self.paths.row(path));
        let released = self.scanner.rules.release(self.disk, top, &is_synced);
        self.store_marks();
        self.ledger.flush_marks()?;
        // This finds the files, and drops their strays.
        self.scanner.request(top.parent(), self.clock);
        released.inspect(|paths| self.agenda.push_all(paths.iter().cloned())).map(|it| it.len())
    }

    /// Whether there is anything but directories in the directory, or may be.
    pub(super) fn holds_a_file(&mut self, top: &RelPath) -> bool {
        let mut dirs = vec![top.to_string()];
        while let Some(dir) = dirs.pop() {
            let Ok(entries) = self.disk.list(&dir) else { return true };
            if entries.iter().any(|(_, node)| *node != Node::Dir) {
                return true;
            }
            dirs.extend(entries.iter().map(|(name, _)| format!("{dir}/{}", name.display())));
        }
        false
    }

    pub(super) fn store_marks(&mut self) {
        let marks = self.scanner.rules.take_marks(self.disk);
        if !marks.is_empty() {
            self.ledger.note_marks(&marks);
        }
    }
}

/// Whether this mirror has sent the path or begun to, or it has arrived.
pub fn is_synced(row: &Row) -> bool {
    row.base.is_some() || !row.base_revision.is_empty() || row.intent.is_some()
}
