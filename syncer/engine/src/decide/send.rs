//! Whether a local change may be sent, and whether now: its precondition must be current.

use relayfile_state::row::Kind;

use super::{Context, Decision, PathView, await_gap};
use crate::{
    departures::{NewName, Ruling},
    problem::{Problem, ProblemKind},
    schedule::{agenda::Gate, retries::Pause},
    service::Currency,
};

pub(super) fn upload(view: &PathView<'_>, context: &Context) -> Decision {
    let PathView { case, facts } = view;
    // A symlink or an executable waits until the service has said whether it can hold one.
    if let Some(due) = context.features_due {
        let is_plain = case.row.local.content().is_none_or(|local| local.kind == Kind::File);
        if !is_plain || context.now.instant < due {
            return Decision::Wait(Gate::Features);
        }
    }
    if let Some(problem) = &facts.objection {
        return Decision::Park(problem.clone(), None);
    }
    if case.base.is_none() && !facts.witnessed && context.awaits_rules {
        return Decision::Wait(Gate::Rules);
    }
    await_review(context).or_else(|| await_turn(view)).unwrap_or(Decision::Upload)
}

pub(super) fn delete(view: &PathView<'_>, context: &Context) -> Decision {
    let PathView { case, facts } = view;
    let is_denied = facts.pause_out.as_ref().is_some_and(Pause::is_denial)
        || facts.objection.as_ref().is_some_and(Problem::is_denial);
    if !context.mode.pushes() || (is_denied && context.mode.pulls()) {
        return Decision::Restore { denied: context.mode.pushes() };
    }
    if let Some(problem) = &facts.objection {
        return Decision::Park(problem.clone(), None);
    }
    if let Some(waiting) = await_gap(facts) {
        return waiting;
    }
    // Providers rewrite files as they are, which must not undo a delete that has waited long.
    let is_recent = !facts.inherited && !context.review;
    let waiting = match &facts.departure {
        Some(Ruling::Displaced) if context.mode.pulls() => {
            Some(Decision::Restore { denied: false })
        }
        Some(ruling)
            if (is_recent || case.row.renamed || *ruling != Ruling::Cleared)
                && case.is_claimed()
                && context.mode.pulls() =>
        {
            Some(Decision::Restore { denied: false })
        }
        // Both names are published together.
        _ if context.review => await_review(context),
        // The service has no rename. Were the delete to go first, a refused create would leave no name.
        Some(Ruling::Moved(_, NewName::Unsent)) => Some(Decision::Wait(Gate::OtherName)),
        Some(Ruling::Moved(_, NewName::Unannounced)) => Some(Decision::Wait(Gate::Feed)),
        Some(Ruling::Moved(new, NewName::Refused(problem))) => {
            let kind = match problem.kind {
                ProblemKind::StaysLocal | ProblemKind::WriteDenied => problem.kind,
                _ => ProblemKind::Unsendable,
            };
            let reason = format!("it stays on the service until its new name, {new}, is sent");
            Some(Decision::Park(Problem::new(kind, reason), None))
        }
        _ => context.deletes_paused.map(Decision::WaitUntil),
    };
    waiting.or_else(|| await_turn(view)).unwrap_or(Decision::Delete)
}

fn await_review(context: &Context) -> Option<Decision> {
    let reason = "it is under review; `relayfile-mount publish` sends it, and `restore` drops it";
    context.review.then(|| Decision::Park(Problem::new(ProblemKind::Unpublished, reason), None))
}

fn await_turn(view: &PathView<'_>) -> Option<Decision> {
    let PathView { case, facts } = view;
    let resting = facts.resting.map(Decision::WaitUntil);
    // A revision is a safe precondition only while the service is known not to have started over.
    let checking = || case.remote.and_then(|_| await_current(view));
    resting.or_else(|| facts.pause_out.clone().map(Decision::WaitOut)).or_else(checking)
}

/// What must happen before the row can be taken for the service's present state.
pub(super) fn await_current(view: &PathView<'_>) -> Option<Decision> {
    match view.facts.currency {
        _ if view.facts.looked => None,
        Currency::Current => None,
        Currency::AskFeed => Some(Decision::Wait(Gate::Feed)),
        Currency::AskPath => Some(Decision::Read),
    }
}
