//! Whom an owner refuses: a user who may not ask, and a guest who counts on other flags than it has.

use std::{io, process};

use nix::{
    sys::stat::{FileStat, fstat},
    unistd::geteuid,
};
use relayfile_syncer::Viewer;
use tokio::net::{UnixStream, unix::UCred};

use super::{Call, Expectation, Host, Request, Tenure, Wanted};

impl Host {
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
