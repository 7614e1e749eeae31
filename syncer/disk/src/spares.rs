//! Second names for the open conflict copies, in the one part of `.relay/` that `git clean -fdx` leaves.
//!
//! Removing a copy is one way to settle its conflict. A mark beside the copies tells that from a
//! command that took all of `.relay/`, which has removed the mark too.

use std::{
    fs::{File, FileTimes},
    io,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use jiff::Timestamp;
use nix::{
    errno::Errno,
    fcntl::{AtFlags, OFlag},
    sys::stat::Mode,
    unistd::linkat,
};

use super::{Disk, NewFile, NewMode, Node, Root};

const COPIES: &str = ".relay/conflicts";
const SPARES: &str = ".relay/.git/conflicts";
const MARK: &str = ".relay/spared";
const CLEANING_SECONDS: i64 = 10;

pub fn add(root: &Root, disk: &mut dyn Disk, copy: &str) -> io::Result<()> {
    // A new copy may come after a clean that nobody has noticed yet.
    if disk.stat(MARK)? == Node::Absent {
        recall(root, disk)?;
        disk.create(MARK, &NewFile { bytes: b"", symlink: false, mode: NewMode::default() })?;
    }
    let spare = copy.replacen(COPIES, SPARES, 1);
    let look = |node| match node {
        Node::File(stamp) | Node::Symlink(stamp) => Some((stamp.size, stamp.mtime)),
        _ => None,
    };
    match look(disk.stat(&spare)?) {
        found if found == look(disk.stat(copy)?) => return Ok(()),
        Some(_) => root.remove_all(spare.as_ref())?,
        None => {}
    }
    disk.make_dir(spare.rsplit_once('/').map_or(SPARES, |(dir, _)| dir))?;
    let (from, to) = (root.parent(Path::new(copy))?, root.parent(Path::new(&spare))?);
    match linkat(&from.0, from.1, &to.0, to.1, AtFlags::empty()) {
        // Some file systems have no hard links.
        Err(Errno::EPERM | Errno::EOPNOTSUPP | Errno::ENOSYS) => duplicate(root, copy, &spare),
        linked => Ok(linked?),
    }
}

/// `moved` has left its name. If it was a copy, that has settled its conflict.
pub fn release(root: &Root, moved: &str) -> io::Result<()> {
    let spare = moved.strip_prefix(COPIES).map(|rest| format!("{SPARES}{rest}"));
    spare.map_or(Ok(()), |spare| root.remove_all(spare.as_ref()))
}

pub fn recall(root: &Root, disk: &mut dyn Disk) -> io::Result<()> {
    let (mut dirs, mut has_recalled) = (vec![SPARES.to_owned()], false);
    while let Some(dir) = dirs.pop() {
        for (name, node) in disk.list(&dir)? {
            let spare = format!("{dir}/{}", name.to_string_lossy());
            let copy = spare.replacen(SPARES, COPIES, 1);
            match node {
                Node::Dir if !disk.remove_dir_if_empty(&spare) => dirs.push(spare),
                Node::File(_) | Node::Symlink(_) if disk.stat(&copy)? == Node::Absent => {
                    if disk.stat(MARK)? == Node::Absent {
                        disk.rename(&spare, &copy)?;
                        has_recalled = true;
                    } else if is_settled(root, &spare)? {
                        root.remove_all(spare.as_ref())?;
                    }
                }
                _ => {}
            }
        }
    }
    if has_recalled {
        tracing::warn!("conflict copies were removed with the rest of .relay/, and are put back");
    }
    Ok(())
}

/// A copy that was only moved has been settled. One that was removed just now, which has set the
/// spare's ctime, may be the first victim of a command that has yet to reach the mark.
fn is_settled(root: &Root, spare: &str) -> io::Result<bool> {
    let found = root.stat(spare.as_ref())?;
    // A duplicate's ctime is set here, when its copy is first missed.
    if found.st_atime == 0 && found.st_nlink == 1 {
        let times = FileTimes::new().set_accessed(SystemTime::now());
        return File::from(root.open_to_read(spare.as_ref())?).set_times(times).map(|()| false);
    }
    Ok(found.st_nlink > 1 || Timestamp::now().as_second() > found.st_ctime + CLEANING_SECONDS)
}

fn duplicate(root: &Root, from: &str, to: &str) -> io::Result<()> {
    let mut old = File::from(root.open_to_read(from.as_ref())?);
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
    let mut new = File::from(root.open(to.as_ref(), flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
    let modified = old.metadata()?.modified()?;
    io::copy(&mut old, &mut new)?;
    new.set_times(FileTimes::new().set_accessed(UNIX_EPOCH).set_modified(modified))
}
