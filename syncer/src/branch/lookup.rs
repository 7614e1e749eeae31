//! Finding the branch's fork, making or renewing it as needed, and reading what is new in it.

use std::sync::atomic::Ordering::Relaxed;

use relayfile_state::Hash;

use super::{
    Host, ROUNDS, Session,
    memory::{self, Memory},
    outcome_of, refusal,
    registry::{self, Fork, Found, Record},
    shelf::{Markers, Slot},
};
use crate::{
    remote::{Failure, FailureKind},
    request::{Outcome, Verdict},
};

impl<H: Host> Session<'_, H> {
    /// Changes nothing in the mirror, and nothing in `memory` unless all that is read is sound.
    pub(super) async fn pull(self, memory: &mut Memory) -> Result<(), Outcome> {
        memory.is_fresh = false;
        let asks = self.branch.asks.load(Relaxed);
        let (record, markers) = self.locate(memory).await.map_err(outcome_of)?;
        let fork = record.fork.clone();
        memory.follow(record);
        let slots =
            fork.shelf(self.host).read(memory.unread(&markers)).await.map_err(outcome_of)?;
        slots.into_iter().for_each(|(path, slot)| memory.take_in(path, slot));
        (memory.markers, memory.is_fresh, memory.asks_seen) = (markers, true, asks);
        Ok(())
    }

    async fn locate(self, memory: &Memory) -> Result<(Record, Markers), Failure> {
        let (host, name) = (self.host, self.branch.name.as_str());
        for tries in 0..ROUNDS {
            // It is most likely still the fork that we know.
            let known = memory.record.as_ref();
            let early = async { known?.fork.shelf(host).markers().await.ok() };
            let (found, early) = tokio::join!(registry::find(host, name), early);
            let found = found?;
            // A registry that has gone took no fork along.
            let record = found.record.as_ref().or(known).filter(|it| !it.is_discarded);
            let Some(record) = record else {
                match self.begin(&found, Vec::new()).await? {
                    Some(record) => return Ok((record, Markers::new())),
                    None => continue,
                }
            };
            let markers = match early.filter(|_| known.is_some_and(|it| it.fork == record.fork)) {
                Some(markers) => markers,
                None => record.fork.shelf(host).markers().await?,
            };
            match markers {
                Some(markers)
                    if !self.renew((&found, record, &markers), memory, tries == 0).await? =>
                {
                    return Ok((record.clone(), markers));
                }
                Some(_) => {}
                // A renewal drops the old fork last.
                None if registry::find(host, name).await?.record != found.record => {}
                None if known.is_some() => {
                    tracing::warn!("the service has lost branch {name}, so it is stored again");
                    self.begin(&found, record.publications.clone()).await?;
                }
                None => {
                    return Err(refusal(format!(
                        "branch {name} has expired, or the service has lost it; flush it from a \
                         sandbox that has it, or drop it with `relayfile-mount discard {name}`"
                    )));
                }
            }
        }
        let message = format!("other sandboxes keep changing branch {name}; wait until they rest");
        Err(Failure::new(FailureKind::Unavailable, message))
    }

    /// Nothing, if another sandbox was quicker.
    async fn begin(
        self,
        found: &Found,
        publications: Vec<Fork>,
    ) -> Result<Option<Record>, Failure> {
        let record = Record::new(self.host.agent(), Fork::open(self.host).await?, publications);
        Ok(self.replace(found, &record).await?.then_some(record))
    }

    /// Takes the next step of a renewal, and returns whether there was one.
    ///
    /// The record names the successor before the copy begins, and a write counts only if the record is
    /// without one afterwards. So the copy has every write that counted.
    async fn renew(
        self,
        (found, record, markers): (&Found, &Record, &Markers),
        memory: &Memory,
        may_begin: bool,
    ) -> Result<bool, Failure> {
        let is_due = may_begin
            && record.fork.renewal() <= self.host.now()
            && self.can_copy(&record.fork, markers, memory).await?;
        match &record.successor {
            _ if found.record.is_none() => drop(self.replace(found, record).await?),
            None if is_due => {
                let mut renewed = record.clone();
                renewed.successor = Some(Fork::open(self.host).await?);
                self.replace(found, &renewed).await?;
            }
            None => return Ok(false),
            Some(successor) => {
                let mut renewed = record.clone();
                match record.fork.shelf(self.host).copy_to(successor.shelf(self.host)).await {
                    Ok(()) => (renewed.fork, renewed.successor) = (successor.clone(), None),
                    // One of the two has gone. If somebody else has finished, this write fails.
                    Err(failure) if failure.kind == FailureKind::NotFound => {
                        renewed.successor = None
                    }
                    Err(failure) => return Err(failure),
                }
                if self.replace(found, &renewed).await? && renewed.fork != record.fork {
                    record.fork.shelf(self.host).discard().await?;
                }
            }
        }
        Ok(true)
    }

    /// A token that may not read all of a branch leaves its renewal to others.
    async fn can_copy(
        self,
        fork: &Fork,
        markers: &Markers,
        memory: &Memory,
    ) -> Result<bool, Failure> {
        let is_unread = |path: &&_| memory.paths.get(*path).is_none_or(|it| it.shelved.is_none());
        let unread = markers.keys().filter(is_unread).cloned().collect();
        let slots = fork.shelf(self.host).read(unread).await?;
        Ok(!slots.iter().any(|(_, slot)| matches!(slot, Slot::Hidden)))
    }

    async fn replace(self, found: &Found, record: &Record) -> Result<bool, Failure> {
        registry::replace(self.host, (&self.branch.name, found), record).await
    }

    /// Whether what has been written to the fork by now is part of the branch.
    pub(super) async fn confirm(self, record: &Record) -> Result<bool, Failure> {
        let found = registry::find(self.host, &self.branch.name).await?;
        let is_open = |it: &Record| it.successor.is_none() && !it.is_discarded;
        Ok(found.record.is_some_and(|it| it.fork == record.fork && is_open(&it)))
    }

    pub(super) async fn save(self, memory: &mut Memory) -> Result<(), Outcome> {
        let json = memory.to_json();
        let hash = Some(Hash::of(&json));
        if hash != memory.saved {
            self.host.remember(json).await.map_err(|error| {
                let message =
                    format!("cannot write .relay/{}: {error}; free some room", memory::FILE);
                Outcome::new(Verdict::Unfinished, message)
            })?;
            memory.saved = hash;
        }
        *self.branch.status.lock() = memory.status();
        Ok(())
    }
}
