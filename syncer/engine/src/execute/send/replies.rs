//! Taking in how writes ended.

use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    changes,
    row::{Content, Landing, Remote, Revision, Sending},
};

use super::write::Write;
use crate::{
    Agreed, Effect, Engine, Passage, WRITE_INVALID,
    clock::Tick,
    decide::Landed,
    execute::fetch::READ_COST_BYTES,
    paths::Origin,
    plan::same_bytes,
    remote::{Failure, FailureKind, Reply, Stored},
    schedule::{calls::failure_of, retries::Way},
};

/// Two writers on one file meet conflicts as a matter of course; only a run of them is a failure.
const FREE_CONFLICTS: u32 = 3;

impl Engine {
    pub(crate) fn on_written(
        &mut self,
        batch: Vec<Write>,
        sent_at: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let outcomes = match reply {
            Ok(Reply::Written(outcomes)) if outcomes.len() == batch.len() => outcomes,
            other => vec![Err(failure_of(other)); batch.len()],
        };
        for (sent, outcome) in batch.iter().zip(outcomes) {
            self.agenda.land(&sent.path, Way::Out);
            match outcome {
                Ok(stored) => self.on_stored(sent, stored, sent_at),
                Err(failure) => self.on_write_failure(sent, &failure),
            }
            self.agenda.push(&sent.path);
        }
    }

    fn on_stored(&mut self, sent: &Write, mut stored: Stored, sent_at: Tick) {
        stored.revision = stored.revision.or_else(|| sent.shown_by(self.paths.row(&sent.path)));
        let (path, content, remote) = (&sent.path, sent.sending.content, sent.as_remote(&stored));
        // After a crash, the service would know any other write by its key.
        if sent.sending.fork.is_some() {
            let landing = Some(Landing { content, is_undone: false });
            self.ledger
                .note(&self.paths.note_as(path, false, |row| _ = row.replace_landing(landing)));
        }
        let now = self.clock.tick();
        match &stored.revision {
            // The answer may be that of an earlier write with this key, and say nothing of these bytes.
            _ if stored.remembered => self.paths.presume(path, Remote::Unknown, now),
            None => {
                self.paths.presume(path, remote, now);
                if content.is_some() {
                    self.fetching().note_sparable(sent.size + READ_COST_BYTES);
                }
            }
            revision => {
                let origin = (Origin::Write(sent.sending.revision.clone()), sent_at);
                self.paths.take_reply(
                    path,
                    (remote, revision.clone()),
                    origin,
                    self.service.vantage(),
                    &mut self.clock,
                );
            }
        }
        self.witness_sent(path, (sent.replaces, content), stored.revision.clone(), sent.repeat);
        self.paths.agree(path, content, Some(stored.revision.clone().unwrap_or_default()));
        if stored.remembered {
            self.paths.distrust_base(path, sent.repeat);
        }
        // A large publication has not held on to its bytes.
        let text = sent.bytes.clone().or_else(|| {
            let hash = sent.sending.content?.hash;
            self.read_text(path.as_str()).ok()?.filter(|text| Hash::of(text) == hash)
        });
        self.ledger.save_base(path, text);
        self.agenda.retries_mut().forgive(path, Way::Out);
        // Whatever differs now was written after the bytes were read, and is no concern of older goals.
        // But those do wait for a read that must confirm the write.
        if !self.paths.row(path).unconfirmed {
            self.agenda.date(path, Way::Out, sent.read_at);
        } else if let Some(since) = self.agenda.since(path) {
            self.agenda.date(path, Way::In, since);
        }
        self.outlet.note_progress();
        if content.is_some() {
            self.departures.note_stored(path, self.clock.tick());
            self.outlet.count().files_uploaded += 1;
            self.outlet.count().bytes_uploaded += sent.size;
            self.copies.retire_invalid(self.disk.as_mut(), path, &mut self.outlet);
        }
        let (hash, key) =
            content.map_or((Hash::of([]), String::new()), |it| (it.hash, sent.sending.key.clone()));
        self.outlet.emit(Effect::Delivered {
            remote_path: self.names.remote(path),
            hash,
            key,
            stored,
        });
    }

    fn witness_sent(
        &mut self,
        path: &RelPath,
        (before, after): (Option<Content>, Option<Content>),
        revision: Option<Revision>,
        is_recovered: bool,
    ) {
        let (from, shown) = (changes::Origin::Local, None);
        let agreed = Agreed { from, before, after, revision, is_recovered, shown };
        self.ledger.witness(path, Passage::Agreed(agreed));
    }

