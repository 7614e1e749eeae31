//! What the engine needs from a directory.
//!
//! These are primitives with no policy, so that a simulated disk puts all of the engine's safety
//! rules under test. None follows a symlink, and none overwrites anything. Paths are relative to the
//! mirror and may lie in `.relay/`.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use relayfile_state::{
    RelPath,
    coverage::Look,
    row::{Content, Stamp},
};

use crate::{custody::Unlink, policy::Repository, remote::Body};

/// Holds files on their way in, and files that were just displaced.
pub const TEMPORARY_DIR: &str = ".relay/tmp";

/// The error number for a symlink on the way to a path, which has no `io::ErrorKind`.
pub const SYMLINK_IN_THE_WAY: i32 = 40;

pub type Entries = Vec<(OsString, Node)>;

pub trait Disk {
    fn stat(&mut self, path: &str) -> io::Result<Node>;

    /// A directory's entries; none, if it is not there.
    fn list(&mut self, dir: &str) -> io::Result<Entries>;

    /// Lists each directory, having first asked for hints about it, so that no change falls between the two.
    fn watch_and_list(&mut self, dirs: &[RelPath]) -> Vec<io::Result<Entries>>;

    /// Reads a file, or a symlink's target. Anything else is `NotFound`.
    fn read(&mut self, path: &str) -> io::Result<Reading>;

    /// What git knows of the work tree that begins at `dir`, or that the top of the `mirror` lies in.
    /// Nothing, if the files that said so last time are still as `known`.
    fn read_git(&mut self, mirror: &Path, dir: &RelPath, known: &[Witness]) -> Option<GitReading>;

    /// The files that git tracks in the mirror, that `pick` chooses from all of those, and that have the
    /// bytes which git's index has for them. None, if that cannot be told.
    fn unmodified_in_git(
        &mut self,
        mirror: &Path,
        pick: &mut dyn FnMut(&[RelPath]) -> BTreeSet<RelPath>,
    ) -> Vec<RelPath>;

    fn database(&mut self, path: &str) -> Database;

    /// Of a body that [`Self::read`] has left on disk.
    fn last_byte(&mut self, body: &Body) -> Option<u8>;

    /// Writes these durable files with one flush for all. The next `create` or `exchange`
    /// of each must have the same bytes. What the call before has left unused is dropped.
    fn write_ahead(&mut self, files: &[(&str, NewFile<'_>)]);

    /// Closes `file` to those whom the directories above `path` keep out.
    fn seclude(&mut self, file: &str, path: &RelPath) -> io::Result<()>;

    /// Undoes that for a copy that is back at `path`: those users get the rights that they have to `model`.
    fn end_seclusion(&mut self, path: &RelPath, model: &str) -> io::Result<()>;

    /// Whether some process has the file open for writing, where the system can tell.
    fn has_writer(&mut self, path: &str) -> Option<bool>;

    /// Makes a whole file appear, with its directories, or fails with `AlreadyExists`.
    /// The stamp is missing if somebody has written to it already.
    fn create(&mut self, path: &str, file: &NewFile<'_>) -> io::Result<Option<Stamp>>;

    /// Like `create`, for a lazy file, which is to look as it did before it was on disk.
    fn recreate(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        look: &Semblance,
    ) -> io::Result<Option<Stamp>>;

    /// Like `create`, but moves what is at `path` to `displaced`, and the new file takes its owner
    /// and access. Where that takes two steps, a save can take the name in between: the call then
    /// fails with `AlreadyExists`, and the old file stays displaced.
    fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>>;

    /// Creates the directories that `to` needs, and fails with `AlreadyExists` if it is taken.
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;

    fn unlink(&mut self, file: Unlink<'_>) -> io::Result<()>;

    fn make_dir(&mut self, path: &str) -> io::Result<()>;

    /// Whether it was empty, and is now gone.
    fn remove_dir_if_empty(&mut self, path: &str) -> bool;

    fn set_mode(&mut self, path: &str, mode: NewMode) -> io::Result<()>;

    /// The mode, user and group that a created file would get.
    fn attributes(&self, mode: NewMode) -> (u32, u32, u32);

    /// Whether every directory that was listed gives hints.
    fn is_watched(&self) -> bool;

    /// Returns whether a store to a shared map may leave a file's stamp as it was. If so, the next scan
    /// finds the files changed that are mapped now.
    fn mark_shared_maps(&mut self) -> bool;

    /// Has the file's bytes outlast a power cut.
    fn flush(&mut self, path: &str) -> io::Result<()>;

    /// Gives a conflict copy a second name, which `git clean` leaves alone.
    fn spare(&mut self, copy: &str) -> io::Result<()>;

    /// Puts back the spared copies that went with the rest of `.relay/`, and lets go of those that
    /// were removed by themselves.
    fn recall_spares(&mut self) -> io::Result<()>;

    /// Whether some process has this directory as its working directory.
    fn is_in_use(&mut self, dir: &str) -> bool;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Node {
    Absent,
    /// Absent, because a file or a symlink stands where one of its directories would.
    UnderFile,
    Dir,
    File(Stamp),
    Symlink(Stamp),
    /// A FIFO, socket or device.
    Special,
}

#[derive(Debug, Clone)]
pub struct Reading {
    pub content: Content,
    /// Missing if the file could still change, or did change, without its stamp showing it.
    pub stamp: Option<Stamp>,
    pub mode: u16,
    pub body: Body,
}

/// Whether a file is an SQLite database.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Database {
    None,
    Whole,
    /// Its journal holds commits that it lacks, or undoes some of it. A read takes the two together.
    Unfinished,
}

/// How a file has looked while it was a gap.
#[derive(Debug, Clone, Copy)]
pub enum Semblance {
    /// It gets back its mode, owner and time of modification.
    Evicted(Look),
    /// It has never been here, and showed this time of modification, in nanoseconds.
    Listed(i64),
}

/// One of git's files, and how it looked when it was read.
pub type Witness = (PathBuf, Node);

#[derive(Debug)]
pub struct GitReading {
    /// Nothing, where no work tree begins. The error names the file that cannot be read.
    pub found: Result<Option<Repository>, String>,
    /// None, if it must be read again next time.
    pub witnesses: Vec<Witness>,
}

#[derive(Debug, Clone, Copy)]
pub struct NewFile<'a> {
    /// For a symlink, its target.
    pub bytes: &'a [u8],
    pub symlink: bool,
    pub mode: NewMode,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct NewMode {
    /// The service's permission bits. Without them a file keeps its mode, or gets the default.
    pub bits: Option<u16>,
    /// For a path that may not be sent: a new file gets no write bits.
    pub read_only: bool,
    /// For bytes that the service lacks: they are flushed before the file appears.
    pub durable: bool,
    /// For bits that the file has had on this disk: no mask narrows them.
    pub is_exact: bool,
}
