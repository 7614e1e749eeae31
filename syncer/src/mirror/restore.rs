//! `restore`: making paths as they were, by changing the directory as a user would.

mod editor;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::{Span, Verb},
    report::PathNote,
    row::{Content, Local, Remote, Row},
};
use serde::{Deserialize, Serialize};

use self::editor::Editor;
use super::{Mirror, unfinished};
use crate::{
    history::changed_at,
    plan::same_bytes,
    remote::off_runtime,
    request::{Outcome, Patience, Verdict, counted},
};

/// How long the service is waited for. History is worth having even when it is down.
const CATCH_UP: std::time::Duration = std::time::Duration::from_secs(5);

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

/// What a path is to become: nothing, or this content, with these permission bits if they are known.
type Target = Option<(Content, Option<u16>)>;
type Rows = BTreeMap<RelPath, Row>;

impl From<Outcome> for Restored {
    fn from(outcome: Outcome) -> Self {
        Self { files: Vec::new(), outcome }
    }
}

#[doc(hidden)]
impl Mirror {
    pub async fn restore(&self, request: Restoration) -> Restored {
        self.try_to_restore(request).await.unwrap_or_else(Restored::from)
    }

    async fn try_to_restore(&self, request: Restoration) -> Result<Restored, Outcome> {
        let mut outcome = Outcome::new(Verdict::Done, String::new());
        let idle = Some(CATCH_UP);
        let current = self.catch_up(Patience { idle, bootstrap_idle: idle, ..Patience::default() });
        match current.await {
            current if current.verdict == Verdict::Done => {}
            current if !self.reports.borrow().is_ready() => return Err(current),
            current => {
                tracing::warn!("going by what was last heard of the service: {}", current.message)
            }
        }
        self.scan().await?;
        let rows = self.read(|engine| {
            engine.rows(&RelPath::root()).map(|(path, row)| (path.clone(), row.clone())).collect()
        });
        let (rows, mirror, asked): (Rows, _, _) =
            (rows.await.map_err(unfinished)?, self.clone(), request.clone());
        let (targets, rows) = off_runtime(move || (mirror.plan(&asked, &rows), rows)).await;
        let (targets, unknown) = targets?;
        outcome.paths = unknown;

        let mut work = Work { mirror: self, holders: holders(&rows), rows: &rows, editor: None };
        // Writes come first, since a renamed file is its own old name's copy. One that a file or
        // directory was in the way of is tried again after the removals.
        let (writes, removals): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|it| it.1.is_some());
        let (mut files, mut again) = (Vec::new(), Vec::new());
        for (path, target) in writes {
            match work.apply(&path, target, request.dry_run).await {
                Ok(file) => files.push(file),
                Err(_) => again.push((path, target)),
            }
        }
        for (path, target) in removals.into_iter().chain(again) {
            match work.apply(&path, target, request.dry_run).await {
                Ok(file) => files.push(file),
                Err(reason) => outcome.paths.push(note(&path, reason)),
            }
        }
        self.settle_cache().await;
        files.sort_by(|one, other| one.path.cmp(&other.path));
        let verb = if request.dry_run { "would restore" } else { "restored" };
        outcome.message = format!("{verb} {}", counted(files.len(), "file"));
        if !outcome.paths.is_empty() {
            let left = counted(outcome.paths.len(), "path");
            outcome.fail(Verdict::Failed, format!("{}, but not {left}", outcome.message));
        }
        Ok(Restored { files, outcome })
    }

    /// The paths that must change, and those that nothing can be done for. Blocks.
    fn plan(
        &self,
        Restoration { paths: tops, to, .. }: &Restoration,
        rows: &Rows,
    ) -> Result<(BTreeMap<RelPath, Target>, Vec<PathNote>), Outcome> {
        let is_asked = |path: &RelPath| tops.iter().any(|top| path.starts_with(top));
        let (mut targets, mut notes) = (BTreeMap::new(), Vec::new());
        if let Some(time) = *to {
            for entry in self.past_since(time)?.entries {
                if entry.made > time && is_asked(&entry.path) {
                    targets.entry(entry.path).or_insert(entry.before.map(|it| (it, entry.mode)));
                }
            }
        }
        for (path, row) in rows.iter().filter(|(path, row)| is_asked(path) && !row.is_only_remote())
        {
            let is_later = |time| changed_at(self.root(), path, row.base.is_none()) > time;
            let is_unsent = !same_bytes(row.local.content(), row.base);
            let wanted = match (*to, &row.remote) {
                (Some(_), Remote::Absent) if row.held && !targets.contains_key(path) => {
                    let reason =
                        "a peer's delete of it is held; `resolve --restore-deletes` undoes that";
                    notes.push(note(path, reason));
                    continue;
                }
                (Some(time), _) if is_unsent && is_later(time) => row.base,
                (Some(_), _) => row.local.content(),
                (None, Remote::Absent) => None,
                (None, remote) => remote.content().or(row.base),
            };
            targets.entry(path.clone()).or_insert(wanted.map(|it| (it, None)));
        }
        for top in tops.iter().filter(|top| !top.is_root()) {
            if !rows.keys().chain(targets.keys()).any(|path| path.starts_with(top)) {
                notes
                    .push(note(top, "neither the service nor the history has had it in that time"));
            }
        }
        targets.retain(|path, target: &mut Target| {
            let local = rows.get(path).map_or(Local::Absent, |row| row.local);
            !same_bytes(local.content(), target.map(|(content, _)| content))
        });
        Ok((targets, notes))
    }

    fn past_since(&self, time: Timestamp) -> Result<Span, Outcome> {
        let failed = |message| Outcome::new(Verdict::Failed, message);
        self.shared.history.forget_denied();
        let span = self.shared.history.since(time).map_err(|error| {
            failed(format!("cannot read the record of changes: {error}; check --state-dir"))
        })?;
        if span.missed {
            return Err(failed(format!(
                "not every change since {time:.0} is still recorded, so nothing is restored; \
                 `log` shows those that are"
            )));
        }
        if let Some(begins) = span.begins {
            tracing::warn!("this mirror's history begins at {begins:.0}, so that is the time used");
        }
        Ok(span)
    }

    /// The bytes of a version of `path`, if they are in the state folder.
    pub(super) async fn kept_version(&self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let (history, path) = (self.shared.history.clone(), path.clone());
        let kept = match off_runtime(move || history.version(hash)).await {
            None => self.read(move |engine| engine.base_text(&path, hash)).await.ok()?,
            kept => kept,
        };
        kept.map(Bytes::from)
    }
}

