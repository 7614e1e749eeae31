//! Reading changes into envelopes, a few megabytes at a time.

use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Content, Kind, Revision},
};

use super::{Host, envelope::Envelope, shelf::Parcel};
use crate::{engine::branch::Change, policy::holds_private_key, remote::Body};

/// A batch ends with the file that takes it past this. Sending it takes about four times the memory.
const BATCH_BYTES: usize = 4 << 20;

/// A change to store, and the workspace's revision of its path.
pub type Outgoing = (RelPath, Option<Change>, Option<Revision>);

/// The next envelopes, with the bases that are at hand.
pub async fn pack_some(
    host: &impl Host,
    outgoing: &mut impl Iterator<Item = Outgoing>,
) -> Option<Vec<Parcel>> {
    let (mut parcels, mut size) = (Vec::new(), 0);
    while size < BATCH_BYTES
        && let Some(next) = outgoing.next()
    {
        let Some(parcel) = pack(host, next).await else { continue };
        size +=
            parcel.envelope.bytes.len() + parcel.envelope.base_bytes.as_ref().map_or(0, Bytes::len);
        parcels.push(parcel);
    }
    (!parcels.is_empty()).then_some(parcels)
}

/// A file that has been saved again goes as it is now, unless the policy must judge it anew.
async fn pack(host: &impl Host, (path, mut change, revision): Outgoing) -> Option<Parcel> {
    let mut bytes = Bytes::new();
    if let Some(Change { base, version: Some(version), .. }) = &mut change {
        let found;
        (found, bytes) = host.read_file(&path).await.ok()?;
        let is_plain = || {
            ![found.kind, version.kind].contains(&Kind::Symlink)
                && !holds_private_key(&Body::Bytes(bytes.clone()))
                && Some(found) != *base
        };
        *version = (found == *version || is_plain()).then_some(found)?;
    }
    let base_bytes = kept_content(host, &path, change.as_ref().and_then(|it| it.base)).await;
    Some(Parcel {
        path,
        envelope: Envelope { change, bytes, base_bytes },
        replaces: [revision, None],
    })
}

pub async fn kept_content(host: &impl Host, path: &RelPath, it: Option<Content>) -> Option<Bytes> {
    host.kept(path, it?.hash).await
}
