//! The few of git's settings that bear on what it ignores, from every file that git would read.
//!
//! `gix_config` parses each file. It could follow their includes too, but by path and with no limit.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bstr::{BStr, BString, ByteSlice};
use gix_config::{Boolean, file::Metadata};
use gix_glob::wildmatch::Mode;
use gix_hash::Kind;
use relayfile_engine::policy::MAX_FILE_BYTES;

use super::{Files, Place, Variables, read_path};

/// git's own limit.
const MAX_DEPTH: usize = 10;
/// Includes can multiply at each level.
const MAX_FILES: usize = 100;

pub(super) struct Settings {
    /// Relative to the top of the work tree, unless it is absolute.
    pub excludes_file: Option<PathBuf>,
    pub folds_case: bool,
    pub hash: Kind,
}

struct Reader<'a, 'b> {
    files: &'a mut Files<'b>,
    place: Option<&'a Place>,
    home: Option<PathBuf>,
    /// Of the remotes, once they are known.
    urls: Vec<BString>,
    /// In the order of their files, so that the last of a key counts. A key alone has no value.
    values: Vec<(&'static str, Option<BString>)>,
    count: usize,
}

const KEYS: [&str; 5] = [
    "core.excludesFile",
    "core.ignoreCase",
    "extensions.objectFormat",
    "extensions.worktreeConfig",
    "remote.url",
];

impl Settings {
    pub fn read(
        files: &mut Files<'_>,
        place: Option<&Place>,
        variable: Variables<'_>,
    ) -> Result<Self, String> {
        let path = |name| variable(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let home = path("HOME");
        let users = path("XDG_CONFIG_HOME").or_else(|| Some(home.as_ref()?.join(".config")));
        let in_users = |name| users.as_ref().map(|users| users.join("git").join(name));
        let has_system = !variable("GIT_CONFIG_NOSYSTEM").is_some_and(|it| is_true(it.as_bytes()));
        let system =
            has_system.then(|| path("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".into()));
        let global = match path("GIT_CONFIG_GLOBAL") {
            Some(file) => [Some(file), None],
            None => [in_users("config"), home.as_ref().map(|home| home.join(".gitconfig"))],
        };
        let local = place.map(|place| place.common.join("config"));
        let sources: Vec<_> = [system].into_iter().chain(global).chain([local]).flatten().collect();

        let (urls, values) = Default::default();
        let mut reader = Reader { files, place, home, urls, values, count: 0 };
        reader.read_all(&sources)?;
        // An include in the user's file can ask about the remotes in the repository's.
        reader.urls = reader.all("remote.url").flatten().cloned().collect();
        if !reader.urls.is_empty() {
            reader.read_all(&sources)?;
        }
        let count = variable("GIT_CONFIG_COUNT").and_then(|it| it.to_str()?.parse().ok());
        for number in 0..count.unwrap_or(0) {
            let part = |part| variable(&format!("GIT_CONFIG_{part}_{number}"));
            let Some((name, value)) = part("KEY").zip(part("VALUE")) else { break };
            let key = KEYS.into_iter().find(|key| name.eq_ignore_ascii_case(key));
            reader.values.extend(key.map(|key| (key, Some(value.as_bytes().into()))));
        }
        let last = |key| reader.all(key).flatten().last();
        Ok(Self {
            excludes_file: match last("core.excludesFile") {
                Some(file) => reader.expand(file.as_ref()).filter(|_| !file.is_empty()),
                None => in_users("ignore"),
            },
            folds_case: reader.is_set("core.ignoreCase"),
            hash: match last("extensions.objectFormat") {
                Some(name) if name == "sha256" => Kind::Sha256,
                _ => Kind::Sha1,
            },
        })
    }
}

impl Reader<'_, '_> {
    fn read_all(&mut self, sources: &[PathBuf]) -> Result<(), String> {
        (self.values, self.count) = Default::default();
        sources.iter().try_for_each(|file| self.read(file, 0))?;
        match self.place.filter(|_| self.is_set("extensions.worktreeConfig")) {
            Some(place) => self.read(&place.own.join("config.worktree"), 0),
            None => Ok(()),
        }
    }

