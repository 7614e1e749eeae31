//! The directory: confined access, what its platform can do, and the watcher.

mod access;
mod database;
mod directory;
mod files;
mod git;
mod linux;
mod listing;
mod moves;
mod probe;
mod root;
mod seclusion;
mod spares;
mod staging;

pub use access::make_mirror;
pub use directory::{Directory, read_back, stamp};
pub use linux::{Watcher, mounts::mounts};
pub use probe::{Abilities, Platform};
pub use relayfile_engine::local::*;
pub use root::Root;
pub use staging::MAX_SINGLE_FLUSHES;

const _: () = assert!(SYMLINK_IN_THE_WAY == libc::ELOOP);
