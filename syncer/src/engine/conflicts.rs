//! Conflict copies. The files under `.relay/conflicts/` are themselves the record of open conflicts.
//!
//! Bytes that a provider's schema refused are kept and settled in the same way, under another suffix.

use std::{collections::BTreeSet, io};

use relayfile_state::{MAX_NAME_BYTES, RelPath};

use super::Engine;
use crate::{
    local::Node,
    providers::{invalid_suffix, strip_invalid_suffix},
    request::Conflict,
};

const CONFLICTS_DIR: &str = ".relay/conflicts";
const RESOLVED_DIR: &str = ".relay/conflicts/resolved";
/// For the copies from a remote `/resolved`, which would pass for settled. No synced path has this name.
const ESCAPE_DIR: &str = ".relay/conflicts/.relay";
const SUFFIX: &str = ".local";
const MAX_REVISION_LETTERS: usize = 64;

impl Conflict {
    /// Whether the copy's bytes were refused by a schema, and did not lose to a peer's.
    pub(crate) fn is_invalid(&self) -> bool {
        strip_invalid_suffix(&self.copy).is_some()
    }

    pub(super) fn account(&self) -> String {
        let fate =
            if self.is_invalid() { "broke its provider's schema" } else { "lost a conflict" };
        format!("the local version {fate}, and is only in {}", self.copy)
    }
}

impl Engine {
    /// Moves `file` to `<remote path>.<base revision>.local`. It stays the same inode, so a writer that
    /// still holds it goes on writing to the copy.
    pub(super) fn keep_copy(
        &mut self,
        path: &RelPath,
        file: &str,
        revision: &str,
    ) -> io::Result<()> {
        let remote_path = self.config.root.join(path.as_str());
        let dir = if remote_path.starts_with("/resolved/") { ESCAPE_DIR } else { CONFLICTS_DIR };
        let stem = format!("{dir}{remote_path}");
        let is_invalid = self.invalid.get(path).is_some_and(|refused| {
            self.disk.read(file).is_ok_and(|reading| reading.content.hash == *refused)
        });
        let (label, suffix) = if is_invalid {
            (invalid_suffix(self.now.wall), "")
        } else {
            (spell_in_name(revision), SUFFIX)
        };
        let copy = self.move_to_free_name(file, |count| {
            let tail = format!("{label}{count}{suffix}");
            // A name with no room for the suffix becomes a directory.
            let joint = if path.name().len() + tail.len() < MAX_NAME_BYTES { '.' } else { '/' };
            format!("{stem}{joint}{tail}")
        })?;
        if self.invalid.remove(path).is_some() && is_invalid {
            tracing::warn!("{path} is set aside as {copy}; mend it, and save it again");
        } else {
            tracing::warn!(
                "conflict on {path}: the local version is kept as {copy}; settle it with `relayfile-mount resolve`"
            );
        }
        self.conflicts.insert(Conflict { path: path.clone(), copy });
        Ok(())
    }

    /// One of the path's open conflicts.
    pub(super) fn conflict_at(&self, path: &RelPath) -> Option<&Conflict> {
        self.copies_of(path).next()
    }

