//! Gathering the facts about a path from the flags, the files of rules and the memory, and
//! remembering what they keep local.

use std::{cell::RefCell, collections::BTreeSet, io};

use relayfile_state::{RelPath, kept::Mark};

use super::{
    Facts, List, Match, Memory, Reason, Rule, Verdict, credentials, judge, refusal,
    sources::{DirRules, Sources},
};
use crate::{
    config::Config,
    local::{Disk, Entries, Node},
    scope::Scope,
};

/// Installed packages, and editors' temporaries.
const DEFAULTS: &str = "node_modules *.writer-tmp-* *.swp *.swo *.swx *~ .#* .goutputstream-* \
    .~lock.*# *___jb_tmp___ *___jb_old___ .nfs[0-9a-f]*";

pub struct Rules {
    scope: Scope,
    credential_files: BTreeSet<RelPath>,
    flags: List,
    defaults: List,
    sources: Sources,
    memory: Memory,
    /// The facts of the directory that was last asked about, since its files come one after another.
    last_dir: RefCell<Option<(RelPath, Facts)>>,
}

/// What stands at a path.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Subject {
    Dir,
    /// A file that this mirror has not sent, and that has not arrived.
    New {
        holds_key: bool,
    },
    /// A new journal file of an SQLite database.
    Journal,
    Synced,
}

impl Subject {
    /// A new file whose bytes have not been looked at.
    pub const UNREAD: Self = Self::New { holds_key: false };

    /// A new file, by the bytes that it has now.
    pub fn read(disk: &mut dyn Disk, path: &RelPath, node: Node) -> io::Result<Self> {
        if crate::scan::database_of(disk, path).is_some() {
            return Ok(Self::Journal);
        }
        let is_small = matches!(node, Node::File(it) if it.size <= credentials::MAX_KEY_FILE_BYTES);
        let reading = is_small.then(|| disk.read(path.as_str())).transpose()?;
        Ok(Self::New {
            holds_key: reading.is_some_and(|it| credentials::holds_private_key(&it.body)),
        })
    }
}

/// Tells a path that this mirror has sent, or that has arrived.
pub type IsSynced<'a> = &'a dyn Fn(&RelPath) -> bool;

impl Rules {
    /// The error names the pattern at fault. No file of rules is known until [`Self::refresh`].
    pub fn new(config: &Config, scope: &Scope, memory: Memory) -> Result<Self, String> {
        let flags = List::of_words("of --ignore", config.ignore.iter().map(String::as_str));
        Ok(Self {
            scope: scope.clone(),
            credential_files: config.credential_files.clone(),
            flags: flags.map_err(|error| format!("--ignore: {error}"))?,
            defaults: List::of_words("among the defaults", DEFAULTS.split(' '))?,
            sources: Sources::new(config.gitignore.then(|| config.local_dir.clone())),
            memory,
            last_dir: RefCell::default(),
        })
    }

