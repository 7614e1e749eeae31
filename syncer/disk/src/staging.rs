//! How files enter the mirror: written whole under `.relay/tmp`, given their mode and owner, and
//! then moved into place without overwriting anything.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    sys::stat::{Mode, fchmod},
};
use relayfile_engine::config::Permissions;
use relayfile_engine::local::Semblance;
use relayfile_state::{RELAY_DIR, row::Stamp};

use super::{
    Abilities, NewFile, NewMode, Root, TEMPORARY_DIR,
    access::{Access, Policy},
    directory::{flush, has_coarse_times, stamp},
    linux::flush_file_system,
    moves::{Moves, Place, look, open, remove, split},
};

/// Up to here, files are flushed one by one, which spares the agent's other writes.
pub const MAX_SINGLE_FLUSHES: usize = 16;
/// Starts the name of each staged file, and of what belongs to it.
const STAGED: &str = "incoming";
/// Starts those of this process. Any others are what a crash left behind.
static OURS: LazyLock<String> = LazyLock::new(|| format!("{STAGED}-{:x}-", fastrand::u64(..)));

pub struct Staging {
    root: Root,
    policy: Policy,
    /// It stages one file at a time, under a name that no other `Staging` has.
    staged: String,
    /// By path, the files that are staged and flushed already: each one's name, access and stamp.
    ahead: HashMap<String, (String, Access, Stamp)>,
    /// Not known yet, if the disk was full at the start.
    abilities: Option<Abilities>,
}

