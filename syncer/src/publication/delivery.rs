//! One try at a publication: its writes go into a fork, which the service commits in one step.
//!
//! To the engine they are ordinary writes, noted before they leave. So after a lost reply or a crash it
//! finds out from the files whether they landed, as it does for any write.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, stream};
use relayfile_state::RelPath;

use super::Channel;
use crate::{
    engine::Part,
    remote::{Call, Failure, FailureKind, Reply, Stored},
    request::{Outcome, Verdict},
};

/// The hosted service, which has no forks, refuses more writes than this at once.
const HOSTED_WRITES: usize = 4;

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

pub async fn deliver(channel: &impl Channel, paths: Vec<RelPath>) -> Delivered {
    let fork = match channel.open_fork().await {
        Ok(fork) => fork,
        Err(failure) => return refused("nothing is published", &failure),
    };
    let id = fork.clone().ok();
    let begun = channel.ask(move |engine| engine.begin_publishing(paths, id.as_deref())).await;
    let delivered = match begun.unwrap_or_else(|stopped| Err(stopped.message)) {
        Ok((id, calls)) => {
            let (delivered, outcomes) = match &fork {
                Ok(fork) => through_fork(channel, fork, calls).await,
                Err(why) => singly(channel, calls, why).await,
            };
            // An engine that has stopped finds out at its next start.
            channel.ask(move |engine| engine.on_reply(id, Ok(Reply::Written(outcomes)))).await.ok();
            delivered
        }
        Err(why) => Delivered::Overtaken(why),
    };
    // This also keeps a commit that is still on its way from landing later.
    if let Ok(fork) = fork
        && !matches!(delivered, Delivered::Whole)
        && let Err(failure) = channel.discard(&fork, false).await
    {
        tracing::debug!("the fork is left to expire: {failure}");
    }
    delivered
}

async fn through_fork(
    channel: &impl Channel,
    fork: &str,
    calls: Vec<Part>,
) -> (Delivered, Outcomes) {
    let paths: Vec<_> = calls.iter().flat_map(paths_of).collect();
    let all = |outcome| vec![outcome; paths.len()];
    let unapplied = || all(Err(Failure::new(FailureKind::Changed, "its fork was not committed")));
    let staged = perform_all(channel, Some(fork), calls).await;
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
    match channel.commit(fork).await {
        // A commit names neither revisions nor operations, and the providers' answers go by those.
        Ok(()) => {
            let mut operations = channel.operations(&paths).await;
            let stored = |path| Ok(Stored { op_id: operations.remove(path), ..Stored::default() });
            (Delivered::Whole, paths.iter().map(stored).collect())
        }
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
async fn singly(
    channel: &impl Channel,
    calls: Vec<Part>,
    why: &'static str,
) -> (Delivered, Outcomes) {
    let paths: Vec<_> = calls.iter().flat_map(paths_of).collect();
    let (writes, deletes) = calls.into_iter().partition(|call| matches!(call.call, Call::Write(_)));
    let mut outcomes = perform_all(channel, None, writes).await;
    if outcomes.iter().all(Result::is_ok) {
        outcomes.extend(perform_all(channel, None, deletes).await);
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

/// One outcome for each path, in order. After a failure that is not one path's own, no further call is made.
async fn perform_all(channel: &impl Channel, fork: Option<&str>, calls: Vec<Part>) -> Outcomes {
    let has_failed = &AtomicBool::new(false);
    let replies = stream::iter(calls).map(|call| async move {
        let count = paths_of(&call).len();
        let unsent = |why| vec![Err(Failure::new(FailureKind::Changed, why)); count];
        if has_failed.load(Ordering::Relaxed) {
            return unsent("it was not sent");
        }
        let Ok(Some(call)) = channel.ask(|engine| engine.complete(call)).await else {
            return unsent("a file changed while it was being published");
        };
        let outcomes = match channel.perform(fork, call).await {
            Ok(Reply::Written(outcomes)) if outcomes.len() == count => outcomes,
            other => vec![Err(other.err().unwrap_or_else(Failure::mismatched)); count],
        };
        if outcomes.iter().any(|it| it.as_ref().is_err_and(|it| !it.concerns_the_path())) {
            has_failed.store(true, Ordering::Relaxed);
        }
        outcomes
    });
    let width = if fork.is_some() { channel.width() } else { channel.width().min(HOSTED_WRITES) };
    replies.buffered(width).concat().await
}

fn paths_of(Part { call, .. }: &Part) -> Vec<String> {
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
    Delivered::Failed(
        Outcome::new(verdict, format!("{what}: {failure}")).because(failure.kind.code()),
    )
}
