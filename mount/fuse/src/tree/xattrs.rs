//! Extended attributes. Those in `user.` are kept on the backing file, and stay in this sandbox.
//!
//! The other kinds grant rights or are judged by the kernel, which knows nothing of the backing file.

use std::{ffi::OsStr, fs::File, os::unix::ffi::OsStrExt, sync::Arc};

use fuser::INodeNo;
use nix::errno::Errno;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

use super::Tree;
use crate::{
    backing::magic_link,
    call::{Call, Fault, Result},
};

const NAMESPACE: &[u8] = b"user.";
/// The kernel's limit on a value, and on a list of names.
const MAX_BYTES: usize = 64 << 10;

impl Tree {
    /// A gap has none, and is not fetched to say so.
    pub fn xattr(&self, ino: INodeNo, name: &OsStr) -> Result<Vec<u8>> {
        check_name(name)?;
        let file = self.bearer(ino)?.ok_or(Errno::ENODATA)?;
        read(|buffer| getxattr(magic_link(&file), name, buffer))
    }

    /// Each name ends in NUL.
    pub fn xattr_names(&self, ino: INodeNo) -> Result<Vec<u8>> {
        self.bearer(ino)?.map_or(Ok(Vec::new()), |file| names(&file))
    }

    /// With no value, removes it.
    pub fn set_xattr(
        &self,
        call: &Call,
        ino: INodeNo,
        name: &OsStr,
        value: Option<(&[u8], i32)>,
    ) -> Result<()> {
        check_name(name)?;
        self.check_real(ino)?;
        self.hydrate(call, ino)?;
        let file = self.held(ino)?.map_or_else(|| self.reach(call, ino), Ok)?;
        let path = magic_link(&file);
        self.change(ino, &file, || {
            Ok(match value {
                Some((value, flags)) => {
                    setxattr(path, name, value, XattrFlags::from_bits_retain(flags.cast_unsigned()))
                }
                None => removexattr(path, name),
            }?)
        })
    }

    fn bearer(&self, ino: INodeNo) -> Result<Option<Arc<File>>> {
        let located = || Ok(self.locate(ino)?.map(|found| Arc::new(found.file)));
        self.held(ino)?.map_or_else(located, |file| Ok(Some(file)))
    }
}

pub(super) fn names(file: &File) -> Result<Vec<u8>> {
    let all = match read(|buffer| listxattr(magic_link(file), buffer)) {
        Err(Fault::Errno(Errno::EOPNOTSUPP)) => Vec::new(),
        all => all?,
    };
    let names = all.split_inclusive(|byte| *byte == 0).filter(|it| it.starts_with(NAMESPACE));
    Ok(names.flatten().copied().collect())
}

fn check_name(name: &OsStr) -> Result<()> {
    if name.as_bytes().starts_with(NAMESPACE) { Ok(()) } else { Err(Errno::EOPNOTSUPP.into()) }
}

fn read(call: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> Result<Vec<u8>> {
    let mut buffer = vec![0; MAX_BYTES];
    let length = call(&mut buffer).map_err(std::io::Error::from)?;
    buffer.truncate(length);
    Ok(buffer)
}
