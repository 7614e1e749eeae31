//! Comparing one directory's entries with its rows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsStr,
    io::{self, ErrorKind},
};

use relayfile_state::{
    InvalidPath, RelPath,
    row::{Local, Row},
};

use super::{Scanning, Stray, Unread, database_of, examine::is_unchanged};
use crate::{
    clock::Tick,
    local::{Entries, Node},
    policy::{Subject, Verdict},
    problem::{Problem, ProblemKind},
    schedule::retries::Way,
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

impl Scanning<'_> {
    /// Has each file that differs from its row considered, for a scan that was asked for at `since`.
    /// Returns the directories to scan below `dir`.
    pub(super) fn take_listing(
        &mut self,
        dir: &RelPath,
        listing: io::Result<Entries>,
        since: Tick,
    ) -> Vec<RelPath> {
        let mut findings = Findings::default();
        let entries = listing.unwrap_or_else(|error| {
            findings.strays.push(unreadable(dir, &error));
            Vec::new()
        });
        self.refresh_rules(dir, Some(&entries));
        findings.strays.extend(self.faulty_rules(dir));
        let untracked = self.compare_with_rows(dir, &entries, &mut findings);
        self.sort_out(dir, untracked, since <= self.scanner.flush_mark, &mut findings);
        self.forget_unreached(dir, &findings.subdirs, &entries);
        self.set_strays(dir, findings.strays);
        for path in findings.changed {
            // One that is being written is looked at when it rests, unless it may be a new name.
            if self.scanner.resting_until(&path).is_none()
                || self.paths.row(&path).local == Local::Absent
            {
                self.paths.hint(&path, Some(false));
                self.scanner.unread.entry(path.clone()).or_insert((since, Unread::Queued));
                self.agenda.push(&path);
            }
            self.scanner.unread.entry(path).and_modify(|(known, _)| *known = since.min(*known));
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
        let by_name = |(name, node): &'a (std::ffi::OsString, Node)| {
            (name.as_encoded_bytes(), (&**name, *node))
        };
        let mut found: HashMap<&[u8], (&OsStr, Node)> = entries.iter().map(by_name).collect();
        // A path may be a file on one side and a directory on the other; each takes only its own kind.
        let mut take = |path: &RelPath, is_dir: bool| {
            let name = path.name().as_bytes();
            found.get(name).filter(|(_, node)| (*node == Node::Dir) == is_dir)?;
            found.remove(name).map(|(_, node)| node)
        };
        let (files, dirs) = self.paths.children(dir);
        for subdir in dirs {
            let is_there = take(&subdir, true).is_some();
            if is_there || self.paths.below(&subdir).any(|(_, row)| row.local != Local::Absent) {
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
        let suspect = self.scanner.suspicion.is_some() && row.local.content() != row.base;
        suspect || found.map_or(row.local != Local::Absent, |node| !is_unchanged(row.local, node))
    }

    /// Each new entry is kept local, to be synced, or a stray.
    fn sort_out(
        &mut self,
        dir: &RelPath,
        untracked: BTreeMap<&OsStr, Node>,
        is_flush: bool,
        findings: &mut Findings,
    ) {
        for (name, node) in untracked {
            match name.to_str().ok_or(InvalidPath::NotUtf8).and_then(|name| dir.join(name)) {
                Ok(path) if node == Node::Dir => match self.scanner.rules.closes(&path) {
                    Some(reason) if reason.is_named() && !self.holds_a_file(&path) => {}
                    Some(reason) => findings.strays.extend(self.note_kept(&path, &reason)),
                    None => {
                        self.set_users_dir(&path, true);
                        findings.subdirs.push(path);
                    }
                },
                // It changes while its database's stamp does not.
                Ok(path) if let Some(database) = database_of(self.disk, &path) => {
                    if is_flush && !self.paths.row(&database).is_spent() {
                        self.paths.forget_stamp(&database);
                        self.chores.forget(database.as_str());
                        findings.changed.push(database);
                    }
                }
                Ok(path) => {
                    let is_as_read = |read: &Option<_>| read.map(Node::File) == Some(node);
                    let holds_key = self.scanner.keys.get(&path).is_some_and(is_as_read);
                    match self.scanner.rules.admit(&path, Subject::New { holds_key }) {
                        Verdict::Stays(why) => findings.strays.extend(self.note_kept(&path, &why)),
                        Verdict::Delayed if !is_flush => {}
                        _ => findings.changed.push(path),
                    }
                }
                Err(InvalidPath::Reserved) => {}
                Err(error) => findings.strays.extend(self.misnamed(dir, name, node, error)),
            }
        }
    }

    /// Nothing, if a rule ignores it.
    fn misnamed(&self, dir: &RelPath, name: &OsStr, node: Node, why: InvalidPath) -> Option<Stray> {
        let shown = dir.as_path().join(name).to_string_lossy().into_owned();
        let subject = if node == Node::Dir { Subject::Dir } else { Subject::UNREAD };
        let is_ignored = |path| self.scanner.rules.verdict(&path, subject).reason().is_some();
        let kind = match node {
            Node::File(_) | Node::Dir => ProblemKind::Unsendable,
            _ => ProblemKind::StaysLocal,
        };
        let ignored = RelPath::new(&shown).is_ok_and(is_ignored);
        (!ignored).then(|| Stray { path: shown, problem: Problem::new(kind, why.to_string()) })
    }

    /// Forgets what is known of the directories below `dir` that no scan will reach.
    fn forget_unreached(&mut self, dir: &RelPath, subdirs: &[RelPath], entries: &Entries) {
        let reached: BTreeSet<_> = subdirs.iter().collect();
        let is_gone =
            |below: &RelPath| below.step_from(dir).is_none_or(|sub| !reached.contains(&sub));
        self.scanner.strays.extract_if(dir.below(), |below, _| is_gone(below)).for_each(drop);
        // One that a rule keeps scans out of is still the user's when that rule has gone.
        let on_disk = entries.iter().filter(|(_, node)| *node == Node::Dir);
        let on_disk: BTreeSet<_> = on_disk.filter_map(|(name, _)| name.to_str()).collect();
        let is_on_disk =
            |below: &RelPath| below.step_from(dir).is_some_and(|sub| on_disk.contains(sub.name()));
        self.scanner.rules.forget_below(dir, |below| !is_on_disk(below));
        let users_dirs = self.scanner.users_dirs.range(dir.below());
        // If the user makes it again, the rows of the files that are being sent will hide that it is new.
        let sending = self.agenda.in_flight(Way::Out);
        let gone =
            users_dirs.filter(|it| !is_on_disk(it) && sending.range(it.below()).next().is_none());
        for dir in gone.cloned().collect::<Vec<_>>() {
            self.set_users_dir(&dir, false);
        }
    }

    fn set_strays(&mut self, dir: &RelPath, strays: Vec<Stray>) {
        let known = self.scanner.strays.remove(dir).unwrap_or_default();
        let known: BTreeSet<_> = known.iter().map(|stray| &stray.path).collect();
        // What the first scan finds is named, in few lines, by whoever has asked for it.
        let is_news = |it: &&Stray| self.scanner.has_scanned() && !known.contains(&it.path);
        strays.iter().filter(is_news).for_each(Stray::announce);
        if !strays.is_empty() {
            self.scanner.strays.insert(dir.clone(), strays);
        }
    }
}

/// Whether another try at listing a directory would meet the same error.
pub fn is_lasting(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), PermissionDenied | CrossesDevices | NotADirectory | InvalidFilename)
}

fn unreadable(dir: &RelPath, error: &io::Error) -> Stray {
    let kind = match error.kind() {
        // Another file system that is mounted here is not part of the mirror.
        ErrorKind::CrossesDevices => ProblemKind::StaysLocal,
        _ => ProblemKind::Unsendable,
    };
    let problem = Problem::new(kind, format!("the directory cannot be read: {error}"));
    Stray { path: dir.as_str().into(), problem }
}