struct Work<'a> {
    mirror: &'a Mirror,
    rows: &'a Rows,
    holders: HashMap<Hash, &'a RelPath>,
    /// Made for the first change, and lent to another thread for each.
    editor: Option<Editor>,
}

impl Work<'_> {
    async fn apply(
        &mut self,
        path: &RelPath,
        target: Target,
        dry_run: bool,
    ) -> Result<RestoredFile, String> {
        let row = self.rows.get(path).cloned().unwrap_or_default();
        let (new, change) = match target {
            Some((content, mode)) => {
                let change = if row.local == Local::Absent { Verb::Created } else { Verb::Updated };
                (Some((self.bytes(path, content.hash).await?, content.kind, mode)), change)
            }
            None => (None, Verb::Deleted),
        };
        let mut file = RestoredFile { path: path.clone(), change, copy: None };
        if dry_run {
            return Ok(file);
        }
        let (editor, mirror, at) = (self.editor.take(), self.mirror.clone(), path.clone());
        let changed = off_runtime(move || {
            let mut editor = editor.map_or_else(|| Editor::new(&mirror), Ok)?;
            editor.replace(&at, row.base, new).map(|copy| (editor, copy))
        });
        let (editor, copy) = changed.await.map_err(|error| format!("cannot change it: {error}"))?;
        (self.editor, file.copy) = (Some(editor), copy);
        self.mirror.shared.cache.get().inspect(|cache| cache.announce(path, change));
        Ok(file)
    }

    async fn bytes(&self, path: &RelPath, hash: Hash) -> Result<Bytes, String> {
        let (mirror, root) = (self.mirror, &self.mirror.config().root);
        if !mirror.client().grants().may_read(&root.join(path.as_str())) {
            return Err("the token may no longer read it".into());
        }
        let holder = self.holders.get(&hash).copied();
        if let Some(bytes) = mirror.kept_version(holder.unwrap_or(path), hash).await {
            return Ok(bytes);
        }
        let lost = "history has no copy of that version; see --history-max-size";
        let fetched = mirror.shared.fetch(root.join(holder.ok_or(lost)?.as_str()), true, &()).await;
        let bytes = fetched.map_err(|failure| format!("cannot fetch it: {failure}"))?.bytes;
        (Hash::of(&bytes) == hash).then_some(bytes).ok_or(lost.into())
    }
}

/// For each version that the service has now, a path that has it.
fn holders(rows: &Rows) -> HashMap<Hash, &RelPath> {
    let held = rows.iter().map(|(path, row)| Some((row.remote.content().or(row.base)?.hash, path)));
    held.flatten().collect()
}

fn note(path: &RelPath, reason: impl Into<String>) -> PathNote {
    PathNote { path: path.to_string(), reason: reason.into() }
}
