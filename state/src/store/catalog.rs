//! The store's pins, in SQLite. A pack is removed once a commit has dropped its last pin.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
};

use jiff::Timestamp;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Result, Row, params};

use super::{
    Edit, Pin, Version,
    packs::{PackId, Packs, Place},
    room::{excess, footprint},
};
use crate::{Hash, RelPath, files::make_private_dir, index};

/// The owner is the only user, so no shared memory is needed. The log is kept short, since it takes
/// room beside a cache that may have little.
const SETTINGS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 262144;
    PRAGMA cache_size = -1024;";
/// Matches the hash that is given first, by the index.
const HAS_HASH: &str = "substr(hash, 1, 6) = substr(?1, 1, 6) AND hash = ?1";
/// Beside the newest of a path's writes in doubt: as many as its row can name.
const EARLIER_TEXTS: usize = 8;
/// A full history frees one part in so many at once, since choosing what goes reads every pin.
const SLACK: u64 = 32;

pub struct Catalog {
    pub connection: Connection,
    /// No less than the weight of the history, once it has been added up.
    weight: Option<u64>,
    /// The packs that have lost a pin since the last commit.
    loosened: BTreeSet<PackId>,
}

impl Catalog {
    pub fn open(packs: &Packs) -> io::Result<Self> {
        make_private_dir(packs.dir())?;
        let connect = || {
            let connection = Connection::open(file(packs))?;
            connection
                .execute_batch(&[SETTINGS, "BEGIN;", include_str!("v1.sql"), "COMMIT"].concat())?;
            connection.set_prepared_statement_cache_capacity(32);
            Ok(Self { connection, weight: None, loosened: BTreeSet::new() })
        };
        match connect() {
            Err(error) if is_damage(&error) => set_aside(packs).map(|()| connect())?,
            connected => connected,
        }
        .map_err(io::Error::other)
    }

    /// Rolls back, and has a damaged catalog start afresh.
    pub fn give_up(self, error: rusqlite::Error, packs: &Packs) -> io::Error {
        drop(self);
        let unmoved = is_damage(&error).then(|| set_aside(packs).err()).flatten();
        unmoved.unwrap_or_else(|| io::Error::other(error))
    }

    pub fn find(&mut self, hash: Hash) -> Result<Option<Place>> {
        let place =
            |row: &Row<'_>| Ok(Place { pack: row.get(0)?, start: row.get(1)?, size: row.get(2)? });
        let query = format!("SELECT pack, start, size FROM pins WHERE {HAS_HASH}");
        self.connection.prepare_cached(&query)?.query_row([hash.0], place).optional()
    }

