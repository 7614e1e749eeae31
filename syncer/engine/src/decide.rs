//! The next step for one path, as a pure function of what is known of it and of the mirror.
//!
//! `plan` compares three sides that are known. This decides whether they are, what else comes first,
//! and what becomes of the local bytes.

mod doubt;
mod send;
#[cfg(test)]
mod tests;

use std::time::Instant;

use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Intent, Local, Remote},
};

pub use self::doubt::Landed;
use super::{
    Now,
    departures::{Ruling, Side},
    paths::{Case, Trust},
    problem::{Problem, ProblemKind},
    scan::too_large,
    schedule::{agenda::Gate, retries::Pause},
    service::Currency,
};
use crate::{
    config::SyncMode,
    local::Node,
    plan::{Action, same_bytes},
};

/// What is known of the mirror as a whole.
#[derive(Debug, Clone, Copy)]
pub struct Context {
    pub now: Now,
    pub mode: SyncMode,
    /// Whether local changes wait to be published.
    pub review: bool,
    pub listed: bool,
    /// Set until the service has said what it offers: when plain files stop waiting for that.
    pub features_due: Option<Instant>,
    /// The service's ignore file is on its way.
    pub awaits_rules: bool,
    /// Until when the service has asked for no deletes.
    pub deletes_paused: Option<Instant>,
    pub max_upload_bytes: u64,
}

/// What is known of one path.
#[derive(Debug, Clone)]
pub struct PathView<'a> {
    pub case: &'a Case,
    pub facts: Facts,
}

#[derive(Debug, Clone, Default)]
pub struct Facts {
    /// The content of the remote side, if it is at hand.
    pub content: Option<Bytes>,
    /// Whether the path has just been read from the service.
    pub looked: bool,
    pub currency: Currency,
    pub has_feed: bool,
    /// Whether the feed has been drained since the reply to a write was lost, and what it showed of it.
    pub drained_since_write: bool,
    pub announced_landing: Option<Landed>,
    /// Whether it showed the write, and then the path going back to how it was.
    pub was_undone: bool,
    /// Whether its read was denied, and a drain is yet to show that the service had not been reset by then.
    pub is_denial_unchecked: bool,
    /// Whether the file was written while we watched.
    pub witnessed: bool,
    /// Whether it has never been synced, and a rule keeps it local.
    pub ignored: bool,
    /// Whether it is fetched only when somebody asks, and nobody has.
    pub lazy: bool,
    /// Whether a peer's change of it waits until the mirror is asked to catch up.
    pub frozen: bool,
    /// Whether it is in a lazy directory that has not been listed.
    pub unlisted: bool,
    pub departure: Option<Ruling>,
    /// Whether it is a renamed file's new name, and is yet to be written as such.
    pub is_unsent_name: bool,
    /// Whether the file may be no edit of its base: that was renamed, or a power cut has emptied it.
    pub is_another_file: bool,
    /// Whether its local change was made while no process ran.
    pub inherited: bool,
    /// Whether the content of a renamed gap is on its way to this path, and what keeps it away.
    pub awaits_gap: bool,
    pub gap_obstacle: Option<Problem>,
    /// Why a local change may not be sent.
    pub objection: Option<Problem>,
    /// Until when it is being written, or has only just been sent.
    pub resting: Option<Instant>,
    pub pause_in: Option<Pause>,
    pub pause_out: Option<Pause>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Rest,
    /// It is in sync, but a write in doubt may land until then.
    Linger(Instant),
    Wait(Gate),
    WaitUntil(Instant),
    /// After a failure or a refusal.
    WaitOut(Pause),
    /// With when to try again, if ever.
    Park(Problem, Option<Instant>),

    // Only the row changes.
    Agree,
    /// The same bytes have a new revision.
    Renew,
    TrustBase,
    AdoptBase,
    Landed(Landed),
    ForgetWrite,
    Release,
    Ignore,
    LeaveForDemand,
    /// Undoes a local delete. `denied` says that it was not allowed.
    Restore {
        denied: bool,
    },

    // The service is asked.
    Read,
    Upload,
    Delete,

    // The disk changes.
    Download,
    Merge,
    Remove,
    /// Removes a file that may no longer be read.
    Withdraw,
    Chmod,
    FinishPlacing,
    FinishMove(RelPath),
}

