//! The names in git's index.

use std::{collections::BTreeSet, panic, path::Path};

use gix_hash::{Kind, ObjectId};
use gix_index::{State, decode::Options};

use super::Files;

/// Over two million files, for the index and for its names once they are spelled out.
const MAX_BYTES: usize = 256 << 20;

/// Gives `take` the names that begin with `prefix`, without it, each with the id of its bytes.
pub(super) fn entries<T>(
    files: &mut Files<'_>,
    (folder, hash): (&Path, Kind),
    prefix: &str,
    take: impl FnOnce(&mut dyn Iterator<Item = (&[u8], ObjectId)>) -> T,
) -> Result<T, String> {
    let Some(index) = read(files, &folder.join("index"), hash)? else {
        return Ok(take(&mut std::iter::empty()));
    };
    // A split index holds only what has changed since a shared one was written.
    let (mut shared, mut deleted) = (None, BTreeSet::new());
    if let Some(link) = index.link().filter(|link| !link.shared_index_checksum.is_null()) {
        let file = folder.join(format!("sharedindex.{}", link.shared_index_checksum));
        let state = read(files, &file, hash)?.ok_or_else(|| files.fault(&file, "it is missing"))?;
        let count = state.entries().len();
        if let Some(bitmaps) = &link.bitmaps {
            bitmaps.delete.for_each_set_bit(|at| (at < count).then(|| deleted.extend([at])));
        }
        shared = Some(state);
    }
    let kept = shared.iter().flat_map(names).enumerate().filter(|(at, _)| !deleted.contains(at));
    let all = names(&index).chain(kept.map(|(_, entry)| entry));
    Ok(take(&mut all.filter_map(|(name, id)| Some((name.strip_prefix(prefix.as_bytes())?, id)))))
}

fn names(index: &State) -> impl Iterator<Item = (&[u8], ObjectId)> {
    index.entries().iter().map(|entry| (&**entry.path(index), entry.id))
}

fn read(files: &mut Files<'_>, file: &Path, hash: Kind) -> Result<Option<State>, String> {
    let Some(bytes) = files.read(file, MAX_BYTES)? else { return Ok(None) };
    let options =
        Options { thread_limit: Some(1), alloc_limit_bytes: Some(MAX_BYTES), ..Options::default() };
    let parse = || State::from_bytes(&bytes, std::time::UNIX_EPOCH.into(), hash, options).ok();
    let parsed = names_fit(&bytes, hash).and_then(|()| panic::catch_unwind(parse).ok()?);
    let damaged = || files.fault(file, "it is damaged, or has too many names");
    parsed.map(|(state, _)| Some(state)).ok_or_else(damaged)
}

/// In version 4 each name continues the one before, so a small file can spell out names of any size.
fn names_fit(index: &[u8], hash: Kind) -> Option<()> {
    let Some((count, mut rest)) =
        index.strip_prefix(b"DIRC\0\0\0\x04").and_then(<[u8]>::split_first_chunk)
    else {
        return Some(());
    };
    let (mut length, mut total) = (0_usize, 0);
    for _ in 0..u32::from_be_bytes(*count) {
        // Ten numbers, the hash, and the flags, whose second bit announces more of them.
        let flags = 40 + hash.len_in_bytes();
        rest = rest.get(flags + if rest.get(flags)? & 0x40 == 0 { 2 } else { 4 }..)?;
        let digits = rest.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
        let dropped =
            rest[..digits].iter().fold(0, |sum, it| (sum << 7) + usize::from(it & 0x7f) + 1);
        let added = rest[digits..].iter().position(|byte| *byte == 0)?;
        length = length.checked_sub(dropped - 1)? + added;
        total = Some(total + length).filter(|total| *total <= MAX_BYTES)?;
        rest = &rest[digits + added + 1..];
    }
    Some(())
}
