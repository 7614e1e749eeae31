//! Turns what the engine sees and does into history, on the engine's thread: each entry is written
//! before the engine can commit the step that it describes.
//!
//! A save has two entries: one when the disk is seen to have it, for `restore`, and one when the service
//! has stored it, for `log`. A peer's change has one for both.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    changes::{Change, Entry, Origin, Verb},
    row::Content,
    store::Edit,
};

use crate::{
    engine::{Agreed, Passage, Shown},
    scope::Scope,
};

/// As many as the largest rename that is likely to be under way.
const MAX_NEW_NAMES: usize = 50_000;
/// A file that was written just before a start can be dated this long after it.
const START_MARGIN: SignedDuration = SignedDuration::from_millis(10);

/// Where history is kept, and what it needs to know of the mirror.
pub trait Archive {
    fn now(&self) -> Timestamp;

    /// No earlier than when the path last changed on disk.
    fn changed_at(&self, path: &RelPath, is_new: bool) -> Timestamp;

    fn append(&mut self, entry: Entry);

    /// The entries since `time`, after the last ones before it, which a crash may have kept from the index.
    fn since(&self, time: Timestamp) -> Vec<Entry>;

    /// The newest entries, as many as a start can read without being slowed.
    fn latest(&self) -> Vec<Entry>;

    /// A peer's change must show in a FUSE mount before a reader can hear of it.
    fn announce(&self, path: &RelPath, change: Verb);

    fn has_room_for(&self, size: u64) -> bool;

    fn keep(&mut self, path: &RelPath, old: Content, bytes: &[u8]);

    /// Has the service's version fetched before the write that is about to be made.
    fn keep_remote(&mut self, path: &RelPath, remote_path: String, old: Content, size: u64);

    fn edit(&mut self, edit: Edit);
}

pub struct Recorder {
    archive: Box<dyn Archive>,
    scope: Scope,
    /// When the directory first became a mirror, and when this run started.
    born: Timestamp,
    started: Timestamp,
    is_bootstrapped: bool,
    /// The files that an event has called new, and that are yet to arrive.
    created: HashSet<RelPath>,
    /// The content of the files that this run created on the service, and has not changed since.
    new_names: HashSet<Hash>,
    /// The earlier run's last change of each path, once one is needed.
    inherited: Option<HashMap<RelPath, Change>>,
    /// The paths that recent entries call gone, once a first fetch needs to know.
    gone: Option<HashSet<RelPath>>,
}

impl Recorder {
    pub fn new(
        archive: Box<dyn Archive>,
        scope: &Scope,
        born: Timestamp,
        is_bootstrapped: bool,
    ) -> Self {
        let (scope, started) = (scope.clone(), archive.now());
        let (created, new_names, inherited, gone) = Default::default();
        Self { archive, scope, born, started, is_bootstrapped, created, new_names, inherited, gone }
    }

    pub fn is_bootstrapped(&self) -> bool {
        self.is_bootstrapped
    }

    /// What the newest entries say that the disk has. Lazy files come and go with no entry, and are left out.
    pub fn last_shown(&self) -> BTreeMap<RelPath, Option<Content>> {
        let entries = self.archive.latest();

        let is_followed = |path| !self.scope.is_lazy(path) && !self.scope.excludes(path);
        let shown = entries.iter().filter(|it| it.made.is_some() && is_followed(&it.path));
        shown.map(|it| (it.path.clone(), it.after)).collect()
    }

    pub fn set_bootstrapped(&mut self, is_bootstrapped: bool) {
        self.is_bootstrapped = is_bootstrapped;
        self.gone.take_if(|_| is_bootstrapped);
    }

    /// `base_text` gives the path's merge base, if that has this hash.
    pub fn witness(
        &mut self,
        path: &RelPath,
        passage: Passage,
        base_text: impl FnOnce(Hash) -> Option<Vec<u8>>,
    ) {
        match passage {
            Passage::Seen(shown) => self.record_seen(path, shown),
            Passage::Vacated(before) => {
                let time = self.archive.now();
                self.append(Entry { made: Some(time), before, ..Entry::blank(path.clone(), time) });
            }
            Passage::Superseded(base) => {
                base_text(base.hash).inspect(|text| self.archive.keep(path, base, text));
            }
            Passage::Mode { hash, mode, agreed } => {
                self.archive.edit(Edit::Mode { path: path.clone(), hash, mode, agreed })
            }
            Passage::Created if self.scope.is_lazy(path) || self.created.len() >= MAX_NEW_NAMES => {
            }
            Passage::Created => drop(self.created.insert(path.clone())),
            Passage::Agreed(agreed) => self.record_agreed(path, agreed),
            Passage::Denied => {
                self.created.remove(path);
                self.archive.edit(Edit::Denied(path.clone()));
            }
        }
    }

