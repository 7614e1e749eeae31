//! `status`: a mirror's `state.json` for people, or the engine's account of one path.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::join_all;
use relayfile_state::{
    coverage::CoverageReport,
    report::{BranchReport, FileStatus, Report},
};
use relayfile_syncer::request::Explanation;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Context,
    mirrors::{Target, read_state, rel_path},
    print_json,
};
use crate::{
    args::{Format, StatusArgs},
    control::{Handover, Request, Tenure},
    exit::{Exit, Fault, Result},
    off_runtime,
    output::{self, name},
    progress,
};

/// How many paths of each kind the summary names; `--json` has the rest.
const PATHS_SHOWN: usize = 10;
/// The state is worth showing even when its writer is frozen.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

pub async fn run(context: &Context, args: StatusArgs) -> Result<Exit> {
    if let Some(path) = args.path {
        return explain(context, path, args.format).await;
    }
    let looks = context.mirrors().await?.all.into_iter().map(|target| look(context, target));
    let mut exit = Exit::Done;
    for summary in join_all(looks).await {
        if let Err(fault) = summary.and_then(|(dir, summary)| show(&dir, summary, args.format)) {
            exit = exit.max(output::fault(fault, args.format.json));
        }
    }
    Ok(exit)
}

async fn explain(context: &Context, path: PathBuf, format: Format) -> Result<Exit> {
    for (target, tails) in context.select(&[path]).await? {
        let (dir, request) = (target.dir.clone(), Request::Explain(rel_path(&tails[0])?));
        let found: Explanation =
            context.link(target).run(&context.stop, async |link| link.ask(request).await).await?;
        if format.json {
            print_json(&dir, found)?;
        } else {
            let revision =
                found.revision.map(|revision| format!(", revision {revision}")).unwrap_or_default();
            output::line(format!(
                "{}: {} ({}{revision})",
                found.path, found.reason, found.remote_path
            ))?;
        }
    }
    Ok(Exit::Done)
}

/// What `state.json` has to say.
#[derive(Serialize, Deserialize)]
struct State {
    #[serde(flatten)]
    report: Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    coverage: Option<CoverageReport>,
}

#[derive(Serialize)]
struct Summary {
    ready: bool,
    running: bool,
    #[serde(flatten)]
    state: State,
}

async fn look(context: &Context, target: Target) -> Result<(PathBuf, Summary)> {
    let link = context.link(target);
    let answer = timeout(ANSWER_LIMIT, link.guest().ask::<Tenure>(Request::Tenure)).await;
    let running = matches!(answer, Ok(Ok(Handover::Answered(_))));
    let dir = link.dir().to_owned();
    let state = off_runtime(move || read_state(&dir)).await?;
    let state: State = serde_json::from_slice(&state).map_err(|error| {
        Fault::failed(format!(
            "{}/.relay/state.json is damaged ({error}); a mount rewrites it",
            link.dir().display()
        ))
    })?;
    Ok((link.dir().into(), Summary { ready: state.report.is_ready(), running, state }))
}

fn show(dir: &Path, summary: Summary, format: Format) -> Result<()> {
    if format.json {
        return print_json(dir, summary);
    }
    let Summary { running, state: State { report, coverage }, .. } = summary;
    output::line(format!(
        "{} mirrors {} of workspace {}",
        dir.display(),
        report.remote_root,
        report.workspace_id
    ))?;
    let mut rows = overview(&report, running, coverage.is_some())
        .into_iter()
        .chain(coverage.iter().flat_map(cache))
        .chain(report.branch.as_ref().map(branch))
        .chain(open_work(&report))
        .chain(named_paths(&report));
    rows.try_for_each(|(label, text)| output::line(format!("  {label:<13}{text}")))
}

type Row = (&'static str, String);

fn branch(BranchReport { name, expires_at }: &BranchReport) -> Row {
    ("branch", expires_at.map_or(name.clone(), |until| format!("{name}, kept until {until:.0}")))
}

fn overview(report: &Report, running: bool, is_partial: bool) -> Vec<Row> {
    let readiness = match (report.is_ready(), running) {
        (true, _) if is_partial => "but for what is lazy or excluded",
        (true, true) => "every file has arrived",
        (true, false) => "every file had arrived",
        (false, _) => "not ready",
    };
    let face = if report.mode == "fuse" { "a FUSE mount" } else { "plain files" };
    let direction = if report.sync_mode == "mirror" { "both ways" } else { &report.sync_mode };
    let writer = &report.writer;
    let process = match running {
        true => format!("{} (version {}), {face}, {direction}", writer.pid, writer.version),
        false => "none answers, so nothing is syncing; the rest is what the last one left".into(),
    };
    // Upstream has no count, but lists every file.
    let tracked = report.tracked_files.max(report.files.iter().flatten().count() as u64);
    let files = report.bootstrap.as_ref().map_or_else(|| tracked.to_string(), progress::files);
    let mut rows = vec![
        ("process", process),
        ("status", format!("{} ({readiness})", name(report.status))),
        ("files", files),
    ];
    rows.extend(
        report.last_successful_reconcile_at.map(|time| ("current at", format!("{time:.0}"))),
    );
    rows.extend(
        report
            .last_error
            .as_ref()
            .map(|error| ("last error", format!("{} ({:.0})", error.message, error.at))),
    );
    rows
}

fn cache(report: &CoverageReport) -> Option<Row> {
    let (bytes, limit) = report.cache_bytes.zip(report.coverage.cache_max_bytes)?;
    let over = if report.cache_over_size {
        ", over its size: the rest is open, unsent, in conflict or pinned"
    } else {
        ""
    };
    Some(("cache", format!("{bytes} of {limit} bytes{over}")))
}

fn open_work(report: &Report) -> impl Iterator<Item = Row> {
    let counts = [
        ("to download", report.pending_downloads, ""),
        ("to upload", report.pending_writeback, "; `flush` waits for them"),
        ("conflicts", report.pending_conflicts, "; see `resolve`"),
        ("held deletes", report.held_deletes.local, " gone from this disk; see `resolve`"),
        ("held deletes", report.held_deletes.remote, " gone from the service; see `resolve`"),
        ("denied", report.denied_paths, "; see `doctor` for the token's scopes"),
        ("not taken", report.outbox.failed, " refused by a provider; see .relay/outbox/failed"),
        (
            "not kept",
            report.counters.waivers,
            " replaced or evicted with no copy here, in this run",
        ),
        ("skipped", report.skipped_paths_total, ""),
    ];
    counts
        .into_iter()
        .filter(|(_, count, _)| *count > 0)
        .map(|(label, count, hint)| (label, format!("{count}{hint}")))
}

fn named_paths(report: &Report) -> impl Iterator<Item = Row> {
    // Upstream lists every file.
    let unsynced =
        report.files.iter().flatten().filter(|(_, file)| file.status != FileStatus::Ready);
    // A skipped path comes with its reason, which says more.
    let is_skipped = |path: &str| {
        let below = |note: &str| format!("{}/{note}", report.remote_root.trim_end_matches('/'));
        report.skipped_paths.iter().any(|note| note.path == path || below(&note.path) == path)
    };
    let unsynced = unsynced.filter(move |(path, _)| !is_skipped(path));
    let unsynced = unsynced.map(|(path, file)| format!("{path}: {}", name(file.status)));
    let skipped = report.skipped_paths.iter().map(|note| format!("{}: {}", note.path, note.reason));
    unsynced.take(PATHS_SHOWN).chain(skipped.take(PATHS_SHOWN)).map(|text| ("", text))
}
