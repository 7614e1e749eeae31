//! One round between the mirror and its branch: each path's step is chosen, and carried out.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    report::PathNote,
    row::{Content, Kind},
};

use super::{
    Host, Session,
    envelope::Envelope,
    memory::{Known, Memory, Sending, Shelved},
    outcome_of,
    packing::{Outgoing, kept_content, pack_some},
    registry::Record,
    shelf::Parcel,
    step::{Step, edit_of, merge, step},
};
use crate::{
    engine::{
        Engine,
        branch::{Adoption, Change, Sighting, Stand},
    },
    remote::FailureKind,
    request::{Goal, Outcome, Verdict},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    /// Stores what users have saved. That a change has gone, or has a new base, waits for a scan: its
    /// lines may have moved to a file that the engine has not seen.
    Saves,
    All,
    /// Stores nothing, and takes all that other sandboxes have stored.
    CatchUp,
}

#[derive(Default)]
pub struct Round {
    /// The engine's, as it was when the paths were looked at. A change that it had left to the branch
    /// may since have become a conflict copy.
    pub verdict: Option<Outcome>,
    pub has_adopted: bool,
    /// The paths that the engine is yet to judge, and those that need another round.
    pub passing: BTreeSet<RelPath>,
    pub again: BTreeSet<RelPath>,
    /// Changes of ours that the branch lacks, and changes of its own that the disk lacks.
    pub refused: Vec<(PathNote, Verdict)>,
    pub left_out: Vec<PathNote>,
    /// How many the branch has.
    pub changes: usize,
}

