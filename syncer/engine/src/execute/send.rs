//! Starting writes: gathering them into batches, and giving each its precondition and identity.
//!
//! Each is noted before it leaves. `write` says what one is to be and what its outcome means, as functions
//! of values, and the engine carries that out.

mod publishing;
mod replies;
mod write;

use std::{
    collections::{BTreeMap, VecDeque},
    task::Poll,
    time::{Duration, Instant},
};

use relayfile_state::{
    RelPath,
    row::{Content, Kind, Local},
};

use self::write::{fits_plan, pace};
pub use self::{publishing::Part, write::Write};
use crate::{
    Engine, Passage,
    chores::Read,
    clock::Tick,
    custody::{self, Permit},
    local::{Node, Reading},
    paths::{Case, Paths},
    plan::same_bytes,
    remote::{Call, Upload},
    schedule::{
        agenda::{Differences, Gate, Queue, Standing},
        calls::{Job, Lane},
        retries::Way,
    },
};

/// Once encoded, about what the smallest service takes in one request. The client splits what does not fit.
const BATCH_BYTES: u64 = 700 << 10;
const BATCH_FILES: usize = 200;
/// The newest files that may pass a full upload lane, and their bytes together.
const SAVES: usize = 8;
const SAVE_BYTES: u64 = 64 << 10;
#[derive(Debug, Default)]
pub struct Sender {
    /// The files that were queued last, newest first.
    saves: VecDeque<RelPath>,
    /// When each file that was costly to send may be sent again.
    paced: BTreeMap<RelPath, Instant>,
    deletes_paused: Option<Instant>,
}

impl Sender {
    pub fn note_queued(&mut self, path: &RelPath) {
        self.saves.truncate(SAVES - 1);
        self.saves.push_front(path.clone());
    }

    pub fn paced_until(&self, path: &RelPath, now: Instant) -> Option<Instant> {
        self.paced.get(path).copied().filter(|until| *until > now)
    }

    /// Returns the files that may be sent at once now.
    pub fn end_paces(&mut self) -> Vec<RelPath> {
        std::mem::take(&mut self.paced).into_keys().collect()
    }

    /// Until when the service has asked for no deletes.
    pub fn deletes_paused(&self, now: Instant) -> Option<Instant> {
        self.deletes_paused.filter(|until| *until > now)
    }

    pub fn forget_the_past(&mut self, now: Instant) {
        self.paced.retain(|_, until| *until > now);
    }

    pub fn len(&self) -> usize {
        self.paced.len()
    }
}

impl Engine {
    pub(crate) fn start_writes(&mut self) {
        let now = self.clock.instant();
        while self.calls.has_room(Lane::Upload, now) && !self.agenda.queue(Queue::Upload).is_empty()
        {
            self.send_uploads(Lane::Upload, BATCH_BYTES, |engine| {
                engine.agenda.queue(Queue::Upload).first().cloned()
            });
        }
        if self.calls.has_room(Lane::Save, now) {
            let (agenda, paths) = (&self.agenda, &self.paths);
            let is_save =
                |path: &RelPath| paths.sight(path).witnessed && size_of(paths, path) <= SAVE_BYTES;
            self.sender
                .saves
                .retain(|path| agenda.queue(Queue::Upload).contains(path) && is_save(path));
            self.send_uploads(Lane::Save, SAVE_BYTES, |engine| {
                let mut saves = engine.sender.saves.iter();
                saves.find(|path| engine.agenda.queue(Queue::Upload).contains(*path)).cloned()
            });
        }
        while self.calls.has_room(Lane::Delete, now)
            && let Some(path) = self.agenda.queue(Queue::Delete).first().cloned()
        {
            self.send_delete(path);
        }
    }

    fn send_delete(&mut self, path: RelPath) {
        self.agenda.dequeue(Queue::Delete, &path);
        let is_gone =
            matches!(self.disk.stat(path.as_str()), Ok(Node::Absent | Node::UnderFile | Node::Dir));
        let may_go = is_gone && self.sender.deletes_paused(self.clock.instant()).is_none();
        match may_go.then(|| self.begin_delete(path.clone(), None)).flatten() {
            Some((sent, call)) => self.calls.start(
                Lane::Delete,
                Job::Write(vec![sent]),
                call,
                &mut self.clock,
                &mut self.outlet,
            ),
            None => self.reconsider_soon(&path),
        }
    }

    /// Nothing, if the service is not known to have the file.
    fn begin_delete(&mut self, path: RelPath, fork: Option<&str>) -> Option<(Write, Call)> {
        let call =
            Call::Delete { revision: self.permit(&path, None)?, path: self.names.remote(&path) };
        let read_at = self.clock.tick();
        Some((self.begin_write(path, None, read_at, fork), call))
    }

    /// For a write of `content` over the service's version, if it has one.
    fn permit(&mut self, path: &RelPath, content: Option<Content>) -> Option<Permit> {
        let old = self.paths.row(path).remote.version()?;
        let (permit, waiver) =
            custody::permit(self.ledger.as_mut(), (path, self.names.remote(path)), old, content);
        self.outlet.count().waivers += u64::from(waiver.is_some());
        Some(permit)
    }

