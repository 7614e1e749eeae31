//! The files that have lately come to one side. One that has vanished there and come again under another
//! name is not lost, and so does not count towards a hold.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use relayfile_state::{Hash, RelPath};

use super::{MEMORY, Side};
use crate::paths::Paths;

/// So that events about what nobody has looked at cost no more than a little memory.
const MAX_UNFOLLOWED: usize = 8192;

#[derive(Debug, Default)]
pub struct NewFiles {
    by_path: BTreeMap<RelPath, (Hash, Instant)>,
    /// Those that have not accounted for a vanished file yet. Else one would excuse all its twins.
    spare: BTreeSet<(Hash, RelPath)>,
    /// Those in lazy or excluded places, newest first: the hashes of their names and contents.
    unfollowed: VecDeque<(Hash, Option<Hash>, Instant)>,
}

impl NewFiles {
    pub fn len(&self) -> usize {
        self.by_path.len() + self.unfollowed.len()
    }

    pub fn add(&mut self, path: &RelPath, hash: Hash, now: Instant) {
        if self.by_path.get(path).is_none_or(|(known, _)| *known != hash) {
            self.remove(path);
            self.spare.insert((hash, path.clone()));
        }
        self.by_path.insert(path.clone(), (hash, now));
    }

    pub fn add_unfollowed(&mut self, name: Hash, content: Option<Hash>, now: Instant) {
        self.unfollowed.truncate(MAX_UNFOLLOWED - 1);
        self.unfollowed.push_front((name, content, now));
    }

    pub fn remove(&mut self, path: &RelPath) {
        if let Some((hash, _)) = self.by_path.remove(path) {
            self.spare.remove(&(hash, path.clone()));
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.unfollowed.retain(|(.., at)| now < *at + MEMORY);
        for (path, (hash, _)) in self.by_path.extract_if(.., |_, (_, at)| now >= *at + MEMORY) {
            self.spare.remove(&(hash, path));
        }
    }

    /// Whether one of them has these bytes, and now accounts for a vanished file.
    pub fn take(&mut self, hash: Hash) -> bool {
        let found = self.spare.range((hash, RelPath::root())..).next().filter(|it| it.0 == hash);
        found.cloned().is_some_and(|found| self.spare.remove(&found))
    }

    /// Which of the `vanished` have not reappeared in any form: under their own name in another directory,
    /// in an earlier run, or edited. `is_edit` says whether a file's bytes are still to be recognised, at
    /// the given path or under its new name.
    pub fn unexplained(
        &self,
        side: Side,
        vanished: &BTreeMap<RelPath, Hash>,
        paths: &Paths,
        mut is_edit: impl FnMut(&RelPath, Hash, Option<&RelPath>) -> bool,
    ) -> Vec<RelPath> {
        let [mut copies, mut contents, mut names] =
            [(); 3].map(|()| BTreeMap::<Hash, usize>::new());
        vanished.values().for_each(|hash| *copies.entry(*hash).or_default() += 1);
        let spare = self.spare.iter().map(|(hash, path)| (Hash::of(path.name()), Some(*hash)));
        for (name, content) in spare.chain(self.unfollowed.iter().map(|it| (it.0, it.1))) {
            content.iter().for_each(|hash| *contents.entry(*hash).or_default() += 1);
            *names.entry(name).or_default() += 1;
        }
        let mut namesakes: BTreeMap<_, _> =
            vanished.keys().map(|path| (path.name(), None)).collect();
        for (path, row) in paths.below(&RelPath::root()) {
            let Some(present) = [row.local.content(), row.remote.content()][side as usize] else {
                continue;
            };
            if let Some(namesake) = namesakes.get_mut(path.name())
                && !vanished.contains_key(path)
            {
                *namesake = Some(path);
            }
            if copies.get(&present.hash) == Some(&1) {
                contents.insert(present.hash, 1);
            }
        }
        let take =
            |spare: Option<&mut usize>| spare.filter(|it| **it > 0).map(|it| *it -= 1).is_some();
        let mut is_explained = |path: &RelPath, hash: &Hash| {
            take(contents.get_mut(hash))
                || take(names.get_mut(&Hash::of(path.name())))
                || is_edit(path, *hash, namesakes.remove(path.name()).flatten())
        };
        let lost = vanished.iter().filter(|(path, hash)| !is_explained(path, hash));
        lost.map(|(path, _)| path.clone()).collect()
    }
}
