//! What people and launchers are told about the providers: in `state.json`, `status PATH` and `flush`.

use std::{sync::Arc, time::Duration};

use relayfile_state::{
    Code, RemoteRoot,
    report::{LIST_CAP, PathNote, Report, Status},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Deliveries,
    follower::Scope,
    ledger::{Delivery, FIRST_WAIT, Ledger, Stage},
};
use crate::{
    remote::{Failure, FailureKind},
    request::{Explanation, Outcome, Patience, Verdict, counted},
};

/// A single run asks once before it ends, but a slow answer must not hold up a teardown.
const LAST_LOOK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Delivery {
    fn account(&self) -> String {
        let change = if self.is_delete { "its delete" } else { "it" };
        match &self.record.last_error {
            Some(reason) if self.stage != Stage::Waiting => {
                format!("the service stored {change}, but its provider did not take it: {reason}")
            }
            _ => format!("the service stored {change}, and its provider has yet to take it"),
        }
    }
}

/// By their paths in the mirror.
fn notes<'a>(root: &RemoteRoot, deliveries: impl Iterator<Item = &'a Delivery>) -> Vec<PathNote> {
    let note = |it: &Delivery| {
        let path = &it.record.remote_path;
        PathNote::new(root.strip(path).unwrap_or(path), it.account())
    };
    deliveries.take(LIST_CAP).map(note).collect()
}

fn failures(ledger: &Ledger) -> impl Iterator<Item = &Delivery> {
    ledger.notable().filter(|it| it.needs_attention())
}

impl Deliveries {
    /// Adds what the engine does not know. Blocking.
    pub fn complete_report(&self, report: &mut Report) {
        self.with_ledger(|ledger| {
            let counts = ledger.counts();
            report.outbox.acked = counts.acked;
            report.outbox.failed =
                ledger.notable().filter(|it| it.stage != Stage::Waiting).count() as u64;
            report.outbox.needs_attention += counts.needs_attention;
            report.skipped_paths_total += counts.needs_attention;
            let room = LIST_CAP.saturating_sub(report.skipped_paths.len());
            report.skipped_paths.extend(failures(ledger).take(room).map(|it| PathNote {
                code: Some(Code::Undelivered),
                path: it.record.remote_path.clone(),
                reason: it.account(),
            }));
            report.states.outbox_needs_attention |= counts.needs_attention > 0;
        });
        let is_graver = report.bootstrap.is_some() || report.status == Status::Offline;
        if report.states.outbox_needs_attention && !is_graver {
            report.status = Status::WritebackNeedsAttention;
        }
    }

    pub async fn complete_explanation(self: &Arc<Self>, mut found: Explanation) -> Explanation {
        self.ask(|ledger| {
            let dir = format!("{}/", found.remote_path.trim_end_matches('/'));
            let below =
                failures(ledger).filter(|it| it.record.remote_path.starts_with(&dir)).count();
            let own = ledger.at(&found.remote_path).iter().rfind(|it| it.needs_attention());
            let account = match own {
                Some(failure) => failure.account(),
                None if below > 0 => {
                    format!("providers did not take {} below it", counted(below, "change"))
                }
                None => return found,
            };
            found.reason =
                if found.in_sync { account } else { format!("{}; {account}", found.reason) };
            found.status.take_if(|_| found.in_sync);
            Explanation { in_sync: false, ..found }
        })
        .await
    }

    /// The failures, as warnings for a goal that does not depend on them.
    pub async fn warnings(self: &Arc<Self>, root: RemoteRoot, is_last_look: bool) -> Vec<PathNote> {
        if is_last_look {
            // What is not answered now is asked again by the next run.
            timeout(LAST_LOOK, self.round(Scope::Waiting)).await.ok();
        }
        self.ask(move |ledger| notes(&root, failures(ledger))).await
    }

    /// Waits until the providers have answered for every path that is waiting now.
    pub async fn await_providers(
        self: &Arc<Self>,
        root: RemoteRoot,
        patience: Patience,
    ) -> Outcome {
        let _attention = self.attention.read().await;
        let all = |ledger: &mut Ledger| {
            ledger
                .unshelve()
                .map(|()| ledger.all().map(|it| it.record.remote_path.clone()).collect())
        };
        let mut paths: Vec<_> = match self.ask(all).await {
            Ok(paths) => paths,
            Err(error) => {
                let message = format!("cannot use .relay/deliveries: {error}");
                return Outcome::new(Verdict::Failed, message).because(Code::Disk);
            }
        };
        paths.dedup();
        let (began, mut pause, mut trouble) = (Instant::now(), FIRST_WAIT, None);
        let mut advanced = began;
        loop {
            let limits = [(began, patience.total), (advanced, patience.idle)];
            let left = limits
                .into_iter()
                .filter_map(|(since, limit)| Some(limit?.saturating_sub(since.elapsed())));
            let left = left.min().unwrap_or(Duration::MAX);
            if let Ok(asked) = timeout(left, self.round(Scope::Exhaustive)).await {
                trouble = asked.err();
            }
            let before = paths.len();
            paths = self
                .ask(|ledger| {
                    paths.retain(|path| ledger.at(path).iter().any(is_awaited));
                    paths
                })
                .await;
            if paths.is_empty() || left.is_zero() {
                return self.ask(move |ledger| judge(ledger, &root, &paths, trouble)).await;
            }
            if paths.len() < before {
                advanced = Instant::now();
            }
            sleep(pause.min(left)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// Without an operation, a write may well have no provider.
fn is_awaited(delivery: &Delivery) -> bool {
    delivery.stage == Stage::Waiting && !delivery.record.op_id.is_empty()
}

fn judge(
    ledger: &mut Ledger,
    root: &RemoteRoot,
    waiting: &[String],
    trouble: Option<Failure>,
) -> Outcome {
    let failed = ledger.counts().needs_attention as usize;
    let awaited = waiting.iter().flat_map(|path| ledger.at(path)).filter(|it| is_awaited(it));
    let paths = notes(root, failures(ledger).chain(awaited));
    let nameless =
        || ledger.all().filter(|it| it.stage == Stage::Waiting && it.record.op_id.is_empty());
    let (verdict, message) = if failed > 0 {
        let failed = counted(failed, "change");
        (Verdict::Failed, format!("providers did not take {failed}; mend and save each again"))
    } else if !waiting.is_empty() {
        let late = format!("providers have yet to take {}", counted(waiting.len(), "change"));
        match trouble {
            Some(failure) if failure.kind == FailureKind::Forbidden => (
                Verdict::Denied,
                format!("{late}, as far as a token without ops:read can tell: {failure}"),
            ),
            Some(failure) => (Verdict::Unfinished, format!("{late}: {failure}")),
            None => (Verdict::Unfinished, format!("{late}; run it again, or raise --timeout")),
        }
    } else if ledger.lost() > 0 {
        let lost = counted(ledger.lost(), "change");
        (
            Verdict::Failed,
            format!("what became of {lost} is no longer known; check with the providers"),
        )
    } else if let count @ 1.. = nameless().count() {
        let count = counted(count, "change");
        (
            Verdict::Done,
            format!(
                "no provider has refused a change, but the service named no operation for {count}"
            ),
        )
    } else {
        (Verdict::Done, "the providers have taken every change".into())
    };
    Outcome { paths, ..Outcome::new(verdict, message).because(Code::Undelivered) }
}
