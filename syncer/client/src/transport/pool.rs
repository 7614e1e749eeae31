//! The connections to the service, and how they are replaced when they all fall silent.
//!
//! A resume from a snapshot, or a gateway that forgets its table, leaves connections that take
//! bytes and never answer. A slow service looks the same, and must not be sent its work twice. So
//! the pool keeps a *witness*: an old connection that always gets a quick answer. One is kept for
//! `/health`, and the event socket is another. The pool is given up only when a new connection is
//! answered while a witness is not.

use std::{sync::Arc, time::Duration};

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
}

pub struct Pool {
    pub ordinary: Client,
    pub witness: Client,
    /// When the witness last answered; nothing, while it is being asked.
    heard_at: Mutex<Option<Instant>>,
    /// Each open socket holds a clone.
    sockets: Arc<()>,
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
        let pools = Arc::new(Self { dialer, health, current: Mutex::new(None) });
        pools.line().map(|_| pools)
    }

    pub fn line(self: &Arc<Self>) -> Result<Line, String> {
        let mut current = self.current.lock();
        let pool = match &*current {
            Some(pool) => pool.clone(),
            None => current.insert(self.pool(self.witness()?)?).clone(),
        };
        Ok(Line { pools: self.clone(), pool })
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
            silent: watch::Sender::new(false),
        }))
    }

    /// Any status will do.
    async fn is_answered(&self, client: &Client) -> bool {
        let Ok(mut answer) = client.get(self.health.clone()).send().await else { return false };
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
        loop {
            self.ask_witness(PATIENCE);
            if timeout(ASK_EVERY, self.given_up()).await.is_ok() {
                return;
            }
        }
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
        loop {
            let began = Instant::now();
            if let Ok(client) = self.pools.witness()
                && timeout(ASK_EVERY, self.pools.is_answered(&client)).await == Ok(true)
            {
                sleep(began.elapsed().max(PATIENCE)).await;
                return client;
            }
            sleep_until(began + ASK_EVERY).await;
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
                _ = line.pools.is_answered(&line.pool.witness) => {}
                () = line.outrun() => {}
                () = sleep(ASK_LIMIT) => line.retire(),
            }
            *line.pool.heard_at.lock() = Some(Instant::now());
        });
    }
}
