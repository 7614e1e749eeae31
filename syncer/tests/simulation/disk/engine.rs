//! The same tree as the engine sees it: calls that can fail, a process that can die between any two
//! of them, and a user who may save in the instant before one.

use std::{
    cell::{RefCell, RefMut},
    io::{self, ErrorKind},
    rc::Rc,
};

use relayfile_state::{
    RelPath,
    row::{Content, Kind, Stamp},
};
use relayfile_syncer::engine::local::Semblance;
use relayfile_syncer::{
    engine::custody::Unlink,
    local::{Database, Disk, Entries, GitReading, NewFile, NewMode, Node, Reading, Witness},
    remote::Body,
};

use super::{Files, Inode, News};
use crate::{
    paths::{is_private, parent},
    setup::{Given, Safeguard, Setup},
    text::{LineId, Text},
    trace::Edit,
};

/// More than any honest turn makes.
const MAX_CALLS: u32 = 5000;

#[derive(Default)]
pub struct Faults {
    /// How many more writes the process lives for.
    pub life: Option<u32>,
    /// How many more calls succeed, and how many then fail.
    pub failing: (u32, u32),
    pub full: bool,
    /// After how many more writes it fills up.
    pub full_after: Option<u32>,
    /// How many more notes are lost.
    pub lost_notes: u32,
    /// Once they are, even a disk that is unsure of writers can rule one out.
    pub are_over: bool,
    /// A line that the user saves just before the engine next changes a path.
    pub racing: Option<LineId>,
}

impl Faults {
    /// Spends one write of the process's life, and says whether it was still alive for it.
    pub fn lives_on(&mut self) -> bool {
        let alive = !self.has_died();
        self.full |= self.full_after == Some(0);
        self.full_after = self.full_after.and_then(|left| left.checked_sub(1));
        self.life = self.life.map(|left| left.saturating_sub(1));
        alive
    }

    pub fn has_died(&self) -> bool {
        self.life == Some(0)
    }
}

pub struct MemoryDisk {
    pub files: Rc<RefCell<Files>>,
    pub setup: Setup,
    pub has_watcher: bool,
}

impl MemoryDisk {
    fn to_read(&self) -> io::Result<RefMut<'_, Files>> {
        let mut files = self.files.borrow_mut();
        files.calls += 1;
        assert!(files.calls < MAX_CALLS, "the engine's turn does not end");
        match &mut files.faults.failing {
            (_, 0) => {}
            (0, failures) => {
                *failures -= 1;
                files.news.push(News::Failed);
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            (successes, _) => *successes -= 1,
        }
        Ok(files)
    }

    fn to_change(&self) -> io::Result<RefMut<'_, Files>> {
        let mut files = self.to_read()?;
        if files.faults.lives_on() { Ok(files) } else { Err(io::Error::other("it has died")) }
    }

    fn to_fill(&self) -> io::Result<RefMut<'_, Files>> {
        let files = self.to_change()?;
        if files.faults.full { Err(io::Error::from_raw_os_error(libc::ENOSPC)) } else { Ok(files) }
    }
}

impl Files {
    /// Fails as the kernel does when a file or a symlink stands where a directory should.
    fn reach(&self, path: &str) -> io::Result<()> {
        let errno = |above: &Text| if above.is_link() { libc::ELOOP } else { libc::ENOTDIR };
        self.file_above(path)
            .map_or(Ok(()), |above| Err(io::Error::from_raw_os_error(errno(above))))
    }

    fn make_way(&mut self, path: &str) -> io::Result<()> {
        self.reach(path)?;
        self.make_dirs(parent(path), None);
        if self.node(path) == Node::Absent { Ok(()) } else { Err(ErrorKind::AlreadyExists.into()) }
    }

