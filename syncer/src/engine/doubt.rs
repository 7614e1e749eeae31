//! Working out what became of a write whose reply never came, so that none is applied twice.

use std::time::Duration;

use relayfile_state::{
    RelPath,
    row::{Content, Intent, Sending},
};

use super::{
    Effect, Engine,
    agenda::{Standing, Way},
    case::{Case, News},
};
use crate::{merge::leading_lines, plan::same_bytes, remote::Stored};

/// No request is on its way for longer than this.
const LATEST_LANDING: Duration = Duration::from_secs(300);

/// Which of the unanswered writes the service applied.
#[derive(Clone, Copy)]
enum Landed {
    Write(Content),
    Delete,
}

impl Engine {
    /// Returns how the path stands, unless its plan may go ahead.
    pub(super) fn settle_doubt(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> Option<Standing> {
        let sending = case.row.sending()?;
        let resting = if case.local == case.base { None } else { self.backing_off(path, Way::Out) };
        // While the precondition still holds, nothing has landed.
        let moved_on = case.row.remote.revision() != sending.revision.as_ref();
        // Upstream's state names the revision that an unsent edit began from, but not its hash.
        if !moved_on && case.base.is_none() && case.remote.is_some() {
            self.table.update(path, |row, _| row.base = case.remote);
            return Some(Standing::Again);
        }
        if moved_on && let Some(landed) = shown_by_row(sending, case) {
            return Some(self.accept_landing(path, sending, landed));
        }
        if let Some(standing) = resting.or_else(|| self.await_current(path, news)) {
            return Some(standing);
        }
        if moved_on && let Some(landed) = self.landed_and_replaced(path, sending, case, news) {
            return Some(self.accept_landing(path, sending, landed));
        }
        if case.local != case.base || case.remote != case.base {
            return None;
        }
        // Though no longer wanted, it may still land while its precondition holds.
        let age = self.now.wall.duration_since(sending.sent_at).unsigned_abs();
        if !moved_on && age < LATEST_LANDING {
            self.agenda.wake_at(path, self.after(LATEST_LANDING - age));
            return None;
        }
        self.table.update(path, |row, _| row.intent = None);
        Some(Standing::Again)
    }

    /// A write that the service applied, though the path has changed again since.
    fn landed_and_replaced(
        &self,
        path: &RelPath,
        sending: &Sending,
        case: &Case,
        news: &News,
    ) -> Option<Landed> {
        let announced = self.trails.get(path).and_then(|trail| trail.landed);
        let appended_to = || {
            let remote = news.bytes_for(&case.row)?;
            sending.candidates().flatten().find(|sent| leading_lines(remote, sent.hash).is_some())
        };
        // A file that has changed since a delete in doubt may be a new one, and must not be deleted too.
        let deleted = sending.candidates().any(|sent| sent.is_none());
        announced.or_else(appended_to).map(Landed::Write).or(deleted.then_some(Landed::Delete))
    }

    fn accept_landing(&mut self, path: &RelPath, sending: &Sending, landed: Landed) -> Standing {
        self.agenda.forgive(path, Way::Out);
        match landed {
            Landed::Write(content) => {
                self.set_base(path, Some(content));
                let revision = self.table.row(path).remote.revision().cloned();
                self.effects.push(Effect::Delivered {
                    remote_path: self.names.remote(path),
                    hash: content.hash,
                    key: sending.key.clone(),
                    stored: Stored { revision, ..Stored::default() },
                });
            }
            Landed::Delete => {
                self.set_base(path, None);
                // A write that was sent after the delete keeps its key, in case it landed too.
                if sending.content.is_some() {
                    let later = Intent::Send(Sending { earlier: Vec::new(), ..sending.clone() });
                    self.table.update(path, |row, _| row.intent = Some(Box::new(later)));
                }
            }
        }
        Standing::Again
    }
}

/// The write whose outcome is what the service has now.
fn shown_by_row(sending: &Sending, case: &Case) -> Option<Landed> {
    if case.remote.is_none() {
        // A file that is gone shows a delete, unless a later write may have come and gone instead.
        return sending.content.is_none().then_some(Landed::Delete);
    }
    sending.candidates().find(|sent| same_bytes(*sent, case.remote))?.map(Landed::Write)
}
