//! `run`: a daemon that lasts as long as one command, and then stores what the command wrote.

mod child;
mod descendants;
pub mod engine;
pub mod inheritance;
mod leftovers;
mod result;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};

use relayfile_syncer::{
    config::Face,
    local::Root,
    request::{Goal, Outcome, Patience, Verdict},
};
use tokio::sync::oneshot;

use self::result::RunResult;
use super::{Context, mirrors::Target};
use crate::{
    args::{Flags, Mode, RunArgs},
    control::{Expectation, Handover, Request, Tenure, Wanted},
    disk,
    exit::{Exit, Fault, Result},
    link::Link,
    off_runtime, output,
    progress::{self, Board},
    secrecy,
    settings::{self, Settings},
    signals::Stop,
};

/// On a busy machine, the signal that ended the command can reach us this long after its exit has.
const SIGNAL_LAG: Duration = Duration::from_millis(250);

/// A last flush that stalls for this long is begun again, which cuts every wait between tries short.
const STALL: Duration = Duration::from_secs(5);
const FLUSH_GAP: Duration = Duration::from_millis(500);

pub async fn run(context: &Context, args: RunArgs) -> Result<Exit> {
    let (file, mut result) =
        (args.result.as_deref().map(disk::absolute).transpose()?, RunResult::begin());
    let exit = mount_and_run(context, args, &mut result).await;
    let exit = exit.unwrap_or_else(|fault| result.report(fault));
    let Some(file) = file else { return Ok(exit) };
    off_runtime(move || {
        result.write(&file, exit).map(|()| exit).map_err(|error| {
            Fault::failed(format!("cannot write {}: {error}; check --result", file.display()))
        })
    })
    .await
}

async fn mount_and_run(context: &Context, args: RunArgs, result: &mut RunResult) -> Result<Exit> {
    let flags = &*context.flags;
    if args.no_wait && flags.mode() == Mode::Poll {
        return Err(Fault::usage("--no-wait needs FUSE; add --mode fuse or --mode auto"));
    }
    let roots = Settings::from_flags(flags)?;
    result.state_folders = roots.iter().map(|root| root.config.state_folder()).collect();
    secrecy::close_memory();
    if has_daemon(context, &roots).await? {
        return session(context, &args, &roots, true, result).await;
    }
    // Signals are the command's, so only the end of the session stops the daemon.
    let (stop, (started, has_started)) = (Stop::manual(), oneshot::channel());
    let token = flags.service.token.clone().map(|secret| secret.0);
    let orders = engine::Orders { words: context.words.clone(), token };
    let daemon = engine::keep(&orders, &stop, |face| {
        // The session has gone only if a signal has ended it.
        started.send(face).ok();
    });
    let session = async {
        let ended = match context.stop.unless_requested(has_started).await {
            Some(Ok(face)) => {
                session(context, &args, &roots, !args.no_wait || face == Face::Plain, result).await
            }
            // The daemon says why.
            Some(Err(_)) => Ok(Exit::Unfinished),
            None => Err(Fault::interrupted("interrupted by a signal")),
        };
        stop.request();
        ended.unwrap_or_else(|fault| result.report(fault))
    };
    let (drained, ended) = tokio::join!(daemon, session);
    // What the command left running may have written after the flush.
    Ok(match (drained?, ended) {
        (drained, Exit::Command(_)) if drained != Exit::Done => drained,
        _ => ended,
    })
}

