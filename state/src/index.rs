//! The SQLite index: one row a path, and what goes with them.
//!
//! It is read whole at the start and written in batches, each one transaction. It lives in the state
//! folder, never in the mirror, where SQLite's own path lookups would re-enter a FUSE mount.

mod columns;
mod supplement;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, ErrorCode, OptionalExtension};

use serde::{Deserialize, Serialize};

use crate::{RelPath, coverage::Supplement, meta::Meta, row::Row};

/// Step `n` takes an index from version `n` to `n + 1`. A released step never changes.
const MIGRATIONS: [&str; 2] = [include_str!("index/v1.sql"), include_str!("index/v2.sql")];
pub const FORMAT_VERSION: u32 = MIGRATIONS.len() as u32;
const FILE_NAME: &str = "index.db";

#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error(
        "{0} has format {1}, and this build reads up to {FORMAT_VERSION}; run a newer relayfile-mount"
    )]
    Newer(PathBuf, u32),
    #[error("cannot use the index {0}: {1}; check the space and permissions of --state-dir")]
    Sqlite(PathBuf, #[source] rusqlite::Error),
    #[error("cannot set the damaged index {0} aside: {1}; remove it")]
    SetAside(PathBuf, #[source] io::Error),
}

/// Everything in an index.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Snapshot {
    pub meta: Meta,
    /// Sorted by path.
    pub rows: Vec<(RelPath, Box<Row>)>,
    /// Remote paths that have no place on disk, with the reason.
    pub skipped: BTreeMap<String, String>,
    /// Names on disk that stand for longer remote ones.
    pub aliases: BTreeMap<String, String>,
}

/// Changes to an index. An empty value removes its key.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub meta: Meta,
    pub rows: Vec<(RelPath, Option<Box<Row>>)>,
    pub skipped: BTreeMap<String, Option<String>>,
    pub aliases: BTreeMap<String, String>,
}

/// Version 0.1.0 lists lazy repositories, and takes `listed` to say that it has. So it is told that
/// nothing is listed, and the key that says otherwise does not outlive its first commit.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredMeta {
    #[serde(flatten)]
    meta: Meta,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    listed_lazily: bool,
}

pub struct Index {
    connection: Connection,
    file: PathBuf,
    version: u32,
    supplement: Supplement,
}

impl Index {
    /// The snapshot is missing when the index is new, or was damaged and has been set aside.
    pub fn open(folder: &Path) -> Result<(Self, Option<Snapshot>), IndexError> {
        let file = folder.join(FILE_NAME);
        match Self::load(&file) {
            Err(IndexError::Sqlite(_, error)) if is_damage(&error) => {
                tracing::warn!(
                    "the index {} is damaged ({error}); rebuilding it from hashes",
                    file.display()
                );
                set_aside(&file).map_err(|error| IndexError::SetAside(file.clone(), error))?;
                Self::load(&file)
            }
            loaded => loaded,
        }
    }

    fn load(file: &Path) -> Result<(Self, Option<Snapshot>), IndexError> {
        let failed = |error| IndexError::Sqlite(file.to_owned(), error);
        let connection = Connection::open(file).map_err(failed)?;
        // The owner is the only user, so no shared memory is needed. A commit lost to a power cut
        // is an ordinary crash, so none waits for the disk.
        let settings = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL";
        connection.execute_batch(settings).map_err(failed)?;
        let version = connection
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(failed)?;
        if version > FORMAT_VERSION {
            return Err(IndexError::Newer(file.to_owned(), version));
        }
        let mut index =
            Self { connection, file: file.to_owned(), version, supplement: Supplement::default() };
        index.migrate(1).map_err(failed)?;
        if index.version > 1 {
            index.supplement = supplement::read(&index.connection).map_err(failed)?;
        }
        let snapshot = read(&index.connection).map_err(failed)?;
        Ok((index, snapshot))
    }

    /// What the tables of format 2 held when the index was opened.
    #[doc(hidden)]
    pub fn take_supplement(&mut self) -> Supplement {
        std::mem::take(&mut self.supplement)
    }

