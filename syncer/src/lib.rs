//! Keeps a directory and a Relayfile workspace in step.
//!
//! [`Mirror`] is the way in. It runs an [`engine::Engine`], which decides everything, against the
//! real disk in [`local`] and the real service in [`remote`].

mod clones;
pub mod history;
mod mirror;
pub mod patch;
pub mod publication;
pub mod receipts;
pub mod seal;
pub mod upstream;
mod verify;

pub use mirror::{Cache, Differences, Mirror, StartError, Stopped, Viewer};
pub use relayfile_client as remote;
pub use relayfile_disk as local;
pub use relayfile_engine::{self as engine, config, patterns, policy, providers, request, scope};
pub use verify::verify;
