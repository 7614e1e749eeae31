//! Whether a complete clone has all the files that its manifest promises. It may have more, since mirrors
//! add files, and fewer only by those that were deleted after the manifest was written.

use std::collections::BTreeSet;

use super::{
    Repository,
    manifest::{COMPLETE, Manifest},
    names::split_suffix,
};
use crate::{Call, Change, Failure, FailureKind, Reply, Sink};

/// How much of the feed is searched for deletes, at 1,000 events a page.
const MAX_PAGES: usize = 200;

impl Repository {
    /// A head is counted once, so a mirror that was whole needs no feed to stay so.
    pub(super) async fn check_count(&self, sink: &impl Sink) -> Result<(), Failure> {
        let found_whole = std::mem::take(&mut self.known.lock().found_whole);
        if self.catalog().is_empty() && !self.known.lock().was_ready {
            let message = "the cloned repository has no file; wait for its import to finish, or check --remote-path";
            return Err(Failure::new(FailureKind::Rejected, message));
        }
        let manifest = self.catalog().manifest().filter(|manifest| manifest.complete).cloned();
        let Some(Manifest { head, expected_files, .. }) = manifest else { return Ok(()) };
        if !found_whole && !self.catalog().memory().has_counted(&head) {
            let Some(expected) = expected_files else {
                return Err(refusal(&head, "has no filesExpected"));
            };
            let found = self.catalog().files_at(&head);
            if found < expected && found + self.deleted_since_import(&head, sink).await? < expected
            {
                let fault = format!("expects {expected} files, and the service has {found}");
                return Err(refusal(&head, &fault));
            }
        }
        self.catalog().memory().count(&head);
        Ok(())
    }

    /// How many of the head's files the feed shows deleted, and not written again, after its last manifest.
    async fn deleted_since_import(&self, head: &str, sink: &impl Sink) -> Result<u64, Failure> {
        let [manifest, _] = self.contents.manifests();
        let (mut deleted, mut after) = (BTreeSet::new(), None);
        for _ in 0..MAX_PAGES {
            let (events, more) =
                match self.client.perform(Call::Events { after }, false, sink).await {
                    Ok(Reply::Events { events, more }) => (events, more),
                    Err(failure) if failure.is_transient() => return Err(failure),
                    _ => break,
                };
            after = events.last().map(|event| event.id.clone());
            for event in events {
                match event.change {
                    Change::Written { path, .. } if path == manifest => deleted.clear(),
                    Change::Written { path, .. } => drop(deleted.remove(&path)),
                    Change::Deleted { path, .. } => drop(deleted.insert(path)),
                    _ => {}
                }
            }
            if !more {
                let is_ours = |path: &&String| {
                    self.contents.holds(path)
                        && split_suffix(path).is_some_and(|(_, it)| it == head)
                };
                return Ok(deleted.iter().filter(is_ours).count() as u64);
            }
        }
        Ok(0)
    }
}

fn refusal(head: &str, fault: &str) -> Failure {
    let message =
        format!("the {COMPLETE} manifest of head {head} {fault}; import the repository again");
    Failure::new(FailureKind::Rejected, message)
}
