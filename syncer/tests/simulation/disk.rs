//! A directory in memory, with inodes, open writers, a watcher that drops events, and a user who
//! may save a file in the instant before the engine replaces it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    rc::Rc,
};

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Stamp},
};
use relayfile_syncer::{
    local::{Disk, Entries, Hint, NewFile, NewMode, Node, Reading, Touch},
    remote::Body,
};

#[derive(Default)]
pub struct Files {
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    clock: i64,
    pub hints: Vec<Hint>,
    /// The inode that the user holds open for appending.
    pub writer: Option<usize>,
    pub hides_writers: bool,
    /// A line to append just before the engine next moves a file away; and where that happened.
    pub racing_line: Option<String>,
    pub raced: Vec<(String, String)>,
    /// How many more writes the process lives for.
    pub life: Option<u32>,
}

struct Inode {
    text: String,
    changed: i64,
}

impl Files {
    pub fn text(&self, path: &str) -> Option<&str> {
        self.names.get(path).map(|inode| self.inodes[*inode].text.as_str())
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.names.iter().map(|(path, inode)| (path.as_str(), self.inodes[*inode].text.as_str()))
    }

    pub fn write(&mut self, path: &str, text: String, by_rename: bool) {
        match self.names.get(path).filter(|_| !by_rename) {
            Some(&inode) => self.set(inode, text),
            None => self.link(path, text),
        }
        self.hint(path, if by_rename { Touch::RenamedIn } else { Touch::Closed });
    }

    pub fn open(&mut self, path: &str) {
        self.writer = self.names.get(path).copied();
    }

    /// Returns the name that the open file has by now; nothing, if the user has unlinked it.
    pub fn append_to_open(&mut self, line: &str) -> Option<String> {
        let inode = self.writer?;
        self.set(inode, format!("{}{line}", self.inodes[inode].text));
        let path =
            self.names.iter().find(|(_, other)| **other == inode).map(|(path, _)| path.clone());
        path.iter().for_each(|path| self.hint(path, Touch::Writing));
        Some(path.unwrap_or_default())
    }

    /// A user who removes or replaces a file also closes it.
    pub fn close(&mut self, path: &str) {
        self.writer.take_if(|inode| self.names.get(path) == Some(inode));
    }

    pub fn remove(&mut self, path: &str) -> Option<usize> {
        self.hint(path, Touch::Other);
        self.names.remove(path)
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(inode) = self.remove(from) {
            self.names.insert(to.into(), inode);
            self.hint(to, Touch::RenamedIn);
        }
    }

    pub fn wipe(&mut self) {
        (self.names, self.writer) = Default::default();
    }

    /// Spends one write of the process's life, and says whether it was still alive for it.
    pub fn lives_on(&mut self) -> bool {
        let alive = self.life != Some(0);
        self.life = self.life.map(|left| left.saturating_sub(1));
        alive
    }

    fn link(&mut self, path: &str, text: String) {
        self.clock += 1;
        self.names.insert(path.into(), self.inodes.len());
        self.inodes.push(Inode { text, changed: self.clock });
    }

    fn set(&mut self, inode: usize, text: String) {
        self.clock += 1;
        self.inodes[inode] = Inode { text, changed: self.clock };
    }

    fn hint(&mut self, path: &str, touch: Touch) {
        self.hints.extend(RelPath::new(path).map(|path| Hint::File(path, touch)));
    }

    fn stamp(&self, path: &str) -> Option<Stamp> {
        let inode = *self.names.get(path)?;
        let Inode { text, changed } = &self.inodes[inode];
        Some(Stamp {
            inode: inode as u64,
            size: text.len() as u64,
            mtime: *changed,
            ctime: *changed,
        })
    }

    fn below<'a>(&'a self, dir: &str) -> impl Iterator<Item = &'a str> {
        let prefix = if dir.is_empty() { String::new() } else { format!("{dir}/") };
        self.names.range(prefix.clone()..).map_while(move |(path, _)| path.strip_prefix(&prefix))
    }

    fn node(&self, path: &str) -> Node {
        match self.stamp(path) {
            Some(stamp) => Node::File(stamp),
            None if self.below(path).next().is_some() => Node::Dir,
            None => Node::Absent,
        }
    }

    /// The engine's moves go through here: a dead process makes none, and the user may get in first.
    fn displace(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.check_new(to)?;
        let text = self.text(from).ok_or(ErrorKind::NotFound)?.to_owned();
        if let Some(line) = self.racing_line.take_if(|_| !from.starts_with(".relay/")) {
            self.write(from, text + &line, false);
            self.raced.push((from.into(), line));
        }
        self.rename(from, to);
        Ok(())
    }

    fn check_new(&mut self, path: &str) -> io::Result<()> {
        match self.lives_on() {
            false => Err(io::Error::other("the process has died")),
            true if self.node(path) != Node::Absent => Err(ErrorKind::AlreadyExists.into()),
            true => Ok(()),
        }
    }

    fn install(&mut self, path: &str, file: &NewFile<'_>) -> Option<Stamp> {
        self.write(path, String::from_utf8_lossy(file.bytes).into(), true);
        self.stamp(path)
    }
}

pub struct MemoryDisk(pub Rc<RefCell<Files>>);

impl Disk for MemoryDisk {
    fn stat(&mut self, path: &str) -> io::Result<Node> {
        Ok(self.0.borrow().node(path))
    }

    fn list(&mut self, dir: &str) -> io::Result<Entries> {
        let files = self.0.borrow();
        let names: BTreeSet<_> =
            files.below(dir).filter_map(|tail| tail.split('/').next()).collect();
        Ok(names
            .into_iter()
            .map(|name| (name.into(), files.node(format!("{dir}/{name}").trim_start_matches('/'))))
            .collect())
    }

    fn watch_and_list(&mut self, dirs: &[RelPath]) -> Vec<io::Result<Entries>> {
        dirs.iter().map(|dir| self.list(dir.as_str())).collect()
    }

    fn read(&mut self, path: &str) -> io::Result<Reading> {
        let files = self.0.borrow();
        let text = files.text(path).ok_or(ErrorKind::NotFound)?;
        let content = Content { hash: Hash::of(text), kind: Kind::File };
        Ok(Reading {
            content,
            stamp: files.stamp(path),
            mode: 0o644,
            body: Body::Bytes(text.to_owned().into()),
        })
    }

    fn has_writer(&mut self, path: &str) -> Option<bool> {
        let files = self.0.borrow();
        Some(
            !files.hides_writers
                && files.writer.is_some()
                && files.writer == files.names.get(path).copied(),
        )
    }

    fn create(&mut self, path: &str, file: &NewFile<'_>) -> io::Result<Option<Stamp>> {
        let mut files = self.0.borrow_mut();
        files.check_new(path).map(|()| files.install(path, file))
    }

    fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>> {
        let mut files = self.0.borrow_mut();
        files.displace(path, displaced).map(|()| files.install(path, file))
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.0.borrow_mut().displace(from, to)
    }

    fn remove_file(&mut self, path: &str) -> io::Result<()> {
        let mut files = self.0.borrow_mut();
        if files.lives_on() {
            files.remove(path);
        }
        Ok(())
    }

    /// Directories exist only as the parents of files.
    fn make_dir(&mut self, _path: &str) -> io::Result<()> {
        Ok(())
    }

    fn remove_dir_if_empty(&mut self, path: &str) -> bool {
        self.0.borrow().node(path) == Node::Absent
    }

    fn set_mode(&mut self, _path: &str, _mode: NewMode) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn attributes(&self, _mode: NewMode) -> (u32, u32, u32) {
        (0o644, 0, 0)
    }
}
