//! The files of rules in each directory, and git's view from the top of each work tree.

use std::{
    collections::BTreeMap,
    io::ErrorKind::{NotADirectory, NotFound},
    path::PathBuf,
    sync::Arc,
};

use relayfile_state::{RelPath, row::Stamp};

use super::{List, MAX_FILE_BYTES, Repository, Rule};
use crate::local::{Disk, Entries, GitReading, Node, Witness};

pub const OWN_FILE: &str = ".relayignore";
pub const GIT_FILE: &str = ".gitignore";

#[derive(Default)]
pub(super) struct Sources {
    /// The mirror's path, under `--gitignore`.
    git_from: Option<PathBuf>,
    /// Only the directories that have any.
    dirs: BTreeMap<RelPath, DirRules>,
}

#[derive(Clone, Default)]
pub(super) struct DirRules {
    own: RuleFile,
    git: RuleFile,
    repository: Option<Arc<Repository>>,
    repository_fault: Option<Arc<str>>,
    witnesses: Arc<[Witness]>,
}

#[derive(Clone, Default)]
struct RuleFile {
    /// While the file has this, it is not read again.
    stamp: Option<Stamp>,
    /// As it could last be read.
    list: Arc<List>,
    fault: Option<Arc<str>>,
}

/// What the directories above a path say of its last name.
#[derive(Default)]
pub(super) struct Said {
    pub own: Option<Rule>,
    pub git: Option<Rule>,
    pub is_tracked: bool,
}

impl Sources {
    pub fn new(git_from: Option<PathBuf>) -> Self {
        Self { git_from, dirs: BTreeMap::new() }
    }

    pub fn file_names(&self) -> &'static [&'static str] {
        if self.git_from.is_some() { &[OWN_FILE, GIT_FILE] } else { &[OWN_FILE] }
    }

    pub fn of(&self, dir: &RelPath) -> Option<&DirRules> {
        self.dirs.get(dir)
    }

    pub fn has_own_rules(&self, path: &RelPath) -> bool {
        self.above(path.as_str()).any(|(rules, _)| !rules.own.list.is_empty())
    }

    /// The rules of `dir` as the disk has them now. Its `entries`, if they are at hand, spare a look.
    pub fn read(&self, disk: &mut dyn Disk, dir: &RelPath, entries: Option<&Entries>) -> DirRules {
        let mut rules = self.of(dir).cloned().unwrap_or_default();
        let place = |name| if dir.is_root() { String::from(name) } else { format!("{dir}/{name}") };
        let look = |disk: &mut dyn Disk, name: &str, file: &str| match entries {
            Some(entries) => {
                Ok(entries.iter().find(|it| it.0 == name).map_or(Node::Absent, |it| it.1))
            }
            None => disk.stat(file),
        };
        let mut read = |known: &mut RuleFile, name, parse: fn(&str, &[u8]) -> _| {
            let file = place(name);
            let found =
                look(disk, name, &file).and_then(|node| known.read(disk, &file, node, parse));
            match found {
                Ok(Ok(read)) => *known = read,
                Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                    *known = RuleFile::default()
                }
                Err(error) => known.fail(&file, format!("{error}; check its permissions")),
                Ok(Err(fault)) => known.fail(&file, fault),
            }
        };
        read(&mut rules.own, OWN_FILE, List::of_ours);
        let Some(mirror) = &self.git_from else { return rules };
        read(&mut rules.git, GIT_FILE, List::of_git);
        if !dir.is_root() && matches!(look(disk, ".git", &place(".git")), Ok(Node::Absent)) {
            (rules.repository, rules.repository_fault, rules.witnesses) = Default::default();
        } else if let Some(GitReading { found, witnesses }) =
            disk.read_git(mirror, dir, &rules.witnesses)
        {
            rules.witnesses = witnesses.into();
            rules.repository_fault = found.as_ref().err().map(|fault| fault.as_str().into());
            // git writes its index anew for much that changes no name in it.
            if let Ok(found) = found
                && found.as_ref() != rules.repository.as_deref()
            {
                rules.repository = found.map(Arc::new);
            }
        }
        rules
    }

    pub fn set(&mut self, dir: &RelPath, rules: DirRules) {
        match rules.witnesses.is_empty() && rules.says_the_same_as(&DirRules::default()) {
            true => drop(self.dirs.remove(dir)),
            false => drop(self.dirs.insert(dir.clone(), rules)),
        }
    }

    /// Forgets the directories below `dir` that `is_gone` picks.
    pub fn forget_below(&mut self, dir: &RelPath, is_gone: impl Fn(&RelPath) -> bool) -> bool {
        self.dirs.extract_if(dir.below(), |below, _| is_gone(below)).count() > 0
    }

    /// The nearest rules are the strongest, and git's end at the top of the work tree.
    pub fn say(&self, path: &RelPath, is_dir: bool) -> Said {
        let path = path.as_str();
        let own =
            self.above(path).find_map(|(it, tail)| it.own.list.last_match(tail, is_dir, false));
        let Some((repository, from_top)) = self.repository_of(path) else {
            let git =
                self.above(path).find_map(|(it, tail)| it.git.list.last_match(tail, is_dir, false));
            return Said { own, git, is_tracked: false };
        };
        if repository.tracked.has(from_top) {
            return Said { own, git: None, is_tracked: true };
        }
        let git = (self.above(path).take_while(|(_, tail)| tail.len() <= from_top.len()))
            .find_map(|(it, tail)| it.git.list.last_match(tail, is_dir, repository.folds_case))
            .or_else(|| repository.last_match(from_top, is_dir));
        Said { own, git, is_tracked: false }
    }

    pub fn tracks_within(&self, dir: &RelPath) -> bool {
        self.repository_of(dir.as_str()).is_some_and(|(it, tail)| it.tracked.has_within(tail))
    }

    fn repository_of<'a>(&'a self, path: &'a str) -> Option<(&'a Repository, &'a str)> {
        self.above(path).find_map(|(it, tail)| Some((it.repository.as_deref()?, tail)))
    }

    /// The directories above `path` that have rules, nearest first, each with `path` as seen from there.
    fn above<'a>(&'a self, path: &'a str) -> impl Iterator<Item = (&'a DirRules, &'a str)> {
        let splits = path.rmatch_indices('/').map(|(at, _)| (&path[..at], &path[at + 1..]));
        splits.chain([("", path)]).filter_map(|(dir, tail)| Some((self.dirs.get(dir)?, tail)))
    }
}

