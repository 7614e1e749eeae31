//! Starting writes: gathering them into batches, and giving each its precondition and identity.
//!
//! Each is noted before it leaves, and a repeat carries the first try's identity.

mod publishing;
mod replies;

use std::{
    collections::{BTreeMap, VecDeque},
    task::Poll,
    time::{Duration, Instant},
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Local, Sending},
};

use super::copies::Copies;
use crate::{
    Ledger, Passage,
    chores::{Chores, Read},
    clock::{Clock, Tick},
    config::Config,
    custody::{self, Permit},
    departures::Departures,
    local::{Disk, Node},
    names::Names,
    outlet::Outlet,
    passage::replaced_by,
    paths::Paths,
    policy::holds_private_key,
    providers::drafts,
    remote::{Call, Upload},
    schedule::{
        agenda::{Agenda, Differences, Gate, Queue, Standing},
        calls::{Calls, Job, Lane},
        retries::Way,
    },
    service::Service,
};

/// Once encoded, about what the smallest service takes in one request. The client splits what does not fit.
const BATCH_BYTES: u64 = 700 << 10;
const BATCH_FILES: usize = 200;
/// The newest files that may pass a full upload lane, and their bytes together.
const SAVES: usize = 8;
const SAVE_BYTES: u64 = 64 << 10;
/// Unanswered writes that are remembered for one path.
const MAX_EARLIER: usize = 8;
/// The service takes only whole files, so one that keeps changing is sent at this many bytes a second.
const PACE: u64 = 3 << 19;
const SHORTEST_PACE: Duration = Duration::from_millis(50);
const LONGEST_PACE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Sender {
    /// The files that were queued last, newest first.
    saves: VecDeque<RelPath>,
    /// When each file that was costly to send may be sent again.
    paced: BTreeMap<RelPath, Instant>,
    /// The texts of writes whose replies were lost, any of which may have become the base.
    unanswered: BTreeMap<RelPath, Vec<Bytes>>,
    deletes_paused: Option<Instant>,
}

/// A write in flight.
#[derive(Debug)]
pub struct Sent {
    path: RelPath,
    sending: Sending,
    /// When the file was read, or found gone.
    read_at: Tick,
    /// The next base, if it is small enough to have been held.
    bytes: Option<Bytes>,
    size: u64,
    mode: Option<u16>,
    /// Whether it has been sent before.
    repeat: bool,
    replaces: Option<Content>,
}

/// The sender, with what it changes.
pub struct Writing<'a> {
    pub sender: &'a mut Sender,
    pub copies: &'a mut Copies,
    pub disk: &'a mut dyn Disk,
    pub ledger: &'a mut dyn Ledger,
    pub chores: &'a mut Chores,
    pub paths: &'a mut Paths,
    pub departures: &'a mut Departures,
    pub agenda: &'a mut Agenda,
    pub calls: &'a mut Calls,
    pub clock: &'a mut Clock,
    pub outlet: &'a mut Outlet,
    pub service: &'a Service,
    pub names: &'a Names,
    pub config: &'a Config,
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

    pub fn unanswered(&self, path: &RelPath) -> &[Bytes] {
        self.unanswered.get(path).map_or(&[], Vec::as_slice)
    }

    pub fn forget_the_past(&mut self, paths: &Paths, now: Instant) {
        self.paced.retain(|_, until| *until > now);
        self.unanswered.retain(|path, _| paths.row(path).sending().is_some());
    }

    pub fn len(&self) -> usize {
        self.paced.len() + self.unanswered.len()
    }
}

