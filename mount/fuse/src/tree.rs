//! The file system that the kernel sees: the backing directory, and the engine's gaps.
//!
//! This file finds things and describes them. The disk is asked first and is always right; the
//! engine is asked only about what the disk lacks, and never under a lock.

mod eviction;
mod files;
mod ghosts;
mod lazy_repos;
mod listing;
mod names;
mod rename;
mod review;
mod sizes;
mod stand_ins;
mod xattrs;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use fuser::{FileAttr, FileType, INodeNo, Notifier};
use nix::{
    errno::Errno,
    fcntl::OFlag,
    sys::statvfs::{Statvfs, fstatvfs},
};
use parking_lot::{Mutex, RwLock};
use relayfile_state::RelPath;
use relayfile_syncer::{policy::refusal, request::Gap};
use serde::de::DeserializeOwned;

pub use self::{
    files::{Opened, Placement},
    listing::Listed,
};
use super::{
    backing::{self, Found, Stat},
    call::{Call, Fault, Result},
    engine::Engine,
    nodes::{Name, Node, Nodes},
    protocol::ToEngine,
};

/// How long the kernel keeps the name and attributes of a directory in `.relay/`, though never its
/// listing. A walk asks for them about ten times in a row, and this spares all but the first.
const RELAY_DIR_TTL: Duration = Duration::from_millis(50);

/// Attributes, and how long the kernel may keep them and the name that led to them.
#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub attr: FileAttr,
    pub ttl: Duration,
}

pub struct Tree {
    engine: Arc<Engine>,
    nodes: Mutex<Nodes>,
    /// Read from working out a path until what was found there is recorded; written by a rename.
    /// Taken before `nodes`, and never twice.
    paths: RwLock<()>,
    notifier: OnceLock<Notifier>,
    /// The listing has no times, so gaps show this one.
    mounted_at: SystemTime,
    lazy_repos: lazy_repos::LazyRepos,
    vacancies: stand_ins::Vacancies,
    size_waits: sizes::SizeWaits,
    /// How many there have been.
    evictions: AtomicU64,
}

impl Tree {
    pub fn new(engine: Arc<Engine>, mounted_at: SystemTime) -> io::Result<Self> {
        let root = Stat::of(&backing::open_dir(&engine.root, Path::new(""))?)?;
        let nodes = Mutex::new(Nodes::new(&root));
        Ok(Self {
            engine,
            nodes,
            paths: RwLock::new(()),
            notifier: OnceLock::new(),
            mounted_at,
            lazy_repos: Default::default(),
            vacancies: Default::default(),
            size_waits: Default::default(),
            evictions: AtomicU64::new(0),
        })
    }