pub fn decide(view: &PathView<'_>, context: &Context) -> Decision {
    let PathView { case, facts } = view;
    match case.row.intent.as_deref() {
        Some(Intent::Place { .. }) => Decision::FinishPlacing,
        Some(Intent::Move { to, .. }) => move_gap(view, to),
        _ if facts.ignored => Decision::Ignore,
        _ if case.row.local == Local::Opaque => Decision::Park(opaque(case.node, context), None),
        _ if is_withdrawn(case, facts.pause_in.as_ref(), context.mode) => {
            // A hold ends by itself once the file can be read, so it is asked for again.
            let retry = facts.pause_in.as_ref().map(|pause| pause.until);
            await_ruling(view, Side::Remote, retry)
                .or(facts.is_denial_unchecked.then_some(Decision::Wait(Gate::Feed)))
                .unwrap_or(Decision::Withdraw)
        }
        _ => await_knowledge(view, context)
            .or_else(|| confirm_trust(case))
            .or_else(|| doubt::settle(view, context))
            .unwrap_or_else(|| act(view, context)),
    }
}

/// Whether the disk has an unmodified file that may no longer be read.
pub fn is_withdrawn(case: &Case, pause_in: Option<&Pause>, mode: SyncMode) -> bool {
    let is_unmodified = case.base.is_some() && case.local == case.base;
    let is_plain = case.trust == Trust::Agreed && case.row.intent.is_none();
    is_unmodified && is_plain && mode.pulls() && pause_in.is_some_and(Pause::is_denial)
}

fn opaque(node: Node, context: &Context) -> Problem {
    match node {
        Node::File(stamp) => too_large(stamp.size, context.max_upload_bytes),
        _ => Problem::new(
            ProblemKind::StaysLocal,
            "the service cannot hold a FIFO, socket or device",
        ),
    }
}

/// A gap was renamed, and its content belongs at `to`.
fn move_gap(PathView { case, facts }: &PathView<'_>, to: &RelPath) -> Decision {
    let is_known = !case.row.unconfirmed && (case.is_remote_absent() || facts.content.is_some());
    if is_known { Decision::FinishMove(to.clone()) } else { Decision::Read }
}

/// What must happen before the remote side is known well enough to plan.
fn await_knowledge(PathView { case, facts }: &PathView<'_>, context: &Context) -> Option<Decision> {
    let row = &case.row;
    match &row.remote {
        _ if row.unconfirmed => Some(Decision::Read),
        Remote::File(_) if case.remote.is_none() && facts.lazy => Some(Decision::LeaveForDemand),
        Remote::File(_) if case.remote.is_none() => Some(Decision::Read),
        Remote::Unknown if !row.is_spent() => {
            // A file written under our eyes goes out at once, on condition that it is new.
            let is_new =
                row.base.is_none() && case.trust == Trust::Agreed && facts.witnessed && !row.held;
            if !context.listed && !is_new {
                return Some(Decision::Wait(Gate::Listing));
            }
            let is_unlisted_leftover = case.trust == Trust::Leftover && !context.mode.pulls();
            let may_be_there = is_unlisted_leftover || (facts.unlisted && !is_new);
            (row.base.is_some() || may_be_there).then_some(Decision::Read)
        }
        _ => None,
    }
}

fn confirm_trust(case: &Case) -> Option<Decision> {
    let is_distrusted = matches!(case.trust, Trust::EarlierHistory | Trust::Remembered);
    (is_distrusted && same_bytes(case.remote, case.base)).then_some(Decision::TrustBase)
}

/// What the plan calls for, given that a new name must be written even if the service has its bytes.
///
/// Two mirrors have `a` and `b` alike; one renames `a` to `b`, and the other `b` to `a`. If each only
/// deleted its old name, both names would go. The write makes the other's conditional delete fail.
fn action(PathView { case, facts }: &PathView<'_>) -> Action {
    let is_writing = case.row.sending().is_some_and(|it| it.content.is_some());
    match case.action() {
        // If an edit in doubt has landed, going back to the base was another edit.
        Action::Remove if is_writing && case.trust == Trust::Agreed => Action::Upload,
        Action::Nothing | Action::Agree | Action::Remove
            if facts.is_unsent_name && case.local.is_some() && case.trust != Trust::Refused =>
        {
            Action::Upload
        }
        action => action,
    }
}

