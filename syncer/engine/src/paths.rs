//! The rows, and what else is known of each path. Both change only by the named steps here and in
//! `reports`, which takes the service's word.

mod case;
mod reports;
mod stored;
mod table;

use std::{collections::BTreeMap, ops::Bound};

use relayfile_state::{
    RelPath,
    meta::Suspicion,
    row::{Content, Damage, Intent, Local, Remote, Revision, Row, Sending, Stamp},
};

pub use self::{
    case::{Case, Trust},
    reports::{Origin, Vantage, revision_number},
    table::{Census, Sight, Totals},
};
use self::{reports::Trail, table::Table};
use super::clock::Tick;
use crate::plan::same_bytes;

#[derive(Debug, Default)]
pub struct Paths {
    table: Table,
    trails: BTreeMap<RelPath, Trail>,
}

/// What a look at the disk found, compared with the look before.
#[derive(Debug, Clone, Copy, Default)]
pub struct LocalChange {
    /// The bytes or the mode are others.
    pub edited: bool,
    /// The file that was there has gone, or another has its name.
    pub left: bool,
    /// What is there may have come from another path.
    pub arrived: bool,
    /// It may have been away, but is the very file that the service is known to have from this path.
    pub is_as_synced: bool,
    pub is_first_look: bool,
    /// The inode and content of the synced file whose name it has taken.
    pub replaced: Option<(u64, Content)>,
}

impl Paths {
    pub fn row(&self, path: &RelPath) -> &Row {
        self.table.row(path)
    }

    pub fn sight(&self, path: &RelPath) -> Sight {
        self.table.sight(path)
    }

    pub fn totals(&self) -> Totals {
        self.table.totals()
    }

    pub fn len(&self) -> usize {
        self.table.len() + self.trails.len()
    }

    /// The table's own copy of a path, so that other collections share its text.
    pub fn intern(&self, path: RelPath) -> RelPath {
        self.table.intern(path)
    }

