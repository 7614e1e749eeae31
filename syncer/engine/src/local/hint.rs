//! What a watcher tells the engine. A hint only says where to look.

use relayfile_state::RelPath;

#[derive(Debug, Clone, PartialEq)]
pub enum Hint {
    File(RelPath, Touch),
    /// Something came or went that takes a listing of this directory to understand.
    Entries(RelPath),
    /// A directory came, went or changed, with all that is below it.
    Tree(RelPath),
    /// The identity, `.relay/` or the mirror itself was removed or moved.
    Uprooted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    /// Created or written, and perhaps still open.
    Writing,
    Closed,
    RenamedIn,
    /// Removed, renamed away, or given other attributes.
    Other,
}