impl DirRules {
    /// Each file that cannot be read, by its name in the directory.
    pub fn faults(&self) -> impl Iterator<Item = (&'static str, &Arc<str>)> {
        let faults = [&self.own.fault, &self.git.fault, &self.repository_fault];
        let named = [OWN_FILE, GIT_FILE, ".git"].into_iter().zip(faults);
        named.filter_map(|(name, fault)| Some((name, fault.as_ref()?)))
    }

    pub fn says_the_same_as(&self, other: &Self) -> bool {
        let address = |it: &Self| it.repository.as_ref().map(Arc::as_ptr);
        (&self.own.list, &self.git.list) == (&other.own.list, &other.git.list)
            && address(self) == address(other)
            && self.faults().eq(other.faults())
    }

    /// Whether a rule that `earlier` had may no longer keep what it did.
    pub fn weakens(&self, earlier: &Self) -> bool {
        let loses = |new: &List, old: &List| !old.is_empty() && !new.only_adds_to(old);
        let (new, old) = (self.repository.as_deref(), earlier.repository.as_deref());
        loses(&self.own.list, &earlier.own.list)
            || loses(&self.git.list, &earlier.git.list)
            || old.is_some_and(|old| !old.has_no_more_rules_than(new))
    }
}

impl RuleFile {
    /// The outer error is the disk's, and the inner one says what is wrong with the file.
    fn read(
        &self,
        disk: &mut dyn Disk,
        file: &str,
        node: Node,
        parse: fn(&str, &[u8]) -> Result<List, String>,
    ) -> std::io::Result<Result<Self, String>> {
        let too_long = || format!("it is over {MAX_FILE_BYTES} bytes; shorten it");
        Ok(match node {
            Node::File(stamp) if self.stamp == Some(stamp) => Ok(self.clone()),
            Node::File(stamp) if stamp.size > MAX_FILE_BYTES as u64 => Err(too_long()),
            Node::File(_) => {
                let reading = disk.read(file)?;
                let list = reading.body.held().ok_or_else(too_long).and_then(|it| parse(file, it));
                list.map(|list| Self { stamp: reading.stamp, list: list.into(), fault: None })
            }
            Node::Symlink(_) => {
                Err("it is a symlink, which is not followed; put a copy there".into())
            }
            _ => Ok(Self::default()),
        })
    }

    fn fail(&mut self, file: &str, why: String) {
        (self.stamp, self.fault) = (None, Some(format!("{file} cannot be read: {why}").into()));
    }
}
