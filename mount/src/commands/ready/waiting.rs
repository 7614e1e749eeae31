//! The patience of `ready --wait`: what it says meanwhile, and when a refusal ends it.

use std::time::{Duration, Instant};

use relayfile_syncer::request::{Outcome, Verdict};

/// A sound start is over by then, and needs no word.
const FIRST_WORD: Duration = Duration::from_secs(2);
const WORD_GAP: Duration = Duration::from_secs(10);
/// Long enough for a launcher to replace an expired token.
const REFUSAL_LIMIT: Duration = Duration::from_secs(15);

pub struct Waiting {
    began: Instant,
    /// These two count from `began`.
    next_word: Duration,
    refused_since: Option<Duration>,
}

impl Waiting {
    pub fn begin() -> Self {
        Self { began: Instant::now(), next_word: FIRST_WORD, refused_since: None }
    }

    pub fn waited(&self) -> Duration {
        self.began.elapsed()
    }

    /// Whether these outcomes of one try are worth another.
    pub fn goes_on<'a>(&mut self, outcomes: impl Iterator<Item = &'a Outcome>) -> bool {
        let Some(gravest) = outcomes.max_by_key(|outcome| outcome.verdict) else { return false };
        let now = self.waited();
        let goes_on = self.tolerates(gravest.verdict, now);
        if goes_on && now >= self.next_word {
            tracing::warn!("still waiting: {}", gravest.message);
            self.next_word = now + WORD_GAP;
        }
        goes_on
    }

    fn tolerates(&mut self, verdict: Verdict, now: Duration) -> bool {
        if verdict == Verdict::Denied {
            return now < *self.refused_since.get_or_insert(now) + REFUSAL_LIMIT;
        }
        self.refused_since = None;
        verdict == Verdict::Unfinished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_refusal_ends_the_wait() {
        use Verdict::{Denied, Unfinished};
        let mut waiting = Waiting::begin();
        let tries = [(Denied, 0), (Denied, 14), (Unfinished, 15), (Denied, 16), (Denied, 31)];
        let goes_on =
            tries.map(|(verdict, at)| waiting.tolerates(verdict, Duration::from_secs(at)));
        assert_eq!(goes_on, [true, true, true, true, false]);
    }
}