/// Fails if there is one that does not do what the flags ask.
async fn has_daemon(context: &Context, roots: &[Settings]) -> Result<bool> {
    for root in roots {
        let (flags, config) = (&context.flags, &root.config);
        let wanted = Wanted {
            choices: root.choices.clone(),
            sync_mode: flags.has("sync-mode").then_some(config.sync_mode),
            max_delete: flags.has("max-delete").then_some(config.max_delete),
        };
        let expects = Some(Expectation { safeguards: Some(wanted), ..Expectation::of(root) });
        let link = context.link(Target { expects, ..Target::described(root.clone()) });
        let tenure = link.guest().ask(Request::Tenure).await?;
        if !matches!(tenure, Handover::Answered(Tenure::Lasting)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Gives [`Exit::Command`] if the command ran and its work is stored.
async fn session(
    context: &Context,
    args: &RunArgs,
    roots: &[Settings],
    waits: bool,
    result: &mut RunResult,
) -> Result<Exit> {
    let everything =
        || roots.iter().map(|root| (Target::described(root.clone()), Vec::new())).collect();
    if waits {
        let patience = settings::patience(&context.flags);
        let current = async |link: &mut Link, _| link.ask(Request::Current(patience)).await;
        let mut outcomes = context.on_each(everything(), current).await;
        // The flush names what is left out, once the command has had its say.
        outcomes.iter_mut().for_each(|(_, outcome)| outcome.warnings.clear());
        if let Some(failure) = failure(&outcomes, result) {
            return Ok(failure.exit);
        }
    }
    progress::bar::retire();
    result.end_phase("ready");
    let began = clock_gettime(ClockId::CLOCK_REALTIME_COARSE).map_err(Fault::failed)?;
    let status = child::run(&args.command, &working_dir(&context.flags)?).await?;
    result.command_status = Some(status);
    result.end_phase("command");

    // The signals so far were meant for the command; only a further one cuts the flush short.
    let (flags, stop) = (context.flags.clone(), Stop::on_signals_after(SIGNAL_LAG)?);
    let context = Context {
        flags,
        words: Vec::new(),
        typed: Vec::new(),
        stop,
        board: Board::default(),
        ..*context
    };
    let ordinary = context.patience(None);
    let stall = ordinary.idle.map_or(STALL, |idle| idle.min(STALL));
    let (patience, conflicts) =
        (Patience { idle: Some(stall), ..ordinary }, context.flags.safeguards.conflicts);
    let flush = async |link: &mut Link, _| match link.settings()?.config.sync_mode.pushes() {
        true => link.flush(Goal::Flush { strict: true }, conflicts, patience).await,
        false => Ok(Outcome::new(Verdict::Done, String::new())),
    };
    let mut stalled_since = None;
    let outcomes = loop {
        let tried = Instant::now();
        let outcomes = context.on_each(everything(), &flush).await;
        // A try that lasted has advanced.
        stalled_since.take_if(|_| tried.elapsed() > 2 * stall);
        let stalled_for = stalled_since.get_or_insert_with(Instant::now).elapsed() + stall;
        let left = args.flush_timeout.saturating_sub(stalled_for);
        let is_stalled = outcomes.iter().any(|(_, it)| it.verdict == Verdict::Unfinished);
        if !is_stalled || left.is_zero() || context.stop.is_requested() {
            break outcomes;
        }
        tracing::warn!("the work is not stored yet; trying for up to {} s more", left.as_secs());
        context.stop.unless_requested(tokio::time::sleep(FLUSH_GAP)).await;
    };
    result.end_phase("flush");
    outcomes.iter().for_each(|(_, outcome)| result.note_flush(outcome));
    for (dir, Outcome { ignored, branch, message, .. }) in &outcomes {
        branch.iter().for_each(|_| tracing::warn!("{message}; `publish` sends them"));
        let (dir, kept, since) = (dir.clone(), ignored.clone(), (began.tv_sec(), began.tv_nsec()));
        let describe = move || Root::at(dir).map(|root| leftovers::describe(&root, &kept, since));
        match off_runtime(describe).await {
            Ok(lines) => lines.iter().for_each(|line| tracing::warn!("{line}")),
            Err(error) => tracing::warn!("cannot tell what stays in this sandbox: {error}"),
        }
    }
    Ok(failure(&outcomes, result).map_or(Exit::Command(status), |Fault { exit, code, .. }| {
        tracing::error!(%code, "the command exited with {status}, but not all of its work is stored");
        exit
    }))
}

fn working_dir(flags: &Flags) -> Result<PathBuf> {
    disk::absolute(flags.place.local_dir.as_deref().unwrap_or(".".as_ref()))
}

/// Standard output is the command's, so all goes to the log.
fn failure(outcomes: &[(PathBuf, Outcome)], result: &mut RunResult) -> Option<Fault> {
    outcomes.iter().for_each(|(_, outcome)| output::log_trouble(outcome));
    let (_, gravest) = outcomes.iter().max_by_key(|(_, outcome)| outcome.verdict)?;
    let fault = (gravest.verdict != Verdict::Done).then(|| Fault::of(gravest.clone()))?;
    result.note_fault(&fault);
    Some(fault)
}
