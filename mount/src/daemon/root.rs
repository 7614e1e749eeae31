//! The life of one of a daemon's roots: start, start again if its directory is replaced, and drain.

use std::{convert::Infallible, time::Duration};

use relayfile_state::{
    Code,
    ownership::{AcquireError, Ownership},
};
use relayfile_syncer::{
    Conflicts, Mirror, Stopped,
    config::Face,
    request::{Goal, Outcome, Patience, Verdict},
};
use tokio::{
    runtime::Handle,
    signal::unix::Signal,
    time::{Instant, sleep, timeout_at},
};

use super::{do_without_fuse, fuse_options};
use crate::{
    args::Flags,
    control::{Door, Guest, Handover, Request, Tenure},
    disk,
    exit::{Exit, Fault, Result},
    fuse::{self, Mounted},
    lease::Lease,
    link::RETRY_EVERY,
    output,
    owner::{self, Owner, Role},
    progress::{Pulse, Slot},
    settings::{self, Settings},
    signals::{self, Stop},
};

/// Launchers follow SIGTERM with SIGKILL after 10 s. The drain gets most of that, and the exit the rest.
const DRAIN_LIMIT: Duration = Duration::from_secs(8);
const EXIT_LIMIT: Duration = Duration::from_millis(9500);
/// An agent that got the same signal has this much of that time for its last writes through the mount.
const BUSY_LIMIT: Duration = Duration::from_secs(5);
/// How long a holder of the lock may go without saying what it is.
const SILENT_OWNER_LIMIT: Duration = Duration::from_secs(5);
const WAIT_FOR_OWNER_EVERY: Duration = Duration::from_millis(50);
/// Lets whatever is replacing the directory, such as `rm -r` or a restore, get on with it.
const RESTART_DELAY: Duration = Duration::from_millis(500);

pub struct Root<'a> {
    settings: Settings,
    flags: &'a Flags,
    slot: Slot,
    stop: &'a Stop,
    flush_requests: Signal,
    owner: Option<Owner>,
    mounted: Option<(Mounted, Option<Door>)>,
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
            mounted: None,
        })
    }

    /// Must be awaited to its end, or a mount could be left behind.
    pub async fn start(&mut self) -> Result<()> {
        self.start_engine().await?;
        if self.settings.config.face == Face::Fuse
            && let Err(why) = self.mount().await
        {
            self.close().await;
            do_without_fuse(self.flags, why)?;
            self.settings.config.face = Face::Plain;
            self.start_engine().await?;
        }
        Ok(())
    }

    async fn start_engine(&mut self) -> Result<()> {
        let ownership = self.stop.unless_requested(self.wait_for_directory()).await;
        let ownership = ownership.ok_or_else(|| {
            Fault::unfinished("stopped before the mirror was taken; nothing was sent")
                .because(Code::Interrupted)
        })??;
        let (settings, slot) = (self.settings.clone(), self.slot.clone());
        self.owner = Some(Owner::start(settings, ownership, Role::Daemon, slot).await?);
        Ok(())
    }

    /// Launchers start a daemon and a `--once` together, so an owner that will leave is waited for.
    async fn wait_for_directory(&self) -> Result<Ownership> {
        let dir = &self.settings.dir;
        let guest = Guest { dir: dir.clone(), expects: None, slot: self.slot.clone() };
        let (mut last_heard, mut announced) = (Instant::now(), false);
        loop {
            if let Some(ownership) = owner::claim(dir, self.settings.config.permissions).await? {
                return Ok(ownership);
            }
            match guest.ask(Request::Tenure).await {
                Ok(Handover::Answered(Tenure::Passing)) => {
                    if !std::mem::replace(&mut announced, true) {
                        tracing::info!("waiting for another run to finish with {}", dir.display());
                    }
                    last_heard = Instant::now();
                    sleep(WAIT_FOR_OWNER_EVERY).await;
                }
                Ok(Handover::Unheard(_) | Handover::Dropped)
                    if last_heard.elapsed() < SILENT_OWNER_LIMIT =>
                {
                    sleep(RETRY_EVERY).await;
                }
                _ => {
                    return Err(Fault::failed(AcquireError::Held(dir.clone())).because(Code::Owned));
                }
            }
        }
    }

    async fn mount(&mut self) -> Result<(), fuse::MountError> {
        let Some(owner) = &self.owner else { return Ok(()) };
        let (mirror, options) = (owner.mirror().clone(), fuse_options(self.flags, &self.settings));
        let mounted =
            disk::blocking(move || fuse::mount(mirror, options, Handle::current())).await?;
        self.mounted = Some((mounted, owner.server.listen_over_mount().await));
        owner.host.announce_mount();
        Ok(())
    }

    pub fn is_mounted(&self) -> bool {
        self.mounted.is_some()
    }

    fn mirror(&self) -> Option<Mirror> {
        self.owner.as_ref().map(|owner| owner.mirror().clone())
    }

    /// Runs until a stop is requested, which it does itself if it cannot go on.
    pub async fn keep(mut self) -> Exit {
        let kept = self.supervise().await;
        self.stop.request();
        let began = Instant::now();
        let ending = async {
            let written_back = self.leave().await;
            let exit = match kept {
                Ok(()) => match self.drain(began + DRAIN_LIMIT).await {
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

    async fn supervise(&mut self) -> Result<()> {
        let stop = self.stop;
        while let Some(mirror) = self.mirror() {
            let stopped = tokio::select! {
                () = stop.requested() => break,
                stopped = mirror.stopped() => stopped,
                failed = mirror.keep_branch() => return Err(Fault::of(failed)),
                never = self.serve_signals(&mirror) => match never {},
            };
            if !matches!(stopped, Stopped::Replaced) {
                return Err(Fault::failed(stopped));
            }
            tracing::warn!("{stopped}; starting again in {}", self.settings.dir.display());
            self.unmount(Duration::ZERO).await;
            self.close().await;
            self.slot.update(|pulse| *pulse = Pulse { beats: pulse.beats, ..Pulse::default() });
            sleep(RESTART_DELAY).await;
            self.start().await?;
        }
        Ok(())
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
    async fn leave(&mut self) -> bool {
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
    async fn unmount(&mut self, grace: Duration) -> bool {
        let Some((mounted, _door)) = self.mounted.take() else { return true };
        let (written_back, unmounted) = disk::blocking(move || mounted.leave(grace)).await;
        let dir = self.settings.dir.display();
        if !written_back {
            tracing::warn!(
                "unmounted {dir} before every mapped file was written back; close files before stopping"
            );
        }
        if let Err(error) = unmounted {
            tracing::warn!("cannot unmount {dir}: {error}; the next run detaches it");
        }
        written_back
    }

    async fn close(&mut self) {
        if let Some(owner) = self.owner.take() {
            owner.close(Duration::ZERO).await;
        }
    }
}

async fn acknowledge(settings: Settings, outcome: Outcome) {
    let failure = (outcome.verdict != Verdict::Done).then_some(outcome.message);
    let written = disk::blocking(move || Some(Lease::of(&settings)?.acknowledge(failure)));
    if let Some(Err(error)) = written.await {
        tracing::warn!("cannot acknowledge SIGUSR1 beside the lease: {error}");
    }
}