    pub fn file_names(&self) -> &'static [&'static str] {
        self.sources.file_names()
    }

    /// The files of rules in `dir` that cannot be read, by name, and why.
    pub fn faults(&self, dir: &RelPath) -> impl Iterator<Item = (&'static str, &str)> {
        self.sources
            .of(dir)
            .into_iter()
            .flat_map(DirRules::faults)
            .map(|(name, why)| (name, &**why))
    }

    pub fn verdict(&self, path: &RelPath, subject: Subject) -> Verdict {
        judge(self.facts(path, subject))
    }

    /// Like [`Self::verdict`], for what is on disk: if a rule keeps it local, that is remembered.
    pub fn admit(&mut self, path: &RelPath, subject: Subject) -> Verdict {
        let verdict = self.verdict(path, subject);
        match &verdict {
            Verdict::Stays(Reason::OwnRule(found)) => self.mark(&found.top, Some(Mark::ByOwnRule)),
            Verdict::Stays(Reason::GitRule(found)) if self.memory.mark(&found.top).is_none() => {
                self.mark(&found.top, Some(Mark::ByGit))
            }
            // git has come to track it.
            Verdict::Leaves if self.memory.mark(path) == Some(Mark::ByGit) => self.mark(path, None),
            _ => {}
        }
        verdict
    }

    /// Why nothing new in the directory can leave, so that it need not be looked into.
    pub fn closes(&mut self, dir: &RelPath) -> Option<Reason> {
        let Verdict::Stays(reason) = self.admit(dir, Subject::Dir) else { return None };
        let has_released =
            self.memory.has_released_below(dir) || self.flags.reaches_into(dir.as_str());
        let has_exceptions = match reason {
            Reason::Barred(_) | Reason::Excluded => false,
            Reason::OwnRule(_) => has_released,
            _ => has_released || self.sources.tracks_within(dir),
        };
        (!has_exceptions).then_some(reason)
    }

    /// The service has a file at a path that has never been synced, where the disk may have `ours`.
    /// If the name is being kept local, the peer's file must not open the way for what is written there.
    pub fn note_arrival(&mut self, path: &RelPath, ours: Option<Subject>) {
        if self.memory.mark(path) == Some(Mark::Deleted) {
            self.mark(path, None);
        }
        let may_match = !self.flags.is_empty() || self.sources.has_own_rules(path);
        if (ours.is_none() && !may_match) || self.memory.mark(path).is_some() {
            return;
        }
        match self.verdict(path, ours.unwrap_or(Subject::UNREAD)).reason() {
            Some(Reason::OwnRule(_)) => self.mark(path, Some(Mark::ByOwnRule)),
            Some(Reason::GitRule(_)) if ours.is_some() => self.mark(path, Some(Mark::ByGit)),
            Some(Reason::Journal) => {}
            Some(_) if ours.is_some() => self.mark(path, Some(Mark::ByOwnRule)),
            _ => {}
        }
    }

    /// Brings the rules of `dir` in step with the disk, and returns whether they have changed. What a
    /// rule that has gone was keeping is remembered first, in case it has not been seen yet.
    pub fn refresh(
        &mut self,
        disk: &mut dyn Disk,
        (dir, entries): (&RelPath, Option<&Entries>),
        is_synced: IsSynced<'_>,
    ) -> bool {
        let new = self.sources.read(disk, dir, entries);
        let old = self.sources.of(dir).cloned().unwrap_or_default();
        if new.weakens(&old)
            && let Err(error) = self.walk(disk, dir, is_synced, &mut |_, _| {})
        {
            tracing::warn!("cannot tell all that the earlier rules of {dir}/ kept local: {error}");
        }
        let has_changed = !new.says_the_same_as(&old);
        self.sources.set(dir, new);
        if has_changed {
            self.last_dir.take();
        }
        has_changed
    }

    /// Shows `visit` each new file in the open directories below `top`, with its verdict by name.
    /// The rules of `top` and above it must be known. A directory that may not be listed is passed over.
    pub fn walk(
        &mut self,
        disk: &mut dyn Disk,
        top: &RelPath,
        is_synced: IsSynced<'_>,
        visit: &mut dyn FnMut(RelPath, Verdict),
    ) -> io::Result<()> {
        let mut dirs = vec![top.clone()];
        while let Some(dir) = dirs.pop() {
            let entries = match disk.list(dir.as_str()) {
                Err(error) if crate::scan::is_lasting(&error) => continue,
                entries => entries?,
            };
            if dir != *top {
                self.refresh(disk, (&dir, Some(&entries)), is_synced);
            }
            for (name, node) in entries {
                let Some(path) = name.to_str().and_then(|it| dir.join(it).ok()) else { continue };
                match node {
                    Node::Dir => dirs.extend(self.closes(&path).is_none().then_some(path)),
                    _ if is_synced(&path) => {}
                    _ => visit(path.clone(), self.admit(&path, Subject::UNREAD)),
                }
            }
        }
        Ok(())
    }

    /// Forgets the rules of the directories below `dir` that `is_gone` picks.
    pub fn forget_below(&mut self, dir: &RelPath, is_gone: impl Fn(&RelPath) -> bool) {
        if self.sources.forget_below(dir, is_gone) {
            self.last_dir.take();
        }
    }

    pub fn mark_unless_released(&mut self, path: &RelPath, mark: Mark) {
        self.mark(path, self.memory.mark(path).max(Some(mark)));
    }

    pub(super) fn mark(&mut self, path: &RelPath, mark: Option<Mark>) {
        let last_dir = self.last_dir.get_mut();
        if self.memory.set(path, mark) {
            last_dir.take_if(|(dir, _)| dir.starts_with(path));
        }
    }

    /// What the memory has learnt since this was last asked.
    pub fn take_marks(&mut self, disk: &mut dyn Disk) -> Vec<(RelPath, Option<Mark>)> {
        let is_gone = |path: &RelPath| matches!(disk.stat(path.as_str()), Ok(Node::Absent));
        self.memory.prune(is_gone);
        self.memory.take_changes()
    }

    fn facts(&self, path: &RelPath, subject: Subject) -> Facts {
        let is_dir = subject == Subject::Dir;
        let (mut facts, is_lifted) = self.descend(self.above(path), path, is_dir);
        facts.is_excluded =
            if is_dir { self.scope.excludes_dir(path) } else { self.scope.excludes(path) };
        match subject {
            Subject::Dir => {}
            Subject::Journal => facts.is_journal = true,
            Subject::Synced => {
                facts.is_synced = true;
                facts.remembered = self.memory.mark(path);
            }
            Subject::New { holds_key } => {
                facts.is_credential = holds_key || credentials::is_named_like_one(path);
                facts.is_generated = !is_lifted && (self.scope.conventions().is_generated)(path);
                let stem = stem_of_temporary(path.name());
                facts.is_temporary = stem.is_some() && !is_lifted;
                let stem =
                    stem.filter(|it| !it.is_empty()).and_then(|it| path.parent().join(it).ok());
                facts.stem = stem.map(|stem| {
                    let mut facts = self.facts(&stem, Subject::UNREAD);
                    // It is the temporary that is kept, and the other name may be syncing.
                    let matches = [&mut facts.own_rule, &mut facts.git_rule].into_iter().flatten();
                    matches.filter(|it| it.top == stem).for_each(|it| it.top = path.clone());
                    Box::new(facts)
                });
            }
        }
        facts
    }

    /// What a path inherits from the directories above it.
    fn above(&self, path: &RelPath) -> Facts {
        let mut last_dir = self.last_dir.borrow_mut();
        if let Some((_, facts)) = last_dir.as_ref().filter(|it| it.0.as_str() == path.split().0) {
            return facts.clone();
        }
        let dirs: Vec<_> = path.ancestors().chain([RelPath::root()]).collect();
        let mut facts = Facts::default();
        for dir in dirs.iter().rev() {
            if !dir.is_root() {
                facts = self.descend(facts, dir, true).0;
            }
            let fault = || Some(self.sources.of(dir)?.faults().next()?.1.clone());
            facts.unknown_rules = facts.unknown_rules.or_else(fault);
        }
        *last_dir = Some((path.parent(), facts.clone()));
        facts
    }

    /// Adds what is said of the last name. As in git, no file's `!` lets anything back in below an
    /// ignored directory. Returns also whether one lifts the defaults.
    fn descend(&self, above: Facts, path: &RelPath, is_dir: bool) -> (Facts, bool) {
        let Facts { own_rule, git_rule, default, remembered, unknown_rules, .. } = above;
        let barrier = refusal(path, &self.credential_files);
        let facts = Facts { barrier, unknown_rules, ..Facts::default() };
        let (mark, flag) =
            (self.memory.mark(path), self.flags.last_match(path.as_str(), is_dir, false));
        let is_open = own_rule.is_none() && git_rule.is_none() && default.is_none();
        let releases = |it: &Rule| it.is_exception() && (is_open || it.is_spelled_out());
        if mark == Some(Mark::Released) || flag.as_ref().is_some_and(releases) {
            return (Facts { is_released: true, ..facts }, true);
        }
        let said = self.sources.say(path, is_dir);
        let is_lifted = [&said.own, &said.git].into_iter().flatten().any(|it| it.is_exception());
        let found = |rule: Option<Rule>| {
            rule.filter(|it| !it.is_exception()).map(|rule| Match { top: path.clone(), rule })
        };
        let by_default = || found(self.defaults.last_match(path.name(), is_dir, false));
        let facts = Facts {
            own_rule: own_rule.or_else(|| found(flag)).or_else(|| found(said.own)),
            is_tracked: said.is_tracked,
            remembered: mark.max(remembered),
            ..facts
        };
        // A submodule is tracked whatever ignores its place, and has rules of its own.
        if said.is_tracked {
            let remembered = facts.remembered.filter(|mark| *mark != Mark::ByGit);
            return (Facts { remembered, ..facts }, is_lifted);
        }
        let default = default.or_else(|| by_default().filter(|_| !is_lifted));
        (Facts { git_rule: git_rule.or_else(|| found(said.git)), default, ..facts }, is_lifted)
    }
}

/// The new files that would be sent by their names, for a start that has no engine yet.
pub fn leaving(
    (config, scope): (&Config, &Scope),
    disk: &mut dyn Disk,
    is_synced: IsSynced<'_>,
) -> io::Result<Vec<RelPath>> {
    let mut rules = Rules::new(config, scope, Memory::default()).map_err(io::Error::other)?;
    let (root, mut files) = (RelPath::root(), Vec::new());
    rules.refresh(disk, (&root, None), is_synced);
    rules.walk(disk, &root, is_synced, &mut |path, verdict| {
        files.extend(verdict.reason().is_none().then_some(path));
    })?;
    Ok(files)
}

/// `a.md`, for `a.md.tmp` and `a.md.tmp-1f`.
fn stem_of_temporary(name: &str) -> Option<&str> {
    name.strip_suffix(".tmp").or_else(|| Some(name.rsplit_once(".tmp-")?.0))
}
