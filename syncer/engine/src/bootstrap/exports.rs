//! Which subtrees to fetch as one stream each. What no export takes is left to reads.

use std::collections::BTreeSet;

use relayfile_state::RelPath;

/// Each file counts for this much more than its content, so that empty ones are not free.
const RECORD_BYTES: u64 = 256;
/// An export may bring a quarter more than is wanted: that still beats a round trip a file.
const SURPLUS_DIVISOR: u64 = 4;

#[derive(Debug, Clone, Copy)]
pub struct ExportLimits {
    /// Fewer wanted files than this are as quick to read.
    pub min_files: usize,
    pub max_files: usize,
    pub max_bytes: u64,
    /// The most wanted files over all exports together.
    pub budget: usize,
}

/// `wanted` is sorted, with sizes; `sizes_below` gives every remote file below a directory, wanted or
/// not. Returns each directory with the number of wanted files below it.
pub fn choose_exports<I: Iterator<Item = u64>>(
    wanted: &[(RelPath, u64)],
    sizes_below: impl Fn(&RelPath) -> I,
    refused: &BTreeSet<RelPath>,
    mut limits: ExportLimits,
) -> Vec<(RelPath, usize)> {
    let mut chosen = Vec::new();
    let mut candidates = vec![(RelPath::root(), wanted)];
    while let Some((dir, mut files)) = candidates.pop() {
        if files.len() < limits.min_files.max(1) {
            continue;
        }
        if files.len() <= limits.budget
            && !refused.contains(&dir)
            && is_worth_it(files, sizes_below(&dir), limits)
        {
            limits.budget -= files.len();
            chosen.push((dir, files.len()));
            continue;
        }
        while let Some(child) = files.last().and_then(|(path, _)| path.step_from(&dir)) {
            let below = files
                .iter()
                .rev()
                .take_while(|(path, _)| *path != child && path.starts_with(&child))
                .count();
            let (rest, part) = files.split_at(files.len() - below.max(1));
            candidates.extend((below > 0).then_some((child, part)));
            files = rest;
        }
    }
    chosen
}

fn is_worth_it(
    wanted: &[(RelPath, u64)],
    all: impl Iterator<Item = u64>,
    limits: ExportLimits,
) -> bool {
    let add = |sum: u64, size: u64| sum.saturating_add(size).saturating_add(RECORD_BYTES);
    let useful = wanted.iter().map(|(_, size)| *size).fold(0, add);
    let most = useful.saturating_add(useful / SURPLUS_DIVISOR).min(limits.max_bytes);
    let mut total = 0;
    all.enumerate().all(|(count, size)| {
        total = add(total, size);
        total <= most && size < u64::MAX && count < limits.max_files
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY: ExportLimits = ExportLimits {
        min_files: 4,
        max_files: usize::MAX,
        max_bytes: u64::MAX,
        budget: usize::MAX,
    };

    /// Ten files of 1,000 bytes in each of `a`, `b/c` and `b/d`, and one beside them.
    fn choose(have: &str, refused: &[&str], limits: ExportLimits) -> Vec<String> {
        let in_dirs = ["a", "b/c", "b/d"]
            .into_iter()
            .flat_map(|dir| (0..10).map(move |n| format!("{dir}/{n}")));
        let all: BTreeSet<_> =
            in_dirs.chain(["b.txt".into()]).map(|path| RelPath::new(&path).unwrap()).collect();
        let wanted: Vec<_> = all
            .iter()
            .filter(|path| !path.as_str().starts_with(have))
            .map(|path| (path.clone(), 1000))
            .collect();
        let refused = refused.iter().map(|dir| RelPath::new(dir).unwrap()).collect();
        let chosen =
            choose_exports(&wanted, |dir| all.range(dir.below()).map(|_| 1000), &refused, limits);
        chosen.into_iter().map(|(dir, _)| dir.to_string()).collect()
    }

    #[test]
    fn the_largest_subtrees_that_are_mostly_missing_and_fit_are_chosen() {
        assert_eq!(choose("nothing", &[], ANY), ["."]);
        assert_eq!(choose("a/0", &[], ANY), ["."]);
        assert_eq!(choose("b/c", &[], ANY), ["a", "b/d"]);
        assert_eq!(choose("nothing", &[""], ANY), ["a", "b"]);
        assert_eq!(
            choose("nothing", &[], ExportLimits { max_bytes: 15_000, ..ANY }),
            ["a", "b/c", "b/d"]
        );
        assert_eq!(choose("nothing", &[], ExportLimits { budget: 25, ..ANY }), ["a", "b/c"]);
        assert_eq!(choose("nothing", &[""], ExportLimits { min_files: 11, ..ANY }), ["b"]);
    }
}
