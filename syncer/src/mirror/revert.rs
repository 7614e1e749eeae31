//! `revert`: undoing what a branch has published, from any mirror of its root.

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    report::PathNote,
    row::{Content, Kind},
};

use super::{Mirror, live::Live, unfinished};
use crate::{
    branch::{Host, archive, envelope::Envelope, outcome_of, step::merge},
    engine::{
        Engine,
        branch::{Adoption, Change},
    },
    remote::off_runtime,
    request::{Goal, Outcome, Patience, Verdict, counted},
};

type File = Option<(Content, Bytes)>;

impl Mirror {
    /// Undoes a branch's publications on the disk, as a user would. Later edits by others stay.
    pub async fn revert(&self, name: &str, patience: Patience) -> Outcome {
        let _turn = self.shared.publishing.lock().await;
        let mut outcome = self.try_to_revert(name, patience).await.unwrap_or_else(|failed| failed);
        self.store_branch(&mut outcome).await;
        outcome
    }

    async fn try_to_revert(&self, name: &str, patience: Patience) -> Result<Outcome, Outcome> {
        let live = Live::new(self, patience);
        let (published, mut failures) =
            archive::published(&live, name).await.map_err(outcome_of)?;
        let current = self.catch_up(live.retries.left()).await;
        if current.verdict != Verdict::Done {
            return Err(current);
        }
        // This fetches those that are lazy, and fails for those that the branch has deleted.
        let paths: Vec<_> = published.keys().cloned().collect();
        let fetched = self.reach(Goal::Paths(paths.clone()), live.retries.left()).await;
        if fetched.verdict == Verdict::Unfinished {
            return Err(fetched);
        }
        self.scan().await?;
        let mut adoptions = Vec::new();
        let row_of = move |engine: &mut Engine| {
            let row =
                |path| engine.rows(path).find(|(it, _)| *it == path).map(|(_, row)| row.clone());
            paths.iter().map(|path| row(path).unwrap_or_default()).collect::<Vec<_>>()
        };
        let rows = self.read(row_of).await.map_err(unfinished)?;
        for ((path, envelopes), row) in published.into_iter().zip(rows) {
            let (file, asked) = (live.read_file(&path).await.ok(), path.clone());
            let expected = file.as_ref().map(|(content, _)| *content);
            let undo_all =
                move || envelopes.into_iter().try_fold(file, |file, it| undo(&asked, file, it));
            match off_runtime(undo_all).await {
                _ if row.is_only_remote() => {
                    failures.push(PathNote::new(&path, "it is not on this disk"))
                }
                Ok(file) => {
                    let (version, bytes) = file.unzip();
                    let change = Change { base: row.base, revision: row.base_revision, version };
                    let (bytes, base_bytes, is_conflict) = (bytes.unwrap_or_default(), None, false);
                    let adoption =
                        Adoption { path, expected, change, bytes, base_bytes, is_conflict };
                    adoptions.extend((version != expected).then_some(adoption));
                }
                Err(reason) => failures.push(PathNote::new(&path, reason)),
            }
        }
        let mut count = 0;
        for (path, made) in self.read(|engine| engine.adopt(adoptions)).await.map_err(unfinished)? {
            match made {
                Ok(true) => count += 1,
                Ok(false) => {
                    failures.push(PathNote::new(&path, "it has just changed; run this again"))
                }
                Err(reason) => failures.push(PathNote::new(&path, &reason)),
            }
        }
        self.settle_cache().await;
        let done = format!("reverted {} of branch {name}", counted(count, "change"));
        let outcome = match failures.len() {
            0 => Outcome::new(Verdict::Done, done),
            left => {
                Outcome::new(Verdict::Failed, format!("{done}, but not {}", counted(left, "path")))
            }
        };
        Ok(Outcome { paths: failures, ..outcome })
    }
}

/// What `file` is without the envelope's change.
fn undo(path: &RelPath, file: File, envelope: Envelope) -> Result<File, &'static str> {
    let Envelope { change: Some(Change { base, version, .. }), bytes, base_bytes } = envelope
    else {
        return Ok(file);
    };
    let found = file.as_ref().map(|(content, _)| *content);
    if found == base {
        return Ok(file);
    }
    let unkept = "its earlier version was too large to keep";
    let before = base.map(|base| base_bytes.map(|it| (base, it)).ok_or(unkept)).transpose()?;
    if found == version {
        return Ok(before);
    }
    let side = |file: File| -> Option<(Kind, Bytes)> { file.map(|(it, bytes)| (it.kind, bytes)) };
    let merged = || merge(path, (version?.kind, bytes), side(file)?, side(before)?);
    let (kind, bytes) =
        merged().ok_or("others have changed the same lines since; mend it by hand")?;
    Ok(Some((Content { hash: Hash::of(&bytes), kind }, bytes)))
}
