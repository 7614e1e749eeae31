//! The two addresses of an owner.
//!
//! `control.sock` in its state folder works across containers that share that folder. The other has
//! no file, only a name made from the directory: it serves an agent who may not enter the state
//! folder, and still works after `.relay/` or the folder was removed.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, OpenOptionsExt},
        },
    },
    path::{Path, PathBuf},
};

use relayfile_state::{Hash, files::if_present};

use crate::off_runtime;

const FILE_NAME: &str = "control.sock";
/// The kernel's limit on a socket's path, with its final NUL.
const MAX_PATH_BYTES: usize = 108;

/// A directory's device and inode.
pub type DirId = (u64, u64);

/// Of what shows at `dir`, which may be a FUSE mount.
pub async fn dir_id(dir: &Path) -> io::Result<DirId> {
    let dir = dir.to_owned();
    let look = off_runtime(move || fs::metadata(dir));
    let found = tokio::time::timeout(super::SILENCE_LIMIT, look).await??;
    Ok((found.dev(), found.ino()))
}

/// A socket's path, short enough to use for as long as this is kept.
pub struct Address {
    pub path: PathBuf,
    _folder: Option<File>,
}

impl Address {
    pub fn in_folder(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE_NAME);
        if path.as_os_str().len() < MAX_PATH_BYTES {
            return Ok(Self { path, _folder: None });
        }
        let folder = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
            .open(folder)?;
        Ok(Self {
            path: format!("/proc/self/fd/{}/{FILE_NAME}", folder.as_raw_fd()).into(),
            _folder: Some(folder),
        })
    }

    /// In Linux's abstract namespace, where anybody can connect and anybody can take a free name.
    /// The path alone would not do: containers that share a network may each have a `/workspace`.
    pub fn named_after(dir: &Path, (device, inode): DirId) -> Self {
        let name = Hash::of_parts(&[
            dir.as_os_str().as_bytes(),
            &device.to_le_bytes(),
            &inode.to_le_bytes(),
        ]);
        Self { path: format!("\0{}/{}", crate::NAME, name.short()).into(), _folder: None }
    }

    pub fn vacate(&self) -> io::Result<()> {
        if_present(fs::remove_file(&self.path)).map(drop)
    }
}
