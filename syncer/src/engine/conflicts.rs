//! Files that were moved aside, and the conflict copies that some of them become.
//!
//! A displaced file is removed only while it still has the bytes that were planned for and nobody has
//! it open for writing. Its name says which bytes those are, so a crash loses nothing. The copies
//! under `.relay/conflicts/` are themselves the record of open conflicts.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Revision, Stamp},
};

use super::Engine;
use crate::{
    local::{NewFile, NewMode, Node, TEMPORARY_DIR},
    merge::{leading_lines, merge},
    request::Conflict,
};

const CONFLICTS_DIR: &str = ".relay/conflicts";
const RESOLVED_DIR: &str = ".relay/conflicts/resolved";
const SUFFIX: &str = ".local";
/// For an open that had found the old file just before it moved; and where writers cannot be seen.
const GRACE: Duration = Duration::from_millis(200);
const BLIND_GRACE: Duration = Duration::from_secs(10);
const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, Default)]
pub struct Conflicts {
    pub open: BTreeSet<Conflict>,
    /// Since when a replacement has been waiting for each file's writer.
    pub writers: BTreeMap<RelPath, Instant>,
    /// By when each is next inspected.
    displaced: BTreeMap<(Instant, String), Displaced>,
}

#[derive(Debug)]
struct Displaced {
    /// Not known for one that an earlier run left behind.
    path: Option<RelPath>,
    /// The bytes that it was planned to have, unless it is to be kept anyway.
    planned: Option<Hash>,
    revision: Revision,
    since: Instant,
    /// As it was when it last had the planned bytes.
    checked: Option<Stamp>,
    /// It holds unsent bytes that have not been put anywhere else yet.
    stuck: bool,
}

impl Conflicts {
    pub fn next_due(&self) -> Option<Instant> {
        self.displaced.keys().next().map(|(due, _)| *due)
    }

    pub fn is_stuck(&self) -> bool {
        self.displaced.values().any(|displaced| displaced.stuck)
    }
}

impl Engine {
    /// `<path>.<old bytes>.<new bytes>.<random>`, each as a hash. Without old bytes it is always kept.
    pub(super) fn name_displaced(
        &mut self,
        path: &RelPath,
        old: Option<Hash>,
        new: Option<Content>,
    ) -> String {
        let [old, new] = [old, new.map(|new| new.hash)]
            .map(|hash| hash.map_or_else(String::new, |hash| hash.short()));
        format!(
            "{TEMPORARY_DIR}/{}.{old}.{new}.{:x}",
            Hash::of(path.as_str()).short(),
            self.rng.u32(..)
        )
    }

    pub(super) fn hold_displaced(
        &mut self,
        path: &RelPath,
        file: String,
        planned: Option<Hash>,
        revision: Revision,
    ) {
        let displaced = Displaced {
            path: Some(path.clone()),
            planned,
            revision,
            since: self.now.instant,
            checked: None,
            stuck: false,
        };
        self.inspect(file, displaced, false);
    }

    pub(super) fn recover_displaced(&mut self) -> io::Result<()> {
        for (name, _) in self.disk.list(TEMPORARY_DIR)? {
            if let Some(name) = name.to_str().filter(|name| name.split('.').count() == 4) {
                let displaced = Displaced {
                    path: None,
                    planned: None,
                    revision: "unknown".into(),
                    since: self.now.instant,
                    checked: None,
                    stuck: false,
                };
                self.inspect(format!("{TEMPORARY_DIR}/{name}"), displaced, false);
            }
        }
        Ok(())
    }

    pub(super) fn inspect_displaced(&mut self) {
        while self.conflicts.next_due().is_some_and(|due| due <= self.now.instant)
            && let Some(((_, file), displaced)) = self.conflicts.displaced.pop_first()
        {
            self.inspect(file, displaced, false);
        }
    }

    /// `leaving` waives the grace period for files that are known to have no writer.
    pub(super) fn inspect_all_displaced(&mut self, leaving: bool) {
        for ((_, file), displaced) in std::mem::take(&mut self.conflicts.displaced) {
            self.inspect(file, displaced, leaving);
        }
    }

    fn inspect(&mut self, file: String, mut displaced: Displaced, leaving: bool) {
        match self.dispose(&file, &mut displaced, leaving) {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => self.report_disk_error(&format!("cannot put away {file}"), &error),
        }
        self.conflicts.displaced.insert((self.after(GRACE), file), displaced);
    }

    /// Returns whether the file is dealt with.
    fn dispose(
        &mut self,
        file: &str,
        displaced: &mut Displaced,
        leaving: bool,
    ) -> io::Result<bool> {
        // Asked before reading: a writer that closes in between has then written already.
        let writer = self.disk.has_writer(file);
        let intact = match self.disk.stat(file)? {
            Node::Absent | Node::UnderFile => return Ok(true),
            Node::File(stamp) | Node::Symlink(stamp) if displaced.checked == Some(stamp) => true,
            // What cannot be read is kept.
            _ => self.disk.read(file).is_ok_and(|reading| {
                let planned = file
                    .split('.')
                    .rev()
                    .skip(1)
                    .take(2)
                    .any(|hash| hash == reading.content.hash.short());
                displaced.checked = reading.stamp.filter(|_| planned);
                planned
            }),
        };
        let waited = self.now.instant - displaced.since;
        if !intact {
            displaced.stuck = true;
            // A writer that opened the file just as it moved is given the grace period to close it.
            if let Some((path, planned)) =
                displaced.path.as_ref().zip(displaced.planned).filter(|_| waited < 2 * GRACE)
            {
                if writer == Some(true) && waited < GRACE && !leaving {
                    return Ok(false);
                }
                if writer == Some(false) && self.carry_over_append(path, file, planned)? {
                    return self.disk.remove_file(file).map(|()| true);
                }
            }
            let path = displaced.path.clone().unwrap_or_else(|| self.origin_of(file));
            self.keep_copy(&path, file, &displaced.revision)?;
            return Ok(true);
        }
        let free =
            writer.map_or(waited >= BLIND_GRACE, |writer| !writer && (leaving || waited >= GRACE));
        if free {
            self.disk.remove_file(file)?;
        }
        Ok(free)
    }

