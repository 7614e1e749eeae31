//! What each goal must see before it starts to wait, and what it then waits for.

use relayfile_state::RelPath;

use crate::{
    bootstrap::Reach,
    engine::{
        Engine, Tick,
        agenda::{Way, within},
        displaced::Grace,
    },
    request::Goal,
};

impl Engine {
    /// Asks for the fresh look at both sides that the goal needs. Returns the goal's mark.
    pub(super) fn begin_observing(&mut self, goal: &Goal) -> Tick {
        if !matches!(goal, Goal::Paths(_)) || !self.scans.first_done {
            self.request_whole_scan();
        }
        let began = self.tick();
        match goal {
            Goal::Drain => {}
            // With no feed, only a listing could check the service, and a flush does not need one.
            Goal::Flush { .. } if self.feed.closed => {}
            Goal::Flush { .. } => self.feed.want_anchored(),
            // The bootstrap drains the feed by itself.
            Goal::Reconcile { .. } | Goal::Paths(_)
                if !self.meta.bootstrapped && !self.feed.is_failing() => {}
            _ => self.feed.want(),
        }
        if matches!(goal, Goal::Reconcile { full: true }) && self.meta.listed {
            self.want_listing();
        }
        began
    }

    pub(super) fn has_observed(&mut self, goal: &Goal, began: Tick) -> bool {
        let scanned = self.scans.is_done(began);
        match goal {
            Goal::Drain => scanned,
            Goal::Flush { .. } => scanned && self.has_checked_service(began),
            Goal::Reconcile { .. } => self.readiness.is_done() && self.catch_up(began) && scanned,
            Goal::Paths(paths) => {
                // Every listing is asked for, so that they run side by side.
                let mut known = true;
                for path in paths {
                    known &= self.peek(&path.parent(), Reach::Children);
                    known &= self.peek(path, Reach::Tree);
                }
                let current = known && (!self.meta.listed || self.catch_up(began));
                // Until then, a row may describe a file that is no longer there.
                current && self.scans.first_done
            }
        }
    }

    /// Whether the rows hold every remote change from before `began`.
    pub(super) fn is_current_since(&self, began: Tick) -> bool {
        !self.config.sync_mode.pulls()
            || (self.feed.drained > began && self.meta.listed && !self.listing.is_pending())
    }

    /// The same, and asks again if need be: the last drain may have been sent just before `began`.
    fn catch_up(&mut self, began: Tick) -> bool {
        let current = self.is_current_since(began);
        if !current && self.feed.is_idle() && !self.listing.is_pending() {
            self.feed.want();
        }
        current
    }

    /// Whether a flush has had its chance to notice that the service has lost what it stored.
    fn has_checked_service(&self, began: Tick) -> bool {
        if !self.config.sync_mode.pulls() {
            return true;
        }
        if !self.meta.listed {
            // Only the listing after a lost cursor shows whether the service still has the files.
            return !self.meta.bootstrapped || self.feed.is_failing() || self.listing.is_failing();
        }
        // With no event to anchor on, the poll has a listing do the checking.
        let checking = self.is_unanchored() && self.listing.is_awaited(began);
        let polled = self.feed.closed || self.feed.drained.max(self.feed.failed) > began;
        polled && (!checking || self.listing.is_failing())
    }

    pub(super) fn begin_settling(&mut self, goal: &Goal) {
        match goal {
            Goal::Paths(paths) => paths.iter().for_each(|path| self.fetch_first(path)),
            _ => self.end_rests(),
        }
    }

    fn fetch_first(&mut self, top: &RelPath) {
        let changed = within(&self.agenda.inbound, top).map(|(path, _)| path.clone());
        let wanted: Vec<_> = self.gaps_within(top).chain(changed).collect();
        let in_flight: Vec<_> =
            wanted.iter().filter(|path| self.agenda.reading.contains(*path)).cloned().collect();
        self.demand(wanted);
        for path in &in_flight {
            self.hurry(path);
        }
    }

    /// Whether the work that was known at `mark` is done.
    pub(super) fn has_settled(&mut self, goal: &Goal, mark: Tick) -> bool {
        let fetched = match goal {
            Goal::Paths(paths) => {
                let mut open = paths.iter().flat_map(|path| within(&self.agenda.inbound, path));
                return open.all(|(_, since)| *since > mark);
            }
            Goal::Reconcile { .. } => {
                self.readiness.is_done() && self.agenda.is_clear(Way::In, mark)
            }
            Goal::Flush { .. } | Goal::Drain => true,
        };
        if !fetched || !self.agenda.is_clear(Way::Out, mark) || self.awaits_first_cursor() {
            return false;
        }
        // A displaced file may hold a save, which then has to be sent too.
        self.inspect_all_displaced(Grace::Given);
        self.recount_conflicts();
        !self.displaced.is_stuck() && self.agenda.is_clear(Way::Out, mark)
    }
}
