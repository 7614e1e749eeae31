//! The checks of this machine. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::{
    sys::{
        inotify::{InitFlags, Inotify},
        statvfs::statvfs,
    },
    unistd::{AccessFlags, access},
};

use super::{Finding, platform};
use crate::{
    args::Mode,
    exit::Exit,
    fuse::{self, Covering},
    settings::Settings,
};

/// Less than one file of the largest size that can be synced, twice over.
const LOW_SPACE_BYTES: u64 = 128 << 20;
const WATCH_LIMIT: &str = "/proc/sys/fs/inotify/max_user_watches";

pub fn examine(mirrors: &[Settings], mode: Mode) -> Vec<Finding> {
    let mut findings: Vec<_> = mirrors.iter().map(|mirror| directory(&mirror.dir)).collect();
    findings.extend(
        mirrors.first().map(|mirror| writable("state", &mirror.config.state_dir, "--state-dir")),
    );
    findings.extend(mirrors.first().map(platform::examine).unwrap_or_default());
    findings.push(match try_fuse() {
        Ok(()) => Finding::ok("fuse", "this user can mount, and the kernel takes invalidations"),
        Err(why) if mode == Mode::Fuse => Finding::fail("fuse", Exit::Failed, why),
        Err(why) => {
            Finding::warn("fuse", format!("{why}; plain files (--mode poll) work without it"))
        }
    });
    findings.push(watches(mirrors.iter().map(|mirror| mirror.dir.clone()).collect()));
    findings
}

fn try_fuse() -> io::Result<()> {
    fuse::probe().map_err(io::Error::other)?;
    fuse::rehearse(tempfile::tempdir()?.path())
}

fn directory(dir: &Path) -> Finding {
    match fuse::covering(dir) {
        Ok(Covering::Dead) => Finding::fail(
            "mirror",
            Exit::Failed,
            format!("a dead FUSE mount hides {}; start the mount again", dir.display()),
        ),
        _ => writable("mirror", dir, "--local-dir"),
    }
}

/// A directory that is not there yet is judged by the one that it would be made in.
fn writable(check: &'static str, dir: &Path, flag: &str) -> Finding {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    let space = access(&existing.join("."), AccessFlags::W_OK | AccessFlags::X_OK)
        .and_then(|()| statvfs(existing));
    let dir = dir.display();
    match space.map(|disk| disk.blocks_available().saturating_mul(disk.fragment_size())) {
        Err(error) => Finding::fail(
            check,
            Exit::Failed,
            format!("cannot write in {}: {error}; choose another {flag}", existing.display()),
        ),
        Ok(free @ ..LOW_SPACE_BYTES) => {
            Finding::warn(check, format!("{dir} has {} MiB free; make room", free >> 20))
        }
        Ok(free) => Finding::ok(check, format!("{dir} is writable, with {} MiB free", free >> 20)),
    }
}

/// The watcher needs one watch a directory.
fn watches(mut unvisited: Vec<PathBuf>) -> Finding {
    let slower = "so some changes are found only by the periodic scan";
    if let Err(error) = Inotify::init(InitFlags::IN_CLOEXEC) {
        return Finding::warn(
            "watcher",
            format!("inotify fails ({error}), {slower}; raise fs.inotify.max_user_instances"),
        );
    }
    let Some(limit) =
        fs::read_to_string(WATCH_LIMIT).ok().and_then(|text| text.trim().parse::<usize>().ok())
    else {
        return Finding::ok("watcher", "inotify works, and this kernel does not show its limit");
    };
    for needed in 0..=limit {
        let Some(dir) = unvisited.pop() else {
            return Finding::ok(
                "watcher",
                format!("{needed} directories, and a limit of {limit} watches"),
            );
        };
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        unvisited.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    Finding::warn(
        "watcher",
        format!("over {limit} directories, {slower}; raise fs.inotify.max_user_watches"),
    )
}
