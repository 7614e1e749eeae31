//! One side's count of what has vanished, and its verdict. It knows nothing of rows or disks.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

/// So few are never held.
pub const FEW: usize = 20;
const DELAY: Duration = Duration::from_millis(150);
/// More than a few are judged together, once they have stopped coming, or at the latest after this long.
const LULL: Duration = Duration::from_millis(300);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Deletes this close together are one burst.
const BURST_GAP: Duration = Duration::from_secs(10);
/// How long a new file may turn out to be the other half of a move.
const ARRIVAL_MEMORY: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Guard {
    burst: Option<Burst>,
    /// Deletes that have not been ruled on, and since when.
    pub waiting: BTreeMap<RelPath, Instant>,
    /// Those that may go ahead.
    pub cleared: BTreeSet<RelPath>,
    arrivals: BTreeMap<RelPath, (Hash, Instant)>,
    /// Held deletes of an earlier burst or run, by content; and those of them whose content has reappeared.
    inherited: BTreeSet<(Hash, RelPath)>,
    moved: Vec<RelPath>,
    pub due: Option<Instant>,
}

#[derive(Debug)]
struct Burst {
    began: Instant,
    last: Instant,
    /// Files in the tree when it began, and those of them that have vanished.
    tree: u64,
    vanished: BTreeMap<RelPath, Hash>,
    /// How many may vanish whatever their share.
    few: usize,
    held: bool,
}

/// The deletes whose wait is over.
#[derive(Debug, Default)]
pub struct Ruling {
    pub held: Vec<RelPath>,
    pub free: Vec<RelPath>,
}

impl Guard {
    pub fn note_arrival(&mut self, path: &RelPath, hash: Hash, now: Instant) {
        let is_new = self.arrivals.insert(path.clone(), (hash, now)).is_none();
        let same_content = self.inherited.range((hash, RelPath::root())..).next();
        if let Some(found) = same_content.filter(|(held, _)| is_new && *held == hash).cloned() {
            self.inherited.remove(&found);
            self.moved.push(found.1);
            self.due = Some(now);
        }
        if self.burst.as_ref().is_some_and(|burst| burst.held) {
            self.due.get_or_insert(now + LULL);
        }
    }

    /// A held delete whose burst is no longer known goes ahead by itself if its content reappears.
    pub fn note_held(&mut self, path: &RelPath, hash: Hash) {
        if !self.burst.as_ref().is_some_and(|burst| burst.vanished.contains_key(path)) {
            self.inherited.insert((hash, path.clone()));
        }
    }

    pub fn forget_old_arrivals(&mut self, now: Instant) {
        self.arrivals.retain(|_, (_, at)| now < *at + ARRIVAL_MEMORY);
    }

    /// Returns the deletes that were waiting, which are to start a burst of their own.
    pub fn end_burst(&mut self) -> Vec<RelPath> {
        self.burst = None;
        self.inherited.clear();
        std::mem::take(&mut self.waiting).into_keys().collect()
    }

    /// `tree` is how many files there are, and `few` how many may vanish whatever their share: none,
    /// if the service has forgotten them.
    pub fn add(&mut self, path: &RelPath, hash: Hash, tree: u64, few: usize, now: Instant) {
        if self.waiting.contains_key(path) {
            return;
        }
        let is_over = |burst: &mut Burst| now >= burst.last + BURST_GAP && self.waiting.is_empty();
        if let Some(over) = self.burst.take_if(is_over).filter(|over| over.held) {
            self.inherited.extend(over.vanished.into_iter().map(|(path, hash)| (hash, path)));
        }
        let burst = self.burst.get_or_insert(Burst {
            began: now,
            last: now,
            tree,
            vanished: BTreeMap::new(),
            few,
            held: false,
        });
        // A file that came during the burst was never part of the tree, but none is spared a reset.
        let was_in_tree = self.arrivals.remove(path).is_none_or(|(_, at)| at < burst.began);
        if was_in_tree || few == 0 {
            burst.vanished.insert(path.clone(), hash);
            burst.last = now;
            burst.few = burst.few.min(few);
        }
        self.waiting.insert(path.clone(), now);
        self.due.get_or_insert(now + DELAY);
    }

    /// `back` says that the file is there again, and so never vanished.
    pub fn forget(&mut self, path: &RelPath, back: bool) {
        self.waiting.remove(path);
        self.cleared.remove(path);
        if back && let Some(burst) = &mut self.burst {
            burst.vanished.remove(path);
        }
    }

