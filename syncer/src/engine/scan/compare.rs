//! Comparing one directory's entries with its rows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsStr,
    io,
};

use relayfile_state::{
    InvalidPath, RelPath,
    row::{Local, Row},
};

use super::{Stray, examine::is_unchanged};
use crate::{
    engine::{
        Engine,
        agenda::{Problem, ProblemKind},
    },
    local::{Entries, Node},
    providers,
};

/// What a comparison leaves to do.
#[derive(Default)]
struct Findings {
    /// Files that differ from their rows.
    changed: Vec<RelPath>,
    /// Directories that may hold more.
    subdirs: Vec<RelPath>,
    strays: Vec<Stray>,
}

impl Engine {
    /// Has each file that differs from its row considered. Returns the directories to scan below `dir`.
    pub(super) fn take_listing(
        &mut self,
        dir: &RelPath,
        listing: io::Result<Entries>,
    ) -> Vec<RelPath> {
        let mut findings = Findings::default();
        let entries = listing.unwrap_or_else(|error| {
            findings.strays.push(unreadable(dir, &error));
            Vec::new()
        });
        findings.strays.extend(self.load_rules(dir, &entries));
        let untracked = self.compare_with_rows(dir, &entries, &mut findings);
        if !untracked.is_empty() && !self.ignores_dir(dir) {
            self.sort_out(dir, untracked, &mut findings);
        }
        self.set_strays(dir, findings.strays, &findings.subdirs);
        for path in findings.changed {
            if self.scans.resting_until(&path).is_none() {
                self.table.update(&path, |_, sight| sight.closed = false);
                self.recheck(&path);
            }
        }
        findings.subdirs
    }

    /// Returns the entries that no row accounts for.
    fn compare_with_rows<'a>(
        &self,
        dir: &RelPath,
        entries: &'a Entries,
        findings: &mut Findings,
    ) -> BTreeMap<&'a OsStr, Node> {
        let mut found: HashMap<&[u8], (&OsStr, Node)> = entries
            .iter()
            .map(|(name, node)| (name.as_encoded_bytes(), (name.as_os_str(), *node)))
            .collect();
        // A path may be a file on one side and a directory on the other; each takes only its own kind.
        let mut take = |path: &RelPath, is_dir: bool| {
            let name = path.name().as_bytes();
            found.get(name).filter(|(_, node)| (*node == Node::Dir) == is_dir)?;
            found.remove(name).map(|(_, node)| node)
        };
        let (files, dirs) = self.table.children(dir);
        for subdir in dirs {
            let is_there = take(&subdir, true).is_some();
            if is_there || self.table.below(&subdir).any(|(_, row)| row.local != Local::Absent) {
                findings.subdirs.push(subdir);
            }
        }
        for (path, row) in files {
            if !row.is_spent() && self.differs(row, take(path, false)) {
                findings.changed.push(path.clone());
            }
        }
        found.into_values().collect()
    }

    fn differs(&self, row: &Row, found: Option<Node>) -> bool {
        let suspect = self.meta.suspicion.is_some() && row.local.content() != row.base;
        suspect || found.map_or(row.local != Local::Absent, |node| !is_unchanged(row.local, node))
    }

    /// Each new entry is ignored, to be synced, or a stray.
    fn sort_out(&self, dir: &RelPath, untracked: BTreeMap<&OsStr, Node>, findings: &mut Findings) {
        for (name, node) in untracked {
            let is_dir = node == Node::Dir;
            match name.to_str().ok_or(InvalidPath::NotUtf8).and_then(|name| dir.join(name)) {
                Ok(path) if self.rules.ignores_name(&path, is_dir) => {
                    findings
                        .strays
                        .extend(providers::is_generated(&path).then(|| generated(&path)));
                }
                Ok(path) if is_dir => findings.subdirs.push(path),
                Ok(path) => findings.changed.push(path),
                Err(InvalidPath::Reserved) => {}
                Err(error) => findings.strays.extend(self.misnamed(dir, name, node, error)),
            }
        }
    }

    /// Nothing, if a rule ignores it.
    fn misnamed(&self, dir: &RelPath, name: &OsStr, node: Node, why: InvalidPath) -> Option<Stray> {
        let shown = dir.as_path().join(name).to_string_lossy().into_owned();
        let ignored = RelPath::new(&shown)
            .is_ok_and(|path| self.rules.ignores_name(&path, node == Node::Dir));
        let kind = match node {
            Node::File(_) | Node::Dir => ProblemKind::Unsendable,
            _ => ProblemKind::StaysLocal,
        };
        (!ignored).then(|| Stray { path: shown, problem: Problem::new(kind, why.to_string()) })
    }

    /// Replaces the strays of `dir`, and forgets those of directories below it that no scan will reach.
    fn set_strays(&mut self, dir: &RelPath, strays: Vec<Stray>, subdirs: &[RelPath]) {
        let known = self.scans.strays.remove(dir).unwrap_or_default();
        let known: BTreeSet<_> = known.iter().map(|stray| &stray.path).collect();
        for Stray { path, problem } in strays.iter().filter(|stray| !known.contains(&stray.path)) {
            tracing::warn!("{path} is left as it is: {}", problem.reason);
        }
        if !self.scans.strays.is_empty() {
            let reached: BTreeSet<_> = subdirs.iter().collect();
            let is_reached =
                |below: &RelPath| below.step_from(dir).is_some_and(|sub| reached.contains(&sub));
            self.scans.strays.extract_if(dir.below(), |below, _| !is_reached(below)).for_each(drop);
        }
        if !strays.is_empty() {
            self.scans.strays.insert(dir.clone(), strays);
        }
    }
}

/// It is named, unlike other ignored files, in case it is somebody's work after all.
fn generated(path: &RelPath) -> Stray {
    let reason = format!(
        "the relayfile command writes this file, so it stays local; `!/{path}` in .relayignore sends it"
    );
    Stray { path: path.as_str().into(), problem: Problem::new(ProblemKind::StaysLocal, reason) }
}

fn unreadable(dir: &RelPath, error: &io::Error) -> Stray {
    let kind = match error.kind() {
        // Another file system that is mounted here is not part of the mirror.
        io::ErrorKind::CrossesDevices => ProblemKind::StaysLocal,
        _ => ProblemKind::Unsendable,
    };
    let problem = Problem::new(kind, format!("the directory cannot be read: {error}"));
    Stray { path: dir.as_str().into(), problem }
}
