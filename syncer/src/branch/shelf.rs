//! One fork as a shelf of envelopes.
//!
//! Nothing lists a fork's own changes, so each envelope has a marker below `.relay/branch/`, which
//! holds its hash. One listing of that folder then says which envelopes to read.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_state::{
    Hash, RelPath,
    row::{Revision, Version},
};

use super::{Service, envelope::Envelope, refusal, registry::Fork};
use crate::{
    engine::custody::{Waiver, waive},
    remote::{Body, ContentIdentity, Failure, FailureKind, Fetched, Stored, Upload, quote},
};

const MARKERS: &str = ".relay/branch";
/// Follows the hash in the marker of an envelope that has no change.
const VOID: &str = " void";
const HASH_DIGITS: u64 = 64;
/// How the service begins the revision of what a fork itself holds.
const OWN_REVISION: &str = "fork:";
/// Of one request: once encoded, about what the smallest service takes. An envelope counts for so much
/// more than its size, with its marker and their names.
const BATCH_BYTES: usize = 700 << 10;
const FRAMING_BYTES: usize = 2 << 10;
/// Requests at once.
const WIDTH: usize = 32;

pub struct Shelf<'a, S> {
    service: &'a S,
    fork: &'a str,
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

impl Fork {
    pub fn shelf<'a, S>(&'a self, service: &'a S) -> Shelf<'a, S> {
        Shelf { service, fork: &self.id }
    }
}

pub fn count_changes(markers: &Markers) -> usize {
    markers.values().filter(|marker| marker.size <= HASH_DIGITS).count()
}

fn gone() -> Failure {
    Failure::new(FailureKind::NotFound, "the service has lost a fork; the next try makes another")
}

fn marker_text(envelope: &Envelope, sealed: &Bytes) -> String {
    format!("{}{}", Hash::of(sealed), if envelope.change.is_some() { "" } else { VOID })
}

impl<S: Service> Shelf<'_, S> {
    /// The files below `dir`, by their paths from there. `NotFound` says that the fork is gone.
    pub async fn list(&self, dir: &str) -> Result<BTreeMap<String, Version>, Failure> {
        let top = self.service.root().join(dir);
        let files = self.service.list(self.fork, &top).await?.into_iter();
        let below = |path: &str| Some(path.strip_prefix(&top)?.strip_prefix('/')?.to_owned());
        let own = files.filter(|(_, version)| version.revision.starts_with(OWN_REVISION));
        Ok(own.filter_map(|(path, version)| Some((below(&path)?, version))).collect())
    }

    /// Nothing, if the fork is gone.
    pub async fn markers(&self) -> Result<Option<Markers>, Failure> {
        let check = |(name, version): (String, Version)| match RelPath::new(&name) {
            Ok(path) if !path.is_root() => Ok((path, version)),
            _ => Err(refusal(format!(
                "the branch names {}, which no mirror can hold; `relayfile-mount discard` drops it",
                quote(&name, "")
            ))),
        };
        match self.list(MARKERS).await {
            Err(failure) if failure.kind == FailureKind::NotFound => Ok(None),
            files => files?.into_iter().map(check).collect::<Result<_, _>>().map(Some),
        }
    }

    /// Nothing, if there is no such file, or no such fork.
    pub async fn get(&self, name: &str) -> Result<Option<Fetched>, Failure> {
        match self.service.read(self.fork, &self.service.root().join(name)).await {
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
                    self.service.compute(open).await?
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
            let (path, key) = (self.service.root().join(name), format!("{:x}", fastrand::u128(..)));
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
        let uploads: Vec<_> = files.iter().map(upload).collect();
        let sent: Vec<_> = uploads.iter().map(|it| (Some(it.hash), it.body.size())).collect();
        let stored = self.service.write(self.fork, uploads).await.into_iter().zip(sent);
        let version = |(stored, (hash, size)): (Result<Stored, Failure>, _)| {
            // A write whose revision is not known counts as overtaken, and so is read back.
            let lost = || Failure::new(FailureKind::Conflict, "its reply was lost");
            let revision = stored?.revision.ok_or_else(lost)?;
            Ok(Version { revision, hash, size, symlink: false, mode: None })
        };
        stored.map(version).collect()
    }

    /// For each parcel, its envelope's new revision and its marker.
    pub async fn write(&self, parcels: &[Parcel]) -> Vec<Result<(Revision, Version), Failure>> {
        let envelopes: Vec<_> = parcels.iter().map(|it| it.envelope.clone()).collect();
        let seal = |envelope: &Envelope| {
            let sealed = envelope.seal();
            [marker_text(envelope, &sealed).into(), sealed]
        };
        let sealed: Vec<_> =
            self.service.compute(move || envelopes.iter().map(seal).collect()).await;
        let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), 0);
        for (parcel, [marker, sealed]) in parcels.iter().zip(sealed) {
            let (path, [envelope_was, marker_was]) = (&parcel.path, parcel.replaces.clone());
            let size = sealed.len() + FRAMING_BYTES;
            bytes += size;
            if batches.is_empty() || bytes > BATCH_BYTES {
                batches.push(Vec::new());
                bytes = size;
            }
            let last = batches.len() - 1;
            batches[last].push((path.to_string(), envelope_was, sealed));
            batches[last].push((format!("{MARKERS}/{path}"), marker_was, marker));
        }
        let written = stream::iter(batches).map(|it| self.put(it)).buffered(WIDTH).concat().await;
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
            let markers = markers.ok_or_else(gone)?;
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

    /// Copies to `successor` what it lacks of this one. Anybody may do that, and several at once.
    pub async fn copy_to(&self, successor: Self) -> Result<(), Failure> {
        let mut parcels = Vec::new();
        for (path, slot) in
            self.read(self.markers().await?.ok_or_else(gone)?.into_keys().collect()).await?
        {
            match slot {
                Slot::Envelope(envelope, ..) => {
                    let base = envelope.change.as_ref().filter(|it| it.base.is_some());
                    let replaces = [base.map(|it| it.revision.clone()), None];
                    parcels.push(Parcel { path, envelope, replaces });
                }
                Slot::Empty(_) => {}
                Slot::Hidden => {
                    return Err(refusal(
                        "the branch is being renewed, and has files that this token may not read; \
                         run `flush` on it with one that may",
                    ));
                }
            }
        }
        successor.fill(parcels).await
    }

    /// What is left behind expires by itself.
    pub async fn discard(&self) -> Result<(), Failure> {
        match self.service.discard(self.fork).await {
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
