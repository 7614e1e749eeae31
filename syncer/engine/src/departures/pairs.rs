//! Which file that has arrived on one side is which that has left: by inode, and else by content.

mod evidence;
mod twins;

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath, row::Content};

use super::files::{Files, Identity, Key, MAX_ALIKE, Ousted};
use crate::{clock::Tick, paths::Paths, plan::same_bytes};

/// How long a file that needs no more work may still turn out to be a new name.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Arrival {
    identity: Identity,
    /// The tick by which our own write of it was stored.
    stored: Option<Tick>,
    /// A write counts only if its bytes were read after this tick.
    not_before: Tick,
    /// Whether a remote version took its place before it was.
    lost: bool,
    /// Whether it has had an old name, with a base of its own.
    was_renamed: bool,
    /// Set if it then had only its base's bytes: its inode, which any new file may have now.
    freed_inode: Option<u64>,
    settled_at: Option<Instant>,
    old_name: Option<RelPath>,
}

impl Arrival {
    /// A file that was only saved again as it was, and then replaced, is no new name of its twins.
    fn may_be(&self, file: Identity) -> bool {
        self.freed_inode.zip(file.inode).is_none_or(|(own, other)| own == other)
    }
}

#[derive(Debug)]
struct Departed {
    identity: Identity,
    new_name: Option<RelPath>,
    /// Whether the new name has been seen with the very bytes, and with the very inode.
    exact: bool,
    same_inode: bool,
    /// Whether the file that is at the new name now has its own inode, and not only an earlier one.
    inode_matched: bool,
    /// Whether some third file has its bytes, once that has been looked into.
    has_twin: Option<bool>,
    /// Whether it was paired with a file that has its bytes, and was not seen to arrive.
    is_guess: bool,
    lost: bool,
}

#[derive(Debug, Default)]
pub struct Pairs {
    arrivals: BTreeMap<RelPath, Arrival>,
    departed: BTreeMap<RelPath, Departed>,
    single_arrivals: Files,
    single_departures: Files,
    paired_arrivals: Files,
    ousted: Ousted,
    /// Files that have come to lazy or excluded places, newest first: their names, contents and times.
    unfollowed: VecDeque<(Hash, Option<Hash>, Instant)>,
}

impl Pairs {
    pub fn len(&self) -> usize {
        self.arrivals.len() + self.ousted.len() + self.unfollowed.len()
    }

    pub fn new_name(&self, old: &RelPath) -> Option<&RelPath> {
        self.departed.get(old)?.new_name.as_ref()
    }

    pub fn old_name(&self, new: &RelPath) -> Option<&RelPath> {
        self.arrivals.get(new)?.old_name.as_ref()
    }

    pub fn is_exact(&self, old: &RelPath) -> bool {
        self.departed.get(old).is_some_and(|it| it.new_name.is_some() && it.exact)
    }

    pub fn stored_by(&self, new: &RelPath) -> Option<Tick> {
        self.arrivals.get(new)?.stored
    }

    /// Whether the file that left `old` cannot keep its new name, so that it gets this one back.
    pub fn is_lost(&self, old: &RelPath) -> bool {
        self.departed.get(old).is_some_and(|departed| departed.lost)
    }

    /// The old name of the file at `new`, or else one that a file with its content has left.
    pub fn possible_old_name(&self, new: &RelPath) -> Option<&RelPath> {
        let Arrival { old_name, identity, .. } = self.arrivals.get(new)?;
        old_name.as_ref().or_else(|| self.departed_with(identity.content, new))
    }

    /// A name other than `path` that a file with this content has left, for no known one.
    pub fn departed_with(&self, content: Content, path: &RelPath) -> Option<&RelPath> {
        self.single_departures.find(Identity { inode: None, content }.by_content(), path)
    }

    /// Whether the file that left `old` has no new name, and was taken to have other bytes than these.
    pub fn is_single_other_than(&self, old: &RelPath, content: Content) -> bool {
        let single = self.departed.get(old).filter(|it| it.new_name.is_none() && !it.lost);
        single.is_some_and(|it| !it.identity.content.same_bytes(&content))
    }

    pub fn was_renamed_to(&self, new: &RelPath) -> bool {
        self.arrivals.get(new).is_some_and(|arrival| arrival.was_renamed)
    }

    pub fn is_unsent_arrival(&self, path: &RelPath) -> bool {
        self.arrivals.get(path).is_some_and(|arrival| arrival.stored.is_none() && !arrival.lost)
    }

