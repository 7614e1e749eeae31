//! Bringing the index along when a mirror is run with another `--state-dir` or `HOME`, or has been
//! moved or copied to another path, as in an image.
//!
//! The directory's identity names its last state folder, and the agent can write it. So a folder is
//! taken only if it is this user's, and was made for this workspace and root.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use relayfile_state::{
    files,
    identity::Identity,
    index::{Batch, Snapshot},
    ownership::RelayDir,
    row::{Local, Row},
};

use crate::{config::Config, local::Root, running::identity_file::IdentityFile};

/// What a mirror stores in its state folder begins with one of these.
const PREFIXES: [&str; 9] = [
    "index.db",
    "kept-",
    "directories-",
    "changes-",
    "journal-",
    "store-",
    "repository-",
    "bases-",
    "history-",
];
/// Holds the path of the folder's mirror, which the folder's name only hashes.
const MIRROR_FILE: &str = "mirror-v1";

/// When the directory first became the mirror of this state folder.
pub fn born(folder: &Path) -> Timestamp {
    let written = fs::metadata(folder.join(MIRROR_FILE)).and_then(|it| it.modified());
    written.ok().and_then(|it| it.try_into().ok()).unwrap_or_else(Timestamp::now)
}

/// Replaces what the mirror's state folder has stored with copies from the one that `identity` names.
/// Returns whether that was made for a directory at another path.
pub fn carry_over(config: &Config, identity: Option<&Identity>) -> io::Result<bool> {
    let (folder, dir) = (config.state_folder(), config.local_dir.as_os_str().as_bytes());
    if fs::read(folder.join(MIRROR_FILE)).ok().as_deref() != Some(dir) {
        // A full disk must not stop a start, and only a later copy of the mirror would miss it.
        fs::write(folder.join(MIRROR_FILE), dir).ok();
    }
    let Some(named) = identity.map(|identity| &identity.state_folder) else { return Ok(false) };
    let is_elsewhere = named.file_name() != folder.file_name();
    let previous = match is_elsewhere {
        true => left_by_move(config, named),
        false => Some(named.clone()).filter(|named| is_private(named) && !is_same(named, &folder)),
    };
    let Some(previous) = previous else { return Ok(false) };
    stored_files(&folder)?.iter().try_for_each(|name| remove(&folder.join(name)))?;
    // The identity names the new folder only after this, so a crash midway starts it again.
    for name in stored_files(&previous)? {
        copy(&previous.join(&name), &folder.join(name))?;
    }
    Ok(is_elsewhere)
}

fn remove(path: &Path) -> io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::DirBuilder::new().mode(0o700).create(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(name))
    })
}

/// A copy of the `named` folder in this state directory, or that folder itself once its mirror has
/// left. While the mirror is still there, the index is that one's.
fn left_by_move(config: &Config, named: &Path) -> Option<PathBuf> {
    let here = config.state_dir.join(named.file_name()?);
    let folder = Some(here).filter(|here| here.is_dir());
    let folder = folder.or_else(|| is_private(named).then(|| named.to_owned()))?;
    let dir = PathBuf::from(OsString::from_vec(fs::read(folder.join(MIRROR_FILE)).ok()?));
    let there = RelayDir::of(&dir).and_then(|relay| IdentityFile::read(&relay)).ok().flatten();
    let is_in_use = there.is_some_and(|there| is_same(&there.state_folder, &folder));
    let expected = Config { local_dir: dir, ..config.clone() }.state_folder();
    (expected.file_name() == folder.file_name() && !is_in_use).then_some(folder)
}

/// A copy may leave files out, so those that it lacks are fetched again and not deleted. Returns the
/// same change for the index.
pub fn forget_missing(root: &Root, snapshot: &mut Snapshot) -> Batch {
    let mut batch = Batch { meta: snapshot.meta.clone(), ..Batch::default() };
    for (path, row) in &mut snapshot.rows {
        if row.base.is_some() && root.lacks(path) {
            **row =
                Row { base: None, local: Local::Absent, held: false, intent: None, ..*row.clone() };
            batch.rows.push((path.clone(), Some(row.clone())));
            batch.meta.bootstrapped = false;
        }
    }
    snapshot.meta = batch.meta.clone();
    batch
}

fn is_private(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|found| found.is_dir() && files::is_private(&found))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let id = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino())).ok();
    id(one) == id(other)
}

fn stored_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let is_stored =
            PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        names.extend(is_stored.then(|| name.into()));
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use relayfile_state::{RelPath, directories::Directories};

    use super::*;

    fn mirror(home: &Path, workspace: &str, dir: &str, state: &str, mode: u32) -> Config {
        let root = relayfile_state::RemoteRoot::new("/").unwrap();
        let config = Config::new(workspace.into(), root, home.join(dir), home.join(state));
        fs::DirBuilder::new().recursive(true).mode(mode).create(config.state_folder()).unwrap();
        carry_over(&config, None).unwrap();
        config
    }

    #[test]
    fn only_a_private_folder_of_the_same_workspace_is_carried_over() {
        for (workspace, dir, mode, expected) in [
            ("ws", "mirror", 0o700, "theirs"),
            ("ws", "mirror", 0o755, "ours"),
            ("ws", "moved", 0o700, "theirs"),
            ("ws", "moved", 0o755, "ours"),
            ("other", "moved", 0o700, "ours"),
        ] {
            let home = tempfile::tempdir().unwrap();
            let old = mirror(home.path(), workspace, dir, "old", mode);
            let new = mirror(home.path(), "ws", "mirror", "new", 0o700);
            fs::write(old.state_folder().join("index.db"), "theirs").unwrap();
            fs::write(new.state_folder().join("index.db"), "ours").unwrap();
            for (config, text) in [(&old, "theirs"), (&new, "ours")] {
                fs::create_dir(config.state_folder().join("store-v1")).unwrap();
                fs::write(config.state_folder().join("store-v1").join(text), "").unwrap();
                let made = RelPath::new(text).unwrap();
                Directories::new(&config.state_folder()).append(&made, true).unwrap();
            }
            let identity = Identity {
                version: 1,
                workspace_id: "ws".into(),
                remote_root: new.root.clone(),
                epoch: Default::default(),
                stepped: false,
                state_folder: old.state_folder(),
            };
            carry_over(&new, Some(&identity)).unwrap();
            let index = fs::read_to_string(new.state_folder().join("index.db")).unwrap();
            assert_eq!(index, expected, "{workspace} {dir} {mode:o}");
            let packs = fs::read_dir(new.state_folder().join("store-v1")).unwrap();
            assert_eq!(packs.map(|it| it.unwrap().file_name()).collect::<Vec<_>>(), [expected]);
            let made = Directories::new(&new.state_folder()).load().unwrap();
            assert_eq!(made, [RelPath::new(expected).unwrap()]);
        }
    }
}
