//! Which new local paths stay local. A rule never deletes, and never stops a path that the service has.

use std::{
    collections::BTreeMap,
    io::ErrorKind::{NotADirectory, NotFound},
    iter,
};

use bytes::Bytes;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use relayfile_state::{Hash, RelPath, row::Kind};

use super::{Disk, Reading};
use crate::{providers::is_generated, remote::Body, scope::Scope};

/// Hundreds of times a long ignore file. Every rule is held in memory and tried on each new path.
const MAX_FILE_BYTES: usize = 1 << 20;
const OWN_FILE: &str = ".relayignore";
const GIT_FILE: &str = ".gitignore";
const GIT_EXCLUDE_FILE: &str = ".git/info/exclude";

/// Version control folders, installed packages and editors' temporaries.
const DEFAULTS: [&str; 20] = [
    ".git",
    ".hg",
    ".svn",
    ".bzr",
    "_darcs",
    ".jj",
    "node_modules",
    "*.tmp",
    "*.tmp-*",
    "*.writer-tmp-*",
    "*.swp",
    "*.swo",
    "*.swx",
    "*~",
    ".#*",
    ".goutputstream-*",
    ".~lock.*#",
    "*___jb_tmp___",
    "*___jb_old___",
    ".nfs[0-9a-f]*",
];

#[derive(Clone)]
pub struct Rules {
    /// What it excludes stays local, whatever else is said of it.
    scope: Scope,
    flags: Gitignore,
    defaults: Gitignore,
    gitignore: bool,
    /// By the directory that they govern, then by their place in [`Self::file_names`].
    files: BTreeMap<RelPath, BTreeMap<usize, RuleFile>>,
    /// Why a file's rules are not known, by the same two keys.
    unreadable: BTreeMap<RelPath, BTreeMap<usize, String>>,
}

#[derive(Clone)]
struct RuleFile {
    /// Of the bytes that were compiled, so that an unchanged file is not compiled again.
    hash: Hash,
    compiled: Compiled,
}

impl Rules {
    pub fn new(flags: &[String], gitignore: bool) -> Result<Self, String> {
        let flags = compile(flags.iter().map(String::as_str))
            .whole()
            .map_err(|error| format!("--ignore: {error}"))?;
        let defaults = compile(DEFAULTS.into_iter()).whole()?;
        let (scope, files, unreadable) = Default::default();
        Ok(Self { scope, flags, defaults, gitignore, files, unreadable })
    }

    pub fn within(self, scope: &Scope) -> Self {
        Self { scope: scope.clone(), ..self }
    }

    fn excludes(&self, path: &RelPath, is_dir: bool) -> bool {
        if is_dir { self.scope.excludes_dir(path) } else { self.scope.excludes(path) }
    }

