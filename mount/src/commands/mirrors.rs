//! Which mirrors a command is about, and which of them a path lies in. Everything here blocks.

mod search;

use std::{
    io,
    path::{Path, PathBuf},
};

use relayfile_state::{Code, RelPath, identity, ownership::RelayDir, report};

use crate::{
    args::Flags,
    control::Expectation,
    disk,
    exit::{Exit, Fault, Result},
    owner,
    settings::{Settings, stored},
};

pub struct Mirrors {
    /// `--local-dir` as it was spelled.
    top: PathBuf,
    real_top: PathBuf,
    /// What a relative path is relative to: the current directory if that is inside, and otherwise the top.
    base: PathBuf,
    /// Never empty.
    pub all: Vec<Target>,
}

/// One mirror that a command is about.
#[derive(Clone)]
pub struct Target {
    pub dir: PathBuf,
    pub settings: Result<Settings>,
    pub expects: Option<Expectation>,
}

impl Mirrors {
    /// Only mirrors that exist: a mistyped directory must not become an empty one that flushes well.
    /// Where there is none, the fault's code is `absent`.
    pub fn find(flags: &Flags, described: bool, absent: Exit) -> Result<Self> {
        let here = disk::absolute(".".as_ref());
        let top = match &flags.place.local_dir {
            Some(dir) => disk::absolute(dir)?,
            None => search::enclosing(&here.clone()?)?,
        };
        let real_top = disk::real(&top);
        let no_mirror = |why: &str| Fault {
            exit: absent,
            code: Code::NoMirror,
            message: format!("{} is not a mirror: {why}; check --local-dir", top.display()),
        };
        let all: Vec<_> = if described {
            Settings::from_flags(flags)?.into_iter().map(Target::described).collect()
        } else {
            let dirs = search::at_or_below(&real_top)
                .ok_or_else(|| no_mirror("it is too large to be the parent of scoped roots"))?;
            dirs.into_iter().map(|dir| Target::stored(dir, flags)).collect()
        };
        if all.is_empty() || !all.iter().all(|target| search::has_relay_dir(&target.dir)) {
            return Err(no_mirror("it has no .relay/state.json"));
        }
        let base = here
            .ok()
            .filter(|here| here.starts_with(&real_top))
            .unwrap_or_else(|| real_top.clone());
        Ok(Self { top, real_top, base, all })
    }

    /// The mirrors that `paths` reach, each with its share of them. With no paths, every mirror with none.
    pub fn select(self, paths: &[PathBuf]) -> Result<Vec<(Target, Vec<PathBuf>)>> {
        let mut shares = vec![Vec::new(); self.all.len()];
        for path in paths {
            for (index, tail) in self.locate(path)? {
                shares[index].push(tail);
            }
        }
        Ok(self
            .all
            .into_iter()
            .zip(shares)
            .filter(|(_, share)| paths.is_empty() || !share.is_empty())
            .collect())
    }

    /// The place in `all` of each mirror that `path` reaches, with the path inside that mirror.
    /// A path is local if it can be, and otherwise remote.
    fn locate(&self, path: &Path) -> Result<Vec<(usize, PathBuf)>> {
        let absolute = disk::absolute(&self.base.join(path))?;
        let mut found = self.tails(|target| self.local_tail(target, &absolute));
        if found.is_empty() && path.is_absolute() {
            found = self.tails(|target| target.remote_tail(&absolute));
        }
        if found.is_empty() {
            let (path, top) = (path.display(), self.top.display());
            return Err(Fault::usage(format!("{path} is outside the mirror {top}")));
        }
        Ok(found)
    }

    fn tails(&self, tail: impl Fn(&Target) -> Option<PathBuf>) -> Vec<(usize, PathBuf)> {
        let all = self.all.iter().enumerate();
        all.filter_map(|(index, target)| Some((index, tail(target)?))).collect()
    }

    /// A directory between the top and a scoped root stands for the whole of that root.
    fn local_tail(&self, target: &Target, path: &Path) -> Option<PathBuf> {
        let real =
            path.strip_prefix(&self.top).map_or(path.into(), |tail| self.real_top.join(tail));
        if let Ok(tail) = real.strip_prefix(&target.dir) {
            return Some(tail.to_owned());
        }
        (real.starts_with(&self.real_top) && target.dir.starts_with(&real)).then(PathBuf::new)
    }
}

impl Target {
    pub fn described(settings: Settings) -> Self {
        Self {
            dir: settings.dir.clone(),
            expects: Some(Expectation::of(&settings)),
            settings: Ok(settings),
        }
    }

