//! The directory as the engine sees it: a disk, and hints about it.

mod disk;
mod hint;

pub use disk::{
    Database, Disk, Entries, GitReading, NewFile, NewMode, Node, Reading, SYMLINK_IN_THE_WAY,
    Semblance, TEMPORARY_DIR, Witness,
};
pub use hint::{Hint, Touch};