    /// Whether a remote version has taken the place of the file at `new`, before it was stored.
    pub fn was_replaced(&self, new: &RelPath) -> bool {
        self.arrivals.get(new).is_some_and(|arrival| arrival.lost)
    }

    /// After `mv a b; mv b c`, both old names must wait for `c`, which can be paired with only one.
    /// So this finds an unsent arrival that has the `content` of `old`, or an inode that it has had.
    pub fn holder(
        &self,
        old: &RelPath,
        content: Content,
        is_open: impl Fn(&RelPath) -> bool,
    ) -> Option<RelPath> {
        let file = Identity { content, ..self.departed.get(old)?.identity };
        let is_twin = |other: &RelPath| {
            self.departed.get(other).is_some_and(|it| it.identity.content.same_bytes(&content))
        };
        let holds = |path: &&RelPath| {
            self.arrivals.get(*path).is_some_and(|arrival| {
                let is_unsent = arrival.stored.is_none() && (arrival.lost || is_open(path));
                let is_another = file.inode.is_some_and(|it| arrival.identity.inode != Some(it))
                    && arrival.old_name.as_ref().is_some_and(is_twin);
                is_unsent && !is_another && arrival.may_be(file)
            })
        };
        let ousted = self.ousted.from(old).filter(|it| it.is_link() == file.is_link());
        let keys = file.keys().chain(ousted.filter_map(Identity::by_inode));
        // Empty files are too common to be taken for each other.
        let is_alike = |path: &&RelPath| {
            content.hash != Hash::of([])
                || self.arrivals.get(*path).is_some_and(|it| it.identity == file)
        };
        keys.flat_map(|key| self.arrivals_with(key, old)).filter(is_alike).find(holds).cloned()
    }

