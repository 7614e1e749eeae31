//! A departed file's twins: other files with its bytes, which make its pair uncertain or may be its new name.

use std::collections::BTreeMap;

use relayfile_state::{RelPath, row::Remote};

use super::{Departed, Identity, Pairs};
use crate::{clock::LOADED, local::Node, paths::Paths};

impl Pairs {
    /// The two have one inode, or content that is not empty and that no other file has.
    pub fn certain_new_name(&self, old: &RelPath) -> Option<&RelPath> {
        let is_certain =
            |it: &&Departed| !it.is_guess && (it.same_inode || it.has_twin == Some(false));
        self.departed.get(old).filter(is_certain)?.new_name.as_ref()
    }

    /// Whether it has a new name that may be certain, once other files with its bytes are looked for.
    pub fn is_unexamined(&self, old: &RelPath) -> bool {
        let departed = self.departed.get(old).filter(|it| it.new_name.is_some());
        departed.is_some_and(|it| !it.same_inode && it.has_twin.is_none())
    }

    pub fn has_looked_for_twins(&self, old: &RelPath) -> bool {
        self.departed.get(old).is_some_and(|it| it.has_twin.is_some())
    }

    /// Takes one pass over the rows for them all. One that has a twin and no new name may have been
    /// renamed onto the twin, and so is paired with it. Returns such twins.
    pub fn look_for_twins(&mut self, departures: &[&RelPath], paths: &Paths) -> Vec<RelPath> {
        let hash_of = |path: &RelPath| Some(paths.row(path).base?.hash);
        let mut holders: BTreeMap<_, _> =
            departures.iter().filter_map(|old| Some((hash_of(old)?, Vec::new()))).collect();
        let rows = (!holders.is_empty()).then(|| paths.below(&RelPath::root()));
        for (path, row) in rows.into_iter().flatten() {
            for content in row.trees().into_iter().flatten() {
                let found =
                    holders.get_mut(&content.hash).filter(|it| it.len() < 3 && !it.contains(&path));
                found.into_iter().for_each(|found| found.push(path));
            }
        }
        let mut guesses = Vec::new();
        for old in departures {
            let Some(departed) = self.departed.get_mut(*old) else { continue };
            let found = hash_of(old).and_then(|hash| holders.get(&hash)).into_iter().flatten();
            let twins: Vec<_> = found
                .copied()
                .filter(|it| it != old && Some(*it) != departed.new_name.as_ref())
                .collect();
            // A twin that a peer has deleted is brought back only if that peer may have renamed it to here.
            let (inode, sight) = (departed.identity.inode, paths.sight(old));
            let is_contested = sight.outdates_write
                || sight.reply_lost > LOADED
                || paths.case(old, Node::Absent).is_claimed();
            let is_on_disk = |twin: &&RelPath| {
                paths.row(twin).local.content().map(|it| it.hash) == hash_of(old)
                    && inode.is_none_or(|it| paths.sight(twin).inode() == Some(it))
                    && (is_contested
                        || paths.row(twin).remote != Remote::Absent
                        || paths.row(twin).unvouched)
            };
            departed.has_twin = Some(!twins.is_empty());
            let is_single = departed.new_name.is_none();
            let new = twins
                .into_iter()
                .filter(is_on_disk)
                .find(|it| is_single && self.old_name(it).is_none());
            if let Some((new, content)) =
                new.and_then(|it| Some((it, paths.row(it).local.content()?)))
            {
                let file = Identity { inode: paths.sight(new).inode(), content };
                self.add_arrival(new, file, None, |other| other == *old);
                self.departed.entry((*old).clone()).and_modify(|it| it.is_guess = true);
                guesses.push(new.clone());
            }
        }
        guesses
    }
}
