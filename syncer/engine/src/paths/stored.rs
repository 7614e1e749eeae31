//! Between the rows in memory and those in the index.
//!
//! Three things must outlive the process and have no column. Each is spelled so that a reader who
//! does not know the spelling only looks at the file, or reads it from the service, once more.
//!
//! | In memory | In the index |
//! |---|---|
//! | The inode of a file that has gone, by which its new name is found | A file with a stamp of size [`GONE`] |
//! | The inode of a file with no stamp, or of a new name whose old one the service still has | A stamp of size [`UNREAD`]; [`NEW_NAME`], or once it is stored [`STORED_NAME`] |
//! | A base whose event has not come yet | `unconfirmed`, and for our own write `unvouched` too |

use relayfile_state::{
    RelPath,
    journal::Note,
    row::{Intent, Local, Remote, Row, Stamp},
};

use super::{Paths, Sight, UNKNOWN_REVISION, case::is_stand_in, reports::Trail, table::Table};
use crate::{clock::LOADED, plan::same_bytes};

/// No file has these sizes, so such a stamp matches none.
const GONE: u64 = u64::MAX;
const UNREAD: u64 = u64::MAX - 1;
const NEW_NAME: u64 = u64::MAX - 2;
const STORED_NAME: u64 = u64::MAX - 3;

impl Paths {
    /// `following` says that the feed will bring every event since the rows were stored.
    pub fn load(rows: Vec<(RelPath, Box<Row>)>, notes: Vec<Note>, following: bool) -> Self {
        let mut paths = Self::default();
        let rows = rows.into_iter().map(|(path, mut row)| {
            if following && row.unconfirmed && is_base_awaited(&row) {
                let is_own = std::mem::take(&mut row.unvouched);
                row.unconfirmed = false;
                paths.trails.insert(path.clone(), Trail::awaiting(&row.remote, is_own));
            }
            // The cursor of a publication is kept back, so it would not show that a restore has undone this.
            if row.sending().is_some_and(|it| it.revision.as_ref() != row.remote.revision()) {
                (row.remote, row.unconfirmed) = (Remote::Unknown, true);
            }
            let sight = unpack(&mut row);
            (path, row, sight)
        });
        paths.table = Table::load(rows);
        notes.into_iter().for_each(|note| paths.replay(note));
        paths
    }

    /// The index may be older than the step in the note, on the remote side too.
    fn replay(&mut self, Note { path, base, intent, .. }: Note) {
        // The event of the revision that the index has does not bring the feed up to this step.
        self.trails.get_mut(&path).into_iter().for_each(|trail| trail.run_ahead(None, LOADED));
        self.table.update(&path, |row, sight| {
            // Even where the index has no row, events that are older than the step are yet to come.
            (sight.seen, sight.ahead, sight.reply_lost) = (LOADED, LOADED, LOADED);
            let expected = match intent.as_deref() {
                Some(Intent::Place { base, .. }) => *base,
                _ => base,
            };
            if matches!(intent.as_deref(), Some(Intent::Place { .. })) {
                // The file that the index knows has given way to one of ours.
                sight.set_inode(None);
                sight.new_name = None;
                if let Local::File { stamp, .. } = &mut row.local {
                    *stamp = None;
                }
            }
            let was_tracked = base.or(expected).or(row.base).is_some();
            let outdated =
                row.remote != Remote::Unknown && !same_bytes(row.remote.content(), expected);
            let sent_on = match intent.as_deref() {
                Some(Intent::Send(sending)) => sending.revision.clone(),
                _ => None,
            };
            let was_rewritten = sent_on.is_some() && sent_on.as_ref() != row.remote.revision();
            row.unconfirmed |= was_tracked && (outdated || was_rewritten);
            // So is the cursor, which would not show a restore that has undone the step.
            sight.unannounced |= expected.is_some() && (outdated || row.remote == Remote::Unknown);
            row.unvouched &= row.base == base;
            row.held &= !matches!(intent.as_deref(), Some(Intent::Send(_)));
            // The same bytes may have been written again since, under a revision that no note has.
            if base.is_some() || row.base.is_some() {
                row.base_revision =
                    base.map(|_| sent_on.unwrap_or(UNKNOWN_REVISION.into())).unwrap_or_default();
            }
            (row.base, row.intent) = (base, intent);
        });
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
        self.table.take_dirty(|path, row, sight| {
            let mut row = Box::new(Row { local: pack_local(row, sight), ..row.clone() });
            let trail = self.trails.get(&path);
            row.unconfirmed |= trail.is_some_and(Trail::awaits_event);
            row.unvouched |= row.base.is_some()
                && is_base_awaited(&row)
                && trail.is_some_and(Trail::awaits_own_event);
            (path, (!row.is_spent()).then_some(row))
        })
    }
}

fn is_base_awaited(row: &Row) -> bool {
    let is_base = match &row.remote {
        Remote::Unknown => false,
        Remote::Absent => row.base.is_none(),
        Remote::File(_) => row.base.is_some() && same_bytes(row.remote.content(), row.base),
    };
    is_base && row.intent.is_none() && (row.base.is_some() || !row.unvouched)
}

fn pack_local(row: &Row, sight: &Sight) -> Local {
    let mark = |size| sight.inode().map(|inode| Stamp { inode, size, mtime: 0, ctime: 0 });
    match (row.local, row.base) {
        (Local::Absent, Some(content)) if sight.inode().is_some() => {
            Local::File { content, stamp: mark(GONE) }
        }
        (Local::File { content, .. }, _) if let Some(is_stored) = sight.new_name => {
            Local::File { content, stamp: mark(if is_stored { STORED_NAME } else { NEW_NAME }) }
        }
        (Local::File { content, stamp: None }, _) => Local::File { content, stamp: mark(UNREAD) },
        (local, _) => local,
    }
}

fn unpack(row: &mut Row) -> Sight {
    let mut sight = Sight::default();
    (sight.seen, sight.ahead, sight.reply_lost) = (LOADED, LOADED, LOADED);
    if let Local::File { content, stamp: Some(stamp) } = row.local {
        sight.set_inode(Some(stamp.inode));
        sight.new_name =
            matches!(stamp.size, NEW_NAME | STORED_NAME).then_some(stamp.size == STORED_NAME);
        match stamp.size {
            GONE => row.local = Local::Absent,
            UNREAD | NEW_NAME | STORED_NAME => row.local = Local::File { content, stamp: None },
            _ => {}
        }
    }
    // Version 0.1.0 stored the stand-in for a removed gap's hash on the remote side too.
    if let (Remote::File(version), Local::Absent, Some(base)) =
        (&mut row.remote, row.local, row.base)
        && is_stand_in(base, version)
    {
        version.hash = None;
    }
    // Whether an event showed this change is not stored, so none is taken to have.
    sight.unannounced = row.base.is_some() && !same_bytes(row.remote.content(), row.base);
    sight
}
