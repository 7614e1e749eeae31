//! `ready`: the launchers' guard, for a whole mirror or for some paths in it.

mod waiting;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use relayfile_state::{
    Code,
    report::{Report, guard_passes_on},
};
use relayfile_syncer::{
    config::SyncMode,
    request::{Goal, Outcome, Patience, Verdict},
};
use tokio::time::sleep;

use self::waiting::Waiting;
use super::{
    Context, conclude,
    mirrors::{Target, read_state, rel_paths},
};
use crate::{
    args::ReadyArgs,
    control::{Handover, Request, Tenure},
    exit::{Exit, Fault, Result},
    link::{Link, RETRY_EVERY},
    log, off_runtime, progress, settings,
};

/// Scripts written for the launchers' own guard look for these words.
const PAUSED: &str = "relayfile initial sync paused before complete readiness";

type Outcomes = Vec<(PathBuf, Outcome)>;

pub async fn run(context: &Context, args: ReadyArgs) -> Result<Exit> {
    let limit = settings::positive(args.timeout).or(args.wait.then_some(Duration::MAX));
    let mut waiting = Waiting::begin();
    let left = |waiting: &Waiting| limit.map(|limit| limit.saturating_sub(waiting.waited()));
    let outcomes = loop {
        let mut outcomes = look(context, &args, left(&waiting)).await?;
        let Some(left) = left(&waiting) else {
            // The guard's own answer to a refusal, as to anything else, is "not yet".
            if args.paths.is_empty() && !args.current {
                outcomes.iter_mut().for_each(|(_, outcome)| forgive_refusal(outcome));
            }
            break outcomes;
        };
        if !waiting.goes_on(outcomes.iter().map(|(_, outcome)| outcome)) || left.is_zero() {
            break outcomes;
        }
        if context.stop.unless_requested(sleep(RETRY_EVERY)).await.is_none() {
            break outcomes;
        }
    };
    let exit = conclude(outcomes, args.format)?;
    if exit == Exit::Unfinished {
        log::announce(Code::NotReady, PAUSED);
    }
    Ok(exit)
}

fn forgive_refusal(outcome: &mut Outcome) {
    if outcome.verdict == Verdict::Denied {
        outcome.verdict = Verdict::Unfinished;
    }
}

/// One try. That there is no mirror yet is an outcome, since it is worth waiting on.
async fn look(context: &Context, args: &ReadyArgs, left: Option<Duration>) -> Result<Outcomes> {
    let patience = match left {
        None => context.patience(None),
        Some(_) if settings::positive(args.timeout).is_none() => Patience::default(),
        Some(left) => Patience::at_most(left),
    };
    let looked = match (args.paths.is_empty(), args.current) {
        (true, false) if left.is_none() => whole(context).await,
        (true, insists) => current(context, (left.is_some(), insists), patience).await,
        (false, _) => part(context, &args.paths, patience).await,
    };
    match looked {
        Err(fault) if fault.exit == Exit::Unfinished => {
            let dir = context.flags.place.local_dir.clone().unwrap_or_default();
            Ok(vec![(dir, fault.into())])
        }
        looked => looked,
    }
}

/// Reads `state.json` and nothing else, so any user can ask, about any implementation's mirror.
async fn whole(context: &Context) -> Result<Outcomes> {
    let judge = |Target { dir, expects, .. }| {
        let workspace = expects.map(|expects| expects.workspace);
        let outcome = match ready_report(&dir, workspace.as_deref()) {
            Ok(_) => Outcome::new(Verdict::Done, "ready".into()),
            Err(fault) => fault.into(),
        };
        (dir, outcome)
    };
    let all = context.mirrors().await?.all;
    Ok(off_runtime(move || all.into_iter().map(judge).collect()).await)
}

