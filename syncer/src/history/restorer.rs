//! `restore`: making paths as they were, by changing the directory as a user would. Everything here blocks.

mod editor;
mod plan;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Entry, Verb},
    report::PathNote,
    row::{Content, Local, Remote, Row},
};
use serde::{Deserialize, Serialize};

use self::{
    editor::replace,
    plan::{Target, plan},
};
use crate::{
    engine::merge::leading_lines,
    local::{Disk, Reading},
    request::{Outcome, Verdict, counted},
};

/// How many later versions of a log are searched for an earlier one.
const MAX_SUCCESSORS: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restoration {
    pub paths: Vec<RelPath>,
    /// Nothing, for as the service has them.
    pub to: Option<Timestamp>,
    pub dry_run: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restored {
    pub files: Vec<RestoredFile>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RestoredFile {
    pub path: RelPath,
    pub change: Verb,
    /// Where the unsent bytes that it replaced are now.
    pub copy: Option<String>,
}

pub type Rows = BTreeMap<RelPath, Row>;

/// What is known when a restore begins, just after a scan.
pub struct Past {
    pub rows: Rows,
    /// From a little before the time that is asked for.
    pub entries: Vec<Entry>,
    /// The directory that receives the files which had unsent bytes.
    pub dropped: String,
}

/// What a restore needs besides the directory.
pub trait Sources {
    /// A version of the path, from the history or the merge bases.
    fn version(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes>;

    /// What the service has at the path.
    fn fetch(&mut self, path: &RelPath) -> Result<Bytes, String>;

    /// Why the path may not be changed, if it may not.
    fn objection(&mut self, path: &RelPath) -> Option<String>;

    fn is_ignored(&mut self, path: &RelPath) -> bool;

    /// The path had `old`, and has been given `new`.
    fn changed(&mut self, path: &RelPath, old: Option<&Reading>, new: Option<Content>);
}

impl Restoration {
    fn covers(&self, path: &RelPath) -> bool {
        self.paths.iter().any(|top| path.starts_with(top))
    }
}

impl From<Outcome> for Restored {
    fn from(outcome: Outcome) -> Self {
        Self { files: Vec::new(), outcome }
    }
}

/// Unless it is a dry run, the engine must then be told of the files that it lists.
pub fn restore(
    request: &Restoration,
    past: &Past,
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
) -> Restored {
    let (mut targets, mut failures) = plan(request, past);
    let is_tracked = |path: &RelPath| past.rows.get(path).is_some_and(|row| !row.is_spent());
    targets.retain(|path, _| is_tracked(path) || !sources.is_ignored(path));
    // The engine does not look at a file while it is being sent, nor read a large one again while it
    // waits to be, so its row may be out of date.
    let sending = past.rows.iter().filter(|(path, row)| {
        let is_unsure = matches!(row.local, Local::File { stamp: None, .. });
        (is_unsure || row.sending().is_some()) && request.covers(path)
    });
    for (path, row) in sending {
        if disk.read(path.as_str()).ok().map(|it| it.content) != row.local.content() {
            targets.remove(path);
            let reason = "it has changed while it is being sent; run this again".into();
            failures.push(PathNote { path: path.to_string(), reason });
        }
    }
    // A peer's delete that is held has left the file as it was, and needs only to be overruled.
    let held = past.rows.iter().filter(|(path, row)| {
        let is_held = row.held && row.remote == Remote::Absent && row.base.is_some();
        is_held && request.to.is_some() && request.covers(path) && !targets.contains_key(*path)
    });
    let mut files: Vec<_> = held
        .map(|(path, _)| RestoredFile { path: path.clone(), change: Verb::Created, copy: None })
        .collect();
    let mut work = Work::new(past, request.dry_run, disk, sources);
    // Writes come first, since a renamed file is its own old name's copy. One that a file or
    // directory was in the way of is tried again after the removals.
    let (writes, removals): (Vec<_>, Vec<_>) = targets.into_iter().partition(|it| it.1.is_some());
    let mut again = Vec::new();
    for (path, target) in writes {
        match work.apply(&path, target) {
            Ok(file) => files.push(file),
            Err(_) => again.push((path, target)),
        }
    }
    for (path, target) in removals.into_iter().chain(again) {
        match work.apply(&path, target) {
            Ok(file) => files.push(file),
            Err(reason) => failures.push(PathNote { path: path.to_string(), reason }),
        }
    }
    files.sort_by(|one, other| one.path.cmp(&other.path));
    let verb = if request.dry_run { "would restore" } else { "restored" };
    let done = format!("{verb} {}", counted(files.len(), "file"));
    let outcome = match failures.len() {
        0 => Outcome::new(Verdict::Done, done),
        count => {
            Outcome::new(Verdict::Failed, format!("{done}, but not {}", counted(count, "path")))
        }
    };
    Restored { files, outcome: Outcome { paths: failures, ..outcome } }
}

struct Work<'a> {
    past: &'a Past,
    dry_run: bool,
    disk: &'a mut dyn Disk,
    sources: &'a mut dyn Sources,
    /// For each version, a path that has it now: on the disk, and on the service.
    on_disk: HashMap<Hash, &'a RelPath>,
    on_service: HashMap<Hash, &'a RelPath>,
    /// The versions that each path has had, oldest first.
    lives: HashMap<&'a RelPath, Vec<Hash>>,
}

impl<'a> Work<'a> {
    fn new(
        past: &'a Past,
        dry_run: bool,
        disk: &'a mut dyn Disk,
        sources: &'a mut dyn Sources,
    ) -> Self {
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
        Self { past, dry_run, disk, sources, on_disk, on_service, lives }
    }

    fn apply(&mut self, path: &RelPath, target: Target) -> Result<RestoredFile, String> {
        self.sources.objection(path).map_or(Ok(()), Err)?;
        let row = self.past.rows.get(path).cloned().unwrap_or_default();
        let (new, change) = match target {
            Some((content, mode)) => {
                let change = if row.local == Local::Absent { Verb::Created } else { Verb::Updated };
                (Some((self.bytes(path, content.hash)?, content, mode)), change)
            }
            None => (None, Verb::Deleted),
        };
        let stored = row.remote.content().filter(|_| !row.unvouched);
        let copy = match self.dry_run {
            true => None,
            false => replace(self.disk, self.sources, (path, stored), new, &self.past.dropped)
                .map_err(|error| format!("cannot change it: {error}"))?,
        };
        Ok(RestoredFile { path: path.clone(), change, copy })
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
        let kept = self.sources.version(path, hash);
        kept.or_else(|| (holder != path).then(|| self.sources.version(holder, hash))?).or_else(
            || {
                let reading = self.disk.read(self.on_disk.get(&hash)?.as_str()).ok()?;
                reading.body.held().filter(|_| reading.content.hash == hash).cloned()
            },
        )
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
