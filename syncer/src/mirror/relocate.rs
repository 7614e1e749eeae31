//! Bringing the index along when a directory is run with another `--state-dir`, or another `HOME`.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::Uid;

/// What the state crate keeps in a state folder begins with one of these.
const PREFIXES: [&str; 3] = ["index.db", "journal-", "bases-"];

/// Replaces what `folder` has stored with copies from `previous`, which the directory's identity names.
/// That name is not trusted: it must be this user's private folder for this same mirror.
pub fn carry_over(previous: &Path, folder: &Path) -> io::Result<()> {
    let Ok(found) = previous.symlink_metadata() else { return Ok(()) };
    let ours = folder.metadata()?;
    let is_private =
        found.is_dir() && found.uid() == Uid::effective().as_raw() && found.mode() & 0o077 == 0;
    let is_another = (found.dev(), found.ino()) != (ours.dev(), ours.ino());
    if !is_private || !is_another || previous.file_name() != folder.file_name() {
        return Ok(());
    }
    stored_files(folder)?.iter().try_for_each(|name| fs::remove_file(folder.join(name)))?;
    // The identity names the new folder only after this, so a crash midway starts it again.
    stored_files(previous)?
        .iter()
        .try_for_each(|name| fs::copy(previous.join(name), folder.join(name)).map(drop))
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
    use std::os::unix::fs::DirBuilderExt;

    use super::*;

    #[test]
    fn only_a_private_folder_of_the_same_mirror_is_carried_over() {
        for (name, mode, expected) in
            [("old/id", 0o700, "theirs"), ("old/id", 0o755, "ours"), ("old/other", 0o700, "ours")]
        {
            let home = tempfile::tempdir().unwrap();
            let (previous, folder) = (home.path().join(name), home.path().join("new/id"));
            for (dir, text) in [(&previous, "theirs"), (&folder, "ours")] {
                fs::DirBuilder::new().recursive(true).mode(mode).create(dir).unwrap();
                fs::write(dir.join("index.db"), text).unwrap();
            }
            carry_over(&previous, &folder).unwrap();
            assert_eq!(
                fs::read_to_string(folder.join("index.db")).unwrap(),
                expected,
                "{name} {mode:o}"
            );
        }
    }
}
