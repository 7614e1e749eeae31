//! Patterns in gitignore syntax, by which a user picks paths of a mirror.

use relayfile_state::RelPath;

use crate::policy::List;

#[derive(Debug, Clone, Default)]
pub struct Patterns {
    rules: List,
    /// Matches any name in a directory of which some pattern matches everything.
    dirs: List,
    stems: Vec<Stem>,
}

impl Patterns {
    /// The error names the pattern at fault.
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        let whole = |pattern: &String| match names_of(pattern) {
            (_, names) if names.is_empty() => "**".into(),
            (true, names) => format!("/{}/", names.join("/")),
            (false, names) => format!("{}/", names.join("/")),
        };
        let dirs: Vec<_> = patterns.iter().filter(|it| !it.starts_with('!')).map(whole).collect();
        Ok(Self {
            rules: List::of_words("", patterns.iter().map(String::as_str))?,
            dirs: List::of_words("", dirs.iter().map(String::as_str))?,
            stems: patterns.iter().map(|pattern| Stem::of(pattern)).collect(),
        })
    }

    /// A pattern that matches a directory matches all that is in it.
    pub fn matches(&self, file: &RelPath) -> bool {
        !self.is_empty() && picks(&self.rules, file)
    }

    pub fn is_empty(&self) -> bool {
        self.stems.is_empty()
    }

    /// Whether every file that the directory could hold matches.
    pub fn covers(&self, dir: &RelPath) -> bool {
        !self.is_empty()
            && dir.join("any").is_ok_and(|child| picks(&self.dirs, &child))
            && !self.stems.iter().any(|stem| stem.is_exception && stem.is_in_line_with(dir))
    }

    /// Whether a pattern singles out directories below this one.
    pub fn forks_at(&self, dir: &RelPath) -> bool {
        let depth = dir.as_path().iter().count();
        self.stems.iter().any(|stem| depth < stem.depth && stem.is_in_line_with(dir))
    }

    /// Whatever matches is at or below one of these.
    pub fn tops(&self) -> impl Iterator<Item = &RelPath> {
        self.stems.iter().filter(|stem| !stem.is_exception).map(|stem| &stem.top)
    }
}

/// The rule for the nearest name decides, so that `!` can pick files out of a directory that matches.
fn picks(list: &List, file: &RelPath) -> bool {
    let path = file.as_str();
    let dirs = path.rmatch_indices('/').map(|(end, _)| (&path[..end], true));
    let mut names = [(path, false)].into_iter().chain(dirs);
    let found = names.find_map(|(path, is_dir)| list.last_match(path, is_dir, false));
    found.is_some_and(|rule| !rule.is_exception())
}

/// Where a pattern can match.
#[derive(Debug, Clone)]
struct Stem {
    /// Its names before the first wildcard. It matches nothing but this and what is below.
    top: RelPath,
    /// How many names it has, without a final one that matches any.
    depth: usize,
    is_exception: bool,
}

impl Stem {
    fn of(pattern: &str) -> Self {
        let rule = pattern.strip_prefix('!');
        let (is_anchored, names) = names_of(rule.unwrap_or(pattern));
        let is_plain = |name: &&str| is_anchored && !name.contains(['*', '?', '[', '\\']);
        let plain: Vec<_> = names.iter().copied().take_while(is_plain).collect();
        let top = RelPath::new(&plain.join("/")).unwrap_or_default();
        Self { top, depth: names.len(), is_exception: rule.is_some() }
    }

    fn is_in_line_with(&self, dir: &RelPath) -> bool {
        dir.starts_with(&self.top) || self.top.starts_with(dir)
    }
}

/// Whether a pattern starts from the top, and its names without the final ones that match any.
fn names_of(pattern: &str) -> (bool, Vec<&str>) {
    let pattern = pattern.trim_end();
    let is_anchored = pattern.trim_end_matches('/').contains('/');
    let mut names: Vec<_> = pattern.split('/').filter(|it| !["", "."].contains(it)).collect();
    if !pattern.ends_with('/') && names.pop_if(|it| ["*", "**"].contains(it)).is_some() {
        names.pop_if(|it| *it == "**");
    }
    (is_anchored, names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_picks_files_as_in_an_ignore_file() {
        let patterns = ["linear", "*.json", "!draft.json", "./top"].map(String::from);
        let patterns = Patterns::new(&patterns).unwrap();
        let paths = ["linear/a/b", "x/y.json", "x/draft.json", "top", "x/top"];
        let matched = paths.map(|path| patterns.matches(&RelPath::new(path).unwrap()));
        assert_eq!(matched, [true, true, false, true, false]);
        for bad in ["a[", "a\\", "../up", "#note"] {
            assert!(Patterns::new(&[bad.into()]).unwrap_err().contains(bad), "{bad}");
        }
    }
}
