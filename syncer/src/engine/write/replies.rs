//! Taking in how writes ended.

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Remote, Revision, Version},
};

use super::Sent;
use crate::{
    engine::{Effect, Engine, Tick, agenda::Way, calls::failure_of},
    remote::{Failure, FailureKind, Reply, Stored},
};

/// Two writers on one file meet conflicts as a matter of course; only a run of them is a failure.
const FREE_CONFLICTS: u32 = 3;

impl Sent {
    /// What the service has once it has applied this write.
    fn as_remote(&self, revision: &Revision) -> Remote {
        let Some(content) = self.sending.content else { return Remote::Absent };
        Remote::File(Version {
            revision: revision.clone(),
            hash: Some(content.hash),
            size: self.size,
            symlink: content.kind == Kind::Symlink,
            mode: self.mode,
        })
    }
}

impl Engine {
    pub(in crate::engine) fn on_written(
        &mut self,
        batch: Vec<Sent>,
        sent_at: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let outcomes = match reply {
            Ok(Reply::Written(outcomes)) if outcomes.len() == batch.len() => outcomes,
            other => vec![Err(failure_of(other)); batch.len()],
        };
        for (sent, outcome) in batch.iter().zip(outcomes) {
            self.agenda.writing.remove(&sent.path);
            match outcome {
                Ok(stored) => self.on_stored(sent, stored, sent_at),
                Err(failure) => self.on_write_failure(sent, &failure),
            }
            self.consider(&sent.path);
        }
    }

    fn on_stored(&mut self, sent: &Sent, stored: Stored, sent_at: Tick) {
        let path = &sent.path;
        let remembered = stored.remembered && (sent.repeat || sent.named_by_content);
        let revision = stored.revision.clone().unwrap_or_default();
        let remote = sent.as_remote(&revision);
        match stored.revision {
            // The answer may be that of an earlier write, since replaced.
            _ if remembered => self.presume(path, Remote::Unknown),
            Some(_) => self.observe_own_write(path, remote, revision.clone(), sent_at),
            None => self.presume(path, remote),
        }
        self.set_base(path, sent.sending.content);
        self.table.update(path, |row, _| {
            if row.base.is_some() {
                row.base_revision = revision;
            }
            // Bytes that the service only remembers are kept, should it turn out not to have them.
            row.unvouched = remembered && !sent.repeat;
        });
        self.ledger.save_base(path, sent.bytes.clone());
        self.agenda.forgive(path, Way::Out);
        self.release_waiting_goals(path, sent_at);
        if self.is_unanchored() {
            self.feed.want();
        }
        self.note_progress();
        let remote_path = self.names.remote(path);
        let (hash, key) = if let Some(Content { hash, .. }) = sent.sending.content {
            self.counters.files_uploaded += 1;
            self.counters.bytes_uploaded += sent.size;
            self.retire_invalid_copies(path);
            (hash, sent.sending.key.clone())
        } else {
            (Hash::of([]), String::new())
        };
        self.effects.push(Effect::Delivered { remote_path, hash, key, stored });
    }

    /// Whatever differs now was written after the bytes were read, and is no concern of older goals.
    /// But those do wait for a read that must confirm the write.
    fn release_waiting_goals(&mut self, path: &RelPath, sent_at: Tick) {
        match self.agenda.outbound.get(path).copied() {
            Some(since) if self.table.row(path).unconfirmed => {
                self.agenda.inbound.insert(path.clone(), since)
            }
            _ => self.agenda.outbound.insert(path.clone(), sent_at),
        };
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
        let invalid = sent.sending.content.filter(|_| failure.breaks_schema());
        if invalid.is_some_and(|content| self.disown(path, content, failure)) {
            return;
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
            _ => self.on_path_failure(path, Way::Out, failure),
        }
    }
}
