//! One try at a publication: its writes go into a fork, which the service commits in one step.
//!
//! To the engine they are ordinary writes, noted before they leave. So after a lost reply or a crash it
//! finds out from the files whether they landed, as it does for any write.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, stream};
use relayfile_state::RelPath;

use crate::{
    Mirror,
    remote::{Call, Client, Failure, FailureKind, Reply, Stored},
    request::{Outcome, Verdict},
    survey::patiently,
};

pub enum Delivered {
    Whole,
    /// With why there was no fork.
    Singly(&'static str),
    /// A peer, or a local writer, changed one of the files first. Nothing was applied.
    Overtaken(String),
    /// The commit was not answered.
    InDoubt(String),
    Failed(Outcome),
}

type Outcomes = Vec<Result<Stored, Failure>>;

pub async fn deliver(mirror: &Mirror, paths: Vec<RelPath>) -> Delivered {
    let fork = match open_fork(mirror).await {
        Ok(fork) => fork,
        Err(failure) => return refused("nothing is published", &failure),
    };
    let begun = mirror.read(move |engine| engine.begin_publishing(paths)).await;
    let delivered = match begun.unwrap_or_else(|why| Err(why.to_string())) {
        Ok((id, calls)) => {
            let (delivered, outcomes) = match &fork {
                Ok(fork) => through_fork(mirror, fork, calls).await,
                Err(why) => singly(mirror, calls, why).await,
            };
            let reply = Ok(Reply::Written(outcomes));
            mirror.inbox.tell(move |engine| engine.on_reply(id, reply));
            delivered
        }
        Err(why) => Delivered::Overtaken(why),
    };
    // This also keeps a commit that is still on its way from landing later.
    if let Ok(fork) = fork
        && !matches!(delivered, Delivered::Whole)
        && let Err(failure) = fork.discard_fork().await
    {
        tracing::debug!("the fork is left to expire: {failure}");
    }
    delivered
}

/// A client whose writes go into a new fork, or why there can be none.
async fn open_fork(mirror: &Mirror) -> Result<Result<Client, &'static str>, Failure> {
    if mirror.shared.repository.is_some() {
        return Ok(Err("a cloned repository has no forks"));
    }
    match patiently(|| mirror.client().open_fork()).await {
        Ok(fork) => Ok(Ok(fork)),
        Err(failure) => match failure.kind {
            FailureKind::Unsupported | FailureKind::NotFound => Ok(Err("the service has no forks")),
            FailureKind::Forbidden => Ok(Err("the token may not make a fork")),
            _ => Err(failure),
        },
    }
}

async fn through_fork(mirror: &Mirror, fork: &Client, calls: Vec<Call>) -> (Delivered, Outcomes) {
    let paths: Vec<_> = calls.iter().flat_map(paths_of).collect();
    let all = |outcome| vec![outcome; paths.len()];
    let unapplied = || all(Err(Failure::new(FailureKind::Changed, "its fork was not committed")));
    let write = async |call: Call| {
        mirror.shared.prepare(&call, true, &()).await;
        // A fork is new to a service that has seen these keys in an earlier one.
        fork.perform(fork.with_own_keys(call), true, &()).await
    };
    let staged = perform_all(mirror, calls, write).await;
    if let Some((index, Err(failure))) = staged.iter().enumerate().find(|(_, it)| it.is_err()) {
        let (path, mut outcomes) = (&paths[index], unapplied());
        let delivered = match failure.kind {
            FailureKind::Conflict | FailureKind::NotFound | FailureKind::Changed => {
                outcomes[index] = Err(failure.clone());
                Delivered::Overtaken(format!("{path} changed meanwhile"))
            }
            _ if failure.is_transient() => Delivered::Overtaken(failure.to_string()),
            _ => refused(&format!("nothing is published, because of {path}"), failure),
        };
        return (delivered, outcomes);
    }
    match fork.commit_fork().await {
        Ok(()) => (Delivered::Whole, all(Ok(Stored::default()))),
        Err(failure) => match failure.kind {
            FailureKind::Conflict => {
                (Delivered::Overtaken("a peer changed one of the files first".into()), unapplied())
            }
            FailureKind::Unauthorized | FailureKind::Forbidden | FailureKind::Rejected => {
                (refused("nothing is published", &failure), unapplied())
            }
            // Even "no such fork" may be the answer to a commit that a proxy repeated.
            _ => {
                let lost = Failure::new(FailureKind::Unreachable, failure.to_string());
                (Delivered::InDoubt(failure.to_string()), all(Err(lost)))
            }
        },
    }
}

/// No old name is deleted unless every new one is stored.
async fn singly(mirror: &Mirror, calls: Vec<Call>, why: &'static str) -> (Delivered, Outcomes) {
    let paths: Vec<_> = calls.iter().flat_map(paths_of).collect();
    let (writes, deletes) = calls.into_iter().partition(|call| matches!(call, Call::Write(_)));
    let send = async |call| mirror.shared.perform(call, true, &()).await;
    let mut outcomes = perform_all(mirror, writes, send).await;
    if outcomes.iter().all(Result::is_ok) {
        outcomes.extend(perform_all(mirror, deletes, send).await);
    }
    outcomes.resize(paths.len(), Err(Failure::new(FailureKind::Changed, "it was not sent")));
    let stored = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
    let delivered = match outcomes.iter().zip(&paths).find(|(outcome, _)| outcome.is_err()) {
        Some((Err(failure), path)) => {
            let count = paths.len();
            let done = format!("published {stored} of {count} changes, file by file since {why}");
            refused(&format!("{done}, but not {path}"), failure)
        }
        _ => Delivered::Singly(why),
    };
    (delivered, outcomes)
}

/// One outcome for each path, in order. After a failure of a whole call, no further one is made.
async fn perform_all<F: Future<Output = Result<Reply, Failure>>>(
    mirror: &Mirror,
    calls: Vec<Call>,
    perform: impl Fn(Call) -> F,
) -> Outcomes {
    let has_failed = AtomicBool::new(false);
    let (has_failed, perform) = (&has_failed, &perform);
    let replies = stream::iter(calls).map(|call| async move {
        let count = paths_of(&call).len();
        if has_failed.load(Ordering::Relaxed) {
            return vec![Err(Failure::new(FailureKind::Changed, "it was not sent")); count];
        }
        match perform(call).await {
            Ok(Reply::Written(outcomes)) if outcomes.len() == count => outcomes,
            other => {
                has_failed.store(true, Ordering::Relaxed);
                vec![Err(other.err().unwrap_or_else(Failure::mismatched)); count]
            }
        }
    });
    replies.buffered(mirror.config().concurrency.max(1)).concat().await
}

fn paths_of(call: &Call) -> Vec<String> {
    match call {
        Call::Write(uploads) => uploads.iter().map(|upload| upload.path.clone()).collect(),
        Call::Delete { path, .. } => vec![path.clone()],
        _ => Vec::new(),
    }
}

fn refused(what: &str, failure: &Failure) -> Delivered {
    let verdict = match failure.kind {
        FailureKind::Conflict | FailureKind::Changed => Verdict::Unfinished,
        _ => failure.verdict(),
    };
    Delivered::Failed(Outcome::new(verdict, format!("{what}: {failure}")))
}
