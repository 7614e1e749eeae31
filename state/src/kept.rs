//! The paths that a mirror has kept local, and those that were released there.
//!
//! One JSON array a line, `["out","git"]`, of which the last for a path counts; `null` forgets it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::RelPath;

/// It carries the format's version.
const FILE_NAME: &str = "kept-v1.jsonl";

/// In rising order of strength.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mark {
    /// Kept by one of git's rules, which git's tracking the path overrules.
    #[serde(rename = "git")]
    ByGit,
    /// An older clone has it, and the workspace does not.
    #[serde(rename = "deleted")]
    Deleted,
    /// Kept until it is released.
    #[serde(rename = "own")]
    ByOwnRule,
    #[serde(rename = "released")]
    Released,
}

pub type Marks = BTreeMap<RelPath, Mark>;

pub struct MarkLog {
    path: PathBuf,
    file: Option<File>,
    /// Lines that a full disk has refused, to go with the next.
    unwritten: Vec<u8>,
    is_flushed: bool,
}

impl MarkLog {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(FILE_NAME), file: None, unwritten: Vec::new(), is_flushed: true }
    }

    /// Nothing, for a mirror that has no such file yet.
    pub fn read(&self) -> io::Result<Option<Marks>> {
        let stored = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            stored => stored?,
        };
        let mut marks = Marks::new();
        // A crash or a full disk can cut a line short.
        let lines = stored.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice);
        for (path, mark) in lines {
            match mark {
                Some(mark) => marks.insert(path, mark),
                None => marks.remove(&path),
            };
        }
        Ok(Some(marks))
    }

    /// Makes the file, whole or not at all.
    pub fn create(&mut self, marks: &Marks) -> io::Result<()> {
        let (new, mut text) = (self.path.with_extension("new"), Vec::new());
        marks.iter().try_for_each(|(path, mark)| add_line(&mut text, path, Some(*mark)))?;
        let mut file = File::create(&new)?;
        if !text.is_empty() {
            file.write_all(&text).and_then(|()| file.sync_data())?;
        }
        fs::rename(new, &self.path)
    }

    /// They outlive the process once this has succeeded, now or in a later call.
    pub fn append(&mut self, changes: &[(RelPath, Option<Mark>)]) -> io::Result<()> {
        changes.iter().try_for_each(|(path, mark)| add_line(&mut self.unwritten, path, *mark))?;
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(File::options().append(true).create(true).open(&self.path)?),
        };
        self.is_flushed = false;
        file.write_all(&self.unwritten).map(|()| self.unwritten.clear())
    }

    /// Has every change outlive a power cut.
    pub fn flush(&mut self) -> io::Result<()> {
        self.append(&[])?;
        self.file.iter().filter(|_| !self.is_flushed).try_for_each(File::sync_data)?;
        self.is_flushed = true;
        Ok(())
    }
}

/// Its line break comes first, so that it ends a line that was cut short.
fn add_line(text: &mut Vec<u8>, path: &RelPath, mark: Option<Mark>) -> io::Result<()> {
    text.push(b'\n');
    Ok(serde_json::to_writer(text, &(path, mark))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_outlasts_a_line_that_was_cut_short() {
        let folder = tempfile::tempdir().unwrap();
        let sample = r#"
["out","git"]
["old","own"]
[".env","released"]
["old",null]
["cu"#;
        fs::write(folder.path().join("kept-v1.jsonl"), sample).unwrap();
        let path = |text| RelPath::new(text).unwrap();
        let mut kept = MarkLog::new(folder.path());
        kept.append(&[(path("a/b"), Some(Mark::ByOwnRule))]).unwrap();
        let expected = [(".env", Mark::Released), ("a/b", Mark::ByOwnRule), ("out", Mark::ByGit)];
        assert_eq!(kept.read().unwrap(), Some(expected.map(|(it, mark)| (path(it), mark)).into()));
    }
}
