//! The command that `run` runs. It shares our terminal and our process group, so that keys and job
//! control work as they do without us.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    pin::pin,
    process::{Command, ExitStatus},
    sync::atomic::{AtomicI32, Ordering},
};

use nix::{
    errno::Errno,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction},
};
use relayfile_state::Code;
use tokio::signal::unix::{SignalKind, signal};

use super::{descendants, inheritance};
use crate::{
    exit::{Fault, Result},
    off_runtime,
    secrecy::TOKEN_VARIABLES,
};

/// The variables that say where the token is.
const TOKEN_FILES: [&str; 2] = ["RELAYFILE_MOUNT_TOKEN_FILE", "RELAYFILE_MOUNT_CREDS_FILE"];
/// SIGTERM is forwarded too, and also to what the command has started.
const FORWARDED: [libc::c_int; 6] =
    [libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGTSTP];
/// As a shell reports these.
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED_BY: i32 = 128;

/// The command's id while it runs. Before that, the negated number of a signal that is due to it.
static RECIPIENT: AtomicI32 = AtomicI32::new(0);

/// Runs `words` in `dir`, and gives the status as a shell would.
pub async fn run(words: &[OsString], dir: &Path) -> Result<u8> {
    let (program, arguments) =
        words.split_first().ok_or_else(|| Fault::usage("name a command after --"))?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(dir).env("PWD", dir).env("RELAYFILE_LOCAL_DIR", dir);
    for name in TOKEN_VARIABLES.into_iter().chain(TOKEN_FILES) {
        command.env_remove(name);
    }
    let failed = |error| Fault::failed(format!("cannot supervise the command: {error}"));
    forward_signals().map_err(failed)?;
    let mut stops = signal(SignalKind::terminate()).map_err(failed)?;
    // Ignored, it would have the kernel reap the command, and its status would be lost.
    set_action(Signal::SIGCHLD, &plain(SigHandler::SigDfl)).map_err(failed)?;
    // SAFETY: it makes only system calls that are safe after a `fork`.
    unsafe { command.pre_exec(inheritance::pass_on) };
    let child = match off_runtime(move || command.spawn()).await {
        Ok(child) => child.id().cast_signed(),
        Err(error) => {
            tracing::error!(code = %Code::CannotRun, "cannot run {}: {error}; check its name and PATH", program.display());
            return Ok(if error.kind() == io::ErrorKind::NotFound {
                NOT_FOUND
            } else {
                NOT_RUNNABLE
            });
        }
    };
    let (mut ending, mut stopped) = (pin!(off_runtime(move || supervise(child))), Vec::new());
    let status = loop {
        tokio::select! {
            biased;
            status = &mut ending => break status.map_err(failed)?,
            Some(()) = stops.recv() => {
                // Found first, since they are no longer below the command once that has ended.
                let below = off_runtime(move || descendants::of(child)).await;
                [child].iter().chain(&below).for_each(|id| send(*id, libc::SIGTERM));
                stopped.extend(below);
            }
        }
    };
    off_runtime(move || descendants::await_end(stopped)).await;
    Ok(status)
}

fn forward_signals() -> io::Result<()> {
    for signal in FORWARDED {
        let forward = move |info: &libc::siginfo_t| {
            // A key's signal goes to the whole group, so the command has it already.
            if info.si_code == libc::SI_KERNEL && signal != libc::SIGHUP {
                return;
            }
            if let Err(child @ 1..) =
                RECIPIENT.compare_exchange(0, -signal, Ordering::SeqCst, Ordering::SeqCst)
            {
                send(child, signal);
            }
        };
        // SAFETY: the handler uses only an atomic and `kill`, which are safe in one.
        unsafe { signal_hook_registry::register_sigaction(signal, forward) }?;
    }
    Ok(())
}

fn send(child: libc::pid_t, signal: libc::c_int) {
    // SAFETY: it takes two integers. It fails only if the command has ended.
    unsafe { libc::kill(child, signal) };
}

/// Waits for any child: a container's first process inherits every orphan, and must reap it.
fn supervise(child: libc::pid_t) -> io::Result<u8> {
    if let due @ ..0 = RECIPIENT.swap(child, Ordering::SeqCst) {
        send(child, -due);
    }
    // An interactive shell takes the terminal for itself, and a warning of ours must not then stop us.
    set_action(Signal::SIGTTOU, &plain(SigHandler::SigIgn))?;
    let has_terminal = io::stdin().is_terminal() || io::stderr().is_terminal();
    let options = if has_terminal { libc::WUNTRACED } else { 0 };
    let awaited = if std::process::id() == 1 { -1 } else { child };
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call. nix's wrapper fails on a real-time signal's number.
        match Errno::result(unsafe { libc::waitpid(awaited, &raw mut status, options) }) {
            Ok(ended) if ended == child && libc::WIFSTOPPED(status) => stop_too()?,
            Ok(ended) if ended == child => break,
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    RECIPIENT.store(0, Ordering::SeqCst);
    let status = ExitStatus::from_raw(status);
    Ok(status.code().unwrap_or(KILLED_BY + status.signal().unwrap_or(0)) as u8)
}

/// The user's shell waits for us, so we stop as Ctrl-Z would have us do. But only after the command has,
/// which may first need the mount.
fn stop_too() -> io::Result<()> {
    let forwarding = set_action(Signal::SIGTSTP, &plain(SigHandler::SigDfl))?;
    raise(Signal::SIGTSTP)?;
    set_action(Signal::SIGTSTP, &forwarding).map(drop)
}

fn plain(handler: SigHandler) -> SigAction {
    SigAction::new(handler, SaFlags::empty(), SigSet::empty())
}

/// Returns the earlier one.
fn set_action(signal: Signal, action: &SigAction) -> io::Result<SigAction> {
    // SAFETY: each action here has no handler, or is one that was in place before.
    Ok(unsafe { sigaction(signal, action) }?)
}