impl Staging {
    /// Fails if no file could ever arrive.
    pub fn new(root: Root, permissions: Permissions) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let staged = format!("{}{}", *OURS, COUNT.fetch_add(1, Ordering::Relaxed));
        let policy = Policy::new(&root, permissions)?;
        let mut staging = Self { root, policy, staged, ahead: HashMap::new(), abilities: None };
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        match staging.abilities() {
            Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {
                Err(error)
            }
            // The first placement meets any other error again, and reports it.
            _ => Ok(staging),
        }
    }

    pub fn abilities(&mut self) -> io::Result<Abilities> {
        self.abilities.map_or_else(|| Ok(self.moves()?.abilities), Ok)
    }

    pub fn attributes(&self, mode: NewMode) -> (u32, u32, u32) {
        self.policy.attributes(mode)
    }

    pub fn create(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        look: Option<&Semblance>,
    ) -> io::Result<Option<Stamp>> {
        let to = Place { dir: self.make_dirs(split(path).0)?, path };
        let mut access = self.policy.for_new_file(&to.dir, file.mode)?;
        look.into_iter().for_each(|look| access.resemble(look));
        self.with_staged(file, &access, &to, |moves, staged| moves.create(staged, &to))
    }

    pub fn exchange(
        &mut self,
        path: &str,
        file: &NewFile<'_>,
        displaced: &str,
    ) -> io::Result<Option<Stamp>> {
        let to = self.place(path)?;
        let access = self.access_in_place_of(&to, file)?;
        let displaced = split(displaced).1;
        self.with_staged(file, &access, &to, |moves, staged| moves.exchange(staged, &to, displaced))
    }

    fn access_in_place_of(&self, to: &Place<'_>, file: &NewFile<'_>) -> io::Result<Access> {
        let mut access = match open(to.at(), OFlag::O_RDONLY) {
            // A symlink has nothing to pass on.
            Err(Errno::ELOOP) => self.policy.for_new_file(&to.dir, file.mode)?,
            old => Access::of(old?)?,
        };
        if file.mode.bits.is_some() {
            access.mode = self.attributes(file.mode).0;
        }
        Ok(access)
    }

    /// A file that fails here, or whose flush does, is written anew when its turn comes.
    pub fn write_ahead(&mut self, files: &[(&str, NewFile<'_>)]) {
        self.drop_ahead();
        if files.len() <= MAX_SINGLE_FLUSHES {
            return;
        }
        // A descriptor of its own, since each hears of a failed write only once.
        let Ok(temporary) = self.root.open_to_read(TEMPORARY_DIR.as_ref()) else { return };
        for (number, (path, file)) in files.iter().enumerate().filter(|it| !it.1.1.symlink) {
            let name = format!("{}-{number}", self.staged);
            let write = |access: Access| {
                Ok((access.fill(access.create((&temporary, &name))?, file.bytes)?, access))
            };
            match self.likely_access(path, file).and_then(write) {
                Ok((stamp, access)) => {
                    drop(self.ahead.insert((*path).into(), (name, access, stamp)))
                }
                Err(_) => drop(remove((&temporary, &name))),
            }
        }
        if flush_file_system(&temporary).is_err() {
            self.drop_ahead();
        }
    }

    fn drop_ahead(&mut self) {
        for (_, (name, ..)) in self.ahead.drain() {
            // The next start removes it otherwise.
            self.root.dir(TEMPORARY_DIR.as_ref()).and_then(|dir| remove((&dir, &name))).ok();
        }
    }

    /// It makes no directory, since the file may never be placed.
    fn likely_access(&self, path: &str, file: &NewFile<'_>) -> io::Result<Access> {
        match self.place(path) {
            Ok(to) if look(to.at())?.is_some() => self.access_in_place_of(&to, file),
            Ok(to) => self.policy.for_new_file(&to.dir, file.mode),
            Err(Errno::ENOENT) if let Some((above, _)) = path.rsplit_once('/') => {
                self.likely_access(above, file)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// `is_free` says whether `from` is known to have no writer.
    pub fn rename(
        &mut self,
        from: &str,
        to: &str,
        is_free: impl FnOnce() -> bool,
    ) -> io::Result<()> {
        let (moves, from) = (self.moves()?, self.place(from)?);
        moves.rename(&from, &Place { dir: self.make_dirs(split(to).0)?, path: to }, is_free)
    }

    pub fn make_dirs(&self, path: &str) -> io::Result<OwnedFd> {
        self.policy.make_dirs(&self.root, path.as_ref())
    }

    fn place<'a>(&self, path: &'a str) -> nix::Result<Place<'a>> {
        Ok(Place { dir: self.root.dir(split(path).0.as_ref())?, path })
    }

    /// Stages `file`, and has `install` move it to its place.
    fn with_staged(
        &mut self,
        file: &NewFile<'_>,
        access: &Access,
        to: &Place<'_>,
        install: impl FnOnce(&Moves, &str) -> io::Result<()>,
    ) -> io::Result<Option<Stamp>> {
        let moves = self.moves()?;
        let is_usable = self.ahead.get(to.path).is_some_and(|(_, had, _)| had == access);
        let ahead = is_usable.then(|| self.ahead.remove(to.path)).flatten();
        let staged = (&moves.temporary, ahead.as_ref().map_or(&self.staged, |it| &it.0).as_str());
        let stage = || match &ahead {
            Some((.., stamp)) => Ok(*stamp),
            None if file.symlink => access.link(staged, OsStr::from_bytes(file.bytes).as_ref()),
            None => {
                let stamp = access.fill(access.create(staged)?, file.bytes)?;
                if file.mode.durable {
                    flush(&open(staged, OFlag::O_RDONLY)?.into())?;
                }
                Ok(stamp)
            }
        };
        let installed = stage().and_then(|before| install(&moves, staged.1).map(|()| before));
        let before =
            installed.or_else(|error| remove(staged).map_err(Into::into).and(Err(error)))?;
        // The move changed only the ctime, unless somebody has written already.
        let after = look(to.at()).ok().flatten().map(|found| stamp(&found));
        Ok(after.filter(|after| {
            Stamp { ctime: before.ctime, ..*after } == before && !has_coarse_times(after)
        }))
    }

    /// The temporary directory is opened each time, since anybody may remove or move it.
    fn moves(&mut self) -> io::Result<Moves> {
        let temporary = match self.root.dir(TEMPORARY_DIR.as_ref()) {
            Err(Errno::ENOENT) => self.make_temporary()?,
            opened => opened?,
        };
        if let Some(abilities) = self.abilities {
            return Ok(Moves { temporary, abilities });
        }
        let access = self.policy.for_new_file(&temporary, NewMode::default())?;
        let abilities = Abilities::probe(&temporary, &self.staged, &access)?;
        let moves = Moves { temporary, abilities };
        self.clear_leftovers(&moves)?;
        self.abilities = Some(abilities);
        Ok(moves)
    }

    fn make_temporary(&self) -> io::Result<OwnedFd> {
        // `.relay/` stays ours, and whatever the umask every user of the mirror may read in it.
        let public = Mode::from_bits_truncate(0o755);
        self.root.make_dirs_with(RELAY_DIR.as_ref(), public, &|made| {
            fchmod(self.root.open_to_read(made)?, public)
        })?;
        self.make_dirs(TEMPORARY_DIR)
    }

    fn clear_leftovers(&self, moves: &Moves) -> io::Result<()> {
        let mut names = self.root.names(TEMPORARY_DIR.as_ref())?;
        // A staged file comes before its plan.
        names.sort();
        for name in names.iter().filter_map(|name| name.to_str()) {
            if name.starts_with(STAGED) && !name.starts_with(&*OURS) {
                moves.finish(&self.root, name)?;
                self.root.remove_all(format!("{TEMPORARY_DIR}/{name}").as_ref())?;
            }
        }
        Ok(())
    }
}
