//! What this process was started with and has since changed, which the command gets as it was.

use std::{io, mem::MaybeUninit, ptr, sync::OnceLock};

use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

static INHERITED: OnceLock<Inheritance> = OnceLock::new();

struct Inheritance {
    descriptors: Option<(rlim_t, rlim_t)>,
    ignored_signals: Vec<libc::c_int>,
}

/// Call it before any limit is raised or handler installed.
pub fn remember() {
    // Rust has made SIGPIPE ignored before `main`, so how that was is not known.
    let signals = (1..libc::SIGRTMIN()).filter(|it| *it != libc::SIGPIPE && is_ignored(*it));
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).ok();
    INHERITED.get_or_init(|| Inheritance { descriptors, ignored_signals: signals.collect() });
}

fn is_ignored(signal: libc::c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action it only reads, and all zeros are a valid `sigaction`.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Runs between `fork` and `exec`, so it neither allocates nor locks.
pub fn pass_on() -> io::Result<()> {
    let Some(Inheritance { descriptors, ignored_signals }) = INHERITED.get() else { return Ok(()) };
    for signal in ignored_signals {
        // SAFETY: it installs no handler, and this signal has been ignored before.
        unsafe { libc::signal(*signal, libc::SIG_IGN) };
    }
    Ok(descriptors.map_or(Ok(()), |(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft, hard))?)
}
