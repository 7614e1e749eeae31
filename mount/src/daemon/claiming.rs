//! How a daemon comes by its directory: from nobody, after a short run, or from the daemon that it replaces.

use std::{
    io,
    path::{Path, PathBuf},
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use relayfile_state::{Code, ownership::AcquireError};
use tokio::time::{Instant, sleep, timeout};

use super::systemd;
use crate::{
    control::{Expectation, Guest, Handover, Request, Tenure},
    exit::{Fault, Result},
    fuse::Door,
    link::RETRY_EVERY,
    off_runtime,
    owner::{self, Claim},
    progress::Slot,
    settings::Settings,
    signals::Stop,
};

/// How long a holder of the lock may go without saying what it is.
const SILENT_OWNER_LIMIT: Duration = Duration::from_secs(5);
const WAIT_FOR_OWNER_EVERY: Duration = Duration::from_millis(50);

/// A stop ends the wait, unless another daemon has been asked to step aside: its unsent work and its
/// mount are then this one's to finish.
pub async fn wait_for_directory(
    settings: &Settings,
    replaces: bool,
    slot: &Slot,
    stop: &Stop,
) -> Result<Claim> {
    let has_asked = AtomicBool::new(false);
    let mut claim = pin!(outwait_owner(settings, replaces.then_some(&has_asked), slot));
    let claimed = match stop.unless_requested(&mut claim).await {
        None if has_asked.load(Ordering::Relaxed) => timeout(SILENT_OWNER_LIMIT, claim).await.ok(),
        claimed => claimed,
    };
    claimed.ok_or_else(|| {
        Fault::interrupted("stopped before the mirror was taken; nothing was sent")
    })?
}

/// Launchers start a daemon and a `--once` together, so an owner that will leave is waited for. A daemon
/// is replaced only if there is `has_asked`, which is then set.
async fn outwait_owner(
    settings: &Settings,
    has_asked: Option<&AtomicBool>,
    slot: &Slot,
) -> Result<Claim> {
    let dir = &settings.dir;
    let guest = Guest { dir: dir.clone(), expects: None, slot: slot.clone() };
    let (mut last_heard, mut announced) = (Instant::now(), false);
    loop {
        if let Some(claim) = owner::claim(dir, settings.config.permissions).await? {
            return Ok(claim);
        }
        match guest.ask(Request::Tenure).await {
            Ok(Handover::Answered(Tenure::Lasting)) if let Some(has_asked) = has_asked => {
                has_asked.store(true, Ordering::Relaxed);
                ask_to_step_aside(settings, slot).await?;
                (last_heard, announced) = (Instant::now(), true);
            }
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

/// Whatever would keep this daemon from taking over must show before the other is stopped.
async fn ask_to_step_aside(settings: &Settings, slot: &Slot) -> Result<()> {
    let (dir, slot) = (settings.dir.clone(), slot.clone());
    settings.service.client().await?;
    let check = |dir: PathBuf| {
        move || match Door::find(&dir)? {
            Some(door) => door.check_version(),
            None if owner::is_mounted(&dir)? => Err(io::Error::other(
                "its FUSE mount is another user's or an earlier version's; stop its daemon",
            )),
            None => Ok(()),
        }
    };
    off_runtime(check(dir.clone())).await.map_err(|why| {
        let message = format!("cannot replace the daemon of {}: {why}", dir.display());
        Fault::failed(message).because(Code::Owned)
    })?;
    // The new daemon's safeguards and patterns may well be others.
    let Expectation { workspace, root, server, .. } = Expectation::of(settings);
    let expects = Some(Expectation { workspace, root, server, ..Expectation::default() });
    let request = Request::StepAside(systemd::managed_id());
    Guest { dir, expects, slot }.ask::<Tenure>(request).await.map(drop)
}

/// Gives `claim` the face that is `wanted`: none, or one that does or does not let other users in.
/// A mount of another kind is kept for as long as it is in use. Blocking.
pub fn with_face(mut claim: Claim, dir: &Path, wanted: Option<bool>) -> io::Result<Claim> {
    let is_unwanted = |door: &Door| door.allows_others() != wanted;
    claim.face.take_if(|door| is_unwanted(door) && door.unmount_if_idle(dir));
    if claim.face.as_ref().is_some_and(is_unwanted) {
        let dir = dir.display();
        tracing::warn!(
            "the FUSE mount on {dir} is in use, so it stays as it is until the next stop"
        );
    }
    if claim.face.is_none() && wanted.is_some() {
        claim.face = Some(Door::start(dir, claim.ownership.relay().mirror())?);
    }
    Ok(claim)
}
