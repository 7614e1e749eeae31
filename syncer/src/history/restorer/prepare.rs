//! Everything that can keep a path from being restored, found before anything is changed; and the
//! pins that let each change be undone.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io,
};

use bytes::Bytes;
use relayfile_state::{
    Body, Hash, RelPath,
    changes::Verb,
    report::PathNote,
    row::{Content, Kind, Local, Row},
    store::{Deposit, Pin, Version},
};

use super::{
    Past, Restoration, RestoredFile, Sources, note,
    plan::{Target, Targets},
    version_id,
};
use crate::{
    engine::{merge::leading_lines, plan::same_bytes},
    local::{Database, Disk, Node},
    policy::{LEADS_OUTSIDE, link_may_travel},
};

/// How many later versions of a log are searched for an earlier one.
const MAX_SUCCESSORS: usize = 8;
/// Versions are pinned this many bytes at a time, which bounds memory and open files.
const BATCH_BYTES: u64 = 8 << 20;

/// One change whose two sides are pinned.
pub struct Step {
    pub path: RelPath,
    pub old: Option<Old>,
    pub new: Target,
    /// Whether a file or a directory is in its way, until the removals are made.
    pub is_obstructed: bool,
    /// Whether the service has it as `new`, and the disk has only never had it.
    pub fills_gap: bool,
}

#[derive(Clone, Copy)]
pub struct Old {
    pub content: Content,
    pub mode: u16,
    is_unsent: bool,
}

impl Step {
    pub fn account(&self) -> RestoredFile {
        let change = match (self.old, self.new) {
            (None, _) => Verb::Created,
            (_, None) => Verb::Deleted,
            _ => Verb::Updated,
        };
        let copy = self.old.filter(|old| old.is_unsent).map(|old| version_id(old.content.hash));
        RestoredFile {
            path: self.path.clone(),
            change,
            copy,
            content: self.new.map(|(content, _)| content),
        }
    }

    /// Undoing a rename removes the new name only if the old one can be written.
    pub fn removes_any_of(&self, wanted: &HashSet<Hash>) -> bool {
        self.new.is_none() && self.old.is_some_and(|old| wanted.contains(&old.content.hash))
    }
}

pub const STILL_WANTED: &str = "it stays, since a path that had its bytes could not be restored";

/// The steps that can be taken, and why the other targets cannot be reached.
pub fn prepare(
    targets: &Targets,
    (request, past): (&Restoration, &Past),
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
) -> (Vec<Step>, Vec<PathNote>) {
    let mut work = Work::new(past, disk, sources);
    // The engine does not look at a file while it is being sent, nor read a large one again while it
    // waits to be, so its row, and the plan with it, may be out of date.
    for (path, row) in past.rows.iter().filter(|(path, _)| request.covers(path)) {
        let is_unsure =
            matches!(row.local, Local::File { stamp: None, .. }) || row.sending().is_some();
        if is_unsure
            && work.disk.read(path.as_str()).ok().map(|it| it.content) != row.local.content()
        {
            let reason = "it has changed while it is being sent; run this again";
            work.failures.insert(path.clone(), reason.into());
        }
    }
    let mut steps = Vec::new();
    for (path, target) in targets {
        match work.failures.get(path).cloned().map_or_else(|| work.step(path, *target), Err) {
            Ok(step) => steps.extend(step),
            Err(reason) => drop(work.failures.insert(path.clone(), reason)),
        }
        if work.batch_bytes >= BATCH_BYTES {
            work.pin();
        }
    }
    work.pin();
    work.drop_impossible(&mut steps, targets);
    (steps, work.failures.iter().map(|(path, reason)| note(path, reason)).collect())
}

struct Work<'a> {
    past: &'a Past,
    disk: &'a mut dyn Disk,
    sources: &'a mut dyn Sources,
    /// For each version, a path that has it now: on the disk, and on the service.
    on_disk: HashMap<Hash, &'a RelPath>,
    on_service: HashMap<Hash, &'a RelPath>,
    /// The versions that each path has had, oldest first.
    lives: HashMap<&'a RelPath, Vec<Hash>>,
    batch: Vec<Deposit>,
    batch_bytes: u64,
    failures: BTreeMap<RelPath, String>,
}

