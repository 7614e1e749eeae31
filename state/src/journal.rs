//! Steps begun since the last commit of the index.
//!
//! A commit costs a flush of the file system, so the index lags. Without these notes a crash would
//! make a file that we had just placed look like an edit, and a write that we had just sent look
//! unsent. They are appended and never flushed: enough to outlive the process, and harmless to lose.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    RelPath,
    row::{Content, Intent},
};

/// Followed by the generation of the index that the notes come after. It carries the format's version.
const PREFIX: &str = "journal-v1-";

/// A path's base as a step began, and the step. A later note replaces an earlier one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub path: RelPath,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Content>,
    pub intent: Option<Box<Intent>>,
    /// Set where `base` is of a file that was written and not flushed. A power cut may have torn that
    /// file, so the note counts only until the machine restarts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unflushed: bool,
}

/// Comes before the notes of each process.
#[derive(Serialize, Deserialize)]
struct Header {
    boot: String,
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
    file: Option<File>,
}

impl Journal {
    pub fn new(folder: &Path, generation: u64) -> Self {
        Self { folder: folder.to_owned(), generation, file: None }
    }

    /// Later notes come after the batch of this generation.
    pub fn advance(&mut self, generation: u64) {
        *self = Self::new(&self.folder, generation);
    }

    pub fn append(&mut self, note: &Note) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => {
                let name = self.folder.join(format!("{PREFIX}{}", self.generation));
                let mut file = File::options().create(true).append(true).open(name)?;
                file.write_all(&line(&Header { boot: boot_id().unwrap_or_default() })?)?;
                empty.insert(file)
            }
        };
        file.write_all(&line(note)?)
    }
}

/// Each record opens its own line, so one torn by a full disk does not spoil the next.
fn line(record: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = Vec::with_capacity(512);
    line.push(b'\n');
    serde_json::to_writer(&mut line, record).map(|()| line)
}

/// The notes that an index at `generation` does not cover, oldest first, without torn ones.
pub fn read(folder: &Path, generation: u64) -> io::Result<Vec<Note>> {
    let (mut notes, boot, mut same_boot) = (Vec::new(), boot_id(), false);
    for (_, file) in files(folder)?.iter().filter(|(after, _)| *after >= generation) {
        for line in BufReader::new(File::open(file)?).split(b'\n') {
            let line = line?;
            if let Ok(note) = serde_json::from_slice::<Note>(&line) {
                notes.extend((same_boot || !note.unflushed).then_some(note));
            } else if let Ok(header) = serde_json::from_slice::<Header>(&line) {
                same_boot = Some(header.boot) == boot;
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
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let generation =
            entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
        files.extend(generation.map(|generation: u64| (generation, entry.path())));
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(name: &str) -> Note {
        let intent = Intent::Place { local: None, base: None, doubt: None };
        Note {
            path: RelPath::new(name).unwrap(),
            base: None,
            intent: Some(Box::new(intent)),
            unflushed: false,
        }
    }

    #[test]
    fn only_notes_after_the_committed_generation_are_replayed() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = Journal::new(folder.path(), 0);
        for (generation, name) in [(8, "covered"), (9, "first"), (10, "second")] {
            journal.advance(generation);
            journal.append(&note(name)).unwrap();
        }
        assert_eq!(read(folder.path(), 9).unwrap(), [note("first"), note("second")]);
        remove(folder.path(), |generation| generation < 10).unwrap();
        assert_eq!(read(folder.path(), 0).unwrap(), [note("second")]);
    }

    #[test]
    fn a_note_of_an_unflushed_file_does_not_outlive_a_restart_of_the_machine() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, unflushed) =
            (Journal::new(folder.path(), 0), Note { unflushed: true, ..note("b") });
        [note("a"), unflushed.clone()].iter().for_each(|note| journal.append(note).unwrap());
        assert_eq!(read(folder.path(), 0).unwrap(), [note("a"), unflushed]);
        let file = folder.path().join("journal-v1-0");
        fs::write(
            &file,
            fs::read_to_string(&file).unwrap().replace("\"boot\":\"", "\"boot\":\"other"),
        )
        .unwrap();
        assert_eq!(read(folder.path(), 0).unwrap(), [note("a")]);
    }

    #[test]
    fn a_journal_of_format_1_opens_and_a_torn_note_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let text = "\n{\"path\":\"a\",\"intent\":{\"place\":{\"local\":null,\"base\":null}}}\n{\"path\":\"to";
        fs::write(folder.path().join("journal-v1-0"), text).unwrap();
        Journal::new(folder.path(), 0).append(&note("b")).unwrap();
        assert_eq!(read(folder.path(), 0).unwrap(), [note("a"), note("b")]);
    }
}