    pub fn versions(&mut self, top: &RelPath) -> Result<Vec<Version>> {
        let query = "SELECT path, hash, size, is_link, mode, time, pin FROM pins
            WHERE time IS NOT NULL AND pin <> 'mark' AND (?1 = '' OR path = ?1 OR substr(path, 1, length(?1) + 1) = ?1 || '/')
            ORDER BY path, time, rowid";
        let version = |row: &Row<'_>| {
            let (path, pin) = (row.get::<_, String>(0)?, row.get::<_, String>(6)?);
            let pin = [Pin::History, Pin::Undo, Pin::Copy].into_iter().find(|it| name(*it) == pin);
            let (hash, size) = (Hash(row.get(1)?), row.get::<_, i64>(2)?.cast_unsigned());
            let (is_link, mode) = (row.get(3)?, row.get(4)?);
            let time = Timestamp::from_millisecond(row.get(5)?).unwrap_or_default();
            let known = RelPath::new(&path).ok().zip(pin);
            Ok(known.map(|(path, pin)| Version { path, hash, size, is_link, mode, time, pin }))
        };
        let mut select = self.connection.prepare(query)?;
        select.query_map([top.as_str()], version)?.filter_map(Result::transpose).collect()
    }

    pub fn mode(&mut self, path: &RelPath, hash: Hash) -> Result<Option<u16>> {
        let query = format!("SELECT mode FROM (
                SELECT mode, iif(hash = ?1, 0, 2) AS rank, 0 AS time FROM modes WHERE path = ?2 UNION ALL
                SELECT mode, 1, time FROM pins WHERE {HAS_HASH} AND +path = ?2 AND mode IS NOT NULL
            ) ORDER BY rank, time DESC");
        let mut select = self.connection.prepare_cached(&query)?;
        select.query_row(params![hash.0, path.as_str()], |row| row.get(0)).optional()
    }

    pub fn has_base(&mut self, path: &RelPath) -> Result<bool> {
        let query = "SELECT 1 FROM pins WHERE path = ? AND pin = 'base'";
        self.connection.prepare_cached(query)?.exists([path.as_str()])
    }

    pub fn uses(&mut self, pack: PackId) -> Result<bool> {
        self.connection.prepare_cached("SELECT 1 FROM pins WHERE pack = ?")?.exists([pack])
    }

    pub fn weight(&mut self) -> Result<u64> {
        let query = "SELECT coalesce(sum(weight), 0) FROM pins WHERE time IS NOT NULL";
        let weight = match self.weight {
            Some(weight) => weight,
            None => {
                self.connection.query_one(query, [], |row| row.get::<_, i64>(0))?.cast_unsigned()
            }
        };
        Ok(*self.weight.insert(weight))
    }

    /// `text` is the hash and the place of the edit's text, if that was written.
    pub fn edit(&mut self, edit: &Edit, text: Option<(Hash, Place)>) -> Result<()> {
        match edit {
            Edit::Base { path, .. } => {
                self.unpin("path = ? AND pin IN ('base', 'sent')", [path.as_str()])?;
                self.pin_text(path, "base", text)
            }
            Edit::Sent { path, .. } => {
                let older = format!(
                    "rowid IN (SELECT rowid FROM pins WHERE path = ?1 AND pin = 'sent'
                    AND hash <> ?2 ORDER BY rowid DESC LIMIT -1 OFFSET {EARLIER_TEXTS})"
                );
                let same = params![path.as_str(), text.map(|(hash, _)| hash.0)];
                self.unpin(&older, same)?;
                self.unpin("path = ?1 AND pin = 'sent' AND hash = ?2", same)?;
                self.pin_text(path, "sent", text)
            }
            Edit::Mode { path, hash, mode, agreed } => {
                let others = params![path.as_str(), agreed.map(|it| it.0)];
                self.change("DELETE FROM modes WHERE path = ? AND hash IS NOT ?", others)?;
                self.change(
                    "REPLACE INTO modes VALUES (?, ?, ?, NULL)",
                    params![path.as_str(), hash.0, mode],
                )
            }
            Edit::Deleted(path, time) => {
                let update = "UPDATE modes SET deleted_at = ? WHERE path = ?";
                self.change(update, params![time.as_millisecond(), path.as_str()])
            }
            Edit::Denied(path) => {
                self.unpin("path = ? AND pin NOT IN ('copy', 'mark')", [path.as_str()])
            }
        }
    }

    fn pin_text(&mut self, path: &RelPath, pin: &str, text: Option<(Hash, Place)>) -> Result<()> {
        let Some((hash, Place { pack, start, size })) = text else { return Ok(()) };
        let insert =
            "INSERT INTO pins (path, pin, hash, pack, start, size) VALUES (?, ?, ?, ?, ?, ?)";
        self.change(insert, params![path.as_str(), pin, hash.0, pack, start, size])
    }

    pub fn drop_place(&mut self, hash: Hash, Place { pack, .. }: Place) -> Result<()> {
        self.unpin(&format!("{HAS_HASH} AND +pack = ?2"), params![hash.0, pack])
    }

    /// Pins versions whose packs are flushed, fits the history into `room`, and flushes all that.
    pub fn pin_durably(
        &mut self,
        versions: &[(&Version, Place)],
        room: u64,
        packs: &Packs,
    ) -> Result<()> {
        self.durably(packs, |catalog| catalog.pin_all(versions, room))
    }

    /// Commits what `work` changes so that it outlives a power cut.
    pub fn durably(
        &mut self,
        packs: &Packs,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.commit(packs)?;
        self.connection.execute_batch("PRAGMA synchronous = FULL")?;
        work(self)?;
        self.commit(packs)?;
        self.connection.execute_batch("PRAGMA synchronous = NORMAL")
    }

    fn pin_all(&mut self, versions: &[(&Version, Place)], room: u64) -> Result<()> {
        let mut places = BTreeMap::new();
        for (version, place) in versions {
            // Its pack may have nothing but repeats.
            self.loosened.insert(place.pack);
            if !places.contains_key(&version.hash) {
                self.relocate(version.hash, *place)?;
            }
            self.pin(version, *places.entry(version.hash).or_insert(*place))?;
        }
        let history = versions.iter().filter(|(version, _)| version.pin == Pin::History);
        let sizes: BTreeMap<_, _> =
            history.map(|(version, _)| (version.hash, version.size)).collect();
        sizes.iter().try_for_each(|(hash, size)| self.weigh(*hash, footprint(*size)))?;
        if sizes.is_empty() { Ok(()) } else { self.shrink(room) }
    }

    /// Moves the earlier versions with this hash to its new place, so that their packs can go.
    fn relocate(&mut self, hash: Hash, Place { pack, start, .. }: Place) -> Result<()> {
        let versions = format!("{HAS_HASH} AND +time IS NOT NULL");
        self.loosen(&format!("SELECT pack FROM pins WHERE {versions}"), [hash.0])?;
        let update = format!("UPDATE pins SET pack = ?2, start = ?3 WHERE {versions}");
        self.change(&update, params![hash.0, pack, start])
    }

    fn pin(&mut self, version: &Version, Place { pack, start, size }: Place) -> Result<()> {
        let Version { path, hash, is_link, mode, time, pin, .. } = version;
        let mode = if mode.is_some() || *is_link { *mode } else { self.mode(path, *hash)? };
        let (path, pin, time) = (path.as_str(), name(*pin), time.as_millisecond());
        self.unpin("path = ? AND pin = ? AND hash = ?", params![path, pin, hash.0])?;
        self.change(
            "INSERT INTO pins VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
            params![path, pin, hash.0, pack, start, size, is_link, mode, time],
        )
    }

    /// Gives the weight of the hash to the newest of its pins in the history.
    fn weigh(&mut self, hash: Hash, weight: u64) -> Result<()> {
        let pins = format!("{HAS_HASH} AND pin = 'history'");
        let newest = format!("(SELECT max(rowid) FROM pins WHERE {pins})");
        self.weight = self.weight.map(|total| total + weight);
        let update = format!("UPDATE pins SET weight = iif(rowid = {newest}, ?2, 0) WHERE {pins}");
        self.change(&update, params![hash.0, weight.cast_signed()])
    }

    pub fn expire(&mut self, time: Timestamp, room: u64, packs: &Packs) -> Result<()> {
        self.unpin("time < ? AND pin <> 'mark'", [time.as_millisecond()])?;
        self.change("DELETE FROM modes WHERE deleted_at < ?", [time.as_millisecond()])?;
        self.shrink(room)?;
        self.commit(packs)
    }

    fn shrink(&mut self, room: u64) -> Result<()> {
        if self.weight()? > room {
            self.weight = None;
        }
        if self.weight()? <= room {
            return Ok(());
        }
        let query = "SELECT hash, path, weight FROM pins WHERE time IS NOT NULL AND weight > 0 ORDER BY time, rowid";
        let version = |row: &Row<'_>| {
            Ok((Hash(row.get(0)?), (row.get(1)?, row.get::<_, i64>(2)?.cast_unsigned())))
        };
        let (hashes, versions): (Vec<_>, Vec<_>) =
            self.connection.prepare(query)?.query_map([], version)?.collect::<Result<_>>()?;
        let newest = versions.last().map_or(0, |(_, weight)| *weight);
        for index in excess(&versions, (room - room / SLACK).max(newest).min(room)) {
            self.unpin(&format!("{HAS_HASH} AND pin = 'history'"), [hashes[index].0])?;
        }
        self.weight = None;
        Ok(())
    }

    pub fn commit(&mut self, packs: &Packs) -> Result<()> {
        if !self.connection.is_autocommit() {
            self.connection.execute_batch("COMMIT")?;
        }
        for pack in std::mem::take(&mut self.loosened) {
            if !self.uses(pack)? {
                packs.remove(pack);
            }
        }
        Ok(())
    }

    pub fn unpin(&mut self, condition: &str, values: impl Params + Clone) -> Result<()> {
        match self.loosen(&format!("SELECT pack FROM pins WHERE {condition}"), values.clone())? {
            true => self.change(&format!("DELETE FROM pins WHERE {condition}"), values),
            false => Ok(()),
        }
    }

    /// Notes the packs that `query` selects, and returns whether there were any.
    fn loosen(&mut self, query: &str, values: impl Params) -> Result<bool> {
        let mut select = self.connection.prepare_cached(query)?;
        let packs: Vec<PackId> =
            select.query_map(values, |row| row.get(0))?.collect::<Result<_>>()?;
        self.loosened.extend(&packs);
        Ok(!packs.is_empty())
    }

    pub fn change(&mut self, statement: &str, values: impl Params) -> Result<()> {
        if self.connection.is_autocommit() {
            self.connection.execute_batch("BEGIN")?;
        }
        self.connection.prepare_cached(statement)?.execute(values).map(drop)
    }
}

fn name(pin: Pin) -> &'static str {
    match pin {
        Pin::History => "history",
        Pin::Undo => "undo",
        Pin::Copy => "copy",
        Pin::Mark => "mark",
    }
}

fn file(packs: &Packs) -> PathBuf {
    packs.dir().join("pins.db")
}

/// Narrower than for the index, which can be rebuilt: starting afresh here gives up pinned versions.
fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn set_aside(packs: &Packs) -> io::Result<()> {
    let file = file(packs);
    tracing::warn!(
        "{} is damaged, and starts afresh; `restore` lacks the versions from before now, and edits \
         on both sides of a file become a conflict until it is next synced",
        file.display()
    );
    index::set_aside(&file)
}