    fn copies_of(&self, path: &RelPath) -> impl Iterator<Item = &Conflict> + use<'_> {
        let first = Conflict { path: path.clone(), copy: String::new() };
        self.conflicts.range(&first..).take_while(move |conflict| conflict.path == first.path)
    }

    /// The open conflicts that a peer's write caused.
    pub(super) fn lost_to_peers(&self) -> impl Iterator<Item = &Conflict> {
        self.conflicts.iter().filter(|conflict| !conflict.is_invalid())
    }

    /// A version of the path has been stored, which settles those that its schema refused.
    pub(super) fn retire_invalid_copies(&mut self, path: &RelPath) {
        self.invalid.remove(path);
        let invalid: Vec<_> = self.copies_of(path).filter(|it| it.is_invalid()).cloned().collect();
        for conflict in invalid {
            if let Err(error) = self.settle_conflict(&conflict, false)
                && error.kind() != io::ErrorKind::NotFound
            {
                self.report_disk_error(&format!("cannot put away {}", conflict.copy), &error);
            }
        }
    }

    /// `name` is given nothing, then `-2`, `-3` and so on.
    fn move_to_free_name(
        &mut self,
        file: &str,
        name: impl Fn(&str) -> String,
    ) -> io::Result<String> {
        let mut target = name("");
        let mut count = 1;
        loop {
            match self.disk.rename(file, &target) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => count += 1,
                moved => return moved.map(|()| target),
            }
            target = name(&format!("-{count}"));
        }
    }

    /// Reads the open conflicts from the disk, where a user may have settled one by removing its copy.
    pub(super) fn recount_conflicts(&mut self) {
        let mut open = BTreeSet::new();
        let mut dirs = vec![CONFLICTS_DIR.to_owned()];
        while let Some(dir) = dirs.pop() {
            let entries = match self.disk.list(&dir) {
                Ok(entries) => entries,
                Err(error) => return self.report_disk_error(&format!("cannot list {dir}"), &error),
            };
            for (name, node) in entries {
                let copy = format!("{dir}/{}", name.to_string_lossy());
                if node == Node::Dir && copy != RESOLVED_DIR {
                    dirs.push(copy);
                } else if let Some(path) = self.path_of_copy(&copy) {
                    open.insert(Conflict { path, copy });
                }
            }
        }
        self.conflicts = open;
    }

    fn path_of_copy(&self, copy: &str) -> Option<RelPath> {
        let escaped = copy.strip_prefix(ESCAPE_DIR).filter(|rest| rest.starts_with('/'));
        let named = escaped.or_else(|| copy.strip_prefix(CONFLICTS_DIR))?;
        let without_revision = || Some(named.strip_suffix(SUFFIX)?.rsplit_once(['.', '/'])?.0);
        let remote_path = strip_invalid_suffix(named).or_else(without_revision)?;
        RelPath::new(self.config.root.strip(remote_path)?).ok().filter(|path| !path.is_root())
    }

    /// Whichever version loses goes to `resolved/`, so that settling a conflict destroys nothing either.
    pub(super) fn settle_conflict(
        &mut self,
        conflict: &Conflict,
        keep_local: bool,
    ) -> io::Result<()> {
        if !self.conflicts.contains(conflict) || self.disk.stat(&conflict.copy)? == Node::Absent {
            self.recount_conflicts();
        }
        if !self.conflicts.contains(conflict) {
            let reason = "there is no such conflict; `resolve` lists the open ones";
            return Err(io::Error::new(io::ErrorKind::NotFound, reason));
        }
        let Conflict { path, copy } = conflict;
        let stem = copy.replacen(CONFLICTS_DIR, RESOLVED_DIR, 1);
        let stem = stem.strip_suffix(SUFFIX).unwrap_or(&stem);
        if keep_local {
            if matches!(self.disk.stat(path.as_str())?, Node::File(_) | Node::Symlink(_)) {
                self.move_to_free_name(path.as_str(), |count| format!("{stem}{count}.other"))?;
            }
            self.disk.rename(copy, path.as_str())?;
            self.table.update(path, |row, sight| {
                row.unvouched = false;
                sight.witnessed = true;
            });
            self.distrust_stamp(path);
            self.changed(path);
            self.consider(path);
        } else {
            self.move_to_free_name(copy, |count| format!("{stem}{count}{SUFFIX}"))?;
        }
        self.conflicts.remove(conflict);
        Ok(())
    }
}

/// A revision is the service's text, so it may have neither a slash nor a dot here.
fn spell_in_name(revision: &str) -> String {
    if revision.is_empty() {
        return "0".into();
    }
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    revision.chars().take(MAX_REVISION_LETTERS).map(plain).collect()
}
