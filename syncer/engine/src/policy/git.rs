//! What git knows of a work tree, besides the `.gitignore` files that are in the mirror.

use super::{List, Rule};

/// As seen from one directory of the mirror: the top of a work tree, or the top of the mirror.
#[derive(Debug, Default, PartialEq)]
pub struct Repository {
    outer_rules: Vec<OuterRules>,
    pub tracked: Tracked,
    /// `core.ignoreCase`.
    pub folds_case: bool,
}

/// A `.gitignore` above the mirror, `info/exclude`, or the user's own list.
#[derive(Debug, PartialEq)]
pub struct OuterRules {
    pub list: List,
    /// The way from the directory that the list is about to ours: empty, or ending in a slash.
    pub prefix: String,
}

impl Repository {
    /// `outer_rules` are strongest first.
    pub fn new(mut outer_rules: Vec<OuterRules>, tracked: Tracked, folds_case: bool) -> Self {
        // A project ignores the folder that a workspace is mounted in, so as not to commit it. That
        // does not mean that none of the work in there is to be stored.
        for OuterRules { list, prefix } in &mut outer_rules {
            prefix.match_indices('/').for_each(|(end, _)| list.spare(&prefix[..end], folds_case));
        }
        outer_rules.retain(|it| !it.list.is_empty());
        Self { outer_rules, tracked, folds_case }
    }

    pub(super) fn has_no_more_rules_than(&self, other: Option<&Self>) -> bool {
        self.outer_rules.iter().all(|it| other.is_some_and(|other| other.outer_rules.contains(it)))
    }

    pub(super) fn last_match(&self, path: &str, is_dir: bool) -> Option<Rule> {
        self.outer_rules.iter().find_map(|OuterRules { list, prefix }| {
            list.last_match(&format!("{prefix}{path}"), is_dir, self.folds_case)
        })
    }
}

/// The paths in git's index, packed end to end.
#[derive(Debug, Default, PartialEq)]
pub struct Tracked {
    bytes: Vec<u8>,
    /// Where each begins and ends, in their order.
    spans: Vec<(usize, usize)>,
}

impl Tracked {
    pub fn new<'a>(paths: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut paths: Vec<_> = paths.collect();
        paths.sort();
        let mut tracked = Self::default();
        for path in paths {
            tracked.spans.push((tracked.bytes.len(), tracked.bytes.len() + path.len()));
            tracked.bytes.extend(path);
        }
        tracked
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.first_from(path) == Some(path.as_bytes())
    }

    /// A submodule counts as one path, and has its own index.
    pub(super) fn has_within(&self, dir: &str) -> bool {
        let start = format!("{dir}/");
        self.has(dir) || self.first_from(&start).is_some_and(|it| it.starts_with(start.as_bytes()))
    }

    fn first_from(&self, key: &str) -> Option<&[u8]> {
        let path = |(start, end): &(usize, usize)| &self.bytes[*start..*end];
        let at = self.spans.partition_point(|it| path(it) < key.as_bytes());
        self.spans.get(at).map(path)
    }
}
