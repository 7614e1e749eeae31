//! What launchers, service managers and operators rely on: flags, commands, hand-overs and signals.

mod commands;
mod flags;
mod handover;
mod launchers;
mod operators;
mod scoped;
mod takeover;

use std::{fs, path::Path, time::SystemTime};

use relayfile_fixtures::{Fault, Gate};

use crate::scene::{Scene, fetches};

/// Keeps a bootstrap unfinished until the gate opens.
fn hold_downloads(scene: &Scene) -> Gate {
    let gate = Gate::default();
    scene.service.fail_when(fetches, Fault::Hang(gate.clone()));
    gate
}

fn modified(file: &Path) -> Option<SystemTime> {
    fs::metadata(file).and_then(|metadata| metadata.modified()).ok()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
