//! Tells a service manager how the daemon is doing, by the `sd_notify` protocol.

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    time::Duration,
};

use tokio::sync::watch;

use crate::{
    output::escape,
    progress::{self, Pulse},
    signals::Stop,
};

/// What each advance of the bootstrap adds to the start timeout: the same as a one-shot's patience.
const START_EXTENSION: Duration = Duration::from_secs(90);

pub async fn notify(mut board: watch::Receiver<Vec<Pulse>>, stop: Stop) {
    let Some(mut manager) = Manager::find() else { return };
    let mut told = Told::default();
    board.mark_changed();
    while let Some(Ok(())) = stop.unless_requested(board.changed()).await {
        let (message, now_told) = told.news(&board.borrow_and_update());
        if message.is_empty() || manager.tell(&message) {
            told = now_told;
        }
    }
    manager.tell("STOPPING=1\nSTATUS=sending the last changes\n");
}

/// This process's id, if it reports to a service manager.
pub fn managed_id() -> Option<u32> {
    Manager::find().map(|_| std::process::id())
}

/// Has the manager watch `successor` from now on, and not take this process's exit for the unit's.
pub fn hand_over(successor: u32) {
    Manager::find().map(|mut manager| manager.tell(&format!("MAINPID={successor}\n")));
}

struct Manager {
    address: OsString,
    /// Whether the last message arrived, so that a run of failures costs one warning.
    reachable: bool,
}

impl Manager {
    fn find() -> Option<Self> {
        let address = env::var_os("NOTIFY_SOCKET").filter(|address| !address.is_empty())?;
        Some(Self { address, reachable: true })
    }

    /// Says whether the message arrived.
    fn tell(&mut self, message: &str) -> bool {
        let sent = send(&self.address, message);
        if self.reachable
            && let Err(error) = &sent
        {
            tracing::warn!("cannot reach the service manager at NOTIFY_SOCKET: {error}");
        }
        self.reachable = sent.is_ok();
        self.reachable
    }
}

/// Never waits: what a busy manager has no room for is said again with the next news.
fn send(address: &OsStr, message: &str) -> io::Result<()> {
    let address = match address.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(address),
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(message.as_bytes(), &address?).map(drop)
}

/// What the service manager knows so far.
#[derive(Default)]
struct Told {
    ready: bool,
    status: String,
    advance: u64,
    beats: Vec<u64>,
}

impl Told {
    /// What is to be said about `pulses`, and what will be known once it has been.
    fn news(&self, pulses: &[Pulse]) -> (String, Self) {
        let beaten = |(index, pulse): (usize, &Pulse)| {
            pulse.beats > self.beats.get(index).copied().unwrap_or(0)
        };
        // One engine that is stuck must starve the watchdog, however busy the others are.
        let alive = pulses.iter().enumerate().all(beaten);
        let now = Self {
            ready: self.ready || pulses.iter().all(|pulse| pulse.report.is_ready()),
            status: status(pulses),
            advance: progress::advance(pulses),
            beats: if alive {
                pulses.iter().map(|pulse| pulse.beats).collect()
            } else {
                self.beats.clone()
            },
        };
        let lines = [
            (now.status != self.status, format!("STATUS={}\n", now.status)),
            (now.ready && !self.ready, "READY=1\n".into()),
            (
                !now.ready && now.advance != self.advance,
                format!("EXTEND_TIMEOUT_USEC={}\n", START_EXTENSION.as_micros()),
            ),
            (alive, "WATCHDOG=1\n".into()),
        ];
        (lines.into_iter().filter_map(|(due, line)| due.then_some(line)).collect(), now)
    }
}

fn status(pulses: &[Pulse]) -> String {
    let reports = || pulses.iter().map(|pulse| &pulse.report);
    let mut status = match progress::bootstrap(pulses) {
        Some(bootstrap) => format!("bootstrapping: {}", progress::files(&bootstrap)),
        None => format!(
            "{} files, {} to upload, {} in conflict",
            reports().map(|report| report.tracked_files).sum::<u64>(),
            reports().map(|report| report.pending_writeback).sum::<u64>(),
            reports().map(|report| report.pending_conflicts).sum::<u64>(),
        ),
    };
    if let Some(error) = reports().find_map(|report| report.last_error.as_ref()) {
        status += &format!("; {}", escape(&error.message));
    }
    status
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use relayfile_state::report::{Bootstrap, Report};

    use super::*;

    fn pulse(ready: bool, advance: u64, beats: u64) -> Pulse {
        let (bootstrap, reconciled) =
            ((!ready).then(Bootstrap::default), ready.then(jiff::Timestamp::now));
        let report =
            Report { bootstrap, last_successful_reconcile_at: reconciled, ..Report::default() };
        Pulse { report: Arc::new(report), advance, beats }
    }

    #[test]
    fn each_signal_waits_for_every_root_to_have_earned_it() {
        let mut told = Told::default();
        for (pulses, expected) in [
            ([pulse(true, 1, 1), pulse(false, 0, 0)], vec!["STATUS", "EXTEND_TIMEOUT_USEC"]),
            ([pulse(true, 1, 2), pulse(false, 0, 1)], vec!["WATCHDOG"]),
            ([pulse(true, 1, 3), pulse(false, 0, 1)], vec![]),
            ([pulse(true, 1, 3), pulse(true, 9, 2)], vec!["STATUS", "READY", "WATCHDOG"]),
            ([pulse(true, 2, 3), pulse(true, 9, 2)], vec![]),
        ] {
            let message;
            (message, told) = told.news(&pulses);
            assert_eq!(
                message.lines().filter_map(|line| line.split('=').next()).collect::<Vec<_>>(),
                expected
            );
        }
    }
}
