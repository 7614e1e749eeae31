//! Work that is too slow for the engine's thread: hashing, writing and merging large files.
//!
//! A chore is a value. Whoever drives the engine runs it elsewhere and hands the result back. The
//! path is then considered again, and the step that asked for the chore finds its result here.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    task::Poll,
};

use bytes::Bytes;
use relayfile_state::{Hash, RelPath, row::Stamp};

use super::{
    clock::{Clock, Tick},
    schedule::agenda::{Agenda, Queue},
};
use crate::{
    local::Semblance,
    local::{Disk, NewFile, NewMode, Reading},
    merge::{merge, merge_kin},
};

/// Comparing lines costs about this many times as much a byte as hashing does.
const MERGE_COST: u64 = 16;

#[derive(Debug)]
pub struct Chore(Task);

#[derive(Debug)]
enum Task {
    Read(String),
    Put(Put),
    Merge(RelPath, Texts),
}

/// The result of a [`Chore`].
#[derive(Debug)]
pub struct Done(Outcome);

#[derive(Debug)]
enum Outcome {
    Read(String, io::Result<Reading>),
    Put(RelPath, io::Result<Option<Stamp>>),
    Merge(RelPath, Texts, Option<Vec<u8>>),
}

/// What can go on, now that a chore is done.
pub enum Finished {
    Read(String),
    Put(RelPath, io::Result<Option<Stamp>>),
    /// With the remote text, which need not be fetched again.
    Merge(RelPath, Hash, Bytes),
}

/// A file to put at a path. Whatever is there moves to `aside`; without one, the path must be free.
#[derive(Debug)]
pub struct Put {
    pub path: RelPath,
    pub bytes: Bytes,
    pub symlink: bool,
    pub mode: NewMode,
    pub aside: Option<String>,
    /// How it looked as a gap, if it is lazy.
    pub look: Option<Semblance>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Texts {
    pub base: Bytes,
    pub local: Bytes,
    pub remote: Bytes,
    pub is_on_branch: bool,
}

/// A file as it was read.
#[derive(Debug, Clone)]
pub struct Read {
    pub reading: Reading,
    pub began: Tick,
    /// Whether the file has been written to since the reading began.
    pub outdated: bool,
}

impl Chore {
    pub fn run(self, disk: &mut dyn Disk) -> Done {
        Done(match self.0 {
            Task::Read(file) => {
                let reading = disk.read(&file);
                Outcome::Read(file, reading)
            }
            Task::Put(put) => {
                let stamp = put.run(disk);
                Outcome::Put(put.path, stamp)
            }
            Task::Merge(path, texts) => {
                let merged = texts.merge();
                Outcome::Merge(path, texts, merged)
            }
        })
    }
}

impl Put {
    pub fn run(&self, disk: &mut dyn Disk) -> io::Result<Option<Stamp>> {
        let file = NewFile { bytes: &self.bytes, symlink: self.symlink, mode: self.mode };
        match (&self.aside, &self.look) {
            (Some(aside), _) => disk.exchange(self.path.as_str(), &file, aside),
            (None, Some(look)) => disk.recreate(self.path.as_str(), &file, look),
            (None, None) => disk.create(self.path.as_str(), &file),
        }
    }
}

impl Texts {
    pub fn merge(&self) -> Option<Vec<u8>> {
        let merge = if self.is_on_branch { merge_kin } else { merge };
        merge(&self.base, &self.local, &self.remote)
    }
}

#[derive(Debug, Default)]
pub struct Chores {
    /// Without it, everything is done at once, on the engine's thread.
    min_bytes: Option<u64>,
    queue: Vec<Chore>,
    /// By file: its stamp and the tick when the read was asked for.
    reading: BTreeMap<String, (Stamp, Tick)>,
    merging: BTreeSet<RelPath>,
    /// Results last only until [`Self::end_turn`], so that none outlives the file that it describes.
    read: BTreeMap<String, (Stamp, Tick, io::Result<Reading>)>,
    merged: BTreeMap<RelPath, (Texts, Option<Vec<u8>>)>,
}

impl Chores {
    pub fn delegate(&mut self, min_bytes: u64) {
        self.min_bytes = Some(min_bytes);
    }

    pub fn take(&mut self) -> Vec<Chore> {
        std::mem::take(&mut self.queue)
    }

