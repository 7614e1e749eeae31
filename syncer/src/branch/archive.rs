//! What a branch has published, kept in a fork for each publication so that `revert` can undo it.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use relayfile_state::{Hash, RelPath, report::PathNote};

use super::{
    Host, ROUNDS, Service,
    envelope::Envelope,
    outcome_of,
    packing::pack_some,
    refusal,
    registry::{self, Fork},
    roster::unknown,
    shelf::{Parcel, Slot},
};
use crate::{
    engine::branch::Stand,
    publication::{self, Channel, Delivered},
    remote::Failure,
    request::Outcome,
};

/// As [`publication::deliver`], for branch `name`.
pub async fn deliver(
    host: &impl Host,
    name: &str,
    channel: &impl Channel,
    paths: Vec<RelPath>,
) -> Delivered {
    let archive = match store(host, paths.clone()).await {
        Ok(archive) => archive,
        Err(mut failed) => {
            failed.message.insert_str(0, "nothing is published: ");
            return Delivered::Failed(failed);
        }
    };
    let delivered = publication::deliver(channel, paths).await;
    if matches!(delivered, Delivered::Overtaken(_) | Delivered::Failed(_)) {
        // One that is left behind expires.
        archive.shelf(host).discard().await.ok();
    } else if let Err(failure) = enter(host, name, archive).await {
        tracing::warn!("`revert` will not know of this publication: {failure}");
    }
    delivered
}

/// Stores what a publication of these paths is about to change.
async fn store(host: &impl Host, paths: Vec<RelPath>) -> Result<Fork, Outcome> {
    let asked = paths.clone();
    let mut sightings = host.ask(|engine| engine.sightings(asked)).await?;
    let mut outgoing = paths.into_iter().filter_map(|path| {
        let sighting = sightings.remove(&path)?;
        let Stand::Settled(change @ Some(_)) = sighting.stand else { return None };
        Some((path, change, sighting.revision))
    });
    let fork = Fork::open(host).await.map_err(outcome_of)?;
    while let Some(mut parcels) = pack_some(host, &mut outgoing).await {
        join_all(Vec::from_iter(parcels.iter_mut().map(|parcel| fetch_base(host, parcel)))).await;
        fork.shelf(host).fill(parcels).await.map_err(outcome_of)?;
    }
    Ok(fork)
}

async fn fetch_base(host: &impl Host, Parcel { path, envelope, .. }: &mut Parcel) {
    let base = envelope.change.as_ref().and_then(|it| it.base);
    if let Some(base) = base.filter(|_| envelope.base_bytes.is_none()) {
        envelope.base_bytes = host.fetch(path).await.filter(|bytes| Hash::of(bytes) == base.hash);
    }
}

async fn enter(service: &impl Service, name: &str, archive: Fork) -> Result<(), Failure> {
    for _ in 0..ROUNDS {
        let found = registry::find(service, name).await?;
        let mut record = found.record.clone().ok_or_else(|| unknown(name))?;
        record.add_publication(archive.clone());
        if registry::replace(service, (name, &found), &record).await? {
            return Ok(());
        }
    }
    Err(refusal("other sandboxes keep changing the branch"))
}

/// For each path, what the branch's publications did to it, the latest first.
pub async fn published(
    service: &impl Service,
    name: &str,
) -> Result<(BTreeMap<RelPath, Vec<Envelope>>, Vec<PathNote>), Failure> {
    let record = registry::find(service, name).await?.record;
    let record = record.filter(|it| !it.is_discarded).ok_or_else(|| unknown(name))?;
    if record.publications.is_empty() {
        return Err(refusal(format!("branch {name} is not published; `discard` drops it")));
    }
    let (mut published, mut hidden) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for archive in record.publications.iter().rev() {
        let shelf = archive.shelf(service);
        let markers = shelf.markers().await?.ok_or_else(|| {
            let made = archive.made;
            refusal(format!(
                "what branch {name} published at {made:.0} has expired, so it cannot be reverted"
            ))
        })?;
        for (path, slot) in shelf.read(markers.into_keys().collect()).await? {
            match slot {
                Slot::Envelope(envelope, ..) => published.entry(path).or_default().push(envelope),
                Slot::Empty(_) => {}
                Slot::Hidden => hidden.push(PathNote::new(
                    RelPath::root(),
                    "the token may not read one of its files",
                )),
            }
        }
    }
    Ok((published, hidden))
}
