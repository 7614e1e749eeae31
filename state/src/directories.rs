//! The directories that a local user made, which a peer's deletes leave in place.
//!
//! One JSON array a line, `["outbox",true]`, of which the last for a path counts. Lines are appended
//! and never flushed, and the file is rewritten at each start.

use std::{collections::BTreeMap, io, path::Path};

use crate::{RelPath, lines::Log};

/// It carries the format's version.
const FILE_NAME: &str = "directories-v1.jsonl";

pub struct Directories(Log<(RelPath, bool)>);

impl Directories {
    pub fn new(folder: &Path) -> Self {
        Self(Log::new(folder.join(FILE_NAME)))
    }

    pub fn load(&mut self) -> io::Result<Vec<RelPath>> {
        let stored = self.0.read()?;
        let count = stored.len();
        let mut latest = BTreeMap::new();
        latest.extend(stored);
        let compact: Vec<_> = latest.into_iter().filter(|(_, is_users)| *is_users).collect();
        if compact.len() < count {
            self.0.replace(&compact)?;
        }
        Ok(compact.into_iter().map(|(dir, _)| dir).collect())
    }

    pub fn append(&mut self, dir: &RelPath, is_users: bool) -> io::Result<()> {
        self.0.append(&[(dir.clone(), is_users)]).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn version_1_opens_and_outlasts_a_line_that_was_cut_short() {
        let folder = tempfile::tempdir().unwrap();
        let sample = "[\"outbox\",true]\n[\"old\",true]\n[\"old\",false]\n[\"cu";
        fs::write(folder.path().join("directories-v1.jsonl"), sample).unwrap();
        let path = |text| RelPath::new(text).unwrap();
        let mut directories = Directories::new(folder.path());
        assert_eq!(directories.load().unwrap(), [path("outbox")]);
        directories.append(&path("a/b"), true).unwrap();
        assert_eq!(Directories::new(folder.path()).load().unwrap(), [path("a/b"), path("outbox")]);
    }
}
