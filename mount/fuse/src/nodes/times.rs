//! A directory's times, held still while its gaps are filled.
//!
//! A file that arrives was in the listing already, so to the mount's users nothing has changed. On
//! the disk the directory has, and `tar` would fail with "file changed as we read it".

use std::{
    cell::OnceCell,
    time::{Duration, Instant, SystemTime},
};

use fuser::FileAttr;

/// The last gaps may be filled between a tool's `stat` of a directory and its listing.
const TIME_TO_LIST: Duration = Duration::from_secs(2);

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
    since: Instant,
}

impl Times {
    pub fn show(&self, attr: FileAttr, has_gaps: bool) -> FileAttr {
        let FileAttr { mtime, ctime, size, .. } = attr;
        if has_gaps {
            self.held.get_or_init(|| Held { mtime, ctime, size, since: Instant::now() });
        }
        self.held.get().map_or(attr, |&Held { mtime, ctime, size, .. }| FileAttr {
            mtime,
            ctime,
            size,
            ..attr
        })
    }

    pub fn note_listing(&mut self, cookies: impl Iterator<Item = u64>, had_gaps: bool) {
        self.listed = (had_gaps || self.held.get().is_some()).then(|| cookies.collect());
    }

    /// Something happened to the name with this cookie. Before a listing, it may be any gap's.
    pub fn note_change(&mut self, cookie: u64, has_gaps: bool) {
        let may_be_arrival = match &self.listed {
            Some(listed) => listed.binary_search(&cookie).is_ok(),
            None => {
                has_gaps || self.held.get().is_some_and(|held| held.since.elapsed() < TIME_TO_LIST)
            }
        };
        if !may_be_arrival {
            self.release();
        }
    }

    /// The directory has really changed.
    pub fn release(&mut self) {
        self.held.take();
    }
}
