//! The directory as the engine sees it: a disk, hints about it, and the ignore rules.

mod disk;
mod hint;
mod ignore;

pub use disk::{Disk, Entries, NewFile, NewMode, Node, Reading, SYMLINK_IN_THE_WAY, TEMPORARY_DIR};
pub use hint::{Hint, Touch};
pub use ignore::Rules;
