//! Steps begun since the last commit of the index.
//!
//! A commit costs a flush of the file system, so the index lags. Without these notes a crash would
//! make a file that we had just placed look like an edit, and a write that we had just sent look
//! unsent. They are appended and never flushed: enough to outlive the process, and harmless to lose.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    RelPath,
    index::Snapshot,
    lines::{self, Log},
    row::{Awaited, Content, Intent, Local, Remote, Row, UNKNOWN_REVISION},
};

/// Followed by the generation of the index that the notes come after. It carries the format's version.
const PREFIX: &str = "journal-v2-";
const PREFIX_V1: &str = "journal-v1-";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Note {
    /// A path's whole row as a step began or ended.
    Row {
        path: RelPath,
        row: Box<Row>,
        /// Set where the base is of a file that was written and not flushed. A power cut may have torn that
        /// file, so the note counts only until the machine restarts, or a flush fails.
        unflushed: bool,
    },
    /// The service has started over.
    Reset,
    FlushFailed,
    #[serde(untagged)]
    V1(NoteV1),
}

/// Format 1 had only a row's base and intent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NoteV1 {
    path: RelPath,
    base: Option<Content>,
    intent: Option<Box<Intent>>,
    #[serde(default)]
    unflushed: bool,
}

impl Note {
    pub fn is_unflushed(&self) -> bool {
        matches!(self, Self::Row { unflushed: true, .. } | Self::V1(NoteV1 { unflushed: true, .. }))
    }
}

impl NoteV1 {
    /// The rest of the row is older than the note, so both sides are looked at again.
    fn apply(self, row: &mut Row) {
        let revision = match self.intent.as_deref() {
            Some(Intent::Send(sending)) => sending.revision.clone(),
            _ => None,
        };
        if self.base.is_some() || row.base.is_some() {
            let revision = revision.unwrap_or(UNKNOWN_REVISION.into());
            row.base_revision = self.base.map(|_| revision).unwrap_or_default();
            row.unconfirmed = true;
        }
        if let Local::File { stamp, .. } = &mut row.local {
            *stamp = None;
        }
        row.inode.take_if(|_| matches!(self.intent.as_deref(), Some(Intent::Place { .. })));
        row.unvouched &= row.base == self.base;
        (row.base, row.intent) = (self.base, self.intent);
    }
}

/// Brings the snapshot up to the last note. Returns the paths whose rows the index lacks.
pub fn replay(Snapshot { meta, rows, .. }: &mut Snapshot, notes: Vec<Note>) -> BTreeSet<RelPath> {
    let mut noted = BTreeSet::new();
    if notes.is_empty() {
        return noted;
    }
    let mut by_path = BTreeMap::from_iter(std::mem::take(rows));
    for note in notes {
        match note {
            Note::Row { path, mut row, .. } => {
                let old = by_path.remove(&path).unwrap_or_default();
                // Only a listing that starts over would look at the row again.
                let is_believed = meta.listed || meta.listing.is_some();
                // The cursor is as old as the index, so it has yet to reach a version that came since.
                if is_believed && old.remote.revision() != row.remote.revision() {
                    let may_be_own = old.remote != Remote::Unknown;
                    row.awaited.get_or_insert(if may_be_own {
                        Awaited::Write
                    } else {
                        Awaited::Read
                    });
                }
                row.awaited = row.awaited.or(old.awaited);
                noted.insert(path.clone());
                by_path.insert(path, row);
            }
            Note::Reset => {
                by_path.values_mut().for_each(|row| row.forget_service());
                noted.extend(by_path.keys().cloned());
                (meta.following, meta.cursor, meta.listed, meta.listing) =
                    (false, None, false, None);
            }
            Note::FlushFailed => {}
            Note::V1(note) => {
                noted.insert(note.path.clone());
                let row = by_path.entry(note.path.clone()).or_default();
                note.apply(row);
            }
        }
    }
    *rows = by_path.into_iter().collect();
    noted
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Line {
    Note(Note),
    /// Comes before the notes of each process.
    Header {
        boot: String,
    },
}

/// Nothing, where the kernel does not say; every start then counts as one after a power cut.
fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// A number for the present boot of the machine. Until it ends, no note is lost.
pub fn boot() -> Option<u32> {
    u32::from_str_radix(boot_id()?.get(..8)?, 16).ok()
}

pub struct Journal {
    folder: PathBuf,
    generation: u64,
    /// Once it has its header.
    log: Option<Log<Line>>,
}

impl Journal {
    pub fn new(folder: &Path, generation: u64) -> Self {
        Self { folder: folder.to_owned(), generation, log: None }
    }

    /// Later notes come after the batch of this generation.
    pub fn advance(&mut self, generation: u64) {
        *self = Self::new(&self.folder, generation);
    }

    pub fn append(&mut self, note: &Note) -> io::Result<()> {
        let log = match &mut self.log {
            Some(log) => log,
            empty => {
                let mut log = Log::new(self.folder.join(format!("{PREFIX}{}", self.generation)));
                log.append(&[Line::Header { boot: boot_id().unwrap_or_default() }])?;
                empty.insert(log)
            }
        };
        log.append(&[Line::Note(note.clone())]).map(drop)
    }
}

/// The notes that an index at `generation` does not cover, oldest first, without torn ones.
pub fn read(folder: &Path, generation: u64) -> io::Result<Vec<Note>> {
    let (mut notes, boot, mut same_boot) = (Vec::new(), boot_id(), false);
    for (_, file) in files(folder)?.iter().filter(|(after, _)| *after >= generation) {
        for line in Log::new(file.clone()).read()? {
            match line {
                Line::Header { boot: written_in } => same_boot = Some(written_in) == boot,
                Line::Note(Note::FlushFailed) => notes.retain(|note: &Note| !note.is_unflushed()),
                Line::Note(note) => {
                    notes.extend((same_boot || !note.is_unflushed()).then_some(note))
                }
            }
        }
    }
    Ok(notes)
}

/// The newest generation that has notes.
pub fn latest(folder: &Path) -> io::Result<Option<u64>> {
    Ok(files(folder)?.last().map(|(generation, _)| *generation))
}

/// Removes the notes that `covered` accepts the generation of.
pub fn remove(folder: &Path, covered: impl Fn(u64) -> bool) -> io::Result<()> {
    files(folder)?
        .iter()
        .filter(|(after, _)| covered(*after))
        .try_for_each(|(_, file)| fs::remove_file(file))
}

fn files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut files =
        [lines::numbered(folder, PREFIX_V1)?, lines::numbered(folder, PREFIX)?].concat();
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests;
