//! Gathering from every part what [`decide`](super::decide::decide) needs to know of a path.
//!
//! A bootstrap looks at every path, so what concerns only a local change is left out for the others.

use std::time::{Duration, Instant};

use relayfile_state::{
    RelPath,
    row::{Local, Remote},
};

use super::{
    clock::Clock,
    decide::{Context, Facts},
    departures::{Departures, Ruling},
    execute::{fetch::Fetcher, send::Sender},
    gaps::is_left_for_demand,
    names::Names,
    paths::{Case, Paths, Trust},
    policy::{LEADS_OUTSIDE, Verdict, link_may_travel},
    problem::{Problem, ProblemKind},
    rights::Rights,
    scan::{Scanner, is_synced, too_large},
    schedule::{
        agenda::{Agenda, Differences, Gate, News, Queue, Standing},
        readiness::Readiness,
        retries::Way,
    },
    service::Service,
};
use crate::{config::Config, local::Node, scope::Scope};

/// How long after the start a plain file waits to learn whether its mode can travel with it.
pub const FEATURES_PATIENCE: Duration = Duration::from_secs(1);

/// The parts, to be read and not changed.
pub struct Viewing<'a> {
    pub paths: &'a Paths,
    pub names: &'a Names,
    pub service: &'a Service,
    pub scanner: &'a Scanner,
    pub departures: &'a Departures,
    pub agenda: &'a Agenda,
    pub fetcher: &'a Fetcher,
    pub sender: &'a Sender,
    pub rights: &'a Rights,
    pub clock: &'a Clock,
    pub config: &'a Config,
    pub scope: &'a Scope,
    pub readiness: &'a Readiness,
}

