//! Opening, reading and changing a file. Each handle is a descriptor on one backing file, so it
//! keeps its version, and the engine can see that the file is open.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    sync::Arc,
};

use fuser::{FileHandle, FopenFlags, INodeNo};
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, OFlag, fallocate, readlinkat},
};

use super::{Entry, Tree};
use crate::{
    backing,
    backing::{Attributes, Found, Stat},
    call::{Call, Fault, Result},
    nodes::{Node, StandIn},
    passthrough::Passthrough,
    protocol::ToEngine,
};

pub struct Opened {
    pub handle: FileHandle,
    pub flags: FopenFlags,
    pub passthrough: Option<(Arc<Passthrough>, Arc<File>)>,
}

impl Opened {
    pub(super) fn new(node: &mut Node, file: File, access: OFlag, keep_cache: bool) -> Self {
        let (handle, file) = (handle_of(&file), Arc::new(file));
        if node.files.is_empty() && !node.uncached && Passthrough::suits(access, node.attr.size) {
            node.passthrough.get_or_insert_default();
        }
        let passthrough = node.passthrough.as_ref().map(|it| (it.join(access), Arc::clone(&file)));
        node.files.push(file);
        let keep_cache = keep_cache && !node.uncached;
        let flags = if keep_cache { FopenFlags::FOPEN_KEEP_CACHE } else { FopenFlags::empty() };
        Self { handle, flags, passthrough }
    }
}

fn handle_of(file: &File) -> FileHandle {
    FileHandle(file.as_raw_fd().cast_unsigned().into())
}

#[derive(Debug, Clone, Copy)]
pub enum Placement {
    At(u64),
    /// At the end, which the kernel believes to be here.
    Append(u64),
}

impl Tree {
    /// A caller that is not `privileged` clears the setuid and setgid bits of a file that it changes.
    pub fn open(
        &self,
        call: &Call,
        ino: INodeNo,
        flags: OFlag,
        privileged: bool,
    ) -> Result<Opened> {
        let (access, truncates) = (flags & OFlag::O_ACCMODE, flags.contains(OFlag::O_TRUNC));
        let writes = access != OFlag::O_RDONLY || truncates;
        if let Some(stand_in) = self.stand_in(ino) {
            return self.open_stand_in(call, ino, &stand_in, writes);
        }
        if writes {
            self.check_node_writable(ino)?;
        }
        self.materialize(call, ino, truncates)?;
        // Without O_NONBLOCK, a FIFO in the file's place would hang the open.
        let Found { file, stat: mut now } = match self.locate_as(ino, access | OFlag::O_NONBLOCK) {
            Ok(Some(found)) => found,
            // The longer way waits out the engine's lease, and meets any real error again.
            Ok(None) | Err(_) => {
                Found::new(backing::reopen(&*self.reach(call, ino)?, access)?.into())?
            }
        };
        if truncates {
            self.empty(ino, &file, privileged)?;
            let mode = std::mem::replace(&mut now, Stat::of(&file)?).attr.perm;
            if mode != now.attr.perm {
                self.drop_attributes(ino);
            }
        }
        let (opened, outdated) = {
            let mut nodes = self.nodes.lock();
            let same_file = nodes.claim(ino, &now);
            let node = nodes.get(ino).filter(|_| same_file).ok_or(Fault::Outdated)?;
            // Only a lookup corrects the size that the kernel maps, splices and appends by.
            if node.has_wrong_size(&now.attr) && !call.is_retry {
                return Err(Fault::Outdated);
            }
            let outdated = node.take_outdated(&now.attr);
            (Opened::new(node, file, access, !outdated), outdated)
        };
        if outdated {
            self.drop_attributes(ino);
        }
        self.note_open(ino);
        Ok(opened)
    }

    pub fn release(&self, ino: INodeNo, handle: FileHandle) -> Result<()> {
        // Closed outside the lock: the last close of a removed file frees all its blocks.
        let (file, passthrough) = self.with_node(ino, |node| {
            let index = node.files.iter().position(|file| handle_of(file) == handle);
            let (file, is_last) =
                (index.map(|it| node.files.swap_remove(it)), node.files.is_empty());
            (file, node.passthrough.take_if(|it| is_last && !it.is_lasting()))
        })?;
        let file = file.ok_or(Errno::EBADF)?;
        if passthrough.is_some() {
            // The kernel has followed the writes that it made itself.
            let now = Stat::of(&file)?.attr;
            self.with_node(ino, |node| node.attr.size = now.size)?;
        }
        Ok(())
    }

