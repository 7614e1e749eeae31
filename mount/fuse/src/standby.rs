//! Spares a lone caller the time that it takes to wake a dispatcher.
//!
//! The kernel gives each request to the dispatcher that has waited longest. When one program goes
//! through many files, that wakes a cold thread on another core although the last one is about to be
//! free, and doubles the time of a `grep -r`. So all dispatchers but one then stand by. In a virtual
//! machine, waking even that one costs more than serving the request, so it stays up for the next.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::DISPATCHERS;

/// A thread that has opened this many files in a row is taken to be the only caller.
const LONE_OPENS: u32 = 8;
/// Also the longest that a slow call on the remaining dispatcher can hold up the others.
const SLEEP: Duration = Duration::from_millis(10);
/// Long enough for the caller to be woken, search a small file, and ask again.
const SPIN: Duration = Duration::from_micros(120);

#[derive(Default)]
pub struct Standby {
    state: Mutex<State>,
    /// Where the requests come from.
    device: OnceLock<OwnedFd>,
}

#[derive(Default)]
struct State {
    opener: u32,
    opens: u32,
    sleeping: usize,
}

/// Held while a request is served. If the other dispatchers stand by, dropping it watches for the next.
pub struct Turn<'a>(&'a Standby);

impl Standby {
    pub fn connect(&self, device: OwnedFd) {
        self.device.get_or_init(|| device);
    }

    pub fn note_opener(&self, thread: u32) {
        let mut state = self.state.lock();
        // All threads outside our pid namespace are 0, and may be many.
        let is_same = thread == state.opener && thread != 0;
        state.opens = if is_same { state.opens.saturating_add(1) } else { 1 };
        state.opener = thread;
    }

    pub fn turn(&self) -> Turn<'_> {
        Turn(self)
    }

    /// Call on a dispatcher that has replied.
    pub fn offer(&self) {
        if self.state.lock().begin_sleep() {
            thread::sleep(SLEEP);
            self.state.lock().sleeping -= 1;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Standby { state, device } = self.0;
        let Some(device) = device.get().filter(|_| state.lock().is_one_awake()) else { return };
        let until = Instant::now() + SPIN;
        let mut requests = [PollFd::new(device.as_fd(), PollFlags::POLLIN)];
        // An error ends the watch too, and the read that follows reports it.
        while poll(&mut requests, PollTimeout::ZERO) == Ok(0) && Instant::now() < until {
            thread::yield_now();
        }
    }
}

impl State {
    fn is_one_awake(&self) -> bool {
        self.sleeping + 1 == DISPATCHERS
    }

    fn begin_sleep(&mut self) -> bool {
        let is_spare = self.opens >= LONE_OPENS && !self.is_one_awake();
        self.sleeping += usize::from(is_spare);
        is_spare
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sleepers(openers: &[u32]) -> usize {
        let standby = Standby::default();
        openers.repeat(100).into_iter().for_each(|thread| standby.note_opener(thread));
        (0..DISPATCHERS).filter(|_| standby.state.lock().begin_sleep()).count()
    }

    #[test]
    fn a_lone_caller_keeps_one_dispatcher_and_several_keep_all() {
        assert_eq!([sleepers(&[7]), sleepers(&[7, 8]), sleepers(&[0])], [DISPATCHERS - 1, 0, 0]);
    }
}
