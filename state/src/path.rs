//! Paths inside a mirror, and the remote root that they hang from.
//!
//! A [`RelPath`] is checked once, when it is made, so no holder can be led outside the mirror.

use std::{borrow::Borrow, fmt, ops::Bound, path::Path, sync::Arc};

use serde::{Deserialize, Serialize};

/// The mirror's own folder. It is never synced, at any depth.
pub const RELAY_DIR: &str = ".relay";

/// Linux refuses longer names.
pub const MAX_NAME_BYTES: usize = 255;
/// Linux refuses paths of 4,096 bytes; the rest is room for a conflict copy's prefix and suffix.
const MAX_PATH_BYTES: usize = 3840;
const AFTER_SLASH: &str = "0";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPath {
    #[error("the path has an empty, `.` or `..` segment")]
    Traversal,
    #[error("the path contains a NUL byte")]
    Nul,
    #[error("the name is reserved for the mount's own state")]
    Reserved,
    #[error("a name is longer than {MAX_NAME_BYTES} bytes")]
    NameTooLong,
    #[error("the path is longer than {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error("the name is not valid UTF-8, which the service needs; rename it")]
    NotUtf8,
}

/// A path relative to the mirror, spelled as on disk. The empty path is the mirror itself.
///
/// Paths sort bytewise, so everything below a directory is one contiguous range.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RelPath(Arc<str>);

impl RelPath {
    pub fn root() -> Self {
        Self::default()
    }

    pub fn new(text: &str) -> Result<Self, InvalidPath> {
        if text.len() > MAX_PATH_BYTES {
            return Err(InvalidPath::TooLong);
        }
        if !text.is_empty() {
            text.split('/').try_for_each(check_name)?;
        }
        Ok(Self(text.into()))
    }

    pub fn from_path(path: &Path) -> Result<Self, InvalidPath> {
        Self::new(path.to_str().ok_or(InvalidPath::NotUtf8)?)
    }

    pub fn join(&self, tail: &str) -> Result<Self, InvalidPath> {
        match (self.is_root(), tail.is_empty()) {
            (_, true) => Ok(self.clone()),
            (true, _) => Self::new(tail),
            _ if self.0.len() + 1 + tail.len() > MAX_PATH_BYTES => Err(InvalidPath::TooLong),
            _ => tail
                .split('/')
                .try_for_each(check_name)
                .map(|()| Self([self.as_str(), tail].join("/").into())),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(self.as_str())
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn name(&self) -> &str {
        self.split().1
    }

    /// The root is its own parent.
    pub fn parent(&self) -> Self {
        Self(self.split().0.into())
    }

    /// The parent's text and the last name.
    pub fn split(&self) -> (&str, &str) {
        self.0.rsplit_once('/').unwrap_or(("", &self.0))
    }

    /// The directories above this path, nearest first, without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + '_ {
        self.0.rmatch_indices('/').map(|(end, _)| Self(self.0[..end].into()))
    }

    /// What follows `dir`: empty for `dir` itself, nothing for a path elsewhere.
    pub fn strip_prefix(&self, dir: &Self) -> Option<&str> {
        strip_dir(&self.0, &dir.0)
    }

    pub fn starts_with(&self, dir: &Self) -> bool {
        self.strip_prefix(dir).is_some()
    }

    /// The child of `dir` that is, or leads to, this path.
    pub fn step_from(&self, dir: &Self) -> Option<Self> {
        let tail = self.strip_prefix(dir).filter(|tail| !tail.is_empty())?;
        Some(match tail.find('/') {
            Some(end) => Self(self.0[..self.0.len() - tail.len() + end].into()),
            None => self.clone(),
        })
    }

    /// The range of sorted paths strictly below this one. Its ends are search keys, not paths.
    pub fn below(&self) -> (Bound<Self>, Bound<Self>) {
        if self.is_root() {
            return (Bound::Excluded(self.clone()), Bound::Unbounded);
        }
        (Bound::Excluded(self.search_key("/")), Bound::Excluded(self.search_key(AFTER_SLASH)))
    }

    /// Where the sorted paths go on after everything below this directory, which is not the root.
    pub fn past(&self) -> Bound<Self> {
        Bound::Included(self.search_key(AFTER_SLASH))
    }

    fn search_key(&self, last: &str) -> Self {
        Self([self.as_str(), last].concat().into())
    }
}

fn strip_dir<'a>(path: &'a str, dir: &str) -> Option<&'a str> {
    let tail = path.strip_prefix(dir)?;
    if dir.is_empty() || tail.is_empty() { Some(tail) } else { tail.strip_prefix('/') }
}

