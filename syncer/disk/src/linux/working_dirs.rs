//! Which directories of the mirror some process is in, from `/proc`.
//!
//! They are compared by path, which is the same through a FUSE mount and needs no call into it.

use std::{
    collections::HashSet,
    fs,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::Root;

/// A peer that removes a tree empties many directories at once, and one look serves them all.
const FRESH_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct WorkingDirs {
    seen_at: Option<Instant>,
    /// Relative to the mirror.
    dirs: HashSet<PathBuf>,
}

impl WorkingDirs {
    pub fn has(&mut self, root: &Root, dir: &Path) -> bool {
        if self.seen_at.is_none_or(|at| at.elapsed() > FRESH_FOR) {
            self.dirs = below(root).unwrap_or_default();
            self.seen_at = Some(Instant::now());
        }
        self.dirs.contains(dir)
    }
}

/// Processes that are closed to this user are left out.
fn below(root: &Root) -> Option<HashSet<PathBuf>> {
    let top = fs::read_link(format!("/proc/self/fd/{}", root.as_fd().as_raw_fd())).ok()?;
    let processes = fs::read_dir("/proc").ok()?.flatten();
    let dirs = processes.filter_map(|process| fs::read_link(process.path().join("cwd")).ok());
    Some(dirs.filter_map(|dir| Some(dir.strip_prefix(&top).ok()?.to_owned())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_directory_that_a_process_is_in_counts() {
        let here = std::env::current_dir().unwrap();
        let root = Root::at(here.parent().unwrap()).unwrap();
        let (mut dirs, name) = (WorkingDirs::default(), Path::new(here.file_name().unwrap()));
        assert!(dirs.has(&root, name));
        assert!(!dirs.has(&root, &name.join("src")));
    }
}
