//! Looking at the service and the disk without an engine or an index, as `verify` and `seal` do.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_engine::{
    Names,
    backoff::Backoff,
    bootstrap::{Reach, Walker},
    config::Config,
    local::{Disk, Node},
    short_path,
};
use relayfile_state::{RelPath, RemoteRoot, row::Version};

use crate::{
    Call, Client, Failure, FailureKind, Fetched, Page, Reply, Sink, repository::Repository,
};

/// How long one call is retried.
const PATIENCE: Duration = Duration::from_secs(5);
/// Files and directories. It stops a listing that never ends.
const MAX_ENTRIES: usize = 10_000_000;

/// Every file below the root, by its remote path.
pub type Listing = BTreeMap<String, Version>;

/// The service's files, and what a mirror shows of them.
pub struct Survey {
    pub files: Listing,
    /// For a cloned repository, the real path of each stored name that is live.
    pub live: Option<BTreeMap<String, String>>,
    /// Stored names that have no place in a mirror, with the reason.
    pub left_out: BTreeMap<String, String>,
}

impl Survey {
    pub async fn take(config: &Config, client: &Client) -> Result<Self, Failure> {
        if let Some(repository) = Repository::of(config, client) {
            return repository.survey().await;
        }
        Ok(Self { files: list(config, client, &()).await?, live: None, left_out: BTreeMap::new() })
    }

    /// The remote path that a mirror shows one of `files` as, if it shows it.
    pub fn shown_as<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        self.live.as_ref().map_or(Some(path), |live| live.get(path).map(String::as_str))
    }
}

/// A listing that went wrong is begun again once, without the splitting that may be the cause.
pub async fn list(config: &Config, client: &Client, sink: &impl Sink) -> Result<Listing, Failure> {
    let top = config.root.as_str();
    for reach in [Reach::Tree, Reach::UnsplitTree] {
        let walk = Walk { top, reach, urgent: false, width: config.concurrency, first: None };
        let mut files = Listing::new();
        match walk.run(client, sink, |page| files.extend(page)).await {
            Ok(total) if total.is_none_or(|total| total <= files.len() as u64) => return Ok(files),
            Err(failure) if failure.kind != FailureKind::CursorExpired => return Err(failure),
            _ => {}
        }
    }
    let message = "the listing lost its place or lacks files that the service counts; \
        wait until other writers rest";
    Err(Failure::new(FailureKind::Malformed, message))
}

/// One listing of everything below a directory.
pub struct Walk<'a> {
    pub top: &'a str,
    pub reach: Reach,
    pub urgent: bool,
    /// The most pages that are asked for at once.
    pub width: usize,
    /// The answer to its first call, if that has just been had.
    pub first: Option<Page>,
}

impl Walk<'_> {
    /// Hands `take` the files of each page. Returns how many the service says that there are.
    pub async fn run(
        mut self,
        client: &Client,
        sink: &impl Sink,
        mut take: impl FnMut(Vec<(String, Version)>),
    ) -> Result<Option<u64>, Failure> {
        let mut walker = Walker::new(self.top, self.reach);
        let mut entries = 0;
        while walker.spans_left() > 0 {
            let calls: Vec<_> = std::iter::from_fn(|| walker.next_call(Instant::now())).collect();
            let ask = |(span, call)| {
                let (known, urgent) = (self.first.take(), self.urgent);
                async move {
                    let ask = || client.perform(Call::clone(&call), urgent, sink);
                    match known {
                        Some(page) => Ok((span, Reply::Page(page))),
                        None => Ok((span, patiently(ask).await?)),
                    }
                }
            };
            let mut pages = stream::iter(calls).map(ask).buffer_unordered(self.width.max(1));
            while let Some((span, reply)) = pages.try_next().await? {
                let Reply::Page(page) = reply else { return Err(Failure::mismatched()) };
                entries += page.entries.len().max(1);
                if entries > MAX_ENTRIES {
                    let message = format!(
                        "the workspace lists more than {MAX_ENTRIES} paths; mount a part of it with --remote-path"
                    );
                    return Err(Failure::new(FailureKind::Rejected, message));
                }
                walker.take_page(span, &page)?;
                let entries = page.entries.into_iter();
                take(entries.filter_map(|entry| Some((entry.path, entry.version?))).collect());
            }
        }
        Ok(walker.total_files())
    }
}

/// One file, or why the service would not show it.
pub async fn read(client: &Client, path: &str) -> Result<Result<Fetched, Failure>, Failure> {
    perform(client, Call::Read { path: path.into() }).await?.into_file()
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
    pub fn new(config: &Config) -> Self {
        let names = Names::new(config.root.clone(), BTreeMap::new(), BTreeMap::new());
        Self { root: config.root.clone(), names: names.sparing(&config.credential_files) }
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