    fn let_user_race(&mut self, path: &str) {
        let is_writable = matches!(self.node(path), Node::File(_) | Node::Absent)
            && self.node(parent(path)) == Node::Dir
            && !is_private(path)
            && !path.starts_with('.');
        if let Some(line) = self.faults.racing.take_if(|_| is_writable) {
            self.write(path, Text::edited(self.text(path), Edit::Append, line));
            self.news.push(News::Raced(path.into(), line));
        }
    }

    fn displace(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.reach(from)?;
        self.inode(from).ok_or(ErrorKind::NotFound)?;
        self.make_way(to)?;
        self.let_user_race(from);
        self.rename(from, to);
        self.news.push(News::Placed(from.into(), None));
        self.news.push(News::Placed(to.into(), self.text(to).cloned()));
        Ok(())
    }

    fn install(&mut self, path: &str, file: &NewFile<'_>) -> Option<Stamp> {
        let text = Text::new(file.bytes, file.symlink);
        self.replace(path, text.clone());
        if file.mode.durable {
            self.flush(path);
        }
        self.news.push(News::Placed(path.into(), Some(text)));
        self.stamp(path)
    }

    fn stamp(&self, path: &str) -> Option<Stamp> {
        let (Node::File(stamp) | Node::Symlink(stamp)) = self.node(path) else { return None };
        Some(stamp)
    }

    /// The names in a directory.
    pub fn children<'a>(&'a self, dir: &'a str) -> impl Iterator<Item = &'a str> {
        self.entries(dir).map(|(path, _)| path).filter(move |path| parent(path) == dir)
    }
}

impl Disk for MemoryDisk {
    fn stat(&mut self, path: &str) -> io::Result<Node> {
        Ok(self.to_read()?.node(path))
    }

    fn list(&mut self, dir: &str) -> io::Result<Entries> {
        let files = self.to_read()?;
        let entry =
            |path: &str| (path[dir.len()..].trim_start_matches('/').into(), files.node(path));
        Ok(files.children(dir).map(entry).collect())
    }

    fn watch_and_list(&mut self, dirs: &[RelPath]) -> Vec<io::Result<Entries>> {
        let watch_and_list = |dir: &str| {
            let entries = self.list(dir)?;
            let mut files = self.files.borrow_mut();
            if self.has_watcher && files.node(dir) == Node::Dir {
                let inode = files.inode(dir);
                files.watches.insert(inode, dir.into());
            }
            Ok(entries)
        };
        dirs.iter().map(RelPath::as_str).map(watch_and_list).collect()
    }

    fn read(&mut self, path: &str) -> io::Result<Reading> {
        let files = self.to_read()?;
        files.reach(path)?;
        let text = files.text(path).ok_or(ErrorKind::NotFound)?;
        let (kind, mode) =
            if text.is_link() { (Kind::Symlink, 0o777) } else { (Kind::File, 0o644) };
        let (content, body) = (Content { hash: text.hash(), kind }, text.bytes().clone());
        Ok(Reading { content, stamp: files.stamp(path), mode, body: Body::Bytes(body) })
    }

    fn read_git(&mut self, _: &std::path::Path, _: &RelPath, _: &[Witness]) -> Option<GitReading> {
        None
    }

    fn unmodified_in_git(
        &mut self,
        _: &std::path::Path,
        _: &mut dyn FnMut(&[RelPath]) -> std::collections::BTreeSet<RelPath>,
    ) -> Vec<RelPath> {
        Vec::new()
    }

    fn database(&mut self, _: &str) -> Database {
        Database::None
    }

    fn last_byte(&mut self, body: &Body) -> Option<u8> {
        body.held()?.last().copied()
    }

