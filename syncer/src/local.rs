//! The directory: confined access, the watcher and the ignore rules.

mod files;
mod root;

pub use root::Root;
