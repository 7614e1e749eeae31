//! A short run's way to one mirror: through its owner if it has one, and as its owner if not.
//!
//! Owners come and go at any moment, so each request is repeated until one of the two ways answers it.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use futures_util::future::LocalBoxFuture;
use relayfile_state::Code;
use relayfile_syncer::request::{Goal, Outcome, Patience};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::{
    args::{Conflicts, DEFAULT_BASE_URL},
    control::{Expectation, Guest, Handover, Request},
    exit::{Fault, Result},
    lease,
    owner::{self, Claim, Owner, Role},
    progress::Slot,
    settings::Settings,
    signals::Stop,
};

/// An owner listens within milliseconds of taking the lock, unless it first has a large state to take over.
const OWNER_START_LIMIT: Duration = Duration::from_secs(30);
/// An owner that is just starting has a private folder, and not yet the socket for other users.
const CLOSED_FOLDER_LIMIT: Duration = Duration::from_secs(2);
pub const RETRY_EVERY: Duration = Duration::from_millis(10);
/// A guest may have no token with which to take over, so a finished run stays a little for it.
const GUEST_GRACE: Duration = Duration::from_secs(2);
/// A daemon that waits for the directory tries for it several times in this long.
const SUCCESSOR_WAIT: Duration = Duration::from_millis(200);

pub struct Link {
    guest: Guest,
    /// An error matters only if this process has to do the work itself.
    settings: Result<Settings>,
    role: Role,
    /// Kept here, so that an engine whose start was interrupted is still stopped in order.
    starting: Option<LocalBoxFuture<'static, Result<Owner>>>,
    owner: Option<Owner>,
}

impl Link {
    pub fn new(
        dir: PathBuf,
        settings: Result<Settings>,
        expects: Option<Expectation>,
        role: Role,
        slot: Slot,
    ) -> Self {
        Self { guest: Guest { dir, expects, slot }, settings, role, starting: None, owner: None }
    }

    pub fn dir(&self) -> &Path {
        &self.guest.dir
    }

    pub fn guest(&self) -> &Guest {
        &self.guest
    }

    pub fn settings(&self) -> Result<&Settings> {
        self.settings.as_ref().map_err(Clone::clone)
    }

    /// Does `work`, unless a signal interrupts it, and then lets go of the directory.
    pub async fn run<T>(
        mut self,
        stop: &Stop,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let done = stop.unless_requested(work(&mut self)).await;
        self.finish_starting().await?;
        if let Some(owner) = self.owner {
            owner.close(if done.is_some() { GUEST_GRACE } else { Duration::ZERO }).await;
        }
        done.unwrap_or_else(|| {
            Err(Fault::interrupted("interrupted by a signal; the next sync carries on"))
        })
    }

    pub async fn reach(&mut self, goal: Goal, patience: Patience) -> Result<Outcome> {
        self.ask(Request::Reach(goal, patience)).await
    }

    /// With no word on `conflicts` it is the last flush of a sandbox, which stores our side of each.
    pub async fn flush(
        &mut self,
        goal: Goal,
        conflicts: Option<Conflicts>,
        patience: Patience,
    ) -> Result<Outcome> {
        match conflicts {
            None => self.ask(Request::Teardown(goal, patience)).await,
            Some(Conflicts::Both) => self.ask(Request::FlushBoth(patience)).await,
            Some(Conflicts::Hold) => self.reach(goal, patience).await,
        }
    }

    /// For a request whose answer may be the [`Outcome`] that prevented one.
    pub async fn query<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.ask::<Result<T, Outcome>>(request).await?.map_err(Fault::of)
    }

    pub async fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let began = Instant::now();
        let mut last_heard = began;
        loop {
            if self.owner.is_none()
                && let Some(claim) = self.claim().await?
            {
                let (settings, slot) = (self.settings()?.clone(), self.guest.slot.clone());
                self.starting = Some(Box::pin(Owner::start(settings, claim, self.role, slot)));
                self.finish_starting().await?;
            }
            let mut request = request.clone();
            if let Request::Reach(_, patience) = &mut request {
                *patience = patience.after(began.elapsed());
            }
            if let Some(owner) = &self.owner {
                // Boxed, or the state of every kind of request would lie within each caller's.
                let answer = Box::pin(owner.host.answer(request)).await?;
                return serde_json::from_value(answer).map_err(Fault::failed);
            }
            match self.guest.ask(request).await? {
                Handover::Answered(answer) => return Ok(answer),
                Handover::Dropped => last_heard = Instant::now(),
                Handover::Unheard(error) => self.keep_waiting(&error, last_heard)?,
            }
            sleep(RETRY_EVERY).await;
        }
    }

    /// Lets go of the directory, if this process has it. Says whether a daemon then took it.
    pub async fn hand_over(&mut self) -> bool {
        let Some(owner) = self.owner.take() else { return false };
        owner.close(GUEST_GRACE).await;
        sleep(SUCCESSOR_WAIT).await;

        matches!(self.claim().await, Ok(None))
    }

    async fn claim(&self) -> Result<Option<Claim>> {
        let permissions = self.settings().map(|it| it.config.permissions).unwrap_or_default();
        owner::claim(self.dir(), permissions).await
    }

    async fn finish_starting(&mut self) -> Result<()> {
        if let Some(starting) = &mut self.starting {
            let started = starting.await;
            self.starting = None;
            self.owner = Some(started?);
        }
        Ok(())
    }

    fn keep_waiting(&self, error: &std::io::Error, last_heard: Instant) -> Result<()> {
        let problem =
            format!("cannot reach the process that owns {}: {error}", self.dir().display());
        if error.kind() == std::io::ErrorKind::PermissionDenied
            && last_heard.elapsed() > CLOSED_FOLDER_LIMIT
        {
            return Err(Fault::failed(format!("{problem}; run this as the user who mounts it"))
                .because(Code::Owned));
        }
        if last_heard.elapsed() > OWNER_START_LIMIT {
            return Err(Fault::unfinished(format!("{problem}; restart it if this lasts"))
                .because(Code::Unresponsive));
        }
        Ok(())
    }
}

impl Expectation {
    pub fn of(settings: &Settings) -> Self {
        let base_url = &settings.service.base_url;
        Self {
            workspace: settings.config.workspace.clone(),
            root: settings.config.root.clone(),
            server: (base_url != DEFAULT_BASE_URL).then(|| lease::server(base_url)),
            sync_mode: None,
            review: settings.safeguards.review,
            branch: settings.safeguards.branch.clone(),
            exclude: settings.coverage.exclude.clone(),
            safeguards: None,
        }
    }
}
