//! The paths that a mirror has kept local, and those that were released there.
//!
//! One JSON array a line, `["out","git"]`, of which the last for a path counts; `null` forgets it.

use std::{collections::BTreeMap, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::{RelPath, lines::Log};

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

type Change = (RelPath, Option<Mark>);

pub struct MarkLog {
    log: Log<Change>,
    /// Those that a full disk has refused, to go with the next.
    unwritten: Vec<Change>,
    is_flushed: bool,
}

impl MarkLog {
    pub fn new(folder: &Path) -> Self {
        Self { log: Log::new(folder.join(FILE_NAME)), unwritten: Vec::new(), is_flushed: true }
    }

    /// Nothing, for a mirror that has no such file yet.
    pub fn read(&self) -> io::Result<Option<Marks>> {
        if !self.log.path().try_exists()? {
            return Ok(None);
        }
        let mut marks = Marks::new();
        for (path, mark) in self.log.read()? {
            match mark {
                Some(mark) => marks.insert(path, mark),
                None => marks.remove(&path),
            };
        }
        Ok(Some(marks))
    }

    /// Makes the file, whole or not at all.
    pub fn create(&mut self, marks: &Marks) -> io::Result<()> {
        self.log
            .replace(&Vec::from_iter(marks.iter().map(|(path, mark)| (path.clone(), Some(*mark)))))
    }

    /// They outlive the process once this has succeeded, now or in a later call.
    pub fn append(&mut self, changes: &[Change]) -> io::Result<()> {
        self.unwritten.extend_from_slice(changes);
        if self.unwritten.is_empty() {
            return Ok(());
        }
        self.is_flushed = false;
        self.log.append(&self.unwritten).map(|_| self.unwritten.clear())
    }

    /// Has every change outlive a power cut.
    pub fn flush(&mut self) -> io::Result<()> {
        self.append(&[])?;
        if !self.is_flushed {
            self.log.flush()?;
        }
        self.is_flushed = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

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
