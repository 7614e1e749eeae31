//! Which new local paths stay local. A rule never deletes, and never stops a path that the service has.

use std::{
    collections::BTreeMap,
    io::ErrorKind::{NotADirectory, NotFound},
    iter,
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use relayfile_state::{Hash, RelPath, row::Kind};

use super::{Disk, Reading};
use crate::{providers::is_generated, remote::Body};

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
    flags: Gitignore,
    defaults: Gitignore,
    gitignore: bool,
    /// By the directory that they govern, then by their place in [`Self::file_names`].
    files: BTreeMap<RelPath, BTreeMap<usize, RuleFile>>,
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
        Ok(Self { flags, defaults, gitignore, files: BTreeMap::new() })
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
        if !present {
            return (self.forget(dir, rank), None);
        }
        let file = dir.as_path().join(self.file_names(dir)[rank]);
        match disk.read(&file.to_string_lossy()) {
            // Its body is the link's target, which must not be taken for a rule.
            Ok(reading) if reading.content.kind == Kind::Symlink => {
                (false, Some("it is a symlink, which is not followed; put a copy there".into()))
            }
            Ok(Reading { body: Body::Bytes(bytes), .. }) if bytes.len() <= MAX_FILE_BYTES => {
                self.load(dir, rank, &bytes)
            }
            Ok(_) => (false, Some(format!("it is over {MAX_FILE_BYTES} bytes"))),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                (self.forget(dir, rank), None)
            }
            Err(error) => (false, Some(error.to_string())),
        }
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
        let compiled = compile_file(bytes);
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
        let strongest_first = iter::once((&self.flags, path.as_str()))
            .chain(self.files_above(path.as_str()))
            .chain([(&self.defaults, path.name())]);
        strongest_first
            .map(|(rules, tail)| rules.matched(tail, is_dir))
            .find(|verdict| !verdict.is_none())
            .map_or_else(|| !is_dir && is_generated(path), |verdict| verdict.is_ignore())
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

fn compile_file(bytes: &[u8]) -> Compiled {
    let text = String::from_utf8_lossy(bytes);
    let mut compiled = compile(text.trim_start_matches('\u{feff}').split(['\r', '\n']));
    if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        compiled.fault = Some("it is not UTF-8 text; save it as UTF-8".into());
    }
    compiled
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
    fn a_file_that_is_not_utf8_is_named_as_such() {
        let (_, fault) =
            Rules::new(&[], false).unwrap().load(&RelPath::root(), 0, b"\xff\xfea\0\n\0");
        assert!(fault.unwrap().contains("UTF-8"));
    }

    #[test]
    fn flags_beat_nearer_files_which_beat_further_ones_and_the_defaults() {
        let mut rules = Rules::new(&["secret.tmp".into()], false).unwrap();
        rules.load(&RelPath::root(), 0, b"*.log\n!*.tmp\n");
        rules.load(&RelPath::new("keep").unwrap(), 0, b"!/*.log\n");
        let paths = ["a.log", "keep/a.log", "keep/deep/a.log", "a.tmp", "secret.tmp"];
        assert_eq!(paths.map(|path| ignored(&rules, path)), [true, false, true, false, true]);
    }
}
