//! Writes: packing them into requests, and narrowing a refused request down to the files at fault.
//!
//! Every write has a precondition and an identity, so sending one again in a smaller batch is safe.

mod answer;
mod wire;

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering},
};

use futures_util::future::join_all;

use self::wire::Item;
pub use self::wire::delete;
use super::{
    Body, Failure, FailureKind, Sink, Stored, Upload,
    refusal::{self, for_one_path},
    transport::Caller,
};

/// Below the hosted service's limit on a body.
pub const BATCH_BYTES: u64 = 8 << 20;
/// The open-source server's limit, unless its operator raised it.
const COMMON_LIMIT: u64 = 1 << 20;
/// No service has a limit below this, so a smaller request is not lost for its size.
const LEAST_LIMIT: u64 = 16 << 10;
/// Up to this size, sharing a request saves more than plain bytes would.
const RAW_FROM_BYTES: u64 = 1 << 20;
/// The hosted service takes this many writes at once.
const WIDTH: usize = 4;

type Outcome = Result<Stored, Failure>;

/// One outcome for each upload, in order; an error only if none of them was settled.
pub async fn all(
    caller: &Caller<'_, impl Sink>,
    uploads: Vec<Upload>,
    batch_bytes: &AtomicU64,
) -> Result<Vec<Outcome>, Failure> {
    let mut writer = Writer {
        caller,
        batch_bytes,
        outcomes: vec![None; uploads.len()],
        lost: HashMap::new(),
        bulk_is_open: None,
    };
    let (mut together, mut batches) = (Vec::new(), VecDeque::new());
    let mut of_new_kind = Vec::new();
    for (index, upload) in uploads.into_iter().enumerate() {
        match Item::new(index, upload, caller.transport.modes.is_native()).await {
            Ok(item) if item.new_kind.is_some() => of_new_kind.push(item),
            Ok(item) if travels_alone(&item.upload) => batches.push_back(vec![item]),
            Ok(item) => together.push(item),
            Err(failure) => writer.outcomes[index] = Some(Err(failure)),
        }
    }
    batches.push_front(together);
    let stop = match writer.send_all(batches).await {
        Ok(()) => writer.send_each(&of_new_kind).await.err(),
        Err(stop) => Some(stop),
    };
    writer.finish(stop)
}

/// A file that is read from disk may change, which must not break off its neighbours' request.
fn travels_alone(upload: &Upload) -> bool {
    matches!(upload.body, Body::File { .. })
        || prefers_raw(upload)
        || wire::bulk_would_trim(&upload.path)
}

fn may_go_raw(upload: &Upload) -> bool {
    upload.raw && !upload.symlink
}

fn prefers_raw(upload: &Upload) -> bool {
    may_go_raw(upload) && upload.body.size() > RAW_FROM_BYTES
}

/// Some servers hang up on a body that is too long, instead of answering.
fn may_be_lost_for_size(failure: &Failure, size: u64) -> bool {
    failure.code.as_deref() == Some(refusal::CONNECTION_LOST) && size > LEAST_LIMIT
}

struct Writer<'a, S> {
    caller: &'a Caller<'a, S>,
    batch_bytes: &'a AtomicU64,
    outcomes: Vec<Option<Outcome>>,
    /// By index, the writes whose batch went unanswered and so may have landed.
    lost: HashMap<usize, Failure>,
    /// Whether this token may use the bulk route at all, once a 403 has raised the question.
    bulk_is_open: Option<bool>,
}

