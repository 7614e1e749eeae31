//! `diff`, `publish` and `restore`: seeing what has been done in a mirror, and keeping or undoing it.

use std::path::{Path, PathBuf};

use relayfile_state::{
    RelPath,
    store::{Mark, Version},
};
use relayfile_syncer::{
    Differences,
    history::{Point, Restoration, Restored, version_id},
    patch::FilePatch,
    request::counted,
};
use serde_json::json;

use super::{Context, conclude, log::shown, mirrors::rel_paths, print_json};
use crate::{
    args::{DiffArgs, Format, PublishArgs, RestoreArgs},
    control::Request,
    exit::{Exit, Fault, Result},
    link::Link,
    output,
};

/// With no paths, the whole mirror.
fn tops(paths: &[PathBuf]) -> Result<Vec<RelPath>> {
    if paths.is_empty() { Ok(vec![RelPath::root()]) } else { rel_paths(paths) }
}

pub async fn publish(context: &Context, args: PublishArgs) -> Result<Exit> {
    let patience = context.patience(args.work.timeout);
    let publish = async |link: &mut Link, paths: Vec<PathBuf>| {
        link.ask(Request::Publish(tops(&paths)?, patience)).await
    };
    let selection = context.select_synced(&args.paths).await?;
    conclude(context.on_each(selection, publish).await, args.work.format)
}

pub async fn restore(context: &Context, args: RestoreArgs) -> Result<Exit> {
    let selection = context.select_synced(&args.paths).await?;
    let (several, mut exit) = (selection.len() > 1, Exit::Done);
    for (target, paths) in selection {
        let dir = target.dir.clone();
        if args.list {
            let versions = context.query(target, Request::Versions(tops(&paths)?)).await?;
            list(&dir, versions, args.format, several)?;
            continue;
        }
        let to = args.to.clone().or(args.copy.clone().map(Point::Copy));
        let request = Restoration {
            paths: tops(&paths)?,
            to: to.unwrap_or(Point::Stored),
            dry_run: args.dry_run,
        };
        let ask = async |link: &mut Link| {
            if let Point::Mark(name) = &request.to {
                require_mark(link, name).await?;
            }
            link.ask(Request::Restore(request)).await
        };
        let restored: Restored = context.link(target).run(&context.stop, ask).await?;
        if args.format.json {
            exit = exit.max(restored.outcome.verdict.into());
            print_json(&dir, restored)?;
            continue;
        }
        for file in restored.files {
            let copy = file.copy.map(|copy| format!(" (`--copy {copy}` brings back what it had)"));
            let (change, path) = (output::name(file.change), shown(&dir, &file.path, several));
            output::line(format!("{change} {path}{}", copy.unwrap_or_default()))?;
        }
        exit = exit.max(conclude(vec![(dir, restored.outcome)], args.format)?);
    }
    Ok(exit)
}

/// An unknown one is as likely a mistyped time, and so a bad argument.
async fn require_mark(link: &mut Link, name: &str) -> Result<()> {
    if link.query::<Vec<Mark>>(Request::Marks).await?.iter().any(|mark| mark.name == name) {
        return Ok(());
    }
    Err(Fault::usage(format!(
        "{name} is neither a mark nor a time such as 10m; `mark` lists the marks"
    )))
}

fn list(dir: &Path, versions: Vec<Version>, format: Format, several: bool) -> Result<()> {
    versions.into_iter().try_for_each(|Version { path, hash, size, time, pin, .. }| {
        let id = version_id(hash);
        match format.json {
            true => print_json(dir, json!({ "id": id, "time": time, "kind": pin, "size": size, "path": path, "hash": hash })),
            false => {
                let (kind, path) = (output::name(pin), shown(dir, &path, several));
                output::line(format!("{id} {time:.0} {kind} {size} {path}"))
            }
        }
    })
}

#[derive(Default)]
struct Totals {
    files: usize,
    added: usize,
    removed: usize,
    unshown: usize,
}

pub async fn diff(context: &Context, args: DiffArgs) -> Result<Exit> {
    let selection = context.select_synced(&args.paths).await?;
    let (several, mut totals) = (selection.len() > 1, Totals::default());
    let is_scoped = context.mirrors().await?.all.len() > 1;
    for (target, paths) in selection {
        let show_all = async |link: &mut Link| {
            let mut after = None;
            loop {
                let request = Request::Diff(tops(&paths)?, after, is_scoped);
                let Differences { files, unshown, more_after } = link.query(request).await?;
                for file in files {
                    totals.files += 1;
                    totals.added += file.added.unwrap_or(0);
                    totals.removed += file.removed.unwrap_or(0);
                    show(link.dir(), file, &args, several)?;
                }
                unshown.iter().for_each(|it| tracing::warn!("{}: {}", it.path, it.reason));
                totals.unshown += unshown.len();
                if more_after.is_none() || output::has_hung_up() {
                    return Ok(());
                }
                after = more_after;
            }
        };
        context.link(target).run(&context.stop, show_all).await?;
    }
    let Totals { files, added, removed, unshown } = totals;
    if args.stat && !args.format.json {
        output::line(format!("{} changed, +{added} -{removed}", counted(files, "file")))?;
    }
    match unshown {
        0 => Ok(Exit::Done),
        _ => Err(Fault::failed(format!("the patch leaves out {}", counted(unshown, "change")))),
    }
}

fn show(dir: &Path, mut file: FilePatch, args: &DiffArgs, several: bool) -> Result<()> {
    if args.format.json {
        if args.stat {
            file.patch.clear();
        }
        return print_json(dir, file);
    }
    if !args.stat {
        return output::patch(&file.patch);
    }
    let lines = file.added.zip(file.removed);
    let lines = lines.map_or("binary".into(), |(added, removed)| format!("+{added} -{removed}"));
    output::line(format!(
        "{} {} ({lines})",
        output::name(file.change),
        shown(dir, &file.path, several)
    ))
}