    pub fn below(
        &self,
        dir: &RelPath,
    ) -> impl DoubleEndedIterator<Item = (&RelPath, &Row)> + use<'_> {
        self.table.range(dir.below())
    }

    pub fn within<'a>(&'a self, top: &'a RelPath) -> impl Iterator<Item = (&'a RelPath, &'a Row)> {
        let own = Some((top, self.row(top))).filter(|(_, row)| !row.is_spent());
        own.into_iter().chain(self.below(top))
    }

    /// The rows below `dir`: those after `path` first, and then all from the start.
    pub fn around(&self, path: &RelPath, dir: &RelPath) -> impl Iterator<Item = (&RelPath, &Row)> {
        self.table.range((Bound::Excluded(path.clone()), dir.below().1)).chain(self.below(dir))
    }

    /// The rows directly in `dir`, and its subdirectories that have any.
    pub fn children(&self, dir: &RelPath) -> (Vec<(&RelPath, &Row)>, Vec<RelPath>) {
        self.table.children(dir)
    }

    pub fn select(&self, wanted: impl Fn(&Row) -> bool) -> Vec<RelPath> {
        self.table.select(|row, _| wanted(row))
    }

    // The disk.

    /// There is reason to look at the path again. `closed` is what was heard of its writer.
    pub fn hint(&mut self, path: &RelPath, closed: Option<bool>) {
        self.table.update(path, |_, sight| {
            sight.hinted = true;
            sight.closed = closed.unwrap_or(sight.closed);
        });
    }

    /// Somebody has just written the file, so it is no leftover.
    pub fn witness(&mut self, path: &RelPath) {
        self.table.update(path, |_, sight| (sight.hinted, sight.witnessed) = (true, true));
    }

    /// The watcher has told of the path, in a way that `may_be_gone` or not.
    pub fn hear(&mut self, path: &RelPath, may_be_gone: bool) {
        self.table.update(path, |_, sight| sight.heard_gone = may_be_gone);
        self.witness(path);
    }

    /// Has the file read again when it is next examined.
    pub fn forget_stamp(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            sight.hinted = true;
            if let Local::File { stamp, .. } = &mut row.local {
                *stamp = None;
            }
        });
    }

    /// Records what is on disk. `watching` says that the first scan is over.
    pub fn saw_local(
        &mut self,
        path: &RelPath,
        (local, found): (Local, Option<Stamp>),
        suspicion: Option<Suspicion>,
        watching: bool,
    ) -> LocalChange {
        self.table.update(path, |row, sight| {
            let (was, now, inode) =
                (row.local.content(), local.content(), found.map(|it| it.inode));
            sight.size = found.map_or(0, |it| it.size.try_into().unwrap_or(u32::MAX));
            let first_look = !std::mem::replace(&mut sight.examined, true);
            let differs = !same_bytes(now, row.base);
            // An edit makes a leftover somebody's work, but does not make a lost base true again.
            if !same_bytes(was, now) && row.local != Local::Opaque {
                row.unvouched &= row.base.is_some();
                sight.refused = false;
            }
            row.held &= was == now || row.local == Local::Opaque;
            // `mv a b; mv b a` changes only the ctime.
            let was_moved = match (row.local, found) {
                (Local::File { stamp: Some(old), .. }, Some(new)) => old.ctime != new.ctime,
                _ => false,
            };
            // In a directory that was wiped or rolled back, a difference is neither an edit nor a delete.
            // An older index may also have missed our delete of a file that has been moved back since.
            let is_back = was_moved && matches!(suspicion, Some(Suspicion::OldIndex { .. }));
            if first_look && suspicion.is_some() && (differs || is_back) {
                row.base = None;
                row.base_revision.clear();
                row.unvouched = !sight.witnessed && is_leftover(local, suspicion);
            }
            // An earlier run may have placed this file just before it ended.
            let is_placed = match row.intent.as_deref() {
                Some(Intent::Place { local, is_done: false, .. }) => same_bytes(now, *local),
                _ => false,
            };
            let replaced =
                !is_placed && row.inode().zip(inode).is_some_and(|(old, new)| old != new);
            let was_away = std::mem::take(&mut sight.was_away);
            let was_unreadable = row.local == Local::Opaque && !differs;
            let is_new = (was != now && !was_unreadable) || replaced || was_moved || was_away;
            let is_unfinished = !matches!(row.intent.as_deref(), None | Some(Intent::Place { .. }));
            let arrived = is_new || (first_look && (differs || is_unfinished || row.renamed));
            let former =
                row.inode().zip(row.base.map(|base| was.unwrap_or(base))).filter(|_| replaced);
            sight.outdates_write |= match first_look {
                true => now.is_none() && row.sending().is_some_and(|it| it.content.is_some()),
                false => replaced || was_away,
            };
            let is_as_synced =
                was == now && !differs && !replaced && !row.renamed && row.sending().is_none();
            sight.inherited |= first_look && differs;
            sight.witnessed |= watching && is_new;
            sight.hinted = false;
            sight.heard_gone &= now.is_none();
            row.set_inode(inode.or(row.inode()));
            row.local = local;
            LocalChange {
                edited: was != now,
                left: was.is_some() && (now.is_none() || replaced),
                arrived: now.is_some() && arrived,
                is_as_synced,
                is_first_look: first_look,
                replaced: former,
            }
        })
    }

    pub fn saw_away(&mut self, path: &RelPath) {
        self.table.update(path, |_, sight| sight.was_away = true);
    }

    /// A look failed. That is no delete, and no proof that the file is as it was.
    pub fn saw_nothing(&mut self, path: &RelPath, is_suspect: bool) {
        self.table.update(path, |row, sight| {
            (row.local, sight.hinted) = (Local::Opaque, true);
            if is_suspect && !sight.examined {
                (row.base, row.unvouched) = (None, true);
            }
        });
    }

    /// The engine has just read `local` at the path.
    pub fn set_local(&mut self, path: &RelPath, local: Local) {
        self.table.update(path, |row, sight| {
            row.local = local;
            (sight.examined, sight.outdates_write) = (true, false);
            row.set_inode(match local {
                Local::File { stamp: Some(stamp), .. } => Some(stamp.inode),
                Local::File { .. } => row.inode(),
                Local::Absent | Local::Opaque => None,
            });
        });
    }

    /// The engine has put `local` at the path, in the place of any other file.
    pub fn note_placed(&mut self, path: &RelPath, local: Local) {
        self.table.update(path, |row, sight| {
            sight.placed = local != Local::Absent;
            row.set_inode(None);
        });
        self.set_local(path, local);
    }

    /// The engine has edited the file, as a local program would.
    pub fn note_rewritten(&mut self, path: &RelPath) {
        self.table.update(path, |_, sight| sight.placed = true);
        self.forget_stamp(path);
    }

    /// A rule keeps the file local, so it has no row.
    pub fn ignore(&mut self, path: &RelPath) {
        self.table.update(path, |row, _| (row.local, row.unvouched) = (Local::Absent, false));
    }

    /// A person has chosen the bytes that are now at the path. An earlier run may have sent them.
    pub fn chosen(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            row.unvouched &= row.base.is_some();
            sight.inherited = true;
        });
        self.witness(path);
        self.forget_stamp(path);
    }

    /// A provider's schema has refused the bytes that are at the path.
    pub fn refuse_bytes(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| {
            sight.refused = true;
            row.base.take_if(|_| row.remote == Remote::Absent);
        });
    }

    pub fn set_renamed(&mut self, path: &RelPath, renamed: bool) {
        if self.row(path).renamed != renamed {
            self.table.update(path, |row, _| row.renamed = renamed);
        }
    }

    /// A failed flush has left other bytes on the disk than the row says.
    pub fn note_damage(&mut self, path: &RelPath, damage: Damage) {
        self.table.update(path, |row, _| row.take_damage(damage));
        self.hint(path, None);
    }

    // The base.

    /// Both sides have had `base`, which ends whatever was under way or in doubt. Without a
    /// `revision`, it is that of the remote side.
    pub fn agree(&mut self, path: &RelPath, base: Option<Content>, revision: Option<Revision>) {
        self.trails.get_mut(path).into_iter().for_each(Trail::forget_landing);
        self.table.update(path, |row, sight| {
            let revision = revision.or_else(|| row.remote.revision().cloned());
            row.base = base;
            row.base_revision = base.and(revision).unwrap_or_default();
            (row.unvouched, row.held, row.intent) = (false, false, None);
            (sight.remembered, sight.refused, sight.was_unlisted) = (false, false, false);
            sight.inherited &= !same_bytes(row.local.content(), base);
            sight.unannounced &= !same_bytes(row.remote.content(), base);
        });
    }

    /// The service has the base's bytes after all.
    pub fn trust_base(&mut self, path: &RelPath) {
        self.table.update(path, |row, sight| (row.unvouched, sight.remembered) = (false, false));
    }

    /// The service may never have had the base in its present history. `remembered` says that it
    /// recognised the repeat of a write.
    pub fn distrust_base(&mut self, path: &RelPath, remembered: bool) {
        self.table.update(path, |row, sight| {
            row.unvouched |= row.base.is_some();
            sight.remembered = remembered;
        });
    }

    /// With no base, a file is new on the side that still has it. It keeps its `base_revision`, by
    /// which the ignore rules and lazy repositories know that it has been synced.
    pub fn drop_base(&mut self, path: &RelPath) {
        let revision = self.row(path).base_revision.clone();
        self.agree(path, None, None);
        self.track(path, revision);
    }

    pub fn track(&mut self, path: &RelPath, revision: Revision) {
        self.table.update(path, |row, _| row.base_revision = revision);
    }

    /// Takes the remote side for the base, and leaves the write in doubt as it is.
    pub fn adopt_base(&mut self, path: &RelPath, base: Option<Content>) {
        self.table.update(path, |row, _| row.base = base);
    }

    /// The user has removed or overwritten a gap, having seen its name: that counts as its base.
    pub fn claim_gap(&mut self, path: &RelPath) {
        self.agree(path, self.row(path).remote.version().map(case::content_or_stand_in), None);
    }

    /// The complete listing lacks the path.
    pub fn know_absent(&mut self, path: &RelPath) {
        self.table.update(path, |row, _| row.remote = Remote::Absent);
    }

    pub fn set_held(&mut self, path: &RelPath, held: bool) {
        self.table.update(path, |row, _| row.held = held);
    }

    // Steps that have begun.

    pub fn set_intent(&mut self, path: &RelPath, intent: Option<Intent>) {
        self.table.update(path, |row, _| row.intent = intent.map(Box::new));
    }

    pub fn set_sending(&mut self, path: &RelPath, sending: Option<Sending>) {
        self.set_intent(path, sending.map(Intent::Send));
    }

    /// The outcome of the path's write was lost at `now`.
    pub fn lose_reply(&mut self, path: &RelPath, now: Tick) {
        self.table.update(path, |_, sight| sight.reply_lost = now);
    }
}

fn is_leftover(local: Local, suspicion: Option<Suspicion>) -> bool {
    match (local, suspicion) {
        (Local::File { stamp, .. }, Some(Suspicion::OldIndex { synced_until })) => {
            stamp.is_some_and(|stamp| stamp.mtime < synced_until)
        }
        (Local::File { .. }, Some(Suspicion::OldDirectory)) => true,
        _ => false,
    }
}
