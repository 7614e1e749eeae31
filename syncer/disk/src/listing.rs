//! Reading directories. A scan is nearly all system calls, so it makes few, and on several cores.

use std::{
    ffi::OsString,
    io,
    os::fd::OwnedFd,
    panic::resume_unwind,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag},
    sys::stat::{Mode, fstatat},
};

use super::{Entries, Node, Root, directory::node, linux::each_name};

/// Starting a thread costs as much as reading a few directories.
const ITEMS_PER_THREAD: usize = 32;
/// Whatever the cores: with cold caches, a thread mostly waits for the disk.
const MAX_THREADS: usize = 6;

impl Root {
    /// Opens a directory to be read or watched; nothing, if there is none at that path.
    pub(super) fn open_dir(&self, dir: &Path) -> io::Result<Option<OwnedFd>> {
        match self.open(dir, OFlag::O_RDONLY | OFlag::O_DIRECTORY, Mode::empty()) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    /// The names in a directory; none, if it is not there.
    pub fn names(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        if let Some(dir) = self.open_dir(dir)? {
            each_name(&dir, |name, _| {
                names.push(name.into());
                Ok(())
            })?;
        }
        Ok(names)
    }
}

/// What is in an open directory.
pub(super) fn entries(dir: &OwnedFd) -> io::Result<Entries> {
    let mut entries = Vec::new();
    each_name(dir, |name, is_dir| {
        let node = if is_dir {
            Node::Dir
        } else {
            match fstatat(dir, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
                Err(Errno::ENOENT) => return Ok(()),
                stat => node(&stat?),
            }
        };
        entries.push((name.into(), node));
        Ok(())
    })?;
    Ok(entries)
}

/// Maps `items` in their order, with the help of other threads if there are many.
pub(super) fn side_by_side<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = (items.len() / ITEMS_PER_THREAD).min(MAX_THREADS);
    let next = AtomicUsize::new(0);
    let work = || {
        let take_one = || {
            let at = next.fetch_add(1, Ordering::Relaxed);
            Some((at, map(items.get(at)?)))
        };
        std::iter::from_fn(take_one).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let helpers: Vec<_> = (1..threads)
            .filter_map(|_| {
                thread::Builder::new().name("scan".into()).spawn_scoped(scope, work).ok()
            })
            .collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs};

    use super::*;

    #[test]
    fn work_that_is_shared_comes_back_whole_and_in_order() {
        let numbers: Vec<_> = (0..5000).collect();
        assert_eq!(side_by_side(&numbers, |number| *number), numbers);
    }

    #[test]
    fn a_directory_larger_than_the_buffer_is_read_whole() {
        let home = tempfile::tempdir().unwrap();
        let names: BTreeSet<OsString> = (0..400).map(|n| format!("{n:0200}").into()).collect();
        for name in &names {
            fs::write(home.path().join(name), "").unwrap();
        }
        let root = Root::at(&home).unwrap();
        let found = entries(&root.open_dir("".as_ref()).unwrap().unwrap()).unwrap();
        assert_eq!(found.into_iter().map(|(name, _)| name).collect::<BTreeSet<_>>(), names);
    }

    #[test]
    fn a_directory_that_is_removed_once_open_is_empty() {
        let home = tempfile::tempdir().unwrap();
        let dir = OwnedFd::from(fs::File::open(&home).unwrap());
        home.close().unwrap();
        assert_eq!(entries(&dir).unwrap(), []);
    }
}