    fn write_ahead(&mut self, _: &[(&str, NewFile<'_>)]) {}

    fn seclude(&mut self, _: &str, _: &RelPath) -> io::Result<()> {
        Ok(())
    }

    fn end_seclusion(&mut self, _: &RelPath, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn has_writer(&mut self, path: &str) -> Option<bool> {
        let files = self.files.borrow();
        let open =
            files.writer.as_ref().is_some_and(|(inode, _)| files.inode(path) == Some(*inode));
        let is_hidden = self.setup.is(Given::HiddenWriters);
        let is_seen = open && self.setup.keeps(Safeguard::Leases) && !is_hidden;
        let is_unsure = is_hidden || self.setup.is(Given::UnsureOfWriters);
        (is_seen || files.faults.are_over || !is_unsure).then_some(is_seen)
    }

    fn create(&mut self, path: &str, file: &NewFile<'_>) -> io::Result<Option<Stamp>> {
        let mut files = self.to_fill()?;
        if files.node(path) == Node::Absent {
            files.let_user_race(path);
        }
        if self.setup.keeps(Safeguard::NoReplace) || files.text(path).is_none() {
            files.make_way(path)?;
        }
        Ok(files.install(path, file).filter(|_| !self.setup.is(Given::CoarseTimes)))
    }

    fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>> {
        let mut files = self.to_fill()?;
        let has_gap = self.setup.is(Given::NoExchange);
        // The line's number says whether a racing save comes before the first rename, or after it.
        let late = files.faults.racing.take_if(|line| has_gap && *line % 2 == 0);
        let moved = files.displace(path, displaced);
        files.faults.racing = files.faults.racing.or(late);
        moved?;
        if !self.setup.keeps(Safeguard::Exchange) {
            files.remove(displaced);
        }
        if has_gap && !files.faults.lives_on() {
            return Err(io::Error::other("it has died"));
        }
        if late.is_some() {
            files.let_user_race(path);
            files.make_way(path)?;
        }
        Ok(files.install(path, file).filter(|_| !self.setup.is(Given::CoarseTimes)))
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.to_change()?.displace(from, to)
    }

    fn unlink(&mut self, file: Unlink<'_>) -> io::Result<()> {
        let (mut files, path) = (self.to_change()?, file.path());
        files.text(path).ok_or(ErrorKind::NotFound)?;
        files.remove(path);
        files.news.push(News::Placed(path.into(), None));
        Ok(())
    }

    fn make_dir(&mut self, path: &str) -> io::Result<()> {
        let made = self.to_fill()?.make_dirs(path, None);
        if made { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENOTDIR)) }
    }

    fn remove_dir_if_empty(&mut self, path: &str) -> bool {
        let Ok(mut files) = self.to_change() else { return false };
        let is_empty = files.children(path).next().is_none();
        let Some(&Inode::Dir { by_user }) =
            files.inode(path).filter(|_| is_empty).map(|inode| &files.inodes[inode])
        else {
            return false;
        };
        let is_in_use = files.working_dir == files.inode(path);
        let (is_users, made) = (is_in_use || by_user.is_some(), by_user.filter(|_| !is_in_use));
        files.remove(path);
        files.news.extend(is_users.then(|| News::RemovedUsersDir(path.into(), made)));
        true
    }

    fn flush(&mut self, path: &str) -> io::Result<()> {
        self.to_read().map(|mut files| files.flush(path))
    }

    /// Modes are not modelled.
    fn set_mode(&mut self, _path: &str, _mode: NewMode) -> io::Result<()> {
        self.to_change().map(drop)
    }

    fn attributes(&self, _mode: NewMode) -> (u32, u32, u32) {
        (0o644, 0, 0)
    }

    fn is_watched(&self) -> bool {
        self.has_watcher && !self.files.borrow().is_watcher_blind
    }

    fn recreate(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        _: &Semblance,
    ) -> io::Result<Option<Stamp>> {
        self.create(path, file)
    }

    fn mark_shared_maps(&mut self) -> bool {
        false
    }

    fn spare(&mut self, _copy: &str) -> io::Result<()> {
        Ok(())
    }

    fn recall_spares(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn is_in_use(&mut self, dir: &str) -> bool {
        let files = self.files.borrow();
        files.working_dir.is_some() && files.working_dir == files.inode(dir)
    }
}