impl<'a> Work<'a> {
    fn new(past: &'a Past, disk: &'a mut dyn Disk, sources: &'a mut dyn Sources) -> Self {
        let holders = |side: fn(&Row) -> Option<Content>| {
            past.rows.iter().filter_map(|(path, row)| Some((side(row)?.hash, path))).collect()
        };
        let on_disk = holders(|row| row.local.content());
        let on_service = holders(|row| row.remote.content().or(row.base));
        let mut lives = HashMap::<_, Vec<_>>::new();
        for entry in &past.entries {
            let shown = entry.before.into_iter().chain(entry.after);
            lives.entry(&entry.path).or_default().extend(shown.map(|it| it.hash));
        }
        let (batch, batch_bytes, failures) = Default::default();
        Self { past, disk, sources, on_disk, on_service, lives, batch, batch_bytes, failures }
    }

    /// Nothing, for a file that is to go and has gone.
    fn step(&mut self, path: &RelPath, target: Target) -> Result<Option<Step>, String> {
        self.sources.objection(path).map_or(Ok(()), Err)?;
        let unreadable = |error: io::Error| format!("cannot read it: {error}");
        let row = self.past.rows.get(path).cloned().unwrap_or_default();
        let node = self.disk.stat(path.as_str()).map_err(unreadable)?;
        if self.is_database_in_use(path) {
            return Err("it is a database that is open, or was not closed; close it, or open and close it with SQLite".into());
        }
        let reading = match node {
            Node::File(_) | Node::Symlink(_) => {
                Some(self.disk.read(path.as_str()).map_err(unreadable)?)
            }
            _ if target.is_none() => return Ok(None),
            _ => None,
        };
        let new = target.map(|target| self.secure(path, target, &row)).transpose()?;
        let stored = row.remote.content().filter(|_| !row.unvouched);
        let old = reading.map(|it| {
            let is_unsent = !same_bytes(Some(it.content), stored);
            let pin = if is_unsent { Pin::Copy } else { Pin::Undo };
            self.deposit(path, (it.content, Some(it.mode)), it.body, pin);
            Old { content: it.content, mode: it.mode, is_unsent }
        });
        let is_obstructed = old.is_none() && node != Node::Absent;
        Ok(Some(Step {
            path: path.clone(),
            old,
            new,
            is_obstructed,
            fills_gap: row.is_only_remote(),
        }))
    }

    /// A process that has one open would go on with the old file, and share its journals with the new one.
    fn is_database_in_use(&mut self, path: &RelPath) -> bool {
        let files = [path.to_string(), format!("{path}-shm")];
        match self.disk.database(path.as_str()) {
            Database::None => false,
            Database::Unfinished => true,
            Database::Whole => files.iter().any(|file| self.disk.has_writer(file) == Some(true)),
        }
    }

    /// Finds the bytes and the mode that the path is to get, and has them pinned.
    fn secure(
        &mut self,
        path: &RelPath,
        (content, mode): (Content, Option<u16>),
        row: &Row,
    ) -> Result<(Content, Option<u16>), String> {
        let bytes = self.bytes(path, content.hash)?;
        if content.kind == Kind::Symlink && !link_may_travel(path, &bytes) {
            return Err(LEADS_OUTSIDE.into());
        }
        let stored = row.remote.version().filter(|it| it.hash == Some(content.hash));
        let mode = mode
            .or_else(|| self.sources.mode(path, content.hash))
            .or(stored.and_then(|it| it.mode));
        self.deposit(path, (content, mode), Body::Bytes(bytes), Pin::Undo);
        Ok((content, mode))
    }

    fn deposit(
        &mut self,
        path: &RelPath,
        (content, mode): (Content, Option<u16>),
        body: Body,
        pin: Pin,
    ) {
        let (size, is_link) = (body.size(), content.kind == Kind::Symlink);
        let (path, mode, time) = (path.clone(), mode.filter(|_| !is_link), self.sources.now());
        self.batch_bytes += size;
        self.batch
            .push((Version { path, hash: content.hash, size, is_link, mode, time, pin }, body));
    }

