//! Keeps the spare dispatchers out of the way of a lone caller.
//!
//! The kernel gives each request to the dispatcher that has waited longest. When one program goes
//! through many files, that wakes a cold thread on another core although the last one is about to be
//! free, and doubles the time of a `grep -r`. So all dispatchers but one then take naps.

use std::{thread, time::Duration};

use parking_lot::Mutex;

use super::DISPATCHERS;

/// A thread that has opened this many files in a row is taken to be the only caller.
const LONE_OPENS: u32 = 8;
/// Also the longest that a slow call on the remaining dispatcher can hold up the others.
const NAP: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Naps(Mutex<State>);

#[derive(Default)]
struct State {
    opener: u32,
    opens: u32,
    napping: usize,
}

impl Naps {
    pub fn note_opener(&self, thread: u32) {
        let mut state = self.0.lock();
        // All threads outside our pid namespace are 0, and may be many.
        let is_same = thread == state.opener && thread != 0;
        state.opens = if is_same { state.opens.saturating_add(1) } else { 1 };
        state.opener = thread;
    }

    /// Call on a dispatcher that has replied.
    pub fn offer(&self) {
        if self.0.lock().begin_nap() {
            thread::sleep(NAP);
            self.0.lock().napping -= 1;
        }
    }
}

impl State {
    fn begin_nap(&mut self) -> bool {
        let is_spare = self.opens >= LONE_OPENS && self.napping + 1 < DISPATCHERS;
        self.napping += usize::from(is_spare);
        is_spare
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nappers(openers: &[u32]) -> usize {
        let naps = Naps::default();
        openers.repeat(100).into_iter().for_each(|thread| naps.note_opener(thread));
        (0..DISPATCHERS).filter(|_| naps.0.lock().begin_nap()).count()
    }

    #[test]
    fn a_lone_caller_keeps_one_dispatcher_and_several_keep_all() {
        assert_eq!([nappers(&[7]), nappers(&[7, 8]), nappers(&[0])], [DISPATCHERS - 1, 0, 0]);
    }
}
