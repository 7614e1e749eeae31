//! Between the rows in memory and those in the index and the journal.

use relayfile_state::{
    RelPath,
    journal::Note,
    row::{Awaited, Local, Remote, Row},
};

use super::{Paths, Sight, case::is_stand_in, reports::Trail, table::Table};
use crate::{clock::LOADED, plan::same_bytes};

impl Paths {
    /// The index lacks the rows of the `noted` paths. `following` says that the feed will bring every
    /// event since the last commit.
    pub fn load<'a>(
        rows: Vec<(RelPath, Box<Row>)>,
        noted: impl IntoIterator<Item = &'a RelPath>,
        following: bool,
    ) -> Self {
        let mut paths = Self::default();
        let rows = rows.into_iter().map(|(path, mut row)| {
            match row.awaited.take().map(|it| it == Awaited::Write) {
                Some(is_own) if following && row.remote != Remote::Unknown => {
                    paths.trails.insert(path.clone(), Trail::awaiting(&row.remote, is_own));
                }
                Some(is_own) => {
                    row.unconfirmed = true;
                    row.unvouched |= is_own && row.base.is_some();
                }
                None => {}
            }
            if let Some(landing) = row.replace_landing(None) {
                paths.trails.entry(path.clone()).or_default().landing = Some(landing);
            }
            let sight = first_sight(&mut row);
            (path, row, sight)
        });
        paths.table = Table::load(rows);
        noted.into_iter().for_each(|path| paths.table.mark_dirty(path));
        paths
    }

    /// The paths whose rows call for a step.
    pub fn unsettled(&self) -> Vec<RelPath> {
        self.select(|row| !row.is_spent() && !Self::is_in_sync(row))
    }

    pub fn dirty_count(&self) -> usize {
        self.table.dirty_count()
    }

    /// The rows that have changed since this was last called; nothing, for one that is to be deleted.
    pub fn take_dirty(&mut self) -> Vec<(RelPath, Option<Box<Row>>)> {
        self.table.take_dirty(|path, row| {
            let row = to_store(row, self.trails.get(&path));
            (path, (!row.is_spent()).then_some(row))
        })
    }

    /// The note that has the row outlive a crash.
    pub fn note(&self, path: &RelPath) -> Note {
        self.note_as(path, self.sight(path).placed, |_| {})
    }

    /// The same, for the row as `change` makes it. `unflushed` says that a power cut may tear its file.
    pub fn note_as(&self, path: &RelPath, unflushed: bool, change: impl FnOnce(&mut Row)) -> Note {
        let mut row = to_store(self.row(path), self.trails.get(path));
        // Only a commit flushes the file, without which its stamp vouches for nothing.
        if let Local::File { stamp, .. } = &mut row.local {
            *stamp = None;
        }
        change(&mut row);
        Note::Row { path: path.clone(), row, unflushed }
    }
}

fn to_store(row: &Row, trail: Option<&Trail>) -> Box<Row> {
    let awaited =
        trail.filter(|it| it.awaits_event()).map(|trail| match trail.awaits_own_event() {
            true => Awaited::Write,
            false => Awaited::Read,
        });
    let mut row = Box::new(Row { awaited, ..row.clone() });
    row.replace_landing(trail.and_then(|it| it.landing));
    row
}

fn first_sight(row: &mut Row) -> Sight {
    if let Local::File { stamp: Some(stamp), .. } = row.local {
        row.set_inode(Some(stamp.inode));
    }
    // Version 0.1.0 stored the stand-in for a removed gap's hash on the remote side too.
    if let (Remote::File(version), Local::Absent, Some(base)) =
        (&mut row.remote, row.local, row.base)
        && is_stand_in(base, version)
    {
        version.hash = None;
    }
    // Whether an event showed this change is not stored, so none is taken to have.
    let unannounced = row.base.is_some() && !same_bytes(row.remote.content(), row.base);
    Sight { seen: LOADED, ahead: LOADED, reply_lost: LOADED, unannounced, ..Sight::default() }
}
