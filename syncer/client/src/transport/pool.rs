//! The connections to the service, and how they are replaced when they all fall silent.
//!
//! A resume from a snapshot, or a gateway that forgets its table, leaves connections that take
//! bytes and never answer. A slow service looks the same, and must not be sent its work twice. So
//! the pool keeps a *witness*: an old connection that always gets a quick answer. One is kept for
//! `/health`, and the event socket is another. The pool is given up only when a new connection is
//! answered while a witness is not. A witness that is lost vouches for nothing, however well its
//! successor does: whatever cut it off may have left the other connections dead.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::http::Dialer;

/// A wait this long is worth a question, and the witness gets as long again after each step.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often a request that is still waiting has the witness asked, and a new connection is tried.
const ASK_EVERY: Duration = Duration::from_secs(2);
/// A question that neither side has answered by then is dropped.
const ASK_LIMIT: Duration = Duration::from_secs(60);
/// With nothing heard for this long, on old connections or new ones, the link is called silent.
const SILENCE: Duration = Duration::from_secs(4);
/// Longer than the gap between polls.
const IDLE_LIMIT: Duration = Duration::from_secs(40);
/// The witness is used this often while the others are, so that it outlives them. The sum is below
/// the 60 s after which common proxies drop an idle connection without a word.
const REFRESH_EVERY: Duration = Duration::from_secs(15);
/// An answer to `/health` is read up to here, so that its connection can be used again.
const MAX_HEALTH_BYTES: usize = 64 << 10;

/// Hands out the current pool.
pub struct Pools {
    dialer: Dialer,
    health: Url,
    current: Mutex<Option<Arc<Pool>>>,
    /// When anything last came from the service.
    answered_at: Mutex<Instant>,
    /// When the link was found silent, for as long as it stays so.
    pub silent_at: watch::Sender<Option<Timestamp>>,
}

pub struct Pool {
    pub ordinary: Client,
    pub witness: Client,
    /// When the witness last answered; nothing, while it is being asked.
    heard_at: Mutex<Option<Instant>>,
    /// Each open socket holds a clone.
    sockets: Arc<()>,
    has_lost_witness: AtomicBool,
    silent: watch::Sender<bool>,
}

/// One user's hold on the pool that was current when it began.
#[derive(Clone)]
pub struct Line {
    pools: Arc<Pools>,
    pub pool: Arc<Pool>,
}

impl Pools {
    pub fn new(dialer: Dialer, health: Url) -> Result<Arc<Self>, String> {
        let (current, silent_at) = Default::default();
        let pools = Self { dialer, health, current, answered_at: Instant::now().into(), silent_at };
        *pools.current.lock() = Some(pools.pool(pools.witness()?)?);
        Ok(Arc::new(pools))
    }

    pub fn line(self: &Arc<Self>) -> Result<Line, String> {
        let mut current = self.current.lock();
        if let Some(pool) = current.clone() {
            return Ok(Line { pools: self.clone(), pool });
        }
        let pool = current.insert(self.pool(self.witness()?)?).clone();
        let line = Line { pools: self.clone(), pool };
        // A witness must be as old as the connections that it speaks for.
        line.ask_witness(Duration::ZERO);
        Ok(line)
    }

    fn note_answer(&self) {
        *self.answered_at.lock() = Instant::now();
        self.silent_at.send_if_modified(|at| at.take().is_some());
    }

    fn witness(&self) -> Result<Client, String> {
        self.dialer.client(IDLE_LIMIT + REFRESH_EVERY)
    }

    fn pool(&self, witness: Client) -> Result<Arc<Pool>, String> {
        Ok(Arc::new(Pool {
            ordinary: self.dialer.client(IDLE_LIMIT)?,
            witness,
            heard_at: Mutex::new(Some(Instant::now())),
            sockets: Arc::default(),
            has_lost_witness: false.into(),
            silent: watch::Sender::new(false),
        }))
    }

