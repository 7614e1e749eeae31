//! `flush`, `add` and `verify`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use relayfile_syncer::{
    local::Root,
    providers::CONVENTIONS,
    request::{Goal, Outcome, Verdict},
    scope::Scope,
};
use tokio::time::timeout;

use super::{Context, conclude, mirrors::rel_paths};
use crate::{
    args::{AddArgs, Conflicts, FlushArgs, WorkArgs},
    control::{Handover, Request},
    exit::{Exit, Fault, Result},
    fuse::Door,
    link::Link,
    off_runtime, settings,
};

pub async fn flush(context: &Context, args: FlushArgs) -> Result<Exit> {
    let FlushArgs { delivered, conflicts, work } = args;
    let (patience, began) = (context.patience(work.timeout), Instant::now());
    let conflicts = conflicts.or(context.flags.safeguards.conflicts).or(Some(Conflicts::Hold));
    let flush = async |link: &mut Link, _| {
        let mut stored = link.flush(Goal::Flush { strict: true }, conflicts, patience).await?;
        if !delivered || stored.verdict != Verdict::Done {
            return Ok(stored);
        }
        let taken: Outcome = link.ask(Request::Delivered(patience.after(began.elapsed()))).await?;
        stored.warnings.retain(|note| !taken.paths.contains(note));
        let message = format!("{}; {}", stored.message, taken.message);
        Ok(Outcome { message, warnings: stored.warnings, ..taken })
    };
    conclude(context.on_each(context.select(&[]).await?, flush).await, work.format)
}

pub async fn add(context: &Context, args: AddArgs) -> Result<Exit> {
    let add = async |link: &mut Link, paths: Vec<PathBuf>| {
        link.ask(Request::Add(rel_paths(&paths)?)).await
    };
    conclude(context.on_each(context.select(&args.paths).await?, add).await, args.format)
}

pub async fn verify(context: &Context, args: WorkArgs) -> Result<Exit> {
    let limit = settings::positive(args.timeout).unwrap_or(Duration::MAX);
    let overdue =
        |_| Fault::unfinished(format!("the comparison took more than {limit:?}; raise --timeout"));
    let verify = async |link: &mut Link, _| timeout(limit, compare(link)).await.map_err(overdue)?;
    conclude(context.on_each(context.select(&[]).await?, verify).await, args.format)
}

/// An owner has the token and sees beneath its mount. Without one, no engine is started: this changes nothing.
async fn compare(link: &Link) -> Result<Outcome> {
    if let Handover::Answered(outcome) = link.guest().ask(Request::Verify).await? {
        return Ok(outcome);
    }
    let (settings, dir) = (link.settings()?.clone(), link.dir().to_owned());
    let settings = off_runtime(move || settings::stored::inherit(settings)).await?;
    let open = move || Root::at(Door::find(&dir)?.as_ref().map_or(dir, Door::beneath));
    let root = off_runtime(open).await;
    let root = root
        .map_err(|error| Fault::failed(format!("cannot open {}: {error}", link.dir().display())))?;
    let scope =
        Scope::new(&settings.config, &settings.coverage, CONVENTIONS).map_err(Fault::failed)?;
    let client = settings.service.client().await?;
    Ok(relayfile_syncer::verify((&settings.config, &scope), &root, &client).await)
}
