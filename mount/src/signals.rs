//! What signals mean: TERM and INT ask for a stop, and neither HUP nor USR1 ever kills.

use std::time::{Duration, Instant};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

use crate::exit::{Fault, Result};

/// The wish that the process end, which any part of it can make or await.
#[derive(Clone)]
pub struct Stop(watch::Sender<bool>);

impl Stop {
    pub fn on_signals() -> Result<Self> {
        Self::on_signals_after(Duration::ZERO)
    }

    /// Passes over the signals that come within `deaf_for`.
    pub fn on_signals_after(deaf_for: Duration) -> Result<Self> {
        let hears_from = Instant::now() + deaf_for;
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        // A handler stays for the life of the process, with or without a listener.
        drop((listen(SignalKind::hangup())?, flush_requests()?));
        let stop = Self::manual();
        let signalled = stop.clone();
        tokio::spawn(async move {
            while !signalled.is_requested() {
                tokio::select! {
                    Some(()) = terminate.recv() => {}
                    Some(()) = interrupt.recv() => {}
                    else => return,
                }
                if Instant::now() >= hears_from {
                    signalled.request();
                }
            }
        });
        Ok(stop)
    }

    /// One that no signal makes.
    pub fn manual() -> Self {
        Self(watch::Sender::new(false))
    }

    pub fn request(&self) {
        self.0.send_replace(true);
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn requested(&self) {
        // The only error is that no sender is left, and this is one.
        self.0.subscribe().wait_for(|requested| *requested).await.ok();
    }

    /// Runs `work`, unless a stop cuts it short.
    pub async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.requested() => None,
        }
    }
}

/// SIGUSR1, by which upstream's `--notify-flush` asks a daemon to sync.
pub fn flush_requests() -> Result<Signal> {
    listen(SignalKind::user_defined1())
}

fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Fault::failed(format!("cannot handle signals: {error}")))
}
