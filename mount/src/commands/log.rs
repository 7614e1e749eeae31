//! `log`: the record of changes, from a mirror's owner or else from its state folder.

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use futures_util::future::try_join_all;
use jiff::Timestamp;
use relayfile_state::{
    RelPath,
    changes::{Change, Entry, Page, Start, read_page},
};
use relayfile_syncer::patterns::Patterns;
use serde::Serialize;
use tokio::time::sleep;

use super::{Context, print_json};
use crate::{
    args::LogArgs,
    control::{Handover, Request},
    exit::{Exit, Fault, Result},
    link::Link,
    off_runtime, output,
};

/// How often to look for a daemon that is not there yet.
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Serialize)]
struct Record<'a> {
    seq: u64,
    time: Timestamp,
    path: &'a RelPath,
    #[serde(flatten)]
    change: &'a Change,
}

pub async fn run(context: &Context, args: LogArgs) -> Result<Exit> {
    let start = match (args.after, args.since) {
        (Some(seq), _) => Start::After(seq),
        (_, Some(time)) => Start::Since(time),
        _ if args.follow => Start::Now,
        _ => Start::Oldest,
    };
    let mirrors = context.select(&[]).await?;
    let several = mirrors.len() > 1;
    if several && args.after.is_some() {
        return Err(Fault::usage("each root has its own numbers; give --after one as --local-dir"));
    }
    let style = Style { json: args.format.json, several };

    let readers = mirrors
        .into_iter()
        .map(|(target, _)| read(context.link(target), (start, args.follow), &args.patterns, style));
    match context.stop.unless_requested(try_join_all(readers)).await {
        Some(exits) => Ok(exits?.into_iter().max().unwrap_or_default()),
        None if args.follow => Ok(Exit::Done),
        None => Err(Fault::interrupted("interrupted by a signal")),
    }
}

#[derive(Clone, Copy)]
struct Style {
    json: bool,
    several: bool,
}

async fn read(
    link: Link,
    (mut start, follow): (Start, bool),
    patterns: &[String],
    style: Style,
) -> Result<Exit> {
    let picked = Patterns::new(&anchored(patterns, link.dir())).map_err(Fault::usage)?;
    let (mut exit, mut is_unwarned) = (Exit::Done, io::stdout().is_terminal());
    loop {
        let (mut page, is_live) = next_page(&link, start, follow).await?;
        if page.missed {
            let what = match start {
                Start::After(seq) if seq > page.last => {
                    format!("this mirror's record ends at number {}, before {seq}", page.last)
                }
                _ => format!(
                    "missed some changes up to number {}, which are no longer recorded",
                    page.entries.first().map_or(page.last, |entry| entry.seq)
                ),
            };
            tracing::warn!("{what}; look at the files themselves");
            exit = Exit::Failed;
        }
        page.entries.retain(|entry| patterns.is_empty() || picked.matches(&entry.path));
        let (dir, entries) = (link.dir().to_owned(), page.entries);
        off_runtime(move || entries.iter().try_for_each(|it| print(&dir, it, style))).await?;
        // A script reads the record as it is. A person may take it for the service's.
        if page.is_newest && !is_live && std::mem::take(&mut is_unwarned) {
            tracing::warn!(
                "nothing is syncing, so this lacks what peers have done since; `ready --current` fetches that"
            );
        }
        if (page.is_newest && !follow) || output::has_hung_up() {
            return Ok(exit);
        }
        if page.is_newest && !is_live {
            sleep(LOOK_EVERY).await;
        }
        start = Start::After(page.last);
    }
}

/// Also says whether an owner gave it. A reader never takes the directory, so that a daemon can.
async fn next_page(link: &Link, start: Start, waits: bool) -> Result<(Page, bool)> {
    let failed = |why| Fault::failed(format!("cannot read the record of changes: {why}"));
    let asked = link.guest().ask::<Result<Page, String>>(Request::Changes { start, waits });
    if let Handover::Answered(page) = asked.await? {
        return Ok((page.map_err(failed)?, true));
    }
    let folder = link.settings()?.config.state_folder();
    let page = off_runtime(move || read_page(&folder, start)).await;
    Ok((page.map_err(|error| failed(error.to_string()))?, false))
}

fn print(dir: &Path, Entry { seq, time, path, change, .. }: &Entry, style: Style) -> Result<()> {
    let Some(change) = change else { return Ok(()) };
    if style.json {
        return print_json(dir, Record { seq: *seq, time: *time, path, change });
    }
    let (from, verb) = (output::name(change.from), output::name(change.change));
    output::line(format!("{seq} {time:.3} {from:<6} {verb} {}", shown(dir, path, style.several)))
}

/// With `several` mirrors, a path must say which it is in.
pub fn shown(dir: &Path, path: &RelPath, several: bool) -> String {
    if several { dir.join(path.as_path()).display().to_string() } else { path.to_string() }
}

/// A pattern that begins with the mirror's own directory means the rest of it, from the top.
pub fn anchored(patterns: &[String], dir: &Path) -> Vec<String> {
    let dir = dir.to_string_lossy();
    let rest = |pattern: &String| {
        Some(pattern.strip_prefix(&*dir)?.to_owned()).filter(|it| it.starts_with('/'))
    };
    patterns.iter().map(|pattern| rest(pattern).unwrap_or_else(|| pattern.clone())).collect()
}
