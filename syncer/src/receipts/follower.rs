//! Asking the service what became of stored writes, for those that no event has settled.
//!
//! A few are asked about one by one, and more by listing the workspace's operations. Where there is no
//! such list, a budget bounds the single questions, so that a large upload is not paid for twice.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use relayfile_state::row::Revision;
use tokio::time::{sleep, timeout_at};

use super::{
    Deliveries,
    ledger::{FIRST_WAIT, LONGEST_WAIT, Ledger, Stage},
    warn_on,
};
use crate::remote::{Failure, FailureKind, Operation};

/// Up to this many questions are cheaper than a page of the list.
const FEW: usize = 8;
const SMALLEST_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;
/// Pages of other writers' operations that a search for ours may pass.
const SPARE_PAGES: usize = 5;
/// The budget holds this many single questions, and gains one at this interval.
const BURST: u32 = 64;
const REFILL: Duration = Duration::from_millis(500);
const SIDE_BY_SIDE: usize = 4;
const ROUND_GAP: Duration = Duration::from_secs(1);
/// A round goes through all that are followed, so after a large upload rounds are rarer.
const GAP_PER_DELIVERY: Duration = Duration::from_millis(2);

/// Which deliveries a round asks about.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Due,
    /// All that wait, within the budget.
    Waiting,
    /// All that wait or need attention, at any cost, because somebody has asked for just that.
    Exhaustive,
}

/// What the service has shown itself to offer, and what is left of the budget.
pub struct Thrift {
    has_list: bool,
    /// When the budget will be full again.
    full_at: Instant,
    /// The token may not read operations, so only events are followed until then.
    closed_until: Instant,
}

impl Default for Thrift {
    fn default() -> Self {
        Self { has_list: true, full_at: Instant::now(), closed_until: Instant::now() }
    }
}

impl Thrift {
    fn budget(&self, now: Instant) -> usize {
        let spent = self.full_at.saturating_duration_since(now).div_duration_f64(REFILL);
        (f64::from(BURST) - spent) as usize
    }

    /// Returns how many of `wanted` questions may be asked.
    fn spend(&mut self, wanted: usize, now: Instant) -> usize {
        let granted = wanted.min(self.budget(now));
        self.full_at = self.full_at.max(now) + REFILL * granted as u32;
        granted
    }

    /// Failures come in runs, so a question that finds one is free.
    fn refund(&mut self) {
        self.full_at = self.full_at.checked_sub(REFILL).unwrap_or(self.full_at);
    }
}

struct Question {
    path: String,
    key: String,
    /// Empty if the reply to the write was lost, or named none. Only the list can answer then.
    op_id: String,
    revision: Revision,
    wait: Duration,
    is_waiting: bool,
    is_wanted: bool,
}

/// Nothing, for an operation that the service does not know.
type Answers = Vec<(Question, Option<Arc<Operation>>)>;

/// In the order in which a small budget is best spent: the least asked, drafts, records, the newest.
fn questions(ledger: &Ledger, scope: Scope, now: Instant) -> Vec<Question> {
    let mut open: Vec<_> = ledger.all().filter(|it| it.stage != Stage::Seen).collect();
    open.sort_by_key(|it| {
        (it.wait, !it.has_receipt, !it.is_record(), Reverse(it.record.first_seen_at))
    });
    let questions = open.into_iter().map(|it| Question {
        path: it.record.remote_path.clone(),
        key: it.record.command_id.clone(),
        op_id: it.record.op_id.clone(),
        revision: it.record.revision.clone(),
        wait: it.wait,
        is_waiting: it.stage == Stage::Waiting,
        is_wanted: match scope {
            Scope::Due => it.due <= now,
            Scope::Waiting => it.stage == Stage::Waiting,
            Scope::Exhaustive => true,
        },
    });
    questions.collect()
}

impl Deliveries {
    pub(super) async fn follow(self: Arc<Self>) {
        loop {
            if let Ok(_unattended) = self.attention.try_write() {
                warn_on(self.ask(Ledger::shelve).await);
            }
            let due = self.ask(|ledger| {
                warn_on(ledger.save());
                ledger.all().filter(|it| it.stage != Stage::Seen).map(|it| it.due).min()
            });
            let due = due.await.map(|due| due.max(self.thrift.lock().closed_until));
            self.heard.send_replace(());
            match due {
                Some(due) if due <= Instant::now() => {
                    if let Err(failure) = self.round(Scope::Due).await {
                        tracing::debug!(
                            "cannot ask what the providers made of our writes: {failure}"
                        );
                    }
                    let followed = self.ask(|ledger| ledger.all().count() as u32).await;
                    sleep(ROUND_GAP.max(GAP_PER_DELIVERY * followed)).await;
                    continue;
                }
                Some(due) => drop(timeout_at(due.into(), self.news.notified()).await),
                None => self.news.notified().await,
            }
            // Writes and events come in bursts.
            sleep(FIRST_WAIT / 2).await;
        }
    }

