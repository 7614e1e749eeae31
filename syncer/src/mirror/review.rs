//! What the service lacks: shown as a patch, and under review sent when somebody says so.

mod delivery;

use std::{io, os::unix::fs::FileExt, path::Path};

use bytes::Bytes;
use relayfile_state::{RelPath, report::PathNote};
use serde::{Deserialize, Serialize};

use self::delivery::{Delivered, deliver};
use super::{Mirror, unfinished};
use crate::{
    engine::Unsent,
    local::{Directory, Disk, Node, Reading},
    patch::{FilePatch, Side},
    remote::{Body, off_runtime},
    request::{Goal, Outcome, Patience, Verdict, counted},
};

/// The patches of one answer, unless a single one is longer.
const PAGE_BYTES: usize = 4 << 20;
/// Two such files, as text in JSON, still fit an answer.
const MAX_SHOWN_BYTES: u64 = 16 << 20;
/// A peer that gets in first, or a reply that is lost, costs one.
const TRIES: usize = 3;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Differences {
    pub files: Vec<FilePatch>,
    /// The paths that cannot be shown, and why.
    pub unshown: Vec<PathNote>,
    /// Set if there is more: the path to ask after.
    pub more_after: Option<RelPath>,
}

#[doc(hidden)]
impl Mirror {
    /// One page of the unsent changes at or below `tops`.
    pub async fn diff(
        &self,
        tops: Vec<RelPath>,
        after: Option<RelPath>,
    ) -> Result<Differences, Outcome> {
        if after.is_none() {
            self.scan().await?;
        }
        let failed =
            |error| Outcome::new(Verdict::Failed, format!("cannot read the mirror: {error}"));
        let (root, permissions) = (self.root().clone(), self.config().permissions);
        let mut disk =
            off_runtime(move || Directory::new(root, permissions, None)).await.map_err(failed)?;
        let (mut page, mut bytes) = (Differences::default(), 0);
        for unsent in
            self.unsent(&tops).await?.into_iter().filter(|it| Some(&it.path) > after.as_ref())
        {
            let (old, path) = (self.old_side(&unsent).await, unsent.path.clone());
            let modes_travel = unsent.modes_travel;
            let compared;
            (disk, compared) = off_runtime(move || {
                let new = new_side(&mut disk, &path).map_err(|error| error.to_string());
                (disk, old.and_then(|old| Ok(FilePatch::between(path, old, new?, modes_travel))))
            })
            .await;
            match compared {
                Ok(patch) => page.files.extend(patch.inspect(|patch| bytes += patch.patch.len())),
                Err(reason) => {
                    page.unshown.push(PathNote { path: unsent.path.to_string(), reason })
                }
            }
            if bytes >= PAGE_BYTES {
                page.more_after = Some(unsent.path);
                break;
            }
        }
        Ok(page)
    }

    async fn old_side(&self, Unsent { path, old, .. }: &Unsent) -> Result<Option<Side>, String> {
        let Some(old) = old else { return Ok(None) };
        let bytes = match self.kept_version(path, old.hash).await {
            Some(bytes) => bytes,
            None => {
                let fetched =
                    self.shared.fetch(self.config().root.join(path.as_str()), true, &()).await;
                fetched
                    .map_err(|failure| format!("cannot fetch the service's version: {failure}"))?
                    .bytes
            }
        };
        refuse_large(bytes.len() as u64).map_err(|error| error.to_string())?;
        Ok(Some(Side { bytes, kind: old.kind }))
    }

    /// In order, and each once.
    async fn unsent(&self, tops: &[RelPath]) -> Result<Vec<Unsent>, Outcome> {
        let tops = tops.to_vec();
        let found =
            self.read(move |engine| tops.iter().flat_map(|top| engine.unsent(top)).collect());
        let mut found: Vec<Unsent> = found.await.map_err(unfinished)?;
        found.sort_by(|one, other| one.path.cmp(&other.path));
        found.dedup_by(|one, other| one.path == other.path);
        Ok(found)
    }

    /// Sends the unsent changes at or below `tops`: all or none of them, where the service has forks.
    pub async fn publish(&self, tops: Vec<RelPath>, patience: Patience) -> Outcome {
        self.try_to_publish(&tops, patience).await.unwrap_or_else(|outcome| outcome)
    }

