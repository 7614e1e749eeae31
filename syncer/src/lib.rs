//! Keeps a directory and a Relayfile workspace in step.
//!
//! [`Mirror`] is the way in. It runs an [`engine::Engine`], which decides everything, against the
//! real disk in [`local`] and the real service in [`remote`].

mod backoff;
mod bootstrap;
pub mod config;
pub mod engine;
mod exporter;
#[doc(hidden)]
pub mod history;
pub mod local;
mod merge;
mod mirror;
#[doc(hidden)]
pub mod patch;
#[doc(hidden)]
pub mod patterns;
mod plan;
#[doc(hidden)]
pub mod providers;
#[doc(hidden)]
pub mod publication;
pub mod receipts;
pub mod remote;
mod repository;
pub mod request;
#[doc(hidden)]
pub mod scope;
pub mod seal;
mod survey;
pub mod upstream;
mod verify;

pub use mirror::{Cache, Mirror, StartError, Stopped};
#[doc(hidden)]
pub use mirror::{Differences, Viewer};
pub use verify::verify;
#[doc(hidden)]
pub use verify::verify_within;