fn act(view: &PathView<'_>, context: &Context) -> Decision {
    let PathView { case, facts } = view;
    match action(view) {
        Action::Download | Action::Merge | Action::Remove | Action::Chmod if facts.frozen => {
            defer(view, context)
        }
        Action::Nothing if case.row.held => Decision::Release,
        Action::Nothing if case.trust != Trust::Agreed => Decision::Agree,
        Action::Nothing
            if case.row.remote.revision().is_some_and(|it| *it != case.row.base_revision) =>
        {
            Decision::Renew
        }
        Action::Nothing => Decision::Rest,
        Action::Agree => Decision::Agree,
        Action::Chmod => Decision::Chmod,
        Action::Merge => Decision::Merge,
        Action::Download if facts.lazy => Decision::LeaveForDemand,
        Action::Download if let Some(waiting) = await_gap(facts) => waiting,
        Action::Download if facts.departure == Some(Ruling::Pending) => {
            Decision::Wait(Gate::Ruling)
        }
        // The disk is asked first, so that a file which has no room there is not fetched.
        Action::Download => Decision::Download,
        Action::Remove => await_ruling(view, Side::Remote, None).unwrap_or(Decision::Remove),
        Action::Upload if case.row.held && !facts.is_unsent_name && facts.departure.is_none() => {
            let reason = "most of upstream's files were missing at the takeover, so it is held \
                          until `relayfile-mount resolve` confirms or undoes their deletes";
            Decision::Park(Problem::new(ProblemKind::HeldUpload, reason), None)
        }
        Action::Upload if facts.departure == Some(Ruling::Pending) => Decision::Wait(Gate::Ruling),
        Action::Upload if facts.is_another_file && case.is_claimed() && context.mode.pulls() => {
            Decision::Restore { denied: false }
        }
        Action::Upload => send::upload(view, context),
        Action::Delete => {
            await_ruling(view, Side::Local, None).unwrap_or_else(|| send::delete(view, context))
        }
    }
}

/// An agent may have read the file, and be about to write all of it back. So its base stays.
fn defer(view: &PathView<'_>, context: &Context) -> Decision {
    let reason = "a peer has changed it; on a branch, `relayfile-mount ready --current` takes that";
    match view.case.local {
        local if local == view.case.base => {
            Decision::Park(Problem::new(ProblemKind::Deferred, reason), None)
        }
        Some(_) => send::upload(view, context),
        None => {
            await_ruling(view, Side::Local, None).unwrap_or_else(|| send::delete(view, context))
        }
    }
}

fn await_gap(facts: &Facts) -> Option<Decision> {
    let parked = facts.gap_obstacle.clone().map(|it| Decision::Park(it, None));
    parked.or(facts.awaits_gap.then_some(Decision::Wait(Gate::OtherName)))
}

/// Nothing, if the file that has left `side` may leave the other.
fn await_ruling(view: &PathView<'_>, side: Side, retry: Option<Instant>) -> Option<Decision> {
    match view.facts.departure.as_ref()? {
        Ruling::Pending => Some(Decision::Wait(Gate::Ruling)),
        Ruling::Held => {
            let kind =
                if side == Side::Local { ProblemKind::HeldLocal } else { ProblemKind::HeldRemote };
            let reason = format!(
                "it vanished from {} in a mass delete, which `relayfile-mount resolve` can confirm or undo",
                side.place()
            );
            Some(Decision::Park(Problem::new(kind, reason), retry))
        }
        Ruling::Protected => {
            let reason = "it matches --protect, so its delete is held; `relayfile-mount resolve` can confirm or undo it";
            Some(Decision::Park(Problem::new(ProblemKind::HeldLocal, reason), retry))
        }
        Ruling::HeldRecord => {
            let reason = "several of a provider's records were deleted at once, so none is deleted there; `relayfile-mount resolve` can confirm or undo it";
            Some(Decision::Park(Problem::new(ProblemKind::HeldRecord, reason), retry))
        }
        Ruling::Cleared | Ruling::Moved(..) | Ruling::Displaced => None,
    }
}
