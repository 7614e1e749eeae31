//! Changes the directory. It unlinks nothing: an old file is set aside under a name that says which
//! bytes were pinned, and the engine makes a conflict copy of one that a save has changed since.

use std::{collections::HashSet, io};

use bytes::Bytes;
use relayfile_state::{
    changes::Entry,
    report::PathNote,
    row::{Content, Kind},
};

use super::{
    Sources, note,
    prepare::{STILL_WANTED, Step},
};
use crate::{
    engine::name_to_keep,
    local::{Disk, NewFile, NewMode, Node},
};

/// Files that share their flushes. A full disk must have room for them beside those that they replace.
const BATCH_FILES: usize = 2048;
const BATCH_BYTES: usize = 8 << 20;

/// Returns the steps that were taken, and why the others were not.
pub fn apply(
    mut steps: Vec<Step>,
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
) -> (Vec<Step>, Vec<PathNote>) {
    // Writes come first, so that a renamed file always has one of its names.
    steps.sort_by_key(|step| (step.is_obstructed, step.new.is_none()));
    let (mut failures, mut unwritten, mut taken) = (Vec::new(), HashSet::new(), Vec::new());
    let mut steps = steps.into_iter().peekable();
    while steps.peek().is_some() {
        let batch = next_batch(&mut steps, sources);
        let files = batch.iter().filter_map(|(step, bytes)| {
            Some((step.path.as_str(), new_file(step.new?, bytes.as_ref()?)))
        });
        disk.write_ahead(&Vec::from_iter(files));
        for (step, bytes) in batch {
            let outcome = match sources.objection(&step.path) {
                Some(reason) => Err(reason),
                None if step.removes_any_of(&unwritten) => Err(STILL_WANTED.into()),
                None => take(&step, bytes, disk, sources)
                    .map_err(|error| format!("cannot change it: {error}")),
            };
            match outcome {
                Ok(()) => taken.push(step),
                Err(reason) => {
                    unwritten.extend(step.new.map(|(content, _)| content.hash));
                    failures.push(note(&step.path, reason));
                }
            }
        }
    }
    disk.write_ahead(&[]);
    (taken, failures)
}

/// Each with the bytes that it is to write.
fn next_batch(
    steps: impl Iterator<Item = Step>,
    sources: &mut dyn Sources,
) -> Vec<(Step, Option<Bytes>)> {
    let (mut batch, mut size) = (Vec::new(), 0);
    for step in steps.take(BATCH_FILES) {
        let wanted = step.new.filter(|_| sources.objection(&step.path).is_none());
        let bytes = wanted.and_then(|(content, _)| sources.version(&step.path, content.hash));
        size += bytes.as_ref().map_or(0, Bytes::len);
        batch.push((step, bytes));
        if size >= BATCH_BYTES {
            break;
        }
    }
    batch
}

fn new_file((Content { kind, .. }, mode): (Content, Option<u16>), bytes: &[u8]) -> NewFile<'_> {
    NewFile { bytes, symlink: kind == Kind::Symlink, mode: new_mode(kind, mode) }
}

fn take(
    step: &Step,
    bytes: Option<Bytes>,
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
) -> io::Result<()> {
    let Step { path, old, new, is_obstructed, fills_gap } = step;
    let (name, aside) = (path.as_str(), old.map(|old| name_to_keep(path, Some(old.content.hash))));
    if let Some(new) = *new {
        let bytes = bytes.ok_or_else(|| io::Error::other("its copy is damaged"))?;
        let file = new_file(new, &bytes);
        if *is_obstructed {
            remove_empty_tree(disk, name)?;
        }
        match &aside {
            Some(aside) => disk.exchange(name, &file, aside)?,
            None => disk.create(name, &file)?,
        };
    } else if let Some(aside) = &aside {
        if disk.stat(name)? == Node::Dir {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        disk.rename(name, aside)?;
        for dir in path.ancestors() {
            if disk.is_in_use(dir.as_str()) || !disk.remove_dir_if_empty(dir.as_str()) {
                break;
            }
        }
    }
    let (time, after) = (sources.now(), new.map(|(content, _)| content));
    let before = old.map(|old| old.content).or(after.filter(|_| *fills_gap));
    let (made, mode, is_new) = (Some(time), old.map(|old| old.mode), before.is_none());
    sources.record(Entry { made, before, after, mode, is_new, ..Entry::blank(path.clone(), time) });
    Ok(())
}

/// Durable, since a file that a power cut left empty would be sent as an edit.
fn new_mode(kind: Kind, known: Option<u16>) -> NewMode {
    let bits = match known {
        // It is the mode of another version of the path.
        Some(bits) if kind == Kind::Executable && bits & 0o100 == 0 => {
            Some(bits | (bits & 0o444) >> 2)
        }
        None if kind == Kind::Executable => Some(0o755),
        known => known,
    };
    NewMode { bits, is_exact: known.is_some(), durable: true, read_only: false }
}

/// What is not empty stays, and fails the write that it is in the way of.
fn remove_empty_tree(disk: &mut dyn Disk, dir: &str) -> io::Result<()> {
    for (name, _) in disk.list(dir)?.into_iter().filter(|(_, node)| *node == Node::Dir) {
        remove_empty_tree(disk, &format!("{dir}/{}", name.to_string_lossy()))?;
    }
    disk.remove_dir_if_empty(dir);
    Ok(())
}
