//! The directory: confined access, the watcher and the ignore rules.

mod directory;
mod disk;
mod files;
mod ignore;
mod listing;
mod root;
mod staging;
mod watcher;

pub use directory::Directory;
pub(crate) use directory::stamp;
pub use disk::{Disk, Entries, NewFile, NewMode, Node, Reading, TEMPORARY_DIR};
pub use ignore::Rules;
pub use root::Root;
pub use watcher::{Hint, Touch, Watcher};
