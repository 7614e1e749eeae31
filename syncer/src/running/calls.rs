//! The way of every call to the service, and what comes before a write.

use futures_util::{StreamExt, stream};

use crate::{
    history::Doomed,
    mirror::Shared,
    remote::{Call, Failure, Fetched, Reply, Sink, off_runtime},
};

/// Each is held in memory until it is kept.
const RESCUES: usize = 4;

impl Shared {
    pub(crate) async fn perform(
        &self,
        call: Call,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Reply, Failure> {
        self.prepare(&call, urgent, sink).await;
        self.ask(call, urgent, sink).await
    }

    /// Fetches the versions that the call would destroy and that
    /// only the service has. One that cannot be had does not hold the write up.
    pub(crate) async fn prepare(&self, call: &Call, urgent: bool, sink: &impl Sink) {
        let rescue = |(path, doomed): (String, Doomed)| async move {
            let (history, version) = (self.history.clone(), doomed.clone());
            if off_runtime(move || history.keep_unfetched(&version)).await {
                return;
            }
            match self.fetch(path.clone(), urgent, sink).await {
                Ok(Fetched { bytes, .. }) => {
                    let history = self.history.clone();
                    off_runtime(move || history.keep_bytes(&doomed.path, doomed.old.kind, bytes))
                        .await;
                }
                Err(failure) => {
                    self.history.queue.waive();
                    tracing::info!("the history will lack the old version of {path}: {failure}")
                }
            }
        };
        stream::iter(self.history.take_doomed(call)).for_each_concurrent(RESCUES, rescue).await;
    }

    pub(crate) async fn fetch(
        &self,
        path: String,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Fetched, Failure> {
        self.ask(Call::Read { path }, urgent, sink).await?.into_file()?
    }

    async fn ask(&self, call: Call, urgent: bool, sink: &impl Sink) -> Result<Reply, Failure> {
        match &self.repository {
            Some(repository) => repository.perform(call, urgent, sink).await,
            None => self.exporter.perform(call, urgent, sink).await,
        }
    }
}
