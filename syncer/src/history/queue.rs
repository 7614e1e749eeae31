//! The store, written to by a thread of its own, so that neither compression nor a flush holds up a
//! save. What is still queued is read from the queue.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};
use relayfile_state::{
    Hash, RelPath,
    store::{Deposit, Edit, NotKept, Pin, Store},
};

use crate::{engine::custody::Kept, remote::Body};

/// Work gathers for this long, so that a burst shares its packs and its flushes.
const GATHER: Duration = Duration::from_millis(50);
/// Edits are committed in a lull, or else this often.
const COMMIT_GAP: Duration = Duration::from_secs(2);
/// The thread starts at once on this much work. At four times as much, whoever adds more waits.
const BATCH_BYTES: u64 = 512 << 10;
/// What any item counts as, and what one does that holds a descriptor.
const ITEM_BYTES: u64 = 128;
const DESCRIPTOR_BYTES: u64 = BATCH_BYTES / 16;
/// How long the outcome of a deposit can be asked for.
const OUTCOME_LIFE: Duration = Duration::from_secs(60);

pub struct Queue {
    pub store: Store,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Both stay here until they are written.
    edits: Vec<Edit>,
    deposits: Vec<Deposit>,
    bytes: u64,
    outcomes: HashMap<Hash, Outcome>,
    /// How many batches have been taken, how many are written, and how many somebody waits for.
    taken: u64,
    written: u64,
    awaited: u64,
    waivers: u64,
    is_closed: bool,
}

/// Of all recent deposits of one hash.
#[derive(Clone, Copy)]
struct Outcome {
    pending: usize,
    /// The waivers that a failure would make.
    at_stake: u64,
    /// Once any was to be pinned, all are: whoever asks may be its depositor.
    pin: Option<Pin>,
    last: Kept,
    at: Instant,
}

impl Queue {
    pub fn new(store: Store) -> Self {
        Self { store, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn edit(&self, edit: Edit) {
        self.admit(edit.text().map_or(0, |(_, text)| text.len() as u64)).edits.push(edit);
    }

    /// For a caller who will ask [`Self::kept`].
    pub fn keep(&self, deposit: Deposit) {
        self.add(deposit, 0);
    }

    /// For a version that is destroyed whether or not it can be kept.
    pub fn keep_or_waive(&self, deposit: Deposit) {
        self.add(deposit, 1);
    }

    pub fn waive(&self) {
        self.state.lock().waivers += 1;
    }

    /// How many versions have been destroyed on the promise of a copy that could not be made.
    pub fn waivers(&self) -> u64 {
        self.state.lock().waivers
    }

    fn add(&self, (mut version, body): Deposit, at_stake: u64) {
        let mut state = self.admit(body.held().map_or(DESCRIPTOR_BYTES, |it| it.len() as u64));
        let first =
            Outcome { pending: 0, at_stake: 0, pin: None, last: Kept::Missing, at: Instant::now() };
        let outcome = state.outcomes.entry(version.hash).or_insert(first);
        outcome.pending += 1;
        outcome.at_stake += at_stake;
        outcome.pin = Some(version.pin).filter(|pin| *pin != Pin::History).or(outcome.pin);
        version.pin = outcome.pin.unwrap_or(Pin::History);
        state.deposits.push((version, body));
    }

    fn admit(&self, bytes: u64) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.bytes >= 4 * BATCH_BYTES && !it.is_closed);
        let before = state.bytes;
        state.bytes += ITEM_BYTES + bytes;
        // Waking the thread for each file would cost the engine a tenth of its time.
        if before == 0 || (before < BATCH_BYTES && state.bytes >= BATCH_BYTES) {
            self.changed.notify_all();
        }
        state
    }

    pub fn kept(&self, hash: Hash) -> Kept {
        let state = self.state.lock();
        match state.outcomes.get(&hash) {
            Some(Outcome { pending: 0, last, .. }) => *last,
            Some(_) if !state.is_closed => Kept::Pending,
            _ => Kept::Missing,
        }
    }

