//! The SQLite index: one row a path, and what goes with them.
//!
//! It is read whole at the start and written in batches, each one transaction. It lives in the state
//! folder, never in the mirror, where SQLite's own path lookups would re-enter a FUSE mount.

mod columns;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, ErrorCode, OptionalExtension};
use serde::Deserialize;

use crate::{
    RelPath,
    coverage::{CacheRecord, Terms},
    files::if_present,
    meta::Meta,
    row::Row,
};

/// Step `n` takes an index from version `n` to `n + 1`. A released step never changes.
const MIGRATIONS: [&str; 3] =
    [include_str!("index/v1.sql"), include_str!("index/v2.sql"), include_str!("index/v3.sql")];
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
    pub terms: Terms,
    pub cache: BTreeMap<RelPath, CacheRecord>,
}

/// Changes to an index. An empty value removes its key.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub meta: Meta,
    pub rows: Vec<(RelPath, Option<Box<Row>>)>,
    pub skipped: BTreeMap<String, Option<String>>,
    pub aliases: BTreeMap<String, String>,
    /// Nothing, if they are as before. With these or `cache`, the commit outlives a power cut, since
    /// files are evicted on its word.
    pub terms: Option<Terms>,
    pub cache: BTreeMap<RelPath, Option<CacheRecord>>,
}

/// Earlier releases stored `listed` under another key where repositories were lazy.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredMeta {
    #[serde(flatten)]
    meta: Meta,
    #[serde(default)]
    listed_lazily: bool,
}

pub struct Index {
    connection: Connection,
    file: PathBuf,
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
        let mut connection = Connection::open(file).map_err(failed)?;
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
        migrate(&mut connection, version).map_err(failed)?;
        let snapshot = read(&connection).map_err(failed)?;
        Ok((Self { connection, file: file.to_owned() }, snapshot))
    }

    pub fn commit(&mut self, batch: &Batch) -> Result<(), IndexError> {
        let mut commit = || {
            let is_plain = batch.terms.is_none() && batch.cache.is_empty();
            // The log is kept short too, since it takes room beside a cache that has little.
            let (flushing, log_pages) = if is_plain { ("NORMAL", 1000) } else { ("FULL", 32) };
            self.connection.pragma_update(None, "synchronous", flushing)?;
            self.connection.pragma_update(None, "wal_autocheckpoint", log_pages)?;
            write(&mut self.connection, batch)
        };
        commit().map_err(|error| IndexError::Sqlite(self.file.clone(), error))
    }
}

fn migrate(connection: &mut Connection, version: u32) -> rusqlite::Result<()> {
    if version == FORMAT_VERSION {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    transaction.execute_batch(&MIGRATIONS[version as usize..].concat())?;
    transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
    transaction.commit()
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
    let terms = connection
        .query_row("SELECT json FROM terms", [], |row| columns::json(row, 0))
        .optional()?;
    let cached = |row: &rusqlite::Row<'_>| {
        let path = RelPath::new(&row.get::<_, String>(0)?).map_err(|it| columns::invalid(0, it))?;
        Ok((path, columns::json(row, 1)?.unwrap_or_default()))
    };
    Ok(Some(Snapshot {
        meta,
        rows: connection
            .prepare(columns::SELECT)?
            .query_map([], columns::decode)?
            .collect::<Result<_, _>>()?,
        skipped: pairs("SELECT remote_path, reason FROM skipped")?,
        aliases: pairs("SELECT local_name, remote_name FROM aliases")?,
        terms: terms.flatten().unwrap_or_default(),
        cache: connection
            .prepare("SELECT path, json FROM cache")?
            .query_map([], cached)?
            .collect::<Result<_, _>>()?,
    }))
}

fn write(connection: &mut Connection, batch: &Batch) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    transaction.execute("REPLACE INTO meta VALUES (1, ?)", [columns::to_json(&batch.meta)?])?;
    if let Some(terms) = &batch.terms {
        transaction.execute("REPLACE INTO terms VALUES (1, ?)", [columns::to_json(terms)?])?;
    }
    for (path, record) in &batch.cache {
        match record {
            Some(record) => transaction
                .prepare_cached("REPLACE INTO cache VALUES (?, ?)")?
                .execute([path.as_str(), &columns::to_json(record)?])?,
            None => transaction
                .prepare_cached("DELETE FROM cache WHERE path = ?")?
                .execute([path.as_str()])?,
        };
    }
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
        if_present(fs::remove_file(file.with_extension(suffix)))?;
    }
    fs::rename(file, file.with_extension("damaged"))
}

#[cfg(test)]
mod tests;
