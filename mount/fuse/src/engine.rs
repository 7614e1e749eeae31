//! The engine, as the face sees it: what it has last said, and a way to ask whichever one is attached.
//!
//! Engines come and go, so a question that one leaves unanswered goes to the next.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::{Mutex, RwLock};
use relayfile_state::{RelPath, RemoteRoot, coverage::EvictedFile};
use relayfile_syncer::{
    config::Config, local::Root, providers::CONVENTIONS, remote::Grants, scope::Scope,
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::timeout};

use super::{
    protocol::{Options, Terms, ToEngine},
    removals::{Cause, Removals},
    wire::Peer,
};

pub struct Engine {
    /// The directory beneath the mount.
    pub root: Root,
    pub options: RwLock<Options>,
    pub evicted_files: Mutex<BTreeMap<RelPath, EvictedFile>>,
    peer: watch::Sender<Option<Arc<Peer<ToEngine>>>>,
    rules: RwLock<Arc<Rules>>,
    has_gaps: AtomicBool,
    grants: RwLock<Grants>,
    removals: Mutex<Removals>,
    tickets: AtomicU64,
}

/// What follows from the engine's [`Terms`].
#[derive(Default)]
pub struct Rules {
    pub root: RemoteRoot,
    pub is_read_only: bool,
    pub lazy_repos: bool,
    pub scope: Scope,
}

/// A rename that one engine has prepared. Dropping it calls the rename off.
pub struct Ticket {
    peer: Arc<Peer<ToEngine>>,
    number: u64,
    paths: (RelPath, RelPath),
    /// Whether what is renamed is itself a gap, and so is not on disk.
    pub is_gap: bool,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.peer.tell(ToEngine::DropTicket(self.number));
    }
}

impl Engine {
    pub fn new(root: Root) -> Self {
        Self {
            root,
            options: RwLock::default(),
            evicted_files: Mutex::default(),
            peer: watch::Sender::new(None),
            rules: RwLock::default(),
            has_gaps: AtomicBool::new(true),
            grants: RwLock::default(),
            removals: Mutex::default(),
            tickets: AtomicU64::new(0),
        }
    }

    pub fn attach(&self, peer: Arc<Peer<ToEngine>>, terms: Terms) {
        let Terms { root, is_read_only, lazy_repos, gitignore, coverage } = terms;
        let plain = Config::new(String::new(), root.clone(), "".into(), "".into());
        let config = Config { lazy_repos, gitignore, ..plain };
        // The engine refuses to start on a pattern that is not sound.
        if let Ok(scope) = Scope::new(&config, &coverage, CONVENTIONS) {
            *self.rules.write() = Arc::new(Rules { root, is_read_only, lazy_repos, scope });
        }
        self.peer.send_replace(Some(peer));
    }

    pub fn is_attached(&self, peer: &Arc<Peer<ToEngine>>) -> bool {
        self.peer.borrow().as_ref().is_some_and(|it| Arc::ptr_eq(it, peer))
    }

    pub fn detach(&self) {
        self.peer.send_replace(None);
    }

    /// Follows which engine is attached.
    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<Peer<ToEngine>>>> {
        self.peer.subscribe()
    }

    pub fn set_standing(&self, has_gaps: bool, scopes: Vec<String>) {
        *self.grants.write() = Grants::of_scopes(scopes);
        self.has_gaps.store(has_gaps, Ordering::Release);
    }

    pub fn rules(&self) -> Arc<Rules> {
        Arc::clone(&self.rules.read())
    }

    /// Whether the service may have files that the disk lacks. If not, nothing needs asking.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps.load(Ordering::Acquire)
    }

    /// By the sync mode and the token's scopes.
    pub fn may_write(&self, path: &RelPath) -> bool {
        let rules = self.rules.read();
        !rules.is_read_only && self.grants.read().may_write(&rules.root.join(path.as_str()))
    }

    pub fn evicted_file(&self, path: &RelPath) -> Option<EvictedFile> {
        self.evicted_files.lock().get(path).cloned()
    }

    pub fn note_removal(&self, path: RelPath, cause: Cause) {
        self.removals.lock().note(path, cause, self.peer.borrow().is_some());
    }

    pub fn has_removed(&self, path: &RelPath) -> bool {
        self.removals.lock().was_users(path)
    }

    /// With no engine, the message is dropped.
    pub fn tell(&self, message: ToEngine) {
        if let Some(peer) = &*self.peer.borrow() {
            peer.tell(message);
        }
    }

    /// Waits for an engine, up to `--timeout`.
    pub async fn attached(&self) -> io::Result<Arc<Peer<ToEngine>>> {
        let (mut peers, limit) = (self.subscribe(), self.options.read().timeout);
        let living = peers.wait_for(|peer| peer.as_ref().is_some_and(|it| !it.is_gone()));
        let peer = timeout(limit, living).await.ok().and_then(|peer| peer.ok()?.clone());
        peer.ok_or_else(|| io::Error::other("no daemon has run for --timeout; start it again"))
    }

    /// Only the waits for an engine have a limit. Dropping the future withdraws the question.
    pub fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        question: ToEngine,
    ) -> impl Future<Output = io::Result<T>> + use<T> {
        let engine = Arc::clone(self);
        async move {
            loop {
                if let Some(answer) = engine.attached().await?.ask(question.clone()).await {
                    return answer;
                }
            }
        }
    }

    /// Does all of a rename that can wait or fail, and nothing that lasts.
    pub async fn prepare_move(&self, from: RelPath, to: RelPath) -> io::Result<Ticket> {
        loop {
            let (peer, paths) = (self.attached().await?, (from.clone(), to.clone()));
            let number = self.tickets.fetch_add(1, Ordering::Relaxed);
            let prepared = peer.ask(ToEngine::PrepareMove(number, from.clone(), to.clone()));
            let mut ticket = Ticket { peer, number, paths, is_gap: false };
            if let Some(is_gap) = prepared.await {
                ticket.is_gap = is_gap?;
                return Ok(ticket);
            }
        }
    }

    /// Moves the gaps, once the rename has been made on disk.
    pub async fn commit_move(&self, mut ticket: Ticket) -> io::Result<()> {
        loop {
            if let Some(moved) = ticket.peer.ask::<bool>(ToEngine::CommitMove(ticket.number)).await
            {
                return moved.map(drop);
            }
            let ((from, to), was_gap) = (ticket.paths.clone(), ticket.is_gap);
            ticket = self.prepare_move(from, to).await?;
            // The last engine had moved it. To commit again would replace it with nothing.
            if was_gap && !ticket.is_gap {
                return Ok(());
            }
        }
    }
}
