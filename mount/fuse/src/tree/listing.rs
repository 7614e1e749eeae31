//! Reading a directory. Entries go in the order of their cookies, so a reader resumes by name and
//! needs no handle: one that was there throughout is shown exactly once, whatever else changes.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    sync::Arc,
    time::Duration,
};

use fuser::{FileAttr, FileType, INodeNo};
use nix::errno::Errno;
use relayfile_syncer::request::{Gap, listing_position};

use super::{Entry, Tree};
use crate::{
    backing,
    call::{Call, Result},
    nodes::{Name, Reading},
    protocol::ToEngine,
};

pub struct Listed {
    cookie: u64,
    name: OsString,
    /// What to show if the disk lacks the name.
    gap: Option<Gap>,
}

impl Tree {
    /// A reader that has begun shares the newest listing, so a big directory is read from disk once.
    pub fn listing(&self, call: &Call, dir: INodeNo, offset: u64) -> Result<Arc<[Listed]>> {
        let shared = self.reading(dir, |reading| reading.entries.clone())?;
        if let Some(entries) = shared.filter(|_| offset > 0) {
            return Ok(entries);
        }
        self.occupy(call, dir);
        let had_gaps = self.engine.has_gaps();
        // Gaps first: one that is fetched in between is then in both lists, and never in neither.
        let mut names: BTreeMap<_, _> = self
            .gaps(call, dir)?
            .into_iter()
            .map(|gap| (gap.name.clone().into(), Some(gap)))
            .collect();
        let guides = self.guides_in(dir).iter().map(OsString::from);
        for name in self.names_on_disk(dir)?.into_iter().chain(guides) {
            names.entry(name).or_default();
        }
        let mut entries: Vec<_> = names
            .into_iter()
            .map(|(name, gap)| Listed { cookie: listing_position(&name), name, gap })
            .collect();
        entries.sort_unstable_by_key(|entry| entry.cookie);
        if let Some(directory) = self.nodes.lock().directory(dir) {
            directory.times.note_listing(entries.iter().map(|entry| entry.cookie), had_gaps);
        }
        let entries = Arc::from(entries);
        self.reading(dir, |reading| reading.entries = Some(Arc::clone(&entries)))?;
        Ok(entries)
    }

    /// Offers `add` the entries after `offset`, until it says that it is full. `counts` says whether
    /// the kernel takes each for a lookup.
    pub fn show(
        &self,
        dir: INodeNo,
        entries: &[Listed],
        offset: u64,
        counts: bool,
        mut add: impl FnMut(u64, &OsStr, &Entry) -> bool,
    ) -> Result<()> {
        let mut shown = false;
        for (cookie, name, entry) in self.dots(dir) {
            if cookie > offset {
                shown |= !add(cookie, name.as_ref(), &entry);
            }
        }
        for listed in &entries[entries.partition_point(|entry| entry.cookie <= offset)..] {
            let entry = match self.enter_listed(dir, listed) {
                Ok(Some(entry)) => entry,
                Ok(None) => continue,
                // The lookups counted so far must reach the kernel; the next call meets the fault.
                Err(_) if shown => break,
                Err(fault) => return Err(fault),
            };
            let full = add(listed.cookie, &listed.name, &entry);
            if full || !counts {
                self.forget(entry.attr.ino, 1);
            }
            if full {
                return Ok(());
            }
            shown = true;
        }
        if shown { Ok(()) } else { self.finish_reading(dir) }
    }

    pub(super) fn gaps(&self, call: &Call, dir: INodeNo) -> Result<Vec<Gap>> {
        match self.gap_path(&self.path(dir)?) {
            Some(path) => {
                self.fill_repo(call, dir)?;
                call.wait_for(&path, self.engine.ask(ToEngine::Gaps(path.clone())))
            }
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn names_on_disk(&self, dir: INodeNo) -> Result<Vec<OsString>> {
        if self.is_absent_skills_dir(dir)? {
            return Ok(Vec::new());
        }
        let _paths = self.paths.read();
        Ok(backing::names(&self.engine.root, &self.path(dir)?)?)
    }

    /// `.` and `..`, with their cookies. The kernel reads only their numbers and kind.
    fn dots(&self, dir: INodeNo) -> [(u64, &'static str, Entry); 2] {
        let parent = self.nodes.lock().name(dir).map_or(dir, |at| at.parent);
        let entry = |ino| Entry {
            attr: FileAttr { ino, kind: FileType::Directory, ..self.blank_attr() },
            ttl: Duration::ZERO,
        };
        [(1, ".", entry(dir)), (2, "..", entry(parent))]
    }

    fn enter_listed(&self, dir: INodeNo, listed: &Listed) -> Result<Option<Entry>> {
        let at = Name::new(dir, &listed.name);
        let mut gap = listed.gap.clone();
        let mut entered = self.enter(&at, gap.as_ref())?;
        if entered.is_none() {
            gap = self.reading(dir, |reading| reading.evicted.get(&listed.name).cloned())?;
            entered = if gap.is_some() { self.enter(&at, gap.as_ref())? } else { None };
        }
        let Some(entry) = entered else { return self.enter_guide(&at) };
        // The gap may have gone since the engine was asked.
        let doubtful = gap.is_some() && self.reading(dir, |reading| reading.overtaken)?;
        Ok(Some(if doubtful { Entry { ttl: Duration::ZERO, ..entry } } else { entry }))
    }

    /// The kernel caches a listing as it arrives, so an invalidation in the meantime was too early.
    fn finish_reading(&self, dir: INodeNo) -> Result<()> {
        let keep = self.with_node(dir, |node| {
            let reading = node.directory.as_mut().and_then(|directory| directory.reading.take());
            !node.uncached && !reading.is_some_and(|reading| reading.overtaken)
        })?;
        if !keep {
            self.drop_cache(dir);
        }
        Ok(())
    }

    fn reading<T>(&self, dir: INodeNo, action: impl FnOnce(&mut Reading) -> T) -> Result<T> {
        let mut nodes = self.nodes.lock();
        let directory = nodes.directory(dir).ok_or(Errno::ENOTDIR)?;
        Ok(action(directory.reading.get_or_insert_default()))
    }
}
