//! Writes in flight: gathering them into batches, and taking in how they ended.
//!
//! Each is noted before it leaves, and a repeat carries the first try's identity.

use super::{
    Effect, Engine, Tick,
    agenda::{Problem, ProblemKind, Way},
    calls::{Job, Lane, failure_of},
};
use crate::{
    local::Node,
    receipts,
    remote::{Call, Failure, FailureKind, Reply, Stored, Upload},
};
use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Content, Intent, Kind, Local, Remote, Sending, Version},
};

/// Once encoded, about what the smallest service takes in one request. The client splits what does not fit.
const BATCH_BYTES: u64 = 700 << 10;
const BATCH_FILES: usize = 200;
/// Unanswered writes that are remembered for one path.
const MAX_EARLIER: usize = 8;
/// Two writers on one file meet conflicts as a matter of course; only a run of them is a failure.
const FREE_CONFLICTS: u32 = 3;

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
        while self.has_room(Lane::Write) && !self.agenda.sendable.is_empty() {
            let (mut batch, mut uploads, mut bytes) = (Vec::new(), Vec::new(), 0);
            while batch.len() < BATCH_FILES
                && let Some(path) = self.agenda.sendable.first().cloned()
            {
                let size = match self.table.row(&path).local {
                    Local::File { stamp, .. } => stamp.map_or(0, |stamp| stamp.size),
                    Local::Absent | Local::Opaque if batch.is_empty() => {
                        self.send_delete(path);
                        break;
                    }
                    Local::Absent | Local::Opaque => break,
                };
                if !batch.is_empty() && bytes + size > BATCH_BYTES {
                    break;
                }
                if let Some((sent, upload)) = self.read_upload(path) {
                    bytes += sent.size;
                    batch.push(sent);
                    uploads.push(upload);
                }
            }
            if !batch.is_empty() {
                self.call(Lane::Write, Job::Write(batch), Call::Write(uploads));
            }
        }
    }

    fn send_delete(&mut self, path: RelPath) {
        self.agenda.sendable.remove(&path);
        let still_gone =
            matches!(self.disk.stat(path.as_str()), Ok(Node::Absent | Node::UnderFile | Node::Dir));
        let revision =
            self.table.row(&path).remote.version().map(|version| version.revision.clone());
        let Some(revision) = revision.filter(|_| still_gone && self.delete_brake().is_none())
        else {
            return self.reconsider_soon(&path);
        };
        let call = Call::Delete { path: self.names.remote(&path), revision };
        let sent = self.begin_write(path, None);
        self.call(Lane::Write, Job::Write(vec![sent]), call);
    }

    /// Sends what the file holds now, which may be newer than what was planned.
    fn read_upload(&mut self, path: RelPath) -> Option<(Sent, Upload)> {
        self.agenda.sendable.remove(&path);
        let planned = self.case(&path, Node::Absent);
        let reading = self.disk.read(path.as_str()).ok().filter(|reading| {
            let content = self.as_sent(reading.content);
            let alike = planned.local.is_some_and(|local| {
                local == content || ![local.kind, content.kind].contains(&Kind::Symlink)
            });
            alike
                && Some(content) != planned.remote
                && reading.body.size() <= self.config.max_upload_bytes
        });
        let Some(reading) = reading else {
            // Considering it meets the same change or error, and deals with it.
            self.reconsider_soon(&path);
            return None;
        };
        self.table.update(&path, |row, _| {
            row.local = Local::File { content: reading.content, stamp: reading.stamp }
        });
        let content = self.as_sent(reading.content);
        let symlink = content.kind == Kind::Symlink;
        let mode = (self.modes_travel() && !symlink).then_some(reading.mode);
        let remote_path = self.names.remote(&path);
        let sent = self.begin_write(path, Some(content));
        let Sending { revision, key, .. } = &sent.sending;
        let identity = receipts::identity(
            &self.config.workspace,
            &remote_path,
            content.hash,
            revision.is_none(),
            key,
        );
        let sent = Sent {
            bytes: reading.body.held().cloned(),
            size: reading.body.size(),
            mode,
            named_by_content: identity.key != *key,
            ..sent
        };
        let (revision, raw) = (
            sent.sending.revision.clone(),
            self.features.is_some_and(|features| features.raw_upload),
        );
        Some((
            sent,
            Upload {
                path: remote_path,
                revision,
                body: reading.body,
                hash: content.hash,
                symlink,
                mode,
                raw,
                identity,
            },
        ))
    }

    fn reconsider_soon(&mut self, path: &RelPath) {
        self.distrust_stamp(path);
        self.agenda.wake_at(path, self.after(self.config.change_batch_window));
    }

    fn begin_write(&mut self, path: RelPath, content: Option<Content>) -> Sent {
        let row = self.table.row(&path);
        let revision = row.remote.version().map(|version| version.revision.clone());
        let repeated = row.sending().filter(|earlier| earlier.content == content);
        let key = repeated
            .map_or_else(|| Sending::new_key(self.rng.u128(..)), |earlier| earlier.key.clone());
        let rivals = row
            .sending()
            .filter(|earlier| earlier.revision == revision)
            .into_iter()
            .flat_map(Sending::candidates);
        let earlier = rivals.filter(|rival| *rival != content).take(MAX_EARLIER).collect();
        let (sending, repeat) = (
            Sending { content, revision, key, sent_at: self.now.wall, earlier },
            repeated.is_some(),
        );
        self.table
            .update(&path, |row, _| row.intent = Some(Box::new(Intent::Send(sending.clone()))));
        self.note_row(&path);
        self.agenda.writing.insert(path.clone());
        Sent { path, sending, bytes: None, size: 0, mode: None, repeat, named_by_content: false }
    }

    pub(super) fn on_written(
        &mut self,
        batch: Vec<Sent>,
        sent_at: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let outcomes = match reply {
            Ok(Reply::Written(outcomes)) if outcomes.len() == batch.len() => outcomes,
            other => vec![Err(failure_of(other)); batch.len()],
        };
        for (sent, outcome) in batch.into_iter().zip(outcomes) {
            let path = sent.path.clone();
            self.agenda.writing.remove(&path);
            match outcome {
                Ok(stored) => self.on_stored(sent, stored, sent_at),
                Err(failure) => self.on_write_failure(&sent, &failure),
            }
            self.consider(&path);
        }
    }

    fn on_stored(&mut self, sent: Sent, stored: Stored, sent_at: Tick) {
        let Sent {
            path,
            sending: Sending { content, key, .. },
            bytes,
            size,
            mode,
            repeat,
            named_by_content,
        } = sent;
        let remembered = stored.remembered && (repeat || named_by_content);
        let revision = stored.revision.clone().unwrap_or_default();
        let version = |content: Content| Version {
            revision: revision.clone(),
            hash: Some(content.hash),
            size,
            symlink: content.kind == Kind::Symlink,
            mode,
        };
        let remote = content.map(version).map_or(Remote::Absent, Remote::File);
        match stored.revision {
            // The answer may be that of an earlier write, since replaced.
            _ if remembered => self.presume(&path, Remote::Unknown),
            Some(_) => self.observe_own_write(&path, remote, revision.clone(), sent_at),
            None => self.presume(&path, remote),
        }
        self.set_base(&path, content);
        // Bytes that the service only remembers are kept, should it turn out not to have them.
        let unvouched = remembered && !repeat;
        self.table
            .update(&path, |row, _| (row.base_revision, row.unvouched) = (revision, unvouched));
        self.ledger.save_base(&path, bytes);
        self.agenda.forgive(&path, Way::Out);
        // Whatever differs now was written after these bytes were read.
        let since = self.agenda.outbound.insert(path.clone(), sent_at);
        // Whoever waited for the write waits for the read that confirms it.
        if let Some(since) = since.filter(|_| self.table.row(&path).unconfirmed) {
            self.agenda.inbound.insert(path.clone(), since);
            self.agenda.outbound.insert(path.clone(), since);
        }
        self.note_progress();
        if let Some(Content { hash, .. }) = content {
            self.counters.files_uploaded += 1;
            self.counters.bytes_uploaded += size;
            self.effects.push(Effect::Delivered {
                remote_path: self.names.remote(&path),
                hash,
                key,
                stored,
            });
        }
    }

    fn on_write_failure(&mut self, sent: &Sent, failure: &Failure) {
        let path = &sent.path;
        if let Some(wait) = failure.retry_after.filter(|_| failure.brakes_deletes()) {
            self.deletes.braked_until = Some(self.after(wait));
        }
        let maybe_stored = failure.is_transient() && failure.kind != FailureKind::Throttled;
        if maybe_stored || sent.repeat || !sent.sending.earlier.is_empty() {
            let now = self.tick();
            self.table.update(path, |_, sight| sight.doubted = now);
        } else {
            self.table.update(path, |row, _| row.intent = None);
            self.note_row(path);
        }
        match failure.kind {
            FailureKind::Conflict | FailureKind::NotFound => {
                self.presume(path, Remote::Unknown);
                self.retry_later(path, Way::Out);
                let retry = self.agenda.retry_mut(path, Way::Out, self.now.instant);
                if retry.backoff.failures() <= FREE_CONFLICTS {
                    retry.backoff.reschedule(None);
                }
            }
            FailureKind::Changed => self.distrust_stamp(path),
            FailureKind::Forbidden => {
                let (remote_path, reason) = (self.names.remote(path), failure.to_string());
                self.effects.push(Effect::Denied {
                    action: "WRITE_DENIED",
                    remote_path,
                    reason: reason.clone(),
                });
                self.refuse(path, Way::Out, Problem::new(ProblemKind::WriteDenied, reason));
            }
            FailureKind::TooLarge | FailureKind::Rejected => {
                self.refuse(
                    path,
                    Way::Out,
                    Problem::new(ProblemKind::Unsendable, failure.to_string()),
                );
            }
            _ => {
                self.retry_later(path, Way::Out);
                self.report_failure(failure);
            }
        }
    }
}
