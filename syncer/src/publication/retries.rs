//! Waiting out a rate limit or a passing fault, so that a publication goes on where it was.

use std::time::Duration;

use parking_lot::Mutex;
use relayfile_state::Hash;
use tokio::time::{Instant, sleep_until};

use crate::{
    engine::backoff::Backoff,
    remote::{Call, Failure, FailureKind, Fetched, Reply, Stored},
    request::Patience,
};

/// For a caller who set no limit. Its writes keep their paths from the engine, so there must be one.
const LONGEST_STALL: Duration = Duration::from_secs(120);

/// The patience of one publication, which all its calls share.
pub struct Retries {
    patience: Patience,
    began: Instant,
    advanced: Mutex<Instant>,
}

impl Retries {
    pub fn new(patience: Patience) -> Self {
        Self { patience, began: Instant::now(), advanced: Mutex::new(Instant::now()) }
    }

    /// What remains of the patience.
    pub fn left(&self) -> Patience {
        self.patience.after(self.began.elapsed())
    }

    /// Returns whether the call is to be made again now.
    async fn wait_out(&self, failure: &Failure, backoff: &mut Backoff) -> bool {
        let now = Instant::now();
        let due = Instant::from(backoff.fail(now.into(), &mut fastrand::Rng::new()));
        let due = due.max(now + failure.retry_after.unwrap_or_default());
        let goes_on = failure.is_transient()
            && match self.patience {
                Patience { total: Some(total), .. } => due - self.began < total,
                Patience { idle, .. } => {
                    due - *self.advanced.lock() < idle.unwrap_or(LONGEST_STALL)
                }
            };
        if goes_on {
            sleep_until(due).await;
        }
        goes_on
    }

    /// Repeats `attempt` while its failure may pass. A refusal that follows an unanswered try could be of
    /// what that try did, so the first failure is told in its place, unless it `is_sure`.
    pub async fn repeat<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        attempt: impl Fn() -> F,
        is_sure: impl Fn(&Failure) -> bool,
    ) -> Result<T, Failure> {
        let (mut backoff, mut doubt) = (Backoff::default(), None);
        loop {
            match attempt().await {
                Ok(done) => {
                    *self.advanced.lock() = Instant::now();
                    return Ok(done);
                }
                Err(failure) if self.wait_out(&failure, &mut backoff).await => {
                    doubt = Some(failure)
                }
                Err(failure) => {
                    return Err(doubt.filter(|_| !is_sure(&failure)).unwrap_or(failure));
                }
            }
        }
    }

    /// Makes a write or a delete, and sends again, under the same identities, those of its files that
    /// met a passing fault.
    pub async fn write<F: Future<Output = Result<Reply, Failure>>>(
        &self,
        call: Call,
        perform: impl Fn(Call) -> F,
    ) -> Vec<Result<Stored, Failure>> {
        let wanted: Vec<_> = match &call {
            Call::Write(uploads) => {
                uploads.iter().map(|it| (it.path.clone(), Some(it.hash))).collect()
            }
            Call::Delete { path, .. } => vec![(path.clone(), None)],
            _ => Vec::new(),
        };
        let mut outcomes = vec![Err(Failure::mismatched()); wanted.len()];
        let (mut backoff, mut open) = (Backoff::default(), Vec::from_iter(0..wanted.len()));
        loop {
            let part = match &call {
                Call::Write(uploads) => {
                    Call::Write(open.iter().map(|at| uploads[*at].clone()).collect())
                }
                other => other.clone(),
            };
            let replies = match perform(part).await {
                Ok(Reply::Written(replies)) if replies.len() == open.len() => replies,
                other => vec![Err(other.err().unwrap_or_else(Failure::mismatched)); open.len()],
            };
            let mut setback = None;
            for (at, reply) in std::mem::take(&mut open).into_iter().zip(replies) {
                match reply {
                    Err(failure) if failure.is_transient() => {
                        outcomes[at] = Err(setback.insert(failure).clone());
                        open.push(at);
                    }
                    // The try before may have been applied, and be what this one is refused for. Unless
                    // the file shows that it was, that try's failure stands, and with it the doubt.
                    Err(_) if backoff.failures() > 0 => {
                        if self.shows(&wanted[at], &perform).await {
                            outcomes[at] = Ok(Stored::default());
                        }
                    }
                    reply => {
                        *self.advanced.lock() = Instant::now();
                        outcomes[at] = reply;
                    }
                }
            }
            match setback {
                Some(failure) if self.wait_out(&failure, &mut backoff).await => {}
                _ => return outcomes,
            }
        }
    }

    pub async fn read<F: Future<Output = Result<Reply, Failure>>>(
        &self,
        path: &str,
        perform: impl Fn(Call) -> F,
    ) -> Result<Fetched, Failure> {
        let read = || async { perform(Call::Read { path: path.into() }).await?.into_file()? };
        self.repeat(read, |_| true).await
    }

    /// Whether the path has the bytes with this hash, or with none is absent.
    async fn shows<F: Future<Output = Result<Reply, Failure>>>(
        &self,
        (path, hash): &(String, Option<Hash>),
        perform: impl Fn(Call) -> F,
    ) -> bool {
        match self.read(path, perform).await {
            Ok(file) => hash.is_some() && file.version.hash == *hash,
            Err(failure) => hash.is_none() && failure.kind == FailureKind::NotFound,
        }
    }
}
