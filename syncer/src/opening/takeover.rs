//! Turns what upstream's binary left into rows: its recorded hashes become the bases, and its unsent
//! records become writes in doubt, which keep their identity.

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    index::{Batch, Snapshot},
    meta::Meta,
    row::{Content, Intent, Kind, Local, Row, Sending},
};

use super::{clones::adoption, new_meta};
use crate::{
    config::Config,
    engine::Names,
    local::{Disk, NewFile, NewMode, Node, Root},
    policy,
    remote::repository::Contents,
    scope::Scope,
    upstream,
    upstream::{LastRun, Legacy, LegacyFile, LegacyWrite},
};

/// Returns the new index and the batch that makes `stored` into it. `bases` receives the merge bases
/// of the files that upstream had yet to send.
pub fn take_over(
    config: &Config,
    root: &Root,
    disk: &mut impl Disk,
    legacy: &Legacy,
    stored: Snapshot,
    bases: &mut Vec<(RelPath, Bytes)>,
) -> io::Result<(Snapshot, Batch)> {
    tracing::info!(
        "taking over from upstream's binary: {} files, {} writes pending",
        legacy.files.len(),
        legacy.pending.len()
    );
    let mut names = Names::new(config.root.clone(), stored.aliases, BTreeMap::new());
    let mut rows = BTreeMap::<RelPath, Box<Row>>::new();
    let clone = Contents::at(&config.root);
    let files = match &clone {
        Some(contents) => {
            adoption::rename_conflicts(contents, disk, &legacy.files)?;
            adoption::files_on_disk(contents, disk, &legacy.files)
        }
        None => legacy.files.iter().map(|file| (file.remote_path.clone(), file)).collect(),
    };
    for (real, file) in files {
        if let Some(local_path) = file.local_path.as_ref().filter(|_| clone.is_none()) {
            names.adopt_spelling(&real, local_path);
        }
        let Some(Ok(path)) = names.local(&real) else { continue };
        let edited = file.dirty
            || disk.read(path.as_str()).is_ok_and(|reading| reading.content.hash != file.hash);
        let read_shadow =
            || upstream::shadow(root, &file.remote_path, &file.revision, MAX_BASE_BYTES as u64);
        let shadow = edited.then(read_shadow).flatten();
        rows.insert(path.clone(), Box::new(row_of(file, shadow.as_deref())));
        bases.extend(shadow.map(|bytes| (path, bytes.into())));
    }
    let place = |write: &LegacyWrite| match &clone {
        Some(contents) => names.local(&contents.decode(&write.remote_path).ok()?.real)?.ok(),
        None => names.local(&write.remote_path)?.ok(),
    };
    let places = legacy.pending.iter().map(place).zip(&legacy.pending);
    let pending: Vec<_> = places.filter_map(|(path, write)| Some((path?, write))).collect();
    for (path, write) in &pending {
        adopt_write(rows.entry(path.clone()).or_default(), write);
    }
    restore_unsent(disk, &pending)?;
    hold_if_mostly_missing(config, disk, &mut rows)?;
    let dropped = stored.rows.into_iter().map(|(path, _)| (path, None));
    let batch = Batch {
        meta: Meta { sync_mode: LastRun::read(root).sync_mode, ..new_meta() },
        rows: dropped
            .chain(rows.iter().map(|(path, row)| (path.clone(), Some(row.clone()))))
            .collect(),
        ..names.take_changes()
    };
    let snapshot = Snapshot {
        meta: batch.meta.clone(),
        rows: rows.into_iter().collect(),
        aliases: names.into_aliases(),
        ..stored
    };
    Ok((snapshot, batch))
}

/// Suppose that upstream spelled its files on disk in a way that we do not know. Each would look
/// deleted, and its bytes new under another name. So where most are missing, every change that the
/// takeover finds waits for `resolve`, even one that looks like a move.
fn hold_if_mostly_missing(
    config: &Config,
    disk: &mut impl Disk,
    rows: &mut BTreeMap<RelPath, Box<Row>>,
) -> io::Result<()> {
    let is_absent = |node| matches!(node, Node::Absent | Node::UnderFile | Node::Dir);
    let missing = rows.keys().filter(|path| disk.stat(path.as_str()).is_ok_and(is_absent)).count();
    if !config.sync_mode.pushes() || missing * 2 <= rows.len() {
        return Ok(());
    }
    tracing::warn!(
        "{missing} of the {} files that upstream tracked are missing, so local changes are held; \
         run `relayfile-mount resolve`",
        rows.len()
    );
    for path in policy::leaving((config, &Scope::default()), disk, &|_| false)? {
        rows.entry(path).or_default().local = Local::Opaque;
    }
    rows.values_mut().for_each(|row| row.held = true);
    Ok(())
}

/// The recorded hash of a dirty file is the edit's, so its base is known only from its `shadow`.
fn row_of(file: &LegacyFile, shadow: Option<&[u8]>) -> Row {
    let recorded = Some(content(file.hash, file.symlink));
    let row = Row { base_revision: file.revision.clone(), ..Row::default() };
    if !file.dirty {
        return Row { base: recorded, ..row };
    }
    let sending = Sending {
        content: recorded,
        revision: Some(file.revision.clone()).filter(|revision| !revision.is_empty()),
        key: Sending::new_key(fastrand::u128(..)),
        sent_at: Timestamp::now(),
        ..Sending::default()
    };
    let base = shadow.map(|bytes| content(Hash::of(bytes), file.symlink));
    Row { base, intent: Some(Box::new(Intent::Send(sending))), ..row }
}

/// An unsent record whose file has gone holds the only copy of its bytes. The newest one counts.
fn restore_unsent(disk: &mut impl Disk, pending: &[(RelPath, &LegacyWrite)]) -> io::Result<()> {
    for (path, write) in pending.iter().rev().filter(|(_, it)| it.stored.is_none() && !it.symlink) {
        if disk.stat(path.as_str()).is_ok_and(|node| node == Node::Absent) {
            let file = NewFile { bytes: &write.bytes, symlink: false, mode: NewMode::default() };
            disk.create(path.as_str(), &file)?;
        }
    }
    Ok(())
}

fn adopt_write(row: &mut Row, write: &LegacyWrite) {
    let content = Some(content(write.hash, write.symlink));
    match &write.stored {
        // The record stays as a receipt for as long as its op is open, so the state may be newer.
        Some(revision)
            if row.base_revision.is_empty()
                || Some(&row.base_revision) == write.expected_revision.as_ref() =>
        {
            row.base = content;
            row.base_revision = revision.clone();
        }
        Some(_) => {}
        None => {
            let earlier = row.sending().into_iter().flat_map(Sending::candidates).collect();
            let sending = Sending {
                content,
                revision: write.expected_revision.clone(),
                key: write.command_id.clone(),
                sent_at: Timestamp::now(),
                earlier,
                ..Sending::default()
            };
            row.intent = Some(Box::new(Intent::Send(sending)));
        }
    }
}

fn content(hash: Hash, symlink: bool) -> Content {
    Content { hash, kind: if symlink { Kind::Symlink } else { Kind::File } }
}
