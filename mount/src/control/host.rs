//! An owner's answers, the same for its own process and for guests, and whom it refuses.

use std::{io, path::PathBuf, process, time::Duration};

use nix::{
    sys::stat::{FileStat, fstat},
    unistd::geteuid,
};
use parking_lot::Mutex;
use relayfile_state::RelPath;
use relayfile_syncer::{
    Conflicts, Mirror, Viewer,
    config::Face,
    patterns::Patterns,
    request::{Goal, Outcome, Patience, Verdict},
};
use serde_json::{Value, json};
use tokio::{
    net::{UnixStream, unix::UCred},
    sync::{SetOnce, watch},
};

use super::{Call, Expectation, Request, Tenure, Wanted};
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
    server: String,
    tenure: Mutex<Tenure>,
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

    /// Why `call` will not be served, if it will not.
    pub(super) fn objection(&self, call: &Call, peer: Peer) -> Option<String> {
        let Ok(dir) = fstat(self.mirror.root()) else {
            return Some("its directory cannot be examined".into());
        };
        if call.dir != self.dir && call.dir_id != (dir.st_dev, dir.st_ino) {
            return Some(
                "the socket that .relay/identity.json names belongs to another directory".into(),
            );
        }
        if !self.permits(&call.request, peer, &dir) {
            let guest = peer.user.map_or("this user".into(), |user| format!("user {}", user.uid()));
            return Some(format!("{guest} may not ask this; run it as user {}", geteuid()));
        }
        call.expects.as_ref().and_then(|expects| self.mismatch(expects))
    }

    /// Whoever can write in the mirror can already cause uploads, but not overrule a hold or speak for the token.
    fn permits(&self, request: &Request, peer: Peer, dir: &FileStat) -> bool {
        match request {
            Request::Tenure => true,
            Request::FlushBoth(_) if !self.mirror.safeguards().keep_both => peer.is_trusted(),
            Request::StepAside(_)
            | Request::Resolve(_)
            | Request::KeepBoth(_)
            | Request::Publish(..)
            | Request::Branches(_)
            | Request::Discard(..)
            | Request::Revert(..)
            | Request::Add(_)
            | Request::Seal(_) => peer.is_trusted(),
            Request::Mark(_) | Request::Unmark(_) | Request::Marks => peer.is_trusted(),
            // They show or place content whatever its permissions are, or were.
            Request::Restore(_) | Request::Versions(_) | Request::Diff(..) => peer.is_trusted(),
            Request::Changes { .. } | Request::Find(..) => {
                peer.is_trusted() || peer.user.is_some_and(|user| self.may_write(user, dir))
            }
            _ => peer.is_trusted() || peer.user.is_none_or(|user| self.may_write(user, dir)),
        }
    }

    fn may_write(&self, peer: UCred, dir: &FileStat) -> bool {
        peer.uid() == dir.st_uid
            || Some(peer.uid()) == self.mirror.config().permissions.uid
            || (peer.gid() == dir.st_gid && dir.st_mode & libc::S_IWGRP != 0)
            || dir.st_mode & libc::S_IWOTH != 0
    }

    fn mismatch(&self, expects: &Expectation) -> Option<String> {
        let config = self.mirror.config();
        let remedy = "stop it, or pass the same flags";
        if (&expects.workspace, &expects.root) != (&config.workspace, &config.root) {
            let (root, workspace) = (config.root.as_str(), &config.workspace);
            return Some(format!("it mirrors {root} of workspace {workspace}; {remedy}"));
        }
        if expects.server.as_ref().is_some_and(|server| *server != self.server) {
            return Some(format!("it syncs with {}, not this --base-url; {remedy}", self.server));
        }
        let excluded = &self.mirror.scope().coverage().exclude;
        if let Some(pattern) = expects.exclude.iter().find(|it| !excluded.contains(it)) {
            return Some(format!("it runs without --exclude {pattern}; {remedy}"));
        }
        let branch = &self.mirror.safeguards().branch;
        if let Some(name) = expects.branch.as_ref().filter(|_| expects.branch != *branch) {
            return Some(format!("it runs without --branch {name}; {remedy}"));
        }
        if expects.review && !self.mirror.safeguards().review {
            return Some(format!("it runs without --review, and sends every change; {remedy}"));
        }
        // An owner that is about to leave will have gone before the command starts.
        let is_lasting = *self.tenure.lock() == Tenure::Lasting;
        if let Some(flag) = expects.safeguards.as_ref().and_then(|it| self.lacking(it))
            && is_lasting
        {
            return Some(format!("it runs without {flag}; {remedy}"));
        }
        let (wanted, ours) = (expects.sync_mode?, config.sync_mode);
        let falls_short = (wanted.pulls() && !ours.pulls()) || (wanted.pushes() && !ours.pushes());
        falls_short.then(|| format!("it runs with --sync-mode {}; {remedy}", ours.name()))
    }

    fn lacking(&self, Wanted { choices, sync_mode, max_delete }: &Wanted) -> Option<String> {
        let config = self.mirror.config();
        let mode = sync_mode.filter(|mode| *mode != config.sync_mode);
        let share = max_delete.filter(|share| *share < config.max_delete);
        (choices.lacking(config, self.mirror.safeguards()))
            .or(mode.map(|mode| format!("--sync-mode {}", mode.name())))
            .or(share.map(|share| format!("--max-delete {share}")))
    }
}

/// The other end of a socket.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// Nothing under gVisor, which answers with the asker's own credentials.
    pub user: Option<UCred>,
    /// Whether the socket is in the state folder, which only this user and root can enter.
    is_private: bool,
}

impl Peer {
    pub fn of(stream: &UnixStream, is_private: bool) -> io::Result<Self> {
        let user = stream.peer_cred()?;
        let is_known = user.pid() != Some(process::id().cast_signed());
        Ok(Self { user: is_known.then_some(user), is_private })
    }

    /// Nothing, for one who may see everything.
    pub fn viewer(self) -> Option<Viewer> {
        self.user.filter(|_| !self.is_trusted()).map(|it| Viewer { uid: it.uid(), gid: it.gid() })
    }

    /// Whether it is this user, or root.
    pub fn is_trusted(self) -> bool {
        self.user.map_or(self.is_private, |user| [0, geteuid().as_raw()].contains(&user.uid()))
    }
}
