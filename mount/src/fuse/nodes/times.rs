//! A directory's times, held still while its gaps are filled.
//!
//! A file that arrives was in the listing already, so to the mount's users nothing has changed. On
//! the disk the directory has, and `tar` would fail with "file changed as we read it".

use std::{cell::OnceCell, time::SystemTime};

use fuser::FileAttr;

#[derive(Default)]
pub struct Times {
    held: OnceCell<Held>,
    /// The cookies of the latest listing that may have had gaps, in order.
    listed: Option<Box<[u64]>>,
}

struct Held {
    mtime: SystemTime,
    ctime: SystemTime,
    size: u64,
}

impl Times {
    pub fn show(&self, attr: FileAttr, has_gaps: bool) -> FileAttr {
        let FileAttr { mtime, ctime, size, .. } = attr;
        if has_gaps {
            self.held.get_or_init(|| Held { mtime, ctime, size });
        }
        self.held.get().map_or(attr, |&Held { mtime, ctime, size }| FileAttr {
            mtime,
            ctime,
            size,
            ..attr
        })
    }

    pub fn note_listing(&mut self, cookies: Option<Box<[u64]>>) {
        self.listed = cookies;
    }

    /// Something happened to the name with this cookie. Before a listing, it may be any gap's.
    pub fn note_change(&mut self, cookie: u64, has_gaps: bool) {
        if !self.listed.as_ref().map_or(has_gaps, |listed| listed.binary_search(&cookie).is_ok()) {
            self.release();
        }
    }

    /// The directory has really changed.
    pub fn release(&mut self) {
        self.held.take();
    }
}
