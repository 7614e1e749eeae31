//! Finding a root's branches by name.
//!
//! The service can neither list forks nor prolong one, but it finds one by its name. So the records are
//! in a fork whose name is made of the root and the number of the present fortnight. A record is written
//! to that one, and looked for there and in the one before. No branch's fork outlives its record.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use relayfile_state::{Hash, row::Revision};
use serde::{Deserialize, Serialize};

use super::{
    FORMAT, is_branch_name, parse, refusal,
    shelf::{Forks, Parcel, Shelf, Slot},
};
use crate::remote::{Failure, FailureKind};

const RECORDS: &str = ".relay/branches";
/// How long a branch lasts unless it is renewed.
const FORTNIGHT: u32 = 14 * 24 * 3600;
/// The most that the service allows, and enough for a registry's own fortnight and the next.
const REGISTRY_SECONDS: u32 = 30 * 24 * 3600;
const MAX_PUBLICATIONS: usize = 100;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    format: u32,
    pub agent: String,
    pub began: Timestamp,
    /// The first of the forks that have held these changes, each a copy of the one before.
    pub line: String,
    pub fork: Fork,
    /// Set while the fork is being copied. Nothing that is written to it now counts as stored.
    pub successor: Option<Fork>,
    /// Each holds the changes of one publication, oldest first.
    pub publications: Vec<Fork>,
    pub is_discarded: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fork {
    pub id: String,
    pub made: Timestamp,
    pub expires_at: Timestamp,
}

/// A record as it was found, with the revision that a write of it replaces.
#[derive(Default)]
pub struct Found {
    pub record: Option<Record>,
    revision: Option<Revision>,
}

/// The ids of the present registry and the one before, once they are known.
#[derive(Default)]
pub struct Registry(parking_lot::Mutex<Option<(i64, [String; 2])>>);

impl Record {
    pub fn new(agent: String, fork: Fork, publications: Vec<Fork>) -> Self {
        let (began, line) = (fork.made, fork.id.clone());
        let (successor, is_discarded) = (None, false);
        Self { format: FORMAT, agent, began, line, fork, successor, publications, is_discarded }
    }

    pub fn add_publication(&mut self, fork: Fork) {
        self.publications.retain(|it| it.expires_at > fork.made && it.id != fork.id);
        self.publications.drain(..self.publications.len().saturating_sub(MAX_PUBLICATIONS - 1));
        self.publications.push(fork);
    }
}

impl Fork {
    /// Halfway through its life.
    pub fn renewal(&self) -> Timestamp {
        let half = self.expires_at.duration_since(self.made) / 2;
        self.made.saturating_add(half).unwrap_or(self.expires_at)
    }
}

impl Forks<'_> {
    pub async fn open(&self) -> Result<Fork, Failure> {
        self.named(&format!("mount-{:032x}", fastrand::u128(..)), FORTNIGHT).await
    }

    async fn named(&self, name: &str, seconds: u32) -> Result<Fork, Failure> {
        let made = Timestamp::now();
        let open = || self.client.open_named_fork(name, seconds);
        let lacking = |what| refusal(format!("{what}, and so there are no branches; use --review"));
        match self.retries.repeat(open, |_| true).await {
            Ok((id, expires_at)) => Ok(Fork { id, made, expires_at }),
            Err(failure) => Err(match failure.kind {
                FailureKind::Unsupported | FailureKind::NotFound => {
                    lacking("the service has no forks")
                }
                FailureKind::Forbidden => lacking("the token may not make a fork"),
                _ => failure,
            }),
        }
    }

    /// Copies to `successor` what it lacks of `fork`. Anybody may do that, and several at once.
    pub async fn copy(&self, fork: &Fork, successor: &Fork) -> Result<(), Failure> {
        let (old, new) = (self.shelf(&fork.id)?, self.shelf(&successor.id)?);
        let mut parcels = Vec::new();
        for (path, slot) in old.read(old.markers().await?.into_keys().collect()).await? {
            match slot {
                Slot::Envelope(envelope, ..) => {
                    let base = envelope.change.as_ref().filter(|it| it.base.is_some());
                    let replaces = [base.map(|it| it.revision.clone()), None];
                    parcels.push(Parcel { path, envelope, replaces });
                }
                Slot::Empty(_) => {}
                Slot::Hidden => {
                    return Err(refusal(
                        "the branch is being renewed, and has files that this token may not read; \
                         run `flush` on it with one that may",
                    ));
                }
            }
        }
        new.fill(parcels).await
    }
}