    /// Returns whether the history has room for the version that a write is about to destroy.
    pub fn sending(
        &mut self,
        path: &RelPath,
        remote_path: String,
        old: Content,
        size: u64,
        is_delete: bool,
        base_text: impl FnOnce(Hash) -> Option<Vec<u8>>,
    ) -> bool {
        // A delete may be the second half of a rename, which destroys nothing.
        let is_renamed = self.new_names.remove(&old.hash) && is_delete;
        if !self.archive.has_room_for(size) {
            return is_renamed;
        }
        match (size <= MAX_BASE_BYTES as u64).then(|| base_text(old.hash)).flatten() {
            Some(text) => self.archive.keep(path, old, &text),
            None if is_renamed => {}
            None => self.archive.keep_remote(path, remote_path, old, size),
        }
        true
    }

    fn record_seen(&mut self, path: &RelPath, Shown { before, after }: Shown) {
        let (made, time) = (self.archive.changed_at(path, before.is_none()), self.archive.now());
        // What the directory held when it became a mirror is no change of it.
        if before.is_some() || self.is_bootstrapped || made > self.born + START_MARGIN {
            let made = Some(made.min(time));
            self.append(Entry { made, before, after, ..Entry::blank(path.clone(), time) });
        }
    }

    fn record_agreed(&mut self, path: &RelPath, agreed: Agreed) {
        let Agreed { from, before, after, revision, is_recovered, shown } = agreed;
        let is_new = self.created.remove(path) && before.is_none();
        if let Some(replaced) = before {
            self.new_names.remove(&replaced.hash);
        }
        if after.is_none() {
            self.archive.edit(Edit::Deleted(path.clone(), self.archive.now()));
        }
        let verb = Verb::between(before, after);
        // Nor is the first fetch of a file.
        let is_first_fetch = (verb, from) == (Some(Verb::Created), Origin::Remote)
            && (!self.is_bootstrapped || self.scope.is_lazy(path));
        let shown = match shown {
            Some(Shown { before: None, after }) if is_first_fetch => {
                self.is_called_gone(path).then_some(Shown { before: after, after })
            }
            shown => shown,
        };
        let revision = revision.filter(|it| !it.is_empty()).map(String::from);
        let change = verb
            .filter(|_| !is_first_fetch)
            .map(|change| Change {
                change,
                from,
                revision,
                hash: after.map(|it| it.hash),
                branch: None,
            })
            .filter(|change| !(is_recovered && self.was_recorded(path, change)));
        match change.as_ref().map(|it| (it.change, it.hash)) {
            Some((verb, _)) if from == Origin::Remote => self.archive.announce(path, verb),
            Some((Verb::Created, hash)) if self.new_names.len() < MAX_NEW_NAMES => {
                self.new_names.extend(hash);
            }
            None if shown.is_none() => return,
            _ => {}
        }
        let time = self.archive.now();
        let (before, after) = shown.map_or((None, None), |it| (it.before, it.after));
        let (made, path) = (shown.map(|_| time), path.clone());
        self.append(Entry { made, before, after, is_new, change, ..Entry::blank(path, time) });
    }

    fn append(&mut self, entry: Entry) {
        if let Some(gone) = self.gone.as_mut().filter(|_| is_removal(&entry)) {
            gone.insert(entry.path.clone());
        }
        self.archive.append(entry);
    }

    /// A directory is wiped, and its files are fetched anew. The record must then say that they are back.
    fn is_called_gone(&mut self, path: &RelPath) -> bool {
        let gone = self.gone.get_or_insert_with(|| {
            let recent = self.archive.since(self.archive.now()).into_iter();
            recent.filter(is_removal).map(|entry| entry.path).collect()
        });
        gone.remove(path)
    }

    fn was_recorded(&mut self, path: &RelPath, change: &Change) -> bool {
        let inherited = self.inherited.get_or_insert_with(|| {
            let entries = self.archive.since(self.started).into_iter();
            entries.filter_map(|entry| Some((entry.path, entry.change?))).collect()
        });
        inherited
            .remove(path)
            .is_some_and(|it| (it.change, it.hash) == (change.change, change.hash))
    }
}

fn is_removal(entry: &Entry) -> bool {
    entry.made.is_some() && entry.after.is_none()
}
