//! Three refusals after which the disk follows the service: of a file's bytes by a provider's schema,
//! of a read, and of a delete.

use std::io;

use relayfile_state::{
    RelPath,
    row::{Content, Remote, Row},
};

use super::{
    Effect, Engine,
    agenda::{ProblemKind, Standing, Way},
    case::Case,
};
use crate::{
    plan::{Action, same_bytes},
    providers::WRITE_INVALID,
    remote::Failure,
};

impl Engine {
    /// Has bytes that a schema refused give way to the service's version, and be kept as a copy. A save
    /// that comes first is an edit again. Returns false if they must stay: where only their mode was
    /// refused, or where they were renamed, since the old name would then be deleted.
    pub(super) fn disown(&mut self, path: &RelPath, sent: Content, failure: &Failure) -> bool {
        let has_sent_bytes = |side| same_bytes(side, Some(sent));
        let is_renamed =
            self.deletes.local_departures().any(|old| has_sent_bytes(self.table.row(old).base));
        if is_renamed || has_sent_bytes(self.table.row(path).remote.content()) {
            return false;
        }
        tracing::warn!("{path} does not fit its provider's schema: {failure}");
        self.invalid.insert(path.clone(), sent.hash);
        self.table.update(path, |row, _| {
            row.unvouched = has_sent_bytes(row.local.content());
            row.base.take_if(|_| row.remote == Remote::Absent);
        });
        let (remote_path, reason) = (self.names.remote(path), failure.to_string());
        self.effects.push(Effect::Denied { action: WRITE_INVALID, remote_path, reason });
        true
    }

    /// Whether the service answered 403, too recently to be asked again.
    pub(super) fn is_denied(&self, path: &RelPath, way: Way) -> bool {
        self.agenda.retry(path, way).is_some_and(|retry| {
            retry.backoff.pending(self.now.instant).is_some()
                && retry.problem.as_ref().is_some_and(|problem| problem.is_denial())
        })
    }

    /// Whether the disk has an unmodified file that may no longer be read.
    pub(super) fn is_withdrawn(&self, path: &RelPath, case: &Case) -> bool {
        let is_unmodified = case.base.is_some() && case.local == case.base;
        let is_plain = !case.row.unvouched && case.row.intent.is_none();
        is_unmodified && is_plain && self.config.sync_mode.pulls() && self.is_denied(path, Way::In)
    }

    /// Removes it as if the service had, guard included. Its row stays, and so it is asked for again.
    pub(super) fn withdraw(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        let row = Row { remote: Remote::Absent, ..case.row.clone() };
        let gone = Case { row, remote: None, ..*case };
        if let Some(standing) = self.guard_deletes(path, &gone, Action::Remove) {
            // A hold ends by itself once the file can be read.
            self.backing_off(path, Way::In);
            return Ok(standing);
        }
        let standing = self.remove(path, &gone)?;
        if standing != Standing::Settled {
            return Ok(standing);
        }
        tracing::warn!("{path} may no longer be read, so it is removed from the disk");
        self.table.update(path, |row, _| row.base_revision = case.row.base_revision.clone());
        Ok(Standing::Again)
    }

    /// Whether the path's delete is not allowed, by the token's scopes or by the service's word.
    pub(super) fn is_undeletable(&self, path: &RelPath) -> bool {
        self.config.sync_mode.pulls()
            && (self.is_denied(path, Way::Out) || !self.grants.may_write(&self.names.remote(path)))
    }

    /// Has the file fetched again.
    pub(super) fn undelete(&mut self, path: &RelPath, case: &Case) -> Standing {
        tracing::warn!("{path} may not be deleted, so it is restored; check the token's scopes");
        self.set_base(path, None);
        self.table.update(path, |row, _| row.base_revision = case.row.base_revision.clone());
        self.agenda.forgive(path, Way::Out);
        let remote_path = self.names.remote(path);
        let reason = "it may not be deleted, and is restored".into();
        self.effects.push(Effect::Denied { action: "WRITE_REVERTED", remote_path, reason });
        Standing::Again
    }

    /// A socket's events carry content whatever the access rules say, so only a read ends a denial.
    pub(super) fn is_unreadable(&self, path: &RelPath) -> bool {
        self.agenda.problem(path).is_some_and(|problem| problem.kind == ProblemKind::ReadDenied)
    }
}
