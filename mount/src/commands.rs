//! The commands, which need only `--local-dir`. Given the parent of scoped roots, each covers them all.

mod about;
mod branches;
mod doctor;
mod log;
mod mark;
mod mirrors;
mod ready;
mod resolve;
mod review;
mod run;
mod status;
mod wait;
mod work;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use relayfile_state::{Code, report::LIST_CAP};
use relayfile_syncer::request::{Outcome, Patience, Verdict};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;

use self::mirrors::{Mirrors, Target, rel_paths};
pub use self::run::{engine as run_engine, inheritance::remember as remember_inheritance};
use crate::{
    args::{Command, Flags, Format},
    control::Request,
    exit::{Exit, Fault, Result},
    link::Link,
    off_runtime, output,
    owner::Role,
    progress::Board,
    settings,
    signals::Stop,
};

/// After its deadline or a signal, a command has this long to say what stood in its way. Past that,
/// it is stuck on something that cannot be cancelled, such as a frozen mount.
const LAST_WORDS: Duration = Duration::from_secs(2);

struct Context {
    flags: Arc<Flags>,
    /// The whole command line.
    words: Vec<OsString>,
    /// The mount's flags that stood on the command line.
    typed: Vec<String>,
    /// What it means that there is no mirror.
    absent: Exit,
    stop: Stop,
    board: Board,
}

pub async fn run(
    command: Command,
    flags: Flags,
    (words, typed): (Vec<OsString>, Vec<String>),
    stop: Stop,
) -> Result<Exit> {
    // To one who waits, a missing mirror is one that may be about to start.
    let awaits_mirror = matches!(command, Command::Ready(_) | Command::Wait(_));
    let absent = if awaits_mirror { Exit::Unfinished } else { Exit::Failed };
    // Like any flag of a mount, it counts only with `--workspace`. `run` leaves it to its daemon.
    let is_watched = is_described(&typed) && !matches!(command, Command::Run(_));
    let board = Board::shown(if is_watched { settings::state_file(&flags)? } else { None });
    let context = Context { flags: Arc::new(flags), words, typed, absent, stop, board };
    // A signal is for the command that `run` runs, which takes its own time over it.
    if matches!(command, Command::Run(_)) {
        return dispatch(command, &context).await;
    }
    // `doctor` does use them where there is no mirror yet, so it warns once it has found one.
    if !matches!(command, Command::Doctor(_)) {
        context.warn_of_unused_flags();
    }
    let limit = settings::positive(command.timeout()).unwrap_or(Duration::MAX);
    let overdue = async {
        context.stop.unless_requested(sleep(limit)).await;
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        ended = dispatch(command, &context) => ended,
        () = overdue => Err(Fault::unfinished("gave up waiting for the mirror; check that its daemon is not frozen").because(Code::Unresponsive)),
    }
}

async fn dispatch(command: Command, context: &Context) -> Result<Exit> {
    match command {
        Command::Run(args) => run::run(context, args).await,
        Command::Ready(args) => ready::run(context, args).await,
        Command::Status(args) => status::run(context, args).await,
        Command::Flush(args) => work::flush(context, args).await,
        Command::Add(args) => work::add(context, args).await,
        Command::Verify(args) => work::verify(context, args).await,
        Command::Resolve(args) => resolve::run(context, args).await,
        Command::Log(args) => log::run(context, args).await,
        Command::Wait(args) => wait::run(context, args).await,
        Command::Restore(args) => review::restore(context, args).await,
        Command::Mark(args) => mark::run(context, args).await,
        Command::Diff(args) => review::diff(context, args).await,
        Command::Publish(args) => review::publish(context, args).await,
        Command::Branches(args) => branches::list(context, args).await,
        Command::Discard(args) => branches::change(context, args, Request::Discard).await,
        Command::Revert(args) => branches::change(context, args, Request::Revert).await,
        Command::Doctor(format) => doctor::run(context, format).await,
        Command::Version(format) => about::version(format).map(|()| Exit::Done),
        Command::Completions { shell } => about::completions(shell).map(|()| Exit::Done),
        Command::Man => about::manual().map(|()| Exit::Done),
    }
}