impl Viewing<'_> {
    pub fn context(&self, features_due: Instant) -> Context {
        Context {
            now: self.clock.now(),
            mode: self.config.sync_mode,
            review: self.rights.is_under_review(),
            listed: self.service.is_listed(),
            features_due: self.service.features().is_none().then_some(features_due),
            awaits_rules: self.scanner.awaits_rules(self.paths, self.agenda),
            deletes_paused: self.sender.deletes_paused(self.clock.instant()),
            max_upload_bytes: self.config.max_upload_bytes,
        }
    }

    /// `link` is the target of the symlink that is at the path, if that is a local change.
    pub fn facts(
        &self,
        path: &RelPath,
        (case, link): (&Case, Option<&[u8]>),
        news: &News,
        (departure, verdict): (Option<Ruling>, &Verdict),
    ) -> Facts {
        let (now, sight, retries) =
            (self.clock.instant(), self.paths.sight(path), self.agenda.retries());
        let is_unsent_name = self.departures.is_unsent_name(path);
        let is_changed = case.local != case.base || is_unsent_name;
        let gap = self.departures.moved_gaps().get(path);
        Facts {
            content: news.bytes_for(&case.row).cloned(),
            looked: news.looked,
            currency: self.service.currency(sight.reply_lost, now),
            has_feed: self.service.vantage().following,
            drained_since_write: self.service.has_drained_since(sight.reply_lost),
            // Another write is repeated under its key. A publication's would be new to the service.
            announced_landing: self.paths.announced_landing(path, self.rights.is_under_review()),
            was_undone: self.paths.announced_landing(path, true).is_some(),
            is_denial_unchecked: retries.read_denied_at(path).is_some_and(|tick| {
                self.service.vantage().following && !self.service.has_drained_since(tick)
            }),
            witnessed: sight.witnessed,
            ignored: verdict.reason().is_some() && is_untracked(case),
            // Whatever is in a gap's way on disk would hide it, so it is dealt with at once.
            lazy: is_left_for_demand(self.scope, path, &case.row)
                && case.node == Node::Absent
                && !self.fetcher.is_wanted(path),
            frozen: self.rights.is_frozen()
                && self.readiness.is_done()
                && case.trust == Trust::Agreed
                && !(case.row.is_only_remote()
                    && (self.scope.is_lazy(path) || self.fetcher.is_wanted(path))),
            unlisted: case.row.remote == Remote::Unknown
                && self.service.frontier().above(path).is_some(),
            departure,
            is_unsent_name,
            is_another_file: case
                .base
                .is_some_and(|base| is_changed && self.departures.has_moved(path, base))
                || (sight.inherited && sight.size == 0),
            inherited: sight.inherited,
            awaits_gap: gap.is_some(),
            gap_obstacle: gap.and_then(|gap| self.agenda.problem(gap).cloned()),
            objection: is_changed.then(|| self.objection(path, (case, link), verdict)).flatten(),
            resting: (self.scanner.resting_until(path).max(self.sender.paced_until(path, now)))
                .max(self.scanner.awaits_writer_until(path, now)),
            pause_in: retries.pause(path, Way::In, now),
            pause_out: retries.pause(path, Way::Out, now),
        }
    }

    /// Why the change cannot, or may not, be sent.
    fn objection(
        &self,
        path: &RelPath,
        (case, link): (&Case, Option<&[u8]>),
        verdict: &Verdict,
    ) -> Option<Problem> {
        use ProblemKind::*;
        let (config, remote_path) = (self.config, self.names.remote(path));
        let is_new = case.base.is_none() && case.row.base_revision.is_empty();
        let stays_lazy =
            config.lazy_skip_untracked_push && is_new && self.scope.is_in_lazy_repository(path);
        let is_only_a_kind = matches!(case.node, Node::Symlink(_))
            || case
                .local
                .zip(case.remote)
                .is_some_and(|(it, had)| it != had && it.hash == had.hash);
        let (kind, reason) = match (case.node, verdict) {
            _ if !config.sync_mode.pushes() => (StaysLocal, "the mount is pull-only".into()),
            (_, Verdict::Stays(reason)) => return Some(Problem::of(reason)),
            _ if stays_lazy && !(self.scope.conventions().is_request)(&remote_path) => {
                let reason = "new files in a lazy repository stay local, unless --lazy-skip-untracked-push=false";
                (StaysLocal, reason.into())
            }
            _ if is_only_a_kind && (self.scope.conventions().takes_commands)(&remote_path) => {
                (StaysLocal, "a provider takes no symlink, and no execute bit".into())
            }
            _ if link.is_some_and(|target| !link_may_travel(path, target)) => {
                (StaysLocal, LEADS_OUTSIDE.into())
            }
            _ if !self.rights.has_scope_for(&remote_path) => {
                (WriteDenied, "the token has no write scope for this path".into())
            }
            (Node::File(stamp), _) if stamp.size > config.max_upload_bytes => {
                return Some(too_large(stamp.size, config.max_upload_bytes));
            }
            (_, Verdict::Unknown(fault)) => {
                (Unsendable, format!("it may be meant to stay local, and {fault}"))
            }
            _ => return None,
        };
        Some(Problem::new(kind, reason))
    }

    /// Which goals must wait for a path that stands so.
    pub fn differences(&self, path: &RelPath, standing: &Standing) -> Differences {
        if *standing == Standing::Settled {
            return Differences::default();
        }
        let Case { row, remote, base, local, trust, .. } = self.paths.case(path, Node::Absent);
        let unsent = match standing {
            _ if !self.config.sync_mode.pushes() => false,
            Standing::Parked(Problem {
                kind: ProblemKind::StaysLocal | ProblemKind::Obstructed,
                ..
            }) => false,
            Standing::Parked(Problem { kind: ProblemKind::Unsendable, .. }) => true,
            // No event has shown a peer deleting it, so the service may have lost it.
            Standing::Parked(Problem { kind: ProblemKind::HeldRemote, .. })
                if self.paths.sight(path).unannounced && !row.unconfirmed =>
            {
                true
            }
            // It is not looked at while a rename is prepared, so its row may lack a save.
            Standing::Behind(Gate::Ticket) => true,
            // A write in doubt may have landed, even if the disk has since gone back to the base.
            _ => {
                let is_unseen = row.local == Local::Opaque || self.scanner.is_reading(path);
                let is_sending = row.sending().is_some() || row.moving_to().is_some();
                local != base
                    || trust != Trust::Agreed
                    || is_sending
                    || is_unseen
                    || self.departures.is_unsent_name(path)
            }
        };
        let unapplied = match standing {
            // Only a guessed rename has unchanged bytes written over a peer's change.
            Standing::Queued(queue) => *queue == Queue::Read || (local == base && remote != base),
            _ => {
                let is_known = remote.is_some() || row.remote == Remote::Absent;
                remote != base || row.unconfirmed || !is_known
            }
        };
        Differences { unapplied, unsent }
    }
}

fn is_untracked(Case { row, .. }: &Case) -> bool {
    !is_synced(row) && row.remote.version().is_none() && !row.unconfirmed
}