    async fn try_to_publish(
        &self,
        tops: &[RelPath],
        patience: Patience,
    ) -> Result<Outcome, Outcome> {
        if !self.safeguards().review {
            let message = "the mirror is not under --review, so it sends each change by itself; \
                           `flush` waits for that";
            return Err(Outcome::new(Verdict::Failed, message.into()));
        }
        let _turn = self.shared.publishing.lock().await;
        // How many changes are in doubt, and why the last try did not succeed.
        let (mut in_doubt, mut setback) = (0, String::new());
        for tries in 0.. {
            let paths = self.publishable(tops, patience).await.map_err(|mut outcome| {
                if in_doubt > 0 {
                    outcome.message.insert_str(0, "all of it or none was published, and then: ");
                }
                outcome
            })?;
            if paths.is_empty() {
                return Ok(published(in_doubt, ""));
            } else if tries == TRIES {
                break;
            }
            let (count, mirror) = (paths.len(), self.clone());
            // The engine must hear how it ended, even if the caller leaves.
            let delivered = tokio::spawn(async move { deliver(&mirror, paths).await }).await;
            match delivered.unwrap_or_else(|error| Delivered::InDoubt(error.to_string())) {
                Delivered::Whole => return Ok(self.confirm(published(count, ""), patience).await),
                Delivered::Singly(why) => {
                    let how = format!(", file by file since {why}");
                    return Ok(self.confirm(published(count, &how), patience).await);
                }
                Delivered::Overtaken(why) => setback = why,
                Delivered::InDoubt(why) => (in_doubt, setback) = (count, why),
                Delivered::Failed(outcome) => return Err(outcome),
            }
        }
        Err(Outcome::new(
            Verdict::Unfinished,
            format!("it is not published: {setback}; run it again"),
        ))
    }

    /// Learns the new revisions, which a commit does not give. The changes are stored either way.
    async fn confirm(&self, published: Outcome, patience: Patience) -> Outcome {
        self.reach(Goal::Reconcile { full: false }, patience).await;
        published
    }

    /// Merges what peers have done, and refuses if any change could not go with the others.
    async fn publishable(
        &self,
        tops: &[RelPath],
        patience: Patience,
    ) -> Result<Vec<RelPath>, Outcome> {
        let synced = self.reach(Goal::Reconcile { full: false }, patience).await;
        // A failure that names paths may be about others than these.
        if synced.verdict == Verdict::Unfinished
            || (synced.verdict != Verdict::Done && synced.paths.is_empty())
        {
            return Err(synced);
        }
        let unsent = self.unsent(tops).await?;
        let conflicts = self.unresolved().await.map_err(unfinished)?.conflicts.into_iter();
        let conflicts =
            conflicts.filter(|it| tops.iter().any(|top| it.path.starts_with(top))).map(|it| {
                (
                    it.path,
                    format!("its local version is in {}; run `relayfile-mount resolve`", it.copy),
                )
            });
        let obstacles =
            unsent.iter().filter_map(|it| Some((it.path.clone(), it.obstacle.clone()?)));
        let mut paths: Vec<_> = conflicts
            .chain(obstacles)
            .map(|(path, reason)| PathNote { path: path.to_string(), reason })
            .collect();
        if paths.is_empty() {
            // A name that cannot be synced has no row.
            let is_asked = |it: &PathNote| {
                tops.iter().any(|top| Path::new(&it.path).starts_with(top.as_path()))
            };
            paths.extend(synced.paths.into_iter().filter(is_asked));
        }
        let Some(PathNote { path, reason }) = paths.first() else {
            return Ok(unsent.into_iter().map(|it| it.path).collect());
        };
        let message = format!("nothing is published, because of {path}: {reason}");
        let verdict = synced.verdict.max(Verdict::Failed);
        Err(Outcome { paths, ..Outcome::new(verdict, message) })
    }
}

fn published(count: usize, how: &str) -> Outcome {
    let message = match count {
        0 => "there is nothing to publish".into(),
        _ => format!("published {}{how}", counted(count, "change")),
    };
    Outcome::new(Verdict::Done, message)
}

fn new_side(disk: &mut Directory, path: &RelPath) -> io::Result<Option<Side>> {
    let (Node::File(stamp) | Node::Symlink(stamp)) = disk.stat(path.as_str())? else {
        return Ok(None);
    };
    refuse_large(stamp.size)?;
    let Reading { content, body, .. } = disk.read(path.as_str())?;
    let bytes = match body {
        Body::Bytes(bytes) => bytes,
        Body::File { file, len } => {
            refuse_large(len)?;
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, 0)?;
            Bytes::from(bytes)
        }
    };
    Ok(Some(Side { bytes, kind: content.kind }))
}

fn refuse_large(size: u64) -> io::Result<()> {
    if size <= MAX_SHOWN_BYTES {
        return Ok(());
    }
    Err(io::Error::other(format!("it differs, and is over {} MiB", MAX_SHOWN_BYTES >> 20)))
}
