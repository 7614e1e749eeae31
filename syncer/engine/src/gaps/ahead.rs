//! Reading ahead of a tool that walks lazy directories, which would otherwise pay a round trip a file.
//!
//! Looks that follow each other closely are one *walk*. From its third file on, a few of those that
//! come next are fetched. Each that is then opened widens the window, until exports take whole subtrees;
//! a reader who skips about earns nothing. Nothing is read outside the directory that all its looks were in.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    time::{Duration, Instant},
};

use relayfile_state::{RelPath, row::Row};

use super::{Showing, is_left_for_demand};
use crate::{bootstrap::Reach, paths::Paths, request::listing_position};

/// A longer pause ends a walk, unless it is the service that is being waited for.
const PAUSE: Duration = Duration::from_secs(2);
const FIRST_WINDOW: usize = 4;
const MAX_WINDOW: usize = 20_000;
/// In the place of half the cache, where that has no limit.
const MAX_BYTES_AHEAD: u64 = 256 << 20;
/// So many listings show a tool that descends.
const WALK_LISTINGS: usize = 3;
/// Each look of a walk pays for one page of a subtree's listing.
const FILES_PER_PAGE: u64 = 1000;
/// Where the service gives no totals, a subtree is listed after so many looks.
const LOOKS_WITHOUT_TOTAL: usize = 8;

#[derive(Debug)]
pub struct Walk {
    /// The directory that all its looks were in.
    top: RelPath,
    until: Instant,
    /// Whether they were in more than one.
    has_spread: bool,
    last_dir: Option<RelPath>,
    last_file: Option<RelPath>,
    listings: usize,
    opens: usize,
    /// Files that it needed: those that had been foreseen, the others, and the size of them all.
    hits: usize,
    misses: usize,
    bytes: u64,
    /// By [`Order`]: how often a file came after the one before.
    ascents: [usize; 3],
    foreseen: BTreeSet<RelPath>,
    /// The count of hits at which to look ahead again.
    next_plan: usize,
}

/// In which a tool takes the names of a directory.
#[derive(Debug, Clone, Copy)]
enum Order {
    /// As in `9`, `10`.
    Number,
    Name,
    Listing,
}

impl Order {
    /// A later one wins a tie.
    const ALL: [Self; 3] = [Self::Number, Self::Name, Self::Listing];

    fn key(self, path: &RelPath) -> (u64, RelPath) {
        let rank = match self {
            Self::Number => path.name().len() as u64,
            Self::Name => 0,
            Self::Listing => listing_position(path.name().as_ref()),
        };
        (rank, path.clone())
    }
}

impl Walk {
    /// The walk that a look in `dir` belongs to.
    fn reach<'a>(walk: &'a mut Option<Self>, dir: &RelPath, now: Instant) -> &'a mut Self {
        walk.take_if(|walk| walk.until < now);
        let walk = walk.get_or_insert_with(|| Self {
            top: dir.clone(),
            until: now,
            has_spread: false,
            last_dir: None,
            last_file: None,
            listings: 0,
            opens: 0,
            hits: 0,
            misses: 0,
            bytes: 0,
            ascents: [0; 3],
            foreseen: BTreeSet::new(),
            next_plan: 0,
        });
        walk.has_spread |= walk.top != *dir;
        walk.top = around(&walk.top, dir);
        walk.go_on(now);
        walk
    }

    pub fn go_on(&mut self, now: Instant) {
        self.until = now + PAUSE;
    }

    fn note_order(&mut self, file: &RelPath) {
        let Some(last) = self.last_file.replace(file.clone()) else { return };
        let dir = around(&last, file);
        let Some((before, after)) = last.step_from(&dir).zip(file.step_from(&dir)) else { return };
        for order in Order::ALL {
            self.ascents[order as usize] += usize::from(order.key(&before) < order.key(&after));
        }
    }

    fn order(&self) -> Order {
        Order::ALL.into_iter().max_by_key(|it| self.ascents[*it as usize]).unwrap_or(Order::Listing)
    }

    /// Whether it asks only for sizes, as `du` does, for which only some files need fetching.
    fn only_measures(&self) -> bool {
        self.opens == 0
    }
}

/// The nearest path that both are at or below.
fn around(one: &RelPath, other: &RelPath) -> RelPath {
    let mut tops = [one.clone()].into_iter().chain(one.ancestors());
    tops.find(|top| other.starts_with(top)).unwrap_or_default()
}

fn size_of(row: &Row) -> u64 {
    row.remote.version().map_or(0, |version| version.size)
}

/// The files below `top` that come after `file`, depth first.
fn following<'a>(
    paths: &'a Paths,
    (file, top): (&RelPath, &'a RelPath),
    order: Order,
) -> impl Iterator<Item = RelPath> + use<'a> {
    // Last first, each with whether it is a directory.
    let entries = move |dir: &RelPath| {
        let (files, dirs) = paths.children(dir);
        let files = files.into_iter().map(|(path, _)| (order.key(path), false));
        let mut all: Vec<_> = files.chain(dirs.iter().map(|it| (order.key(it), true))).collect();
        all.sort_unstable_by(|one, other| Reverse(one).cmp(&Reverse(other)));
        all
    };
    let (mut done, mut stack) = (file.clone(), Vec::new());
    std::iter::from_fn(move || {
        loop {
            match stack.pop() {
                Some(((_, dir), true)) => stack.extend(entries(&dir)),
                Some(((_, file), false)) => return Some(file),
                None if done == *top || done.is_root() => return None,
                None => {
                    let passed = order.key(&done);
                    done = done.parent();
                    stack.extend(entries(&done).into_iter().filter(|(key, _)| *key > passed));
                }
            }
        }
    })
}

