//! Finding mirrors on the disk, by their `.relay/`. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use relayfile_state::{RELAY_DIR, identity, ownership::RelayDir, report};

use crate::exit::{Fault, Result};

/// The parent of scoped roots holds little else, so a search gives up after this many.
pub const MAX_DIRECTORIES: usize = 10_000;

/// The nearest mirror that holds `here`.
pub fn enclosing(here: &Path) -> Result<PathBuf> {
    let missing = || {
        Fault::setting(
            "local-dir is required outside a mirror: pass --local-dir or set RELAYFILE_LOCAL_DIR",
        )
    };
    here.ancestors().find(|dir| is_mirror(dir)).map(Into::into).ok_or_else(missing)
}

/// `top` if it is a mirror, and otherwise the scoped roots below it, even those that have only begun.
/// Nothing, if the search gave up.
pub fn at_or_below(top: &Path) -> Option<Vec<PathBuf>> {
    if is_mirror(top) {
        return Some(vec![top.to_owned()]);
    }
    let (mut found, mut queue) = (Vec::new(), subdirectories(top));
    for _ in 0..MAX_DIRECTORIES {
        let Some(dir) = queue.pop() else {
            found.sort();
            return Some(found);
        };
        if !has_relay_dir(&dir) {
            queue.extend(subdirectories(&dir));
        } else if !is_misplaced(top, &dir) {
            found.push(dir);
        }
    }
    None
}

pub fn has_relay_dir(dir: &Path) -> bool {
    may_exist(&dir.join(RELAY_DIR).join("."))
}

pub fn has_in_relay(dir: &Path, name: &str) -> bool {
    may_exist(&dir.join(RELAY_DIR).join(name))
}

/// A dead or closed mount answers with other errors, and is still a mirror.
fn may_exist(path: &Path) -> bool {
    !path.symlink_metadata().is_err_and(|error| {
        matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
    })
}

fn is_mirror(dir: &Path) -> bool {
    has_in_relay(dir, report::FILE_NAME)
        || has_in_relay(dir, identity::FILE_NAME)
        || RelayDir::of(dir).is_ok_and(|relay| relay.spare_identity().is_some())
}

/// Whether `dir` says that it mirrors a root which does not belong there. A mirror that was merely
/// copied into a new one must not answer for it.
fn is_misplaced(top: &Path, dir: &Path) -> bool {
    let place = dir.strip_prefix(top).unwrap_or(dir);
    claimed_root(dir).is_some_and(|root| !root.ends_with(place))
}

fn claimed_root(dir: &Path) -> Option<PathBuf> {
    let bytes = RelayDir::of(dir).and_then(|relay| relay.read(report::FILE_NAME)).ok()??;
    let state: serde_json::Value = serde_json::from_slice(&bytes).ok()?;
    state["remoteRoot"].as_str().map(PathBuf::from)
}

/// A directory that cannot be listed has none.
fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let wanted = |entry: &fs::DirEntry| {
        entry.file_name() != RELAY_DIR && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    entries.filter(wanted).map(|entry| entry.path()).collect()
}