    fn read(&mut self, file: &Path, depth: usize) -> Result<(), String> {
        self.count += 1;
        if depth > MAX_DEPTH || self.count > MAX_FILES {
            return Err(self.files.fault(file, "git's settings include too many files"));
        }
        let Some(bytes) = self.files.read(file, MAX_FILE_BYTES)? else { return Ok(()) };
        // The parser's own words would quote a file that only we may be able to read.
        let parsed =
            gix_config::File::from_bytes_no_includes(&bytes, Metadata::api(), Default::default())
                .map_err(|_| self.files.fault(file, "git would refuse its syntax"))?;
        let folder = file.parent().unwrap_or(file);
        for section in parsed.sections() {
            let header = section.header();
            let is_named = |name: &str| header.name().eq_ignore_ascii_case(name.as_bytes());
            let includes = match header.subsection_name() {
                Some(condition) => is_named("includeIf") && self.holds(condition, folder)?,
                None => is_named("include"),
            };
            for path in if includes { section.values("path") } else { Vec::new() } {
                let included = self.expand(path.as_ref()).map(|path| folder.join(path));
                included.map_or(Ok(()), |file| self.read(&file, depth + 1))?;
            }
            for key in KEYS {
                let (group, name) = key.split_once('.').unwrap_or_default();
                match group {
                    _ if !is_named(group) => {}
                    "remote" => self
                        .values
                        .extend(section.values(name).into_iter().map(|it| (key, Some(it)))),
                    _ if header.subsection_name().is_some() => {}
                    _ => self.values.extend(section.value_implicit(name).map(|it| (key, it))),
                }
            }
        }
        Ok(())
    }

    /// Whether the condition of an `includeIf` in a file of that `folder` is true.
    fn holds(&mut self, condition: &BStr, folder: &Path) -> Result<bool, String> {
        let (Some(place), Some((kind, pattern))) = (self.place, condition.split_once_str(":"))
        else {
            return Ok(false);
        };
        let matches = |pattern: &[u8], text: &[u8], mode| {
            let whole = [pattern, if pattern.ends_with(b"/") { b"**" } else { b"" }].concat();
            gix_glob::wildmatch(whole.as_bstr(), text.into(), Mode::NO_MATCH_SLASH_LITERAL | mode)
        };
        Ok(match kind {
            b"gitdir" | b"gitdir/i" => {
                let mode = if kind == b"gitdir" { Mode::empty() } else { Mode::IGNORE_CASE };
                let Some(path) = self.expand(pattern.into()) else { return Ok(false) };
                let path = match pattern.strip_prefix(b"./") {
                    Some(rest) => self.files.real(folder).join(OsStr::from_bytes(rest)),
                    None => Path::new("**").join(path),
                };
                let places = [self.files.real(&place.own), place.own.clone()];
                let pattern = path.as_os_str().as_bytes();
                places.iter().any(|it| matches(pattern, it.as_os_str().as_bytes(), mode))
            }
            b"onbranch" => read_path(self.files, &place.own.join("HEAD"), "ref: refs/heads/")?
                .is_some_and(|branch| {
                    matches(pattern, branch.as_os_str().as_bytes(), Mode::empty())
                }),
            b"hasconfig" => (pattern.strip_prefix(b"remote.*.url:"))
                .is_some_and(|it| self.urls.iter().any(|url| matches(it, url, Mode::empty()))),
            _ => false,
        })
    }

    /// Nothing, for a path in a home that is not known.
    fn expand(&self, path: &BStr) -> Option<PathBuf> {
        let home_for_user = Some(gix_config::path::interpolate::home_for_user as fn(&_) -> _);
        let context = gix_config::path::interpolate::Context {
            home_dir: self.home.as_deref(),
            home_for_user,
            git_install_dir: None,
        };
        gix_config::Path::from(path.to_owned()).interpolate(context).ok()
    }

    fn all(&self, key: &str) -> impl Iterator<Item = &Option<BString>> {
        self.values.iter().filter(move |(name, _)| *name == key).map(|(_, value)| value)
    }

    fn is_set(&self, key: &str) -> bool {
        self.all(key).last().is_some_and(|value| value.as_ref().is_none_or(|it| is_true(it)))
    }
}

fn is_true(value: &[u8]) -> bool {
    Boolean::try_from(value.as_bstr()).is_ok_and(|it| it.0)
}
