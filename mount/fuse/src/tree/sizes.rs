//! A gap's size, for tools that trust `stat` and then read that many bytes, as git does.
//!
//! The service lists the length of what it stores, which for a binary file is base64, and does not
//! say which files those are. Such a length is a multiple of four, so the other sizes are exact. So is
//! that of a file which was evicted.

use std::time::{Duration, Instant};

use fuser::{FileType, INodeNo};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Entry, Tree};
use crate::{
    call::{Call, Result},
    nodes::Node,
    protocol::ToEngine,
};

/// `stat` also comes before calls that need no bytes, so it waits only as long as a sound service takes.
const PATIENCE: Duration = Duration::from_secs(3);
/// The pace, in bytes a second, that is allowed for on top of that.
const SLOW_DOWNLINK: u64 = 128 << 10;
/// After a wait in vain, so that `ls -l` in an outage does not wait for each file in turn.
const REST: Duration = Duration::from_secs(30);

/// When a wait was last in vain.
#[derive(Default)]
pub struct SizeWaits(Mutex<Option<Instant>>);

pub fn has_doubtful_size(node: &Node) -> bool {
    node.is_gap()
        && node.former.is_none()
        && node.attr.kind == FileType::RegularFile
        && node.attr.size.is_multiple_of(4)
}

impl Tree {
    /// Like [`Self::attributes`], but first fetches a gap whose listed size may be wrong.
    pub fn exact_attributes(&self, call: &Call, ino: INodeNo) -> Result<Entry> {
        let listed =
            self.with_node(ino, |node| has_doubtful_size(node).then_some(node.attr.size))?;
        if let Some(listed) = listed
            && self.size_waits.0.lock().is_none_or(|at| at.elapsed() > REST)
            && let Some(path) = self.unfetched(ino)?
        {
            let patience = PATIENCE + Duration::from_secs(listed / SLOW_DOWNLINK);
            // If it cannot be fetched, the open that follows says why.
            let fetch = self.engine.ask::<()>(ToEngine::Fetch(path.clone()));
            let patience = patience.min(call.time_left());
            let fetch = async move { Ok(timeout(patience, fetch).await.is_ok()) };
            self.occupy(call, ino);
            if !call.wait_for(&path, fetch)? {
                *self.size_waits.0.lock() = Some(Instant::now());
            }
        }
        self.attributes(ino)
    }
}