    pub fn commit(&mut self, batch: &Batch) -> Result<(), IndexError> {
        self.commit_with(batch, &Supplement::default())
    }

    /// With a `supplement`, the commit outlives a power cut: files are evicted on its word.
    #[doc(hidden)]
    pub fn commit_with(
        &mut self,
        batch: &Batch,
        supplement: &Supplement,
    ) -> Result<(), IndexError> {
        let mut commit = || {
            let is_plain = *supplement == Supplement::default();
            self.migrate(if is_plain { 1 } else { 2 })?;
            // The log is kept short too, since it takes room beside a cache that has little.
            let (flushing, log_pages) = if is_plain { ("NORMAL", 1000) } else { ("FULL", 32) };
            self.connection.pragma_update(None, "synchronous", flushing)?;
            self.connection.pragma_update(None, "wal_autocheckpoint", log_pages)?;
            write(&mut self.connection, batch, supplement)
        };
        commit().map_err(|error| IndexError::Sqlite(self.file.clone(), error))
    }

    fn migrate(&mut self, at_least: u32) -> rusqlite::Result<()> {
        while self.version < at_least {
            let transaction = self.connection.transaction()?;
            transaction.execute_batch(MIGRATIONS[self.version as usize])?;
            transaction.pragma_update(None, "user_version", self.version + 1)?;
            transaction.commit()?;
            self.version += 1;
        }
        Ok(())
    }
}

fn read(connection: &Connection) -> rusqlite::Result<Option<Snapshot>> {
    let meta = connection
        .query_row("SELECT json FROM meta", [], |row| columns::json(row, 0))
        .optional()?;
    let Some(StoredMeta { mut meta, listed_lazily }) = meta.flatten() else { return Ok(None) };
    meta.listed |= listed_lazily;
    let pairs = |query| -> rusqlite::Result<_> {
        connection.prepare(query)?.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    };
    Ok(Some(Snapshot {
        meta,
        rows: connection
            .prepare(columns::SELECT)?
            .query_map([], columns::decode)?
            .collect::<Result<_, _>>()?,
        skipped: pairs("SELECT remote_path, reason FROM skipped")?,
        aliases: pairs("SELECT local_name, remote_name FROM aliases")?,
    }))
}

fn write(connection: &mut Connection, batch: &Batch, more: &Supplement) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    let Meta { lazy, listed, .. } = batch.meta;
    let meta = Meta { listed: listed && !lazy, ..batch.meta.clone() };
    let meta = columns::to_json(&StoredMeta { meta, listed_lazily: listed && lazy })?;
    transaction.execute("REPLACE INTO meta VALUES (1, ?)", [meta])?;
    supplement::write(&transaction, more)?;
    {
        let mut replace = transaction.prepare_cached(columns::REPLACE)?;
        let mut delete = transaction.prepare_cached("DELETE FROM rows WHERE path = ?")?;
        for (path, row) in &batch.rows {
            match row {
                Some(row) => columns::encode(&mut replace, path, row)?,
                None => delete.execute([path.as_str()])?,
            };
        }
    }
    for (path, reason) in &batch.skipped {
        match reason {
            Some(reason) => {
                transaction.execute("REPLACE INTO skipped VALUES (?, ?)", [path, reason])?
            }
            None => transaction.execute("DELETE FROM skipped WHERE remote_path = ?", [path])?,
        };
    }
    for (local, remote) in &batch.aliases {
        transaction.execute("REPLACE INTO aliases VALUES (?, ?)", [local, remote])?;
    }
    transaction.commit()
}

/// Whether the bytes are at fault, rather than the disk or the permissions.
pub(crate) fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown)
    )
}

/// Keeps one damaged copy, for diagnosis.
pub(crate) fn set_aside(file: &Path) -> io::Result<()> {
    for suffix in ["db-wal", "db-journal"] {
        match fs::remove_file(file.with_extension(suffix)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    fs::rename(file, file.with_extension("damaged"))
}

#[cfg(test)]
mod tests;
