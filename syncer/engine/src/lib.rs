//! One mirror's state machine.
//!
//! The engine is told what happened, looks at the disk, and says what to ask of the service. It has
//! no thread, socket or clock of its own, so a simulation can decide the order of everything.
//!
//! [`Engine`] only coordinates. An input goes to the part that owns it, which puts paths on the
//! worklist; each of those is examined, decided on and given to the part that acts.
//!
//! | Job | Part |
//! |---|---|
//! | What is known of each path | `paths`, with `names` for its remote spelling |
//! | What is known of the service, and resets | `service` |
//! | What is on disk | `scan` |
//! | What may leave, and what may arrive | `policy` |
//! | Deletes, holds and renames | `departures` |
//! | The next step for a path | `view` gathers the facts, and `decide` is a pure function of them |
//! | Taking that step | `execute`, with `chores` for what is slow |
//! | Destroying bytes, here or on the service | `custody` |
//! | Queues, retries, goals and commits | `schedule` |
//! | Files that are not fetched yet | `gaps` |
//! | Lazy files that are on disk, and their eviction | `cache`, with `terms` for patterns that change |
//! | Saying how things stand | `answers`, `outlet` for effects and errors, and `passage` for the history |
//!
//! This file has the turn and the step; `start`, `inputs` and `requests` have the rest of `Engine`, and
//! `ports` has what its host gives it and gets back.

#![forbid(unsafe_code)]
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "a test needs a first instant"))]

mod answers;
pub mod backoff;
pub mod bootstrap;
pub mod branch;
mod cache;
mod chores;
mod clock;
pub mod config;
pub mod conventions;
pub mod custody;
mod decide;
mod departures;
mod execute;
mod gap_requests;
mod gaps;
mod inputs;
pub mod local;
pub mod merge;
mod names;
mod outlet;
mod passage;
mod paths;
pub mod patterns;
pub mod plan;
pub mod policy;
mod ports;
mod problem;
pub mod remote;
pub mod request;
mod requests;
mod rights;
mod scan;
mod schedule;
pub mod scope;
mod service;
mod start;
mod terms;
mod view;
mod work;

use std::time::Instant;

use self::schedule::agenda::Gate;
pub use self::{
    answers::Unsent,
    cache::{EvictedFiles, EvictionHook},
    chores::{Chore, Done},
    departures::Matching,
    execute::send::Part,
    execute::{copies::strip_invalid_suffix, place::name_to_keep},
    gaps::Ticket,
    names::{Names, short_name, short_path},
    passage::{Agreed, Passage, Shown},
    paths::revision_number,
    ports::{CallId, Effect, Ledger, Now, WRITE_INVALID},
    scan::is_synced,
    service::SocketNews,
    start::Past,
};
use crate::{config::Config, local::Disk, scope::Scope};

pub struct Engine {
    config: Config,
    scope: Scope,
    amendments: terms::Amendments,
    cache: cache::Cache,
    disk: Box<dyn Disk>,
    ledger: Box<dyn Ledger>,
    clock: clock::Clock,
    outlet: outlet::Outlet,
    chores: chores::Chores,
    rights: rights::Rights,
    names: Names,
    paths: paths::Paths,
    service: service::Service,
    scanner: scan::Scanner,
    departures: departures::Departures,
    gaps: gaps::Gaps,
    fetcher: execute::fetch::Fetcher,
    placer: execute::place::Placer,
    sender: execute::send::Sender,
    copies: execute::copies::Copies,
    agenda: schedule::agenda::Agenda,
    calls: schedule::calls::Calls,
    goals: schedule::goals::Goals,
    periodic: schedule::periodic::Periodic,
    readiness: schedule::readiness::Readiness,
    checkpoint: schedule::checkpoint::Checkpoint,
    is_turn_cut_short: bool,
}

impl Engine {
    /// Call before telling the engine anything.
    pub fn set_time(&mut self, now: Now) {
        self.clock.set(now);
        self.outlet.set_time(now);
    }

    /// Does whatever is due, and returns what the outside must do. Call after telling it something,
    /// and at [`Engine::next_wake`].
    pub fn advance(&mut self) -> Vec<Effect> {
        let now = self.clock.instant();
        self.scanner.set_flushing(self.goals.wants_sending());
        while let Some(path) = self.agenda.pop_due(now) {
            self.scanning().wake(&path);
        }
        self.scanning().run();
        self.work();
        if self.scanning().end_first_scan() {
            self.readiness.time("scan", now);
            self.on_first_scan();
        }
        self.review_departures();
        self.inspect_due();
        self.work();
        self.showing().serve_requests();
        self.make_room(0);
        self.work();
        let was_ready = self.readiness.is_done();
        self.advance_readiness();
        // Ready is reported as it was found. A goal's fresh look may unpark a path that is named as left out.
        self.is_turn_cut_short = self.readiness.is_done() && !was_ready;
        if self.is_turn_cut_short {
            return self.outlet.take_effects();
        }
        self.advance_periodic();
        self.advance_goals();
        self.scanner.set_flushing(self.goals.wants_sending());
        self.start_calls();
        self.checkpoint_if_due();
        self.chores.end_turn(&self.agenda);
        if self.outlet.last_error().is_some() && !self.is_failing() {
            self.outlet.forget_error();
        }
        self.outlet.take_effects()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        let now = self.clock.instant();
        let features = self.agenda.behind(Gate::Features).next().map(|_| self.features_due());
        [
            self.is_turn_cut_short.then_some(now),
            self.agenda.next_due(),
            self.scanner.next_due(now),
            self.departures.next_due(now),
            self.placer.next_due(),
            self.calls.next_due(now),
            self.service.next_due(now),
            self.gaps.next_due(now),
            self.cache.next_due(),
            self.fetcher.next_due(now),
            self.checkpoint.next_due(),
            self.periodic.next_due(),
            self.goals.next_due(self.progressed_at()),
            features.filter(|due| *due > now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn features_due(&self) -> Instant {
        self.readiness.started().instant + view::FEATURES_PATIENCE
    }

    fn start_calls(&mut self) {
        let now = self.clock.instant();
        if self.service.gives_up_on_features(self.features_due(), now) {
            self.agenda.open_gate(Gate::Features);
            self.work();
        }
        let exporting = self.fetcher.is_exporting_all(now);
        self.intake().start_calls(exporting);
        self.take_findings();
        // A single run that was asked only for some files sends nothing.
        if self.config.live || self.goals.wants_sending() {
            self.start_writes();
        }
        if self.cache.wants_marks() {
            self.request_commit();
        }
        // A disk that takes no commit must not keep readers waiting.
        if !self.cache.awaits_marks() || self.checkpoint.is_failing() {
            self.fetching().start_calls();
        }
    }

    fn is_failing(&self) -> bool {
        self.service.is_failing()
            || self.scanner.is_failing()
            || self.checkpoint.is_failing()
            || self.agenda.is_failing()
            || self.placer.is_stuck()
    }
}
