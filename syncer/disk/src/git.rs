//! Reading what git would read to tell which files belong to a work tree: its configuration, the
//! rules that are not in the mirror's `.gitignore` files, and its index.
//!
//! All of that may be the agent's, so it is parsed within limits, and git itself is never run.

mod config;
mod files;
mod index;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use relayfile_engine::policy::{GIT_FILE, List, MAX_FILE_BYTES, OuterRules, Repository, Tracked};
use relayfile_state::RelPath;

use self::{config::Settings, files::Files};
use crate::{GitReading, Node, Root, Witness};

type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// A work tree, and the folders that git keeps for it.
struct Place {
    top: PathBuf,
    /// Has its index and `HEAD`.
    own: PathBuf,
    /// Has what it shares with the repository's other work trees.
    common: PathBuf,
}

/// Nothing, if the files that were read last time are still as `known`.
pub fn read(root: &Root, mirror: &Path, dir: &RelPath, known: &[Witness]) -> Option<GitReading> {
    let mut files = Files::new(root, mirror);
    if !known.is_empty() && files.are_as(known) {
        return None;
    }
    let found = repository(&mut files, dir, &|name| env::var_os(name));
    Some(GitReading { found, witnesses: files.into_witnesses() })
}

/// For the top of the mirror there is always one, since the user's own rules need no repository.
fn repository(
    files: &mut Files<'_>,
    dir: &RelPath,
    variable: Variables<'_>,
) -> Result<Option<Repository>, String> {
    let here = files.mirror().join(dir.as_path());
    let mut tops = here.ancestors().take(if dir.is_root() { usize::MAX } else { 1 });
    let place = tops.find_map(|top| place_at(files, top).transpose()).transpose()?;
    if place.is_none() && !dir.is_root() {
        return Ok(None);
    }
    let top = place.as_ref().map_or(&here, |place| &place.top);
    let settings = Settings::read(files, place.as_ref(), variable)?;
    let above = here.ancestors().skip(1).take_while(|up| up.starts_with(top));
    let sources = (above.map(|up| (up.join(GIT_FILE), up)))
        .chain(place.iter().map(|place| (place.common.join("info/exclude"), &**top)))
        .chain(settings.excludes_file.iter().map(|file| (top.join(file), &**top)));
    let mut outer_rules = Vec::new();
    for (file, up) in sources {
        let Some(bytes) = files.read(&file, MAX_FILE_BYTES)? else { continue };
        let list =
            List::of_git(&files.show(&file), &bytes).map_err(|why| files.fault(&file, why))?;
        outer_rules.push(OuterRules { list, prefix: way(up, &here) });
    }
    let tracked = match &place {
        Some(place) => {
            index::entries(files, (&place.own, settings.hash), &way(top, &here), |all| {
                Tracked::new(all.map(|(name, _)| name))
            })?
        }
        None => Tracked::default(),
    };
    Ok(Some(Repository::new(outer_rules, tracked, settings.folds_case)))
}

/// See [`crate::Disk::unmodified_in_git`].
pub fn unmodified(
    root: &Root,
    mirror: &Path,
    pick: &mut dyn FnMut(&[RelPath]) -> BTreeSet<RelPath>,
) -> Result<Vec<RelPath>, String> {
    let files = &mut Files::new(root, mirror);
    let here = files.mirror().to_owned();
    let place = here.ancestors().find_map(|top| place_at(files, top).transpose()).transpose()?;
    let Some(place) = place else { return Ok(Vec::new()) };
    let hash = Settings::read(files, Some(&place), &|name| env::var_os(name))?.hash;
    let named = |(name, id): (&[u8], _)| Some((RelPath::new(str::from_utf8(name).ok()?).ok()?, id));
    let (paths, ids): (Vec<_>, Vec<_>) =
        index::entries(files, (&place.own, hash), &way(&place.top, &here), |all| {
            all.filter_map(named).unzip()
        })?;
    let id_of = |path: &RelPath| {
        let mut file = File::from(root.open_to_read(path.as_path()).ok()?);
        let size = file.metadata().ok().filter(Metadata::is_file)?.len();
        let mut blob = gix_hash::io::Write::new(io::sink(), hash);
        write!(blob, "blob {size}\0").and_then(|()| io::copy(&mut file, &mut blob)).ok()?;
        blob.hash.try_finalize().ok()
    };
    let picked = pick(&paths);
    let same = paths
        .into_iter()
        .zip(ids)
        .filter(|(path, id)| picked.contains(path) && id_of(path) == Some(*id));
    Ok(same.map(|(path, _)| path).collect())
}

/// From a directory to one at or below it: empty, or ending in a slash.
fn way(up: &Path, down: &Path) -> String {
    let names = down.strip_prefix(up).into_iter().flatten();
    names.map(|name| format!("{}/", name.to_string_lossy())).collect()
}

fn place_at(files: &mut Files<'_>, top: &Path) -> Result<Option<Place>, String> {
    let mut own = top.join(".git");
    // In a linked work tree or a submodule, it is a file that names the folder.
    if matches!(files.look(&own)?, Node::File(_)) {
        let Some(named) = read_path(files, &own, "gitdir: ")? else { return Ok(None) };
        own = top.join(named);
    }
    if !matches!(files.look(&own.join("HEAD"))?, Node::File(_)) {
        return Ok(None);
    }
    let common = own.join(read_path(files, &own.join("commondir"), "")?.unwrap_or_default());
    Ok(Some(Place { top: top.to_owned(), own, common }))
}

/// The path that follows `label` in a file of one line.
fn read_path(files: &mut Files<'_>, file: &Path, label: &str) -> Result<Option<PathBuf>, String> {
    let text = files.read(file, MAX_FILE_BYTES)?.unwrap_or_default();
    let path = text.trim_ascii_end().strip_prefix(label.as_bytes()).filter(|it| !it.is_empty());
    Ok(path.map(|path| OsStr::from_bytes(path).into()))
}
