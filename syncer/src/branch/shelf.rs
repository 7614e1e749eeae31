//! One fork as a shelf of envelopes.
//!
//! Nothing lists a fork's own changes, so each envelope has a marker below `.relay/branch/`, which
//! holds its hash. One listing of that folder then says which envelopes to read.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_state::{
    Hash, RelPath, RemoteRoot,
    row::{Revision, Version},
};

use super::{envelope::Envelope, refusal};
use crate::{
    engine::{
        bootstrap::Reach,
        custody::{Waiver, waive},
    },
    publication::Retries,
    remote::{
        Body, Call, Client, ContentIdentity, Failure, FailureKind, Fetched, Reply, Upload,
        off_runtime, quote, survey::Walk,
    },
};

const MARKERS: &str = ".relay/branch";
/// Follows the hash in the marker of an envelope that has no change.
const VOID: &str = " void";
const HASH_DIGITS: u64 = 64;
/// How the service begins the revision of what a fork itself holds.
const OWN_REVISION: &str = "fork:";
/// Files in one request, and requests at once.
const BATCH: usize = 512;
const WIDTH: usize = 32;

#[derive(Clone, Copy)]
pub struct Forks<'a> {
    pub client: &'a Client,
    pub root: &'a RemoteRoot,
    pub retries: &'a Retries,
}

#[derive(Clone)]
pub struct Shelf<'a> {
    forks: Forks<'a>,
    client: Client,
}

pub type Markers = BTreeMap<RelPath, Version>;

pub enum Slot {
    /// With its revision, and the hash that its marker should have.
    Envelope(Envelope, Revision, Hash),
    /// The fork shows the workspace's file, or none.
    Empty(Option<Revision>),
    /// The token may not read it.
    Hidden,
}

/// An envelope, and the revisions that it and its marker replace.
pub struct Parcel {
    pub path: RelPath,
    pub envelope: Envelope,
    pub replaces: [Option<Revision>; 2],
}

impl<'a> Forks<'a> {
    pub fn shelf(self, fork_id: &str) -> Result<Shelf<'a>, Failure> {
        Ok(Shelf { client: self.client.in_fork(fork_id)?, forks: self })
    }
}

pub fn counts_as_a_change(marker: &Version) -> bool {
    marker.size <= HASH_DIGITS
}

/// On these routes the client takes a 404 for a wrong address, but in a fork it says that the fork is gone.
fn or_gone(failure: Failure) -> Failure {
    let is_gone =
        matches!(failure.code.as_deref(), Some("not_found")) || failure.status == Some(410);
    if is_gone { Failure { kind: FailureKind::NotFound, ..failure } } else { failure }
}

fn marker_text(envelope: &Envelope, sealed: &Bytes) -> String {
    format!("{}{}", Hash::of(sealed), if envelope.change.is_some() { "" } else { VOID })
}

