//! A publication's [`Channel`] to the running engine and the real service.

use relayfile_state::RelPath;

use super::{Mirror, unfinished};
use crate::{
    engine::Engine,
    publication::{Channel, Delivered, deliver, publish},
    remote::{Call, Client, Failure, FailureKind, Reply, survey::patiently},
    request::{Goal, Outcome, Patience, Verdict},
};

impl Mirror {
    /// Sends the unsent changes at or below `tops`: all or none of them, where the service has forks.
    pub async fn publish(&self, tops: Vec<RelPath>, patience: Patience) -> Outcome {
        if !self.safeguards().review {
            let message = "the mirror is not under --review, so it sends each change by itself; \
                           `flush` waits for that";
            return Outcome::new(Verdict::Failed, message.into());
        }
        let _turn = self.shared.publishing.lock().await;
        publish(&Live { mirror: self.clone(), patience }, &tops).await
    }
}

#[derive(Clone)]
struct Live {
    mirror: Mirror,
    patience: Patience,
}

impl Channel for Live {
    /// A client whose calls are about the fork.
    type Fork = Client;

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome> {
        self.mirror.read(question).await.map_err(unfinished)
    }

    async fn reconcile(&self) -> Outcome {
        self.mirror.reach(Goal::Reconcile { full: false }, self.patience).await
    }

    async fn deliver(&self, paths: Vec<RelPath>) -> Delivered {
        let channel = self.clone();
        let delivered = tokio::spawn(async move { deliver(&channel, paths).await }).await;
        delivered.unwrap_or_else(|error| Delivered::InDoubt(error.to_string()))
    }

    async fn open_fork(&self) -> Result<Result<Client, &'static str>, Failure> {
        if self.mirror.shared.repository.is_some() {
            return Ok(Err("a cloned repository has no forks"));
        }
        match patiently(|| self.mirror.client().open_fork()).await {
            Ok(fork) => Ok(Ok(fork)),
            Err(failure) => match failure.kind {
                FailureKind::Unsupported | FailureKind::NotFound => {
                    Ok(Err("the service has no forks"))
                }
                FailureKind::Forbidden => Ok(Err("the token may not make a fork")),
                _ => Err(failure),
            },
        }
    }

    async fn perform(&self, fork: Option<&Client>, call: Call) -> Result<Reply, Failure> {
        let shared = &self.mirror.shared;
        let Some(fork) = fork else { return shared.perform(call, true, &()).await };
        shared.prepare(&call, true, &()).await;
        // A fork is new to a service that has seen these keys in an earlier one.
        fork.perform(fork.with_own_keys(call), true, &()).await
    }

    async fn commit(&self, fork: &Client) -> Result<(), Failure> {
        fork.commit_fork().await
    }

    async fn discard(&self, fork: &Client) -> Result<(), Failure> {
        fork.discard_fork().await
    }

    fn width(&self) -> usize {
        self.mirror.config().concurrency.max(1)
    }
}
