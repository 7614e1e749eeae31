//! `resolve`: lists, compares and settles what awaits a person.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use futures_util::future::join_all;
use relayfile_syncer::{
    local::Root,
    request::{Conflict, Goal, Outcome, Patience, Resolution, Unresolved, Verdict, counted},
};

use super::{Context, conclude, print_json};
use crate::{
    args::{ResolveArgs, Side},
    control::Request,
    exit::{Exit, Fault, Result},
    link::Link,
    off_runtime, output,
};

/// A diff's time can grow with the square of its input.
const MAX_DIFF_BYTES: u64 = 1 << 20;
/// So many fit a call on the control socket, even with the longest paths.
const CONFLICTS_PER_CALL: usize = 200;
/// How many held deletes are named; `--json` names them all.
const DELETES_SHOWN: usize = 20;

pub async fn run(context: &Context, args: ResolveArgs) -> Result<Exit> {
    let selection = context.select(&args.paths).await?;
    if args.keep.is_some() || args.confirm_deletes || args.restore_deletes {
        let patience = context.patience(args.work.timeout);
        let outcomes = context
            .on_each(selection, async |link, paths| settle(link, &paths, &args, patience).await);
        return conclude(outcomes.await, args.work.format);
    }
    let lists = selection.into_iter().map(async |(target, paths)| {
        context
            .link(target)
            .run(&context.stop, async |link| Ok((link.dir().to_owned(), list(link, &paths).await?)))
            .await
    });
    for found in join_all(lists).await {
        let (dir, unresolved) = found?;
        if args.work.format.json {
            print_json(&dir, unresolved)?;
        } else if args.diff {
            off_runtime(move || {
                unresolved.conflicts.iter().try_for_each(|conflict| print_diff(&dir, conflict))
            })
            .await?;
        } else {
            print_list(&dir, &unresolved)?;
        }
    }
    Ok(Exit::Done)
}

async fn list(link: &mut Link, paths: &[PathBuf]) -> Result<Unresolved> {
    let mut found: Unresolved = link.ask(Request::Unresolved).await?;
    let named = |path: &Path| paths.is_empty() || paths.iter().any(|given| path.starts_with(given));
    found
        .conflicts
        .retain(|conflict| named(conflict.path.as_path()) || named(conflict.copy.as_ref()));
    found.held_local_deletes.retain(|path| named(path.as_path()));
    found.held_remote_deletes.retain(|path| named(path.as_path()));
    Ok(found)
}

/// Exit 0 means that the service has heard of it too.
async fn settle(
    link: &mut Link,
    paths: &[PathBuf],
    args: &ResolveArgs,
    patience: Patience,
) -> Result<Outcome> {
    let found = list(link, paths).await?;
    let held = found.held_local_deletes.len() + found.held_remote_deletes.len();
    let (message, resolutions) = match args.keep {
        Some(_) if found.conflicts.is_empty() && !paths.is_empty() => {
            return Err(Fault::failed("there is no conflict at that path; `resolve` lists them"));
        }
        Some(side) => (
            format!("settled {}", counted(found.conflicts.len(), "conflict")),
            keep(side, found.conflicts)?,
        ),
        None if held == 0 => (String::new(), Vec::new()),
        None if args.confirm_deletes => (
            format!("confirmed {}", counted(held, "delete")),
            vec![Request::Resolve(Resolution::ConfirmDeletes)],
        ),
        None => (
            format!("restored {}", counted(held, "file")),
            vec![Request::Resolve(Resolution::RestoreDeletes)],
        ),
    };
    if resolutions.is_empty() {
        return Ok(Outcome::new(Verdict::Done, "there is nothing to settle".into()));
    }
    for resolution in resolutions {
        let settled: Outcome = link.ask(resolution).await?;
        if settled.verdict != Verdict::Done {
            return Ok(settled);
        }
    }
    let synced = link.reach(Goal::Reconcile { full: false }, patience).await?;
    let message = match synced.verdict {
        Verdict::Done => message,
        _ => format!("{message} on this side, but the sync is not finished: {}", synced.message),
    };
    Ok(Outcome { message, ..synced })
}

fn keep(side: Side, conflicts: Vec<Conflict>) -> Result<Vec<Request>> {
    let mut seen = BTreeSet::new();
    if let Some(Conflict { path, copy }) =
        conflicts.iter().find(|conflict| side == Side::Local && !seen.insert(&conflict.path))
    {
        return Err(Fault::failed(format!(
            "{path} has several local copies; name the one to keep, such as {copy}"
        )));
    }
    let request = |conflicts: &[Conflict]| match side {
        Side::Local => Request::Resolve(Resolution::KeepLocal(conflicts.into())),
        Side::Remote | Side::Merged => Request::Resolve(Resolution::KeepRemote(conflicts.into())),
        Side::Both => Request::KeepBoth(conflicts.into()),
    };
    Ok(conflicts.chunks(CONFLICTS_PER_CALL).map(request).collect())
}

fn print_list(dir: &Path, found: &Unresolved) -> Result<()> {
    let mut lines = Vec::new();
    if !found.conflicts.is_empty() {
        lines.push(
            "conflicts; compare with --diff, and settle with --keep local, remote, merged or both:"
                .into(),
        );
        lines.extend(
            found
                .conflicts
                .iter()
                .map(|Conflict { path, copy }| format!("  {path}  (local copy: {copy})")),
        );
    }
    for (paths, side) in
        [(&found.held_local_deletes, "this disk"), (&found.held_remote_deletes, "the service")]
    {
        if !paths.is_empty() {
            let files = counted(paths.len(), "file");
            lines.push(format!(
                "{files} went missing from {side}; settle with --confirm-deletes or --restore-deletes:"
            ));
            lines.extend(paths.iter().take(DELETES_SHOWN).map(|path| format!("  {path}")));
            lines.extend((paths.len() > DELETES_SHOWN).then(|| "  ...".into()));
        }
    }
    output::line(format!(
        "{}:{}",
        dir.display(),
        if lines.is_empty() { " nothing to resolve" } else { "" }
    ))?;
    lines.iter().try_for_each(|line| output::line(format!("  {line}")))
}

/// A patch from the file as it stands to the local copy: what `--keep local` would change.
fn print_diff(dir: &Path, Conflict { path, copy }: &Conflict) -> Result<()> {
    let texts = Root::at(dir)
        .and_then(|root| Ok((read_text(&root, path.as_path())?, read_text(&root, copy.as_ref())?)));
    let (current, local) = match texts {
        Ok(texts) => texts,
        Err(why) => return output::line(format!("{path} and {copy} are not compared: {why}")),
    };
    let mut options = diffy::DiffOptions::new();
    let patch = options
        .set_original_filename(path.to_string())
        .set_modified_filename(copy.clone())
        .create_patch(&current, &local);
    output::patch(&patch.to_string())
}

/// A file that is gone reads as empty.
fn read_text(root: &Root, path: &Path) -> io::Result<String> {
    let file = match root.open_to_read(path) {
        Err(nix::Error::ENOENT) => return Ok(String::new()),
        opened => File::from(opened?),
    };
    if file.metadata()?.len() > MAX_DIFF_BYTES {
        return Err(io::Error::other(format!("one is larger than {} MiB", MAX_DIFF_BYTES >> 20)));
    }
    io::read_to_string(file.take(MAX_DIFF_BYTES))
}