impl<S: Sink> Writer<'_, S> {
    /// Stops at the first failure that says nothing about the files.
    async fn send_all(&mut self, mut batches: VecDeque<Vec<Item>>) -> Result<(), Failure> {
        while let Some(mut batch) = batches.pop_front() {
            if batch.is_empty() {
                continue;
            }
            let limit = self.batch_bytes.load(Ordering::Relaxed);
            let overflow = batch.split_off(wire::fitting(&batch, limit));
            batches.push_front(overflow);
            let mut again = self.send(batch).await?;
            let second_half = again.split_off(again.len() / 2);
            batches.push_front(second_half);
            batches.push_front(again);
        }
        Ok(())
    }

    /// The same, for items that each need a request.
    async fn send_each(&mut self, items: &[Item]) -> Result<(), Failure> {
        for items in items.chunks(WIDTH) {
            let outcomes = join_all(items.iter().map(|item| self.send_alone(item))).await;
            for (item, outcome) in items.iter().zip(outcomes) {
                match outcome {
                    Err(failure) if !failure.concerns_the_path() => {
                        self.lost.insert(item.index, failure);
                    }
                    outcome => self.outcomes[item.index] = Some(outcome),
                }
            }
            if let Some(stop) = items.iter().find_map(|item| self.lost.get(&item.index)) {
                return Err(stop.clone());
            }
        }
        Ok(())
    }

    /// `stop` is the outcome of whatever it left unsent.
    fn finish(mut self, stop: Option<Failure>) -> Result<Vec<Outcome>, Failure> {
        if let Some(stop) = stop {
            if self.outcomes.iter().all(Option::is_none) {
                return Err(self.lost.into_values().next().unwrap_or(stop));
            }
            for unsent in self.outcomes.iter_mut().filter(|outcome| outcome.is_none()) {
                *unsent = Some(Err(stop.clone()));
            }
        }
        // A refusal would say that nothing was stored, so it does not replace the doubt about a
        // lost write. The exception is one that shows the write to be too large to have landed.
        for (index, lost) in self.lost {
            if let Some(Err(failure)) = &mut self.outcomes[index]
                && failure.kind != FailureKind::TooLarge
            {
                *failure = lost;
            }
        }
        Ok(self.outcomes.into_iter().flatten().collect())
    }

    /// Returns the items to send again, in halves.
    async fn send(&mut self, batch: Vec<Item>) -> Result<Vec<Item>, Failure> {
        if let [item] = &batch[..] {
            self.outcomes[item.index] = Some(for_one_path(self.send_alone(item).await)?);
            return Ok(Vec::new());
        }
        let size = wire::bulk_size(&batch);
        match wire::bulk(self.caller, &batch).await {
            Ok(outcomes) => {
                for (item, outcome) in batch.iter().zip(outcomes) {
                    self.outcomes[item.index] = Some(outcome);
                }
                return Ok(Vec::new());
            }
            Err(failure) if failure.kind == FailureKind::Forbidden => {
                return self.sift(batch, failure).await;
            }
            Err(failure) if failure.kind == FailureKind::TooLarge => self.learn_limit(size),
            Err(failure) if may_be_lost_for_size(&failure, size) => {
                self.lost.extend(batch.iter().map(|item| (item.index, failure.clone())));
                // A poor network must not wear the limit down for good, so it teaches only the common one.
                self.learn_limit(size.max(COMMON_LIMIT + 1));
            }
            // Halving finds the file at fault.
            Err(failure) if failure.concerns_the_path() => {}
            Err(failure) => return Err(failure),
        }
        Ok(batch)
    }

    fn learn_limit(&self, refused: u64) {
        let limit = if refused > COMMON_LIMIT { COMMON_LIMIT } else { refused / 2 };
        self.batch_bytes.fetch_min(limit, Ordering::Relaxed);
    }

    /// Settles the files that a 403 for their whole batch is known to be about, and returns the others.
    async fn sift(&mut self, batch: Vec<Item>, failure: Failure) -> Result<Vec<Item>, Failure> {
        let grants = self.caller.transport.credentials.grants();
        let (mut others, mut denied): (Vec<_>, Vec<_>) =
            batch.into_iter().partition(|item| grants.may_write(&item.upload.path));
        if denied.is_empty() && !self.bulk_is_open().await? && !grants.writes_by_workspace_scope() {
            denied.append(&mut others);
        }
        for item in denied {
            self.outcomes[item.index] = Some(Err(failure.clone()));
        }
        Ok(others)
    }

    async fn bulk_is_open(&mut self) -> Result<bool, Failure> {
        if self.bulk_is_open.is_none() {
            self.bulk_is_open = Some(match wire::probe(self.caller, 0).await {
                Err(failure) if failure.kind == FailureKind::Forbidden => false,
                Err(failure) if !failure.concerns_the_path() => return Err(failure),
                _ => true,
            });
        }
        Ok(self.bulk_is_open == Some(true))
    }

    async fn send_alone(&self, item: &Item) -> Outcome {
        let upload = &item.upload;
        if item.new_kind.is_some() {
            let size = wire::bulk_size(std::slice::from_ref(item));
            let failure = match wire::put(self.caller, item).await {
                Err(failure) => self.blame_size(failure, size).await,
                stored => return stored,
            };
            // Plain bytes take no properties along, but their content type has the mode.
            if failure.kind != FailureKind::TooLarge || !may_go_raw(upload) {
                return Err(failure);
            }
            return wire::put_raw(self.caller, item).await;
        }
        if prefers_raw(upload) {
            return wire::put_raw(self.caller, item).await;
        }
        if wire::bulk_would_trim(&upload.path) {
            return wire::put(self.caller, item).await;
        }
        let batch = std::slice::from_ref(item);
        let failure = match wire::bulk(self.caller, batch).await {
            Ok(mut outcomes) => return outcomes.swap_remove(0),
            Err(failure) => self.blame_size(failure, wire::bulk_size(batch)).await,
        };
        let by_workspace_scope =
            self.caller.transport.credentials.grants().writes_by_workspace_scope();
        match failure.kind {
            FailureKind::TooLarge if may_go_raw(upload) => wire::put_raw(self.caller, item).await,
            FailureKind::Forbidden if by_workspace_scope => wire::put(self.caller, item).await,
            _ => Err(failure),
        }
    }

    /// Makes a lost connection `TooLarge` if the service answers a short request that writes nothing,
    /// and refuses the same one padded to `size`.
    async fn blame_size(&self, failure: Failure, size: u64) -> Failure {
        if !may_be_lost_for_size(&failure, size)
            || wire::probe(self.caller, 0).await.is_err_and(|f| f.is_transient())
        {
            return failure;
        }
        match wire::probe(self.caller, size).await {
            Err(refused) if refused.kind == FailureKind::TooLarge => refused,
            Err(lost) if may_be_lost_for_size(&lost, size) => {
                let message = format!(
                    "too large for the service, which hangs up on a request of {size} bytes; \
                     make the file smaller, or raise the service's limit"
                );
                Failure::new(FailureKind::TooLarge, message)
            }
            _ => failure,
        }
    }
}
