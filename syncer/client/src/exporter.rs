//! Answers the engine's call for an export with JSON or with the tar, whichever is quicker.
//!
//! The choice is made before either is asked for, because a proxy goes on sending a reply that its
//! client has dropped. The first page of the listing, which the engine asks for at the same moment,
//! shows the speed of the link and the size of the files.

mod tarball;

use std::time::Duration;

use parking_lot::Mutex;
use relayfile_engine::bootstrap::{Reach, Walker};
use relayfile_state::RemoteRoot;
use tokio::{sync::watch, time::timeout};

use self::tarball::{Tarball, Unfinished};
use crate::{Call, Client, Failure, FailureKind, Page, Reply, Sink, is_packed};

/// How long the engine's page may take to be asked for, and to arrive. The sum is below the silence
/// after which the engine goes on without the export.
const ASKING_WAIT: Duration = Duration::from_millis(20);
const PAGE_WAIT: Duration = Duration::from_millis(1500);
/// The tar needs a listing, which costs more than it saves on less content, or on smaller files.
const MIN_BYTES: u64 = 1 << 20;
const MIN_MEAN_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum FirstPage {
    Unasked,
    Asked,
    Ended,
}

pub struct Exporter {
    client: Client,
    root: RemoteRoot,
    tarball: Tarball,
    first_page: watch::Sender<FirstPage>,
    seen: Mutex<Seen>,
}

/// Of all pages so far.
#[derive(Default)]
struct Seen {
    files: u64,
    hashed: u64,
    bytes: u64,
    packed_bytes: u64,
    /// The most files that the service has counted below one directory.
    total_files: u64,
    tar_is_useless: bool,
    /// The first page of the whole tree, for the export that is waiting for it. No later one may have it.
    first: Option<Page>,
}

impl Seen {
    fn add(&mut self, page: &Page) {
        for (path, version) in
            page.entries.iter().filter_map(|it| Some((&it.path, it.version.as_ref()?)))
        {
            self.files += 1;
            self.hashed += u64::from(version.hash.is_some());
            self.bytes = self.bytes.saturating_add(version.size);
            if is_packed(path) {
                self.packed_bytes = self.packed_bytes.saturating_add(version.size);
            }
        }
        self.total_files = self.total_files.max(page.total_files.unwrap_or(self.files));
    }

    /// Only a listed hash ties a member to a revision.
    fn allows_tar(&self) -> bool {
        !self.tar_is_useless && self.hashed * 2 >= self.files
    }

    /// The tar then saves only what base64 adds, and on a fast link takes several times as long.
    fn is_mostly_packed(&self) -> bool {
        self.files >= self.total_files && self.packed_bytes > self.bytes / 4 * 3
    }

    fn is_heavy(&self) -> bool {
        let mean = self.bytes / self.files.max(1);
        mean >= MIN_MEAN_BYTES && mean.saturating_mul(self.total_files) >= MIN_BYTES
    }
}

impl Exporter {
    pub fn new(client: &Client, root: &RemoteRoot, concurrency: usize) -> Self {
        Self {
            client: client.clone(),
            root: root.clone(),
            tarball: Tarball::new(client, concurrency),
            first_page: watch::Sender::new(FirstPage::Unasked),
            seen: Mutex::default(),
        }
    }

    /// As [`Client::perform`].
    pub async fn perform(
        &self,
        call: Call,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Reply, Failure> {
        match call {
            Call::Tree { .. } => self.list(call, urgent, sink).await,
            Call::Export { path } => self.export(path, urgent, sink).await,
            _ => self.client.perform(call, urgent, sink).await,
        }
    }

    async fn list(&self, call: Call, urgent: bool, sink: &impl Sink) -> Result<Reply, Failure> {
        self.reach(FirstPage::Asked);
        let is_first = matches!(&call, Call::Tree { path, depth: 2.., cursor: None } if path == self.root.as_str());
        let reply = self.client.perform(call, urgent, sink).await;
        if let Ok(Reply::Page(page)) = &reply {
            let mut seen = self.seen.lock();
            seen.add(page);
            seen.first = (is_first && self.first_page.receiver_count() > 0).then(|| page.clone());
        }
        self.reach(FirstPage::Ended);
        reply
    }

    /// Returns whether that is news.
    fn reach(&self, stage: FirstPage) -> bool {
        self.first_page.send_if_modified(|now| {
            *now < stage && {
                *now = stage;
                true
            }
        })
    }

    async fn export(&self, path: String, urgent: bool, sink: &impl Sink) -> Result<Reply, Failure> {
        let is_early = *self.first_page.borrow() < FirstPage::Ended && path == self.root.as_str();
        let prefers_tar = self.prefers_tar().await;
        let first = self.seen.lock().first.take().filter(|_| is_early && prefers_tar);
        if prefers_tar && let Some(outcome) = self.try_tar(&path, first, sink).await {
            return outcome;
        }
        match self.client.perform(Call::Export { path: path.clone() }, urgent, sink).await {
            // The hosted service's limit on a tar is far higher.
            Err(refused)
                if refused.status == Some(413) && !prefers_tar && self.seen.lock().allows_tar() =>
            {
                self.try_tar(&path, None, sink).await.unwrap_or(Err(refused))
            }
            outcome => outcome,
        }
    }

    async fn prefers_tar(&self) -> bool {
        if !self.client.link().compresses() {
            timeout(PAGE_WAIT, self.see_a_page()).await.unwrap_or_else(|_| {
                self.reach(FirstPage::Ended);
            });
        }
        let (link, seen) = (self.client.link(), self.seen.lock());
        let is_slow = !link.is_fast() && (link.is_timed() || !seen.is_mostly_packed());
        !link.compresses() && is_slow && seen.is_heavy() && seen.allows_tar()
    }

    async fn see_a_page(&self) {
        let mut stage = self.first_page.subscribe();
        timeout(ASKING_WAIT, stage.wait_for(|stage| *stage >= FirstPage::Asked))
            .await
            .map(drop)
            .ok();
        // A run that resumes has its listing already. Without the page, the choice is JSON.
        if self.reach(FirstPage::Asked)
            && let Some((_, call)) =
                Walker::new(self.root.as_str(), Reach::Tree).next_call(std::time::Instant::now())
        {
            self.list(call, false, &()).await.ok();
        }
        stage.wait_for(|stage| *stage == FirstPage::Ended).await.ok();
    }

    /// Nothing, if it brought no file and JSON may do better.
    async fn try_tar(
        &self,
        path: &str,
        first: Option<Page>,
        sink: &impl Sink,
    ) -> Option<Result<Reply, Failure>> {
        let Err(Unfinished { failure, brought_files }) =
            self.tarball.fetch(path, first, sink).await
        else {
            return Some(Ok(Reply::Exported));
        };
        if matches!(failure.kind, FailureKind::Throttled | FailureKind::Unauthorized) {
            return Some(Err(failure));
        }
        tracing::info!("the tar export of {path:?} is not usable: {failure}");
        // A smaller tar may pass a limit, and a second one a link that broke.
        let may_pass =
            failure.kind == FailureKind::TooLarge || (brought_files && failure.is_transient());
        self.seen.lock().tar_is_useless |= !may_pass;
        // No other kind may reach the engine, which would take it for a verdict on every export.
        let kind = if failure.is_transient() { failure.kind } else { FailureKind::Rejected };
        brought_files.then_some(Err(Failure { kind, ..failure }))
    }
}