    /// Any status will do.
    async fn is_answered(&self, client: &Client) -> bool {
        let Ok(mut answer) = client.get(self.health.clone()).send().await else { return false };
        self.note_answer();
        let mut read = 0;
        while read <= MAX_HEALTH_BYTES
            && let Ok(Some(chunk)) = answer.chunk().await
        {
            read += chunk.len();
        }
        true
    }
}

impl Line {
    /// Call before each request.
    pub fn keep_witness(&self) {
        // With a socket open, an idle mount need not pay for this.
        if Arc::strong_count(&self.pool.sockets) == 1 {
            self.ask_witness(REFRESH_EVERY);
        }
    }

    pub fn note_answer(&self) {
        self.pools.note_answer();
    }

    /// For a connection that will not return to the pool, and so should not be taken from it.
    pub fn single_use(&self) -> Result<Client, String> {
        self.pools.dialer.client(Duration::ZERO)
    }

    /// While the result is kept, its holder is a witness, and must await [`Self::outrun`].
    pub fn stand_witness(&self) -> Arc<()> {
        self.pool.sockets.clone()
    }

    /// To be raced against one wait for the service. Ends if that wait is in vain.
    pub async fn fallen_silent(&self) {
        sleep(PATIENCE).await;
        while !self.pool.has_lost_witness.load(Relaxed) {
            self.ask_witness(PATIENCE);
            if timeout(ASK_EVERY, self.given_up()).await.is_ok() {
                return;
            }
        }
        self.outrun().await;
    }

    /// To be raced against the witness's answer. If it wins, the pool has been given up.
    pub async fn outrun(&self) {
        sleep(PATIENCE).await;
        let successor = tokio::select! {
            () = self.given_up() => return,
            successor = self.new_witness() => successor,
        };
        self.replace(self.pools.pool(successor).ok());
        if !self.pool.silent.send_replace(true) {
            tracing::info!("the connections to the service fell silent; using new ones");
        }
    }

    /// After a timeout: later requests take new connections, and those under way keep theirs.
    pub fn retire(&self) {
        self.replace(None);
    }

    /// A witness has gone unanswered for too long.
    pub fn lose_witness(&self) {
        self.pool.has_lost_witness.store(true, Relaxed);
        self.retire();
    }

    fn replace(&self, successor: Option<Arc<Pool>>) {
        let mut current = self.pools.current.lock();
        if current.as_ref().is_some_and(|pool| Arc::ptr_eq(pool, &self.pool)) {
            *current = successor;
        }
    }

    async fn given_up(&self) {
        self.pool.silent.subscribe().wait_for(|silent| *silent).await.ok();
    }

    /// Returns well after a new connection has been answered. The network may take a while to come back.
    async fn new_witness(&self) -> Client {
        let first = Instant::now();
        loop {
            let began = Instant::now();
            if let Ok(client) = self.pools.witness()
                && timeout(ASK_EVERY, self.pools.is_answered(&client)).await == Ok(true)
            {
                sleep(began.elapsed().max(PATIENCE)).await;
                return client;
            }
            sleep_until(began + ASK_EVERY).await;
            if first.max(*self.pools.answered_at.lock()).elapsed() >= SILENCE {
                let silent_at = &self.pools.silent_at;
                silent_at
                    .send_if_modified(|at| at.is_none() && at.replace(Timestamp::now()).is_none());
            }
        }
    }

    /// Does nothing if it has answered within `fresh_for`. The question outlives the request that prompted it.
    fn ask_witness(&self, fresh_for: Duration) {
        if self.pool.heard_at.lock().take_if(|at| at.elapsed() >= fresh_for).is_none() {
            return;
        }
        let line = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                is_answered = line.pools.is_answered(&line.pool.witness) => match is_answered {
                    true if line.pool.has_lost_witness.load(Relaxed) => line.retire(),
                    true => {}
                    // Not retired yet: each request in an outage would then make a pool.
                    false => line.pool.has_lost_witness.store(true, Relaxed),
                },
                () = line.outrun() => {}
                () = sleep(ASK_LIMIT) => line.lose_witness(),
            }
            *line.pool.heard_at.lock() = Some(Instant::now());
        });
    }
}
