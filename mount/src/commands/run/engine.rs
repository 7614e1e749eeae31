//! `run`'s daemon, in a process of its own, so that its death costs the command nothing.
//!
//! The two talk in lines of JSON, over a socket that is the daemon's standard output. `run` sends the
//! [`Orders`], and later, for a stop, the trouble that it has last logged. The daemon sends [`News`].

use std::{
    env,
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{self, Command},
    thread,
    time::{Duration, Instant},
};

use nix::{sys::prctl, unistd::setsid};
use relayfile_syncer::config::Face;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use crate::{
    args::Flags,
    daemon,
    exit::{Exit, Fault, Result},
    log, off_runtime,
    output::LAST_TROUBLE,
    progress, secrecy,
    signals::Stop,
};

/// The daemon's only argument.
pub const ARGUMENT: &str = "--serve-run";
/// So many deaths in a row are tried again.
const RESTARTS: u32 = 10;
/// A daemon that has lived this long ends such a row.
const HEALTHY_AGE: Duration = Duration::from_secs(60);
const RESTART_DELAY: Duration = Duration::from_millis(100);

/// `run`'s own command line and token, which no other process is shown.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub words: Vec<OsString>,
    pub token: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum News {
    /// Every root is up, with `Fuse` if they are all mounted.
    Started(Face),
    Ended(Result<Exit>),
}

/// Keeps a daemon running until `stop`, or until one has left its directory in good order.
pub async fn keep(orders: &Orders, stop: &Stop, on_start: impl FnOnce(Face)) -> Result<Exit> {
    let (mut on_start, mut deaths) = (Some(on_start), 0);
    loop {
        let began = Instant::now();
        let ended = attend(orders, stop, &mut on_start).await.map_err(|error| {
            Fault::failed(format!("cannot start the daemon's process: {error}"))
        })?;
        deaths = if began.elapsed() < HEALTHY_AGE { deaths + 1 } else { 1 };
        match ended {
            Some(Ok(Exit::Done)) => return Ok(Exit::Done),
            Some(ended) if on_start.is_some() || stop.is_requested() => return ended,
            _ if deaths <= RESTARTS => tracing::warn!("the daemon has died; starting it again"),
            _ if on_start.is_none() && deaths == RESTARTS + 1 => {
                tracing::warn!(
                    "the daemon keeps dying; nothing more is sent until the command ends"
                );
                // One more has to drain and unmount.
                stop.requested().await;
            }
            _ => return Err(Fault::unfinished("the daemon keeps dying; `flush` sends the rest")),
        }
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

/// Starts a daemon, and returns how it says that it ended.
async fn attend(
    orders: &Orders,
    stop: &Stop,
    on_start: &mut Option<impl FnOnce(Face)>,
) -> io::Result<Option<Result<Exit>>> {
    let mut socket = tokio::net::UnixStream::from_std(off_runtime(spawn).await?)?;
    let (input, mut output) = socket.split();
    let mut lines = tokio::io::BufReader::new(input).lines();
    // If a write fails the daemon has died, which the next read shows.
    output.write_all(&line_of(orders)?).await.ok();
    // A successor is let finish its start, since it has a drain to make.
    let (mut may_stop, mut is_stopping, mut ended) = (on_start.is_some(), false, None);
    loop {
        tokio::select! {
            () = stop.requested(), if may_stop && !is_stopping => {
                is_stopping = true;
                let told = line_of(&*LAST_TROUBLE.lock())?;
                output.write_all(&told).await.ok();
            }
            line = lines.next_line() => {
                match line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok()) {
                    Some(News::Started(face)) => {
                        may_stop = true;
                        on_start.take().into_iter().for_each(|on_start| on_start(face));
                    }
                    Some(News::Ended(end)) => ended = Some(end),
                    None => return Ok(ended),
                }
            }
        }
    }
}

fn spawn() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let name = env::args_os().next().unwrap_or_default();
    // Still this program after an upgrade has replaced its file. Plain files work without /proc.
    let itself = Path::new("/proc/self/exe");
    let mut command = Command::new(if itself.exists() { itself.as_os_str() } else { &name });
    command.arg0(&name).arg(ARGUMENT).stdout(OwnedFd::from(theirs));
    let mut daemon = command.spawn()?;
    log::never_relay(daemon.id());
    thread::Builder::new().name("reaper".into()).spawn(move || daemon.wait())?;
    ours.set_nonblocking(true)?;
    Ok(ours)
}

fn line_of(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok([serde_json::to_vec(message)?, vec![b'\n']].concat())
}

/// The daemon's end of the socket.
pub struct Parent(BufReader<UnixStream>);

impl Parent {
    /// The first thing that the daemon's process does.
    pub fn listen() -> io::Result<(Self, Orders)> {
        secrecy::close_memory();
        // The terminal's keys are for the command.
        setsid()?;
        prctl::set_name(c"relayfile-mount")?;
        let mut socket = BufReader::new(io::stdout().as_fd().try_clone_to_owned()?.into());
        let mut line = String::new();
        socket.read_line(&mut line)?;
        Ok((Self(socket), serde_json::from_str(&line)?))
    }

    /// Runs the daemon. Signals are the command's, so only `run` stops it.
    pub async fn serve(self, flags: &Flags) -> Result<Exit> {
        progress::bar::retire();
        let stop = Stop::manual();
        let stopper = stop.clone();
        let obey = move || {
            for told in self.0.lines().map_while(io::Result::ok) {
                *LAST_TROUBLE.lock() = serde_json::from_str(&told).unwrap_or_default();
                stopper.request();
            }
            // `run` was killed, and a mount stays up as after any crash.
            process::exit(Exit::Unfinished.code().into());
        };
        thread::Builder::new().spawn(obey).map_err(Fault::failed)?;
        // Neither line can fill the socket, and if `run` has gone this process is about to.
        let tell = |news| drop(line_of(&news).and_then(|line| io::stdout().write_all(&line)));
        let ended = daemon::run(flags, &stop, |face| tell(News::Started(face))).await;
        tell(News::Ended(ended));
        Ok(Exit::Done)
    }
}
