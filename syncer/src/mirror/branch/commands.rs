//! What any mirror of a root can do about its branches, and the archive by which a publication is undone.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    report::PathNote,
    row::{Content, Kind},
};

use super::{ROUNDS, outcome_of};
use crate::{
    branch::{
        State, Summary,
        envelope::Envelope,
        refusal,
        registry::{Fork, Record},
        shelf::{Forks, Parcel, Slot, counts_as_a_change},
        step::merge,
    },
    engine::{
        Engine,
        branch::{Adoption, Change, Stand},
    },
    mirror::{Mirror, unfinished},
    publication::Retries,
    remote::{Failure, FailureKind, off_runtime, quote},
    request::{Goal, Outcome, Patience, Verdict, counted},
};

type File = Option<(Content, Bytes)>;

fn unknown(name: &str) -> Failure {
    refusal(format!(
        "there is no branch {name}, or it has expired; `relayfile-mount branches` lists them"
    ))
}

/// Nothing, if the fork has gone.
async fn count(forks: Forks<'_>, fork: &Fork) -> Result<Option<usize>, Failure> {
    match forks.shelf(&fork.id)?.markers().await {
        Err(failure) if failure.kind == FailureKind::NotFound => Ok(None),
        markers => Ok(Some(markers?.values().filter(|it| counts_as_a_change(it)).count())),
    }
}

async fn summarise(forks: Forks<'_>, name: String, record: Record) -> Result<Summary, Failure> {
    let (open, published) = (count(forks, &record.fork).await?, record.publications.last());
    let (state, paths, time, fork) = match (open, published) {
        (Some(0) | None, Some(last)) if let Some(paths) = count(forks, last).await? => {
            (State::Published, paths, last.made, last)
        }
        (Some(paths), _) => (State::Open, paths, record.began, &record.fork),
        (None, _) => (State::Lost, 0, record.began, &record.fork),
    };
    let agent = quote(&record.agent, "");
    Ok(Summary { name, agent, time, paths, state, expires_at: fork.expires_at })
}

impl Mirror {
    pub async fn branches(&self, patience: Patience) -> Result<Vec<Summary>, Outcome> {
        let retries = Retries::new(patience);
        let (forks, mut summaries) = (self.forks(&retries), Vec::new());
        for (name, record) in self.shared.registry.all(forks).await.map_err(outcome_of)? {
            match record {
                Ok(record) if record.is_discarded => {}
                Ok(record) => summaries.push(summarise(forks, name, record)),
                Err(failure) => tracing::warn!("{failure}"),
            }
        }
        try_join_all(summaries).await.map_err(outcome_of)
    }

    pub async fn discard_branch(&self, name: &str, patience: Patience) -> Outcome {
        let retries = Retries::new(patience);
        let (forks, registry) = (self.forks(&retries), &self.shared.registry);
        let discard = async {
            for _ in 0..ROUNDS {
                let (found, mut record) = match registry.find(forks, name).await {
                    Err(failure) if failure.kind == FailureKind::Rejected => {
                        let found = registry.find_damaged(forks, name).await?;
                        (found, Record::new(String::new(), forks.open().await?, Vec::new()))
                    }
                    found => {
                        let found = found?;
                        let record = found.record.clone().filter(|it| !it.is_discarded);
                        (found, record.ok_or_else(|| unknown(name))?)
                    }
                };
                record.is_discarded = true;
                if registry.replace(forks, (name, &found), &record).await? {
                    record.publications.extend(record.successor.take());
                    record.publications.push(record.fork.clone());
                    for fork in &record.publications {
                        forks.shelf(&fork.id)?.discard().await?;
                    }
                    return Ok(record.fork.expires_at <= Timestamp::now());
                }
            }
            Err(Failure::new(FailureKind::Unavailable, "a sandbox keeps changing it; run it again"))
        };
        let message = match discard.await {
            Ok(true) => format!("discarded branch {name}, which had expired"),
            Ok(false) => format!("discarded branch {name}"),
            Err(failure) => return outcome_of(failure),
        };
        let is_ours = self.safeguards().branch.as_deref() == Some(name);
        let rest = "; this mirror still has its changes, and a flush begins it anew";
        Outcome::new(Verdict::Done, message + if is_ours { rest } else { "" })
    }

    /// Stores what a publication of these paths is about to change, in a fork of its own.
    pub(in crate::mirror) async fn archive(
        &self,
        paths: Vec<RelPath>,
        retries: &Retries,
    ) -> Result<Fork, Outcome> {
        let (forks, asked) = (self.forks(retries), paths.clone());
        let mut sightings =
            self.read(|engine| engine.sightings(asked)).await.map_err(unfinished)?;
        let outgoing = paths.into_iter().filter_map(|path| {
            let sighting = sightings.remove(&path)?;
            let Stand::Settled(change @ Some(_)) = sighting.stand else { return None };
            Some((path, change, sighting.revision))
        });
        let mut parcels = self.pack(outgoing.collect()).await?;
        let fetches: Vec<_> = parcels.iter_mut().map(|parcel| self.fetch_base(parcel)).collect();
        let (fork, _) = tokio::join!(forks.open(), join_all(fetches));
        let stored = async {
            let fork = fork?;
            forks.shelf(&fork.id)?.fill(parcels).await.map(|()| fork)
        };
        stored.await.map_err(outcome_of)
    }

