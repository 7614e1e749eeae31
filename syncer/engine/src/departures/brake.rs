//! The brake on mass deletes: one side's count of what has vanished, and whether that is too much.
//!
//! Deletes come in two ways. `rm -r` is over in a moment, so its deletes all wait here and are counted
//! together. A slow script has had some carried out already, so the tree is also compared with what
//! it was when the burst began. Steady work, which creates as much as it deletes, does neither.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

use super::{Side, watch::GRACE};
use crate::paths::Totals;

/// So few are never held.
const FEW: usize = 20;
/// More than a few are judged together, once they have stopped coming. A peer's come in waves, one a
/// round trip.
const LOCAL_LULL: Duration = Duration::from_millis(300);
const REMOTE_LULL: Duration = Duration::from_secs(1);
/// On a busy machine `rm -r` takes longer than the grace to remove more than a few, so even the first
/// deletes wait this long while others follow closely.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// They wait no longer than this for a lull, unless the tree is still shrinking.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Deletes this close together are one burst.
const BURST_GAP: Duration = Duration::from_secs(10);

/// Numbers of files.
#[derive(Debug, Clone, Copy)]
pub struct Tree {
    pub synced: u64,
    /// On the side in question.
    pub present: u64,
}

#[derive(Debug, Default)]
pub struct Brake(Option<Burst>);

#[derive(Debug)]
struct Burst {
    /// When it began: all files, and those that do not begin with a dot. `rm -r *` can take all of a
    /// project and be a small share of a tree that has a large `.venv`.
    files: [u64; 2],
    vanished: BTreeMap<RelPath, Hash>,
    last: Instant,
    /// The fewest files that there have been, and since when.
    lowest: (u64, Instant),
    /// How many may vanish whatever their share.
    few: usize,
    holding: bool,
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

    /// `forgotten` says that the service has lost the file, so that even a few are too many.
    /// `others_wait` says that some earlier departure has not been ruled on.
    pub fn count(
        &mut self,
        (path, hash): (&RelPath, Hash),
        trees: [Tree; 2],
        (forgotten, others_wait): (bool, bool),
        now: Instant,
    ) {
        let present = trees[0].present;
        self.0.take_if(|burst| {
            !others_wait && burst.is_over(present, now) && !burst.vanished.contains_key(path)
        });
        let burst = self.0.get_or_insert_with(|| Burst {
            files: trees.map(|tree| tree.synced),
            vanished: BTreeMap::new(),
            last: now,
            lowest: (present, now),
            few: FEW,
            holding: false,
        });
        if burst.vanished.insert(path.clone(), hash).is_none() {
            burst.last = now;
        }
        if present < burst.lowest.0 {
            burst.lowest = (present, now);
        }
        burst.few = if forgotten { 0 } else { burst.few };
    }

    /// So many files that were there all along have only now been listed.
    pub fn note_discovered(&mut self, files: u64) {
        if let Some(burst) = &mut self.0 {
            (burst.files, burst.lowest.0) =
                (burst.files.map(|it| it + files), burst.lowest.0 + files);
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
        let has_shrunk = burst.files[0].saturating_sub(burst.lowest.0) > burst.few as u64;
        let is_busy =
            more_to_come || (burst.vanished.len() > burst.few && now < burst.last + LOCAL_LULL);
        (is_busy && now < oldest + LONGEST_WAIT)
            || (now < burst.last + GRACE && now < oldest + FIRST_WAIT)
            || (has_shrunk && !burst.holding && now < burst.lowest.1 + lull)
    }

    /// Whether to hold the burst. `unexplained` picks the files that are really lost, and `is_open`
    /// those whose deletes have not been let go. The workspace has `elsewhere` more files than `trees` count.
    /// Nothing, if it might, but `may_hold` says not yet.
    pub fn judge(
        &mut self,
        (trees, elsewhere, share): ([Tree; 2], u64, f64),
        may_hold: bool,
        unexplained: impl FnOnce(&BTreeMap<RelPath, Hash>) -> Vec<RelPath>,
        is_open: impl Fn(&RelPath) -> bool,
    ) -> Option<bool> {
        let Some(burst) = &mut self.0 else { return Some(false) };
        let is_too_much = |lost: &[&RelPath]| {
            let visible: Vec<_> =
                lost.iter().copied().filter(|path| Totals::is_visible(path)).collect();
            [lost, &visible].iter().zip(burst.files).zip(trees).any(|((lost, files), tree)| {
                let sudden = lost.iter().filter(|path| is_open(path)).count();
                let gradual = lost.len().min(files.saturating_sub(tree.present) as usize);
                let count = sudden.max(gradual);
                count > burst.few
                    && count as f64 > share * (files + elsewhere) as f64
                    && share < 1.0
            })
        };
        // Finding out what has moved takes a pass over every row, which most bursts are spared.
        let are_many = is_too_much(&Vec::from_iter(burst.vanished.keys()));
        if are_many && !may_hold {
            return None;
        }
        let holding = are_many && is_too_much(&Vec::from_iter(&unexplained(&burst.vanished)));
        burst.holding = holding;
        // A spool whose files come and go for ever is one burst, which must not remember them all.
        if !holding && burst.vanished.len() as u64 > 2 * burst.files[0] + FEW as u64 {
            burst.vanished.retain(|path, _| is_open(path));
        }
        Some(holding)
    }
}

impl Burst {
    /// It is also over once the tree has grown back.
    fn is_over(&self, present: u64, now: Instant) -> bool {
        now >= self.last + BURST_GAP || (!self.holding && present + 1 >= self.files[0])
    }
}
