//! Which file takes each real name. Nothing here changes the disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use relayfile_state::{
    Hash, RelPath,
    index::Snapshot,
    meta::Suspicion,
    row::{Intent, Row},
};

use super::{Move, Plan};
use crate::{
    config::Config,
    engine::{Names, revision_number},
    local::{Disk, Node},
    policy,
    remote::repository::{Contents, ends_in_commit},
    scope::Scope,
};

/// One file on disk, or one row whose file is not.
struct Candidate<'a> {
    path: RelPath,
    row: Option<&'a Row>,
    /// When it was last written, if it is on disk.
    mtime: Option<i64>,
}

/// Nothing, if no name needs to change. Unless `rows_are_stored` says that the index is the first
/// release's, only a name that ends in a whole sha is taken for a stored one.
pub fn draw_up(
    contents: &Contents,
    old: &Snapshot,
    rows_are_stored: bool,
    suspicion: Option<Suspicion>,
    config: &Config,
    disk: &mut impl Disk,
) -> io::Result<Option<Plan>> {
    let candidates = candidates(old, config, disk)?;
    let mut names = Names::new(contents.root().clone(), old.aliases.clone(), BTreeMap::new());
    let is_synced = |row: &Row| row.remote.version().is_some() || !row.base_revision.is_empty();
    let (mut by_place, mut moves) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    let (mut real_dirs, mut others) = (BTreeMap::new(), Vec::new());
    for candidate in candidates {
        let (stored, synced) =
            (names.remote(&candidate.path), candidate.row.is_some_and(is_synced));
        if !(synced && rows_are_stored || ends_in_commit(&stored)) {
            others.push((candidate, synced));
            continue;
        }
        match contents.decode(&stored).ok().and_then(|it| names.local(&it.real)?.ok()) {
            Some(place) => {
                let dirs = candidate.path.ancestors().zip(place.ancestors());
                real_dirs.extend(dirs.filter(|(escaped, real)| escaped != real));
                by_place.entry(place).or_default().push(candidate);
            }
            None => moves.push(candidate.move_to(candidate.path.clone(), false)),
        }
    }
    // A file that was made in an escaped directory, and not sent, belongs in the real one.
    for (candidate, synced) in others {
        let path = &candidate.path;
        let moved = |dir: RelPath| real_dirs.get(&dir)?.join(path.strip_prefix(&dir)?).ok();
        let place = path.ancestors().find_map(moved).filter(|_| !synced);
        by_place.entry(place.unwrap_or_else(|| path.clone())).or_default().push(candidate);
    }
    for (place, mut copies) in by_place {
        if copies.len() > 1 {
            copies.sort_by_cached_key(|copy| copy.claim(disk));
        }
        if copies.iter().any(|copy| copy.path != place) {
            let best_first = copies.iter().rev().enumerate();
            moves.extend(best_first.map(|(rank, copy)| copy.move_to(place.clone(), rank == 0)));
        }
    }
    let (index_id, aliases) = (fastrand::u32(..), names.into_aliases());
    let is_needed = !moves.is_empty() || rows_are_stored;
    Ok(is_needed.then_some(Plan { index_id, suspicion, aliases, moves, set_aside: false }))
}

/// Every row, and every file that would be sent.
fn candidates<'a>(
    old: &'a Snapshot,
    config: &Config,
    disk: &mut impl Disk,
) -> io::Result<Vec<Candidate<'a>>> {
    let rows: BTreeMap<_, _> = old.rows.iter().map(|(path, row)| (path, &**row)).collect();
    let mut paths: BTreeSet<RelPath> = rows.keys().map(|path| (*path).clone()).collect();
    paths.extend(policy::leaving((config, &Scope::default()), disk, &|_| false)?);
    let candidate = |path: RelPath| {
        let mtime = match disk.stat(path.as_str())? {
            Node::File(stamp) | Node::Symlink(stamp) => Some(stamp.mtime),
            _ => None,
        };
        Ok(Candidate { row: rows.get(&path).copied(), path, mtime })
    };
    paths.into_iter().map(candidate).collect()
}

impl Candidate<'_> {
    /// The bytes that the service has of this copy, or that were being placed when the last run ended.
    fn synced_hash(&self) -> Option<Hash> {
        let row = self.row.filter(|row| !row.unvouched)?;
        match row.intent.as_deref() {
            Some(Intent::Place { base, .. }) => base.map(|base| base.hash),
            _ => row.base.map(|base| base.hash),
        }
    }

    /// An edit has the best claim, and then the newest copy. The engine merges an edit of an old copy
    /// from that copy's base. A file counts as deleted only if none of its copies is left.
    fn claim(&self, disk: &mut impl Disk) -> (bool, bool, Option<u64>, Option<i64>) {
        let found = disk.read(self.path.as_str()).ok().map(|reading| reading.content.hash);
        let is_edited = self.mtime.is_some() && (found.is_none() || found != self.synced_hash());
        let revision = self.row.and_then(|row| revision_number(&row.base_revision));
        (self.mtime.is_some(), is_edited, revision, self.mtime)
    }

    fn move_to(&self, to: RelPath, takes_path: bool) -> Move {
        let (from, on_disk) = (self.path.clone(), self.mtime.is_some());
        Move { from, to, on_disk, takes_path, spare_if: self.synced_hash() }
    }
}
