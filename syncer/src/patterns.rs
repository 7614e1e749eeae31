//! Patterns in gitignore syntax, by which a user picks paths of a mirror.

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use relayfile_state::RelPath;

#[derive(Debug, Clone)]
pub struct Patterns(Gitignore);

impl Default for Patterns {
    fn default() -> Self {
        Self(Gitignore::empty())
    }
}

impl Patterns {
    /// The error names the pattern at fault.
    pub fn new(patterns: &[String]) -> Result<Self, String> {
        let mut builder = GitignoreBuilder::new(".");
        builder.allow_unclosed_class(false);
        for pattern in patterns {
            if pattern.trim().is_empty() || pattern.starts_with('#') {
                return Err(format!("`{pattern}` matches nothing; write a leading # as \\#"));
            }
            if pattern.split('/').any(|name| name == "..") {
                return Err(format!("`{pattern}` leads outside the mirror"));
            }
            // A shell completes names in this way.
            let anchored = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/'));
            let line = if pattern == "." { "*" } else { anchored.unwrap_or(pattern) };
            builder.add_line(None, line).map_err(|error| error.to_string())?;
        }
        builder.build().map(Self).map_err(|error| error.to_string())
    }

    /// A pattern that matches a directory matches all that is in it.
    pub fn matches(&self, file: &RelPath) -> bool {
        !self.0.is_empty() && self.0.matched_path_or_any_parents(file.as_path(), false).is_ignore()
    }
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
        for bad in ["a[", "*.{log", "../up", "#note"] {
            assert!(Patterns::new(&[bad.into()]).unwrap_err().contains(bad), "{bad}");
        }
    }
}
