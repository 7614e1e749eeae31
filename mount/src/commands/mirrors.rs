//! Which mirrors a command is about, and which of them a path lies in. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use relayfile_state::{RELAY_DIR, RelPath, identity, ownership::RelayDir, report};

use crate::{
    args::Flags,
    control::Expectation,
    disk,
    exit::{Exit, Fault, Result},
    owner,
    settings::{Settings, stored},
};

/// The parent of scoped roots holds little else. Past this, `--local-dir` names the wrong place.
const MAX_DIRECTORIES_SEARCHED: usize = 10_000;

pub struct Mirrors {
    /// `--local-dir` as it was spelled.
    top: PathBuf,
    real_top: PathBuf,
    /// What a relative path is relative to: the current directory if that is inside, and otherwise the top.
    base: PathBuf,
    /// Never empty.
    pub all: Vec<Target>,
}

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
            None => enclosing(&here.clone()?)?,
        };
        let real_top = disk::real(&top);
        let all: Vec<_> = if described {
            Settings::from_flags(flags)?.into_iter().map(Target::described).collect()
        } else {
            search(&real_top)?.into_iter().map(|dir| Target::stored(dir, flags)).collect()
        };
        if all.is_empty() || !all.iter().all(|target| has(&target.dir, "")) {
            let message = format!(
                "{} is not a mirror: it has no .relay/state.json; check --local-dir",
                top.display()
            );
            return Err(Fault { exit: absent, message });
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

    /// A path is local if it can be, and otherwise remote.
    fn locate(&self, path: &Path) -> Result<Vec<(usize, PathBuf)>> {
        let spelled = disk::absolute(&self.base.join(path))?;
        let local = spelled
            .strip_prefix(&self.top)
            .map_or(spelled.clone(), |tail| self.real_top.join(tail));
        let as_local = |target: &Target| match local.strip_prefix(&target.dir) {
            Ok(tail) => Some(tail.to_owned()),
            Err(_) => (local.starts_with(&self.real_top) && target.dir.starts_with(&local))
                .then(PathBuf::new),
        };
        let as_remote = |target: &Target| {
            let root =
                stored::identity(&target.dir).ok().filter(|_| path.is_absolute())?.remote_root;
            Some(root.strip(spelled.to_str()?)?.into())
        };
        let matches = |read: &dyn Fn(&Target) -> Option<PathBuf>| {
            let found = self
                .all
                .iter()
                .enumerate()
                .filter_map(|(index, target)| Some((index, read(target)?)));
            Some(found.collect::<Vec<_>>()).filter(|found| !found.is_empty())
        };
        let outside = || {
            Fault::usage(format!("{} is outside the mirror {}", path.display(), self.top.display()))
        };
        matches(&as_local).or_else(|| matches(&as_remote)).ok_or_else(outside)
    }
}

impl Target {
    fn described(settings: Settings) -> Self {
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
            from_environment().filter(|_| !has(&dir, identity::FILE_NAME)).ok_or(fault)
        });
        Self { dir, settings, expects: None }
    }

    /// For the commands that do work: a dead mount hides the identity, and with it the stored settings.
    pub fn uncovered(self, flags: &Flags) -> Self {
        let live = owner::is_mounted(&self.dir).unwrap_or(true);
        if self.settings.is_ok() || live { self } else { Self::stored(self.dir, flags) }
    }

    /// The bytes of `state.json`, or why there are none.
    pub fn state(&self) -> Result<Vec<u8>> {
        let read = RelayDir::of(&self.dir).and_then(|relay| relay.read(report::FILE_NAME));
        read.and_then(|bytes| bytes.ok_or(io::ErrorKind::NotFound.into())).map_err(|error| {
            let remedy = match error.kind() {
                io::ErrorKind::NotConnected => "its FUSE daemon died, so start it again",
                io::ErrorKind::PermissionDenied => {
                    "a FUSE mount is open to other users only with --allow-other"
                }
                _ => "check that the mount has started",
            };
            Fault::failed(format!(
                "cannot read {}/.relay/state.json: {error}; {remedy}",
                self.dir.display()
            ))
        })
    }
}

pub fn rel_path(tail: &Path) -> Result<RelPath> {
    RelPath::from_path(tail)
        .map_err(|why| Fault::usage(format!("{} is never synced: {why}", tail.display())))
}

/// Whether `.relay/name` is there, or may be: a dead or closed mount answers with other errors.
fn has(dir: &Path, name: &str) -> bool {
    let found = dir.join(RELAY_DIR).join(name).symlink_metadata();
    !found.is_err_and(|error| {
        matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
    })
}

fn is_mirror(dir: &Path) -> bool {
    has(dir, report::FILE_NAME) || has(dir, identity::FILE_NAME)
}

fn enclosing(here: &Path) -> Result<PathBuf> {
    let missing = || {
        Fault::failed(
            "local-dir is required outside a mirror: pass --local-dir or set RELAYFILE_LOCAL_DIR",
        )
    };
    here.ancestors().find(|dir| is_mirror(dir)).map(Into::into).ok_or_else(missing)
}

/// `top` if it is a mirror, and otherwise the scoped roots below it, even those that have only begun.
fn search(top: &Path) -> Result<Vec<PathBuf>> {
    if is_mirror(top) {
        return Ok(vec![top.to_owned()]);
    }
    let (mut found, mut queue) = (Vec::new(), subdirectories(top));
    for _ in 0..MAX_DIRECTORIES_SEARCHED {
        match queue.pop() {
            Some(dir) if !has(&dir, "") => queue.extend(subdirectories(&dir)),
            Some(dir) => found.extend(is_scoped_root(top, &dir).then_some(dir)),
            None => {
                found.sort();
                return Ok(found);
            }
        }
    }
    Err(Fault::failed(format!(
        "{} is not a mirror, and is too large to search for one; check --local-dir",
        top.display()
    )))
}

/// A mirror that was merely copied into a new one must not answer for it.
fn is_scoped_root(top: &Path, dir: &Path) -> bool {
    let state = RelayDir::of(dir).and_then(|relay| relay.read(report::FILE_NAME)).ok().flatten();
    let state = state
        .and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok())
        .unwrap_or_default();
    state["remoteRoot"]
        .as_str()
        .zip(dir.strip_prefix(top).ok())
        .is_none_or(|(root, tail)| Path::new(root).ends_with(tail))
}

/// One that cannot be listed has none; its parent already took it for a mirror, which fails when it is read.
fn subdirectories(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let wanted = |entry: &fs::DirEntry| {
        entry.file_name() != RELAY_DIR && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    entries.filter(wanted).map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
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
    fn a_directory_that_is_no_mirror_is_an_error() {
        let top = tempfile::tempdir().unwrap();
        assert!(
            select(&top.path().join("typo"), &[]).unwrap_err().message.contains("is not a mirror")
        );
    }
}
