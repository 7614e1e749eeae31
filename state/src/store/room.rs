//! Which versions give way when the history is over its size.

use std::collections::{BTreeSet, HashMap, VecDeque};

/// What the smallest version counts as, which bounds their number.
const BLOCK_BYTES: u64 = 4 << 10;
/// Where room is short, a path that has more than a few versions may take one share of it.
const FEW: usize = 2;
const SHARES: u64 = 8;

pub fn footprint(size: u64) -> u64 {
    size.div_ceil(BLOCK_BYTES).max(1).saturating_mul(BLOCK_BYTES)
}

/// The indexes of the versions that must go for the rest to weigh no more than `limit`. Each is a
/// path and a weight, oldest first.
///
/// A log that grows all day would push every other file out. So a path that has many versions, and
/// more than its share, gives up its own first.
pub fn excess(versions: &[(String, u64)], limit: u64) -> Vec<usize> {
    let mut paths = HashMap::<&str, (VecDeque<usize>, u64)>::new();
    for (index, (path, weight)) in versions.iter().enumerate() {
        let (own, total) = paths.entry(path).or_default();
        own.push_back(index);
        *total += weight;
    }
    let busy = paths.iter().filter(|(_, (own, _))| own.len() > FEW);
    let mut busy: BTreeSet<_> = busy.map(|(path, (_, total))| (*total, *path)).collect();
    let mut left: BTreeSet<_> = (0..versions.len()).collect();
    let (mut weight, mut gone) = (versions.iter().map(|it| it.1).sum::<u64>(), Vec::new());
    while weight > limit {
        let hog = busy.last().filter(|(total, _)| *total > limit / SHARES).map(|(_, path)| *path);
        let Some(path) = hog.or_else(|| Some(&versions[*left.first()?].0)) else { break };
        let Some((own, total)) = paths.get_mut(path) else { break };
        let Some(oldest) = own.pop_front() else { break };
        busy.remove(&(*total, path));
        *total -= versions[oldest].1;
        busy.extend((own.len() > FEW).then_some((*total, path)));
        weight -= versions[oldest].1;
        left.remove(&oldest);
        gone.push(oldest);
    }
    gone
}