impl Registry {
    async fn shelves<'a>(&self, forks: Forks<'a>) -> Result<[Shelf<'a>; 2], Failure> {
        let fortnight = Timestamp::now().as_second() / i64::from(FORTNIGHT);
        let known = self.0.lock().clone().filter(|(number, _)| *number == fortnight);
        let [present, earlier] = match known {
            Some((_, ids)) => ids,
            None => {
                // Two workspaces may not use one name.
                let place = [forks.client.workspace().as_bytes(), forks.root.as_str().as_bytes()];
                let name = |number| format!("mount-branches-{}-{number}", Hash::of_parts(&place));
                let [present, earlier] = [fortnight, fortnight - 1].map(name);
                let (present, earlier) = tokio::try_join!(
                    forks.named(&present, REGISTRY_SECONDS),
                    forks.named(&earlier, REGISTRY_SECONDS)
                )?;
                self.0.lock().insert((fortnight, [present.id, earlier.id])).1.clone()
            }
        };
        Ok([forks.shelf(&present)?, forks.shelf(&earlier)?])
    }

    pub async fn find(&self, forks: Forks<'_>, name: &str) -> Result<Found, Failure> {
        let file = format!("{RECORDS}/{name}.json");
        loop {
            let was_known = self.0.lock().is_some();
            let [present, earlier] = self.shelves(forks).await?;
            let (file, revision) = match present.get(&file).await? {
                Some(file) => (Some(file.bytes), Some(file.version.revision)),
                // The registry itself may have gone.
                None if was_known => {
                    self.0.lock().take();
                    continue;
                }
                None => (earlier.get(&file).await?.map(|file| file.bytes), None),
            };
            let what = format!("the record of branch {name}");
            let record = file.map(|json| parse(&json, &what)).transpose()?;
            return Ok(Found { record, revision });
        }
    }

    /// The revision of a record that cannot be read, so that it can be replaced.
    pub async fn find_damaged(&self, forks: Forks<'_>, name: &str) -> Result<Found, Failure> {
        let [present, _] = self.shelves(forks).await?;
        let file = present.get(&format!("{RECORDS}/{name}.json")).await?;
        Ok(Found { record: None, revision: file.map(|file| file.version.revision) })
    }

    /// Returns whether it was written before anybody else's.
    pub async fn replace(
        &self,
        forks: Forks<'_>,
        (name, found): (&str, &Found),
        record: &Record,
    ) -> Result<bool, Failure> {
        let [present, _] = self.shelves(forks).await?;
        let json = serde_json::json!(record).to_string().into();
        let file = (format!("{RECORDS}/{name}.json"), found.revision.clone(), json);
        match present.put(vec![file]).await.pop().ok_or_else(Failure::mismatched)? {
            Err(failure) if failure.kind == FailureKind::Conflict => Ok(false),
            written => written.map(|_| true),
        }
    }

    /// Each branch by its name, discarded ones too.
    pub async fn all(
        &self,
        forks: Forks<'_>,
    ) -> Result<BTreeMap<String, Result<Record, Failure>>, Failure> {
        self.0.lock().take();
        let [present, earlier] = self.shelves(forks).await?;
        let (newer, older) = tokio::try_join!(present.list(RECORDS), earlier.list(RECORDS))?;
        let mut homes: BTreeMap<_, _> = older.into_keys().map(|file| (file, &earlier)).collect();
        homes.extend(newer.into_keys().map(|file| (file, &present)));
        let read = homes.into_iter().filter_map(|(file, shelf)| {
            let name = file.strip_suffix(".json").filter(|it| is_branch_name(it))?.to_owned();
            Some(async move {
                let json = shelf.get(&format!("{RECORDS}/{file}")).await?.map(|file| file.bytes);
                let record = parse(&json.unwrap_or_default(), &format!("the record of {name}"));
                Ok((name, record))
            })
        });
        Ok(try_join_all(Vec::from_iter(read)).await?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_opens_whole() {
        let json = include_bytes!("record-v1.json");
        let record: Record = parse(json, "it").unwrap();
        assert_eq!(record.fork.renewal().to_string(), "2027-01-08T00:00:00Z");
        let original: serde_json::Value = serde_json::from_slice(json).unwrap();
        assert_eq!(serde_json::json!(record), original);
    }
}
