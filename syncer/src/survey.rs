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
    upstream::short_name,
};

/// How long one call is retried.
const PATIENCE: Duration = Duration::from_secs(5);

/// Every file below the root.
pub async fn list(config: &Config, client: &Client) -> Result<BTreeMap<String, Version>, Failure> {
    let (mut walker, mut files) = (Walker::new(config.root.as_str(), Reach::Tree), BTreeMap::new());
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
    if let Some(total) = walker.total_files().filter(|total| *total > files.len() as u64) {
        return Err(Failure::new(
            FailureKind::Malformed,
            format!("it counts {total} files but lists {}; run it again", files.len()),
        ));
    }
    Ok(files)
}

pub async fn perform(client: &Client, call: Call) -> Result<Reply, Failure> {
    patiently(|| client.perform(call.clone(), false, &())).await
}

pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Failure> {
    let (mut backoff, began) = (Backoff::default(), Instant::now());
    loop {
        match attempt().await {
            Err(failure) if failure.is_transient() && began.elapsed() < PATIENCE => {
                tokio::time::sleep_until(
                    backoff.fail(Instant::now(), &mut fastrand::Rng::new()).into(),
                )
                .await;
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
        let short = tail.split('/').map(short_name).collect::<Vec<_>>().join("/");
        if short != tail && matches!(disk.stat(&short), Ok(Node::File(_) | Node::Symlink(_))) {
            self.names.adopt_spelling(remote_path, &short);
        }
        self.names.local(remote_path)
    }
}
