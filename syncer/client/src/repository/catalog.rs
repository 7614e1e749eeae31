//! Every stored copy of each file in a clone, and which of them is live.
//!
//! The live copy is the one at the head. Without one, and unless the clone is complete, it is the
//! one of the newest import that has not been superseded. A copy is superseded once a newer one has
//! been live, so deleting the newer one deletes the file.

use std::{collections::BTreeMap, ops::Bound};

use relayfile_engine::revision_number;
use relayfile_state::row::{Revision, Version};

use super::{
    manifest::Manifest,
    memory::Memory,
    names::{Contents, Decoded, split_suffix},
};
use crate::{listing::announced, survey::Listing};

const SHADOWED: &str = "another stored name has the same real name, and is the one on disk";

/// Counts reports, so that those which cross a listing can be told from those before it.
pub type Tick = u64;

/// Orders imports: by the number of a revision, and where there is none, by when we heard of it.
type Age = (u64, Tick);

#[derive(Debug, Clone)]
pub struct Copy {
    pub stored: String,
    pub sha: Option<String>,
    pub version: Version,
    state: State,
    seen: Tick,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Present,
    /// `version.revision` is then the delete's, so that a late report of the file is known for old.
    Deleted {
        was_live: bool,
    },
    /// A listing lacked it, or a read missed it. It is not shown, but is the name to ask for again.
    Missing,
}

#[derive(Debug)]
pub struct Catalog {
    contents: Contents,
    manifest: Option<Manifest>,
    /// By real path.
    files: BTreeMap<String, Vec<Copy>>,
    /// By sha, the age of its oldest copy. A later edit does not make an import any newer.
    imports: BTreeMap<String, Age>,
    /// Stored names that are no older version of a file and yet are not shown, with the reason.
    left_out: BTreeMap<String, String>,
    memory: Memory,
    clock: Tick,
}

impl Catalog {
    pub fn new(contents: Contents, memory: Memory) -> Self {
        Self {
            contents,
            manifest: None,
            files: BTreeMap::new(),
            imports: BTreeMap::new(),
            left_out: BTreeMap::new(),
            memory,
            clock: 0,
        }
    }