    /// The files that hold `dir`'s rules, relative to it, strongest first.
    pub fn file_names(&self, dir: &RelPath) -> &'static [&'static str] {
        match (self.gitignore, dir.is_root()) {
            (false, _) => &[OWN_FILE],
            (true, false) => &[OWN_FILE, GIT_FILE],
            (true, true) => &[OWN_FILE, GIT_FILE, GIT_EXCLUDE_FILE],
        }
    }

    /// Reads the `rank`th of those files, if it may be `present`. Says whether the rules changed, and
    /// what is wrong with the file. Its sound lines still apply; if it cannot be read, its earlier ones do.
    pub fn reload(
        &mut self,
        disk: &mut dyn Disk,
        dir: &RelPath,
        rank: usize,
        present: bool,
    ) -> (bool, Option<String>) {
        let file = dir.as_path().join(self.file_names(dir)[rank]);
        let file = file.to_string_lossy();
        let read = if present { read_rules(disk, &file) } else { Ok(None) };
        let reason = read.as_ref().err().map(|fault| format!("{file} cannot be read: {fault}"));
        let toggled = self.set_unreadable(dir, rank, reason);
        let (changed, fault) = match read {
            Ok(Some(bytes)) => self.load(dir, rank, &bytes),
            Ok(None) => (self.forget(dir, rank), None),
            Err(fault) => (false, Some(fault)),
        };
        (changed || toggled, fault)
    }

    /// Why nobody can tell whether `path` is meant to stay local: a file of rules above it cannot be read.
    pub fn is_unreadable(&self, path: &RelPath) -> Option<&str> {
        if self.unreadable.is_empty() {
            return None;
        }
        let mut dirs = path.ancestors().chain([RelPath::root()]);
        dirs.find_map(|dir| self.unreadable.get(&dir)?.values().next()).map(String::as_str)
    }

    /// Says whether the file has just become unreadable, or readable.
    fn set_unreadable(&mut self, dir: &RelPath, rank: usize, reason: Option<String>) -> bool {
        if let Some(reason) = reason {
            return self.unreadable.entry(dir.clone()).or_default().insert(rank, reason).is_none();
        }
        let Some(files) = self.unreadable.get_mut(dir) else { return false };
        let was_unreadable = files.remove(&rank).is_some();
        if files.is_empty() {
            self.unreadable.remove(dir);
        }
        was_unreadable
    }

    /// Says whether the file had been loaded.
    fn forget(&mut self, dir: &RelPath, rank: usize) -> bool {
        self.files.get_mut(dir).is_some_and(|files| files.remove(&rank).is_some())
    }

    fn load(&mut self, dir: &RelPath, rank: usize, bytes: &[u8]) -> (bool, Option<String>) {
        let hash = Hash::of(bytes);
        let files = self.files.entry(dir.clone()).or_default();
        if let Some(known) = files.get(&rank).filter(|known| known.hash == hash) {
            return (false, known.compiled.fault.clone());
        }
        let compiled = compile(lines(&String::from_utf8_lossy(bytes)));
        let fault = compiled.fault.clone();
        files.insert(rank, RuleFile { hash, compiled });
        (true, fault)
    }

    /// As in git, nothing below an ignored directory can be let back in.
    pub fn ignores(&self, path: &RelPath, is_dir: bool) -> bool {
        path.ancestors().any(|dir| self.ignores_name(&dir, true)) || self.ignores_name(path, is_dir)
    }

    /// Judges the last name alone, for a walk that has judged the others.
    pub fn ignores_name(&self, path: &RelPath, is_dir: bool) -> bool {
        if self.excludes(path, is_dir) {
            return true;
        }
        let strongest_first = iter::once((&self.flags, path.as_str()))
            .chain(self.files_above(path.as_str()))
            .chain([(&self.defaults, path.name())]);
        strongest_first
            .map(|(rules, tail)| rules.matched(tail, is_dir))
            .find(|verdict| !verdict.is_none())
            .map_or_else(|| !is_dir && is_generated(path), |verdict| verdict.is_ignore())
    }

    /// Which rule ignores the path, and where it stands.
    pub fn why_ignored(&self, path: &RelPath, is_dir: bool) -> Option<String> {
        if self.excludes(path, is_dir) {
            return Some("--exclude matches it".into());
        }
        let mut outermost_first: Vec<_> = path.ancestors().map(|dir| (dir, true)).collect();
        outermost_first.reverse();
        outermost_first.push((path.clone(), is_dir));
        let (path, is_dir) =
            outermost_first.into_iter().find(|(it, is_dir)| self.ignores_name(it, *is_dir))?;
        let rule = |rules: &Gitignore, tail: &str, place: &str| {
            let verdict = rules.matched(tail, is_dir);
            verdict
                .inner()
                .map(|glob| format!("the ignore rule `{}` {place} matches it", glob.original()))
        };
        let in_files = path.ancestors().chain([RelPath::root()]).find_map(|dir| {
            self.files.get(&dir)?.iter().find_map(|(rank, file)| {
                let name = dir.as_path().join(self.file_names(&dir)[*rank]);
                rule(
                    &file.compiled.rules,
                    path.strip_prefix(&dir)?,
                    &format!("in {}", name.display()),
                )
            })
        });
        let found = rule(&self.flags, path.as_str(), "of --ignore").or(in_files);
        let found = found.or_else(|| rule(&self.defaults, path.name(), "among the defaults"));
        found.or_else(|| Some("the `relayfile` command writes it for this mirror alone".into()))
    }

    /// The rules of the directories above `path`, nearest first, each with `path` as seen from there.
    fn files_above<'a>(&'a self, path: &'a str) -> impl Iterator<Item = (&'a Gitignore, &'a str)> {
        let splits = path.rmatch_indices('/').map(|(at, _)| (&path[..at], &path[at + 1..]));
        splits.chain([("", path)]).flat_map(|(dir, tail)| {
            let files = self.files.get(dir).into_iter().flat_map(BTreeMap::values);
            files.map(move |file| (&file.compiled.rules, tail))
        })
    }
}

