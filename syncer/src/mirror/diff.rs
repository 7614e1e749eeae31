//! `diff`: what the service lacks, as a patch.

use std::io;

use relayfile_state::{RelPath, report::PathNote, row::Content};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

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
        let mut page = Differences::default();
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
        let (mirror, runtime) = (self.clone(), Handle::current());
        let compare = move || {
            let mut bytes = 0;
            for unsent in all.into_iter().filter(|it| Some(&it.path) > after.as_ref()) {
                match mirror.compare(&unsent, in_full, &mut disk, &runtime) {
                    Ok(patch) => page.files.extend(patch.inspect(|it| bytes += it.patch.len())),
                    Err(reason) => page.unshown.push(PathNote::new(&unsent.path, reason)),
                }
                if bytes >= PAGE_BYTES {
                    page.more_after = Some(unsent.path);
                    break;
                }
            }
            page
        };
        Ok(off_runtime(compare).await)
    }

    /// Blocks.
    fn compare(
        &self,
        Unsent { path, old, obstacle, is_private }: &Unsent,
        in_full: bool,
        disk: &mut Directory,
        runtime: &Handle,
    ) -> Result<Option<FilePatch>, String> {
        if *is_private {
            return Err(obstacle.clone().unwrap_or_else(|| "it stays local".into()));
        }
        let old = old.map(|old| self.old_side(path, old, runtime)).transpose()?;
        let new = new_side(disk, path).map_err(|error| error.to_string())?;
        let remote_path = self.config().root.join(path.as_str());
        let name = if in_full { &remote_path[1..] } else { path.as_str() };
        Ok(FilePatch::between((path.clone(), name), old, new))
    }

    fn old_side(&self, path: &RelPath, old: Content, runtime: &Handle) -> Result<Side, String> {
        let fetch = || {
            let fetched = self.shared.fetch(self.config().root.join(path.as_str()), true, &());
            let unfetched = |failure| format!("cannot fetch the service's version: {failure}");
            runtime.block_on(fetched).map(|file| file.bytes).map_err(unfetched)
        };
        let bytes = self.shared.history.get(path, old.hash).map_or_else(fetch, Ok)?;
        refuse_large(bytes.len() as u64).map_err(|error| error.to_string())?;
        Ok(Side { bytes, kind: old.kind })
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