    async fn fetch_base(&self, Parcel { path, envelope, .. }: &mut Parcel) {
        let base = envelope.change.as_ref().and_then(|it| it.base);
        if let Some(base) = base.filter(|_| envelope.base_bytes.is_none()) {
            let fetched =
                self.shared.fetch(self.config().root.join(path.as_str()), true, &()).await;
            let bytes = fetched.ok().map(|file| file.bytes);
            envelope.base_bytes = bytes.filter(|bytes| Hash::of(bytes) == base.hash);
        }
    }

    /// Enters the archive in the branch's record if its publication `may_have_landed`, or else drops it.
    pub(in crate::mirror) async fn close_archive(
        &self,
        (name, archive): (&str, Fork),
        may_have_landed: bool,
        retries: &Retries,
    ) -> Result<(), Failure> {
        let (forks, registry) = (self.forks(retries), &self.shared.registry);
        for _ in 0..if may_have_landed { ROUNDS } else { 0 } {
            let found = registry.find(forks, name).await?;
            let mut record = found.record.clone().ok_or_else(|| unknown(name))?;
            record.add_publication(archive.clone());
            if registry.replace(forks, (name, &found), &record).await? {
                return Ok(());
            }
        }
        forks.shelf(&archive.id)?.discard().await
    }

    /// Undoes a branch's publications on the disk, as a user would. Later edits by others stay.
    pub async fn revert(&self, name: &str, patience: Patience) -> Outcome {
        let _turn = self.shared.publishing.lock().await;
        let mut outcome = self.try_to_revert(name, patience).await.unwrap_or_else(|failed| failed);
        self.store_branch(&mut outcome).await;
        outcome
    }

    async fn try_to_revert(&self, name: &str, patience: Patience) -> Result<Outcome, Outcome> {
        let retries = Retries::new(patience);
        let (published, mut failures) = self.published(name, &retries).await.map_err(outcome_of)?;
        let current = self.catch_up(retries.left()).await;
        if current.verdict != Verdict::Done {
            return Err(current);
        }
        // This fetches those that are lazy, and fails for those that the branch has deleted.
        let paths: Vec<_> = published.keys().cloned().collect();
        let fetched = self.reach(Goal::Paths(paths.clone()), retries.left()).await;
        if fetched.verdict == Verdict::Unfinished {
            return Err(fetched);
        }
        self.scan().await?;
        let (files, mut adoptions) = (self.read_files(paths.clone()).await?, Vec::new());
        let row_of = move |engine: &mut Engine| {
            let row =
                |path| engine.rows(path).find(|(it, _)| *it == path).map(|(_, row)| row.clone());
            paths.iter().map(|path| row(path).unwrap_or_default()).collect::<Vec<_>>()
        };
        let rows = self.read(row_of).await.map_err(unfinished)?;
        for (((path, envelopes), file), row) in published.into_iter().zip(files).zip(rows) {
            let (file, asked) = (file.ok(), path.clone());
            let expected = file.as_ref().map(|(content, _)| *content);
            let undo_all =
                move || envelopes.into_iter().try_fold(file, |file, it| undo(&asked, file, it));
            match off_runtime(undo_all).await {
                _ if row.is_only_remote() => failures.push(note(&path, "it is not on this disk")),
                Ok(file) => {
                    let (version, bytes) = file.unzip();
                    let change = Change { base: row.base, revision: row.base_revision, version };
                    let (bytes, base_bytes, is_conflict) = (bytes.unwrap_or_default(), None, false);
                    let adoption =
                        Adoption { path, expected, change, bytes, base_bytes, is_conflict };
                    adoptions.extend((version != expected).then_some(adoption));
                }
                Err(reason) => failures.push(note(&path, reason)),
            }
        }
        let mut count = 0;
        for (path, made) in self.read(|engine| engine.adopt(adoptions)).await.map_err(unfinished)? {
            match made {
                Ok(true) => count += 1,
                Ok(false) => failures.push(note(&path, "it has just changed; run this again")),
                Err(reason) => failures.push(note(&path, &reason)),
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

    /// For each path, what the branch's publications did to it, the latest first.
    async fn published(
        &self,
        name: &str,
        retries: &Retries,
    ) -> Result<(BTreeMap<RelPath, Vec<Envelope>>, Vec<PathNote>), Failure> {
        let forks = self.forks(retries);
        let record = self.shared.registry.find(forks, name).await?.record;
        let record = record.filter(|it| !it.is_discarded).ok_or_else(|| unknown(name))?;
        if record.publications.is_empty() {
            return Err(refusal(format!("branch {name} is not published; `discard` drops it")));
        }
        let (mut published, mut hidden) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for archive in record.publications.iter().rev() {
            let shelf = forks.shelf(&archive.id)?;
            let markers = shelf.markers().await.map_err(|failure| match failure.kind {
                FailureKind::NotFound => refusal(format!(
                    "what branch {name} published at {:.0} has expired, so it cannot be reverted",
                    archive.made
                )),
                _ => failure,
            })?;
            for (path, slot) in shelf.read(markers.into_keys().collect()).await? {
                match slot {
                    Slot::Envelope(envelope, ..) => {
                        published.entry(path).or_default().push(envelope)
                    }
                    Slot::Empty(_) => {}
                    Slot::Hidden => hidden
                        .push(note(&RelPath::root(), "the token may not read one of its files")),
                }
            }
        }
        Ok((published, hidden))
    }
}

fn note(path: &RelPath, reason: &str) -> PathNote {
    PathNote::new(path, reason)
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