/// The sound lines of a list of patterns, and what is wrong with the first of the others.
#[derive(Clone)]
struct Compiled {
    rules: Gitignore,
    fault: Option<String>,
}

impl Compiled {
    fn whole(self) -> Result<Gitignore, String> {
        self.fault.map_or(Ok(self.rules), Err)
    }
}

/// The bytes of a file of rules; nothing, if it is not there.
fn read_rules(disk: &mut dyn Disk, file: &str) -> Result<Option<Bytes>, String> {
    match disk.read(file) {
        // Its body is the link's target, which must not be taken for a rule.
        Ok(reading) if reading.content.kind == Kind::Symlink => {
            Err("it is a symlink, which is not followed; put a copy there".into())
        }
        Ok(Reading { body: Body::Bytes(bytes), .. }) if bytes.len() <= MAX_FILE_BYTES => {
            let is_garbled = |line: &str| {
                line.contains('\0')
                    || (!line.starts_with('#') && line.contains(char::REPLACEMENT_CHARACTER))
            };
            if lines(&String::from_utf8_lossy(&bytes)).any(is_garbled) {
                return Err("it is not UTF-8 text; save it as UTF-8".into());
            }
            Ok(Some(bytes))
        }
        Ok(_) => Err(format!("it is over {MAX_FILE_BYTES} bytes; shorten it")),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        Err(error) => Err(format!("{error}; check its permissions")),
    }
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').split(['\r', '\n'])
}

fn compile<'a>(lines: impl Iterator<Item = &'a str>) -> Compiled {
    let mut builder = GitignoreBuilder::new(".");
    let mut fault = None;
    for line in lines {
        if let Err(error) = builder.add_line(None, line) {
            fault.get_or_insert(error.to_string());
        }
    }
    match builder.build() {
        Ok(rules) => Compiled { rules, fault },
        Err(error) => Compiled { rules: Gitignore::empty(), fault: Some(error.to_string()) },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ignored(rules: &Rules, path: &str) -> bool {
        rules.ignores(&RelPath::new(path).unwrap(), false)
    }

    #[test]
    fn the_defaults_apply_at_any_depth_and_spare_other_dotfiles() {
        let rules = Rules::new(&[], false).unwrap();
        for path in [".git/HEAD", "a/node_modules/x/i.js", "src/.a.rs.swp", "f.md~"] {
            assert!(ignored(&rules, path), "{path}");
        }
        for path in [".env", ".github/ci.yml", ".gitignore", "src/a.rs"] {
            assert!(!ignored(&rules, path), "{path}");
        }
    }

    #[test]
    fn a_file_gives_the_same_rules_however_it_was_saved() {
        for text in
            ["target/\n*.log\n", "\u{feff}target/\r\n\r\n*.log", "# build\n\ntarget/  \n*.log\n\n"]
        {
            let mut rules = Rules::new(&[], false).unwrap();
            assert_eq!(rules.load(&RelPath::root(), 0, text.as_bytes()), (true, None));
            assert_eq!(
                ["target/out", "a/run.log", "target"].map(|path| ignored(&rules, path)),
                [true, true, false]
            );
        }
    }

    #[test]
    fn flags_beat_nearer_files_which_beat_further_ones_and_the_defaults() {
        let mut rules = Rules::new(&["secret.tmp".into()], false).unwrap();
        rules.load(&RelPath::root(), 0, b"*.log\n!*.tmp\n");
        rules.load(&RelPath::new("keep").unwrap(), 0, b"!/*.log\n");
        let paths = ["a.log", "keep/a.log", "keep/deep/a.log", "a.tmp", "secret.tmp"];
        assert_eq!(paths.map(|path| ignored(&rules, path)), [true, false, true, false, true]);
        for (path, rule) in [
            ("keep/deep/a.log", "`*.log` in .relayignore"),
            ("secret.tmp", "`secret.tmp` of --ignore"),
            ("a/node_modules/b.log", "`node_modules` among the defaults"),
        ] {
            let why = rules.why_ignored(&RelPath::new(path).unwrap(), false).unwrap();
            assert_eq!(why, format!("the ignore rule {rule} matches it"));
        }
    }
}
