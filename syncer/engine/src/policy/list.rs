//! A list of patterns, read and matched as git does. Every pattern of ours goes through this.

use std::{fmt, sync::Arc};

use gix_glob::{Pattern, pattern::Case, wildmatch::Mode};

/// Hundreds of times a long ignore file. Every rule is held in memory and tried on each new path.
pub const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct List {
    /// Where it stands, as in "the rule `*.log` in .gitignore".
    place: Arc<str>,
    patterns: Vec<Arc<Pattern>>,
}

/// One line of a list.
#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pattern: Arc<Pattern>,
    place: Arc<str>,
}

impl List {
    /// One of git's files, in which every line means something, if only that nothing matches.
    pub fn of_git(file: &str, bytes: &[u8]) -> Result<Self, String> {
        if bytes.contains(&0) {
            return Err("it is not UTF-8 text; save it as UTF-8".into());
        }
        // As git does, so that a last line loses its CR like any other.
        let text = [bytes, b"\n"].concat();
        let patterns = gix_ignore::parse(&text, false).map(|(pattern, ..)| pattern.into());
        Ok(Self { place: format!("in {file}").into(), patterns: patterns.collect() })
    }

    /// A file that was written for us, in which a line that can match nothing is a mistake.
    pub fn of_ours(file: &str, bytes: &[u8]) -> Result<Self, String> {
        let text = String::from_utf8_lossy(bytes);
        let lines = text.trim_start_matches('\u{feff}').split_terminator(['\r', '\n']);
        for line in lines.filter(|line| !line.starts_with('#')) {
            if line.contains(char::REPLACEMENT_CHARACTER) {
                return Err("it is not UTF-8 text; save it as UTF-8".into());
            }
            check(line)?;
        }
        match text.contains('\n') {
            true => Self::of_git(file, bytes),
            false => Self::of_git(file, text.replace('\r', "\n").as_bytes()),
        }
    }

    /// Patterns that were given one by one. The error names the one at fault.
    pub fn of_words<'a>(
        place: &str,
        words: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, String> {
        let mut patterns = Vec::new();
        for word in words {
            let (bang, rest) = word.split_at(usize::from(word.starts_with('!')));
            if rest.split('/').any(|name| name == "..") {
                return Err(format!("`{word}` leads outside the mirror"));
            }
            check(word)?;
            // A shell completes names in this way.
            let anchored = rest.strip_prefix('.').filter(|rest| rest.starts_with('/'));
            let rest = if [".", "./"].contains(&rest) { "*" } else { anchored.unwrap_or(rest) };
            let line = format!("{bang}{rest}");
            let parsed = gix_ignore::parse(line.as_bytes(), false).next();
            let nothing = || format!("`{word}` matches nothing; write a leading # as \\#");
            patterns.push(parsed.ok_or_else(nothing)?.0.into());
        }
        Ok(Self { place: place.into(), patterns })
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// The last rule that matches `path`, which is relative to the list's directory.
    pub fn last_match(&self, path: &str, is_dir: bool, folds_case: bool) -> Option<Rule> {
        let name_at = path.rfind('/').map(|slash| slash + 1);
        let found =
            self.patterns.iter().rfind(|it| matches(it, (path, name_at), is_dir, folds_case));
        found.map(|pattern| Rule { pattern: pattern.clone(), place: self.place.clone() })
    }

    /// Drops the rules that match the directory.
    pub(super) fn spare(&mut self, dir: &str, folds_case: bool) {
        let name_at = dir.rfind('/').map(|slash| slash + 1);
        self.patterns.retain(|it| !matches(it, (dir, name_at), true, folds_case));
    }

    /// Whether a `!` rule spells out a way that leads below the directory.
    pub(super) fn reaches_into(&self, dir: &str) -> bool {
        let leads_there = |pattern: &Pattern| {
            let mut names = pattern.text.split(|byte| *byte == b'/');
            for name in dir.split('/') {
                match names.next() {
                    Some(b"**") => return true,
                    Some(glob) if gix_glob::wildmatch(glob.into(), name.into(), Mode::empty()) => {}
                    _ => return false,
                }
            }
            names.next().is_some()
        };
        self.patterns.iter().any(|it| it.is_negative() && leads_there(it))
    }

    /// Whether all that `earlier` ignored is sure to be ignored still.
    pub(super) fn only_adds_to(&self, earlier: &Self) -> bool {
        let added = self.patterns.strip_prefix(&earlier.patterns[..]);
        added.is_some_and(|added| added.iter().all(|it| !it.is_negative()))
    }
}

impl Rule {
    /// Whether it begins with `!`.
    pub fn is_exception(&self) -> bool {
        self.pattern.is_negative()
    }

    /// Whether it has a directory in it, and so does not match by the last name alone.
    pub(super) fn is_spelled_out(&self) -> bool {
        self.pattern.text.contains(&b'/')
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` {}", self.pattern, self.place)
    }
}

fn matches(pattern: &Pattern, path: (&str, Option<usize>), is_dir: bool, folds: bool) -> bool {
    let case = if folds { Case::Fold } else { Case::Sensitive };
    let mode = Mode::NO_MATCH_SLASH_LITERAL;
    pattern.matches_repo_relative_path(path.0.into(), path.1, Some(is_dir), case, mode)
}

/// Refuses what git takes in silence, and matches with nothing.
fn check(pattern: &str) -> Result<(), String> {
    let (mut letters, mut is_open) = (pattern.chars(), false);
    while let Some(letter) = letters.next() {
        match letter {
            '\\' if letters.next().is_none() => {
                return Err(format!("`{pattern}` ends in a backslash; write a directory with /"));
            }
            '[' | ']' => is_open = letter == '[',
            _ => {}
        }
    }
    match is_open {
        true => Err(format!("`{pattern}` has an unclosed [; close it, or write \\[")),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_file_gives_the_same_rules_however_it_was_saved() {
        let plain = List::of_ours("f", b"target/\n*.log\n").unwrap();
        for text in
            ["\u{feff}target/\r\n\r\n*.log", "# b\n\ntarget/  \n*.log\n\n", "target/\r*.log\r"]
        {
            assert_eq!(List::of_ours("f", text.as_bytes()).unwrap(), plain, "{text:?}");
        }
    }

    #[test]
    fn a_line_that_cannot_mean_what_its_author_did_is_named() {
        for (bytes, cause) in [
            (&b"\xff\xfea\0\n\0"[..], "not UTF-8"),
            (b"caf\xe9\n", "not UTF-8"),
            (b"secret[.yml\n", "unclosed"),
            (b"build\\\n", "backslash"),
        ] {
            assert!(List::of_ours("f", bytes).unwrap_err().contains(cause), "{bytes:?}");
        }
        assert!(List::of_ours("f", b"# caf\xe9 [\n\\[a\n").is_ok());
    }
}
