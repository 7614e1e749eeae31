//! Looking at the service and the disk without an engine or an index, as `verify` and `seal` do.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_state::{RelPath, RemoteRoot, row::Version};

use crate::{
    backoff::Backoff,
    bootstrap::{Reach, Walker},
    config::Config,
    engine::Names,
    local::{Disk, Node},
    remote::{Call, Client, Failure, FailureKind, Reply},
    upstream::short_path,
};

/// How long one call is retried.
const PATIENCE: Duration = Duration::from_secs(5);

/// Every file below the root, by its remote path.
pub type Listing = BTreeMap<String, Version>;

/// A listing that went wrong is begun again once, without the splitting that may be the cause.
pub async fn list(config: &Config, client: &Client) -> Result<Listing, Failure> {
    for reach in [Reach::Tree, Reach::UnsplitTree] {
        match walk(config, client, reach).await {
            Ok(Some(files)) => return Ok(files),
            Err(failure) if failure.kind != FailureKind::CursorExpired => return Err(failure),
            _ => {}
        }
    }
    let message = "the listing lost its place or lacks files that the service counts; \
        stop other writers and run it again";
    Err(Failure::new(FailureKind::Malformed, message))
}

/// Nothing, if the service counts more files than it lists.
async fn walk(config: &Config, client: &Client, reach: Reach) -> Result<Option<Listing>, Failure> {
    let (mut walker, mut files) = (Walker::new(config.root.as_str(), reach), Listing::new());
    while walker.spans_left() > 0 {
        let calls: Vec<_> = std::iter::from_fn(|| walker.next_call(Instant::now())).collect();
        let ask = |(span, call)| async move { Ok((span, perform(client, call).await?)) };
        let mut pages = stream::iter(calls).map(ask).buffer_unordered(config.concurrency.max(1));
        while let Some((span, reply)) = pages.try_next().await? {
            let Reply::Page(page) = reply else { return Err(Failure::mismatched()) };
            walker.take_page(span, &page)?;
            files.extend(
                page.entries.into_iter().filter_map(|entry| Some((entry.path, entry.version?))),
            );
        }
    }
    let is_complete = walker.total_files().is_none_or(|total| total <= files.len() as u64);
    Ok(is_complete.then_some(files))
}

pub async fn perform(client: &Client, call: Call) -> Result<Reply, Failure> {
    patiently(|| client.perform(call.clone(), false, &())).await
}

/// Repeats `attempt` for as long as its failure may pass, up to [`PATIENCE`].
pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Failure> {
    let (mut backoff, began) = (Backoff::default(), Instant::now());
    loop {
        match attempt().await {
            Err(failure) if failure.is_transient() && began.elapsed() < PATIENCE => {
                let due = backoff.fail(Instant::now(), &mut fastrand::Rng::new());
                tokio::time::sleep_until(due.into()).await;
            }
            outcome => return outcome,
        }
    }
}

/// Finds where remote paths are on disk.
pub struct Locator {
    root: RemoteRoot,
    names: Names,
}

impl Locator {
    pub fn new(root: &RemoteRoot) -> Self {
        Self {
            root: root.clone(),
            names: Names::new(root.clone(), BTreeMap::new(), BTreeMap::new()),
        }
    }

    /// The file's place, or why it has none; nothing, for a path outside the root.
    pub fn locate(
        &mut self,
        disk: &mut impl Disk,
        remote_path: &str,
    ) -> Option<Result<RelPath, String>> {
        // A mirror that was taken over keeps upstream's short names, which start at a lesser length.
        let tail = self.root.strip(remote_path)?;
        let short = short_path(tail);
        if short != tail && matches!(disk.stat(&short), Ok(Node::File(_) | Node::Symlink(_))) {
            self.names.adopt_spelling(remote_path, &short);
        }
        self.names.local(remote_path)
    }
}
