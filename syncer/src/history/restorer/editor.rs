//! Changes one file. Like the engine, it moves the old file aside and then looks at it, so a save that
//! races it is kept too.

use std::io;

use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Content, Kind},
};

use super::Sources;
use crate::{
    engine::{name_to_keep, plan::same_bytes},
    local::{Disk, NewFile, NewMode, Node},
    policy::{LEADS_OUTSIDE, link_may_travel},
};

/// Puts `new`, or nothing, at the path. Unless the old file had the `stored` bytes, it goes below
/// `dropped`, and its name there is returned.
pub fn replace(
    disk: &mut dyn Disk,
    sources: &mut dyn Sources,
    (path, stored): (&RelPath, Option<Content>),
    new: Option<(Bytes, Content, Option<u16>)>,
    dropped: &str,
) -> io::Result<Option<String>> {
    let content = new.as_ref().map(|(_, content, _)| *content);
    let file = new.as_ref().map(|(bytes, Content { kind, .. }, bits)| {
        let bits = bits.or((*kind == Kind::Executable).then_some(0o755));
        NewFile {
            bytes,
            symlink: *kind == Kind::Symlink,
            mode: NewMode { bits, ..NewMode::default() },
        }
    });
    if file.is_some_and(|file| file.symlink && !link_may_travel(path, file.bytes)) {
        return Err(io::Error::other(LEADS_OUTSIDE));
    }
    let (name, aside) = (path.as_str(), name_to_keep(path, None));
    match (disk.stat(name)?, file) {
        // Left empty by a power cut, the new file would be sent as an edit.
        (Node::File(_) | Node::Symlink(_), Some(file)) => {
            disk.exchange(name, &file, &aside)?;
            disk.flush(name)?;
        }
        (Node::File(_) | Node::Symlink(_), None) => {
            disk.rename(name, &aside)?;
            remove_empty_dirs(disk, path);
        }
        (_, Some(file)) => {
            disk.remove_dir_if_empty(name);
            disk.create(name, &file)?;
            sources.changed(path, None, content);
            return disk.flush(name).map(|()| None);
        }
        (_, None) => return Ok(None),
    }
    let old = disk.read(&aside)?;
    sources.changed(path, Some(&old), content);
    if same_bytes(Some(old.content), stored) {
        return disk.rename(&aside, &name_to_keep(path, Some(old.content.hash))).map(|()| None);
    }
    let copy = format!("{dropped}/{path}");
    disk.rename(&aside, &copy).map(|()| Some(copy))
}

fn remove_empty_dirs(disk: &mut dyn Disk, removed: &RelPath) {
    for dir in removed.ancestors() {
        if disk.is_in_use(dir.as_str()) || !disk.remove_dir_if_empty(dir.as_str()) {
            break;
        }
    }
}
