//! What the FUSE face and `ready PATH` ask of the engine about files that are not on the disk.

use std::io;

use relayfile_state::RelPath;

use crate::{
    Engine, Ticket,
    bootstrap::Reach,
    gaps::{Answer, Request},
    local::{Hint, Touch},
    request::Gap,
};

impl Engine {
    pub fn has_gaps(&self) -> bool {
        let is_partial = !self.readiness.is_done() || self.scope.has_lazy();
        self.config.sync_mode.pulls() && (is_partial || !self.departures.moved_gaps().is_empty())
    }

    pub fn list_gaps(&mut self, dir: RelPath, answer: Answer<Vec<Gap>>) {
        self.service.expedite_peeks();
        self.showing().note_listing(&dir);
        self.gaps.ask(Request::List(dir, answer));
    }

    pub fn find_gap(&mut self, path: RelPath, answer: Answer<Option<Gap>>) {
        self.service.expedite_peeks();
        self.gaps.ask(Request::Find(path, answer));
    }

    pub fn fetch_gap(&mut self, path: RelPath, answer: Answer<()>) {
        self.showing().demand(&path);
        self.work();
        self.gaps.ask(Request::Fetch(path, answer));
    }

    /// Somebody has opened the lazy file through the mount.
    pub fn note_open(&mut self, path: &RelPath) {
        self.cache.note_use(path, self.clock.instant());
        self.showing().note_need(path, true);
    }

    /// From now on, what is at and below `top` is fetched as if it were not lazy, and is never evicted.
    pub fn pin(&mut self, top: &RelPath) {
        if self.scope.pin(top) {
            self.amendments.set_terms(self.scope.terms());
            let paths: Vec<_> = self.rows(top).map(|(path, _)| path.clone()).collect();
            self.agenda.push_all(paths);
            self.work();
        }
    }

    /// Starts listing the lazy directories at and below `top`, and says whether that is done.
    pub fn open_up(&mut self, top: &RelPath) -> bool {
        self.service.peek(top, Reach::Tree, true, &self.names)
    }

    /// The service has filled a lazy directory, and may not have said so.
    pub fn forget_listing(&mut self, dir: &RelPath) {
        if self.scope.prunes() {
            self.service.forget_listing(dir);
        }
    }

    /// Returns whether there was a gap. `ResourceBusy` says that its file is just being placed.
    pub fn discard_gap(&mut self, path: &RelPath) -> io::Result<bool> {
        let discarded = self.showing().discard(path);
        self.work();
        discarded
    }

    /// `ResourceBusy` says that its file is just being placed.
    pub fn empty_gap(&mut self, path: &RelPath) -> io::Result<()> {
        if self.showing().empty(path)? {
            // The caller is about to write, so the file is not sent as it is now.
            self.on_hints(vec![Hint::File(path.clone(), Touch::Writing)]);
        }
        Ok(())
    }

    /// Does all of a rename of gaps that can wait or fail. Nothing moves until the ticket is committed.
    pub fn prepare_move(&mut self, from: RelPath, to: RelPath, answer: Answer<Ticket>) {
        let seen = self.showing().seen_at(&to);
        self.gaps.ask(Request::Prepare(from, to, seen, answer));
    }

    /// Returns whether any gap moved.
    pub fn commit_move(&mut self, ticket: Ticket) -> bool {
        let moved = self.showing().commit(ticket);
        self.work();
        moved
    }
}
