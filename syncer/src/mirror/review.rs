//! A publication's [`Channel`] to the running engine and the real service.

use std::collections::{HashMap, HashSet};

use relayfile_state::RelPath;

use super::{Mirror, live::Live, unfinished};
use crate::{
    branch,
    engine::Engine,
    publication::{Channel, Delivered, FORK_SECONDS, deliver, publish},
    remote::{Call, Failure, FailureKind, Reply},
    request::{Goal, Outcome, Patience, Verdict},
};

/// Pages of other writers' operations that a search for a commit's may pass.
const SPARE_PAGES: usize = 3;

impl Mirror {
    /// Sends the unsent changes at or below `tops`: all or none of them, where the service has forks.
    pub async fn publish(&self, tops: Vec<RelPath>, patience: Patience) -> Outcome {
        if !self.safeguards().review {
            let message = "the mirror is not under --review, so it sends each change by itself; \
                           `flush` waits for that";
            return Outcome::new(Verdict::Failed, message.into());
        }
        let _turn = self.shared.publishing.lock().await;
        let channel = Live::new(self, patience);
        let mut outcome = publish(&channel, &tops).await;
        if outcome.verdict == Verdict::Done {
            outcome.message.extend(self.rest_of_branch().await);
        }
        outcome
    }
}

impl Channel for Live {
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome> {
        self.mirror.read(question).await.map_err(unfinished)
    }

    async fn reconcile(&self) -> Outcome {
        self.mirror.reach(Goal::Reconcile { full: false }, self.retries.left()).await
    }

    async fn deliver(&self, paths: Vec<RelPath>) -> Delivered {
        let live = self.clone();
        let delivered = tokio::spawn(async move {
            match &live.mirror.safeguards().branch {
                Some(name) => branch::deliver(&live, name, &live, paths).await,
                None => deliver(&live, paths).await,
            }
        });
        delivered.await.unwrap_or_else(|error| Delivered::InDoubt(error.to_string()))
    }

    async fn open_fork(&self) -> Result<Result<String, &'static str>, Failure> {
        if self.mirror.shared.repository.is_some() {
            return Ok(Err("a cloned repository has no forks"));
        }
        match branch::Service::open(self, None, FORK_SECONDS).await {
            Ok((fork, _)) => Ok(Ok(fork)),
            Err(failure) => match failure.kind {
                FailureKind::Unsupported | FailureKind::NotFound => {
                    Ok(Err("the service has no forks"))
                }
                FailureKind::Forbidden => Ok(Err("the token may not make a fork")),
                _ => Err(failure),
            },
        }
    }

    async fn perform(&self, fork: Option<&str>, call: Call) -> Result<Reply, Failure> {
        let shared = &self.mirror.shared;
        let outcomes = match fork {
            Some(fork) => {
                let fork = self.in_fork(fork)?;
                shared.prepare(&call, true, &()).await;
                // A fork is new to a service that has seen these keys in an earlier one.
                self.retries
                    .write(fork.with_own_keys(call), |call| fork.perform(call, true, &()))
                    .await
            }
            None => self.retries.write(call, |call| shared.perform(call, true, &())).await,
        };
        Ok(Reply::Written(outcomes))
    }

    async fn commit(&self, fork: &str) -> Result<(), Failure> {
        let fork = self.in_fork(fork)?;
        // A fork that can still conflict has not been committed.
        let commit = || fork.commit_fork(self.mirror.safeguards().branch.as_deref());
        self.retries.repeat(commit, |it| it.kind == FailureKind::Conflict).await
    }

    /// The list is newest first, so a path's first operation of ours is the commit's.
    async fn operations(&self, paths: &[String]) -> HashMap<String, String> {
        let (client, mut found, mut cursor) = (self.mirror.client(), HashMap::new(), None);
        let mut sought: HashSet<_> = paths.iter().collect();
        let limit = (2 * paths.len()).clamp(100, 1000);
        for _ in 0..paths.len() / limit + SPARE_PAGES {
            let page =
                self.retries.repeat(|| client.operations(limit, cursor.as_deref()), |_| true);
            let page = match page.await {
                Ok(page) => page,
                Err(failure) => {
                    tracing::debug!(
                        "only events can tell what the providers make of it: {failure}"
                    );
                    break;
                }
            };
            let ours = page.items.into_iter().filter(|it| client.may_have_caused(it));
            let named = ours.filter_map(|it| it.path.zip(it.op_id));
            found.extend(named.filter(|(path, _)| sought.remove(path)));
            cursor = page.next_cursor;
            if sought.is_empty() || cursor.is_none() {
                break;
            }
        }
        found
    }

    async fn discard(&self, fork: &str, is_needed: bool) -> Result<(), Failure> {
        match is_needed {
            true => branch::Service::discard(self, fork).await,
            false => self.in_fork(fork)?.discard_fork().await,
        }
    }

    fn width(&self) -> usize {
        self.mirror.config().concurrency.max(1)
    }
}