    /// Keeps the versions now, ahead of the queue. For a while, [`Self::is_pinned`] then vouches for them.
    pub fn pin(&self, deposits: &[Deposit]) -> Vec<Result<(), NotKept>> {
        let (outcomes, at) = (self.store.keep(deposits), Instant::now());
        let mut state = self.state.lock();
        for ((version, _), _) in deposits.iter().zip(&outcomes).filter(|(_, it)| it.is_ok()) {
            let flushed =
                Outcome { pending: 0, at_stake: 0, pin: Some(Pin::Undo), last: Kept::Flushed, at };
            let outcome = state.outcomes.entry(version.hash).or_insert(flushed);
            *outcome = if outcome.pending == 0 { flushed } else { *outcome };
        }
        outcomes
    }

    /// Whether a restore has just pinned these bytes, so that they need not be written again.
    pub fn is_pinned(&self, hash: Hash) -> bool {
        let state = self.state.lock();
        let outcome = state.outcomes.get(&hash).filter(|it| it.at.elapsed() < OUTCOME_LIFE);
        outcome
            .is_some_and(|it| (it.pending, it.pin, it.last) == (0, Some(Pin::Undo), Kept::Flushed))
    }

    /// The bytes with this hash. A text that is still queued is found only by its `path`.
    pub fn get(&self, path: &RelPath, hash: Hash) -> std::io::Result<Option<Bytes>> {
        let state = self.state.lock();
        let texts = state.edits.iter().rev().filter_map(Edit::text).filter(|it| it.0 == path);
        let versions = state.deposits.iter().filter(|(version, _)| version.hash == hash);
        let queued: Vec<_> = (versions.map(|(version, body)| (version.size, body.clone())))
            .chain(texts.map(|(_, text)| (text.len() as u64, Body::Bytes(text.clone()))))
            .collect();
        drop(state);
        let mut queued = queued.into_iter().filter_map(|(size, body)| body.read(0..size).ok());
        queued
            .find(|bytes| Hash::of(bytes) == hash)
            .map_or_else(|| self.store.get(hash), |it| Ok(Some(it)))
    }

    /// Returns once all that was queued has been written, or has failed.
    pub fn wait(&self) {
        let mut state = self.state.lock();
        let batch = state.taken + 1;
        state.awaited = batch;
        self.changed.notify_all();
        self.changed
            .wait_while(&mut state, |it| it.bytes > 0 && it.written < batch && !it.is_closed);
    }

    /// Has [`Self::run`] write what is queued, and return.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// The thread's work. It tells `warn` what could not be written.
    pub fn run(&self, warn: impl Fn(String)) {
        let mut uncommitted_since: Option<Instant> = None;
        loop {
            let mut state = self.state.lock();
            let is_idle = |it: &mut State| it.bytes == 0 && !it.is_closed;
            // An empty batch then forgets the outcomes of bulk work.
            let rest = if state.outcomes.is_empty() { Duration::MAX } else { OUTCOME_LIFE };
            self.changed.wait_while_for(
                &mut state,
                |it| is_idle(it) && uncommitted_since.is_none(),
                rest,
            );
            let may_gather =
                |it: &mut State| it.bytes < BATCH_BYTES && it.awaited <= it.taken && !it.is_closed;
            self.changed.wait_while_for(&mut state, may_gather, GATHER);
            let (edits, deposits, bytes) =
                (state.edits.clone(), state.deposits.clone(), state.bytes);
            let is_last = state.is_closed;
            state.taken += 1;
            drop(state);

            let outcomes = self.write(&edits, &deposits, &warn);
            uncommitted_since = uncommitted_since.or((!edits.is_empty()).then(Instant::now));
            let is_due =
                |since: &mut Instant| is_last || edits.is_empty() || since.elapsed() > COMMIT_GAP;
            if let Some(Err(error)) = uncommitted_since.take_if(is_due).map(|_| self.store.commit())
            {
                warn(error.to_string());
            }
            self.state.lock().finish((edits.len(), bytes), outcomes);
            self.changed.notify_all();
            if is_last {
                return self.store.close();
            }
        }
    }

