//! Loading and saving the ledger, and keeping it and the outbox within their bounds.

use std::{cmp::Reverse, collections::HashSet, io};

use super::{Delivery, Ledger, MAX_PATHS, MAX_RECORDS, Stage, delivery};
use crate::{
    local::Root,
    receipts::outbox::{self, Folder, Record},
};

const PATH_BYTES: usize = 100;

/// It is memory that must be bounded, and a name is held, and saved, several times over. So a long one
/// counts as several, and one of kilobytes as hundreds.
pub fn weight(path: &str) -> usize {
    1 + (path.len() / PATH_BYTES).pow(2)
}

/// Gives a failure its record in `failed/` and its marker, if there is room. A receipt always moves.
pub fn mark(root: &Root, delivery: &mut Delivery, markers: &mut usize) -> io::Result<()> {
    if delivery.stage == Stage::Failed && *markers >= MAX_RECORDS && !delivery.has_receipt {
        return Ok(());
    }
    outbox::move_to(root, Folder::Failed, &mut delivery.record)?;
    if delivery.stage == Stage::Failed && *markers < MAX_RECORDS {
        root.replace_file(&Folder::Attention.path(&delivery.record.command_id)?, b"attention\n")?;
        delivery.stage = Stage::Marked;
        *markers += 1;
    }
    Ok(())
}

impl Ledger {
    /// Takes up what earlier runs were following, upstream's included. Where the outbox and the
    /// ledger's own file differ, the outbox is newer.
    pub fn resume(&mut self) -> io::Result<()> {
        let saved = delivery::load(&self.root, delivery::FILE);
        outbox::prepare(&self.root)?;
        let (mut all, loaded) = match saved {
            Ok(all) => (all, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        all.retain(|it| !(it.has_receipt && it.stage == Stage::Waiting));
        let marked: HashSet<_> = all
            .iter()
            .filter(|it| it.stage == Stage::Marked)
            .map(|it| it.record.command_id.clone())
            .collect();
        for key in Folder::Attention.keys(&self.root)?.iter().filter(|key| !marked.contains(*key)) {
            // A marker whose record is gone says nothing that anybody could act on.
            let record = outbox::read(&self.root, Folder::Failed, key).ok();
            all.extend(record.map(|record| Delivery::new(record, Stage::Marked)));
        }
        let sent = outbox::pending(&self.root)?.into_iter().filter(|it| !it.op_id.is_empty());
        all.extend(sent.map(receipt));
        all.retain(|it| it.record.workspace_id == self.workspace);
        all.sort_by_key(|it| it.record.first_seen_at);
        all.into_iter().for_each(|delivery| self.insert(delivery));
        self.markers = self.notable().filter(|it| it.stage == Stage::Marked).count();
        loaded.and(self.unshelve())
    }

    /// Follows a pending record that another program has stored.
    pub fn adopt(&mut self, record: Record) {
        self.insert(receipt(record));
    }

    pub fn save(&mut self) -> io::Result<()> {
        if !std::mem::take(&mut self.unsaved) {
            return Ok(());
        }
        self.superseded = 0;
        delivery::save(&self.root, self.all())
    }

    /// Removing a marker is how a person says that they have seen a failure. Removing all of them
    /// says so of those that had no room for one, too.
    pub(super) fn notice_removed_markers(&mut self) -> io::Result<()> {
        if self.markers == 0 {
            return Ok(());
        }
        let present: HashSet<_> = Folder::Attention.keys(&self.root)?.into_iter().collect();
        for delivery in self.paths.values_mut().flatten().filter(|it| it.needs_attention()) {
            let is_marked = delivery.stage == Stage::Marked;
            if present.is_empty() || (is_marked && !present.contains(&delivery.record.command_id)) {
                delivery.stage = Stage::Seen;
                self.markers = self.markers.saturating_sub(is_marked.into());
                self.unsaved = true;
            }
        }
        Ok(())
    }

    /// A failure that needs no attention is counted until its record is removed.
    pub(super) fn notice_removed_records(&mut self) -> io::Result<()> {
        if !self.notable().any(|it| it.stage == Stage::Seen) {
            return Ok(());
        }
        let present: HashSet<_> = Folder::Failed.keys(&self.root)?.into_iter().collect();
        self.paths.retain(|_, all| {
            let before = all.len();
            all.retain(|it| it.stage != Stage::Seen || present.contains(&it.record.command_id));
            self.unsaved |= all.len() < before;
            !all.is_empty()
        });
        Ok(())
    }

    pub fn tidy(&mut self) -> io::Result<()> {
        if self.shelved > 0 && self.weight + self.shelved > MAX_PATHS {
            self.unshelve()?;
        }
        if self.weight > MAX_PATHS {
            self.weight = self.paths.keys().map(|path| weight(path)).sum();
        }
        if self.weight > MAX_PATHS {
            self.give_up_oldest(self.weight);
        }
        if self.counted.is_some() {
            return Ok(());
        }
        // A failure here is reported once, and not at every look.
        self.counted = Some((0, 0));
        for delivery in self.paths.values_mut().flatten() {
            if delivery.stage == Stage::Failed && self.markers < MAX_RECORDS {
                mark(&self.root, delivery, &mut self.markers)?;
                self.unsaved = true;
            }
        }
        let all = self.paths.values_mut().flatten();
        let mut receipts: Vec<_> =
            all.filter(|it| it.has_receipt && it.stage == Stage::Waiting).collect();
        receipts.sort_by_key(|it| Reverse(it.record.first_seen_at));
        for oldest in receipts.into_iter().skip(MAX_RECORDS) {
            (oldest.has_receipt, self.unsaved) = (false, true);
            outbox::remove(&self.root, Folder::Pending, &oldest.record.command_id)?;
        }
        let is_plain = self.all().all(Delivery::is_plain);
        self.is_plain = is_plain;
        let prune = |folder| outbox::prune(&self.root, folder, MAX_RECORDS);
        self.counted = Some((prune(Folder::Acked)?, prune(Folder::Failed)?));
        Ok(())
    }

    /// A tenth at a time, so that this is rare. What has a file in the outbox stays.
    fn give_up_oldest(&mut self, weight: usize) {
        let mut times: Vec<_> = self.all().map(|it| it.record.first_seen_at).collect();
        let surplus = (times.len() * (weight - MAX_PATHS * 9 / 10) / weight).min(times.len() - 1);
        let cutoff = *times.select_nth_unstable(surplus).1;
        let before = self.lost;
        self.paths.retain(|_, all| {
            let is_old = |it: &mut Delivery| {
                it.record.first_seen_at <= cutoff && !it.has_receipt && it.stage != Stage::Marked
            };
            self.lost += all.extract_if(.., is_old).filter(|it| it.stage != Stage::Seen).count();
            !all.is_empty()
        });
        self.unsaved = true;
        tracing::warn!(
            "too many paths wait for their providers, so the oldest {} are no longer followed",
            self.lost - before
        );
    }
}

fn receipt(record: Record) -> Delivery {
    Delivery { has_receipt: true, ..Delivery::new(record, Stage::Waiting) }
}
