//! The FUSE face: a mount over the mirror's own directory, served by a process of its own.
//!
//! It passes every call through to that directory, and adds the gaps: files that the service has
//! and the disk does not have yet. It uploads nothing; the engine finds local changes on the disk,
//! as it does without a mount. Serving a call never resolves a path inside the mount.
//!
//! [`serve`] is that process. An engine reaches it through a [`Door`], and then has an [`Attachment`].

mod adapter;
mod announcer;
mod attachment;
mod backing;
mod call;
mod coherence;
mod dispatch;
mod door;
mod engine;
mod face;
mod guides;
mod host;
mod nodes;
mod passthrough;
mod protocol;
mod removals;
mod reply;
mod standby;
mod status;
mod tree;
mod trial;
mod wire;

pub use self::{
    attachment::{Attachment, Ending},
    door::{Door, FACE_ARGUMENT},
    face::{BUSY_LIMIT, serve},
    host::{Covering, covering, detach, probe},
    protocol::Options,
    trial::rehearse,
};

/// Calls that wait leave these threads, so a few suffice to ride out a slow disk.
const DISPATCHERS: usize = 4;
