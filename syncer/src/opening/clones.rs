//! Directories in which upstream's binary, or our first release, mirrored a cloned repository.

pub mod adoption;
pub mod migration;