/// A caller that `waits` leaves the bootstrap to the mount that it is waiting for.
/// One that `insists` fails where it cannot have the mirror caught up, and another goes by the guard there.
async fn current(
    context: &Context,
    (waits, insists): (bool, bool),
    patience: Patience,
) -> Result<Outcomes> {
    let guarded = whole(context).await?;
    if waits && guarded.iter().any(|(_, outcome)| outcome.verdict != Verdict::Done) {
        return Ok(guarded);
    }
    // So that a service which is down shows in the log, an endless wait is made of short ones.
    let patience = if patience == Patience::default() { context.patience(None) } else { patience };
    let catch_up = async |link: &mut Link, _| {
        if !insists && !can_catch_up(link).await {
            return Ok(Outcome::new(Verdict::Done, "ready".into()));
        }
        let mut outcome: Outcome = match link.ask(Request::Current(patience)).await {
            // The owner takes no such request from this user.
            Err(fault) if fault.exit == Exit::Failed && !insists => {
                Outcome::new(Verdict::Done, String::new())
            }
            answer => answer?,
        };
        // A daemon that started meanwhile has been waiting for this process, and has yet to mount.
        if outcome.verdict == Verdict::Done && link.hand_over().await {
            outcome = link.ask(Request::Current(patience)).await?;
        }
        if outcome.verdict == Verdict::Done {
            outcome.message = "ready".into();
        }
        Ok(outcome)
    };
    Ok(context.on_each(context.select(&[]).await?, catch_up).await)
}

/// Whether an owner answers, or this process has what it takes to ask the service itself.
async fn can_catch_up(link: &Link) -> bool {
    link.settings().is_ok_and(|it| it.service.require_token().is_ok())
        || matches!(link.guest().ask(Request::Tenure).await, Ok(Handover::Answered::<Tenure>(_)))
}

/// The state of `dir`, if the guard passes on it and it is that of `workspace`, where one was named.
fn ready_report(dir: &Path, workspace: Option<&str>) -> Result<Report> {
    let state = read_state(dir).map_err(|fault| Fault { exit: Exit::Unfinished, ..fault })?;
    let passes = guard_passes_on(&state).map_err(|error| {
        Fault::unfinished(format!(".relay/state.json is damaged ({error}); a mount rewrites it"))
            .because(Code::NotReady)
    })?;
    // The guard asks for two fields only, so a state whose others we cannot read still counts.
    let report: Report = serde_json::from_slice(&state).unwrap_or_default();
    let mirrored = &report.workspace_id;
    if !mirrored.is_empty() && workspace.is_some_and(|named| named != mirrored) {
        return Err(Fault::setting(format!(
            "{} mirrors workspace {mirrored}; check --workspace and --local-dir",
            dir.display()
        )));
    }
    if passes { Ok(report) } else { Err(shortfall(&report)) }
}

fn shortfall(report: &Report) -> Fault {
    let progress =
        report.bootstrap.as_ref().map_or_else(|| "no sync has finished".into(), progress::files);
    let cause = report.last_error.as_ref().map(|error| format!("; {}", error.message));
    let status = report.last_error.as_ref().and_then(|error| error.status_code);
    let (exit, code) = match status {
        Some(401) => (Exit::Denied, Code::Unauthorized),
        Some(403) => (Exit::Denied, Code::Forbidden),
        _ => (Exit::Unfinished, Code::NotReady),
    };
    Fault { exit, code, message: format!("not ready: {progress}{}", cause.unwrap_or_default()) }
}

async fn part(context: &Context, paths: &[PathBuf], patience: Patience) -> Result<Outcomes> {
    let selection = context.select_synced(paths).await?;
    Ok(context.on_each(selection, async |link, paths| fetch(link, paths, patience).await).await)
}

async fn fetch(link: &mut Link, paths: Vec<PathBuf>, patience: Patience) -> Result<Outcome> {
    let goal = Goal::Paths(rel_paths(&paths)?);
    let fault = match link.reach(goal, patience).await {
        Err(fault) if fault.exit == Exit::Failed => fault,
        reached => return reached,
    };
    // This user can have nothing fetched, but needs nothing fetched if a finished mirror has the files.
    let (dir, can_only_wait) = (link.dir().to_owned(), link.settings().is_err());
    let workspace = link.guest().expects.as_ref().map(|expects| expects.workspace.clone());
    off_runtime(move || match ready_report(&dir, workspace.as_deref()) {
        Ok(report) if paths.iter().all(|path| is_whole(&dir.join(path), &report)) => {
            Ok(Outcome::new(Verdict::Done, "ready".into()))
        }
        Err(unready) if can_only_wait => {
            let exit = if unready.exit == Exit::Denied { Exit::Unfinished } else { unready.exit };
            Err(Fault { exit, message: format!("{unready}; {fault}"), ..unready })
        }
        _ => Err(fault),
    })
    .await
}

/// A directory shows that it is whole only in a mirror that leaves nothing out, as a lazy one does.
fn is_whole(path: &Path, report: &Report) -> bool {
    let has_everything =
        report.skipped_paths_total == 0 && report.sync_mode != SyncMode::WriteOnly.name();
    path.metadata().is_ok_and(|found| !found.is_dir() || has_everything)
}
