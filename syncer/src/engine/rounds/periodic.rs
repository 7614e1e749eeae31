//! A daemon's own reconcile, once an interval: the evidence that it is still current.

use std::time::Duration;

use super::Stage;
use crate::engine::{Engine, Tick, agenda::Way, later};

/// With no feed, nothing shows that the socket has caught up; but one this far behind fails its pings.
const MAX_SOCKET_LAG: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) fn advance_periodic(&mut self) {
        if self.config.live && self.rounds.periodic_due.is_none_or(|due| due <= self.now.instant) {
            self.begin_periodic();
        }
        // With no feed, a socket that has stayed open since a listing is the evidence.
        let listening = self.feed.closed && self.socket.is_trusted() && !self.listing.is_pending();
        if let Some((began, Stage::Observing)) = self.rounds.periodic
            && self.readiness.is_done()
            && (listening || self.is_current_since(began))
        {
            self.rounds.periodic = Some((began, Stage::Settling(self.tick())));
        }
        if let Some((_, Stage::Settling(mark))) = self.rounds.periodic
            && self.agenda.is_clear(Way::In, mark)
        {
            self.rounds.periodic = None;
            self.note_reconciled();
            tracing::info!("mount sync cycle completed");
        }
    }

    fn begin_periodic(&mut self) {
        let spread = self.config.interval_jitter * (2.0 * self.rng.f64() - 1.0);
        let interval = later(self.now.instant, self.config.interval) - self.now.instant;
        self.rounds.periodic_due = Some(self.after(interval.mul_f64((1.0 + spread).max(0.1))));
        self.rounds.last_attempt_at = Some(self.now.wall);
        if let Some(error) = self.trouble.last.as_ref().filter(|_| self.rounds.periodic.is_some()) {
            tracing::warn!("mount sync cycle failed: {}", error.message);
        }
        let began = self.tick();
        self.rounds.periodic.get_or_insert((began, Stage::Observing));
        self.deletes.forget_old_arrivals(self.now.instant);
        self.forget_finished_renames();
        self.forget_reports_by_age(began);
        self.feed.losses = 0;
        self.recount_conflicts();
        self.check_identity();
        if !self.meta.bootstrapped {
            return;
        }
        // With no feed this asks for a listing, and one upon another would keep goals waiting for ever.
        if !(self.feed.closed && (self.socket.is_trusted() || self.listing.is_pending())) {
            self.feed.want();
        }
        let age = self.meta.listed_at.map(|at| self.now.wall.duration_since(at).unsigned_abs());
        let is_due = |age| self.config.audit_interval.is_some_and(|interval| age >= interval);
        if age.is_none_or(is_due) && !self.listing.is_pending() {
            self.want_listing();
        }
    }

    /// With no feed, no drain ever shows which reports can still arrive.
    fn forget_reports_by_age(&mut self, tick: Tick) {
        let now = self.now.instant;
        if let Some((old, _)) = self.rounds.lag_mark.take_if(|(_, at)| now >= *at + MAX_SOCKET_LAG)
            && self.feed.closed
        {
            self.forget_old_reports(old);
        }
        self.rounds.lag_mark.get_or_insert((tick, now));
    }
}
