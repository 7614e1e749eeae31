//! The writes that wait for their providers, and those that failed there. It keeps the outbox in step.
//!
//! A path's latest write and latest delete stand for the earlier ones, unless those have receipts.

mod delivery;
mod shelf;
#[cfg(test)]
mod tests;
mod upkeep;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_state::{
    Hash,
    report::Outbox,
    row::{Revision, Sending},
};

pub use self::delivery::{Delivery, FIRST_WAIT, LONGEST_WAIT, Stage};
use super::{
    is_draft,
    outbox::{self, Folder, Record},
};
use crate::{
    local::Root,
    remote::{Operation, Stored},
};

/// Records kept in each folder: more than one agent's run makes.
const MAX_RECORDS: usize = 1000;
/// Paths that are followed, and writes and events that are remembered: ten large uploads' worth.
const MAX_PATHS: usize = 50_000;
/// A fresh operation may not be readable yet. One that is unknown for this long has been lost.
const UNKNOWN_PATIENCE: Duration = Duration::from_secs(300);

pub struct Ledger {
    root: Root,
    workspace: String,
    /// By remote path, oldest first.
    paths: BTreeMap<String, Vec<Delivery>>,
    /// An event can overtake the reply to its write. By path and revision.
    early: HashMap<(String, Revision), Arc<Operation>>,
    /// What this run has stored, each as the hash of its path and its hash.
    stored: HashSet<Hash>,
    /// Writes that were given up, with no word from their providers.
    lost: usize,
    markers: usize,
    /// The files in `acked/` and `failed/`; nothing, if those have changed since they were counted.
    counted: Option<(u64, u64)>,
    /// Only if every delivery is plain. A report, several a second, then need not go through them.
    is_plain: bool,
    /// No less than the [`upkeep::weight`] of all paths.
    weight: usize,
    /// Lines of the ledger's file that later ones stand for.
    superseded: usize,
    unsaved: bool,
    /// The weight of the deliveries that are only on the [`shelf`].
    shelved: usize,
    /// When a provider was last seen to end an operation, ours or not.
    ended_at: Option<Instant>,
}

