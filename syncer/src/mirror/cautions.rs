//! Warnings about new files that are being sent, and probably should not be. Each is given once.
//!
//! What is synced stays as the flags have it: these only say how to change that.

use std::collections::HashSet;

use relayfile_state::{RelPath, RemoteRoot};

use crate::{
    config::Config,
    local::{Directory, Disk, Node, Root, Rules},
    remote::Upload,
};

/// A file that marks its directory, and what that directory then is.
const MARKERS: [(&str, &str); 2] =
    [("pyvenv.cfg", "a virtual environment"), ("CACHEDIR.TAG", "a cache")];
const CACHES: [&str; 7] =
    ["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".cache", ".tox", ".gradle"];
/// Past this many directories, they are looked at afresh.
const MAX_REMEMBERED: usize = 10_000;

pub struct Cautions {
    config: Config,
    root: Root,
    /// Made for the first new file, with the rules that `--gitignore` would apply.
    view: Option<(Directory, Rules)>,
    seen: HashSet<RelPath>,
    /// The directories and topics that have had their warning.
    warned: HashSet<String>,
}

impl Cautions {
    pub fn new(config: &Config, root: &Root) -> Self {
        let (seen, warned) = Default::default();
        Self { config: config.clone(), root: root.clone(), view: None, seen, warned }
    }

    pub fn consider(&mut self, uploads: &[Upload]) {
        // Within one batch a directory is looked at once. By the next, it may have got its marker.
        self.seen.clear();
        for upload in uploads.iter().filter(|upload| !upload.symlink) {
            let Some(path) = local_path(&self.config.root, upload) else { continue };
            if upload.mode.is_none() {
                self.consider_mode(&path);
            }
            if upload.revision.is_none() {
                self.consider_new(&path);
            }
        }
    }

    fn consider_mode(&mut self, path: &RelPath) {
        let is_executable =
            || self.root.stat(path.as_path()).is_ok_and(|it| it.st_mode & 0o100 != 0);
        if !self.warned.contains("/mode") && is_executable() {
            self.warned.insert("/mode".into());
            tracing::warn!(
                "{path} is executable, but this service keeps no modes; other mirrors must chmod \
                 it, and any file like it, or run it through its interpreter"
            );
        }
    }

    fn consider_new(&mut self, path: &RelPath) {
        if self.view.is_none() {
            let disk = Directory::new(self.root.clone(), self.config.permissions, None).ok();
            self.view = disk.zip(Rules::new(&self.config.ignore, true).ok());
        }
        let Some((disk, rules)) = &mut self.view else { return };
        let mut dirs: Vec<_> = path.ancestors().chain([RelPath::root()]).collect();
        dirs.reverse();
        for dir in dirs {
            if self.warned.contains(dir.as_str()) {
                return;
            }
            if !self.seen.insert(dir.clone()) {
                continue;
            }
            if let Some((kind, rule)) =
                kind_of(disk, &dir).filter(|_| self.warned.len() < MAX_REMEMBERED)
            {
                self.warned.insert(dir.to_string());
                if rule == dir.name() && !self.warned.insert(format!("/{rule}")) {
                    return;
                }
                return tracing::warn!(
                    "{dir}/ is {kind}, and is being sent; to keep it local, add `{rule}/` to \
                     .relayignore, and remove what has been sent"
                );
            }
            if !self.config.gitignore {
                // The engine reports what is wrong with a file of rules that it obeys.
                (0..rules.file_names(&dir).len())
                    .for_each(|rank| drop(rules.reload(disk, &dir, rank, true)));
            }
        }
        if !self.config.gitignore
            && let Some(rule) = rules.why_ignored(path, false).filter(|rule| rule.contains(".git"))
            && self.warned.insert("/gitignore".into())
        {
            tracing::warn!(
                "{path} is being sent although {rule}; pass --gitignore to keep it, and all \
                 that git ignores, local"
            );
        }
    }
}

/// What the directory is, if it should not be sent, and the ignore rule for it.
fn kind_of(disk: &mut Directory, dir: &RelPath) -> Option<(&'static str, String)> {
    if dir.is_root() {
        return None;
    }
    let mut has = |name| matches!(disk.stat(&format!("{dir}/{name}")), Ok(Node::File(_)));
    let marked =
        MARKERS.iter().find(|(name, _)| has(name)).map(|(_, kind)| (*kind, format!("/{dir}")));
    CACHES.contains(&dir.name()).then(|| ("a cache", dir.name().into())).or(marked)
}

fn local_path(root: &RemoteRoot, upload: &Upload) -> Option<RelPath> {
    RelPath::new(root.strip(&upload.path)?).ok()
}
