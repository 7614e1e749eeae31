//! Translates the tree's answers into fuser's replies.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use fuser::{
    Errno, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use nix::sys::statvfs::Statvfs;

use super::tree::{Entry, Opened};

/// An inode's number is reused only after the kernel has forgotten it.
const GENERATION: Generation = Generation(0);

pub trait Reply: Sized + Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($reply:ty),*) => {$(
        impl Reply for $reply {
            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        }
    )*};
}

replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus);
replies!(ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

pub fn done(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

pub fn entry(reply: ReplyEntry, entry: Entry) {
    reply.entry(&entry.ttl, &entry.attr, GENERATION);
}

pub fn attr(reply: ReplyAttr, entry: Entry) {
    reply.attr(&entry.ttl, &entry.attr);
}

pub fn opened(reply: ReplyOpen, Opened { handle, flags, passthrough }: Opened) {
    match passthrough.as_ref().and_then(|(it, file)| it.id(file, |file| reply.open_backing(file))) {
        Some(id) => reply.opened_passthrough(handle, FopenFlags::empty(), id),
        None => reply.opened(handle, flags),
    }
}

pub fn created(reply: ReplyCreate, (Entry { attr, ttl }, opened): (Entry, Opened)) {
    let Opened { handle, flags, passthrough } = opened;
    match passthrough.as_ref().and_then(|(it, file)| it.id(file, |file| reply.open_backing(file))) {
        Some(id) => {
            reply.created_passthrough(&ttl, &attr, GENERATION, handle, FopenFlags::empty(), id)
        }
        None => reply.created(&ttl, &attr, GENERATION, handle, flags),
    }
}

pub fn target(reply: ReplyData, target: OsString) {
    reply.data(target.as_bytes());
}

/// A caller with no `room` asks only for the length.
pub fn fitted(room: u32) -> impl FnOnce(ReplyXattr, Vec<u8>) {
    move |reply, bytes| match room {
        0 => reply.size(bytes.len() as u32),
        _ if bytes.len() > room as usize => reply.error(Errno::ERANGE),
        _ => reply.data(&bytes),
    }
}

pub fn space(reply: ReplyStatfs, space: Statvfs) {
    reply.statfs(
        space.blocks(),
        space.blocks_free(),
        space.blocks_available(),
        space.files(),
        space.files_free(),
        space.block_size() as u32,
        space.name_max() as u32,
        space.fragment_size() as u32,
    );
}

pub trait ListReply: Reply {
    /// Whether the kernel takes each entry for a lookup.
    const COUNTS: bool;

    /// True if there was no room for it.
    fn push(&mut self, cookie: u64, name: &OsStr, entry: &Entry) -> bool;

    fn finish(self);
}

impl ListReply for ReplyDirectory {
    const COUNTS: bool = false;

    fn push(&mut self, cookie: u64, name: &OsStr, entry: &Entry) -> bool {
        self.add(entry.attr.ino, cookie, entry.attr.kind, name)
    }

    fn finish(self) {
        self.ok();
    }
}

impl ListReply for ReplyDirectoryPlus {
    const COUNTS: bool = true;

    fn push(&mut self, cookie: u64, name: &OsStr, entry: &Entry) -> bool {
        self.add(entry.attr.ino, cookie, name, &entry.ttl, &entry.attr, GENERATION)
    }

    fn finish(self) {
        self.ok();
    }
}
