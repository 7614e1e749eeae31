//! What `state.json` is to say.

use std::collections::BTreeMap;

use relayfile_state::{
    coverage::{Coverage, CoverageReport},
    report::{
        Bootstrap, ErrorKind, FileState, HeldDeletes, LIST_CAP, Outbox, PathNote, Report,
        SCHEMA_VERSION, States, Status,
    },
};

use super::{Answering, Troubled};
use crate::{
    config::Face, departures::is_mass_delete, problem::ProblemKind, schedule::retries::Way,
};

impl Answering<'_> {
    pub fn report(&self) -> Report {
        let config = &self.config;
        let [files, records] = [ProblemKind::HeldLocal, ProblemKind::HeldRecord]
            .map(|kind| self.count_problems(|it| it.problem.kind == kind));
        let is_whole = files == 0
            && !is_mass_delete(records, self.paths.totals().all.bases, config.max_delete);
        let held_deletes = HeldDeletes {
            local: files + records,
            remote: self.count_problems(|it| it.problem.kind == ProblemKind::HeldRemote),
        };
        let refused =
            self.count_problems(|it| (it.unsent && !it.is_unpublished()) || it.problem.is_held());
        let conflicts = self.copies.open().iter().filter(|it| !it.is_invalid()).count() as u64;
        let pending =
            self.agenda.open(Way::Out).len() as u64 + self.count_problems(|it| it.is_unpublished());
        let bootstrap = self.bootstrap_report(if is_whole { 0 } else { held_deletes.local });
        let reconciled_at = self.reconciled_at();
        let stale_after =
            reconciled_at.and_then(|at| at.checked_add(config.interval.saturating_mul(2)).ok());
        let behind = !self.periodic.has_caught_up() || !self.service.is_listed();
        let states = States {
            stale: stale_after.is_some_and(|after| after < self.clock.wall()),
            offline: self.outlet.last_error().is_some_and(|error| error.kind == ErrorKind::Offline),
            syncing: behind || !self.agenda.open(Way::In).is_empty(),
            has_conflicts: conflicts > 0,
            has_pending_writeback: pending > 0,
            outbox_needs_attention: refused > 0,
        };
        let (skipped_paths, skipped_paths_total) = self.skipped_report();
        Report {
            schema_version: SCHEMA_VERSION,
            workspace_id: config.workspace.clone(),
            remote_root: config.root.to_string(),
            local_root: config.local_dir.clone(),
            mode: if config.face == Face::Fuse { "fuse" } else { "poll" }.into(),
            sync_mode: config.sync_mode.name().into(),
            interval_ms: config.interval.as_millis().try_into().unwrap_or(u64::MAX),
            writer: config.writer.clone(),
            status: bootstrap
                .as_ref()
                .map_or_else(|| self.status(&states), |bootstrap| bootstrap.phase),
            states,
            // The SDK's launcher takes this field alone for "ready".
            last_reconcile_at: self.periodic.last_attempt_at().filter(|_| bootstrap.is_none()),
            bootstrap,
            last_successful_reconcile_at: reconciled_at,
            stale_after,
            reconcile_age_secs: None,
            last_event_at: self.service.last_event().map(|(at, _)| *at),
            last_applied_revision: self.service.last_event().map(|(_, revision)| revision.clone()),
            last_error: self.outlet.last_error().cloned(),
            tracked_files: self.paths.totals().all.remote,
            pending_downloads: self.agenda.open(Way::In).len() as u64,
            pending_writeback: pending,
            pending_conflicts: conflicts,
            denied_paths: self.count_problems(|it| it.problem.is_denial()),
            held_deletes,
            outbox: Outbox { pending, needs_attention: refused, ..Outbox::default() },
            files: (!config.low_memory).then(|| self.files_report()),
            skipped_paths,
            skipped_paths_total,
            event_listener: self.service.listener(self.periodic.last_attempt_at()),
            counters: self.outlet.counters(),
            timings: self.readiness.timings().clone(),
            low_memory: config.low_memory,
            cred_expires_in_secs: None,
            branch: None,
        }
    }

    /// Nothing, for a mirror that was given no patterns and no limit.
    pub fn coverage(&self) -> Option<CoverageReport> {
        let (cache_bytes, cache_over_size) = self.cache.usage();
        (*self.scope.coverage() != Coverage::default()).then(|| CoverageReport {
            coverage: self.scope.coverage().clone(),
            pinned_paths: self.scope.pin_count() as u64,
            unlisted_directories: self.service.frontier().unlisted().len() as u64,
            cache_bytes,
            cache_over_size,
        })
    }

    /// Unset until the first reconcile is complete and committed.
    fn reconciled_at(&self) -> Option<jiff::Timestamp> {
        self.readiness.reconciled_at().filter(|_| self.readiness.is_done())
    }

    fn count_problems(&self, counts: impl Fn(&Troubled<'_>) -> bool) -> u64 {
        self.problems().filter(counts).count() as u64
    }

    /// The first that applies, in upstream's order.
    fn status(&self, states: &States) -> Status {
        [
            (states.offline, Status::Offline),
            (states.outbox_needs_attention, Status::WritebackNeedsAttention),
            (states.has_conflicts, Status::Conflict),
            (states.has_pending_writeback, Status::WritebackPending),
            (states.syncing, Status::Syncing),
            (states.stale || self.outlet.last_error().is_some(), Status::Stale),
        ]
        .into_iter()
        .find_map(|(applies, status)| applies.then_some(status))
        .unwrap_or(Status::Ready)
    }

    /// A mirror that has lost most of its files is not ready either, whoever removed them.
    fn bootstrap_report(&self, missing: u64) -> Option<Bootstrap> {
        if self.reconciled_at().is_some() && missing == 0 {
            return None;
        }
        let totals = self.paths.totals();
        let refused = self.problems().find(|it| it.problem.kind == ProblemKind::DiskRefused);
        let stall = match refused.filter(|_| self.readiness.is_refused()) {
            _ if missing > 0 => Some(format!(
                "{} files vanished from the disk; run `relayfile-mount resolve`",
                missing
            )),
            refused => refused.map(|it| format!("{} is missing: {}", it.path, it.problem.reason)),
        };
        let walker = self.service.walker();
        let listed = self.service.is_listed() && self.config.sync_mode.pulls();
        Some(Bootstrap {
            phase: if stall.is_some() { Status::Stalled } else { Status::Bootstrapping },
            files_synced: self
                .readiness
                .most_mirrored()
                .max(totals.all.mirrored)
                .saturating_sub(missing),
            files_total: listed.then_some(totals.all.remote).or_else(|| walker?.total_files()),
            bytes_synced: totals.mirrored_bytes,
            bytes_total: listed.then_some(totals.remote_bytes),
            started_at: Some(self.readiness.started().wall),
            directories_pending: walker.map_or(0, |walker| walker.spans_left() as u64),
            reason: stall.or_else(|| self.outlet.last_error().map(|error| error.message.clone())),
        })
    }

    fn files_report(&self) -> BTreeMap<String, FileState> {
        let conflicted = self.copies.open().iter().map(|conflict| &conflict.path);
        let paths = conflicted
            .chain(self.agenda.parked().keys())
            .chain(self.agenda.open(Way::Out).keys())
            .take(LIST_CAP);
        let state = |path| {
            let revision = self.paths.row(path).remote.revision().map(ToString::to_string);
            let dirty = self.agenda.is_unsent(path);
            Some((
                self.names.remote(path),
                FileState { revision, dirty, status: self.file_status(path)? },
            ))
        };
        paths.filter_map(state).collect()
    }

    fn skipped_report(&self) -> (Vec<PathNote>, u64) {
        const LAZY: &str = "a lazy repository; its files are fetched on demand";
        let local = || self.problems().filter(|it| !it.problem.is_held() && !it.is_unpublished());
        let remote =
            self.names.skipped().iter().map(|(path, reason)| (path.clone(), reason.as_str()));
        let repos =
            self.gaps.lazy_repos(self.config, self.scope, self.service.frontier().unlisted());
        let Coverage { lazy, exclude, .. } = self.scope.coverage();
        let patterns = [
            (lazy, "--lazy; what matches is fetched on demand"),
            (exclude, "--exclude; what matches is neither fetched nor sent"),
        ];
        let patterns = patterns.into_iter().flat_map(|(patterns, reason)| {
            let rules = patterns.iter().filter(|it| !it.starts_with('!'));
            rules.map(move |it| (self.config.root.join(it.trim_start_matches('/')), reason))
        });
        let total =
            patterns.clone().count() + local().count() + self.names.skipped().len() + repos.len();
        let all = patterns
            .chain(local().map(|it| (self.config.root.join(it.path), it.problem.reason.as_str())))
            .chain(remote)
            .chain(repos.into_iter().map(|repo| (repo, LAZY)));
        (
            all.take(LIST_CAP).map(|(path, reason)| PathNote::new(path, reason)).collect(),
            total as u64,
        )
    }
}
