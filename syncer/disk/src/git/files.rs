//! Reaching git's files by their paths, and noting how each looked.
//!
//! They may lie in the mirror or outside it, behind any symlinks. Whatever leads into the mirror goes
//! on through its [`Root`], since under FUSE its path would lead back to this process.

use std::{
    ffi::OsString,
    fmt::Display,
    fs::{self, File},
    io::{self, Read},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, open, readlink, readlinkat},
    sys::stat::{Mode, fstat},
};

use crate::{
    Node, Root, Witness,
    directory::{coarse_now, is_racy, node},
};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

pub(super) struct Files<'a> {
    root: &'a Root,
    /// Without symlinks.
    mirror: PathBuf,
    witnesses: Vec<Witness>,
    /// Whether every file will look otherwise if it changes, and every failure will last until then.
    are_steady: bool,
}

impl<'a> Files<'a> {
    pub fn new(root: &'a Root, mirror: &Path) -> Self {
        let mirror = fs::canonicalize(mirror).unwrap_or_else(|_| mirror.to_owned());
        Self { root, mirror, witnesses: Vec::new(), are_steady: true }
    }

    pub fn mirror(&self) -> &Path {
        &self.mirror
    }

    pub fn are_as(&self, known: &[Witness]) -> bool {
        known.iter().all(|(path, was)| self.find(path).is_ok_and(|(_, node)| node == *was))
    }

    pub fn into_witnesses(self) -> Vec<Witness> {
        if self.are_steady { self.witnesses } else { Vec::new() }
    }

    pub fn look(&mut self, path: &Path) -> Result<Node, String> {
        self.note(path).map(|(_, node)| node)
    }

    /// Nothing, if it is not there.
    pub fn read(&mut self, path: &Path, limit: usize) -> Result<Option<Vec<u8>>, String> {
        let too_long = format!("it is over {} MiB", limit >> 20);
        let real = match self.note(path)? {
            (_, Node::File(stamp)) if stamp.size > limit as u64 => Err(self.fault(path, too_long)),
            (real, Node::File(_)) => Ok(real),
            // People set a file to this so as to have none.
            (real, Node::Special) if real != Path::new("/dev/null") => {
                Err(self.fault(path, "it is not a regular file"))
            }
            _ => return Ok(None),
        }?;
        let mut bytes = Vec::new();
        let opened = self.open(&real, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY);
        let read = |file| File::from(file).take(limit as u64).read_to_end(&mut bytes);
        match opened.map_err(io::Error::from).and_then(read) {
            Ok(_) => Ok(Some(bytes)),
            Err(error) => Err(self.fail(path, error)),
        }
    }

    pub fn show(&self, path: &Path) -> String {
        path.strip_prefix(&self.mirror).unwrap_or(path).display().to_string()
    }

    pub fn fault(&self, path: &Path, why: impl Display) -> String {
        format!("{} cannot be read: {why}; mend it, or pass --gitignore=false", self.show(path))
    }

    /// The path without symlinks, as far as it exists.
    pub fn real(&self, path: &Path) -> PathBuf {
        self.find(path).map_or_else(|_| path.to_owned(), |(real, _)| real)
    }

    fn fail(&mut self, path: &Path, error: impl Display) -> String {
        self.are_steady = false;
        self.fault(path, error)
    }

    fn note(&mut self, path: &Path) -> Result<(PathBuf, Node), String> {
        let found = coarse_now().and_then(|now| Ok((now, self.find(path)?)));
        let (now, (real, node)) = found.map_err(|error| self.fail(path, io::Error::from(error)))?;
        self.are_steady &= !matches!(node, Node::File(stamp) if is_racy(&stamp, now));
        self.witnesses.push((path.to_owned(), node));
        Ok((real, node))
    }

    /// Follows the symlinks in an absolute path, one name at a time.
    fn find(&self, path: &Path) -> nix::Result<(PathBuf, Node)> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut real, mut names, mut links) = (PathBuf::new(), reversed(path), 0);
        while let Some(name) = names.pop() {
            if name == ".." {
                real.pop();
                continue;
            }
            real.push(name);
            match self.read_link(&real) {
                Ok(None) => {}
                Ok(Some(_)) if links == MAX_LINKS => return Err(Errno::ELOOP),
                Ok(Some(target)) => {
                    real.pop();
                    names.extend(reversed(target.as_ref()));
                    links += 1;
                }
                // git too does without the files in a home that belongs to another user.
                Err(Errno::EACCES) if !real.starts_with(&self.mirror) => {
                    return Ok((path.to_owned(), Node::Absent));
                }
                Err(Errno::ENOENT | Errno::ENOTDIR) => return Ok((path.to_owned(), Node::Absent)),
                Err(error) => return Err(error),
            }
        }
        let found = node(&fstat(self.open(&real, OFlag::O_PATH)?)?);
        Ok((real, found))
    }

    /// Nothing, for what is no symlink.
    fn read_link(&self, real: &Path) -> nix::Result<Option<OsString>> {
        if !real.starts_with(&self.mirror) {
            return match readlink(real) {
                Err(Errno::EINVAL) => Ok(None),
                target => target.map(Some),
            };
        }
        let entry = self.open(real, OFlag::O_PATH)?;
        let is_link = matches!(node(&fstat(&entry)?), Node::Symlink(_));
        is_link.then(|| readlinkat(&entry, "")).transpose()
    }

    fn open(&self, real: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
        match real.strip_prefix(&self.mirror) {
            Ok(inside) => self.root.open(inside, flags, Mode::empty()),
            Err(_) => open(real, flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty()),
        }
    }
}