impl Showing<'_> {
    /// Somebody is reading the directory.
    pub fn note_listing(&mut self, dir: &RelPath) {
        if self.fetching.scope.has_lazy() {
            let walk = Walk::reach(&mut self.gaps.walk, dir, self.fetching.clock.instant());
            walk.listings += usize::from(walk.last_dir.replace(dir.clone()).as_ref() != Some(dir));
            self.list_ahead(dir);
        }
    }

    /// Somebody has opened the lazy file, or with `is_opened` false is waiting for it.
    pub fn note_need(&mut self, file: &RelPath, is_opened: bool) {
        let walk = Walk::reach(&mut self.gaps.walk, &file.parent(), self.fetching.clock.instant());
        walk.opens += usize::from(is_opened);
        let is_hit = walk.foreseen.remove(file);
        if !is_hit && (is_opened || walk.last_file.as_ref() == Some(file)) {
            return;
        }
        walk.note_order(file);
        walk.bytes = walk.bytes.saturating_add(size_of(self.fetching.paths.row(file)));
        (walk.hits, walk.misses) =
            (walk.hits + usize::from(is_hit), walk.misses + usize::from(!is_hit));
        // A reader who has skipped about may have begun to read in order since.
        let is_foreseeable = walk.only_measures()
            || walk.misses <= 8 + 2 * walk.hits
            || walk.misses.is_multiple_of(16);
        let is_due = if is_hit { walk.hits >= walk.next_plan } else { walk.misses >= 3 };
        if is_due && is_foreseeable {
            self.list_ahead(&file.parent());
            self.fetch_ahead(file);
        }
    }

    /// Lists the largest subtree around `dir` that the walk has earned.
    fn list_ahead(&mut self, dir: &RelPath) {
        let Some(walk) = &self.gaps.walk else { return };
        if walk.listings < WALK_LISTINGS && walk.hits < FIRST_WINDOW {
            return;
        }
        let (looks, service) = (walk.listings + walk.hits, &self.fetching.service);
        let is_earned = |top: &RelPath| match service.files_below(top) {
            Some(total) => total <= looks as u64 * FILES_PER_PAGE,
            None => looks >= LOOKS_WITHOUT_TOTAL && service.frontier().is_below(top),
        };
        let around = [dir.clone()].into_iter().chain(dir.ancestors()).chain([RelPath::root()]);
        let within =
            |top: &RelPath| top.starts_with(&walk.top) && self.fetching.scope.is_lazy_dir(top);
        if let Some(top) = around.take_while(within).filter(is_earned).last()
            && !service.is_listing_tree_around(&top)
        {
            self.peek(&top, Reach::Tree);
        }
    }

    fn fetch_ahead(&mut self, file: &RelPath) {
        let Self { gaps, fetching, cache, .. } = self;
        let Some(walk) = &mut gaps.walk else { return };
        let (paths, top, only_measures) =
            (&*fetching.paths, walk.top.clone(), walk.only_measures());
        let is_needed = |path: &RelPath| {
            let row = paths.row(path);
            is_left_for_demand(fetching.scope, path, row)
                && (!only_measures || size_of(row).is_multiple_of(4))
        };
        let cost = |path: &RelPath| cache.estimate(size_of(paths.row(path)));
        let (most, mut unspent) = cache.room_ahead().unwrap_or((MAX_BYTES_AHEAD, MAX_BYTES_AHEAD));
        let mean = cache.estimate(walk.bytes / (walk.hits + walk.misses) as u64).max(16 << 10);
        // Whether each next file still fits in a window of so many.
        let window = |files: usize| {
            let mut left = (files, most.min(mean.saturating_mul(2 * files as u64)));
            move |path: &RelPath| {
                let rest = left.0.checked_sub(1).zip(left.1.checked_sub(cost(path)));
                rest.map(|rest| left = rest).is_some()
            }
        };
        let earned = walk.hits.saturating_mul(walk.hits);
        // One export is far cheaper than many windows, so a tool that descends gets the whole sooner.
        let all = || paths.below(&top).map(|(path, _)| path);
        let takes_all = walk.listings >= WALK_LISTINGS
            && !only_measures
            && !fetching.service.frontier().leads_to(&top)
            && all().all(window(earned.saturating_mul(32).min(MAX_WINDOW)));
        let next: Vec<_> = match takes_all {
            true => all().cloned().collect(),
            // Such a tool takes files and directories in different orders, so every need counts.
            false if only_measures => {
                let is_near = |it: &RelPath| walk.has_spread || it.split().0 == top.as_str();
                let next = following(paths, (file, &top), walk.order()).chain(all().cloned());
                let needs = walk.hits + walk.misses;
                (next.filter(|it| is_near(it) && is_needed(it)))
                    .take_while(window((needs.saturating_pow(3) / 2).min(MAX_WINDOW)))
                    .collect()
            }
            false => following(paths, (file, &top), walk.order())
                .take_while(window((FIRST_WINDOW + earned / 2).min(MAX_WINDOW)))
                .collect(),
        };
        // Early on, each hit may be the one that earns the whole.
        let is_early = !takes_all && walk.hits < 32;
        walk.next_plan =
            walk.hits + if is_early { 1 } else { (next.len() / 2).max(walk.hits / 64) };
        let new = next.into_iter().filter(|it| is_needed(it) && !fetching.fetcher.is_wanted(it));
        let fits =
            |path: &RelPath| unspent.checked_sub(cost(path)).map(|it| unspent = it).is_some();
        let new: Vec<_> = new.take_while(fits).collect();
        if walk.foreseen.len() > 2 * MAX_WINDOW {
            walk.foreseen.clear();
        }
        walk.foreseen.extend(new.iter().cloned());
        fetching.want_ahead(new, only_measures.then_some(top));
    }
}
