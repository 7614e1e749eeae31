//! What the mirror's file system can do, and what each lack costs. Everything here blocks.

use std::{io, path::Path};

use relayfile_state::RELAY_DIR;
use relayfile_syncer::local::Platform;
use tempfile::TempDir;

use super::Finding;
use crate::{
    exit::Exit,
    fuse::{self, Covering},
    settings::Settings,
};

pub fn examine(mirror: &Settings) -> Vec<Finding> {
    let dir = mirror.dir.display();
    let scratch = match scratch_near(&mirror.dir) {
        Ok(scratch) => scratch,
        Err(error) => {
            let why = format!("cannot try the file system of {dir}: {error}");
            return vec![Finding::warn(
                "placing",
                format!("{why}; run this as the user who mounts"),
            )];
        }
    };
    match Platform::examine(scratch.path(), mirror.config.permissions) {
        Ok(platform) => {
            vec![placing(&platform), writers(&platform), hints(&platform), flushing(&platform)]
        }
        Err(error) => {
            vec![Finding::fail(
                "placing",
                Exit::Failed,
                format!("no file can arrive in {dir}: {error}"),
            )]
        }
    }
}

/// In `.relay/`, where nothing is synced, or else where the mirror is or will be. Our own mount
/// hides its directory, so then the parent stands in.
fn scratch_near(dir: &Path) -> io::Result<TempDir> {
    let is_covered = fuse::covering(dir)? != Covering::Nothing;
    let relay = dir.join(RELAY_DIR);
    let is_real_dir = |dir: &&Path| dir.symlink_metadata().is_ok_and(|found| found.is_dir());
    let near = relay.ancestors().skip(if is_covered { 2 } else { 0 }).find(is_real_dir);
    // The default rules ignore this name, should a mount start meanwhile.
    tempfile::Builder::new().suffix(".tmp").tempdir_in(near.unwrap_or(dir))
}

fn placing(platform: &Platform) -> Finding {
    let can = platform.abilities;
    let local_disk = "a local disk has no such gap";
    match (can.exchange, can.no_replace || can.links) {
        (true, true) => Finding::ok("placing", "a file is created or replaced in one step"),
        (false, true) => Finding::warn(
            "placing",
            format!(
                "no RENAME_EXCHANGE, so a file is absent for a moment when it is replaced; {local_disk}"
            ),
        ),
        (_, false) => Finding::warn(
            "placing",
            format!(
                "no RENAME_NOREPLACE and no hard links, so files are written twice, and can be seen half written; {local_disk}"
            ),
        ),
    }
}

fn writers(platform: &Platform) -> Finding {
    if platform.abilities.leases {
        Finding::ok("writers", "leases tell who still has a replaced file open")
    } else if platform.sees_writers {
        Finding::ok("writers", "no leases, so /proc is searched before a replaced file is removed")
    } else {
        Finding::warn(
            "writers",
            "no leases, and /proc does not show every writer, so replaced files pile up in .relay/tmp; run as root, on the sandbox's own disk",
        )
    }
}

fn hints(platform: &Platform) -> Finding {
    if platform.watches {
        return Finding::ok("hints", "this file system can be watched");
    }
    Finding::warn(
        "hints",
        "this file system cannot be watched, so a save waits for a scan; `flush` sends it at once",
    )
}

fn flushing(platform: &Platform) -> Finding {
    match (platform.flushes_at_once, platform.flushes_files) {
        (true, _) => Finding::ok("flushing", "one call flushes all that has arrived"),
        (false, true) => Finding::warn(
            "flushing",
            "no syncfs, so files are flushed one by one, which slows a bootstrap; allow that call",
        ),
        (false, false) => Finding::warn(
            "flushing",
            "nothing can be flushed, so a power cut may tear files; start from an empty directory after one",
        ),
    }
}