impl Shelf<'_> {
    /// The files below `dir`, by their paths from there. `NotFound` says that the fork is gone.
    pub async fn list(&self, dir: &str) -> Result<BTreeMap<String, Version>, Failure> {
        let top = self.forks.root.join(dir);
        let list = || async {
            let mut files = Vec::new();
            let walk = Walk { top: &top, reach: Reach::UnsplitTree, urgent: true, width: 1 };
            walk.run(&self.client, &(), |page| files.extend(page)).await.map(|_| files)
        };
        let files = self.forks.retries.repeat(list, |_| true).await.map_err(or_gone)?.into_iter();
        let below = |path: &str| Some(path.strip_prefix(&top)?.strip_prefix('/')?.to_owned());
        let own = files.filter(|(_, version)| version.revision.starts_with(OWN_REVISION));
        Ok(own.filter_map(|(path, version)| Some((below(&path)?, version))).collect())
    }

    pub async fn markers(&self) -> Result<Markers, Failure> {
        let check = |(name, version): (String, Version)| match RelPath::new(&name) {
            Ok(path) if !path.is_root() => Ok((path, version)),
            _ => Err(refusal(format!(
                "the branch names {}, which no mirror can hold; `relayfile-mount discard` drops it",
                quote(&name, "")
            ))),
        };
        self.list(MARKERS).await?.into_iter().map(check).collect()
    }

    /// Nothing, if there is no such file, or no such fork.
    pub async fn get(&self, name: &str) -> Result<Option<Fetched>, Failure> {
        let read = || async {
            let call = Call::Read { path: self.forks.root.join(name) };
            match self.client.perform(call, true, &()).await? {
                Reply::Files(mut files) => files.pop().ok_or_else(Failure::mismatched)?,
                _ => Err(Failure::mismatched()),
            }
        };
        match self.forks.retries.repeat(read, |_| true).await {
            Err(failure) if failure.kind == FailureKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn read(&self, paths: Vec<RelPath>) -> Result<Vec<(RelPath, Slot)>, Failure> {
        let read = |path: RelPath| async move {
            let slot = match self.get(path.as_str()).await {
                Err(failure) if failure.kind == FailureKind::Forbidden => Slot::Hidden,
                Ok(Some(Fetched { version: Version { revision, .. }, bytes, .. }))
                    if revision.starts_with(OWN_REVISION) =>
                {
                    let path = path.clone();
                    let open = move || {
                        let envelope = Envelope::open(&path, &bytes)?;
                        let mark = Hash::of(marker_text(&envelope, &bytes));
                        Ok(Slot::Envelope(envelope, revision, mark))
                    };
                    off_runtime(open).await?
                }
                other => Slot::Empty(other?.map(|file| file.version.revision)),
            };
            Ok((path, slot))
        };
        stream::iter(paths).map(read).buffer_unordered(WIDTH).try_collect().await
    }

    /// Writes files in their order, each over the given revision. Gives their new revisions.
    pub async fn put(
        &self,
        files: Vec<(String, Option<Revision>, Bytes)>,
    ) -> Vec<Result<Version, Failure>> {
        let upload = |(name, revision, bytes): &(String, Option<Revision>, Bytes)| {
            let (path, key) = (self.forks.root.join(name), format!("{:x}", fastrand::u128(..)));
            Upload {
                revision: revision.clone().map(|it| waive(&path, it, Waiver::Branch)),
                path,
                hash: Hash::of(bytes),
                body: Body::Bytes(bytes.clone()),
                symlink: false,
                mode: None,
                kind_is_news: false,
                raw: false,
                identity: ContentIdentity { kind: "mount-branch", key, ttl_seconds: 60 },
            }
        };
        let mut versions = Vec::new();
        for batch in files.chunks(BATCH) {
            let uploads: Vec<_> = batch.iter().map(upload).collect();
            let sent: Vec<_> = uploads.iter().map(|it| (Some(it.hash), it.body.size())).collect();
            let perform = |call| self.client.perform(call, true, &());
            let stored = self.forks.retries.write(Call::Write(uploads), perform).await;
            versions.extend(stored.into_iter().zip(sent).map(|(stored, (hash, size))| {
                // A write whose revision is not known counts as overtaken, and so is read back.
                let lost = || Failure::new(FailureKind::Conflict, "its reply was lost");
                let revision = stored.map_err(or_gone)?.revision.ok_or_else(lost)?;
                Ok(Version { revision, hash, size, symlink: false, mode: None })
            }));
        }
        versions
    }

    /// For each parcel, its envelope's new revision and its marker.
    pub async fn write(&self, parcels: &[Parcel]) -> Vec<Result<(Revision, Version), Failure>> {
        let envelopes: Vec<_> = parcels.iter().map(|it| it.envelope.clone()).collect();
        let seal = |envelope: &Envelope| {
            let sealed = envelope.seal();
            [marker_text(envelope, &sealed).into(), sealed]
        };
        let sealed: Vec<_> = off_runtime(move || envelopes.iter().map(seal).collect()).await;
        let files = parcels.iter().zip(sealed).flat_map(|(parcel, [marker, sealed])| {
            let (path, [envelope_was, marker_was]) = (&parcel.path, parcel.replaces.clone());
            [
                (path.to_string(), envelope_was, sealed),
                (format!("{MARKERS}/{path}"), marker_was, marker),
            ]
        });
        let written = self.put(files.collect()).await;
        let both =
            |pair: &[Result<Version, Failure>]| Ok((pair[0].clone()?.revision, pair[1].clone()?));
        written.chunks(2).map(both).collect()
    }

    /// Writes those of the envelopes that the shelf lacks. Each comes with a guess at the workspace's
    /// revision of its path. One that is too large goes without its base.
    pub async fn fill(&self, mut parcels: Vec<Parcel>) -> Result<(), Failure> {
        const TRIES: usize = 8;
        for _ in 0..TRIES {
            let (outcomes, mut refused) = (self.write(&parcels).await, BTreeMap::new());
            for (mut parcel, outcome) in parcels.drain(..).zip(outcomes) {
                match outcome {
                    Ok(_) => continue,
                    Err(failure) if failure.kind == FailureKind::Conflict => {}
                    Err(failure) if parcel.shrinks_after(&failure) => {}
                    Err(failure) => return Err(failure),
                }
                refused.insert(parcel.path.clone(), parcel);
            }
            if refused.is_empty() {
                return Ok(());
            }
            let (markers, slots) =
                tokio::try_join!(self.markers(), self.read(refused.keys().cloned().collect()))?;
            for (path, slot) in slots {
                let marker = markers.get(&path);
                let Some(mut parcel) = refused.remove(&path) else { continue };
                parcel.replaces[1] = marker.map(|it| it.revision.clone());
                match slot {
                    Slot::Envelope(.., mark) if marker.is_some_and(|it| it.hash == Some(mark)) => {
                        continue;
                    }
                    Slot::Envelope(theirs, revision, _) => {
                        (parcel.envelope, parcel.replaces[0]) = (theirs, Some(revision))
                    }
                    Slot::Empty(revision) => parcel.replaces[0] = revision,
                    Slot::Hidden => return Err(refusal(format!("the token may not read {path}"))),
                }
                parcels.push(parcel);
            }
        }
        Err(Failure::new(
            FailureKind::Unavailable,
            "peers keep changing its files; wait until they rest",
        ))
    }

    /// What is left behind expires by itself.
    pub async fn discard(&self) -> Result<(), Failure> {
        match self
            .forks
            .retries
            .repeat(|| self.client.discard_fork(), |_| true)
            .await
            .map_err(or_gone)
        {
            Err(failure) if failure.kind == FailureKind::NotFound => Ok(()),
            ended => ended,
        }
    }
}

impl Parcel {
    /// Leaves the base out, if that may get it under the service's limit.
    pub fn shrinks_after(&mut self, failure: &Failure) -> bool {
        failure.kind == FailureKind::TooLarge && self.envelope.base_bytes.take().is_some()
    }
}