    pub fn is_busy_with(&self, path: &RelPath) -> bool {
        self.reading.contains_key(path.as_str()) || self.merging.contains(path)
    }

    /// The process is ending, and will wait for no new chore.
    pub fn stop_delegating(&mut self) {
        self.min_bytes = None;
    }

    pub fn is_large(&self, bytes: u64) -> bool {
        self.min_bytes.is_some_and(|min| bytes >= min)
    }

    /// Reads a file that has `stamp` now.
    pub fn read(
        &mut self,
        disk: &mut dyn Disk,
        clock: &mut Clock,
        file: &str,
        stamp: Stamp,
    ) -> Poll<io::Result<Read>> {
        if !self.is_large(stamp.size) {
            let began = clock.tick();
            return Poll::Ready(disk.read(file).map(|reading| Read {
                reading,
                began,
                outdated: false,
            }));
        }
        match self.read.remove(file) {
            Some((then, began, Ok(reading))) if then.inode == stamp.inode => {
                self.read.insert(file.into(), (then, began, Ok(reading.clone())));
                let outdated = then != stamp;
                let stamp = reading.stamp.filter(|_| !outdated);
                Poll::Ready(Ok(Read { reading: Reading { stamp, ..reading }, began, outdated }))
            }
            Some((then, _, Err(error))) if then == stamp => Poll::Ready(Err(error)),
            _ => {
                self.read_again(clock, file, stamp);
                Poll::Pending
            }
        }
    }

    /// The file has left its name. If it comes back, it may have been edited under another.
    pub fn forget(&mut self, file: &str) {
        self.read.remove(file);
    }

    /// For a caller that has no use for an outdated reading.
    pub fn read_again(&mut self, clock: &mut Clock, file: &str, stamp: Stamp) {
        self.read.remove(file);
        if !self.reading.contains_key(file) {
            self.reading.insert(file.into(), (stamp, clock.tick()));
            self.queue.push(Chore(Task::Read(file.into())));
        }
    }

    pub fn put(&mut self, disk: &mut dyn Disk, put: Put) -> Poll<io::Result<Option<Stamp>>> {
        if !self.is_large(put.bytes.len() as u64) {
            return Poll::Ready(put.run(disk));
        }
        self.queue.push(Chore(Task::Put(put)));
        Poll::Pending
    }

    pub fn merge(&mut self, path: &RelPath, texts: Texts) -> Poll<Option<Vec<u8>>> {
        let size = texts.local.len().max(texts.remote.len()) as u64;
        match self.merged.remove(path) {
            Some((asked, merged)) if asked == texts => Poll::Ready(merged),
            None if self.is_large(size * MERGE_COST) => {
                if self.merging.insert(path.clone()) {
                    self.queue.push(Chore(Task::Merge(path.clone(), texts)));
                }
                Poll::Pending
            }
            // A log that is appended to faster than a chore comes back would never be merged.
            _ => Poll::Ready(texts.merge()),
        }
    }

    pub fn finish(&mut self, done: Done) -> Finished {
        match done.0 {
            Outcome::Read(file, reading) => {
                if let Some((stamp, began)) = self.reading.remove(&file) {
                    self.read.insert(file.clone(), (stamp, began, reading));
                }
                Finished::Read(file)
            }
            Outcome::Put(path, stamp) => Finished::Put(path, stamp),
            Outcome::Merge(path, texts, merged) => {
                let remote = texts.remote.clone();
                self.merging.remove(&path);
                self.merged.insert(path.clone(), (texts, merged));
                Finished::Merge(path, Hash::of(&remote), remote)
            }
        }
    }

    /// A path that waits for the service keeps its results. Were they made again once it has answered,
    /// the answer would be too old by then to act on. So does a queued upload that takes no memory.
    pub fn end_turn(&mut self, agenda: &Agenda) {
        self.read.retain(|file, (.., reading)| {
            let (Ok(path), Ok(reading)) = (RelPath::new(file), reading) else { return false };
            let is_queued = agenda.queue(Queue::Upload).contains(&path);
            agenda.awaits_service(&path) || (is_queued && reading.body.held().is_none())
        });
        self.merged.retain(|path, _| agenda.awaits_service(path));
    }
}
