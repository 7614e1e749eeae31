//! Starting writes: gathering them into batches, and giving each its precondition and identity.
//!
//! Each is noted before it leaves, and a repeat carries the first try's identity.

mod replies;

use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Content, Intent, Kind, Local, Sending},
};

use super::{
    Engine,
    calls::{Job, Lane},
};
use crate::{
    local::{Node, Reading},
    receipts,
    remote::{Call, Upload},
};

/// Once encoded, about what the smallest service takes in one request. The client splits what does not fit.
const BATCH_BYTES: u64 = 700 << 10;
const BATCH_FILES: usize = 200;
/// Unanswered writes that are remembered for one path.
const MAX_EARLIER: usize = 8;

/// A write in flight.
#[derive(Debug)]
pub struct Sent {
    path: RelPath,
    sending: Sending,
    /// The next base, if it is small enough to have been held.
    bytes: Option<Bytes>,
    size: u64,
    mode: Option<u16>,
    /// Whether it has been sent before.
    repeat: bool,
    /// Whether its identity is its content, which an earlier file may have had too.
    named_by_content: bool,
}

impl Engine {
    pub(super) fn start_sends(&mut self) {
        while self.has_room(Lane::Write)
            && let Some(first) = self.agenda.sendable.first().cloned()
        {
            match self.table.row(&first).local {
                Local::File { .. } => self.send_uploads(),
                Local::Absent | Local::Opaque => self.send_delete(first),
            }
        }
    }

    fn send_delete(&mut self, path: RelPath) {
        self.agenda.sendable.remove(&path);
        let still_gone =
            matches!(self.disk.stat(path.as_str()), Ok(Node::Absent | Node::UnderFile | Node::Dir));
        match self.table.row(&path).remote.revision().cloned() {
            Some(revision) if still_gone && self.delete_brake().is_none() => {
                let call = Call::Delete { path: self.names.remote(&path), revision };
                let sent = self.begin_write(path, None);
                self.call(Lane::Write, Job::Write(vec![sent]), call);
            }
            _ => self.reconsider_soon(&path),
        }
    }

    /// Sends the files at the head of the queue, up to a delete or the size of a batch.
    fn send_uploads(&mut self) {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < BATCH_FILES
            && let Some(path) = self.agenda.sendable.first().cloned()
            && let Local::File { stamp, .. } = self.table.row(&path).local
            && (batch.is_empty() || bytes + stamp.map_or(0, |stamp| stamp.size) <= BATCH_BYTES)
        {
            self.agenda.sendable.remove(&path);
            match self.read_to_send(&path) {
                Some(reading) => {
                    bytes += reading.body.size();
                    batch.push(self.begin_upload(path, reading));
                }
                // Considering it meets the same change or error, and deals with it.
                None => self.reconsider_soon(&path),
            }
        }
        if !batch.is_empty() {
            let (sent, uploads) = batch.into_iter().unzip();
            self.call(Lane::Write, Job::Write(sent), Call::Write(uploads));
        }
    }

    /// What the file holds now, which may be newer than what was planned; nothing, if it needs a new plan.
    fn read_to_send(&mut self, path: &RelPath) -> Option<Reading> {
        let planned = self.case(path, Node::Absent);
        let reading = self.disk.read(path.as_str()).ok()?;
        let (content, local) = (self.as_sent(reading.content), planned.local?);
        // A symlink is judged by its target, so it is sent only exactly as planned.
        let involves_link = [local.kind, content.kind].contains(&Kind::Symlink);
        let fits_plan = (content == local || !involves_link) && Some(content) != planned.remote;
        (fits_plan && reading.body.size() <= self.config.max_upload_bytes).then_some(reading)
    }

    fn begin_upload(&mut self, path: RelPath, reading: Reading) -> (Sent, Upload) {
        let local = Local::File { content: reading.content, stamp: reading.stamp };
        self.table.update(&path, |row, _| row.local = local);
        let content = self.as_sent(reading.content);
        let symlink = content.kind == Kind::Symlink;
        let mode = (self.modes_travel() && !symlink).then_some(reading.mode);
        let remote_path = self.names.remote(&path);
        let mut sent = self.begin_write(path, Some(content));
        if !sent.repeat {
            self.warn_of_secrets(&sent.path);
        }
        let Sending { revision, key, .. } = sent.sending.clone();
        let is_new = revision.is_none();
        let identity =
            receipts::identity(&self.config.workspace, &remote_path, content.hash, is_new, &key);
        sent.bytes = reading.body.held().cloned();
        sent.size = reading.body.size();
        sent.mode = mode;
        sent.named_by_content = identity.key != key;
        let upload = Upload {
            path: remote_path,
            revision,
            body: reading.body,
            hash: content.hash,
            symlink,
            mode,
            raw: self.features.is_some_and(|features| features.raw_upload),
            identity,
        };
        (sent, upload)
    }

    fn reconsider_soon(&mut self, path: &RelPath) {
        self.distrust_stamp(path);
        self.agenda.wake_at(path, self.after(self.config.change_batch_window));
    }

    fn begin_write(&mut self, path: RelPath, content: Option<Content>) -> Sent {
        let row = self.table.row(&path);
        let revision = row.remote.revision().cloned();
        let unanswered = row.sending();
        let first_try = unanswered.filter(|unanswered| unanswered.content == content);
        let repeat = first_try.is_some();
        let key = match first_try {
            Some(first_try) => first_try.key.clone(),
            None => Sending::new_key(self.rng.u128(..)),
        };
        let rivals = unanswered.filter(|unanswered| unanswered.revision == revision);
        let earlier = rivals
            .into_iter()
            .flat_map(Sending::candidates)
            .filter(|rival| *rival != content)
            .take(MAX_EARLIER)
            .collect();
        let sending = Sending { content, revision, key, sent_at: self.now.wall, earlier };
        let intent = Box::new(Intent::Send(sending.clone()));
        self.table.update(&path, |row, _| row.intent = Some(intent));
        self.note_row(&path);
        self.agenda.writing.insert(path.clone());
        Sent { path, sending, bytes: None, size: 0, mode: None, repeat, named_by_content: false }
    }
}
