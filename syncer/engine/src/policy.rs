//! Whether a path may leave this sandbox, whether one may arrive in it, and why.
//!
//! [`judge`] alone decides the first, as a function of [`Facts`], and [`refusal`] the second. The facts
//! come from `rules`, which follows the files of rules, and from `memory`, which outlives them: a peer
//! or a checkout can take a rule away, and that must not publish what it was keeping.

mod credentials;
mod git;
mod list;
mod memory;
mod release;
mod rules;
mod sources;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt, path::Path, sync::Arc};

use relayfile_state::{RELAY_DIR, RelPath, kept::Mark};

pub use self::{
    credentials::holds_private_key,
    git::{OuterRules, Repository, Tracked},
    list::{List, MAX_FILE_BYTES, Rule},
    memory::Memory,
    rules::{IsSynced, Rules, Subject, leaving},
    sources::{GIT_FILE, OWN_FILE},
};

/// Their hooks and settings run code, and hold passwords.
const VERSION_CONTROL: [&str; 6] = [".git", ".hg", ".svn", ".bzr", "_darcs", ".jj"];

/// What is known of one local file, or of a directory with no exception in it.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    /// Why nothing of this name ever travels.
    pub barrier: Option<Barrier>,
    pub is_excluded: bool,
    /// Whether it is a new journal file of an SQLite database.
    pub is_journal: bool,
    /// Whether this mirror has sent the path, or it has arrived.
    pub is_synced: bool,
    /// By `add`, or by `--ignore '!PATTERN'`.
    pub is_released: bool,
    /// Of `--ignore`, or in a `.relayignore`.
    pub own_rule: Option<Match>,
    pub is_tracked: bool,
    pub git_rule: Option<Match>,
    /// How the path is remembered, or for one that is not synced a directory above it.
    pub remembered: Option<Mark>,
    /// Why some rules are not known.
    pub unknown_rules: Option<Arc<str>>,
    pub is_credential: bool,
    /// A default that no `!` rule lifts.
    pub default: Option<Match>,
    /// Whether the `relayfile` command writes it for this mirror alone, and no `!` rule lifts that.
    pub is_generated: bool,
    /// Whether it is named `*.tmp` or `*.tmp-*`, and no `!` rule lifts that.
    pub is_temporary: bool,
    /// The facts of such a name without that suffix.
    pub stem: Option<Box<Facts>>,
}

/// A rule, and the path or the topmost directory above it that it matches.
#[derive(Debug, Clone, PartialEq)]
pub struct Match {
    pub top: RelPath,
    pub rule: Rule,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Barrier {
    VersionControl,
    OwnCredentials,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Leaves,
    /// It has a temporary's name, so it leaves only if it is still there at a flush.
    Delayed,
    /// It waits until the rules can be read.
    Unknown(Arc<str>),
    Stays(Reason),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
    Barred(Barrier),
    Excluded,
    OwnRule(Match),
    GitRule(Match),
    Remembered,
    /// git tracks it as it is, and a workspace that has most of the repository lacks it.
    Deleted,
    /// It is read together with its database.
    Journal,
    /// The service has a file of this name, which came while the name was being kept local.
    Shadowed,
    Credential,
    Default(Match),
    Generated,
}

/// The first of these that applies decides.
pub fn judge(facts: Facts) -> Verdict {
    use Verdict::*;
    // `git add -f` overrules git's own rules, and what they once kept. A checkout can make a path
    // tracked too, so that overrules nothing of ours.
    let remembered = facts.remembered.filter(|mark| !facts.is_tracked || *mark != Mark::ByGit);
    let unless_unknown = |verdict| facts.unknown_rules.map_or(verdict, Unknown);
    match remembered {
        _ if let Some(barrier) = facts.barrier => Stays(Reason::Barred(barrier)),
        _ if facts.is_excluded => Stays(Reason::Excluded),
        _ if facts.is_journal => Stays(Reason::Journal),
        _ if facts.is_released => Leaves,
        Some(_) if facts.is_synced => Stays(Reason::Shadowed),
        None if facts.is_synced => Leaves,
        _ if let Some(found) = facts.own_rule => Stays(Reason::OwnRule(found)),
        None if facts.is_tracked => unless_unknown(Leaves),
        _ if let Some(found) = facts.git_rule => Stays(Reason::GitRule(found)),
        _ if let Some(Stays(reason)) = facts.stem.map(|stem| judge(*stem)) => Stays(reason),
        Some(Mark::Deleted) => Stays(Reason::Deleted),
        Some(_) => Stays(Reason::Remembered),
        _ if facts.is_credential => Stays(Reason::Credential),
        _ if let Some(found) = facts.default => Stays(Reason::Default(found)),
        _ if facts.is_generated => Stays(Reason::Generated),
        _ if facts.is_temporary => unless_unknown(Delayed),
        _ => unless_unknown(Leaves),
    }
}

impl Verdict {
    pub fn reason(&self) -> Option<&Reason> {
        if let Self::Stays(reason) = self { Some(reason) } else { None }
    }
}

impl Reason {
    /// Whether somebody has to say what becomes of the file before a flush can pass.
    pub fn fails_flush(&self) -> bool {
        matches!(self, Self::Remembered | Self::Deleted | Self::Shadowed)
    }

