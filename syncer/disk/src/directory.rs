//! [`Disk`] on a real directory, reached only through its [`Root`].

use std::{
    collections::{BTreeSet, HashSet},
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    path::Path,
    sync::Arc,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, readlinkat},
    sys::stat::{FileStat, Mode, fchmod, fstat},
    unistd::{UnlinkatFlags, fdatasync, unlinkat},
};
use relayfile_engine::custody::Unlink;
use relayfile_engine::local::Semblance;
use relayfile_engine::{config::Permissions, remote::Body};
use relayfile_state::{
    Hash, Hasher, RelPath,
    row::{Content, Kind, Stamp},
};

use super::{
    Database, Disk, Entries, GitReading, NewFile, NewMode, Node, Reading, Root, Watcher, Witness,
    database, git,
    linux::{self, WorkingDirs, Writers},
    listing::{entries, side_by_side},
    seclusion, spares,
    staging::Staging,
};

/// Larger files are hashed in passing, and sent from the disk.
const MAX_HELD_BYTES: u64 = 4 << 20;
/// A census is incomplete if processes keep starting while it is taken.
const CENSUS_TRIES: usize = 5;
const SECOND: i64 = 1_000_000_000;

pub struct Directory {
    root: Root,
    staging: Staging,
    watcher: Option<Watcher>,
    writers: Writers,
    working_dirs: WorkingDirs,
    /// The inodes in shared maps at the latest flush, or with no leases at the latest scan of the whole
    /// mirror. See [`Self::mark`].
    mapped: HashSet<u64>,
}

impl Directory {
    /// Fails where no file could ever arrive. A mirror may have several at once.
    pub fn new(root: Root, permissions: Permissions, watcher: Option<Watcher>) -> io::Result<Self> {
        let staging = Staging::new(root.clone(), permissions)?;
        let (writers, working_dirs, mapped) = Default::default();
        Ok(Self { staging, root, watcher, writers, working_dirs, mapped })
    }

    /// A store to a shared map may move no time. So a file's stamp differs while it is
    /// mapped, which has it read, and its writer noticed, when the map comes and when it goes.
    fn mark(&self, stamp: Stamp) -> Stamp {
        Stamp { ctime: stamp.ctime + i64::from(self.mapped.contains(&stamp.inode)), ..stamp }
    }

    fn marked(&self, node: Node) -> Node {
        if let Node::File(stamp) = node { Node::File(self.mark(stamp)) } else { node }
    }

    fn entries(&self, dir: &OwnedFd) -> io::Result<Entries> {
        Ok(entries(dir)?.into_iter().map(|(name, node)| (name, self.marked(node))).collect())
    }

    fn has_leases(&mut self) -> bool {
        self.staging.abilities().is_ok_and(|can| can.leases)
    }

    fn read_link(&self, path: &str) -> io::Result<Reading> {
        let link = self.root.open(path.as_ref(), OFlag::O_PATH, Mode::empty())?;
        let target = readlinkat(&link, "")?.into_vec();
        let content = Content { hash: Hash::of(&target), kind: Kind::Symlink };
        Ok(Reading {
            content,
            stamp: Some(stamp(&fstat(&link)?)),
            mode: 0o777,
            body: Body::Bytes(target.into()),
        })
    }

    fn remove(&self, path: &str, flags: UnlinkatFlags) -> nix::Result<()> {
        let (dir, name) = self.root.parent(Path::new(path))?;
        unlinkat(dir, name, flags)
    }
}

impl Disk for Directory {
    fn stat(&mut self, path: &str) -> io::Result<Node> {
        match self.root.stat(path.as_ref()) {
            Err(Errno::ENOENT) => Ok(Node::Absent),
            Err(Errno::ENOTDIR | Errno::ELOOP) => Ok(Node::UnderFile),
            stat => Ok(self.marked(node(&stat?))),
        }
    }

    fn list(&mut self, dir: &str) -> io::Result<Entries> {
        self.root.open_dir(dir.as_ref())?.map_or(Ok(Vec::new()), |dir| self.entries(&dir))
    }

    fn watch_and_list(&mut self, dirs: &[RelPath]) -> Vec<io::Result<Entries>> {
        if dirs.iter().any(RelPath::is_root) && !self.has_leases() {
            self.mapped = linux::shared_maps();
        }
        side_by_side(dirs, |path| {
            let Some(dir) = self.root.open_dir(path.as_path())? else { return Ok(Vec::new()) };
            if let Some(watcher) = &self.watcher {
                watcher.watch(&dir, path);
            }
            self.entries(&dir)
        })
    }

