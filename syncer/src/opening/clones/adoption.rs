//! What upstream's binary leaves of a clone: real names on disk, and stored names in all its records.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use relayfile_state::RelPath;

use crate::{
    engine::revision_number,
    local::{Disk, Node},
    remote::repository::{Contents, ends_in_commit},
    upstream::LegacyFile,
};

pub(super) const CONFLICTS_DIR: &str = ".relay/conflicts";

/// After a head has moved, upstream tracks several copies of a file. This picks the one that the
/// disk holds, or else that its edit began from, and gives it with its real path.
pub fn files_on_disk<'a>(
    contents: &Contents,
    disk: &mut impl Disk,
    files: &'a [LegacyFile],
) -> Vec<(String, &'a LegacyFile)> {
    let mut by_real_path = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        if let Ok(decoded) = contents.decode(&file.remote_path) {
            by_real_path.entry(decoded.real).or_default().push(file);
        }
    }
    let choose = |(real, copies): (String, Vec<&'a LegacyFile>)| {
        let place = contents.root().strip(&real).and_then(|tail| RelPath::new(tail).ok());
        let reading = place.filter(|_| copies.len() > 1).map(|place| disk.read(place.as_str()));
        let found = reading.and_then(Result::ok).map(|reading| reading.content.hash);
        let likelihood = |file: &&LegacyFile| {
            (!file.dirty && Some(file.hash) == found, file.dirty, revision_number(&file.revision))
        };
        Some((real, copies.into_iter().max_by_key(likelihood)?))
    };
    by_real_path.into_iter().filter_map(choose).collect()
}

/// Gives the open conflict copies their files' real names, by which `resolve` finds their places.
///
/// Upstream makes a copy of each file that a new head changes, edited or not. One that has the bytes of
/// a version in `tracked` holds nobody's work, and so is put with those that are settled.
pub fn rename_conflicts(
    contents: &Contents,
    disk: &mut impl Disk,
    tracked: &[LegacyFile],
) -> io::Result<()> {
    let stored = tracked.iter().filter(|file| !file.dirty);
    let versions: BTreeSet<_> = stored
        .filter_map(|it| Some((contents.decode(&it.remote_path).ok()?.real, it.hash)))
        .collect();
    let mut dirs = vec![format!("{CONFLICTS_DIR}{}", contents.root())];
    while let Some(dir) = dirs.pop() {
        for (name, node) in disk.list(&dir)? {
            let copy = format!("{dir}/{}", name.to_string_lossy());
            if node == Node::Dir {
                dirs.push(copy);
                continue;
            }
            let Some((real, label)) = split_copy(contents, &copy) else { continue };
            let is_idle = disk
                .read(&copy)
                .is_ok_and(|it| versions.contains(&(real.clone(), it.content.hash)));
            let folder = if is_idle { "/resolved" } else { "" };
            if let Err(error) = disk.rename(&copy, &format!("{CONFLICTS_DIR}{folder}{real}{label}"))
            {
                tracing::warn!("the conflict copy {copy:?} keeps its stored name: {error}");
            }
        }
    }
    Ok(())
}

/// A copy's name is a remote path, then a dot or a slash, and a label. Returns the real path and the rest.
fn split_copy<'a>(contents: &Contents, copy: &'a str) -> Option<(String, &'a str)> {
    let named = copy.strip_prefix(CONFLICTS_DIR)?;
    let end = named.rfind(".json.").or_else(|| named.rfind(".json/"))? + ".json".len();
    let (stored, label) = named.split_at(end);
    let decoded = contents.decode(stored).ok().filter(|it| it.sha.is_some())?;
    ends_in_commit(stored).then_some((decoded.real, label))
}
