//! `--notify-flush` beside upstream's daemon, which is asked by a signal and answers in a file.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use relayfile_syncer::request::{Outcome, Verdict};
use tokio::time::{sleep, timeout};

use crate::{
    exit::{Fault, Result},
    lease::{Ack, Lease},
    link::RETRY_EVERY,
    off_runtime, owner,
    settings::Settings,
};

/// Has upstream's daemon sync once. Nothing, if no such daemon has the directory.
pub async fn notify(root: &Settings) -> Result<Option<Outcome>> {
    // While we hold our own lock, whoever holds the lease is upstream's.
    let (Some(_ownership), Some(lease)) =
        (owner::claim(&root.dir, root.config.permissions).await?, Lease::of(root))
    else {
        return Ok(None);
    };
    let (Some(pid), before) = look(&lease).await else { return Ok(None) };
    kill(pid, Signal::SIGUSR1).map_err(|error| {
        Fault::failed(format!("cannot signal the daemon, process {pid}: {error}"))
    })?;
    // Upstream's allowance: a cycle that is under way, and then the one that was asked for.
    let limit = 2 * root.service.timeout;
    let ack = timeout(limit, next_ack(&lease, before.seq)).await.map_err(|_| {
        Fault::unfinished(format!(
            "the daemon, process {pid}, did not answer; see its log, or raise --timeout"
        ))
    })??;
    if !ack.ok {
        return Err(Fault::unfinished(format!("the daemon failed: {}", ack.error)));
    }
    Ok(Some(Outcome::new(Verdict::Done, "the daemon synced".into())))
}

async fn next_ack(lease: &Lease, after: u64) -> Result<Ack> {
    loop {
        let (holder, ack) = look(lease).await;
        if ack.seq > after {
            return Ok(ack);
        }
        if holder.is_none() {
            return Err(Fault::unfinished("the daemon exited before it had synced; use --once"));
        }
        sleep(RETRY_EVERY).await;
    }
}

/// The holder is read first, so that a daemon which answers and then exits is heard.
async fn look(lease: &Lease) -> (Option<Pid>, Ack) {
    let lease = lease.clone();
    off_runtime(move || (lease.holder(), lease.last_ack())).await
}