    fn arrivals_with<'a>(&'a self, key: Key, other: &RelPath) -> impl Iterator<Item = &'a RelPath> {
        let sets = [&self.single_arrivals, &self.paired_arrivals];
        sets.into_iter().flat_map(move |set| set.all(key, other).take(MAX_ALIKE))
    }

    /// Another file has taken the name of this one. Returns where it is now, if it has been seen.
    pub fn oust(&mut self, path: &RelPath, file: Identity, now: Instant) -> Option<RelPath> {
        self.ousted.insert(path, file, now);
        // The newcomer may have the inode of a still earlier file, and is not stored for that.
        self.arrivals.get_mut(path).into_iter().for_each(|arrival| arrival.stored = None);
        self.arrivals_with(file.by_inode()?, path).next().cloned()
    }

    /// Whether a file with these bytes has lately arrived under another name than `path`.
    pub fn has_copy(&self, path: &RelPath, file: Identity) -> bool {
        self.arrivals_with(file.by_content(), path).next().is_some()
    }

    /// The name that the very file at `new` had, and that another file has now.
    pub fn ousted_from(&self, new: &RelPath) -> Option<&RelPath> {
        self.ousted.name_of(self.arrivals.get(new).filter(|it| !it.lost)?.identity, new)
    }

    /// Set if `file` takes the place of another arrival: whether that still had its old name's bytes.
    pub fn would_oust(&self, path: &RelPath, file: Identity) -> Option<bool> {
        let ousted = self.arrivals.get(path).filter(|it| it.identity.inode != file.inode)?;
        let departed = ousted.old_name.as_ref().and_then(|old| self.departed.get(old));
        Some(departed.is_some_and(|it| it.identity.by_content() == ousted.identity.by_content()))
    }

    /// Returns the departures whose pairing has changed. One that `is_ruled` on has had its chance
    /// to be paired by inode, and so is paired by content too.
    pub fn add_arrival(
        &mut self,
        path: &RelPath,
        identity: Identity,
        settled_at: Option<Instant>,
        is_ruled: impl Fn(&RelPath) -> bool,
    ) -> Vec<RelPath> {
        let known = self.arrivals.get(path).map(|it| (it.identity, it.stored, it.not_before));
        // On the service only the first content is any clue, since later ones are edits.
        if known.is_some() && identity.inode.is_none() {
            return Vec::new();
        }
        let was_renamed = self.was_renamed_to(path);
        let former = self.remove_arrival(path);
        let same_file = known.as_ref().is_some_and(|(was, ..)| was.inode == identity.inode);
        let (stored, not_before) =
            known.map_or((None, 0), |(_, stored, not_before)| (stored, not_before));
        let stored = stored.filter(|_| same_file && former.is_some());
        self.arrivals.insert(
            path.clone(),
            Arrival {
                identity,
                stored: None,
                not_before,
                lost: false,
                was_renamed,
                freed_inode: None,
                settled_at,
                old_name: None,
            },
        );
        self.single_arrivals.insert(path, &identity);
        let by_inode = identity.by_inode().and_then(|key| self.single_departures.find(key, path));
        let by_content =
            self.single_departures.find(identity.by_content(), path).filter(|it| is_ruled(it));
        // An editor saves by renaming over the file, which is still the one that was moved there.
        let is_save = known.is_some_and(|(was, ..)| was.is_link() == identity.is_link());
        let old = by_inode.or(former.as_ref().filter(|_| is_save)).or(by_content).cloned();
        old.iter().for_each(|old| self.pair(old, path));
        // What was stored for one old name may lack what was written under another.
        self.arrivals
            .entry(path.clone())
            .and_modify(|it| it.stored = stored.filter(|_| old == former));
        // The file that was here may have gone on to a name that has been seen already.
        former.iter().filter(|it| Some(*it) != old.as_ref()).for_each(|it| self.pair_by_inode(it));
        former.into_iter().chain(old).collect()
    }

    fn remove_arrival(&mut self, path: &RelPath) -> Option<RelPath> {
        let arrival = self.arrivals.remove(path)?;
        self.single_arrivals.remove(path, &arrival.identity);
        self.paired_arrivals.remove(path, &arrival.identity);
        let old = arrival.old_name?;
        let departed = self.departed.get_mut(&old)?;
        departed.new_name = None;
        self.single_departures.insert(&old, &departed.identity);
        Some(old)
    }

    pub fn add_departure(&mut self, path: &RelPath, identity: Identity) {
        let departed = Departed {
            identity,
            new_name: None,
            exact: false,
            same_inode: false,
            inode_matched: false,
            has_twin: None,
            is_guess: false,
            lost: false,
        };
        self.departed.insert(path.clone(), departed);
        // An empty file is given no pair, since a new one may have its inode too. It only waits for a `holder`.
        if identity.content.hash != Hash::of([]) {
            self.single_departures.insert(path, &identity);
            self.pair_by_inode(path);
        }
    }

    /// Returns its new name. That stays taken unless the file `is_back`: else one new file would
    /// explain the deletes of all its twins, one after another.
    pub fn remove_departure(&mut self, path: &RelPath, is_back: bool) -> Option<RelPath> {
        let departed = self.departed.remove(path)?;
        self.single_departures.remove(path, &departed.identity);
        let new = departed.new_name?;
        let arrival = self.arrivals.get_mut(&new)?;
        arrival.old_name = None;
        if is_back || !departed.exact {
            self.paired_arrivals.remove(&new, &arrival.identity);
            self.single_arrivals.insert(&new, &arrival.identity);
        }
        Some(new)
    }

    fn pair_by_inode(&mut self, old: &RelPath) {
        self.pair_by(old, Identity::by_inode);
    }

    pub fn pair_by_any(&mut self, old: &RelPath) {
        self.pair_by_inode(old);
        self.pair_by(old, |identity| Some(identity.by_content()));
    }

    /// After `mv a z; mv b z`, the second file can pass for a save of the first. So one that is still
    /// single takes a new name that has its inode or bytes from one that had others. Returns that other.
    pub fn reclaim(&mut self, old: &RelPath, paths: &Paths) -> Option<RelPath> {
        let identity = self.departed.get(old)?.identity;
        self.single_departures.has(identity.by_content(), old).then_some(())?;
        let (new, rival) = identity.keys().find_map(|key| {
            let new = self.paired_arrivals.find(key, old)?;
            let rival = self.old_name(new)?;
            let departed = self.departed.get(rival)?;
            let is_weaker = match key {
                Key::Inode(..) => !departed.inode_matched,
                Key::Content(..) => departed.identity.by_content() != key,
            };
            is_weaker.then(|| (new.clone(), rival.clone()))
        })?;
        let departed = self.departed.get_mut(&rival)?;
        departed.new_name = None;
        self.single_departures.insert(&rival, &departed.identity);
        self.pair(old, &new);
        let [_, base, local] = paths.row(&new).trees();
        self.arrivals.get_mut(&new)?.stored.take_if(|_| !same_bytes(base, local));
        Some(rival)
    }

    fn pair_by(&mut self, old: &RelPath, key: impl Fn(&Identity) -> Option<Key>) {
        let Some(file) = self.departed.get(old).map(|departed| departed.identity) else { return };
        let key = key(&file).filter(|key| self.single_departures.has(*key, old));
        let fits = |new: &&RelPath| self.arrivals.get(*new).is_some_and(|it| it.may_be(file));
        let find = |key| self.single_arrivals.all(key, old).take(MAX_ALIKE).find(fits);
        if let Some(new) = key.and_then(find).cloned() {
            self.pair(old, &new);
        }
    }

    fn pair(&mut self, old: &RelPath, new: &RelPath) {
        let Some((departed, arrival)) = self.departed.get_mut(old).zip(self.arrivals.get_mut(new))
        else {
            return;
        };
        self.single_departures.remove(old, &departed.identity);
        self.single_arrivals.remove(new, &arrival.identity);
        self.paired_arrivals.insert(new, &arrival.identity);
        departed.exact |= departed.identity.content.same_bytes(&arrival.identity.content);
        departed.same_inode |=
            departed.identity.inode.is_some() && departed.identity.inode == arrival.identity.inode;
        departed.inode_matched = departed.identity.inode == arrival.identity.inode;
        departed.lost |= arrival.lost;
        arrival.was_renamed = true;
        departed.has_twin = None;
        // If the file is renamed once more, it is found by the inode that it has now.
        departed.identity.inode = arrival.identity.inode;
        (departed.new_name, arrival.old_name) = (Some(new.clone()), Some(old.clone()));
    }

    pub fn note_stored(&mut self, path: &RelPath, read_at: Tick, now: Tick) {
        if let Some(arrival) = self.arrivals.get_mut(path).filter(|it| read_at > it.not_before) {
            arrival.stored.get_or_insert(now);
        }
    }

    pub fn require_write(&mut self, path: &RelPath, now: Tick) {
        if let Some(arrival) = self.arrivals.get_mut(path) {
            (arrival.stored, arrival.not_before) = (None, now);
        }
    }

    pub fn has_required_write(&self, path: &RelPath) -> bool {
        self.arrivals.get(path).is_some_and(|arrival| arrival.not_before > 0)
    }

    pub fn note_replaced(&mut self, path: &RelPath) {
        if let Some(arrival) = self.arrivals.get_mut(path).filter(|it| it.stored.is_none()) {
            arrival.lost = true;
            arrival.old_name.clone().into_iter().for_each(|old| self.lose(&old));
        }
    }

    /// The file at `path` had no bytes of its own, so no copy keeps its inode from the next new file.
    pub fn forget_inode(&mut self, path: &RelPath) {
        let Some(arrival) = self.arrivals.get_mut(path).filter(|it| it.old_name.is_none()) else {
            return;
        };
        if let Some(key) = arrival.identity.by_inode() {
            self.single_arrivals.remove_key(path, key);
            self.paired_arrivals.remove_key(path, key);
            arrival.freed_inode = arrival.identity.inode.take();
        }
    }

    pub fn lose(&mut self, old: &RelPath) {
        self.departed.get_mut(old).into_iter().for_each(|departed| departed.lost = true);
    }

    /// The file has gone from its new name. Returns its old ones, which have no new one now.
    pub fn vacate(&mut self, path: &RelPath) -> Vec<RelPath> {
        let Some(arrival) = self.arrivals.get(path).filter(|it| !it.lost) else {
            return Vec::new();
        };
        let key = arrival.identity.by_inode();
        let unpaired = key.into_iter().flat_map(|key| self.single_departures.all(key, path));
        let others: Vec<_> =
            unpaired.take(MAX_ALIKE).chain(self.ousted_from(path)).cloned().collect();
        self.remove_arrival(path).into_iter().chain(others).collect()
    }

    /// A file that we have written is no longer taken for a peer's new name, unless it is one already.
    pub fn forget_single(&mut self, path: &RelPath) {
        if self.old_name(path).is_none() {
            self.remove_arrival(path);
        }
    }

    pub fn forget_stored(&mut self) {
        self.arrivals.values_mut().for_each(|arrival| arrival.stored = None);
    }

    pub fn note_settled(&mut self, path: &RelPath, now: Instant) {
        if let Some(arrival) = self.arrivals.get_mut(path) {
            arrival.settled_at.get_or_insert(now);
        }
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.ousted.forget(|at| now >= at + MEMORY);
        self.unfollowed.retain(|(.., at)| now < *at + MEMORY);
        let is_old = |it: &Arrival| {
            it.old_name.is_none() && it.settled_at.is_some_and(|at| now >= at + MEMORY)
        };
        for (path, arrival) in self.arrivals.extract_if(.., |_, arrival| is_old(arrival)) {
            self.single_arrivals.remove(&path, &arrival.identity);
            self.paired_arrivals.remove(&path, &arrival.identity);
        }
    }
}
