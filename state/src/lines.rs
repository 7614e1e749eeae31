//! Logs of JSON, one record a line. A line that a crash or a full disk has torn is passed over, and
//! spoils no other.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    marker::PhantomData,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::files::if_present;

/// One file of records of type `T`, which only its owner may read. Every call blocks.
pub struct Log<T> {
    path: PathBuf,
    /// Open from the first append.
    file: Option<File>,
    record: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> Log<T> {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, record: PhantomData }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Oldest first; none, if there is no file.
    pub fn read(&self) -> io::Result<Vec<T>> {
        Ok(decode(&if_present(fs::read(&self.path))?.unwrap_or_default()).collect())
    }

    /// One `write`, which outlives the process but is not flushed. Returns its length.
    pub fn append(&mut self, records: &[T]) -> io::Result<u64> {
        let mut text = Vec::with_capacity(512);
        encode(&mut text, records)?;
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(options().append(true).open(&self.path)?),
        };
        file.write_all(&text).map(|()| text.len() as u64)
    }

    /// Has all that was appended outlive a power cut.
    pub fn flush(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), File::sync_data)
    }

    /// After a crash or a power cut, the file has either these records or its old ones.
    pub fn replace(&mut self, records: &[T]) -> io::Result<()> {
        let new = self.path.with_added_extension("new");
        let file = options().write(true).truncate(true).open(&new)?;
        encode(BufWriter::new(&file), records)?;
        if !records.is_empty() {
            file.sync_data()?;
        }
        self.file = None;
        fs::rename(new, &self.path)
    }
}

fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.create(true).mode(0o600);
    options
}

/// Each record opens and ends its own line, so nothing that is torn before or after it spoils it.
pub fn encode(mut to: impl Write, records: impl IntoIterator<Item: Serialize>) -> io::Result<()> {
    for record in records {
        to.write_all(b"\n")?;
        serde_json::to_writer(&mut to, &record)?;
        to.write_all(b"\n")?;
    }
    to.flush()
}

pub fn decode<T: DeserializeOwned>(text: &[u8]) -> impl DoubleEndedIterator<Item = T> {
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    lines.filter_map(|line| serde_json::from_slice(line).ok())
}

/// The files of `folder` whose names are `prefix` and a number, by that number.
pub fn numbered(folder: &Path, prefix: &str) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse().ok());
        files.extend(number.map(|number| (number, entry.path())));
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_record_spoils_no_other_and_appends_follow_a_replacement() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log::<[u8; 1]>::new(folder.path().join("log"));
        assert!(log.read().unwrap().is_empty());
        fs::write(log.path(), "[1]\n[2").unwrap();
        log.append(&[[3], [4]]).unwrap();
        assert_eq!(log.read().unwrap(), [[1], [3], [4]]);
        log.replace(&[[5]]).unwrap();
        log.append(&[[6]]).unwrap();
        assert_eq!(log.read().unwrap(), [[5], [6]]);
    }
}
