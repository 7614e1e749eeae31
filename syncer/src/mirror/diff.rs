//! `diff`: what the service lacks, as a patch.

use std::io;

use relayfile_state::{RelPath, report::PathNote};
use serde::{Deserialize, Serialize};

use super::{Mirror, unfinished};
use crate::{
    engine::Unsent,
    local::{Directory, Disk, Node, Reading},
    patch::{FilePatch, Side},
    publication::unsent,
    remote::off_runtime,
    request::Outcome,
};

/// The patches of one answer, unless a single one is longer.
const PAGE_BYTES: usize = 4 << 20;
/// Two such files, as text in JSON, still fit an answer.
const MAX_SHOWN_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Differences {
    pub files: Vec<FilePatch>,
    /// The paths that cannot be shown, and why.
    pub unshown: Vec<PathNote>,
    /// Set if there is more: the path to ask after.
    pub more_after: Option<RelPath>,
}

impl Mirror {
    /// One page of the unsent changes at or below `tops`. `in_full` names each file in its patch from
    /// the top of the workspace, as the parent of scoped roots has it.
    pub async fn diff(
        &self,
        tops: Vec<RelPath>,
        after: Option<RelPath>,
        in_full: bool,
    ) -> Result<Differences, Outcome> {
        let (mut page, mut bytes) = (Differences::default(), 0);
        if after.is_none() {
            self.scan().await?;
            let conflicts = self.unresolved().await.map_err(unfinished)?.conflicts.into_iter();
            for it in conflicts.filter(|it| tops.iter().any(|top| it.path.starts_with(top))) {
                let reason =
                    format!("its local version is in {}; `resolve --diff` shows it", it.copy);
                page.unshown.push(PathNote::new(&it.path, reason));
            }
        }
        let mut disk = self.directory().await?;
        let all = self.read(move |engine| unsent(engine, &tops)).await.map_err(unfinished)?;
        for unsent in all.into_iter().filter(|it| Some(&it.path) > after.as_ref()) {
            if unsent.is_private {
                let reason = unsent.obstacle.unwrap_or_else(|| "it stays local".into());
                page.unshown.push(PathNote::new(&unsent.path, reason));
                continue;
            }
            let (old, path) = (self.old_side(&unsent).await, unsent.path.clone());
            let name = if in_full {
                self.config().root.join(path.as_str())[1..].into()
            } else {
                path.to_string()
            };
            let compared;
            (disk, compared) = off_runtime(move || {
                let new = new_side(&mut disk, &path).map_err(|error| error.to_string());
                (disk, old.and_then(|old| Ok(FilePatch::between((path, &name), old, new?))))
            })
            .await;
            match compared {
                Ok(patch) => page.files.extend(patch.inspect(|patch| bytes += patch.patch.len())),
                Err(reason) => page.unshown.push(PathNote::new(&unsent.path, reason)),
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
}

fn new_side(disk: &mut Directory, path: &RelPath) -> io::Result<Option<Side>> {
    let (Node::File(stamp) | Node::Symlink(stamp)) = disk.stat(path.as_str())? else {
        return Ok(None);
    };
    refuse_large(stamp.size)?;
    let Reading { content, body, .. } = disk.read(path.as_str())?;
    refuse_large(body.size())?;
    let bytes = body.read(0..body.size())?;
    Ok(Some(Side { bytes, kind: content.kind }))
}

fn refuse_large(size: u64) -> io::Result<()> {
    if size <= MAX_SHOWN_BYTES {
        return Ok(());
    }
    Err(io::Error::other(format!("it differs, and is over {} MiB", MAX_SHOWN_BYTES >> 20)))
}
