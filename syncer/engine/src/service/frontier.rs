//! The lazy directories that nobody has looked into: where what is known of the service ends.
//!
//! Everything outside them has a row. Below them a missing row says nothing, and an event is dropped,
//! since a listing will show what it did. None lies inside another, so a path is opened from the top.
//!
//! They are committed with the rows and the cursor, among the skipped paths.

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::RelPath;

use crate::bootstrap::Reach;

/// Each is followed by a directory. No remote path begins so, since those begin with a slash.
const UNLISTED: &str = "unlisted:";
const WITHHOLDING: &str = "withholding:";
const REASON: &str = "the mirror was set to leave part of this directory out";

#[derive(Debug, Default)]
pub struct Frontier {
    unlisted: BTreeSet<RelPath>,
    /// Directories that have an excluded entry, which an export of them would bring.
    withholding: BTreeSet<RelPath>,
    /// About how many files the unlisted directories hold. It is not stored, so each run must ask.
    unseen_files: Option<u64>,
    changes: BTreeMap<String, Option<String>>,
}

impl Frontier {
    /// Takes its own entries out of `skipped`.
    pub fn load(skipped: &mut BTreeMap<String, String>) -> Self {
        let mut take = |prefix: &str| {
            let keys = skipped.extract_if(.., |key, _| key.starts_with(prefix));
            keys.filter_map(|(key, _)| RelPath::new(&key[prefix.len()..]).ok()).collect()
        };
        Self { unlisted: take(UNLISTED), withholding: take(WITHHOLDING), ..Self::default() }
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn take_changes(&mut self) -> BTreeMap<String, Option<String>> {
        std::mem::take(&mut self.changes)
    }

    pub fn unlisted(&self) -> &BTreeSet<RelPath> {
        &self.unlisted
    }

    pub fn unseen_files(&self) -> u64 {
        if self.unlisted.is_empty() { 0 } else { self.unseen_files.unwrap_or(0) }
    }

    /// Whether the service is to be asked how many they hold, which it is once.
    pub fn take_question(&mut self) -> bool {
        let is_due = self.unseen_files.is_none() && !self.unlisted.is_empty();
        self.unseen_files = self.unseen_files.or(is_due.then_some(0));
        is_due
    }

    pub fn set_unseen_files(&mut self, files: u64) {
        self.unseen_files = Some(files);
    }

    /// A file has come out of an unlisted directory, or has been deleted there.
    pub fn count_off(&mut self) {
        self.unseen_files = self.unseen_files.map(|files| files.saturating_sub(1));
    }

    /// The unlisted directory that `path` is somewhere in.
    pub fn above(&self, path: &RelPath) -> Option<&RelPath> {
        if self.unlisted.is_empty() || path.is_root() {
            return None;
        }
        path.ancestors().chain([RelPath::root()]).find_map(|dir| self.unlisted.get(&dir))
    }

    /// Whether `dir` is unlisted, or leads to a directory that is.
    pub fn leads_to(&self, dir: &RelPath) -> bool {
        self.unlisted.contains(dir) || self.is_below(dir)
    }

    pub fn is_below(&self, dir: &RelPath) -> bool {
        self.unlisted.range(dir.below()).next().is_some()
    }

    /// The listing that must come next before `dir` is known as far as `reach`.
    pub fn lacks(&self, dir: &RelPath, reach: Reach) -> Option<(RelPath, Reach)> {
        let is_open =
            if reach == Reach::Children { self.unlisted.contains(dir) } else { self.leads_to(dir) };
        let above = self.above(dir).map(|top| (top.clone(), Reach::Children));
        above.or_else(|| is_open.then(|| (dir.clone(), reach)))
    }

    /// The subdirectories of `dir` that are unlisted, or lead to one that is.
    pub fn steps_from(&self, dir: &RelPath) -> BTreeSet<RelPath> {
        self.unlisted.range(dir.below()).filter_map(|it| it.step_from(dir)).collect()
    }

    /// Whether the service has more below `dir` than the rows name.
    pub fn hides_within(&self, dir: &RelPath) -> bool {
        self.lacks(dir, Reach::Tree).is_some()
            || self.withholding.contains(dir)
            || self.withholding.range(dir.below()).next().is_some()
    }

    pub fn withhold(&mut self, dir: RelPath) {
        if !self.withholding.contains(&dir) {
            self.record(WITHHOLDING, &dir, true);
            self.withholding.insert(dir);
        }
    }

    /// The patterns have changed, and a listing will find what the new ones exclude.
    pub fn forget_withheld(&mut self) {
        for dir in std::mem::take(&mut self.withholding) {
            self.record(WITHHOLDING, &dir, false);
        }
    }

    /// What `dir` holds is to be listed when somebody asks.
    pub fn close(&mut self, dir: &RelPath) {
        if self.above(dir).is_none() {
            self.open_tree(dir);
            self.set(dir, true);
        }
    }

    /// The children of `dir` have been listed.
    pub fn open(&mut self, dir: &RelPath, subdirs: &BTreeSet<RelPath>) {
        if self.unlisted.contains(dir) {
            self.set(dir, false);
            subdirs.iter().for_each(|subdir| self.set(subdir, true));
        }
    }

    /// Everything below `dir` has been listed.
    pub fn open_tree(&mut self, dir: &RelPath) {
        let opened: Vec<_> = self.unlisted.range(dir.below()).cloned().collect();
        opened.iter().chain([dir]).for_each(|it| self.set(it, false));
    }

    /// A listing from the top has left out these. Returns the directories that have come or gone.
    pub fn replace(&mut self, unlisted: &BTreeSet<RelPath>) -> Vec<RelPath> {
        let changed: Vec<_> = self.unlisted.symmetric_difference(unlisted).cloned().collect();
        changed.iter().for_each(|dir| self.set(dir, unlisted.contains(dir)));
        changed
    }

    fn set(&mut self, dir: &RelPath, is_unlisted: bool) {
        let set = &mut self.unlisted;
        if if is_unlisted { set.insert(dir.clone()) } else { set.remove(dir) } {
            self.record(UNLISTED, dir, is_unlisted);
        }
    }

    fn record(&mut self, prefix: &str, dir: &RelPath, is_in: bool) {
        self.changes.insert([prefix, dir.as_str()].concat(), is_in.then(|| REASON.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn a_path_is_opened_from_the_top_and_what_is_left_outlives_the_process() {
        let (mut frontier, deep) = (Frontier::default(), path("a/b"));
        frontier.close(&RelPath::root());
        assert_eq!(frontier.lacks(&deep, Reach::Tree), Some((RelPath::root(), Reach::Children)));
        frontier.open(&RelPath::root(), &[path("a"), path("z")].into());
        frontier.open(&path("a"), &[deep.clone()].into());
        assert_eq!(frontier.lacks(&path("a"), Reach::Children), None);
        assert_eq!(frontier.lacks(&path("a"), Reach::Tree), Some((path("a"), Reach::Tree)));
        frontier.open_tree(&path("a"));
        frontier.withhold(deep);

        let changes = frontier.take_changes().into_iter();
        let mut skipped: BTreeMap<_, _> =
            changes.filter_map(|(it, why)| Some((it, why?))).collect();
        skipped.insert("/odd".into(), "reason".into());
        let loaded = Frontier::load(&mut skipped);
        assert_eq!((loaded.unlisted(), skipped.len()), (&[path("z")].into(), 1));
        assert_eq!(["a", "c"].map(|dir| loaded.hides_within(&path(dir))), [true, false]);
    }
}