    /// Asks once, and tells the ledger. An error says why some questions have no answer.
    pub(super) async fn round(self: &Arc<Self>, scope: Scope) -> Result<(), Failure> {
        let now = Instant::now();
        let mut open = self.ask(move |ledger| questions(ledger, scope, now)).await;
        let wanted = || open.iter().filter(|it| it.is_wanted);
        let (has_list, budget) = {
            let thrift = self.thrift.lock();
            (thrift.has_list, thrift.budget(now))
        };
        let needs_list =
            wanted().count() > FEW.min(budget) || wanted().any(|it| it.op_id.is_empty());
        let listed =
            if has_list && needs_list { self.search_list(&mut open).await } else { Ok(()) };
        open.retain(|it| it.is_wanted);
        let asked = match listed {
            Err(failure) if stops_a_round(&failure) && failure.kind != FailureKind::Forbidden => {
                Err(failure)
            }
            _ => self.ask_singly(&mut open, scope).await,
        };
        if let Err(failure) = &asked {
            if matches!(failure.kind, FailureKind::Forbidden | FailureKind::Unsupported) {
                self.thrift.lock().closed_until = now + LONGEST_WAIT;
            }
            let postpone = move |ledger: &mut Ledger| {
                open.iter().for_each(|it| ledger.postpone((&it.path, &it.key), now, it.wait * 2));
            };
            self.ask(postpone).await;
        }
        asked
    }

    /// Pages through the list until it has shown every wanted operation. Leaves the unanswered in `open`.
    async fn search_list(self: &Arc<Self>, open: &mut Vec<Question>) -> Result<(), Failure> {
        let mut limit = (2 * open.iter().filter(|it| it.is_wanted).count()).max(SMALLEST_PAGE);
        let mut cursor = None;
        for _ in 0..open.len() / SMALLEST_PAGE + SPARE_PAGES {
            let page = self.client.operations(limit.min(LARGEST_PAGE), cursor.as_deref()).await;
            let page = page.inspect_err(|failure| {
                let is_final = !failure.is_transient() && !stops_a_round(failure);
                self.thrift.lock().has_list = cursor.is_some() || !is_final;
            })?;
            let items: Vec<_> = page.items.into_iter().map(Arc::new).collect();
            let by_id: HashMap<_, _> =
                items.iter().filter_map(|it| Some((it.op_id.as_deref()?, it))).collect();
            let by_write: HashMap<_, _> = items
                .iter()
                .filter_map(|it| Some(((it.path.as_deref()?, it.revision.as_deref()?), it)))
                .collect();
            let mut answers = Answers::new();
            for question in std::mem::take(open) {
                let found = by_id.get(&*question.op_id).filter(|_| !question.op_id.is_empty());
                let found = found.or(by_write.get(&(&*question.path, &*question.revision)));
                match found.map(|operation| Arc::clone(operation)) {
                    None => open.push(question),
                    found => answers.push((question, found)),
                }
            }
            self.take_answers(answers).await;
            (cursor, limit) = (page.next_cursor, LARGEST_PAGE);
            if cursor.is_none() || !open.iter().any(|it| it.is_wanted && !it.op_id.is_empty()) {
                break;
            }
        }
        Ok(())
    }

    /// Leaves the unanswered in `open`.
    async fn ask_singly(
        self: &Arc<Self>,
        open: &mut Vec<Question>,
        scope: Scope,
    ) -> Result<(), Failure> {
        let nameless = open.extract_if(.., |it| it.op_id.is_empty());
        let mut answers: Answers = nameless.map(|question| (question, None)).collect();
        let count = match scope {
            Scope::Exhaustive => open.len(),
            _ => self.thrift.lock().spend(open.len(), Instant::now()),
        };
        let (mut outcome, mut asking) =
            (Ok(()), open.drain(..count).collect::<Vec<_>>().into_iter());
        let ask = |question: Question| {
            let client = self.client.clone();
            async move { (client.operation(&question.op_id).await, question) }
        };
        // In parts, so that the ledger hears of a long round's progress.
        while !outcome.as_ref().is_err_and(stops_a_round) && asking.len() > 0 {
            let part: Vec<_> = asking.by_ref().take(FEW).map(ask).collect();
            let replies: Vec<_> = stream::iter(part).buffer_unordered(SIDE_BY_SIDE).collect().await;
            for (reply, question) in replies {
                match reply {
                    Ok(operation) => {
                        if question.is_waiting && operation.has_failed() {
                            self.thrift.lock().refund();
                        }
                        answers.push((question, Some(Arc::new(operation))));
                    }
                    Err(failure) if failure.kind == FailureKind::NotFound => {
                        answers.push((question, None));
                    }
                    Err(failure) => {
                        open.push(question);
                        outcome = Err(failure);
                    }
                }
            }
            self.take_answers(std::mem::take(&mut answers)).await;
        }
        open.extend(asking);
        self.take_answers(answers).await;
        outcome
    }

    async fn take_answers(self: &Arc<Self>, answers: Answers) {
        if answers.is_empty() {
            return;
        }
        let now = Instant::now();
        self.ask(move |ledger| {
            for (question, operation) in answers {
                warn_on(ledger.take_answer(
                    (&question.path, &question.key),
                    operation.as_deref(),
                    now,
                ));
            }
        })
        .await;
        self.heard.send_replace(());
    }
}

/// Whether the next question would fail in the same way.
fn stops_a_round(failure: &Failure) -> bool {
    use FailureKind::*;
    matches!(failure.kind, Unauthorized | Forbidden | Throttled | Unreachable | Deadline)
}
