//! A service that runs no providers ends no operation, so its ledger would grow with every write.
//! There the older deliveries wait in a file, until a provider is seen at work or somebody asks.

use std::{io, time::Instant};

use jiff::{SignedDuration, Timestamp};

use super::{
    Delivery, LONGEST_WAIT, Ledger,
    delivery::{self, SHELF},
    upkeep::weight,
};
use crate::remote::Operation;

/// The newest so many stay in memory and are asked about, which shows when a provider sets to work.
const SENTINELS: usize = 100;
const MIN_AGE: SignedDuration = SignedDuration::from_secs(10);

impl Ledger {
    /// Drafts and records, which are surely meant for a provider, are never shelved.
    pub fn shelve(&mut self) -> io::Result<()> {
        if self.ended_at.is_some_and(|at| at.elapsed() < LONGEST_WAIT) {
            return Ok(());
        }
        let newest = |all: &[Delivery]| {
            let may_go = all.iter().all(|it| it.is_plain() && !it.is_record());
            all.last().filter(|_| may_go).map(|it| it.record.first_seen_at)
        };
        let mut times: Vec<_> = self.paths.values().filter_map(|all| newest(all)).collect();
        if times.len() < 2 * SENTINELS {
            return Ok(());
        }
        let rank = times.len() - SENTINELS;
        let cutoff = (*times.select_nth_unstable(rank).1).min(Timestamp::now() - MIN_AGE);
        let goes = |all: &[Delivery]| newest(all).is_some_and(|time| time < cutoff);
        let going: Vec<_> = self.paths.values().filter(|all| goes(all)).flatten().collect();
        if going.is_empty() {
            return Ok(());
        }
        delivery::append(&self.root, SHELF, &going)?;
        self.shelved += total_weight(going.into_iter());
        for (path, _) in self.paths.extract_if(.., |_, all| goes(all)) {
            self.weight = self.weight.saturating_sub(weight(&path));
        }
        self.unsaved = true;
        Ok(())
    }

    pub(super) fn notice_end(&mut self, operation: &Operation) -> io::Result<()> {
        if operation.has_succeeded() || operation.has_failed() {
            self.ended_at = Some(Instant::now());
            if self.shelved > 0 {
                return self.unshelve();
            }
        }
        Ok(())
    }

    /// The shelf goes last. After a crash, a delivery that is in both files counts once.
    pub fn unshelve(&mut self) -> io::Result<()> {
        let (expected, loaded) =
            (std::mem::take(&mut self.shelved), delivery::load(&self.root, SHELF));
        // Anybody may empty `.relay/`.
        self.lost += expected.saturating_sub(total_weight(loaded.iter().flatten()));
        let mut all = loaded?;
        all.retain(|it| it.record.workspace_id == self.workspace);
        if all.is_empty() {
            return Ok(());
        }
        all.extend(std::mem::take(&mut self.paths).into_values().flatten());
        (self.weight, self.unsaved) = (0, true);
        all.into_iter().for_each(|delivery| self.insert(delivery));
        self.save()?;
        self.root.remove_all(SHELF.as_ref())
    }
}

fn total_weight<'a>(deliveries: impl Iterator<Item = &'a Delivery>) -> usize {
    deliveries.map(|it| weight(&it.record.remote_path)).sum()
}
