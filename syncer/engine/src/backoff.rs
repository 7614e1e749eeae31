//! How long to wait before trying again.

use std::time::{Duration, Instant};

const FIRST: Duration = Duration::from_millis(100);
pub const LONGEST: Duration = Duration::from_secs(10);

/// Consecutive failures of one thing, and when its next try is due.
#[derive(Debug, Clone, Copy, Default)]
pub struct Backoff {
    failures: u32,
    until: Option<Instant>,
}

impl Backoff {
    /// Doubles the wait, with jitter, and returns its end.
    pub fn fail(&mut self, now: Instant, rng: &mut fastrand::Rng) -> Instant {
        let wait = FIRST.saturating_mul(1 << self.failures.min(10)).min(LONGEST);
        self.failures = self.failures.saturating_add(1);
        *self.until.insert(now + wait.mul_f64(0.5 + rng.f64() / 2.0))
    }

    /// Makes the next try due at `until`, or at once, without forgetting the failures.
    pub fn reschedule(&mut self, until: Option<Instant>) {
        self.until = until;
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// When the wait ends, if it has not.
    pub fn pending(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| *until > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_the_cap_and_no_further() {
        let (now, mut rng, mut backoff) =
            (Instant::now(), fastrand::Rng::with_seed(1), Backoff::default());
        let waits: Vec<_> = (0..50).map(|_| backoff.fail(now, &mut rng) - now).collect();
        assert!(waits[0] <= FIRST && waits[49] >= LONGEST / 2);
        assert!(waits.iter().all(|wait| *wait <= LONGEST));
    }
}
