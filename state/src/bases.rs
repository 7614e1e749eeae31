//! The agreed text of each file, kept so that two edits can be merged.
//!
//! This is a cache: every read is checked against the hash that the index holds, and a missing base
//! only turns a merge into a conflict copy. So it is never flushed, and is replaced when damaged.
//! Files are compressed together in blocks, as most are too small to compress well alone.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, OptionalExtension, params};

use crate::{Hash, RelPath, index};

/// Longer text is not kept, and so not merged.
pub const MAX_BASE_BYTES: usize = 1 << 20;
/// Carries the format's version.
const FILE_NAME: &str = "bases-v1.db";
/// A merge unpacks one block; larger ones compress no better at this level.
const BLOCK_BYTES: usize = 256 << 10;
const LEVEL: i32 = 1;

const SCHEMA: &str = "
    PRAGMA page_size = 32768;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = OFF;
    PRAGMA cache_size = -1024;
    CREATE TABLE IF NOT EXISTS blocks (id INTEGER PRIMARY KEY, packed BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS bases (
        path TEXT PRIMARY KEY, block INTEGER NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS bases_by_block ON bases (block);
    CREATE TRIGGER IF NOT EXISTS drop_unused_block AFTER DELETE ON bases
    WHEN NOT EXISTS (SELECT 1 FROM bases WHERE block = old.block)
    BEGIN DELETE FROM blocks WHERE id = old.block; END;
";

#[derive(Debug, thiserror::Error)]
pub enum BasesError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Bases {
    connection: Connection,
    file: PathBuf,
    compressor: zstd::bulk::Compressor<'static>,
    /// The block being filled, and each path's place in it; nothing, to forget the path.
    block: Vec<u8>,
    members: BTreeMap<RelPath, Option<Range<u32>>>,
    /// The block that was read last, by its id: a mass delete asks for its members in turn.
    unpacked: Option<(i64, Vec<u8>)>,
}

impl Bases {
    pub fn open(folder: &Path) -> Result<Self, BasesError> {
        let file = folder.join(FILE_NAME);
        let connection = match connect(&file) {
            Err(error) if index::is_damage(&error) => start_over(&file)?,
            connected => connected?,
        };
        let compressor = zstd::bulk::Compressor::new(LEVEL)?;
        Ok(Self {
            connection,
            file,
            compressor,
            block: Vec::new(),
            members: BTreeMap::new(),
            unpacked: None,
        })
    }

    /// Replaces the path's base, or forgets it if `bytes` cannot be merged.
    pub fn put(&mut self, path: RelPath, bytes: Option<&[u8]>) -> Result<(), BasesError> {
        let place = bytes.filter(|bytes| is_mergeable(bytes)).map(|bytes| {
            let start = self.block.len() as u32;
            self.block.extend_from_slice(bytes);
            start..self.block.len() as u32
        });
        self.members.insert(path, place);
        if self.block.len() < BLOCK_BYTES { Ok(()) } else { self.healing(Self::write_block) }
    }

    /// Like [`Self::put`], in a block of its own, so that forgetting it frees all that it took.
    pub fn put_apart(&mut self, path: RelPath, bytes: Option<&[u8]>) -> Result<(), BasesError> {
        self.healing(Self::write_block)?;
        self.put(path, bytes)?;
        self.healing(Self::write_block)
    }

    pub fn get(&mut self, path: &RelPath, hash: Hash) -> Result<Option<Vec<u8>>, BasesError> {
        let (block, place) = match self.members.get(path).cloned() {
            Some(None) => return Ok(None),
            Some(Some(place)) => (&self.block[..], place),
            None => {
                let query = "SELECT block, start, end FROM bases WHERE path = ?";
                let place = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get(1)?..row.get(2)?));
                let found = self.connection.query_row(query, [path.as_str()], place).optional()?;
                let Some((id, place)) = found else { return Ok(None) };
                (self.unpack(id)?, place)
            }
        };
        Ok(block
            .get(place.start as usize..place.end as usize)
            .filter(|bytes| Hash::of(bytes) == hash)
            .map(<[u8]>::to_vec))
    }

    fn unpack(&mut self, id: i64) -> Result<&[u8], BasesError> {
        let block = match self.unpacked.take() {
            Some((last, block)) if last == id => block,
            _ => {
                let query = "SELECT packed FROM blocks WHERE id = ?";
                let packed: Vec<u8> = self.connection.query_row(query, [id], |row| row.get(0))?;
                zstd::bulk::decompress(&packed, BLOCK_BYTES + MAX_BASE_BYTES)?
            }
        };
        Ok(&self.unpacked.insert((id, block)).1)
    }

    /// Makes everything put so far outlive the process.
    pub fn commit(&mut self) -> Result<(), BasesError> {
        self.healing(|bases| {
            bases.write_block()?;
            if !bases.connection.is_autocommit() {
                bases.connection.execute_batch("COMMIT")?;
            }
            Ok(())
        })
    }

    fn write_block(&mut self) -> Result<(), BasesError> {
        let members = std::mem::take(&mut self.members);
        let packed =
            members.values().any(Option::is_some).then(|| self.compressor.compress(&self.block));
        self.block.clear();
        if !members.is_empty() && self.connection.is_autocommit() {
            self.connection.execute_batch("BEGIN")?;
        }
        if let Some(packed) = packed {
            // It may get the id of a block that was dropped.
            self.unpacked = None;
            self.connection
                .prepare_cached("INSERT INTO blocks (packed) VALUES (?)")?
                .execute([packed?])?;
        }
        let block = self.connection.last_insert_rowid();
        let mut delete = self.connection.prepare_cached("DELETE FROM bases WHERE path = ?")?;
        let mut insert = self.connection.prepare_cached("INSERT INTO bases VALUES (?, ?, ?, ?)")?;
        for (path, place) in members {
            delete.execute([path.as_str()])?;
            if let Some(Range { start, end }) = place {
                insert.execute(params![path.as_str(), block, start, end])?;
            }
        }
        Ok(())
    }

    /// Damage still fails `write`, but not the one after it.
    fn healing(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), BasesError>,
    ) -> Result<(), BasesError> {
        let outcome = write(self);
        if matches!(&outcome, Err(BasesError::Sqlite(error)) if index::is_damage(error)) {
            self.connection = Connection::open_in_memory()?;
            self.connection = start_over(&self.file)?;
        }
        outcome
    }
}