    /// Modes go first, for the versions to take them, and denials last, to cover those versions.
    fn write(&self, edits: &[Edit], deposits: &[Deposit], warn: impl Fn(String)) -> Vec<Kept> {
        let (denials, others): (Vec<_>, Vec<_>) =
            edits.iter().cloned().partition(|edit| matches!(edit, Edit::Denied(_)));
        let edited = self.store.edit(&others);
        let outcomes = self.store.keep(deposits).into_iter().zip(deposits);
        let outcomes = outcomes.map(|(outcome, (version, _))| {
            if let Err(NotKept::Failed(cause)) = &outcome {
                warn(cause.clone());
            }
            match outcome {
                Ok(()) => Kept::Flushed,
                // Sync never waits for the history.
                Err(NotKept::NoRoom | NotKept::Failed(_)) if version.pin == Pin::History => {
                    Kept::NoRoom
                }
                Err(_) => Kept::Missing,
            }
        });
        let outcomes = outcomes.collect();
        if let Err(error) = edited.and(self.store.edit(&denials)) {
            warn(error.to_string());
        }
        outcomes
    }
}

impl State {
    fn finish(&mut self, (edits, bytes): (usize, u64), outcomes: Vec<Kept>) {
        let now = Instant::now();
        self.edits.drain(..edits);
        self.bytes -= bytes;
        self.written = self.taken;
        for ((version, _), last) in self.deposits.drain(..outcomes.len()).zip(outcomes) {
            if let Some(outcome) = self.outcomes.get_mut(&version.hash) {
                self.waivers += if last == Kept::Flushed { 0 } else { outcome.at_stake };
                *outcome = Outcome {
                    pending: outcome.pending - 1,
                    at_stake: 0,
                    last,
                    at: now,
                    ..*outcome
                };
            }
        }
        self.outcomes.retain(|_, it| it.pending > 0 || now < it.at + OUTCOME_LIFE);
        self.outcomes.shrink_to(4 * self.outcomes.len());
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use jiff::Timestamp;
    use relayfile_state::store::{DIR_NAME, Version};

    use super::*;

    fn deposit(text: &'static str, pin: Pin) -> Deposit {
        let (path, hash, size) = (RelPath::new("a").unwrap(), Hash::of(text), text.len() as u64);
        let version =
            Version { path, hash, size, is_link: false, mode: None, time: Timestamp::now(), pin };
        (version, Body::Bytes(text.into()))
    }

    fn outcomes<const N: usize>(queue: &Queue, deposits: [Deposit; N]) -> [Kept; N] {
        let hashes = deposits.each_ref().map(|(version, _)| version.hash);
        deposits.into_iter().for_each(|deposit| queue.keep(deposit));
        queue.wait();
        hashes.map(|hash| queue.kept(hash))
    }

    #[test]
    fn what_is_queued_can_be_read_and_is_not_called_flushed() {
        let (folder, path) = (tempfile::tempdir().unwrap(), RelPath::new("a").unwrap());
        let queue = Queue::new(Store::new(folder.path(), 1 << 20));
        queue.edit(Edit::Base { path: path.clone(), text: Some("base".into()), is_apart: false });
        queue.keep(deposit("version", Pin::History));
        assert_eq!(
            ["version", "other"].map(|it| queue.kept(Hash::of(it))),
            [Kept::Pending, Kept::Missing]
        );
        let has = |text: &str| queue.get(&path, Hash::of(text)).unwrap().is_some();
        assert_eq!(["base", "version", "other"].map(has), [true, true, false]);
        queue.close();
        queue.run(|cause| panic!("{cause}"));
        let store = Store::new(folder.path(), 1 << 20);
        assert!(["base", "version"].iter().all(|it| store.get(Hash::of(it)).unwrap().is_some()));
    }

    #[test]
    fn a_store_that_cannot_be_written_waives_history_and_never_a_pin() {
        let folder = tempfile::tempdir().unwrap();
        let (queue, obstacle) =
            (Queue::new(Store::new(folder.path(), 1 << 20)), folder.path().join(DIR_NAME));
        fs::write(&obstacle, "").unwrap();
        let found = thread::scope(|scope| {
            scope.spawn(|| queue.run(drop));
            let deposits = || {
                [
                    deposit("old", Pin::History),
                    deposit("only", Pin::Copy),
                    deposit("only", Pin::History),
                ]
            };
            let failing = outcomes(&queue, deposits());
            fs::remove_file(&obstacle).unwrap();
            let mended = outcomes(&queue, deposits());
            queue.close();
            (failing, mended)
        });
        assert_eq!(found, ([Kept::NoRoom, Kept::Missing, Kept::Missing], [Kept::Flushed; 3]));
    }
}
