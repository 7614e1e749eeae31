//! The run that lasts: every root is kept in step until a signal, or until one of them cannot go on.

mod claiming;
mod metrics;
mod root;
mod systemd;

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use relayfile_syncer::config::Face;

use self::root::Root;
use crate::{
    args::{Flags, Mode},
    exit::{Exit, Fault, Result},
    fuse, off_runtime, owner,
    progress::Board,
    secrecy,
    settings::{self, Settings},
    signals::Stop,
};

const FUSE_TTL: Duration = Duration::from_secs(30);

/// `on_start` is called once every root is up, with `Fuse` if they are all mounted.
pub async fn run(flags: &Flags, stop: &Stop, on_start: impl FnOnce(Face)) -> Result<Exit> {
    let mut settings = Settings::from_flags(flags)?;
    secrecy::close_memory();
    let face = choose_face(flags).await?;
    for root in &mut settings {
        root.service.require_token()?;
        (root.config.live, root.config.face) = (true, face);
    }
    owner::stake_out(&settings).await;
    let board = Board::shown(settings::state_file(flags)?);
    let roots = settings.into_iter().map(|settings| Root::new(settings, flags, board.slot(), stop));
    let mut roots = roots.collect::<Result<Vec<_>>>()?;

    // All the roots, or none; and nobody is told of any before the last is mounted.
    let started = start(&mut roots, flags, &board, stop).await;
    match started {
        Ok(()) if roots.iter().all(Root::is_mounted) => on_start(Face::Fuse),
        Ok(()) => on_start(Face::Plain),
        Err(_) => stop.request(),
    }
    let ends = join_all(roots.into_iter().map(Root::keep));
    let announce = async {
        stop.requested().await;
        if started.is_ok() {
            tracing::info!("mount sync stopping");
        }
        std::future::pending::<Infallible>().await
    };
    // Roots that a successor has taken end with no stop.
    let ends = tokio::select! {
        biased;
        never = announce => match never {},
        ends = ends => ends,
    };
    started.map(|()| ends.into_iter().max().unwrap_or_default())
}

async fn start(roots: &mut [Root<'_>], flags: &Flags, board: &Board, stop: &Stop) -> Result<()> {
    join_all(roots.iter_mut().map(Root::start)).await.into_iter().collect::<Result<()>>()?;
    if let Some(address) = flags.watch.metrics_addr {
        metrics::serve(address, flags.face.replace, board.subscribe()).await?;
    }
    if let Some(gap) = settings::positive(flags.watch.memlog_interval) {
        tokio::spawn(metrics::log_memory(gap));
    }
    tokio::spawn(systemd::notify(board.subscribe(), stop.clone()));
    Ok(())
}

async fn choose_face(flags: &Flags) -> Result<Face> {
    if flags.mode() == Mode::Poll {
        return Ok(Face::Plain);
    }
    match off_runtime(fuse::probe).await {
        Ok(()) => Ok(Face::Fuse),
        Err(why) => do_without_fuse(flags, why).map(|()| Face::Plain),
    }
}

/// Says why there will be no mount, which only `--mode auto` can accept.
fn do_without_fuse(flags: &Flags, why: impl std::fmt::Display) -> Result<()> {
    if flags.mode() == Mode::Auto && flags.coverage.cache_max_size.is_some() {
        return Err(Fault::usage(format!(
            "--cache-max-size needs FUSE, which is unavailable: {why}"
        )));
    }
    if flags.mode() == Mode::Auto {
        tracing::warn!("using plain files, since FUSE is unavailable: {why}");
        return Ok(());
    }
    // The SDK's launcher looks for the first clause, word for word.
    Err(Fault::failed(format!(
        "fuse mode is not available in this build or on this machine: {why}; --mode auto falls back to plain files"
    )))
}

fn fuse_options(flags: &Flags, settings: &Settings) -> fuse::Options {
    let ttl = settings::positive(flags.face.fuse_content_ttl).unwrap_or(FUSE_TTL);
    fuse::Options { allow_other: flags.face.allow_other, timeout: settings.service.timeout, ttl }
}
