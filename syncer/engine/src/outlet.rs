//! What the parts tell the outside: effects, counts, progress, and the last thing that went wrong.
//!
//! No part decides anything by what is in here.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

use relayfile_state::{
    Code, RelPath,
    report::{Counters, ErrorKind, LastError},
};

use super::{Effect, Now};
use crate::{
    config::{Config, Face},
    remote::{Failure, FailureKind},
};

/// A failure of one kind is logged no more often than this.
const LOG_GAP: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Outlet {
    local_dir: PathBuf,
    face: Face,
    now: Now,
    effects: Vec<Effect>,
    counters: Counters,
    /// Rises whenever work advances, and at no other time.
    progress: (u64, Instant),
    last_error: Option<LastError>,
    /// A single run is ending unfinished, so its last error stays for whoever reads the state next.
    gave_up: bool,
    /// By kind of failure and status; local errors have neither.
    logged_at: BTreeMap<(Option<u8>, Option<u16>), Instant>,
    refusal: Option<Failure>,
}

impl Outlet {
    pub fn new(config: &Config, now: Now) -> Self {
        Self {
            local_dir: config.local_dir.clone(),
            face: config.face,
            now,
            effects: Vec::new(),
            counters: Counters::default(),
            progress: (0, now.instant),
            last_error: None,
            gave_up: false,
            logged_at: BTreeMap::new(),
            refusal: None,
        }
    }

    pub fn set_time(&mut self, now: Now) {
        self.now = now;
    }

    pub fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// The path has changed on disk or as a gap, so a FUSE mount must forget what it has cached.
    pub fn changed(&mut self, path: &RelPath) {
        if self.face == Face::Fuse {
            self.emit(Effect::Changed(path.clone()));
        }
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn count(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub fn note_progress(&mut self) {
        self.progress = (self.progress.0 + 1, self.now.instant);
    }

    /// How often work has advanced, and when it last did.
    pub fn progress(&self) -> (u64, Instant) {
        self.progress
    }

    pub fn last_error(&self) -> Option<&LastError> {
        self.last_error.as_ref()
    }

    /// Why something has not happened yet.
    pub fn delay(&self) -> Code {
        match self.last_error().map(|error| (error.kind, error.status_code)) {
            Some((ErrorKind::Offline, _)) => Code::Offline,
            Some((_, Some(401))) => Code::Unauthorized,
            Some((_, Some(403))) => Code::Forbidden,
            Some((ErrorKind::Http, _)) => Code::Rejected,
            _ => Code::Unfinished,
        }
    }

    /// For the end of a sentence about something that has not happened yet.
    pub fn postscript(&self) -> String {
        self.last_error()
            .map(|error| format!("; last error: {}", error.message))
            .unwrap_or_default()
    }

    pub fn report_failure(&mut self, failure: &Failure) {
        let kind = if failure.is_transient() { ErrorKind::Offline } else { ErrorKind::Http };
        let (status_code, code) = (failure.status, failure.code.clone());
        let error = LastError { kind, status_code, code, ..self.local_error(failure.to_string()) };
        self.record(Some(failure.kind), error);
        if failure.kind == FailureKind::Unauthorized {
            self.refuse_goals(failure);
        }
    }

    /// The service has refused something that every goal needs.
    pub fn refuse_goals(&mut self, failure: &Failure) {
        self.refusal = Some(failure.clone());
    }

    pub fn take_refusal(&mut self) -> Option<Failure> {
        self.refusal.take()
    }

    pub fn report_disk_error(&mut self, what: &str, error: &io::Error) {
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some space, and it carries on by itself"
            }
            _ => "it is tried again",
        };
        let dir = self.local_dir.display();
        self.report_local_error(format!("{what} in {dir}: {error}; {remedy}"));
    }

    pub fn report_local_error(&mut self, message: String) {
        self.record(None, self.local_error(message));
    }

    /// A single run ends without reaching its goal, and its state must say why.
    pub fn give_up(&mut self, message: &str) {
        self.gave_up = true;
        let error = self.local_error(message.into());
        self.last_error.get_or_insert(error);
    }

    /// Nothing is failing any more.
    pub fn forget_error(&mut self) {
        self.last_error.take_if(|_| !self.gave_up);
    }

    fn local_error(&self, message: String) -> LastError {
        let at = self.now.wall;
        LastError { kind: ErrorKind::Error, status_code: None, code: None, message, at }
    }

    fn record(&mut self, kind: Option<FailureKind>, error: LastError) {
        let (now, key) = (self.now.instant, (kind.map(|kind| kind as u8), error.status_code));
        if self.logged_at.get(&key).is_none_or(|at| now >= *at + LOG_GAP) {
            self.logged_at.insert(key, now);
            let code = kind.map_or(Code::Disk, FailureKind::code);
            tracing::warn!(%code, "{}", error.message);
        }
        self.last_error = Some(error);
    }
}
