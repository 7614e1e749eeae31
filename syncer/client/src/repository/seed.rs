//! Fetching the whole tree as the service's decoded tar, which holds one sha's files under their real names.
//!
//! The tar is trusted with nothing. A member is used only if the listing has a live file of that name
//! with that hash, and takes its revision and mode from there. The engine reads whatever is left.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use relayfile_state::row::Version;

use super::{Repository, manifest::COMPLETE};
use crate::{ArchiveQuery, BULK_READ_PATHS, Failure, FailureKind, Fetched, Sink};

/// The engine asks for its first export and its first listing together. This lets the listing start,
/// so that the two share it.
const LISTING_HEAD_START: Duration = Duration::from_millis(20);
/// A clone that follows pushes has most of its files under a few older shas.
const MAX_ARCHIVES: usize = 4;

/// The live files of one sha, by their names in its tar.
type Wanted = HashMap<String, Version>;

impl Repository {
    pub(super) async fn seed(&self, dir: &str, sink: &impl Sink) -> Result<(), Failure> {
        let root = self.contents.root();
        if dir != root.as_str() {
            return Err(Failure::new(FailureKind::Unsupported, "a clone has only one tar"));
        }
        if !self.is_listed() {
            tokio::time::sleep(LISTING_HEAD_START).await;
        }
        self.catch_up(sink).await?;
        let complete = self.catalog().manifest().is_some_and(|manifest| manifest.complete);
        for (sha, mut wanted) in self.worthwhile_archives() {
            let query = ArchiveQuery {
                root: root.as_str(),
                sha: Some(&sha),
                profile: complete.then_some(COMPLETE),
                members: self.catalog().files_at(&sha),
            };
            let root = root.clone();
            let admit = move |name: &str, hash, bytes: Vec<u8>| {
                let listed = wanted.remove(name).filter(|listed| listed.hash == Some(hash))?;
                let version = Version { size: bytes.len() as u64, ..listed };
                Some(Fetched { path: root.join(name), version, bytes: bytes.into(), checked: true })
            };
            if let Err(failure) = self.client.archive(&query, admit, sink).await {
                tracing::info!("the clone's tar is not usable, so its files are read: {failure}");
                return Err(Failure { kind: FailureKind::Unsupported, ..failure });
            }
        }
        Ok(())
    }

    /// The shas whose copies are mostly live, and are the head's or more than one read takes.
    fn worthwhile_archives(&self) -> Vec<(String, Wanted)> {
        let catalog = self.catalog();
        let mut by_sha = BTreeMap::<&str, Wanted>::new();
        for (real, copy) in catalog.below("").filter(|(_, copy)| copy.version.hash.is_some()) {
            if let Some((sha, name)) = copy.sha.as_ref().zip(self.contents.root().strip(real)) {
                by_sha.entry(sha).or_default().insert(name.into(), copy.version.clone());
            }
        }
        let head = catalog.manifest().map(|manifest| manifest.head.as_str());
        let mut archives = Vec::from_iter(by_sha);
        archives.sort_by_key(|(_, wanted)| Reverse(wanted.len()));
        archives.truncate(MAX_ARCHIVES);
        archives.retain(|(sha, wanted)| {
            (Some(*sha) == head || wanted.len() > BULK_READ_PATHS)
                && wanted.len() as u64 * 2 >= catalog.files_at(sha)
        });
        archives.into_iter().map(|(sha, wanted)| (sha.into(), wanted)).collect()
    }
}
