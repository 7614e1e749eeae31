//! Taking into the store the copies that need nobody's attention: the versions that `resolve` has set
//! aside, and the quiet and dropped copies that earlier releases left in the mirror. Everything blocks.

use std::io;

use relayfile_state::{Hash, RelPath, RemoteRoot, row::Content, store::Pin};

use super::History;
use crate::{
    config::Config,
    engine::custody::{self, Backup, Hashed, Kept, Store},
    engine::strip_invalid_suffix,
    local::{Directory, Disk, Node, Reading, Root},
};

const RESOLVED_DIR: &str = ".relay/conflicts/resolved";
const QUIET_DIR: &str = ".relay/replaced";
/// Files that share a flush.
const BATCH: usize = 256;

impl History {
    /// A file that is open, that cannot be read, or whose name is not one of ours, stays where it is.
    pub fn take_in_settled(&self, config: &Config, mirror: &Root) -> io::Result<()> {
        // Opening the directory probes it, which an idle mirror is spared.
        if [RESOLVED_DIR, QUIET_DIR].iter().all(|dir| mirror.stat(dir.as_ref()).is_err()) {
            return Ok(());
        }
        let disk = &mut Directory::new(mirror.clone(), config.permissions, None)?;
        let (mut dirs, mut copies) = (vec![RESOLVED_DIR.to_owned(), QUIET_DIR.into()], Vec::new());
        let mut listed = Vec::new();
        while let Some(dir) = dirs.pop() {
            for (name, node) in disk.list(&dir)? {
                match format!("{dir}/{}", name.to_string_lossy()) {
                    below if node == Node::Dir => dirs.push(below),
                    file => copies.extend(origin(&file, &config.root).map(|path| (file, path))),
                }
            }
            listed.push(dir);
        }
        for copies in copies.chunks(BATCH) {
            let mut hashed = Vec::new();
            for (file, path) in copies {
                let Ok(reading) = disk.read(file) else { continue };
                Pinning(self).keep(path, &reading, true)?;
                hashed.push((file, Hashed::of(&reading)));
            }
            self.queue.wait();
            for (file, hashed) in hashed {
                match custody::unlink(disk, file, hashed, Backup::Store(&mut Pinning(self))) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
        }
        // `resolve` may be about to move a file into any other.
        let is_retired = |dir: &&String| dir.starts_with(QUIET_DIR) || dropped(dir).is_some();
        for dir in listed.iter().rev().filter(is_retired) {
            disk.remove_dir_if_empty(dir);
        }
        Ok(())
    }
}

/// The path of which `file` is a version.
fn origin(file: &str, root: &RemoteRoot) -> Option<RelPath> {
    let path = dropped(file).or_else(|| {
        let named = file.strip_prefix(RESOLVED_DIR).or_else(|| file.strip_prefix(QUIET_DIR))?;
        // Copies from a remote `/resolved` have a folder of their own.
        let named = named.strip_prefix("/.relay").filter(|it| it.starts_with('/')).unwrap_or(named);
        let stem = named.strip_suffix(".local").or_else(|| named.strip_suffix(".other"))?;
        root.strip(strip_invalid_suffix(stem).or_else(|| Some(stem.rsplit_once(['.', '/'])?.0))?)
    });
    RelPath::new(path?).ok().filter(|path| !path.is_root())
}

/// What follows `dropped-<time>`.
fn dropped(file: &str) -> Option<&str> {
    let (time, rest) =
        file.strip_prefix(RESOLVED_DIR)?.strip_prefix("/dropped-")?.split_once('Z')?;
    let is_time = time.len() == "20260101T000000.000".len();
    is_time.then(|| rest.trim_start_matches('/'))
}

/// The store, for one who destroys nothing on the service.
struct Pinning<'a>(&'a History);

impl Store for Pinning<'_> {
    fn keep(&mut self, path: &RelPath, reading: &Reading, _pinned: bool) -> io::Result<()> {
        self.0.keep(path, reading, Pin::Copy);
        Ok(())
    }

    fn kept(&mut self, hash: Hash) -> Kept {
        self.0.queue.kept(hash)
    }

    fn wait(&mut self) {
        self.0.queue.wait();
    }

    fn keep_remote(&mut self, _: &RelPath, _: String, _: Content, _: u64, _: bool) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_traced_to_its_path_by_each_form_of_name() {
        let root = RemoteRoot::new("/docs").unwrap();
        for (file, path) in [
            ("replaced/docs/d/a.md.rev_1-2.local", Some("d/a.md")),
            ("conflicts/resolved/docs/a.md.rev_1.other", Some("a.md")),
            ("conflicts/resolved/docs/long/rev_1.local", Some("long")),
            ("conflicts/resolved/docs/a.json.invalid.20260101T000000Z.local", Some("a.json")),
            ("conflicts/resolved/dropped-20260101T000000.123Z/d/a.md", Some("d/a.md")),
            ("conflicts/resolved/docs/notes.txt", None),
            ("conflicts/resolved/elsewhere/a.rev_1.local", None),
        ] {
            let found = origin(&format!(".relay/{file}"), &root);
            assert_eq!(found.as_ref().map(RelPath::as_str), path, "{file}");
        }
    }
}
