//! What a mount asks about files that are not on disk yet. None of it times out; dropping a future ends its wait.

use std::{io, time::Duration};

use relayfile_state::RelPath;
use tokio::time::sleep;

use super::Mirror;
use crate::{
    engine::{Engine, Ticket},
    request::Gap,
};

const PLACING_POLL: Duration = Duration::from_millis(5);

impl Mirror {
    /// The unfetched files in `dir`, whose subdirectories are on disk when this returns. Ask before
    /// reading the directory, so that a file which arrives in between is in one of the two.
    pub async fn gaps(&self, dir: RelPath) -> io::Result<Vec<Gap>> {
        self.ask(|engine, answer| engine.list_gaps(dir, answer)).await?
    }

    /// For a lookup that missed on disk. After `None`, look on disk again.
    pub async fn gap(&self, path: RelPath) -> io::Result<Option<Gap>> {
        self.ask(|engine, answer| engine.find_gap(path, answer)).await?
    }

    /// Fetches the file ahead of all others, and its siblings next.
    pub async fn fetch(&self, path: RelPath) -> io::Result<()> {
        self.ask(|engine, answer| engine.fetch_gap(path, answer)).await?
    }

    /// A lazy file has been opened, which counts for eviction and for reading ahead.
    pub fn note_open(&self, path: RelPath) {
        self.inbox.tell(move |engine| engine.note_open(&path));
    }

    /// Has these files and subtrees kept on disk and current, even where they are lazy.
    pub fn pin(&self, tops: Vec<RelPath>) {
        self.inbox.tell(move |engine| tops.iter().for_each(|top| engine.pin(top)));
    }

    /// Records that an unfetched file was unlinked, or is about to be renamed over. False if it was no gap.
    pub async fn discard(&self, path: RelPath) -> io::Result<bool> {
        self.change_gap(path, Engine::discard_gap).await
    }

    /// Puts an empty file in the place of an unfetched one, if there is one. A failure changes nothing.
    pub async fn empty(&self, path: RelPath) -> io::Result<()> {
        self.change_gap(path, Engine::empty_gap).await
    }

    /// Does all of a rename that can wait or fail, and nothing that lasts. Dropping the ticket, or this
    /// future, calls the rename off.
    pub async fn prepare_move(&self, from: RelPath, to: RelPath) -> io::Result<Ticket> {
        self.ask(|engine, answer| engine.prepare_move(from, to, answer)).await?
    }

    /// Moves the gaps, once the rename has been made on disk.
    pub async fn commit_move(&self, ticket: Ticket) -> io::Result<bool> {
        Ok(self.read(|engine| engine.commit_move(ticket)).await?)
    }

    /// Waits, if need be, for a large file that is being placed at the path.
    async fn change_gap<T: Send + 'static>(
        &self,
        path: RelPath,
        change: fn(&mut Engine, &RelPath) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let path = path.clone();
            match self.read(move |engine| change(engine, &path)).await? {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    sleep(PLACING_POLL).await
                }
                changed => return changed,
            }
        }
    }
}
