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

use std::{env, ffi::OsString, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use relayfile_fuse as fuse;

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
            raise_descriptor_limit();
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
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    #[cfg(target_env = "gnu")]
    return_large_buffers();
    commands::remember_inheritance();
    raise_descriptor_limit();
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_WORKERS));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()
        .map_err(|error| Fault::failed(format!("cannot start threads: {error}")))?;
    #[cfg(target_env = "gnu")]
    runtime.spawn(return_free_pages());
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
        None => daemon::run(&flags, &stop).await,
    }
}

/// A FUSE mount holds a descriptor for each file that any of its users has open.
fn raise_descriptor_limit() {
    let limit = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(limit).and_then(|(_, hard)| setrlimit(limit, hard, hard)) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

/// Once a large buffer has been freed, glibc takes later ones from each thread's heap, which keeps
/// them. Reading lazy files of 1 MiB then triples our memory. Setting the thresholds stops them rising.
#[cfg(target_env = "gnu")]
fn return_large_buffers() {
    // Above a batch of uploads, which would be slower in fresh pages.
    const LARGE_BYTES: libc::c_int = 1 << 20;
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, LARGE_BYTES), (libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES)]
    {
        // SAFETY: it takes two integers, and no other thread has started yet.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// By itself glibc returns only the end of a heap, so a daemon would stay as large as its bulkiest work.
#[cfg(target_env = "gnu")]
async fn return_free_pages() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        // SAFETY: it takes an integer, and locks each heap that it looks at.
        disk::blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}

/// A static glibc would still load the plug-ins that `nsswitch.conf` names, which were built for
/// the machine's own glibc and can crash in ours. Files and DNS are built in.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings are static and end in NUL, and no other thread has started yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
