//! The `relayfile-mount` program: what stands between a launcher or a person and the engine.
//!
//! A run is a daemon, a one-shot mode or a command. The last two reach a mirror through a
//! `link`, which does the work here or hands it to the directory's `owner` over `control`.

pub mod args;
mod commands;
mod control;
mod daemon;
mod disk;
mod exit;
mod head_start;
mod lease;
mod link;
mod log;
mod one_shot;
mod output;
mod owner;
mod progress;
mod secrecy;
mod settings;
mod signals;
mod tuning;

use std::{env, ffi::OsString, thread};

use relayfile_fuse as fuse;
use relayfile_syncer::remote::off_runtime;

pub use crate::exit::Exit;
use crate::{
    args::{Invocation, values::Secret},
    commands::run_engine::{self, Parent},
    exit::{Fault, Result},
    signals::Stop,
};

const NAME: &str = "relayfile-mount";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMMIT: &str = env!("RELAYFILE_BUILD_COMMIT");

/// The engine and FUSE have threads of their own; these only move bytes to and from the network.
const MAX_WORKERS: usize = 2;

/// Runs the program with `words`, which follow its name.
pub fn run(words: impl IntoIterator<Item = OsString>) -> Exit {
    let words: Vec<_> = words.into_iter().collect();
    match words.first().and_then(|word| word.to_str()) {
        Some(fuse::FACE_ARGUMENT) => {
            tuning::apply();
            // It has no output, and its engine reports that it ended.
            fuse::serve().map_or(Exit::Failed, |()| Exit::Done)
        }
        Some(run_engine::ARGUMENT) => Parent::listen().map_or(Exit::Usage, |(parent, orders)| {
            run_with(orders.words, Some((parent, orders.token)))
        }),
        _ => {
            head_start::publish(&words);
            run_with(words, None)
        }
    }
}

/// With a `parent` and its token, this is the daemon of the `run` that was given `words`.
fn run_with(words: Vec<OsString>, parent: Option<(Parent, Option<String>)>) -> Exit {
    let mut invocation = match args::parse(words.clone(), |name| env::var_os(name)) {
        Ok(invocation) => invocation,
        Err(answer) => {
            // Probes pipe the help into `grep -q`, which may hang up before the end.
            answer.print().ok();
            return if answer.use_stderr() { Exit::Usage } else { Exit::Done };
        }
    };
    secrecy::wipe_token(invocation.flags.service.token.as_ref());
    log::install(&invocation);
    let parent = parent.map(|(parent, token)| {
        invocation.flags.service.token = token.map(Secret);
        parent
    });
    let is_json = invocation.is_json;
    let ended = if invocation.flags.version {
        output::line(VERSION).map(|()| Exit::Done)
    } else {
        run_async(dispatch(invocation, words, parent))
    };
    ended.unwrap_or_else(|fault| output::fault(fault, is_json))
}

fn run_async(work: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    commands::remember_inheritance();
    tuning::apply();
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_WORKERS));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()
        .map_err(|error| Fault::failed(format!("cannot start threads: {error}")))?;
    #[cfg(target_env = "gnu")]
    runtime.spawn(tuning::return_free_pages());
    let ended = runtime.block_on(work);
    // Whatever had to be finished was awaited; a name lookup still under way must not delay the exit.
    runtime.shutdown_background();
    progress::bar::erase();
    ended
}

async fn dispatch(
    invocation: Invocation,
    words: Vec<OsString>,
    parent: Option<Parent>,
) -> Result<Exit> {
    let stop = Stop::on_signals()?;
    if let Some(parent) = parent {
        return parent.serve(&invocation.flags).await;
    }
    for warning in &invocation.warnings {
        tracing::warn!("{warning}");
    }
    let Invocation { flags, command, typed, .. } = invocation;
    if let Some(command) = command {
        return commands::run(command, flags, (words, typed), stop).await;
    }
    let idle = flags.without_effect();
    if !idle.is_empty() {
        tracing::info!("accepted, but without effect in this run: {}", idle.join(", "));
    }
    match flags.one_shot() {
        Some(mode) => one_shot::run(mode, &flags, &stop).await,
        None => daemon::run(&flags, &stop, drop).await,
    }
}
