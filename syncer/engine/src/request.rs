//! What can be asked of a running mirror, and its answers. All of it can cross a control socket.

use std::{
    ffi::OsStr,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use relayfile_state::{
    Code, RelPath,
    report::{BranchReport, FileStatus, PathNote},
};
use serde::{Deserialize, Serialize};

/// A state to reach. Each is judged from the moment it is asked for, so later changes on either
/// side cannot keep it open for ever.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Goal {
    /// The guard passes, and both sides have each other's changes. `full` lists the whole tree again.
    Reconcile { full: bool },
    /// After a scan, the service has every local file. Conflict copies fail it if `strict`, and are
    /// warnings otherwise.
    Flush { strict: bool },
    /// Like a flush, but asks the service nothing unless there is something to send. For shutdown.
    Drain,
    /// These files and subtrees are fetched, ahead of all others.
    Paths(Vec<RelPath>),
}

/// When to give up on a goal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Patience {
    pub total: Option<Duration>,
    /// Without progress, on a finished mirror.
    pub idle: Option<Duration>,
    /// In place of those two, if the bootstrap is unfinished when the goal is asked for.
    pub bootstrap_total: Option<Duration>,
    pub bootstrap_idle: Option<Duration>,
}

impl Patience {
    pub fn at_most(limit: Duration) -> Self {
        Self { total: Some(limit), bootstrap_total: Some(limit), ..Self::default() }
    }

    /// With no deadline, and no longer `idle` for a bootstrap.
    pub fn while_advancing(idle: Option<Duration>) -> Self {
        Self { idle, bootstrap_idle: idle, ..Self::default() }
    }

    /// With `spent` taken off its deadlines.
    pub fn after(self, spent: Duration) -> Self {
        let left = |limit: Option<Duration>| limit.map(|limit| limit.saturating_sub(spent));
        Self { total: left(self.total), bootstrap_total: left(self.bootstrap_total), ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub verdict: Verdict,
    /// For a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// One line: what happened, and for a failure its cause and remedy.
    pub message: String,
    /// The paths that stand in the way, capped.
    pub paths: Vec<PathNote>,
    /// Paths that were left out without failing the goal, capped.
    pub warnings: Vec<PathNote>,
    /// The topmost paths that a rule keeps local, capped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored: Vec<RelPath>,
    /// The branch that has the changes, if the workspace does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<Box<BranchReport>>,
}

impl Outcome {
    pub fn new(verdict: Verdict, message: String) -> Self {
        let (paths, warnings, ignored, branch) = Default::default();
        let code = match verdict {
            Verdict::Done => None,
            Verdict::Unfinished => Some(Code::Unfinished),
            Verdict::Failed => Some(Code::Failed),
            Verdict::Denied => Some(Code::Forbidden),
        };
        Self { verdict, code, message, paths, warnings, ignored, branch }
    }

    /// Gives a failure a more exact code than its verdict's.
    pub fn because(self, code: Code) -> Self {
        Self { code: self.code.and(Some(code)), ..self }
    }

    /// Unless it has already failed as gravely.
    pub fn fail(&mut self, verdict: Verdict, code: Code, message: String) {
        if verdict > self.verdict {
            (self.verdict, self.code, self.message) = (verdict, Some(code), message);
        }
    }
}

/// In rising order of gravity, so that `max` sums up several mirrors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Done,
    /// Asking again may finish it.
    Unfinished,
    /// Somebody must act first.
    Failed,
    /// 401 or 403.
    Denied,
}

/// Why a path is, or is not, in sync.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub path: RelPath,
    pub remote_path: String,
    pub in_sync: bool,
    pub reason: String,
    pub revision: Option<String>,
    pub status: Option<FileStatus>,
}

/// Everything that awaits a person.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unresolved {
    pub conflicts: Vec<Conflict>,
    /// Gone from the disk, and kept on the service.
    pub held_local_deletes: Vec<RelPath>,
    /// Gone from the service, and kept on the disk.
    pub held_remote_deletes: Vec<RelPath>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Conflict {
    pub path: RelPath,
    /// The losing local bytes, relative to the mirror: `.relay/conflicts/...`.
    pub copy: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Resolution {
    /// Each copy takes its path, to be sent.
    KeepLocal(Vec<Conflict>),
    /// Each path stays as it is, and its copy moves to `.relay/conflicts/resolved/`.
    KeepRemote(Vec<Conflict>),
    /// Held deletes go ahead.
    ConfirmDeletes,
    /// Held deletes are undone, from the side that still has the files.
    RestoreDeletes,
}

/// A file that the service has and the disk does not have yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub name: String,
    /// As listed, which can be wrong.
    pub size: u64,
    pub symlink: bool,
    /// The mode and owner that the file will get.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// A name's position in the FUSE face's listings, which no other name's coming or going moves.
/// Positive as an `off_t`, and after those of `.` and `..`.
pub fn listing_position(name: &OsStr) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    (hasher.finish() >> 1).max(3)
}

/// For messages: "1 file", "2 files", "3 conflict copies".
pub fn counted(count: usize, noun: &str) -> String {
    match noun.strip_suffix('y') {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{count} {stem}ies"),
        None => format!("{count} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noun_agrees_with_its_count() {
        let spelled = [(0, "file"), (1, "copy"), (2, "copy")].map(|(n, noun)| counted(n, noun));
        assert_eq!(spelled, ["0 files", "1 copy", "2 copies"]);
    }
}