    fn read(&mut self, path: &str) -> io::Result<Reading> {
        let file = match self.root.open_to_read(path.as_ref()) {
            Err(Errno::ELOOP) => return self.read_link(path),
            opened => File::from(opened?),
        };
        let began = coarse_now()?;
        let stat = fstat(&file)?;
        let Node::File(before) = node(&stat) else { return Err(io::ErrorKind::NotFound.into()) };
        let file = Arc::new(file);
        let (mut hash, mut body) = hash_and_body(&file, before.size)?;
        // Of a database, the file alone is enough only if nothing has been going on in it.
        if database::has_magic(&body)
            && (database::examine(&self.root, path) == Database::Unfinished
                || stamp(&fstat(&file)?) != before
                || is_racy(&before, began))
        {
            let image = database::snapshot(&self.root, path)?;
            (hash, body) = (Hash::of(&image), Body::Bytes(image.into()));
        }
        let steady = stamp(&fstat(&file)?) == before && !is_racy(&before, began);
        let content = Content { hash, kind: Kind::of_file(stat.st_mode) };
        Ok(Reading {
            content,
            stamp: steady.then(|| self.mark(before)),
            mode: (stat.st_mode & 0o777) as u16,
            body,
        })
    }

    fn read_git(&mut self, mirror: &Path, dir: &RelPath, known: &[Witness]) -> Option<GitReading> {
        git::read(&self.root, mirror, dir, known)
    }

    fn unmodified_in_git(
        &mut self,
        mirror: &Path,
        pick: &mut dyn FnMut(&[RelPath]) -> BTreeSet<RelPath>,
    ) -> Vec<RelPath> {
        git::unmodified(&self.root, mirror, pick).unwrap_or_else(|why| {
            tracing::debug!("cannot tell whether this is an older clone: {why}");
            Vec::new()
        })
    }

    fn database(&mut self, path: &str) -> Database {
        database::examine(&self.root, path)
    }

    fn last_byte(&mut self, body: &Body) -> Option<u8> {
        body.read(body.size().checked_sub(1)?..body.size()).ok()?.first().copied()
    }