fn check_name(name: &str) -> Result<(), InvalidPath> {
    let upstream_state = name
        .strip_prefix(".relayfile-mount-state.json")
        .is_some_and(|tail| tail.is_empty() || tail.starts_with(".tmp-"));
    match name {
        "" | "." | ".." => Err(InvalidPath::Traversal),
        _ if name == RELAY_DIR || upstream_state => Err(InvalidPath::Reserved),
        _ if name.contains('\0') => Err(InvalidPath::Nul),
        _ if name.len() > MAX_NAME_BYTES => Err(InvalidPath::NameTooLong),
        _ => Ok(()),
    }
}

impl TryFrom<String> for RelPath {
    type Error = InvalidPath;

    fn try_from(text: String) -> Result<Self, InvalidPath> {
        Self::new(&text)
    }
}

impl Borrow<str> for RelPath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_root() { "." } else { &self.0 })
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The remote directory that a mirror shows: a leading slash and no trailing one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RemoteRoot(String);

impl Default for RemoteRoot {
    fn default() -> Self {
        Self("/".into())
    }
}

impl RemoteRoot {
    /// Forgives missing and repeated slashes.
    pub fn new(text: &str) -> Result<Self, InvalidPath> {
        let names: Vec<_> = text.split('/').filter(|name| !name.is_empty()).collect();
        Ok(Self(format!("/{}", RelPath::new(&names.join("/"))?.as_str())))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The remote path of `tail`, which is relative to this root.
    pub fn join(&self, tail: &str) -> String {
        match (self.0.as_str(), tail) {
            (root, "") => root.to_owned(),
            ("/", tail) => format!("/{tail}"),
            (root, tail) => format!("{root}/{tail}"),
        }
    }

    /// What follows this root in a remote path, unchecked; nothing for a path elsewhere.
    pub fn strip<'a>(&self, remote: &'a str) -> Option<&'a str> {
        strip_dir(remote.strip_prefix('/')?, &self.0[1..])
    }
}

impl TryFrom<String> for RemoteRoot {
    type Error = InvalidPath;

    fn try_from(text: String) -> Result<Self, InvalidPath> {
        Self::new(&text)
    }
}

impl fmt::Display for RemoteRoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn no_path_leads_outside_or_into_the_mounts_own_state() {
        for (text, error) in [
            ("../x", InvalidPath::Traversal),
            ("a/./b", InvalidPath::Traversal),
            ("/etc", InvalidPath::Traversal),
            ("a//b", InvalidPath::Traversal),
            ("a\0b", InvalidPath::Nul),
            ("a/.relay/state.json", InvalidPath::Reserved),
            (".relayfile-mount-state.json.tmp-1", InvalidPath::Reserved),
            (&"n".repeat(256), InvalidPath::NameTooLong),
            (&"d/".repeat(2000), InvalidPath::TooLong),
        ] {
            assert_eq!(RelPath::new(text), Err(error), "{text:?}");
        }
        for text in [".env", ".relayignore", "a..b", "back\\slash", "-rf"] {
            assert_eq!(path(text).as_str(), text);
        }
    }

    #[test]
    fn a_directorys_range_holds_its_descendants_and_no_lookalike() {
        let all = BTreeSet::from(["a", "a.txt", "a/b", "a/c/d", "a0", "ab"].map(path));
        assert_eq!(
            all.range(path("a").below()).cloned().collect::<Vec<_>>(),
            ["a/b", "a/c/d"].map(path)
        );
        assert_eq!(all.range(RelPath::root().below()).count(), all.len());
    }

    #[test]
    fn stepping_from_a_directory_yields_its_child() {
        assert_eq!(path("a/b/c").step_from(&path("a")), Some(path("a/b")));
        assert_eq!(path("a/b").step_from(&RelPath::root()), Some(path("a")));
        assert_eq!(path("ab/c").step_from(&path("a")), None);
    }

    #[test]
    fn a_root_owns_its_subtree_and_not_its_siblings() {
        let root = RemoteRoot::new("docs//team/").unwrap();
        assert_eq!(root.join("a.md"), "/docs/team/a.md");
        assert_eq!(root.strip("/docs/team/a.md"), Some("a.md"));
        assert_eq!(root.strip("/docs/team-b/a.md"), None);
        assert_eq!(RemoteRoot::new("").unwrap().strip("/a"), Some("a"));
    }
}
