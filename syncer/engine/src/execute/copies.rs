//! Copies of local bytes that had to give way.
//!
//! The files under `.relay/conflicts/` are themselves the record of open conflicts, and of bytes that
//! a provider's schema refused.

use std::{collections::BTreeSet, io};

use jiff::Timestamp;
use relayfile_state::{MAX_NAME_BYTES, RelPath, RemoteRoot};

use crate::{
    Now,
    local::{Disk, Node},
    outlet::Outlet,
    request::Conflict,
};

const CONFLICTS_DIR: &str = ".relay/conflicts";
const RESOLVED_DIR: &str = ".relay/conflicts/resolved";
/// For the copies from a remote `/resolved`, which would pass for settled. No synced path has this name.
const ESCAPE_DIR: &str = ".relay/conflicts/.relay";
const INVALID_MARK: &str = "invalid.";
const INVALID_TIME: &str = "%Y%m%dT%H%M%SZ";
const SUFFIX: &str = ".local";
const MAX_REVISION_LETTERS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Copy {
    Conflict,
    Invalid,
}

impl Conflict {
    /// Whether the copy's bytes were refused by a schema, and did not lose to a peer's.
    pub fn is_invalid(&self) -> bool {
        strip_invalid_suffix(&self.copy).is_some()
    }

    pub fn account(&self) -> String {
        let fate =
            if self.is_invalid() { "broke its provider's schema" } else { "lost a conflict" };
        format!("the local version {fate}, and is only in {}", self.copy)
    }
}

#[derive(Debug)]
pub struct Copies {
    root: RemoteRoot,
    open: BTreeSet<Conflict>,
    /// Of the open copies.
    inodes: BTreeSet<u64>,
    /// How many have been settled, by whatever means.
    settled: usize,
}

impl Copies {
    pub fn new(root: RemoteRoot) -> Self {
        Self { root, open: BTreeSet::new(), inodes: BTreeSet::new(), settled: 0 }
    }

    pub fn open(&self) -> &BTreeSet<Conflict> {
        &self.open
    }

    pub fn settled(&self) -> usize {
        self.settled
    }

    pub fn has_inode(&self, inode: Option<u64>) -> bool {
        inode.is_some_and(|inode| self.inodes.contains(&inode))
    }

    pub fn of(&self, path: &RelPath) -> impl Iterator<Item = &Conflict> + use<'_> {
        let first = Conflict { path: path.clone(), copy: String::new() };
        self.open.range(&first..).take_while(move |conflict| conflict.path == first.path)
    }

    /// Moves `file` to `<remote path>.<base revision>.local`. It stays the same inode, so a writer that
    /// still holds it goes on writing to the copy.
    pub fn keep(
        &mut self,
        disk: &mut dyn Disk,
        (path, revision): (&RelPath, &str),
        file: &str,
        kind: Copy,
        now: Now,
    ) -> io::Result<()> {
        let remote_path = self.root.join(path.as_str());
        let dir = if remote_path.starts_with("/resolved/") { ESCAPE_DIR } else { CONFLICTS_DIR };
        let (label, suffix) = match kind {
            Copy::Invalid => (invalid_suffix(now.wall), ""),
            Copy::Conflict => (spell_in_name(revision), SUFFIX),
        };
        disk.seclude(file, path)?;
        let copy = move_to_free_name(disk, file, |count| {
            let tail = format!("{label}{count}{suffix}");
            // A name with no room for the suffix becomes a directory.
            let joint = if path.name().len() + tail.len() < MAX_NAME_BYTES { '.' } else { '/' };
            format!("{dir}{remote_path}{joint}{tail}")
        })?;
        match kind {
            Copy::Invalid => {
                tracing::warn!("{path} is set aside as {copy}; mend it, and save it again")
            }
            Copy::Conflict => tracing::warn!(
                "conflict on {path}: the local version is kept as {copy}; settle it with `relayfile-mount resolve`"
            ),
        }
        spare(disk, &copy);
        self.inodes.extend(disk.stat(&copy).ok().and_then(inode_of));
        self.open.insert(Conflict { path: path.clone(), copy });
        Ok(())
    }

    /// A version of the path has been stored, which settles those that its schema refused.
    pub fn retire_invalid(&mut self, disk: &mut dyn Disk, path: &RelPath, outlet: &mut Outlet) {
        for conflict in self.of(path).filter(|it| it.is_invalid()).cloned().collect::<Vec<_>>() {
            if let Err(error) = self.settle(disk, &conflict, false, outlet)
                && error.kind() != io::ErrorKind::NotFound
            {
                outlet.report_disk_error(&format!("cannot put away {}", conflict.copy), &error);
            }
        }
    }

    /// Reads the open conflicts from the disk, where a user may have settled one by removing its copy.
    /// Returns whether they could be read.
    pub fn recount(&mut self, disk: &mut dyn Disk, outlet: &mut Outlet) -> bool {
        if let Err(error) = disk.recall_spares() {
            outlet.report_disk_error("cannot put back the conflict copies", &error);
            return false;
        }
        let found = files_below(disk, CONFLICTS_DIR, outlet);
        if let Some(files) = &found {
            files.iter().for_each(|(copy, _)| spare(disk, copy));
            self.inodes = files.iter().filter_map(|(_, node)| inode_of(*node)).collect();
        }
        // A copy is a directory if one had taken its file's name just before the exchange.
        let conflict = |(file, _): (String, Node)| {
            let mut names = std::iter::successors(Some(&*file), |it| Some(it.rsplit_once('/')?.0));
            names.find_map(|copy| Some(Conflict { path: self.path_of(copy)?, copy: copy.into() }))
        };
        let Some(files) = found else { return false };
        let open = files.into_iter().filter_map(conflict).collect();
        self.settled += self.open.difference(&open).count();
        self.open = open;
        true
    }

    fn path_of(&self, copy: &str) -> Option<RelPath> {
        let escaped = copy.strip_prefix(ESCAPE_DIR).filter(|rest| rest.starts_with('/'));
        let named = escaped.or_else(|| copy.strip_prefix(CONFLICTS_DIR))?;
        let without_revision = || Some(named.strip_suffix(SUFFIX)?.rsplit_once(['.', '/'])?.0);
        let remote_path = strip_invalid_suffix(named).or_else(without_revision)?;
        RelPath::new(self.root.strip(remote_path)?).ok().filter(|path| !path.is_root())
    }

    /// Whichever version loses goes to `resolved/`, so that settling a conflict destroys nothing either.
    pub fn settle(
        &mut self,
        disk: &mut dyn Disk,
        conflict: &Conflict,
        keep_local: bool,
        outlet: &mut Outlet,
    ) -> io::Result<()> {
        let node = disk.stat(&conflict.copy)?;
        if !self.open.contains(conflict) || node == Node::Absent {
            self.recount(disk, outlet);
        }
        if !self.open.contains(conflict) {
            let reason = "there is no such conflict; `resolve` lists the open ones";
            return Err(io::Error::new(io::ErrorKind::NotFound, reason));
        }
        let Conflict { path, copy } = conflict;
        let stem = copy.replacen(CONFLICTS_DIR, RESOLVED_DIR, 1);
        let stem = stem.strip_suffix(SUFFIX).unwrap_or(&stem);
        if !keep_local {
            move_to_free_name(disk, copy, |count| format!("{stem}{count}{SUFFIX}"))?;
        } else if matches!(disk.stat(path.as_str())?, Node::File(_) | Node::Symlink(_)) {
            let other =
                move_to_free_name(disk, path.as_str(), |count| format!("{stem}{count}.other"))?;
            // An empty path would pass for a delete.
            disk.rename(copy, path.as_str())
                .or_else(|error| disk.rename(&other, path.as_str()).and(Err(error)))?;
            if let Err(error) = disk.end_seclusion(path, &other) {
                tracing::warn!("{path} keeps the mode of its conflict copy: {error}");
            }
        } else {
            disk.rename(copy, path.as_str())?;
        }
        self.settled += usize::from(self.open.remove(conflict));
        inode_of(node).map(|inode| self.inodes.remove(&inode));
        Ok(())
    }
}