impl Context {
    fn warn_of_unused_flags(&self) {
        if !self.typed.is_empty() && !is_described(&self.typed) {
            tracing::warn!(
                "--{}: used only together with --workspace; going by the mount's own settings",
                self.typed.join(", --")
            );
        }
    }

    async fn mirrors(&self) -> Result<Mirrors> {
        let (flags, described, absent) =
            (self.flags.clone(), is_described(&self.typed), self.absent);
        off_runtime(move || Mirrors::find(&flags, described, absent)).await
    }

    /// For the commands that do work: the mirrors that `paths` reach, each with its share of them.
    async fn select(&self, paths: &[PathBuf]) -> Result<Vec<(Target, Vec<PathBuf>)>> {
        let (mut mirrors, flags, paths) =
            (self.mirrors().await?, self.flags.clone(), paths.to_vec());
        off_runtime(move || {
            mirrors.all = mirrors.all.into_iter().map(|target| target.uncovered(&flags)).collect();
            mirrors.select(&paths)
        })
        .await
    }

    /// The same, but a path that is never synced is a bad argument, and is refused before any mirror is touched.
    async fn select_synced(&self, paths: &[PathBuf]) -> Result<Vec<(Target, Vec<PathBuf>)>> {
        let selection = self.select(paths).await?;
        selection.iter().try_for_each(|(_, paths)| rel_paths(paths).map(drop))?;
        Ok(selection)
    }

    /// One [`Link::query`].
    async fn query<T: DeserializeOwned>(&self, target: Target, request: Request) -> Result<T> {
        self.link(target).run(&self.stop, async |link| link.query(request).await).await
    }

    /// Does `work` on all of `selection` at once. A fault is one more outcome.
    async fn on_each(
        &self,
        selection: Vec<(Target, Vec<PathBuf>)>,
        work: impl AsyncFn(&mut Link, Vec<PathBuf>) -> Result<Outcome>,
    ) -> Vec<(PathBuf, Outcome)> {
        let outcomes = selection.into_iter().map(async |(target, paths)| {
            let dir = target.dir.clone();
            let outcome =
                self.link(target).run(&self.stop, async |link| work(link, paths).await).await;
            (dir, outcome.unwrap_or_else(Outcome::from))
        });
        join_all(outcomes).await
    }

    fn link(&self, target: Target) -> Link {
        Link::new(target.dir, target.settings, target.expects, Role::Command, self.board.slot())
    }

    fn patience(&self, limit: Option<Duration>) -> Patience {
        let while_advancing = Patience::while_advancing(settings::patience(&self.flags).idle);
        settings::positive(limit).map_or(while_advancing, Patience::at_most)
    }
}

/// Whether the command line describes the mount, in place of the stored settings.
fn is_described(typed: &[String]) -> bool {
    typed.iter().any(|flag| flag == "workspace")
}

/// Any report of a command, as one line of JSON that names its mirror.
fn print_json(dir: &Path, report: impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Line<'a, T> {
        local_dir: &'a Path,
        #[serde(flatten)]
        report: T,
    }
    output::json(&Line { local_dir: dir, report })
}

/// Shows each mirror's outcome, and gives the gravest.
fn conclude(outcomes: Vec<(PathBuf, Outcome)>, format: Format) -> Result<Exit> {
    let exit = outcomes.iter().map(|(_, outcome)| outcome.verdict.into()).max().unwrap_or_default();
    let several = outcomes.len() > 1;
    for (dir, mut outcome) in outcomes {
        if format.json {
            outcome.ignored.truncate(LIST_CAP);
            print_json(&dir, outcome)?;
            continue;
        }
        if several {
            outcome.message.insert_str(0, &format!("{}: ", dir.display()));
        }
        output::log_trouble(&outcome);
        if outcome.verdict == Verdict::Done {
            output::line(&outcome.message)?;
        }
    }
    Ok(exit)
}
