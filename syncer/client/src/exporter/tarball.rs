//! An export made of the tar and a listing beside it.
//!
//! A tar has no revisions, cleans its names and can end early without a sign. So the listing says
//! what there is, and a member only supplies the bytes of the listed file that has its name and hash.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::{Condvar, Mutex};
use relayfile_engine::bootstrap::Reach;
use relayfile_state::{Hash, row::Version};

use crate::{
    ArchiveQuery, Client, Failure, FailureKind, Fetched, Page, Sink, survey, survey::Walk,
};

/// Listed files that the tar lacks, mostly because they changed in between, are read up to here.
const MAX_LEFT_OVER: usize = 32;
/// Requests in flight for one tar's listing, or its leftovers.
const WIDTH: usize = 4;
/// The hosted service puts every member below this.
const HOSTED_TOP: &str = "workspace";

pub struct Tarball {
    client: Client,
    /// Held by the one tar that may begin before its listing has ended. It keeps its place among the
    /// requests while it waits for pages, so more of them could leave the listings none.
    overlap: Option<tokio::sync::Mutex<()>>,
}

pub struct Unfinished {
    pub failure: Failure,
    pub brought_files: bool,
}

impl Tarball {
    pub fn new(client: &Client, concurrency: usize) -> Self {
        Self { client: client.clone(), overlap: (concurrency > 1).then(Default::default) }
    }

    /// Succeeds only if `sink` has had every file of a complete listing.
    /// `first` is that listing's first page, if it has just been had.
    pub async fn fetch(
        &self,
        path: &str,
        first: Option<Page>,
        sink: &impl Sink,
    ) -> Result<(), Unfinished> {
        let listed = Arc::new(Listed::default());
        let outcome = self.transfer(path, first, &listed, sink).await;
        let brought_files = listed.state.lock().claimed > 0;
        outcome.map_err(|failure| Unfinished { failure, brought_files })
    }

    async fn transfer(
        &self,
        path: &str,
        first: Option<Page>,
        listed: &Arc<Listed>,
        sink: &impl Sink,
    ) -> Result<(), Failure> {
        let query = ArchiveQuery { root: path, sha: None, profile: None, members: 0 };
        let claims = listed.clone();
        let admit = move |name: &str, hash, bytes: Vec<u8>| {
            let (path, listed) = claims.claim(name, hash)?;
            let version = Version { size: bytes.len() as u64, ..listed };
            Some(Fetched { path, version, bytes: bytes.into(), checked: true })
        };
        let (listing, unpacking) =
            (self.list(path, first, Lister(listed)), self.client.archive(&query, admit, sink));
        if let Some(_turn) = self.overlap.as_ref().and_then(|overlap| overlap.try_lock().ok()) {
            // The tar comes first, and so gets a connection that is already open.
            tokio::try_join!(biased; unpacking, listing)?;
        } else {
            listing.await?;
            unpacking.await?;
        }
        let files = std::mem::take(&mut listed.state.lock().files);
        let left_over: Vec<_> =
            files.into_iter().filter_map(|(path, it)| it.and(Some(path))).collect();
        if left_over.len() > MAX_LEFT_OVER {
            return Err(unusable(format!("it lacks {} listed files", left_over.len())));
        }
        let read = |path: String| async move { survey::read(&self.client, &path).await? };
        let mut files = stream::iter(left_over).map(read).buffer_unordered(WIDTH);
        while let Some(file) = files.try_next().await? {
            sink.files(vec![file]).await;
        }
        Ok(())
    }

    async fn list(
        &self,
        top: &str,
        first: Option<Page>,
        lister: Lister<'_>,
    ) -> Result<(), Failure> {
        let walk = Walk { top, reach: Reach::Tree, urgent: true, width: WIDTH, first };
        let total = walk.run(&self.client, &(), |files| lister.0.add(files)).await?;
        let count = lister.0.state.lock().files.len() as u64;
        match total {
            Some(total) if total > count => {
                Err(unusable(format!("its listing has {count} of {total} files")))
            }
            _ => Ok(()),
        }
    }
}

fn unusable(why: String) -> Failure {
    Failure::new(FailureKind::Rejected, why)
}

#[derive(Default)]
struct Listed {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Without its version once a member has claimed it.
    files: HashMap<String, Option<Version>>,
    claimed: usize,
    has_ended: bool,
}

impl Listed {
    /// A directory that is split is listed again from its start, so a file can be named twice.
    fn add(&self, files: Vec<(String, Version)>) {
        let mut state = self.state.lock();
        for (path, version) in files {
            state.files.entry(path).or_insert(Some(version));
        }
        self.changed.notify_all();
    }

    /// Blocks until the listing has a file for this member, or has ended without one.
    fn claim(&self, name: &str, hash: Hash) -> Option<(String, Version)> {
        let plain = format!("/{name}");
        let paths = [Some(plain.as_str()), name.strip_prefix(HOSTED_TOP)];
        let mut state = self.state.lock();
        loop {
            let take = |path: &str| {
                let version = state.files.get_mut(path)?.take_if(|it| it.hash == Some(hash))?;
                Some((path.to_owned(), version))
            };
            if let Some(file) = paths.into_iter().flatten().find_map(take) {
                state.claimed += 1;
                return Some(file);
            }
            if state.has_ended {
                return None;
            }
            self.changed.wait(&mut state);
        }
    }
}

/// Frees the thread that waits for the listing, however that ends.
struct Lister<'a>(&'a Listed);

impl Drop for Lister<'_> {
    fn drop(&mut self) {
        self.0.state.lock().has_ended = true;
        self.0.changed.notify_all();
    }
}