    pub fn connect(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    /// An absent name is an entry with inode 0, which the kernel can cache.
    pub fn lookup(&self, call: &Call, at: &Name) -> Result<Entry> {
        if let Some(entry) = self.enter(at, None)? {
            return Ok(entry);
        }

        // Recorded before the last look, so that whatever comes after that look corrects it.
        let ttl = self.nodes.lock().miss(at, self.ttl());
        let path = self.gap_path(&self.path_at(at)?);
        let evictions = self.evictions.load(Ordering::Acquire);
        let (gap, evictions) = match &path {
            Some(path) => {
                self.fill_repo(call, at.parent)?;
                let gap = self.engine.ask::<Option<Gap>>(ToEngine::Gap(path.clone()));
                call.wait_for(path, async move { Ok((gap.await?, evictions)) })?
            }
            None => (None, evictions),
        };
        if let Some(entry) = self.enter(at, gap.as_ref())? {
            return Ok(entry);
        }
        // It may have arrived before the engine's answer, and have been evicted after it.
        if self.evictions.load(Ordering::Acquire) != evictions
            && path.is_some_and(|path| self.engine.evicted_file(&path).is_some())
        {
            call.forget_answers();
            return self.lookup(call, at);
        }
        Ok(self.enter_stand_in(call, at)?.unwrap_or(Entry { attr: self.blank_attr(), ttl }))
    }

    /// Counts a lookup of what the disk has at a name.
    pub fn existing(&self, at: &Name) -> Result<Entry> {
        Ok(self.enter(at, None)?.ok_or(Errno::ENOENT)?)
    }

    pub fn forget(&self, ino: INodeNo, lookups: u64) {
        self.nodes.lock().forget(ino, lookups);
    }

    /// Never waits. A file that is gone keeps its last attributes, since `fstat` must not fail.
    pub fn attributes(&self, ino: INodeNo) -> Result<Entry> {
        let now = match self.held(ino)? {
            _ if self.stand_in(ino).is_some() => None,
            Some(file) => Some(Stat::of(&file)?),
            None => self.locate(ino)?.map(|found| found.stat),
        };
        self.with_node(ino, |node| {
            if let Some(now) = now {
                node.tell(&now.attr);
            }
            let entry = self.entry(node);
            if now.is_some() || node.is_gap() {
                entry
            } else {
                Entry { ttl: Duration::ZERO, ..entry }
            }
        })
    }

    pub fn space(&self) -> Result<Statvfs> {
        Ok(fstatvfs(&self.engine.root)?)
    }

    /// Counts a lookup of what the disk has at a name, or else of the gap there.
    fn enter(&self, at: &Name, gap: Option<&Gap>) -> Result<Option<Entry>> {
        let _paths = self.paths.read();
        let path = self.path_at(at)?;
        let found = backing::find(&self.engine.root, &path)?;
        let stat = found.map(|found| found.stat).or_else(|| gap.map(|gap| self.gap_stat(gap)));
        let Some(mut stat) = stat else { return Ok(None) };
        let former = self.lazy_path(&path).and_then(|path| self.recall(&path, &mut stat));
        let mut nodes = self.nodes.lock();
        let ino = nodes.enter(at, &stat).attr.ino;
        let node = nodes.get(ino).ok_or(Errno::ESTALE)?;
        // One that the kernel knew has been told of every change through the mount.
        if node.is_gap() || node.is_new() {
            node.former = former.map(Box::new);
        }
        Ok(Some(self.entry(node)))
    }

    /// The node's file, if one of its names still leads there.
    fn locate(&self, ino: INodeNo) -> Result<Option<Found>> {
        self.locate_as(ino, OFlag::O_PATH)
    }

    fn locate_as(&self, ino: INodeNo, flags: OFlag) -> Result<Option<Found>> {
        let _paths = self.paths.read();
        let places = self.nodes.lock().places(ino);
        for path in places {
            let found = backing::find_as(&self.engine.root, &path, flags)?;
            if let Some(found) = found.filter(|found| self.nodes.lock().claim(ino, &found.stat)) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The file for a call that came by path. If it has been replaced, the kernel is sent to look
    /// again; a retry that is overtaken as well gets the version that is open, or else the newest.
    fn reach(&self, call: &Call, ino: INodeNo) -> Result<Arc<File>> {
        match self.locate(ino)? {
            Some(found) => Ok(Arc::new(found.file)),
            None if call.is_retry => self.held(ino)?.map_or_else(|| self.successor(ino), Ok),
            None => Err(Fault::Outdated),
        }
    }

    /// The file that has taken the node's place, which the node stands for from now on.
    fn successor(&self, ino: INodeNo) -> Result<Arc<File>> {
        let _paths = self.paths.read();
        let path = self.nodes.lock().last_places(ino).pop().ok_or(Errno::ENOENT)?;
        let found = backing::find(&self.engine.root, &path)?.ok_or(Errno::ENOENT)?;
        let mut nodes = self.nodes.lock();
        let node = nodes.get(ino).ok_or(Errno::ESTALE)?;
        if let Some(opened_meanwhile) = node.files.first() {
            return Ok(Arc::clone(opened_meanwhile));
        }
        if node.directory.is_some() {
            return Err(Errno::ENOENT.into());
        }
        // The kernel has judged the caller by the old attributes.
        let access = |attr: &FileAttr| (attr.kind, attr.perm, attr.uid, attr.gid);
        if access(&node.attr) != access(&found.stat.attr) {
            return Err(Errno::ESTALE.into());
        }
        nodes.succeed(ino, &found.stat);
        Ok(Arc::new(found.file))
    }

    /// A descriptor on the node's file, if anybody has it open.
    fn held(&self, ino: INodeNo) -> Result<Option<Arc<File>>> {
        self.with_node(ino, |node| node.files.first().cloned())
    }

    /// Where the node is, if it is still a gap.
    fn unfetched(&self, ino: INodeNo) -> Result<Option<RelPath>> {
        if !self.with_node(ino, |node| node.is_gap())? || self.locate(ino)?.is_some() {
            return Ok(None);
        }
        Ok(self.nodes.lock().path(ino).and_then(|path| self.gap_path(&path)))
    }

    /// Waits until the node is a gap no more, following it through renames.
    fn hydrate(&self, call: &Call, ino: INodeNo) -> Result<()> {
        self.occupy(call, ino);
        let mut fetched = None;
        while let Some(path) = self.unfetched(ino)?.filter(|path| Some(path) != fetched.as_ref()) {
            call.wait_for(&path, self.engine.ask::<()>(ToEngine::Fetch(path.clone())))?;
            fetched = Some(path);
        }
        Ok(())
    }

    /// The engine's name for a path, if a gap could be there.
    fn gap_path(&self, path: &Path) -> Option<RelPath> {
        self.engine.has_gaps().then(|| synced_name(path)).flatten()
    }

    /// Refuses a change that could never be saved. What the service cannot name stays local.
    fn check_writable(&self, path: &Path) -> Result<()> {
        let refused = RelPath::from_path(path).is_ok_and(|path| !self.engine.may_write(&path));
        match (refused, self.is_read_only()) {
            (false, _) => Ok(()),
            (true, false) => Err(Errno::EACCES.into()),
            (true, true) => Err(Errno::EROFS.into()),
        }
    }

    fn is_read_only(&self) -> bool {
        self.engine.rules().is_read_only
    }

    fn ttl(&self) -> Duration {
        self.engine.options.read().ttl
    }

    /// Has the engine change the gap at `path`. Only the wait for an engine can be interrupted.
    fn change_gap<T: DeserializeOwned>(
        &self,
        call: &Call,
        path: RelPath,
        change: fn(RelPath) -> ToEngine,
    ) -> Result<T> {
        call.ask(&path, self.engine.attached())?;
        call.commit(&path, self.engine.ask(change(path.clone())))
    }

    fn path_at(&self, at: &Name) -> Result<PathBuf> {
        Ok(self.nodes.lock().path_at(at).ok_or(Errno::ENOENT)?)
    }

    fn path(&self, dir: INodeNo) -> Result<PathBuf> {
        Ok(self.nodes.lock().path(dir).ok_or(Errno::ENOENT)?)
    }

    fn is_directory(&self, ino: INodeNo) -> bool {
        self.nodes.lock().directory(ino).is_some()
    }

    fn directory_at(&self, at: &Name) -> Option<INodeNo> {
        let child = self.nodes.lock().child(at);
        child.filter(|&ino| self.is_directory(ino))
    }

    fn with_node<T>(&self, ino: INodeNo, action: impl FnOnce(&mut Node) -> T) -> Result<T> {
        Ok(self.nodes.lock().get(ino).map(action).ok_or(Errno::ESTALE)?)
    }

    fn entry(&self, node: &Node) -> Entry {
        let ttl = match (node.uncached, &node.directory) {
            _ if node.stand_in.is_some() || sizes::has_doubtful_size(node) => Duration::ZERO,
            (false, _) => self.ttl(),
            (true, Some(_)) => self.ttl().min(RELAY_DIR_TTL),
            (true, None) => Duration::ZERO,
        };
        let attr = match node.directory.as_ref().filter(|_| !node.uncached) {
            Some(directory) => directory.times.show(node.attr, self.engine.has_gaps()),
            None => eviction::shown(node),
        };
        Entry { attr, ttl }
    }

    fn gap_stat(&self, gap: &Gap) -> Stat {
        // The kernel rejects an inode whose size is negative as an `off_t`.
        let size = gap.size.min(i64::MAX.cast_unsigned());
        let attr = FileAttr {
            size,
            blocks: size.div_ceil(512),
            kind: if gap.symlink { FileType::Symlink } else { FileType::RegularFile },
            perm: (gap.mode & 0o7777) as u16,
            uid: gap.uid,
            gid: gap.gid,
            ..self.blank_attr()
        };
        Stat { identity: None, attr }
    }

    fn blank_attr(&self) -> FileAttr {
        FileAttr {
            ino: INodeNo(0),
            size: 0,
            blocks: 0,
            atime: self.mounted_at,
            mtime: self.mounted_at,
            ctime: self.mounted_at,
            crtime: self.mounted_at,
            kind: FileType::RegularFile,
            perm: 0,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

/// Nothing, where no file ever arrives. So git's own files need no engine.
fn synced_name(path: &Path) -> Option<RelPath> {
    RelPath::from_path(path).ok().filter(|path| refusal(path, &Default::default()).is_none())
}