    /// Whether it may be somebody's work after all, and no rule of theirs says otherwise.
    pub fn is_named(&self) -> bool {
        self.fails_flush() || matches!(self, Self::Credential | Self::Generated)
    }
}

/// Many paths share each of these, so none has the path in it.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ADD: &str = "`relayfile-mount add PATH` sends it";
        match self {
            Self::Barred(barrier) => write!(f, "{barrier}"),
            Self::Excluded => {
                f.write_str("--exclude matches it, so it is neither fetched nor sent")
            }
            Self::OwnRule(found) | Self::GitRule(found) | Self::Default(found) => {
                write!(f, "the ignore rule {} matches it, so it stays local", found.rule)
            }
            Self::Remembered => write!(
                f,
                "it was kept local by a rule that has gone; {ADD}, and a rule in .relayignore keeps it local"
            ),
            Self::Deleted => write!(
                f,
                "the workspace has most of this clone and not this file, so a peer has probably deleted \
                 it; remove it, or {ADD}"
            ),
            Self::Journal => f.write_str("its commits are sent as part of its database"),
            Self::Shadowed => write!(
                f,
                "a peer's file came while its name was being kept local, so edits stay here; {ADD}, \
                 and `restore PATH` drops them"
            ),
            Self::Credential => write!(f, "it looks like a credential, so it stays local; {ADD}"),
            Self::Generated => {
                write!(f, "the relayfile command writes this file, so it stays local; {ADD}")
            }
        }
    }
}

impl fmt::Display for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::VersionControl => "a version control folder is never sent or fetched",
            Self::OwnCredentials => "the mount's own credentials are never sent or fetched",
        })
    }
}

/// Why nothing at `path` may arrive or leave, whatever else is said of it.
pub fn refusal(path: &RelPath, credential_files: &BTreeSet<RelPath>) -> Option<Barrier> {
    match path.as_str().split('/').any(is_version_control) {
        true => Some(Barrier::VersionControl),
        false => credential_files.contains(path).then_some(Barrier::OwnCredentials),
    }
}

/// Some file systems take `.GIT` for `.git`.
fn is_version_control(name: &str) -> bool {
    VERSION_CONTROL.iter().any(|folder| folder.eq_ignore_ascii_case(name))
}

/// Why a symlink that fails [`link_may_travel`] is left out.
pub const LEADS_OUTSIDE: &str =
    "the symlink leads outside the mirror, or into .relay or a version control folder";

/// Whether a symlink at `path` stays among the mirror's files. `..` may only lead its target: after a
/// name, which may be another link, nobody can tell where it goes.
pub fn link_may_travel(path: &RelPath, target: &[u8]) -> bool {
    /// What Linux takes.
    const MAX_TARGET_BYTES: usize = 4095;
    let target = std::str::from_utf8(target).ok().filter(|it| it.len() <= MAX_TARGET_BYTES);
    let Some(target) = target else { return false };
    let names = target.split('/').filter(|name| !["", "."].contains(name));
    let climbs = names.clone().take_while(|name| *name == "..").count();
    let plain = !target.is_empty() && !target.contains('\0') && Path::new(target).is_relative();
    let is_open = |name: &str| {
        name != ".." && !name.eq_ignore_ascii_case(RELAY_DIR) && !is_version_control(name)
    };
    plain && climbs <= path.ancestors().count() && names.skip(climbs).all(is_open)
}
