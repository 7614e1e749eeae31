//! The brake on mass deletes: how far one side's tree has shrunk, and whether that is too much.
//!
//! The tree is the files that both sides have. Its lowest size is compared with what it was when the burst
//! began. So `rm -r` counts in full even if other files come after it, and so does a slow script whose
//! first deletes have been carried out. Steady work, which creates as much as it deletes, never adds up.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

use super::{BURST_GAP, Side, watch::GRACE};
use crate::paths::Totals;

/// So few are never held.
const FEW: usize = 20;
/// More than a few are judged together, once the tree has stopped shrinking. A peer's deletes come in
/// waves, one a round trip.
const LOCAL_LULL: Duration = Duration::from_millis(300);
const REMOTE_LULL: Duration = Duration::from_secs(1);
/// On a busy machine `rm -r` takes longer than the grace to remove more than a few, so even the first
/// deletes wait this long while others follow closely.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// They wait no longer than this for the rest of the feed.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Numbers of files.
#[derive(Debug, Clone, Copy)]
pub struct Tree {
    pub synced: u64,
    /// Those of them that the side in question still has.
    pub present: u64,
}

/// A file that has vanished.
pub struct Loss {
    pub hash: Hash,
    /// The service has lost it, so that even a few are too many.
    pub forgotten: bool,
    /// The service still lists it, and no longer lets it be read.
    pub withdrawn: bool,
}

#[derive(Debug, Default)]
pub struct Brake(Option<Burst>);

#[derive(Debug)]
struct Burst {
    /// When it began: all files, and those that do not begin with a dot. `rm -r *` can take all of a
    /// project and be a small share of a tree that has a large `.venv`.
    files: [u64; 2],
    /// The fewest of each that there have been, and since when.
    lowest: ([u64; 2], Instant),
    vanished: BTreeMap<RelPath, Hash>,
    last: Instant,
    /// How many may vanish whatever their share.
    few: usize,
    holding: bool,
}

/// Whether so many of these `files` are a mass delete.
pub fn is_mass_delete(count: u64, files: u64, share: f64) -> bool {
    count > FEW as u64 && is_over_share(count, files, share)
}

fn is_over_share(count: u64, files: u64, share: f64) -> bool {
    share < 1.0 && count as f64 > share * files as f64
}

impl Brake {
    pub fn is_holding(&self) -> bool {
        self.0.as_ref().is_some_and(|burst| burst.holding)
    }

    pub fn counts(&self, path: &RelPath) -> bool {
        self.0.as_ref().is_some_and(|burst| burst.vanished.contains_key(path))
    }

    pub fn counted(&self) -> impl Iterator<Item = &RelPath> {
        self.0.iter().flat_map(|burst| burst.vanished.keys())
    }

    /// `others_wait` says that some earlier departure has not been ruled on.
    pub fn count(
        &mut self,
        (path, Loss { hash, forgotten, withdrawn }): (&RelPath, Loss),
        trees: [Tree; 2],
        others_wait: bool,
        now: Instant,
    ) {
        let present = trees.map(|tree| tree.present);
        self.0.take_if(|burst| {
            !others_wait && burst.is_over(present[0], now) && !burst.vanished.contains_key(path)
        });
        let burst = self.0.get_or_insert_with(|| Burst {
            files: trees.map(|tree| tree.synced),
            lowest: (present, now),
            vanished: BTreeMap::new(),
            last: now,
            few: FEW,
            holding: false,
        });
        let is_new = burst.vanished.insert(path.clone(), hash).is_none();
        if is_new {
            burst.last = now;
        }
        let uncounted =
            [true, Totals::is_visible(path)].map(|it| u64::from(it && is_new && withdrawn));
        let lowest = [0, 1]
            .map(|tree| burst.lowest.0[tree].saturating_sub(uncounted[tree]).min(present[tree]));
        if lowest != burst.lowest.0 {
            burst.lowest = (lowest, now);
        }
        burst.few = if forgotten { 0 } else { burst.few };
    }

    /// So many files that were there all along have only now been listed.
    pub fn note_discovered(&mut self, files: u64) {
        if let Some(burst) = &mut self.0 {
            burst.files.iter_mut().chain(&mut burst.lowest.0).for_each(|count| *count += files);
        }
    }

    /// The file has not vanished after all.
    pub fn forget(&mut self, path: &RelPath) {
        if let Some(burst) = &mut self.0 {
            burst.vanished.remove(path);
        }
    }

    /// Whether it is too early to judge a departure that has waited since `oldest`.
    pub fn awaits_lull(
        &self,
        side: Side,
        oldest: Instant,
        more_to_come: bool,
        now: Instant,
    ) -> bool {
        let Some(burst) = &self.0 else { return false };
        let lull = if side == Side::Local { LOCAL_LULL } else { REMOTE_LULL };
        let has_shrunk = burst.shrinkage(0) > burst.few as u64;
        (more_to_come && now < oldest + LONGEST_WAIT)
            || (now < burst.last + GRACE && now < oldest + FIRST_WAIT)
            || (has_shrunk && !burst.holding && now < burst.lowest.1 + lull)
    }

    /// Whether to hold the burst. The workspace has `elsewhere` more files than the trees count.
    /// `unexplained` picks the files that are really lost, and `is_open` those whose deletes have not been
    /// let go. Nothing, if it might hold, but `may_hold` says not yet.
    pub fn judge(
        &mut self,
        (elsewhere, share): (u64, f64),
        may_hold: bool,
        unexplained: impl FnOnce(&BTreeMap<RelPath, Hash>) -> Vec<RelPath>,
        is_open: impl Fn(&RelPath) -> bool,
    ) -> Option<bool> {
        let Some(burst) = &mut self.0 else { return Some(false) };
        let is_too_much = |lost: &[&RelPath]| {
            let visible = lost.iter().filter(|path| Totals::is_visible(path)).count();
            [lost.len(), visible].into_iter().enumerate().any(|(tree, lost)| {
                let count = burst.shrinkage(tree).min(lost as u64);
                count > burst.few as u64
                    && is_over_share(count, burst.files[tree] + elsewhere, share)
            })
        };
        // Finding out what has moved takes a pass over every row, which most bursts are spared.
        let are_many = is_too_much(&Vec::from_iter(burst.vanished.keys()));
        if are_many && !may_hold {
            return None;
        }
        burst.holding = are_many && is_too_much(&Vec::from_iter(&unexplained(&burst.vanished)));
        // A spool whose files come and go for ever is one burst, which must not remember them all.
        if !burst.holding && burst.vanished.len() as u64 > 2 * burst.files[0] + FEW as u64 {
            burst.vanished.retain(|path, _| is_open(path));
        }
        Some(burst.holding)
    }
}

impl Burst {
    fn shrinkage(&self, tree: usize) -> u64 {
        self.files[tree].saturating_sub(self.lowest.0[tree])
    }

    /// It is also over once the tree has grown back.
    fn is_over(&self, present: u64, now: Instant) -> bool {
        now >= self.last + BURST_GAP || (!self.holding && present + 1 >= self.files[0])
    }
}
