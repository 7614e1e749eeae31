//! `ready`: the launchers' guard, for a whole mirror or for some paths in it.

use std::{path::PathBuf, time::Duration};

use relayfile_state::report::{Report, guard_passes_on};
use relayfile_syncer::request::{Goal, Outcome, Patience, Verdict};
use tokio::time::{Instant, sleep};

use super::{
    Context, conclude,
    mirrors::{Target, rel_path},
};
use crate::{
    args::ReadyArgs,
    disk,
    exit::{Exit, Result, outcome},
    link::{Link, RETRY_EVERY},
    log, progress, settings,
};

/// Scripts written for the launchers' own guard look for these words.
const PAUSED: &str = "relayfile initial sync paused before complete readiness";

type Outcomes = Vec<(PathBuf, Outcome)>;

pub async fn run(context: &Context, args: ReadyArgs) -> Result<Exit> {
    let unlimited = args.wait.then_some(Duration::MAX);
    let limit = settings::positive(args.timeout).or(unlimited);
    let began = Instant::now();
    let left = || limit.map(|limit| limit.saturating_sub(began.elapsed()));
    let outcomes = loop {
        let looked = if args.paths.is_empty() {
            whole(context).await
        } else {
            part(context, &args, left()).await
        };
        let outcomes = match looked {
            Err(fault) if fault.exit == Exit::Unfinished => {
                vec![(context.flags.place.local_dir.clone().unwrap_or_default(), fault.into())]
            }
            looked => looked?,
        };
        let unfinished =
            outcomes.iter().map(|(_, outcome)| outcome.verdict).max() == Some(Verdict::Unfinished);
        let patient = left().is_some_and(|left| !left.is_zero());
        if !unfinished
            || !patient
            || context.stop.unless_requested(sleep(RETRY_EVERY)).await.is_none()
        {
            break outcomes;
        }
    };
    let exit = conclude(outcomes, args.format)?;
    if exit == Exit::Unfinished {
        log::announce(PAUSED);
    }
    Ok(exit)
}

/// Reads `state.json` and nothing else, so any user can ask, about any implementation's mirror.
async fn whole(context: &Context) -> Result<Outcomes> {
    let all = context.mirrors().await?.all;
    Ok(disk::blocking(|| {
        all.into_iter().map(|target| (target.dir.clone(), guard(&target))).collect()
    })
    .await)
}

fn guard(target: &Target) -> Outcome {
    let state = match target.state() {
        Ok(state) => state,
        Err(fault) => return outcome(Verdict::Unfinished, fault.message),
    };
    match guard_passes_on(&state) {
        Ok(true) => outcome(Verdict::Done, "ready"),
        Ok(false) => outcome(
            Verdict::Unfinished,
            shortfall(&serde_json::from_slice(&state).unwrap_or_default()),
        ),
        Err(error) => outcome(
            Verdict::Unfinished,
            format!(".relay/state.json is damaged ({error}); a mount rewrites it"),
        ),
    }
}

fn shortfall(report: &Report) -> String {
    let progress =
        report.bootstrap.as_ref().map_or_else(|| "no sync has finished".into(), progress::files);
    let cause = report.last_error.as_ref().map(|error| format!("; {}", error.message));
    format!("not ready: {progress}{}", cause.unwrap_or_default())
}

async fn part(context: &Context, args: &ReadyArgs, left: Option<Duration>) -> Result<Outcomes> {
    let selection = context.select(&args.paths).await?;
    selection.iter().flat_map(|(_, paths)| paths).try_for_each(|path| rel_path(path).map(drop))?;
    let patience = match left {
        None => context.patience(None),
        Some(_) if settings::positive(args.timeout).is_none() => Patience::default(),
        Some(left) => Patience::at_most(left),
    };
    Ok(context.on_each(selection, async |link, paths| fetch(link, paths, patience).await).await)
}

async fn fetch(link: &mut Link, paths: Vec<PathBuf>, patience: Patience) -> Result<Outcome> {
    let goal = Goal::Paths(paths.iter().map(|path| rel_path(path)).collect::<Result<_>>()?);
    let fault = match link.reach(goal, patience).await {
        Err(fault) if fault.exit == Exit::Failed => fault,
        reached => return reached,
    };
    // This user can have nothing fetched, but needs nothing fetched if a finished mirror has the files.
    let target = Target { dir: link.dir().to_owned(), settings: Err(fault.clone()), expects: None };
    let present = disk::blocking(move || {
        Some(guard(&target)).filter(|guard| {
            guard.verdict == Verdict::Done
                && paths.iter().all(|path| target.dir.join(path).exists())
        })
    });
    present.await.ok_or(fault)
}
