//! The life of one of a daemon's roots: start, start again if its directory is replaced or its face is
//! killed, and at last drain or step aside.

use std::{convert::Infallible, io, time::Duration};

use futures_util::future::OptionFuture;
use relayfile_syncer::{
    Conflicts, Mirror, Stopped,
    config::Face,
    request::{Goal, Outcome, Patience, Verdict},
};
use tokio::{
    signal::unix::Signal,
    time::{Instant, sleep, timeout_at},
};

use super::{
    claiming::{wait_for_directory, with_face},
    do_without_fuse, fuse_options, systemd,
};
use crate::{
    args::Flags,
    exit::{Exit, Fault, Result},
    fuse::{BUSY_LIMIT, Door, Ending},
    lease::Lease,
    off_runtime, output,
    owner::{self, Owner, Role},
    progress::{Pulse, Slot},
    settings::{self, Settings},
    signals::{self, Stop},
};

/// Launchers follow SIGTERM with SIGKILL after 10 s. The drain gets most of that, and the exit the rest.
const DRAIN_LIMIT: Duration = Duration::from_secs(8);
const EXIT_LIMIT: Duration = Duration::from_millis(9500);
/// Lets whatever is replacing the directory, such as `rm -r` or a restore, get on with it.
const RESTART_DELAY: Duration = Duration::from_millis(500);

pub struct Root<'a> {
    settings: Settings,
    flags: &'a Flags,
    slot: Slot,
    stop: &'a Stop,
    flush_requests: Signal,
    owner: Option<Owner>,
    has_crashed: bool,
}

/// Why a root is no longer kept.
#[derive(PartialEq)]
enum Parting {
    Stopped,
    /// Another daemon has it, and sends what is unsent.
    Succeeded,
}

impl<'a> Root<'a> {
    pub fn new(settings: Settings, flags: &'a Flags, slot: Slot, stop: &'a Stop) -> Result<Self> {
        Ok(Self {
            settings,
            flags,
            slot,
            stop,
            flush_requests: signals::flush_requests()?,
            owner: None,
            has_crashed: false,
        })
    }

    /// Must be awaited to its end, or a mount could be left behind.
    pub async fn start(&mut self) -> Result<()> {
        let Err(why) = self.try_start().await? else { return Ok(()) };
        self.unmount(Duration::ZERO).await;
        self.close().await;
        let (dir, why) = (self.settings.dir.display(), why.to_string());
        let remedy = "`doctor` checks what FUSE needs, and --mode poll needs none";
        do_without_fuse(
            self.flags,
            format!("cannot mount FUSE over {dir}: {}; {remedy}", why.trim()),
        )?;
        self.settings.config.face = Face::Plain;
        self.try_start().await?.map_err(Fault::failed)
    }

    /// The inner error says why there is no mount.
    async fn try_start(&mut self) -> Result<io::Result<()>> {
        let replaces = self.flags.face.replace;
        let claim = wait_for_directory(&self.settings, replaces, &self.slot, self.stop).await?;
        let (settings, mut options) =
            (self.settings.clone(), fuse_options(self.flags, &self.settings));
        let wanted = (settings.config.face == Face::Fuse).then_some(options.allow_other);
        let dir = settings.dir.clone();
        let claim = match off_runtime(move || with_face(claim, &dir, wanted)).await {
            Ok(claim) => claim,
            Err(why) => return Ok(Err(why)),
        };
        // It cannot change while a mount is up.
        if let Some(allows_others) = claim.face.as_ref().and_then(Door::allows_others) {
            options.allow_other = allows_others;
        }
        let owner = Owner::start(settings, claim, Role::Daemon, self.slot.clone()).await?;
        let owner = self.owner.insert(owner);
        let Some(face) = &owner.face else { return Ok(Ok(())) };
        let mounted = face.mount(&self.settings.dir, options).await;
        if mounted.is_ok() {
            owner.open_over_mount().await;
        }
        Ok(mounted)
    }