    /// Lines that were appended to a log in the instant that it was replaced go on to the new file, as
    /// the edit that they are. Returns whether that is what `file` holds.
    fn carry_over_append(&mut self, path: &RelPath, file: &str, planned: Hash) -> io::Result<bool> {
        let mut text = |path| {
            self.disk
                .read(path)
                .ok()
                .filter(|reading| reading.content.kind != Kind::Symlink)
                .and_then(|reading| reading.body.held().cloned())
        };
        let Some((old, current)) = text(file).zip(text(path.as_str())) else { return Ok(false) };
        let merged = leading_lines(&old, planned).and_then(|base| merge(base, &old, &current));
        let Some(merged) = merged else { return Ok(false) };
        let (replaced, content) =
            (Some(Hash::of(&current)), Content { hash: Hash::of(&merged), kind: Kind::File });
        let aside = self.name_displaced(path, replaced, Some(content));
        let new = NewFile { bytes: &merged, symlink: false, mode: NewMode::default() };
        let exchanged = self.disk.exchange(path.as_str(), &new, &aside);
        self.hold_displaced(path, aside, replaced, self.table.row(path).base_revision.clone());
        self.changed(path);
        // A goal that is under way must wait for this edit too.
        self.agenda.outbound.entry(path.clone()).or_default();
        self.agenda.wake_at(path, self.now.instant);
        exchanged.map(|_| true)
    }

    fn origin_of(&self, file: &str) -> RelPath {
        let name = file.rsplit('/').next().unwrap_or(file);
        let known = self
            .table
            .below(&RelPath::root())
            .find(|(path, _)| name.starts_with(&Hash::of(path.as_str()).short()));
        known
            .map(|(path, _)| path.clone())
            .or_else(|| RelPath::new("recovered").ok())
            .unwrap_or_default()
    }

    /// Moves `file` to `<remote path>.<base revision>.local`. It stays the same inode, so a writer that
    /// still holds it goes on writing to the copy.
    pub(super) fn keep_copy(
        &mut self,
        path: &RelPath,
        file: &str,
        revision: &str,
    ) -> io::Result<()> {
        let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
        let revision: String = if revision.is_empty() {
            "0".into()
        } else {
            revision.chars().take(64).map(plain).collect()
        };
        let stem = format!("{CONFLICTS_DIR}{}", self.config.root.join(path.as_str()));
        let copy = self.move_to_free_name(file, |count| {
            let tail = format!("{revision}{count}{SUFFIX}");
            // A name with no room for the suffix becomes a directory.
            format!(
                "{stem}{}{tail}",
                if path.name().len() + tail.len() < MAX_NAME_BYTES { '.' } else { '/' }
            )
        })?;
        tracing::warn!(
            "conflict on {path}: the local version is kept as {copy}; settle it with `relayfile-mount resolve`"
        );
        self.conflicts.open.insert(Conflict { path: path.clone(), copy });
        Ok(())
    }

    fn move_to_free_name(
        &mut self,
        file: &str,
        name: impl Fn(&str) -> String,
    ) -> io::Result<String> {
        let mut count = 1;
        loop {
            let target = name(&if count == 1 { String::new() } else { format!("-{count}") });
            match self.disk.rename(file, &target) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => count += 1,
                moved => return moved.map(|()| target),
            }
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
                match self.path_of_copy(&copy) {
                    _ if node == Node::Dir && copy != RESOLVED_DIR => dirs.push(copy),
                    Some(path) => drop(open.insert(Conflict { path, copy })),
                    None => {}
                }
            }
        }
        self.conflicts.open = open;
    }

    fn path_of_copy(&self, copy: &str) -> Option<RelPath> {
        let named = copy.strip_prefix(CONFLICTS_DIR)?.strip_suffix(SUFFIX)?;
        let (remote_path, _revision) = named.rsplit_once(['.', '/'])?;
        RelPath::new(self.config.root.strip(remote_path)?).ok().filter(|path| !path.is_root())
    }

    /// Whichever version loses goes to `resolved/`, so that settling a conflict destroys nothing either.
    pub(super) fn settle_conflict(
        &mut self,
        conflict: &Conflict,
        keep_local: bool,
    ) -> io::Result<()> {
        self.recount_conflicts();
        if !self.conflicts.open.contains(conflict) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "there is no such conflict; `resolve` lists the open ones",
            ));
        }
        let Conflict { path, copy } = conflict;
        let stem = copy.replacen(CONFLICTS_DIR, RESOLVED_DIR, 1);
        let stem = stem.strip_suffix(SUFFIX).unwrap_or(&stem);
        if keep_local {
            if matches!(self.disk.stat(path.as_str())?, Node::File(_) | Node::Symlink(_)) {
                self.move_to_free_name(path.as_str(), |count| format!("{stem}{count}.other"))?;
            }
            self.disk.rename(copy, path.as_str())?;
            self.table.update(path, |row, sight| (row.unvouched, sight.witnessed) = (false, true));
            self.distrust_stamp(path);
            self.changed(path);
            self.consider(path);
        } else {
            self.move_to_free_name(copy, |count| format!("{stem}{count}{SUFFIX}"))?;
        }
        self.conflicts.open.remove(conflict);
        Ok(())
    }
}