    fn write_ahead(&mut self, files: &[(&str, NewFile<'_>)]) {
        self.staging.write_ahead(files);
    }

    fn seclude(&mut self, file: &str, path: &RelPath) -> io::Result<()> {
        seclusion::seclude(&self.root, file.as_ref(), path)
    }

    fn end_seclusion(&mut self, path: &RelPath, model: &str) -> io::Result<()> {
        seclusion::end_seclusion(&self.root, path, model.as_ref())
    }

    fn has_writer(&mut self, path: &str) -> Option<bool> {
        if self.has_leases() {
            match self.root.open_to_read(path.as_ref()).and_then(|file| linux::ask_lease(&file)) {
                Ok(has_writer) => return Some(has_writer),
                Err(Errno::ELOOP | Errno::ENOENT) => return Some(false),
                // It is another user's file.
                Err(_) => {}
            }
        }
        self.writers.hold(&self.root, path.as_ref())
    }

    fn create(&mut self, path: &str, file: &NewFile<'_>) -> io::Result<Option<Stamp>> {
        self.staging.create(path, file, None)
    }

    fn recreate(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        look: &Semblance,
    ) -> io::Result<Option<Stamp>> {
        self.staging.create(path, file, Some(look))
    }

    fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>> {
        self.staging.exchange(path, file, displaced)
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        // A person may be waiting for this, so it gets censuses of its own, and not the rationed one.
        let census = |_| Writers::default().hold(&self.root, from.as_ref());
        let is_free = || (0..CENSUS_TRIES).find_map(census) == Some(false);
        self.staging.rename(from, to, is_free)?;
        if let Err(error) = spares::release(&self.root, from) {
            tracing::debug!("the spare of {from} stays until a later count: {error}");
        }
        Ok(())
    }

    fn unlink(&mut self, file: Unlink<'_>) -> io::Result<()> {
        Ok(self.remove(file.path(), UnlinkatFlags::NoRemoveDir)?)
    }

    fn make_dir(&mut self, path: &str) -> io::Result<()> {
        self.staging.make_dirs(path).map(drop)
    }

    fn remove_dir_if_empty(&mut self, path: &str) -> bool {
        self.remove(path, UnlinkatFlags::RemoveDir).is_ok()
    }

    fn set_mode(&mut self, path: &str, mode: NewMode) -> io::Result<()> {
        Ok(fchmod(
            self.root.open_to_read(path.as_ref())?,
            Mode::from_bits_truncate(self.attributes(mode).0),
        )?)
    }

    fn attributes(&self, mode: NewMode) -> (u32, u32, u32) {
        self.staging.attributes(mode)
    }

    fn is_watched(&self) -> bool {
        self.watcher.as_ref().is_some_and(Watcher::is_complete)
    }

    fn mark_shared_maps(&mut self) -> bool {
        let has_leases = self.has_leases();
        let hides_stores = linux::hides_stores(&self.root, has_leases).unwrap_or(true);
        if hides_stores && has_leases {
            self.mapped = linux::shared_maps();
        }
        hides_stores
    }

    fn flush(&mut self, path: &str) -> io::Result<()> {
        match self.root.open_to_read(path.as_ref()).and_then(|file| flush(&file)) {
            // A symlink, or a file that has gone.
            Err(Errno::ELOOP | Errno::ENOENT) => Ok(()),
            flushed => Ok(flushed?),
        }
    }

    fn spare(&mut self, copy: &str) -> io::Result<()> {
        spares::add(&self.root.clone(), self, copy)
    }

    fn recall_spares(&mut self) -> io::Result<()> {
        spares::recall(&self.root.clone(), self)
    }

    fn is_in_use(&mut self, dir: &str) -> bool {
        self.working_dirs.has(&self.root, dir.as_ref())
    }
}

pub(crate) fn flush(file: &OwnedFd) -> nix::Result<()> {
    match fdatasync(file) {
        // The file system has no such call.
        Ok(()) | Err(Errno::EINVAL) => Ok(()),
        Err(error) => linux::forget_cached(file).and(Err(error)),
    }
}

/// The hash of what the disk itself has of a file, and the file's stamp.
pub fn read_back(root: &Root, path: &Path) -> io::Result<(Hash, Stamp)> {
    let file = root.open_to_read(path)?;
    flush(&file)?;
    linux::forget_cached(&file)?;
    let file = Arc::new(File::from(file));
    let (hash, _) = hash_and_body(&file, file.metadata()?.len())?;
    Ok((hash, stamp(&fstat(&*file)?)))
}

fn hash_and_body(file: &Arc<File>, size: u64) -> io::Result<(Hash, Body)> {
    let mut start = file.as_ref().take(size);
    if size <= MAX_HELD_BYTES {
        let mut bytes = Vec::with_capacity(size as usize);
        start.read_to_end(&mut bytes)?;
        return Ok((Hash::of(&bytes), Body::Bytes(bytes.into())));
    }
    let mut hasher = Hasher::default();
    let len = io::copy(&mut io::BufReader::with_capacity(256 << 10, start), &mut hasher)?;
    Ok((hasher.finish(), Body::File { file: file.clone(), len }))
}

/// Whether a write after `now` could get the same times: they advance by the kernel's tick, or by
/// whole seconds on some file systems.
pub(super) fn is_racy(stamp: &Stamp, now: i64) -> bool {
    let grain = if has_coarse_times(stamp) { 2 * SECOND } else { 0 };
    stamp.ctime.saturating_add(grain) >= now
}

pub(super) fn has_coarse_times(stamp: &Stamp) -> bool {
    stamp.ctime % SECOND == 0
}

/// The clock that the kernel stamps files with, in nanoseconds.
pub(super) fn coarse_now() -> nix::Result<i64> {
    linux::file_clock().map(|time| nanoseconds(time.tv_sec(), time.tv_nsec()))
}

fn nanoseconds(seconds: i64, rest: i64) -> i64 {
    seconds.saturating_mul(SECOND).saturating_add(rest)
}

pub fn stamp(stat: &FileStat) -> Stamp {
    Stamp {
        inode: stat.st_ino,
        size: stat.st_size.cast_unsigned(),
        mtime: nanoseconds(stat.st_mtime, stat.st_mtime_nsec),
        ctime: nanoseconds(stat.st_ctime, stat.st_ctime_nsec),
    }
}

pub(super) fn node(stat: &FileStat) -> Node {
    match stat.st_mode & libc::S_IFMT {
        libc::S_IFREG => Node::File(stamp(stat)),
        libc::S_IFLNK => Node::Symlink(stamp(stat)),
        libc::S_IFDIR => Node::Dir,
        _ => Node::Special,
    }
}

#[cfg(test)]
mod tests;
