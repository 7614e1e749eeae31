//! The promises, checked as each thing happens.
//!
//! The judge is told what users do, and watches the disks and the service. It never asks the engine
//! what it knows, only what it claims. It passes on to the `oracle` what that must know. Its own checks of
//! convenience allow for much, and are only noted, so that none ends a run before the oracle has seen it through.
//!
//! | Module | Judges |
//! |---|---|
//! | `writes` | Each change that a mount makes, on the service and on its disk |
//! | `claims` | Ready, the answers to goals, holds, and what the FUSE face shows |
//! | `branches` | The same for a sandbox on a branch, and each change of its fork |
//! | `convergence` | Whether a mirror and the service have come to agree |

mod branches;
mod claims;
mod convergence;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::Hash;

pub use self::{claims::Asked, writes::Motive};
use crate::{
    cover::Cover,
    disk::{Files, InodeId},
    mount::Mount,
    oracle::Oracle,
    paths::{RULES_FILE, is_ignored, is_within},
    service::{Author, Change, Mark, Service},
    setup::{Given, Setup},
    text::{LineId, Text, only_in},
    verdict::{Branch, Fault, Property, Verdict},
    world::MOUNTS,
};

/// Everything that holds files.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub service: &'a Service,
    pub mounts: &'a [Mount],
}

#[derive(Default)]
pub struct Judge {
    setup: Setup,
    oracle: Oracle,
    lines: Vec<Line>,
    /// The first failure of each lesser kind.
    pub lesser: Vec<Fault>,
    records: [Record; MOUNTS],
    /// Counts what users do.
    acts: u64,
    /// How many files they have deleted.
    deletions: usize,
    has_rules_file: bool,
    service_was_empty: bool,
    /// Whether writes have been forbidden, so that a mount may have undone its user's delete.
    pub has_denials: bool,
    /// Whether reads have been, so that it may have taken a file off the disk that the service still has.
    pub has_withdrawals: bool,
    /// Whether a mount has excluded or evicted, and so may put back a file that its user has had.
    pub may_refetch: bool,
    /// Whether there has been a reset, wipe, power cut or clone, after which a mount may doubt any file.
    pub shaken: bool,
    pub reached: BTreeSet<Branch>,
}

#[derive(Default)]
struct Line {
    was_stored: bool,
    /// Whether somebody has deleted a file that had it, as far as a mount can tell.
    may_leave: bool,
    /// Whether it was written to an open file, or to one that was just being replaced.
    is_unflushed: bool,
    has_raced: bool,
}

/// What one mount's user has done, path by path, since the mirror last agreed with the service.
#[derive(Clone, Default)]
struct Record {
    /// When its first process started.
    born: Option<Mark>,
    is_clone: bool,
    pending: Option<branches::Pending>,
    /// What its latest process was started with.
    cover: Cover,
    /// When the two last agreed on each path, and the file that was there.
    agreed: BTreeMap<String, (Mark, Option<InodeId>)>,
    /// The user's last act on each.
    touched: BTreeMap<String, u64>,
    /// The paths that files were renamed away from.
    vacated: BTreeSet<String>,
    /// Those of them that have had another file since, and so cannot be given back to the first.
    refilled: BTreeSet<String>,
    /// The last act that removed each line at a path, or took it from there to a name that is not sent.
    withheld: BTreeMap<(String, LineId), u64>,
    /// For each file that was renamed unfetched, by its new path: its first one, and the act.
    gap_moves: BTreeMap<String, (String, u64)>,
    /// Where its user's file has lost a conflict.
    outwritten: BTreeSet<String>,
    has_had_conflict: bool,
    /// The files that it has removed from its disk since a reset emptied the service, as that had them.
    forgotten: BTreeMap<String, Text>,
    /// Whether its user has ruled on held deletes.
    was_asked: bool,
    /// Writes that were sent, and never answered as applied: the path and the content.
    offered: BTreeSet<(String, Option<Hash>)>,
    /// Where a write that was given up landed after a later one, and so came like a peer's; or
    /// where an evicted file was written over unseen.
    overtaken: BTreeSet<String>,
    /// Writes that were applied: the path, the content, and the act that led to it.
    applied: BTreeSet<(String, Option<Hash>, Option<u64>)>,
    /// What its unanswered commits wrote, by the ids of the events that it has never been given.
    unheard: BTreeMap<String, (String, Option<Hash>)>,
}

