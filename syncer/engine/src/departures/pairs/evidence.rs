//! Looser signs that a file was renamed. They pair nothing, and only keep it from counting as deleted.

use std::{collections::BTreeMap, time::Instant};

use relayfile_state::{Hash, RelPath, row::Content};

use super::Pairs;
use crate::{departures::Side, paths::Paths};

/// So that events about what nobody has looked at cost no more than a little memory.
const MAX_UNFOLLOWED: usize = 8192;

impl Pairs {
    /// `name` is the hash of the last part of its path.
    pub fn add_unfollowed(&mut self, name: Hash, content: Option<Hash>, now: Instant) {
        self.unfollowed.truncate(MAX_UNFOLLOWED - 1);
        self.unfollowed.push_front((name, content, now));
    }

    /// Which of the files that have `left` have not reappeared in any form: edited, as one of several
    /// with the same bytes, under their own name in another directory, or in an earlier run.
    pub fn unexplained(
        &self,
        side: Side,
        left: &BTreeMap<RelPath, Hash>,
        paths: &Paths,
        resembles: &mut dyn FnMut(&RelPath, Hash, &RelPath) -> bool,
    ) -> Vec<RelPath> {
        let mut copies = BTreeMap::<Hash, usize>::new();
        left.values().for_each(|hash| *copies.entry(*hash).or_default() += 1);
        let [mut contents, mut names] = [(); 2].map(|()| BTreeMap::<Hash, usize>::new());
        for (name, content, _) in &self.unfollowed {
            content.iter().for_each(|hash| *contents.entry(*hash).or_default() += 1);
            *names.entry(*name).or_default() += 1;
        }
        for (path, arrival) in self.arrivals.iter().filter(|(path, it)| match &it.old_name {
            Some(old) => !self.is_exact(old),
            None => self.single_arrivals.has(it.identity.by_content(), path),
        }) {
            *contents.entry(arrival.identity.content.hash).or_default() += 1;
            *names.entry(Hash::of(path.name())).or_default() += 1;
        }
        let mut namesakes: BTreeMap<_, _> = left.keys().map(|path| (path.name(), None)).collect();
        for (path, row) in paths.below(&RelPath::root()) {
            let present = [row.local.content(), row.remote.content()][side as usize];
            if let Some(namesake) = namesakes.get_mut(path.name())
                && present.is_some()
                && !left.contains_key(path)
            {
                *namesake = Some(path);
            }
            if let Some(Content { hash, .. }) =
                present.filter(|it| copies.get(&it.hash) == Some(&1))
            {
                contents.insert(hash, 1);
            }
        }
        let take =
            |spare: Option<&mut usize>| spare.filter(|it| **it > 0).map(|it| *it -= 1).is_some();
        let mut is_explained = |path: &RelPath, hash: &Hash| {
            self.is_exact(path)
                || take(contents.get_mut(hash))
                || take(names.get_mut(&Hash::of(path.name())))
                || self.new_name(path).is_some_and(|new| resembles(path, *hash, new))
                || namesakes
                    .remove(path.name())
                    .flatten()
                    .is_some_and(|new| resembles(path, *hash, new))
        };
        left.iter()
            .filter(|(path, hash)| !is_explained(path, hash))
            .map(|(path, _)| path.clone())
            .collect()
    }
}
