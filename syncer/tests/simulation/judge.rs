//! The promises, checked as each thing happens.
//!
//! The judge is told what users do, and watches the disks and the service. It never asks the engine
//! what it knows, only what it claims.
//!
//! | Module | Judges |
//! |---|---|
//! | `lines` | That no saved line is lost or doubled |
//! | `writes` | Each change that a mount makes, on the service and on its disk |
//! | `claims` | Ready, the answers to goals, holds, and what the FUSE face shows |
//! | `convergence` | Whether a mirror and the service have come to agree |

mod claims;
mod convergence;
mod lines;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::Hash;

use self::lines::Lines;
pub use self::{claims::Asked, writes::Motive};
use crate::{
    cover::Cover,
    disk::{Files, InodeId},
    mount::Mount,
    paths::{RULES_FILE, is_ignored, is_within},
    service::{Author, Mark, Service},
    setup::{Given, Setup},
    text::{LineId, Text},
    verdict::Branch,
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
    lines: Lines,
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

/// What one mount's user has done, path by path, since the mirror last agreed with the service.
#[derive(Clone, Default)]
struct Record {
    /// When its first process started.
    born: Option<Mark>,
    is_clone: bool,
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
}

impl Judge {
    pub fn new(setup: Setup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn new_line(&mut self, author: Author) -> LineId {
        self.lines.new_line(author)
    }

    /// Somebody saw `old` at the path, and made it `new`.
    pub fn saved(&mut self, by: Author, path: &str, old: Option<&Text>, new: Option<&Text>) {
        self.lines.saved(path, old, new);
        // Nothing ties an empty file to the one that is saved over it.
        self.deletions += usize::from(old.is_some_and(|it| new.is_none() || it.lines().is_empty()));
        self.has_rules_file |= path == RULES_FILE;
        if let Author::Mount(at) = by {
            let record = &mut self.records[at];
            record.refilled.extend(record.vacated.get(path).filter(|_| old.is_none()).cloned());

            self.touch(at, path);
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
        self.lines.renamed(from, to, text, replaced);
        // As in git, a move to an ignored name is a delete.
        let leaves = is_ignored(to, true);
        if leaves {
            self.lines.may_leave_service(text.lines().iter().copied());
        }
        self.deletions += usize::from(leaves || replaced.is_some());
        let record = &mut self.records[at];
        record.refilled.extend(record.vacated.get(to).cloned());
        record.vacated.insert(from.into());
        self.touch(at, from);
        self.touch(at, to);
    }

    /// A user unlinked a file unseen, and so meant to be rid of whichever version that was.
    pub fn unlinked_gap(&mut self, service: &Service, at: usize, path: &str) {
        let moved = self.records[at].gap_moves.remove(path);
        let source = moved.as_ref().map_or(path, |(source, _)| source);
        // A gap that was moved there gives way to a save, or to a peer's file once the service has lost it.
        let was_lost = self.records[at].touched.get(path) > moved.as_ref().map(|(_, act)| act)
            || service.changes_of(source, 0).any(|change| change.new.is_none());
        for shown in [source].into_iter().chain(was_lost.then_some(path)) {
            for text in service.states(shown, 0).flatten() {
                self.lines.saved(shown, Some(text), None);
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
        let text = service.text(&source).cloned().unwrap_or_else(|| Text::of(&[]));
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

    /// A user has taken a conflict copy with this text to `path`.
    pub fn kept_local(&mut self, service: &Service, at: usize, path: &str, text: &Text) {
        // A crash has taken the copy's own path.
        if path == "recovered" {
            self.lines.move_home(text, path);
        }
        // If it was renamed to there, its old name has been given back, and stays.
        let Record { vacated, overtaken, .. } = &mut self.records[at];
        overtaken.extend(vacated.iter().filter(|old| service.text(old) == Some(text)).cloned());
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

    /// A user has put a file where the service has one that the disk did not show.
    pub fn wrote_unseen(&mut self, at: usize, path: String) {
        self.records[at].overtaken.insert(path);
    }

    pub fn started(&mut self, service: &Service, at: usize, cover: Cover) {
        let former = std::mem::replace(&mut self.records[at].cover, cover);
        let Record { born, touched, vacated, refilled, overtaken, .. } = &mut self.records[at];
        born.get_or_insert(service.mark());
        // To a new process, the file at such a name is an edit of the one that was renamed away.
        vacated.retain(|path| !refilled.contains(path));
        // An excluded path is not followed: a write of it that lands comes like a peer's, and removing
        // it deletes nothing.
        let is_excluded = |path: &&String| cover.excludes(path) || former.excludes(path);
        overtaken.extend(touched.keys().filter(is_excluded).cloned());
    }

    pub fn service_was_reset(&mut self, scene: Scene<'_>) {
        self.lines.write_off(scene, false);
        (0..MOUNTS).for_each(|at| self.shake(at));
    }

    /// The directory was emptied, and what only it held is the user's loss.
    pub fn wiped(&mut self, scene: Scene<'_>, at: usize) {
        self.lines.write_off(scene, true);
        self.records[at] = Record::default();
        self.shake(at);
    }

    /// With its journal gone, a mount cannot tell its last steps at `noted` from its user's edits.
    pub fn lost_power(&mut self, scene: Scene<'_>, at: usize, noted: &[String]) {
        self.lines.write_off(scene, false);
        noted.iter().for_each(|path| self.touch(at, path));
        self.shake(at);
    }

    /// A line that was not flushed is gone, as if its writer had removed it.
    pub fn tore(&mut self, at: usize, path: &str, before: &Text, after: Option<&Text>) {
        self.lines.tore(before, after);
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
                self.lines.brought_again(path, text);
            }
        }
        self.shaken = true;
    }

    fn shake(&mut self, at: usize) {
        let record = &mut self.records[at];
        record.agreed.clear();
        record.vacated.clear();
        record.applied.clear();
        self.shaken = true;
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