impl Judge {
    pub fn new(setup: Setup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn new_line(&mut self) -> LineId {
        self.lines.push(Line::default());
        self.oracle.new_line()
    }

    /// Notes a lesser failure, after which the run goes on.
    fn note(&mut self, verdict: Verdict) {
        let is_new = |new: &Fault| self.lesser.iter().all(|it| it.property != new.property);
        // The checks of convenience know nothing of a change that came through a branch.
        let is_judged = !self.setup.is(Given::Branch);
        self.lesser.extend(verdict.err().filter(|it| is_judged && is_new(it)));
    }

    pub fn check_end(&mut self, scene: Scene<'_>) -> Verdict {
        match self.oracle.check_end(scene, |path, text| self.may_stay_local(path, text)) {
            Err(fault) if fault.property == Property::Expiring => self.lesser.push(fault),
            verdict => verdict?,
        }
        Ok(())
    }

    fn may_leave_service(&mut self, lines: impl Iterator<Item = LineId>) {
        lines.for_each(|line| self.lines[line].may_leave = true);
    }

    /// Somebody saw `old` at the path, and made it `new`.
    pub fn saved(&mut self, by: Author, path: &str, old: Option<&Text>, new: Option<&Text>) {
        self.oracle.saved(by, path, old, new);
        self.may_leave_service(only_in(old, new));
        // Nothing ties an empty file to the one that is saved over it.
        self.deletions += usize::from(old.is_some_and(|it| new.is_none() || it.lines().is_empty()));
        self.has_rules_file |= path == RULES_FILE;
        if let Author::Mount(at) = by {
            let record = &mut self.records[at];
            record.refilled.extend(record.vacated.get(path).filter(|_| old.is_none()).cloned());
            self.touch(at, path);
            self.withhold(at, path, only_in(old, new));
        }
    }

    /// A user renamed a file with this text over whatever was at `to`.
    pub fn renamed(
        &mut self,
        at: usize,
        from: &str,
        to: &str,
        text: &Text,
        replaced: Option<&Text>,
    ) {
        self.oracle.renamed(Author::Mount(at), [from, to], text, replaced);
        self.may_leave_service(only_in(replaced, Some(text)));
        // As in git, a move to an ignored name is a delete.
        let leaves = is_ignored(to, true);
        if leaves {
            self.may_leave_service(text.lines().iter().copied());
        }
        self.deletions += usize::from(leaves || replaced.is_some());
        let record = &mut self.records[at];
        record.refilled.extend(record.vacated.get(to).cloned());
        record.vacated.insert(from.into());
        self.touch(at, from);
        self.touch(at, to);
        if self.may_stay_local(to, text) || self.records[at].cover.excludes(to) {
            self.withhold(at, from, text.lines().iter().copied());
        }
    }

    /// A user unlinked a file unread, and so meant to be rid of the version whose size it showed.
    pub fn unlinked_gap(&mut self, service: &Service, at: usize, path: &str, size: u64) {
        let moved = self.records[at].gap_moves.remove(path);
        let source = moved.as_ref().map_or(path, |(source, _)| source);
        // A gap that was moved there gives way to a save, or to a peer's file once the service has lost it.
        let was_lost = self.records[at].touched.get(path) > moved.as_ref().map(|(_, act)| act)
            || service.changes_of(source, 0).any(|change| change.new.is_none());
        for shown in [source].into_iter().chain(was_lost.then_some(path)) {
            for text in
                service.states(shown, 0).flatten().filter(|it| it.bytes().len() as u64 == size)
            {
                self.oracle.saved(Author::Mount(at), path, Some(text), None);
                self.may_leave_service(text.lines().iter().copied());
            }
        }
        self.deletions += 1;
        self.touch(at, source);
        self.touch(at, path);
        self.reached.insert(Branch::GapUnlinked);
    }

    pub fn renamed_gap(&mut self, service: &Service, at: usize, from: &str, to: &str) {
        let moved = self.records[at].gap_moves.remove(from);
        // After any other act on it, there may have been no gap to move.
        let is_sure = self.records[at].touched.get(from) <= moved.as_ref().map(|(_, act)| act);
        let source = moved.map_or_else(|| from.to_owned(), |(source, _)| source);
        // The user has not seen which version it is.
        let mut lines: BTreeSet<_> =
            service.states(&source, 0).flatten().flat_map(Text::lines).copied().collect();
        // What a reset has taken from it may still come, in a reply, but is not owed at its new name.
        let reset = service.changes_of(&source, 0).last().filter(|it| it.by == Author::Reset);
        for line in reset.into_iter().flat_map(|it| only_in(it.old.as_ref(), it.new.as_ref())) {
            lines.remove(&line);
            self.oracle.allow(Author::Mount(at), to, line);
        }
        let text = Text::of(&Vec::from_iter(lines));
        self.renamed(at, from, to, &text, None);
        self.records[at].gap_moves.insert(to.into(), (source, if is_sure { self.acts } else { 0 }));
    }

    /// The paths at and below `top` that may be unfetched files.
    pub fn gaps_within(&self, scene: Scene<'_>, at: usize, top: &str) -> BTreeSet<String> {
        let files = scene.mounts[at].files.borrow();
        let is_gap = |path: &&str| is_within(path, top) && files.text(path).is_none();
        let known = scene.service.since(0).iter().map(|change| change.path.as_str());
        known.chain(self.gap_destinations(at)).filter(is_gap).map(String::from).collect()
    }

    /// The paths that unfetched files were renamed to.
    pub fn gap_destinations(&self, at: usize) -> impl Iterator<Item = &str> {
        self.records[at].gap_moves.keys().map(String::as_str)
    }

    /// A user has given up a conflict copy for the file that is at its path.
    pub fn kept_remote(&mut self, at: usize, path: &str, copy: Option<&Text>, file: Option<&Text>) {
        let dropped = Text::of(&Vec::from_iter(only_in(copy, file)));
        self.oracle.saved(Author::Mount(at), path, Some(&dropped), None);
    }

    /// A user is settling the conflict that has this copy.
    pub fn settling(&mut self, scene: Scene<'_>, at: usize, copy: &str) {
        // If it was renamed to there, its old name has been given back, and stays.
        let Record { vacated, overtaken, agreed, .. } = &mut self.records[at];
        let files = scene.mounts[at].files.borrow();
        let is_old_name = |old: &&String| {
            scene.service.text(old) == files.text(copy)
                || agreed.get(*old).is_some_and(|(_, inode)| *inode == files.inode(copy))
        };
        overtaken.extend(
            vacated.iter().filter(|_| files.text(copy).is_some()).filter(is_old_name).cloned(),
        );
    }

    /// A user has ruled on these held deletes, which is a change of each.
    pub fn ruled_on(&mut self, at: usize, paths: impl Iterator<Item = String>) {
        for path in paths {
            self.records[at].was_asked = true;
            self.records[at].agreed.remove(&path);
            self.records[at].vacated.remove(&path);
            self.touch(at, &path);
        }
    }

    /// The mount cannot find out that its writes landed, if a peer has undone them since.
    pub fn landed_unseen(&mut self, at: usize) {
        self.records[at].applied.clear();
    }

    /// The mount's commit has made the changes since `mark`, and only their events can show it that.
    pub fn committed(&mut self, service: &Service, at: usize, mark: Mark) {
        let written =
            |(id, it): (_, &Change)| (id, (it.path.clone(), it.new.as_ref().map(Text::hash)));
        self.records[at].unheard.extend(service.events_since(mark).map(written));
    }

    /// It has been given this event, or the commit's reply.
    pub fn heard(&mut self, at: usize, event: &str) {
        self.records[at].unheard.remove(event);
    }

    /// The feed will never give the mount these events, so it may publish each of their writes once more.
    pub fn will_not_hear(&mut self, at: usize, is_meant: impl Fn(&str) -> bool) {
        let Record { unheard, applied, .. } = &mut self.records[at];
        for (_, (path, hash)) in unheard.extract_if(.., |id, _| is_meant(id)) {
            applied.retain(|it| (&it.0, it.1) != (&path, hash));
        }
    }

    /// A user has changed a path where the mount may take the file for one that the disk did not show.
    pub fn wrote_unseen(&mut self, at: usize, path: String) {
        self.records[at].overtaken.insert(path);
    }

    pub fn started(&mut self, service: &Service, at: usize, cover: Cover) {
        let former = std::mem::replace(&mut self.records[at].cover, cover);
        // The rename of a gap ends when its old name is excluded, and the file keeps that name.
        self.records[at].gap_moves.retain(|_, (source, _)| !cover.excludes(source));
        let Record { born, touched, vacated, refilled, overtaken, .. } = &mut self.records[at];
        born.get_or_insert(service.mark());
        // To a new process, the file at such a name is an edit of the one that was renamed away.
        vacated.retain(|path| !refilled.contains(path));
        // An excluded path is not followed: a write of it that lands comes like a peer's, and removing
        // it deletes nothing.
        let is_excluded = |path: &&String| cover.excludes(path) || former.excludes(path);
        overtaken.extend(touched.keys().filter(is_excluded).cloned());
    }

    /// The reset has made the changes since `mark`.
    pub fn service_was_reset(&mut self, scene: Scene<'_>, mark: Mark) {
        let destroyed = scene.service.since(mark).iter().flat_map(|change| &change.old);
        destroyed.for_each(|text| self.oracle.destroyed(scene, text));
        (0..MOUNTS).for_each(|at| self.shake(at));
    }

    /// The directory was emptied, and what only it held is the user's loss.
    pub fn wiped(&mut self, scene: Scene<'_>, at: usize, texts: &[Text]) {
        texts.iter().for_each(|text| self.oracle.destroyed(scene, text));
        self.records[at] = Record::default();
        self.shake(at);
    }

    /// With its journal gone, a mount cannot tell its last steps at `noted` from its user's edits.
    pub fn lost_power(&mut self, at: usize, noted: &[String]) {
        noted.iter().for_each(|path| self.touch(at, path));
        self.shake(at);
    }

    /// Nothing is left to tell the mount that its last writes of these paths were its own.
    pub fn forgot_writes(&mut self, at: usize, paths: impl Iterator<Item = String>) {
        self.oracle.forgotten.extend(paths.map(|path| (at, path)));
    }

    /// A line that was not flushed is gone, as if its writer had removed it.
    pub fn tore(&mut self, scene: Scene<'_>, at: usize, path: &str, before: &Text) {
        let files = scene.mounts[at].files.borrow();
        let after = files.text(path);
        let unflushed = only_in(Some(before), after).filter(|line| self.lines[*line].is_unflushed);
        let unflushed = Text::of(&Vec::from_iter(unflushed));
        self.oracle.saved(Author::Mount(at), path, Some(&unflushed), None);
        // The file had only just been fetched, and the service may have lost it since.
        let unlogged = Text::of(&Vec::from_iter(only_in(Some(before), Some(&unflushed))));
        let mut stored = scene.service.since(0).iter().flat_map(|change| &change.new);
        if let Some(fetched) = stored.find(|text| [before, &unlogged].contains(text)) {
            self.oracle.destroyed(scene, fetched);
        }
        if self.records[at].touched.contains_key(path) {
            self.touch(at, path);
        }
        self.reached.insert(Branch::TornFile);
    }

    /// Each of the two now has a user who made the unsent edits.
    pub fn cloned(&mut self, files: &Files, from: usize, to: usize) {
        self.records[to] = Record { is_clone: true, ..self.records[from].clone() };
        for (path, text) in files.mirrored() {
            if self.records[to].touched.contains_key(path) {
                self.oracle.saved(Author::Mount(to), path, None, Some(text));
            }
        }
        self.shaken = true;
    }

    fn shake(&mut self, at: usize) {
        let record = &mut self.records[at];
        record.agreed.clear();
        record.vacated.clear();
        record.applied.clear();
        record.unheard.clear();
        self.shaken = true;
    }

    fn withhold(&mut self, at: usize, path: &str, lines: impl Iterator<Item = LineId>) {
        self.records[at].withheld.extend(lines.map(|line| ((path.into(), line), self.acts)));
    }

    fn touch(&mut self, at: usize, path: &str) {
        self.acts += 1;
        self.records[at].touched.insert(path.into(), self.acts);
        self.records[at].outwritten.remove(path);
    }

    /// Whether a rule, or a service without symlinks, may keep this file from being sent.
    pub fn may_stay_local(&self, path: &str, text: &Text) -> bool {
        is_ignored(path, self.has_rules_file) || (text.is_link() && !self.setup.is(Given::Symlinks))
    }
}
