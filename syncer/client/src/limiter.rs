//! Decides when a request may start: how many are in flight, who is next, and any pause.
//!
//! The limit rises by one for each full round of successes and halves on a 429.

use std::{collections::BTreeSet, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

/// The hosted service admits nine ordinary requests a workspace.
const FIRST_LIMIT: usize = 8;
/// A refusal costs seconds, so a limit that met one is tried again only after this many rounds.
const ROUNDS_BEFORE_RETRIAL: usize = 32;
/// A pause is lengthened by a random quarter, up to this, so that mounts do not return together.
const MAX_JITTER: Duration = Duration::from_secs(2);

pub struct Limiter {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    ceiling: usize,
    limit: usize,
    in_flight: usize,
    /// Since the limit last changed.
    successes: usize,
    /// The limit at the last 429.
    refused_at: usize,
    /// A request that began before the last halving says nothing of the present limit, so the
    /// refusals of one burst cause only one.
    halvings: u64,
    paused_until: Instant,
    queue: BTreeSet<Place>,
    arrivals: u64,
}

/// Sorts in the order of service.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    patient: bool,
    arrival: u64,
}

impl Limiter {
    pub fn new(ceiling: usize) -> Self {
        let ceiling = ceiling.max(1);
        let state = State {
            ceiling,
            limit: ceiling.min(FIRST_LIMIT),
            in_flight: 0,
            successes: 0,
            refused_at: usize::MAX,
            halvings: 0,
            paused_until: Instant::now(),
            queue: BTreeSet::new(),
            arrivals: 0,
        };
        Self { state: Mutex::new(state), changed: Notify::new() }
    }

    pub async fn acquire(&self, urgent: bool) -> Permit<'_> {
        let waiter = Waiter { limiter: self, place: self.state.lock().enqueue(urgent) };
        loop {
            let changed = self.changed.notified();
            let paused_until = self.state.lock().paused_until;
            if Instant::now() < paused_until {
                tokio::time::sleep_until(paused_until).await;
            } else if let Some(permit) = waiter.try_start() {
                return permit;
            } else {
                changed.await;
            }
        }
    }

    /// Holds back every request for at least `pause`.
    pub fn pause(&self, pause: Duration) {
        let now = Instant::now();
        let mut state = self.state.lock();
        if now + pause > state.paused_until {
            state.paused_until = now + pause + (pause / 4).min(MAX_JITTER).mul_f64(fastrand::f64());
        }
    }
}

impl State {
    fn enqueue(&mut self, urgent: bool) -> Place {
        self.arrivals += 1;
        let place = Place { patient: !urgent, arrival: self.arrivals };
        self.queue.insert(place);
        place
    }

    fn admits(&self, place: Place) -> bool {
        // Long downloads may fill a lowered limit, and an urgent call must not wait for their end.
        let spare = usize::from(!place.patient && self.limit < self.ceiling.min(FIRST_LIMIT));
        self.queue.first() == Some(&place) && self.in_flight < self.limit + spare
    }
}

/// Leaves the queue when dropped, whether served or cancelled.
struct Waiter<'a> {
    limiter: &'a Limiter,
    place: Place,
}

impl<'a> Waiter<'a> {
    fn try_start(&self) -> Option<Permit<'a>> {
        let mut state = self.limiter.state.lock();
        state.admits(self.place).then(|| {
            state.in_flight += 1;
            Permit { limiter: self.limiter, halvings: state.halvings }
        })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().queue.remove(&self.place);
        self.limiter.changed.notify_waiters();
    }
}

pub struct Permit<'a> {
    limiter: &'a Limiter,
    halvings: u64,
}

impl Permit<'_> {
    pub fn succeeded(&self) {
        let mut state = self.limiter.state.lock();
        // Past the first limit, only a limit that is in use has been shown to work.
        let untested = state.limit >= FIRST_LIMIT && state.in_flight < state.limit;
        if self.halvings != state.halvings || state.limit == state.ceiling || untested {
            return;
        }
        state.successes += 1;
        let rounds = if state.limit + 1 == state.refused_at { ROUNDS_BEFORE_RETRIAL } else { 1 };
        if state.successes >= state.limit * rounds {
            state.limit += 1;
            state.successes = 0;
            self.limiter.changed.notify_waiters();
        }
    }

    pub fn throttled(&self) {
        let mut state = self.limiter.state.lock();
        if self.halvings == state.halvings {
            state.halvings += 1;
            state.successes = 0;
            state.refused_at = state.limit;
            state.limit = (state.limit / 2).max(1);
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().in_flight -= 1;
        self.limiter.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    fn fill(limiter: &Limiter) -> Vec<Permit<'_>> {
        std::iter::from_fn(|| limiter.acquire(false).now_or_never()).collect()
    }

    #[tokio::test]
    async fn the_limit_grows_to_the_ceiling_halves_once_a_burst_and_recovers() {
        let limiter = Limiter::new(12);
        let succeed =
            |rounds| (0..rounds).for_each(|_| fill(&limiter).iter().for_each(Permit::succeeded));
        assert_eq!(fill(&limiter).len(), 8);
        succeed(10);
        assert_eq!(fill(&limiter).len(), 12);
        fill(&limiter).iter().for_each(Permit::throttled);
        assert_eq!(fill(&limiter).len(), 6);
        succeed(10);
        assert_eq!(fill(&limiter).len(), 11);
        succeed(ROUNDS_BEFORE_RETRIAL);
        assert_eq!(fill(&limiter).len(), 12);
    }

    #[tokio::test]
    async fn an_urgent_call_overtakes_and_a_cancelled_one_blocks_nobody() {
        let limiter = Limiter::new(1);
        let running = fill(&limiter);
        assert!(limiter.acquire(true).now_or_never().is_none());
        let (mut patient, mut urgent) = (pin!(limiter.acquire(false)), pin!(limiter.acquire(true)));
        assert!((&mut patient).now_or_never().is_none() && (&mut urgent).now_or_never().is_none());
        drop(running);
        assert!((&mut patient).now_or_never().is_none());
        assert!(urgent.now_or_never().is_some());
        assert!(patient.now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_pause_holds_back_even_urgent_calls() {
        let (limiter, start, pause) = (Limiter::new(8), Instant::now(), Duration::from_millis(30));
        limiter.pause(pause);
        limiter.acquire(true).await;
        assert!(start.elapsed() >= pause);
    }
}