    fn on_write_failure(&mut self, sent: &Write, failure: &Failure) {
        let (path, now) = (&sent.path, self.clock.tick());
        if let Some(wait) = failure.retry_after.filter(|_| failure.brakes_deletes()) {
            self.sender.deletes_paused = Some(self.clock.after(wait));
        }
        self.sender.paced.remove(path);
        if sent.is_in_doubt_after(failure) {
            self.paths.lose_reply(path, now);
        } else {
            self.paths.set_sending(path, None);
            self.ledger.note(&self.paths.note(path));
        }
        if let Some(text) = sent.possible_base_after(failure) {
            self.ledger.save_sent(path, text.clone());
        }
        let invalid = sent.sending.content.filter(|_| failure.breaks_schema());
        if invalid.is_some_and(|content| self.disown(path, content, failure)) {
            return;
        }
        let retries = self.agenda.retries_mut();
        match failure.kind {
            FailureKind::Conflict | FailureKind::NotFound => {
                self.paths.presume(path, Remote::Unknown, now);
                retries.fail(path, Way::Out, FREE_CONFLICTS, &mut self.clock);
            }
            FailureKind::Changed => self.paths.forget_stamp(path),
            _ => retries.on_failure(
                (path, Way::Out),
                failure,
                &self.names,
                &mut self.clock,
                &mut self.outlet,
            ),
        }
        if failure.kind == FailureKind::TooLarge {
            retries.refuse_size(path, sent.size, &self.clock);
        }
    }

    /// Has bytes that a schema refused give way to the service's version, and be kept as a copy. A save
    /// that comes first is an edit again. Returns false if they must stay: where only their mode was
    /// refused, or where they were renamed, since the old name would then be deleted.
    fn disown(&mut self, path: &RelPath, sent: Content, failure: &Failure) -> bool {
        let [remote, _, local] = self.paths.row(path).trees();
        if self.departures.is_new_name(path) || same_bytes(remote, Some(sent)) {
            return false;
        }
        tracing::warn!("{path} does not fit its provider's schema: {failure}");
        if same_bytes(local, Some(sent)) {
            self.paths.refuse_bytes(path);
        }
        let (remote_path, reason) = (self.names.remote(path), failure.to_string());
        self.outlet.emit(Effect::Denied { action: WRITE_INVALID, remote_path, reason });
        true
    }

    /// The service turns out to have applied a write whose reply was lost.
    pub(crate) fn on_landed(&mut self, path: &RelPath, landed: Landed) {
        let Some(sending) = self.paths.row(path).sending().cloned() else { return };
        self.agenda.retries_mut().forgive(path, Way::Out);
        let after = if let Landed::Write(content) = landed { Some(content) } else { None };
        let row = self.paths.row(path);
        let revision = row.remote.revision().filter(|_| same_bytes(row.remote.content(), after));
        self.witness_sent(path, (row.base, after), revision.cloned(), true);
        let Landed::Write(content) = landed else {
            self.paths.agree(path, None, None);
            // A write that was sent after the delete keeps its key, in case it landed too.
            let later =
                sending.content.map(|_| Sending { revision: None, earlier: Vec::new(), ..sending });
            return self.paths.set_sending(path, later);
        };
        let was_distrusted = self.paths.row(path).unvouched;
        self.paths.agree(path, Some(content), None);
        let [remote, _, local] = self.paths.row(path).trees();
        if was_distrusted && !same_bytes(remote, Some(content)) {
            self.paths.distrust_base(path, false);
        }
        if !self.service.vantage().following {
            self.paths.doubt_successor(path);
        }
        let is_local = same_bytes(local, Some(content));
        let on_disk = is_local && self.paths.sight(path).size as usize <= MAX_BASE_BYTES;
        let kept = self.ledger.load_base(path, content.hash).map(Into::into);
        let text = kept.or_else(|| {
            on_disk.then(|| self.disk.read(path.as_str()).ok()?.body.held().cloned())?
        });
        self.ledger.save_base(path, text);
        if is_local && !self.paths.sight(path).outdates_write {
            self.departures.note_stored(path, self.clock.tick());
        }
        let stored = Stored {
            revision: self.paths.row(path).remote.revision().cloned(),
            ..Stored::default()
        };
        // An earlier write's bytes may be a peer's, so the last one keeps its key too.
        if !is_local && same_bytes(local, sending.content) && local.is_some() {
            let revision = stored.revision.clone();
            self.paths.set_sending(
                path,
                Some(Sending { revision, earlier: Vec::new(), ..sending.clone() }),
            );
        }
        let (remote_path, hash, key) = (self.names.remote(path), content.hash, sending.key);
        self.outlet.emit(Effect::Delivered { remote_path, hash, key, stored });
    }

    /// Has a file that was deleted locally fetched again. `denied` says that its delete is not allowed.
    pub(crate) fn undo_delete(&mut self, path: &RelPath, denied: bool) {
        // A peer may have replaced it by the time that it is read.
        if let Some(base) = self.paths.row(path).base {
            self.ledger.witness(path, Passage::Superseded(base));
        }
        self.paths.drop_base(path);
        self.agenda.retries_mut().forgive(path, Way::Out);
        if denied {
            tracing::warn!(
                "{path} may not be deleted, so it is restored; check the token's scopes"
            );
            let (remote_path, reason) =
                (self.names.remote(path), "it may not be deleted, and is restored".into());
            self.outlet.emit(Effect::Denied { action: "WRITE_REVERTED", remote_path, reason });
        } else if self.config.sync_mode.pushes() {
            tracing::warn!(
                "{path} was renamed while a peer wrote one of its two names, so it keeps this one too"
            );
        }
    }
}