impl Writing<'_> {
    pub fn start_calls(&mut self) {
        let now = self.clock.instant();
        while self.calls.has_room(Lane::Upload, now) && !self.agenda.queue(Queue::Upload).is_empty()
        {
            self.send_uploads(Lane::Upload, BATCH_BYTES, |writing| {
                writing.agenda.queue(Queue::Upload).first().cloned()
            });
        }
        if self.calls.has_room(Lane::Save, now) {
            let (agenda, paths) = (&self.agenda, &self.paths);
            let is_save =
                |path: &RelPath| paths.sight(path).witnessed && size_of(paths, path) <= SAVE_BYTES;
            self.sender
                .saves
                .retain(|path| agenda.queue(Queue::Upload).contains(path) && is_save(path));
            self.send_uploads(Lane::Save, SAVE_BYTES, |writing| {
                let mut saves = writing.sender.saves.iter();
                saves.find(|path| writing.agenda.queue(Queue::Upload).contains(*path)).cloned()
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
        match may_go.then(|| self.begin_delete(path.clone())).flatten() {
            Some((sent, call)) => self.calls.start(
                Lane::Delete,
                Job::Write(vec![sent]),
                call,
                self.clock,
                self.outlet,
            ),
            None => self.reconsider_soon(&path),
        }
    }

    /// Nothing, if the service is not known to have the file.
    fn begin_delete(&mut self, path: RelPath) -> Option<(Sent, Call)> {
        let call =
            Call::Delete { revision: self.permit(&path, None)?, path: self.names.remote(&path) };
        let read_at = self.clock.tick();
        Some((self.begin_write(path, None, read_at), call))
    }

    /// For a write of `content` over the service's version, if it has one.
    fn permit(&mut self, path: &RelPath, content: Option<Content>) -> Option<Permit> {
        let old = self.paths.row(path).remote.version()?;
        let (permit, waiver) =
            custody::permit(self.ledger, (path, self.names.remote(path)), old, content);
        self.outlet.count().waivers += u64::from(waiver.is_some());
        Some(permit)
    }

    /// Sends one batch, of the files that `next` picks from the queue.
    fn send_uploads(&mut self, lane: Lane, most: u64, next: impl Fn(&Self) -> Option<RelPath>) {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_FILES
            && let Some(path) = next(self)
            && (batch.is_empty() || bytes + size_of(self.paths, &path) <= most)
        {
            self.agenda.dequeue(Queue::Upload, &path);
            match self.read_to_send(&path) {
                Poll::Ready(Some(read)) => {
                    bytes += read.reading.body.size();
                    batch.push(self.begin_upload(path, read));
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
            self.calls.start(lane, Job::Write(sent), Call::Write(uploads), self.clock, self.outlet);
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
        let read = std::task::ready!(self.chores.read(self.disk, self.clock, path.as_str(), stamp));
        Poll::Ready(read.ok().zip(planned.local).and_then(|(read, local)| {
            let content = self.paths.as_sent(read.reading.content);
            // A symlink and a key are judged by their bytes, so they are sent only exactly as planned.
            let involves_link = [local.kind, content.kind].contains(&Kind::Symlink);
            let is_judged_anew = involves_link || holds_private_key(&read.reading.body);
            let fits_plan =
                content == local || !(is_judged_anew || Some(content) == planned.remote);
            (fits_plan && read.reading.body.size() <= self.config.max_upload_bytes).then_some(read)
        }))
    }

    fn begin_upload(&mut self, path: RelPath, Read { reading, began, .. }: Read) -> (Sent, Upload) {
        let local = Local::File { content: reading.content, stamp: reading.stamp };
        if let Some(seen) = Passage::seen(self.paths.row(&path).local, local) {
            self.ledger.witness(&path, seen);
        }
        self.paths.set_local(&path, local);
        let content = self.paths.as_sent(reading.content);
        let symlink = content.kind == Kind::Symlink;
        let mode = (self.paths.modes_travel() && !symlink).then_some(reading.mode);
        let (remote_path, size) = (self.names.remote(&path), reading.body.size());
        let pace = Duration::from_millis(size.saturating_mul(1000) / PACE).min(LONGEST_PACE);
        if pace >= SHORTEST_PACE {
            self.sender.paced.insert(path.clone(), self.clock.after(pace));
        }
        let revision = self.permit(&path, Some(content));
        let sent = self.begin_write(path, Some(content), began);
        let identity = drafts::identity(
            &self.config.workspace,
            &remote_path,
            content.hash,
            revision.is_none(),
            &sent.sending.key,
        );
        let sent = Sent { bytes: reading.body.held().cloned(), size, mode, ..sent };
        let raw = self.service.features().is_some_and(|features| features.raw_upload);
        let (body, hash) = (reading.body, content.hash);
        (sent, Upload { path: remote_path, revision, body, hash, symlink, mode, raw, identity })
    }

    fn reconsider_soon(&mut self, path: &RelPath) {
        self.paths.forget_stamp(path);
        self.agenda.wake_at(
            path,
            self.clock.after(self.config.change_batch_window.max(Duration::from_millis(1))),
        );
    }

    fn begin_write(&mut self, path: RelPath, content: Option<Content>, read_at: Tick) -> Sent {
        let row = self.paths.row(&path);
        let (revision, unanswered) = (row.remote.revision().cloned(), row.sending());
        let first_try = unanswered.filter(|unanswered| unanswered.content == content);
        let repeat = first_try.is_some();
        let key = first_try.map_or_else(
            || new_key(&path, content, revision.as_deref(), self.clock),
            |it| it.key.clone(),
        );
        let rivals = unanswered.filter(|unanswered| unanswered.revision == revision);
        let earlier =
            rivals.into_iter().flat_map(Sending::candidates).filter(|rival| *rival != content);
        let earlier = earlier.take(MAX_EARLIER).collect();
        let replaces = replaced_by(row, content);
        if let Some(base) = row.base.filter(|_| revision.is_none() && row.base != content) {
            // Our edit beats a peer's delete, so the base is the last copy of what both had.
            self.ledger.witness(&path, Passage::Superseded(base));
        }
        let sending = Sending { content, revision, key, sent_at: self.clock.wall(), earlier };
        self.paths.set_sending(&path, Some(sending.clone()));
        self.ledger.note(&self.paths.note(&path));
        self.agenda.take_off(&path, Way::Out);
        Sent { path, sending, read_at, bytes: None, size: 0, mode: None, repeat, replaces }
    }
}

/// Two sandboxes that were cloned from one memory snapshot draw the same random numbers, and the
/// service drops a write whose key it has seen. So the write itself goes into its key.
fn new_key(
    path: &RelPath,
    content: Option<Content>,
    revision: Option<&str>,
    clock: &mut Clock,
) -> String {
    let Hash(hash) = Hash::of_parts(&[
        &clock.rng().u128(..).to_le_bytes(),
        &clock.wall().as_nanosecond().to_le_bytes(),
        path.as_str().as_bytes(),
        &content.map_or([0; 32], |content| content.hash.0),
        revision.unwrap_or_default().as_bytes(),
    ]);
    Sending::new_key(hash.iter().fold(0, |key, byte| key << 8 | u128::from(*byte)))
}

/// As it was last seen, which is good enough to choose a batch by.
fn size_of(paths: &Paths, path: &RelPath) -> u64 {
    paths.sight(path).size.into()
}
