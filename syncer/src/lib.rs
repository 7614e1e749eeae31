//! Keeps a directory and a Relayfile workspace in step.
//!
//! [`Mirror`] is the way in. It runs an [`engine::Engine`], which decides everything, against the
//! real disk in [`local`] and the real service in [`remote`].

pub mod branch;
pub mod history;
mod mirror;
mod opening;
pub mod patch;
pub mod publication;
pub mod receipts;
mod running;
pub mod seal;
pub mod upstream;
mod verify;

pub use mirror::{Conflicts, Differences, Mirror, Mount, Stopped, Viewer};
pub use opening::StartError;
pub use relayfile_client as remote;
pub use relayfile_client::providers;
pub use relayfile_disk as local;
pub use relayfile_engine::{self as engine, config, patterns, policy, request, scope};
pub use verify::verify;
