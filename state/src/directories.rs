//! The directories that a local user made, which a peer's deletes leave in place.
//!
//! One JSON array a line, `["outbox",true]`, of which the last for a path counts. Lines are appended
//! and never flushed, and the file is rewritten at each start.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::RelPath;

/// It carries the format's version.
const FILE_NAME: &str = "directories-v1.jsonl";

pub struct Directories {
    path: PathBuf,
    file: Option<File>,
}

impl Directories {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(FILE_NAME), file: None }
    }

    pub fn load(&mut self) -> io::Result<Vec<RelPath>> {
        let stored = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            stored => stored?,
        };
        let mut dirs = BTreeSet::new();
        // A crash can cut the last line short.
        let entries =
            stored.split(|byte| *byte == b'\n').map_while(|line| serde_json::from_slice(line).ok());
        for (dir, is_users) in entries {
            match is_users {
                true => dirs.insert(dir),
                false => dirs.remove(&dir),
            };
        }
        let compact =
            dirs.iter().map(|dir| line(dir, true)).collect::<io::Result<Vec<_>>>()?.concat();
        if compact != stored {
            let new = self.path.with_extension("new");
            fs::write(&new, compact)?;
            fs::rename(new, &self.path)?;
            self.file = None;
        }
        Ok(dirs.into_iter().collect())
    }

    pub fn append(&mut self, dir: &RelPath, is_users: bool) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(File::options().append(true).create(true).open(&self.path)?),
        };
        file.write_all(&line(dir, is_users)?)
    }
}

fn line(dir: &RelPath, is_users: bool) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&(dir, is_users))?;
    line.push(b'\n');
    Ok(line)
}

#[cfg(test)]
mod tests {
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
