//! The modes that launchers run and wait for: `--once`, the flushes and the seal.

use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use relayfile_syncer::request::{Goal, Outcome, Patience, Verdict};
use tokio::time::{Instant, sleep};

use crate::{
    args::{Direction, Flags, OneShot},
    control::{Expectation, Request, SealTerms},
    disk,
    exit::{Exit, Fault, Result, outcome},
    lease::Lease,
    link::{Link, RETRY_EVERY},
    output,
    owner::{self, Role},
    progress::{Board, Slot},
    settings::{self, Settings},
    signals::Stop,
};

const SEAL_TTL: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(300);

pub async fn run(mode: OneShot, flags: &Flags, stop: &Stop) -> Result<Exit> {
    let roots = Settings::from_flags(flags)?;
    let only_pushes = matches!(mode, OneShot::PushLocal | OneShot::FlushOutbox);
    if only_pushes && flags.sync.sync_mode == Direction::PullOnly {
        return Err(Fault::failed(
            "nothing is uploaded with --sync-mode pull-only; use --once, or another mode",
        ));
    }
    if mode == OneShot::Seal && roots.len() > 1 {
        return Err(Fault::failed(
            "--checkpoint-and-seal seals one root; pass a single --remote-path",
        ));
    }
    owner::stake_out(&roots).await;
    let board = Board::shown(settings::state_file(flags)?);
    let roots: Vec<_> = roots.into_iter().map(|root| (root, board.slot())).collect();
    let several = roots.len() > 1;
    let ends = join_all(roots.into_iter().map(async |(root, slot)| {
        let name = root.config.root.clone();
        let mut outcome = run_root(mode, root, slot, flags, stop).await;
        if several {
            outcome.message += &format!(" (root {})", name.as_str());
        }
        output::log_trouble(&outcome);
        Exit::from(outcome.verdict)
    }));
    let exit = ends.await.into_iter().max().unwrap_or_default();
    match (exit, mode) {
        (Exit::Done, OneShot::PushLocal) => tracing::info!("local push + outbox flush completed"),
        (Exit::Done, OneShot::FlushOutbox) => tracing::info!("outbox flush completed"),
        (Exit::Done, OneShot::NotifyFlush) => tracing::info!("flush acknowledged"),
        _ => {}
    }
    Ok(exit)
}

async fn run_root(
    mode: OneShot,
    root: Settings,
    slot: Slot,
    flags: &Flags,
    stop: &Stop,
) -> Outcome {
    let sync_mode = (mode == OneShot::Once).then_some(root.config.sync_mode);
    let expects = Expectation { sync_mode, ..Expectation::of(&root) };
    let link = Link::new(root.dir.clone(), Ok(root), Some(expects), Role::OneShot, slot.clone());
    let mut outcome = link
        .run(stop, async |link| work(mode, link, flags).await)
        .await
        .unwrap_or_else(Outcome::from);
    if mode == OneShot::Once
        && outcome.verdict == Verdict::Unfinished
        && slot.get().report.bootstrap.is_some()
    {
        outcome.message.insert_str(0, "initial bootstrap incomplete: ");
    }
    outcome
}

async fn work(mode: OneShot, link: &mut Link, flags: &Flags) -> Result<Outcome> {
    let patience = settings::patience(flags);
    let reconcile = Goal::Reconcile { full: flags.sync.full_reconcile };
    match mode {
        OneShot::Once => link.reach(reconcile, patience).await,
        OneShot::PushLocal | OneShot::FlushOutbox => {
            // Teardown has a deadline of its own, and an unfinished bootstrap is no reason to wait longer.
            let idle = settings::positive(flags.service.outbox_timeout).or(patience.idle);
            link.reach(
                Goal::Flush { strict: matches!(mode, OneShot::PushLocal) },
                Patience { idle, bootstrap_idle: idle, ..Patience::default() },
            )
            .await
        }
        OneShot::NotifyFlush => match notify_upstream(link.settings()?).await? {
            Some(outcome) => Ok(outcome),
            None => link.reach(reconcile, patience).await,
        },
        OneShot::Seal => seal(link, seal_terms(flags)?, reconcile, patience).await,
    }
}

/// If upstream's daemon has the directory, asks it to sync in its own way: a signal, and a file in reply.
async fn notify_upstream(root: &Settings) -> Result<Option<Outcome>> {
    let (Some(_ownership), Some(lease)) = (owner::claim(&root.dir).await?, Lease::of(root)) else {
        return Ok(None);
    };
    let look = async || {
        let lease = lease.clone();
        disk::blocking(move || (lease.holder(), lease.last_ack())).await
    };
    let (Some(pid), before) = look().await else { return Ok(None) };
    kill(pid, Signal::SIGUSR1).map_err(|error| {
        Fault::failed(format!("cannot signal the daemon, process {pid}: {error}"))
    })?;
    // Upstream's allowance: a cycle that is under way, and then the one that was asked for.
    let deadline = Instant::now() + 2 * root.service.timeout;
    while Instant::now() < deadline {
        match look().await {
            (_, ack) if ack.seq > before.seq && ack.ok => {
                return Ok(Some(outcome(Verdict::Done, "the daemon synced")));
            }
            (_, ack) if ack.seq > before.seq => {
                return Err(Fault::unfinished(format!("the daemon failed: {}", ack.error)));
            }
            (None, _) => {
                return Err(Fault::unfinished("the daemon exited before it had synced; run again"));
            }
            _ => sleep(RETRY_EVERY).await,
        }
    }
    Err(Fault::unfinished(format!(
        "the daemon, process {pid}, did not answer; see its log, or raise --timeout"
    )))
}

fn seal_terms(flags: &Flags) -> Result<SealTerms> {
    let modes = &flags.modes;
    let (Some(session), Some(generation @ 1..)) =
        (&modes.checkpoint_session, modes.checkpoint_generation)
    else {
        return Err(Fault::failed(
            "--checkpoint-and-seal needs --checkpoint-session, and a --checkpoint-generation above 0",
        ));
    };
    if !SEAL_TTL.contains(&modes.checkpoint_seal_ttl) {
        return Err(Fault::failed("--checkpoint-seal-ttl must be from 1s to 5m"));
    }
    Ok(SealTerms { session: session.trim().to_owned(), generation, ttl: modes.checkpoint_seal_ttl })
}

async fn seal(
    link: &mut Link,
    terms: SealTerms,
    reconcile: Goal,
    patience: Patience,
) -> Result<Outcome> {
    let synced = link.reach(reconcile, patience).await?;
    if synced.verdict != Verdict::Done {
        return Ok(synced);
    }
    match link.ask::<Result<serde_json::Value, Outcome>>(Request::Seal(terms)).await? {
        Ok(seal) => output::json(&seal).map(|()| synced),
        Err(outcome) => Ok(outcome),
    }
}
