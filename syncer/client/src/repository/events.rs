//! Events. One of a live copy is passed on under its real name, and a new manifest asks for a listing.
//!
//! The same event may come from a poll and from the socket, and the engine takes whichever is first.
//! So translating an event twice gives the same change twice.

use std::time::Duration;

use tokio::time::timeout;

use super::{Repository, catalog::Catalog};
use crate::{Call, Change, Event, Failure, FailureKind, Reply, Sink, Socket};

/// How often the manifest is read beside a quiet socket that would not announce it.
const MANIFEST_POLL: Duration = Duration::from_secs(5);

/// The socket of a repository.
pub struct Listener<'a> {
    repository: &'a Repository,
    socket: Socket,
    hears_manifest: bool,
}

impl Repository {
    pub(super) async fn poll(
        &self,
        call: Call,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Reply, Failure> {
        let mut reply = self.client.perform(call, urgent, sink).await?;
        if let Reply::Events { events, .. } = &mut reply {
            self.translate(events, sink).await?;
        }
        Ok(reply)
    }

    /// The manifest is outside the root, so this follows the whole repository where the token allows.
    pub async fn listen(&self, cursor: Option<&str>) -> Result<Listener<'_>, Failure> {
        let whole = self.contents.repository();
        if self.client.grants().may_read(whole.as_str()) {
            match self.client.listen(whole, cursor).await {
                Ok(socket) => {
                    return Ok(Listener { repository: self, socket, hears_manifest: true });
                }
                Err(failure) if failure.kind == FailureKind::Forbidden => {}
                Err(failure) => return Err(failure),
            }
        }
        let socket = self.client.listen(self.contents.root(), cursor).await?;
        Ok(Listener { repository: self, socket, hears_manifest: false })
    }

    async fn translate(&self, events: &mut [Event], sink: &impl Sink) -> Result<(), Failure> {
        let manifests = self.contents.manifests();
        let is_manifest =
            |change: &Change| path_of(change).is_some_and(|it| manifests.iter().any(|m| m == it));
        let is_file = |change: &Change| path_of(change).is_some_and(|it| self.contents.holds(it));
        if !events.iter().any(|event| is_manifest(&event.change) || is_file(&event.change)) {
            return Ok(());
        }
        if !self.is_listed() {
            self.catch_up(sink).await?;
        }
        let may_move_head = |event: &Event| match &event.change {
            Change::Written { path, .. } if self.contents.holds(path) => {
                !self.catalog().knows_import(path)
            }
            change => is_manifest(change),
        };
        if events.iter().any(may_move_head) {
            self.read_manifest().await?;
        }
        let owes_listing = self.owes_listing();
        for Event { change, .. } in events {
            let is_ours = is_manifest(change) || is_file(change);
            if is_file(change) {
                *change = follow(&mut self.catalog(), std::mem::replace(change, Change::Other));
            }
            // Judged by the old head, clearing that head away would look like deleting every file.
            if is_ours && owes_listing {
                *change = Change::Reconcile;
            }
        }
        Ok(())
    }

    /// Whether the engine has yet to see the files of the manifest that was last read.
    fn owes_listing(&self) -> bool {
        let known = self.known.lock();
        known.shown.as_ref() != Some(&known.latest)
    }
}

impl Listener<'_> {
    /// The next event; an error means that the socket is closed.
    pub async fn next(&mut self) -> Result<Event, Failure> {
        let repository = self.repository;
        loop {
            if let Ok(event) = timeout(MANIFEST_POLL, self.socket.next()).await {
                let mut events = [event?];
                repository.translate(&mut events, &()).await?;
                repository.save().await;
                let [event] = events;
                return Ok(event);
            }
            if !self.hears_manifest {
                repository.check_head().await?;
                if repository.is_listed() && repository.owes_listing() {
                    let (id, timestamp) = Default::default();
                    return Ok(Event { id, timestamp, change: Change::Reconcile });
                }
            }
        }
    }
}

fn path_of(change: &Change) -> Option<&str> {
    match change {
        Change::Written { path, .. } | Change::Deleted { path, .. } => Some(path),
        Change::Reconcile | Change::Other => None,
    }
}

/// Records the change of a stored name, and says what it means for the real one.
fn follow(catalog: &mut Catalog, change: Change) -> Change {
    match change {
        Change::Written { path, version, bytes, is_new } => {
            match catalog.note_written(&path, &version) {
                Some(real) if catalog.is_live(&path) => {
                    Change::Written { path: real, version, bytes, is_new }
                }
                _ => Change::Other,
            }
        }
        Change::Deleted { path, revision } => {
            let Some(real) = catalog.note_deleted(&path, &revision) else { return Change::Other };
            match catalog.live(&real).filter(|live| live.stored != path) {
                None => Change::Deleted { path: real, revision },
                Some(next) if catalog.was_live(&path) => Change::Written {
                    version: next.version.clone(),
                    path: real,
                    bytes: None,
                    is_new: false,
                },
                Some(_) => Change::Other,
            }
        }
        other => other,
    }
}