    /// A mirror that upstream made has no stored settings, but the environment may describe it.
    fn stored(dir: PathBuf, flags: &Flags) -> Self {
        let from_environment =
            || Settings::from_flags(flags).ok()?.into_iter().find(|root| root.dir == dir);
        let settings = stored::load(&dir, flags).or_else(|fault| {
            from_environment()
                .filter(|_| !search::has_in_relay(&dir, identity::FILE_NAME))
                .ok_or(fault)
        });
        Self { dir, settings, expects: None }
    }

    fn remote_tail(&self, remote_path: &Path) -> Option<PathBuf> {
        let root = stored::identity(&self.dir).ok()?.remote_root;
        root.strip(remote_path.to_str()?).map(PathBuf::from)
    }

    /// For the commands that do work: a dead mount hides the identity, and with it the stored settings.
    pub fn uncovered(self, flags: &Flags) -> Self {
        let live = owner::is_mounted(&self.dir).unwrap_or(true);
        if self.settings.is_ok() || live { self } else { Self::stored(self.dir, flags) }
    }
}

/// The bytes of a mirror's `state.json`, or why there are none.
pub fn read_state(dir: &Path) -> Result<Vec<u8>> {
    let read = RelayDir::of(dir).and_then(|relay| relay.read(report::FILE_NAME));
    read.and_then(|bytes| bytes.ok_or(io::ErrorKind::NotFound.into())).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::NotConnected => "its FUSE daemon died, so start it again",
            io::ErrorKind::PermissionDenied => {
                "a FUSE mount is open to other users only with --allow-other"
            }
            _ => "check that the mount has started",
        };
        Fault::failed(format!("cannot read {}/.relay/state.json: {error}; {remedy}", dir.display()))
            .because(Code::NoMirror)
    })
}

pub fn rel_paths(tails: &[PathBuf]) -> Result<Vec<RelPath>> {
    tails.iter().map(|tail| rel_path(tail)).collect()
}

pub fn rel_path(tail: &Path) -> Result<RelPath> {
    RelPath::from_path(tail)
        .map_err(|why| Fault::usage(format!("{} is never synced: {why}", tail.display())))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use relayfile_state::RELAY_DIR;

    use super::*;
    use crate::args::tests::parse_line;

    fn mirror(dir: PathBuf, root: &str) {
        fs::create_dir_all(dir.join(RELAY_DIR)).unwrap();
        fs::write(dir.join(".relay/state.json"), format!(r#"{{"remoteRoot":"{root}"}}"#)).unwrap();
    }

    fn select(top: &Path, paths: &[&str]) -> Result<Vec<String>> {
        let flags = parse_line(&format!("--local-dir {}", top.display()), &[]).unwrap().flags;
        let selected = Mirrors::find(&flags, false, Exit::Failed)?
            .select(&paths.iter().map(Into::into).collect::<Vec<_>>())?;
        let name = |dir: &Path| dir.strip_prefix(disk::real(top)).unwrap().display().to_string();
        Ok(selected
            .iter()
            .map(|(target, share)| format!("{} {share:?}", name(&target.dir)))
            .collect())
    }

    #[test]
    fn a_parent_stands_for_its_scoped_roots_and_not_for_copies_of_other_mirrors() {
        let top = tempfile::tempdir().unwrap();
        mirror(top.path().join("a/b"), "/a/b");
        mirror(top.path().join("backup"), "/a/b");
        fs::create_dir_all(top.path().join("starting/.relay")).unwrap();
        assert_eq!(select(top.path(), &[]).unwrap(), ["a/b []", "starting []"]);
        assert_eq!(select(top.path(), &["a/b/c/../d", "a"]).unwrap(), [r#"a/b ["d", ""]"#]);
        assert_eq!(select(top.path(), &["../elsewhere"]).unwrap_err().exit, Exit::Usage);
    }

    #[test]
    fn a_large_directory_may_be_a_mirror_that_has_yet_to_start() {
        let top = tempfile::tempdir().unwrap();
        for name in 0..=search::MAX_DIRECTORIES {
            fs::create_dir(top.path().join(name.to_string())).unwrap();
        }
        let flags =
            parse_line(&format!("--local-dir {}", top.path().display()), &[]).unwrap().flags;
        let fault = Mirrors::find(&flags, false, Exit::Unfinished).err().unwrap();
        assert!(fault.exit == Exit::Unfinished && fault.message.contains("too large"), "{fault}");
    }

    #[test]
    fn a_directory_that_is_no_mirror_is_an_error() {
        let top = tempfile::tempdir().unwrap();
        assert!(
            select(&top.path().join("typo"), &[]).unwrap_err().message.contains("is not a mirror")
        );
    }
}