/// The copy is whole without its spare, and the next count tries again.
fn spare(disk: &mut dyn Disk, copy: &str) {
    if let Err(error) = disk.spare(copy) {
        tracing::debug!("{copy} would not outlast `git clean`: {error}");
    }
}

fn inode_of(node: Node) -> Option<u64> {
    let (Node::File(stamp) | Node::Symlink(stamp)) = node else { return None };
    Some(stamp.inode)
}

fn files_below(disk: &mut dyn Disk, top: &str, outlet: &mut Outlet) -> Option<Vec<(String, Node)>> {
    let (mut files, mut dirs) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = dirs.pop() {
        let entries = disk
            .list(&dir)
            .map_err(|error| outlet.report_disk_error(&format!("cannot list {dir}"), &error));
        for (name, node) in entries.ok()? {
            match format!("{dir}/{}", name.to_string_lossy()) {
                path if path == RESOLVED_DIR => {}
                path if node == Node::Dir => dirs.push(path),
                path => files.push((path, node)),
            }
        }
    }
    Some(files)
}

/// `name` is given nothing, then `-2`, `-3` and so on.
fn move_to_free_name(
    disk: &mut dyn Disk,
    file: &str,
    name: impl Fn(&str) -> String,
) -> io::Result<String> {
    let (mut target, mut count) = (name(""), 1);
    loop {
        match disk.rename(file, &target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => count += 1,
            moved => return moved.map(|()| target),
        }
        target = name(&format!("-{count}"));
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

/// The end of the name of a copy whose bytes a schema refused at `time`.
fn invalid_suffix(time: Timestamp) -> String {
    format!("{INVALID_MARK}{}", time.strftime(INVALID_TIME))
}

/// What stands before that suffix and its separator, if `copy` has one. A `-2` may follow it.
pub fn strip_invalid_suffix(copy: &str) -> Option<&str> {
    let (stem, tail) = copy.rsplit_once(INVALID_MARK)?;
    let (time, count) = tail.split_once('-').unwrap_or((tail, "1"));
    jiff::civil::DateTime::strptime(INVALID_TIME, time).ok().zip(count.parse::<u32>().ok())?;
    stem.strip_suffix(['.', '/'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_copy_is_known_by_its_suffix() {
        let suffix = invalid_suffix(Timestamp::UNIX_EPOCH);
        assert_eq!(suffix, "invalid.19700101T000000Z");
        for copy in [format!("a.json.{suffix}"), format!("a.json/{suffix}-2")] {
            assert_eq!(strip_invalid_suffix(&copy), Some("a.json"));
        }
        for copy in ["a.invalid.json".into(), format!("a.{suffix}.rev_1.local")] {
            assert_eq!(strip_invalid_suffix(&copy), None);
        }
    }
}
