//! The modes that launchers run and wait for: `--once`, the flushes and the seal.

mod upstream;

use std::time::Duration;

use futures_util::future::join_all;
use relayfile_state::Code;
use relayfile_syncer::{
    request::{Goal, Outcome, Patience, Unresolved, Verdict},
    seal::SealTerms,
};

use crate::{
    args::{Direction, Flags, OneShot},
    control::{Expectation, Request},
    exit::{Exit, Fault, Result},
    link::Link,
    output,
    owner::{self, Role},
    progress::{Board, Slot},
    settings::{self, Settings},
    signals::Stop,
};

/// What the service accepts.
const SEAL_TTL: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(300);

pub async fn run(mode: OneShot, flags: &Flags, stop: &Stop) -> Result<Exit> {
    let roots = Settings::from_flags(flags)?;
    refuse_impossible(mode, flags, &roots)?;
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

fn refuse_impossible(mode: OneShot, flags: &Flags, roots: &[Settings]) -> Result<()> {
    let only_pushes = matches!(mode, OneShot::PushLocal | OneShot::FlushOutbox);
    if only_pushes && flags.sync.sync_mode == Direction::PullOnly {
        return Err(Fault::setting(
            "nothing is uploaded with --sync-mode pull-only; use --once, or another mode",
        ));
    }
    if mode == OneShot::Seal && roots.len() > 1 {
        return Err(Fault::setting(
            "--checkpoint-and-seal seals one root; pass a single --remote-path",
        ));
    }
    Ok(())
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
            let goal = Goal::Flush { strict: matches!(mode, OneShot::PushLocal) };
            link.flush(goal, flags.safeguards.conflicts, Patience::while_advancing(idle)).await
        }
        OneShot::NotifyFlush => match upstream::notify(link.settings()?).await? {
            Some(outcome) => Ok(outcome),
            None => link.reach(reconcile, patience).await,
        },
        OneShot::Seal => seal(link, seal_terms(flags)?, reconcile, patience).await,
    }
}

fn seal_terms(flags: &Flags) -> Result<SealTerms> {
    let modes = &flags.modes;
    let (Some(session), Some(generation @ 1..)) =
        (&modes.checkpoint_session, modes.checkpoint_generation)
    else {
        return Err(Fault::setting(
            "--checkpoint-and-seal needs --checkpoint-session, and a --checkpoint-generation above 0",
        ));
    };
    if !SEAL_TTL.contains(&modes.checkpoint_seal_ttl) {
        return Err(Fault::setting("--checkpoint-seal-ttl must be from 1s to 5m"));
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
    // The seal would be true of the files, but its caller then destroys the only copy of these bytes.
    let unresolved: Unresolved = link.ask(Request::Unresolved).await?;
    if let Some(conflict) = unresolved.conflicts.first() {
        return Err(Fault::failed(format!(
            "cannot seal: the local version of {} is only in {}; settle it with `relayfile-mount resolve`",
            conflict.path, conflict.copy
        )).because(Code::Conflict));
    }
    match link.ask::<Result<serde_json::Value, Outcome>>(Request::Seal(terms)).await? {
        Ok(seal) => output::json(&seal).map(|()| synced),
        Err(outcome) => Ok(outcome),
    }
}
