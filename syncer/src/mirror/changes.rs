//! Following a mirror: catching up with the service, reading its changes, and waiting for a file.

use std::{
    io,
    time::{Duration, Instant},
};

use futures_channel::oneshot;
use nix::errno::Errno;
use relayfile_state::{
    RelPath,
    changes::{Page, Start, read_page},
};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout, timeout_at},
};

use super::{Mirror, Stopped, unfinished};
use crate::{
    engine::Engine,
    local::Root,
    patterns::Patterns,
    remote::off_runtime,
    request::{Goal, Outcome, Patience, Verdict},
};

/// A mount's kernel that takes longer than this to forget a file is waited for no more.
const SETTLE_LIMIT: Duration = Duration::from_secs(2);
const FETCH_PATIENCE: Duration = Duration::from_secs(5);
const POLL_EVERY: Duration = Duration::from_millis(10);
/// However large the tree, looking for a file takes at most one part in so many of the time.
const LOOKING_SHARE: u32 = 20;

/// Another user, who is told only of the files that the modes let it read.
#[derive(Debug, Clone, Copy)]
pub struct Viewer {
    pub uid: u32,
    pub gid: u32,
}

impl Viewer {
    /// What is not on the disk hides nothing. Blocks.
    fn may_read(self, root: &Root, file: &RelPath) -> bool {
        let allows = |path: &RelPath, wanted: u32| match root.stat(path.as_path()) {
            Ok(found) if found.st_uid == self.uid => true,
            Ok(found) if found.st_gid == self.gid => found.st_mode >> 3 & wanted == wanted,
            Ok(found) => found.st_mode & wanted == wanted,
            Err(error) => matches!(error, Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP),
        };
        let (read, enter) = (libc::S_IROTH, libc::S_IXOTH);
        allows(file, read) && file.ancestors().all(|dir| allows(&dir, read | enter))
    }
}

impl Mirror {
    /// Finishes the bootstrap, and fetches what the service has changed up to now. A local change that
    /// cannot be sent does not fail it.
    pub async fn catch_up(&self, patience: Patience) -> Outcome {
        let began = Instant::now();

        let is_ready = || self.reports.borrow().is_ready();
        if self.shared.branch.is_some() {
            let mut outcome = self.reach(Goal::Reconcile { full: false }, patience).await;
            // A failure that names paths is about local changes.
            if is_ready() && outcome.verdict != Verdict::Unfinished && !outcome.paths.is_empty() {
                outcome = Outcome::new(Verdict::Done, "the mirror is current".into());
            }
            self.settle_cache().await;
            return outcome;
        }
        if !is_ready() {
            let outcome = self.reach(Goal::Reconcile { full: false }, patience).await;
            if outcome.verdict == Verdict::Done || !is_ready() {
                return outcome;
            }
        }
        self.fetch_changes(patience.after(began.elapsed())).await
    }

    /// For a mirror whose bootstrap is done. It sets no write going.
    pub(super) async fn fetch_changes(&self, patience: Patience) -> Outcome {
        let began = Instant::now();
        let mut outcome = self.reach(Goal::Paths(Vec::new()), patience).await;
        let unfetched = match self.read(|engine| engine.unfetched()).await {
            Ok(unfetched) => unfetched,
            Err(why) => return unfinished(why),
        };
        if outcome.verdict == Verdict::Done && !unfetched.is_empty() {
            outcome = self.reach(Goal::Paths(unfetched), patience.after(began.elapsed())).await;
            // A file that was deleted, or that no mirror can hold, is as current as it can be.
            if outcome.verdict == Verdict::Failed {
                outcome = Outcome::new(Verdict::Done, "the mirror is current".into());
            }
        }
        self.settle_cache().await;
        outcome
    }

    /// Waits up to `wait` if there are no changes yet. The mirror's users see each one that it returns.
    pub async fn changes(
        &self,
        start: Start,
        wait: Duration,
        viewer: Option<Viewer>,
    ) -> io::Result<Page> {
        if let Start::After(seq) = start {
            timeout(wait, self.shared.history.newest().wait_for(|it| *it != seq)).await.ok();
        }
        let (folder, root) = (self.config().state_folder(), self.root().clone());
        let page = off_runtime(move || {
            let mut page = read_page(&folder, start)?;
            page.entries.retain(|entry| viewer.is_none_or(|it| it.may_read(&root, &entry.path)));
            Ok(page)
        })
        .await;
        self.settle_cache().await;
        page
    }

