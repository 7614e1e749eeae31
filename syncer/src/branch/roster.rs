//! Listing a root's branches, and discarding one. Any mirror of the root can do both.

use futures_util::future::try_join_all;

use super::{
    ROUNDS, Service, State, Summary, refusal,
    registry::{self, Fork, Record},
    shelf::count_changes,
};
use crate::remote::{Failure, FailureKind, quote};

pub fn unknown(name: &str) -> Failure {
    refusal(format!(
        "there is no branch {name}, or it has expired; `relayfile-mount branches` lists them"
    ))
}

/// Nothing, if the fork has gone.
async fn count(service: &impl Service, fork: &Fork) -> Result<Option<usize>, Failure> {
    Ok(fork.shelf(service).markers().await?.as_ref().map(count_changes))
}

async fn summarise(
    service: &impl Service,
    name: String,
    record: Record,
) -> Result<Summary, Failure> {
    let (open, published) = (count(service, &record.fork).await?, record.publications.last());
    let (state, paths, time, fork) = match (open, published) {
        (Some(0) | None, Some(last)) if let Some(paths) = count(service, last).await? => {
            (State::Published, paths, last.made, last)
        }
        (Some(paths), _) => (State::Open, paths, record.began, &record.fork),
        (None, _) => (State::Lost, 0, record.began, &record.fork),
    };
    let agent = quote(&record.agent, "");
    Ok(Summary { name, agent, time, paths, state, expires_at: fork.expires_at })
}

pub async fn summaries(service: &impl Service) -> Result<Vec<Summary>, Failure> {
    let mut summaries = Vec::new();
    for (name, record) in registry::all(service).await? {
        match record {
            Ok(record) if record.is_discarded => {}
            Ok(record) => summaries.push(summarise(service, name, record)),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }
    try_join_all(summaries).await
}

/// Returns whether it had expired.
pub async fn discard(service: &impl Service, name: &str) -> Result<bool, Failure> {
    for _ in 0..ROUNDS {
        let (found, mut record) = match registry::find(service, name).await {
            Err(failure) if failure.kind == FailureKind::Rejected => {
                let found = registry::find_damaged(service, name).await?;
                (found, Record::new(String::new(), Fork::open(service).await?, Vec::new()))
            }
            found => {
                let found = found?;
                let record = found.record.clone().filter(|it| !it.is_discarded);
                (found, record.ok_or_else(|| unknown(name))?)
            }
        };
        record.is_discarded = true;
        if registry::replace(service, (name, &found), &record).await? {
            record.publications.extend(record.successor.take());
            record.publications.push(record.fork.clone());
            for fork in &record.publications {
                fork.shelf(service).discard().await?;
            }
            return Ok(record.fork.expires_at <= service.now());
        }
    }
    Err(Failure::new(FailureKind::Unavailable, "a sandbox keeps changing it; run it again"))
}
