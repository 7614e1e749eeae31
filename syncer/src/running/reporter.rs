//! Telling the outside how the mirror stands, in `state.json`.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use relayfile_state::{
    coverage::CoverageReport,
    ownership::Ownership,
    report::{ErrorKind, LastError, Report, Status},
};
use tokio::sync::watch;

use super::identity_file::IdentityFile;
use crate::mirror::{Shared, Stopped};

/// The least time between two writes of `state.json`, unless somebody is waiting for an answer.
const PUBLISH_GAP: Duration = Duration::from_millis(100);

pub struct Reporter {
    shared: Arc<Shared>,
    identity_file: Arc<IdentityFile>,
    reports: watch::Sender<Arc<Report>>,
    /// What is on disk, without what only the clock changes.
    published: Option<(Report, Option<CoverageReport>)>,
    next_at: Instant,
    /// When upstream's binary last found the directory in step, until this process does more than send.
    was_ready: Option<Timestamp>,
    ownership: Ownership,
}

impl Reporter {
    pub fn new(
        shared: Arc<Shared>,
        identity_file: Arc<IdentityFile>,
        reports: watch::Sender<Arc<Report>>,
        ownership: Ownership,
        was_ready: Option<Timestamp>,
    ) -> Self {
        let next_at = Instant::now();
        Self { shared, identity_file, reports, published: None, next_at, was_ready, ownership }
    }

    /// When a report that nobody is waiting for may next be written.
    pub fn next_at(&self) -> Instant {
        self.next_at
    }

    /// `state.json` has gone, so even the same report is written again.
    pub fn forget(&mut self) {
        self.published = None;
    }

    pub fn publish(
        &mut self,
        mut report: Report,
        coverage: Option<CoverageReport>,
    ) -> io::Result<()> {
        if let Some(repository) = &self.shared.repository {
            repository.amend(&mut report);
        }
        if let Some(at) = *self.shared.client.silent_at().borrow() {
            show_silence(&mut report, at);
        }
        if self.was_ready.take_if(|_| self.shared.is_fetching.load(Ordering::Acquire)).is_some() {
            self.forget();
        }
        self.next_at = Instant::now() + PUBLISH_GAP;
        if self.published.as_ref().is_some_and(|(old, was)| (old, was) == (&report, &coverage)) {
            return Ok(());
        }
        let timed = self.with_ages(report.clone());
        self.published = None;
        self.identity_file.wait_out_wipe();
        if self.identity_file.is_replaced() {
            return Err(Stopped::Replaced.into());
        }
        self.ownership
            .publish(self.left_ready(&timed).as_ref().unwrap_or(&timed), coverage.as_ref())?;
        self.published = Some((report, coverage));
        self.reports.send_replace(Arc::new(timed));
        Ok(())
    }

    /// A flush takes nothing from the disk, so it leaves a mirror that upstream made ready as it was.
    /// The index does not say so, and the next run that fetches makes sure for itself.
    fn left_ready(&self, report: &Report) -> Option<Report> {
        let is_whole = report.held_deletes.local == 0;
        let at = self.was_ready.filter(|_| is_whole && !report.is_ready())?;
        Some(Report {
            status: Status::Syncing,
            bootstrap: None,
            last_reconcile_at: Some(at),
            last_successful_reconcile_at: Some(at),
            ..report.clone()
        })
    }

    fn with_ages(&self, report: Report) -> Report {
        let now = Timestamp::now();
        let reconciled_at = report.last_successful_reconcile_at;
        let expires_at = self.shared.client.grants().expires_at();
        Report {
            reconcile_age_secs: reconciled_at
                .map(|at| now.duration_since(at).unsigned_abs().as_secs()),
            cred_expires_in_secs: expires_at.map(|at| at.duration_since(now).as_secs()),
            ..report
        }
    }
}

fn show_silence(report: &mut Report, at: Timestamp) {
    let message =
        "nothing comes from the service, even on new connections; check the network".into();
    let error = LastError { kind: ErrorKind::Offline, status_code: None, code: None, message, at };
    report.last_error.get_or_insert(error);
    report.states.offline = true;
    if report.bootstrap.is_none() {
        report.status = Status::Offline;
    }
}