/// Text, by git's test: no NUL.
pub fn is_mergeable(bytes: &[u8]) -> bool {
    bytes.len() <= MAX_BASE_BYTES && memchr::memchr(0, bytes).is_none()
}

fn connect(file: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(file)?;
    connection.execute_batch(SCHEMA)?;
    Ok(connection)
}

fn start_over(file: &Path) -> Result<Connection, BasesError> {
    tracing::warn!("the merge bases in {} are damaged; starting them afresh", file.display());
    index::set_aside(file)?;
    Ok(connect(file)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn a_base_outlives_the_process_and_is_served_only_for_its_hash() {
        let folder = tempfile::tempdir().unwrap();
        let mut bases = Bases::open(folder.path()).unwrap();
        for (name, text) in [("a", "first"), ("empty", ""), ("binary", "\0")] {
            bases.put(path(name), Some(text.as_bytes())).unwrap();
        }
        bases.commit().unwrap();
        drop(bases);
        let mut bases = Bases::open(folder.path()).unwrap();
        assert_eq!(bases.get(&path("a"), Hash::of("first")).unwrap().unwrap(), b"first");
        assert_eq!(bases.get(&path("empty"), Hash::of("")).unwrap().unwrap(), b"");
        assert_eq!(bases.get(&path("a"), Hash::of("other")).unwrap(), None);
        assert_eq!(bases.get(&path("binary"), Hash::of("\0")).unwrap(), None);
    }

    #[test]
    fn replaced_and_forgotten_bases_leave_no_block_behind() {
        let folder = tempfile::tempdir().unwrap();
        let mut bases = Bases::open(folder.path()).unwrap();
        let mut blocks_after = |text: Option<&[u8]>| -> u32 {
            bases.put(path("a"), text).unwrap();
            bases.commit().unwrap();
            bases.connection.query_row("SELECT count(*) FROM blocks", [], |row| row.get(0)).unwrap()
        };
        assert_eq!(
            [blocks_after(Some(b"one")), blocks_after(Some(b"two")), blocks_after(None)],
            [1, 1, 0]
        );
    }

    #[test]
    fn the_newest_base_is_served_before_its_commit_and_from_a_reused_block() {
        let folder = tempfile::tempdir().unwrap();
        let mut bases = Bases::open(folder.path()).unwrap();
        for text in ["one", "two"] {
            let get = |bases: &mut Bases| bases.get(&path("a"), Hash::of(text)).unwrap();
            bases.put(path("a"), Some(text.as_bytes())).unwrap();
            assert_eq!(get(&mut bases).unwrap(), text.as_bytes());
            bases.commit().unwrap();
            assert_eq!(get(&mut bases).unwrap(), text.as_bytes());
            bases.put(path("a"), None).unwrap();
            assert_eq!(get(&mut bases), None);
            bases.commit().unwrap();
        }
    }

    #[test]
    fn a_base_that_was_put_apart_keeps_no_other_alive() {
        let folder = tempfile::tempdir().unwrap();
        let mut bases = Bases::open(folder.path()).unwrap();
        for (name, text) in [("a", Some(&b"one"[..])), ("b", Some(b"two")), ("a", None)] {
            bases.put_apart(path(name), text).unwrap();
        }
        let packed: Vec<u8> =
            bases.connection.query_one("SELECT packed FROM blocks", [], |row| row.get(0)).unwrap();
        assert_eq!(zstd::bulk::decompress(&packed, 99).unwrap(), b"two");
    }

    #[test]
    fn damaged_bases_start_afresh() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE_NAME), "garbage".repeat(900)).unwrap();
        let mut bases = Bases::open(folder.path()).unwrap();
        bases.put(path("a"), Some(b"text")).unwrap();
        assert!(bases.get(&path("a"), Hash::of("text")).unwrap().is_some());
    }
}
