//! `restore`: making paths as they were, by changing the directory as a user would.
//!
//! `plan` says what each path must become. `prepare` finds those bytes, and pins them together with the
//! ones that they will replace. Only then does `apply` change the directory, so every change can be
//! undone, and a dry run is all but that last step. Everything here blocks.

mod apply;
mod plan;
mod prepare;

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Entry, Verb},
    report::PathNote,
    row::{Content, Remote, Row},
    store::{Deposit, MarkedFiles, NotKept, Version},
};
use serde::{Deserialize, Serialize};

use self::{apply::apply, plan::plan, prepare::prepare};
use crate::{
    local::Disk,
    request::{Conflict, Outcome, Verdict, counted},
};

/// Of a hash, which name a kept version to people.
const ID_DIGITS: usize = 12;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restoration {
    pub paths: Vec<RelPath>,
    pub to: Point,
    pub dry_run: bool,
}

/// What the paths are to become.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Point {
    /// As the service has them.
    Stored,
    Time(Timestamp),
    /// The kept version whose hash begins with this.
    Copy(String),
    Mark(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restored {
    pub files: Vec<RestoredFile>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RestoredFile {
    pub path: RelPath,
    pub change: Verb,
    /// The [id](version_id) of the unsent bytes that it replaced.
    pub copy: Option<String>,
    /// What it has now.
    #[serde(skip)]
    pub content: Option<Content>,
}

pub type Rows = BTreeMap<RelPath, Row>;

/// What is known when a restore begins, just after a scan.
pub struct Past {
    pub rows: Rows,
    pub conflicts: Vec<Conflict>,
    /// For a [`Point::Time`], from a little before it.
    pub entries: Vec<Entry>,
    /// For a [`Point::Copy`], those of the paths.
    pub versions: Vec<Version>,
    /// For a [`Point::Mark`]. The entries then reach back to its time, unless there are none.
    pub mark: Option<Marked>,
}

pub struct Marked {
    pub time: Timestamp,
    /// What the disk had then, and what it has now.
    pub files: MarkedFiles,
    pub present: MarkedFiles,
}

/// What a restore needs besides the directory.
pub trait Sources {
    /// Any kept bytes with this hash, such as the base of `path`.
    fn version(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes>;

    /// The permission bits that the path had with these bytes, if they are known.
    fn mode(&mut self, path: &RelPath, hash: Hash) -> Option<u16>;

    /// What the service has at the path.
    fn fetch(&mut self, path: &RelPath) -> Result<Bytes, String>;

    /// Says for each whether it is now flushed; in a dry run, whether it would be.
    fn pin(&mut self, deposits: Vec<Deposit>) -> Vec<Result<(), NotKept>>;

    /// Why the path may not be changed, if it may not.
    fn objection(&mut self, path: &RelPath) -> Option<String>;

    fn is_ignored(&mut self, path: &RelPath) -> bool;

    fn now(&self) -> Timestamp;

    /// The directory has been changed.
    fn record(&mut self, entry: Entry);
}

pub fn version_id(hash: Hash) -> String {
    hash.to_string()[..ID_DIGITS].into()
}

impl Restoration {
    fn covers(&self, path: &RelPath) -> bool {
        self.paths.iter().any(|top| path.starts_with(top))
    }
}

impl From<Outcome> for Restored {
    fn from(outcome: Outcome) -> Self {
        Self { files: Vec::new(), outcome }
    }
}

/// Unless it is a dry run, the engine must then be told of the files that it lists, and puts away
/// those that were set aside.
pub fn restore(
    request: &Restoration,
    past: &Past,
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
) -> Restored {
    let mut plan = plan(request, past);
    let is_tracked = |path: &RelPath| past.rows.get(path).is_some_and(|row| !row.is_spent());
    if !matches!(request.to, Point::Copy(_)) {
        plan.targets.retain(|path, _| is_tracked(path) || !sources.is_ignored(path));
    }
    // A peer's delete that is held has left the file as it was, and needs only to be overruled.
    let held = past.rows.iter().filter(|(path, row)| {
        let is_held = row.held && row.remote == Remote::Absent && row.base.is_some();
        let is_asked =
            matches!(request.to, Point::Time(_) | Point::Mark(_)) && request.covers(path);
        is_held && is_asked && !plan.targets.contains_key(*path)
    });
    let mut files: Vec<_> = held
        .map(|(path, row)| RestoredFile {
            path: path.clone(),
            change: Verb::Created,
            copy: None,
            content: row.local.content(),
        })
        .collect();
    let (steps, unprepared) = prepare(&plan.targets, (request, past), disk, sources);
    let (steps, unapplied) =
        if request.dry_run { (steps, Vec::new()) } else { apply(steps, disk, sources) };
    files.extend(steps.iter().map(prepare::Step::account));
    files.sort_by(|one, other| one.path.cmp(&other.path));

    let failures = [plan.failures, unprepared, unapplied].concat();
    let verb = if request.dry_run { "would restore" } else { "restored" };
    let done = format!("{verb} {}", counted(files.len(), "file"));
    let outcome = match failures.len() {
        0 => Outcome::new(Verdict::Done, done),
        count => {
            Outcome::new(Verdict::Failed, format!("{done}, but not {}", counted(count, "path")))
        }
    };
    Restored { files, outcome: Outcome { paths: failures, warnings: plan.spared, ..outcome } }
}

fn note(path: &RelPath, reason: impl Into<String>) -> PathNote {
    PathNote::new(path, reason.into())
}