    pub fn now(&self) -> Tick {
        self.clock
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    pub fn memory(&mut self) -> &mut Memory {
        &mut self.memory
    }

    pub fn left_out(&self) -> &BTreeMap<String, String> {
        &self.left_out
    }

    pub fn knows_import(&self, stored: &str) -> bool {
        split_suffix(stored).is_none_or(|(_, sha)| self.imports.contains_key(sha))
    }

    /// Takes a head without a listing of its files.
    pub fn assume(&mut self, manifest: Option<Manifest>) {
        self.manifest = manifest;
    }

    /// Starts again from a listing that began at `began`, after `manifest` was read.
    pub fn relist(&mut self, manifest: Option<Manifest>, listing: &Listing, began: Tick) {
        let live: Vec<_> = self.below("").map(|(real, it)| (real.clone(), it.clone())).collect();
        let old = std::mem::take(&mut self.files);
        self.manifest = manifest;
        self.imports.clear();
        self.left_out.clear();
        for (stored, version) in listing {
            self.insert(stored, version, State::Present, 0);
        }
        for copy in old.values().flatten().filter(|copy| copy.seen > began) {
            self.insert(&copy.stored, &copy.version, copy.state, copy.seen);
        }
        for (real, copy) in live {
            let copies = self.files.entry(real).or_default();
            if copies.iter().all(|other| other.stored != copy.stored) {
                copies.push(Copy { state: State::Missing, ..copy });
            }
        }
        self.memory.retain(|stored| listing.contains_key(stored));
        let shared = self.files.iter().filter(|(_, copies)| copies.len() > 1);
        for real in shared.map(|(real, _)| real.clone()).collect::<Vec<_>>() {
            self.settle(&real);
        }
        for copy in self.displaced() {
            self.memory.supersede(&copy.stored, &copy.version.revision);
        }
    }

    /// Where a file has become a directory, or the other way round, the copies from before that.
    fn displaced(&self) -> Vec<Copy> {
        let mut displaced = Vec::new();
        for (real, file) in self.below("") {
            for (_, inside) in self.below(&format!("{real}/")) {
                let (old, new) = (self.age(file), self.age(inside));
                let older = (old != new).then_some(if old < new { file } else { inside });
                displaced.extend(older.filter(|copy| !self.is_at_head(copy)).cloned());
            }
        }
        displaced
    }

    /// Returns the real path, if it has one.
    pub fn note_written(&mut self, stored: &str, version: &Version) -> Option<String> {
        self.note(stored, version, State::Present)
    }

    pub fn note_deleted(&mut self, stored: &str, revision: &Revision) -> Option<String> {
        let was_live = self.is_live(stored);
        self.note(stored, &announced(Some(revision.clone()), None), State::Deleted { was_live })
    }

    /// Returns whether the copy was thought to be there.
    pub fn note_missing(&mut self, stored: &str) -> bool {
        let was_present = self.copy(stored).is_some_and(|copy| copy.state == State::Present);
        if was_present {
            self.note(stored, &announced(None, None), State::Missing);
        }
        was_present
    }

    fn note(&mut self, stored: &str, version: &Version, state: State) -> Option<String> {
        self.clock += 1;
        let real = self.insert(stored, version, state, self.clock)?;
        self.settle(&real);
        Some(real)
    }

    fn decode<'a>(&self, stored: &'a str) -> Result<Decoded<'a>, String> {
        self.contents.decode_at(stored, self.manifest.as_ref().map(|it| &*it.head))
    }

    /// Whether the service has shown no file, now or earlier in this run.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.left_out.is_empty()
    }

    /// Reports cross each other, so one that is older than what is known changes nothing.
    fn insert(
        &mut self,
        stored: &str,
        version: &Version,
        state: State,
        seen: Tick,
    ) -> Option<String> {
        let Decoded { real, sha } = match self.decode(stored) {
            Ok(decoded) => decoded,
            Err(reason) => {
                match state {
                    State::Present => self.left_out.insert(stored.into(), reason),
                    _ => self.left_out.remove(stored),
                };
                return None;
            }
        };
        if let Some(sha) = sha.filter(|_| state == State::Present) {
            let age = (revision_number(&version.revision).unwrap_or(0), seen);
            let oldest = self.imports.entry(sha.into()).or_insert(age);
            *oldest = age.min(*oldest);
        }
        let (sha, version) = (sha.map(Into::into), version.clone());
        let report = Copy { stored: stored.into(), sha, version, state, seen };
        let copies = self.files.entry(real.clone()).or_default();
        match copies.iter_mut().find(|copy| copy.stored == stored) {
            Some(known) if report.is_news_after(known) => *known = report,
            Some(_) => {}
            None => copies.push(report),
        }
        Some(real)
    }

    /// Supersedes what the live copy has replaced. An import that the manifest has yet to name is spared.
    fn settle(&mut self, real: &str) {
        let copies = self.files.get(real).cloned().unwrap_or_default();
        for copy in &copies {
            self.left_out.remove(&copy.stored);
        }
        let Some(live) = self.live(real).cloned() else { return };
        let published =
            self.manifest.as_ref().and_then(|it| revision_number(&it.revision)).unwrap_or(0);
        let horizon = self.age(&live).max((published, 0));
        self.memory.restore(&live.stored);
        for copy in copies.iter().filter(|it| it.state == State::Present) {
            if copy.stored != live.stored && self.age(copy) <= horizon {
                self.memory.supersede(&copy.stored, &copy.version.revision);
            }
            if copy.stored != live.stored && (copy.sha.is_none() || copy.sha == live.sha) {
                self.left_out.insert(copy.stored.clone(), SHADOWED.into());
            }
        }
    }

    fn age(&self, copy: &Copy) -> Age {
        let import = copy.sha.as_ref().and_then(|sha| self.imports.get(sha));
        import.copied().unwrap_or((revision_number(&copy.version.revision).unwrap_or(0), copy.seen))
    }

    fn is_at_head(&self, copy: &Copy) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| copy.sha.as_ref() == Some(&manifest.head))
    }

    /// The copies in `state` that a fresh mirror could show.
    fn eligible(&self, real: &str, state: State) -> impl Iterator<Item = &Copy> {
        let copies = self.files.get(real).into_iter().flatten();
        copies.filter(move |copy| copy.state == state && !self.is_ruled_out(copy))
    }

    /// Whether the manifest shows that the copy's import is no part of the head. A legacy one may be
    /// silent about the imports before its head's, but one after that was given up or is not finished.
    fn is_ruled_out(&self, copy: &Copy) -> bool {
        let Some((manifest, sha)) = self.manifest.as_ref().zip(copy.sha.as_ref()) else {
            return false;
        };
        let is_later =
            || self.imports.get(&manifest.head).is_some_and(|head| self.age(copy) > *head);
        *sha != manifest.head && (manifest.complete || (manifest.legacy && is_later()))
    }

    pub fn live(&self, real: &str) -> Option<&Copy> {
        let stands = |copy: &&Copy| {
            self.is_at_head(copy)
                || !self.memory.is_superseded(&copy.stored, &copy.version.revision)
        };
        self.eligible(real, State::Present).filter(stands).max_by_key(|copy| {
            (
                self.is_at_head(copy),
                self.age(copy),
                revision_number(&copy.version.revision),
                &copy.stored,
            )
        })
    }

    pub fn is_live(&self, stored: &str) -> bool {
        let live = self.decode(stored).ok().and_then(|it| self.live(&it.real));
        live.is_some_and(|live| live.stored == stored)
    }

    /// Whether the copy has been deleted, and was the live one until then.
    pub fn was_live(&self, stored: &str) -> bool {
        self.copy(stored).is_some_and(|copy| copy.state == State::Deleted { was_live: true })
    }

    fn copy(&self, stored: &str) -> Option<&Copy> {
        let copies = self.files.get(&self.decode(stored).ok()?.real)?;
        copies.iter().find(|copy| copy.stored == stored)
    }

    /// The copies that would take the live one's place in a fresh mirror.
    pub fn others(&self, real: &str) -> Vec<Copy> {
        let live = self.name(real);
        self.eligible(real, State::Present).filter(|it| it.stored != live).cloned().collect()
    }

    /// The stored name that the service has the file under, if it has it at all.
    pub fn name(&self, real: &str) -> String {
        match self.eligible(real, State::Missing).max_by_key(|copy| copy.seen) {
            Some(missing) if self.live(real).is_none() => missing.stored.clone(),
            _ => self.name_to_create(real),
        }
    }

    /// The live name, where creating is to fail; else a new one at the head.
    pub fn name_to_create(&self, real: &str) -> String {
        let head = self.manifest.as_ref().map(|manifest| manifest.head.as_str());
        self.live(real).map_or_else(|| self.contents.encode(real, head), |it| it.stored.clone())
    }

    /// The live files whose real paths begin with `prefix`, in order.
    pub fn below<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Copy)> {
        let paths = self.files.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        (paths.map(|(real, _)| real).take_while(move |real| real.starts_with(prefix)))
            .filter_map(|real| Some((real, self.live(real)?)))
    }

    /// How many files the service has under `sha`, live or not.
    pub fn files_at(&self, sha: &str) -> u64 {
        let copies = self.files.values().flatten().filter(|copy| copy.state == State::Present);
        let unusable = self.left_out.iter().filter(|(_, reason)| *reason != SHADOWED);
        let names = copies.map(|copy| &copy.stored).chain(unusable.map(|(stored, _)| stored));
        names.filter(|name| split_suffix(name).is_some_and(|(_, at)| at == sha)).count() as u64
    }
}

impl Copy {
    fn is_news_after(&self, known: &Self) -> bool {
        let (revision, known_revision) = (&self.version.revision, &known.version.revision);
        match (self.state, known.state) {
            (State::Deleted { .. }, State::Deleted { .. }) => {
                revision_number(revision) > revision_number(known_revision)
            }
            // A delete may carry the revision of what it removed, and an event leaves details out.
            (State::Present, _) if revision == known_revision && !revision.is_empty() => false,
            _ => revision_number(revision)
                .zip(revision_number(known_revision))
                .is_none_or(|(new, old)| new >= old),
        }
    }
}

#[cfg(test)]
mod tests;
