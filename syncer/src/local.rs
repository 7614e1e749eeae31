//! The directory: confined access, what its platform can do, the watcher and the ignore rules.

mod access;
mod directory;
mod disk;
mod files;
mod ignore;
mod linux;
mod listing;
mod moves;
mod probe;
mod root;
mod spares;
mod staging;

pub use access::make_mirror;
pub use directory::Directory;
pub(crate) use directory::stamp;
pub use disk::{Disk, Entries, NewFile, NewMode, Node, Reading, TEMPORARY_DIR};
pub use ignore::Rules;
pub use linux::{Hint, Touch, Watcher};
pub use probe::{Abilities, Platform};
pub use root::Root;