impl<H: Host> Session<'_, H> {
    pub(super) async fn exchange(self, aim: Aim, goal: Option<Goal>) -> Result<Round, Outcome> {
        let memory = &mut *self.branch.memory.lock().await;
        let is_due = memory.record.as_ref().is_some_and(|it| it.fork.renewal() <= self.host.now());
        if !memory.is_fresh || (is_due && memory.hidden.is_empty()) {
            self.pull(memory).await?;
        }
        let known = memory.paths.keys().cloned().collect();
        let look = move |engine: &mut Engine| {
            (engine.sightings(known), engine.reviews(), goal.map(|it| engine.verdict_on(&it)))
        };
        let (sightings, reviews, verdict) = self.host.ask(look).await?;
        let mut round = Round { verdict, ..Round::default() };
        let (mut adoptions, mut first, mut then) = (Vec::new(), Vec::new(), Vec::new());
        for (path, Sighting { stand, revision }) in sightings {
            let known = memory.paths.get(&path);
            let agreed = known.and_then(|it| it.agreed.as_ref());
            let shelved = known.and_then(|it| it.shelved.as_ref());
            let theirs = shelved.and_then(|it| it.change.as_ref());
            let is_hidden = memory.hidden.contains(&path);
            let (ours, may_store) = match stand {
                Stand::Settled(Some(_)) if is_hidden => {
                    round
                        .refused
                        .push((PathNote::new(&path, "the token may not read it"), Verdict::Denied));
                    continue;
                }
                _ if is_hidden => continue,
                Stand::Settled(ours) => (ours, aim != Aim::CatchUp),
                Stand::InConflict(ours) => (ours, false),
                Stand::Passing => {
                    round.passing.insert(path);
                    continue;
                }
                Stand::Blocked => {
                    let is_lacking = theirs != agreed && !self.host.excludes(&path);
                    let reason =
                        "the branch has a change of it, but a file that stays local is there";
                    round.left_out.extend(is_lacking.then(|| PathNote::new(&path, reason)));
                    continue;
                }
            };
            let marker = memory.markers.get(&path).and_then(|it| it.hash);
            let is_marked = shelved.and_then(|it| it.mark).is_none_or(|mark| marker == Some(mark));
            match step(agreed, ours.as_ref(), theirs) {
                Step::Agree if is_marked || !may_store => {
                    memory.envelopes.remove(&path);
                    memory.paths.entry(path).or_default().agreed = ours;
                }
                Step::Agree | Step::Store => {
                    let is_save = |it: &Change| agreed.is_none_or(|agreed| agreed.base == it.base);
                    let is_save = ours.as_ref().is_some_and(is_save);
                    // A renamed file always has one of its names.
                    let is_first = is_save && ours.as_ref().is_some_and(|it| it.version.is_some());
                    let refusal = memory.refused.get(&path).filter(|it| it.0 == ours);
                    if let Some((_, failure)) = refusal.filter(|_| aim == Aim::Saves) {
                        round.refused.push((
                            PathNote::new(&path, failure).because(failure.kind.code()),
                            failure.verdict(),
                        ));
                    } else if may_store && (is_save || aim == Aim::All) {
                        if is_first { &mut first } else { &mut then }.push((path, ours, revision));
                    }
                }
                Step::Follow if aim != Aim::CatchUp => {}
                step => {
                    let theirs = memory.envelopes.get(&path).cloned().unwrap_or_default();
                    let is_unneeded = matches!(step, Step::Follow | Step::Adopt);
                    round.again.extend((!is_unneeded).then(|| path.clone()));
                    adoptions.extend(
                        self.adoption(path, (ours, revision.is_some()), theirs, step).await?,
                    );
                }
            }
        }
        self.adopt(memory, adoptions, &mut round).await?;
        self.store(memory, first, &mut round).await?;
        if round.again.is_empty() && round.refused.is_empty() {
            self.store(memory, then, &mut round).await?;
        }
        self.save(memory).await?;
        if aim != Aim::CatchUp && round.again.is_empty() && round.refused.is_empty() {
            self.branch.stored.store(reviews, Relaxed);
        }
        let shelved = memory.paths.values().filter_map(|it| it.shelved.as_ref());
        round.changes = shelved.filter(|it| it.change.is_some()).count();
        Ok(round)
    }

    /// Nothing, if the file has changed since it was judged.
    async fn adoption(
        self,
        path: RelPath,
        (ours, is_in_workspace): (Option<Change>, bool),
        Envelope { change: theirs, bytes, base_bytes }: Envelope,
        step: Step,
    ) -> Result<Option<Adoption>, Outcome> {
        let expected = match &ours {
            Some(ours) => ours.version,
            None => self.content_at(&path).await?,
        };
        let change = match (&step, theirs) {
            (Step::Rebase(change), _) => change.clone(),
            (_, Some(theirs)) => theirs,
            // As a base, our version gives way to the workspace's.
            (_, None) if is_in_workspace => edit_of(expected, expected),
            (_, None) => edit_of(None, None),
        };
        let has_base =
            |bytes: &Bytes, it: Option<Content>| it.is_some_and(|it| it.hash == Hash::of(bytes));
        let mut adoption =
            Adoption { path, expected, change, bytes, base_bytes, is_conflict: false };
        if let Step::Merge { ancestor, newer } = step {
            let path = adoption.path.clone();
            let Ok((found, our_bytes)) = self.host.read_file(&path).await else {
                return Ok(None);
            };
            let ancestor_bytes =
                match adoption.base_bytes.clone().filter(|it| has_base(it, ancestor)) {
                    Some(bytes) => Some(bytes),
                    None => kept_content(self.host, &path, ancestor).await,
                };
            let ancestor = ancestor.map(|it| it.kind).zip(ancestor_bytes);
            let theirs = adoption.change.version.map(|it| (it.kind, adoption.bytes.clone()));
            let ours = (found.kind, our_bytes);
            match self.host.compute(move || merge(&path, ancestor?, ours, theirs?)).await {
                _ if Some(found) != expected => return Ok(None),
                Some((kind, bytes)) => {
                    let version = Some(Content { hash: Hash::of(&bytes), kind });
                    (adoption.change, adoption.bytes) = (Change { version, ..newer }, bytes);
                }
                None => adoption.is_conflict = true,
            }
        }
        adoption.base_bytes.take_if(|it| !has_base(it, adoption.change.base));
        Ok(Some(adoption))
    }

    async fn adopt(
        self,
        memory: &mut Memory,
        adoptions: Vec<Adoption>,
        round: &mut Round,
    ) -> Result<(), Outcome> {
        if adoptions.is_empty() {
            return Ok(());
        }
        let made = self.host.ask(|engine| engine.adopt(adoptions)).await?;
        for (path, made) in made {
            match made {
                Ok(true) => {
                    let envelope = memory.envelopes.remove(&path).unwrap_or_default();
                    self.keep_ancestor(&path, &envelope);
                    memory.paths.entry(path).or_default().agreed = envelope.change;
                    round.has_adopted = true;
                }
                Ok(false) => drop(round.again.insert(path)),
                // It was to be merged with a change of ours.
                Err(reason) if round.again.remove(&path) => {
                    round.refused.push((PathNote::new(&path, reason), Verdict::Failed))
                }
                Err(reason) => round
                    .left_out
                    .push(PathNote::new(&path, format!("its change is left out: {reason}"))),
            }
        }
        self.host.settle().await;
        Ok(())
    }

    async fn store(
        self,
        memory: &mut Memory,
        outgoing: Vec<Outgoing>,
        round: &mut Round,
    ) -> Result<(), Outcome> {
        let Some(record) = memory.record.clone() else { return Ok(()) };
        round.again.extend(outgoing.iter().map(|(path, ..)| path.clone()));
        let mut outgoing = outgoing.into_iter();
        while let Some(parcels) = pack_some(self.host, &mut outgoing).await {
            if !self.store_batch(memory, &record, parcels, round).await? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether the fork is still the branch's.
    async fn store_batch(
        self,
        memory: &mut Memory,
        record: &Record,
        mut parcels: Vec<Parcel>,
        round: &mut Round,
    ) -> Result<bool, Outcome> {
        for Parcel { path, envelope, replaces } in &mut parcels {
            let known = memory.paths.entry(path.clone()).or_default();
            known.sending = Some(Sending { change: envelope.change.clone() });
            let shelved = known.shelved.as_ref().map(|it| it.revision.clone());
            let marker = memory.markers.get(path).map(|it| it.revision.clone());
            *replaces = [shelved.unwrap_or(replaces[0].take()), marker];
            envelope.base_bytes.take_if(|_| memory.too_large.contains(path));
            self.keep_ancestor(path, envelope);
        }
        let was_fresh = std::mem::take(&mut memory.is_fresh);
        self.save(memory).await?;
        // A directory that was wiped has lost its files, and its user has deleted none.
        self.host.vouch().await?;
        let shelf = record.fork.shelf(self.host);
        let written = shelf.write(&parcels).await;
        // A goal that waits behind this round then needs no look of its own.
        let asks = self.branch.asks.load(Relaxed);
        let is_awaited = asks > memory.asks_seen;
        let list = async { if is_awaited { shelf.markers().await.ok()? } else { None } };
        let (is_confirmed, markers) = tokio::join!(self.confirm(record), list);
        if !is_confirmed.map_err(outcome_of)? {
            return Ok(false);
        }
        memory.is_fresh = was_fresh && written.iter().all(Result::is_ok);
        let mut stored = Vec::new();
        for (mut parcel, written) in parcels.into_iter().zip(written) {
            match written {
                Ok((revision, marker)) => {
                    let (change, mark) = (parcel.envelope.change, marker.hash);
                    let shelved =
                        Shelved { change: change.clone(), revision: Some(revision), mark };
                    let known = Known { agreed: change, sending: None, shelved: Some(shelved) };
                    round.again.remove(&parcel.path);
                    memory.envelopes.remove(&parcel.path);
                    memory.markers.insert(parcel.path.clone(), marker);
                    memory.paths.insert(parcel.path.clone(), known);
                    memory.refused.remove(&parcel.path);
                    stored.push(parcel.path);
                }
                Err(failure) if parcel.shrinks_after(&failure) => {
                    memory.too_large.insert(parcel.path);
                }
                Err(failure)
                    if matches!(failure.kind, FailureKind::Conflict | FailureKind::NotFound) => {}
                Err(failure) => {
                    round.again.remove(&parcel.path);
                    round.refused.push((
                        PathNote::new(&parcel.path, &failure).because(failure.kind.code()),
                        failure.verdict(),
                    ));
                    if !failure.is_transient() {
                        tracing::warn!("{} is not stored in the branch: {failure}", parcel.path);
                        memory.refused.insert(parcel.path, (parcel.envelope.change, failure));
                    }
                }
            }
        }
        if let Some(markers) = markers.filter(|it| memory.unread(it).is_empty()) {
            (memory.markers, memory.asks_seen) = (markers, asks);
        }
        self.host.tell(move |engine| engine.note_stored(&stored));
        Ok(true)
    }

    async fn content_at(self, path: &RelPath) -> Result<Option<Content>, Outcome> {
        let path = path.clone();
        let look = move |engine: &mut Engine| {
            engine.rows(&path).find(|(found, _)| **found == path)?.1.local.content()
        };
        self.host.ask(look).await
    }

    /// Two sandboxes that edit this version further are merged from it.
    fn keep_ancestor(self, path: &RelPath, Envelope { change, bytes, .. }: &Envelope) {
        let version = change.as_ref().and_then(|it| it.version);
        if version.is_some_and(|it| it.kind != Kind::Symlink) && bytes.len() <= MAX_BASE_BYTES {
            self.host.keep(path, bytes.clone());
        }
    }
}
