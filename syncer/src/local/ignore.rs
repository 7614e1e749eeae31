//! Which new local paths stay local. A rule never deletes, and never stops a path that the service has.

use std::{
    collections::BTreeMap,
    io::ErrorKind::{NotADirectory, NotFound},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use relayfile_state::{Hash, RelPath};

use super::Disk;
use crate::remote::Body;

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
    /// By the directory that they govern, then by rank.
    files: BTreeMap<RelPath, BTreeMap<usize, (Hash, Compiled)>>,
}

impl Rules {
    pub fn new(flags: &[String], gitignore: bool) -> Result<Self, String> {
        let flags = compile(flags.iter().map(String::as_str))
            .whole()
            .map_err(|error| format!("--ignore: {error}"))?;
        Ok(Self {
            flags,
            defaults: compile(DEFAULTS.into_iter()).whole()?,
            gitignore,
            files: BTreeMap::new(),
        })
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
    /// what is wrong with the file; the lines that can be read still apply.
    pub fn reload(
        &mut self,
        disk: &mut dyn Disk,
        dir: &RelPath,
        rank: usize,
        present: bool,
    ) -> (bool, Option<String>) {
        let file = || dir.as_path().join(self.file_names(dir)[rank]);
        match present.then(|| disk.read(&file().to_string_lossy()).map(|reading| reading.body)) {
            Some(Ok(Body::Bytes(bytes))) if bytes.len() <= MAX_FILE_BYTES => {
                self.load(dir, rank, Some(&bytes))
            }
            Some(Ok(_)) => (false, Some(format!("it is over {MAX_FILE_BYTES} bytes"))),
            Some(Err(error)) if !matches!(error.kind(), NotFound | NotADirectory) => {
                (false, Some(error.to_string()))
            }
            _ => self.load(dir, rank, None),
        }
    }

    fn load(&mut self, dir: &RelPath, rank: usize, bytes: Option<&[u8]>) -> (bool, Option<String>) {
        let known = self.files.get(dir).and_then(|files| files.get(&rank));
        if known.map(|(hash, _)| *hash) == bytes.map(Hash::of) {
            return (false, known.and_then(|(_, compiled)| compiled.fault.clone()));
        }
        let files = self.files.entry(dir.clone()).or_default();
        let Some(bytes) = bytes else { return (files.remove(&rank).is_some(), None) };
        let text = String::from_utf8_lossy(bytes);
        let mut compiled = compile(text.trim_start_matches('\u{feff}').split(['\r', '\n']));
        if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            compiled.fault = Some("it is not UTF-8 text; save it as UTF-8".into());
        }
        let fault = compiled.fault.clone();
        files.insert(rank, (Hash::of(bytes), compiled));
        (true, fault)
    }

    /// As in git, nothing below an ignored directory can be let back in.
    pub fn ignores(&self, path: &RelPath, is_dir: bool) -> bool {
        path.ancestors().any(|dir| self.ignores_name(&dir, true)) || self.ignores_name(path, is_dir)
    }

    /// Judges the last name alone, for a walk that has judged the others.
    pub fn ignores_name(&self, path: &RelPath, is_dir: bool) -> bool {
        let text = path.as_str();
        let nearest_first = text
            .rmatch_indices('/')
            .map(|(at, _)| (&text[..at], &text[at + 1..]))
            .chain([("", text)]);
        let files = nearest_first.flat_map(|(dir, tail)| {
            self.files
                .get(dir)
                .into_iter()
                .flat_map(BTreeMap::values)
                .map(move |(_, file)| (&file.rules, tail))
        });
        let mut verdicts = [(&self.flags, text)]
            .into_iter()
            .chain(files)
            .chain([(&self.defaults, path.name())])
            .map(|(rules, tail)| rules.matched(tail, is_dir));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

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
            assert_eq!(rules.load(&RelPath::root(), 0, Some(text.as_bytes())), (true, None));
            assert_eq!(
                ["target/out", "a/run.log", "target"].map(|path| ignored(&rules, path)),
                [true, true, false]
            );
        }
    }

    #[test]
    fn a_file_that_is_not_utf8_is_named_as_such() {
        let (_, fault) =
            Rules::new(&[], false).unwrap().load(&RelPath::root(), 0, Some(b"\xff\xfea\0\n\0"));
        assert!(fault.unwrap().contains("UTF-8"));
    }

    #[test]
    fn flags_beat_nearer_files_which_beat_further_ones_and_the_defaults() {
        let mut rules = Rules::new(&["secret.tmp".into()], false).unwrap();
        rules.load(&RelPath::root(), 0, Some(b"*.log\n!*.tmp\n"));
        rules.load(&RelPath::new("keep").unwrap(), 0, Some(b"!/*.log\n"));
        let paths = ["a.log", "keep/a.log", "keep/deep/a.log", "a.tmp", "secret.tmp"];
        assert_eq!(paths.map(|path| ignored(&rules, path)), [true, false, true, false, true]);
    }
}
