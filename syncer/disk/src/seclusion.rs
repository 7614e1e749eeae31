//! A conflict copy lies outside its file's directories, and must keep out the users whom those did.

use std::{io, path::Path};

use nix::{errno::Errno, sys::stat::fstat};
use relayfile_state::RelPath;

use super::{
    Node, Root,
    access::set_mode,
    directory::node,
    linux::{self, ACCESS_ACL},
};

/// Takes from `file` the rights of each class of users that a directory above `path` keeps out.
pub fn seclude(root: &Root, file: &Path, path: &RelPath) -> io::Result<()> {
    change_closed_bits(root, file, path, |mode, closed| mode & !closed)
}

/// Gives those classes the rights to the file at `path` that they have to `model`.
pub fn end_seclusion(root: &Root, path: &RelPath, model: &Path) -> io::Result<()> {
    let model = root.stat(model)?;
    let rights = if matches!(node(&model), Node::File(_)) { model.st_mode & 0o066 } else { 0 };
    change_closed_bits(root, path.as_path(), path, |mode, closed| {
        let running = if mode & 0o100 == 0 { 0 } else { (rights & 0o044) >> 2 };
        mode | (rights | running) & closed
    })
}

/// `change` is given the file's mode, and the bits of the classes that are kept from `path`.
fn change_closed_bits(
    root: &Root,
    file: &Path,
    path: &RelPath,
    change: impl FnOnce(u32, u32) -> u32,
) -> io::Result<()> {
    let file = match root.open_to_read(file) {
        // A symlink has no rights of its own.
        Err(Errno::ELOOP) => return Ok(()),
        opened => opened?,
    };
    let (found, mut closed) = (fstat(&file)?, 0);
    for dir in path.ancestors() {
        let Some(dir) = root.open_dir(dir.as_path())? else { continue };
        let (stat, has_acl) = (fstat(&dir)?, linux::attribute(&dir, ACCESS_ACL)?.is_some());
        // With an ACL, the group's bits are only a mask, and any user may have been singled out.
        let others_enter = stat.st_mode & 0o011 == 0o011 && !has_acl;
        let group_enters = stat.st_mode & 0o010 != 0 && stat.st_gid == found.st_gid && !has_acl;
        closed |= if others_enter {
            0
        } else if group_enters {
            0o007
        } else {
            0o077
        };
    }
    match set_mode(&file, &found, change(found.st_mode & 0o7777, closed)) {
        // It is another user's, and a conflict must be kept all the same.
        Err(Errno::EPERM) => {
            tracing::warn!("the copy of {path} keeps its mode, since it is another user's");
            Ok(())
        }
        set => Ok(set?),
    }
}