    pub fn read(
        &self,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        Ok(backing::read_at(&*self.file(ino, handle)?, buffer, offset)?)
    }

    pub fn write(
        &self,
        ino: INodeNo,
        handle: FileHandle,
        placement: Placement,
        data: &[u8],
    ) -> Result<usize> {
        let file = self.file(ino, handle)?;
        self.change(ino, &file, || match placement {
            Placement::At(offset) => file.write_all_at(data, offset).map(|()| data.len()),
            Placement::Append(believed_end) => backing::append(&file, data, believed_end),
        })
    }

    pub fn allocate(
        &self,
        ino: INodeNo,
        handle: FileHandle,
        mode: i32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let (file, mode) = (self.file(ino, handle)?, FallocateFlags::from_bits_retain(mode));
        self.change(ino, &file, || {
            Ok(fallocate(&file, mode, offset.cast_signed(), length.cast_signed())?)
        })
    }

    /// Flushes a file to the disk or, without a handle, a directory.
    pub fn sync(
        &self,
        call: &Call,
        ino: INodeNo,
        handle: Option<FileHandle>,
        data_only: bool,
    ) -> Result<()> {
        call.leave_dispatcher()?;
        let file = match handle {
            Some(handle) => self.file(ino, handle)?,
            None => match self.locate(ino)? {
                Some(dir) => Arc::new(backing::reopen(&dir.file, OFlag::O_RDONLY)?),
                None => return Ok(()),
            },
        };
        Ok(if data_only { file.sync_data() } else { file.sync_all() }?)
    }

    pub fn set_attributes(
        &self,
        call: &Call,
        ino: INodeNo,
        handle: Option<FileHandle>,
        attributes: Attributes,
    ) -> Result<Entry> {
        self.check_real(ino)?;
        let file = match (handle, attributes.size) {
            (Some(handle), Some(_)) => self.file(ino, handle)?,
            (None, Some(size)) => {
                self.check_node_writable(ino)?;
                self.materialize(call, ino, size == 0)?;
                self.reach(call, ino)?
            }
            // `fchmod` and its kin come without their handle, and the kernel does not retry them.
            (_, None) => {
                self.hydrate(call, ino)?;
                self.held(ino)?.map_or_else(|| self.reach(call, ino), Ok)?
            }
        };
        self.change(ino, &file, || attributes.apply(&file))?;
        self.with_node(ino, |node| self.entry(node))
    }

    pub fn read_link(&self, call: &Call, ino: INodeNo) -> Result<OsString> {
        if let Some(StandIn::Link(name)) = self.stand_in(ino).as_deref() {
            return Ok(OsString::from(&**name));
        }
        self.hydrate(call, ino)?;
        Ok(readlinkat(self.reach(call, ino)?, "")?)
    }

    fn file(&self, ino: INodeNo, handle: FileHandle) -> Result<Arc<File>> {
        let file = self.with_node(ino, |node| {
            node.files.iter().find(|file| handle_of(file) == handle).cloned()
        })?;
        Ok(file.ok_or(Errno::EBADF)?)
    }

    fn check_node_writable(&self, ino: INodeNo) -> Result<()> {
        let places = self.nodes.lock().places(ino);
        places.iter().try_for_each(|path| self.check_writable(path))
    }

    /// Puts a gap's file on the disk. One that is about to be emptied needs no fetch.
    fn materialize(&self, call: &Call, ino: INodeNo, to_be_emptied: bool) -> Result<()> {
        if !to_be_emptied {
            return self.hydrate(call, ino);
        }
        self.occupy(call, ino);
        let Some(path) = self.unfetched(ino)? else { return Ok(()) };
        self.change_gap(call, path, ToEngine::Empty)
    }

    fn empty(&self, ino: INodeNo, file: &File, privileged: bool) -> Result<()> {
        let attributes =
            Attributes { size: Some(0), drops_privileges: !privileged, ..Attributes::default() };
        self.change(ino, file, || attributes.apply(file))
    }

    /// Makes a change that the kernel knows of, so that it is not taken for one past the mount.
    pub(super) fn change<T>(
        &self,
        ino: INodeNo,
        file: &File,
        change: impl FnOnce() -> io::Result<T>,
    ) -> Result<T> {
        let before = Stat::of(file)?;
        self.with_node(ino, |node| node.begin_change(&before.attr))?;
        let (outcome, after) = (change(), Stat::of(file));
        self.with_node(ino, |node| node.end_change(&after.as_ref().unwrap_or(&before).attr))?;
        Ok(after.and(outcome)?)
    }
}