    /// `share` is how much of the tree may vanish.
    pub fn review(&mut self, now: Instant, share: f64, more_to_come: bool) -> Ruling {
        self.due = None;
        let (Some(burst), Some(oldest)) = (&self.burst, self.waiting.values().min().copied())
        else {
            return Ruling::default();
        };
        let many = burst.vanished.len() > burst.few;
        if (more_to_come || (many && now < burst.last + LULL)) && now < oldest + LONGEST_WAIT {
            self.due = Some(now + LULL / 6);
            return Ruling::default();
        }
        let hold = many && self.is_too_much(burst, share);
        let ripe =
            self.waiting.extract_if(.., |_, since| now >= *since + DELAY).map(|(path, _)| path);
        let (held, free): (Vec<_>, Vec<_>) =
            ripe.partition(|path| hold && burst.vanished.contains_key(path));
        self.cleared.extend(free.iter().cloned());
        self.due = self.waiting.values().min().map(|since| *since + DELAY);
        if let Some(burst) = &mut self.burst {
            burst.held |= hold;
        }
        Ruling { held, free }
    }

    /// The held deletes that have turned out to be moves: a whole burst, once enough of it has.
    pub fn acquit(&mut self, share: f64) -> Vec<RelPath> {
        let mut moved = std::mem::take(&mut self.moved);
        let acquitted =
            self.burst.as_ref().is_some_and(|burst| burst.held && !self.is_too_much(burst, share));
        if let Some(burst) = self.burst.as_mut().filter(|_| acquitted) {
            burst.held = false;
            moved.extend(burst.vanished.keys().cloned());
        }
        moved
    }

    /// Each arrival accounts for one vanished file with its content.
    fn is_too_much(&self, burst: &Burst, share: f64) -> bool {
        let mut unclaimed = BTreeMap::<Hash, usize>::new();
        burst.vanished.values().for_each(|hash| *unclaimed.entry(*hash).or_default() += 1);
        for (hash, _) in self.arrivals.values() {
            unclaimed.entry(*hash).and_modify(|count| *count = count.saturating_sub(1));
        }
        let lost: usize = unclaimed.values().sum();
        lost > burst.few && lost as f64 > share * burst.tree as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(n: u64) -> RelPath {
        RelPath::new(&format!("f{n}")).unwrap()
    }

    /// Deletes `count` files of `tree`, one every `gap` ms, of which `moved` reappear; returns how many are held.
    fn held(tree: u64, count: u64, gap: u64, moved: u64) -> usize {
        let (mut guard, start, mut held) = (Guard::default(), Instant::now(), 0);
        for ms in 0..count * gap + 1000 {
            let now = start + Duration::from_millis(ms);
            if ms % gap == 0 && ms / gap < count {
                let (n, hash) = (ms / gap, Hash::of((ms / gap).to_string()));
                guard.add(&path(n), hash, tree, FEW, now);
                guard.arrivals.extend((n < moved).then(|| (path(tree + n), (hash, now))));
            }
            if guard.due.is_some_and(|due| due <= now) {
                held += guard.review(now, 0.5, false).held.len();
            }
        }
        assert!(guard.waiting.is_empty());
        held
    }

    #[test]
    fn a_burst_is_held_when_it_is_both_many_and_most() {
        assert_eq!(held(20, 20, 1, 0), 0);
        assert_eq!(held(200, 100, 1, 0), 0);
        assert_eq!(held(200, 101, 1, 0), 101);
    }

    #[test]
    fn a_slow_burst_is_counted_whole() {
        assert_eq!(held(60, 60, 500, 0), 30);
    }

    #[test]
    fn a_file_that_came_during_a_burst_is_held_like_any_other_that_the_service_forgot() {
        let (mut guard, start) = (Guard::default(), Instant::now());
        guard.add(&path(0), Hash::of("0"), 3, FEW, start);
        assert_eq!(guard.review(start + DELAY, 0.5, false).free, [path(0)]);
        let later = start + Duration::from_secs(1);
        guard.note_arrival(&path(3), Hash::of("3"), later);
        for n in 1..=3 {
            guard.add(&path(n), Hash::of(n.to_string()), 3, 0, later);
        }
        assert_eq!(guard.review(later + LULL, 0.5, false).held, [1, 2, 3].map(path));
    }

    #[test]
    fn a_hold_ends_when_the_content_reappears_after_a_later_burst() {
        let (mut guard, start) = (Guard::default(), Instant::now());
        guard.add(&path(0), Hash::of("0"), 1, 0, start);
        assert_eq!(guard.review(start + LULL, 0.5, false).held, [path(0)]);
        let later = start + BURST_GAP;
        guard.add(&path(1), Hash::of("1"), 9, FEW, later);
        guard.note_arrival(&path(2), Hash::of("0"), later);
        assert_eq!(guard.acquit(0.5), [path(0)]);
    }

    #[test]
    fn moved_content_does_not_count() {
        assert_eq!(held(100, 100, 1, 100), 0);
        assert_eq!(held(100, 100, 1, 40), 100);
    }
}
