//! Named states of the mirror. A mark lists every file with its mode, and pins their bytes until it is
//! deleted, so it depends on neither the history nor the service.

use std::{collections::BTreeMap, io};

use jiff::Timestamp;
use rusqlite::{OptionalExtension, Result, Row, params};
use serde::{Deserialize, Serialize};

use super::{COMMIT_BYTES, Pin, Store, Version, catalog::Catalog, packs::Packs};
use crate::{Body, Hash, RelPath};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub name: String,
    pub time: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MarkedFile {
    pub hash: Hash,
    /// Permission bits. Nothing, for a symlink.
    pub mode: Option<u16>,
}

pub type MarkedFiles = BTreeMap<RelPath, MarkedFile>;

/// Stands for the mark after the newest, which would have the same files.
const NEXT: i64 = i64::MAX;

impl Store {
    /// Makes the mark, in place of any of its name, or changes nothing. Each file whose bytes no mark
    /// has yet is taken as `read` finds it.
    pub fn mark(
        &self,
        mark: &Mark,
        mut files: MarkedFiles,
        read: impl FnMut(&RelPath) -> io::Result<(MarkedFile, Body)>,
    ) -> io::Result<()> {
        let last = self.with_catalog(|catalog| catalog.marked(NEXT))?;
        let made = self.pin_files(&mut files, &last, mark.time, read).and_then(|()| {
            self.with_catalog(|catalog| catalog.add_mark(mark, &files, &last, &self.packs))
        });
        made.inspect_err(|_| {
            // What stays is let go with the next mark that is deleted.
            self.with_catalog(|it| it.release_unmarked().and_then(|()| it.commit(&self.packs)))
                .ok();
        })
    }

    fn pin_files(
        &self,
        files: &mut MarkedFiles,
        last: &MarkedFiles,
        time: Timestamp,
        mut read: impl FnMut(&RelPath) -> io::Result<(MarkedFile, Body)>,
    ) -> io::Result<()> {
        let is_new = |path: &RelPath, hash| last.get(path).is_none_or(|it| it.hash != hash);
        let mut new = files.iter_mut().filter(|(path, file)| is_new(path, file.hash)).peekable();
        while new.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some((path, file)) = new.next_if(|_| bytes < COMMIT_BYTES) {
                let body;
                (*file, body) =
                    read(path).map_err(|it| io::Error::other(format!("{path}: {it}")))?;
                let (MarkedFile { hash, mode }, size) = (*file, body.size());
                let (path, is_link, pin) = (path.clone(), mode.is_none(), Pin::Mark);
                batch.push((Version { path, hash, size, is_link, mode, time, pin }, body));
                bytes += size;
            }
            for (outcome, (version, _)) in self.keep(&batch).into_iter().zip(&batch) {
                outcome.map_err(|cause| io::Error::other(format!("{}: {cause}", version.path)))?;
            }
        }
        Ok(())
    }

    /// Oldest first.
    pub fn marks(&self) -> io::Result<Vec<Mark>> {
        self.read(|catalog| {
            let mut select =
                catalog.connection.prepare("SELECT name, time FROM marks ORDER BY number")?;
            select
                .query_map([], |row| Ok(Mark { name: row.get(0)?, time: time(row, 1)? }))?
                .collect()
        })
    }

    /// When the mark was made, and its files.
    pub fn marked(&self, name: &str) -> io::Result<Option<(Timestamp, MarkedFiles)>> {
        self.read(|catalog| {
            let query = "SELECT number, time FROM marks WHERE name = ?";
            let found =
                catalog.connection.query_one(query, [name], |it| Ok((it.get(0)?, time(it, 1)?)));
            found.optional()?.map(|(number, time)| Ok((time, catalog.marked(number)?))).transpose()
        })
    }

    /// Returns whether there was such a mark.
    pub fn unmark(&self, name: &str) -> io::Result<bool> {
        self.read(|catalog| {
            let existed = catalog.delete_mark(name)?;
            catalog.release_unmarked()?;
            catalog.commit(&self.packs).map(|()| existed)
        })
    }
}

impl Catalog {
    fn marked(&mut self, number: i64) -> Result<MarkedFiles> {
        let query = "SELECT path, hash, mode FROM marked WHERE since <= ?1 AND (until IS NULL OR until > ?1)";
        let file = |row: &Row<'_>| {
            let file = MarkedFile { hash: Hash(row.get(1)?), mode: row.get(2)? };
            Ok(RelPath::new(row.get_ref(0)?.as_str()?).ok().map(|path| (path, file)))
        };
        self.connection
            .prepare(query)?
            .query_map([number], file)?
            .filter_map(Result::transpose)
            .collect()
    }

    fn add_mark(
        &mut self,
        mark: &Mark,
        files: &MarkedFiles,
        last: &MarkedFiles,
        packs: &Packs,
    ) -> Result<()> {
        self.durably(packs, |catalog| {
            let replaces = catalog.delete_mark(&mark.name)?;
            catalog.change(
                "INSERT INTO marks (name, time) VALUES (?, ?)",
                [&mark.name, &mark.time.to_string()],
            )?;
            let number = catalog.connection.last_insert_rowid();
            for (path, _) in last.iter().filter(|(path, file)| files.get(*path) != Some(file)) {
                let close = "UPDATE marked SET until = ? WHERE path = ? AND until IS NULL";
                catalog.change(close, params![number, path.as_str()])?;
            }
            for (path, file) in files.iter().filter(|(path, file)| last.get(*path) != Some(file)) {
                let values = params![path.as_str(), number, file.hash.0, file.mode];
                catalog.change("INSERT INTO marked VALUES (?, ?, NULL, ?, ?)", values)?;
            }
            if replaces { catalog.release_unmarked() } else { Ok(()) }
        })
    }

    fn delete_mark(&mut self, name: &str) -> Result<bool> {
        self.change("DELETE FROM marks WHERE name = ?", [name])?;
        Ok(self.connection.changes() > 0)
    }

    /// Drops the files that no mark has, and their pins.
    fn release_unmarked(&mut self) -> Result<()> {
        self.change(
            "DELETE FROM marked WHERE NOT EXISTS
                (SELECT 1 FROM marks WHERE number >= since AND (until IS NULL OR number < until))",
            [],
        )?;
        self.unpin(
            "pin = 'mark' AND NOT EXISTS (SELECT 1 FROM marked WHERE path = pins.path AND hash = pins.hash)",
            (),
        )
    }
}

fn time(row: &Row<'_>, column: usize) -> Result<Timestamp> {
    Ok(row.get_ref(column)?.as_str()?.parse().unwrap_or_default())
}