    fn pin(&mut self) {
        let paths: Vec<_> = self.batch.iter().map(|(version, _)| version.path.clone()).collect();
        self.batch_bytes = 0;
        for (path, outcome) in
            paths.into_iter().zip(self.sources.pin(std::mem::take(&mut self.batch)))
        {
            if let Err(cause) = outcome {
                self.failures.insert(
                    path,
                    format!("it is left as it is, since no copy can be kept: {cause}"),
                );
            }
        }
    }

    /// Those that could not be pinned, and those that depend on another which cannot be taken.
    fn drop_impossible(&mut self, steps: &mut Vec<Step>, targets: &Targets) {
        loop {
            steps.retain(|step| !self.failures.contains_key(&step.path));
            let unreached = self.failures.keys().filter_map(|path| *targets.get(path)?);
            let wanted = unreached.map(|(content, _)| content.hash).collect();
            let removals =
                steps.iter().filter(|it| it.new.is_none()).map(|it| it.path.as_str()).collect();
            let known = self.failures.len();
            for step in steps.iter() {
                let reason = match step
                    .is_obstructed
                    .then(|| self.will_be_clear(&step.path, &removals))
                {
                    Some(Ok(false)) => {
                        "something is in its way that is not to be removed; move that away first"
                            .into()
                    }
                    Some(Err(error)) => format!("cannot read what is in its way: {error}"),
                    _ if step.removes_any_of(&wanted) => STILL_WANTED.into(),
                    _ => continue,
                };
                self.failures.insert(step.path.clone(), reason);
            }
            if self.failures.len() == known {
                return;
            }
        }
    }

    /// Whether the `removals` take away a file above the path, or all that a directory there holds.
    fn will_be_clear(&mut self, path: &RelPath, removals: &BTreeSet<&str>) -> io::Result<bool> {
        if self.disk.stat(path.as_str())? != Node::Dir {
            return Ok(path.ancestors().any(|above| removals.contains(above.as_str())));
        }
        let mut dirs = vec![path.to_string()];
        while let Some(dir) = dirs.pop() {
            for (name, node) in self.disk.list(&dir)? {
                match format!("{dir}/{}", name.to_string_lossy()) {
                    below if node == Node::Dir => dirs.push(below),
                    below if removals.contains(&*below) => {}
                    _ => return Ok(false),
                }
            }
        }
        Ok(true)
    }

    fn bytes(&mut self, path: &RelPath, hash: Hash) -> Result<Bytes, String> {
        if let Some(bytes) = self.at_hand(path, hash).or_else(|| self.within_successor(path, hash))
        {
            return Ok(bytes);
        }
        let lost = "history has no copy of that version: it was never sent, or --history-max-size \
                    had no room for it";
        let fetched = self.sources.fetch(self.on_service.get(&hash).ok_or(lost)?);
        let bytes = fetched.map_err(|failure| format!("cannot fetch it: {failure}"))?;
        (Hash::of(&bytes) == hash).then_some(bytes).ok_or(lost.into())
    }

    fn at_hand(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let holder = self.on_service.get(&hash).copied().unwrap_or(path);
        self.sources.version(holder, hash).or_else(|| {
            let copies =
                self.past.conflicts.iter().filter(|it| it.path == *path).map(|it| &*it.copy);
            self.on_disk.get(&hash).map(|it| it.as_str()).into_iter().chain(copies).find_map(
                |file| {
                    let body = self.disk.read(file).ok()?.body;
                    body.read(0..body.size()).ok().filter(|bytes| Hash::of(bytes) == hash)
                },
            )
        })
    }

    /// Each state of a log is the start of the later ones, and an empty file is the start of any.
    fn within_successor(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        if hash == Hash::of([]) {
            return Some(Bytes::new());
        }
        let mut later = self.lives.get(path)?.clone();
        later.drain(..=later.iter().position(|it| *it == hash)?);
        later.dedup();
        let texts = later.into_iter().filter_map(|it| self.at_hand(path, it));
        texts
            .take(MAX_SUCCESSORS)
            .find_map(|text| Some(text.slice_ref(leading_lines(&text, hash)?)))
    }
}
