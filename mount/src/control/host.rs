//! An owner's answers, the same for its own process and for guests.

use std::{io, path::PathBuf, time::Duration};

use parking_lot::Mutex;
use relayfile_state::RelPath;
use relayfile_syncer::{
    Conflicts, Mirror, Viewer,
    config::Face,
    patterns::Patterns,
    request::{Goal, Outcome, Patience, Verdict},
};
use serde_json::{Value, json};
use tokio::sync::{SetOnce, watch};

use super::{Request, Tenure};
use crate::{
    exit::{Fault, Result},
    lease,
    progress::Slot,
    settings::Settings,
};

/// How long a request waits for something to happen, before its guest must ask again.
pub(super) const WATCH: Duration = Duration::from_secs(5);

pub struct Host {
    pub mirror: Mirror,
    pub(super) dir: PathBuf,
    pub(super) slot: Slot,
    /// As [`lease::server`] spells it.
    pub(super) server: String,
    pub(super) tenure: Mutex<Tenure>,
    /// Whether the directory shows what its users are meant to see.
    is_up: watch::Sender<bool>,
    /// As [`Request::StepAside`] gives it.
    pub successor: SetOnce<Option<u32>>,
}

impl Host {
    pub fn new(mirror: Mirror, settings: &Settings, tenure: Tenure, slot: Slot) -> Self {
        let (dir, server) = (settings.dir.clone(), lease::server(&settings.service.base_url));
        let is_up = watch::Sender::new(mirror.config().face == Face::Plain);
        Self {
            mirror,
            dir,
            slot,
            server,
            tenure: Mutex::new(tenure),
            is_up,
            successor: SetOnce::new(),
        }
    }

    pub fn announce_mount(&self) {
        self.is_up.send_replace(true);
    }

    /// Lets the next daemon wait for this one, where it would have exited.
    pub fn announce_leaving(&self) {
        *self.tenure.lock() = Tenure::Passing;
    }

    /// Fails only if the engine has stopped.
    pub async fn answer(&self, request: Request) -> Result<Value> {
        self.answer_to(request, None, WATCH).await
    }

    pub(super) async fn answer_to(
        &self,
        request: Request,
        viewer: Option<Viewer>,
        wait: Duration,
    ) -> Result<Value> {
        let mirror = &self.mirror;
        Ok(match request {
            Request::Tenure => json!(*self.tenure.lock()),
            Request::StepAside(pid) => {
                self.announce_leaving();
                // Of two that ask at once, the first to take the directory replaces this one.
                self.successor.set(pid).ok();
                json!(Tenure::Passing)
            }
            Request::Reach(goal, patience) => {
                if let Goal::Paths(tops) = &goal {
                    mirror.pin(tops.clone());
                }
                json!(mirror.reach(goal, patience).await)
            }
            Request::Current(patience) => json!(self.current(patience).await),
            Request::Explain(path) => json!(mirror.explain(path).await.map_err(Fault::unfinished)?),
            Request::Unresolved => json!(mirror.unresolved().await.map_err(Fault::unfinished)?),
            Request::Resolve(resolution) => json!(mirror.resolve(resolution).await),
            Request::Verify => json!(mirror.verify().await),
            Request::Delivered(patience) => json!(mirror.delivered(patience).await),
            Request::FlushBoth(patience) => {
                json!(
                    mirror
                        .reach_with(Goal::Flush { strict: true }, Conflicts::Both, patience)
                        .await
                )
            }
            Request::Teardown(goal, patience) => {
                json!(mirror.reach_with(goal, Conflicts::Teardown, patience).await)
            }
            Request::KeepBoth(conflicts) => json!(mirror.keep_both(conflicts).await),
            Request::Publish(paths, patience) => json!(mirror.publish(paths, patience).await),
            Request::Branches(patience) => json!(mirror.branches(patience).await),
            Request::Discard(name, patience) => json!(mirror.discard_branch(&name, patience).await),
            Request::Revert(name, patience) => json!(mirror.revert(&name, patience).await),
            Request::Add(paths) => json!(mirror.add(paths).await),
            Request::Changes { start, waits } => {
                let wait = if waits { wait } else { Duration::ZERO };
                let page = mirror.changes(start, wait, viewer).await;
                json!(page.map_err(|error| error.to_string()))
            }
            Request::Find(patterns, patience) => {
                json!(self.find(&patterns, patience, viewer, wait).await)
            }
            Request::Restore(restoration) => json!(mirror.restore(restoration).await),
            Request::Mark(name) => json!(mirror.mark(name).await.unwrap_or_else(|failure| failure)),
            Request::Unmark(name) => {
                json!(mirror.unmark(name).await.unwrap_or_else(|failure| failure))
            }
            Request::Marks => json!(mirror.marks().await),
            Request::Versions(paths) => json!(mirror.versions(paths).await),
            Request::Diff(paths, after, in_full) => json!(mirror.diff(paths, after, in_full).await),
            Request::Seal(terms) => json!(mirror.seal(terms).await),
        })
    }

    async fn await_mount(&self) {
        // The only error is that no sender is left, and this holds one.
        self.is_up.subscribe().wait_for(|is_up| *is_up).await.ok();
    }

    async fn current(&self, patience: Patience) -> Outcome {
        self.await_mount().await;
        self.mirror.catch_up(patience).await
    }

    async fn find(
        &self,
        patterns: &[String],
        patience: Patience,
        viewer: Option<Viewer>,
        wait: Duration,
    ) -> Result<(Option<RelPath>, bool), Outcome> {
        let patterns = Patterns::new(patterns).map_err(|why| Outcome::new(Verdict::Failed, why))?;
        let is_live = self.mirror.config().live;
        if !is_live {
            self.catch_up(patience).await?;
        }
        self.await_mount().await;
        let wait = if is_live { wait } else { Duration::ZERO };
        let mut found = self.mirror.find(patterns.clone(), wait, viewer).await;
        let unfinished = |error: io::Error| Outcome::new(Verdict::Unfinished, error.to_string());
        if found.as_ref().is_ok_and(Option::is_some) && is_live {
            // The match may be a mark that other files are done, or have been here since yesterday.
            self.catch_up(patience).await?;
            found = self.mirror.find(patterns, Duration::ZERO, viewer).await;
        }
        Ok((found.map_err(unfinished)?, is_live))
    }

    async fn catch_up(&self, patience: Patience) -> Result<(), Outcome> {
        let current = self.mirror.catch_up(patience).await;
        if current.verdict == Verdict::Done { Ok(()) } else { Err(current) }
    }
}
