//! What fuser's replies have in common, so that each kind of answer is written once.

use std::ffi::OsStr;

use fuser::{
    Errno, Generation, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite,
};

use super::tree::Entry;

/// An inode's number is reused only after the kernel has forgotten it.
pub const GENERATION: Generation = Generation(0);

pub trait Reply: Sized + Send + 'static {
    fn fail(self, errno: Errno);

    fn send<T>(self, outcome: Result<T, Errno>, answer: impl FnOnce(Self, T)) {
        match outcome {
            Ok(value) => answer(self, value),
            Err(errno) => self.fail(errno),
        }
    }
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
replies!(ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite);

pub fn done(reply: ReplyEmpty, (): ()) {
    reply.ok();
}

pub fn entry(reply: ReplyEntry, entry: Entry) {
    reply.entry(&entry.ttl, &entry.attr, GENERATION);
}

pub fn attr(reply: ReplyAttr, entry: Entry) {
    reply.attr(&entry.ttl, &entry.attr);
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
