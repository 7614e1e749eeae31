//! Working out what became of a write whose reply never came, so that none is applied twice.

use std::time::Duration;

use relayfile_state::row::{Content, Sending};

use super::{Context, Decision, PathView, action, send::await_current};
use crate::{
    clock::later,
    merge::leading_lines,
    paths::Case,
    plan::{Action, same_bytes},
    schedule::agenda::Gate,
    service::Currency,
};

/// No request is on its way for longer than this.
const LATEST_LANDING: Duration = Duration::from_secs(300);

/// Which of the unanswered writes the service applied.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Landed {
    Write(Content),
    Delete,
}

/// Nothing, if no write is in doubt, or the plan may go ahead all the same.
pub(super) fn settle(view: &PathView<'_>, context: &Context) -> Option<Decision> {
    let PathView { case, facts } = view;
    let sending = case.row.sending()?;
    let same_revision = case.row.remote.revision() == sending.revision.as_ref();
    // Upstream's state names the revision that an unsent edit began from, but not its hash.
    if same_revision && case.base.is_none() && case.remote.is_some() {
        return Some(Decision::AdoptBase);
    }
    // While the precondition still holds, nothing has landed. After a reset, a revision can return
    // with other bytes.
    let moved_on = !same_revision || (case.remote.is_some() && !same_bytes(case.remote, case.base));
    // An earlier write's bytes may be a peer's, on top of the last write.
    let shown = shown_by_row(sending, case).filter(|_| moved_on);
    let is_last = same_bytes(sending.content, case.remote);
    if let Some(landed) = shown.filter(|_| is_last || case.remote.is_none()) {
        return Some(Decision::Landed(landed));
    }
    let announced = facts.announced_landing;
    if let Some(landed) = announced.filter(|_| context.review) {
        return Some(Decision::Landed(landed));
    }
    if let Some(pause) = facts.pause_out.as_ref().filter(|_| case.local != case.base) {
        return Some(Decision::WaitOut(pause.clone()));
    }
    // A read shows the newest version. Only the feed shows whether ours came before it. Where a guess
    // could delete a peer's file as ours, even a feed that is failing is waited for.
    let would_delete = shown.is_some() && case.local.is_none();
    let asks_feed = facts.currency == Currency::AskFeed || (facts.has_feed && would_delete);
    if moved_on && asks_feed && !facts.drained_since_write {
        return Some(Decision::Wait(Gate::Feed));
    }
    if let Some(waiting) = await_current(view) {
        return Some(waiting);
    }
    if let Some(landed) =
        announced.or(shown).or_else(|| landed_and_replaced(sending, view)).filter(|_| moved_on)
    {
        return Some(Decision::Landed(landed));
    }
    if action(view) != Action::Nothing {
        return None;
    }
    // Though no longer wanted, it may still land while its precondition holds, unless it has been seen to.
    let has_landed = facts.was_undone && sending.revision.is_none();
    let may_land = !moved_on && !has_landed;
    let age = context.now.wall.duration_since(sending.sent_at).unsigned_abs();
    Some(match LATEST_LANDING.checked_sub(age).filter(|left| may_land && !left.is_zero()) {
        Some(left) => Decision::Linger(later(context.now.instant, left)),
        None => Decision::ForgetWrite,
    })
}

/// The write whose outcome is what the service has now.
fn shown_by_row(sending: &Sending, case: &Case) -> Option<Landed> {
    if case.remote.is_none() {
        // A file that is gone shows a delete, unless a later write may have come and gone instead.
        return sending.content.is_none().then_some(Landed::Delete);
    }
    sending.candidates().find(|sent| same_bytes(*sent, case.remote))?.map(Landed::Write)
}

/// A write that the service applied, though the path has changed again since.
fn landed_and_replaced(
    sending: &Sending,
    PathView { case, facts }: &PathView<'_>,
) -> Option<Landed> {
    let appended_to = || {
        let remote = facts.content.as_ref()?;
        let mut edits =
            sending.candidates().flatten().filter(|sent| !same_bytes(Some(*sent), case.base));
        edits.find(|sent| leading_lines(remote, sent.hash).is_some())
    };
    // A file that has changed since a delete in doubt may be a new one, and must not be deleted too.
    let deleted = sending.candidates().any(|sent| sent.is_none());
    appended_to().map(Landed::Write).or(deleted.then_some(Landed::Delete))
}