    /// Sends one batch, of the files that `next` picks from the queue.
    fn send_uploads(&mut self, lane: Lane, most: u64, next: impl Fn(&Self) -> Option<RelPath>) {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_FILES
            && let Some(path) = next(self)
            && (batch.is_empty() || bytes + size_of(&self.paths, &path) <= most)
        {
            self.agenda.dequeue(Queue::Upload, &path);
            match self.read_to_send(&path) {
                Poll::Ready(Some(read)) => {
                    bytes += read.reading.body.size();
                    batch.push(self.begin_upload(path, read, None));
                }
                // Considering it meets the same change or error, and deals with it.
                Poll::Ready(None) => self.reconsider_soon(&path),
                Poll::Pending => {
                    let (unsent, now) =
                        (Differences { unapplied: false, unsent: true }, self.clock.tick());
                    self.agenda.record(&path, Standing::Behind(Gate::Chore), unsent, now);
                }
            }
        }
        if !batch.is_empty() {
            let (sent, uploads) = batch.into_iter().unzip();
            self.calls.start(
                lane,
                Job::Write(sent),
                Call::Write(uploads),
                &mut self.clock,
                &mut self.outlet,
            );
        }
    }

    /// What the file holds now, which may be newer than what was planned; nothing, if it needs a new plan.
    fn read_to_send(&mut self, path: &RelPath) -> Poll<Option<Read>> {
        let Ok(node @ (Node::File(stamp) | Node::Symlink(stamp))) = self.disk.stat(path.as_str())
        else {
            return Poll::Ready(None);
        };
        let planned = self.paths.case(path, node);
        // Another file under this name may be the other half of a rename.
        if self.paths.row(path).inode().is_some_and(|inode| inode != stamp.inode) {
            return Poll::Ready(None);
        }
        let read = std::task::ready!(self.chores.read(
            self.disk.as_mut(),
            &mut self.clock,
            path.as_str(),
            stamp
        ));
        let fits = |read: &Read| {
            let Reading { content, body, .. } = &read.reading;
            // A file that has changed since the plan may be half made.
            let is_usable = Some(*content) == planned.local
                || self.goals.wants_sending()
                || self.scanning().is_growing_log(path, body);
            is_usable
                && fits_plan(&planned, *content, body)
                && body.size() <= self.config.max_upload_bytes
        };
        Poll::Ready(read.ok().filter(fits))
    }

    fn begin_upload(
        &mut self,
        path: RelPath,
        Read { reading, began, .. }: Read,
        fork: Option<&str>,
    ) -> (Write, Upload) {
        let local = Local::File { content: reading.content, stamp: reading.stamp };
        if let Some(seen) = Passage::seen(self.paths.row(&path).local, local) {
            self.ledger.witness(&path, seen);
        }
        self.paths.set_local(&path, local);
        let content = reading.content;
        let size = reading.body.size();
        self.sender.paced.extend(pace(size).map(|pace| (path.clone(), self.clock.after(pace))));
        let (remote_path, revision) = (self.names.remote(&path), self.permit(&path, Some(content)));
        let symlink = content.kind == Kind::Symlink;
        let mode = (!symlink).then_some(reading.mode);
        let kind_is_news = Case::is_news(self.paths.row(&path), content.kind);
        let write = self.begin_write(path, Some(content), began, fork);
        let write = Write { bytes: reading.body.held().cloned(), size, mode, ..write };
        let (workspace, hash) = (&self.config.workspace, content.hash);
        let identity = (self.scope.conventions().identity)(
            workspace,
            &remote_path,
            hash,
            revision.is_none(),
            &write.sending.key,
        );
        let raw = self.service.features().is_some_and(|features| features.raw_upload);
        let (path, body) = (remote_path, reading.body);
        (write, Upload { path, revision, body, hash, symlink, mode, kind_is_news, raw, identity })
    }

    fn reconsider_soon(&mut self, path: &RelPath) {
        self.paths.forget_stamp(path);
        self.agenda.wake_at(
            path,
            self.clock.after(self.config.change_batch_window.max(Duration::from_millis(1))),
        );
    }

    fn begin_write(
        &mut self,
        path: RelPath,
        content: Option<Content>,
        read_at: Tick,
        fork: Option<&str>,
    ) -> Write {
        let (row, random) = (self.paths.row(&path), self.clock.rng().u128(..));
        let mut write = Write::new((path, row), content, (read_at, self.clock.wall()), random);
        write.sending.fork = fork.map(String::from);
        let path = &write.path;
        // Our write beats a peer's delete or twin, so the base is the last copy of what both had.
        if let Some(base) =
            row.base.filter(|_| !same_bytes(row.remote.content(), row.base) && row.base != content)
        {
            self.ledger.witness(path, Passage::Superseded(base));
        }
        // Otherwise a start would find two rows with one inode, and not know which name is the newer.
        for old in self.departures.old_names(path) {
            self.ledger.note(&self.paths.note(&old));
        }
        self.paths.set_sending(path, Some(write.sending.clone()));
        self.ledger.note(&self.paths.note(path));
        self.agenda.take_off(path, Way::Out);
        write
    }
}

/// As it was last seen, which is good enough to choose a batch by.
fn size_of(paths: &Paths, path: &RelPath) -> u64 {
    paths.sight(path).size.into()
}
