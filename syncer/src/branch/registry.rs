//! Finding a root's branches by name.
//!
//! The service can neither list forks nor prolong one, but it finds one by its name. So the records are
//! in a fork whose name is made of the root and the number of the present fortnight. A record is written
//! to that one, and looked for there and in the one before. No branch's fork outlives its record.
//!
//! Sandboxes' clocks differ, so the service's gives the fortnight, and an answer that is dated in
//! another than it was asked for counts for nothing.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use relayfile_state::{Hash, row::Revision};
use serde::{Deserialize, Serialize};

use super::{FORMAT, Service, is_branch_name, parse, refusal};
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
pub struct Found {
    pub record: Option<Record>,
    revision: Option<Revision>,
    fortnight: i64,
}

/// The present registry and the one before, once they are known.
#[derive(Default)]
pub struct Registry(parking_lot::Mutex<Option<(i64, [Fork; 2])>>);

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

    pub async fn open(service: &impl Service) -> Result<Self, Failure> {
        Self::named(service, None, FORTNIGHT).await
    }

    async fn named(
        service: &impl Service,
        name: Option<&str>,
        seconds: u32,
    ) -> Result<Self, Failure> {
        let made = service.now();
        let lacking = |what| refusal(format!("{what}, and so there are no branches; use --review"));
        match service.open(name, seconds).await {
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
}

fn fortnight_of(service: &impl Service) -> i64 {
    service.last_date().unwrap_or_else(|| service.now()).as_second() / i64::from(FORTNIGHT)
}

/// That fortnight's registry, and the one before.
async fn registries(service: &impl Service, fortnight: i64) -> Result<[Fork; 2], Failure> {
    let known = &service.registry().0;
    if let Some((_, forks)) = known.lock().as_ref().filter(|(number, _)| *number == fortnight) {
        return Ok(forks.clone());
    }
    // Two workspaces may not use one name.
    let place =
        Hash::of_parts(&[service.workspace().as_bytes(), service.root().as_str().as_bytes()]);
    let [present, earlier] =
        [fortnight, fortnight - 1].map(|it| format!("mount-branches-{place}-{it}"));
    let forks = tokio::try_join!(
        Fork::named(service, Some(&present), REGISTRY_SECONDS),
        Fork::named(service, Some(&earlier), REGISTRY_SECONDS)
    )?;
    Ok(known.lock().insert((fortnight, forks.into())).1.clone())
}

fn file_of(name: &str) -> String {
    format!("{RECORDS}/{name}.json")
}

pub async fn find(service: &impl Service, name: &str) -> Result<Found, Failure> {
    let file = file_of(name);
    loop {
        let was_known = service.registry().0.lock().is_some();
        let fortnight = fortnight_of(service);
        let [present, earlier] = registries(service, fortnight).await?;
        let (file, revision) = match present.shelf(service).get(&file).await? {
            Some(file) => (Some(file.bytes), Some(file.version.revision)),
            // The registry itself may have gone.
            None if was_known => {
                service.registry().0.lock().take();
                continue;
            }
            None => (earlier.shelf(service).get(&file).await?.map(|file| file.bytes), None),
        };
        if fortnight != fortnight_of(service) {
            continue;
        }
        let what = format!("the record of branch {name}");
        let record = file.map(|json| parse(&json, &what)).transpose()?;
        return Ok(Found { record, revision, fortnight });
    }
}

/// The revision of a record that cannot be read, so that it can be replaced.
pub async fn find_damaged(service: &impl Service, name: &str) -> Result<Found, Failure> {
    let fortnight = fortnight_of(service);
    let [present, _] = registries(service, fortnight).await?;
    let file = present.shelf(service).get(&file_of(name)).await?;
    Ok(Found { record: None, revision: file.map(|file| file.version.revision), fortnight })
}

/// Returns whether it was written before anybody else's.
pub async fn replace(
    service: &impl Service,
    (name, found): (&str, &Found),
    record: &Record,
) -> Result<bool, Failure> {
    let is_timely = || found.fortnight == fortnight_of(service);
    if !is_timely() {
        return Ok(false);
    }
    let [present, _] = registries(service, found.fortnight).await?;
    let file =
        (file_of(name), found.revision.clone(), serde_json::json!(record).to_string().into());
    match present.shelf(service).put(vec![file]).await.pop().ok_or_else(Failure::mismatched)? {
        Err(failure) if failure.kind == FailureKind::Conflict => Ok(false),
        written => written.map(|_| is_timely()),
    }
}

/// Each branch by its name, discarded ones too.
pub async fn all(
    service: &impl Service,
) -> Result<Vec<(String, Result<Record, Failure>)>, Failure> {
    service.registry().0.lock().take();
    let guess = fortnight_of(service);
    // The first reply may correct that guess.
    registries(service, guess).await?;
    let forks = registries(service, fortnight_of(service)).await?;
    let [present, earlier] = forks.each_ref().map(|fork| fork.shelf(service));
    let (newer, older) = tokio::try_join!(present.list(RECORDS), earlier.list(RECORDS))?;
    let mut homes: BTreeMap<_, _> = older.into_keys().map(|file| (file, &earlier)).collect();
    homes.extend(newer.into_keys().map(|file| (file, &present)));
    let read = homes.into_iter().filter_map(|(file, shelf)| {
        let name = file.strip_suffix(".json").filter(|it| is_branch_name(it))?.to_owned();
        Some(async move {
            let json = shelf.get(&file_of(&name)).await?.map(|file| file.bytes);
            let record = parse(&json.unwrap_or_default(), &format!("the record of {name}"));
            Ok((name, record))
        })
    });
    try_join_all(Vec::from_iter(read)).await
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