    pub fn is_mounted(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.face.is_some())
    }

    fn mirror(&self) -> Option<Mirror> {
        self.owner.as_ref().map(|owner| owner.mirror().clone())
    }

    /// Runs until a stop is requested, which it does itself if it cannot go on.
    pub async fn keep(mut self) -> Exit {
        let kept = self.supervise().await;
        if kept.as_ref().is_ok_and(|parting| *parting == Parting::Succeeded) {
            tracing::info!("another daemon takes over {}", self.settings.dir.display());
            self.close().await;
            return Exit::Done;
        }
        self.stop.request();
        let began = Instant::now();
        let ending = async {
            // An engine that has failed leaves the mount to the next.
            let written_back = self.has_crashed || self.leave().await;
            let exit = match kept {
                Ok(_) => match self.drain(began + DRAIN_LIMIT).await {
                    Exit::Done if !written_back => Exit::Unfinished,
                    exit => exit,
                },
                Err(fault) => fault.report(),
            };
            self.close().await;
            exit
        };
        let overdue = |_| {
            Fault::unfinished(
                "the engine did not stop in time; run `flush` to be sure of the last writes",
            )
        };
        timeout_at(began + EXIT_LIMIT, ending).await.map_err(overdue).unwrap_or_else(Fault::report)
    }

    async fn supervise(&mut self) -> Result<Parting> {
        let stop = self.stop;
        while let Some(owner) = &self.owner {
            let (host, face) = (owner.host.clone(), owner.face.as_ref().map(|face| face.ended()));
            let mirror = &host.mirror;
            let why = tokio::select! {
                biased;
                successor = host.successor.wait() => {
                    successor.iter().copied().for_each(systemd::hand_over);
                    return Ok(Parting::Succeeded);
                }
                () = stop.requested() => break,
                Some(ending) = OptionFuture::from(face) => match ending {
                    Ending::Left { .. } => break,
                    Ending::Killed => "the process that served the FUSE mount has died".into(),
                },
                stopped = mirror.stopped() => {
                    self.has_crashed = stopped == Stopped::Crashed;
                    if stopped != Stopped::Replaced {
                        return Err(Fault::failed(stopped));
                    }
                    stopped.to_string()
                }
                failed = mirror.keep_branch() => return Err(Fault::of(failed)),
                never = self.serve_signals(mirror) => match never {},
            };
            tracing::warn!("{why}; starting again in {}", self.settings.dir.display());
            self.unmount(Duration::ZERO).await;
            self.close().await;
            self.slot.update(|pulse| *pulse = Pulse { beats: pulse.beats, ..Pulse::default() });
            sleep(RESTART_DELAY).await;
            self.start().await?;
        }
        Ok(Parting::Stopped)
    }

    /// Does the comparison that `--full-reconcile` asks for, and a sync for each SIGUSR1.
    async fn serve_signals(&mut self, mirror: &Mirror) -> Infallible {
        let full_reconcile = async {
            if self.flags.sync.full_reconcile {
                let goal = Goal::Reconcile { full: true };
                output::log_trouble(&mirror.reach(goal, Patience::default()).await);
            }
        };
        let flushes = async {
            while self.flush_requests.recv().await.is_some() {
                let goal = Goal::Reconcile { full: false };
                let outcome = mirror.reach(goal, settings::patience(self.flags)).await;
                acknowledge(self.settings.clone(), outcome).await;
            }
        };
        tokio::join!(full_reconcile, flushes);
        std::future::pending().await
    }

    /// Comes before the drain, so that its scan follows the last write through the mount.
    /// Returns what [`Self::unmount`] does.
    async fn leave(&self) -> bool {
        if let Some(owner) = &self.owner {
            owner.host.announce_leaving();
        }
        self.unmount(BUSY_LIMIT).await
    }

    async fn drain(&self, deadline: Instant) -> Exit {
        // This root never started, which has been reported.
        let Some(mirror) = self.mirror() else { return Exit::Done };
        let patience = Patience::at_most(deadline.duration_since(Instant::now()));
        let outcome = mirror.reach_with(Goal::Drain, Conflicts::Teardown, patience).await;
        output::log_trouble(&outcome);
        if outcome.verdict == Verdict::Done { Exit::Done } else { Exit::Unfinished }
    }

    /// Serves a busy mount for up to `grace` first. Returns whether the disk has all that was written
    /// through it.
    async fn unmount(&self, grace: Duration) -> bool {
        let Some(face) = self.owner.as_ref().and_then(|it| it.face.as_ref()) else { return true };
        let dir = self.settings.dir.clone();
        let Ending::Left { is_written_back } = face.leave(grace).await else {
            // Looking detaches a dead mount. If that fails, so does the next start, and says why.
            off_runtime(move || owner::is_mounted(&dir)).await.ok();
            return false;
        };
        if !is_written_back {
            tracing::warn!(
                "unmounted {} before every mapped file was written back; close files before stopping",
                dir.display()
            );
        }
        is_written_back
    }

    async fn close(&mut self) {
        if let Some(owner) = self.owner.take() {
            owner.close(Duration::ZERO).await;
        }
    }
}

async fn acknowledge(settings: Settings, outcome: Outcome) {
    let failure = (outcome.verdict != Verdict::Done).then_some(outcome.message);
    let written = off_runtime(move || Some(Lease::of(&settings)?.acknowledge(failure)));
    if let Some(Err(error)) = written.await {
        tracing::warn!("cannot acknowledge SIGUSR1 beside the lease: {error}");
    }
}
