//! What a branch needs of a mirror under review: each path's change, a way to adopt one that was made
//! elsewhere, and a disk that stands still. The host keeps the changes on the service.

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use futures_channel::oneshot;
use relayfile_state::{
    RelPath,
    row::{Content, Kind, Local, Remote, Revision, UNKNOWN_REVISION},
};
use serde::{Deserialize, Serialize};

use crate::{
    Effect, Engine, is_synced,
    local::{NewFile, NewMode, Node},
    name_to_keep,
    paths::Trust,
    policy::{LEADS_OUTSIDE, Reason, Subject, link_may_travel},
    problem::ProblemKind,
    request::{Goal, Outcome, Verdict},
    schedule::retries::Way,
};

/// A version of a path that is not the workspace's, and the one that it was made from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    pub base: Option<Content>,
    /// The base's, which tells the older of two.
    pub revision: Revision,
    pub version: Option<Content>,
}

/// The same bytes under a new revision are the same base.
impl PartialEq for Change {
    fn eq(&self, other: &Self) -> bool {
        (self.base, self.version) == (other.base, other.version)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Stand {
    /// With its change, if it has one.
    Settled(Option<Change>),
    /// The same, but a conflict copy holds another local version.
    InConflict(Option<Change>),
    /// The engine is yet to judge it.
    Passing,
    /// It may not be sent, or is no business of this mirror.
    Blocked,
}

#[derive(Debug, Clone)]
pub struct Sighting {
    pub stand: Stand,
    /// The workspace's revision of the path, as far as is known.
    pub revision: Option<Revision>,
}

/// A step from the file that the path is `expected` to have.
pub struct Adoption {
    pub path: RelPath,
    pub expected: Option<Content>,
    pub change: Change,
    /// Those of the version, unless it is the expected one, and of the base if they are at hand.
    pub bytes: Bytes,
    pub base_bytes: Option<Bytes>,
    /// Whether the expected file has work that the version lacks, and so becomes a conflict copy.
    pub is_conflict: bool,
}

impl Engine {
    /// Has the disk take no peer's change, once it is ready, except while somebody has it thawed.
    pub fn set_branch(&mut self) {
        self.rights.set_branch();
    }

    /// Each call with `true` must be followed by one with `false`.
    pub fn thaw(&mut self, begins: bool) {
        self.rights.thaw(begins);
        if begins {
            let is_deferred = |path: &&RelPath| {
                let [remote, base, _] = self.paths.row(path).trees();
                remote != base
            };
            let deferred: Vec<_> =
                self.agenda.parked().keys().filter(is_deferred).cloned().collect();
            self.agenda.push_all(deferred);
        }
    }

    /// Rises whenever a path may have a new change.
    pub fn reviews(&self) -> u64 {
        self.agenda.reviews()
    }

    /// Answers once the directory is known to be the one that the rows describe.
    pub fn vouch(&mut self, answer: oneshot::Sender<Outcome>) {
        self.outlet.emit(Effect::Answer(answer, Outcome::new(Verdict::Done, String::new())));
    }

    /// What the goal would be answered with, had it nothing left to wait for.
    pub fn verdict_on(&self, goal: &Goal) -> Outcome {
        self.answering().judge(goal)
    }

    /// The `known` paths, and all that have a local change.
    pub fn sightings(&mut self, known: Vec<RelPath>) -> BTreeMap<RelPath, Sighting> {
        self.work();
        let changed = self.agenda.parked_as(ProblemKind::Unpublished);
        let changed: Vec<_> = changed.chain(self.agenda.open(Way::Out).keys()).cloned().collect();
        let sight = |path: RelPath| {
            let revision = self.paths.row(&path).remote.revision().cloned();
            let stand = self.stand(&path);
            (path, Sighting { stand, revision })
        };
        known.into_iter().chain(changed).map(sight).collect()
    }

    fn stand(&mut self, path: &RelPath) -> Stand {
        let (row, problem) = (self.paths.row(path), self.agenda.problem(path));
        let is_trusted = self.paths.trust(path) == Trust::Agreed;
        // An edit of a file that the service has lost is a new file.
        let base = row.base.filter(|_| is_trusted || row.remote != Remote::Absent);
        let (version, revision) = (row.local.content(), row.base_revision.clone());
        let is_open = [Way::Out, Way::In].iter().any(|it| self.agenda.open(*it).contains_key(path));
        let is_unpublished = problem.is_some_and(|it| it.kind == ProblemKind::Unpublished);
        let is_passed_over = self.scanner.passes_over(path, row)
            && !matches!(self.disk.stat(path.as_str()), Ok(Node::Absent | Node::UnderFile));
        if is_open {
            return Stand::Passing;
        }
        if (base != version && !is_unpublished)
            || is_passed_over
            || row.local == Local::Opaque
            || (!is_trusted && !is_unpublished)
            || self.scope.excludes(path)
        {
            return Stand::Blocked;
        }
        let change = (base != version).then_some(Change { base, revision, version });
        match self.copies.of(path).next() {
            Some(_) => Stand::InConflict(change),
            None => Stand::Settled(change),
        }
    }

    /// The branch has these new files, so no rule may stop them now.
    pub fn note_stored(&mut self, paths: &[RelPath]) {
        for path in paths {
            let row = self.paths.row(path);
            if row.local.content().is_some() && !is_synced(row) {
                self.paths.track(path, UNKNOWN_REVISION.into());
            }
        }
    }

    /// For each adoption whether it was made, or a save came first; or why it cannot be.
    /// Removals go first, since they may make room.
    pub fn adopt(&mut self, mut all: Vec<Adoption>) -> Vec<(RelPath, Result<bool, String>)> {
        all.sort_by_key(|it| it.change.version.is_some());
        let files = all.iter().filter_map(|it| Some((it.path.as_str(), self.new_file(it)?)));
        let files: Vec<_> = files.collect();
        self.disk.write_ahead(&files);
        let adopt = |adoption: Adoption| {
            let made = self.adopt_one(&adoption).map_err(|error| error.to_string());
            self.paths.witness(&adoption.path);
            self.paths.forget_stamp(&adoption.path);
            self.outlet.changed(&adoption.path);
            self.agenda.push(&adoption.path);
            (adoption.path, made)
        };
        let made = all.into_iter().map(adopt).collect();
        self.disk.write_ahead(&[]);
        self.recover_displaced();
        self.work();
        self.request_commit();
        made
    }

    fn adopt_one(&mut self, adoption: &Adoption) -> io::Result<bool> {
        let Adoption { path, expected, change, bytes, .. } = adoption;
        let is_new = !is_synced(self.paths.row(path));
        let as_new = self.verdict(path, Subject::UNREAD).reason().cloned();
        let own_rule = as_new.filter(|it| is_new && matches!(it, Reason::OwnRule(_)));
        if let Some(reason) = own_rule.or(self.verdict(path, Subject::Synced).reason().cloned()) {
            return Err(io::Error::other(reason.to_string()));
        }
        let is_new_link = change.version.is_some_and(|it| it.kind == Kind::Symlink);
        if is_new_link && change.version != *expected && !link_may_travel(path, bytes) {
            return Err(io::Error::other(LEADS_OUTSIDE));
        }
        let node = self.disk.stat(path.as_str())?;
        let found = match node {
            Node::File(_) | Node::Symlink(_) => Some(self.disk.read(path.as_str())?.content),
            _ => None,
        };
        if found != *expected || self.placer.is_busy_with(path) {
            return Ok(false);
        }
        if change.version != found {
            let case = self.paths.case(path, node);
            if let Some(problem) = self.scanning().database_in_use(path, &case) {
                return Err(io::Error::other(problem.reason));
            }
            self.scanning().outlive_rules_at(path, &case, bytes)?;
            self.replace_with(adoption)?;
        }
        let is_listed = self.service.is_listed() && self.service.frontier().above(path).is_none();
        if is_listed && self.paths.row(path).remote == Remote::Unknown {
            self.paths.know_absent(path);
        }
        self.paths.agree(path, change.base, Some(change.revision.clone()));
        if change.base.is_none() && change.version.is_some() {
            self.paths.track(path, UNKNOWN_REVISION.into());
        }
        self.ledger.note(&self.paths.note(path));
        if let Some(text) = adoption.base_bytes.clone() {
            self.ledger.save_base(path, Some(text));
        }
        Ok(true)
    }

    /// As a user would, but that the old file is set aside and kept.
    fn replace_with(&mut self, adoption: &Adoption) -> io::Result<()> {
        let Adoption { path, expected, is_conflict, .. } = adoption;
        let aside = expected.map(|old| name_to_keep(path, (!is_conflict).then_some(old.hash)));
        let Some(file) = self.new_file(adoption) else {
            self.disk.rename(path.as_str(), &aside.unwrap_or_default())?;
            self.remove_dirs_above(path);
            return Ok(());
        };
        match aside {
            Some(aside) => self.disk.exchange(path.as_str(), &file, &aside),
            None => self.disk.create(path.as_str(), &file),
        }
        .map(drop)
    }

    /// Nothing, where the path is to have no file or keeps its own.
    fn new_file<'a>(&self, adoption: &'a Adoption) -> Option<NewFile<'a>> {
        let Adoption { path, expected, change, bytes, .. } = adoption;
        let Content { kind, .. } = change.version.filter(|new| Some(*new) != *expected)?;
        let bits = if kind == Kind::Executable { 0o777 } else { 0o666 };
        let bits = expected.is_none_or(|old| old.kind != kind).then_some(bits);
        // A file that a power cut left empty would be stored as an edit.
        let mode =
            NewMode { durable: true, ..self.rights.new_mode(&self.names.remote(path), bits) };
        Some(NewFile { bytes, symlink: kind == Kind::Symlink, mode })
    }
}