impl Ledger {
    pub fn new(root: Root, workspace: String) -> Self {
        Self {
            root,
            workspace,
            paths: BTreeMap::new(),
            early: HashMap::new(),
            stored: HashSet::new(),
            lost: 0,
            markers: 0,
            counted: None,
            is_plain: true,
            weight: 0,
            superseded: 0,
            unsaved: false,
            shelved: 0,
            ended_at: None,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Delivery> {
        self.paths.values().flatten()
    }

    /// Those that have a receipt, or have failed.
    pub fn notable(&self) -> impl Iterator<Item = &Delivery> {
        self.all().take_while(|_| !self.is_plain).filter(|it| !it.is_plain())
    }

    pub fn at(&self, remote_path: &str) -> &[Delivery] {
        self.paths.get(remote_path).map_or(&[], Vec::as_slice)
    }

    pub fn lost(&self) -> usize {
        self.lost
    }

    pub fn has_stored(&self, remote_path: &str, hash: Hash) -> bool {
        self.stored.contains(&write_id(remote_path, hash))
    }

    pub fn counts(&mut self) -> Outbox {
        super::warn_on(self.notice_removed_markers().and_then(|()| self.notice_removed_records()));
        let count = |wanted: fn(&&Delivery) -> bool| self.notable().filter(wanted).count() as u64;
        let (acked, failed) = self.counted.unwrap_or_default();
        Outbox {
            pending: count(|it| it.has_receipt && it.stage == Stage::Waiting),
            needs_attention: count(|it| it.needs_attention()),
            acked,
            failed,
        }
    }

    /// An empty `key` stands for a delete.
    pub fn record(&mut self, path: &str, hash: Hash, key: &str, stored: &Stored) -> io::Result<()> {
        let is_delete = key.is_empty();
        if self.stored.len() >= MAX_PATHS {
            self.stored.clear();
        }
        self.stored.insert(write_id(path, hash));
        let record = Record { hash: hash.to_string(), ..self.new_record(path, key) };
        self.follow(record, stored, is_delete, !is_delete && is_draft(path))
    }

    /// Starts following a write that has just been stored.
    pub fn follow(
        &mut self,
        record: Record,
        stored: &Stored,
        is_delete: bool,
        has_receipt: bool,
    ) -> io::Result<()> {
        let op_id = stored.op_id.clone().unwrap_or_default();
        let revision = stored.revision.clone().unwrap_or_default();
        let early = self.early.remove(&(record.remote_path.clone(), revision.clone()));
        let mut delivery = Delivery::new(Record { op_id, revision, ..record }, Stage::Waiting);
        (delivery.is_delete, delivery.has_receipt) = (is_delete, has_receipt);
        delivery.rest(Instant::now(), FIRST_WAIT);
        let written = self.write_receipt(&mut delivery).and(delivery::append(
            &self.root,
            delivery::FILE,
            &[&delivery],
        ));
        self.insert(delivery);
        written.and(early.map_or(Ok(()), |operation| self.overhear(operation)))
    }

    fn write_receipt(&mut self, delivery: &mut Delivery) -> io::Result<()> {
        if !delivery.has_receipt {
            return Ok(());
        }
        self.counted = None;
        if delivery.record.op_id.is_empty() {
            // A launcher takes a pending record without an operation for one that was never sent.
            delivery.has_receipt = false;
            delivery.record.dispatch_status = "unknown".into();
            return outbox::move_to(&self.root, Folder::Acked, &mut delivery.record);
        }
        delivery.record.dispatch_status = "pending".into();
        outbox::write(&self.root, Folder::Pending, &mut delivery.record)
    }

    /// The service would not store it, so there is nothing to follow; and its bytes were set aside.
    pub fn record_invalid(&mut self, path: &str, reason: &str) -> io::Result<()> {
        let mut record = self.new_record(path, "");
        (record.dispatch_status, record.last_error) = ("failed".into(), Some(reason.into()));
        let written = outbox::write(&self.root, Folder::Failed, &mut record);
        self.insert(Delivery::new(record, Stage::Seen));
        (self.counted, self.unsaved) = (None, true);
        written
    }

    fn new_record(&self, path: &str, key: &str) -> Record {
        Record {
            command_id: if key.is_empty() {
                Sending::new_key(fastrand::u128(..))
            } else {
                key.into()
            },
            workspace_id: self.workspace.clone(),
            remote_path: path.into(),
            first_seen_at: Timestamp::now(),
            ..Record::default()
        }
    }

    fn insert(&mut self, new: Delivery) {
        let known = self.paths.entry(new.record.remote_path.clone()).or_default();
        let before = known.len();
        self.is_plain &= new.is_plain();
        self.weight += if before == 0 { upkeep::weight(&new.record.remote_path) } else { 0 };
        known.retain(|old| {
            let is_alike = old.stage == new.stage && old.is_delete == new.is_delete;
            let stands_alone = old.has_receipt || old.needs_attention();
            old.record.command_id != new.record.command_id && (stands_alone || !is_alike)
        });
        self.superseded += before - known.len();
        // Nearly every path has one, and a plain push would make room for four.
        known.reserve_exact(1);
        known.push(new);
        self.unsaved |= self.superseded > self.paths.len();
    }

    /// Takes an event's word.
    pub fn overhear(&mut self, operation: Arc<Operation>) -> io::Result<()> {
        self.notice_end(&operation)?;
        let Some(path) = &operation.path else { return Ok(()) };
        if let Some(index) = self.at(path).iter().rposition(|it| it.is_about(&operation)) {
            return self.take_word(path, index, &operation);
        }
        if self.early.len() >= MAX_PATHS {
            self.early.clear();
        }
        if let Some(revision) = operation.revision.clone() {
            self.early.insert((path.clone(), revision), operation);
        }
        Ok(())
    }

    /// Takes the answer to a question about one delivery: nothing, if the service knows no such operation.
    pub fn take_answer(
        &mut self,
        (path, key): (&str, &str),
        operation: Option<&Operation>,
        now: Instant,
    ) -> io::Result<()> {
        operation.into_iter().try_for_each(|it| self.notice_end(it))?;
        let Some((index, delivery)) = self.find_mut(path, key) else { return Ok(()) };
        let operation = operation.filter(|operation| delivery.is_about(operation));
        let age = Timestamp::now().duration_since(delivery.record.first_seen_at).unsigned_abs();
        let wait = match operation {
            // Its reason is known now, and only somebody's replay can change it.
            Some(operation) if operation.has_failed() => LONGEST_WAIT,
            // Its age stands for the doublings that a restart, or a busy time, has left out.
            _ if delivery.due <= now => (delivery.wait * 2).max(age / 2),
            _ => delivery.wait,
        };
        let is_lost = delivery.stage == Stage::Waiting && age > UNKNOWN_PATIENCE;
        let was_named = !delivery.record.op_id.is_empty();
        let taken = match operation {
            Some(operation) => self.take_word(path, index, operation),
            None if is_lost => {
                self.lost += usize::from(was_named);
                self.take_out(path, |at, _| at == index)
            }
            None => Ok(()),
        };
        self.postpone((path, key), now, wait);
        taken
    }

    pub fn postpone(&mut self, (path, key): (&str, &str), now: Instant, wait: Duration) {
        if let Some((_, delivery)) = self.find_mut(path, key) {
            delivery.rest(now, wait);
        }
    }

    fn find_mut(&mut self, path: &str, key: &str) -> Option<(usize, &mut Delivery)> {
        self.paths.get_mut(path)?.iter_mut().enumerate().find(|(_, it)| it.record.command_id == key)
    }

    /// An end, good or bad, supersedes the earlier failures of its path.
    fn take_word(&mut self, path: &str, index: usize, operation: &Operation) -> io::Result<()> {
        let Some(delivery) = self.paths.get_mut(path).and_then(|all| all.get_mut(index)) else {
            return Ok(());
        };
        let record = &mut delivery.record;
        if record.op_id.is_empty() {
            record.op_id = operation.op_id.clone().unwrap_or_default();
        }
        let ended = if operation.has_succeeded() {
            (record.last_error, record.needs_attention) = (None, false);
            record.dispatch_status.clone_from(&operation.status);
            record.acked_at = Some(Timestamp::now());
            let has_receipt = delivery.has_receipt;
            self.counted.take_if(|_| has_receipt);
            if has_receipt { outbox::move_to(&self.root, Folder::Acked, record) } else { Ok(()) }
        } else if operation.has_failed() {
            let is_news = delivery.stage == Stage::Waiting;
            let reason = operation.last_error.as_ref().filter(|reason| !reason.is_empty());
            if !is_news && reason.is_none_or(|reason| Some(reason) == record.last_error.as_ref()) {
                return Ok(());
            }
            let reason = reason.unwrap_or(&operation.status).clone();
            tracing::warn!(
                "{path:?} is stored, but its provider did not take it: {reason}; mend and save it again"
            );
            record.dispatch_status.clone_from(&operation.status);
            (record.last_error, record.needs_attention) = (Some(reason), true);
            if is_news {
                delivery.stage = Stage::Failed;
                // An event gives no reason, and the operation does.
                delivery.rest(Instant::now(), FIRST_WAIT);
            }
            (self.counted, self.is_plain) = (None, false);
            upkeep::mark(&self.root, delivery, &mut self.markers)
        } else {
            return Ok(());
        };
        let is_done = |at, it: &Delivery| {
            (at < index && it.stage != Stage::Waiting) || (at == index && operation.has_succeeded())
        };
        ended.and(self.take_out(path, is_done))
    }

    /// Stops following some of a path's deliveries, and removes their markers.
    fn take_out(&mut self, path: &str, goes: impl Fn(usize, &Delivery) -> bool) -> io::Result<()> {
        let all = self.paths.remove(path).unwrap_or_default().into_iter().enumerate();
        let (gone, kept): (Vec<_>, Vec<_>) = all.partition(|(index, it)| goes(*index, it));
        if !kept.is_empty() {
            self.paths.insert(path.into(), kept.into_iter().map(|(_, it)| it).collect());
        }
        self.unsaved = true;
        gone.iter().filter(|(_, it)| it.stage == Stage::Marked).try_for_each(|(_, it)| {
            self.markers = self.markers.saturating_sub(1);
            self.counted = None;
            outbox::remove(&self.root, Folder::Attention, &it.record.command_id)
        })
    }
}

fn write_id(remote_path: &str, hash: Hash) -> Hash {
    Hash::of_parts(&[remote_path.as_bytes(), hash.to_string().as_bytes()])
}
