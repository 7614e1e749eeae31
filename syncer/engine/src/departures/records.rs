//! Local deletes of files that stand for something outside the workspace, such as an issue in a tracker.
//! One is taken to be meant. Several in a burst are more likely the work of `git stash`, and are held.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath};

use super::BURST_GAP;

/// How long the first waits to see whether a second follows.
const LULL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Records {
    vanished: BTreeMap<RelPath, Hash>,
    last: Option<Instant>,
    /// A flush has seen all of this burst.
    is_complete: bool,
}

impl Records {
    /// `others_wait` says that some earlier departure has not been ruled on.
    pub fn count(&mut self, path: &RelPath, hash: Hash, others_wait: bool, now: Instant) {
        let is_over = self.is_complete || self.last.is_none_or(|last| now >= last + BURST_GAP);
        if !self.vanished.contains_key(path) {
            if is_over && !others_wait {
                *self = Self::default();
            }
            self.last = Some(now);
            self.vanished.insert(path.clone(), hash);
        }
    }

    pub fn forget(&mut self, path: &RelPath) {
        self.vanished.remove(path);
    }

    pub fn complete(&mut self) {
        self.is_complete = true;
    }

    pub fn counts(&self, path: &RelPath) -> bool {
        self.vanished.contains_key(path)
    }

    pub fn awaits_lull(&self, now: Instant) -> bool {
        !self.is_complete && self.last.is_some_and(|last| now < last + LULL)
    }

    /// Those of the burst that are to be held. `unexplained` leaves out the ones that were renamed.
    pub fn to_hold(
        &self,
        unexplained: impl FnOnce(&BTreeMap<RelPath, Hash>) -> Vec<RelPath>,
    ) -> Vec<RelPath> {
        let lost = (self.vanished.len() > 1).then(|| unexplained(&self.vanished));
        lost.filter(|lost| lost.len() > 1).unwrap_or_default()
    }
}