    /// The first file that matches and can be read, if there is one within `wait`.
    pub async fn find(
        &self,
        patterns: Patterns,
        wait: Duration,
        viewer: Option<Viewer>,
    ) -> io::Result<Option<RelPath>> {
        /// However many wait, the engine and the processor have one look at a time to bear.
        static TURN: Mutex<()> = Mutex::const_new(());
        let deadline = Instant::now() + wait;
        let (mut reports, mut changes) = (self.reports.clone(), self.shared.history.newest());
        let tops: Vec<_> = patterns.tops().cloned().collect();
        loop {
            reports.mark_unchanged();
            changes.mark_unchanged();
            let (turn, tops) = (TURN.lock().await, tops.clone());
            let began = Instant::now();
            let Some(known) = self.read(move |engine| settled_files(engine, &tops)).await? else {
                drop(turn);
                sleep(POLL_EVERY).await;
                continue;
            };
            let (root, patterns) = (self.root().clone(), patterns.clone());
            let found = off_runtime(move || {
                let matches = known.into_iter().filter(|(path, _)| {
                    patterns.matches(path) && viewer.is_none_or(|it| it.may_read(&root, path))
                });
                matches.min_by_key(|(_, is_on_disk)| !is_on_disk)
            })
            .await;
            drop(turn);
            let pause = (began.elapsed() * LOOKING_SHARE).max(POLL_EVERY);
            match found {
                Some((path, true)) => {
                    self.settle_cache().await;
                    return Ok(Some(path));
                }
                Some((path, false)) => {
                    let patience = Patience::while_advancing(Some(FETCH_PATIENCE));
                    self.reach(Goal::Paths(vec![path.clone()]), patience).await;
                    if self.is_on_disk(path).await? {
                        continue;
                    }
                }
                None => {}
            }
            let news = async {
                sleep(pause).await;
                tokio::select! {
                    _ = reports.changed() => {}
                    _ = changes.changed() => {}
                }
            };
            if Instant::now() >= deadline || timeout_at(deadline.into(), news).await.is_err() {
                return Ok(None);
            }
        }
    }

    async fn is_on_disk(&self, path: RelPath) -> Result<bool, Stopped> {
        self.read(move |engine| {
            engine.rows(&path).any(|(_, row)| row.base.and(row.local.content()).is_some())
        })
        .await
    }

    /// Returns once the engine has looked at every file since this was called. It sends nothing for that.
    pub(super) async fn scan(&self) -> Result<(), Outcome> {
        self.write_back(Patience::default()).await?;
        let mark = self.read(Engine::request_scan).await.map_err(unfinished)?;
        loop {
            match self.read(move |engine| engine.has_scanned(mark)).await.map_err(unfinished)? {
                Some(Ok(())) => return Ok(()),
                Some(Err(why)) => return Err(Outcome::new(Verdict::Unfinished, why)),
                None => sleep(POLL_EVERY).await,
            }
        }
    }

    /// Waits until a FUSE mount shows the changes that it has been told of.
    pub(super) async fn settle_cache(&self) {
        if let Some(mount) = &self.shared.mount {
            let (done, settled) = oneshot::channel();
            mount.settle(done);
            timeout(SETTLE_LIMIT, settled).await.ok();
        }
    }
}

/// Every file in `tops` but those that are still being written here, and whether it is on disk.
/// Nothing, until they are listed.
fn settled_files(engine: &mut Engine, tops: &[RelPath]) -> Option<Vec<(RelPath, bool)>> {
    tops.iter().all(|top| engine.open_up(top)).then_some(())?;
    let engine = &*engine;
    let files = tops.iter().flat_map(|top| engine.rows(top)).filter_map(|(path, row)| {
        let is_whole = || row.base.is_some() || engine.is_parked(path);
        match row.local.content() {
            Some(_) => is_whole().then(|| (path.clone(), true)),
            None => {
                (row.is_only_remote() && !engine.is_parked(path)).then(|| (path.clone(), false))
            }
        }
    });
    Some(files.collect())
}
